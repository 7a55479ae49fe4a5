"""The long polls under way, which the server may have to end early."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from queue_runtime.errors import ConnectionFailed
from queue_runtime_broker.frontends.native.load import Load

T = TypeVar("T")


class Interrupted(ConnectionFailed):
    """The server ended a long poll early."""


class LongPolls:
    def __init__(self, load: Load) -> None:
        self._quota = load.long_polls
        self._waits: set[asyncio.Timeout] = set()
        self._reason: str | None = None

    async def run(self, poll: Callable[[], Awaitable[T]]) -> T:
        if self._reason is not None:
            raise Interrupted(self._reason)
        self._quota.take()
        wait = asyncio.timeout(None)
        try:
            async with wait:
                self._waits.add(wait)
                return await poll()
        except TimeoutError:
            raise Interrupted(self._reason or "the wait was ended early") from None
        finally:
            self._waits.discard(wait)
            self._quota.give()

    def interrupt(self, reason: str) -> None:
        """End every wait, and refuse new ones until `resume`."""
        self._reason = reason
        while self._waits:
            self._waits.pop().reschedule(0)

    def resume(self) -> None:
        self._reason = None
