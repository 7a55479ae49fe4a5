"""How a message that an SQS client sent, or that SNS delivered, is stored for every protocol."""

import base64
import zlib
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from queue_runtime._model.messages import Message
from queue_runtime._model.properties import Properties
from queue_runtime._protocols.sqs import envelope
from queue_runtime._protocols.sqs.names import group_id_of
from queue_runtime.errors import StorageError
from queue_runtime_broker.core.message_uuids import is_uuid, uuid_for
from queue_runtime_broker.engine.aws.queue_data import PROTOCOL
from queue_runtime_broker.engine.content import Content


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
    """Exactly as sent, because properties keep neither type labels nor a number's spelling."""
    trace_header: str | None = None
    body_form: Literal["text", "base64", "empty"] = "text"
    message_id: str | None = None
    """SQS's id, where it is not the broker's."""
    group_id: str | None = None
    """SQS's group, where it is not the session id."""


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(MessageData).decode
FROM_ELSEWHERE = MessageData(1)


def to_content(content: Content, data: MessageData, fifo: bool) -> Content:
    """Complete the content of an SQS send: convert its attributes and unpack any envelope."""
    if data.attributes:
        _unpack(content, data, fifo)
    content.protocol_data = {PROTOCOL: _encode(data)}
    return content


def _unpack(content: Content, data: MessageData, fifo: bool) -> None:
    attributes = msgspec.to_builtins(data.attributes, builtin_types=(bytes,))
    if envelope.ATTRIBUTE in attributes and (opened := _opened(content.body, attributes)):
        message, data.body_form = opened
        content.body = message.body
        content.properties = message.properties
        content.correlation_id = message.correlation_id
        content.content_type = message.content_type
        content.subject = message.subject
        content.reply_to = message.reply_to
        if message.message_id is not None:
            data.message_id = uuid_for(message.message_id, content.message_id)
            content.message_id = message.message_id
        # On a FIFO queue the group decides the order, so the session must be the same thing.
        session_id = message.session_id
        if session_id is not None and (not fifo or group_id_of(session_id) == content.session_id):
            data.group_id, content.session_id = content.session_id or "", session_id
    else:
        content.properties = envelope.unpack_plain("", attributes).properties


def _opened(
    body: bytes, attributes: envelope.Attributes
) -> tuple[Message, Literal["text", "base64", "empty"]] | None:
    """None unless the envelope is readable and the same body can be given back."""
    text = body.decode()
    try:
        message, fields = envelope.unpack(text, attributes)
    except envelope.UnreadableEnvelope:
        return None
    return (message, fields.body) if body_text(message.body, fields.body) == text else None


def body_text(body: bytes, form: str) -> str:
    if form == "text":
        return body.decode()
    return base64.b64encode(body).decode() if form == "base64" else envelope.EMPTY_BODY


def data_of(content: Content) -> MessageData | None:
    data = content.protocol_data.get(PROTOCOL)
    try:
        return None if data is None else _decode(data)
    except msgspec.DecodeError as error:
        raise StorageError(f"this release cannot read a message's SQS fields: {error}") from None


def message_id_of(content: Content) -> str:
    return shown_id(content, data_of(content) or FROM_ELSEWHERE)


def shown_id(content: Content, data: MessageData) -> str:
    """Always a UUID, because clients such as Spring Cloud AWS parse it as one."""
    if data.message_id:
        return data.message_id
    if is_uuid(content.message_id):
        return content.message_id
    # Neither of these changes when the message is redelivered, forwarded or dead-lettered.
    return uuid_for(content.message_id, f"{content.sent_at} {zlib.crc32(content.body)}")


def renamed(content: Content, unique: str) -> Content:
    """A message that was sent through SQS, under a new SQS id. Others are returned as they are."""
    data = data_of(content)
    if data is None:
        return content
    data.message_id = uuid_for(content.message_id, unique)
    return replace(content, protocol_data=content.protocol_data | {PROTOCOL: _encode(data)})


def as_message(content: Content, body: bytes) -> Message:
    """What `envelope.pack` needs of a message from another protocol."""
    # Set unchecked: other protocols have limits of their own, and a receive must not fail here.
    message = Message(body)
    message.message_id, message.session_id = content.message_id, content.session_id
    message.correlation_id, message.content_type = content.correlation_id, content.content_type
    message.subject, message.reply_to = content.subject, content.reply_to
    message.properties = content.properties
    return message


def attributes_from(plain: envelope.Attributes) -> MessageAttributes:
    return {
        name: AttributeValue(
            data_type=value["DataType"],
            string_value=value.get("StringValue"),
            binary_value=value.get("BinaryValue"),
        )
        for name, value in plain.items()
    }


def properties_from(attributes: MessageAttributes) -> Properties:
    return envelope.unpack_plain(
        "", msgspec.to_builtins(attributes, builtin_types=(bytes,))
    ).properties


def size_of(attributes: MessageAttributes | None) -> int:
    if not attributes:
        return 0
    return sum(
        len(name.encode()) + len(attribute.data_type.encode()) + len(value_bytes(attribute))
        for name, attribute in attributes.items()
    )


def value_bytes(attribute: AttributeValue) -> bytes:
    return attribute.binary_value or (attribute.string_value or "").encode()


def sequence_number(sequence: int) -> str:
    """Twenty digits like AWS's, so that it sorts the same as text and as a number."""
    return f"{sequence:020}"
