"""The thread that does all of a store's writing, and polls for other connections' commits."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from sqlite3 import Connection
from typing import Any

from queue_runtime.errors import QueueError, StorageError
from queue_runtime_broker.store import common
from queue_runtime_broker.store.sql.queries import T
from queue_runtime_broker.store.sqlite.checkpoints import Checkpoints
from queue_runtime_broker.store.sqlite.handle import ForkSafeConnection
from queue_runtime_broker.store.sqlite.lockfile import LockFile

_POLL_SECONDS_ALONE = 0.05
_POLL_SECONDS_WITH_PEERS = 0.005
_PEER_TIMEOUT_SECONDS = 2.0

_Job = tuple[Callable[[], Any], "asyncio.Future[Any] | None"]


class Writer:
    """Jobs run in the order given, even if whoever gave them has stopped waiting."""

    def __init__(self, path: Path, *, relaxed: bool = False) -> None:
        self.handle = ForkSafeConnection(path, relaxed=relaxed)
        self.lock = LockFile(path)
        self.watchers: list[common.Watcher] = []
        self._checkpoints = Checkpoints(self.handle, self.lock)
        self._inode = path.stat().st_ino
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        self._running = True
        self._seen: tuple[Connection, int] | None = None
        self._peers_until = 0.0
        # A daemon, so that a program that forgets to close still exits.
        threading.Thread(target=self._work, name="queue-runtime-sqlite", daemon=True).start()

    def run(self, job: Callable[[], T]) -> "asyncio.Future[T]":
        done = self._loop.create_future()
        self._jobs.put((job, done))
        return done

    def run_detached(self, job: Callable[[], object]) -> None:
        self._jobs.put((job, None))

    def write(self, work: Callable[[Connection], T]) -> "asyncio.Future[T]":
        """A whole transaction in one trip to the thread. It ends with the lock file released."""
        return self.run(lambda: self._transact(work))

    def close(self) -> "asyncio.Future[None]":
        return self.run(self._stop)

    def check_file(self) -> None:
        """SQLite would go on writing to a deleted file, and all of that would be lost."""
        with suppress(OSError):
            if self.handle.path.stat().st_ino == self._inode:
                return
        raise StorageError(f"{self.handle.path} was deleted or replaced while it was in use")

    def poll_for_changes(self) -> None:
        """`data_version` moves only when some other connection commits."""
        before = self._seen
        with suppress(QueueError), self.handle.connected() as connection:
            seen = connection, connection.execute("PRAGMA data_version").fetchall()[0][0]
            if seen != self._seen and self._seen is not None:
                self._peers_until = time.monotonic() + _PEER_TIMEOUT_SECONDS
                for changed in self.watchers:
                    self._on_loop(changed, None)
            self._seen = seen
        if self._seen != before:
            # An application may leave its checkpoints to the broker.
            self._checkpoints.run_if_due()

    def rewrite_file(self) -> None:
        with self.lock.held():
            self.check_file()
            self.handle.execute("VACUUM")

    def empty_log(self) -> bool:
        return self._checkpoints.empty_log()

    def _transact(self, work: Callable[[Connection], T]) -> T:
        self.lock.acquire()
        try:
            self.check_file()
            with self.handle.transaction() as connection:
                result = work(connection)
            self._checkpoints.run_if_due()
            return result
        finally:
            self.lock.release()

    def _work(self) -> None:
        next_poll = 0.0
        while self._running:
            now = time.monotonic()
            if now >= next_poll:
                if self._loop.is_closed():
                    return self._stop()
                if self.watchers:
                    self.poll_for_changes()
                alone = now > self._peers_until
                next_poll = now + (_POLL_SECONDS_ALONE if alone else _POLL_SECONDS_WITH_PEERS)
            try:
                self._do(*self._jobs.get(timeout=next_poll - now))
            except Empty:
                continue

    def _do(self, job: Callable[[], Any], done: "asyncio.Future[Any] | None") -> None:
        result = failure = None
        try:
            result = job()
        except Exception as error:
            failure = error
        if done is not None:
            self._on_loop(_resolve, done, result, failure)

    def _on_loop(self, callback: Callable[..., None], *arguments: Any) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback, *arguments)

    def _stop(self) -> None:
        self._running = False
        try:
            self._checkpoints.close()
            self.handle.close()
        finally:
            self.lock.close()


def _resolve(done: "asyncio.Future[Any]", result: Any, failure: Exception | None) -> None:
    if done.cancelled():
        return
    if failure is None:
        done.set_result(result)
    else:
        done.set_exception(failure)
