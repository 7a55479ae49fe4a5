"""The call of `qrt_send`, in each database's SQL and each driver's style of parameter."""

import json
from datetime import UTC, timedelta
from functools import lru_cache
from typing import Literal

from queue_runtime._model import properties
from queue_runtime._outbox.outgoing import Outgoing
from queue_runtime._support.postgres.schemas import quoted
from queue_runtime.errors import InvalidArgument, Unsupported

Placeholder = Literal["?", "%s", "${number}", ":{name}"]

_LABELS = ("message_id", "session_id", "correlation_id", "content_type", "subject", "reply_to")
_CASTS = {
    "body": "CAST({} AS bytea)",
    # As text, so that a JSON codec on the application's connection does not encode it again.
    "properties": "CAST(CAST({} AS text) AS jsonb)",
    "ttl": "CAST({} AS interval)",
    "delay": "CAST({} AS interval)",
    "scheduled_for": "CAST({} AS timestamptz)",
}


def statement(
    outgoing: Outgoing, database: str, placeholder: Placeholder
) -> tuple[str, dict[str, object]]:
    """The SQL, and its parameters in order."""
    if database not in ("postgresql", "sqlite"):
        raise Unsupported(f"the outbox needs PostgreSQL or SQLite, and this is {database}")
    values = _values(outgoing, is_sqlite=database == "sqlite")
    return _sql(database, outgoing.schema, tuple(values), placeholder), values


def _values(outgoing: Outgoing, *, is_sqlite: bool) -> dict[str, object]:
    message = outgoing.message
    values: dict[str, object] = {"queue": outgoing.queue, "body": message.body}
    for name in _LABELS:
        if (label := getattr(message, name)) is not None:
            values[name] = label
    if message.properties:
        values["properties"] = _as_json(message.properties)
    for name, seconds in (("ttl", message.ttl), ("delay", message.delay)):
        if seconds is not None:
            values[name] = seconds if is_sqlite else timedelta(seconds=seconds)
    if (due := message.scheduled_for) is not None:
        values["scheduled_for"] = due.astimezone(UTC).isoformat() if is_sqlite else due
    return values


def _as_json(given: properties.Properties) -> str:
    document = properties.to_json(given)
    for name, value in given.items():
        if isinstance(value, float):
            # As a number, PostgreSQL would turn 1e16 into an integer.
            document[name] = {"type": "float", "value": repr(value)}
        elif isinstance(value, str) and "\0" in value:
            raise InvalidArgument(
                f"property {name!r} has a NUL, which SQL text cannot hold: give it as bytes"
            )
    return json.dumps(document, ensure_ascii=False)


@lru_cache(maxsize=256)
def _sql(
    database: str, schema: str | None, names: tuple[str, ...], placeholder: Placeholder
) -> str:
    marks = {name: placeholder.format(number=n, name=name) for n, name in enumerate(names, 1)}
    qualifier = f"{quoted(schema)}." if schema else ""
    if placeholder == "%s":
        qualifier = qualifier.replace("%", "%%")
    elif placeholder == ":{name}":
        qualifier = qualifier.replace(":", r"\:")
    if database == "sqlite":
        columns, row = ", ".join(marks), ", ".join(marks.values())
        return f"INSERT INTO {qualifier}qrt_send ({columns}) VALUES ({row})"
    arguments = (
        f"{name} => {_CASTS.get(name, 'CAST({} AS text)').format(mark)}"
        for name, mark in marks.items()
    )
    return f"SELECT {qualifier}qrt_send({', '.join(arguments)})"
