"""Back-pressure: excess calls wait here, instead of being refused by the server."""

import asyncio
from collections import deque

from queue_runtime._model.limits import MIB

MAX_CALLS = 512
MAX_BYTES = 16 * MIB


class Window:
    """Lets calls in, first come first served, while those in flight are few and small enough."""

    def __init__(self) -> None:
        self._calls = 0
        self._bytes = 0
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    def try_enter(self, size: int) -> bool:
        return not self._waiting and self._take(size)

    async def enter(self, size: int) -> None:
        admitted = asyncio.get_running_loop().create_future()
        self._waiting.append((size, admitted))
        self._admit()
        try:
            await admitted
        except asyncio.CancelledError:
            if admitted.cancelled():
                self._admit()
            else:
                self.leave(size)
            raise

    def leave(self, size: int) -> None:
        self._calls -= 1
        self._bytes -= size
        if self._waiting:
            self._admit()

    def _take(self, size: int) -> bool:
        # With nothing in flight, a call of any size is admitted.
        if self._calls and (self._calls >= MAX_CALLS or self._bytes + size > MAX_BYTES):
            return False
        self._calls += 1
        self._bytes += size
        return True

    def _admit(self) -> None:
        while self._waiting:
            size, admitted = self._waiting[0]
            if not admitted.cancelled():
                if not self._take(size):
                    return
                admitted.set_result(None)
            self._waiting.popleft()
