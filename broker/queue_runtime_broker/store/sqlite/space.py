"""How much room a SQLite database has left, and how much of it the write-ahead log may take."""

import shutil
from contextlib import suppress
from pathlib import Path

from queue_runtime._model.limits import MIB
from queue_runtime.errors import Throttled
from queue_runtime_broker.store.protocol import Space
from queue_runtime_broker.store.sqlite import errors

BYTES_IN_USE = """
    SELECT (page_count - freelist_count) * page_size
    FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""

_LARGEST_RESERVE = 128 * MIB


def _reserve(disk_size: int) -> int:
    return min(disk_size // 6, _LARGEST_RESERVE) or _LARGEST_RESERVE


def wal_limit(path: Path) -> int:
    """The log comes out of the reserve, so on a small disk it is checkpointed sooner."""
    return _reserve(shutil.disk_usage(path.parent).total) // 8


def measure(path: Path, bytes_in_use: int) -> Space:
    try:
        # SQLite follows a symbolic link, and keeps its log beside the real file.
        path = path.resolve()
        disk, file_size = shutil.disk_usage(path.parent), path.stat().st_size
    except OSError as error:
        raise errors.translated(error, path) from error
    reserve, wal_size = _reserve(disk.total), 0
    with suppress(FileNotFoundError):
        # SQLite reuses the log's file or cuts it back, so it counts as free, within reason.
        wal_size = min(Path(f"{path}-wal").stat().st_size, reserve // 2)
    # Pages in use that are still only in the log count against the file, which must take them.
    return Space(max(0, disk.free + wal_size + file_size - bytes_in_use), reserve)


def check_room_to_rewrite(path: Path, bytes_in_use: int) -> None:
    """A rewrite makes a temporary copy and then puts all of that in the log."""
    disk = shutil.disk_usage(path.resolve().parent)
    if disk.free < (needed := 2 * bytes_in_use + _reserve(disk.total)):
        raise Throttled(f"rewriting the file takes {needed / MIB:,.0f} MiB of free disk")
