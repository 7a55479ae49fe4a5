"""Keeping descriptions of queues and topics, whose tags AWS lets an account read only slowly."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from queue_runtime._providers.sqs.api import Api, Reply
from queue_runtime.errors import Throttled

T = TypeVar("T")

CACHE_SECONDS = 60
_STALE_SECONDS = 10
_TAG_ATTEMPTS = 8
_PAUSE_SECONDS = 1.0
_PACED_SECONDS = 60


class Cache(Generic[T]):
    """`load(name, patient)` describes an entity. It waits out throttling only if `patient`."""

    def __init__(self, load: Callable[[str, bool], Awaitable[T]]) -> None:
        self._load = load
        self._entries: dict[str, tuple[float, T]] = {}
        self._loading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def find(self, name: str) -> T:
        """As it was at most `CACHE_SECONDS` ago, or longer while AWS throttles the refresh."""
        entry = self._entries.get(name)
        if entry and time.monotonic() < entry[0]:
            return entry[1]
        async with self._loading.setdefault(name, asyncio.Lock()):
            if (entry := self._entries.get(name)) is None:
                return await self.load(name)
            if time.monotonic() < entry[0]:
                return entry[1]
            try:
                return await self.load(name, patient=False)
            except Throttled:
                if self._entries.get(name) is entry:
                    self._keep(name, entry[1], _STALE_SECONDS * random.uniform(0.5, 1))
                return entry[1]

    async def load(self, name: str, *, patient: bool = True) -> T:
        """As it is now."""
        found = await self._load(name, patient)
        self._keep(name, found, CACHE_SECONDS)
        return found

    def forget(self, is_stale: Callable[[str, T], bool]) -> None:
        self._entries = {k: v for k, v in self._entries.items() if not is_stale(k, v[1])}

    def _keep(self, name: str, found: T, seconds: float) -> None:
        self._entries[name] = time.monotonic() + seconds, found


class TagCalls:
    """One service's tagging calls. Once one is throttled, the rest are paced.

    A throttled call is repeated here, since the client's retry would start a whole listing again.
    """

    def __init__(self, api: Api, account_rate: int) -> None:
        self._api = api
        self._interval = 2 / account_rate  # Half of the quota is left for other programs.
        self._turn = asyncio.Lock()
        self._next_at = 0.0
        self._paced_until = 0.0

    async def call(self, action: str, *, patient: bool = True, **parameters: Any) -> Reply:
        if not patient:
            return await self._api.call(action, **parameters)
        for _ in range(_TAG_ATTEMPTS - 1):
            try:
                return await self._in_turn(action, parameters)
            except Throttled:
                now = time.monotonic()
                self._next_at = now + _PAUSE_SECONDS * random.uniform(1, 1.5)
                self._paced_until = now + _PACED_SECONDS
        return await self._in_turn(action, parameters)

    async def _in_turn(self, action: str, parameters: dict[str, Any]) -> Reply:
        if time.monotonic() < self._paced_until:
            async with self._turn:
                while (wait := self._next_at - time.monotonic()) > 0:
                    await asyncio.sleep(wait)
                self._next_at = time.monotonic() + self._interval
        return await self._api.call(action, **parameters)


async def describe_all(describe: Callable[[str], Awaitable[T]], names: list[str]) -> list[T]:
    """A few at a time, so that the client's other calls need not wait for a long listing."""
    found: list[T] = []
    for start in range(0, len(names), 8):
        found += await asyncio.gather(*map(describe, names[start : start + 8]))
    return found
