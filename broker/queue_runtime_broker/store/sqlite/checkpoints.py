"""Checkpoints that cannot race with a commit, even that of an application.

Before release 3.51.3, SQLite can lose commits if one connection starts a checkpoint while another
commits. The lock file keeps brokers apart, but an application that shares the database does not
take it. So automatic checkpoints are off, and a second connection holds SQLite's own write lock
for the length of each checkpoint.
"""

from contextlib import suppress
from pathlib import Path

from queue_runtime.errors import QueueError
from queue_runtime_broker.store.sqlite import space
from queue_runtime_broker.store.sqlite.handle import ForkSafeConnection
from queue_runtime_broker.store.sqlite.lockfile import LockFile

_WRITE_LOCK_WAIT_MS = 100


class Checkpoints:
    def __init__(self, handle: ForkSafeConnection, lock: LockFile) -> None:
        self._handle = handle
        self._guard = ForkSafeConnection(handle.path)
        self._lock = lock
        self._wal = Path(f"{handle.path.resolve()}-wal")
        self._limit = space.wal_limit(handle.path)
        self._checkpointed_size = 0

    def run_if_due(self) -> None:
        """A checkpoint that fails loses nothing, and is tried again after the next commit."""
        with suppress(QueueError, OSError):
            # When the log starts again, our connections cut its file back to the limit. Others
            # leave it as it is, and then the log is full when the file grows again.
            size = self._wal.stat().st_size
            if size <= self._limit:
                self._checkpointed_size = 0
            elif size != self._checkpointed_size:
                with self._lock.held():
                    if self._checkpoint():
                        self._checkpointed_size = size

    def empty_log(self) -> bool:
        """Copy the whole log and cut its file to nothing. False if a reader still needs it."""
        with self._lock.held():
            # Truncating waits for readers and holds up writers, so first see that none lags.
            if not self._checkpoint():
                return False
            ((busy, _, _),) = self._handle.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self._checkpointed_size = 0
        return not busy

    def close(self) -> None:
        self._guard.close()

    def _checkpoint(self) -> bool:
        """Whether the whole log was copied. A reader's snapshot can prevent that."""
        self._guard.execute(f"PRAGMA busy_timeout = {_WRITE_LOCK_WAIT_MS}")
        with self._guard.transaction():
            ((busy, frames, copied),) = self._handle.execute("PRAGMA wal_checkpoint(PASSIVE)")
        return not busy and frames == copied
