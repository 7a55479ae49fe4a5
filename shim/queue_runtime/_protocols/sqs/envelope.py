"""A message in SQS's terms: a text body, plain attributes, and one envelope for all else.

Whatever SQS can hold stays where a plain consumer expects it. The envelope is a JSON object in
the attribute `queue-runtime`. Readers ignore fields they do not know; a change that an old
reader would misread must raise `v`.

Attributes have boto3's shape: `{"DataType": …, "StringValue": str}` or `"BinaryValue": bytes`.
"""

import base64
import copy
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from queue_runtime._model import properties as typed
from queue_runtime._model.limits import MAX_DELIVERY_COUNT
from queue_runtime._model.messages import Message, relayed_message
from queue_runtime._model.properties import Properties, PropertyValue
from queue_runtime._protocols.sqs.limits import MAX_ATTRIBUTES
from queue_runtime._protocols.sqs.text import is_legal, is_legal_utf8
from queue_runtime.errors import InvalidArgument, Unsupported

ATTRIBUTE = "queue-runtime"
VERSION = 1
PLAIN_ATTRIBUTES = 7
"""Of SQS's ten, one is the envelope and two are left for tracing agents."""

EMPTY_BODY = "-"

Attributes = dict[str, dict[str, Any]]

ATTRIBUTE_NAME = re.compile(r"(?=.{,256}$)(?!(?i:aws|amazon)\.)[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*")
_TRACE_CONTEXT = ("traceparent", "tracestate")
_YEAR_10000 = 253_402_300_800
_Time = Annotated[float, msgspec.Meta(ge=0, lt=_YEAR_10000)]


class UnreadableEnvelope(InvalidArgument):
    """The envelope is damaged, or was written by a newer release."""


class Envelope(msgspec.Struct, omit_defaults=True):
    """Times are seconds since the Unix epoch."""

    v: int
    id: str | None = None
    body: Literal["text", "base64", "empty"] = "text"
    session_id: str | None = None
    correlation_id: str | None = None
    content_type: str | None = None
    subject: str | None = None
    reply_to: str | None = None
    properties: dict[str, Any] = {}
    ttl: float | None = None
    """Seconds from `due`, or else from when the message was first accepted."""
    due: _Time | None = None
    enqueued_at: _Time | None = None
    """When the message was first accepted, if this is a copy."""
    deliveries: Annotated[int, msgspec.Meta(ge=0, le=MAX_DELIVERY_COUNT)] = 0
    """Deliveries used before this copy was made."""
    reason: str | None = None
    description: str | None = None
    redrive: str | None = None
    """Marks the copies that one redrive made, so that it moves no message twice."""
    relay: str | None = None
    """The same on every copy that a move made of one message, so the next move keeps only one."""


class Packed(NamedTuple):
    body: str
    attributes: Attributes

    @property
    def size(self) -> int:
        """The bytes that SQS counts: the body, and each attribute's name, type and value."""
        size = len(self.body) if self.body.isascii() else len(self.body.encode())
        for name, attribute in self.attributes.items():
            text = name + attribute["DataType"] + attribute.get("StringValue", "")
            size += len(text.encode()) + len(attribute.get("BinaryValue", b""))
        return size


class _Versioned(msgspec.Struct):
    v: int


_EMPTY_ENVELOPE = Envelope(VERSION)
_decode_envelope = msgspec.json.Decoder(Envelope).decode
_decode_version = msgspec.json.Decoder(_Versioned).decode


def pack(
    message: Message, *, with_ids: bool = True, most_plain: int = PLAIN_ATTRIBUTES, **fields: Any
) -> Packed:
    """`message` as SQS can carry it. An empty envelope is left out.

    `fields` set the envelope's own, from `due` on. Without `with_ids`, the caller has another
    way to show the message id and the session id.
    """
    envelope = Envelope(
        VERSION,
        id=message.message_id if with_ids else None,
        session_id=message.session_id if with_ids else None,
        correlation_id=message.correlation_id,
        content_type=message.content_type,
        subject=message.subject,
        reply_to=message.reply_to,
        ttl=message.ttl,
        **fields,
    )
    body, envelope.body = _body_as_text(message.body)
    attributes: Attributes = {}
    if message.properties:
        attributes, envelope.properties = _split(message.properties, most_plain)
    if envelope != _EMPTY_ENVELOPE:
        attributes[ATTRIBUTE] = _as_attribute(envelope)
    return Packed(body, attributes)


