"""Keys, sets of keys, and the interface of a key provider."""

import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import NoReturn, Protocol, Self, runtime_checkable

from queue_runtime._model import validation
from queue_runtime.errors import InvalidArgument

KEY_BYTES = 32
KEY_ID = re.compile(r"[A-Za-z0-9._-]{1,64}")
# A hundred keys fit in a Key Vault secret (25 KB), the smallest of the stores.
MAX_KEYS = 100


class Key:
    """256 secret bits, copied into a buffer that is zeroed when the key is dropped."""

    __slots__ = ("_material", "created_at", "expires_at", "id")

    def __init__(
        self,
        id: str,
        material: bytes | bytearray,
        *,
        created_at: datetime | None = None,
        expires_at: datetime | None = None,
    ) -> None:
        self._material = bytearray()
        # A bad id is not quoted: it may be the key, given in the wrong place.
        if not isinstance(id, str) or not KEY_ID.fullmatch(id):
            raise InvalidArgument("a key id must be 1 to 64 letters, digits, '.', '_' or '-'")
        if not isinstance(material, bytes | bytearray):
            raise InvalidArgument(f"key {id!r} must be bytes, not {type(material).__name__}")
        if len(material) != KEY_BYTES:
            raise InvalidArgument(f"key {id!r} must be {KEY_BYTES} bytes, not {len(material)}")
        self.id = id
        self.created_at = validation.aware_time("created_at", created_at or datetime.now(UTC))
        self.expires_at = expires_at and validation.aware_time("expires_at", expires_at)
        self._material = bytearray(material)

    @classmethod
    def generate(cls, id: str | None = None, *, expires_at: datetime | None = None) -> Self:
        """A random key. Its id is by default today's date and a random suffix."""
        now = datetime.now(UTC).replace(microsecond=0)
        if id is None:
            id = f"{now:%Y%m%d}-{os.urandom(4).hex()}"
        return cls(id, os.urandom(KEY_BYTES), created_at=now, expires_at=expires_at)

    @property
    def material(self) -> memoryview:
        """A view, not a copy: it reads as zeros once the key is dropped."""
        return memoryview(self._material).toreadonly()

    def expired(self, at: float) -> bool:
        return self.expires_at is not None and at >= self.expires_at.timestamp()

    def __del__(self) -> None:
        if material := getattr(self, "_material", None):
            material[:] = bytes(len(material))

    def __repr__(self) -> str:
        return f"<Key {self.id!r}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Key cannot be pickled or copied, as the copy would not be zeroed")


class KeySet(Mapping[str, Key]):
    """An immutable set of the keys that decrypt, by id. The `current` one also encrypts."""

    def __init__(self, keys: Iterable[Key], current: str) -> None:
        self._keys: dict[str, Key] = {}
        for key in keys:
            if self._keys.setdefault(key.id, key) is not key:
                raise InvalidArgument(f"there is already a key {key.id!r}")
        if len(self._keys) > MAX_KEYS:
            raise InvalidArgument(f"{len(self._keys)} keys; the limit is {MAX_KEYS}: retire some")
        self.current = self._existing("the current key", current)

    def adding(self, key: Key) -> "KeySet":
        return KeySet([*self.values(), key], self.current.id)

    def using(self, key_id: str) -> "KeySet":
        return KeySet(self.values(), key_id)

    def without(self, key_id: str) -> "KeySet":
        retired = self._existing("the key to retire", key_id)
        if retired is self.current:
            raise InvalidArgument(f"key {key_id!r} is the current one: rotate first")
        return KeySet((key for key in self.values() if key is not retired), self.current.id)

    def _existing(self, role: str, key_id: str) -> Key:
        if not isinstance(key_id, str) or key_id not in self._keys:
            raise InvalidArgument(f"{role} must be one of: {', '.join(self._keys) or '(no keys)'}")
        return self._keys[key_id]

    def __getitem__(self, key_id: str) -> Key:
        return self._keys[key_id]

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return f"<KeySet {list(self._keys)} current={self.current.id!r}>"


@runtime_checkable
class KeyProvider(Protocol):
    """Where keys come from. The client does the caching, and may call from any event loop."""

    async def load(self) -> KeySet:
        """The keys as they are now. Whatever this raises, no message is dead-lettered."""


class InMemoryKeyProvider:
    """Keys that the program holds itself. Changes take effect at once."""

    def __init__(self, keys: Mapping[str, bytes | bytearray | Key], current: str) -> None:
        if not isinstance(keys, Mapping):
            raise InvalidArgument(f"keys must map ids to keys, not be a {type(keys).__name__}")
        self.keys = KeySet((_as_key(id, key) for id, key in keys.items()), current)
        self._changing = threading.Lock()

    async def load(self) -> KeySet:
        return self.keys

    def add(self, key_id: str, key: bytes | bytearray | Key) -> None:
        """Decrypt messages with this key too."""
        with self._changing:
            self.keys = self.keys.adding(_as_key(key_id, key))

    def rotate(self, key_id: str, key: bytes | bytearray | Key | None = None) -> None:
        """Encrypt with `key_id` from now on. Give `key` unless it was added before."""
        with self._changing:
            keys = self.keys if key is None else self.keys.adding(_as_key(key_id, key))
            self.keys = keys.using(key_id)

    def retire(self, key_id: str) -> None:
        """Stop decrypting messages with this key."""
        with self._changing:
            self.keys = self.keys.without(key_id)

    def __repr__(self) -> str:
        return f"<InMemoryKeyProvider {list(self.keys)} current={self.keys.current.id!r}>"


def _as_key(key_id: str, key: bytes | bytearray | Key) -> Key:
    if not isinstance(key, Key):
        return Key(key_id, key)
    if key.id != key_id:
        raise InvalidArgument(f"key {key.id!r} is listed under another id")
    return key
