"""A subscription's rules as they are stored, and their checking and compilation.

Events and snapshots hold these structs, so their tags and field names must never change.
"""

import base64
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any, Literal, Self
from uuid import UUID

import msgspec
from msgspec import Struct

from queue_runtime._model import limits, validation
from queue_runtime._model.filters import expressions as e
from queue_runtime._model.filters import policies, sql
from queue_runtime._model.filters.actions import Statement
from queue_runtime._model.filters.operators import in_utc
from queue_runtime.errors import InvalidArgument

MAX_VALUES_BYTES = 64 * 1024

ValueType = Literal[
    "string", "int", "long", "boolean", "double", "dateTime", "duration", "guid", "binary", "null"
]


class Value(Struct, frozen=True, forbid_unknown_fields=True):
    """A parameter, or a property of a correlation filter, spelled as in XML Schema.

    It is kept as text because JSON would lose most of these types.
    """

    name: str
    type: ValueType
    text: str

    @classmethod
    def of(cls, name: str, value: object) -> Self:
        match value:
            case None:
                return cls(name, "null", "")
            case str():
                return cls(name, "string", str.__str__(value))
            case bool():
                return cls(name, "boolean", "true" if value else "false")
            case int():
                return cls(name, "int" if -(2**31) <= value < 2**31 else "long", str(int(value)))
            case float():
                text = repr(float(value))
                return cls(name, "double", text.replace("inf", "INF").replace("nan", "NaN"))
            case datetime():
                return cls(name, "dateTime", value.isoformat())
            case timedelta():
                return cls(name, "duration", msgspec.to_builtins(value))
            case UUID():
                return cls(name, "guid", str(value))
            case bytes():
                return cls(name, "binary", base64.b64encode(value).decode())
        raise InvalidArgument(f"{name[:60]!r} is a {type(value).__name__}, which no rule can hold")

    @property
    def value(self) -> Any:
        try:
            return _DECODERS[self.type](self.text)
        except (ValueError, KeyError, OverflowError):
            raise InvalidArgument(f"{self.name[:60]!r} is not a valid {self.type}") from None


def _integer(text: str, bits: int) -> int:
    number = int(text)
    if not -(2 ** (bits - 1)) <= number < 2 ** (bits - 1):
        raise OverflowError
    return number


_DECODERS: dict[str, Callable[[str], object]] = {
    "string": str,
    "int": lambda text: _integer(text, 32),
    "long": lambda text: _integer(text, 64),
    "boolean": lambda text: {"true": True, "1": True, "false": False, "0": False}[text.lower()],
    "double": float,
    "dateTime": lambda text: in_utc(datetime.fromisoformat(text)),
    "duration": lambda text: msgspec.convert(text, timedelta),
    "guid": UUID,
    "binary": lambda text: base64.b64decode(text, validate=True),
    "null": lambda text: None,
}


def values_of(values: Mapping[str, object]) -> tuple[Value, ...]:
    return tuple(Value.of(name, value) for name, value in values.items())


class _Stored(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class FalseFilter(_Stored, frozen=True, tag="false"):
    pass


class SqlFilter(_Stored, frozen=True, tag="sql"):
    expression: str
    parameters: tuple[Value, ...] = ()


class CorrelationFilter(_Stored, frozen=True, tag="correlation"):
    correlation_id: str | None = None
    message_id: str | None = None
    to: str | None = None
    reply_to: str | None = None
    subject: str | None = None
    session_id: str | None = None
    reply_to_session_id: str | None = None
    content_type: str | None = None
    properties: tuple[Value, ...] = ()


class PolicyFilter(_Stored, frozen=True, tag="policy"):
    policy: str
    scope: policies.Scope = "MessageAttributes"


class SqlAction(_Stored, frozen=True):
    expression: str
    parameters: tuple[Value, ...] = ()


Filter = FalseFilter | SqlFilter | CorrelationFilter | PolicyFilter


class Rule(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    name: str
    created_at: int = 0
    filter: Filter | None = None
    """None matches every message, like Azure's `TrueFilter`."""
    action: SqlAction | None = None

    @property
    def is_correlation(self) -> bool:
        """Azure limits a topic's correlation filters apart from all its other filters."""
        return isinstance(self.filter, CorrelationFilter)


def check_rule(rule: Rule) -> None:
    """Raises `InvalidArgument` for a bad filter or action. The name is the caller's to check."""
    compile_filter(rule.filter)
    compile_action(rule.action)


def compile_filter(given: Filter | None) -> e.Condition:
    match given:
        case None:
            return e.ALWAYS
        case FalseFilter():
            return e.NEVER
        case SqlFilter():
            return _compile_sql(given)
        case CorrelationFilter():
            return _compile_correlation(given)
        case PolicyFilter():
            return _compile_policy(given)


@lru_cache(maxsize=4096)
def compile_action(action: SqlAction | None) -> tuple[Statement, ...]:
    if action is None:
        return ()
    validation.utf8("a SQL action", action.expression)
    return sql.parse_action(action.expression, _decoded(action.parameters))


@lru_cache(maxsize=4096)
def _compile_sql(given: SqlFilter) -> e.Condition:
    validation.utf8("a SQL filter", given.expression)
    return sql.parse_filter(given.expression, _decoded(given.parameters))


@lru_cache(maxsize=1024)
def _compile_policy(given: PolicyFilter) -> e.Condition:
    return policies.parse_policy(given.policy, given.scope)


@lru_cache(maxsize=4096)
def _compile_correlation(given: CorrelationFilter) -> e.Condition:
    fields = {
        "CorrelationId": given.correlation_id,
        "MessageId": given.message_id,
        "To": given.to,
        "ReplyTo": given.reply_to,
        "Label": given.subject,
        "SessionId": given.session_id,
        "ReplyToSessionId": given.reply_to_session_id,
        "ContentType": given.content_type,
    }
    wanted: list[tuple[e.Source, object]] = []
    for name, text in fields.items():
        if text is not None:
            label = f"a correlation filter's {name}"
            if len(validation.utf8(label, text).decode()) > limits.MAX_LABEL_LENGTH:
                raise InvalidArgument(f"{label} is over {limits.MAX_LABEL_LENGTH:,} characters")
            wanted.append((e.SystemField(name), text))
    wanted += [(e.Property(name), value) for name, value in _decoded(given.properties).items()]
    if not wanted:
        raise InvalidArgument("a correlation filter needs at least one field or property")
    return e.And(tuple(e.one_of(source, [value]) for source, value in wanted))


def _decoded(values: tuple[Value, ...]) -> dict[str, object]:
    if len(values) > limits.MAX_PROPERTIES:
        raise InvalidArgument(f"{len(values):,} values; the limit is {limits.MAX_PROPERTIES:,}")
    size = sum(len(validation.utf8("a rule's value", each.name + each.text)) for each in values)
    if size > MAX_VALUES_BYTES:
        raise InvalidArgument(f"the values have {size:,} bytes; the limit is {MAX_VALUES_BYTES:,}")
    seen = set()
    for each in values:
        if each.name.lower() in seen:
            raise InvalidArgument(f"{each.name[:60]!r} is given twice; names ignore case")
        seen.add(each.name.lower())
    return {each.name: each.value for each in values}
