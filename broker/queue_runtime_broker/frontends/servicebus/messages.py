"""AMQP messages as the broker's content, and back.

What every protocol understands goes in the content's own fields. Only what is left is kept as
protocol data, so that a plain message costs nothing extra and any message comes back unchanged.
"""

import functools
from typing import Any
from uuid import UUID

from queue_runtime._model.messages import new_message_id
from queue_runtime._protocols.amqp import annotations as keys
from queue_runtime._protocols.amqp import protocol_data, values
from queue_runtime._protocols.amqp.codec import ENCODERS, encode, encode_guid, encode_map
from queue_runtime._protocols.amqp.message import (
    ANNOTATIONS_DESCRIPTOR,
    DELIVERY_ANNOTATIONS_DESCRIPTOR,
    AmqpMessage,
    Header,
    Properties,
    decode_message,
    encode_message,
)
from queue_runtime._protocols.amqp.protocol_data import AmqpData
from queue_runtime._protocols.amqp.types import Int, Symbol, Timestamp
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.commands import NewMessage
from queue_runtime_broker.core.state.records import DELAYED, LOCKED, SCHEDULED
from queue_runtime_broker.engine.content import Content, Delivery, encode_content
from queue_runtime_broker.frontends.servicebus.addresses import azure_path
from queue_runtime_broker.frontends.servicebus.sdks import Sdk

REASON = "DeadLetterReason"
DESCRIPTION = "DeadLetterErrorDescription"

_LONGEST_HEADER_TTL = 2**32 - 1
_NO_HEADER = Header()

# Every delivery has annotations, so their keys and fixed values are encoded once.
_LOCK_TOKEN, _LOCKED_UNTIL = encode(keys.LOCK_TOKEN), encode(keys.LOCKED_UNTIL)
_SEQUENCE, _ENQUEUED_AT, _STATE = map(encode, (keys.SEQUENCE, keys.ENQUEUED_AT, keys.STATE))
_ACTIVE_STATE, _DEFERRED_STATE, _SCHEDULED_STATE = map(encode, (Int(0), Int(1), Int(2)))
_END_OF_YEAR_9999 = encode(Timestamp(253_402_300_799_999))
_encode_timestamp = ENCODERS[Timestamp]


def lock_token(token: bytes) -> UUID:
    """SDKs read a delivery's tag as a .NET GUID."""
    return UUID(bytes_le=token)


def new_message_from(encoded: bytes, now: int) -> NewMessage:
    message = decode_message(encoded)
    header, fields = message.header or _NO_HEADER, message.properties or Properties()
    if fields.group_id is not None and not isinstance(fields.group_id, str):
        raise InvalidArgument("a session id must be a string")
    body, properties, amqp_data = protocol_data.split(message)
    content = Content(
        body,
        values.id_text(fields.message_id) or new_message_id(),
        sent_at=now,
        properties=properties,
        ttl_ms=_ttl_ms(header, fields),
        scheduled_for=_scheduled_for(message.annotations) if message.annotations else 0,
    )
    if fields.group_id is not None:
        content.session_id = values.id_text(fields.group_id)
    if fields.correlation_id is not None:
        content.correlation_id = values.id_text(fields.correlation_id)
    if fields.content_type is not None:
        content.content_type = values.id_text(fields.content_type)
    if fields.subject is not None:
        content.subject = values.id_text(fields.subject)
    if fields.reply_to is not None:
        content.reply_to = values.id_text(fields.reply_to)
    if amqp_data != protocol_data.NOTHING:
        content.system_properties = protocol_data.system_properties(amqp_data)
        content.protocol_data = {protocol_data.PROTOCOL: protocol_data.packed(amqp_data)}
    return encode_content(content, size=len(encoded))


def _ttl_ms(header: Header, fields: Properties) -> int | None:
    expires_at, created_at = fields.absolute_expiry_time, fields.creation_time
    if header.ttl == _LONGEST_HEADER_TTL:
        if not (expires_at and created_at):
            return None  # Go and Java send back the value that stood for no TTL.
        return min(max(int(header.ttl), expires_at - created_at), 2**62)
    return int(header.ttl) if header.ttl else None


def _scheduled_for(annotations: dict[Any, Any]) -> int:
    due = annotations.get(keys.SCHEDULED_FOR) or 0
    if not isinstance(due, int) or due >= 2**63:
        raise InvalidArgument(f"{keys.SCHEDULED_FOR} must be a timestamp")
    return max(0, int(due))


def encode_delivery(
    delivery: Delivery, sdk: Sdk, *, peeked: bool = False, in_session: bool = False
) -> bytes:
    content, entry = delivery.content, delivery.entry
    amqp_data = protocol_data.unpacked(content.protocol_data)
    if content.system_properties:
        amqp_data = protocol_data.with_system_properties(amqp_data, content.system_properties)
    ttl = min(entry.ttl, _LONGEST_HEADER_TTL) if entry.ttl else None
    if ttl is None and sdk.reads_no_ttl_as_zero:
        ttl = _LONGEST_HEADER_TTL
    parts = [
        _header(amqp_data.durable, amqp_data.priority, ttl, _failed_deliveries(delivery, peeked))
    ]
    if delivery.token or amqp_data.delivery_annotations is not None:
        parts += DELIVERY_ANNOTATIONS_DESCRIPTOR, _delivery_annotations(delivery, amqp_data)
    parts += ANNOTATIONS_DESCRIPTOR, _annotations(delivery, amqp_data, in_session)
    rest = AmqpMessage(
        properties=_fields(delivery, amqp_data),
        application_properties=_application_properties(delivery, amqp_data),
        footer=amqp_data.footer,
    )
    protocol_data.restore_body(rest, content.body, amqp_data)
    parts.append(encode_message(rest))
    return b"".join(parts)


