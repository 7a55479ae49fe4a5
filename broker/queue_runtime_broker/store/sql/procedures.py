"""Writes other than appends, each one short transaction under its stream's lock.

A procedure yields statements and is sent their rows. It does no I/O itself, so the same code runs
on SQLite's writer thread and on an asynchronous PostgreSQL connection.
"""

from collections.abc import Collection, Iterable, Sequence
from itertools import islice

from msgspec.structs import asdict

from queue_runtime_broker.store import common
from queue_runtime_broker.store.blobs import Blob, Member, members_of, numbers_in
from queue_runtime_broker.store.protocol import (
    BLOB_LEVEL,
    CatalogChange,
    CatalogRow,
    Head,
    SnapshotInfo,
)
from queue_runtime_broker.store.sql import blobs, indexing, queries
from queue_runtime_broker.store.sql.queries import Procedure, Rows
from queue_runtime_broker.store.sql.schema import unpack_marks

ROWS_PER_STEP = 500
BYTES_PER_STEP = 4 * 1024 * 1024
"""One transaction removes no more than either, except that a larger row goes by itself."""
_MARK_BYTES = 256
"""What deleting a mark counts for: its row and index entry seldom share a page with the next."""
SMALLEST_INTEGER, LARGEST_INTEGER = -(2**63), 2**63 - 1


def change_catalog(changes: Sequence[CatalogChange]) -> Procedure[None]:
    for change in changes:
        row = change.row
        if guard := change.guard:
            namesakes: list[CatalogRow] = []
            for name in guard.lowered:
                rows = yield queries.find_queue_in_any_case(lowered=name)
                namesakes += (CatalogRow(*each) for each in rows)
            guard.check(namesakes)
        found = yield queries.find_queue(name=row.name)
        if change.operation == "create":
            if found:
                raise common.name_taken(row.name)
            yield queries.insert_queue(**asdict(row))
        elif change.operation == "update":
            yield queries.update_queue(queue=row.name, own_stream=row.stream, **asdict(row))
        elif found and found[0][1] == row.stream:
            yield queries.delete_queue(name=row.name, stream=row.stream)
            yield queries.insert_deleted(stream=row.stream)


def snapshots_from(rows: Rows) -> list[SnapshotInfo]:
    found = [
        SnapshotInfo(id, Head(position, head_checksum), time, slices, size, log_bytes, checksum)
        for _, id, position, time, slices, size, log_bytes, head_checksum, checksum in rows
    ]
    return sorted(found, key=lambda info: (info.head.position, info.id))


def write_slice(stream: int, snapshot: int, index: int, data: bytes, now: int) -> Procedure[None]:
    where = {"stream": stream, "snapshot": snapshot, "number": index}
    yield queries.delete_slice(**where)
    yield queries.insert_slice(**where, written_at=now, data=data)


def publish_snapshot(stream: int, info: SnapshotInfo) -> Procedure[bool]:
    published = yield from _published(stream)
    if info.id in published:
        return True
    slices = yield queries.list_slices(stream=stream)
    written = sorted(index for snapshot, index, _, _ in slices if snapshot == info.id)
    rows = yield queries.first_row_from(stream=stream, start=info.head.position)
    has_row = any((position, checksum) == info.head for position, _, checksum in rows)
    complete = has_row and written == list(range(info.slices))
    if complete:
        position, checksum = info.head
        yield queries.insert_snapshot(
            stream=stream, position=position, head_checksum=checksum, **asdict(info)
        )
    return complete


def orphaned_slices(
    slices: Rows, published: Collection[int], dropped: Collection[int], now: int
) -> list[tuple[int, int, int]]:
    """Snapshot, index and size of the slices of `dropped`, and of those abandoned long ago."""
    long_ago = now - common.ABANDONED_SLICE_AGE_MS
    recent = {snapshot for snapshot, _, written_at, _ in slices if written_at >= long_ago}
    kept = recent.difference(dropped).union(published)
    return [(snapshot, index, size) for snapshot, index, _, size in slices if snapshot not in kept]


def drop_slices(stream: int, orphaned: Sequence[tuple[int, int, int]]) -> Procedure[int]:
    """Remove the first few, unless they were published meanwhile, and return how many are done."""
    published = yield from _published(stream)
    count = _fitting(size for _, _, size in orphaned[:ROWS_PER_STEP])
    for snapshot, index, _ in orphaned[:count]:
        if snapshot not in published:
            yield queries.delete_slice(stream=stream, snapshot=snapshot, number=index)
    return count


def delete_snapshot(stream: int, snapshot: int) -> Procedure[bool]:
    published = yield from _published(stream)
    first = yield queries.first_row_from(stream=stream, start=0)
    if common.is_last_base(snapshot, published.values(), first[0][0] if first else 0):
        return False
    yield queries.delete_snapshot(stream=stream, id=snapshot)
    return True


def prune_step(stream: int, base: SnapshotInfo, start: int) -> Procedure[int | None]:
    """The position to go on from, or None if `base` is no longer published."""
    published = yield from _published(stream)
    if base.id not in published:
        return None
    for info in published.values():
        if info.head.position < base.head.position:
            yield queries.delete_snapshot(stream=stream, id=info.id)
    return (yield from drop_rows(stream, start, base.head.position))


