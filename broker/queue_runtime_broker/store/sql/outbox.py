"""The outbox's statements and procedures that SQLite and PostgreSQL share."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Table,
    Text,
    bindparam,
    func,
    literal_column,
    select,
    true,
    union_all,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from queue_runtime_broker.store.outbox import OutboxCounts, OutboxRow, RefusedRow
from queue_runtime_broker.store.sql.queries import Among, Procedure, Query, Rows
from queue_runtime_broker.store.sql.schema import outbox, refused


class _AnyText(FunctionElement[Any]):
    """A text column that an application wrote. SQLite does not check that it is UTF-8, and the
    driver would fail the whole read for one bad value, so there it is read as bytes."""

    inherit_cache = True


@compiles(_AnyText)
def _as_text(element: _AnyText, compiler: SQLCompiler, **options: Any) -> str:
    return compiler.process(element.clauses, **options)


@compiles(_AnyText, "sqlite")
def _as_bytes(element: _AnyText, compiler: SQLCompiler, **options: Any) -> str:
    return f"CAST({compiler.process(element.clauses, **options)} AS BLOB)"


def _fields(table: Table, names: Sequence[str]) -> list[ColumnElement[Any]]:
    columns = (table.c[name] for name in names)
    return [_AnyText(c) if isinstance(c.type, Text) and c.name != "queue" else c for c in columns]


def _wanted(table: Table) -> ColumnElement[bool]:
    return Among(table.c.id, bindparam("ids"), true())


def _counts(table: Table, kind: str) -> Any:
    totals = func.count(), func.min(table.c.created_at)
    return select(literal_column(f"'{kind}'"), table.c.queue, *totals).group_by(table.c.queue)


def _with_either_id(table: Table) -> Query:
    is_named = table.c.message_id == bindparam("message_id")
    in_session = table.c.session_id == bindparam("session_id")
    found = select(table.c.id).where(table.c.queue == bindparam("queue"), is_named | in_session)
    return Query(found.order_by(table.c.id).limit(bindparam("limit", type_=BigInteger)))


_MOVED = [column.name for column in outbox.c if column.name in refused.c]
_QUEUE = bindparam("queue", type_=Text)

read_waiting = Query(select(*_fields(outbox, OutboxRow.__struct_fields__)).where(_wanted(outbox)))
lock_waiting = Query(select(outbox.c.id).where(_wanted(outbox)).with_for_update())
delete_waiting = Query(outbox.delete().where(_wanted(outbox)))
count_rows = Query(union_all(_counts(outbox, "waiting"), _counts(refused, "refused")))
list_refused = Query(
    select(*_fields(refused, RefusedRow._fields))
    .where(refused.c.id > bindparam("after"), _QUEUE.is_(None) | (refused.c.queue == _QUEUE))
    .order_by(refused.c.id)
    .limit(bindparam("limit", type_=BigInteger))
)
find_waiting, find_refused = _with_either_id(outbox), _with_either_id(refused)
_lock_refused = Query(select(refused.c.id).where(_wanted(refused)).with_for_update())
_delete_refused = Query(refused.delete().where(_wanted(refused)))
_copy_to_refused = Query(
    refused.insert().from_select(
        [*_MOVED, "refused_at", "reason"],
        select(
            *(outbox.c[name] for name in _MOVED),
            bindparam("now", type_=BigInteger),
            bindparam("why", type_=Text),
        ).where(_wanted(outbox)),
    )
)
_copy_to_waiting = Query(
    outbox.insert()
    .from_select(_MOVED, select(*(refused.c[name] for name in _MOVED)).where(_wanted(refused)))
    .inline()
)


def refuse(ids: list[int], reason: str, now: int) -> Procedure[int]:
    found = [row_id for (row_id,) in (yield lock_waiting(ids=ids))]
    yield _copy_to_refused(ids=found, now=now, why=reason)
    yield delete_waiting(ids=found)
    return len(found)


def remove_waiting(ids: list[int]) -> Procedure[int]:
    found = [row_id for (row_id,) in (yield lock_waiting(ids=ids))]
    yield delete_waiting(ids=found)
    return len(found)


def remove_refused(ids: list[int], *, retry: bool) -> Procedure[int]:
    found = [row_id for (row_id,) in (yield _lock_refused(ids=ids))]
    if retry:
        yield _copy_to_waiting(ids=found)
    yield _delete_refused(ids=found)
    return len(found)


def waiting_from(rows: Rows) -> list[OutboxRow]:
    found = [OutboxRow(row_id, queue, body, *_decoded(rest)) for row_id, queue, body, *rest in rows]
    return sorted(found, key=lambda row: row.id)


def refused_from(rows: Rows) -> list[RefusedRow]:
    return [RefusedRow(*_decoded(row, "replace")) for row in rows]


def counts_from(rows: Rows) -> dict[str, OutboxCounts]:
    counts: dict[str, OutboxCounts] = {}
    for kind, queue, count, oldest in rows:
        totals = {kind: count, f"oldest_{kind}_at": oldest}
        counts[queue] = counts.get(queue, OutboxCounts())._replace(**totals)
    return counts


def _decoded(values: Sequence[Any], errors: str = "surrogateescape") -> list[Any]:
    return [value.decode(errors=errors) if type(value) is bytes else value for value in values]
