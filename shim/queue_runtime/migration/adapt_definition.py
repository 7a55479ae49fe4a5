"""The nearest queue that a target can hold, and how it differs from the source's."""

from collections.abc import Iterator
from dataclasses import fields, replace
from math import inf

from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.limits import DEFAULT_QUEUE_MESSAGES
from queue_runtime._model.queue_details import QueueDetails
from queue_runtime._providers.migration import USE_STATE
from queue_runtime.migration.endpoint import MigrationEndpoint
from queue_runtime.migration.results import Finding

_TOPICS = {
    "max_message_bytes": "size limit",
    "duplicate_window": "duplicate window",
    "ttl": "retention",
}
# Lowering one of these is a loss. A lower limit on the queue's size only refuses sends.
_PROTECTIONS = (
    *_TOPICS,
    "lock_duration",
    "max_delivery_count",
    "dead_letter_on_expiry",
    "halt_sessions",
)


def with_retention(definition: QueueDefinition, details: QueueDetails) -> QueueDefinition:
    """The retention period of a queue that an SQS program made is its time to live."""
    retention = details.sqs.message_retention_period
    if retention is None or definition.ttl is not None:
        return definition
    return replace(definition, ttl=retention, dead_letter_on_expiry=False)


def nearest_definition(
    source: QueueDefinition, name: str, target: MigrationEndpoint
) -> QueueDefinition:
    capabilities = target.capabilities

    def within(value: float, limit: str) -> float:
        bounds = capabilities.limits
        return min(max(value, bounds.get(f"min_{limit}", 0)), bounds.get(f"max_{limit}", inf))

    window = source.duplicate_window and within(source.duplicate_window, "duplicate_window_seconds")
    if window and not capabilities.supports("duplicate_window"):
        window = capabilities.limits["duplicate_window_seconds"] if source.sessions else None
    definition = replace(
        source,
        name=name,
        lock_duration=within(source.lock_duration, "lock_seconds"),
        duplicate_window=window,
        halt_sessions=source.halt_sessions and capabilities.supports("halt_sessions"),
        max_message_bytes=int(within(source.max_message_bytes, "message_bytes")),
    )
    if not capabilities.supports("queue_limits"):
        definition = replace(definition, max_messages=DEFAULT_QUEUE_MESSAGES, max_bytes=None)
    return definition


def changed_settings(
    source: QueueDefinition, chosen: QueueDefinition, target: MigrationEndpoint
) -> Iterator[Finding]:
    for name in [field.name for field in fields(source)[1:]]:
        before, after = getattr(source, name), getattr(chosen, name)
        if before == after:
            continue
        unset = 0 if name == "duplicate_window" else inf
        less = (unset if after is None else after) < (unset if before is None else before)
        could_match = getattr(nearest_definition(source, chosen.name, target), name) != after
        yield Finding(
            "loss" if less and name in _PROTECTIONS else "note",
            _TOPICS.get(name, "settings"),
            f"{name} is {_shown(before)} at the source and {_shown(after)} at the target",
            _way_out(name, could_match, target),
        )


def _way_out(setting: str, could_match: bool, target: MigrationEndpoint) -> str:
    if could_match:
        return "the target queue exists, and is used as it is: change it with `qrt queue update`"
    if setting == "duplicate_window" and not target.capabilities.supports("duplicate_window"):
        return USE_STATE
    if setting == "max_message_bytes":
        return "keep larger bodies elsewhere and send a reference, or move to the broker"
    return f"{target.name} allows nothing nearer; the broker takes any setting"


def _shown(value: object) -> str:
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return f"{value:,}".removesuffix(".0")
