"""A SQLite connection that is never open across `fork`.

SQLite remembers, per process, which file locks it holds. A child inherits that memory but not the
locks, so even a connection that it opened itself would write unprotected. Every handle therefore
closes just before a fork, and opens again when next used.
"""

import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakSet

from queue_runtime_broker.store import common
from queue_runtime_broker.store.sqlite import errors, space

_PRAGMAS = (
    "fullfsync = ON",
    "checkpoint_fullfsync = ON",
    # The writer makes the checkpoints: see checkpoints.py.
    "wal_autocheckpoint = 0",
    "cache_size = -16384",
    # Some builds overwrite every freed page, so that deleting takes as much room as it frees.
    "secure_delete = FAST",
)

_handles: "WeakSet[ForkSafeConnection]" = WeakSet()
_handles_lock = threading.Lock()
_paused: "list[ForkSafeConnection]" = []


class ForkSafeConnection:
    def __init__(self, path: Path, *, create: bool = False, relaxed: bool = False) -> None:
        self.path = path
        # NORMAL still syncs at checkpoints, so a power cut loses commits but damages nothing.
        self._pragmas = (f"synchronous = {'NORMAL' if relaxed else 'FULL'}", *_PRAGMAS)
        self._uri = f"{path.as_uri()}?mode={'rwc' if create else 'rw'}"
        self._connection: sqlite3.Connection | None = None
        self._in_use = threading.RLock()
        with _handles_lock:
            _handles.add(self)

    @contextmanager
    def connected(self) -> Iterator[sqlite3.Connection]:
        """The connection, for one thread at a time, with its failures translated."""
        with self._in_use:
            try:
                if self._connection is None:
                    self._connection = self._connect()
                yield self._connection
            except errors.FAILURES as error:
                raise errors.translated(error, self.path) from error

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """The caller holds the lock file."""
        with self.connected() as connection:
            connection.execute("BEGIN IMMEDIATE")
            try:
                yield connection
                try:
                    connection.commit()
                except sqlite3.Error as error:
                    raise errors.translated(error, self.path, committing=True) from error
            finally:
                if connection.in_transaction:
                    connection.rollback()

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> "Fetched":
        """With `close`, this is all that aiosqlite needs of a connection."""
        with self.connected() as connection:
            return Fetched(connection.execute(sql, parameters))

    def close(self) -> None:
        with self._in_use:
            if self._connection is not None:
                self._connection.close()
                self._connection = None

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self._uri,
            uri=True,
            timeout=common.LOCK_WAIT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=512,
        )
        try:
            for pragma in (*self._pragmas, f"journal_size_limit = {space.wal_limit(self.path)}"):
                connection.execute(f"PRAGMA {pragma}")
        except BaseException:
            connection.close()
            raise
        return connection


class Fetched(list[Any]):
    """Rows read to the end, so that no cursor is open when another thread gets the connection."""

    def fetchall(self) -> list[Any]:
        return self


def _close_before_fork() -> None:
    _handles_lock.acquire()
    _paused.extend(_handles)
    for handle in _paused:
        handle._in_use.acquire()
        handle.close()


def _resume_after_fork() -> None:
    while _paused:
        _paused.pop()._in_use.release()
    _handles_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_close_before_fork,
        after_in_parent=_resume_after_fork,
        after_in_child=_resume_after_fork,
    )
