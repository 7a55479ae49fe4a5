"""Translating a rule between SQL and an SNS filter policy.

A translation selects the same messages as its original, given that each property is spelled as in
the rule and has the type that the rule compares it with. It raises `Unsupported` otherwise.
"""

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn
from uuid import UUID

from queue_runtime._model.filters import expressions as e
from queue_runtime._model.filters import policies, sql
from queue_runtime._model.filters import policy_matching as m
from queue_runtime._model.filters.facts import Context, Facts
from queue_runtime._model.filters.operators import EvaluationError, is_number
from queue_runtime._model.topics import CorrelationFilter, PolicyFilter, Rule, correlation_fields
from queue_runtime.errors import InvalidArgument, Unsupported

_LARGEST_NUMBER = 10**9
_MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_NEGATED = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}

Policy = dict[str, list[Any]]
"""One alternative: every key must match, by any element of its list."""


class _Untranslatable(Exception):
    pass


def _refuse(reason: str) -> NoReturn:
    raise _Untranslatable(reason)


def quoted(rule: Rule) -> str:
    """The rule as an error or a plan shows it."""
    match given := rule.filter:
        case PolicyFilter():
            text = given.policy
        case CorrelationFilter():
            wanted = {f"sys.{k}": v for k, v in correlation_fields(given).items()}
            text = " AND ".join(f"{k} = {v!r}" for k, v in {**wanted, **given.properties}.items())
        case _:
            text = given if isinstance(given, str) else str(given).lower()
    text = re.sub(r"\s*\n\s*", " ", text + (f"; {rule.action}" if rule.action else ""))
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:2100])
    return f"{rule.name!r} ({shown})"


# From rules to a policy


class AttributeNames(NamedTuple):
    """Which properties a policy can read."""

    pattern: re.Pattern[str]
    reserved: str
    """An attribute that never has a plain word as its value."""


def policy_for(rules: Sequence[Rule], names: AttributeNames) -> PolicyFilter | None:
    """The one policy that selects what any of `rules` does. None if that is every message."""
    by_scope: dict[policies.Scope, list[dict[str, Any]]] = {}
    for rule in rules:
        try:
            if found := _alternatives_of(rule, names):
                given = rule.filter
                scope = given.scope if isinstance(given, PolicyFilter) else "MessageAttributes"
                by_scope.setdefault(scope, []).extend(found)
        except _Untranslatable as reason:
            raise Unsupported(f"SNS cannot express the rule {quoted(rule)}: {reason}") from None
    if any({} in alternatives for alternatives in by_scope.values()):
        return None
    if len(rules) == 1 and isinstance(rules[0].filter, PolicyFilter):
        return rules[0].filter
    if not by_scope:
        return PolicyFilter(json.dumps({names.reserved: ["no-message"]}))
    try:
        return _joined(by_scope)
    except (_Untranslatable, InvalidArgument) as reason:
        listed = ", ".join(map(quoted, rules))
        raise Unsupported(f"SNS cannot express {listed} as one policy: {reason}") from None


def _joined(by_scope: dict[policies.Scope, list[dict[str, Any]]]) -> PolicyFilter:
    if len(by_scope) > 1:
        _refuse("a policy reads either the attributes or the body")
    ((scope, alternatives),) = by_scope.items()
    alternatives = _merged(alternatives)
    keys = {key for each in alternatives for key in each}
    if len(keys) > policies.MAX_KEYS:
        _refuse(f"a policy can read {policies.MAX_KEYS} properties at most")
    if len(alternatives) > 1 and not policies.is_alternatives(alternatives):
        _refuse("among alternatives, a property cannot have the name of one of SNS's operators")
    text = json.dumps(alternatives[0] if len(alternatives) == 1 else {"$or": alternatives})
    policies.parse_policy(text, scope)
    return PolicyFilter(text, scope)


