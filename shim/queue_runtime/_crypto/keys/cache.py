"""A client's cache of the keys. It limits reads of the key store, and covers its outages."""

import asyncio
import logging
import math

from queue_runtime._crypto.errors import KeyStoreUnavailable
from queue_runtime._crypto.keys.key_set import InMemoryKeyProvider, KeyProvider, KeySet
from queue_runtime._model.clock import Clock
from queue_runtime._model.uptime import uptime_of
from queue_runtime.errors import InvalidArgument, QueueError

log = logging.getLogger("queue_runtime.crypto")

LOAD_TIMEOUT = 15.0
MAX_STALE_SECONDS = 86400.0
_RETRY_SECONDS = 5.0
_REFRESH_WAIT_SECONDS = 1.0
# Forged key ids must not turn into a flood of requests to the store.
_SECONDS_BETWEEN_LOADS = 0.1


class KeyCache:
    def __init__(self, provider: KeyProvider, ttl: float, clock: Clock) -> None:
        self._provider = provider
        self._in_memory = provider if type(provider) is InMemoryKeyProvider else None
        self._ttl = ttl
        self._uptime = uptime_of(clock)
        self._keys: KeySet | None = None
        self._loaded_at = self._refresh_at = self._last_start = -math.inf
        self._reading = False
        self._loading: asyncio.Task[KeySet] | None = None

    async def cached(self) -> KeySet:
        """The cached keys, refreshed if that is due and the store answers promptly."""
        if self._in_memory is not None:
            return self._in_memory.keys
        now = self._uptime()
        if self._keys is None or now - self._loaded_at > self._ttl + MAX_STALE_SECONDS:
            return await asyncio.shield(self._load_in_progress())
        keys = self._keys
        if now >= self._refresh_at:
            self._refresh_at = now + _RETRY_SECONDS
            await asyncio.wait([self._load_in_progress()], timeout=_REFRESH_WAIT_SECONDS)
        return self._keys or keys

    async def reload(self) -> KeySet:
        """Return keys from a read that began after this call, so no new key can be missing."""
        if self._in_memory is not None:
            return self._in_memory.keys
        if self._loading is not None and self._reading:
            await asyncio.shield(self._loading)
        return await asyncio.shield(self._load_in_progress())

    async def close(self) -> None:
        if (loading := self._loading) is not None:
            loading.cancel()
            await asyncio.wait([loading])
        self._keys = None

    def _load_in_progress(self) -> asyncio.Task[KeySet]:
        if self._loading is None:
            self._loading = asyncio.create_task(self._load())
            # A refresh may have no waiter left; its failure is logged where it happens.
            self._loading.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._loading

    async def _load(self) -> KeySet:
        loop = asyncio.get_running_loop()
        try:
            await asyncio.sleep(max(0, self._last_start + _SECONDS_BETWEEN_LOADS - loop.time()))
            self._last_start = loop.time()
            self._reading = True
            self._keys = await self._read_provider()
        except asyncio.CancelledError:
            # The callers waiting for this load were not cancelled, so they get an ordinary error.
            raise KeyStoreUnavailable("the client closed while it was reading keys") from None
        except QueueError as error:
            if self._keys is None:
                raise
            # The store has worked before, so this is an outage and not a wrong configuration.
            log.warning("could not refresh the keys: %s", error, extra={"event": "keys_stale"})
            raise KeyStoreUnavailable(str(error)) from None
        finally:
            self._loading = None
            self._reading = False
        self._loaded_at = self._uptime()
        self._refresh_at = self._loaded_at + self._ttl
        return self._keys

    async def _read_provider(self) -> KeySet:
        name = type(self._provider).__name__
        try:
            async with asyncio.timeout(LOAD_TIMEOUT):
                keys = await self._provider.load()
        except QueueError:
            raise
        except Exception as error:
            raise KeyStoreUnavailable(f"{name} gave no keys: {type(error).__name__}") from error
        if not isinstance(keys, KeySet):
            raise InvalidArgument(f"{name}.load() must return a KeySet, not {type(keys).__name__}")
        return keys
