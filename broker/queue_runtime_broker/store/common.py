"""Bounds and rules that every store shares."""

import asyncio
import os
import time
from collections.abc import Callable, Iterable

from queue_runtime._model.clock import Clock
from queue_runtime._model.limits import MAX_REASON_LENGTH
from queue_runtime.errors import ConnectionFailed, QueueExists, StorageError, Throttled
from queue_runtime_broker.store.protocol import LogRow, SnapshotInfo

LOCK_WAIT_SECONDS = 15.0
MAX_LOG_ROWS_PER_READ = 1000
MIN_LOG_ROWS_PER_READ = 2
ABANDONED_SLICE_AGE_MS = 3_600_000

Watcher = Callable[[int | None], None]


class NotReady(ConnectionFailed):
    """The server is there, but is starting, a standby or read-only. Nothing was written."""


def milliseconds(clock: Clock | None) -> int:
    """The time on `clock`, or on this machine's if there is none."""
    return time.time_ns() // 1_000_000 if clock is None else round(clock.now() * 1000)


def take_rows(rows: Iterable[LogRow], max_bytes: int) -> list[LogRow]:
    """As many of `rows` as one `read_log` gives, consuming no more of the iterator."""
    taken: list[LogRow] = []
    for row in rows:
        taken.append(row)
        max_bytes -= len(row.events)
        if len(taken) >= (MAX_LOG_ROWS_PER_READ if max_bytes > 0 else MIN_LOG_ROWS_PER_READ):
            break
    return taken


def is_last_base(snapshot: int, snapshots: Iterable[SnapshotInfo], first_kept: int) -> bool:
    """Whether the log from `first_kept` on could not be replayed without `snapshot`."""
    positions = {info.id: info.head.position for info in snapshots}
    own = positions.pop(snapshot, None)
    if own is None or first_kept <= 1:
        return False
    return not any(first_kept <= position <= own for position in positions.values())


def storable_reason(reason: str) -> str:
    """A reason may quote a bad value, and drivers reject a NUL or a lone surrogate."""
    return reason[:MAX_REASON_LENGTH].replace("\0", "?").encode(errors="replace").decode()


def name_taken(name: str) -> QueueExists:
    return QueueExists(f"a queue named {name!r} exists already")


def lock_not_granted() -> Throttled:
    return Throttled("another process has held a lock in the database for too long")


async def acquire_in_time(lock: asyncio.Lock | asyncio.Semaphore) -> None:
    try:
        async with asyncio.timeout(LOCK_WAIT_SECONDS):
            await lock.acquire()
    except TimeoutError:
        raise lock_not_granted() from None


def check_usable(closed: bool, process: int) -> None:
    if closed:
        raise ConnectionFailed("the store is closed")
    if process != os.getpid():
        raise StorageError("this connection was opened before a fork: connect again in the child")
