"""Creates the queues, topics and subscriptions that the configuration declares, or updates them."""

from contextlib import suppress
from typing import TypeVar

from msgspec.structs import asdict, replace

from queue_runtime.errors import InvalidArgument, QueueExists, QueueNotFound
from queue_runtime_broker.core.filters.rules import (
    CorrelationFilter,
    Filter,
    Rule,
    SqlAction,
    SqlFilter,
    check_rule,
    values_of,
)
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.engine.names import folded
from queue_runtime_broker.engine.topics.administration import DEFAULT_RULE
from queue_runtime_broker.frontends.common.declarations import CONFIG_ACTOR, naming
from queue_runtime_broker.frontends.common.declared_rules import declare_rules
from queue_runtime_broker.frontends.servicebus import description
from queue_runtime_broker.frontends.servicebus.config import (
    DeclaredQueue,
    DeclaredRule,
    DeclaredSubscription,
    DeclaredTopic,
    ServiceBusSection,
)
from queue_runtime_broker.frontends.servicebus.entities import (
    Entities,
    engine_name,
    forwarding_paths,
)
from queue_runtime_broker.frontends.servicebus.rules import checked_rule_name

D = TypeVar("D", bound=DeclaredQueue | DeclaredTopic | DeclaredSubscription)


async def declare(engine: Engine, section: ServiceBusSection) -> None:
    """Forwarding is set once all the queues and topics exist."""
    entities = Entities(engine, section.max_message_size_in_kilobytes, CONFIG_ACTOR)
    declared: list[tuple[str, DeclaredQueue | DeclaredTopic]]
    declared = [*section.queues.items(), *section.topics.items()]
    # In name order, since `orders` can be created before `orders.fifo` but not after it.
    for path, wanted in sorted(declared, key=lambda pair: folded(pair[0])):
        with naming(f"Service Bus {wanted.kind} {path!r}"):
            await _create_if_missing(entities, path, wanted)
    for path, wanted in declared:
        with naming(f"Service Bus {wanted.kind} {path!r}"):
            if (existing := await entities.named(engine_name(path, wanted))) is None:
                raise QueueNotFound("it was deleted while the server started")
            await entities.update(existing.name, _for_existing(wanted, existing.settings))
            if isinstance(wanted, DeclaredTopic):
                for name, subscription in wanted.subscriptions.items():
                    with naming(f"subscription {name!r}"):
                        await _subscribe(engine, entities, existing.name, name, subscription)


async def _create_if_missing(
    entities: Entities, path: str, wanted: DeclaredQueue | DeclaredTopic
) -> None:
    name = engine_name(path, wanted)
    if await entities.named(name) is None:
        try:
            await entities.create(
                path, replace(wanted, **dict.fromkeys(forwarding_paths(wanted), ""))
            )
        except QueueExists:
            # Another server may have created it first.
            if await entities.named(name) is None:
                raise


def _for_existing(wanted: D, settings: Settings) -> D:
    current = description.describe(settings)
    return replace(wanted, **{name: getattr(current, name) for name in wanted.only_when_new})


async def _subscribe(
    engine: Engine, entities: Entities, topic: str, name: str, wanted: DeclaredSubscription
) -> None:
    rules = [_rule(*named) for named in wanted.rules.items()]
    with suppress(QueueExists):
        await entities.subscribe(topic, name, wanted, rules or [DEFAULT_RULE])
    subscription = await entities.subscription(topic, name)
    settings = await engine.queue(subscription.queue).settings()
    await entities.update_subscription(topic, subscription, _for_existing(wanted, settings))
    await engine.queue(topic, CONFIG_ACTOR).run(declare_rules(name, rules))


def _rule(name: str, given: DeclaredRule) -> Rule:
    with naming(f"rule {name!r}"):
        action = None if given.action is None else SqlAction(given.action)
        rule = Rule(checked_rule_name(name), filter=_filter(given), action=action)
        check_rule(rule)
    return rule


def _filter(given: DeclaredRule) -> Filter | None:
    if (correlation := given.correlation_filter) is None:
        return None if given.sql_filter is None else SqlFilter(given.sql_filter)
    if given.sql_filter is not None:
        raise InvalidArgument("give sql_filter or correlation_filter, not both")
    fields = asdict(correlation)
    fields["properties"] = values_of(correlation.properties)
    return CorrelationFilter(**fields)
