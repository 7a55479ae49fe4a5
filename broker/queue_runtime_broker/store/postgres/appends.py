"""The SQL that appends, and its arguments.

Each statement's first three arguments are the format level and the two clock tolerances. The
functions here return the remaining ones, and about how many bytes they hold.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import json

from queue_runtime._support.postgres.schemas import quoted
from queue_runtime_broker.store.blobs import blobs_of
from queue_runtime_broker.store.postgres.pool import Pool
from queue_runtime_broker.store.protocol import Append, LogRow
from queue_runtime_broker.store.sql.schema import id_hash, pack_marks

# Arrays of integers travel as text, as the driver spends a microsecond on each element of a list.
_MANY = """
    $1, $2, $3,
    $4::text::bigint[], $5::text::bigint[], $6, $7::text::bigint[], $8::text::bigint[],
    $9, $10, $11, $12,
    $13::text::integer[], $14::text::bigint[], $15::text::bigint[], $16::text::bigint[],
    $17, $18, $19::text::integer[], $20::text::bigint[]
"""
APPEND_MANY = f"SELECT qrt_append_v1({_MANY})"
APPEND_LINKED = f"""SELECT qrt_append_v2(
    {_MANY}, $21::text::bigint[], $22::text::integer[], $23::text::bigint[],
    $24::text::integer[], $25::text::bigint[], $26,
    $27::text::integer[], $28::text::bigint[], $29::text::bigint[], $30::text::integer[],
    $31::text::integer[]
)"""
_INTEGER_ARRAYS = (0, 1, 3, 4, 9, 10, 11, 12, 15, 16)
APPEND_ONE = """
    SELECT qrt_append_one_v1(
        $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13::text::bigint[],
        $14::text::bigint[], $15::text::bigint[], $16::text::bigint[], $17, $18
    )
"""


def statement_for(appends: Sequence[Append], level: int, pool: Pool) -> tuple[str, list[Any], int]:
    """The cheapest statement that can make these appends. At level 1 it ignores links."""
    if level > 1 and any(append.link or append.outbox_ids or append.parts for append in appends):
        sql, (values, size) = APPEND_LINKED, arguments_for_many(appends)
        blob_values, blob_size = _blob_arguments(appends)
        values += *_link_arguments(appends), *blob_values
        size += blob_size
    elif len(appends) == 1 and (row := appends[0].row) and not pool.pooled:
        return APPEND_ONE, *arguments_for_one(appends[0], row)
    else:
        sql, (values, size) = APPEND_MANY, arguments_for_many(appends)
    if pool.pooled and pool.schema is not None:
        # The session lacks our search path. The server evaluates WHERE before it calls the
        # function, so setting the path there costs no round trip.
        values.append(quoted(pool.schema))
        sql = sql.replace("qrt_append", f"{quoted(pool.schema)}.qrt_append")
        sql += f" WHERE set_config('search_path', ${len(values) + 3}, true) IS NOT NULL"
    return sql, values, size


def _link_arguments(appends: Sequence[Append]) -> list[str]:
    owners = [owner for owner, append in enumerate(appends, 1) for _ in append.outbox_ids]
    ids = [row_id for append in appends for row_id in append.outbox_ids]
    return [_array_text(array) for array in ([append.link for append in appends], owners, ids)]


def _blob_arguments(appends: Sequence[Append]) -> tuple[list[Any], int]:
    parts = [
        (owner, part.number, part.blob, part.start, len(part.data))
        for owner, append in enumerate(appends, 1)
        for part in append.parts
    ]
    if not parts:
        return [None] * 8, 0
    owners, ids, data = zip(*blobs_of(appends), strict=True)
    part_columns = map(_array_text, zip(*parts, strict=True))
    return [_array_text(owners), _array_text(ids), data, *part_columns], sum(map(len, data))


def arguments_for_one(append: Append, row: LogRow) -> tuple[list[Any], int]:
    stream, bodies, marks = append.stream, append.bodies, list(append.marks)
    values = [stream, *append.expected, row.position, row.time, row.commit_id, row.checksum]
    values += pack_marks(marks), row.events, _array_text(marks)
    if not bodies:
        return [*values, None, None, None, None, None], len(row.events)
    ids, data = [body.message_id for body in bodies], [body.data for body in bodies]
    numbers = _array_text([body.number for body in bodies])
    revisions = _array_text([body.revision for body in bodies])
    hashes = _array_text([id_hash(stream, message_id) for message_id in ids])
    return [*values, numbers, revisions, hashes, ids, data], len(row.events) + sum(map(len, data))


def arguments_for_many(appends: Sequence[Append]) -> tuple[list[Any], int]:
    rows: list[tuple[Any, ...]] = []
    bodies: list[tuple[Any, ...]] = []
    mark_owners: list[int] = []
    marks: list[int] = []
    size = 0
    for owner, append in enumerate(appends, 1):
        stream, row = append.stream, append.row
        if row is None:
            rows.append((stream, *append.expected, None, None, None, None, None, None))
            continue
        written = row.position, row.time, row.commit_id, row.checksum
        rows.append((stream, *append.expected, *written, pack_marks(append.marks), row.events))
        bodies += [
            (owner, b.number, b.revision, id_hash(stream, b.message_id), b.message_id, b.data)
            for b in append.bodies
        ]
        mark_owners += [owner] * len(append.marks)
        marks += append.marks
        size += len(row.events)
    row_columns = list(zip(*rows, strict=True)) or [()] * 9
    body_columns: Sequence[Any] = [None] * 6  # Cheaper to send than empty arrays.
    if bodies:
        body_columns = list(zip(*bodies, strict=True))
        size += sum(map(len, body_columns[-1]))
    arrays = [*row_columns, *body_columns, mark_owners, marks]
    for index in _INTEGER_ARRAYS:
        if arrays[index] is not None:
            arrays[index] = _array_text(arrays[index])
    return arrays, size


def _array_text(numbers: Sequence[int | None]) -> str:
    return f"{{{json.encode(numbers)[1:-1].decode()}}}"
