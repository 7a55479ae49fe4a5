"""What SQS and SNS do in the same way with and without `state`."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from queue_runtime._model.arguments import Relay, Request
from queue_runtime._model.definitions import TOPIC_PREFIX, QueueDefinition, QueueStats
from queue_runtime._model.messages import Message, SendResult
from queue_runtime._model.queue_details import QueueDetails, Subscriber
from queue_runtime._model.rule_changes import changed_rules, without_rule
from queue_runtime._model.topics import (
    Rule,
    RuleChange,
    Subscription,
    TopicDefinition,
    split_subscription_path,
)
from queue_runtime._protocols.sqs import limits
from queue_runtime._providers.outcomes import raise_failures
from queue_runtime._providers.protocol import Provider
from queue_runtime._providers.sqs import publishing, queue_details, rule_tags, topic_details
from queue_runtime._providers.sqs.api import Api
from queue_runtime._providers.sqs.catalog import Catalog
from queue_runtime._providers.sqs.failures import AccessDenied, PurgedRecently
from queue_runtime._providers.sqs.layout import Queue
from queue_runtime._providers.sqs.polling import Poller
from queue_runtime._providers.sqs.sending import Sender
from queue_runtime._providers.sqs.subscriptions import Subscriptions
from queue_runtime._providers.sqs.topic_catalog import TopicCatalog
from queue_runtime.errors import InvalidArgument, Unsupported

SEARCH_SECONDS = 5
"""How long past its `wait` a receive goes on while SQS hands over messages it cannot use."""


class SqsBase(Provider):
    def __init__(self, api: Api, *, has_state: bool) -> None:
        self._api = api
        self._now = api.clock.now
        self._uptime = api.clock.uptime
        self._catalog = Catalog(api, has_state=has_state)
        self._sender = Sender(api)
        self._poller = Poller(api, self._uptime)
        self._topics = TopicCatalog(api)
        self._subscriptions = Subscriptions(api, self._catalog, has_state=has_state)

    async def _delete(self, found: Queue) -> None:
        await self._catalog.delete(found)

    async def _stats(self, queue: str) -> QueueStats:
        return await self._catalog.stats(queue)

    async def _send(
        self,
        queue: str,
        messages: Sequence[Message],
        request: Request,
        relays: Sequence[Relay] | None,
    ) -> list[SendResult]:
        raise NotImplementedError

    async def delete_queue(self, queue: str) -> None:
        if queue.startswith(TOPIC_PREFIX):
            return await self._delete_topic(queue.removeprefix(TOPIC_PREFIX))
        if split_subscription_path(queue):
            await self._catalog.get(queue)
            raise InvalidArgument(f"{queue!r} is a subscription: use delete_subscription")
        await self._delete(await self._catalog.find_to_change(queue))

    async def stats(self, queue: str) -> QueueStats:
        if not queue.startswith(TOPIC_PREFIX):
            return await self._stats(queue)
        await self._topics.find(queue.removeprefix(TOPIC_PREFIX))
        return QueueStats(0, 0, 0, 0, 0, 0)

    async def send(
        self,
        queue: str,
        messages: Sequence[Message],
        request: Request,
        relays: Sequence[Relay] | None = None,
    ) -> list[SendResult]:
        if not queue.startswith(TOPIC_PREFIX):
            return await self._send(queue, messages, request, relays)
        topic, now = await self._topics.find(queue.removeprefix(TOPIC_PREFIX)), self._now()
        batch = [publishing.prepare(topic, m, (request, n), now) for n, m in enumerate(messages)]
        outcomes = await self._sender.send(batch, request, "sns:publish", topic.wire_bytes)
        return self._sender.finish_request(outcomes, request)

    async def get_queue(self, queue: str) -> QueueDefinition:
        return (await self._catalog.get(queue)).definition

    async def get_queue_details(self, queue: str) -> QueueDetails:
        if queue.startswith(TOPIC_PREFIX):
            topic = await self._topics.get(queue.removeprefix(TOPIC_PREFIX))
            return await topic_details.read(topic, self._subscriptions)
        return await queue_details.read(self._catalog, queue)

    async def create_queue_with_details(
        self, definition: QueueDefinition, details: QueueDetails
    ) -> None:
        await queue_details.create(self._catalog, definition, details)

    async def list_queues(self) -> list[QueueDefinition]:
        return await self._catalog.definitions()

    async def create_topic(self, definition: TopicDefinition) -> None:
        await self._topics.create(definition)

    async def create_topic_with_details(
        self, definition: TopicDefinition, details: QueueDetails
    ) -> None:
        await topic_details.create(self._topics, definition, details)

    async def change_topic(self, topic: str, settings: dict[str, Any]) -> TopicDefinition:
        found = await self._topics.get_to_change(topic)
        definition = replace(found.definition, **settings)
        await self._topics.update(found, definition)
        return definition

    async def get_topic(self, topic: str) -> TopicDefinition:
        return (await self._topics.get(topic)).definition

    async def list_topics(self) -> list[TopicDefinition]:
        return await self._topics.definitions()

    async def _delete_topic(self, name: str) -> None:
        """The topic goes last, so that a retry still finds its queues."""
        topic = await self._topics.get_to_change(name)
        for subscription in await self._subscriptions.all(topic):
            if subscription.queue is not None:
                await self._delete(subscription.queue)
        await self._topics.delete(topic)

    async def create_subscription(
        self, topic: str, definition: QueueDefinition, rules: Sequence[Rule]
    ) -> None:
        await self._subscriptions.create(await self._topics.get(topic), definition, rules)

    async def subscribe_queue(
        self, topic: str, queue: str, rules: Sequence[Rule], details: Subscriber, server_url: str
    ) -> None:
        name = details.dead_letter_queue
        await self._subscriptions.subscribe(
            await self._topics.get(topic),
            await self._catalog.get(queue),
            rule_tags.policy_for(rules),
            raw=not details.wrapped,
            dead_letters=None if name is None else await self._catalog.get(name),
        )

    async def list_subscriptions(self, topic: str, name: str | None) -> list[Subscription]:
        found = await self._topics.get(topic)
        if name is not None:
            return [(await self._subscriptions.get(found, name)).described(topic)]
        return [each.described(topic) for each in await self._subscriptions.all(found)]

    async def delete_subscription(self, topic: str, name: str) -> None:
        found = await self._topics.get_to_change(topic)
        if queue := await self._subscriptions.unsubscribe(found, name):
            await self._delete(queue)

    async def change_rules(
        self, topic: str, subscription: str, rules: Sequence[Rule], change: RuleChange
    ) -> None:
        await self._subscriptions.change_rules(
            await self._topics.get(topic),
            subscription,
            lambda old: changed_rules(old, rules, change, lambda rule: rule),
        )

    async def delete_rule(self, topic: str, subscription: str, name: str) -> None:
        await self._subscriptions.change_rules(
            await self._topics.get(topic), subscription, lambda old: without_rule(old, name)
        )

    async def ping(self) -> None:
        with contextlib.suppress(AccessDenied):
            await self._api.call("list_queues", MaxResults=1)

    async def close(self) -> None:
        try:
            await self._poller.close()
        finally:
            self._api.close()

    async def _own_dead_letters(self, queue: Queue) -> str:
        """For calls that take every dead letter, which must not take another queue's."""
        if others := await self._catalog.others_sharing_dead_letters(queue):
            raise Unsupported(
                f"queue {queue.definition.name!r} shares its dead-letter queue with {others[0]!r}: "
                "give it one of its own, or use that queue by its name"
            )
        return queue.require_dead_letters()

    async def _purge(self, url: str) -> None:
        try:
            await self._api.call("purge_queue", QueueUrl=url)
        except PurgedRecently:
            await self._delete_visible(url)
        self._poller.forget(url)

    async def _delete_visible(self, url: str) -> None:
        started = self._now()
        while arrivals := await self._poller.poll(url, limits.BATCH_ENTRIES, 1, 30):
            old = [arrival for arrival in arrivals if arrival.sent_at <= started]
            self._poller.put_back(url, [arrival for arrival in arrivals if arrival not in old])
            if not old:
                return
            replies = await self._api.each("delete_message", url, [a.handle for a in old])
            raise_failures([None if isinstance(r, dict) else r for r in replies], "purged")
