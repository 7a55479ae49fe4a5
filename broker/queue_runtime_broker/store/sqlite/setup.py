"""Checking a SQLite file, and giving it our schema."""

import asyncio
import os
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from sqlalchemy import StaticPool, create_engine
from sqlalchemy.exc import DBAPIError

from queue_runtime.errors import StorageError
from queue_runtime_broker.store import common
from queue_runtime_broker.store.sql import versions
from queue_runtime_broker.store.sqlite import errors
from queue_runtime_broker.store.sqlite.handle import ForkSafeConnection
from queue_runtime_broker.store.sqlite.lockfile import LockFile
from queue_runtime_migrations import VERSION_TABLE


async def prepare(path: Path, *, upgrading: bool = False) -> versions.Upgrade:
    return await asyncio.to_thread(_prepare, path, upgrading)


async def is_set_up(path: Path) -> bool:
    def look() -> bool:
        with closing(ForkSafeConnection(path)) as handle:
            return read_revision(handle, upgrading=True) is not None

    return await asyncio.to_thread(look)


def read_revision(handle: ForkSafeConnection, *, upgrading: bool) -> str | None:
    """None if the database has nothing of ours. Raises if this release must not use it."""
    tables = _list_tables(handle)
    rows = handle.execute(versions.READ_REVISION) if VERSION_TABLE in tables else []
    revision = rows[0][0] if rows else None
    if revision is not None:
        # An upgrade may have committed since the tables were listed.
        tables = _list_tables(handle)
    versions.check_revision(tables, revision, upgrading=upgrading)
    return revision


def _list_tables(handle: ForkSafeConnection) -> list[str]:
    return [name for (name,) in handle.execute("SELECT name FROM sqlite_master")]


def _prepare(path: Path, upgrading: bool) -> versions.Upgrade:
    try:
        _check_path(path)
    except OSError as error:
        raise errors.translated(error, path) from error
    with closing(ForkSafeConnection(path, create=True)) as handle, closing(LockFile(path)) as lock:
        revision = read_revision(handle, upgrading=upgrading)
        if handle.execute("PRAGMA journal_mode") != [("wal",)]:
            lock.acquire()
            _switch_to_wal(handle)
        if upgrading or revision is None:
            lock.acquire()
            upgrade = _migrate(handle, upgrading)
        else:
            upgrade = versions.Upgrade(revision, revision)
        ((level,),) = handle.execute("SELECT max(level) FROM qrt_format")
        versions.checked_level(level)
        return upgrade


def _check_path(path: Path) -> None:
    # Nothing here may open the file: closing it would drop the locks of this process's connections.
    if not path.parent.is_dir():
        raise StorageError(f"cannot create {path}: there is no folder {path.parent}")
    if path.is_dir():
        raise StorageError(f"{path} is a folder, not a SQLite database")
    exists = path.exists()
    # SQLite takes a file of one byte for an empty one, and would overwrite it.
    if exists and (not path.is_file() or path.stat().st_size == 1):
        raise errors.not_a_database(path)
    if not os.access(path.parent, os.W_OK) or (exists and not os.access(path, os.W_OK)):
        raise errors.read_only(path)


def _switch_to_wal(handle: ForkSafeConnection) -> None:
    deadline = time.monotonic() + common.LOCK_WAIT_SECONDS
    with handle.connected() as connection:
        while True:
            try:
                (mode,) = connection.execute("PRAGMA journal_mode = WAL").fetchone()
                break
            except sqlite3.OperationalError as error:
                # This pragma does not always wait for another connection, as statements do.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
    if mode != "wal":
        raise StorageError(f"{handle.path} cannot have a write-ahead log: move it to a local disk")


def _migrate(handle: ForkSafeConnection, upgrading: bool) -> versions.Upgrade:
    with handle.connected() as connection:
        engine = create_engine("sqlite://", creator=lambda: connection, poolclass=StaticPool)
        try:
            with engine.begin() as transaction:
                transaction.exec_driver_sql("BEGIN IMMEDIATE")
                return versions.migrate(transaction, upgrading=upgrading)
        except DBAPIError as error:
            raise errors.translated(error.orig or error, handle.path) from error
