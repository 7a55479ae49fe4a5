"""What an SQS message has beyond the fields that every protocol understands.

The broker stores this form, and a migration and an export file carry it.
"""

import base64
from collections.abc import Mapping
from typing import Literal

import msgspec
from msgspec import Struct

from queue_runtime._protocols.sqs import envelope, text
from queue_runtime.errors import InvalidArgument, StorageError

PROTOCOL = "sqs"


class AttributeValue(Struct, rename="pascal", kw_only=True, omit_defaults=True, gc=False):
    data_type: str = ""
    string_value: str | None = None
    binary_value: bytes | None = None
    string_list_values: list[str] | None = None
    binary_list_values: list[bytes] | None = None


MessageAttributes = dict[str, AttributeValue]


class MessageData(Struct, array_like=True, omit_defaults=True, gc=False):
    """What only SQS knows about a message. Stored by position: add fields at the end."""

    version: Literal[1]
    sender: str | None = None
    deduplication_id: str | None = None
    attributes: MessageAttributes | None = None
    """As receivers get them, because properties keep no type labels and no number's spelling."""
    trace_header: str | None = None
    body_form: Literal["text", "base64", "empty"] = "text"
    message_id: str | None = None
    """SQS's id, where it is not the broker's."""
    group_id: str | None = None
    """SQS's group, where it is not the session id."""
    spellings: dict[str, str] | None = None
    """How the sender wrote the numbers whose outer zeros were trimmed, by attribute."""


packed = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(MessageData).decode


def unpacked(protocol_data: Mapping[str, bytes]) -> MessageData | None:
    stored = protocol_data.get(PROTOCOL)
    try:
        return None if stored is None else _decode(stored)
    except msgspec.DecodeError as error:
        raise StorageError(f"this release cannot read a message's SQS fields: {error}") from None


def body_text(body: bytes, form: str) -> str:
    if form == "text":
        return body.decode()
    return base64.b64encode(body).decode() if form == "base64" else envelope.EMPTY_BODY


def attributes_from(plain: envelope.Attributes) -> MessageAttributes:
    return {
        name: AttributeValue(
            data_type=value["DataType"],
            string_value=value.get("StringValue"),
            binary_value=value.get("BinaryValue"),
        )
        for name, value in plain.items()
    }


def attributes_of(data: MessageData) -> envelope.Attributes:
    """The attributes in boto3's shape."""
    plain: envelope.Attributes = msgspec.to_builtins(data.attributes or {}, builtin_types=(bytes,))
    return plain


def check(stored: bytes, body: bytes) -> None:
    """Raise `InvalidArgument` unless an SQS client can be given this data with this body."""
    try:
        data = _decode(stored)
        texts = [body_text(body, data.body_form), data.sender, data.deduplication_id]
        texts += data.trace_header, data.message_id, data.group_id
        for name, each in (data.attributes or {}).items():
            texts += name, each.data_type, each.string_value
            if not each.data_type or (each.string_value is None) == (each.binary_value is None):
                raise ValueError(f"attribute {name[:100]!r} needs a type and one value")
        if not all(text.is_legal(each or "") for each in texts):
            raise ValueError("SQS does not allow some of the characters")
        if not texts[0] or (body and data.body_form == "empty"):
            raise ValueError("it is that of another body")
    except (msgspec.DecodeError, ValueError) as error:
        raise InvalidArgument(f"the message's {PROTOCOL} data is not valid: {error}") from None
