"""SQLite's failures as the product's."""

import errno
import os
import sqlite3
import sys
from pathlib import Path

from queue_runtime.errors import (
    ConnectionFailed,
    DataDamaged,
    InvalidArgument,
    OutcomeUnknown,
    QueueError,
    StorageError,
    Throttled,
)
from queue_runtime_broker.store import common

FAILURES = (sqlite3.Error, OSError, OverflowError)


def translated(error: BaseException, path: Path, *, committing: bool = False) -> QueueError:
    if isinstance(error, OverflowError):
        return InvalidArgument("a number is too large for the database")
    if isinstance(error, OSError):
        return _from_system(error, path)
    match getattr(error, "sqlite_errorcode", 0) & 0xFF:
        case sqlite3.SQLITE_FULL:
            return _disk_full(path)
        case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED | sqlite3.SQLITE_PROTOCOL:
            return common.lock_not_granted()
        case sqlite3.SQLITE_IOERR | sqlite3.SQLITE_NOMEM:
            kind = OutcomeUnknown if committing else ConnectionFailed
            return kind(f"cannot read or write {path}: {error}")
        case sqlite3.SQLITE_READONLY:
            return read_only(path)
        case sqlite3.SQLITE_CANTOPEN if os.path.isfile(path) and not os.access(
            path.parent, os.W_OK
        ):
            return read_only(path)
        case sqlite3.SQLITE_NOTADB:
            return not_a_database(path)
        case sqlite3.SQLITE_CORRUPT:
            return DataDamaged(f"{path} is damaged ({error}): restore it from a backup")
    return StorageError(f"cannot use {path}: {error}")


def is_on_read_only_file_system(path: Path) -> bool:
    try:
        return sys.platform != "win32" and bool(os.statvfs(path).f_flag & os.ST_RDONLY)
    except OSError:
        return False


def read_only(path: Path) -> StorageError:
    if is_on_read_only_file_system(path) or is_on_read_only_file_system(path.parent):
        return StorageError(
            f"{path} is on a read-only file system, and even reading it needs lock files beside "
            f"it: mount it writable, or copy it to a writable folder, with {path.name}-wal if "
            "there is one"
        )
    return StorageError(f"{path} is read-only: the broker must write to it and to its folder")


def not_a_database(path: Path) -> StorageError:
    return StorageError(f"{path} is not a SQLite database, and was left as it is")


def _from_system(error: OSError, path: Path) -> QueueError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return _disk_full(path)
    kind = ConnectionFailed if error.errno in (errno.EMFILE, errno.ENFILE) else StorageError
    return kind(f"cannot use {error.filename or path}: {error.strerror}")


def _disk_full(path: Path) -> Throttled:
    return Throttled(f"the disk that holds {path} is full; nothing was written")