def pack_for_policies(message: Message) -> Packed:
    """Like `pack`, with an attribute for every property that an SNS filter policy could read."""
    room = MAX_ATTRIBUTES - 1
    readable = {
        name: value
        for name, value in message.properties.items()
        if _is_attribute_name(name) and name not in _TRACE_CONTEXT and not isinstance(value, bytes)
    }
    if len(readable) > room:
        raise Unsupported(
            f"message {message.message_id!r} has {len(readable)} properties, and SNS can filter "
            f"by {room} at most: move some into the body, or use the broker"
        )
    stand_ins = {
        name: attribute
        for name, value in readable.items()
        if _plain_attribute(value) is None and (attribute := _stand_in(value))
    }
    ordered = copy.copy(message)
    ordered.properties = readable | message.properties
    body, attributes = pack(ordered, most_plain=room - len(stand_ins))
    return Packed(body, stand_ins | attributes)


def _stand_in(value: PropertyValue) -> dict[str, Any] | None:
    """What a policy reads in place of a value that only the envelope can hold."""
    if isinstance(value, str | bool | None):
        return {"DataType": "String.Array", "StringValue": json.dumps([value])}
    if isinstance(value, float):
        return {"DataType": "Number", "StringValue": "0"} if abs(value) < 1 else None
    text = value.isoformat() if isinstance(value, datetime) else str(value)
    return {"DataType": "String", "StringValue": text}


def pack_as_sent(message: Message, sent: Attributes, **fields: Any) -> Packed:
    """Like `pack`, for a message that was sent to SQS before, with the attributes `sent`.

    Those keep their type labels and spelling. If they leave no room for an envelope, and the
    message needs none, then its id and its history are left out.
    """
    kept = {
        name: _sendable(attribute)
        for name, attribute in sent.items()
        if name != ATTRIBUTE
        and name in message.properties
        and repr(_plain_value(attribute)) == repr(message.properties[name])
    }
    rest = copy.copy(message)
    rest.properties = {k: v for k, v in message.properties.items() if k not in kept}
    body, others = pack(rest, most_plain=max(0, PLAIN_ATTRIBUTES - len(kept)), **fields)
    packed = Packed(body, kept | others)
    if len(packed.attributes) <= MAX_ATTRIBUTES:
        return packed
    bare = pack(rest, with_ids=False, due=fields.get("due"), reason=fields.get("reason"))
    return amend(packed) if bare.attributes else Packed(body, kept)


def unpack(body: str, attributes: Mapping[str, Mapping[str, Any]]) -> tuple[Message, Envelope]:
    """The message and its envelope. A plain producer's has no id, and an empty envelope."""
    envelope = _read(attributes.get(ATTRIBUTE))
    properties = {name: _plain_value(a) for name, a in attributes.items() if name != ATTRIBUTE}
    try:
        message = relayed_message(
            _body_from_text(body, envelope.body),
            message_id=envelope.id,
            session_id=envelope.session_id,
            correlation_id=envelope.correlation_id,
            content_type=envelope.content_type,
            subject=envelope.subject,
            reply_to=envelope.reply_to,
            ttl=envelope.ttl,
        )
        if envelope.properties:
            properties |= typed.relayed_from_json(envelope.properties)
    except (InvalidArgument, ValueError) as error:
        raise UnreadableEnvelope(f"the {ATTRIBUTE} attribute is damaged: {error}") from error
    message.properties = properties
    if envelope.due is not None:
        message.scheduled_for = datetime.fromtimestamp(envelope.due, UTC)
    return message, envelope


def unpack_plain(body: str, attributes: Mapping[str, Mapping[str, Any]]) -> Message:
    """The message as a plain consumer sees it, with any envelope as one more property."""
    message = Message(body)
    message.properties = {name: _plain_value(value) for name, value in attributes.items()}
    return message


