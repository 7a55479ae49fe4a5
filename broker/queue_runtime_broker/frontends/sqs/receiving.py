"""ReceiveMessage."""

import hashlib
from contextlib import nullcontext

from queue_runtime._model.arguments import Request
from queue_runtime._protocols.sqs.limits import (
    BATCH_ENTRIES,
    LONGEST_LOCK_SECONDS,
    LONGEST_POLL_SECONDS,
)
from queue_runtime_broker.core.commands import Receive
from queue_runtime_broker.engine.aws.queue_data import data_of
from queue_runtime_broker.engine.aws.sqs_messages import sequence_number
from queue_runtime_broker.engine.content import Delivery
from queue_runtime_broker.engine.names import sqs_name
from queue_runtime_broker.frontends.aws.shapes import Reply
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.common.long_text import LongText, off_loop_if_long
from queue_runtime_broker.frontends.sqs import errors, mapping, receipts, shapes
from queue_runtime_broker.frontends.sqs import message_attributes as attributes
from queue_runtime_broker.frontends.sqs.sending import check_token
from queue_runtime_broker.frontends.sqs.service import Queue, SqsRequest


async def receive_message(request: SqsRequest, params: shapes.ReceiveMessage) -> Reply:
    queue = await request.queue_at(params.queue_url, Right.LISTEN)
    command, wait = _command(queue, params), _wait(queue, params)
    stopping = request.service.context.stopping.is_set()
    async with request.key.until_withdrawn() if wait else nullcontext():
        deliveries = await queue.handle.receive(command, 0 if stopping else wait)
    if not deliveries:
        return {}
    bodies = [delivery.content.body for delivery in deliveries]
    view = await off_loop_if_long(bodies, lambda: list(map(_to_sqs_with_md5, deliveries)))
    pairs = zip(deliveries, view, strict=True)
    return {
        "Messages": [_message(request, queue, params, delivery, *body) for delivery, body in pairs]
    }


def _to_sqs_with_md5(delivery: Delivery) -> tuple[mapping.SqsMessage, str]:
    view = mapping.to_sqs(delivery)
    digest = hashlib.md5(usedforsecurity=False)
    for part in view.body.slices() if isinstance(view.body, LongText) else [view.body]:
        digest.update(part.encode())
    return view, digest.hexdigest()


def _command(queue: Queue, params: shapes.ReceiveMessage) -> Receive:
    command = Receive(grouped=queue.settings.sessions, chained=not queue.settings.sessions)
    if (count := params.max_number_of_messages) is not None:
        command.max_messages = errors.in_range("MaxNumberOfMessages", count, 1, BATCH_ENTRIES)
    if (seconds := params.visibility_timeout) is not None:
        command.lock_ms = (
            errors.in_range("VisibilityTimeout", seconds, 0, LONGEST_LOCK_SECONDS) * 1000
        )
    if (attempt := params.receive_request_attempt_id) is not None and command.grouped:
        check_token("ReceiveRequestAttemptId", attempt)
        command.request = Request(attempt, 0)
    return command


def _wait(queue: Queue, params: shapes.ReceiveMessage) -> int:
    if params.wait_time_seconds is None:
        return int(data_of(queue.settings).attributes.get("ReceiveMessageWaitTimeSeconds", 0))
    if not 0 <= params.wait_time_seconds <= LONGEST_POLL_SECONDS:
        reason = f"Must be >= 0 and <= {LONGEST_POLL_SECONDS}, if provided."
        raise errors.invalid_value("WaitTimeSeconds", params.wait_time_seconds, reason)
    return params.wait_time_seconds


def _message(
    request: SqsRequest,
    queue: Queue,
    params: shapes.ReceiveMessage,
    delivery: Delivery,
    view: mapping.SqsMessage,
    md5: str,
) -> Reply:
    received_at = request.engine.log_clock.now()
    if params.receive_request_attempt_id is not None:
        # A repeat must return the same handle, and only a first delivery's time is recorded.
        first = delivery.entry.first_received_at + request.engine.log_clock.skew()
        received_at = first if delivery.entry.deliveries == 1 else 0
    message: Reply = {
        "MessageId": view.message_id,
        "ReceiptHandle": receipts.handle_of(queue.name, delivery.token, received_at),
        "MD5OfBody": md5,
        "Body": view.body,
    }
    if params.attribute_names or params.message_system_attribute_names:
        wanted = {*(params.attribute_names or ()), *(params.message_system_attribute_names or ())}
        system = {
            name: value
            for name, value in _system_attributes(request, queue, delivery, view).items()
            if value and (name in wanted or "All" in wanted)
        }
        if system:
            message["Attributes"] = system
    if chosen := attributes.selected(view.attributes, params.message_attribute_names or ()):
        message["MD5OfMessageAttributes"] = attributes.digest(chosen)
        message["MessageAttributes"] = chosen
    return message


def _system_attributes(
    request: SqsRequest, queue: Queue, delivery: Delivery, view: mapping.SqsMessage
) -> dict[str, str | None]:
    entry, content, fifo = delivery.entry, delivery.content, queue.settings.sessions
    source = mapping.dead_letter_source(content)
    # A dead letter starts afresh in a FIFO queue, and keeps its age in a standard one.
    afresh = fifo and source is not None
    system = {
        "SenderId": view.data.sender or request.service.section.account_id,
        "SentTimestamp": str((not afresh and content.sent_at) or entry.enqueued_at),
        "ApproximateReceiveCount": str(entry.deliveries),
        "ApproximateFirstReceiveTimestamp": str(entry.first_received_at),
        "MessageGroupId": view.group_id,
        attributes.TRACE_HEADER: view.data.trace_header,
    }
    if fifo:
        given = None if afresh else view.data.deduplication_id
        system["MessageDeduplicationId"] = given or view.message_id
        system["SequenceNumber"] = sequence_number(entry.sequence)
    if source is not None:
        system["DeadLetterQueueSourceArn"] = request.arn_prefix + sqs_name(source, fifo)
    return system
