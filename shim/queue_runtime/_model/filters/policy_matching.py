"""The values that an SNS filter policy sees in a message, and its operators on them."""

import ipaddress
from collections.abc import Sequence
from datetime import datetime
from typing import Any
from uuid import UUID

import msgspec
from msgspec import Struct

from queue_runtime._model.filters.expressions import Condition, Source
from queue_runtime._model.filters.facts import Context
from queue_runtime._model.filters.operators import COMPARISONS, is_number, to_text
from queue_runtime._model.filters.patterns import Wildcard

_DECIMALS = 5
_LARGEST = 10**308
_LONGEST_ADDRESS = 64


def comparable(value: Any) -> Any:
    """SNS compares numbers to five decimals."""
    if not is_number(value):
        return value
    return round(float(min(max(value, -_LARGEST), _LARGEST)), _DECIMALS)


class PolicyKey(Source, frozen=True):
    def values(self, context: Context) -> Sequence[Any]:
        if self not in context.policy_values:
            context.policy_values[self] = [comparable(value) for value in self.read(context)]
        return context.policy_values[self]

    def read(self, context: Context) -> list[Any]:
        raise NotImplementedError


class Attribute(PolicyKey, frozen=True):
    def read(self, context: Context) -> list[Any]:
        value = context.facts.properties.get(self.name, b"")
        if isinstance(value, bytes):
            return []
        if isinstance(value, UUID | datetime):
            return [to_text(value)]
        declared = context.facts.attribute_types.get(self.name, "").split(".")
        try:
            if isinstance(value, str) and declared[:2] == ["String", "Array"]:
                return _leaves(msgspec.json.decode(value), None)
            if isinstance(value, str) and declared[0] == "Number":
                return [float(value)]
        except (ValueError, RecursionError):
            pass
        return [value]


class BodyPath(PolicyKey, frozen=True):
    """The name is the keys from the top of the body, joined by dots."""

    def read(self, context: Context) -> list[Any]:
        return _leaves(context.document or {}, self.name)


def _leaves(document: Any, path: str | None) -> list[Any]:
    """The plain values at `path`, through arrays at any depth. Visits no node twice."""
    found = []
    pending = [(document, path)]
    while pending:
        node, rest = pending.pop()
        if isinstance(node, list):
            pending += [(item, rest) for item in node]
        elif not isinstance(node, dict):
            if rest is None:
                found.append(node)
        elif rest is not None:
            if rest in node:
                pending.append((node[rest], None))
            if "." in rest:
                pending += [
                    (child, rest[len(key) + 1 :])
                    for key, child in node.items()
                    if rest.startswith(key + ".")
                ]
    return found


class Operator(Struct, frozen=True):
    def accepts(self, value: Any) -> bool:
        raise NotImplementedError


class Exactly(Operator, frozen=True):
    choices: frozenset[str | float]

    def accepts(self, value: Any) -> bool:
        return not isinstance(value, bool) and value in self.choices


class Patterns(Operator, frozen=True):
    """A prefix, a suffix or wildcards."""

    patterns: tuple[Wildcard, ...]

    def accepts(self, value: Any) -> bool:
        return isinstance(value, str) and any(each.matches(value) for each in self.patterns)


class EqualsIgnoreCase(Operator, frozen=True):
    lowered: str

    def accepts(self, value: Any) -> bool:
        return isinstance(value, str) and value.lower() == self.lowered


class AnythingBut(Operator, frozen=True):
    excluded: Operator

    def accepts(self, value: Any) -> bool:
        return not self.excluded.accepts(value)


class Numeric(Operator, frozen=True):
    bounds: tuple[tuple[str, float], ...]

    def accepts(self, value: Any) -> bool:
        return is_number(value) and all(COMPARISONS[s](value, bound) for s, bound in self.bounds)


class Cidr(Operator, frozen=True):
    network: ipaddress.IPv4Network | ipaddress.IPv6Network

    def accepts(self, value: Any) -> bool:
        if not isinstance(value, str) or len(value) > _LONGEST_ADDRESS:
            return False
        try:
            return ipaddress.ip_address(value) in self.network
        except ValueError:
            return False


class Present(Operator, frozen=True):
    def accepts(self, value: Any) -> bool:
        return value is not None and value != ""


class AnyValue(Condition, frozen=True):
    source: PolicyKey
    operator: Operator

    def evaluate(self, context: Context) -> Any:
        return any(map(self.operator.accepts, self.source.values(context)))


class Absent(Condition, frozen=True):
    source: PolicyKey

    def evaluate(self, context: Context) -> Any:
        # As AWS documents, a message without attributes, or without a JSON body, never matches.
        if isinstance(self.source, Attribute):
            is_readable = bool(context.facts.properties)
        else:
            is_readable = context.document is not None
        return is_readable and not self.source.values(context)
