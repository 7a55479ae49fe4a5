"""The client: queues and topics by name, and their administration."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, fields, replace
from typing import Any, Self, TypeVar

from queue_runtime._client.connection import Connection
from queue_runtime._client.health import Health, check
from queue_runtime._client.queue import Queue
from queue_runtime._client.receivers import Receiver, batch_of
from queue_runtime._client.topic import Topic
from queue_runtime._client.transaction import Transaction
from queue_runtime._model.broker_capabilities import as_shown
from queue_runtime._model.capabilities import Capabilities
from queue_runtime._model.definitions import TOPIC_PREFIX, QueueDefinition
from queue_runtime._model.topics import (
    DEFAULT_RULE_NAME,
    TOPIC_SETTINGS,
    Filter,
    Rule,
    RuleChange,
    Subscription,
    TopicDefinition,
    checked_rule_name,
    checked_subscription_name,
    topic_settings,
)
from queue_runtime.errors import InvalidArgument, QueueNotFound
from queue_runtime.strategies import SessionStrategy

T = TypeVar("T")
Definition = TypeVar("Definition", QueueDefinition, TopicDefinition)

_QUEUE_SETTINGS = tuple(field.name for field in fields(QueueDefinition)[1:])


class Client:
    """What `connect` returns. Safe to share between tasks."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __repr__(self) -> str:
        closed = " closed" if self._connection.closed else ""
        return f"<Client {self._connection.options.scheme}{closed}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None = None, *_: object) -> None:
        # A failed completion has been logged, and the caller's exception matters more.
        await (self.close() if kind is None else self._connection.close())

    @property
    def capabilities(self) -> Capabilities:
        """What the provider does natively, emulates or refuses, and its limits."""
        return as_shown(self._connection.capabilities)

    def queue(self, name: str, *, session_strategy: SessionStrategy | None = None) -> Queue:
        """A handle on a queue; nothing is asked of the provider yet.

        `session_strategy` gives a session id to each message sent without one.
        """
        return Queue(self._connection, name, session_strategy)

    def topic(self, name: str, *, session_strategy: SessionStrategy | None = None) -> Topic:
        """A handle on a topic; nothing is asked of the provider yet."""
        return Topic(self._connection, name, session_strategy)

    def transaction(self) -> Transaction:
        """Use with `async with`: sends and settlements on any queues, all or nothing."""
        return Transaction(self._connection)

    async def create_queue(self, definition: QueueDefinition) -> None:
        """Do nothing if an equal queue exists; raise `QueueExists` if a different one does."""
        await (await self._connection.provider()).create_queue(
            self._with_prefix(_expect(definition, QueueDefinition))
        )

    async def update_queue(self, definition: QueueDefinition) -> None:
        """Replace the settings of the queue that `definition` names."""
        await (await self._connection.provider()).update_queue(
            self._with_prefix(_expect(definition, QueueDefinition))
        )

    async def change_queue(self, name: str, /, **settings: Any) -> QueueDefinition:
        """Change the given settings, keep the others, and return the new definition.

        The broker does this atomically. On a cloud, the definition is read and then written.
        """
        full_name = self._connection.full_name(name)
        changes = _checked_changes("queue", _QUEUE_SETTINGS, settings)
        provider = await self._connection.provider()
        return self._without_prefix(await provider.change_queue(full_name, changes))

    async def delete_queue(self, name: str) -> None:
        """Delete a queue with its messages, dead letters and sessions."""
        await (await self._connection.provider()).delete_queue(self._connection.full_name(name))

    async def get_queue(self, name: str) -> QueueDefinition:
        provider = await self._connection.provider()
        return self._without_prefix(await provider.get_queue(self._connection.full_name(name)))

    async def list_queues(self) -> list[QueueDefinition]:
        """The queues under this client's prefix, by name."""
        return self._under_prefix(await (await self._connection.provider()).list_queues())

    async def create_topic(self, definition: TopicDefinition) -> None:
        """Do nothing if an equal topic exists; raise `QueueExists` if a different one does."""
        prefixed = self._with_prefix(_expect(definition, TopicDefinition))
        await (await self._connection.provider()).create_topic(prefixed)

    async def update_topic(self, definition: TopicDefinition) -> None:
        """Replace the settings of the topic that `definition` names."""
        settings = topic_settings(_expect(definition, TopicDefinition))
        await self.change_topic(definition.name, **settings)

    async def change_topic(self, name: str, /, **settings: Any) -> TopicDefinition:
        """Change the given settings, keep the others, and return the new definition."""
        full_name = self._connection.full_name(name)
        changes = _checked_changes("topic", TOPIC_SETTINGS, settings)
        provider = await self._connection.provider()
        return self._without_prefix(await provider.change_topic(full_name, changes))

    async def delete_topic(self, name: str) -> None:
        """Delete a topic with its scheduled messages, its subscriptions and their messages."""
        self._connection.capabilities.require("topics")
        provider = await self._connection.provider()
        await provider.delete_queue(TOPIC_PREFIX + self._connection.full_name(name))

    async def get_topic(self, name: str) -> TopicDefinition:
        provider = await self._connection.provider()
        return self._without_prefix(await provider.get_topic(self._connection.full_name(name)))

    async def list_topics(self) -> list[TopicDefinition]:
        """The topics under this client's prefix, by name."""
        return self._under_prefix(await (await self._connection.provider()).list_topics())

    async def create_subscription(
        self,
        topic: str,
        definition: QueueDefinition,
        *,
        filter: Filter | None = None,
        rules: Iterable[Rule] | None = None,
    ) -> None:
        """Create a subscription, its queue and its rules at once. `definition` has its name.

        `filter` makes the one rule `$Default`. With neither it nor `rules`, that rule matches every
        message. Does nothing if an equal subscription exists.
        """
        _expect(definition, QueueDefinition)
        if filter is not None and rules is not None:
            raise InvalidArgument("give filter or rules, not both")
        if rules is None:
            rules = [Rule(DEFAULT_RULE_NAME, True if filter is None else filter)]
        full_name, checked = self._connection.full_name(topic), _checked_rules(rules)
        provider = await self._connection.provider()
        await provider.create_subscription(full_name, definition, checked)

    async def update_subscription(self, topic: str, definition: QueueDefinition) -> None:
        """Replace the settings of the subscription that `definition` names. Its rules stay."""
        settings = asdict(_expect(definition, QueueDefinition))
        await self.change_subscription(topic, settings.pop("name"), **settings)

    async def change_subscription(
        self, topic: str, name: str, /, **settings: Any
    ) -> QueueDefinition:
        """Change the given settings, keep the others, and return the new definition."""
        found = await self.get_subscription(topic, name)
        if found.definition is None:
            raise InvalidArgument(
                f"subscription {name!r} has no settings: it delivers to queue {found.queue!r}"
            )
        return replace(await self.change_queue(found.queue, **settings), name=found.name)

    async def delete_subscription(self, topic: str, name: str) -> None:
        """Delete a subscription with its rules and its own queue."""
        names = self._connection.full_name(topic), checked_subscription_name(name)
        await (await self._connection.provider()).delete_subscription(*names)

    async def get_subscription(self, topic: str, name: str) -> Subscription:
        return (await self._subscriptions(topic, checked_subscription_name(name)))[0]

    async def list_subscriptions(self, topic: str) -> list[Subscription]:
        """A topic's subscriptions, by name."""
        return await self._subscriptions(topic, None)

    async def create_rule(self, topic: str, subscription: str, rule: Rule) -> None:
        """Add a rule. The subscription still gets what its other rules match, `$Default` too."""
        await self._change_rules(topic, subscription, [rule], "create")

    async def update_rule(self, topic: str, subscription: str, rule: Rule) -> None:
        """Replace the rule of this name."""
        await self._change_rules(topic, subscription, [rule], "update")

    async def set_rules(self, topic: str, subscription: str, rules: Iterable[Rule]) -> None:
        """Replace all of a subscription's rules at once. With none, it gets no messages."""
        await self._change_rules(topic, subscription, rules, "replace")

    async def delete_rule(self, topic: str, subscription: str, name: str) -> None:
        names = self._connection.full_name(topic), checked_subscription_name(subscription)
        await (await self._connection.provider()).delete_rule(*names, checked_rule_name(name))

    async def get_rule(self, topic: str, subscription: str, name: str) -> Rule:
        wanted = checked_rule_name(name).lower()
        for rule in await self.list_rules(topic, subscription):
            if rule.name.lower() == wanted:
                return rule
        raise QueueNotFound(f"the subscription has no rule named {name!r}")

    async def list_rules(self, topic: str, subscription: str) -> list[Rule]:
        """A subscription's rules, in the order in which they were added."""
        return list((await self.get_subscription(topic, subscription)).rules)

    async def health(self, queues: Iterable[str] | None = None) -> Health:
        """Check the provider and the named queues, or the first 100. A fault is not raised."""
        names = None if queues is None else batch_of("queue names", queues)
        for name in names or ():
            self._connection.full_name(name)
        return await check(self._connection, names)

    async def close(self) -> None:
        """Close the connection. Calling this again does nothing.

        It first waits for each `complete(wait=False)`, and afterwards raises if any has failed.
        """
        await self._connection.close()
        self._connection.unawaited.raise_failures()

    async def _subscriptions(self, topic: str, name: str | None) -> list[Subscription]:
        provider, prefix = await self._connection.provider(), self._connection.prefix
        found = await provider.list_subscriptions(self._connection.full_name(topic), name)
        return [replace(each, queue=each.queue.removeprefix(prefix)) for each in found]

    async def _change_rules(
        self, topic: str, subscription: str, rules: Iterable[Rule], change: RuleChange
    ) -> None:
        names = self._connection.full_name(topic), checked_subscription_name(subscription)
        provider = await self._connection.provider()
        await provider.change_rules(*names, _checked_rules(rules), change)

    def _under_prefix(self, definitions: list[Definition]) -> list[Definition]:
        found = []
        for definition in definitions:
            if definition.name.startswith(self._connection.prefix):
                # If what follows the prefix is no name, this client cannot reach it.
                with suppress(InvalidArgument):
                    found.append(self._without_prefix(definition))
        return sorted(found, key=lambda definition: definition.name)

    def _with_prefix(self, definition: Definition) -> Definition:
        return replace(definition, name=self._connection.full_name(definition.name))

    def _without_prefix(self, definition: Definition) -> Definition:
        return replace(definition, name=definition.name.removeprefix(self._connection.prefix))


def _expect(given: object, kind: type[T]) -> T:
    if not isinstance(given, kind):
        raise InvalidArgument(f"expected a {kind.__name__}, not {type(given).__name__}")
    return given


def _checked_rules(rules: object) -> list[Rule]:
    return [_expect(rule, Rule) for rule in batch_of("rules", rules)]


def _checked_changes(kind: str, known: tuple[str, ...], settings: dict[str, Any]) -> dict[str, Any]:
    if unknown := settings.keys() - known:
        raise InvalidArgument(
            f"{min(unknown)!r} is not a {kind} setting; the settings are {', '.join(known)}"
        )
    # Whether the queue has the sessions that a setting needs is for its provider to say.
    checked = QueueDefinition(kind, **{"sessions": True, **settings})
    return {setting: getattr(checked, setting) for setting in settings}


def connection_of(client: Client | Receiver | Topic) -> Connection:
    """The connection beneath a client or one of its queues, for this project's own code."""
    return client._connection
