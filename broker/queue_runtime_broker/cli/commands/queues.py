"""`qrt queue`: making, inspecting and removing queues."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any, TypeVar

import typer

from queue_runtime import Client, QueueDefinition, QueueStats
from queue_runtime.errors import InvalidArgument, QueueNotFound, Unauthorized
from queue_runtime_broker import quantities
from queue_runtime_broker.cli.support import output
from queue_runtime_broker.cli.support.connection import with_client
from queue_runtime_broker.cli.support.options import (
    Json,
    QueueName,
    Url,
    Yes,
    duration,
    moment,
    parsed,
)
from queue_runtime_broker.engine.names import needs_own_name, with_suffix

T = TypeVar("T")

app = typer.Typer(no_args_is_help=True, help="Create, change, inspect and delete queues.")

# None stands for an option that was not given, so "none" needs a value of its own.
_OFF = object()
_COUNTS = ("active", "locked", "scheduled", "deferred", "dead_lettered")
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


def _given_settings(context: typer.Context) -> dict[str, Any]:
    return {
        setting: None if value is _OFF else value
        for setting, value in context.params.items()
        if setting in QueueDefinition.__slots__ and value is not None
    }


@app.command()
def create(
    context: typer.Context,
    queue: QueueName,
    sessions: Annotated[
        bool, typer.Option("--sessions", help="Deliver each session in order, to one receiver.")
    ] = False,
    lock_duration: LockDuration = None,
    max_delivery_count: MaxDeliveryCount = None,
    ttl: Ttl = None,
    dead_letter_on_expiry: DeadLetterOnExpiry = None,
    duplicate_window: DuplicateWindow = None,
    max_message_bytes: MaxMessageBytes = None,
    max_messages: MaxMessages = None,
    max_bytes: MaxBytes = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Create a queue. It is no error if an equal one exists."""
    definition = QueueDefinition(queue, **_given_settings(context))
    with_client(url, lambda client: client.create_queue(definition))
    output.outcome(as_json, asdict(definition), f"Queue {queue} is ready.")


@app.command()
def update(
    context: typer.Context,
    queue: QueueName,
    lock_duration: LockDuration = None,
    max_delivery_count: MaxDeliveryCount = None,
    ttl: Ttl = None,
    dead_letter_on_expiry: DeadLetterOnExpiry = None,
    duplicate_window: DuplicateWindow = None,
    max_message_bytes: MaxMessageBytes = None,
    max_messages: MaxMessages = None,
    max_bytes: MaxBytes = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Change the settings given, and keep the others."""
    if not (changes := _given_settings(context)):
        raise InvalidArgument("name a setting to change; `qrt queue update --help` lists them")
    definition = with_client(url, lambda client: client.change_queue(queue, **changes))
    output.outcome(as_json, asdict(definition), f"Updated {queue}.")


@app.command("list")
def list_queues(url: Url = None, as_json: Json = False) -> None:
    """List queues, with how many messages each holds."""
    found = with_client(url, _queues_with_stats)
    if as_json:
        for definition, stats in found:
            output.json_line(_document(definition, stats))
    elif found:
        output.table(
            ["name", "sessions", *_COUNTS],
            ([q.name, q.sessions, *(getattr(s, c, None) for c in _COUNTS)] for q, s in found),
        )
    else:
        output.note("There are no queues. Make one with `qrt queue create QUEUE`.")


async def _queues_with_stats(client: Client) -> list[tuple[QueueDefinition, QueueStats | None]]:
    slots = asyncio.Semaphore(_STATS_AT_ONCE)

    async def with_stats(queue: QueueDefinition) -> tuple[QueueDefinition, QueueStats | None]:
        async with slots:
            try:
                return queue, await client.queue(queue.name).stats()
            except (QueueNotFound, Unauthorized):
                return queue, None

    return await asyncio.gather(*map(with_stats, await client.list_queues()))


@app.command()
def show(
    queue: QueueName,
    at: Annotated[
        datetime | None, moment("--at", help="As it was at this time, or this long ago.")
    ] = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Show a queue's settings and counts."""

    async def look(client: Client) -> tuple[QueueDefinition, QueueStats]:
        if at is not None:
            past = await client.queue(queue).at(at)
            return past.definition, past.stats
        return await client.get_queue(queue), await client.queue(queue).stats()

    print_queue(*with_client(url, look), as_json)


def print_queue(definition: QueueDefinition, stats: QueueStats, as_json: bool) -> None:
    if as_json:
        output.json_line(_document(definition, stats))
        return
    shown = asdict(definition)
    for setting, value in shown.items():
        if value is None:
            shown[setting] = "none"
        elif setting in _FORMATS:
            shown[setting] = _FORMATS[setting](value)
    shown |= {count: getattr(stats, count) for count in _COUNTS}
    if definition.sessions:
        shown["session_count"] = stats.sessions
    output.fields(shown)


def _document(definition: QueueDefinition, stats: QueueStats | None) -> dict[str, Any]:
    return {**asdict(definition), "stats": stats and asdict(stats)}


@app.command()
def purge(queue: QueueName, yes: Yes = False, url: Url = None, as_json: Json = False) -> None:
    """Remove a queue's messages. Its dead letters stay."""
    if not yes:
        held = output.counted(_live_messages(stats_for_confirmation(queue, url)), "message")
        output.confirm(f"Remove {held} from {queue}, for good?", yes)
    count = with_exact_name(url, queue, lambda client: client.queue(queue).purge())
    removed = "the messages" if count is None else output.counted(count, "message")
    output.outcome(as_json, {"purged": count}, f"Removed {removed} from {queue}.")


@app.command()
def delete(queue: QueueName, yes: Yes = False, url: Url = None, as_json: Json = False) -> None:
    """Delete a queue with its messages, dead letters and sessions."""
    if not yes:
        stats = stats_for_confirmation(queue, url)
        held = output.counted(_live_messages(stats), "message")
        dead = output.counted(stats.dead_lettered, "dead letter")
        output.confirm(f"Delete {queue}, with {held} and {dead}, for good?", yes)
    with_exact_name(url, queue, lambda client: client.delete_queue(queue))
    output.outcome(as_json, {"deleted": queue}, f"Deleted {queue}.")


def stats_for_confirmation(queue: str, url: str | None) -> QueueStats:
    """Uses its own connection, so that none stays open while the user decides."""
    return with_exact_name(url, queue, lambda client: client.queue(queue).stats())


def with_exact_name(url: str | None, queue: str, work: Callable[[Client], Awaitable[T]]) -> T:
    """Like `with_client`, but refuses `orders` as an alias of `orders.fifo`.

    Destructive commands check this themselves, so that the refusal comes before the confirmation,
    and because a server of an earlier release would follow the alias.
    """

    async def checked(client: Client) -> T:
        if client.capabilities.provider == "broker":
            names = {definition.name for definition in await client.list_queues()}
            if queue not in names and with_suffix(queue) in names:
                raise needs_own_name(queue, with_suffix(queue))
        return await work(client)

    return with_client(url, checked)


def _live_messages(stats: QueueStats) -> int:
    return stats.active + stats.scheduled + (stats.locked or 0) + (stats.deferred or 0)
