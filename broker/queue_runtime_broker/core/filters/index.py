"""Finds the filters that could match a message or fail on it, without evaluating them all.

A filter that requires a property to have one of some values is filed under those values. With any
other value it cannot match, but it can still fail: `n = 27` is an error when `n` is a string. So
it is also filed under its *probes*: expressions of which one fails whenever the filter does. A
probe keeps the type of a literal and not its value, so a thousand similar filters share one.

The index may offer too many filters, never too few. The caller evaluates those that it offers.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple
from uuid import UUID

from queue_runtime._model.filters import expressions as e
from queue_runtime._model.filters.facts import Context
from queue_runtime._model.filters.operators import EvaluationError, parse_guid
from queue_runtime._model.filters.policy_matching import Absent, AnyValue, Attribute

_SAMPLES: dict[type, object] = {str: "", int: 0, float: 0.0, bool: False, UUID: UUID(int=0)}

_Entry = tuple[e.Source, Hashable]


class _Group:
    """Look-ups and probes that apply to the same messages, each with its filters' positions."""

    def __init__(self) -> None:
        self.values: dict[e.Source, dict[Hashable, list[int]]] = {}
        self.probes: dict[e.Expression, list[int]] = {}

    def collect(self, context: Context, found: set[int]) -> None:
        for source, positions in self.values.items():
            for key in {_key(value) for value in source.values(context)}:
                found.update(positions.get(key, ()))
        for probe, owners in self.probes.items():
            try:
                probe.evaluate(context)
            except EvaluationError:
                found.update(owners)


class _Equality(NamedTuple):
    place: int
    """Its place among the filter's conjuncts."""
    entries: list[_Entry]
    """The conjunct is true only if the message has one of these."""


class Index:
    def __init__(self, filters: Sequence[e.Condition]) -> None:
        self._unindexed: list[int] = []
        self._always = _Group()
        self._if_present: defaultdict[str, _Group] = defaultdict(_Group)
        self._if_absent: defaultdict[e.Source, _Group] = defaultdict(_Group)

        conjuncts = [list(_conjuncts(each)) for each in filters]
        equalities = [_equalities(each) for each in conjuncts]
        shares = Counter(entry for some in equalities for one in some for entry in one.entries)
        for position, choices in enumerate(equalities):
            if choices:
                rarest = min(choices, key=lambda one: fmean(shares[entry] for entry in one.entries))
                self._add(position, conjuncts[position], rarest)
            else:
                self._unindexed.append(position)

    def candidates(self, context: Context) -> list[int]:
        """Positions in the sequence of filters, in order."""
        found = set(self._unindexed)
        self._always.collect(context, found)
        for name in self._if_present.keys() & context.spellings.keys():
            self._if_present[name].collect(context, found)
        for source, group in self._if_absent.items():
            if not source.values(context):
                group.collect(context, found)
        return sorted(found)

    def _add(self, position: int, conjuncts: list[e.Condition], equality: _Equality) -> None:
        for source, key in equality.entries:
            self._group(source).values.setdefault(source, {}).setdefault(key, []).append(position)
        sources = {source for source, _ in equality.entries}
        for place, conjunct in enumerate(conjuncts):
            for probe in _probes(conjunct):
                if isinstance(probe, e.Comparison) and _is_simple(probe):
                    groups = [self._group(probe.left)]
                elif place > equality.place:
                    # Evaluation passes an equality that does not hold only if it is unknown.
                    groups = [self._if_absent[source] for source in sources]
                else:
                    groups = [self._always]
                for group in groups:
                    group.probes.setdefault(probe, []).append(position)

    def _group(self, source: e.Expression) -> _Group:
        if isinstance(source, e.Property | Attribute):
            return self._if_present[source.name.lower()]
        return self._always


def _key(value: Hashable) -> Hashable:
    """The same for any two values that a filter could find equal."""
    if type(value) is int:
        return float(value)
    if type(value) is str:
        return parse_guid(value) or value
    return value


def _conjuncts(condition: e.Condition) -> Iterator[e.Condition]:
    if isinstance(condition, e.And):
        for operand in condition.operands:
            yield from _conjuncts(operand)
    else:
        yield condition


def _equalities(conjuncts: list[e.Condition]) -> list[_Equality]:
    # To skip a filter that draws ids would change the ids that later rules get.
    if any(isinstance(node, e.NewId) for node in e.walk(tuple(conjuncts))):
        return []
    found = (_Equality(place, _entries(each)) for place, each in enumerate(conjuncts))
    return [equality for equality in found if equality.entries]


def _entries(condition: e.Condition) -> list[_Entry]:
    """Empty unless the condition is equalities with constants, joined by OR."""
    match condition:
        case e.Comparison("==", e.Source() as source, e.Constant(value)):
            return [(source, _key(value))]
        case e.Comparison("==", e.Constant(value), e.Source() as source):
            return [(source, _key(value))]
        case e.OneOf(source, values):
            return [(source, _key(value)) for _, value in values]
        case e.In(e.Source() as source, choices):
            constants = [choice for choice in choices if isinstance(choice, e.Constant)]
            if len(constants) == len(choices):
                return [(source, _key(each.value)) for each in constants]
        case e.Or(operands) | e.And((_,) as operands):
            parts = [_entries(operand) for operand in operands]
            if all(parts):
                return [entry for part in parts for entry in part]
    return []


def _is_simple(probe: e.Comparison) -> bool:
    return isinstance(probe.left, e.Source) and isinstance(probe.right, e.Constant)


def _probes(condition: e.Condition) -> Iterator[e.Expression]:
    match condition:
        case e.And(operands) | e.Or(operands):
            for operand in operands:
                yield from _probes(operand)
        case e.Not(operand):
            yield from _probes(operand)
        case e.Comparison(symbol, other, e.Constant() as literal):
            yield e.Comparison(symbol, other, _sample(literal))
        case e.Comparison(symbol, e.Constant() as literal, other):
            # Whether a comparison fails does not depend on the order of its sides.
            yield e.Comparison(symbol, other, _sample(literal))
        case e.In(other, choices):
            for choice in choices:
                yield from _probes(e.Comparison("==", other, choice))
        case e.Like(e.Source(), pattern) if not pattern.steps_per_character:
            pass
        case e.IsNull() | e.Exists() | e.OneOf() | AnyValue() | Absent():
            pass
        case _:
            yield condition


def _sample(literal: e.Constant) -> e.Constant:
    """A constant that makes a comparison fail exactly when `literal` does."""
    if literal.kind is str and parse_guid(literal.value):
        return e.constant(str(_SAMPLES[UUID]))
    return e.constant(_SAMPLES.get(literal.kind, literal.value))
