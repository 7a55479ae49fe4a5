"""Each library's connection carries a message, rolls it back, and reports a refusal."""

import asyncio
import json
import sqlite3
from contextlib import asynccontextmanager, closing
from dataclasses import fields
from datetime import UTC, datetime
from urllib.parse import urlsplit
from uuid import UUID

import aiosqlite
import asyncpg
import psycopg
import psycopg2
import pytest
import sqlalchemy
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as sqlalchemy_async

import queue_runtime as qr
from queue_runtime_broker.store.urls import sqlite_path
from tests.support.stores import run_python

WHOLE = qr.Message(
    b"\x00\xff%s :x $1",
    message_id="o'1",
    session_id="s",
    correlation_id="c",
    content_type="a/b",
    subject="é",
    reply_to="r",
    ttl=86400.5,
    scheduled_for=datetime(2020, 1, 2, tzinfo=UTC),
    properties={
        "text": "é\\",
        "int": -(2**63),
        "float": 1e20,
        "bool": True,
        "bytes": b"\x00",
        "none": None,
        "uuid": UUID(int=7),
        "time": datetime(2026, 1, 2, 3, 4, 5, 6, tzinfo=UTC),
    },
)


@asynccontextmanager
async def connected(library, url):
    """Gives the connection, its commit and its rollback."""
    is_sqlite = url.startswith("sqlite")
    if library in ("sqlite3", "psycopg", "psycopg2"):
        connect = {"sqlite3": sqlite3, "psycopg": psycopg, "psycopg2": psycopg2}[library].connect
        with closing(connect(sqlite_path(url) if is_sqlite else url)) as connection:
            yield connection, connection.commit, connection.rollback
    elif library in ("aiosqlite", "psycopg async"):
        opening = (
            aiosqlite.connect(sqlite_path(url))
            if is_sqlite
            else await psycopg.AsyncConnection.connect(url)
        )
        async with opening as connection:
            yield connection, connection.commit, connection.rollback
    elif library == "asyncpg":
        async with asyncpg.create_pool(url, min_size=1) as pool, pool.acquire() as connection:
            codec = {"encoder": json.dumps, "decoder": json.loads, "schema": "pg_catalog"}
            await connection.set_type_codec("jsonb", **codec)
            await connection.execute("BEGIN")
            yield (
                connection,
                lambda: connection.execute("COMMIT AND CHAIN"),
                lambda: connection.execute("ROLLBACK AND CHAIN"),
            )
            await connection.execute("ROLLBACK")
    elif library in ("Connection", "Session", "scoped_session"):
        engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
        sessions = orm.sessionmaker(engine)
        makers = {"Connection": engine.connect, "Session": sessions}
        with closing(makers.get(library, lambda: orm.scoped_session(sessions))()) as connection:
            yield connection, connection.commit, connection.rollback
        engine.dispose()
    else:
        driver = "+aiosqlite:" if is_sqlite else "+asyncpg:"
        engine = sqlalchemy_async.create_async_engine(url.replace(":", driver, 1))
        sessions = sqlalchemy_async.async_sessionmaker(engine)
        if library == "AsyncConnection":
            connection = await engine.connect()
        elif library == "AsyncSession":
            connection = sessions()
        else:
            connection = sqlalchemy_async.async_scoped_session(sessions, asyncio.current_task)
        yield connection, connection.commit, connection.rollback
        await connection.close()
        await engine.dispose()


async def done(result):
    return await result if asyncio.iscoroutine(result) else result


def sendable(message):
    return {each.name: getattr(message, each.name) for each in fields(qr.Message)}


@pytest.mark.parametrize(
    ("kind", "library"),
    [
        *(("sqlite", name) for name in ("sqlite3", "aiosqlite", "Session", "AsyncConnection")),
        *(
            ("postgresql", name)
            for name in (
                *("psycopg", "psycopg async", "psycopg2", "asyncpg", "Connection"),
                *("scoped_session", "AsyncSession", "async_scoped_session"),
            )
        ),
    ],
)
async def test_only_the_committed_message_arrives_with_every_field(url, queue, library):
    is_async = "async" in library.lower() or library == "aiosqlite"
    send = qr.outbox.send_async if is_async else qr.outbox.send
    async with connected(library, url) as (connection, commit, rollback):
        await done(send(connection, queue.name, qr.Message("rolled back", delay=0)))
        with pytest.raises(qr.QueueNotFound, match="'nowhere'"):
            await done(send(connection, "nowhere", "lost"))
        await done(rollback())
        assert await done(send(connection, queue.name, WHOLE)) == "o'1"
        await done(commit())
    (message,) = await queue.receive(9, wait=60)
    assert sendable(message) == sendable(WHOLE)


DJANGO = """
    import json, sys
    from django.conf import settings
    settings.configure(DATABASES={"default": json.loads(sys.argv[1])})
    from django.db import connection, connections, transaction
    import queue_runtime as qr

    with transaction.atomic():
        try:
            with transaction.atomic():
                qr.outbox.send(connection, sys.argv[2], "rolled back")
                qr.outbox.send(connection, sys.argv[2], "x" * 9999)
        except qr.MessageTooLarge:
            kept = qr.Message("kept", ttl=600, properties={"n": 1})
            qr.outbox.send(connections["default"], sys.argv[2], kept)
    print(sorted({"sqlalchemy", "asyncpg", "queue_runtime_broker"} & sys.modules.keys()))
"""


async def test_django_sends_and_loads_no_engine_or_other_driver(url, kind, queue):
    if kind == "sqlite":
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(sqlite_path(url))}
    else:
        parts = urlsplit(url)
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": parts.path[1:]}
        database |= {"HOST": parts.hostname, "PORT": parts.port, "USER": parts.username}
        database |= {"PASSWORD": parts.password}
    assert await run_python(DJANGO, json.dumps(database), queue.name) == "[]"
    assert [(m.text, m.ttl) for m in await queue.receive(9, wait=60)] == [("kept", 600)]


def test_an_engine_is_refused_because_it_holds_no_transaction():
    with pytest.raises(qr.InvalidArgument, match="not a pool, an engine"):
        qr.outbox.send(sqlalchemy.create_engine("sqlite://"), "q", "x")


async def test_the_wrong_function_for_a_connection_names_the_right_one():
    async with aiosqlite.connect(":memory:") as connection:
        with pytest.raises(qr.InvalidArgument, match="send_async"):
            qr.outbox.send(connection, "q", "x")
    with (
        closing(sqlite3.connect(":memory:")) as connection,
        pytest.raises(qr.InvalidArgument, match=r"outbox\.send\("),
    ):
        await qr.outbox.send_async(connection, "q", "x")
