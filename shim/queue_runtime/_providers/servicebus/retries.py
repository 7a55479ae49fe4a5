"""Retries for the steps of a redrive or a purge.

The client does not retry these operations as a whole, and the Standard tier throttles long ones.
So each step is retried here, to avoid leaving messages copied or locked but not completed.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from queue_runtime._model.arguments import Request
from queue_runtime._providers.servicebus import limits
from queue_runtime._providers.servicebus.envelope import StoredMessage
from queue_runtime._providers.servicebus.receiving import (
    COMPLETE,
    Delivery,
    EntityReceiver,
    partition_of,
)
from queue_runtime.errors import (
    BatchFailed,
    ConnectionFailed,
    LockLost,
    QueueError,
    Throttled,
    TransientError,
)

T = TypeVar("T")

INTERRUPTIONS = (TransientError, LockLost, BatchFailed)
"""The errors after which a run is worth starting again."""

_RETRY_DELAYS = (0.05, 0.25, 1, 2, 2, 2, 2)
_UNAVAILABLE = (Throttled, ConnectionFailed)
_STEP = Request("step", 0)


async def with_retries(
    step: Callable[[], Awaitable[T]], retryable: tuple[type[QueueError], ...] = (Throttled,)
) -> T:
    for pause in _RETRY_DELAYS:
        try:
            return await step()
        except retryable:
            await asyncio.sleep(pause)
    return await step()


async def complete(receiver: EntityReceiver, deliveries: Sequence[Delivery]) -> None:
    await with_retries(partial(receiver.settle, deliveries, COMPLETE, _STEP), _UNAVAILABLE)


async def pages(
    receiver: EntityReceiver, is_last: Callable[[StoredMessage], bool] = lambda _: False
) -> AsyncIterator[list[StoredMessage]]:
    """Peek at everything. A page whose last message `is_last` ends the walk of its partition."""
    start = 0
    while page := await with_retries(partial(receiver.peek, start, limits.PEEK_MESSAGES)):
        yield page
        start = max(start, page[-1].sequence_number) + 1
        if is_last(page[-1]):
            if not partition_of(start):
                return
            start = (partition_of(start) + 1) << limits.PARTITION_SHIFT
