"""The parser of SNS filter policies.

An error's text is what SNS puts after `Invalid parameter: `.
"""

import ipaddress
import re
from typing import Any, Literal

import msgspec

from queue_runtime._model import validation
from queue_runtime._model.filters import expressions as e
from queue_runtime._model.filters import policy_matching as m
from queue_runtime._model.filters.operators import is_number
from queue_runtime._model.filters.patterns import Wildcard, wildcard
from queue_runtime.errors import InvalidArgument

Scope = Literal["MessageAttributes", "MessageBody"]

MAX_BYTES = 256 * 1024
MAX_KEYS = 5
MAX_COMBINATIONS = 150
MAX_NESTING = 32
MAX_STARS = 3
MAX_WILDCARD_POINTS = 100

_TEXT_OPERATORS = ("prefix", "suffix", "equals-ignore-case", "wildcard")
_OPERATORS = {*_TEXT_OPERATORS, "anything-but", "numeric", "cidr", "exists"}
_COMPARISONS = {"=": "==", "<": "<", "<=": "<=", ">": ">", ">=": ">="}
_WILDCARD_PART = re.compile(r"\\[*\\]|\*|[^*\\]+|\\")
_TOO_COMPLEX = "Filter policy is too complex"


def parse_policy(text: str, scope: Scope) -> e.Condition:
    if scope not in ("MessageAttributes", "MessageBody"):
        raise InvalidArgument(
            f"FilterPolicyScope: Invalid value [{_shown(scope)}]. "
            "Please use either MessageBody or MessageAttributes"
        )
    data = validation.utf8("FilterPolicy", text)
    if len(data) > MAX_BYTES:
        raise _refusal(f"Filter policy can not be larger than {MAX_BYTES} bytes")
    try:
        policy = msgspec.json.decode(data)
    except (ValueError, RecursionError):
        raise _refusal("failed to parse JSON.") from None
    if not isinstance(policy, dict):
        raise _refusal("Filter is not an object")
    if len(policy) > MAX_KEYS:
        raise _refusal(f"Filter policy can not have more than {MAX_KEYS} keys")
    return _Parser(scope).object(policy, (), 1)[0] if policy else e.ALWAYS


class _Parser:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.points = 0

    def object(
        self, policy: dict[str, Any], path: tuple[str, ...], nesting: int
    ) -> tuple[e.Condition, int]:
        """The condition, and the number of combinations that it counts as."""
        if nesting > MAX_NESTING:
            raise _refusal(_TOO_COMPLEX)
        if not policy:
            raise _refusal("Empty objects are not allowed")
        conditions = []
        combinations = 1
        for key, value in policy.items():
            condition: e.Condition
            if key == "$or" and is_alternatives(value):
                parsed = [self.object(each, path, nesting + 1) for each in value]
                condition = e.Or(tuple(alternative for alternative, _ in parsed))
                count = sum(each for _, each in parsed)
            elif isinstance(value, list):
                condition = self.leaf(".".join((*path, key)), value)
                count = len(value) * (len(path) + 1)
            elif not isinstance(value, dict):
                raise _refusal(f'"{_shown(key)}" must be an object or an array')
            elif self.scope == "MessageAttributes":
                raise InvalidArgument(
                    "Filter policy scope MessageAttributes does not support nested filter policy"
                )
            else:
                condition, count = self.object(value, (*path, key), nesting + 1)
            conditions.append(condition)
            combinations *= count
            if combinations > MAX_COMBINATIONS:
                raise _refusal(_TOO_COMPLEX)
        return e.And(tuple(conditions)), combinations

    def leaf(self, name: str, items: list[Any]) -> e.Condition:
        if not items:
            raise _refusal("Empty arrays are not allowed")
        if len(items) > MAX_COMBINATIONS:
            raise _refusal(_TOO_COMPLEX)
        source = m.BodyPath(name) if self.scope == "MessageBody" else m.Attribute(name)
        exact = []
        conditions: list[e.Condition] = []
        scores: list[int] = []
        for item in items:
            if isinstance(item, list):
                raise _refusal("Match value must be String, number, true, false, or null")
            if not isinstance(item, dict):
                exact.append(m.comparable(item))
                continue
            operator, operand = _only_entry(item)
            if operator == "exists" and operand is False:
                conditions.append(m.Absent(source))
            else:
                conditions.append(m.AnyValue(source, _operator(operator, operand, scores)))
        self.points += sum(scores) * len(scores)
        if self.points > MAX_WILDCARD_POINTS:
            raise _refusal(f"{_TOO_COMPLEX}: its wildcards score over {MAX_WILDCARD_POINTS} points")
        if exact:
            conditions.insert(0, e.one_of(source, exact))
        return conditions[0] if len(conditions) == 1 else e.Or(tuple(conditions))


def is_alternatives(value: object) -> bool:
    return (
        isinstance(value, list)
        and len(value) >= 2
        and all(isinstance(each, dict) and _OPERATORS.isdisjoint(each) for each in value)
    )


