"""One message on its way into the outbox: checked, addressed, traced and encrypted."""

from __future__ import annotations

import asyncio
import os
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING
from urllib.parse import unquote
from weakref import WeakKeyDictionary

from queue_runtime._client.connect import crypto_config
from queue_runtime._client.options import checked_prefix, resolve
from queue_runtime._model.clock import SystemClock
from queue_runtime._model.definitions import checked_queue_name
from queue_runtime._model.messages import Message, new_message_id
from queue_runtime._support.environment import PREFIX, own_variables
from queue_runtime._support.postgres import schemas
from queue_runtime.errors import InvalidArgument
from queue_runtime.telemetry import tracing_is_on

if TYPE_CHECKING:
    from queue_runtime._crypto.config import CryptoConfig
    from queue_runtime._crypto.encrypt import Encryptor

# A key cache belongs to one event loop. Sync callers share the background loop, and so one cache.
_encryptors: WeakKeyDictionary[
    CryptoConfig, WeakKeyDictionary[asyncio.AbstractEventLoop, Encryptor]
] = WeakKeyDictionary()


class Outgoing:
    def __init__(
        self, queue: object, message: object, schema: object, prefix: object, crypto: object
    ) -> None:
        defaults = _defaults(tuple((n, os.environ[n]) for n in os.environ if PREFIX in n))
        self.queue = checked_queue_name(queue)
        if prefix := defaults.prefix if prefix is None else checked_prefix(prefix):
            self.queue = checked_queue_name(f"{prefix}{self.queue}")
        self.schema = _checked_schema(defaults.schema if schema is None else schema)
        self.crypto = defaults.crypto if crypto is None else crypto_config(crypto)
        self.message = _own_copy(message)
        self.message_id = self.message.message_id = self.message.message_id or new_message_id()
        if tracing_is_on():
            from queue_runtime.telemetry.tracing import add_current_context

            add_current_context([self.message])

    async def encrypt(self) -> None:
        if self.crypto is not None:
            (self.message,) = await _encryptor(self.crypto).encrypt([self.message])


class _Defaults:
    """What `connect()` would use. Each is read only if the caller leaves it out."""

    def __init__(self) -> None:
        self._url = own_variables().get("QUEUE_RUNTIME_URL") or "memory://"

    @cached_property
    def prefix(self) -> str:
        return resolve(self._url).prefix

    @cached_property
    def schema(self) -> str | None:
        options = (option.partition("=") for option in self._url.partition("?")[2].split("&"))
        return {name: unquote(value) for name, _, value in options}.get("schema")

    @cached_property
    def crypto(self) -> CryptoConfig | None:
        return crypto_config(None)


@lru_cache(maxsize=1)
def _defaults(variables: tuple[tuple[str, str], ...]) -> _Defaults:
    """The defaults, and the keys cached for them, last until the variables change."""
    return _Defaults()


def _checked_schema(schema: object) -> str | None:
    if schema is not None and not isinstance(schema, str):
        raise InvalidArgument(f"schema must be a string, not {type(schema).__name__}")
    return schemas.checked(schema) if schema else None


def _own_copy(message: object) -> Message:
    if isinstance(message, Message):
        return Message._copy_of(message)
    if isinstance(message, str | bytes | bytearray | memoryview):
        return Message(message)
    raise InvalidArgument(f"a message is a Message, str or bytes, not {type(message).__name__}")


def _encryptor(config: CryptoConfig) -> Encryptor:
    from queue_runtime._crypto.encrypt import Encryptor
    from queue_runtime._crypto.keys.cache import KeyCache

    by_loop = _encryptors.setdefault(config, WeakKeyDictionary())
    if (loop := asyncio.get_running_loop()) not in by_loop:
        clock = SystemClock()
        keys = KeyCache(config.key_provider, config.key_cache_ttl, clock)
        by_loop[loop] = Encryptor(keys, config.crypto_provider, clock)
    return by_loop[loop]
