"""Applies a topic's rules to a message, and says which copies go to which subscriptions."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from uuid import UUID

from msgspec import Struct

from queue_runtime._model.filters import actions
from queue_runtime._model.filters import expressions as e
from queue_runtime._model.filters.facts import Context, Facts
from queue_runtime._model.filters.operators import EvaluationError
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.filters.index import Index
from queue_runtime_broker.core.filters.rules import Rule, compile_action, compile_filter

__all__ = ["Copy", "Facts", "Router"]

_ERROR_PROPERTIES = {"DeadLetterSource": "FilteringEngine"}


class Copy(Struct):
    subscription: str
    rules: tuple[str, ...]
    """The names of the rules that produced it."""
    properties: dict[str, Any] | None = None
    """All of the copy's properties, if an action or an error changed them."""
    system: dict[str, object] | None = None
    """Only the `sys.` values that an action changed."""
    error: tuple[str, str] | None = None
    """The dead-letter reason and description, if the rule failed."""


class _Compiled(NamedTuple):
    subscription: str
    name: str
    condition: e.Condition
    statements: tuple[actions.Statement, ...]


class Router:
    def __init__(self, rules: Iterable[tuple[str, Rule]]) -> None:
        compiled = (_compile(subscription, rule) for subscription, rule in rules)
        self._rules = [rule for rule in compiled if rule.condition is not e.NEVER]
        self._index = Index([rule.condition for rule in self._rules])
        self.fixed: list[Copy] | None = None
        """The copies of every message, if no rule reads or changes anything. Do not modify it."""
        if all(rule.condition is e.ALWAYS and not rule.statements for rule in self._rules):
            self.fixed = self.route(Facts(), _no_id)

    def route(self, facts: Facts, new_id: Callable[[], UUID]) -> list[Copy]:
        """The copies, in the order of the rules.

        A rule that fails, or that matches and has an action, gives a copy of its own. The other
        matching rules of a subscription share one.
        """
        context = Context(facts, new_id)
        copies = []
        plain: dict[str, tuple[Copy, list[str]]] = {}
        for position in self._index.candidates(context):
            subscription, name, condition, statements = self._rules[position]
            try:
                if condition.evaluate(context) is not True:
                    continue
            except EvaluationError as failure:
                properties = facts.properties | _ERROR_PROPERTIES
                error = ("FilterException", str(failure))
                copies.append(Copy(subscription, (name,), properties, error=error))
                continue
            if statements:
                copies.append(_changed(subscription, name, actions.run(statements, name, context)))
            elif subscription in plain:
                plain[subscription][1].append(name)
            else:
                copies.append(Copy(subscription, ()))
                plain[subscription] = copies[-1], [name]
        for copy, names in plain.values():
            copy.rules = tuple(names)
        return copies


def _changed(subscription: str, rule_name: str, changes: actions.Changes) -> Copy:
    copy = Copy(subscription, (rule_name,), changes.properties, changes.system or None)
    if changes.error is not None:
        copy.properties = changes.properties | _ERROR_PROPERTIES
        copy.error = ("RuleActionException", changes.error)
    return copy


def _compile(subscription: str, rule: Rule) -> _Compiled:
    try:
        condition, statements = compile_filter(rule.filter), compile_action(rule.action)
    except InvalidArgument as error:
        # A stored rule that this release refuses must not stop the topic's other subscriptions.
        condition, statements = e.Failure(str(error)), ()
    return _Compiled(subscription, rule.name, _folded(condition), statements)


def _folded(condition: e.Condition) -> e.Condition:
    """`ALWAYS` or `NEVER` for a filter such as `1=1`, which reads nothing of the message."""
    if any(isinstance(n, e.Source | e.ComputedProperty | e.NewId) for n in e.walk(condition)):
        return condition
    try:
        return e.ALWAYS if condition.evaluate(Context(Facts(), _no_id)) is True else e.NEVER
    except EvaluationError:
        return condition


def _no_id() -> UUID:
    raise AssertionError("a constant filter draws no id")
