"""Running the statement on each library's connection.

A connection is recognised by the names of its classes, so no library is imported to test for it.
"""

from collections.abc import Callable
from contextlib import closing
from functools import lru_cache
from typing import Any, NamedTuple

from queue_runtime._outbox.outgoing import Outgoing
from queue_runtime._outbox.statements import Placeholder, statement
from queue_runtime.errors import InvalidArgument


class Driver(NamedTuple):
    execute: Callable[[Any, Outgoing], Any]
    is_async: bool


def _on_cursor(connection: Any, outgoing: Outgoing, database: str, mark: Placeholder) -> None:
    sql, values = statement(outgoing, database, mark)
    with closing(connection.cursor()) as cursor:
        cursor.execute(sql, tuple(values.values()))


def _sqlite3(connection: Any, outgoing: Outgoing) -> None:
    _on_cursor(connection, outgoing, "sqlite", "?")


def _psycopg(connection: Any, outgoing: Outgoing) -> None:
    _on_cursor(connection, outgoing, "postgresql", "%s")


def _django(connection: Any, outgoing: Outgoing) -> None:
    _on_cursor(connection, outgoing, connection.vendor, "%s")


async def _aiosqlite(connection: Any, outgoing: Outgoing) -> None:
    sql, values = statement(outgoing, "sqlite", "?")
    await connection.execute_fetchall(sql, tuple(values.values()))


async def _psycopg_async(connection: Any, outgoing: Outgoing) -> None:
    sql, values = statement(outgoing, "postgresql", "%s")
    async with connection.cursor() as cursor:
        await cursor.execute(sql, tuple(values.values()))


async def _asyncpg(connection: Any, outgoing: Outgoing) -> None:
    sql, values = statement(outgoing, "postgresql", "${number}")
    await connection.execute(sql, *values.values())


def _sqlalchemy(connection: Any, outgoing: Outgoing) -> None:
    from sqlalchemy import text

    bind = connection.get_bind() if hasattr(connection, "get_bind") else connection
    sql, values = statement(outgoing, bind.dialect.name, ":{name}")
    connection.execute(text(sql), values).close()


async def _sqlalchemy_async(connection: Any, outgoing: Outgoing) -> None:
    await connection.run_sync(_sqlalchemy, outgoing)


async def _sqlalchemy_async_scoped(registry: Any, outgoing: Outgoing) -> None:
    await _sqlalchemy_async(registry(), outgoing)


_DRIVERS = {
    ("sqlite3", "Connection"): Driver(_sqlite3, False),
    ("aiosqlite", "Connection"): Driver(_aiosqlite, True),
    ("psycopg", "Connection"): Driver(_psycopg, False),
    ("psycopg", "AsyncConnection"): Driver(_psycopg_async, True),
    ("psycopg2", "connection"): Driver(_psycopg, False),
    ("asyncpg", "Connection"): Driver(_asyncpg, True),
    ("asyncpg", "PoolConnectionProxy"): Driver(_asyncpg, True),
    ("django", "ConnectionProxy"): Driver(_django, False),
    ("django", "BaseDatabaseWrapper"): Driver(_django, False),
    ("sqlalchemy", "Connection"): Driver(_sqlalchemy, False),
    ("sqlalchemy", "Session"): Driver(_sqlalchemy, False),
    ("sqlalchemy", "scoped_session"): Driver(_sqlalchemy, False),
    ("sqlalchemy", "AsyncConnection"): Driver(_sqlalchemy_async, True),
    ("sqlalchemy", "AsyncSession"): Driver(_sqlalchemy_async, True),
    ("sqlalchemy", "async_scoped_session"): Driver(_sqlalchemy_async_scoped, True),
}


def driver_for(connection: object, *, is_async: bool) -> Driver:
    # Tracing libraries wrap connections in proxies, whose `__class__` is the wrapped one's.
    kind: type = connection.__class__
    driver = _driver_of(kind)
    if driver is None:
        raise InvalidArgument(
            f"the outbox cannot send through a {kind.__module__}.{kind.__name__}: give the "
            "connection or session that holds your transaction, not a pool, an engine or a cursor. "
            "It may be of SQLAlchemy, psycopg, psycopg2, asyncpg, sqlite3, aiosqlite or Django"
        )
    if driver.is_async and not is_async:
        raise InvalidArgument("this connection is async: use `await qr.outbox.send_async(...)`")
    if is_async and not driver.is_async:
        raise InvalidArgument("this connection is not async: use `qr.outbox.send(...)`")
    return driver


@lru_cache(maxsize=64)
def _driver_of(kind: type) -> Driver | None:
    names = ((base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__)
    return next((_DRIVERS[name] for name in names if name in _DRIVERS), None)
