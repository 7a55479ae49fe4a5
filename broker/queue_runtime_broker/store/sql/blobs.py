"""The statements and procedures for blobs. Their tables exist from `BLOB_LEVEL` on."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from msgspec import json
from sqlalchemy import BigInteger, bindparam, literal_column, select, text, true

from queue_runtime_broker.store.blobs import SHARED_STREAM, Blob, Member, without
from queue_runtime_broker.store.sql.queries import Among, Insert, Procedure, Query
from queue_runtime_broker.store.sql.schema import blobs, shared

Span = tuple[int, int]
"""The numbers from the first to the second, both included."""


def spans_of(numbers: Iterable[int]) -> list[Span]:
    """The ranges of consecutive numbers, ascending."""
    distinct = set(numbers)
    firsts = sorted([number for number in distinct if number - 1 not in distinct])
    lasts = sorted([number for number in distinct if number + 1 not in distinct])
    return list(zip(firsts, lasts, strict=True))


def as_parameter(spans: Iterable[Span]) -> str:
    return json.encode(list(spans)).decode()


def overlapping(table: str, columns: str, furthest: str, containing: str = "") -> Query:
    """Select the rows of a stream whose range of numbers overlaps any of the parameter `spans`.

    The key is the range's end, and `furthest` is the highest that a row can have if it overlaps a
    span that ends at `span.high`. The column `containing` must contain the parameter `wanted`.
    """
    found = f"""
        found.stream = :stream AND found.last BETWEEN span.low AND {furthest}
        AND found.first <= span.high
    """
    # OFFSET 0 keeps the subquery apart, so that every plan reads the index once for each span.
    postgresql = f"""
        SELECT {columns} FROM {table} WHERE ctid = ANY(ARRAY(
            SELECT found.ctid FROM (
                SELECT CAST(value ->> 0 AS bigint) AS low, CAST(value ->> 1 AS bigint) AS high
                FROM jsonb_array_elements(CAST(:spans AS jsonb))
            ) AS span, LATERAL (SELECT ctid FROM {table} AS found WHERE {found} OFFSET 0) AS found
        ))
    """
    sqlite = f"""
        SELECT {columns} FROM {table} WHERE stream = :stream AND last IN (
            SELECT found.last FROM (
                SELECT json_extract(value, '$[0]') AS low, json_extract(value, '$[1]') AS high
                FROM json_each(:spans)
            ) AS span CROSS JOIN {table} AS found WHERE {found}
        )
    """
    if containing:
        postgresql += f"AND position(CAST(:wanted AS bytea) IN {containing}) > 0"
        sqlite += f"AND instr({containing}, :wanted) > 0"
    return Query(text(postgresql), sqlite=text(sqlite))


_NEXT_END = """coalesce(
    (SELECT min(last) FROM qrt_blobs WHERE stream = :stream AND last >= span.high), span.high
)"""
_DIRECTORY = "stream, first, last, ends, ids, shares"
_OF_STREAM = blobs.c.stream == bindparam("stream")
_OF_LASTS = Among(blobs.c.last, bindparam("lasts"), _OF_STREAM)

read_blobs = overlapping(blobs.name, f"{_DIRECTORY}, data", _NEXT_END)
read_directories = overlapping(blobs.name, _DIRECTORY, _NEXT_END)
read_ranges = overlapping(blobs.name, "first, last", _NEXT_END)
read_ids = overlapping(blobs.name, "first, last, ids", _NEXT_END)
find_ids = overlapping(blobs.name, "first, last, ids", _NEXT_END, containing="ids")
list_ranges = Query(
    select(blobs.c.first, blobs.c.last)
    .where(_OF_STREAM, blobs.c.last >= bindparam("first"))
    .order_by(blobs.c.last)
    .limit(bindparam("limit", type_=BigInteger))
)
last_number = Query(
    select(blobs.c.last).where(_OF_STREAM).order_by(blobs.c.last.desc()).limit(literal_column("1"))
)
delete_blobs = Query(blobs.delete().where(_OF_LASTS))
# The sum keeps the planner from walking the whole primary key to get the order.
lock_blobs = Query(
    select(blobs.c.last)
    .where(_OF_LASTS)
    .order_by(blobs.c.last + literal_column("0"))
    .with_for_update()
)

_OF_IDS = Among(shared.c.id, bindparam("ids"), true())

count_copies = Query(select(shared).where(_OF_IDS))
set_copies = Query(shared.update().where(_OF_IDS).values(copies=bindparam("remaining")))
forget_copies = Query(shared.delete().where(_OF_IDS))


def remove(
    stream: int,
    found: Iterable[tuple[Blob, list[Member]]],
    numbers: Collection[int],
    unreadable: Collection[int],
    *,
    keep_ids: bool,
) -> Procedure[None]:
    """Take the messages `numbers` out of the blobs `found`, and rewrite what is left of each.

    The database cannot read the data of the blobs that end at `unreadable`. What is left of those
    gets none, and so stays damaged.
    """
    replaced: list[int] = []
    partial: dict[int, Blob] = {}
    released: Counter[int] = Counter()
    for blob, members in found:
        if leaving := [member for member in members if member.number in numbers]:
            replaced.append(blob.last)
            if blob.shares:
                released.update(member.shared for member in leaving if member.shared)
            if keep_ids or len(leaving) < len(members):
                partial[blob.last] = blob
    if spans := [(last, last) for last in partial if last not in unreadable]:
        for row in (yield read_blobs(stream=stream, spans=as_parameter(spans))):
            blob = Blob(*row)
            partial[blob.last] = blob
    if replaced:
        yield delete_blobs(stream=stream, lasts=replaced)
    if left := [
        new for old in partial.values() for new in without(old, numbers, keep_ids=keep_ids)
    ]:
        yield Insert(blobs, left)
    if released:
        yield from _release(released)


def _release(released: Counter[int]) -> Procedure[None]:
    """Count fewer copies of these shared payloads, and remove each that then has none.

    Two streams may lose copies of one payload at once, so they take turns by locking its blob.
    Everyone locks blobs in one order and after their stream, so there is no deadlock.
    """
    ids = sorted(released)
    yield lock_blobs(stream=SHARED_STREAM, lasts=ids)
    by_remaining: defaultdict[int, list[int]] = defaultdict(list)
    for id, copies in (yield count_copies(ids=ids)):
        by_remaining[max(0, copies - released[id])].append(id)
    for remaining, some in by_remaining.items():
        if remaining:
            yield set_copies(ids=some, remaining=remaining)
        else:
            yield forget_copies(ids=some)
            yield delete_blobs(stream=SHARED_STREAM, lasts=some)
