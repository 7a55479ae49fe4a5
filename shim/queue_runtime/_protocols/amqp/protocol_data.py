"""What an AMQP message has beyond the fields that every protocol understands.

The broker stores this form, and a migration and an export file carry it.
"""

import copy
import struct
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from queue_runtime._model import properties as typed
from queue_runtime._protocols.amqp import composite, values
from queue_runtime._protocols.amqp.annotations import BROKERS_OWN, PARTITION_KEY
from queue_runtime._protocols.amqp.codec import decode, encode
from queue_runtime._protocols.amqp.errors import AmqpError
from queue_runtime._protocols.amqp.message import (
    DATA,
    VALUE,
    AmqpMessage,
    Header,
    Properties,
    Section,
    decode_message,
    encode_message,
)
from queue_runtime._protocols.amqp.types import Symbol
from queue_runtime.errors import InvalidArgument, StorageError

PROTOCOL = "servicebus"
SHARED_FIELDS = frozenset(
    {"message_id", "correlation_id", "subject", "reply_to", "group_id", "content_type"}
)
# What rules read beyond a message's own fields, by the names that rules use.
RULE_FIELDS = {"To": "to", "ReplyToSessionId": "reply_to_group_id"}
RULE_ANNOTATIONS = {
    "PartitionKey": PARTITION_KEY,
    "ViaPartitionKey": Symbol("x-opt-via-partition-key"),
}

_STRING_CODES, _BINARY_CODES = b"\xa1\xb1", b"\xa0\xb0"
_REMAINDER_VERSION = b"\x01"
_NO_HEADER, _NO_PROPERTIES = Header(), Properties()


class AmqpData(NamedTuple):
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


NOTHING = AmqpData()


def split(message: AmqpMessage) -> tuple[bytes, typed.Properties, AmqpData]:
    """The body and the properties as every protocol reads them, and what is left."""
    header = message.header or _NO_HEADER
    given = message.application_properties
    properties, originals = values.split_properties(given) if given else ({}, None)
    body, body_form, body_lengths = _flattened_body(message)
    amqp_data = AmqpData(
        originals or None,
        _other_fields(message.properties or _NO_PROPERTIES),
        _set_by_sender(message.annotations),
        _set_by_sender(message.delivery_annotations),
        message.footer,
        header.durable,
        None if header.priority is None else int(header.priority),
        body_form,
        body_lengths,
    )
    return body, properties, amqp_data


def packed(amqp_data: AmqpData) -> bytes:
    fields = list(amqp_data)
    while fields and fields[-1] is None:
        fields.pop()
    packed = encode(fields)
    decode(packed)  # Values nest deeper here, so check that they can be read back.
    return _REMAINDER_VERSION + packed


def unpacked(protocol_data: Mapping[str, bytes]) -> AmqpData:
    stored = protocol_data.get(PROTOCOL)
    if stored is None:
        return NOTHING
    if not stored.startswith(_REMAINDER_VERSION):
        raise StorageError("a message's AMQP data is in a format newer than this release")
    return AmqpData(*decode(stored, 1)[0][: len(NOTHING)])


def _flattened_body(message: AmqpMessage) -> tuple[bytes, str | None, list[int] | None]:
    sections = message.body
    if message.body_kind is VALUE and sections[0][0] in _STRING_CODES + _BINARY_CODES:
        code = sections[0][0]
        form = "string" if code in _STRING_CODES else "binary"
        return sections[0][5 if code & 0x10 else 2 :], form, None
    named = None if message.body_kind is DATA else message.body_kind.name
    if len(sections) == 1:
        return sections[0], named, None
    return b"".join(sections), named, [len(section) for section in sections]


def restore_body(message: AmqpMessage, body: bytes, amqp_data: AmqpData) -> None:
    form, lengths = amqp_data.body_form, amqp_data.body_lengths
    if form in ("string", "binary"):
        value = encode(body)
        if form == "string":
            value = (
                bytes((value[0] + 1,)) + value[1:]
            )  # Return the bytes as sent, even if they are not UTF-8.
        message.body_kind, message.body = VALUE, [value]
        return
    message.body_kind = DATA if form is None else Section[form]
    if lengths is None:
        message.body = [body]
    else:
        message.body = [body[a:b] for a, b in pairwise(accumulate(lengths, initial=0))]


def _other_fields(fields: Properties) -> Properties | None:
    """`fields`, without the values that can be restored from the message's own fields."""
    other = Properties(
        None if type(fields.message_id) is str else fields.message_id,
        fields.user_id,
        fields.to,
        None if type(fields.subject) is str else fields.subject,
        None if type(fields.reply_to) is str else fields.reply_to,
        None if type(fields.correlation_id) is str else fields.correlation_id,
        None if type(fields.content_type) is Symbol else fields.content_type,
        fields.content_encoding,
        fields.absolute_expiry_time,
        fields.creation_time,
        None if type(fields.group_id) is str else fields.group_id,
        fields.group_sequence,
        fields.reply_to_group_id,
    )
    return None if other == _NO_PROPERTIES else other


def _set_by_sender(annotations: dict[Any, Any] | None) -> dict[Any, Any] | None:
    if not annotations:
        return None
    return {key: value for key, value in annotations.items() if key not in BROKERS_OWN} or None


def fields_of(amqp_data: AmqpData) -> Properties:
    return composite.typed(amqp_data.properties) or Properties()


def system_properties(amqp_data: AmqpData) -> dict[str, str]:
    """The broker stores these for rules. The data keeps them too, for an older release to read."""
    if amqp_data.properties is None and not amqp_data.annotations:
        return {}
    fields, annotations = fields_of(amqp_data), amqp_data.annotations or {}
    given = {name: getattr(fields, field) for name, field in RULE_FIELDS.items()}
    given |= {name: annotations.get(key) for name, key in RULE_ANNOTATIONS.items()}
    return {name: text for name, value in given.items() if (text := values.id_text(value))}


def with_system_properties(amqp_data: AmqpData, current: Mapping[str, str]) -> AmqpData:
    """The sender's value keeps its AMQP type, unless a rule's action has replaced it."""
    if not current:
        return amqp_data
    sent = system_properties(amqp_data)
    for name, text in current.items():
        if sent.get(name) == text:
            continue
        if name in RULE_FIELDS:
            fields = copy.copy(fields_of(amqp_data))
            setattr(fields, RULE_FIELDS[name], text)
            amqp_data = amqp_data._replace(properties=fields)
        elif name in RULE_ANNOTATIONS:
            annotations = (amqp_data.annotations or {}) | {RULE_ANNOTATIONS[name]: text}
            amqp_data = amqp_data._replace(annotations=annotations)
    return amqp_data


def check(stored: bytes, body: bytes) -> None:
    """Raise `InvalidArgument` unless `split` could have given this data with this body."""
    try:
        amqp_data = unpacked({PROTOCOL: stored})
        if type(amqp_data.originals or {}) is not dict:
            raise TypeError("the original properties are not a map")
        message = AmqpMessage(
            Header(amqp_data.durable, amqp_data.priority),
            amqp_data.delivery_annotations,
            amqp_data.annotations,
            fields_of(amqp_data),
            footer=amqp_data.footer,
        )
        restore_body(message, body, amqp_data)
        again = decode_message(encode_message(message))
        if again.properties is None or again.body != message.body:
            raise ValueError("it is not that of a message")
        if _flattened_body(again)[0] != body:
            raise ValueError("it is that of another body")
    except (AmqpError, StorageError, TypeError, ValueError, LookupError, struct.error) as error:
        raise InvalidArgument(f"the message's {PROTOCOL} data is not valid: {error}") from None
