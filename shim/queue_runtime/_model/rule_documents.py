"""A rule as JSON or TOML, the same in the HTTP API, the configuration file and export files."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Literal, Self

from msgspec import UNSET, Struct, UnsetType

from queue_runtime._model import properties
from queue_runtime._model.topics import (
    DEFAULT_RULE_NAME,
    CorrelationFilter,
    Filter,
    PolicyFilter,
    Rule,
    RuleValues,
    correlation_fields,
)
from queue_runtime.errors import InvalidArgument


class _Document(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Correlation(_Document, frozen=True):
    """Matches a message that has every field and property given here."""

    correlation_id: str | None = None
    message_id: str | None = None
    to: str | None = None
    reply_to: str | None = None
    subject: str | None = None
    session_id: str | None = None
    reply_to_session_id: str | None = None
    content_type: str | None = None
    properties: dict[str, Any] = {}


class Policy(_Document, frozen=True):
    """An SNS filter policy, as JSON text."""

    text: str
    scope: Literal["MessageAttributes", "MessageBody"] = "MessageAttributes"


class RuleFields(_Document, frozen=True, kw_only=True):
    """Give one of `filter`, which is SQL, true or false, `correlation` and `policy`."""

    filter: str | bool | UnsetType = UNSET
    correlation: Correlation | UnsetType = UNSET
    policy: Policy | UnsetType = UNSET
    action: str | UnsetType = UNSET
    parameters: dict[str, Any] = {}
    action_parameters: dict[str, Any] = {}

    def named(self, name: str) -> Rule:
        return Rule(
            name,
            self._filter(),
            action=None if self.action is UNSET else self.action,
            parameters=_values_from(self.parameters),
            action_parameters=_values_from(self.action_parameters),
        )

    def _filter(self) -> Filter:
        given = [each for each in (self.filter, self.correlation, self.policy) if each is not UNSET]
        match given:
            case [Correlation() as wanted]:
                values = _values_from(wanted.properties)
                return CorrelationFilter(**correlation_fields(wanted), properties=values)
            case [Policy() as policy]:
                return PolicyFilter(policy.text, policy.scope)
            case [str() | bool() as plain]:
                return plain
        raise InvalidArgument(
            "a rule needs exactly one of filter, correlation and policy; "
            "the filter true matches every message"
        )


class RuleDocument(RuleFields, frozen=True, kw_only=True):
    name: str

    @classmethod
    def of(cls, rule: Rule) -> Self:
        fields: dict[str, Any] = {}
        match given := rule.filter:
            case CorrelationFilter():
                values = _values_to_json(given.properties)
                fields["correlation"] = Correlation(**correlation_fields(given), properties=values)
            case PolicyFilter():
                fields["policy"] = Policy(given.policy, given.scope)
            case _:
                fields["filter"] = given
        return cls(
            name=rule.name,
            action=UNSET if rule.action is None else rule.action,
            parameters=_values_to_json(rule.parameters),
            action_parameters=_values_to_json(rule.action_parameters),
            **fields,
        )

    def rule(self) -> Rule:
        return self.named(self.name)


def chosen_rules(filter: str | bool | UnsetType, rules: list[Rule] | None) -> list[Rule]:
    """A subscription's rules, given as such or as the filter of its one rule."""
    if rules is None:
        return [Rule(DEFAULT_RULE_NAME, True if filter is UNSET else filter)]
    if filter is not UNSET:
        raise InvalidArgument("give filter or rules, not both")
    return rules


def _values_to_json(values: RuleValues) -> dict[str, Any]:
    return {
        name: {"type": "duration", "value": value.total_seconds()}
        if isinstance(value, timedelta)
        else properties.to_json({name: value})[name]
        for name, value in values.items()
    }


def _values_from(document: Mapping[str, Any]) -> RuleValues:
    values: dict[str, Any] = {}
    for name, value in document.items():
        match value:
            case {"type": "duration", "value": int() | float() as seconds}:
                if not abs(seconds) <= timedelta.max.days * 86_400:
                    raise InvalidArgument(f"the duration {name[:60]!r} is out of range")
                values[name] = timedelta(seconds=seconds)
            case _:
                values |= properties.relayed_from_json({name: value})
    return values
