"""`qrt history`, `qrt log` and `qrt replay`."""

import asyncio
from collections.abc import Callable
from dataclasses import asdict
from datetime import datetime
from functools import partial
from typing import Annotated

import typer

from queue_runtime import Client, HistoryEvent, Queue, ReplayStep, Topic
from queue_runtime.errors import (
    ConnectionFailed,
    InvalidArgument,
    QueueError,
    QueueNotFound,
    TransientError,
    Unauthorized,
)
from queue_runtime_broker.cli.support import messages, output
from queue_runtime_broker.cli.support.connection import controls_at, with_client, with_prefix
from queue_runtime_broker.cli.support.destinations import queue_or_topic
from queue_runtime_broker.cli.support.options import Json, QueueName, Url, moment, text
from queue_runtime_broker.history import wording
from queue_runtime_broker.times import precise

_FOLLOW_SECONDS = 0.25
_MOST_COPIES = 20
_HEADINGS = ["time", "event", "sequence", "message_id", "session", "by", "details"]

QueueOrTopic = Annotated[str, typer.Argument(metavar="NAME", help="The queue or topic.")]
Since = Annotated[datetime | None, moment("--since", help="Start at this time, or this long ago.")]


def history(
    context: typer.Context,
    queue: QueueOrTopic,
    message_id: Annotated[
        str | None, typer.Argument(metavar="MESSAGE_ID", help="The message's id.")
    ] = None,
    session: Annotated[str | None, text("--session", "ID", "Show a session instead.")] = None,
    since: Since = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Show all that happened to one message and its copies, or in one session."""
    if message_id is None and session is None:
        raise InvalidArgument("give a MESSAGE_ID or --session; `qrt log` shows the whole queue")

    async def work(client: Client) -> list[HistoryEvent]:
        source = await _source(client, queue, context)
        events = await source.history(message_id, session_id=session, since=since)
        _print_events(output.Table(_HEADINGS), events, as_json)
        if message_id is not None:
            await _print_copies(client, events, message_id, as_json)
        return events

    events = with_client(url, work)
    if all(event.type == "pruned" for event in events):
        subject = f"message {message_id!r}" if session is None else f"session {session!r}"
        raise output.Failure(f"the kept history of {queue} has nothing on {subject}")


async def _source(client: Client, name: str, context: typer.Context) -> Queue | Topic:
    """Under `qrt topic`, a name is a topic's even if a queue has it too."""
    if context.parent is not None and context.parent.info_name == "topic":
        return client.topic(name)
    return await queue_or_topic(client, name)


async def _print_copies(
    client: Client, events: list[HistoryEvent], message_id: str, as_json: bool
) -> None:
    """Go on with the message's history in each queue that a publish put a copy in."""
    publishes = [event for event in events if event.type == "published"]
    routes = [route for event in publishes for route in event.details["routes"]]
    copies = (route["queue"] for route in routes if route["sequence_number"] is not None)
    queues = list(dict.fromkeys(copies))
    for full_name in queues[:_MOST_COPIES]:
        name = full_name.removeprefix(with_prefix(""))
        try:
            found = await client.queue(name).history(message_id)
        except (QueueNotFound, Unauthorized) as error:
            output.note(f"warning: the copy in {name} cannot be followed: {error}")
            continue
        if as_json:
            for event in found:
                output.json_line(asdict(event) | {"queue": name})
        else:
            output.line()
            output.line(f"The copy in {name}:")
            _print_events(output.Table(_HEADINGS), found, as_json)
    if rest := queues[_MOST_COPIES:]:
        output.note(f"For the copies in {len(rest):,} more queues, run `qrt history QUEUE ID`.")


def log(
    context: typer.Context,
    queue: QueueOrTopic,
    since: Since = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing events as they happen.")
    ] = False,
    bodies: Annotated[
        bool, typer.Option("--bodies", help="Show the body of each send. Needs a testing server.")
    ] = False,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Show all that happened in a queue or a topic, oldest first."""
    amend = partial(_add_bodies, url, queue) if bodies else lambda events: None

    async def work(client: Client) -> None:
        await _print_log(await _source(client, queue, context), since, follow, as_json, amend)

    with_client(url, work)


def _add_bodies(url: str | None, queue: str, events: list[HistoryEvent]) -> None:
    sends = {event.sequence_number or 0: event for event in events if event.type == "sent"}
    if not sends:
        return
    for message in controls_at(url).stored(with_prefix(queue), min(sends)):
        if event := sends.pop(message.sequence_number or 0, None):
            shown = messages.document(message)
            event.details |= {key: shown[key] for key in ("body", "body_base64") if key in shown}
        if not sends:
            return


async def _print_log(
    queue: Queue | Topic,
    since: datetime | None,
    follow: bool,
    as_json: bool,
    amend: Callable[[list[HistoryEvent]], None],
) -> None:
    """The cursor stays valid across a restart of the broker, so following misses no event."""
    table, cursor, warned = output.Table(_HEADINGS), None, False
    while True:
        try:
            page = await queue.log(since=since, cursor=cursor)
            amend(page.events)
        except TransientError as error:
            if not follow:
                raise
            if not warned:
                output.note(f"warning: {output.sentence(error)} Trying again.")
            warned = True
        else:
            _print_events(table, page.events, as_json)
            cursor, warned = page.cursor, False
            if page.more:
                continue
            if not follow:
                return
        await asyncio.sleep(_FOLLOW_SECONDS)


def _print_events(table: output.Table, events: list[HistoryEvent], as_json: bool) -> None:
    if as_json:
        output.write(b"".join(output.encoded_json(asdict(event)) for event in events))
    elif events:
        table.print(row for event in events for row in _rows(event))


def _rows(event: HistoryEvent) -> list[list[object]]:
    """A publish takes a row for each subscription."""
    subject = [event.sequence_number, event.message_id, event.session_id]
    cells: list[object] = [precise(event.time), event.type, *subject, wording.actor(event)]
    is_publish = event.type == "published"
    first, *rest = wording.route_lines(event) if is_publish else [wording.particulars(event)]
    blanks: list[object] = [""] * len(cells)
    return [[*cells, first]] + [[*blanks, line] for line in rest]


def replay(
    queue: QueueName,
    since: Annotated[
        datetime, moment("--since", help="Messages completed from this time, or this long ago.")
    ],
    until: Annotated[datetime | None, moment("--until", help="And by then. Default: now.")] = None,
    session: Annotated[str | None, text("--session", "ID", "Only this session's.")] = None,
    to: Annotated[str | None, text("--to", "QUEUE", "Send them to another queue.")] = None,
    start: Annotated[
        int, typer.Option("--from", min=0, metavar="N", help="Start at this sequence number.")
    ] = 0,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the messages, and send none.")
    ] = False,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Send completed messages again, in the order in which they were first sent."""

    table, count = output.Table(["sequence", "message_id", "session"]), 0
    last: ReplayStep | None = None
    still_encrypted = 0

    def on_progress(step: ReplayStep) -> None:
        nonlocal count, last, still_encrypted
        count += len(step.messages)
        still_encrypted += step.still_encrypted or 0
        if not dry_run:
            last = step
        elif as_json:
            output.write(b"".join(output.encoded_json(asdict(m)) for m in step.messages))
        else:
            table.print([m.sequence_number, m.message_id, m.session_id] for m in step.messages)

    async def send(client: Client) -> None:
        try:
            await client.queue(queue).replay(
                since,
                until,
                session_id=session,
                to=to,
                from_sequence_number=start,
                dry_run=dry_run,
                on_progress=on_progress,
            )
        except asyncio.CancelledError:
            if last is not None:
                output.note(f"Interrupted. {_how_to_resume(count, since, last, in_doubt=True)}")
            raise
        except QueueError as error:
            if last is None:
                raise
            # The client adds advice for Python callers. The original error is its cause.
            cause = error.__cause__ if isinstance(error.__cause__, QueueError) else error
            advice = _how_to_resume(
                count, since, last, in_doubt=isinstance(error, ConnectionFailed)
            )
            raise output.Failure(f"{output.sentence(cause)} {advice}") from error

    with_client(url, send)
    what = f"{output.counted(count, 'message')} to {to or queue}"
    if dry_run:
        output.note(f"Would send {what}.")
    else:
        output.outcome(as_json, {"replayed": count}, f"Sent {what}.")
    if still_encrypted:
        output.note(
            f"warning: without QUEUE_RUNTIME_CRYPTO_KEYS, {still_encrypted:,} of them cannot be "
            "encrypted again. A receiver that checks freshness or nonces will dead-letter those; "
            "redrive them by id, with the keys."
        )


def _how_to_resume(count: int, since: datetime, last: ReplayStep, *, in_doubt: bool) -> str:
    """`--since` is given as a time, because `1h` again would start later and skip messages."""
    doubt = ", and perhaps one more batch" if in_doubt else ""
    return (
        f"Sent {output.counted(count, 'message')}{doubt}. Go on with --since {precise(since)} "
        f"--until {precise(last.until)} --from {last.messages[-1].sequence_number + 1}."
    )
