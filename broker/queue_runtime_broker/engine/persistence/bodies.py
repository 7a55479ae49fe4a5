"""Message bodies: checksummed in the store, and cached up to a size."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from struct import Struct as Layout
from typing import Any
from zlib import crc32

from queue_runtime.errors import QueueError
from queue_runtime_broker.core.commands import BodyWrite
from queue_runtime_broker.core.decisions.receiving import upcoming
from queue_runtime_broker.core.state.records import DEAD_SUBQUEUE, MAIN_SUBQUEUE, Entry
from queue_runtime_broker.engine.persistence.replica import Replica
from queue_runtime_broker.engine.quota import Quota
from queue_runtime_broker.store.protocol import BodyRow, Store

_ADDRESS = Layout(">QqI")
_ENTRY_OVERHEAD = 250
_READ_AHEAD_MESSAGES = 640
_READ_AHEAD_BYTES = 2 * 1024 * 1024

Payloads = dict[tuple[int, int], bytes]
"""By number and revision."""
_CacheKey = tuple[int, int]
"""A replica's serial number and a message's sequence number."""


def _checksum(stream: int, number: int, revision: int, payload: bytes) -> bytes:
    return crc32(payload, crc32(_ADDRESS.pack(stream, number, revision))).to_bytes(4)


def row_of(stream: int, write: BodyWrite) -> BodyRow:
    checksum = _checksum(stream, write.number, write.revision, write.payload)
    return BodyRow(write.number, write.revision, write.message_id, checksum + write.payload)


async def read_payloads(store: Store, stream: int, numbers: Sequence[int]) -> Payloads:
    """Read what is stored under `numbers`, leaving out whatever fails its checksum."""
    payloads = {}
    for row in await store.read_bodies(stream, numbers):
        payload = row.data[4:]
        if row.data[:4] == _checksum(stream, row.number, row.revision, payload):
            payloads[row.number, row.revision] = payload
    return payloads


class Bodies:
    """A cache of bodies from their send, or from a read-ahead, until their first delivery.

    A delivery removes its body from the cache, and the oldest are evicted when it is full.
    """

    def __init__(
        self,
        store: Store,
        capacity: int,
        max_reading: int,
        spawn: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        self._store = store
        self._spawn = spawn
        self._capacity = capacity
        self._size = 0
        self._read_quota = Quota(
            max_reading, "the broker is overloaded: it is reading {used:,} bytes"
        )
        self._cache: OrderedDict[_CacheKey, bytes] = OrderedDict()
        self._reading: dict[_CacheKey, asyncio.Event] = {}

    def remember(self, replica: Replica, payloads: Iterable[tuple[int, bytes]]) -> None:
        cache, serial = self._cache, replica.serial
        for number, payload in payloads:
            key = serial, number
            if key not in cache:
                cache[key] = payload
                self._size += len(payload) + _ENTRY_OVERHEAD
        while self._size > self._capacity:
            self._size -= len(cache.popitem(last=False)[1]) + _ENTRY_OVERHEAD

    def take(self, replica: Replica, entry: Entry) -> list[bytes] | None:
        payload = self._cache.pop((replica.serial, entry.sequence), None)
        if payload is None:
            return None
        self._size -= len(payload) + _ENTRY_OVERHEAD
        if entry.sequence == replica.read_ahead_trigger:
            replica.read_ahead_trigger = 0
            self._spawn(self._continue_read_ahead(replica, replica.read_ahead_subqueue))
        return None if entry.revisions else [payload]

    def check_room(self) -> None:
        if self._read_quota.full:
            raise self._read_quota.refusal()

    async def fetch(
        self, replica: Replica, entries: Sequence[Entry], *, read_ahead: bool
    ) -> dict[int, list[bytes]]:
        """Every revision of each entry. One that is missing or damaged is left out."""
        size = sum([entry.size for entry in entries])
        with self._read_quota.overdraft(size):
            return await self._fetch(replica, entries, read_ahead)

    async def _fetch(
        self, replica: Replica, entries: Sequence[Entry], read_ahead: bool
    ) -> dict[int, list[bytes]]:
        found: dict[int, list[bytes]] = {}
        for entry in entries:
            if reading := self._reading.get((replica.serial, entry.sequence)):
                await reading.wait()
            if read_ahead and (revisions := self.take(replica, entry)):
                found[entry.sequence] = revisions
        wanted = [entry for entry in entries if entry.sequence not in found]
        if wanted:
            ahead = self._worth_reading_ahead(replica, wanted[-1]) if read_ahead else []
            payloads = await self._read(replica, wanted, ahead)
            for entry in wanted:
                keys = [(entry.sequence, revision) for revision in range(entry.revisions + 1)]
                if all(key in payloads for key in keys):
                    found[entry.sequence] = [payloads[key] for key in keys]
        return found

    async def _continue_read_ahead(self, replica: Replica, subqueue: bytes) -> None:
        # If this fails, the receive that needs the bodies reads them itself, and gets the error.
        with suppress(QueueError):
            if ahead := self._next_to_read(replica, subqueue):
                await self._read(replica, [], ahead)

    async def _read(
        self, replica: Replica, wanted: list[Entry], ahead: list[_CacheKey]
    ) -> Payloads:
        done = asyncio.Event()
        self._reading.update(dict.fromkeys(ahead, done))
        try:
            numbers = {entry.sequence for entry in wanted}.union(number for _, number in ahead)
            payloads = await read_payloads(self._store, replica.stream_id, sorted(numbers))
            self.remember(replica, ((n, payloads[n, 0]) for _, n in ahead if (n, 0) in payloads))
            return payloads
        finally:
            for key in ahead:
                del self._reading[key]
            done.set()

    def _worth_reading_ahead(self, replica: Replica, after: Entry) -> list[_CacheKey]:
        ahead = []
        for subqueue in {DEAD_SUBQUEUE} if after.dead else sorted({after.session, MAIN_SUBQUEUE}):
            # If the very next body is cached, an earlier miss has already read ahead here.
            if self._not_cached(replica, upcoming(replica.state, subqueue, 1, 1)):
                ahead += self._next_to_read(replica, subqueue)
        return list(dict.fromkeys(ahead))

    def _next_to_read(self, replica: Replica, subqueue: bytes) -> list[_CacheKey]:
        """The next bodies to read. Delivering one near their end starts the read after that."""
        size = min(_READ_AHEAD_BYTES, self._capacity // 4)
        entries = upcoming(replica.state, subqueue, _READ_AHEAD_MESSAGES, size)
        not_cached = self._not_cached(replica, [entry for entry in entries if entry.size <= size])
        cut_short = len(entries) == _READ_AHEAD_MESSAGES or sum(e.size for e in entries) >= size
        if not_cached and cut_short:
            replica.read_ahead_trigger, replica.read_ahead_subqueue = (
                entries[len(entries) * 3 // 4].sequence,
                subqueue,
            )
        return not_cached

    def _not_cached(self, replica: Replica, entries: list[Entry]) -> list[_CacheKey]:
        keys = [(replica.serial, entry.sequence) for entry in entries]
        return [key for key in keys if key not in self._cache and key not in self._reading]