@functools.lru_cache(maxsize=256)
def _header(durable: bool | None, priority: int | None, ttl: int | None, failed: int) -> bytes:
    return encode(Header(durable, priority, ttl, None, failed))


def _failed_deliveries(delivery: Delivery, peeked: bool) -> int:
    """AMQP counts the deliveries that failed; the broker counts the current one too."""
    entry = delivery.entry
    if entry.dead:
        # Unless the broker gave the reason, a receiver dead-lettered it during a delivery.
        includes_last = entry.explained or delivery.dead_letter_reason is None
    else:
        includes_last = not peeked or entry.status == LOCKED
    return min(entry.deliveries - includes_last, 2**31 - 1) if entry.deliveries else 0


def _encoded_entries(given: dict[Any, Any] | None) -> dict[bytes, bytes]:
    return {encode(key): encode(value) for key, value in given.items()} if given else {}


def _delivery_annotations(delivery: Delivery, amqp_data: AmqpData) -> bytes:
    annotations = _encoded_entries(amqp_data.delivery_annotations)
    if delivery.token:
        annotations[_LOCK_TOKEN] = encode_guid(delivery.token)
    return encode_map(annotations)


def _annotations(delivery: Delivery, amqp_data: AmqpData, in_session: bool) -> bytes:
    content, entry = delivery.content, delivery.entry
    annotations = _encoded_entries(amqp_data.annotations)
    annotations[_SEQUENCE] = encode(entry.sequence)
    annotations[_ENQUEUED_AT] = _encode_timestamp(entry.enqueued_at)
    if entry.status in (SCHEDULED, DELAYED):
        annotations[_STATE] = _SCHEDULED_STATE
    else:
        annotations[_STATE] = _DEFERRED_STATE if entry.deferred else _ACTIVE_STATE
    if delivery.token:
        # A session's lock covers its messages, and renewing it would make any real time stale.
        until = _END_OF_YEAR_9999 if in_session else _encode_timestamp(delivery.locked_until)
        annotations[_LOCKED_UNTIL] = until
    if content.scheduled_for or entry.status == SCHEDULED:
        due = content.scheduled_for or entry.due
        annotations[encode(keys.SCHEDULED_FOR)] = _encode_timestamp(due)
    if origin := content.origin:
        annotations[encode(keys.FIRST_SEQUENCE)] = encode(origin.sequence)
        if origin.was_dead:
            annotations[encode(keys.DEAD_LETTER_SOURCE)] = encode(azure_path(origin.queue))
    return encode_map(annotations)


def _fields(delivery: Delivery, amqp_data: AmqpData) -> Properties:
    content, entry = delivery.content, delivery.entry
    fields = protocol_data.fields_of(amqp_data)
    fields.message_id = _as_sent(fields.message_id, content.message_id)
    if content.correlation_id is not None:
        fields.correlation_id = _as_sent(fields.correlation_id, content.correlation_id)
    if content.subject is not None:
        fields.subject = _as_sent(fields.subject, content.subject)
    if content.reply_to is not None:
        fields.reply_to = _as_sent(fields.reply_to, content.reply_to)
    if content.session_id is not None:
        fields.group_id = _as_sent(fields.group_id, content.session_id)
    if content.content_type is not None:
        fields.content_type = _as_sent(fields.content_type, Symbol(content.content_type))
    if entry.ttl:
        # SDKs take the TTL from these two when both are present.
        fields.creation_time = entry.enqueued_at
        fields.absolute_expiry_time = entry.enqueued_at + entry.ttl
    return fields


def _as_sent(sent: Any, text: str) -> Any:
    """The sender's value keeps its AMQP type, unless a rule's action has replaced it."""
    return sent if sent is not None and values.id_text(sent) == text else text


def _application_properties(delivery: Delivery, amqp_data: AmqpData) -> dict[str, Any] | None:
    explanation = dead_letter_properties(delivery)
    if not (properties := delivery.content.properties):
        return explanation or None
    originals, changed = amqp_data.originals or {}, delivery.changed_properties or ()
    return values.joined_properties(properties, originals, changed) | explanation


def dead_letter_properties(delivery: Delivery) -> dict[str, str]:
    content = delivery.content
    reason, description = delivery.dead_letter_reason, delivery.dead_letter_description
    if content.origin and not delivery.entry.dead:
        reason, description = content.origin.reason, content.origin.description
    explanation = {} if reason is None else {REASON: reason}
    if description is not None:
        explanation[DESCRIPTION] = description
    return explanation
