"""Message bodies: checksummed in the store, and cached up to a size.

A message's data is a checksum and then the payload. If copies share the payload, the store keeps
it once, and each copy's data is only the checksum.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from struct import Struct as Layout
from typing import Any, NamedTuple
from zlib import crc32

from queue_runtime.errors import QueueError
from queue_runtime_broker.core.commands import BodyWrite, NewMessage
from queue_runtime_broker.core.decisions.receiving import upcoming
from queue_runtime_broker.core.state.records import DEAD_SUBQUEUE, MAIN_SUBQUEUE, READY, Entry
from queue_runtime_broker.engine.persistence.replica import Replica
from queue_runtime_broker.engine.quota import Quota
from queue_runtime_broker.store.protocol import BodyRow, SharedPayload, Store

_ADDRESS = Layout(">QqI")
_CHECKSUM_BYTES = 4
_ENTRY_OVERHEAD = 250
_SHARED_FROM_BYTES = 2_000
"""The cache looks for copies only among payloads of this size or more."""
_READ_AHEAD_MESSAGES = 640
_READ_AHEAD_BYTES = 2 * 1024 * 1024

Payloads = dict[tuple[int, int], bytes]
"""By number and revision."""
_CacheKey = tuple[int, int]
"""A replica's serial number and a message's sequence number."""


def _checksum(stream: int, number: int, revision: int, payload: bytes) -> bytes:
    return crc32(payload, crc32(_ADDRESS.pack(stream, number, revision))).to_bytes(4)


def _checksum_of_copy(stream: int, number: int, payload_crc: int) -> bytes:
    """The payload comes first, so that its CRC is computed once for all its copies."""
    return crc32(_ADDRESS.pack(stream, number, 0), payload_crc).to_bytes(4)


def size_of(bodies: Iterable[BodyWrite | NewMessage], counted: set[int]) -> int:
    """The bytes to store. A shared payload counts once, and its id is then added to `counted`."""
    size = 0
    for body in bodies:
        if body.payload_id:
            if body.payload_id in counted:
                continue
            counted.add(body.payload_id)
        size += len(body.payload)
    return size


class Shared(NamedTuple):
    payload: SharedPayload
    crc: int


def shared_payloads(copies: Iterable[BodyWrite], commit_id: bytes) -> dict[int, Shared]:
    """By `payload_id`, the payloads that occur more than once among one link's `copies`.

    They take their stored ids from the commit's. So a message that is sent again never refers to
    a payload of an earlier commit, which another process might be removing.
    """
    first: dict[int, bytes] = {}
    shared: dict[int, Shared] = {}
    for copy in copies:
        if copy.payload_id not in first:
            first[copy.payload_id] = copy.payload
        elif copy.payload_id not in shared:
            stored_id = (int.from_bytes(commit_id) + len(shared)) % 2**62 + 2**62
            payload = first[copy.payload_id]
            shared[copy.payload_id] = Shared(SharedPayload(stored_id, payload), crc32(payload))
    return shared


def rows_of(
    stream: int, writes: Sequence[BodyWrite], shared: Mapping[int, Shared]
) -> list[BodyRow]:
    rows = []
    for write in writes:
        number, payload = write.number, write.payload
        if shared and (found := shared.get(write.payload_id)) and found.payload.data == payload:
            checksum = _checksum_of_copy(stream, number, found.crc)
            rows.append(BodyRow(number, 0, write.message_id, checksum, found.payload))
        else:
            checksum = _checksum(stream, number, write.revision, payload)
            rows.append(BodyRow(number, write.revision, write.message_id, checksum + payload))
    return rows


async def read_payloads(store: Store, stream: int, numbers: Sequence[int]) -> Payloads:
    """Read what is stored under `numbers`, leaving out whatever fails its checksum."""
    payloads = {}
    for row in await store.read_bodies(stream, numbers):
        if row.shared is not None:
            payload = row.shared.data
            expected = _checksum_of_copy(stream, row.number, crc32(payload))
        else:
            payload = row.data[_CHECKSUM_BYTES:]
            expected = _checksum(stream, row.number, row.revision, payload)
        if row.data[:_CHECKSUM_BYTES] == expected:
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
        self._copies: dict[int, int] = {}
        """How many entries hold each large payload, by its `id`. Its bytes count only once."""
        self._reading: dict[_CacheKey, asyncio.Event] = {}

    def remember(self, replica: Replica, sent: Iterable[tuple[int, bytes]]) -> None:
        """Cache bodies that were just sent, unless they wait behind more than the cache holds.

        Those would be evicted before their turn, and would evict other queues' bodies meanwhile.
        """
        state = replica.state
        if (ready := state.totals.statuses[READY]) > _READ_AHEAD_MESSAGES:
            each = state.totals.size // state.message_count() + _ENTRY_OVERHEAD
            is_first_in_first_out = not (state.settings.sessions or state.tenants.in_use)
            if is_first_in_first_out and ready * each > self._capacity:
                return
        self._add(replica, sent)

    def _add(self, replica: Replica, payloads: Iterable[tuple[int, bytes]]) -> None:
        cache, serial = self._cache, replica.serial
        replica.on_erased = self._forget
        for number, payload in payloads:
            key = serial, number
            if key not in cache:
                cache[key] = payload
                size = len(payload)
                if size >= _SHARED_FROM_BYTES and self._count_copies(payload, 1) > 1:
                    size = 0
                self._size += size + _ENTRY_OVERHEAD
        while self._size > self._capacity:
            self._release(cache.popitem(last=False)[1])

    def _forget(self, serial: int, numbers: Sequence[int]) -> None:
        for number in numbers:
            if (payload := self._cache.pop((serial, number), None)) is not None:
                self._release(payload)

    def _release(self, payload: bytes) -> None:
        size = len(payload)
        if size >= _SHARED_FROM_BYTES and self._count_copies(payload, -1):
            size = 0
        self._size -= size + _ENTRY_OVERHEAD

    def _count_copies(self, payload: bytes, change: int) -> int:
        if count := self._copies.pop(id(payload), 0) + change:
            self._copies[id(payload)] = count
        return count

    def take(self, replica: Replica, entry: Entry) -> list[bytes] | None:
        payload = self._cache.pop((replica.serial, entry.sequence), None)
        if payload is None:
            return None
        self._release(payload)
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
            self._add(replica, ((n, payloads[n, 0]) for _, n in ahead if (n, 0) in payloads))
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
