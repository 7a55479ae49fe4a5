"""The `[topics]` table of the configuration file, and making its topics exist as declared."""

from collections.abc import Mapping

from msgspec import UNSET, field

from queue_runtime._model.definitions import TOPIC_PREFIX, QueueDefinition, checked_queue_name
from queue_runtime._model.rule_documents import RuleFields, chosen_rules
from queue_runtime._model.topics import subscription_path, topic_settings
from queue_runtime.errors import InvalidArgument, QueueExists, QueueNotFound
from queue_runtime_broker.core.decisions.topics import ListSubscriptions
from queue_runtime_broker.core.filters.rules import Rule, check_rule
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.subscriptions import Subscription
from queue_runtime_broker.engine.names import Dialect
from queue_runtime_broker.engine.topics.administration import DEFAULT_RULE
from queue_runtime_broker.frontends.common.declarations import CONFIG_ACTOR, naming
from queue_runtime_broker.frontends.common.declared_rules import declare_rules
from queue_runtime_broker.frontends.common.documents import QueueSettings
from queue_runtime_broker.frontends.common.topic_documents import (
    SubscriptionSettings,
    TopicSettings,
)
from queue_runtime_broker.operations.rules import stored_rule
from queue_runtime_broker.operations.table import BrokerOperations


class DeclaredSubscription(SubscriptionSettings, frozen=True):
    rules: dict[str, RuleFields] | None = None
    queue: str | None = None
    """An existing queue that gets the copies. The subscription then has no queue of its own."""

    def definition(self, name: str) -> QueueDefinition:
        return self.queue_settings().applied_to(QueueDefinition(name))

    def declared_rules(self) -> list[Rule]:
        if self.rules is None and self.filter is UNSET:
            return []
        if self.rules == {}:
            raise InvalidArgument("rules is empty; to select no message, write filter = false")
        named = []
        for name, fields in (self.rules or {}).items():
            with naming(f"rule {name!r}"):
                check_rule(stored_rule(rule := fields.named(name)))
            named.append(rule)
        return list(map(stored_rule, chosen_rules(self.filter, named or None)))


class DeclaredTopic(TopicSettings, frozen=True):
    subscriptions: dict[str, DeclaredSubscription] = field(default_factory=dict)


def check_topics(topics: Mapping[str, DeclaredTopic]) -> None:
    """Refuse a bad name, setting or rule before the database is opened."""
    for topic, declared in topics.items():
        with naming(f"topics.{topic}"):
            declared.definition(topic)
        seen: dict[str, str] = {}
        for name, wanted in declared.subscriptions.items():
            with naming(f"topics.{topic}.subscriptions.{name}"):
                if (other := seen.setdefault(name.lower(), name)) != name:
                    raise InvalidArgument(f"names ignore case, so this is {other!r} again")
                subscription_path(topic, wanted.definition(name).name)
                for rule in wanted.declared_rules():
                    check_rule(rule)
                if wanted.queue is not None:
                    checked_queue_name(wanted.queue)
                    if wanted.queue_settings() != QueueSettings():
                        raise InvalidArgument("with queue, the settings belong on that queue")


async def declare_topics(broker: BrokerOperations, topics: Mapping[str, DeclaredTopic]) -> None:
    """Create or update each topic, and the subscriptions that have queues of their own."""
    for topic, declared in topics.items():
        with naming(f"topics.{topic}"):
            definition = declared.definition(topic)
            try:
                await broker.create_topic(definition)
            except QueueExists as taken:
                try:
                    await broker.change_topic(topic, topic_settings(definition))
                except QueueNotFound:
                    raise taken from None
    await _subscribe_all(broker, topics, own_queues=True)


async def subscribe_queues(broker: BrokerOperations, topics: Mapping[str, DeclaredTopic]) -> None:
    """Run this after the front ends have declared their queues, which these may name."""
    await _subscribe_all(broker, topics, own_queues=False)


async def _subscribe_all(
    broker: BrokerOperations, topics: Mapping[str, DeclaredTopic], *, own_queues: bool
) -> None:
    for topic, declared in topics.items():
        for name, wanted in declared.subscriptions.items():
            if (wanted.queue is None) == own_queues:
                with naming(f"topics.{topic}.subscriptions.{name}"):
                    stream = await broker.resolve_to_change(TOPIC_PREFIX + topic)
                    await _subscribe(broker, stream, name, wanted)


async def _subscribe(
    broker: BrokerOperations, stream: str, name: str, wanted: DeclaredSubscription
) -> None:
    engine, rules, definition = broker.engine, wanted.declared_rules(), wanted.definition(name)
    first_rules, queue = rules or [DEFAULT_RULE], None
    handle, taken = engine.queue(stream, CONFIG_ACTOR), None
    try:
        if wanted.queue is None:
            settings = Settings().with_definition(definition)
            await engine.topics.subscribe(stream, name, settings, first_rules, CONFIG_ACTOR)
        else:
            target = await engine.directory.find(wanted.queue, Dialect.NATIVE)
            if target is None or target.settings.topic:
                raise QueueNotFound(f"there is no queue named {wanted.queue!r}; declare it too")
            queue = target.name
            await engine.topics.subscribe_queue(
                stream, Subscription(name, queue), first_rules, CONFIG_ACTOR
            )
    except QueueExists as error:
        taken = error
    try:
        (view,) = await handle.run(ListSubscriptions(name))
    except QueueNotFound as error:
        raise taken or error from None
    found = view.subscription
    if queue != (None if found.owns_queue else found.queue):
        raise QueueExists(f"it exists and delivers to {found.queue!r}; delete it to change that")
    if found.owns_queue:
        await engine.update_queue(
            found.queue, lambda old: old.with_definition(definition), CONFIG_ACTOR
        )
    await handle.run(declare_rules(name, rules))
