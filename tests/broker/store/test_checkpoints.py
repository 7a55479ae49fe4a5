"""SQLite's checkpoints, beside an application that does not take the lock file."""

import sqlite3
from contextlib import closing

import pytest

from queue_runtime_broker.store.sqlite import space
from queue_runtime_broker.store.urls import sqlite_path
from tests.support.stores import Stream, eventually

LIMIT = 200_000


@pytest.fixture
async def store(sqlite_url, opened, monkeypatch):
    monkeypatch.setattr(space, "wal_limit", lambda path: LIMIT)
    return await opened(sqlite_url)


@pytest.fixture
def application(store, sqlite_url):
    options = {"timeout": 0, "isolation_level": None, "check_same_thread": False}
    with closing(sqlite3.connect(sqlite_path(sqlite_url), **options)) as connection:
        yield connection


async def test_the_log_stays_near_its_limit(store, sqlite_url):
    stream = Stream(store)
    for _ in range(30):
        await stream.write(b"x" * (LIMIT // 4))
    assert sqlite_path(sqlite_url + "-wal").stat().st_size < 2 * LIMIT


async def test_an_application_cannot_write_during_a_checkpoint(store, application):
    outcomes = []

    def try_to_write(statement):
        if "wal_checkpoint" in statement:
            try:
                application.execute("CREATE TABLE orders (id)")
                outcomes.append("written")
            except sqlite3.OperationalError as error:
                outcomes.append(error.sqlite_errorname)

    with store._writer.handle.connected() as connection:
        connection.set_trace_callback(try_to_write)
    await Stream(store).write(b"x" * LIMIT)
    assert set(outcomes) == {"SQLITE_BUSY"}


async def test_an_application_may_leave_its_checkpoints_to_the_broker(
    store, application, sqlite_url
):
    store.watch(lambda stream: None)
    application.execute("PRAGMA busy_timeout = 60000")
    application.execute("PRAGMA wal_autocheckpoint = 0")
    application.execute(f"CREATE TABLE orders AS SELECT zeroblob({5 * LIMIT})")
    await eventually(lambda: sqlite_path(sqlite_url).stat().st_size > 5 * LIMIT)
