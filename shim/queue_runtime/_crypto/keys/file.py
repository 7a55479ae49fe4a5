"""Keys in a JSON file."""

import codecs
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from queue_runtime._crypto.errors import KeyStoreUnavailable
from queue_runtime._crypto.keys.document_store import Change, KeyStore, encode, zero
from queue_runtime._crypto.keys.key_set import KeySet
from queue_runtime._support.paths import absolute_path
from queue_runtime.errors import InvalidArgument, Unauthorized

_MAX_FILE_BYTES = 64 * 1024


class FileKeyProvider(KeyStore):
    """Reads the file that `qrt keys generate` writes, and follows changes to it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = absolute_path(path)
        self.location = str(self._path)

    def _read(self) -> KeySet | None:
        buffer = bytearray(_MAX_FILE_BYTES + 1)
        try:
            with self._translating_errors():
                size = self._read_into(buffer)
            if size is None:
                return None
            if size > _MAX_FILE_BYTES:
                raise InvalidArgument(f"{self.location} is over {_MAX_FILE_BYTES:,} bytes")
            # Blanks are JSON whitespace, so the one buffer can be parsed whole and then zeroed.
            buffer[size:] = b" " * (len(buffer) - size)
            if buffer.startswith(codecs.BOM_UTF8):
                buffer[:3] = b"   "
            return self._decode(buffer)
        finally:
            zero(buffer)

    def _read_into(self, buffer: bytearray) -> int | None:
        try:
            with open(self._path, "rb", buffering=0) as file:
                size = 0
                while count := file.readinto(memoryview(buffer)[size:]):
                    size += count
                return size
        except FileNotFoundError:
            return None

    def _update(self, change: Change) -> KeySet:
        target = self._path.resolve()
        with self._translating_errors(), _locked(target.parent):
            keys = change(self._read())
            _replace(target, encode(keys))
        return keys

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            text = f"cannot use the key file {self.location}: {error.strerror}"
            if isinstance(error, PermissionError):
                raise Unauthorized(text) from None
            if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError):
                raise InvalidArgument(text) from None
            raise KeyStoreUnavailable(text) from None


@contextmanager
def _locked(directory: Path) -> Iterator[None]:
    """Keep other writers out, and make a rename in `directory` durable afterwards."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _replace(path: Path, text: str) -> None:
    """Readers see the old file or the new one. A new file is for its owner only."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            if path.exists():
                _copy_access(path.stat(), draft)
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def _copy_access(old: os.stat_result, draft: str) -> None:
    # A rotation by root must not lock out the service that reads the file.
    if sys.platform != "win32":
        os.chown(draft, old.st_uid, old.st_gid)
    os.chmod(draft, stat.S_IMODE(old.st_mode))
