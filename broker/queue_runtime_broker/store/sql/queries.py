"""The statements that SQLite and PostgreSQL share. Each is compiled once, and run by a driver."""

from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import (
    BigInteger,
    ClauseElement,
    ColumnElement,
    Dialect,
    Table,
    Text,
    bindparam,
    func,
    literal_column,
    select,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from queue_runtime_broker.store.sql.schema import (
    deleted,
    format_level,
    log,
    marks,
    messages,
    queues,
    slices,
    snapshots,
)

Rows = Sequence[Any]


class Query:
    """Calling it with its parameters gives a `BoundQuery`."""

    def __init__(self, statement: ClauseElement, *, sqlite: ClauseElement | None = None) -> None:
        self._statement = statement
        self._for_sqlite = statement if sqlite is None else sqlite
        self._compiled: dict[str, tuple[str, list[tuple[str, Any]]]] = {}

    def __call__(self, **values: Any) -> "BoundQuery":
        return BoundQuery(self, values)

    def compiled(self, dialect: Dialect) -> tuple[str, list[tuple[str, Any]]]:
        """The SQL, and each positional parameter's name and default."""
        if dialect.name not in self._compiled:
            statement = self._for_sqlite if dialect.name == "sqlite" else self._statement
            compiled = statement.compile(dialect=dialect)
            assert isinstance(compiled, SQLCompiler)
            parameters = [(name, compiled.binds[name].value) for name in compiled.positiontup or ()]
            self._compiled[dialect.name] = compiled.string, parameters
        return self._compiled[dialect.name]


class BoundQuery(NamedTuple):
    query: Query
    values: dict[str, Any]

    def render(self, dialect: Dialect) -> tuple[str, list[Any]]:
        sql, parameters = self.query.compiled(dialect)
        return sql, [self.values.get(name, default) for name, default in parameters]


class Insert(NamedTuple):
    """Any number of rows, each with all the table's columns, which are integers or bytes."""

    table: Table
    rows: Sequence[Sequence[Any]]


T = TypeVar("T")
Procedure = Generator[BoundQuery | Insert, Rows, T]


class Among(FunctionElement[bool]):
    """`column IN values AND condition`, with the list as one parameter so the SQL never changes."""

    inherit_cache = True


@compiles(Among)
def _among_array(element: Among, compiler: SQLCompiler, **options: Any) -> str:
    # Given `= ANY` and stale statistics, PostgreSQL reads the whole stream and filters it.
    # OFFSET 0 keeps the subquery apart, so that it probes the index once for each value.
    column, values, condition = (compiler.process(each, **options) for each in element.clauses)
    table = column.partition(".")[0]
    return (
        f"ctid = ANY(ARRAY(SELECT found.ctid FROM unnest({values}::bigint[]) AS wanted, LATERAL "
        f"(SELECT ctid FROM {table} WHERE {condition} AND {column} = wanted OFFSET 0) AS found))"
    )


@compiles(Among, "sqlite")
def _among_json(element: Among, compiler: SQLCompiler, **options: Any) -> str:
    column, values, condition = (compiler.process(each, **options) for each in element.clauses)
    return f"{column} IN (SELECT value FROM json_each({values})) AND {condition}"


def _matching(table: Table, *columns: str) -> list[ColumnElement[bool]]:
    return [table.c[column] == bindparam(column) for column in columns]


def _in_range(column: ColumnElement[int]) -> ColumnElement[bool]:
    return column.between(bindparam("first"), bindparam("last"))


def _delete(table: Table, *conditions: ColumnElement[bool]) -> Query:
    return Query(table.delete().where(*_matching(table, "stream"), *conditions))


_LIMIT = bindparam("limit", type_=BigInteger)
_OF_LOG = log.c.stream == bindparam("stream")
_OF_MESSAGES = messages.c.stream == bindparam("stream")
_OF_NUMBERS = Among(messages.c.number, bindparam("numbers"), _OF_MESSAGES)
_OF_MARKED_ROWS = (marks.c.stream == bindparam("stream")) & _in_range(marks.c.position)

read_level = Query(select(func.max(format_level.c.level)))

list_queues = Query(select(queues).order_by(queues.c.name))
find_queue = Query(select(queues).where(*_matching(queues, "name")))
find_queue_in_any_case = Query(
    select(queues)
    .where(func.lower(queues.c.name) == bindparam("lowered", type_=Text))
    .order_by(queues.c.name)
)
insert_queue = Query(queues.insert())
update_queue = Query(
    queues.update()
    .where(queues.c.name == bindparam("queue"), queues.c.stream == bindparam("own_stream"))
    .values(settings=bindparam("settings"), updated_at=bindparam("updated_at"))
)
delete_queue = _delete(queues, *_matching(queues, "name"))

list_deleted = Query(select(deleted).order_by(deleted.c.stream))
find_deleted = Query(select(deleted).where(*_matching(deleted, "stream")))
insert_deleted = Query(deleted.insert())
forget_deleted = _delete(deleted)

first_row_from = Query(
    select(log.c.position, log.c.time, log.c.checksum)
    .where(_OF_LOG, log.c.position >= bindparam("start"))
    .order_by(log.c.position)
    .limit(literal_column("1"))
)
list_row_marks = Query(
    select(log.c.position, log.c.marks, func.length(log.c.events))
    .where(_OF_LOG, _in_range(log.c.position))
    .order_by(log.c.position)
    .limit(_LIMIT)
)
list_marked = Query(
    select(marks.c.position)
    .where(*_matching(marks, "stream", "mark"), marks.c.position >= bindparam("start"))
    .order_by(marks.c.position)
    .limit(_LIMIT)
)
read_rows = Query(
    select(log.c.position, log.c.time, log.c.commit_id, log.c.events, log.c.checksum).where(
        Among(log.c.position, bindparam("positions"), _OF_LOG)
    )
)
delete_rows = _delete(log, _in_range(log.c.position))
delete_marks = Query(marks.delete().where(Among(marks.c.mark, bindparam("marks"), _OF_MARKED_ROWS)))
delete_all_marks = _delete(marks)

read_bodies = Query(
    select(messages.c.number, messages.c.revision, messages.c.message_id, messages.c.data).where(
        _OF_NUMBERS
    )
)
read_labels = Query(
    select(messages.c.number, messages.c.message_id, func.length(messages.c.data)).where(
        _OF_NUMBERS, messages.c.message_id.is_not(None)
    )
)
find_messages = Query(
    select(messages.c.number)
    .where(*_matching(messages, "id_hash", "message_id"))
    # The sum keeps the planner from walking the whole stream by its primary key.
    .where(messages.c.stream + literal_column("0") == bindparam("stream", type_=BigInteger))
    .order_by(messages.c.number.desc())
    .limit(_LIMIT)
)
find_message_id = Query(
    select(messages.c.message_id)
    .where(*_matching(messages, "id_hash"))
    .where(messages.c.stream + literal_column("0") == bindparam("stream", type_=BigInteger))
    .limit(_LIMIT)
)
list_body_numbers = Query(
    select(messages.c.number)
    .distinct()
    .where(_OF_MESSAGES, _in_range(messages.c.number))
    .order_by(messages.c.number)
    .limit(_LIMIT)
)
list_body_sizes = Query(select(messages.c.number, func.length(messages.c.data)).where(_OF_NUMBERS))
delete_bodies = Query(messages.delete().where(_OF_NUMBERS))
delete_unnamed_bodies = Query(messages.delete().where(_OF_NUMBERS, messages.c.message_id.is_(None)))
empty_bodies = Query(
    messages.update()
    .where(Among(messages.c.number, bindparam("numbers"), messages.c.stream == bindparam("own")))
    .values(data=bindparam("nothing"))
)

list_snapshots = Query(select(snapshots).where(*_matching(snapshots, "stream")))
insert_snapshot = Query(snapshots.insert())
delete_snapshot = _delete(snapshots, *_matching(snapshots, "id"))

list_slices = Query(
    select(
        slices.c.snapshot, slices.c.number, slices.c.written_at, func.length(slices.c.data)
    ).where(*_matching(slices, "stream"))
)
read_slice = Query(select(slices.c.data).where(*_matching(slices, "stream", "snapshot", "number")))
insert_slice = Query(slices.insert())
delete_slice = _delete(slices, *_matching(slices, "snapshot", "number"))
