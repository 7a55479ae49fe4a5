"""AMQP messages as the broker's content, and back.

What every protocol understands goes in the content's own fields. Only what is left is kept as
protocol data, so that a plain message costs nothing extra and any message comes back unchanged.
"""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple
from uuid import UUID

from queue_runtime._model.messages import new_message_id
from queue_runtime.errors import InvalidArgument, StorageError
from queue_runtime_broker.core.commands import NewMessage
from queue_runtime_broker.core.state.records import DELAYED, LOCKED, SCHEDULED
from queue_runtime_broker.engine.content import Content, Delivery, encode_content
from queue_runtime_broker.frontends.amqp.codec import decode, encode
from queue_runtime_broker.frontends.amqp.composite import typed
from queue_runtime_broker.frontends.amqp.message import (
    AmqpMessage,
    Header,
    Properties,
    Section,
    decode_message,
    encode_message,
)
from queue_runtime_broker.frontends.amqp.types import Int, Symbol, Timestamp
from queue_runtime_broker.frontends.servicebus import values
from queue_runtime_broker.frontends.servicebus.addresses import azure_path
from queue_runtime_broker.frontends.servicebus.description import PROTOCOL

REASON = "DeadLetterReason"
DESCRIPTION = "DeadLetterErrorDescription"

_SEQUENCE = Symbol("x-opt-sequence-number")
_ENQUEUED_AT = Symbol("x-opt-enqueued-time")
_LOCKED_UNTIL = Symbol("x-opt-locked-until")
_STATE = Symbol("x-opt-message-state")
_SCHEDULED_FOR = Symbol("x-opt-scheduled-enqueue-time")
_FIRST_SEQUENCE = Symbol("x-opt-enqueue-sequence-number")
_DEAD_LETTER_SOURCE = Symbol("x-opt-deadletter-source")
_LOCK_TOKEN = Symbol("x-opt-lock-token")
# A received message that is sent again still carries these.
_BROKERS_OWN = frozenset(
    {_SEQUENCE, _ENQUEUED_AT, _LOCKED_UNTIL, _STATE, _SCHEDULED_FOR, _FIRST_SEQUENCE}
    | {_DEAD_LETTER_SOURCE, _LOCK_TOKEN}
)
_ACTIVE_STATE, _DEFERRED_STATE, _SCHEDULED_STATE = Int(0), Int(1), Int(2)
_LONGEST_HEADER_TTL = 2**32 - 1
_STRING_CODES, _BINARY_CODES = b"\xa1\xb1", b"\xa0\xb0"
_REMAINDER_VERSION = b"\x01"
_NO_HEADER, _NO_PROPERTIES = Header(), Properties()
_SHARED_FIELDS = (
    ("message_id", str),
    ("correlation_id", str),
    ("subject", str),
    ("reply_to", str),
    ("group_id", str),
    ("content_type", Symbol),
)
# What rules read beyond the content's own fields, by the names that rules use.
_RULE_FIELDS = {"To": "to", "ReplyToSessionId": "reply_to_group_id"}
_RULE_ANNOTATIONS = {
    "PartitionKey": Symbol("x-opt-partition-key"),
    "ViaPartitionKey": Symbol("x-opt-via-partition-key"),
}


class _AmqpData(NamedTuple):
    """Stored as an AMQP list: add fields at the end, with defaults."""

    originals: dict[str, Any] | None = None
    properties: Any = None
    annotations: dict[Any, Any] | None = None
    delivery_annotations: dict[Any, Any] | None = None
    footer: dict[Any, Any] | None = None
    durable: bool | None = None
    priority: int | None = None
    body_form: str | None = None
    """None for data; "string" or "binary" for a value whose content is the body; else the name of
    the section, and the body is AMQP-encoded."""
    body_lengths: list[int] | None = None
    """The size of each body section, unless there is just one."""


_NOTHING = _AmqpData()


def lock_token(token: bytes) -> UUID:
    """SDKs read a delivery's tag as a .NET GUID."""
    return UUID(bytes_le=token)


