"""The long polls under way, which the server may have to end early."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from queue_runtime.errors import ConnectionFailed, QueueError
from queue_runtime_broker.frontends.native.load import Load

T = TypeVar("T")


class Interrupted(ConnectionFailed):
    """The server ended a long poll early."""


class LongPolls:
    def __init__(self, load: Load) -> None:
        self._quota = load.long_polls
        self._loop = asyncio.get_running_loop()
        self._waiting: set[asyncio.Task[Any]] = set()
        """The tasks in `run` that `interrupt` has not cancelled."""
        self._reason: str | None = None

    async def run(self, poll: Coroutine[Any, Any, T]) -> T:
        try:
            if self._reason is not None:
                raise Interrupted(self._reason)
            self._quota.take()
        except QueueError:
            poll.close()
            raise
        task = asyncio.current_task(self._loop)
        assert task is not None
        self._waiting.add(task)
        try:
            return await poll
        except asyncio.CancelledError:
            if task in self._waiting or task.cancelling() > 1:
                raise
            raise Interrupted(self._reason or "the wait was ended early") from None
        finally:
            self._quota.give()
            if task in self._waiting:
                self._waiting.remove(task)
            else:
                task.uncancel()

    def interrupt(self, reason: str) -> None:
        """End every wait, and refuse new ones until `resume`."""
        self._reason = reason
        while self._waiting:
            self._waiting.pop().cancel()

    def resume(self) -> None:
        self._reason = None
