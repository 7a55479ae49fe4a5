"""A message as SQS clients see it, and as the broker stores it for every protocol."""

import base64
import zlib
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from queue_runtime._model.body_text import decoded_slices
from queue_runtime._model.messages import Message
from queue_runtime._protocols.sqs import envelope
from queue_runtime._protocols.sqs.names import group_id_of
from queue_runtime._protocols.sqs.text import is_legal_utf8
from queue_runtime.errors import StorageError
from queue_runtime_broker.core.message_uuids import is_uuid, uuid_for
from queue_runtime_broker.engine.content import Content, Delivery
from queue_runtime_broker.frontends.common.long_text import LONG_BYTES, LongText
from queue_runtime_broker.frontends.sqs.queue_data import PROTOCOL
from queue_runtime_broker.frontends.sqs.shapes import AttributeValue, MessageAttributes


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


class SqsMessage(NamedTuple):
    message_id: str
    body: str | LongText
    attributes: MessageAttributes
    group_id: str | None
    data: MessageData


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(MessageData).decode
_FROM_ELSEWHERE = MessageData(1)
# The envelope says only whether a body is in base64, so a short one is packed for a long one.
_STAND_INS = {False: b"text", True: b"\0"}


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
    return (message, fields.body) if _body_text(message.body, fields.body) == text else None


def _body_text(body: bytes, form: str) -> str:
    if form == "text":
        return body.decode()
    return base64.b64encode(body).decode() if form == "base64" else envelope.EMPTY_BODY


def _data_of(content: Content) -> MessageData | None:
    data = content.protocol_data.get(PROTOCOL)
    try:
        return None if data is None else _decode(data)
    except msgspec.DecodeError as error:
        raise StorageError(f"this release cannot read a message's SQS fields: {error}") from None


def message_id_of(content: Content) -> str:
    return _message_id(content, _data_of(content) or _FROM_ELSEWHERE)


def _message_id(content: Content, data: MessageData) -> str:
    """Always a UUID, because clients such as Spring Cloud AWS parse it as one."""
    if data.message_id:
        return data.message_id
    if is_uuid(content.message_id):
        return content.message_id
    # Neither of these changes when the message is redelivered, forwarded or dead-lettered.
    return uuid_for(content.message_id, f"{content.sent_at} {zlib.crc32(content.body)}")


def renamed(content: Content, unique: str) -> Content:
    """A message that was sent through SQS, under a new SQS id. Others are returned as they are."""
    data = _data_of(content)
    if data is None:
        return content
    data.message_id = uuid_for(content.message_id, unique)
    return replace(content, protocol_data=content.protocol_data | {PROTOCOL: _encode(data)})


def to_sqs(delivery: Delivery) -> SqsMessage:
    content = delivery.content
    data = _data_of(content)
    if data is None or delivery.changed_properties:
        return _packed(content, data or _FROM_ELSEWHERE)
    return SqsMessage(
        _message_id(content, data),
        _body_text(content.body, data.body_form),
        data.attributes or {},
        content.session_id if data.group_id is None else data.group_id,
        data,
    )


def _packed(content: Content, data: MessageData) -> SqsMessage:
    """A message from another protocol. What SQS cannot express goes into the envelope."""
    message_id = _message_id(content, data)
    group_id = None if content.session_id is None else group_id_of(content.session_id)

    long = _long_text(content.body)
    # Set unchecked: other protocols have limits of their own, and a receive must not fail here.
    message = Message(content.body if long is None else _STAND_INS[long.as_base64])
    message.message_id, message.session_id = content.message_id, content.session_id
    message.correlation_id, message.content_type = content.correlation_id, content.content_type
    message.subject, message.reply_to = content.subject, content.reply_to
    message.properties = content.properties
    with_ids = (message_id, group_id) != (content.message_id, content.session_id)
    body, plain = envelope.pack(message, with_ids=with_ids)
    attributes = {
        name: AttributeValue(
            data_type=value["DataType"],
            string_value=value.get("StringValue"),
            binary_value=value.get("BinaryValue"),
        )
        for name, value in plain.items()
    }
    return SqsMessage(message_id, long or body, attributes, group_id, data)


def _long_text(body: bytes) -> LongText | None:
    if len(body) <= LONG_BYTES:
        return None
    try:
        legal = all(is_legal_utf8(part.encode()) for part in decoded_slices(body))
    except UnicodeDecodeError:
        legal = False
    return LongText(body, as_base64=not legal)


def dead_letter_source(content: Content) -> str | None:
    """The queue that dead-lettered the message into this one. Plain forwarding gives no reason."""
    origin = content.origin
    return origin.queue if origin is not None and origin.reason is not None else None
