"""The index by which history finds a message's log rows, and a message by its id.

From `BLOB_LEVEL` on, a commit writes no index. `qrt_indexed` says up to which log position and
message number each stream is indexed, and a step adds entries and moves both in one transaction.
A look-up reads that row first, and searches what lies beyond it in the log and the blobs
themselves. So its answer is complete however far the index lags.

An entry only says where to look, and one covers many rows or messages:

- In `qrt_marks`, it is the last row that has the mark among some of a block of positions. Pruning
  removes it with that row, and so after the others.
- In `qrt_ids`, it is a range of ids that differ only in their last three bytes, as generated ones
  do, within a block of message numbers. Pruning removes it when no message in its range is left.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import chain
from zlib import crc32

from sqlalchemy import BigInteger, bindparam, literal_column, select, text

from queue_runtime_broker.core.message_uuids import Fingerprint, fingerprint_of
from queue_runtime_broker.store.blobs import numbers_in
from queue_runtime_broker.store.sql import blobs, queries
from queue_runtime_broker.store.sql.blobs import Span, as_parameter
from queue_runtime_broker.store.sql.queries import Among, BoundQuery, Insert, Procedure, Query, Rows
from queue_runtime_broker.store.sql.schema import (
    ids,
    indexed,
    log,
    marks,
    pack_marks,
    unpack_marks,
)

Read = Callable[[BoundQuery], Awaitable[Rows]]

ROWS_PER_STEP = 2_048
MESSAGES_PER_STEP = 8_192
"""One transaction indexes about this much, and one statement searches about this much."""

_POSITIONS_PER_BLOCK = 64
_NUMBERS_PER_BLOCK = 256
_ENTRIES_PER_READ = MESSAGES_PER_STEP // _NUMBERS_PER_BLOCK
_TAIL_BYTES = 3

_LIMIT = bindparam("limit", type_=BigInteger)
_OF_IDS = ids.c.stream == bindparam("stream")
_ROWS_WITH_MARK = """
    SELECT position, marks FROM qrt_log
    WHERE stream = :stream AND position BETWEEN :first AND :last AND {} > 0
"""

read_progress = Query(
    select(indexed.c.position, indexed.c.number).where(indexed.c.stream == bindparam("stream"))
)
forget_progress = Query(indexed.delete().where(indexed.c.stream == bindparam("stream")))
list_marks = Query(
    select(log.c.position, log.c.marks)
    .where(log.c.stream == bindparam("stream"), log.c.position >= bindparam("first"))
    .order_by(log.c.position)
    .limit(_LIMIT)
)
find_mark = Query(
    text(_ROWS_WITH_MARK.format("position(CAST(:wanted AS bytea) IN marks)")),
    sqlite=text(_ROWS_WITH_MARK.format("instr(marks, :wanted)")),
)
find_entries = Query(
    select(ids.c.first, ids.c.last)
    .where(ids.c.prefix == bindparam("prefix"), ids.c.last <= bindparam("last"))
    .where(ids.c.low <= bindparam("tail"), ids.c.high >= bindparam("tail"))
    # The sum keeps the planner from walking the whole stream by its primary key.
    .where(ids.c.stream + literal_column("0") == bindparam("stream", type_=BigInteger))
    .order_by(ids.c.last.desc())
    .limit(_LIMIT)
)
read_entries = blobs.overlapping(ids.name, "first, last", f"(span.high | {_NUMBERS_PER_BLOCK - 1})")
delete_entries = Query(ids.delete().where(Among(ids.c.last, bindparam("lasts"), _OF_IDS)))
delete_all_entries = Query(ids.delete().where(_OF_IDS))


def lock_of(stream: int) -> int:
    """The lock on a stream's index. It is not the stream's own, so indexing delays no commit."""
    return stream | -(2**63)


def progress_from(rows: Rows) -> tuple[int, int]:
    """The last position and the last number that are indexed, from `read_progress`."""
    position, number = rows[0] if rows else (0, 0)
    return position, number


# Writing


def step(stream: int) -> Procedure[bool]:
    """Index some of what is not indexed yet, and return whether there may be more."""
    position, number = progress_from((yield read_progress(stream=stream)))
    rows = yield list_marks(stream=stream, first=position + 1, limit=ROWS_PER_STEP)
    ranges = yield blobs.list_ranges(stream=stream, first=number + 1, limit=ROWS_PER_STEP)
    if not (rows or ranges):
        return False
    # An erased queue keeps one row, and must not get an index again.
    if not (position or ranges or len(rows) > 1):
        return False
    more = ROWS_PER_STEP in (len(rows), len(ranges))
    if rows:
        position = rows[-1][0]
        yield Insert(marks, _mark_entries(stream, rows))
    if ranges:
        first = ranges[0][1]
        number = max(last for _, last in ranges if last <= first + MESSAGES_PER_STEP)
        more = more or number < ranges[-1][1]
        found = yield blobs.read_ids(stream=stream, spans=as_parameter([(first, number)]))
        yield Insert(ids, _id_entries(stream, found))
    yield forget_progress(stream=stream)
    yield Insert(indexed, [(stream, position, number)])
    return more


def _mark_entries(stream: int, rows: Rows) -> list[tuple[int, ...]]:
    # Neighbouring rows mostly have the same marks, which are then unpacked once.
    last_with = {(packed, position // _POSITIONS_PER_BLOCK): position for position, packed in rows}
    entries: dict[tuple[int, int], int] = {}
    for (packed, block), position in last_with.items():
        for mark in unpack_marks(packed):
            entries[mark, block] = max(position, entries.get((mark, block), 0))
    return [(stream, mark, position) for (mark, _), position in entries.items()]


def _id_entries(stream: int, found: Rows) -> list[tuple[int, ...]]:
    groups: defaultdict[tuple[bytes, int], dict[int, bytes]] = defaultdict(dict)
    for number, id in _numbered(found):
        groups[id[:-_TAIL_BYTES], number // _NUMBERS_PER_BLOCK][number] = id
    entries: list[tuple[int, ...]] = []
    for (prefix, _), group in groups.items():
        low, high = _tail_of(min(group.values())), _tail_of(max(group.values()))
        entries.append((stream, max(group), min(group), stream ^ crc32(prefix), low, high))
    return entries


def _numbered(found: Rows) -> Iterator[tuple[int, bytes]]:
    """Each number and id in these rows of `qrt_blobs`."""
    return chain.from_iterable(
        zip(numbers_in(first, last), joined.split(b"\0"), strict=False)
        for first, last, joined in found
    )


def _tail_of(id: bytes) -> int:
    """A number that sorts as the id's last bytes do."""
    return int.from_bytes(id[-_TAIL_BYTES:].ljust(_TAIL_BYTES, b"\0"))


