"""The part of the table of operations that administers topics, subscriptions and rules.

These take a topic's plain name. To publish, cancel, count, read history or delete, a caller uses
the queue's operation on `topic:NAME`. A subscription's own queue is an ordinary queue.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from queue_runtime._model.definitions import QueueDefinition, checked_queue_name, differences_from
from queue_runtime._model.messages import Message
from queue_runtime._model.queue_details import NO_DETAILS, QueueDetails, Subscriber
from queue_runtime._model.routes import Route
from queue_runtime._model.rule_changes import changed_rules, without_rule
from queue_runtime._model.topics import (
    Rule,
    RuleChange,
    Subscription,
    TopicDefinition,
    topic_settings,
)
from queue_runtime._protocols.native.topics import refuse_unknown_topic_settings
from queue_runtime._providers.protocol import Provider
from queue_runtime.errors import InvalidArgument, QueueExists, QueueNotFound, Unauthorized
from queue_runtime_broker.core.decisions.topics import (
    ChangeSubscription,
    ListSubscriptions,
    SubscriptionView,
)
from queue_runtime_broker.core.filters.rules import Rule as StoredRule
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.commit.loading import no_such_queue
from queue_runtime_broker.engine.engine import Engine, QueueInfo
from queue_runtime_broker.engine.names import Dialect
from queue_runtime_broker.history import dry_run
from queue_runtime_broker.operations import queue_details, topic_details
from queue_runtime_broker.operations.decoding import send_command
from queue_runtime_broker.operations.entries import entry
from queue_runtime_broker.operations.rules import (
    public_rule,
    same_rules,
    stored_rule,
)


class TopicOperations(Provider):
    engine: Engine
    _actor: str

    def covers(self, queue: str) -> bool:
        """Whether the caller may know of the queue."""
        return True

    async def _topic(self, name: str) -> QueueInfo:
        await self.engine.store.require_level(2, "topics")
        stream = names.with_topic_prefix(checked_queue_name(name))
        if (info := await self.engine.directory.find(stream, Dialect.NATIVE)) is None:
            raise no_such_queue(stream)
        return info

    async def _topic_to_change(self, name: str) -> str:
        await self.engine.store.require_level(2, "topics")
        stream = names.with_topic_prefix(checked_queue_name(name))
        return await self.engine.directory.resolve_to_change(stream, Dialect.NATIVE)

    async def _linked(self, *given: str | None) -> list[str | None]:
        """The own names of the queues that a new queue or subscription is to send to."""
        found: list[str | None] = []
        for name in given:
            info = None
            if name is not None:
                info = await self.engine.directory.find(checked_queue_name(name), Dialect.NATIVE)
                if info is None:
                    raise no_such_queue(name)
                if not self.covers(info.name):
                    raise Unauthorized("this key does not cover a queue that is to be sent to")
            found.append(info.name if info else None)
        return found

    async def _topic_details(self, info: QueueInfo) -> QueueDetails:
        listed = [view.subscription for view in await self._views(info.name, None)]
        covered = [each for each in listed if self.covers(each.queue)]
        return topic_details.topic_details_of(info.name, info.settings, covered)

    async def _subscription_details(self, stream: str, info: QueueInfo) -> QueueDetails:
        (view,) = await self._views(stream, names.subscription_name(info.name))
        return structs.replace(
            queue_details.details_of(info.settings),
            dead_letter_on_rule_error=view.subscription.dead_letter_on_rule_error,
        )

    @entry("manage")
    async def create_topic(self, definition: TopicDefinition) -> None:
        await self.create_topic_with_details(definition, NO_DETAILS)

    @entry("manage")
    async def create_topic_with_details(
        self, definition: TopicDefinition, details: QueueDetails
    ) -> None:
        name, stream = definition.name, names.with_topic_prefix(definition.name)
        as_queue = replace(Settings().definition(name), **topic_settings(definition))
        settings = queue_details.settings_with(
            as_queue, structs.replace(details, tags={}), None, None
        )
        settings = topic_details.with_sns(settings, details)
        try:
            await self.engine.topics.create(
                stream, settings, self._actor, share_name=details.sns.plain
            )
        except QueueExists:
            if (existing := await self.engine.find_queue(stream)) is None:
                raise
            if differences := differences_from(definition, _definition(existing)):
                raise QueueExists(
                    f"topic {name!r} exists with other settings: {differences}"
                ) from None

    @entry("manage")
    async def change_topic(self, topic: str, settings: dict[str, Any]) -> TopicDefinition:
        refuse_unknown_topic_settings(settings)
        stream = await self._topic_to_change(topic)
        info = await self.engine.update_queue(
            stream, lambda old: _changed(old, topic, settings), self._actor
        )
        return _definition(info)

    @entry(None)
    async def get_topic(self, topic: str) -> TopicDefinition:
        return _definition(await self._topic(topic))

    @entry(None, large_reply=True)
    async def list_topics(self) -> list[TopicDefinition]:
        topics = [info for info in await self.engine.list_entities() if info.settings.is_topic]
        return [_definition(info) for info in topics if self.covers(info.name)]

    @entry("manage")
    async def create_subscription(
        self, topic: str, definition: QueueDefinition, rules: Sequence[Rule]
    ) -> None:
        await self.create_subscription_with_details(topic, definition, rules, NO_DETAILS)

    @entry("manage")
    async def create_subscription_with_details(
        self, topic: str, definition: QueueDefinition, rules: Sequence[Rule], details: QueueDetails
    ) -> None:
        stream, name = await self._topic_to_change(topic), definition.name
        targets = await self._linked(details.dead_letter_queue, details.forward_to)
        settings = queue_details.settings_with(definition, details, *targets)
        wanted = list(map(stored_rule, rules))
        try:
            await self.engine.topics.subscribe(
                stream,
                name,
                settings,
                wanted,
                self._actor,
                dead_letter_on_rule_error=details.dead_letter_on_rule_error,
            )
        except QueueExists as refusal:
            try:
                (view,) = await self._views(stream, name)
            except QueueNotFound:
                raise refusal from None
            existing = await self.engine.find_queue(view.subscription.queue)
            if existing is None or view.subscription.name != name or not existing.settings.topic:
                raise
            if differences := differences_from(definition, existing.settings.definition(name)):
                raise QueueExists(
                    f"subscription {name!r} exists with other settings: {differences}"
                ) from None
            if not same_rules(view.rules, wanted):
                raise QueueExists(f"subscription {name!r} exists with other rules") from None

    @entry("manage")
    async def subscribe_queue(
        self, topic: str, queue: str, rules: Sequence[Rule], details: Subscriber, server_url: str
    ) -> None:
        stream = await self._topic_to_change(topic)
        own_name, fallback = await self._linked(queue, details.dead_letter_queue)
        assert own_name is not None
        if any(map(names.is_subscription_path, (own_name, fallback or ""))):
            raise InvalidArgument("a subscription's queue is fed by its own topic")
        stream_id = await self.engine.queue(stream, self._actor).stream_id()
        wanted = topic_details.subscription_for(details, own_name, fallback, stream_id, server_url)
        try:
            await self.engine.topics.subscribe_queue(
                stream, wanted, list(map(stored_rule, rules)), self._actor
            )
        except QueueExists:
            if (await self._views(stream, wanted.name))[0].subscription.queue != own_name:
                raise

    @entry(None, large_reply=True)
    async def list_subscriptions(self, topic: str, name: str | None) -> list[Subscription]:
        views = await self._views((await self._topic(topic)).name, name)
        if name is None:
            queues = {info.name: info for info in await self.engine.list_entities()}
        else:
            info = await self.engine.find_queue(views[0].subscription.queue)
            queues = {info.name: info} if info else {}
        found = []
        for view in views:
            own_name, queue = view.subscription.name, view.subscription.queue
            definition = None
            if view.subscription.owns_queue:
                if queue not in queues:  # It was deleted between the two reads.
                    continue
                definition = queues[queue].settings.definition(own_name)
            if self.covers(queue):
                rules = tuple(map(public_rule, view.rules))
                found.append(Subscription(own_name, queue, definition, rules))
        if name is not None and not found:
            raise QueueNotFound(f"the topic has no subscription named {name[:300]!r}")
        return found

    @entry("manage")
    async def delete_subscription(self, topic: str, name: str) -> None:
        await self.engine.topics.unsubscribe(await self._topic_to_change(topic), name, self._actor)

    @entry("manage")
    async def change_rules(
        self, topic: str, subscription: str, rules: Sequence[Rule], change: RuleChange
    ) -> None:
        given = list(map(stored_rule, rules))
        await self._set_rules(
            topic, subscription, lambda old: changed_rules(old, given, change, public_rule)
        )

    @entry("manage")
    async def delete_rule(self, topic: str, subscription: str, name: str) -> None:
        await self._set_rules(topic, subscription, lambda old: without_rule(old, name))

    @entry("listen", large_reply=True)
    async def try_routes(self, topic: str, message: Message) -> list[Route]:
        stream = (await self._topic(topic)).name
        (sample,) = send_command([message], None, self.engine.now()).new_messages
        return await dry_run.try_routes(self.engine, stream, sample, self.covers)

    async def _views(self, stream: str, name: str | None) -> list[SubscriptionView]:
        return await self.engine.queue(stream, self._actor).run(ListSubscriptions(name))

    async def _set_rules(
        self,
        topic: str,
        subscription: str,
        change: Callable[[Sequence[StoredRule]], Sequence[StoredRule]],
    ) -> None:
        command = ChangeSubscription(
            subscription, lambda view: structs.replace(view, rules=tuple(change(view.rules)))
        )
        await self.engine.queue(await self._topic_to_change(topic), self._actor).run(command)


def _definition(info: QueueInfo) -> TopicDefinition:
    name = names.without_topic_prefix(info.name)
    return TopicDefinition(name, **topic_settings(info.settings.definition(name)))


def _changed(old: Settings, name: str, settings: dict[str, Any]) -> Settings:
    return old.with_definition(replace(old.definition(name), **settings))
