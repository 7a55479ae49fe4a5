"""A rule's filter and action as one line of text each, for people to read."""

from msgspec.structs import asdict

from queue_runtime_broker.core.filters import rules


def filter_text(rule: rules.Rule) -> str:
    match given := rule.filter:
        case None:
            return "true"
        case rules.FalseFilter():
            return "false"
        case rules.SqlFilter():
            return _sql(given)
        case rules.PolicyFilter():
            return given.policy + (" on the body" if given.scope == "MessageBody" else "")
        case rules.CorrelationFilter():
            fields = [f"{n} = {v!r}" for n, v in asdict(given).items() if isinstance(v, str)]
            return " and ".join([*fields, *map(_equation, given.properties)])


def action_text(rule: rules.Rule) -> str | None:
    return None if rule.action is None else _sql(rule.action)


def _sql(given: rules.SqlFilter | rules.SqlAction) -> str:
    values = ", ".join(map(_equation, given.parameters))
    return f"{given.expression} with {values}" if values else given.expression


def _equation(value: rules.Value) -> str:
    return f"{value.name} = {repr(value.text) if value.type == 'string' else value.text or 'null'}"
