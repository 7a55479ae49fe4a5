"""AMQP messages as the broker's content, and back.

What every protocol understands goes in the content's own fields. Only what is left is kept as
protocol data, so that a plain message costs nothing extra and any message comes back unchanged.
"""

from typing import Any
from uuid import UUID

from queue_runtime._model.messages import new_message_id
from queue_runtime._protocols.amqp import annotations as keys
from queue_runtime._protocols.amqp import protocol_data, values
from queue_runtime._protocols.amqp.message import (
    AmqpMessage,
    Header,
    Properties,
    decode_message,
    encode_message,
)
from queue_runtime._protocols.amqp.protocol_data import AmqpData
from queue_runtime._protocols.amqp.types import Guid, Int, Symbol, Timestamp
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.commands import NewMessage
from queue_runtime_broker.core.state.records import DELAYED, LOCKED, SCHEDULED
from queue_runtime_broker.engine.content import Content, Delivery, encode_content
from queue_runtime_broker.frontends.servicebus.addresses import azure_path
from queue_runtime_broker.frontends.servicebus.sdks import Sdk

REASON = "DeadLetterReason"
DESCRIPTION = "DeadLetterErrorDescription"

_ACTIVE_STATE, _DEFERRED_STATE, _SCHEDULED_STATE = Int(0), Int(1), Int(2)
_LONGEST_HEADER_TTL = 2**32 - 1
_END_OF_YEAR_9999 = Timestamp(253_402_300_799_999)
_NO_HEADER = Header()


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
    amqp_data = protocol_data.with_system_properties(amqp_data, content.system_properties)
    ttl = min(entry.ttl, _LONGEST_HEADER_TTL) or None
    if ttl is None and sdk.reads_no_ttl_as_zero:
        ttl = _LONGEST_HEADER_TTL
    count = _failed_deliveries(delivery, peeked)
    message = AmqpMessage(
        Header(amqp_data.durable, amqp_data.priority, ttl, None, count),
        amqp_data.delivery_annotations,
        _annotations(delivery, amqp_data, in_session),
        _fields(delivery, amqp_data),
        _application_properties(delivery, amqp_data),
        footer=amqp_data.footer,
    )
    if delivery.token:
        message.delivery_annotations = amqp_data.delivery_annotations or {}
        message.delivery_annotations[keys.LOCK_TOKEN] = Guid(delivery.token)
    protocol_data.restore_body(message, content.body, amqp_data)
    return encode_message(message)


def _failed_deliveries(delivery: Delivery, peeked: bool) -> int:
    """AMQP counts the deliveries that failed; the broker counts the current one too."""
    entry = delivery.entry
    if entry.dead:
        # Unless the broker gave the reason, a receiver dead-lettered it during a delivery.
        includes_last = entry.explained or delivery.dead_letter_reason is None
    else:
        includes_last = not peeked or entry.status == LOCKED
    return min(max(0, entry.deliveries - includes_last), 2**31 - 1)


def _annotations(delivery: Delivery, amqp_data: AmqpData, in_session: bool) -> dict[Any, Any]:
    content, entry = delivery.content, delivery.entry
    annotations = amqp_data.annotations or {}
    annotations[keys.SEQUENCE] = entry.sequence
    annotations[keys.ENQUEUED_AT] = Timestamp(entry.enqueued_at)
    if entry.status in (SCHEDULED, DELAYED):
        annotations[keys.STATE] = _SCHEDULED_STATE
    else:
        annotations[keys.STATE] = _DEFERRED_STATE if entry.deferred else _ACTIVE_STATE
    if delivery.token:
        # A session's lock covers its messages, and renewing it would make any real time stale.
        until = _END_OF_YEAR_9999 if in_session else Timestamp(delivery.locked_until)
        annotations[keys.LOCKED_UNTIL] = until
    if content.scheduled_for or entry.status == SCHEDULED:
        annotations[keys.SCHEDULED_FOR] = Timestamp(content.scheduled_for or entry.due)
    if origin := content.origin:
        annotations[keys.FIRST_SEQUENCE] = origin.sequence
        if origin.was_dead:
            annotations[keys.DEAD_LETTER_SOURCE] = azure_path(origin.queue)
    return annotations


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
