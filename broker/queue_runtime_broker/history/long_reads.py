"""Limits how many long history reads an engine runs at once, and caches their progress."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from typing import Any
from weakref import WeakKeyDictionary

from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.engine.quota import Quota

AT_ONCE = 2
"""Each read may hold a second copy of a queue's state."""
MAX_WAITING = 16

_MAX_CACHED = 8
_CACHE_SECONDS = 60


class LongReads:
    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(AT_ONCE)
        self._admitted = Quota(AT_ONCE + MAX_WAITING, "too many reads of history are under way")
        self._cache: dict[Hashable, tuple[Any, asyncio.TimerHandle]] = {}

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        with self._admitted.lease() as take:
            take(1)
            async with self._slots:
                yield

    def put(self, key: Hashable, value: object) -> None:
        """Cache a value for the next page of a read, which recomputes it if it is gone."""
        self.pop(key)
        if len(self._cache) >= _MAX_CACHED:
            self.pop(next(iter(self._cache)))
        expiry = asyncio.get_running_loop().call_later(_CACHE_SECONDS, self.pop, key)
        self._cache[key] = value, expiry

    def pop(self, key: Hashable) -> Any:
        if key not in self._cache:
            return None
        value, expiry = self._cache.pop(key)
        expiry.cancel()
        return value


_by_engine: WeakKeyDictionary[Engine, LongReads] = WeakKeyDictionary()


def long_reads_of(engine: Engine) -> LongReads:
    if engine not in _by_engine:
        _by_engine[engine] = LongReads()
    return _by_engine[engine]
