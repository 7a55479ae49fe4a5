"""The `Provider` on Azure Service Bus."""

from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from datetime import datetime
from typing import Any, Self

from queue_runtime._model.arguments import Action, Relay, Request, SessionLock, Settlement, Source
from queue_runtime._model.capabilities import Capabilities
from queue_runtime._model.definitions import TOPIC_PREFIX, QueueDefinition, QueueStats
from queue_runtime._model.failures import failure_of, out_of_deliveries
from queue_runtime._model.messages import Message, ReceivedMessage, SendResult
from queue_runtime._model.queue_details import NO_DETAILS, QueueDetails, Subscriber
from queue_runtime._model.topics import (
    Rule,
    RuleChange,
    Subscription,
    TopicDefinition,
    subscription_path,
)
from queue_runtime._providers.protocol import Provider, ProviderOptions
from queue_runtime._providers.service_clock import ServiceClock
from queue_runtime._providers.servicebus import envelope, queue_details, sending
from queue_runtime._providers.servicebus.account import Account
from queue_runtime._providers.servicebus.delays import DelayedAbandons
from queue_runtime._providers.servicebus.entities import entity_of, is_subscription
from queue_runtime._providers.servicebus.links import LinkPool
from queue_runtime._providers.servicebus.migration import ServiceBusTraits
from queue_runtime._providers.servicebus.purge import ServiceBusPurge
from queue_runtime._providers.servicebus.queue_admin import QueueAdmin
from queue_runtime._providers.servicebus.receiving import ABANDON, Delivery, EntityReceiver
from queue_runtime._providers.servicebus.redrive import ServiceBusRedrive
from queue_runtime._providers.servicebus.relaying import RelaySender
from queue_runtime._providers.servicebus.rules import nearest_name
from queue_runtime._providers.servicebus.sdk_internals import check_sdk
from queue_runtime._providers.servicebus.sessions import LockedSession, LockedSessions
from queue_runtime._providers.servicebus.topic_admin import TopicAdmin, as_queue, as_topic
from queue_runtime.errors import (
    InvalidArgument,
    LockLost,
    MessageTooLarge,
    OutcomeUnknown,
    QueueError,
    QueueNotFound,
    Unsupported,
)


