"""Running a rule's `SET` and `REMOVE` statements on its copy of a message."""

from datetime import datetime, timedelta
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from queue_runtime._model import limits
from queue_runtime._model.filters.expressions import UNKNOWN, Expression, Source, SystemField
from queue_runtime._model.filters.facts import Context
from queue_runtime._model.filters.operators import EvaluationError, convert, to_text

MAX_WRITTEN_BYTES = 64 * 1024

_ID_FIELDS = {"MessageId", "SessionId", "ReplyToSessionId", "PartitionKey"}
# On Azure, a receiver sees what an action puts in these only if the sender left them unset.
_SENDER_FIELDS = {"MessageId", "CorrelationId", "To", "ReplyTo", "SessionId", "ReplyToSessionId"}


class Statement(Struct, frozen=True):
    target: Source
    value: Expression | None
    """None for `REMOVE`."""


class Changes(Struct):
    properties: dict[str, Any]
    system: dict[str, object]
    error: str | None


def run(statements: tuple[Statement, ...], rule_name: str, original: Context) -> Changes:
    """Statements that ran before a failure stay applied."""
    before = original.facts
    facts = replace(before, properties=dict(before.properties), system=dict(before.system))
    facts.properties[original.spelling("RuleName") or "RuleName"] = rule_name
    error = None
    try:
        _run(statements, Context(facts, original.new_id))
    except EvaluationError as failure:
        error = str(failure)
    # A property cannot hold a duration.
    properties = {
        name: to_text(value) if isinstance(value, timedelta) else value
        for name, value in facts.properties.items()
    }
    system = {
        name: value
        for name, value in facts.system.items()
        if value != before.system.get(name)
        and (name not in _SENDER_FIELDS or before.system.get(name) is None)
    }
    return Changes(properties, system, error)


def _run(statements: tuple[Statement, ...], context: Context) -> None:
    properties = context.facts.properties
    written = 0
    for statement in statements:
        name = statement.target.name
        is_system = isinstance(statement.target, SystemField)
        if statement.value is None:
            if is_system:
                raise EvaluationError(f"The system property '{name}' cannot be removed.")
            while (spelling := context.spelling(name)) is not None:
                del properties[spelling]
                context = Context(context.facts, context.new_id)
            continue
        value = statement.value.evaluate(context)
        if value is UNKNOWN:
            value = None
        if isinstance(value, str | bytes):
            written += len(value.encode(errors="replace") if isinstance(value, str) else value)
            if written > MAX_WRITTEN_BYTES:
                raise EvaluationError(f"An action may write {MAX_WRITTEN_BYTES:,} bytes at most.")
        if not is_system:
            name = context.spelling(name) or name
            if value is not None and properties.get(name) is not None:
                value = convert(value, type(properties[name]))
            properties[name] = value
            context.spellings.setdefault(name.lower(), name)
        elif value is not None:
            context.facts.system[name] = _field_value(name, value)


def _field_value(name: str, value: object) -> object:
    if name == "ScheduledEnqueueTimeUtc":
        return convert(value, datetime)
    if name == "TimeToLive":
        duration = convert(value, timedelta)
        if duration < timedelta(milliseconds=1):
            raise EvaluationError("TimeToLive must be at least a millisecond.")
        return duration
    text = to_text(value)
    least, most = (1, limits.MAX_ID_LENGTH) if name in _ID_FIELDS else (0, limits.MAX_LABEL_LENGTH)
    if not least <= len(text) <= most:
        raise EvaluationError(f"{name} must have {least} to {most:,} characters.")
    return text