def drop_ids(stream: int, removed: Sequence[Span]) -> Procedure[None]:
    """Remove the entries that have no message left, now that `removed` are gone from the blobs."""
    if not (entries := (yield read_entries(stream=stream, spans=as_parameter(removed)))):
        return
    spans = _merged([(first, last) for first, last in entries])
    left = sorted(map(tuple, (yield blobs.read_ranges(stream=stream, spans=as_parameter(spans)))))
    unused = []
    for first, last in entries:
        following = bisect_left(left, first, key=lambda blob: blob[1])
        if following == len(left) or left[following][0] > last:
            unused.append(last)
    if unused:
        yield delete_entries(stream=stream, lasts=unused)


def drop_all(stream: int) -> Procedure[None]:
    yield delete_all_entries(stream=stream)
    yield forget_progress(stream=stream)


# Looking up


async def marked_positions(
    read: Read, stream: int, mark: int, span: Span, limit: int, indexed_to: int
) -> list[int]:
    """The first `limit` positions in `span` whose rows have the mark."""
    found: list[int] = []
    start, end = span
    while len(found) < limit and start <= end:
        query = queries.list_marked(stream=stream, mark=mark, start=start, limit=limit)
        entries = await read(query) if start <= indexed_to else ()
        spans = [(max(start, at - at % _POSITIONS_PER_BLOCK), at) for (at,) in entries]
        if len(entries) < limit:
            spans.append((max(start, indexed_to + 1), end))
        for whole in _merged(spans):
            for first, last in _pieces(whole, ROWS_PER_STEP):
                rows = await read(
                    find_mark(stream=stream, first=first, last=last, wanted=pack_marks([mark]))
                )
                found += sorted(at for at, packed in rows if mark in unpack_marks(packed))
                if len(found) >= limit:
                    return found[:limit]
        start = max(last for _, last in spans) + 1
    return found


async def find_ids(
    read: Read, stream: int, wanted: str | Fingerprint, limit: int
) -> dict[int, str]:
    """By number, at least the latest `limit` messages in blobs with that id or fingerprint."""
    fingerprint = fingerprint_of(wanted) if isinstance(wanted, str) else wanted
    tail = fingerprint.tail.to_bytes(_TAIL_BYTES).lstrip(b"\0")
    ending = wanted.encode() if isinstance(wanted, str) else tail
    found: dict[int, str] = {}

    async def search(spans: list[Span]) -> bool:
        query = blobs.find_ids(stream=stream, spans=as_parameter(spans), wanted=ending)
        for number, id in _numbered(await read(query)):
            if id.endswith(ending):
                message_id = id.decode(errors="replace")
                if wanted in (message_id, fingerprint_of(message_id)):
                    found[number] = message_id
        return len(found) >= limit

    _, indexed_to = progress_from(await read(read_progress(stream=stream)))
    for _, first in await read(blobs.list_ranges(stream=stream, first=indexed_to + 1, limit=1)):
        for (last,) in await read(blobs.last_number(stream=stream)):
            for span in reversed(list(_pieces((first, last), MESSAGES_PER_STEP))):
                if await search([span]):
                    return found
    key = {"stream": stream, "prefix": stream ^ fingerprint.checksum, "tail": _tail_of(tail)}
    while indexed_to:
        entries = await read(find_entries(**key, last=indexed_to, limit=_ENTRIES_PER_READ))
        if entries and await search([(first, last) for first, last in entries]):
            break
        indexed_to = entries[-1][1] - 1 if len(entries) == _ENTRIES_PER_READ else 0
    return found


def _merged(spans: Sequence[Span]) -> list[Span]:
    merged: list[Span] = []
    for first, last in sorted(spans):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(last, merged[-1][1])
        else:
            merged.append((first, last))
    return merged


def _pieces(span: Span, size: int) -> Iterator[Span]:
    first, last = span
    return ((start, min(start + size - 1, last)) for start in range(first, last + 1, size))