def amend(packed: Packed, **fields: Any) -> Packed:
    """A copy with these envelope fields changed. The body and plain attributes stay as sent."""
    envelope = msgspec.structs.replace(_read(packed.attributes.get(ATTRIBUTE)), **fields)
    attributes = {name: _sendable(a) for name, a in packed.attributes.items() if name != ATTRIBUTE}
    while len(attributes) >= MAX_ATTRIBUTES:
        name, attribute = attributes.popitem()
        envelope.properties = typed.to_json({name: _plain_value(attribute)}) | envelope.properties
    return Packed(packed.body, attributes | {ATTRIBUTE: _as_attribute(envelope)})


def verbatim(packed: Packed) -> Packed:
    """A received message, unchanged, in the form that a send accepts."""
    return Packed(packed.body, {name: _sendable(a) for name, a in packed.attributes.items()})


def _sendable(attribute: Mapping[str, Any]) -> dict[str, Any]:
    # Received attributes may come with empty list values, which a send refuses.
    return {k: attribute[k] for k in ("DataType", "StringValue", "BinaryValue") if attribute.get(k)}


def _body_as_text(body: bytes) -> tuple[str, Literal["text", "base64", "empty"]]:
    if not body:
        return EMPTY_BODY, "empty"
    if is_legal_utf8(body):
        with suppress(UnicodeDecodeError):
            return body.decode(), "text"
    return base64.b64encode(body).decode(), "base64"


def _body_from_text(text: str, form: str) -> bytes:
    if form == "base64":
        return base64.b64decode(text, validate=True)
    return b"" if form == "empty" else text.encode()


def _split(properties: Properties, most_plain: int) -> tuple[Attributes, dict[str, Any]]:
    """The properties that can be plain attributes, and those that need the envelope."""
    plain: Attributes = {}
    in_envelope: Properties = {}
    for name, value in properties.items():
        has_room = len(plain) < most_plain and _is_attribute_name(name)
        attribute = _plain_attribute(value) if has_room else None
        if attribute is not None:
            plain[name] = attribute
        # SQS normalises numbers, so a float's plain form is only for plain consumers.
        if attribute is None or isinstance(value, float):
            in_envelope[name] = value
    return plain, typed.to_json(in_envelope)


def _is_attribute_name(name: str) -> bool:
    return name != ATTRIBUTE and ATTRIBUTE_NAME.fullmatch(name) is not None


def is_usual(attribute: Mapping[str, Any], value: PropertyValue) -> bool:
    """Whether `value` tells all about it: it has no type label, and no spelling of its own."""
    return _sendable(attribute) == _plain_attribute(value)


def _plain_attribute(value: PropertyValue) -> dict[str, Any] | None:
    if isinstance(value, str) and value and is_legal(value):
        return {"DataType": "String", "StringValue": value}
    if isinstance(value, bytes) and value:
        return {"DataType": "Binary", "BinaryValue": value}
    if type(value) is int or (type(value) is float and 1e-100 < abs(value) < 1e100):
        return {"DataType": "Number", "StringValue": repr(value)}
    return None


def _plain_value(attribute: Mapping[str, Any]) -> PropertyValue:
    kind = attribute["DataType"].partition(".")[0]
    if kind == "Binary":
        return bytes(attribute.get("BinaryValue", b""))
    text: str = attribute.get("StringValue", "")
    return _number(text) if kind == "Number" else text


def _number(text: str) -> int | float | str:
    """An int or a float if one holds the number exactly; otherwise its digits, as text."""
    try:
        number = Decimal(text)
    except InvalidOperation:
        return text
    if not number.is_finite():
        return text
    if -(2**63) <= number < 2**63 and number == int(number):
        return int(number)
    return float(number) if Decimal(repr(float(number))) == number else text


def _as_attribute(envelope: Envelope) -> dict[str, Any]:
    # JSON escapes control characters itself, which leaves these two that SQS forbids.
    text = msgspec.json.encode(envelope).decode()
    text = text.replace("\ufffe", r"\ufffe").replace("\uffff", r"\uffff")
    return {"DataType": "String", "StringValue": text}


def _read(attribute: Mapping[str, Any] | None) -> Envelope:
    if attribute is None:
        return Envelope(VERSION)
    text = attribute.get("StringValue", "")
    try:
        version = _decode_version(text).v
        if version == VERSION:
            return _decode_envelope(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UnreadableEnvelope(f"the {ATTRIBUTE} attribute is damaged: {error}") from error
    raise UnreadableEnvelope(
        f"the {ATTRIBUTE} attribute has version {version}, and this release reads {VERSION}"
    )
