"""Appending, reading the log and running procedures, on a plain sqlite3 connection."""

from collections.abc import Sequence
from functools import cache
from itertools import chain
from sqlite3 import Connection
from typing import Any, cast

from msgspec import json
from sqlalchemy.dialects import sqlite

from queue_runtime_broker.store import common, verdicts
from queue_runtime_broker.store.blobs import pack
from queue_runtime_broker.store.protocol import BLOB_LEVEL, EMPTY_HEAD, Append, Head, Verdict
from queue_runtime_broker.store.sql import outbox, versions
from queue_runtime_broker.store.sql.queries import BoundQuery, Insert, Procedure, Rows, T
from queue_runtime_broker.store.sql.schema import id_hash, pack_marks

_DIALECT = sqlite.dialect()

# Every step of a statement gives up the GIL, and winning it back from a busy event loop is slow,
# so one statement inserts many rows. This many stay under the oldest limit of 999 parameters.
_ROWS_PER_INSERT = 128
_LOG = "qrt_log (stream, position, time, commit_id, checksum, marks, events)"
_MESSAGES = "qrt_messages (stream, number, revision, id_hash, message_id, data)"
_MARKS = "qrt_marks (stream, mark, position)"
_BLOBS = "qrt_blobs (stream, first, last, ends, ids, shares, data)"
_SHARED = "qrt_shared (id, copies)"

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

WAITING_QUEUES = """
    WITH RECURSIVE queues (queue) AS (
        SELECT min(queue) FROM qrt_outbox
        UNION ALL
        SELECT (SELECT min(queue) FROM qrt_outbox WHERE queue > queues.queue)
        FROM queues WHERE queue IS NOT NULL
    )
    SELECT queue FROM queues WHERE queue IS NOT NULL
"""

# Takes the queues, and how many rows each may have.
FIRST_WAITING = """
    SELECT waiting.id, waiting.size
    FROM json_each(?1) AS wanted CROSS JOIN qrt_outbox AS waiting
    WHERE waiting.id IN (SELECT id FROM qrt_outbox WHERE queue = wanted.value ORDER BY id LIMIT ?2)
"""


def as_json(values: Sequence[int | str]) -> str:
    return json.encode(list(values)).decode()


def render(query: BoundQuery) -> tuple[str, list[Any]]:
    sql, values = query.render(_DIALECT)
    return sql, [as_json(value) if isinstance(value, list) else value for value in values]


def heads_from(rows: Rows) -> dict[int, Head]:
    return {stream: Head(position, checksum) for stream, position, checksum, _ in rows if position}


def read_level(connection: Connection) -> int:
    (level,) = connection.execute("SELECT max(level) FROM qrt_format").fetchone()
    return versions.checked_level(level)


def compare_heads(rows: Rows, appends: Sequence[Append]) -> tuple[int, list[Verdict]]:
    """The format level, and each append's own verdict. `rows` is the answer to `HEADS`."""
    level, heads = versions.checked_level(rows[0][3]), heads_from(rows)
    return level, [
        Verdict.ACCEPTED
        if heads.get(each.stream, EMPTY_HEAD) == each.expected
        else Verdict.CONFLICT
        for each in verdicts.screened(appends, level)
    ]


def check_appends(connection: Connection, appends: Sequence[Append]) -> tuple[int, list[Verdict]]:
    """The format level, and each append's final verdict."""
    if not appends:
        return read_level(connection), []
    streams = as_json([append.stream for append in appends])
    level, own = compare_heads(connection.execute(HEADS, (streams,)).fetchall(), appends)
    for index, append in enumerate(appends):
        if append.outbox_ids and own[index] is Verdict.ACCEPTED:
            ids = list(set(append.outbox_ids))
            if len(connection.execute(*render(outbox.lock_waiting(ids=ids))).fetchall()) < len(ids):
                own[index] = Verdict.CONFLICT
    return level, verdicts.worst_of_links(appends, own)


def insert(connection: Connection, appends: Sequence[Append], level: int) -> None:
    log: list[Any] = []
    for append in appends:
        if append.outbox_ids:
            connection.execute(*render(outbox.delete_waiting(ids=list(append.outbox_ids))))
        if (row := append.row) is not None:
            log += append.stream, row.position, row.time, row.commit_id, row.checksum
            log += pack_marks(append.marks), row.events
    _insert_values(connection, _LOG, log)
    if level < BLOB_LEVEL:
        _insert_at_level_1(connection, appends)
        return
    blobs, _, copies, rows = pack(appends)
    if blobs:
        _insert_values(connection, _BLOBS, list(chain.from_iterable(blobs)))
    if copies:
        _insert_values(connection, _SHARED, list(chain.from_iterable(copies.items())))
    if rows:
        messages: list[Any] = []
        for owner, body in rows:
            messages += appends[owner - 1].stream, body.number, body.revision, None, None, body.data
        _insert_values(connection, _MESSAGES, messages)


def _insert_at_level_1(connection: Connection, appends: Sequence[Append]) -> None:
    """Each message has a row, and each append writes its own index entries."""
    messages: list[Any] = []
    marks: list[Any] = []
    for append in appends:
        stream, row = append.stream, append.row
        if row is None:
            continue
        for body in append.bodies:
            hashed = id_hash(stream, body.message_id)
            messages += stream, body.number, body.revision, hashed, body.message_id, body.data
        for mark in append.marks:
            marks += stream, mark, row.position
    _insert_values(connection, _MESSAGES, messages)
    _insert_values(connection, _MARKS, marks)


def run(connection: Connection, procedure: Procedure[T]) -> T:
    try:
        request = next(procedure)
        while True:
            rows: Rows = ()
            if isinstance(request, Insert):
                target = f"{request.table.name} ({', '.join(request.table.columns.keys())})"
                _insert_values(connection, target, list(chain.from_iterable(request.rows)))
            else:
                rows = connection.execute(*render(request)).fetchall()
            request = procedure.send(rows)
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
