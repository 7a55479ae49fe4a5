"""The part of a store that is the same on SQLite and PostgreSQL: all but appends and log reads."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial

from queue_runtime.errors import DataDamaged, StorageError
from queue_runtime_broker.core.message_uuids import fingerprint_in
from queue_runtime_broker.store import common, verdicts
from queue_runtime_broker.store.blobs import SHARED_STREAM, Blob, members_of
from queue_runtime_broker.store.outbox import (
    OUTBOX_LEVEL,
    OutboxCounts,
    OutboxRow,
    RefusedRow,
    choose_batch,
)
from queue_runtime_broker.store.protocol import (
    BLOB_LEVEL,
    BodyRow,
    CatalogRow,
    Head,
    Label,
    LogRow,
    SharedPayload,
    SnapshotInfo,
    Space,
)
from queue_runtime_broker.store.sql import blobs, indexing, outbox, procedures, queries, versions
from queue_runtime_broker.store.sql.procedures import (
    LARGEST_INTEGER,
    ROWS_PER_STEP,
    SMALLEST_INTEGER,
)
from queue_runtime_broker.store.sql.queries import BoundQuery, Procedure, Rows, T
from queue_runtime_broker.store.sql.schema import id_hash, id_hash_from


class SqlStore(ABC):
    format_level: int

    @abstractmethod
    def now(self) -> int: ...

    @abstractmethod
    async def heads(self, streams: Sequence[int]) -> dict[int, Head]: ...

    @abstractmethod
    async def _read(self, query: BoundQuery) -> Rows: ...

    @abstractmethod
    async def _write(self, stream: int | None, procedure: Procedure[T]) -> T:
        """Run it as one durable transaction that holds the locks of the stream and its index.

        Given `indexing.lock_of(stream)`, it holds only the latter.
        """

    @abstractmethod
    async def _poll_outbox(self, max_rows: int, held_back: Collection[str]) -> Rows:
        """The id and size of the first rows of each queue, which share `max_rows`."""

    async def require_level(self, level: int, feature: str) -> None:
        if self.format_level < level:
            verdicts.check_level(await self._read_level(), level, feature)

    async def _read_level(self) -> int:
        ((level,),) = await self._read(queries.read_level())
        self.format_level = versions.checked_level(level)
        return self.format_level

    async def space(self) -> Space | None:
        """A database server does not tell how much of its disk is free."""
        return None

    async def scrub(self) -> None:  # noqa: B027
        """A database server's files are out of reach."""

    async def read_marked(self, stream: int, mark: int, start: int, limit: int) -> list[LogRow]:
        while True:
            positions = await self._marked_positions(stream, mark, start, limit)
            if not positions:
                return []
            found = await self._read(queries.read_rows(stream=stream, positions=positions))
            rows = sorted(map(tuple, found))
            if rows and rows[0][0] == positions[0]:
                return [LogRow(*row) for row in rows]
            # Rows were pruned between the two reads. A short answer would look like the log's end.
            start = rows[0][0] if rows else positions[-1] + 1

    async def _marked_positions(self, stream: int, mark: int, start: int, limit: int) -> list[int]:
        progress = await self._read_if_blobs(indexing.read_progress(stream=stream))
        if self.format_level < BLOB_LEVEL:
            marked = queries.list_marked(stream=stream, mark=mark, start=start, limit=limit)
            return [position for (position,) in await self._read(marked)]
        if (head := (await self.heads([stream])).get(stream)) is None:
            return []
        indexed_to, _ = indexing.progress_from(progress)
        span = start, head.position
        return await indexing.marked_positions(self._read, stream, mark, span, limit, indexed_to)

    async def update_index(self, stream: int, position: int, number: int) -> None:
        if self.format_level < BLOB_LEVEL:
            return
        while True:
            rows = await self._read_if_blobs(indexing.read_progress(stream=stream))
            last_position, last_number = indexing.progress_from(rows)
            if last_position >= position and last_number >= number:
                return
            if not await self._write(indexing.lock_of(stream), procedures.index_step(stream)):
                return

    async def position_at(self, stream: int, time: int) -> int | None:
        # Time never falls along a stream, so bisecting by position saves an index on time.
        head = (await self.heads([stream])).get(stream)
        low, high, found = 1, head.position if head else 0, None
        while low <= high:
            middle = (low + high) // 2
            rows = await self._read(queries.first_row_from(stream=stream, start=middle))
            if rows and rows[0][1] <= time:
                found = rows[0][0]
                low = found + 1
            else:
                high = middle - 1
        return found

    async def read_bodies(self, stream: int, numbers: Sequence[int]) -> list[BodyRow]:
        rows = await self._read(queries.read_bodies(stream=stream, numbers=list(numbers)))
        bodies = [BodyRow(*row) for row in rows]
        wanted = set(numbers).difference(body.number for body in bodies if not body.revision)
        found = [
            (member, blob.data[member.start : member.end])
            for blob in await self._read_blobs(stream, wanted)
            for member in members_of(blob)
            if member.number in wanted
        ]
        shared_ids = {member.shared for member, _ in found if member.shared}
        shared = {
            blob.last: SharedPayload(blob.last, blob.data)
            for blob in await self._read_blobs(SHARED_STREAM, shared_ids)
        }
        return bodies + [
            BodyRow(each.number, 0, each.id.decode(errors="replace"), data, shared.get(each.shared))
            for each, data in found
        ]

    async def _read_blobs(self, stream: int, numbers: Collection[int]) -> list[Blob]:
        """The blobs that hold those numbers. One that the database cannot read has no data."""
        if not numbers:
            return []
        spans = blobs.as_parameter(blobs.spans_of(numbers))
        try:
            rows = await self._read_if_blobs(blobs.read_blobs(stream=stream, spans=spans))
        except DataDamaged:
            # PostgreSQL fails the whole statement if it cannot decompress one value.
            rows = []
            for directory in await self._read(blobs.read_directories(stream=stream, spans=spans)):
                blob = Blob(*directory)
                own = blobs.as_parameter([(blob.first, blob.last)])
                try:
                    rows += await self._read(blobs.read_blobs(stream=stream, spans=own))
                except DataDamaged:
                    rows.append(blob)
        return [Blob(*row) for row in rows]

    async def read_labels(self, stream: int, numbers: Sequence[int]) -> list[Label]:
        rows = await self._read(queries.read_labels(stream=stream, numbers=list(numbers)))
        labels = [Label(*row) for row in rows]
        if wanted := set(numbers).difference(label.number for label in labels):
            spans = blobs.as_parameter(blobs.spans_of(wanted))
            labels += [
                Label(member.number, member.id.decode(errors="replace"), member.size)
                for row in await self._read_if_blobs(
                    blobs.read_directories(stream=stream, spans=spans)
                )
                for member in members_of(Blob(*row))
                if member.number in wanted
            ]
        return labels

    async def find_messages(self, stream: int, message_id: str, limit: int) -> list[int]:
        if not _is_storable(message_id):
            return []
        numbers = await self._sent_with(stream, message_id, limit)
        if not numbers and (fingerprint := fingerprint_in(message_id)):
            hashed = id_hash_from(stream, fingerprint)
            query = queries.find_message_id(stream=stream, id_hash=hashed, limit=1)
            ids = [id for (id,) in await self._read(query)]
            ids += (await indexing.find_ids(self._read_if_blobs, stream, fingerprint, 1)).values()
            if ids:
                return await self._sent_with(stream, ids[0], limit)
        return numbers

    async def _sent_with(self, stream: int, message_id: str, limit: int) -> list[int]:
        query = queries.find_messages(
            stream=stream, id_hash=id_hash(stream, message_id), message_id=message_id, limit=limit
        )
        numbers = [number for (number,) in await self._read(query)]
        numbers += await indexing.find_ids(self._read_if_blobs, stream, message_id, limit)
        return sorted(numbers)[max(0, len(numbers) - limit) :]

    async def body_numbers(self, stream: int, above: int, below: int, limit: int) -> list[int]:
        first, last = max(above + 1, SMALLEST_INTEGER), min(below - 1, LARGEST_INTEGER)
        page = {"stream": stream, "first": first, "limit": limit}
        rows = await self._read(queries.list_body_numbers(**page, last=last))
        ranges = await self._read_if_blobs(blobs.list_ranges(**page))
        return [n for n in procedures.first_numbers(rows, ranges, first, limit) if n <= last]

    async def find_queue(self, name: str) -> CatalogRow | None:
        if not _is_storable(name):
            return None
        rows = await self._read(queries.find_queue(name=name))
        return CatalogRow(*rows[0]) if rows else None

    async def find_queues_in_any_case(self, lowered: Sequence[str]) -> list[CatalogRow]:
        return [
            CatalogRow(*row)
            for name in filter(_is_storable, lowered)
            for row in await self._read(queries.find_queue_in_any_case(lowered=name))
        ]

    async def list_queues(self) -> list[CatalogRow]:
        return [CatalogRow(*row) for row in await self._read(queries.list_queues())]

    async def list_snapshots(self, stream: int) -> list[SnapshotInfo]:
        return procedures.snapshots_from(await self._read(queries.list_snapshots(stream=stream)))

    async def read_slice(self, stream: int, snapshot: int, index: int) -> bytes | None:
        rows = await self._read(queries.read_slice(stream=stream, snapshot=snapshot, number=index))
        return rows[0][0] if rows else None

    async def write_slice(self, stream: int, snapshot: int, index: int, data: bytes) -> None:
        await self._write(stream, procedures.write_slice(stream, snapshot, index, data, self.now()))

    async def publish_snapshot(self, stream: int, info: SnapshotInfo) -> bool:
        published = await self._write(stream, procedures.publish_snapshot(stream, info))
        await self._drop_orphaned_slices(stream, [info.id])
        return published

    async def delete_snapshot(self, stream: int, snapshot: int) -> bool:
        deleted = await self._write(stream, procedures.delete_snapshot(stream, snapshot))
        await self._drop_orphaned_slices(stream, [snapshot])
        return deleted

    async def _drop_orphaned_slices(self, stream: int, dropped: Collection[int] | None) -> None:
        """Remove, in steps, the slices of the unpublished snapshots `dropped` (None means all)."""
        slices = await self._read(queries.list_slices(stream=stream))
        published = [info.id for info in await self.list_snapshots(stream)]
        if dropped is None:
            dropped = {row[0] for row in slices}
        orphaned = procedures.orphaned_slices(slices, published, dropped, self.now())
        while orphaned:
            del orphaned[: await self._write(stream, procedures.drop_slices(stream, orphaned))]

    async def prune_log(self, stream: int, base: SnapshotInfo) -> bool:
        snapshots = [info.id for info in await self.list_snapshots(stream)]
        start: int | None = 0
        while start is not None and start < base.head.position:
            start = await self._write(stream, procedures.prune_step(stream, base, start))
        await self._drop_orphaned_slices(stream, snapshots)
        return start is not None

    async def delete_bodies(self, stream: int, base: SnapshotInfo, numbers: Sequence[int]) -> bool:
        left = sorted(set(numbers))
        while True:
            step = partial(procedures.delete_bodies, stream, base)
            if (count := await self._remove_bodies(stream, left[:ROWS_PER_STEP], step)) is None:
                return False
            del left[:count]
            if not left:
                return True

    async def erase_content(self, stream: int, numbers: Sequence[int]) -> None:
        left = sorted(set(numbers))
        while left:
            step = partial(procedures.erase_content, stream)
            del left[: await self._remove_bodies(stream, left[:ROWS_PER_STEP], step)]

    async def _remove_bodies(
        self, stream: int, numbers: list[int], step: Callable[[list[int], list[int]], Procedure[T]]
    ) -> T:
        """A blob that the database cannot read must hold up neither pruning nor erasure."""
        try:
            return await self._write(stream, step(numbers, []))
        except DataDamaged:
            unreadable = [b.last for b in await self._read_blobs(stream, numbers) if not b.data]
            return await self._write(stream, step(numbers, unreadable))

    async def trim_log(self, stream: int, keep: int) -> None:
        start = 0
        while start < keep:
            start = await self._write(stream, procedures.drop_rows(stream, start, keep))

    async def erase(self, stream: int) -> None:
        if not await self._read(queries.find_deleted(stream=stream)):
            return
        number: int | None = SMALLEST_INTEGER
        while number is not None:
            number = await self._write(stream, procedures.erase_bodies(stream, number))
        if head := (await self.heads([stream])).get(stream):
            await self.trim_log(stream, head.position)
        await self._write(stream, procedures.unpublish_all(stream))
        await self._drop_orphaned_slices(stream, None)
        await self._write(stream, procedures.finish_erasing(stream))

    async def unerased_streams(self) -> list[int]:
        return [stream for (stream,) in await self._read(queries.list_deleted())]

    async def read_outbox(
        self, max_rows: int, max_bytes: int, held_back: Collection[str] = ()
    ) -> list[OutboxRow]:
        # A batch is empty only if nothing waits, and not because another drainer just took it.
        while sizes := await self._outbox_rows(lambda: self._poll_outbox(max_rows, held_back)):
            ids = choose_batch(sizes, max_rows, max_bytes)
            if rows := await self._read(outbox.read_waiting(ids=ids)):
                return outbox.waiting_from(rows)
        return []

    async def refuse_outbox(self, ids: Collection[int], reason: str) -> int:
        reason = common.storable_reason(reason)
        return await self._change_outbox(ids, lambda some: outbox.refuse(some, reason, self.now()))

    async def list_refused(
        self, queue: str | None = None, after: int = 0, limit: int = 100
    ) -> list[RefusedRow]:
        if not _is_storable(queue or ""):
            return []
        query = outbox.list_refused(queue=queue, after=after, limit=limit)
        return outbox.refused_from(await self._outbox_rows(lambda: self._read(query)))

    async def retry_refused(self, ids: Collection[int]) -> int:
        return await self._change_outbox(ids, lambda some: outbox.remove_refused(some, retry=True))

    async def delete_refused(self, ids: Collection[int]) -> int:
        return await self._change_outbox(ids, lambda some: outbox.remove_refused(some, retry=False))

    async def erase_outbox(self, queue: str, message_id: str | None, session_id: str | None) -> int:
        wanted = {"queue": queue, "message_id": message_id, "session_id": session_id}
        erased = 0
        for find, remove in (
            (outbox.find_waiting, outbox.remove_waiting),
            (outbox.find_refused, partial(outbox.remove_refused, retry=False)),
        ):
            read = partial(self._read, find(**wanted, limit=ROWS_PER_STEP))
            while rows := await self._outbox_rows(read):
                erased += await self._change_outbox([row_id for (row_id,) in rows], remove)
        return erased

    async def count_outbox(self) -> dict[str, OutboxCounts]:
        return outbox.counts_from(await self._outbox_rows(lambda: self._read(outbox.count_rows())))

    async def _outbox_rows(self, read: Callable[[], Awaitable[Rows]]) -> Rows:
        return await self._rows_from_level(OUTBOX_LEVEL, read)

    async def _read_if_blobs(self, query: BoundQuery) -> Rows:
        return await self._rows_from_level(BLOB_LEVEL, lambda: self._read(query))

    async def _rows_from_level(self, level: int, read: Callable[[], Awaitable[Rows]]) -> Rows:
        """No rows if the database lacks the tables of `level`, whether not yet or no longer."""
        if self.format_level < level and await self._read_level() < level:
            return []
        try:
            return await read()
        except StorageError:
            if await self._read_level() < level:
                return []
            raise

    async def _change_outbox(
        self, ids: Collection[int], step: Callable[[list[int]], Procedure[int]]
    ) -> int:
        if await self._read_level() < OUTBOX_LEVEL:
            return 0
        ordered, changed = sorted(set(ids)), 0
        for first in range(0, len(ordered), ROWS_PER_STEP):
            changed += await self._write(None, step(ordered[first : first + ROWS_PER_STEP]))
        return changed


def _is_storable(text: str) -> bool:
    """Drivers reject a NUL or a lone surrogate, so nothing stored can have one."""
    return "\0" not in text and text.encode(errors="replace").decode() == text
