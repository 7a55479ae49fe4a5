"""The `Provider` on Azure Service Bus."""

from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from datetime import datetime
from typing import Self

from queue_runtime._model.capabilities import Capabilities
from queue_runtime._model.definitions import QueueDefinition, QueueStats
from queue_runtime._model.messages import Message, ReceivedMessage, SendResult
from queue_runtime._providers.protocol import (
    Action,
    Provider,
    ProviderOptions,
    Relay,
    Request,
    SessionLock,
    Settlement,
    Source,
)
from queue_runtime._providers.service_clock import ServiceClock
from queue_runtime._providers.servicebus import envelope, sending
from queue_runtime._providers.servicebus.account import Account
from queue_runtime._providers.servicebus.catalog import Catalog
from queue_runtime._providers.servicebus.delays import Delays
from queue_runtime._providers.servicebus.inbox import Delivery, Inbox
from queue_runtime._providers.servicebus.links import Links
from queue_runtime._providers.servicebus.purge import Purge
from queue_runtime._providers.servicebus.redrive import Redrive
from queue_runtime._providers.servicebus.relaying import Relayer
from queue_runtime._providers.servicebus.sessions import SessionInbox, Sessions
from queue_runtime.errors import (
    InvalidArgument,
    LockLost,
    MessageTooLarge,
    OutcomeUnknown,
    QueueError,
)


