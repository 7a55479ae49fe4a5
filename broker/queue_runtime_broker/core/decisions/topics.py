"""Decisions about a topic's subscriptions and rules."""

from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from queue_runtime._model import limits, validation
from queue_runtime.errors import InvalidArgument, QueueExists, QueueNotFound
from queue_runtime_broker.core import events as ev
from queue_runtime_broker.core.commands import Actor, Command, Decision, R
from queue_runtime_broker.core.decisions.registry import decides
from queue_runtime_broker.core.filters.rules import Rule, check_rule
from queue_runtime_broker.core.settings import MAX_PROTOCOL_DATA_BYTES
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.subscriptions import (
    MAX_CORRELATION_RULES,
    MAX_SQL_RULES,
    MAX_SUBSCRIPTIONS,
    Subscription,
    subscription_id,
)


class TopicCommand(Command[R]):
    format_level = 2


class SubscriptionView(Struct, frozen=True):
    subscription: Subscription
    rules: tuple[Rule, ...]
    """In the order in which they were added."""


class ListSubscriptions(TopicCommand[list[SubscriptionView]]):
    """All of them by name, or only the named one, which must exist."""

    name: str | None = None


@decides(ListSubscriptions)
def list_subscriptions(
    state: QueueState, command: ListSubscriptions, now: int, actor: Actor
) -> Decision[list[SubscriptionView]]:
    if command.name is None:
        ids = sorted(state.subscriptions.values)
    else:
        ids = [subscription_id(find_subscription(state, command.name).name)]
    views = [SubscriptionView(state.subscriptions.values[i], state.rules.get(i, ())) for i in ids]
    return Decision([], views)


class Subscribe(TopicCommand[Subscription]):
    """Use `Topics.subscribe`, which also creates a subscription's own queue."""

    subscription: Subscription
    rules: Sequence[Rule]


@decides(Subscribe)
def subscribe(
    state: QueueState, command: Subscribe, now: int, actor: Actor
) -> Decision[Subscription]:
    subscription = _checked(replace(command.subscription, created_at=now))
    if existing := state.subscriptions.get(subscription_id(subscription.name)):
        raise QueueExists(f"the topic already has a subscription named {existing.name!r}")
    if len(state.subscriptions.values) >= MAX_SUBSCRIPTIONS:
        raise InvalidArgument(f"a topic can have at most {MAX_SUBSCRIPTIONS:,} subscriptions")
    events = _rule_events(state, subscription.name, command.rules, now)
    return Decision([ev.SubscriptionSet(subscription), *events], subscription)


class ChangeSubscription(TopicCommand[SubscriptionView]):
    """Change a subscription and its rules together. `change` must be pure, and may raise.

    Rules are matched by name: new ones are added, changed ones replaced, and missing ones removed.
    """

    name: str
    change: Callable[[SubscriptionView], SubscriptionView]


@decides(ChangeSubscription)
def change_subscription(
    state: QueueState, command: ChangeSubscription, now: int, actor: Actor
) -> Decision[SubscriptionView]:
    old = find_subscription(state, command.name)
    view = command.change(SubscriptionView(old, state.rules.get(subscription_id(old.name), ())))
    new = _checked(view.subscription)
    if (new.name, new.queue, new.owns_queue) != (old.name, old.queue, old.owns_queue):
        raise InvalidArgument("a subscription's name and queue cannot be changed")
    events: list[ev.Event] = [] if new == old else [ev.SubscriptionSet(new)]
    events += _rule_events(state, old.name, view.rules, now)
    dated = {event.rule.name: event.rule for event in events if isinstance(event, ev.RuleSet)}
    rules = tuple([dated.get(rule.name, rule) for rule in view.rules])
    return Decision(events, SubscriptionView(new, rules))


class Unsubscribe(TopicCommand[None]):
    """Use `Topics.unsubscribe`, which also deletes a subscription's own queue."""

    name: str


@decides(Unsubscribe)
def unsubscribe(state: QueueState, command: Unsubscribe, now: int, actor: Actor) -> Decision[None]:
    return Decision([ev.SubscriptionRemoved(find_subscription(state, command.name).name)], None)


def find_subscription(state: QueueState, name: str) -> Subscription:
    if (subscription := state.subscriptions.get(subscription_id(name))) is None:
        raise QueueNotFound(f"the topic has no subscription named {name[:300]!r}")
    return subscription


def _checked(subscription: Subscription) -> Subscription:
    if sum(map(len, subscription.protocol_data.values())) > MAX_PROTOCOL_DATA_BYTES:
        raise InvalidArgument(
            f"a subscription's attributes are limited to {MAX_PROTOCOL_DATA_BYTES:,} bytes"
        )
    return subscription


def _rule_events(
    state: QueueState, subscription: str, rules: Sequence[Rule], now: int
) -> list[ev.Event]:
    """The events that make `rules` the subscription's rules."""
    own_id = subscription_id(subscription)
    old = {subscription_id(rule.name): rule for rule in state.rules.get(own_id, ())}
    new: dict[str, Rule] = {}
    for rule in rules:
        if new.setdefault(subscription_id(rule.name), rule) is not rule:
            raise QueueExists(f"the subscription already has a rule named {rule.name!r}")
    events: list[ev.Event] = [
        ev.RuleRemoved(subscription, rule.name) for key, rule in old.items() if key not in new
    ]
    added = False
    for key, rule in new.items():
        before = old.get(key)
        if rule is before:
            continue
        rule = replace(rule, created_at=before.created_at if before else now)
        if rule != before:
            validation.text("a rule's name", rule.name, limits.MAX_ID_LENGTH, empty=False)
            check_rule(rule)
            events.append(ev.RuleSet(subscription, rule))
            added = True
    if added:
        others = [r for key, own in state.rules.values.items() if key != own_id for r in own]
        _check_rule_counts([*others, *rules])
    return events


def _check_rule_counts(rules: Sequence[Rule]) -> None:
    correlation = sum(rule.is_correlation for rule in rules)
    if correlation > MAX_CORRELATION_RULES:
        raise InvalidArgument(
            f"a topic can have at most {MAX_CORRELATION_RULES:,} correlation filters"
        )
    if len(rules) - correlation > MAX_SQL_RULES:
        raise InvalidArgument(
            f"a topic can have at most {MAX_SQL_RULES:,} SQL filters and policies"
        )
