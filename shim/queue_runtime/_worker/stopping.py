"""Asking a worker to stop."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class StopRequest:
    """A request to stop. It cancels waits for new messages, but not running handlers."""

    def __init__(self, on_request: Callable[[], None]) -> None:
        self._on_request = on_request
        self.requested = False
        self.failure: BaseException | None = None
        self._waits: set[asyncio.Future[Any]] = set()

    def request(self) -> None:
        self.requested = True
        self._on_request()
        # A cancelled receive releases what it locked. A second cancel would interrupt that.
        while self._waits:
            self._waits.pop().cancel()

    def fail(self, error: BaseException) -> None:
        """Finish what is held, as after `stop()`, and then have `run()` raise `error`."""
        if self.failure is None:
            self.failure = error
        self.request()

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
