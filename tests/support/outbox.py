"""Sending through the outbox in plain SQL, as an application does."""

import secrets
import sqlite3
from contextlib import closing
from datetime import datetime, timedelta

import asyncpg
import msgspec

from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.store.urls import sqlite_path
from tests.support.stores import Stream

SEND_ERRORS = (sqlite3.IntegrityError, asyncpg.PostgresError)


async def new_queue(store, suffix="", **settings):
    """A `Stream` with a catalog row, whose name is its `name`."""
    stream = Stream(store)
    stream.name = f"q{secrets.token_hex(6)}{suffix}"
    await stream.change_catalog("create", stream.name, msgspec.json.encode(Settings(**settings)))
    return stream


async def qrt_send(url, queue, body="body", **fields):
    """Send in a transaction of its own. On PostgreSQL it returns the message id."""
    if url.startswith("sqlite"):
        values = {"queue": queue, "body": body} | {k: _for_sqlite(v) for k, v in fields.items()}
        insert = f"INSERT INTO qrt_send ({', '.join(values)}) VALUES (:{', :'.join(values)})"
        with closing(sqlite3.connect(sqlite_path(url), 60)) as connection, connection:
            connection.execute(insert, values)
        return None
    named = "".join(f", {name} => ${n}" for n, name in enumerate(fields, 3))
    call = f"SELECT qrt_send($1, $2{'::bytea' * isinstance(body, bytes)}{named})"
    connection = await asyncpg.connect(url)
    try:
        return await connection.fetchval(call, queue, body, *fields.values())
    finally:
        await connection.close()


def _for_sqlite(value):
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.isoformat() if isinstance(value, datetime) else value
