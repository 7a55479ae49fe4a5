"""The `Provider` on Azure Service Bus."""

from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from datetime import datetime
from typing import Self

from queue_runtime._model.arguments import Action, Relay, Request, SessionLock, Settlement, Source
from queue_runtime._model.capabilities import Capabilities
from queue_runtime._model.definitions import QueueDefinition, QueueStats
from queue_runtime._model.failures import failure_of, out_of_deliveries
from queue_runtime._model.messages import Message, ReceivedMessage, SendResult
from queue_runtime._model.queue_details import QueueDetails
from queue_runtime._providers.protocol import Provider, ProviderOptions
from queue_runtime._providers.service_clock import ServiceClock
from queue_runtime._providers.servicebus import envelope, queue_details, sending
from queue_runtime._providers.servicebus.account import Account
from queue_runtime._providers.servicebus.delays import DelayedAbandons
from queue_runtime._providers.servicebus.links import LinkPool
from queue_runtime._providers.servicebus.migration import ServiceBusTraits
from queue_runtime._providers.servicebus.purge import ServiceBusPurge
from queue_runtime._providers.servicebus.queue_admin import QueueAdmin
from queue_runtime._providers.servicebus.receiving import ABANDON, Delivery, EntityReceiver
from queue_runtime._providers.servicebus.redrive import ServiceBusRedrive
from queue_runtime._providers.servicebus.relaying import RelaySender
from queue_runtime._providers.servicebus.sessions import LockedSession, LockedSessions
from queue_runtime.errors import (
    InvalidArgument,
    LockLost,
    MessageTooLarge,
    OutcomeUnknown,
    QueueError,
)


