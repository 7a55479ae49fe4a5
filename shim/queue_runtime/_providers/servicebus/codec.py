"""AMQP messages, section by section. Values keep their AMQP types, so a copy has the same."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from queue_runtime._model.properties import PropertyValue
from queue_runtime._protocols.amqp import types as t
from queue_runtime._protocols.amqp import values
from queue_runtime._protocols.amqp.annotations import PARTITION_KEY
from queue_runtime._protocols.amqp.codec import decode, encode
from queue_runtime._protocols.amqp.errors import AmqpError
from queue_runtime._protocols.amqp.message import (
    AmqpMessage,
    Header,
    Properties,
    Section,
    decode_message,
    encode_message,
)
from queue_runtime._protocols.amqp.protocol_data import AmqpData
from queue_runtime._providers.servicebus import protocol_data

REASON = "DeadLetterReason"
DESCRIPTION = "DeadLetterErrorDescription"
FIELD_NAMES = tuple(each.name for each in fields(Properties))
UNSENDABLE = (t.Char, t.Decimal32, t.Decimal64)
"""The SDK cannot encode these, so a copy has the nearest property value instead."""

_NULL = 0x40
_TEXT_AND_BINARY_CODES = frozenset(b"\xa1\xb1\xa3\xb3\xa0\xb0")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_FIRST_MS, _LAST_MS = -62_135_596_800_000, 253_402_300_799_999
_DECIMAL_BIAS, _DECIMAL_DIGIT_BITS = 6176, 113


def milliseconds_of(moment: datetime) -> int:
    return (moment - _EPOCH) // _MILLISECOND


def time_of(milliseconds: int) -> datetime:
    return _EPOCH + _MILLISECOND * max(_FIRST_MS, min(milliseconds, _LAST_MS))


@dataclass(slots=True)
class Sections:
    """The sections of an AMQP message that this provider reads and writes."""

    fields: Properties = field(default_factory=Properties)
    properties: dict[str, Any] = field(default_factory=dict)
    body: list[bytes] = field(default_factory=list)
    body_kind: Section = Section.DATA
    annotations: dict[Any, Any] = field(default_factory=dict)
    ttl_ms: int | None = None
    failed_deliveries: int = 0
    restored: AmqpData | None = None
    """What else the first sender of a migrated message had set."""

    def whole(self) -> AmqpMessage:
        """The message as the SDK will send it."""
        message = AmqpMessage(
            header=Header(ttl=self.ttl_ms) if self.ttl_ms else None,
            annotations=self.annotations or None,
            properties=self.fields,
            application_properties=self.properties or None,
            body_kind=self.body_kind,
            body=self.body,
        )
        if self.restored is not None:
            message = decode_message(encode_message(message))
            protocol_data.restore(message, self.restored)
            for name, value in (properties := message.application_properties or {}).items():
                if type(value) in UNSENDABLE:
                    properties[name] = values.neutral(value)
        if message.body_kind is not Section.DATA:
            _fit_body(message)
        return message

    def encoded(self) -> bytes:
        return encode_message(self.whole())


def _fit_body(message: AmqpMessage) -> None:
    """A body that the SDK cannot send becomes data, which this library reads the same.

    The SDK leaves out an empty or false value, and encodes a lone integer in 32 bits.
    """
    with suppress(AmqpError):
        contents = [decode(section)[0] for section in message.body]
        if message.body_kind is Section.SEQUENCE:
            if all(type(each) is list for each in contents):
                return
        elif value := contents[0]:
            if type(value) in (str, bytes, bool, float, UUID, list, dict, t.Described):
                return
            if isinstance(value, int) and -(2**31) <= value < 2**31:
                message.body = [encode(t.Int(value))]
                return
    message.body_kind, message.body = Section.DATA, list(map(content_of, message.body))


def decoded(payload: bytes) -> Sections:
    message = decode_message(payload)
    header = message.header or Header()
    return Sections(
        message.properties or Properties(),
        {label(name) or "": v for name, v in (message.application_properties or {}).items()},
        message.body,
        message.body_kind,
        message.annotations or {},
        header.ttl and int(header.ttl),
        int(header.delivery_count or 0),
    )


def amqp_value(value: PropertyValue) -> Any:
    if type(value) is int and -(2**31) <= value < 2**31:
        return t.Int(value)
    return t.Timestamp(milliseconds_of(value)) if isinstance(value, datetime) else value


def property_value(value: Any) -> PropertyValue:
    """A number of an unsupported type becomes text. A list or a map stays encoded."""
    if type(value) is t.Timestamp:
        return time_of(value)
    return str(decimal_of(value)) if type(value) is t.Decimal128 else values.neutral(value)


def decimal_of(encoded: bytes) -> Decimal:
    """Read an IEEE 754 decimal128, as .NET sends its `decimal`."""
    bits = int.from_bytes(encoded)
    sign, (exponent, digits) = bits >> 127, divmod(bits % 2**127, 2**_DECIMAL_DIGIT_BITS)
    if exponent >> 12 == 0b11:  # It is not a finite number in the usual form.
        return Decimal("NaN")
    return Decimal((sign, tuple(map(int, str(digits))), exponent - _DECIMAL_BIAS))


def label(value: object) -> str | None:
    """An id or a label as text. AMQP lets an id be a number, a UUID or bytes."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return None if value is None else str(value)


def content_of(encoded: bytes) -> bytes:
    """The content of a text or binary value. Any other kind stays AMQP-encoded."""
    if encoded[0] in _TEXT_AND_BINARY_CODES:
        return encoded[5 if encoded[0] & 0x10 else 2 :]
    return b"" if encoded[0] == _NULL else encoded


def body_of(sections: Sections) -> bytes:
    is_data = sections.body_kind is Section.DATA
    return b"".join(sections.body if is_data else map(content_of, sections.body))


def partition_key(annotations: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in annotations.items() if key == PARTITION_KEY}
