"""The settings of queues, topics and subscriptions, and a cache of them for other operations."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import aiohttp
from azure.core.pipeline.transport import AioHttpTransport

from queue_runtime._model.definitions import QueueDefinition, QueueStats
from queue_runtime._model.queue_details import QueueDetails
from queue_runtime._providers.service_clock import ServiceClock
from queue_runtime._providers.servicebus import queue_description, queue_details
from queue_runtime._providers.servicebus.account import Account
from queue_runtime._providers.servicebus.capabilities import BY_SKU, STANDARD
from queue_runtime._providers.servicebus.entities import Entity, Kind, entity_of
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


class _Transport(AioHttpTransport):  # type: ignore[misc]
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
        if name := options.pop("false_rule", None):
            request.set_bytes_body(_with_false_rule(request.body, name))
        for header, value in list(request.headers.items()):
            # The SDK takes a given signature for a bearer token.
            if isinstance(value, str) and value.startswith("Bearer SharedAccessSignature "):
                request.headers[header] = value.removeprefix("Bearer ")
        if self._use_http:
            request.url = request.url.replace("https://", "http://", 1)
        asked_at = self._clock.uptime()
        response = await super().send(request, **options)
        # An error response has a Date too, so even a send-only client learns the service's time.
        self._clock.observe(response.headers.get("Date"), asked_at)
        return response


def _with_false_rule(body: bytes, name: str) -> bytes:
    """Give a new subscription its first rule. Only Azure's other SDKs have an argument for it."""
    rule = (
        '<DefaultRuleDescription xmlns:i="http://www.w3.org/2001/XMLSchema-instance" '
        'xmlns="http://schemas.microsoft.com/netservices/2010/10/servicebus/connect">'
        '<Filter i:type="FalseFilter"><SqlExpression>1=0</SqlExpression></Filter>'
        f"<Name>{name}</Name></DefaultRuleDescription>"
    )
    # The service reads the elements in a fixed order.
    head, *rest = re.split(rb"(<(?:\w+:)?MaxDeliveryCount>)", body, maxsplit=1)
    return b"".join([head, rule.encode(), *rest])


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
        self.sdk: Any = account.admin_client(_Transport(account, clock))

    @contextlib.asynccontextmanager
    async def calling(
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
            async with self.calling("", timeout_seconds):
                namespace = await self.sdk.get_namespace_properties()
            self.tier = BY_SKU.get(namespace.messaging_sku, STANDARD)
            self.knows_tier = True

    async def _description(self, queue: str, suffix: str = "") -> Any:
        entity = entity_of(queue)
        try:
            async with self.calling(entity.path):
                try:
                    return await getattr(self.sdk, f"get_{entity.kind}{suffix}")(*entity.names)
                except AttributeError as error:  # The SDK raises this for another kind of entity.
                    raise QueueNotFound from error
        except QueueNotFound as error:
            raise QueueNotFound(entity.missing) from error.__cause__

    async def get(self, queue: str) -> QueueDefinition:
        return self._store_description(queue, await self._description(queue))

    def _store_description(self, queue: str, description: Any) -> QueueDefinition:
        definition = queue_description.definition_of(description, entity_of(queue).path)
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
            async with self.calling(queue, self._options.connect_timeout):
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
        self, definition: QueueDefinition, kind: Kind, existing: Any
    ) -> QueueDefinition:
        # An access key for one queue cannot read the tier, so an existing queue's limit is used.
        if existing is None:
            await self.learn_tier()
        limit = int(self.tier.limits["max_message_bytes"])
        if existing is not None:
            limit = max(limit, queue_description.service_message_bytes(existing))
        definition = queue_description.with_service_limit(definition, limit)
        queue_description.check(definition, self.tier, limit)
        if kind == "subscription":
            queue_description.check_subscription(definition, limit)
        return definition

    async def details(self, queue: str) -> QueueDetails:
        return queue_details.details_of(await self._description(queue))

    async def create(
        self, queue: str, wanted: QueueDefinition, extras: dict[str, Any] | None = None
    ) -> bool:
        """Return whether the entity is new. If it is, `extras` are further arguments of the SDK."""
        entity = entity_of(queue)
        try:
            existing = await self._description(queue)
        except QueueNotFound:
            checked = await self._checked_definition(wanted, entity.kind, None)
            settings = queue_description.settings_for(checked, entity.kind, self.tier)
            create = getattr(self.sdk, f"create_{entity.kind}")
            with contextlib.suppress(QueueExists):  # Another client may have just created it.
                async with self.calling(entity.path):
                    created = await create(*entity.names, **settings | (extras or {}))
                self._store_description(queue, created)
                return True
            try:
                existing = await self._description(queue)
            except QueueNotFound:
                raise _name_taken(entity) from None
        found = self._store_description(queue, existing)
        if differences := queue_description.differences(wanted, found, existing, self.tier):
            raise QueueExists(f"{entity.kind} {entity.path!r} exists, and its {differences}")
        return False

    async def update(self, queue: str, wanted: QueueDefinition) -> None:
        entity, existing = entity_of(queue), await self._description(queue)
        found = queue_description.definition_of(existing)
        if wanted.sessions != found.sessions:
            raise InvalidArgument("sessions cannot be turned on or off once a queue exists")
        checked = await self._checked_definition(wanted, entity.kind, existing)
        if (wanted.duplicate_window is None) != (found.duplicate_window is None):
            raise Unsupported(
                f"Service Bus cannot turn duplicate detection on or off once a {entity.kind} "
                f"exists: make a new {entity.kind}, and migrate to it"
            )
        settings = queue_description.settings_for(checked, entity.kind, self.tier, existing)
        update = getattr(self.sdk, f"update_{entity.kind}")
        async with self.calling(entity.path):
            await update(*entity.names[:-1], existing, **settings)
        self._cache.pop(queue.lower(), None)

    async def delete(self, queue: str) -> None:
        await self._description(queue)  # One request deletes a queue or a topic, whichever exists.
        self._cache.pop(queue.lower(), None)
        entity = entity_of(queue)
        async with self.calling(entity.path):
            await getattr(self.sdk, f"delete_{entity.kind}")(*entity.names)

    async def listed(self, path: str, paged: Any) -> list[Any]:
        """Read all of one of the SDK's lists. Each page has its own time limit."""
        found: list[Any] = []
        pages = paged.by_page()
        while True:
            async with self.calling(path):
                if (page := await anext(pages, None)) is None:
                    return found
                found += [description async for description in page]

    async def definitions(self, kind: Kind) -> list[QueueDefinition]:
        found = []
        for description in await self.listed("", getattr(self.sdk, f"list_{kind}s")()):
            with contextlib.suppress(InvalidArgument):  # Skip one that we cannot represent.
                found.append(queue_description.definition_of(description))
        return found

    async def stats(self, queue: str) -> QueueStats:
        """A topic has only the scheduled count, and a subscription only the other two."""
        counts = await self._description(queue, "_runtime_properties")
        return QueueStats(
            active=getattr(counts, "active_message_count", 0),
            locked=None,
            scheduled=getattr(counts, "scheduled_message_count", 0),
            deferred=None,
            dead_lettered=getattr(counts, "dead_letter_message_count", 0),
            sessions=None,
        )

    async def close(self) -> None:
        for task in self._reading.values():
            task.cancel()
        await asyncio.gather(*self._reading.values(), return_exceptions=True)
        await self.sdk.close()


def _name_taken(entity: Entity) -> QueueExists:
    other = "topic" if entity.kind == "queue" else "queue"
    return QueueExists(f"{entity.path!r} is the name of a {other}")
