"""Queue administration, and a cache of queue definitions for the other operations."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import aiohttp
from azure.core.pipeline.transport._aiohttp import AioHttpTransport
from azure.servicebus.aio.management import ServiceBusAdministrationClient

from queue_runtime._model.definitions import QueueDefinition, QueueStats, differences_from
from queue_runtime._model.queue_details import QueueDetails
from queue_runtime._providers.service_clock import ServiceClock
from queue_runtime._providers.servicebus import queue_description, queue_details
from queue_runtime._providers.servicebus.account import Account
from queue_runtime._providers.servicebus.capabilities import PREMIUM, STANDARD
from queue_runtime._providers.servicebus.failures import translated
from queue_runtime.errors import (
    InvalidArgument,
    QueueError,
    QueueExists,
    QueueNotFound,
    TransientError,
    Unsupported,
)

_CACHED_SECONDS = 60
_CURRENT_SECONDS = 1
_MAX_CACHED = 10_000


class _Transport(AioHttpTransport):
    def __init__(self, account: Account, clock: ServiceClock) -> None:
        self._clock = clock
        options = account.options
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=account.tls),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            trust_env=not account.is_emulator,
        )
        super().__init__(session=session, connection_timeout=options.connect_timeout)
        # As in Azure's other SDKs, the emulator's mode means HTTP, unless TLS was set up.
        self._use_http = (
            account.is_emulator and options.verify_tls and not (options.tls or options.ca_file)
        )

    async def send(self, request: Any, **options: Any) -> Any:
        if self._use_http:
            request.url = request.url.replace("https://", "http://", 1)
        asked_at = self._clock.uptime()
        response = await super().send(request, **options)
        # An error response has a Date too, so even a send-only client learns the service's time.
        self._clock.observe(response.headers.get("Date"), asked_at)
        return response


class _CachedDefinition(NamedTuple):
    definition: QueueDefinition | None
    read_at: float
    is_confirmed: bool
    """False if the last try to read it failed."""


class QueueAdmin:
    def __init__(self, account: Account, clock: ServiceClock) -> None:
        self.tier = STANDARD
        self.knows_tier = False
        self._options = account.options
        self._cache: dict[str, _CachedDefinition] = {}
        self._reading: dict[str, asyncio.Task[None]] = {}
        transport = _Transport(account, clock)
        self._sdk: Any = ServiceBusAdministrationClient(
            account.authority, account.credential, transport=transport, retry_total=0
        )

    @contextlib.asynccontextmanager
    async def _calling(
        self, queue: str, timeout_seconds: float | None = None
    ) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(timeout_seconds or self._options.operation_timeout):
                yield
        except QueueError:
            raise
        except Exception as error:
            raise translated(error, queue) from error

    async def learn_tier(self, timeout_seconds: float | None = None) -> None:
        if not self.knows_tier:
            async with self._calling("", timeout_seconds):
                namespace = await self._sdk.get_namespace_properties()
            self.tier = PREMIUM if namespace.messaging_sku == "Premium" else STANDARD
            self.knows_tier = True

    async def _description(self, queue: str, read: Any = None) -> Any:
        async with self._calling(queue):
            try:
                return await (read or self._sdk.get_queue)(queue)
            except AttributeError as error:  # The SDK raises this if the entity is not a queue.
                raise QueueNotFound(f"{queue!r} is not a queue; it may be a topic") from error

    async def get(self, queue: str) -> QueueDefinition:
        return self._store_description(queue, await self._description(queue))

    def _store_description(self, queue: str, description: Any) -> QueueDefinition:
        definition = queue_description.definition_of(description, queue)
        self._store(queue, definition, is_confirmed=True)
        return definition

    def _store(
        self, queue: str, definition: QueueDefinition | None, *, is_confirmed: bool = False
    ) -> None:
        if len(self._cache) >= _MAX_CACHED:
            del self._cache[next(iter(self._cache))]
        self._cache[queue.lower()] = _CachedDefinition(definition, time.monotonic(), is_confirmed)

    async def cached(self, queue: str) -> QueueDefinition | None:
        """Return a definition about a minute old at most, or None if it cannot be read."""
        key = queue.lower()
        cached = self._cache.get(key)
        if cached is None or time.monotonic() - cached.read_at > _CACHED_SECONDS:
            reading = self._reread(queue)
            if cached is None:
                await asyncio.wait([reading])
                cached = self._cache.get(key)
        return cached.definition if cached else None

    async def current(self, queue: str) -> QueueDefinition | None:
        """Return a definition about a second old at most, or None if it cannot be read."""
        if await self.cached(queue) is None:
            return None
        cached = self._cache.get(queue.lower())
        if cached is None or time.monotonic() - cached.read_at >= _CURRENT_SECONDS:
            await asyncio.wait([self._reread(queue)])
            cached = self._cache.get(queue.lower())
        return cached.definition if cached and cached.is_confirmed else None

    async def may_detect_duplicates(self, queue: str) -> bool:
        """Return True unless detection is known to be off, since it would drop a message's copy."""
        definition = await self.cached(queue)
        if definition and definition.duplicate_window is None:
            definition = await self.current(queue)  # The queue may have been recreated.
        return definition is None or definition.duplicate_window is not None

    def _reread(self, queue: str) -> asyncio.Task[None]:
        """Callers share one read, because a read counts as ten messages against the rate limit."""
        key = queue.lower()
        if key not in self._reading:
            self._reading[key] = asyncio.create_task(self._read(queue, self._cache.get(key)))
        return self._reading[key]

    async def _read(self, queue: str, before: _CachedDefinition | None) -> None:
        try:
            async with self._calling(queue, self._options.connect_timeout):
                await self.get(queue)
        except QueueNotFound:
            self._cache.pop(queue.lower(), None)
        except TransientError:
            self._store(queue, before.definition if before else None)
        except QueueError:
            self._store(queue, None)
        finally:
            del self._reading[queue.lower()]

    async def _checked_definition(
        self, definition: QueueDefinition, existing: Any
    ) -> QueueDefinition:
        # An access key for one queue cannot read the tier, so an existing queue's limit is used.
        if existing is None:
            await self.learn_tier()
        limit = int(self.tier.limits["max_message_bytes"])
        if existing is not None:
            limit = max(limit, queue_description.service_message_bytes(existing))
        definition = queue_description.with_service_limit(definition, limit)
        queue_description.check(definition, self.tier, limit)
        return definition

    async def details(self, queue: str) -> QueueDetails:
        return queue_details.details_of(await self._description(queue))

    async def create(self, wanted: QueueDefinition, extras: dict[str, Any] | None = None) -> None:
        """`extras` are further arguments for the SDK, if the queue is new."""
        name = wanted.name
        try:
            existing = await self._description(name)
        except QueueNotFound:
            settings = queue_description.settings_for(
                await self._checked_definition(wanted, None), self.tier
            )
            settings |= extras or {}
            with contextlib.suppress(QueueExists):  # Another client has just created it.
                async with self._calling(name):
                    self._store_description(name, await self._sdk.create_queue(name, **settings))
                return
            existing = await self._description(name)
        found = self._store_description(name, existing)
        ceiling = min(
            queue_description.service_message_bytes(existing), self.tier.limits["max_message_bytes"]
        )
        accepted = (wanted, queue_description.with_service_limit(wanted, int(ceiling)))
        if all(differences_from(each, found) for each in accepted):
            differences = differences_from(accepted[1], found)
            raise QueueExists(f"queue {name!r} exists, and its {differences}")

    async def update(self, wanted: QueueDefinition) -> None:
        name = wanted.name
        existing = await self._description(name)
        if wanted.sessions != bool(existing.requires_session):
            raise InvalidArgument("sessions cannot be turned on or off once a queue exists")
        if (wanted.duplicate_window is not None) != bool(existing.requires_duplicate_detection):
            raise Unsupported(
                "Service Bus cannot turn duplicate detection on or off once a queue exists: "
                "make a new queue, and migrate to it"
            )
        settings = queue_description.settings_for(
            await self._checked_definition(wanted, existing), self.tier, existing
        )
        async with self._calling(name):
            await self._sdk.update_queue(existing, **settings)
        self._cache.pop(name.lower(), None)

    async def delete(self, queue: str) -> None:
        await self._description(queue)  # The same call would delete a topic of that name.
        self._cache.pop(queue.lower(), None)
        async with self._calling(queue):
            await self._sdk.delete_queue(queue)

    async def definitions(self) -> list[QueueDefinition]:
        found: list[QueueDefinition] = []
        pages = self._sdk.list_queues().by_page()
        while True:
            async with self._calling(""):
                if (page := await anext(pages, None)) is None:
                    return found
                async for description in page:
                    with contextlib.suppress(
                        InvalidArgument
                    ):  # Skip a queue that we cannot represent.
                        found.append(queue_description.definition_of(description))

    async def stats(self, queue: str) -> QueueStats:
        counts = await self._description(queue, self._sdk.get_queue_runtime_properties)
        return QueueStats(
            active=counts.active_message_count,
            locked=None,
            scheduled=counts.scheduled_message_count,
            deferred=None,
            dead_lettered=counts.dead_letter_message_count,
            sessions=None,
        )

    async def close(self) -> None:
        for task in self._reading.values():
            task.cancel()
        await asyncio.gather(*self._reading.values(), return_exceptions=True)
        await self._sdk.close()
