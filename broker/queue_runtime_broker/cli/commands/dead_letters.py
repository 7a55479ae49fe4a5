"""`qrt dlq`: a queue's dead letters."""

from operator import attrgetter
from typing import Annotated

import typer

from queue_runtime import Client
from queue_runtime_broker.cli.commands import peek
from queue_runtime_broker.cli.commands.queues import stats_for_confirmation, with_exact_name
from queue_runtime_broker.cli.support import messages, output
from queue_runtime_broker.cli.support.destinations import with_queue
from queue_runtime_broker.cli.support.options import Count, Json, QueueName, Url, Yes

app = typer.Typer(no_args_is_help=True, help="List, redrive and purge dead letters.")

_DESCRIPTION_CHARACTERS = 160
"""Enough for the start of the last failure, which ends a description."""

_COLUMNS: peek.Columns = {
    **peek.IDENTITY,
    "reason": attrgetter("dead_letter_reason"),
    "description": lambda message: messages.shortened(
        message.dead_letter_description or "-", _DESCRIPTION_CHARACTERS
    ),
    "body": messages.preview,
}


@app.command("list")
def list_dead_letters(
    queue: QueueName,
    count: Count = None,
    start: peek.Start = 0,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Show dead letters and their reasons, without locking or removing them."""

    async def look(client: Client) -> None:
        found = peek.pages(client.queue(queue).dead_letters, start, count)
        if not await peek.print_pages(found, _COLUMNS, as_json):
            output.note(f"No dead letters were found in {queue}.")

    with_queue(url, queue, look)


@app.command()
def redrive(
    queue: QueueName,
    message_ids: Annotated[
        list[str] | None, typer.Argument(metavar="MESSAGE_ID", help="Default: all.")
    ] = None,
    # A redrive needs no confirmation. The flag is accepted for scripts that always pass it.
    yes: Annotated[bool, typer.Option("--yes", "-y", hidden=True)] = False,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Move dead letters back to their queue, with their delivery counts reset."""
    count = with_queue(
        url, queue, lambda client: client.queue(queue).dead_letters.redrive(message_ids or None)
    )
    moved = output.counted(count, "dead letter")
    output.outcome(as_json, {"redriven": count}, f"Moved {moved} back to {queue}.")
    if count < len(set(message_ids or ())):
        raise output.Failure(f"not every id given is among the dead letters of {queue}")


@app.command()
def purge(queue: QueueName, yes: Yes = False, url: Url = None, as_json: Json = False) -> None:
    """Remove a queue's dead letters."""
    if not yes:
        held = output.counted(stats_for_confirmation(queue, url).dead_lettered, "dead letter")
        output.confirm(f"Remove {held} from {queue}, for good?", yes)
    count = with_exact_name(url, queue, lambda client: client.queue(queue).dead_letters.purge())
    removed = "the dead letters" if count is None else output.counted(count, "dead letter")
    output.outcome(as_json, {"purged": count}, f"Removed {removed} from {queue}.")
