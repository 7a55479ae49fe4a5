"""Finding, creating and updating queues, topics and subscriptions by Azure's names and settings."""

from collections.abc import Sequence
from typing import TypeVar

from msgspec.structs import replace

from queue_runtime._model.definitions import checked_queue_name
from queue_runtime.errors import InvalidArgument, QueueNotFound
from queue_runtime_broker.core.decisions.topics import (
    ChangeSubscription,
    ListSubscriptions,
    SubscriptionView,
)
from queue_runtime_broker.core.filters.rules import Rule
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.subscriptions import Subscription
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.engine import Engine, QueueInfo
from queue_runtime_broker.engine.names import Dialect
from queue_runtime_broker.frontends.servicebus import authorization_rules, description
from queue_runtime_broker.frontends.servicebus.addresses import path_of
from queue_runtime_broker.frontends.servicebus.authorization_rules import AuthorizationRule
from queue_runtime_broker.frontends.servicebus.description import (
    Description,
    QueueDescription,
    SubscriptionDescription,
    TopicDescription,
)
from queue_runtime_broker.frontends.servicebus.errors import forwarding_is_on

D = TypeVar("D", bound=Description)

FORWARDING_FIELDS = ("forward_to", "forward_dead_lettered_messages_to")


async def find(engine: Engine, path: str) -> QueueInfo | None:
    """The queue, topic or subscription's queue that a path reaches."""
    if names.is_topic(path):  # The prefix is the engine's, and is no part of a path.
        return None
    return await engine.directory.find_destination(path, Dialect.SERVICE_BUS)


async def resolve(engine: Engine, path: str) -> str:
    if (found := await find(engine, path)) is None:
        raise QueueNotFound(f"there is no queue, topic or subscription named {path[:300]!r}")
    return found.name


def check_not_forwarded(settings: Settings, *, dead: bool) -> None:
    """A queue's dead letters can be read even while they are forwarded, unlike on Azure."""
    if (settings.topic and settings.forward_dead_letters_to) if dead else settings.forward_to:
        raise forwarding_is_on()


def engine_name(path: str, wanted: QueueDescription | TopicDescription) -> str:
    return names.with_topic_prefix(path) if isinstance(wanted, TopicDescription) else path


def forwarding_paths(wanted: Description) -> dict[str, str]:
    """The targets that are set, by field."""
    paths = {field: path_of(getattr(wanted, field, "")) for field in FORWARDING_FIELDS}
    return {field: path for field, path in paths.items() if path}


class Entities:
    """Every `topic` argument is the engine's name for it, with the prefix."""

    def __init__(self, engine: Engine, default_message_kilobytes: int, actor: str) -> None:
        self._engine = engine
        self._default_kilobytes = default_message_kilobytes
        self._actor = actor

    async def named(self, name: str) -> QueueInfo | None:
        """The entity with this engine name, in any case. A `.fifo` namesake does not count."""
        found = await self._engine.directory.find(name, Dialect.SERVICE_BUS)
        return found if found and names.folded(found.name) == names.folded(name) else None

    async def create(
        self,
        path: str,
        wanted: QueueDescription | TopicDescription,
        keys: Sequence[AuthorizationRule] = (),
    ) -> str:
        name = engine_name(checked_queue_name(path), wanted)
        if names.is_subscription_path(path):
            raise InvalidArgument(f"a {wanted.kind}'s name cannot hold '/subscriptions'")
        settings = authorization_rules.stored_in(await self._new_settings(wanted), keys)
        if isinstance(wanted, TopicDescription):
            await self._engine.topics.create(name, settings, self._actor)
        else:
            await self._engine.create_queue(name, settings, self._actor)
        return name

    async def update(
        self, name: str, wanted: Description, keys: Sequence[AuthorizationRule] | None = None
    ) -> None:
        def updated(old: Settings) -> Settings:
            return authorization_rules.stored_in(description.updated_settings(old, wanted), keys)

        current = await self._engine.queue(name).settings()
        wanted = await self._with_targets(wanted, current)
        await self._engine.update_queue(name, updated, self._actor)

    async def subscriptions(self, topic: str, name: str | None = None) -> list[SubscriptionView]:
        """Those with a queue of their own. The SNS kind is no Service Bus subscription."""
        views = await self._engine.queue(topic, self._actor).run(ListSubscriptions(name))
        return [view for view in views if view.subscription.owns_queue]

    async def subscription(self, topic: str, name: str) -> Subscription:
        for view in await self.subscriptions(topic, name):
            return view.subscription
        raise QueueNotFound(f"the subscription {name!r} is an SNS one, with no queue of its own")

    async def subscribe(
        self, topic: str, name: str, wanted: SubscriptionDescription, rules: Sequence[Rule]
    ) -> Subscription:
        return await self._engine.topics.subscribe(
            topic,
            name,
            await self._new_settings(wanted),
            rules,
            self._actor,
            dead_letter_on_rule_error=wanted.dead_lettering_on_filter_evaluation_exceptions,
        )

    async def update_subscription(
        self, topic: str, subscription: Subscription, wanted: SubscriptionDescription
    ) -> Subscription:
        def changed(view: SubscriptionView) -> SubscriptionView:
            keeps = wanted.dead_lettering_on_filter_evaluation_exceptions
            new = replace(view.subscription, dead_letter_on_rule_error=keeps)
            return replace(view, subscription=new)

        # The queue comes first, because only its settings can be refused.
        await self.update(subscription.queue, wanted)
        command = ChangeSubscription(subscription.name, changed)
        return (await self._engine.queue(topic, self._actor).run(command)).subscription

    async def forwarding_targets(self, path: str) -> list[str]:
        """The queue and the topic of that name, oldest first. Only AWS can make both."""
        found = [await self.named(name) for name in (path, names.with_topic_prefix(path))]
        targets = [info for info in found if info and not info.settings.topic]
        return [info.name for info in sorted(targets, key=lambda info: info.created_at)]

    async def _new_settings(self, wanted: Description) -> Settings:
        wanted = await self._with_targets(wanted, Settings())
        return description.new_settings(wanted, self._default_kilobytes)

    async def _with_targets(self, wanted: D, current: Settings) -> D:
        """Forwarding targets by their real names. One that is in use keeps its kind."""
        in_use = current.forward_to, current.forward_dead_letters_to
        targets = {}
        for field, path in forwarding_paths(wanted).items():
            if not (found := await self.forwarding_targets(path)):
                label = description.azure_name(field)
                raise InvalidArgument(
                    f"{label} names {path[:300]!r}, which is not a queue or a topic"
                )
            targets[field] = next((name for name in found if name in in_use), found[0])
        return replace(wanted, **targets)
