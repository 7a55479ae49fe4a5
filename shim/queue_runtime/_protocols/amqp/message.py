"""An AMQP message as its sections. The body is kept as bytes and never decoded."""

import enum
from dataclasses import dataclass, field
from typing import Any

from queue_runtime._protocols.amqp import errors
from queue_runtime._protocols.amqp.codec import decode, decode_binary, encode, skip
from queue_runtime._protocols.amqp.composite import composite, from_list, timestamp, ubyte, uint
from queue_runtime._protocols.amqp.errors import AmqpError, DecodeError

MAX_METADATA_BYTES = 1024 * 1024
"""The limit on all sections but the body. They are decoded, which multiplies their size."""
MAX_SECTIONS = 20_000


class Section(enum.IntEnum):
    HEADER = 0x70
    DELIVERY_ANNOTATIONS = 0x71
    ANNOTATIONS = 0x72
    PROPERTIES = 0x73
    APPLICATION_PROPERTIES = 0x74
    DATA = 0x75
    SEQUENCE = 0x76
    VALUE = 0x77
    FOOTER = 0x78


_SECTIONS: dict[int | str, Section] = {
    **{section.value: section for section in Section},
    "amqp:header:list": Section.HEADER,
    "amqp:delivery-annotations:map": Section.DELIVERY_ANNOTATIONS,
    "amqp:message-annotations:map": Section.ANNOTATIONS,
    "amqp:properties:list": Section.PROPERTIES,
    "amqp:application-properties:map": Section.APPLICATION_PROPERTIES,
    "amqp:data:binary": Section.DATA,
    "amqp:amqp-sequence:list": Section.SEQUENCE,
    "amqp:amqp-value:*": Section.VALUE,
    "amqp:footer:map": Section.FOOTER,
}
# On Python 3.11, reaching a member through its enum costs as much as a function call.
DATA, VALUE = Section.DATA, Section.VALUE
_DESCRIPTORS = {section: bytes((0x00, 0x53, section)) for section in Section}
_BY_DESCRIPTOR = {descriptor: section for section, descriptor in _DESCRIPTORS.items()}
DELIVERY_ANNOTATIONS_DESCRIPTOR = _DESCRIPTORS[Section.DELIVERY_ANNOTATIONS]
ANNOTATIONS_DESCRIPTOR = _DESCRIPTORS[Section.ANNOTATIONS]
_APPLICATION_PROPERTIES_DESCRIPTOR = _DESCRIPTORS[Section.APPLICATION_PROPERTIES]
_FOOTER_DESCRIPTOR = _DESCRIPTORS[Section.FOOTER]
_BODIES = frozenset({Section.DATA, Section.SEQUENCE, Section.VALUE})
_ATTRIBUTES = {section: section.name.lower() for section in Section}


@composite(Section.HEADER.value, "header")
class Header:
    durable: bool | None = None
    priority: ubyte | None = None
    ttl: uint | None = None
    first_acquirer: bool | None = None
    delivery_count: uint | None = None


@composite(Section.PROPERTIES.value, "properties")
class Properties:
    message_id: Any = None
    user_id: Any = None
    to: Any = None
    subject: Any = None
    reply_to: Any = None
    correlation_id: Any = None
    content_type: Any = None
    content_encoding: Any = None
    absolute_expiry_time: timestamp | None = None
    creation_time: timestamp | None = None
    group_id: Any = None
    group_sequence: uint | None = None
    reply_to_group_id: Any = None


_COMPOSITES: dict[Section, type] = {Section.HEADER: Header, Section.PROPERTIES: Properties}


@dataclass(slots=True)
class AmqpMessage:
    header: Header | None = None
    delivery_annotations: dict[Any, Any] | None = None
    annotations: dict[Any, Any] | None = None
    properties: Properties | None = None
    application_properties: dict[Any, Any] | None = None
    body_kind: Section = Section.DATA
    body: list[bytes] = field(default_factory=list)
    """One entry a section: the bytes of a data section, or an encoded sequence or value."""
    footer: dict[Any, Any] | None = None


def decode_message(data: bytes) -> AmqpMessage:
    message = AmqpMessage()
    at = metadata_bytes = 0
    for _ in range(MAX_SECTIONS + 1):
        if at == len(data):
            return message
        section, start = _BY_DESCRIPTOR.get(data[at : at + 3]), at + 3
        if section is None:
            section, start = _long_descriptor_at(data, at)
        if section in _BODIES:
            end = _add_body(message, section, data, start)
        else:
            value, end = decode(data, start)
            metadata_bytes += end - at
            if metadata_bytes > MAX_METADATA_BYTES:
                raise AmqpError(
                    errors.MESSAGE_SIZE_EXCEEDED,
                    f"a message's properties and annotations may take {MAX_METADATA_BYTES:,} bytes",
                )
            _add_metadata(message, section, value)
        at = end
    raise AmqpError(errors.MESSAGE_SIZE_EXCEEDED, f"a message may have {MAX_SECTIONS:,} sections")


def _long_descriptor_at(data: bytes, at: int) -> tuple[Section, int]:
    if data[at : at + 2] in (b"\x00\x80", b"\x00\xa3", b"\x00\xb3"):
        descriptor, start = decode(data, at + 1)
        if descriptor in _SECTIONS:
            return _SECTIONS[descriptor], start
    raise DecodeError("a message holds something that is not a section")


def _add_body(message: AmqpMessage, kind: Section, data: bytes, start: int) -> int:
    if message.body and (kind is not message.body_kind or kind is VALUE):
        raise DecodeError("a message has more than one body")
    message.body_kind = kind
    if kind is not DATA:
        end = skip(data, start)
        content = data[start:end]
    elif found := decode_binary(data, start):
        content, end = found
    else:
        raise DecodeError("a data section is not binary")
    message.body.append(content)
    return end


def _add_metadata(message: AmqpMessage, section: Section, value: Any) -> None:
    if value is None:
        return
    if section in _COMPOSITES:
        value = from_list(_COMPOSITES[section], value)
    elif type(value) is not dict:
        raise DecodeError(f"the {_ATTRIBUTES[section]} section is not a map")
    setattr(message, _ATTRIBUTES[section], value)


def encode_message(message: AmqpMessage) -> bytes:
    parts = []
    if message.header is not None:
        parts.append(encode(message.header))
    if message.delivery_annotations is not None:
        parts += DELIVERY_ANNOTATIONS_DESCRIPTOR, encode(message.delivery_annotations)
    if message.annotations is not None:
        parts += ANNOTATIONS_DESCRIPTOR, encode(message.annotations)
    if message.properties is not None:
        parts.append(encode(message.properties))
    if message.application_properties is not None:
        parts += _APPLICATION_PROPERTIES_DESCRIPTOR, encode(message.application_properties)
    kind = message.body_kind
    for content in message.body:
        parts += _DESCRIPTORS[kind], encode(content) if kind is DATA else content
    if message.footer is not None:
        parts += _FOOTER_DESCRIPTOR, encode(message.footer)
    return b"".join(parts)
