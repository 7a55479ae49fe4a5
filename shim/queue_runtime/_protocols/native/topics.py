"""Topics, subscriptions and rules as they travel. `values.py` says how such a form may change."""

from datetime import timedelta
from typing import Any, Literal, Self

from queue_runtime._model import properties
from queue_runtime._model.definitions import settings_of
from queue_runtime._model.topics import (
    CORRELATION_FIELDS,
    TOPIC_SETTINGS,
    CorrelationFilter,
    Filter,
    PolicyFilter,
    Rule,
    RuleValues,
    Subscription,
    TopicDefinition,
    correlation_fields,
    topic_settings,
)
from queue_runtime._protocols.native.values import Value, definition_from
from queue_runtime.errors import InvalidArgument, Unsupported


def topic_document(definition: TopicDefinition) -> dict[str, Any]:
    return {"name": definition.name, **topic_settings(definition)}


def refuse_unknown_topic_settings(settings: dict[str, Any]) -> None:
    if unknown := settings.keys() - TOPIC_SETTINGS:
        raise Unsupported(f"this server has no topic setting {min(unknown)[:100]!r}: upgrade it")


def topic_from(document: dict[str, Any], *, ignore_unknown: bool) -> TopicDefinition:
    settings = dict(document)
    name = settings.pop("name", None)
    if not ignore_unknown:
        refuse_unknown_topic_settings(settings)
    return TopicDefinition(name, **{key: settings[key] for key in settings.keys() & TOPIC_SETTINGS})


class _Values(Value):
    plain: dict[str, Any]
    durations: dict[str, timedelta]
    """These hold their places in `plain` with None, which keeps the order."""

    @classmethod
    def of(cls, values: RuleValues) -> Self:
        plain = {name: None if isinstance(v, timedelta) else v for name, v in values.items()}
        durations = {name: v for name, v in values.items() if isinstance(v, timedelta)}
        return cls(properties.to_msgpack(plain), durations)

    def values(self) -> RuleValues:
        try:
            return {**properties.from_msgpack(self.plain), **self.durations}
        except ValueError:
            raise InvalidArgument("a rule's value has an unknown extension type") from None


class _Correlation(Value, tag="correlation"):
    fields: dict[str, str]
    properties: _Values


class _Policy(Value, tag="policy"):
    policy: str
    scope: Literal["MessageAttributes", "MessageBody"]


_WireFilter = str | bool | _Correlation | _Policy


def _wire_filter(given: Filter) -> _WireFilter:
    if isinstance(given, CorrelationFilter):
        return _Correlation(correlation_fields(given), _Values.of(given.properties))
    return _Policy(given.policy, given.scope) if isinstance(given, PolicyFilter) else given


def _filter_from(given: _WireFilter) -> Filter:
    if isinstance(given, _Correlation):
        if unknown := given.fields.keys() - CORRELATION_FIELDS:
            raise Unsupported(f"a correlation filter has no field {min(unknown)[:100]!r} here")
        return CorrelationFilter(**given.fields, properties=given.properties.values())
    return PolicyFilter(given.policy, given.scope) if isinstance(given, _Policy) else given


class WireRule(Value):
    name: str
    filter: _WireFilter
    action: str | None
    parameters: _Values
    action_parameters: _Values

    @classmethod
    def of(cls, rule: Rule) -> Self:
        parameters = _Values.of(rule.parameters), _Values.of(rule.action_parameters)
        return cls(rule.name, _wire_filter(rule.filter), rule.action, *parameters)

    def rule(self) -> Rule:
        return Rule(
            self.name,
            _filter_from(self.filter),
            action=self.action,
            parameters=self.parameters.values(),
            action_parameters=self.action_parameters.values(),
        )


class WireSubscription(Value):
    name: str
    queue: str
    settings: dict[str, Any] | None
    rules: list[WireRule]

    @classmethod
    def of(cls, given: Subscription) -> Self:
        settings = None if given.definition is None else settings_of(given.definition)
        return cls(given.name, given.queue, settings, list(map(WireRule.of, given.rules)))

    def subscription(self) -> Subscription:
        definition = definition_from(self.settings, ignore_unknown=True) if self.settings else None
        rules = tuple(each.rule() for each in self.rules)
        return Subscription(self.name, self.queue, definition, rules)
