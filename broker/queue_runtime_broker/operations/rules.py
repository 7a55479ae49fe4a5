"""Rules, between the form that the client has and the form that the log stores."""

from collections.abc import Sequence

from queue_runtime._model import topics as public
from queue_runtime_broker.core.filters import rules as stored


def stored_rule(rule: public.Rule) -> stored.Rule:
    action = None
    if rule.action is not None:
        action = stored.SqlAction(rule.action, stored.values_of(rule.action_parameters))
    return stored.Rule(rule.name, filter=_stored_filter(rule), action=action)


def _stored_filter(rule: public.Rule) -> stored.Filter | None:
    match given := rule.filter:
        case bool():
            return None if given else stored.FalseFilter()
        case str():
            return stored.SqlFilter(given, stored.values_of(rule.parameters))
        case public.PolicyFilter():
            return stored.PolicyFilter(given.policy, given.scope)
        case public.CorrelationFilter():
            values = stored.values_of(given.properties)
            return stored.CorrelationFilter(**public.correlation_fields(given), properties=values)


def public_rule(rule: stored.Rule) -> public.Rule:
    parameters = rule.filter.parameters if isinstance(rule.filter, stored.SqlFilter) else ()
    return public.Rule(
        rule.name,
        _public_filter(rule.filter),
        action=rule.action.expression if rule.action else None,
        parameters=_values(parameters),
        action_parameters=_values(rule.action.parameters) if rule.action else {},
    )


def _public_filter(given: stored.Filter | None) -> public.Filter:
    match given:
        case None:
            return True
        case stored.FalseFilter():
            return False
        case stored.SqlFilter():
            return given.expression
        case stored.PolicyFilter():
            return public.PolicyFilter(given.policy, given.scope)
        case stored.CorrelationFilter():
            values = _values(given.properties)
            return public.CorrelationFilter(**public.correlation_fields(given), properties=values)


def _values(values: tuple[stored.Value, ...]) -> public.RuleValues:
    return {each.name: each.value for each in values}


def same_rules(these: Sequence[stored.Rule], those: Sequence[stored.Rule]) -> bool:
    def by_name(rules: Sequence[stored.Rule]) -> dict[str, public.Rule]:
        return {rule.name: public_rule(rule) for rule in rules}

    return by_name(these) == by_name(those)