class ServiceBus(Provider):
    def __init__(self, account: Account) -> None:
        self._account = account
        self._clock = ServiceClock(account.options.clock)
        self._links = Links(account)
        self._catalog = Catalog(account, self._clock)
        self._sessions = Sessions(self._links, self._clock)
        parts = self._links, self._catalog, self._sessions, self._clock
        self._delays = Delays(*parts)
        self._relayer = Relayer(*parts)
        self._inboxes: dict[tuple[str, bool], Inbox] = {}
        self._unanswered_cancel: dict[str, int] = {}

    @classmethod
    async def open(cls, url: str, options: ProviderOptions) -> Self:
        provider = cls(Account(url, options))
        try:
            # Sending and receiving need neither this right nor this port.
            with suppress(QueueError):
                await provider._catalog.learn_tier(options.connect_timeout)
        except BaseException:
            await provider.close()
            raise
        return provider

    @property
    def capabilities(self) -> Capabilities:
        return self._catalog.tier

    async def create_queue(self, definition: QueueDefinition) -> None:
        self._links.path(definition.name)
        await self._catalog.create(definition)

    async def update_queue(self, definition: QueueDefinition) -> None:
        self._links.path(definition.name)
        await self._catalog.update(definition)
        self._links.forget(definition.name, senders_only=True)

    async def delete_queue(self, queue: str) -> None:
        await self._catalog.delete(self._links.path(queue))
        for dead in (False, True):
            await self._delays.end(self._links.path(queue, dead_letters=dead))
            self._inboxes.pop((queue.lower(), dead), None)
        self._links.forget(queue)

    async def get_queue(self, queue: str) -> QueueDefinition:
        return await self._catalog.get(self._links.path(queue))

    async def list_queues(self) -> list[QueueDefinition]:
        if only := self._account.only_queue:
            return [await self.get_queue(only)]
        return await self._catalog.definitions()

    async def stats(self, queue: str) -> QueueStats:
        return await self._catalog.stats(self._links.path(queue))

    async def send(
        self,
        queue: str,
        messages: Sequence[Message],
        request: Request,
        relays: Sequence[Relay] | None = None,
    ) -> list[SendResult]:
        if relays is not None:
            return await self._relayer.send(queue, messages, relays, request)
        path = self._links.path(queue)
        link = await self._links.sender(path)
        sending.check(messages, await self._catalog.known(queue))
        now_ms = round(self._clock.now() * 1000)
        parcel = sending.whole([envelope.pack(message, now_ms) for message in messages], link)
        numbers = await parcel.send(self._links, path)
        return [SendResult(m.message_id or "", n) for m, n in zip(messages, numbers, strict=True)]

    async def cancel_scheduled(
        self, queue: str, sequence_numbers: Sequence[int], request: Request
    ) -> None:
        again = self._unanswered_cancel.get(request.slot) == request.number
        try:
            await sending.cancel(
                self._links, self._links.path(queue), sequence_numbers, again=again
            )
        except OutcomeUnknown:
            self._unanswered_cancel[request.slot] = request.number
            raise

    def _inbox(self, source: Source) -> Inbox:
        if source.session is not None:
            return self._session(source)
        key = source.queue.lower(), source.dead_letters
        if (inbox := self._inboxes.get(key)) is None:
            inbox = self._inboxes[key] = Inbox(self._links, source.queue, dead=source.dead_letters)
        return inbox

    def _session(self, source: Source) -> SessionInbox:
        if source.session is None:
            raise InvalidArgument("this call needs a session")
        return self._sessions.find(source.queue, source.session)

    async def receive(
        self, source: Source, max_messages: int, wait: float, request: Request
    ) -> list[ReceivedMessage]:
        inbox = self._inbox(source)
        return self._locked(inbox, await inbox.receive(max_messages, wait, self._catalog))

    def _locked(self, inbox: Inbox, deliveries: Sequence[Delivery]) -> list[ReceivedMessage]:
        """Callers compare `locked_until` with their own clock."""
        messages = list(map(inbox.message, deliveries))
        for message in messages:
            if message.locked_until is not None:
                message.locked_until = self._clock.to_local(message.locked_until)
        return messages

    async def receive_deferred(
        self, source: Source, sequence_numbers: Sequence[int], request: Request
    ) -> list[ReceivedMessage]:
        inbox = self._inbox(source)
        return self._locked(inbox, await inbox.take_deferred(sequence_numbers))

    async def peek(
        self, source: Source, max_messages: int, from_sequence_number: int
    ) -> list[ReceivedMessage]:
        inbox = self._inbox(source)
        found = await inbox.peek(from_sequence_number, max_messages)
        return [stored.message(dead=inbox.dead) for stored in found]

    async def settle(
        self,
        source: Source,
        messages: Sequence[ReceivedMessage],
        settlement: Settlement,
        request: Request,
    ) -> None:
        inbox = self._inbox(source)
        deliveries = [inbox.find(message, request) for message in messages]
        if len(set(deliveries)) < len(deliveries):
            raise LockLost("a message is in the batch twice, and a lock settles once")
        if settlement.action is Action.DEAD_LETTER and inbox.dead:
            raise InvalidArgument("the message is already a dead letter")
        if settlement.action is Action.ABANDON and settlement.delay:
            for delivery in deliveries:
                await self._delays.abandon(inbox, delivery, settlement.delay)
        else:
            await inbox.settle(deliveries, settlement, request)

    async def renew(self, source: Source, message: ReceivedMessage) -> datetime:
        inbox = self._inbox(source)
        return self._clock.to_local(await inbox.renew([inbox.find(message)]))

    async def accept_session(
        self, queue: str, session_id: str | None, wait: float, request: Request
    ) -> SessionLock | None:
        if lock := await self._sessions.accept(queue, session_id, wait):
            lock.locked_until = self._clock.to_local(lock.locked_until)
        return lock

    async def renew_session(self, source: Source) -> datetime:
        return self._clock.to_local(await self._session(source).renew())

    async def close_session(self, source: Source, failed: bool, request: Request) -> None:
        if source.session is not None:
            await self._sessions.close(source.session, failed=failed)

    async def get_session_state(self, source: Source) -> bytes | None:
        return await self._session(source).get_state()

    async def set_session_state(
        self, source: Source, state: bytes | None, request: Request
    ) -> None:
        session = self._session(source)
        # The service may answer an oversize request by ending the link, and with it the session.
        limit = self.capabilities.limits["max_message_bytes"]
        if state and len(state) > limit and self._catalog.knows_tier:
            raise MessageTooLarge(f"the state has {len(state):,} bytes; the limit is {limit:,}")
        await session.set_state(state)

    async def list_sessions(self, queue: str, after: str | None, limit: int) -> list[str]:
        return await self._sessions.ids(queue, after, limit)

    async def purge(self, source: Source) -> int | None:
        inbox = self._inbox(source)
        await self._delays.end(inbox.path)
        return await Purge(self._links, self._sessions, inbox, self._clock).run()

    async def redrive(self, queue: str, message_ids: Sequence[str] | None) -> int:
        fresh_ids = await self._catalog.may_detect_duplicates(self._links.path(queue))
        return await Redrive(self._links, queue, self._clock, fresh_ids=fresh_ids).run(message_ids)

    async def ping(self) -> None:
        await self._links.ping()

    async def close(self) -> None:
        async with AsyncExitStack() as stack:
            for close in (self._account.close, self._catalog.close, self._links.close):
                stack.push_async_callback(close)
            await self._delays.end()
