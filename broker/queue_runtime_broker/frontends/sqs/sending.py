"""SendMessage and SendMessageBatch."""

import hashlib

from queue_runtime._protocols.sqs import text
from queue_runtime._protocols.sqs.limits import (
    DUPLICATE_WINDOW_SECONDS,
    LONGEST_DELAY_SECONDS,
    MESSAGE_BYTES,
)
from queue_runtime._protocols.sqs.names import FIFO_ID
from queue_runtime_broker.core.commands import NewMessage, Send, SendReply
from queue_runtime_broker.engine.aws import sqs_messages
from queue_runtime_broker.engine.aws.queue_data import data_of, delay
from queue_runtime_broker.engine.content import Content, encode_content
from queue_runtime_broker.frontends.aws.errors import AwsError, invalid_parameter, missing_parameter
from queue_runtime_broker.frontends.aws.shapes import Reply
from queue_runtime_broker.frontends.common.access import ANYONE, Right
from queue_runtime_broker.frontends.sqs import batches, errors, shapes
from queue_runtime_broker.frontends.sqs import message_attributes as attributes
from queue_runtime_broker.frontends.sqs.queue_attributes import max_message_size
from queue_runtime_broker.frontends.sqs.service import Queue, SqsRequest


async def send_message(request: SqsRequest, message: shapes.SendMessage) -> Reply:
    queue = await request.queue_at(message.queue_url, Right.SEND)
    new_message, reply = _prepared(request, queue, message, message.message_body.encode())
    [accepted] = await queue.handle.run(Send([new_message]))
    if queue.settings.sessions:
        await _add_fifo_fields(request, queue, reply, accepted)
    return reply


async def send_message_batch(request: SqsRequest, batch: shapes.SendMessageBatch) -> Reply:
    queue = await request.queue_at(batch.queue_url, Right.SEND)
    entries = batches.checked("SendMessageBatch", batch.entries)
    bodies = [entry.message_body.encode() for entry in entries]
    _check_whole_batch(queue, entries, bodies)

    outcomes: list[Reply | AwsError] = []
    new_messages, replies = [], []
    for entry, body in zip(entries, bodies, strict=True):
        try:
            new_message, reply = _prepared(request, queue, entry, body)
        except AwsError as error:
            outcomes.append(error)
        else:
            new_messages.append(new_message)
            replies.append(reply)
            outcomes.append(reply)
    if new_messages:
        results = await queue.handle.run(Send(new_messages))
        if queue.settings.sessions:
            for reply, accepted in zip(replies, results, strict=True):
                await _add_fifo_fields(request, queue, reply, accepted)
    return batches.reply(entries, outcomes)


def batch_too_long(sent: object, status: int = 400) -> AwsError:
    message = (
        f"Batch requests cannot be longer than {MESSAGE_BYTES} bytes. You have sent {sent} bytes."
    )
    return errors.legacy("BatchRequestTooLong", message, status)


def _check_whole_batch(
    queue: Queue, entries: list[shapes.SendMessage], bodies: list[bytes]
) -> None:
    size = sum(map(len, bodies)) + sum(sqs_messages.size_of(e.message_attributes) for e in entries)
    if size > MESSAGE_BYTES:
        raise batch_too_long(size)
    if queue.settings.sessions:
        for entry in entries:
            if entry.message_group_id is None:
                raise invalid_parameter("The request must contain the parameter MessageGroupId.")
            _require_deduplication(queue, entry)