class ServiceBusProvider(Provider):
    migration_traits = ServiceBusTraits()

    def __init__(self, account: Account) -> None:
        self._account = account
        self._clock = ServiceClock(account.options.clock)
        self._links = LinkPool(account)
        self._admin = QueueAdmin(account, self._clock)
        self._topics = TopicAdmin(self._admin)
        self._sessions = LockedSessions(self._links, self._clock)
        parts = self._links, self._admin, self._sessions, self._clock
        self._delays = DelayedAbandons(*parts)
        self._sender = sending.Sender(self._links)
        self._relay_sender = RelaySender(*parts)
        self._receivers: dict[tuple[str, bool], EntityReceiver] = {}
        self._unanswered_cancel: dict[str, int] = {}

    @classmethod
    async def open(cls, url: str, options: ProviderOptions) -> Self:
        check_sdk()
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

    def _checked(self, queue: str) -> str:
        self._links.path(queue)
        return queue

    def _new_queue(self, definition: QueueDefinition) -> str:
        if is_subscription(definition.name):
            raise InvalidArgument(f"{definition.name!r} names a subscription of a topic")
        return self._checked(definition.name)

    async def create_queue(self, definition: QueueDefinition) -> None:
        await self._admin.create(self._new_queue(definition), definition)

    async def create_queue_with_details(
        self, definition: QueueDefinition, details: QueueDetails
    ) -> None:
        extras = queue_details.settings_for(details)
        await self._admin.create(self._new_queue(definition), definition, extras)

    async def get_queue_details(self, queue: str) -> QueueDetails:
        return await self._admin.details(self._checked(queue))

    async def update_queue(self, definition: QueueDefinition) -> None:
        await self._admin.update(self._checked(definition.name), definition)
        self._links.forget(definition.name, senders_only=True)

    async def delete_queue(self, queue: str) -> None:
        await self._admin.delete(self._checked(queue))
        await self._forget(queue)

    async def _forget(self, queue: str) -> None:
        """Drop what this client holds of a deleted entity, and of a topic's subscriptions."""
        if (entity := entity_of(queue)).kind == "topic":
            for receiver in list(self._receivers.values()):
                if receiver.queue.lower().startswith(f"{entity.path.lower()}/subscriptions/"):
                    await self._forget(receiver.queue)
        for dead in (False, True):
            await self._delays.end(self._links.path(queue, dead_letters=dead))
            self._receivers.pop((queue.lower(), dead), None)
        self._links.forget(entity.path)

    async def get_queue(self, queue: str) -> QueueDefinition:
        return await self._admin.get(self._checked(queue))

    async def list_queues(self) -> list[QueueDefinition]:
        if only := self._account.only_queue:
            return [await self.get_queue(only)]
        return await self._admin.definitions("queue")

    async def stats(self, queue: str) -> QueueStats:
        return await self._admin.stats(self._checked(queue))

    async def create_topic(self, definition: TopicDefinition) -> None:
        await self.create_topic_with_details(definition, NO_DETAILS)

    async def create_topic_with_details(
        self, definition: TopicDefinition, details: QueueDetails
    ) -> None:
        topic = self._checked(TOPIC_PREFIX + definition.name)
        await self._admin.create(topic, as_queue(definition), queue_details.settings_for(details))

    async def change_topic(self, topic: str, settings: dict[str, Any]) -> TopicDefinition:
        wanted = replace(await self.get_topic(topic), **settings)
        await self._admin.update(TOPIC_PREFIX + topic, as_queue(wanted))
        self._links.forget(topic, senders_only=True)
        return await self.get_topic(topic)

    async def get_topic(self, topic: str) -> TopicDefinition:
        return as_topic(await self.get_queue(TOPIC_PREFIX + topic))

    async def list_topics(self) -> list[TopicDefinition]:
        return list(map(as_topic, await self._admin.definitions("topic")))

    async def create_subscription(
        self, topic: str, definition: QueueDefinition, rules: Sequence[Rule]
    ) -> None:
        await self._topics.create_subscription(self._checked(topic), definition, rules)

    async def create_subscription_with_details(
        self, topic: str, definition: QueueDefinition, rules: Sequence[Rule], details: QueueDetails
    ) -> None:
        settings = queue_details.subscription_settings_for(details)
        await self._topics.create_subscription(self._checked(topic), definition, rules, settings)

    async def subscribe_queue(
        self, topic: str, queue: str, rules: Sequence[Rule], details: Subscriber, server_url: str
    ) -> None:
        definition = QueueDefinition(nearest_name(f"to-{queue}"))
        forwarding = QueueDetails(forward_to=queue)
        await self.create_subscription_with_details(topic, definition, rules, forwarding)

    async def list_subscriptions(self, topic: str, name: str | None) -> list[Subscription]:
        return await self._topics.subscriptions(self._checked(topic), name)

    async def delete_subscription(self, topic: str, name: str) -> None:
        await self._topics.delete_subscription(self._checked(topic), name)
        await self._forget(subscription_path(topic, name))

    async def change_rules(
        self, topic: str, subscription: str, rules: Sequence[Rule], change: RuleChange
    ) -> None:
        await self._topics.change_rules(self._checked(topic), subscription, rules, change)

    async def delete_rule(self, topic: str, subscription: str, name: str) -> None:
        await self._topics.delete_rule(self._checked(topic), subscription, name)

    async def send(
        self,
        queue: str,
        messages: Sequence[Message],
        request: Request,
        relays: Sequence[Relay] | None = None,
    ) -> list[SendResult]:
        if is_subscription(queue):
            raise InvalidArgument(f"{queue!r} is a subscription: send to its topic")
        try:
            if relays is not None:
                return await self._relay_sender.send(queue, messages, relays, request)
            return await self._send(queue, messages, request)
        except QueueNotFound as error:
            raise QueueNotFound(entity_of(queue).missing) from error.__cause__

    async def _send(
        self, queue: str, messages: Sequence[Message], request: Request
    ) -> list[SendResult]:
        path = self._links.path(queue)
        await self._links.sender(path)  # If the service is away, this fails before the next line.
        sending.check(messages, await self._admin.cached(queue))
        return await self._sender.send(path, messages, round(self._clock.now() * 1000), request)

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
        if is_subscription(queue):
            raise Unsupported(
                "Service Bus cannot send to one subscription, so it cannot redrive one. Receive "
                "from its dead_letters instead, and complete each message once you have handled "
                "it or sent it to the topic again, where every matching subscription gets a copy"
            )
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
