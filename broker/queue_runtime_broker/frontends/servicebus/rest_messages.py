"""Messages as the REST API writes them: a body, `BrokerProperties`, and a header per property."""

import base64
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import formatdate, parsedate_to_datetime
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from queue_runtime._model import limits
from queue_runtime._model.properties import PropertyValue
from queue_runtime._protocols.amqp import annotations as keys
from queue_runtime._protocols.amqp.message import (
    AmqpMessage,
    Header,
    Properties,
    encode_message,
)
from queue_runtime._protocols.amqp.types import Symbol, Timestamp
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.commands import NewMessage
from queue_runtime_broker.engine.content import Delivery
from queue_runtime_broker.frontends.servicebus import messages
from queue_runtime_broker.frontends.servicebus.addresses import azure_path

BATCH_TYPE = "application/vnd.microsoft.servicebus.json"
BROKER_PROPERTIES = "BrokerProperties"

_UNTYPED = "application/octet-stream"
_LONGEST_HEADER_TTL = 2**32 - 1
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADER_VALUE = re.compile(r"[ -~]+")
_DATE = re.compile(r"[A-Z][a-z]{2}, \d\d [A-Z][a-z]{2} \d{4} \d\d:\d\d:\d\d GMT")
# These belong to HTTP, to proxies or to Azure, and are never a message's properties.
_NOT_A_PROPERTY = re.compile(
    r"(accept|access-control|content|if|proxy|sec|x-forwarded|x-ms)(-.*)?|age|allow|alt-svc"
    r"|authorization|brokerproperties|cache-control|clear-site-data|connection|cookie|date|etag"
    r"|expect|expires|forwarded|host|keep-alive|last-modified|link|location|origin|pragma|range"
    r"|referer|refresh|retry-after|server|set-cookie|strict-transport-security|te|trailer"
    r"|transfer-encoding|upgrade|user-agent|vary|via|www-authenticate|x-accel-.*"
    r"|x-content-type-options|x-real-ip|x-sendfile",
    re.IGNORECASE,
)

_Scalar = str | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | float | bool | None


class _BrokerProperties(Struct, rename="pascal"):
    """Any others are ignored, as on Azure, so that a received message can be sent again."""

    message_id: str | None = None
    session_id: str | None = None
    correlation_id: str | None = None
    content_type: str | None = None
    label: str | None = None
    to: str | None = None
    reply_to: str | None = None
    reply_to_session_id: str | None = None
    partition_key: str | None = None
    time_to_live: Annotated[float, Meta(gt=0)] | None = None
    scheduled_enqueue_time_utc: str | None = None


class _BatchEntry(Struct, rename="pascal"):
    body: str = ""
    broker_properties: _BrokerProperties | None = None
    user_properties: dict[str, _Scalar] | None = None


def single(headers: Mapping[str, str], body: bytes, now: int) -> NewMessage:
    for name, text in headers.items():
        if text.encode(errors="replace").decode() != text:
            raise InvalidArgument(f"the header {name[:100]!r} is not UTF-8")
    given = _decoded(BROKER_PROPERTIES, headers.get(BROKER_PROPERTIES, "{}"), _BrokerProperties)
    given.content_type = headers.get("Content-Type", given.content_type)
    properties = {
        str(name): _property_from(text)
        for name, text in headers.items()
        if not _NOT_A_PROPERTY.fullmatch(name)
    }
    return _new_message(body, given, properties, now)


def batch(document: bytes, now: int) -> list[NewMessage]:
    return [
        _new_message(
            entry.body.encode(),
            entry.broker_properties or _BrokerProperties(),
            entry.user_properties or {},
            now,
        )
        for entry in _decoded("the batch", document, list[_BatchEntry])
    ]


