"""AMQP messages, section by section, on the SDK's encoder and decoder.

The SDK's own message classes turn text into bytes and times into numbers, and cannot send 64-bit
integers. This module preserves types, and a copy of a message keeps the bytes that were received.
"""

import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

from azure.servicebus._pyamqp._decode import _DECODE_BY_CONSTRUCTOR
from azure.servicebus._pyamqp._encode import encode_payload, encode_value
from azure.servicebus._pyamqp.message import Header, Message, Properties
from azure.servicebus._pyamqp.types import TYPE, VALUE, AMQPTypes

from queue_runtime._model.properties import PropertyValue
from queue_runtime._protocols.amqp.message import decode_message, encode_message
from queue_runtime._protocols.amqp.protocol_data import AmqpData
from queue_runtime._providers.servicebus import protocol_data

REASON = "DeadLetterReason"
DESCRIPTION = "DeadLetterErrorDescription"

_HEADER, _ANNOTATIONS, _FIELDS, _PROPERTIES, _DATA, _SEQUENCE, _VALUE = 0x70, *range(0x72, 0x78)
_NULL, _TIMESTAMP, _SHORT_MAP, _LONG_MAP = 0x40, 0x83, 0xC1, 0xD1
_TEXT_CODES = frozenset(b"\xa1\xb1\xa3\xb3")
_BINARY_CODES = frozenset(b"\xa0\xb0")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_FIRST_MS, _LAST_MS = -62_135_596_800_000, 253_402_300_799_999
_DECODERS: Any = _DECODE_BY_CONSTRUCTOR

DECODE_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, struct.error, RecursionError)
"""What decoding raises for bytes that it cannot read."""


def uint(value: float) -> dict[str, Any]:
    return {TYPE: AMQPTypes.uint, VALUE: int(value)}


def long(value: int) -> dict[str, Any]:
    return {TYPE: AMQPTypes.long, VALUE: value}


def timestamp(milliseconds: int) -> dict[str, Any]:
    return {TYPE: AMQPTypes.timestamp, VALUE: milliseconds}


def array(values: Iterable[Any]) -> dict[str, Any]:
    return {TYPE: AMQPTypes.array, VALUE: list(values)}


def milliseconds_of(moment: datetime) -> int:
    return (moment - _EPOCH) // _MILLISECOND


def time_of(milliseconds: int) -> datetime:
    return _EPOCH + _MILLISECOND * max(_FIRST_MS, min(milliseconds, _LAST_MS))


@dataclass(slots=True)
class Sections:
    """The sections of an AMQP message. The values of `properties`, and `body`, stay encoded."""

    fields: Properties = field(default_factory=Properties)
    properties: dict[str, bytes] = field(default_factory=dict)
    body: bytes = b""
    annotations: dict[Any, Any] = field(default_factory=dict)
    ttl_ms: int | None = None
    failed_deliveries: int = 0
    restored: AmqpData | None = None
    """What else the first sender of a migrated message had set."""

    def encoded(self) -> bytes:
        header = Header(ttl=self.ttl_ms) if self.ttl_ms else None
        head = Message(header, None, self.annotations, self.fields)
        output = encode_payload(bytearray(), head)
        if self.properties:
            pairs = b"".join(encoded_value(k) + value for k, value in self.properties.items())
            sizes = struct.pack(">II", len(pairs) + 4, 2 * len(self.properties))
            output += bytes((0, 0x53, _PROPERTIES, _LONG_MAP)) + sizes + pairs
        if self.restored is None:
            return bytes(output) + self.body
        whole = decode_message(bytes(output) + self.body)
        protocol_data.restore(whole, self.restored)
        return encode_message(whole)


def data_section(data: bytes) -> bytes:
    return bytes((0, 0x53, _DATA, 0xB0)) + len(data).to_bytes(4) + data


def encoded_value(value: PropertyValue) -> bytes:
    typed: Any = value
    if type(value) is int and not -(2**31) <= value < 2**31:
        typed = long(value)
    elif isinstance(value, datetime):
        typed = timestamp(milliseconds_of(value))
    output = bytearray()
    encode_value(output, typed)
    return bytes(output)


