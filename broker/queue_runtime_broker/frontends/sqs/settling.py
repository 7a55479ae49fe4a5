"""DeleteMessage, ChangeMessageVisibility and their batch forms.

A handle only ever acts on its own delivery. Where AWS reports success for a stale handle, so
does this, but nothing changes.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from queue_runtime._model.arguments import Action
from queue_runtime._protocols.sqs.limits import LONGEST_LOCK_SECONDS
from queue_runtime.errors import LockLost, QueueError
from queue_runtime_broker.core.commands import Peek, Renew, Settle
from queue_runtime_broker.core.tokens import sequence_of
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
        if queue.settings.sessions and await _still_exists(queue, token):
            raise _expired(params.receipt_handle) from None


async def _change(
    request: SqsRequest, queue: Queue, params: shapes.ChangeMessageVisibility
) -> None:
    token, received_at = _receipt(queue, params.receipt_handle)
    held_ms = request.engine.log_clock.now() - received_at if received_at else 0
    lock_ms = _checked_visibility(params.visibility_timeout, held_ms)
    try:
        if lock_ms:
            await queue.handle.run(Renew([token], lock_ms, late=True))
        else:
            await queue.handle.run(Settle([token], Action.ABANDON, late=True))
    except LockLost:
        if not await _still_exists(queue, token):
            reason = "Message does not exist or is not available for visibility timeout change."
            raise errors.invalid_value("ReceiptHandle", params.receipt_handle, reason) from None
        if queue.settings.sessions:
            raise _expired(params.receipt_handle) from None


def _checked_visibility(seconds: int | None, held_ms: int) -> int:
    if seconds is None:
        raise missing_parameter("VisibilityTimeout")
    errors.in_range("VisibilityTimeout", seconds, 0, LONGEST_LOCK_SECONDS)
    if seconds and held_ms // 1000 + seconds > LONGEST_LOCK_SECONDS:
        limit = f"the limit [{LONGEST_LOCK_SECONDS} seconds]"
        reason = f"Total VisibilityTimeout for the message is beyond {limit}"
        raise errors.invalid_value("VisibilityTimeout", seconds, reason)
    return seconds * 1000


async def _still_exists(queue: Queue, token: bytes) -> bool:
    return bool(await queue.handle.run(Peek(sequences=[sequence_of(token)])))


def _expired(handle: str) -> AwsError:
    return errors.invalid_value("ReceiptHandle", handle, "The receipt handle has expired.")
