"""What the key file and the cloud stores share: each holds one JSON document of all the keys."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import datetime

import msgspec

from queue_runtime._crypto.keys.key_set import Key, KeySet
from queue_runtime.errors import InvalidArgument

DOCUMENT_VERSION = 1

Document = str | bytes | bytearray
Change = Callable[[KeySet | None], KeySet]
"""Makes the new keys from the stored ones, which are None if the store is yet to be created."""


class _StoredKey(msgspec.Struct):
    id: str
    key: bytearray
    created_at: datetime
    expires_at: datetime | None = None


class _Versioned(msgspec.Struct):
    version: int


class _StoredKeys(_Versioned):
    current: str
    keys: list[_StoredKey]


class KeyStore(ABC):
    """A key provider that `qrt keys` can also write. Subclasses block; they run in a thread."""

    location: str
    """Names the store in errors. It holds no secret."""

    async def load(self) -> KeySet:
        keys = await asyncio.to_thread(self._read)
        if keys is None:
            raise self.no_keys_error()
        return keys

    async def update(self, change: Change) -> KeySet:
        return await asyncio.to_thread(self._update, change)

    def no_keys_error(self) -> InvalidArgument:
        return InvalidArgument(
            f"there are no keys at {self.location}: create them with `qrt keys generate`"
        )

    @abstractmethod
    def _read(self) -> KeySet | None: ...

    @abstractmethod
    def _update(self, change: Change) -> KeySet: ...

    def _decode(self, document: Document) -> KeySet:
        try:
            return _decode(document)
        except (msgspec.DecodeError, InvalidArgument) as error:
            problem = str(error)
        except (UnicodeError, RecursionError):
            problem = "it is not JSON in UTF-8"
        # Raised out here so that no chained exception carries the document along.
        raise InvalidArgument(f"{self.location} does not hold valid keys: {problem}")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.location}>"


def _decode(document: Document) -> KeySet:
    version = msgspec.json.decode(document, type=_Versioned).version
    if version != DOCUMENT_VERSION:
        raise InvalidArgument(f"its version is {version}; this release reads {DOCUMENT_VERSION}")
    stored = msgspec.json.decode(document, type=_StoredKeys)
    try:
        keys = [
            Key(entry.id, entry.key, created_at=entry.created_at, expires_at=entry.expires_at)
            for entry in stored.keys
        ]
        return KeySet(keys, stored.current)
    finally:
        for entry in stored.keys:
            zero(entry.key)


def encode(keys: KeySet) -> str:
    entries = [
        {
            "id": key.id,
            "key": key.material,
            "created_at": key.created_at,
            "expires_at": key.expires_at,
        }
        for key in keys.values()
    ]
    document = {"version": DOCUMENT_VERSION, "current": keys.current.id, "keys": entries}
    return msgspec.json.format(msgspec.json.encode(document)).decode() + "\n"


def zero(buffer: bytearray) -> None:
    buffer[:] = bytes(len(buffer))
