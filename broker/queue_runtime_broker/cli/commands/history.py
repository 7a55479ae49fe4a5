"""`qrt history`, `qrt log` and `qrt replay`."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import asdict, replace
from datetime import datetime
from typing import Annotated

import typer

from queue_runtime import Client
from queue_runtime._client.client import connection_of
from queue_runtime._model.history import (
    HistoryEvent,
    HistoryPage,
    HistoryProvider,
    HistoryQuery,
    ReplayQuery,
    ReplayStep,
    pages,
    replay_steps,
)
from queue_runtime.errors import ConnectionFailed, InvalidArgument, QueueError, TransientError
from queue_runtime_broker.cli.support import output
from queue_runtime_broker.cli.support.connection import with_client
from queue_runtime_broker.cli.support.options import Json, QueueName, Url, moment, text
from queue_runtime_broker.history import wording
from queue_runtime_broker.history.times import precise

_FOLLOW_SECONDS = 0.25

Since = Annotated[datetime | None, moment("--since", help="Start at this time, or this long ago.")]


def history(
    queue: QueueName,
    message_id: Annotated[
        str | None, typer.Argument(metavar="MESSAGE_ID", help="The message's id.")
    ] = None,
    session: Annotated[str | None, text("--session", "ID", "Show a session instead.")] = None,
    since: Since = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Show all that happened to one message, or in one session."""
    if message_id is None and session is None:
        raise InvalidArgument("give a MESSAGE_ID or --session; `qrt log` shows the whole queue")
    query = HistoryQuery(message_id, session, since)
    if not with_client(url, lambda client: _print_events(client, queue, query, as_json)):
        subject = f"message {message_id!r}" if session is None else f"session {session!r}"
        raise output.Failure(f"the kept history of {queue} has nothing on {subject}")


def log(
    queue: QueueName,
    since: Since = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing events as they happen.")
    ] = False,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Show all that happened in a queue, oldest first."""
    query = HistoryQuery(since=since)
    with_client(url, lambda client: _print_events(client, queue, query, as_json, follow))


async def _print_events(
    client: Client, queue: str, query: HistoryQuery, as_json: bool, follow: bool = False
) -> bool:
    """Whether there were any."""
    table = output.Table(["time", "event", "sequence", "message_id", "session", "by", "details"])
    connection, found = connection_of(client), False
    async for page in (_followed if follow else pages)(
        await connection.unsealed(), connection.full_name(queue), query
    ):
        found = found or any(event.type != "pruned" for event in page.events)
        if as_json:
            output.write(b"".join(output.encoded_json(asdict(event)) for event in page.events))
        elif page.events:
            table.print(map(_cells, page.events))
    return found


async def _followed(
    provider: HistoryProvider, queue: str, query: HistoryQuery
) -> AsyncIterator[HistoryPage]:
    """Pages without end. The cursor outlasts a restart of the broker, so no event is missed."""
    waiting = False
    while True:
        try:
            async for page in pages(provider, queue, query):
                query, waiting = replace(query, cursor=page.cursor), False
                yield page
        except TransientError as error:
            if not waiting:
                output.note(f"warning: {output.sentence(error)} Trying again.")
            waiting = True
        await asyncio.sleep(_FOLLOW_SECONDS)


def _cells(event: HistoryEvent) -> list[object]:
    subject = [event.sequence_number, event.message_id, event.session_id]
    words = [wording.actor(event), wording.particulars(event)]
    return [precise(event.time), event.type, *subject, *words]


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

    async def send(client: Client) -> int:
        connection = connection_of(client)
        target = None if to is None else connection.full_name(to)
        query = ReplayQuery(since, until, session, target, dry_run, start)
        table, count = output.Table(["sequence", "message_id", "session"]), 0
        try:
            async for step in replay_steps(
                await connection.unsealed(), connection.full_name(queue), query
            ):
                count += len(step.messages)
                if dry_run and as_json:
                    output.write(b"".join(output.encoded_json(asdict(m)) for m in step.messages))
                elif dry_run:
                    table.print(
                        [m.sequence_number, m.message_id, m.session_id] for m in step.messages
                    )
        except asyncio.CancelledError:
            if count and not dry_run:
                output.note(f"Interrupted. {_how_far(count, since, step, in_doubt=True)}")
            raise
        except QueueError as error:
            if not count or dry_run:
                raise
            # The client's own advice is in Python's terms, and has the failure as its cause.
            cause = error.__cause__ if isinstance(error.__cause__, QueueError) else error
            advice = _how_far(count, since, step, in_doubt=isinstance(error, ConnectionFailed))
            raise output.Failure(f"{output.sentence(cause)} {advice}") from error
        return count

    count = with_client(url, send)
    what = f"{output.counted(count, 'message')} to {to or queue}"
    if dry_run:
        output.note(f"Would send {what}.")
    else:
        output.outcome(as_json, {"replayed": count}, f"Sent {what}.")


def _how_far(count: int, since: datetime, last: ReplayStep, *, in_doubt: bool) -> str:
    """It spells out `--since` too: given again, `1h` would start later and leave messages out."""
    doubt = ", and perhaps one more batch" if in_doubt else ""
    return (
        f"Sent {output.counted(count, 'message')}{doubt}. Go on with --since {precise(since)} "
        f"--until {precise(last.until)} --from {last.messages[-1].sequence_number + 1}."
    )
