"""A message as SQS clients see it, whichever protocol sent it."""

from typing import NamedTuple

from queue_runtime._model.body_text import decoded_slices
from queue_runtime._protocols.sqs import envelope
from queue_runtime._protocols.sqs.names import group_id_of
from queue_runtime._protocols.sqs.text import is_legal_utf8
from queue_runtime_broker.engine.aws.sqs_messages import (
    FROM_ELSEWHERE,
    MessageAttributes,
    MessageData,
    as_message,
    attributes_from,
    body_text,
    data_of,
    shown_id,
)
from queue_runtime_broker.engine.content import Content, Delivery
from queue_runtime_broker.frontends.common.long_text import LONG_BYTES, LongText


class SqsMessage(NamedTuple):
    message_id: str
    body: str | LongText
    attributes: MessageAttributes
    group_id: str | None
    data: MessageData


# The envelope says only whether a body is in base64, so a short one is packed for a long one.
_STAND_INS = {False: b"text", True: b"\0"}


def to_sqs(delivery: Delivery) -> SqsMessage:
    content = delivery.content
    data = data_of(content)
    if data is None or delivery.changed_properties:
        return _packed(content, data or FROM_ELSEWHERE)
    return SqsMessage(
        shown_id(content, data),
        body_text(content.body, data.body_form),
        data.attributes or {},
        content.session_id if data.group_id is None else data.group_id,
        data,
    )


def _packed(content: Content, data: MessageData) -> SqsMessage:
    """A message from another protocol. What SQS cannot express goes into the envelope."""
    message_id = shown_id(content, data)
    group_id = None if content.session_id is None else group_id_of(content.session_id)

    long = _long_text(content.body)
    message = as_message(content, content.body if long is None else _STAND_INS[long.as_base64])
    with_ids = (message_id, group_id) != (content.message_id, content.session_id)
    body, plain = envelope.pack(message, with_ids=with_ids)
    return SqsMessage(message_id, long or body, attributes_from(plain), group_id, data)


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
