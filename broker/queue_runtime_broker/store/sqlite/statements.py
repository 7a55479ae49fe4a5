"""Appending, reading the log and running procedures, on a plain sqlite3 connection."""

from collections.abc import Sequence
from functools import cache
from sqlite3 import Connection
from typing import Any, cast

from msgspec import json
from sqlalchemy.dialects import sqlite

from queue_runtime_broker.store import common
from queue_runtime_broker.store.protocol import EMPTY_HEAD, FORMAT_LEVEL, Append, Head, Verdict
from queue_runtime_broker.store.sql import versions
from queue_runtime_broker.store.sql.procedures import Procedure, T
from queue_runtime_broker.store.sql.queries import BoundQuery, Rows
from queue_runtime_broker.store.sql.schema import id_hash, pack_marks

_DIALECT = sqlite.dialect()

# Every step of a statement gives up the GIL, and winning it back from a busy event loop is slow,
# so one statement inserts many rows. This many stay under the oldest limit of 999 parameters.
_ROWS_PER_INSERT = 128
_LOG = "qrt_log (stream, position, time, commit_id, checksum, marks, events)"
_MESSAGES = "qrt_messages (stream, number, revision, id_hash, message_id, data)"
_MARKS = "qrt_marks (stream, mark, position)"

HEADS = """
    SELECT wanted.value, log.position, log.checksum, (SELECT max(level) FROM qrt_format)
    FROM json_each(?) AS wanted LEFT JOIN qrt_log AS log ON log.rowid = (
        SELECT rowid FROM qrt_log WHERE stream = wanted.value ORDER BY position DESC LIMIT 1
    )
"""

# Takes the stream, the first position and the bound on bytes. length() reads no blob.
READ_LOG = f"""
    WITH RECURSIVE taken (position, bytes, count) AS (
        SELECT position, length(events), 1 FROM qrt_log WHERE stream = ?1 AND position = (
            SELECT min(position) FROM qrt_log WHERE stream = ?1 AND position >= ?2
        )
        UNION ALL
        SELECT log.position, bytes + length(log.events), count + 1
        FROM taken JOIN qrt_log AS log ON log.stream = ?1 AND log.position = (
            SELECT min(position) FROM qrt_log WHERE stream = ?1 AND position > taken.position
        )
        WHERE count < {common.MAX_LOG_ROWS_PER_READ}
            AND (bytes < ?3 OR count < {common.MIN_LOG_ROWS_PER_READ})
    )
    SELECT position, time, commit_id, events, checksum FROM qrt_log
    WHERE stream = ?1 AND position BETWEEN ?2 AND (SELECT max(position) FROM taken)
    ORDER BY position
"""


def as_json(numbers: Sequence[int]) -> str:
    return json.encode(list(numbers)).decode()


def render(query: BoundQuery) -> tuple[str, list[Any]]:
    sql, values = query.render(_DIALECT)
    return sql, [as_json(value) if isinstance(value, list) else value for value in values]


def heads_from(rows: Rows) -> dict[int, Head]:
    return {stream: Head(position, checksum) for stream, position, checksum, _ in rows if position}


def verdicts_from(rows: Rows, appends: Sequence[Append]) -> list[Verdict]:
    """`rows` is the answer to `HEADS`."""
    if rows and rows[0][3] != FORMAT_LEVEL:
        raise versions.wrong_format_level(rows[0][3])
    heads = heads_from(rows)
    return [
        Verdict.ACCEPTED
        if heads.get(each.stream, EMPTY_HEAD) == each.expected
        else Verdict.CONFLICT
        for each in appends
    ]


def check_heads(connection: Connection, appends: Sequence[Append]) -> list[Verdict]:
    streams = as_json([append.stream for append in appends])
    return verdicts_from(connection.execute(HEADS, (streams,)).fetchall(), appends)


def insert(connection: Connection, appends: Sequence[Append]) -> None:
    log: list[Any] = []
    messages: list[Any] = []
    marks: list[Any] = []
    for append in appends:
        stream, row = append.stream, append.row
        if row is None:
            continue
        packed = pack_marks(append.marks)
        log += stream, row.position, row.time, row.commit_id, row.checksum, packed, row.events
        for body in append.bodies:
            hashed = id_hash(stream, body.message_id)
            messages += stream, body.number, body.revision, hashed, body.message_id, body.data
        for mark in append.marks:
            marks += stream, mark, row.position
    _insert_values(connection, _LOG, log)
    _insert_values(connection, _MESSAGES, messages)
    _insert_values(connection, _MARKS, marks)


def run(connection: Connection, procedure: Procedure[T]) -> T:
    (level,) = connection.execute("SELECT max(level) FROM qrt_format").fetchone()
    if level != FORMAT_LEVEL:
        raise versions.wrong_format_level(level)
    try:
        query = next(procedure)
        while True:
            query = procedure.send(connection.execute(*render(query)).fetchall())
    except StopIteration as finished:
        return cast(T, finished.value)


def _insert_values(connection: Connection, target: str, values: list[Any]) -> None:
    width = target.count(",") + 1
    step = width * _ROWS_PER_INSERT
    for first in range(0, len(values), step):
        some = values[first : first + step]
        connection.execute(_insert_statement(target, width, len(some) // width), some)


@cache
def _insert_statement(target: str, width: int, rows: int) -> str:
    row = f"({','.join('?' * width)})"
    # OR FAIL spares SQLite a journal for the statement; a failure undoes the whole transaction.
    return f"INSERT OR FAIL INTO {target} VALUES {','.join([row] * rows)}"
