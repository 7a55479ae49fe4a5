"""Brings a subscription's rules in line with the configuration, whichever table declares it."""

from collections.abc import Sequence

from msgspec.structs import replace

from queue_runtime_broker.core.decisions.topics import ChangeSubscription, SubscriptionView
from queue_runtime_broker.core.filters.rules import Rule
from queue_runtime_broker.core.subscriptions import Subscription, subscription_id
from queue_runtime_broker.engine.topics.administration import DEFAULT_RULE

# The key in a subscription's protocol data for the names of the rules that were last declared.
_DECLARED_RULES = "declared-rules"


def declare_rules(subscription: str, rules: Sequence[Rule]) -> ChangeSubscription:
    """Replace the rules that were declared before, and keep those that an application added."""
    return ChangeSubscription(subscription, lambda view: _with_declared_rules(view, rules))


def declared_rule_names(subscription: Subscription) -> list[str]:
    return subscription.protocol_data.get(_DECLARED_RULES, b"").decode().splitlines()


def _with_declared_rules(view: SubscriptionView, rules: Sequence[Rule]) -> SubscriptionView:
    data = dict(view.subscription.protocol_data)
    before = declared_rule_names(view.subscription)
    data.pop(_DECLARED_RULES, None)
    if not (rules or before):
        return view
    if rules:
        data[_DECLARED_RULES] = "\n".join(rule.name for rule in rules).encode()
    replaced = {*(before or [DEFAULT_RULE.name]), *(rule.name for rule in rules)}
    ids = set(map(subscription_id, replaced))
    kept = [rule for rule in view.rules if subscription_id(rule.name) not in ids]
    subscription = replace(view.subscription, protocol_data=data)
    return SubscriptionView(subscription, (*kept, *rules) or (DEFAULT_RULE,))
