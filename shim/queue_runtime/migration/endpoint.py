"""The source or the target of a migration: a client's provider, beneath its encryption."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Self, TypeVar

from msgspec import structs

from queue_runtime._client.client import Client, connection_of
from queue_runtime._middleware.retry import RetryingProvider
from queue_runtime._model.arguments import Request, Source
from queue_runtime._model.definitions import TOPIC_PREFIX, QueueDefinition, QueueStats
from queue_runtime._model.queue_details import NO_DETAILS, QueueDetails
from queue_runtime._model.topics import Rule, TopicDefinition
from queue_runtime._providers.migration import BROKER_TRAITS
from queue_runtime.errors import (
    CircuitOpen,
    ConnectionFailed,
    InvalidArgument,
    QueueNotFound,
    SessionLocked,
    Throttled,
    Unauthorized,
    Unsupported,
)
from queue_runtime.migration.items import Item, peeked_item

T = TypeVar("T")

OUTAGE_SECONDS = 60
PAGE = 250

log = logging.getLogger("queue_runtime.migration")


class MigrationEndpoint:
    def __init__(self, client: Client, provider: RetryingProvider, stop: asyncio.Event) -> None:
        self.client = client
        self.connection = connection_of(client)
        self.provider = provider
        self.capabilities = provider.capabilities
        self.traits = provider.migration_traits
        self.name = self.traits.label
        self.stop = stop
        self.outage_seconds: float = OUTAGE_SECONDS
        self.keeps_details = True
        """False for a server whose release has no queue details, and drops protocol data."""
        self._forwarding: set[str] = set()
        self._warned_at = -float("inf")

    @classmethod
    async def of(cls, client: Client, stop: asyncio.Event | None = None) -> Self:
        if not isinstance(client, Client):
            raise InvalidArgument(f"expected a Client from connect(), not {type(client).__name__}")
        return cls(client, await connection_of(client).unencrypted(), stop or asyncio.Event())

    def now(self) -> float:
        return self.connection.clock.now()

    def full_name(self, name: str) -> str:
        """A queue's name, or `topic:NAME`, with the client's prefix."""
        plain = name.removeprefix(TOPIC_PREFIX)
        return name.removesuffix(plain) + self.connection.full_name(plain)

    async def call_with_retries(self, call: Callable[[Request], Awaitable[T]]) -> T:
        """Repeat one request through an outage, for longer than the client's own retries last."""
        started = time.monotonic()
        with self.connection.requests.borrow() as request:
            while True:
                try:
                    return await call(request)
                except (ConnectionFailed, Throttled, CircuitOpen) as error:
                    if self.stop.is_set() or time.monotonic() - started > self.outage_seconds:
                        raise
                    self.warn(f"waiting for {self.name}: {error}")
                    await self.pause(1)

    def warn(self, text: str) -> None:
        """Log at most one warning in ten seconds, since every task meets the same error."""
        if time.monotonic() - self._warned_at > 10:
            self._warned_at = time.monotonic()
            log.warning("%s", text)

    async def pause(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.stop.wait(), seconds)

    async def find(self, name: str) -> QueueDefinition | None:
        try:
            return await self.client.get_queue(name)
        except QueueNotFound:
            return None

    async def details(self, name: str) -> QueueDetails | None:
        """None if the server is too old to tell. A link's name is without the client's prefix."""
        queue = self.full_name(name)
        try:
            found = await self.call_with_retries(lambda _: self.provider.get_queue_details(queue))
        except Unsupported:
            return None
        except QueueNotFound:
            return NO_DETAILS  # A cloud has these for its queues only.
        if found.forward_to and not self.traits.shows_forwarded:
            self._forwarding.add(queue)
        return _with_links(found, self._without_prefix)

    def hides(self, source: Source) -> bool:
        """Whether `details` have shown that the provider refuses to read it."""
        return source.queue in self._forwarding and not source.dead_letters

    def _without_prefix(self, name: str) -> str:
        """A name outside the prefix gets a leading slash, so that it reaches no queue."""
        prefix = self.connection.prefix
        return name[len(prefix) :] if name.lower().startswith(prefix.lower()) else f"/{name}"

    async def learn_release(self) -> None:
        if self.traits is BROKER_TRAITS:
            with contextlib.suppress(Unauthorized):
                self.keeps_details = await self.details("qrt-probe") is not None

    async def create(self, definition: QueueDefinition, details: QueueDetails) -> None:
        if details == NO_DETAILS:
            await self.client.create_queue(definition)
            return
        await self.provider.create_queue_with_details(
            replace(definition, name=self.full_name(definition.name)),
            _with_links(details, self.full_name),
        )

    async def create_topic(self, definition: TopicDefinition, details: QueueDetails) -> None:
        if details == NO_DETAILS:
            await self.client.create_topic(definition)
            return
        full_name = self.full_name(definition.name)
        await self.provider.create_topic_with_details(replace(definition, name=full_name), details)

    async def create_subscription(
        self, topic: str, definition: QueueDefinition, rules: Sequence[Rule], details: QueueDetails
    ) -> None:
        if details == NO_DETAILS:
            await self.client.create_subscription(topic, definition, rules=rules)
            return
        await self.provider.create_subscription_with_details(
            self.full_name(topic), definition, rules, _with_links(details, self.full_name)
        )

    async def stats(self, name: str) -> QueueStats:
        return await self.call_with_retries(lambda _: self.provider.stats(self.full_name(name)))

    async def peek(self, source: Source, most: int, start: int) -> list[Item]:
        if self.hides(source):
            return []
        whole = structs.replace(source, whole=True)
        page = await self.call_with_retries(lambda _: self.provider.peek(whole, most, start))
        return [peeked_item(source.queue, m, dead=source.dead_letters) for m in page]

    async def pages(self, source: Source) -> AsyncIterator[list[Item]]:
        start = 0
        while not self.stop.is_set() and (page := await self.peek(source, PAGE, start)):
            start = (page[-1].message.sequence_number or 0) + 1
            yield page

    async def session_ids(self, queue: str) -> AsyncIterator[list[str]]:
        page = await self._sessions_after(queue, None)
        while page and not self.stop.is_set():
            # Read ahead, because the caller may empty the session that is the cursor.
            following = await self._sessions_after(queue, page[-1])
            yield page
            page = following

    async def _sessions_after(self, queue: str, after: str | None) -> list[str]:
        return await self.call_with_retries(
            lambda _: self.provider.list_sessions(queue, after, PAGE)
        )

    async def accept(self, queue: str, session_id: str | None, wait: float) -> Source | None:
        """None if the session is held by someone else, or none is free."""
        try:
            lock = await self.call_with_retries(
                lambda request: self.provider.accept_session(queue, session_id, wait, request)
            )
        except SessionLocked:
            return None
        return None if lock is None else Source(queue, session=lock, whole=True)

    async def close_session(self, session: Source) -> None:
        await self.call_with_retries(
            lambda request: self.provider.close_session(session, False, request)
        )

    async def state_of(self, session: Source) -> bytes | None:
        return await self.call_with_retries(lambda _: self.provider.get_session_state(session))

    async def set_state(self, session: Source, state: bytes | None) -> None:
        await self.call_with_retries(
            lambda request: self.provider.set_session_state(session, state, request)
        )


def _with_links(details: QueueDetails, spell: Callable[[str], str]) -> QueueDetails:
    subscribers = tuple(
        structs.replace(each, dead_letter_queue=(name := each.dead_letter_queue) and spell(name))
        for each in details.sns.subscribers
    )
    return structs.replace(
        details,
        sns=structs.replace(details.sns, subscribers=subscribers),
        dead_letter_queue=details.dead_letter_queue and spell(details.dead_letter_queue),
        forward_to=details.forward_to and spell(details.forward_to),
    )