def _next(buffer: memoryview) -> tuple[memoryview, Any]:
    decoded: tuple[memoryview, Any] = _DECODERS[buffer[0]](buffer[1:])
    return decoded


def _split(buffer: memoryview) -> tuple[memoryview, memoryview]:
    """Split off the first encoded value. Its constructor gives the size, so it is not decoded."""
    code = buffer[0]
    if code == 0:
        end = len(buffer) - len(_split(_split(buffer[1:])[1])[1])
    elif code < 0xA0:
        end = 1 + (0, 1, 2, 4, 8, 16)[(code >> 4) - 4]
    else:
        width = 4 if code & 0x10 else 1
        end = 1 + width + int.from_bytes(buffer[1 : 1 + width])
    return buffer[:end], buffer[end:]


def _pairs(encoded: memoryview) -> Iterable[tuple[bytes, memoryview]]:
    remaining = encoded[3 if encoded[0] == _SHORT_MAP else 9 :]
    while remaining:
        remaining, key = _next(remaining)
        value, remaining = _split(remaining)
        yield key, value


def decoded(payload: bytes) -> Sections:
    sections, remaining = Sections(), memoryview(payload)
    while remaining:
        start = len(payload) - len(remaining)
        remaining, code = _next(remaining[1:])
        value, remaining = _split(remaining)
        if code == _HEADER:
            header = Header(*_next(value)[1])
            sections.ttl_ms, sections.failed_deliveries = header.ttl, header.delivery_count or 0
        elif code == _ANNOTATIONS:
            sections.annotations = {k: decoded_value(bytes(v)) for k, v in _pairs(value)}
        elif code == _FIELDS:
            sections.fields = Properties(*_next(value)[1])
        elif code == _PROPERTIES:
            sections.properties = {label(k) or "": bytes(v) for k, v in _pairs(value)}
        elif code in (_DATA, _SEQUENCE, _VALUE):
            sections.body += payload[start : len(payload) - len(remaining)]
    return sections


def decoded_value(encoded: bytes) -> PropertyValue:
    """Decode a property. A number of an unsupported type becomes text; other types stay encoded."""
    code = encoded[0]
    try:
        value = _next(memoryview(encoded))[1]
    except DECODE_ERRORS:
        return encoded
    if code in _TEXT_CODES:
        return label(value)
    if code == _TIMESTAMP:
        return time_of(value)
    if isinstance(value, int) and value >= 2**63:
        return str(value)
    if code == 0 and isinstance(value, bytes):
        return label(value)  # .NET's Uri is a described string.
    if value is None or isinstance(value, bytes | int | float | UUID):
        return value
    return encoded if isinstance(value, list | dict) else str(value)


def label(value: object) -> str | None:
    """An id or a label as text. AMQP lets an id be a number, a UUID or bytes."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return None if value is None else str(value)


def body_of(sections: bytes) -> bytes:
    """The content of data, text and binary sections. Any other kind stays AMQP-encoded."""
    parts, remaining = [], memoryview(sections)
    while remaining:
        value, remaining = _split(_split(remaining[1:])[1])
        if value[0] in _BINARY_CODES or value[0] in _TEXT_CODES:
            parts.append(value[5 if value[0] & 0x10 else 2 :])
        elif value[0] != _NULL:
            parts.append(value)
    return b"".join(parts)


def batch_head(first: Sections) -> bytes:
    """A partitioned queue routes a batch by its ids and partition key, so copy the first's."""
    fields = Properties(message_id=first.fields.message_id, group_id=first.fields.group_id)
    return Sections(fields, annotations=partition_key(first.annotations)).encoded()


def batch(first: Sections, messages: Sequence[bytes]) -> bytes:
    return batch_head(first) + b"".join(map(data_section, messages))


def partition_key(annotations: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in annotations.items() if key == b"x-opt-partition-key"}
