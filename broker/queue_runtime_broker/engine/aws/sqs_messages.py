"""How a message that an SQS client sent, or that SNS delivered, is stored for every protocol."""

import zlib
from typing import Literal

import msgspec
from msgspec.structs import replace

from queue_runtime._model.messages import Message
from queue_runtime._model.properties import Properties
from queue_runtime._protocols.sqs import envelope, protocol_data
from queue_runtime._protocols.sqs.names import group_id_of
from queue_runtime._protocols.sqs.protocol_data import AttributeValue as AttributeValue
from queue_runtime._protocols.sqs.protocol_data import MessageAttributes as MessageAttributes
from queue_runtime._protocols.sqs.protocol_data import MessageData as MessageData
from queue_runtime._protocols.sqs.protocol_data import attributes_from as attributes_from
from queue_runtime._protocols.sqs.protocol_data import body_text as body_text
from queue_runtime_broker.core.message_uuids import is_uuid, uuid_for
from queue_runtime_broker.engine.aws.queue_data import PROTOCOL
from queue_runtime_broker.engine.content import Content

FROM_ELSEWHERE = MessageData(1)


def to_content(content: Content, data: MessageData, fifo: bool) -> Content:
    """Complete the content of an SQS send: convert its attributes and unpack any envelope."""
    if data.attributes:
        _unpack(content, data, fifo)
    content.protocol_data = {PROTOCOL: protocol_data.packed(data)}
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


def data_of(content: Content) -> MessageData | None:
    return protocol_data.unpacked(content.protocol_data)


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
    return replace(
        content, protocol_data=content.protocol_data | {PROTOCOL: protocol_data.packed(data)}
    )


def as_message(content: Content, body: bytes) -> Message:
    """What `envelope.pack` needs of a message from another protocol."""
    # Set unchecked: other protocols have limits of their own, and a receive must not fail here.
    message = Message(body)
    message.message_id, message.session_id = content.message_id, content.session_id
    message.correlation_id, message.content_type = content.correlation_id, content.content_type
    message.subject, message.reply_to = content.subject, content.reply_to
    message.properties = content.properties
    return message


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
