"""The steps of a redrive or a purge.

The client cannot repeat such a run, and the Standard tier throttles any that is long. So here each
step waits that out, and a run is not left with messages copied or locked but not completed.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from queue_runtime._providers.protocol import Request
from queue_runtime._providers.servicebus import limits
from queue_runtime._providers.servicebus.envelope import Stored
from queue_runtime._providers.servicebus.inbox import COMPLETE, Delivery, Inbox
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
"""What stops a run that is worth starting again."""

_PAUSES = (0.05, 0.25, 1, 2, 2, 2, 2)
_UNAVAILABLE = (Throttled, ConnectionFailed)
_STEP = Request("step", 0)


async def patiently(
    step: Callable[[], Awaitable[T]], passing: tuple[type[QueueError], ...] = (Throttled,)
) -> T:
    for pause in _PAUSES:
        try:
            return await step()
        except passing:
            await asyncio.sleep(pause)
    return await step()


async def complete(inbox: Inbox, deliveries: Sequence[Delivery]) -> None:
    await patiently(partial(inbox.settle, deliveries, COMPLETE, _STEP), _UNAVAILABLE)


async def pages(inbox: Inbox) -> AsyncIterator[list[Stored]]:
    start = 0
    while page := await patiently(partial(inbox.peek, start, limits.PEEK_MESSAGES)):
        yield page
        start = max(start, page[-1].sequence_number) + 1
