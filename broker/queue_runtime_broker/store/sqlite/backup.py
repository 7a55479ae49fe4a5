"""A consistent copy of a database that is in use."""

import asyncio
import os
import secrets
import sys
from contextlib import closing
from pathlib import Path

from queue_runtime.errors import InvalidArgument, StorageError
from queue_runtime_broker.store.sqlite import errors
from queue_runtime_broker.store.sqlite.handle import ForkSafeConnection
from queue_runtime_broker.store.sqlite.setup import read_revision


async def back_up(database: Path, target: Path) -> None:
    try:
        await asyncio.to_thread(_back_up, database, target.absolute())
    except OSError as error:
        raise errors.translated(error, target) from error


def _back_up(database: Path, target: Path) -> None:
    if not database.is_file():
        raise StorageError(f"there is no database at {database}")
    if not target.parent.is_dir():
        raise InvalidArgument(f"there is no folder {target.parent}")
    if errors.is_on_read_only_file_system(target.parent):
        raise StorageError(f"cannot write {target}: its folder is on a read-only file system")
    if not os.access(target.parent, os.W_OK):
        raise StorageError(f"cannot write {target}: this user may not write to its folder")
    # SQLite would apply a leftover write-ahead log to the copy.
    for taken in (target, Path(f"{target}-wal")):
        if os.path.lexists(taken):
            raise InvalidArgument(f"{taken} exists already: choose another name for the backup")
    partial = target.with_name(f"{target.name}.{secrets.token_hex(4)}.partial")
    try:
        partial.touch(mode=database.stat().st_mode & 0o666 | 0o600, exist_ok=False)
        _copy(database, partial)
        partial.rename(target)
        _sync_folder(target.parent)
    finally:
        partial.unlink(missing_ok=True)


def _copy(database: Path, partial: Path) -> None:
    with (
        closing(ForkSafeConnection(database)) as source,
        closing(ForkSafeConnection(partial)) as copy,
    ):
        if read_revision(source, upgrading=True) is None:
            raise StorageError(f"{database} is not a queue-runtime database")
        # One step is one read transaction, which holds up no writer and is never restarted.
        with source.connected() as reading, copy.connected() as writing:
            reading.backup(writing)
            writing.execute("PRAGMA journal_mode = DELETE")


def _sync_folder(folder: Path) -> None:
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