def _prepared(
    request: SqsRequest, queue: Queue, message: shapes.SendMessage, body: bytes
) -> tuple[NewMessage, Reply]:
    """Check one message, and make what the engine stores and what the sender is told."""
    size = _checked_size(queue, message, body)
    reply = {"MD5OfMessageBody": attributes.md5(body)}
    data = sqs_messages.MessageData(
        version=1, sender=None if request.key is ANYONE else request.key.name
    )
    if message.message_attributes:
        attributes.check(message.message_attributes)
        reply["MD5OfMessageAttributes"] = attributes.digest(message.message_attributes)
        data.spellings = attributes.spellings(message.message_attributes)
        data.attributes = attributes.as_stored(message.message_attributes)
    if message.message_system_attributes:
        data.trace_header = attributes.trace_header(message.message_system_attributes)
        reply["MD5OfMessageSystemAttributes"] = attributes.digest(message.message_system_attributes)
    elif request.http_request is not None:
        data.trace_header = attributes.trace_header_of(request.http_request.headers)
    if message.message_group_id is not None:
        check_token("MessageGroupId", message.message_group_id)

    keys = []
    if fifo := queue.settings.sessions:
        data.deduplication_id, key = _deduplication(queue, message, body)
        keys.append((key, DUPLICATE_WINDOW_SECONDS * 1000))
    elif message.message_deduplication_id is not None:
        raise errors.wrong_queue_type("MessageDeduplicationId", message.message_deduplication_id)
    now = request.engine.now()
    content = Content(body, request.service.ids.next(), now, message.message_group_id)
    new_message = encode_content(
        sqs_messages.to_content(content, data, fifo),
        size=size,
        delay_ms=_delay(queue, message.delay_seconds) * 1000,
        duplicate_keys=keys,
        detect_duplicates=False,
    )
    new_message.tenant = request.service.tenant_of(message.message_group_id)
    reply["MessageId"] = data.message_id or content.message_id
    if fifo and (held_until := data_of(queue.settings).held_until):
        new_message.delay_ms = max(
            new_message.delay_ms, held_until - request.engine.log_clock.now()
        )
    return new_message, reply


def _checked_size(queue: Queue, message: shapes.SendMessage, body: bytes) -> int:
    if not body:
        raise missing_parameter("MessageBody")
    size = len(body) + sqs_messages.size_of(message.message_attributes)
    if size > (limit := max_message_size(queue.settings)):
        raise errors.message_too_long(limit)
    if not text.is_legal_utf8(body):
        problem = f"Invalid characters found. Valid unicode characters are {text.ALLOWED}"
        raise AwsError("InvalidMessageContents", problem)
    return size


def _delay(queue: Queue, asked: int | None) -> int:
    if asked and not 0 <= asked <= LONGEST_DELAY_SECONDS:
        reason = f"DelaySeconds must be >= 0 and <= {LONGEST_DELAY_SECONDS}."
        raise errors.invalid_value("DelaySeconds", asked, reason)
    if asked and queue.settings.sessions:
        raise errors.wrong_queue_type("DelaySeconds", asked)
    if asked is None or queue.settings.sessions:
        return delay(queue.settings)
    return asked


def check_token(parameter: str, value: str) -> None:
    if not FIFO_ID.fullmatch(value):
        reason = "can only include alphanumeric and punctuation characters. 1 to 128 in length."
        raise errors.invalid_value(parameter, value, f"{parameter} {reason}")


def _require_deduplication(queue: Queue, message: shapes.SendMessage) -> None:
    by_content = data_of(queue.settings).attributes.get("ContentBasedDeduplication") == "true"
    if message.message_deduplication_id is None and not by_content:
        raise invalid_parameter(
            "The queue should either have ContentBasedDeduplication enabled "
            "or MessageDeduplicationId provided explicitly"
        )


def _deduplication(queue: Queue, message: shapes.SendMessage, body: bytes) -> tuple[str, str]:
    """A FIFO message's deduplication id, and the key under which the queue remembers it."""
    if message.message_group_id is None:
        raise missing_parameter("MessageGroupId")
    _require_deduplication(queue, message)
    given = message.message_deduplication_id
    if given is None:
        given = hashlib.sha256(body).hexdigest()
    check_token("MessageDeduplicationId", given)
    by_group = data_of(queue.settings).attributes.get("DeduplicationScope") == "messageGroup"
    # Neither id can hold a space.
    return given, f"sqs {message.message_group_id if by_group else ''} {given}"


async def _add_fifo_fields(
    request: SqsRequest, queue: Queue, reply: Reply, accepted: SendReply
) -> None:
    reply["SequenceNumber"] = sqs_messages.sequence_number(accepted.sequence)
    if accepted.duplicate:
        stored = request.engine.stored_messages(await queue.handle.stream_id())
        if (first := await stored.content(accepted.sequence)) is not None:
            reply["MessageId"] = sqs_messages.message_id_of(first)
