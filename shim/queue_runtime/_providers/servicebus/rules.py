"""Converts between a `Rule` and the SDK's filters and actions."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from azure.servicebus.management import (
    CorrelationRuleFilter,
    FalseRuleFilter,
    SqlRuleAction,
    SqlRuleFilter,
    TrueRuleFilter,
)

from queue_runtime._model.topics import (
    CORRELATION_FIELDS,
    DEFAULT_RULE_NAME,
    CorrelationFilter,
    Filter,
    PolicyFilter,
    Rule,
    RuleValues,
    correlation_fields,
)
from queue_runtime._protocols.sqs.names import digest
from queue_runtime.errors import InvalidArgument, Unsupported

_SHORT_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,48}[A-Za-z0-9])?")
_SDK_FIELDS = {name: "label" if name == "subject" else name for name in CORRELATION_FIELDS}


def check_name(kind: str, name: str) -> None:
    if not _SHORT_NAME.fullmatch(name) and (kind, name) != ("rule", DEFAULT_RULE_NAME):
        raise InvalidArgument(
            f"{name!r} is not a Service Bus {kind} name: it has up to 50 letters, digits, "
            "'.', '-' and '_', and starts and ends with a letter or digit"
        )


def nearest_name(name: str) -> str:
    """A name that a subscription or a rule can have. A digest keeps changed ones apart."""
    if _SHORT_NAME.fullmatch(name):
        return name
    stem = re.sub("[^A-Za-z0-9]+", "-", name).strip("-")[:41]
    return f"{stem}-{digest(name)[:8]}".lstrip("-")


def settings_for(rule: Rule) -> dict[str, Any]:
    """The `filter` and `action` of the SDK's `create_rule` and `update_rule`."""
    check_name("rule", rule.name)
    action = None
    if rule.action is not None:
        action = SqlRuleAction(rule.action, _sdk_values(rule, rule.action_parameters))
    return {"filter": _sdk_filter(rule), "action": action}


def _sdk_filter(rule: Rule) -> SqlRuleFilter | CorrelationRuleFilter:
    given = rule.filter
    if isinstance(given, PolicyFilter):
        raise Unsupported(f"Service Bus has no filter policies: write rule {rule.name!r} in SQL")
    if isinstance(given, bool):
        return TrueRuleFilter() if given else FalseRuleFilter()
    if isinstance(given, str):
        return SqlRuleFilter(given, _sdk_values(rule, rule.parameters))
    fields = {_SDK_FIELDS[name]: value for name, value in correlation_fields(given).items()}
    return CorrelationRuleFilter(**fields, properties=_sdk_values(rule, given.properties))


def _sdk_values(rule: Rule, values: RuleValues) -> dict[str, Any]:
    for name, value in values.items():
        # The SDK labels every negative integer as one of 32 bits.
        is_too_low = isinstance(value, int) and value < -(2**31)
        if is_too_low or not isinstance(value, str | int | float | datetime | timedelta):
            raise Unsupported(
                f"Service Bus cannot hold the value of {name!r} in rule {rule.name!r}: give text, "
                "a boolean, a float, an integer from -2**31, a time or a duration"
            )
    return dict(values)


def rule_of(description: Any) -> Rule:
    given, action = description.filter, description.action
    return Rule(
        description.name,
        _filter_of(given),
        action=action.sql_expression if action else None,
        parameters=_values_of(getattr(given, "parameters", None)),
        action_parameters=_values_of(action.parameters if action else None),
    )


def _filter_of(given: Any) -> Filter:
    if isinstance(given, TrueRuleFilter | FalseRuleFilter):
        return isinstance(given, TrueRuleFilter)
    if isinstance(given, SqlRuleFilter):
        return given.sql_expression or ""
    fields = {name: getattr(given, field) or None for name, field in _SDK_FIELDS.items()}
    return CorrelationFilter(**fields, properties=_values_of(given.properties))


def _values_of(values: Mapping[str, Any] | None) -> RuleValues:
    return {name: _value_of(value) for name, value in (values or {}).items()}


def _value_of(value: Any) -> Any:
    if isinstance(value, datetime) and value.tzinfo is None:
        return value.replace(tzinfo=UTC)
    return "" if value is None else value  # The SDK reads empty text as None.
