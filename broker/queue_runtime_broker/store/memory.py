"""A store in the memory of one process. It uses no threads and does no I/O."""

import asyncio
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from heapq import nsmallest

from queue_runtime._model.clock import Clock
from queue_runtime.errors import ConnectionFailed
from queue_runtime_broker.core.message_uuids import fingerprint_in, fingerprint_of
from queue_runtime_broker.store import common, verdicts
from queue_runtime_broker.store.memory_outbox import MemoryOutbox
from queue_runtime_broker.store.outbox import OutboxCounts, OutboxRow, RefusedRow
from queue_runtime_broker.store.protocol import (
    EMPTY_HEAD,
    FORMAT_LEVEL,
    Append,
    BodyRow,
    CatalogChange,
    CatalogRow,
    Head,
    Label,
    LogRow,
    SnapshotInfo,
    Space,
    Transaction,
    Verdict,
)


class MemoryStream:
    """All that is stored for one stream."""

    def __init__(self) -> None:
        self.log: list[LogRow] = []
        self.marks: dict[int, list[int]] = {}
        self.bodies: dict[int, list[BodyRow]] = {}
        self.numbers_by_id: dict[str, list[int]] = {}
        self.snapshots: dict[int, SnapshotInfo] = {}
        self.slices: dict[int, dict[int, bytes]] = {}
        self.slices_written_at: dict[int, int] = {}
        self.lock = asyncio.Lock()
        self.contenders = 0
        """How many hold the lock or wait for it."""

    @property
    def head(self) -> Head:
        return self.log[-1].head if self.log else EMPTY_HEAD

    def index_of(self, position: int) -> int:
        """Where in `log` the first row at or after `position` is."""
        return bisect_left(self.log, position, key=lambda row: row.position)

    def has_row(self, head: Head) -> bool:
        index = self.index_of(head.position)
        return index < len(self.log) and self.log[index].head == head

    def write(self, append: Append) -> None:
        if append.row is None:
            return
        self.log.append(append.row)
        for mark in append.marks:
            self.marks.setdefault(mark, []).append(append.row.position)
        for body in append.bodies:
            self.bodies.setdefault(body.number, []).append(body)
            if body.message_id is not None:
                self.numbers_by_id.setdefault(body.message_id, []).append(body.number)

    def drop_snapshot(self, snapshot: int) -> None:
        self.snapshots.pop(snapshot, None)
        self.slices.pop(snapshot, None)
        self.slices_written_at.pop(snapshot, None)

    def drop_body(self, number: int) -> None:
        for body in self.bodies.pop(number, ()):
            if body.message_id is not None:
                self.numbers_by_id[body.message_id].remove(number)
                if not self.numbers_by_id[body.message_id]:
                    del self.numbers_by_id[body.message_id]

    def drop_history(self, below: int) -> None:
        del self.log[: self.index_of(below)]
        self.marks = {
            mark: positions[bisect_left(positions, below) :]
            for mark, positions in self.marks.items()
            if positions[-1] >= below
        }
        for info in list(self.snapshots.values()):
            if info.head.position < below:
                self.drop_snapshot(info.id)


class MemoryDatabase:
    """Stores on one event loop may share it, as processes share a real database."""

    def __init__(self) -> None:
        self.streams: defaultdict[int, MemoryStream] = defaultdict(MemoryStream)
        self.catalog: dict[str, CatalogRow] = {}
        self.unerased: set[int] = set()
        self.watchers: list[tuple[MemoryStore, common.Watcher]] = []
        self.format_level = FORMAT_LEVEL
        self.outbox = MemoryOutbox()

    def commit_outbox(self, rows: Iterable[OutboxRow]) -> None:
        """Commit an application's transaction, whose rows came from `outbox.new_row`."""
        self.outbox.waiting.update((row.id, row) for row in rows)
        for _, changed in self.watchers:
            asyncio.get_running_loop().call_soon(changed, None)

    def change_catalog(self, changes: Sequence[CatalogChange]) -> None:
        """All of the changes, or none."""
        catalog, deleted = dict(self.catalog), set()
        for change in changes:
            row = change.row
            if guard := change.guard:
                guard.check([r for r in catalog.values() if r.name.lower() in guard.lowered])
            found = catalog.get(row.name)
            if change.operation == "create":
                if found is not None:
                    raise common.name_taken(row.name)
                catalog[row.name] = row
            elif found is None or found.stream != row.stream:
                continue
            elif change.operation == "update":
                catalog[row.name] = row
            else:
                del catalog[row.name]
                deleted.add(row.stream)
        self.catalog = catalog
        self.unerased |= deleted


