"""The right to write to a database, taken in turns by every process that uses it.

SQLite's own lock lets a busy writer starve the rest, and before release 3.51.3 it does not keep
one connection's checkpoint from racing with another's commit.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakSet

from queue_runtime_broker.store import common
from queue_runtime_broker.store.sqlite import errors

_TURN_WAIT_SECONDS = 0.25

if sys.platform == "win32":
    import msvcrt

    _OPEN_FLAGS = os.O_RDWR | os.O_CREAT

    def _try_lock(file: int) -> bool:
        try:
            msvcrt.locking(file, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            return False
        return True

    def _unlock(file: int) -> None:
        msvcrt.locking(file, msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    _OPEN_FLAGS = os.O_RDONLY | os.O_CREAT

    def _try_lock(file: int) -> bool:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _unlock(file: int) -> None:
        fcntl.flock(file, fcntl.LOCK_UN)


_instances: "WeakSet[LockFile]" = WeakSet()


class LockFile:
    """A waiter holds `-turn` until it gets `-lock`, so the last writer cannot overtake it."""

    def __init__(self, database: Path) -> None:
        self._database = database
        self._files: list[int] = []
        self._held = False
        _instances.add(self)

    def acquire(self) -> None:
        """Does nothing if it is held already."""
        if self._held:
            return
        try:
            for suffix in ("turn", "lock")[len(self._files) :]:
                self._files.append(os.open(f"{self._database}-{suffix}", _OPEN_FLAGS, 0o666))
            turn, lock = self._files
            # The turn only gives fairness, and its holder may be frozen, so the wait is short.
            has_turn = _wait_for(turn, _TURN_WAIT_SECONDS)
            try:
                self._held = _wait_for(lock, common.LOCK_WAIT_SECONDS)
            finally:
                if has_turn:
                    _unlock(turn)
        except OSError as error:
            raise errors.translated(error, self._database) from error
        if not self._held:
            raise common.lock_not_granted()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold it for a while, and leave it as it was."""
        was_held = self._held
        self.acquire()
        try:
            yield
        finally:
            if not was_held:
                self.release()

    def release(self) -> None:
        if self._held:
            self._held = False
            _unlock(self._files[1])

    def close(self) -> None:
        self._held = False
        while self._files:
            os.close(self._files.pop())


def _wait_for(file: int, seconds: float) -> bool:
    # The system's own wait has no time limit.
    started = time.monotonic()
    while not _try_lock(file):
        waited = time.monotonic() - started
        if waited > seconds:
            return False
        time.sleep(0.0003 if waited < _TURN_WAIT_SECONDS else 0.005)
    return True


def _close_in_child() -> None:
    """An inherited descriptor would keep the lock of a parent that has died."""
    for instance in _instances:
        instance.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
