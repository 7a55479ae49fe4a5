"""DeleteMessage, ChangeMessageVisibility and their batch forms.

On a standard queue an old handle changes the visibility of a later delivery, as it does on AWS,
unless another protocol has had the message since: those promise their receivers an exclusive lock.
An old handle never deletes a later delivery. It is told of success, which AWS allows.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from queue_runtime._model.arguments import Action
from queue_runtime._protocols.sqs.limits import LONGEST_LOCK_SECONDS
from queue_runtime.errors import LockLost, QueueError
from queue_runtime_broker.core.commands import Peek, Renew, Settle
from queue_runtime_broker.core.state.records import Entry
from queue_runtime_broker.core.tokens import current_token, sequence_of
from queue_runtime_broker.frontends.aws.errors import AwsError, missing_parameter
from queue_runtime_broker.frontends.aws.shapes import Reply
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.sqs import batches, errors, receipts, shapes
from queue_runtime_broker.frontends.sqs.service import Queue, SqsRequest


async def delete_message(request: SqsRequest, params: shapes.DeleteMessage) -> None:
    await _delete(await request.queue_at(params.queue_url, Right.LISTEN), params)


async def delete_message_batch(request: SqsRequest, batch: shapes.DeleteMessageBatch) -> Reply:
    queue = await request.queue_at(batch.queue_url, Right.LISTEN)
    entries = batches.checked("DeleteMessageBatch", batch.entries)
    # Usually every handle is valid, so try them all in one command.
    with suppress(AwsError, LockLost):
        tokens = [receipts.read(queue.name, entry.receipt_handle).token for entry in entries]
        await queue.handle.run(Settle(tokens, Action.COMPLETE, late=True))
        return batches.reply(entries, [None] * len(entries))
    outcomes = await asyncio.gather(*(_outcome(_delete(queue, entry)) for entry in entries))
    return batches.reply(entries, outcomes)


async def change_message_visibility(
    request: SqsRequest, params: shapes.ChangeMessageVisibility
) -> None:
    await _change(request, await request.queue_at(params.queue_url, Right.LISTEN), params)


async def change_message_visibility_batch(
    request: SqsRequest, batch: shapes.ChangeMessageVisibilityBatch
) -> Reply:
    queue = await request.queue_at(batch.queue_url, Right.LISTEN)
    entries = batches.checked("ChangeMessageVisibilityBatch", batch.entries)
    outcomes = await asyncio.gather(*(_outcome(_change(request, queue, e)) for e in entries))
    return batches.reply(entries, outcomes)


async def _outcome(attempt: Awaitable[None]) -> AwsError | None:
    try:
        await attempt
    except AwsError as error:
        return error
    except QueueError as error:
        return errors.translated(error)
    return None


def _receipt(queue: Queue, handle: str) -> receipts.Receipt:
    if not handle:
        raise missing_parameter("ReceiptHandle")
    return receipts.read(queue.name, handle)


async def _delete(queue: Queue, params: shapes.DeleteMessage) -> None:
    token = _receipt(queue, params.receipt_handle).token
    try:
        await queue.handle.run(Settle([token], Action.COMPLETE, late=True))
    except LockLost:
        # If the message is gone, this is most likely an SDK's retry of a delete that worked.
        if queue.settings.sessions and await _entry_of(queue, token):
            raise _expired(params.receipt_handle) from None


async def _change(
    request: SqsRequest, queue: Queue, params: shapes.ChangeMessageVisibility
) -> None:
    token, received_at = _receipt(queue, params.receipt_handle)
    held_ms = request.engine.log_clock.now() - received_at if received_at else 0
    lock_ms = _checked_visibility(params.visibility_timeout, held_ms)
    with suppress(LockLost):
        return await _hide(queue, token, lock_ms)
    entry = await _entry_of(queue, token)
    if entry is None:
        reason = "Message does not exist or is not available for visibility timeout change."
        raise errors.invalid_value("ReceiptHandle", params.receipt_handle, reason)
    if queue.settings.sessions:
        raise _expired(params.receipt_handle)
    if later := current_token(token, entry.lock):
        with suppress(LockLost):
            await _hide(queue, later, lock_ms)


async def _hide(queue: Queue, token: bytes, lock_ms: int) -> None:
    if lock_ms:
        await queue.handle.run(Renew([token], lock_ms, late=True))
    else:
        await queue.handle.run(Settle([token], Action.ABANDON, late=True))


def _checked_visibility(seconds: int | None, held_ms: int) -> int:
    if seconds is None:
        raise missing_parameter("VisibilityTimeout")
    errors.in_range("VisibilityTimeout", seconds, 0, LONGEST_LOCK_SECONDS)
    if seconds and held_ms // 1000 + seconds > LONGEST_LOCK_SECONDS:
        limit = f"the limit [{LONGEST_LOCK_SECONDS} seconds]"
        reason = f"Total VisibilityTimeout for the message is beyond {limit}"
        raise errors.invalid_value("VisibilityTimeout", seconds, reason)
    return seconds * 1000


async def _entry_of(queue: Queue, token: bytes) -> Entry | None:
    found = await queue.handle.run(Peek(sequences=[sequence_of(token)]))
    return found[0].entry if found else None


def _expired(handle: str) -> AwsError:
    return errors.invalid_value("ReceiptHandle", handle, "The receipt handle has expired.")
