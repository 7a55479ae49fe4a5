"""Administers subscriptions and their rules. `queue_admin` keeps each entity's own settings."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from queue_runtime._model.definitions import TOPIC_PREFIX, QueueDefinition
from queue_runtime._model.topics import (
    DEFAULT_RULE_NAME,
    Rule,
    RuleChange,
    Subscription,
    TopicDefinition,
    subscription_path,
    topic_settings,
)
from queue_runtime._providers.migration import UNFINISHED_RULE_NAME
from queue_runtime._providers.servicebus import rules as conversion
from queue_runtime._providers.servicebus.queue_admin import QueueAdmin
from queue_runtime._providers.servicebus.queue_description import definition_of
from queue_runtime.errors import InvalidArgument, QueueExists, QueueNotFound

_UNFINISHED = Rule(UNFINISHED_RULE_NAME, False)
"""A new subscription starts with this rule, so that it gets no message that its rules would not
select. If its creation is cut off, the next one finds the rule and finishes the work."""

_EVERYTHING = [Rule(DEFAULT_RULE_NAME)]


def as_queue(topic: TopicDefinition) -> QueueDefinition:
    return QueueDefinition(topic.name, **topic_settings(topic))


def as_topic(queue: QueueDefinition) -> TopicDefinition:
    return TopicDefinition(queue.name, **topic_settings(queue))


class TopicAdmin:
    def __init__(self, admin: QueueAdmin) -> None:
        self._admin = admin
        self._sdk = admin.sdk

    async def create_subscription(
        self,
        topic: str,
        definition: QueueDefinition,
        rules: Sequence[Rule],
        settings: Mapping[str, Any] = {},
    ) -> None:
        """`settings` are further arguments of the SDK."""
        name, path = definition.name, subscription_path(topic, definition.name)
        conversion.check_name("subscription", name)
        _check(rules)
        await self._admin.get(TOPIC_PREFIX + topic)
        is_plain = list(rules) == _EVERYTHING
        extras = {**settings} if is_plain else {**settings, "false_rule": _UNFINISHED.name}
        is_new = await self._admin.create(path, replace(definition, name=path), extras)
        if is_new and is_plain:
            return
        found = await self._rules(topic, name)
        if _UNFINISHED.name in found:
            try:
                await self._replace(topic, name, rules, found)
            except InvalidArgument:
                if is_new:
                    await self._admin.delete(path)
                raise
        elif found != _by_name(rules):
            raise QueueExists(f"subscription {name!r} exists, with other rules")

    async def subscriptions(self, topic: str, name: str | None) -> list[Subscription]:
        await self._admin.get(TOPIC_PREFIX + topic)
        if name is None:
            listed = await self._admin.listed(topic, self._sdk.list_subscriptions(topic))
            definitions = sorted(map(definition_of, listed), key=lambda each: each.name)
        else:
            definitions = [replace(await self._admin.get(_path(topic, name)), name=name)]
        found = []
        for definition in definitions:
            with suppress(*([QueueNotFound] if name is None else [])):  # It has just been deleted.
                rules = tuple((await self._rules(topic, definition.name)).values())
                path = subscription_path(topic, definition.name)
                found.append(Subscription(definition.name, path, definition, rules))
        return found

    async def delete_subscription(self, topic: str, name: str) -> None:
        await self._admin.delete(_path(topic, name))

    async def change_rules(
        self, topic: str, name: str, rules: Sequence[Rule], change: RuleChange
    ) -> None:
        _check(rules)
        await self._admin.get(_path(topic, name))
        found = await self._rules(topic, name)
        if change == "replace":
            try:
                return await self._replace(topic, name, rules, found)
            except InvalidArgument:
                await self._replace(topic, name, [*found.values()], await self._rules(topic, name))
                raise
        for rule in rules:
            old = found.get(rule.name.lower())
            if change == "update" and old is None:
                raise _no_rule(name, rule.name)
            if change == "create" and old and replace(old, name=rule.name) != rule:
                raise QueueExists(f"subscription {name!r} has another rule named {rule.name!r}")
            await self._put(topic, name, rule, old)

    async def delete_rule(self, topic: str, name: str, rule: str) -> None:
        await self._admin.get(_path(topic, name))
        if (old := (await self._rules(topic, name)).get(rule.lower())) is None:
            raise _no_rule(name, rule)
        await self._delete(topic, name, old)

    async def _rules(self, topic: str, name: str) -> dict[str, Rule]:
        listed = await self._admin.listed(_path(topic, name), self._sdk.list_rules(topic, name))
        listed.sort(key=lambda description: description.created_at_utc)
        return _by_name([conversion.rule_of(description) for description in listed])

    async def _replace(
        self, topic: str, name: str, rules: Sequence[Rule], found: dict[str, Rule]
    ) -> None:
        """Add before deleting, so that a message that both sets select is never missed."""
        for rule in rules:
            await self._put(topic, name, rule, found.get(rule.name.lower()))
        for key in sorted(found.keys() - _by_name(rules).keys(), key=_UNFINISHED.name.__eq__):
            with suppress(QueueNotFound):
                await self._delete(topic, name, found[key])

    async def _put(self, topic: str, name: str, rule: Rule, old: Rule | None) -> None:
        if rule == old:
            return
        settings = conversion.settings_for(rule)
        if old is None:
            with suppress(QueueExists):  # Another client is making the same subscription.
                async with self._admin.calling(_path(topic, name)):
                    await self._sdk.create_rule(topic, name, rule.name, **settings)
                return
        async with self._admin.calling(_path(topic, name)):
            description: Any = await self._sdk.get_rule(topic, name, (old or rule).name)
            if old is None and conversion.rule_of(description) != rule:
                raise QueueExists(f"subscription {name!r} has another rule named {rule.name!r}")
            description.update(settings)
            await self._sdk.update_rule(topic, name, description)

    async def _delete(self, topic: str, name: str, rule: Rule) -> None:
        async with self._admin.calling(_path(topic, name)):
            await self._sdk.delete_rule(topic, name, rule.name)


def _path(topic: str, name: str) -> str:
    conversion.check_name("subscription", name)
    return subscription_path(topic, name)


def _by_name(rules: Sequence[Rule]) -> dict[str, Rule]:
    return {rule.name.lower(): rule for rule in rules}


def _check(rules: Sequence[Rule]) -> None:
    for rule in rules:
        conversion.settings_for(rule)
    if len(_by_name(rules)) < len(rules):
        raise InvalidArgument("two of the rules have the same name")


def _no_rule(subscription: str, rule: str) -> QueueNotFound:
    return QueueNotFound(f"subscription {subscription!r} has no rule named {rule!r}")
