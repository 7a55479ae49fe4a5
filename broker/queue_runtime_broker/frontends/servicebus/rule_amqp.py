"""Rules as the SDKs' rule managers send and read them over AMQP."""

from typing import Any

from queue_runtime._protocols.amqp import values
from queue_runtime._protocols.amqp.types import Described, Int, Timestamp, ULong
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.filters.rules import (
    CorrelationFilter,
    FalseFilter,
    Filter,
    PolicyFilter,
    Rule,
    SqlAction,
    SqlFilter,
    Value,
    values_of,
)
from queue_runtime_broker.frontends.servicebus.arguments import Arguments
from queue_runtime_broker.frontends.servicebus.rules import COMPATIBILITY_LEVEL, CORRELATION_FIELDS
from queue_runtime_broker.times import ms_of

_RULE = ULong(0x137_0000_0004)
_EMPTY_ACTION = ULong(0x137_0000_0005)
_SQL_ACTION = ULong(0x137_0000_0006)
# Azure's codes for filters are one digit shorter than its others.
_SQL_FILTER = ULong(0x13_7000_0006)
_TRUE_FILTER = ULong(0x13_7000_0007)
_FALSE_FILTER = ULong(0x13_7000_0008)
_CORRELATION_FILTER = ULong(0x13_7000_0009)

_CORRELATION_KEYS = {
    field: "label" if field == "subject" else field.replace("_", "-")
    for field in CORRELATION_FIELDS.values()
}


def parse_rule(request: Arguments) -> Rule:
    given = Arguments(request.required("rule-description", dict))
    action = Arguments(given.optional("sql-rule-action", dict) or {}).optional("expression", str)
    return Rule(
        request.required("rule-name", str),
        filter=_parse_filter(given),
        action=None if action is None else SqlAction(action),
    )


def _parse_filter(given: Arguments) -> Filter:
    sql, fields = given.optional("sql-filter", dict), given.optional("correlation-filter", dict)
    if (sql is None) == (fields is None):
        raise InvalidArgument("a rule needs either a sql-filter or a correlation-filter")
    if sql is not None:
        return SqlFilter(Arguments(sql).required("expression", str))
    correlation = Arguments(fields)
    texts = {
        name: correlation.optional(key, str) or None for name, key in _CORRELATION_KEYS.items()
    }
    properties, _ = values.split_properties(correlation.optional("properties", dict) or {})
    return CorrelationFilter(**texts, properties=values_of(properties))


def described(rule: Rule) -> Described:
    action = Described(_EMPTY_ACTION, [])
    if rule.action is not None:
        action = Described(_SQL_ACTION, [rule.action.expression, Int(COMPATIBILITY_LEVEL)])
    fields = [_described_filter(rule.filter), action, rule.name, Timestamp(rule.created_at)]
    return Described(_RULE, fields)


def _described_filter(given: Filter | None) -> Described:
    match given:
        case None:
            return Described(_TRUE_FILTER, [])
        case FalseFilter():
            return Described(_FALSE_FILTER, [])
        case SqlFilter(expression=text) | PolicyFilter(policy=text):
            return Described(_SQL_FILTER, [text, Int(COMPATIBILITY_LEVEL)])
        case CorrelationFilter():
            texts = [getattr(given, field) for field in _CORRELATION_KEYS]
            properties = {each.name: _amqp_value(each) for each in given.properties}
            return Described(_CORRELATION_FILTER, [*texts, properties])


def _amqp_value(value: Value) -> Any:
    match value.type:
        case "int":
            return Int(value.value)
        case "dateTime":
            return Timestamp(ms_of(value.value))
        case "duration":
            return value.text
    return value.value