def new_message_from(encoded: bytes, now: int) -> NewMessage:
    message = decode_message(encoded)
    header, fields = message.header or _NO_HEADER, message.properties or Properties()
    if fields.group_id is not None and not isinstance(fields.group_id, str):
        raise InvalidArgument("a session id must be a string")
    properties, originals = values.split_properties(message.application_properties or {})
    body, body_form, body_lengths = _flattened_body(message)
    content = Content(
        body,
        values.id_text(fields.message_id) or new_message_id(),
        sent_at=now,
        session_id=values.id_text(fields.group_id),
        properties=properties,
        correlation_id=values.id_text(fields.correlation_id),
        content_type=values.id_text(fields.content_type),
        subject=values.id_text(fields.subject),
        reply_to=values.id_text(fields.reply_to),
        ttl_ms=_ttl_ms(header, fields),
        scheduled_for=_scheduled_for(message),
        system_properties=_system_properties(fields, message.annotations or {}),
    )
    amqp_data = _AmqpData(
        originals or None,
        _other_fields(fields),
        _set_by_sender(message.annotations),
        _set_by_sender(message.delivery_annotations),
        message.footer,
        header.durable,
        None if header.priority is None else int(header.priority),
        body_form,
        body_lengths,
    )
    if amqp_data != _NOTHING:
        content.protocol_data = {PROTOCOL: _packed(amqp_data)}
    return encode_content(content, size=len(encoded))


def _system_properties(fields: Properties, annotations: dict[Any, Any]) -> dict[str, str]:
    """The AMQP data keeps these as well, since that is where an older release reads them."""
    given = {name: getattr(fields, field) for name, field in _RULE_FIELDS.items()}
    given |= {name: annotations.get(key) for name, key in _RULE_ANNOTATIONS.items()}
    return {name: text for name, value in given.items() if (text := values.id_text(value))}


def _packed(amqp_data: _AmqpData) -> bytes:
    fields = list(amqp_data)
    while fields[-1] is None:
        fields.pop()
    packed = encode(fields)
    decode(packed)  # Values nest deeper here, so check that they can be read back.
    return _REMAINDER_VERSION + packed


def _unpacked(content: Content) -> _AmqpData:
    stored = content.protocol_data.get(PROTOCOL)
    if stored is None:
        return _NOTHING
    if not stored.startswith(_REMAINDER_VERSION):
        raise StorageError("a message's AMQP data is in a format newer than this release")
    return _AmqpData(*decode(stored, 1)[0][: len(_NOTHING)])


def _flattened_body(message: AmqpMessage) -> tuple[bytes, str | None, list[int] | None]:
    sections = message.body
    if message.body_kind is Section.VALUE and sections[0][0] in _STRING_CODES + _BINARY_CODES:
        code = sections[0][0]
        form = "string" if code in _STRING_CODES else "binary"
        return sections[0][5 if code & 0x10 else 2 :], form, None
    named = None if message.body_kind is Section.DATA else message.body_kind.name
    if len(sections) == 1:
        return sections[0], named, None
    return b"".join(sections), named, [len(section) for section in sections]


def _restore_body(message: AmqpMessage, body: bytes, amqp_data: _AmqpData) -> None:
    form, lengths = amqp_data.body_form, amqp_data.body_lengths
    if form in ("string", "binary"):
        value = encode(body)
        if form == "string":
            value = (
                bytes((value[0] + 1,)) + value[1:]
            )  # Return the bytes as sent, even if they are not UTF-8.
        message.body_kind, message.body = Section.VALUE, [value]
        return
    message.body_kind = Section.DATA if form is None else Section[form]
    if lengths is None:
        message.body = [body]
    else:
        message.body = [body[a:b] for a, b in pairwise(accumulate(lengths, initial=0))]


def _ttl_ms(header: Header, fields: Properties) -> int | None:
    expires_at, created_at = fields.absolute_expiry_time, fields.creation_time
    if header.ttl == _LONGEST_HEADER_TTL and expires_at and created_at:
        return min(max(int(header.ttl), expires_at - created_at), 2**62)
    return int(header.ttl) if header.ttl else None


def _scheduled_for(message: AmqpMessage) -> int:
    due = (message.annotations or {}).get(_SCHEDULED_FOR) or 0
    if not isinstance(due, int) or due >= 2**63:
        raise InvalidArgument(f"{_SCHEDULED_FOR} must be a timestamp")
    return max(0, int(due))


