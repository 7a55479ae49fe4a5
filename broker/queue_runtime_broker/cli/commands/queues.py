"""`qrt queue`: making, inspecting and removing queues."""

from collections.abc import Awaitable, Callable
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any, TypeVar

import typer

from queue_runtime import Client, QueueDefinition, QueueStats
from queue_runtime._model.validation import message_state
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.cli.support import output
from queue_runtime_broker.cli.support.connection import with_client
from queue_runtime_broker.cli.support.destinations import with_queue
from queue_runtime_broker.cli.support.options import (
    Json,
    QueueName,
    Url,
    Yes,
    moment,
    parsed,
)
from queue_runtime_broker.cli.support.settings import (
    COUNTS,
    DeadLetterOnExpiry,
    DuplicateWindow,
    HaltSessions,
    LockDuration,
    MaxBytes,
    MaxDeliveryCount,
    MaxMessageBytes,
    MaxMessages,
    Sessions,
    Ttl,
    given_settings,
    live_messages,
    read_each,
    shown_settings,
)
from queue_runtime_broker.engine.names import needs_own_name, with_suffix

T = TypeVar("T")

app = typer.Typer(no_args_is_help=True, help="Create, change, inspect and delete queues.")


@app.command()
def create(
    context: typer.Context,
    queue: QueueName,
    sessions: Sessions = False,
    halt_sessions: HaltSessions = None,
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
    definition = QueueDefinition(queue, **given_settings(context))
    with_client(url, lambda client: client.create_queue(definition))
    output.outcome(as_json, asdict(definition), f"Queue {queue} is ready.")


@app.command()
def update(
    context: typer.Context,
    queue: QueueName,
    halt_sessions: HaltSessions = None,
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
    if not (changes := given_settings(context)):
        raise InvalidArgument("name a setting to change; `qrt queue update --help` lists them")
    definition = with_queue(url, queue, lambda client: client.change_queue(queue, **changes))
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
            ["name", "sessions", *COUNTS],
            ([q.name, q.sessions, *(getattr(s, c, None) for c in COUNTS)] for q, s in found),
        )
    else:
        output.note("There are no queues. Make one with `qrt queue create QUEUE`.")


async def _queues_with_stats(client: Client) -> list[tuple[QueueDefinition, QueueStats | None]]:
    queues = await client.list_queues()
    stats = await read_each((q.name for q in queues), lambda name: client.queue(name).stats())
    return list(zip(queues, stats, strict=True))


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

    print_queue(*with_queue(url, queue, look), as_json)


def print_queue(definition: QueueDefinition, stats: QueueStats, as_json: bool) -> None:
    if as_json:
        output.json_line(_document(definition, stats))
        return
    shown = shown_settings(definition) | {count: getattr(stats, count) for count in COUNTS}
    if definition.sessions:
        shown["session_count"] = stats.sessions
    if definition.halt_sessions:
        shown["halted_sessions"] = stats.halted_sessions
    output.fields(shown)


def _document(definition: QueueDefinition, stats: QueueStats | None) -> dict[str, Any]:
    return {**asdict(definition), "stats": stats and asdict(stats)}


@app.command()
def purge(
    queue: QueueName,
    state: Annotated[
        str | None,
        parsed(message_state, "STATE", help="Only active, locked, scheduled or deferred ones."),
    ] = None,
    yes: Yes = False,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Remove a queue's messages. Its dead letters stay."""
    if not yes:
        stats = stats_for_confirmation(queue, url)
        held = output.counted(live_messages(stats), "message")
        if state is not None:
            held = output.counted(getattr(stats, state) or 0, f"{state} message")
        output.confirm(f"Remove {held} from {queue}, for good?", yes)
    count = with_exact_name(url, queue, lambda client: client.queue(queue).purge(state))
    removed = "the messages" if count is None else output.counted(count, "message")
    output.outcome(as_json, {"purged": count}, f"Removed {removed} from {queue}.")


@app.command()
def delete(queue: QueueName, yes: Yes = False, url: Url = None, as_json: Json = False) -> None:
    """Delete a queue with its messages, dead letters and sessions."""
    if not yes:
        stats = stats_for_confirmation(queue, url)
        held = output.counted(live_messages(stats), "message")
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

    return with_queue(url, queue, checked)