def _merged(alternatives: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Alternatives that read the same single key become one."""
    merged: dict[object, dict[str, Any]] = {}
    for position, each in enumerate(alternatives):
        key, items = next(iter(each.items()), ("", None))
        if len(each) == 1 and key != "$or" and isinstance(items, list):
            merged.setdefault(key, {key: []})[key].extend(items)
        else:
            merged[position] = each
    return list(merged.values())


def _alternatives_of(rule: Rule, names: AttributeNames) -> list[Policy]:
    given = rule.filter
    if isinstance(given, PolicyFilter):
        policies.parse_policy(given.policy, given.scope)
    condition = sql.parse_filter(given, rule.parameters) if isinstance(given, str) else None
    if rule.action is not None:
        sql.parse_action(rule.action, rule.action_parameters)
        _refuse("it has no actions")
    if isinstance(given, PolicyFilter):
        return [json.loads(given.policy)]
    if isinstance(given, CorrelationFilter):
        if correlation_fields(given):
            _refuse("a policy reads only properties, so copy the field into one")
        if not given.properties:
            raise InvalidArgument("a correlation filter needs at least one field or property")
        found = [{name: [_literal(value)] for name, value in given.properties.items()}]
    else:
        found = _alternatives(condition, True) if condition else [{}] if given else []
    for name in {name for each in found for name in each}:
        if name == names.reserved or not names.pattern.fullmatch(name):
            _refuse(f"no attribute can have the name {name[:60]!r}")
    return found


def _alternatives(condition: e.Condition, outcome: bool) -> list[Policy]:
    """The cases in which `condition` has `outcome`. For an absent property it has neither."""
    if not any(isinstance(n, e.Source | e.ComputedProperty | e.NewId) for n in e.walk(condition)):
        try:
            return (
                [{}] if condition.evaluate(Context(Facts(), lambda: UUID(int=0))) is outcome else []
            )
        except EvaluationError as error:
            _refuse(str(error))
    match condition:
        case e.Not():
            return _alternatives(condition.operand, not outcome)
        case e.And() | e.Or():
            parts = [_alternatives(each, outcome) for each in condition.operands]
            if isinstance(condition, e.And) == outcome:
                return _all_of(parts)
            return _merged([each for part in parts for each in part])
        case e.Comparison(symbol, e.Constant() as left, right) if not isinstance(right, e.Constant):
            return _alternatives(e.Comparison(_MIRRORED[symbol], right, left), outcome)
        case e.Comparison(symbol, left, right):
            return [{_name(left): _compared(symbol, _constant(right), outcome)}]
        case e.In():
            values = list(map(_constant, condition.choices))
            return [{_name(condition.operand): values if outcome else _all_but(values)}]
        case e.Like():
            return [{_name(condition.operand): [_like(condition, outcome)]}]
        case e.Exists() | e.IsNull():
            _refuse(
                "its own test for a property differs for empty and binary values; "
                'to use that, give a PolicyFilter such as {"name": [{"exists": true}]}'
            )
    _refuse("a pattern must be a constant")


def _name(operand: e.Expression) -> str:
    if isinstance(operand, e.SystemField):
        _refuse(f"a policy reads only properties, so copy sys.{operand.name} into one")
    if not isinstance(operand, e.Property):
        _refuse("a policy only compares a property with constants")
    return operand.name


def _constant(operand: e.Expression) -> Any:
    if not isinstance(operand, e.Constant):
        _refuse("a policy only compares a property with constants")
    return _literal(operand.value)


def _literal(value: Any) -> Any:
    if is_number(value):
        if not (abs(value) < _LARGEST_NUMBER and m.comparable(value) == value):
            _refuse("its numbers are below a billion, and have five decimals at most")
    elif not isinstance(value, str | bool | None):
        _refuse(f"it cannot compare a {type(value).__name__}")
    return value


def _compared(symbol: str, value: Any, outcome: bool) -> list[Any]:
    symbol = symbol if outcome else _NEGATED[symbol]
    if symbol in ("==", "!="):
        return [value] if symbol == "==" else _all_but([value])
    if not is_number(value):
        _refuse("only numbers have an order")
    # Every comparison of order is false for null, so its negation is true.
    return [{"numeric": [symbol, value]}, *([] if outcome else [None])]


def _all_but(values: list[Any]) -> list[Any]:
    if all(isinstance(value, bool) for value in values):
        return [*(each for each in (True, False) if each not in values), None]
    if not all(isinstance(value, str) or is_number(value) for value in values):
        _refuse("it can exclude only strings and numbers")
    return [{"anything-but": values}]


def _like(condition: e.Like, outcome: bool) -> Any:
    (line, *more) = condition.pattern.lines
    if more or any(piece.expression for piece in line.pieces):
        _refuse("its patterns have nothing like `_` or a line break")
    texts = [piece.text for piece in line.pieces]
    if len(texts) == 1:
        return texts[0] if outcome else {"anything-but": texts}
    pattern = {"wildcard": "*".join(re.sub(r"[*\\]", r"\\\g<0>", text) for text in texts)}
    if "" in texts[1:-1]:
        _refuse("its patterns cannot have two wildcards in a row")
    if len(texts) == 2 and texts[0] and not texts[1]:
        pattern = {"prefix": texts[0]}
    elif len(texts) == 2 and texts[1] and not texts[0] and outcome:
        pattern = {"suffix": texts[1]}
    return pattern if outcome else {"anything-but": pattern}


def _all_of(parts: list[list[Policy]]) -> list[Policy]:
    found: list[Policy] = [{}]
    for part in parts:
        if len(found) * len(part) > policies.MAX_COMBINATIONS:
            _refuse(f"a policy can have {policies.MAX_COMBINATIONS} combinations at most")
        both = (_both(one, other) for one, other in itertools.product(found, part))
        found = [each for each in both if all(each.values())]
    return found


def _both(one: Policy, other: Policy) -> Policy:
    both = one | other
    for name in one.keys() & other.keys():
        pairs = itertools.product(one[name], other[name])
        both[name] = [item for pair in pairs for item in _intersection(*pair)]
    return both


def _intersection(one: Any, other: Any) -> list[Any]:
    """The elements, if any, that match just the values that both of these match."""
    for exact, test in ((one, other), (other, one)):
        if not isinstance(exact, dict):
            condition = policies.parse_policy(json.dumps({"key": [test]}), "MessageAttributes")
            context = Context(Facts({"key": exact}), lambda: UUID(int=0))
            return [exact] if condition.evaluate(context) else []
    match one, other:
        case {"anything-but": list(these)}, {"anything-but": list(those)}:
            return [{"anything-but": these + those}]
        case {"numeric": these}, {"numeric": those}:
            terms = these + those
            return _range(list(zip(terms[::2], terms[1::2], strict=True)))
    _refuse("it cannot apply both of these tests to one property")


def _range(bounds: list[tuple[str, float]]) -> list[Any]:
    low = max((b for b in bounds if ">" in b[0]), key=lambda b: (b[1], b[0] == ">"), default=None)
    high = min((b for b in bounds if "<" in b[0]), key=lambda b: (b[1], b[0] != "<"), default=None)
    if low and high and low[1] >= high[1]:
        return [low[1]] if low[1] == high[1] and (low[0], high[0]) == (">=", "<=") else []
    return [{"numeric": [*(low or ()), *(high or ())]}]


# From a policy to SQL


def as_sql(rule: Rule) -> Rule:
    """The rule with SQL in place of its policy. Any other rule stays as it is."""
    if not isinstance(given := rule.filter, PolicyFilter):
        return rule
    condition = policies.parse_policy(given.policy, given.scope)
    try:
        text = "1=1" if condition is e.ALWAYS else _sql(condition)
        sql.parse_filter(text, {})
    except (_Untranslatable, InvalidArgument) as reason:
        raise Unsupported(f"SQL cannot express the rule {quoted(rule)}: {reason}") from None
    return Rule(rule.name, text, action=rule.action, action_parameters=rule.action_parameters)


def _sql(condition: e.Condition) -> str:
    kinds: dict[str, set[type]] = {}
    text = _sql_of(condition, kinds)
    for name, compared in kinds.items():
        if len(compared) > 1:
            _refuse(f"it fails when it compares {name[:60]!r} with values of several types")
    return text


def _sql_of(condition: e.Condition, kinds: dict[str, set[type]], nested: bool = False) -> str:
    """Adds to `kinds` the types that each property is compared with."""
    if isinstance(condition, e.And | e.Or):
        several = len(condition.operands) > 1
        parts = [_sql_of(each, kinds, nested or several) for each in condition.operands]
        text = (" AND " if isinstance(condition, e.And) else " OR ").join(parts)
        return f"({text})" if nested and several else text
    if not isinstance(condition, e.OneOf | m.AnyValue):
        _refuse("its own test for a property differs for empty and binary values")
    if not isinstance(condition.source, m.Attribute):
        _refuse("it cannot read the body")
    name = f"[{condition.source.name.replace(']', ']]')}]"
    compared = kinds.setdefault(condition.source.name.lower(), set())
    if isinstance(condition, e.OneOf):
        return _sql_in(name, [value for _, value in condition.choices], compared)
    return _sql_test(name, condition.operator, compared)


def _sql_test(name: str, operator: m.Operator, compared: set[type]) -> str:
    match operator:
        case m.Exactly():
            return _sql_in(name, list(operator.choices), compared)
        case m.AnythingBut():
            return f"NOT ({_sql_test(name, operator.excluded, compared)})"
        case m.Numeric():
            compared.add(float)
            tests = [f"{name} {s.replace('==', '=')} {_sql_value(n)}" for s, n in operator.bounds]
            return tests[0] if len(tests) == 1 else f"({' AND '.join(tests)})"
        case m.Patterns((pattern,)):
            compared.add(str)
            texts = [re.sub("[%_!]", r"!\g<0>", piece.text) for piece in pattern.pieces]
            escape = " ESCAPE '!'" if any("!" in text for text in texts) else ""
            return f"{name} LIKE {_sql_value('%'.join(texts))}{escape}"
    _refuse("it has nothing like `exists`, `cidr` or `equals-ignore-case`")


def _sql_in(name: str, values: list[Any], compared: set[type]) -> str:
    compared.update(type(value) for value in values if value is not None)
    texts = sorted(map(_sql_value, values))
    return f"{name} = {texts[0]}" if len(texts) == 1 else f"{name} IN ({', '.join(texts)})"


def _sql_value(value: str | float | bool | None) -> str:
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return "NULL" if value is None else str(value).upper()
