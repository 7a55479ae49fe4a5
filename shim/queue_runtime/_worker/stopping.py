"""Asking a worker to stop."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class StopRequest:
    """A request to stop. It cancels waits for new messages, but not running handlers."""

    def __init__(self) -> None:
        self.requested = False
        self._waits: set[asyncio.Future[Any]] = set()

    def request(self) -> None:
        self.requested = True
        # A cancelled receive releases what it locked. A second cancel would interrupt that.
        while self._waits:
            self._waits.pop().cancel()

    async def unless_stopped(self, waiting: Coroutine[Any, Any, T]) -> T | None:
        """The result of `waiting`, or None if a stop came first."""
        if self.requested:
            waiting.close()
            return None
        wait = asyncio.ensure_future(waiting)
        self._waits.add(wait)
        try:
            return await wait
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise
            return None
        finally:
            self._waits.discard(wait)
