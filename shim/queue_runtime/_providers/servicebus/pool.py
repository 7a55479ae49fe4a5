"""The connections of one kind to one entity."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from queue_runtime._providers.servicebus import limits
from queue_runtime._providers.servicebus.entity_connection import EntityConnection, start
from queue_runtime._providers.servicebus.failures import translated

C = TypeVar("C", bound=EntityConnection)


class Pool(Generic[C]):
    """Grows while callers wait. A caller takes whichever connection is free first."""

    def __init__(
        self, connect: Callable[[], Awaitable[C]], discard: Callable[[EntityConnection], None]
    ) -> None:
        self.members: list[C] = []
        self.opening: set[asyncio.Task[None]] = set()
        self._connect = connect
        self._discard = discard
        self._waiters: deque[asyncio.Future[None]] = deque()

    @property
    def is_empty(self) -> bool:
        return not (self.members or self.opening or self._waiters)

    @property
    def is_full(self) -> bool:
        return len(self.members) >= limits.POOLED_LINKS

    def free_now(self) -> C | None:
        return next((each for each in self.members if each.is_usable and not each.users), None)

    async def free(self) -> C:
        """It stays free only until the caller next yields to the event loop."""
        loop = asyncio.get_running_loop()
        try:
            while (connection := self.free_now()) is None:
                self._waiters.append(waiter := loop.create_future())
                self.update()
                try:
                    await waiter
                finally:
                    if waiter in self._waiters:
                        self._waiters.remove(waiter)
        finally:
            if self._waiters:
                loop.call_soon(self.update)
        return connection

    def update(self) -> None:
        """Drop what has ended, and serve the next waiter."""
        ended = [each for each in self.members if not each.is_usable]
        if any(each.is_unreachable and not each.is_closing for each in ended):
            # The SDK does not read an idle socket, so the others may be dead without knowing it.
            ended += [each for each in self.members if each.is_usable and not each.users]
        for connection in ended:
            self.members.remove(connection)
            self._discard(connection)
        if self._waiters and self.free_now():
            self._wake(1, None)
        room = limits.POOLED_LINKS - len(self.members)
        if len(self.opening) < min(len(self._waiters), room):
            self.opening.add(start(self._grow()))

    def _wake(self, count: int, error: Exception | None) -> None:
        while count and self._waiters:
            if not (waiter := self._waiters.popleft()).done():
                count -= 1
                if error is None:
                    waiter.set_result(None)
                else:
                    waiter.set_exception(translated(error, ""))

    async def _grow(self) -> None:
        try:
            connection = await self._connect()
            connection.on_change = self.update
            self.members.append(connection)
        except Exception as error:
            self._wake(1 if self.members else len(self._waiters), error)
        finally:
            self.opening.discard(asyncio.current_task())
        self.update()