class MemoryStore:
    has_own_clock = False
    concurrent_appends = 1
    append_seconds = 0.0
    announces_outbox = True

    def __init__(self, clock: Clock | None = None, database: MemoryDatabase | None = None) -> None:
        self.database = database or MemoryDatabase()
        self.format_level = self.database.format_level
        self._clock = clock
        self._closed = False

    async def close(self) -> None:
        self._closed = True
        self.database.watchers = [pair for pair in self.database.watchers if pair[0] is not self]

    async def ping(self) -> None:
        self._check_open()

    async def space(self) -> Space | None:
        return None

    def now(self) -> int:
        return common.milliseconds(self._clock)

    def watch(self, changed: common.Watcher) -> None:
        self.database.watchers.append((self, changed))

    def join_nodes(self, is_own: Callable[[int], bool]) -> None:
        """Telling the others of a commit costs nothing here."""

    async def require_level(self, level: int, feature: str) -> None:
        if self.format_level < level:
            verdicts.check_level(self._read_level(), level, feature)

    async def append(self, appends: Sequence[Append]) -> list[Verdict]:
        appends = verdicts.screened(appends, self._read_level())
        own = [
            Verdict.BUSY
            if (append.writes or append.link) and self._stream(append.stream).contenders
            else self._check(append)
            for append in appends
        ]
        final = verdicts.worst_of_links(appends, own)
        for append, verdict in zip(appends, final, strict=True):
            if verdict is Verdict.ACCEPTED:
                self._write(append)
        return final

    @asynccontextmanager
    async def locked(self, streams: Sequence[int]) -> AsyncIterator[Transaction]:
        async with AsyncExitStack() as stack:
            for stream in sorted(set(streams)):
                await stack.enter_async_context(self._holding(stream))
            yield _MemoryTransaction(self)

    async def read_log(self, stream: int, start: int, max_bytes: int) -> list[LogRow]:
        stored = self._stream(stream)
        first = stored.index_of(start)
        return common.take_rows(stored.log[first : first + common.MAX_LOG_ROWS_PER_READ], max_bytes)

    async def heads(self, streams: Sequence[int]) -> dict[int, Head]:
        return {stream: self._stream(stream).head for stream in streams if self._stream(stream).log}

    async def read_marked(self, stream: int, mark: int, start: int, limit: int) -> list[LogRow]:
        stored = self._stream(stream)
        positions = stored.marks.get(mark, [])
        first = bisect_left(positions, start)
        return [stored.log[stored.index_of(at)] for at in positions[first : first + limit]]

    async def position_at(self, stream: int, time: int) -> int | None:
        log = self._stream(stream).log
        index = bisect_right(log, time, key=lambda row: row.time)
        return log[index - 1].position if index else None

    async def read_bodies(self, stream: int, numbers: Sequence[int]) -> list[BodyRow]:
        bodies = self._stream(stream).bodies
        return [body for number in dict.fromkeys(numbers) for body in bodies.get(number, ())]

    async def read_labels(self, stream: int, numbers: Sequence[int]) -> list[Label]:
        return [
            Label(
                row.number,
                row.message_id,
                len(row.data) + len(row.shared.data if row.shared else b""),
            )
            for row in await self.read_bodies(stream, numbers)
            if row.message_id
        ]

    async def find_messages(self, stream: int, message_id: str, limit: int) -> list[int]:
        by_id = self._stream(stream).numbers_by_id
        if message_id not in by_id and (fingerprint := fingerprint_in(message_id)):
            message_id = next((id for id in by_id if fingerprint_of(id) == fingerprint), message_id)
        numbers = sorted(by_id.get(message_id, ()))
        return numbers[max(0, len(numbers) - limit) :]

    async def body_numbers(self, stream: int, above: int, below: int, limit: int) -> list[int]:
        return nsmallest(limit, (n for n in self._stream(stream).bodies if above < n < below))

    async def find_queue(self, name: str) -> CatalogRow | None:
        self._check_open()
        return self.database.catalog.get(name)

    async def find_queues_in_any_case(self, lowered: Sequence[str]) -> list[CatalogRow]:
        self._check_open()
        return [row for row in self.database.catalog.values() if row.name.lower() in lowered]

    async def list_queues(self) -> list[CatalogRow]:
        self._check_open()
        return sorted(self.database.catalog.values(), key=lambda row: row.name)

    async def list_snapshots(self, stream: int) -> list[SnapshotInfo]:
        snapshots = self._stream(stream).snapshots.values()
        return sorted(snapshots, key=lambda info: (info.head.position, info.id))

    async def read_slice(self, stream: int, snapshot: int, index: int) -> bytes | None:
        return self._stream(stream).slices.get(snapshot, {}).get(index)

    async def update_index(self, stream: int, position: int, number: int) -> None:
        """Here each append updates the index."""
        self._check_open()

    async def write_slice(self, stream: int, snapshot: int, index: int, data: bytes) -> None:
        async with self._holding(stream) as stored:
            stored.slices.setdefault(snapshot, {})[index] = data
            stored.slices_written_at[snapshot] = self.now()

    async def publish_snapshot(self, stream: int, info: SnapshotInfo) -> bool:
        async with self._holding(stream) as stored:
            written = sorted(stored.slices.get(info.id, ()))
            if written == list(range(info.slices)) and stored.has_row(info.head):
                stored.snapshots[info.id] = info
            long_ago = self.now() - common.ABANDONED_SLICE_AGE_MS
            for snapshot, time in list(stored.slices_written_at.items()):
                if snapshot not in stored.snapshots and (snapshot == info.id or time < long_ago):
                    stored.drop_snapshot(snapshot)
            return info.id in stored.snapshots

    async def delete_snapshot(self, stream: int, snapshot: int) -> bool:
        async with self._holding(stream) as stored:
            first_kept = stored.log[0].position if stored.log else 0
            if common.is_last_base(snapshot, stored.snapshots.values(), first_kept):
                return False
            stored.drop_snapshot(snapshot)
            return True

    async def prune_log(self, stream: int, base: SnapshotInfo) -> bool:
        async with self._holding(stream) as stored:
            if base.id not in stored.snapshots:
                return False
            stored.drop_history(base.head.position)
            return True

    async def delete_bodies(self, stream: int, base: SnapshotInfo, numbers: Sequence[int]) -> bool:
        async with self._holding(stream) as stored:
            if base.id not in stored.snapshots:
                return False
            for number in numbers:
                stored.drop_body(number)
            return True

    async def erase_content(self, stream: int, numbers: Sequence[int]) -> None:
        async with self._holding(stream) as stored:
            for number in numbers:
                for row in stored.bodies.pop(number, ()):
                    if row.message_id is not None:
                        stored.bodies[number] = [BodyRow(number, 0, row.message_id, b"")]

    async def scrub(self) -> None:
        self._check_open()

    async def trim_log(self, stream: int, keep: int) -> None:
        async with self._holding(stream) as stored:
            stored.drop_history(keep)

    async def erase(self, stream: int) -> None:
        async with self._holding(stream) as stored:
            if stream not in self.database.unerased:
                return
            del stored.log[:-1]
            stored.marks, stored.bodies, stored.numbers_by_id = {}, {}, {}
            stored.snapshots, stored.slices, stored.slices_written_at = {}, {}, {}
            self.database.unerased.discard(stream)

    async def unerased_streams(self) -> list[int]:
        self._check_open()
        return sorted(self.database.unerased)

    async def read_outbox(
        self, max_rows: int, max_bytes: int, held_back: Collection[str] = ()
    ) -> list[OutboxRow]:
        return self._outbox().read(max_rows, max_bytes, held_back)

    async def refuse_outbox(self, ids: Collection[int], reason: str) -> int:
        return self._outbox().refuse(ids, common.storable_reason(reason), self.now())

    async def list_refused(
        self, queue: str | None = None, after: int = 0, limit: int = 100
    ) -> list[RefusedRow]:
        return self._outbox().list_refused(queue, after, limit)

    async def retry_refused(self, ids: Collection[int]) -> int:
        rows = self._outbox().take_refused(ids)
        self.database.commit_outbox(rows)
        return len(rows)

    async def delete_refused(self, ids: Collection[int]) -> int:
        return len(self._outbox().take_refused(ids))

    async def erase_outbox(self, queue: str, message_id: str | None, session_id: str | None) -> int:
        return self._outbox().erase(queue, message_id, session_id)

    async def count_outbox(self) -> dict[str, OutboxCounts]:
        return self._outbox().count()

    def _outbox(self) -> MemoryOutbox:
        self._read_level()
        return self.database.outbox

    def _read_level(self) -> int:
        self._check_open()
        self.format_level = self.database.format_level
        return self.format_level

    def _check(self, append: Append) -> Verdict:
        current = self._stream(append.stream).head == append.expected
        waiting = all(row_id in self.database.outbox.waiting for row_id in append.outbox_ids)
        return Verdict.ACCEPTED if current and waiting else Verdict.CONFLICT

    def _check_open(self) -> None:
        if self._closed:
            raise ConnectionFailed("the store is closed")

    def _stream(self, stream: int) -> MemoryStream:
        self._check_open()
        return self.database.streams[stream]

    def _write(self, append: Append) -> None:
        for row_id in set(append.outbox_ids):
            del self.database.outbox.waiting[row_id]
        if append.row is None:
            return
        self._stream(append.stream).write(append)
        for store, changed in self.database.watchers:
            if store is not self:
                asyncio.get_running_loop().call_soon(changed, append.stream)

    @asynccontextmanager
    async def _holding(self, stream: int) -> AsyncIterator[MemoryStream]:
        stored = self._stream(stream)
        stored.contenders += 1
        try:
            await common.acquire_in_time(stored.lock)
            try:
                yield stored
            finally:
                stored.lock.release()
        finally:
            stored.contenders -= 1


class _MemoryTransaction:
    def __init__(self, store: MemoryStore) -> None:
        self._store = store

    async def read_log(self, stream: int, start: int, max_bytes: int) -> list[LogRow]:
        return await self._store.read_log(stream, start, max_bytes)

    async def commit(
        self, appends: Sequence[Append], catalog: Sequence[CatalogChange] = ()
    ) -> Verdict:
        store = self._store
        level = store._read_level()
        verdicts.check_level(level, verdicts.level_needed(appends), "this write")
        if Verdict.CONFLICT in map(store._check, verdicts.screened(appends, level)):
            return Verdict.CONFLICT
        if catalog:
            store.database.change_catalog(catalog)
        for append in appends:
            store._write(append)
        return Verdict.ACCEPTED
