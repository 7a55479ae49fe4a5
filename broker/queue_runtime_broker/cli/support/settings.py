"""The options that set a queue's, topic's or subscription's settings, and how those are shown."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import asdict
from typing import Annotated, Any, TypeVar

import typer

from queue_runtime import QueueDefinition, QueueStats, TopicDefinition
from queue_runtime.errors import QueueNotFound, Unauthorized
from queue_runtime_broker import quantities
from queue_runtime_broker.cli.support.options import duration, parsed

T = TypeVar("T")

# None stands for an option that was not given, so "none" needs a value of its own.
_OFF = object()
COUNTS = ("active", "locked", "scheduled", "deferred", "dead_lettered")
_STATS_AT_ONCE = 8
_FORMATS: dict[str, Callable[[Any], str]] = {
    "lock_duration": quantities.format_duration,
    "ttl": quantities.format_duration,
    "duplicate_window": quantities.format_duration,
    "max_message_bytes": quantities.format_size,
    "max_bytes": quantities.format_size,
}


def _or_none(parse: Callable[[str], float], metavar: str, help: str) -> Any:
    def parse_or_turn_off(text: str) -> object:
        return _OFF if text.lower() == "none" else parse(text)

    return parsed(parse_or_turn_off, f"{metavar}|none", help=help)


Sessions = Annotated[
    bool, typer.Option("--sessions", help="Deliver each session in order, to one receiver.")
]
HaltSessions = Annotated[
    bool | None,
    typer.Option(
        "--halt-sessions/--no-halt-sessions",
        help="Stop a session at a dead letter, or go on with its next message (the default).",
    ),
]
LockDuration = Annotated[float | None, duration(help="How long a receive locks. Default: 30s.")]
MaxDeliveryCount = Annotated[
    int | None,
    _or_none(quantities.parse_count, "N", "Dead-letter after N failed deliveries. Default: 10."),
]
Ttl = Annotated[
    float | None, _or_none(quantities.parse_duration, "DURATION", "How long a message may wait.")
]
DeadLetterOnExpiry = Annotated[
    bool | None,
    typer.Option(
        "--dead-letter-on-expiry/--no-dead-letter-on-expiry",
        help="Keep expired messages as dead letters (the default), or drop them.",
    ),
]
DuplicateWindow = Annotated[
    float | None,
    _or_none(
        quantities.parse_duration, "DURATION", "Drop a message whose id was sent this recently."
    ),
]
MaxMessageBytes = Annotated[
    int | None, parsed(quantities.parse_size, "SIZE", help="The largest message. Default: 1MiB.")
]
MaxMessages = Annotated[
    int | None, parsed(quantities.parse_count, "N", help="The most messages. Default: 5000000.")
]
MaxBytes = Annotated[int | None, _or_none(quantities.parse_size, "SIZE", "The most bytes in all.")]


def given_settings(context: typer.Context) -> dict[str, Any]:
    return {
        setting: None if value is _OFF else value
        for setting, value in context.params.items()
        if setting in QueueDefinition.__slots__ and value is not None
    }


def shown_settings(definition: QueueDefinition | TopicDefinition) -> dict[str, Any]:
    shown = asdict(definition)
    for setting, value in shown.items():
        if value is None:
            shown[setting] = "none"
        elif setting in _FORMATS:
            shown[setting] = _FORMATS[setting](value)
    return shown


def live_messages(stats: QueueStats) -> int:
    return stats.active + stats.scheduled + (stats.locked or 0) + (stats.deferred or 0)


async def read_each(names: Iterable[str], read: Callable[[str], Awaitable[T]]) -> list[T | None]:
    """Read a few at a time. None stands for one that is gone, or that the key may not read."""
    slots = asyncio.Semaphore(_STATS_AT_ONCE)

    async def one(name: str) -> T | None:
        async with slots:
            try:
                return await read(name)
            except (QueueNotFound, Unauthorized):
                return None

    return await asyncio.gather(*map(one, names))
