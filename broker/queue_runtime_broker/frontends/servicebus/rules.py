"""Reading and changing one subscription's rules, for the administration API and for AMQP."""

import re
from collections.abc import Callable

from msgspec.structs import replace

from queue_runtime.errors import InvalidArgument, QueueNotFound
from queue_runtime_broker.core.decisions.topics import (
    ChangeSubscription,
    ListSubscriptions,
    SubscriptionView,
)
from queue_runtime_broker.core.filters.rules import Rule
from queue_runtime_broker.core.subscriptions import subscription_id
from queue_runtime_broker.engine.handle import QueueHandle

COMPATIBILITY_LEVEL = 20
CORRELATION_FIELDS = {
    "CorrelationId": "correlation_id",
    "MessageId": "message_id",
    "To": "to",
    "ReplyTo": "reply_to",
    "Label": "subject",
    "SessionId": "session_id",
    "ReplyToSessionId": "reply_to_session_id",
    "ContentType": "content_type",
}
"""A correlation filter's fields by Azure's names, in Azure's order."""

_RESERVED = re.compile(r"[/\\@?#*]")


def checked_rule_name(name: str) -> str:
    if not name.strip() or not name.isprintable() or _RESERVED.search(name):
        raise InvalidArgument(
            f"{name[:100]!r} is not a rule name: use printable characters other than / \\ @ ? # *"
        )
    return name


class Rules:
    def __init__(self, topic: QueueHandle, subscription: str) -> None:
        self._topic = topic
        self._subscription = subscription

    async def all(self) -> tuple[Rule, ...]:
        (view,) = await self._topic.run(ListSubscriptions(self._subscription))
        return view.rules

    async def get(self, name: str) -> Rule:
        return _find(await self.all(), name)

    async def add(self, rule: Rule) -> Rule:
        checked_rule_name(rule.name)
        return _find(await self._change(lambda rules: (*rules, rule)), rule.name)

    async def update(self, rule: Rule) -> Rule:
        def updated(rules: tuple[Rule, ...]) -> tuple[Rule, ...]:
            old = _find(rules, rule.name)
            new = replace(old, filter=rule.filter, action=rule.action)
            return tuple(new if each is old else each for each in rules)

        return _find(await self._change(updated), rule.name)

    async def remove(self, name: str) -> None:
        def without(rules: tuple[Rule, ...]) -> tuple[Rule, ...]:
            old = _find(rules, name)
            return tuple(each for each in rules if each is not old)

        await self._change(without)

    async def _change(
        self, change: Callable[[tuple[Rule, ...]], tuple[Rule, ...]]
    ) -> tuple[Rule, ...]:
        def changed(view: SubscriptionView) -> SubscriptionView:
            return replace(view, rules=change(view.rules))

        return (await self._topic.run(ChangeSubscription(self._subscription, changed))).rules


def _find(rules: tuple[Rule, ...], name: str) -> Rule:
    for rule in rules:
        if subscription_id(rule.name) == subscription_id(name):
            return rule
    raise QueueNotFound(f"the subscription has no rule named {name[:100]!r}")
