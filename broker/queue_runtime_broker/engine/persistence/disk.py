"""Refuses new data while the disk is nearly full, so that there is room left to remove some."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from queue_runtime._model.limits import MIB
from queue_runtime.errors import QueueError, QueueFull
from queue_runtime_broker.store.protocol import Space, Store

logger = logging.getLogger("queue_runtime.broker")

_BYTES_BETWEEN_MEASUREMENTS = MIB // 4
_NEARLY_FULL_RESERVES = 4


class Disk:
    def __init__(
        self, store: Store, spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]
    ) -> None:
        self._store = store
        self._spawn = spawn
        self.space: Space | None = None
        """As last measured. None if the store cannot see its disk."""
        self._written = 0
        """Bytes written by this process that `space` may not reflect."""
        self._written_ever = 0
        self._measuring: asyncio.Task[None] | None = None

    @property
    def full(self) -> bool:
        """Whether only the reserve is left."""
        return self.space is not None and self.space.free <= self.space.reserve

    @property
    def wants_room(self) -> bool:
        """True a little before `full`, so that history gives way before sends are refused."""
        return self.space is not None and self.space.free <= self.space.reserve * 5 // 4

    def admit(self, size: int, pending: int = 0) -> None:
        """Raise `QueueFull` unless `size` more bytes fit, after those that await a commit."""
        if (space := self.space) is None:
            return
        room = space.free - space.reserve - self._written - pending
        # Data is on the disk twice until a checkpoint. A small send may reach into the reserve,
        # so that a disk that refuses ordinary sends is also reported as full.
        if room <= 0 or 2 * size > room + space.reserve // 2:
            self.measure_soon()
            raise _refusal(space)

    def check(self) -> None:
        """Raise what a send would get, if the disk is full."""
        if self.space is not None and self.full:
            raise _refusal(self.space)

    def wrote(self, size: int) -> None:
        if self.space is not None:
            self._written += size
            self._written_ever += size
            if self._written > _BYTES_BETWEEN_MEASUREMENTS:
                self.measure_soon()

    def others_wrote(self) -> None:
        if self.space and self.space.free < self.space.reserve * _NEARLY_FULL_RESERVES:
            self.measure_soon()

    def measure_soon(self) -> None:
        if self._measuring is None or self._measuring.done():
            self._measuring = self._spawn(self._measure_quietly())

    async def _measure_quietly(self) -> None:
        # A database that cannot be read is reported by the calls that need it.
        with suppress(QueueError):
            await self.measure()

    async def measure(self) -> Space | None:
        before = self._written_ever
        space = await self._store.space()
        was_full, self.space, self._written = self.full, space, self._written_ever - before
        if space is not None and self.full and not was_full:
            logger.warning("%s", _refusal(space))
        elif was_full and not self.full:
            logger.info("the database's disk has room again")
        return space


def _refusal(space: Space) -> QueueFull:
    # Not `Throttled`, which would open a client's breaker and so stop its receives too.
    return QueueFull(
        f"the database's disk is too full for new data: {space.free / MIB:,.0f} MiB are free, and "
        f"{space.reserve / MIB:,.0f} MiB are kept in reserve. To make room, receive or purge "
        "messages, delete a queue, or enlarge the disk"
    )
