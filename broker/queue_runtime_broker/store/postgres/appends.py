"""The SQL that appends, and its arguments.

Each statement's first three arguments are the format level and the two clock tolerances. The
functions here return the remaining ones, and about how many bytes they hold. An array that would
be empty is sent as null, which is cheaper.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from queue_runtime._support.postgres.schemas import quoted
from queue_runtime_broker.store.blobs import SHARED_STREAM, Blob, Packed, pack
from queue_runtime_broker.store.postgres.arrays import array_text, bytes_array_text
from queue_runtime_broker.store.postgres.pool import Pool
from queue_runtime_broker.store.protocol import BLOB_LEVEL, Append, LogRow
from queue_runtime_broker.store.sql.schema import id_hash, pack_marks

_ROWS = """
    $1, $2, $3,
    $4::text::bigint[], $5::text::bigint[], $6::text::bytea[], $7::text::bigint[],
    $8::text::bigint[], $9::text::bytea[], $10::text::bytea[], $11::text::bytea[], $12
"""
_ROW = "$1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12"
_APPEND_MANY = f"""SELECT qrt_append_v2(
    {_ROWS}, $13::text::bigint[], $14::text::integer[], $15::text::bigint[],
    $16::text::integer[], $17::text::bigint[], $18::text::bigint[], $19::text::bigint[],
    $20::text::bytea[], $21, $22, $23, $24::text::bigint[],
    $25::text::integer[], $26::text::bigint[], $27::text::bigint[], $28
)"""
_APPEND_ONE = f"""SELECT qrt_append_one_v2(
    {_ROW}, $13, $14, $15, $16, $17,
    $18::text::bigint[], $19::text::bigint[], $20::text::bytea[], $21, $22
)"""
_APPEND_MANY_AT_LEVEL_1 = f"""SELECT qrt_append_v1(
    {_ROWS}, $13::text::integer[], $14::text::bigint[], $15::text::bigint[], $16::text::bigint[],
    $17, $18, $19::text::integer[], $20::text::bigint[]
)"""
_APPEND_ONE_AT_LEVEL_1 = f"""SELECT qrt_append_one_v1(
    {_ROW}, $13::text::bigint[],
    $14::text::bigint[], $15::text::bigint[], $16::text::bigint[], $17, $18
)"""
_NO_ROW = None, None, b"", b"", b"", b""
_NO_BLOB = (None,) * 5


class Statement(NamedTuple):
    sql: str
    values: list[Any]
    size: int


def statement_for(appends: Sequence[Append], level: int, pool: Pool) -> Statement:
    """The cheapest statement that can make these appends. At level 1 it ignores links."""
    # The function for one row relies on the session's settings, which a pooler does not keep.
    row = appends[0].row if len(appends) == 1 and not pool.pooled else None
    if level < BLOB_LEVEL:
        statement = _one_at_level_1(appends[0], row) if row else _many_at_level_1(appends)
    else:
        packed = pack(appends)
        if row and not (packed.rows or packed.copies or appends[0].outbox_ids):
            return _one(appends[0], row, packed.blobs)
        statement = _many(appends, packed)
    if pool.pooled and pool.schema is not None:
        # The session lacks our search path. The server evaluates WHERE before it calls the
        # function, so setting the path there costs no round trip.
        sql, values, size = statement
        sql = sql.replace("qrt_append", f"{quoted(pool.schema)}.qrt_append")
        sql += f" WHERE set_config('search_path', ${len(values) + 4}, true) IS NOT NULL"
        return Statement(sql, [*values, quoted(pool.schema)], size)
    return statement


def _one(append: Append, row: LogRow, blobs: Sequence[Blob]) -> Statement:
    values, size = _row_values(append, row), len(row.events)
    if not blobs:
        values += _NO_BLOB * 2
    elif len(blobs) == 1:
        _, first, last, ends, ids, _, data = blobs[0]
        values += first, last, ends, ids, data, *_NO_BLOB
        size += len(data)
    else:
        _, firsts, lasts, all_ends, all_ids, _, all_data = zip(*blobs, strict=True)
        values += *_NO_BLOB, array_text(firsts), array_text(lasts)
        values += bytes_array_text(all_ends), all_ids, all_data
        size += sum(map(len, all_data))
    return Statement(_APPEND_ONE, values, size)


def _many(appends: Sequence[Append], packed: Packed) -> Statement:
    values, size = _row_arrays(appends)
    links = [append.link for append in appends]
    values.append(array_text(links) if any(links) else None)
    outbox = [(owner, id) for owner, append in enumerate(appends, 1) for id in append.outbox_ids]
    values += map(array_text, zip(*outbox, strict=True)) if outbox else (None, None)
    if packed.blobs:
        streams, firsts, lasts, ends, ids, shares, data = zip(*packed.blobs, strict=True)
        values += map(array_text, (packed.owners, streams, firsts, lasts))
        values += bytes_array_text(ends), ids
        if packed.copies:
            counts = [
                packed.copies[blob.last] if blob.stream == SHARED_STREAM else None
                for blob in packed.blobs
            ]
            values += shares, data, array_text(counts)
        else:
            values += None, data, None
        size += sum(map(len, data))
    else:
        values += [None] * 9
    if packed.rows:
        rows = [(owner, body.number, body.revision, body.data) for owner, body in packed.rows]
        *addresses, data = zip(*rows, strict=True)
        values += *map(array_text, addresses), data
        size += sum(map(len, data))
    else:
        values += [None] * 4
    return Statement(_APPEND_MANY, values, size)


def _one_at_level_1(append: Append, row: LogRow) -> Statement:
    values = [*_row_values(append, row), array_text(list(append.marks))]
    (_, *bodies), size = _body_arrays([append])
    return Statement(_APPEND_ONE_AT_LEVEL_1, values + bodies, len(row.events) + size)


def _many_at_level_1(appends: Sequence[Append]) -> Statement:
    (rows, rows_size), (bodies, bodies_size) = _row_arrays(appends), _body_arrays(appends)
    marks = [(owner, m) for owner, each in enumerate(appends, 1) if each.row for m in each.marks]
    bodies += map(array_text, zip(*marks, strict=True)) if marks else (None, None)
    return Statement(_APPEND_MANY_AT_LEVEL_1, rows + bodies, rows_size + bodies_size)


def _row_values(append: Append, row: LogRow | None) -> list[Any]:
    stream, (position, checksum) = append.stream, append.expected
    if row is None:
        return [stream, position, checksum, *_NO_ROW]
    # fmt: off
    return [
        stream, position, checksum,
        row.position, row.time, row.commit_id, row.checksum, pack_marks(append.marks), row.events,
    ]
    # fmt: on


def _row_arrays(appends: Sequence[Append]) -> tuple[list[Any], int]:
    rows = [_row_values(append, append.row) for append in appends]
    arrays: list[Any] = list(zip(*rows, strict=True)) or [()] * 9
    for place in (0, 1, 3, 4):
        arrays[place] = array_text(arrays[place])
    for place in (2, 5, 6, 7):
        arrays[place] = bytes_array_text(arrays[place])
    return arrays, sum(map(len, arrays[-1]))


def _body_arrays(appends: Sequence[Append]) -> tuple[list[Any], int]:
    """At level 1, each body is a row."""
    bodies = [
        (owner, b.number, b.revision, id_hash(append.stream, b.message_id), b.message_id, b.data)
        for owner, append in enumerate(appends, 1)
        if append.row
        for b in append.bodies
    ]
    if not bodies:
        return [None] * 6, 0
    *integers, ids, data = zip(*bodies, strict=True)
    return [*map(array_text, integers), ids, data], sum(map(len, data))
