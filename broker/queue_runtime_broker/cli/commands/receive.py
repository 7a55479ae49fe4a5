"""`qrt receive`."""

import sys
from contextlib import nullcontext
from typing import Annotated

import typer

from queue_runtime import Client
from queue_runtime._model.limits import MAX_WAIT_SECONDS
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.cli.support import messages, output, stdio
from queue_runtime_broker.cli.support.connection import definition_if_readable
from queue_runtime_broker.cli.support.destinations import with_queue
from queue_runtime_broker.cli.support.drain import Drain
from queue_runtime_broker.cli.support.options import (
    Count,
    Json,
    QueueName,
    Url,
    Yes,
    duration,
    text,
)
from queue_runtime_broker.cli.support.progress import progress

SCREENFUL = 100
CLOUD_WAIT_SECONDS = 2


def receive(
    queue: QueueName,
    count: Count = None,
    wait: Annotated[
        float | None,
        duration("--wait", help="Stop after this long without a message. Default: 0; clouds 2s."),
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait until stopped.")] = False,
    session: Annotated[str | None, text("--session", "ID", "Take only this session.")] = None,
    dead_letters: Annotated[
        bool, typer.Option("--dead-letters", help="Take the queue's dead letters instead.")
    ] = False,
    yes: Yes = False,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Print messages and then remove them, until the queue is empty.

    Each body is followed by a newline. On a session queue, sessions are taken in turn.
    """
    if session is not None and dead_letters:
        raise InvalidArgument("give --session or --dead-letters, not both")
    if wait is not None and follow:
        raise InvalidArgument("give --wait or --follow, not both")
    on_terminal = sys.stdout.isatty()
    if on_terminal and stdio.input_is_terminal() and count is None and session is None and not yes:
        _confirm_if_many(queue, dead_letters, url)
    plain = messages.terminal_lines if on_terminal else messages.exact_lines

    async def work(client: Client) -> int:
        shown = nullcontext(lambda done: None) if on_terminal else progress("Receiving", count)
        with shown as advance:
            drain = Drain(
                messages.json_lines if as_json else plain,
                advance,
                count=count,
                wait=MAX_WAIT_SECONDS if follow else _default_wait(client, wait),
                follow=follow,
            )
            await _drain(drain, client, queue, session, dead_letters)
        return drain.done

    done = with_queue(url, queue, work)
    if not done or not on_terminal:
        output.note(f"Received {output.counted(done, 'message')} from {queue}.")


def _confirm_if_many(queue: str, dead_letters: bool, url: str | None) -> None:
    """Ask before removing more messages than a screen holds, since the rest would be lost."""
    stats = with_queue(url, queue, lambda client: client.queue(queue).stats())
    if (waiting := stats.dead_lettered if dead_letters else stats.active) > SCREENFUL:
        output.confirm(f"Print {waiting:,} messages here and remove them from {queue}?", yes=False)


def _default_wait(client: Client, wait: float | None) -> float:
    if wait is not None:
        return wait
    # A cloud can answer a short poll with nothing while it has messages.
    return 0 if client.capabilities["exact_stats"] == "native" else CLOUD_WAIT_SECONDS


async def _drain(
    drain: Drain, client: Client, name: str, session_id: str | None, dead_letters: bool
) -> None:
    queue = client.queue(name)
    if session_id is not None:
        await drain.one_session(queue, session_id)
    elif dead_letters:
        await drain.messages(queue.dead_letters)
    elif definition := await definition_if_readable(client, name):
        await (drain.sessions(queue) if definition.sessions else drain.messages(queue))
    else:
        # Without the right to read the settings, only this error reveals a session queue.
        try:
            await drain.messages(queue)
        except InvalidArgument:
            await drain.sessions(queue)