def _only_entry(item: dict[str, Any]) -> tuple[str, Any]:
    if not item:
        raise _refusal("Empty objects are not allowed")
    if len(item) > 1:
        raise _refusal("Only one key allowed in match expression")
    return next(iter(item.items()))


def _operator(name: str, operand: Any, scores: list[int]) -> m.Operator:
    """Adds to `scores` the points of each pattern that counts towards the wildcard limit."""
    if name in _TEXT_OPERATORS and not isinstance(operand, str):
        raise _refusal(f"{name} match pattern must be a string")
    match name:
        case "prefix":
            return m.Patterns((wildcard([operand, ""]),))
        case "suffix":
            return m.Patterns((wildcard(["", operand]),))
        case "wildcard":
            return m.Patterns((_wildcard(operand, scores),))
        case "equals-ignore-case":
            return m.EqualsIgnoreCase(operand.lower())
        case "anything-but":
            return m.AnythingBut(_excluded(operand, scores))
        case "numeric":
            return _numeric(operand)
        case "cidr":
            return _cidr(operand)
        case "exists" if operand is True:
            return m.Present()
        case "exists":
            raise _refusal("exists match pattern must be either true or false.")
    raise _refusal(f"Unrecognized match type {_shown(name)}")


def _wildcard(pattern: str, scores: list[int]) -> Wildcard:
    literals: list[list[str]] = [[]]
    for part in _WILDCARD_PART.findall(pattern):
        if part == "*":
            literals.append([])
        else:
            literals[-1].append(part[-1] if part[0] == "\\" else part)
    stars = len(literals) - 1
    if stars > MAX_STARS:
        raise _refusal(f"A wildcard pattern can not have more than {MAX_STARS} wildcards")
    scores.append(3 * stars if stars > 1 else 1)
    return wildcard(["".join(parts) for parts in literals])


def _excluded(operand: Any, scores: list[int]) -> m.Operator:
    if isinstance(operand, dict):
        name, inner = _only_entry(operand)
        if name not in ("prefix", "suffix", "wildcard"):
            raise _refusal(f"Unsupported anything-but pattern: {_shown(name)}")
        return _operator(name, inner, scores)
    if operand == []:
        raise _refusal("Empty arrays are not allowed")
    choices = operand if isinstance(operand, list) else [operand]
    if not all(isinstance(choice, str) or is_number(choice) for choice in choices):
        raise _refusal(
            "Inside anything but list, start|null|boolean is not supported."
            if isinstance(operand, list)
            else "Value of anything-but must be an array or single string/number value."
        )
    scores.append(1)
    return m.Exactly(frozenset(map(m.comparable, choices)))


def _numeric(operand: Any) -> m.Numeric:
    if not isinstance(operand, list):
        raise _refusal("Value of numeric must be an array.")
    if not operand or not isinstance(operand[0], str):
        first = operand[0] if operand else "]"
        raise _refusal(f"Invalid member in numeric match: {_shown(first)}")
    if operand[0] not in _COMPARISONS:
        raise _refusal(f"Unrecognized numeric range operator: {_shown(operand[0])}")
    bounds = [_bound(operand[:2])]
    if len(operand) > 2:
        if operand[0] not in (">", ">="):
            raise _refusal("Too many elements in numeric expression")
        if operand[2] not in ("<", "<="):
            raise _refusal(f"Bad numeric range operator: {_shown(operand[2])}")
        bounds.append(_bound(operand[2:4]))
        if bounds[0][1] >= bounds[1][1]:
            raise _refusal("Bottom must be less than top")
        if len(operand) > 4:
            raise _refusal("Too many terms in numeric range expression")
    return m.Numeric(tuple(bounds))


def _bound(pair: list[Any]) -> tuple[str, float]:
    if len(pair) < 2 or not is_number(pair[1]):
        raise _refusal(f"Value of {'equals' if pair[0] == '=' else pair[0]} must be numeric")
    return _COMPARISONS[pair[0]], m.comparable(pair[1])


def _cidr(operand: Any) -> m.Cidr:
    if not isinstance(operand, str):
        raise _refusal("cidr match pattern must be a string")
    if operand.count("/") != 1:
        raise _refusal("Malformed CIDR, one '/' required")
    address, _, bits = operand.partition("/")
    try:
        ipaddress.ip_address(address)
    except ValueError:
        raise _refusal(f"Nonstandard IP address: {_shown(address)}") from None
    if not bits.isdecimal():
        raise _refusal("Malformed CIDR, mask bits must be an integer")
    try:
        return m.Cidr(ipaddress.ip_network(operand, strict=False))
    except ValueError:
        raise _refusal("Malformed CIDR, mask bits must not exceed the address's") from None


def _shown(value: object) -> str:
    text = "a JSON array or object" if isinstance(value, list | dict) else str(value)
    return repr(text[:100])[1:-1]


def _refusal(reason: str) -> InvalidArgument:
    return InvalidArgument(f"FilterPolicy: {reason}")
