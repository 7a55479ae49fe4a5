"""Running a move's steps concurrently, with bounds on tasks and rate."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import TypeVar

T = TypeVar("T")

Step = Callable[[Callable[[], None]], Awaitable[bool]]
"""Does one piece of work, or returns False. It calls its argument whenever it finds some."""


@contextlib.asynccontextmanager
async def _task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A group that fails with its first error, so that callers can catch a `QueueError`."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def for_each(
    items: Iterable[T], max_tasks: int, step: Callable[[T], Awaitable[None]]
) -> None:
    remaining = list(items)[::-1]

    async def work() -> None:
        while remaining:
            await step(remaining.pop())

    async with _task_group() as group:
        for _ in range(min(max_tasks, len(remaining))):
            group.create_task(work())


async def until_idle(step: Step, max_tasks: int) -> None:
    """Repeat `step` until it finds nothing. Start with one task, and add more as work appears."""
    working = 0

    def add_tasks() -> None:
        nonlocal working
        for _ in range(min(2, max_tasks - working)):
            working += 1
            group.create_task(work())

    async def work() -> None:
        nonlocal working
        while await step(add_tasks):
            pass
        working -= 1

    async with _task_group() as group:
        working = 1
        group.create_task(work())


class RateLimiter:
    """Spaces batches so that no more than `rate` messages go in a second."""

    def __init__(self, rate: float | None) -> None:
        self._rate = rate
        self._free_at = 0.0

    def batch(self, most: int) -> int:
        return most if self._rate is None else max(1, min(most, int(self._rate / 10)))

    def delay(self, count: int) -> float:
        """Reserve time for `count` messages, and say how long to wait before they go."""
        if self._rate is None:
            return 0
        now = time.monotonic()
        start = max(now, self._free_at)
        self._free_at = start + count / self._rate
        return start - now