class ServiceBusProvider(Provider):
    migration_traits = ServiceBusTraits()

    def __init__(self, account: Account) -> None:
        self._account = account
        self._clock = ServiceClock(account.options.clock)
        self._links = LinkPool(account)
        self._admin = QueueAdmin(account, self._clock)
        self._sessions = LockedSessions(self._links, self._clock)
        parts = self._links, self._admin, self._sessions, self._clock
        self._delays = DelayedAbandons(*parts)
        self._relay_sender = RelaySender(*parts)
        self._receivers: dict[tuple[str, bool], EntityReceiver] = {}
        self._unanswered_cancel: dict[str, int] = {}

    @classmethod
    async def open(cls, url: str, options: ProviderOptions) -> Self:
        provider = cls(Account(url, options))
        try:
            # A client that cannot reach or use the administration API can still send and receive.
            with suppress(QueueError):
                await provider._admin.learn_tier(options.connect_timeout)
        except BaseException:
            await provider.close()
            raise
        return provider

    @property
    def capabilities(self) -> Capabilities:
        return self._admin.tier

    async def create_queue(self, definition: QueueDefinition) -> None:
        self._links.path(definition.name)
        await self._admin.create(definition)

    async def create_queue_with_details(
        self, definition: QueueDefinition, details: QueueDetails
    ) -> None:
        self._links.path(definition.name)
        await self._admin.create(definition, queue_details.settings_for(details))

    async def get_queue_details(self, queue: str) -> QueueDetails:
        return await self._admin.details(self._links.path(queue))

    async def update_queue(self, definition: QueueDefinition) -> None:
        self._links.path(definition.name)
        await self._admin.update(definition)
        self._links.forget(definition.name, senders_only=True)

    async def delete_queue(self, queue: str) -> None:
        await self._admin.delete(self._links.path(queue))
        for dead in (False, True):
            await self._delays.end(self._links.path(queue, dead_letters=dead))
            self._receivers.pop((queue.lower(), dead), None)
        self._links.forget(queue)

    async def get_queue(self, queue: str) -> QueueDefinition:
        return await self._admin.get(self._links.path(queue))

    async def list_queues(self) -> list[QueueDefinition]:
        if only := self._account.only_queue:
            return [await self.get_queue(only)]
        return await self._admin.definitions()

    async def stats(self, queue: str) -> QueueStats:
        return await self._admin.stats(self._links.path(queue))

    async def send(
        self,
        queue: str,
        messages: Sequence[Message],
        request: Request,
        relays: Sequence[Relay] | None = None,
    ) -> list[SendResult]:
        if relays is not None:
            return await self._relay_sender.send(queue, messages, relays, request)
        path = self._links.path(queue)
        link = await self._links.sender(path)
        sending.check(messages, await self._admin.cached(queue))
        now_ms = round(self._clock.now() * 1000)
        batch = sending.single_batch([envelope.pack(message, now_ms) for message in messages], link)
        numbers = await batch.send(self._links, path)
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

    def _receiver(self, source: Source) -> EntityReceiver:
        if source.session is not None:
            return self._session(source)
        key = source.queue.lower(), source.dead_letters
        if (receiver := self._receivers.get(key)) is None:
            receiver = self._receivers[key] = EntityReceiver(
                self._links, source.queue, dead=source.dead_letters
            )
        return receiver

    def _session(self, source: Source) -> LockedSession:
        if source.session is None:
            raise InvalidArgument("this call needs a session")
        return self._sessions.find(source.queue, source.session)

    async def receive(
        self, source: Source, max_messages: int, wait: float, request: Request
    ) -> list[ReceivedMessage]:
        receiver = self._receiver(source)
        return self._locked(
            source, receiver, await receiver.receive(max_messages, wait, self._admin)
        )

    def _locked(
        self, source: Source, receiver: EntityReceiver, deliveries: Sequence[Delivery]
    ) -> list[ReceivedMessage]:
        """Convert `locked_until` to local time, since callers compare it with their own clock."""
        messages = list(map(receiver.message, deliveries))
        for message in messages:
            if message.locked_until is not None:
                message.locked_until = self._clock.to_local(message.locked_until)
        return _with_protocol_data(source, messages, (delivery.stored for delivery in deliveries))

    async def receive_deferred(
        self, source: Source, sequence_numbers: Sequence[int], request: Request
    ) -> list[ReceivedMessage]:
        receiver = self._receiver(source)
        return self._locked(source, receiver, await receiver.take_deferred(sequence_numbers))

    async def peek(
        self, source: Source, max_messages: int, from_sequence_number: int
    ) -> list[ReceivedMessage]:
        receiver = self._receiver(source)
        found = await receiver.peek(from_sequence_number, max_messages)
        messages = [stored.message(dead=receiver.dead) for stored in found]
        return _with_protocol_data(source, messages, found)

    async def settle(
        self,
        source: Source,
        messages: Sequence[ReceivedMessage],
        settlement: Settlement,
        request: Request,
    ) -> None:
        receiver = self._receiver(source)
        deliveries = [receiver.find(message, request) for message in messages]
        if len(set(deliveries)) < len(deliveries):
            raise LockLost("a message is in the batch twice, and a lock settles once")
        if settlement.action is Action.DEAD_LETTER and receiver.dead:
            raise InvalidArgument("the message is already a dead letter")
        if settlement.action is Action.ABANDON and (settlement.delay or failure_of(settlement)):
            for delivery in deliveries:
                await self._abandon(receiver, delivery, settlement, request)
        else:
            await receiver.settle(deliveries, settlement, request)

    async def _abandon(
        self, receiver: EntityReceiver, delivery: Delivery, settlement: Settlement, request: Request
    ) -> None:
        """Service Bus keeps no reason for an abandon, so the last one becomes a dead-lettering."""
        if (failure := failure_of(settlement)) and not receiver.dead:
            definition = await self._admin.cached(receiver.queue)
            most = definition.max_delivery_count if definition else None
            if most and (used := delivery.stored.deliveries_used + 1) >= most:
                why = out_of_deliveries(used, failure)
                last = Settlement(Action.DEAD_LETTER, 0, envelope.OUT_OF_DELIVERIES, why)
                return await receiver.settle([delivery], last, request)
        if settlement.delay:
            await self._delays.abandon(receiver, delivery, settlement.delay)
        else:
            await receiver.settle([delivery], ABANDON, request)

    async def renew(self, source: Source, message: ReceivedMessage) -> datetime:
        receiver = self._receiver(source)
        return self._clock.to_local(await receiver.renew([receiver.find(message)]))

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
        if state and len(state) > limit and self._admin.knows_tier:
            raise MessageTooLarge(f"the state has {len(state):,} bytes; the limit is {limit:,}")
        await session.set_state(state)

    async def list_sessions(self, queue: str, after: str | None, limit: int) -> list[str]:
        return await self._sessions.ids(queue, after, limit)

    async def purge(self, source: Source) -> int | None:
        receiver = self._receiver(source)
        await self._delays.end(receiver.path)
        return await ServiceBusPurge(self._links, self._sessions, receiver, self._clock).run()

    async def redrive(self, queue: str, message_ids: Sequence[str] | None) -> int:
        fresh_ids = await self._admin.may_detect_duplicates(self._links.path(queue))
        return await ServiceBusRedrive(self._links, queue, self._clock, fresh_ids=fresh_ids).run(
            message_ids
        )

    async def ping(self) -> None:
        await self._links.ping()

    async def close(self) -> None:
        async with AsyncExitStack() as stack:
            for close in (self._account.close, self._admin.close, self._links.close):
                stack.push_async_callback(close)
            await self._delays.end()


def _with_protocol_data(
    source: Source, messages: list[ReceivedMessage], stored: Iterable[envelope.StoredMessage]
) -> list[ReceivedMessage]:
    if source.whole:
        for message, each in zip(messages, stored, strict=True):
            each.add_protocol_data(message)
    return messages