def drop_rows(stream: int, start: int, keep: int) -> Procedure[int]:
    """Remove some rows from `start` on, and return where to go on from: `keep` when done."""
    rows = yield queries.list_row_marks(
        stream=stream, first=start, last=keep - 1, limit=ROWS_PER_STEP
    )
    if not rows:
        return keep
    rows = rows[
        : _fitting(size + len(unpack_marks(packed)) * _MARK_BYTES for _, packed, size in rows)
    ]
    span = {"stream": stream, "first": rows[0][0], "last": rows[-1][0]}
    marks = {mark for _, packed, _ in rows for mark in unpack_marks(packed)}
    yield queries.delete_marks(**span, marks=sorted(marks))
    yield queries.delete_rows(**span)
    return int(rows[-1][0]) + 1


def delete_bodies(
    stream: int, base: SnapshotInfo, numbers: list[int], unreadable: Collection[int] = ()
) -> Procedure[int | None]:
    """How many of the ascending `numbers` are gone, or None if `base` is no longer published."""
    if base.id not in (yield from _published(stream)):
        return None
    return (yield from _drop_bodies(stream, numbers, unreadable))


def erase_bodies(stream: int, start: int) -> Procedure[int | None]:
    """The number to go on from, or None when none is left."""
    page = {"stream": stream, "first": start, "limit": ROWS_PER_STEP}
    rows = yield queries.list_body_numbers(**page, last=LARGEST_INTEGER)
    ranges = (yield blobs.list_ranges(**page)) if (yield from _has_blobs()) else ()
    if not (numbers := first_numbers(rows, ranges, start, ROWS_PER_STEP)):
        return None
    # A blob that this step ends in loses the rest in the next, so its data need not be read.
    count = yield from _drop_bodies(stream, numbers, unreadable={last for _, last in ranges})
    return numbers[count - 1] + 1


def first_numbers(rows: Rows, ranges: Rows, start: int, limit: int) -> list[int]:
    """The lowest numbers from `start` on, among those of some rows and of some ascending blobs."""
    in_blobs = (number for pair in ranges for number in numbers_in(*pair) if number >= start)
    return sorted({*islice(in_blobs, limit), *(number for (number,) in rows)})[:limit]


def erase_content(
    stream: int, numbers: list[int], unreadable: Collection[int] = ()
) -> Procedure[int]:
    """How many of the first `numbers` are done."""
    return (yield from _drop_bodies(stream, numbers, unreadable, keep_ids=True))


def _drop_bodies(
    stream: int, numbers: list[int], unreadable: Collection[int], *, keep_ids: bool = False
) -> Procedure[int]:
    """`unreadable` is as for `blobs.remove`."""
    sizes = dict.fromkeys(numbers, 0)
    rows = yield queries.list_body_sizes(stream=stream, numbers=numbers)
    for number, size in rows:
        sizes[number] += size
    found: list[tuple[Blob, list[Member]]] = []
    if (yield from _has_blobs()):
        spans = blobs.as_parameter(blobs.spans_of(numbers))
        for row in (yield blobs.read_directories(stream=stream, spans=spans)):
            blob = Blob(*row)
            members = members_of(blob)
            found.append((blob, members))
            # Any copy may be its shared payload's last, so each counts in full.
            for member in members:
                if member.number in sizes:
                    sizes[member.number] += member.size
    numbers = numbers[: _fitting(sizes.values())]
    if rows and keep_ids:
        yield queries.delete_unnamed_bodies(stream=stream, numbers=numbers)
        yield queries.empty_bodies(own=stream, numbers=numbers, nothing=b"")
    elif rows:
        yield queries.delete_bodies(stream=stream, numbers=numbers)
    if found:
        yield from blobs.remove(stream, found, set(numbers), unreadable, keep_ids=keep_ids)
        if not keep_ids:
            yield from indexing.drop_ids(stream, blobs.spans_of(numbers))
    return len(numbers)


def index_step(stream: int) -> Procedure[bool]:
    """Whether there may be more to index."""
    return (yield from _has_blobs()) and (yield from indexing.step(stream))


def _has_blobs() -> Procedure[bool]:
    ((level,),) = yield queries.read_level()
    return bool(level >= BLOB_LEVEL)


def unpublish_all(stream: int) -> Procedure[None]:
    for snapshot in (yield from _published(stream)):
        yield queries.delete_snapshot(stream=stream, id=snapshot)


def finish_erasing(stream: int) -> Procedure[None]:
    yield queries.delete_all_marks(stream=stream)
    if (yield from _has_blobs()):
        yield from indexing.drop_all(stream)
    yield queries.forget_deleted(stream=stream)


def _published(stream: int) -> Procedure[dict[int, SnapshotInfo]]:
    rows = yield queries.list_snapshots(stream=stream)
    return {info.id: info for info in snapshots_from(rows)}


def _fitting(sizes: Iterable[int]) -> int:
    """How many of the first rows make one step."""
    count = total = 0
    for size in sizes:
        total += size
        if count and total > BYTES_PER_STEP:
            break
        count += 1
    return count
