"""Long loops that let the event loop serve requests in between."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from typing import TypeVar

T = TypeVar("T")

_TURN_SECONDS = 0.002
# A short loop never pauses, so that its order of events does not depend on the machine's speed.
_SHORT = 100


async def in_turns(items: Sequence[T]) -> AsyncIterator[T]:
    """The items, with a pause after every two milliseconds of the caller's work on them."""
    started = time.monotonic()
    for item in items:
        yield item
        if len(items) > _SHORT and time.monotonic() - started > _TURN_SECONDS:
            await asyncio.sleep(0)
            started = time.monotonic()


async def slices_in_turns(items: Sequence[T], size: int) -> AsyncIterator[Sequence[T]]:
    """For work that is too light to pause after each item. It pauses between the slices."""
    for start in range(0, len(items), size):
        if start:
            await asyncio.sleep(0)
        yield items[start : start + size]
