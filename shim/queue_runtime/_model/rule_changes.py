"""Changing a subscription's rules, whose names ignore case. The broker has its own kind of rule."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

from queue_runtime._model.topics import Rule, RuleChange
from queue_runtime.errors import QueueExists, QueueNotFound


class _Named(Protocol):
    @property
    def name(self) -> str: ...


R = TypeVar("R", bound=_Named)


def changed_rules(
    old: Sequence[R], given: Sequence[R], change: RuleChange, public: Callable[[R], Rule]
) -> tuple[R, ...]:
    """Creating a rule that exists, exactly as given, changes nothing."""
    if change == "replace":
        return tuple(given)
    rules = {rule.name.lower(): rule for rule in old}
    for rule in given:
        existing = rules.get(key := rule.name.lower())
        if existing is None and change == "update":
            raise no_such_rule(rule.name)
        if existing is None or change == "update":
            rules[key] = rule
        elif public(existing) != replace(public(rule), name=existing.name):
            raise QueueExists(f"rule {existing.name!r} exists with another filter or action")
    return tuple(rules.values())


def without_rule(old: Sequence[R], name: str) -> tuple[R, ...]:
    rules = tuple(rule for rule in old if rule.name.lower() != name.lower())
    if len(rules) == len(old):
        raise no_such_rule(name)
    return rules


def no_such_rule(name: str) -> QueueNotFound:
    return QueueNotFound(f"the subscription has no rule named {name[:300]!r}")