def _decoded(what: str, document: str | bytes, kind: Any) -> Any:
    try:
        return msgspec.json.decode(document, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidArgument(f"{what} is not valid: {error}") from None


def _property_from(text: str) -> Any:
    """A header holds a JSON value, and a quoted HTTP date is a time. Anything else is text."""
    with suppress(InvalidArgument):
        value = _decoded("a property", text, _Scalar)
        if isinstance(value, float) and text.lstrip("-").isdigit():
            return text  # A float would lose digits of so large a number.
        if isinstance(value, str) and _DATE.fullmatch(value):
            return _timestamp(value)
        return value
    return text


def _timestamp(text: str) -> Timestamp:
    for parse in (parsedate_to_datetime, datetime.fromisoformat):
        with suppress(ValueError, OverflowError):
            time = parse(text)
            return Timestamp(time.replace(tzinfo=time.tzinfo or UTC).timestamp() * 1000)
    raise InvalidArgument(f"{text[:100]!r} is not a time such as 'Sun, 06 Nov 2044 08:49:37 GMT'")


def _new_message(
    body: bytes, given: _BrokerProperties, properties: dict[str, Any], now: int
) -> NewMessage:
    """It is stored as the same message from an SDK would be."""
    fields = Properties(
        given.message_id,
        to=given.to,
        subject=given.label,
        reply_to=given.reply_to,
        correlation_id=given.correlation_id,
        content_type=Symbol(given.content_type) if given.content_type else None,
        group_id=given.session_id,
        reply_to_group_id=given.reply_to_session_id,
    )
    if not (given.content_type or "").isascii():
        raise InvalidArgument("a content type must be ASCII")
    annotations: dict[Symbol, Any] = {}
    if given.partition_key is not None:
        annotations[keys.PARTITION_KEY] = given.partition_key
    if given.scheduled_enqueue_time_utc is not None:
        annotations[keys.SCHEDULED_FOR] = _timestamp(given.scheduled_enqueue_time_utc)
    header = None
    if given.time_to_live is not None and given.time_to_live < limits.MAX_DURATION_SECONDS:
        ttl = math.ceil(given.time_to_live * 1000)
        header = Header(ttl=min(ttl, _LONGEST_HEADER_TTL))
        if ttl >= _LONGEST_HEADER_TTL:
            fields.creation_time, fields.absolute_expiry_time = now, now + ttl
    message = AmqpMessage(
        header, None, annotations or None, fields, properties or None, body=[body]
    )
    return messages.new_message_from(encode_message(message), now)


def headers_of(delivery: Delivery) -> dict[str, str]:
    """A property whose name cannot be a header's is left out."""
    content = delivery.content
    properties = content.properties | messages.dead_letter_properties(delivery)
    headers = {
        name: _property_text(value)
        for name, value in properties.items()
        if _HEADER_NAME.fullmatch(name) and not _NOT_A_PROPERTY.fullmatch(name)
    }
    content_type = content.content_type or ""
    headers["Content-Type"] = content_type if _HEADER_VALUE.fullmatch(content_type) else _UNTYPED
    headers[BROKER_PROPERTIES] = json.dumps(_broker_properties(delivery), separators=(",", ":"))
    return headers


def _property_text(value: PropertyValue) -> str:
    if isinstance(value, datetime):
        value = formatdate(value.timestamp(), usegmt=True)
    elif isinstance(value, bytes):
        value = base64.b64encode(value).decode()
    return json.dumps(value, default=str)


def _broker_properties(delivery: Delivery) -> dict[str, Any]:
    content, entry, origin = delivery.content, delivery.entry, delivery.content.origin
    shown = {
        **content.system_properties,
        "MessageId": content.message_id,
        "SequenceNumber": entry.sequence,
        "DeliveryCount": entry.deliveries,
        "State": "Active",
        "EnqueuedTimeUtc": http_date(entry.enqueued_at),
        "ScheduledEnqueueTimeUtc": http_date(content.scheduled_for),
        "TimeToLive": entry.ttl / 1000 or None,
        "SessionId": content.session_id,
        "CorrelationId": content.correlation_id,
        "Label": content.subject,
        "ReplyTo": content.reply_to,
        "DeadLetterSource": azure_path(origin.queue) if origin and origin.was_dead else None,
        "LockToken": str(messages.lock_token(delivery.token)) if delivery.token else None,
        "LockedUntilUtc": http_date(delivery.locked_until),
    }
    return {name: value for name, value in shown.items() if value is not None}


def http_date(milliseconds: int) -> str | None:
    return formatdate(milliseconds // 1000, usegmt=True) if milliseconds else None