def _other_fields(fields: Properties) -> Properties | None:
    """`fields`, without the values that can be restored from the content's own fields."""
    for name, usual_type in _SHARED_FIELDS:
        if type(getattr(fields, name)) is usual_type:
            setattr(fields, name, None)
    return None if fields == _NO_PROPERTIES else fields


def _set_by_sender(annotations: dict[Any, Any] | None) -> dict[Any, Any] | None:
    if not annotations:
        return None
    return {key: value for key, value in annotations.items() if key not in _BROKERS_OWN} or None


def encode_delivery(delivery: Delivery, *, peeked: bool = False) -> bytes:
    content, entry = delivery.content, delivery.entry
    amqp_data = _unpacked(content)
    ttl = min(entry.ttl, _LONGEST_HEADER_TTL) or None
    count = _failed_deliveries(delivery, peeked)
    message = AmqpMessage(
        Header(amqp_data.durable, amqp_data.priority, ttl, None, count),
        amqp_data.delivery_annotations,
        _annotations(delivery, amqp_data),
        _fields(delivery, amqp_data),
        _application_properties(delivery, amqp_data),
        footer=amqp_data.footer,
    )
    if delivery.token:
        token = {_LOCK_TOKEN: lock_token(delivery.token)}
        message.delivery_annotations = (message.delivery_annotations or {}) | token
    _restore_body(message, content.body, amqp_data)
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


def _annotations(delivery: Delivery, amqp_data: _AmqpData) -> dict[Any, Any]:
    content, entry = delivery.content, delivery.entry
    annotations = amqp_data.annotations or {}
    for name, text in content.system_properties.items():
        if (key := _RULE_ANNOTATIONS.get(name)) and values.id_text(annotations.get(key)) != text:
            annotations[key] = text
    annotations[_SEQUENCE] = entry.sequence
    annotations[_ENQUEUED_AT] = Timestamp(entry.enqueued_at)
    if entry.status in (SCHEDULED, DELAYED):
        annotations[_STATE] = _SCHEDULED_STATE
    else:
        annotations[_STATE] = _DEFERRED_STATE if entry.deferred else _ACTIVE_STATE
    if delivery.token:
        annotations[_LOCKED_UNTIL] = Timestamp(delivery.locked_until)
    if content.scheduled_for or entry.status == SCHEDULED:
        annotations[_SCHEDULED_FOR] = Timestamp(content.scheduled_for or entry.due)
    if origin := content.origin:
        annotations[_FIRST_SEQUENCE] = origin.sequence
        if origin.reason is not None or origin.description is not None:
            annotations[_DEAD_LETTER_SOURCE] = azure_path(origin.queue)
    return annotations


def _fields(delivery: Delivery, amqp_data: _AmqpData) -> Properties:
    content, entry = delivery.content, delivery.entry
    fields: Properties = typed(amqp_data.properties) or Properties()
    content_type = None if content.content_type is None else Symbol(content.content_type)
    shared = content.message_id, content.correlation_id, content.subject, content.reply_to
    for (name, _), value in zip(
        _SHARED_FIELDS, (*shared, content.session_id, content_type), strict=True
    ):
        _restore_field(fields, name, value)
    for name, text in content.system_properties.items():
        if name in _RULE_FIELDS:
            _restore_field(fields, _RULE_FIELDS[name], text)
    if entry.ttl:
        # SDKs take the TTL from these two when both are present.
        fields.creation_time = entry.enqueued_at
        fields.absolute_expiry_time = entry.enqueued_at + entry.ttl
    return fields


def _restore_field(fields: Properties, name: str, text: str | None) -> None:
    """The sender's value keeps its AMQP type, unless a rule's action has replaced it."""
    if text is not None and values.id_text(getattr(fields, name)) != text:
        setattr(fields, name, text)


def _application_properties(delivery: Delivery, amqp_data: _AmqpData) -> dict[str, Any] | None:
    content = delivery.content
    properties = values.joined_properties(
        content.properties, amqp_data.originals or {}, delivery.changed_properties or ()
    )
    reason, description = delivery.dead_letter_reason, delivery.dead_letter_description
    if content.origin and not delivery.entry.dead:
        reason, description = content.origin.reason, content.origin.description
    if reason is not None:
        properties[REASON] = reason
    if description is not None:
        properties[DESCRIPTION] = description
    return properties or None
