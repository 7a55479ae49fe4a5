"""Queue administration, and what the other calls know of a queue from it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import aiohttp
from azure.core.pipeline.transport._aiohttp import AioHttpTransport
from azure.servicebus.aio.management import ServiceBusAdministrationClient

from queue_runtime._model.definitions import QueueDefinition, QueueStats, differences_from
from queue_runtime._providers.service_clock import ServiceClock
from queue_runtime._providers.servicebus import layout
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

_FRESH_SECONDS = 60
_CERTAIN_SECONDS = 1
_MOST_REMEMBERED = 10_000


class _Transport(AioHttpTransport):
    def __init__(self, account: Account, clock: ServiceClock) -> None:
        self._clock = clock
        options = account.options
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=account.tls),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            trust_env=not account.plain,
        )
        super().__init__(session=session, connection_timeout=options.connect_timeout)
        # As in Azure's other SDKs, the emulator's mode means HTTP, unless TLS was set up.
        self._plain = account.plain and options.verify_tls and not (options.tls or options.ca_file)

    async def send(self, request: Any, **options: Any) -> Any:
        if self._plain:
            request.url = request.url.replace("https://", "http://", 1)
        asked_at = self._clock.uptime()
        response = await super().send(request, **options)
        # A refusal has a date too, so a key that may only send learns the time.
        self._clock.observe(response.headers.get("Date"), asked_at)
        return response


class _Known(NamedTuple):
    definition: QueueDefinition | None
    read_at: float
    is_confirmed: bool
    """False if the last try to read it failed."""


class Catalog:
    def __init__(self, account: Account, clock: ServiceClock) -> None:
        self.tier = STANDARD
        self.knows_tier = False
        self._options = account.options
        self._known: dict[str, _Known] = {}
        self._reading: dict[str, asyncio.Task[None]] = {}
        transport = _Transport(account, clock)
        self._admin: Any = ServiceBusAdministrationClient(
            account.authority, account.credential, transport=transport, retry_total=0
        )

    @contextlib.asynccontextmanager
    async def _calling(self, queue: str, patience: float | None = None) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(patience or self._options.operation_timeout):
                yield
        except QueueError:
            raise
        except Exception as error:
            raise translated(error, queue) from error

    async def learn_tier(self, patience: float | None = None) -> None:
        if not self.knows_tier:
            async with self._calling("", patience):
                namespace = await self._admin.get_namespace_properties()
            self.tier = PREMIUM if namespace.messaging_sku == "Premium" else STANDARD
            self.knows_tier = True

    async def _description(self, queue: str, read: Any = None) -> Any:
        async with self._calling(queue):
            try:
                return await (read or self._admin.get_queue)(queue)
            except AttributeError as error:  # How the SDK takes an entity of another kind.
                raise QueueNotFound(f"{queue!r} is not a queue; it may be a topic") from error

    async def get(self, queue: str) -> QueueDefinition:
        return self._remember(queue, await self._description(queue))

    def _remember(self, queue: str, description: Any) -> QueueDefinition:
        definition = layout.definition_of(description, queue)
        self._note(queue, definition, is_confirmed=True)
        return definition

    def _note(
        self, queue: str, definition: QueueDefinition | None, *, is_confirmed: bool = False
    ) -> None:
        if len(self._known) >= _MOST_REMEMBERED:
            del self._known[next(iter(self._known))]
        self._known[queue.lower()] = _Known(definition, time.monotonic(), is_confirmed)

    async def known(self, queue: str) -> QueueDefinition | None:
        """The definition as of about a minute ago; None if this client cannot read it."""
        key = queue.lower()
        known = self._known.get(key)
        if known is None or time.monotonic() - known.read_at > _FRESH_SECONDS:
            reading = self._reread(queue)
            if known is None:
                await asyncio.wait([reading])
                known = self._known.get(key)
        return known.definition if known else None

    async def current(self, queue: str) -> QueueDefinition | None:
        """The definition as of a moment ago; None if this client cannot read it."""
        if await self.known(queue) is None:
            return None
        known = self._known.get(queue.lower())
        if known is None or time.monotonic() - known.read_at >= _CERTAIN_SECONDS:
            await asyncio.wait([self._reread(queue)])
            known = self._known.get(queue.lower())
        return known.definition if known and known.is_confirmed else None

    async def may_detect_duplicates(self, queue: str) -> bool:
        """Whether a copy needs a fresh id. A wrong "no" would lose it, so in doubt it does."""
        definition = await self.known(queue)
        if definition and definition.duplicate_window is None:
            definition = await self.current(queue)  # It may have been deleted and made anew.
        return definition is None or definition.duplicate_window is not None

    def _reread(self, queue: str) -> asyncio.Task[None]:
        """Callers share one read: each counts as ten messages against the namespace's rate."""
        key = queue.lower()
        if key not in self._reading:
            self._reading[key] = asyncio.create_task(self._read(queue, self._known.get(key)))
        return self._reading[key]

    async def _read(self, queue: str, before: _Known | None) -> None:
        try:
            async with self._calling(queue, self._options.connect_timeout):
                await self.get(queue)
        except QueueNotFound:
            self._known.pop(queue.lower(), None)
        except TransientError:
            self._note(queue, before.definition if before else None)
        except QueueError:
            self._note(queue, None)
        finally:
            del self._reading[queue.lower()]

    async def _fitted(self, definition: QueueDefinition, existing: Any) -> QueueDefinition:
        # A key for one queue may not read the namespace, and the queue's limit shows the tier.
        if existing is None:
            await self.learn_tier()
        limit = int(self.tier.limits["max_message_bytes"])
        if existing is not None:
            limit = max(limit, layout.service_message_bytes(existing))
        definition = layout.fitted(definition, limit)
        layout.check(definition, self.tier, limit)
        return definition

    async def create(self, wanted: QueueDefinition) -> None:
        name = wanted.name
        try:
            existing = await self._description(name)
        except QueueNotFound:
            settings = layout.settings_for(await self._fitted(wanted, None), self.tier)
            with contextlib.suppress(QueueExists):  # Another client was quicker.
                async with self._calling(name):
                    self._remember(name, await self._admin.create_queue(name, **settings))
                return
            existing = await self._description(name)
        found = self._remember(name, existing)
        ceiling = min(layout.service_message_bytes(existing), self.tier.limits["max_message_bytes"])
        accepted = (wanted, layout.fitted(wanted, int(ceiling)))
        if found not in accepted:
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
        settings = layout.settings_for(await self._fitted(wanted, existing), self.tier, existing)
        async with self._calling(name):
            await self._admin.update_queue(existing, **settings)
        self._known.pop(name.lower(), None)

    async def delete(self, queue: str) -> None:
        await self._description(queue)  # The same call would delete a topic of that name.
        self._known.pop(queue.lower(), None)
        async with self._calling(queue):
            await self._admin.delete_queue(queue)

    async def definitions(self) -> list[QueueDefinition]:
        found: list[QueueDefinition] = []
        pages = self._admin.list_queues().by_page()
        while True:
            async with self._calling(""):
                if (page := await anext(pages, None)) is None:
                    return found
                async for description in page:
                    with contextlib.suppress(InvalidArgument):  # A name that we cannot address.
                        found.append(layout.definition_of(description))

    async def stats(self, queue: str) -> QueueStats:
        counts = await self._description(queue, self._admin.get_queue_runtime_properties)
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
        await self._admin.close()
