"""`qrt dlq`: a queue's dead letters."""

from functools import partial
from operator import attrgetter
from typing import Annotated, NamedTuple

import typer

from queue_runtime import Client, ReceivedMessage
from queue_runtime._model.limits import MAX_BATCH_MESSAGES
from queue_runtime_broker.cli.commands import peek
from queue_runtime_broker.cli.commands.queues import stats_for_confirmation, with_exact_name
from queue_runtime_broker.cli.support import messages, output
from queue_runtime_broker.cli.support.destinations import with_queue
from queue_runtime_broker.cli.support.options import Count, Json, QueueName, Url, Yes, text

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

Reason = Annotated[str | None, text("--reason", "REASON", "Only those with exactly this reason.")]
Session = Annotated[str | None, text("--session", "ID", "Only those of this session.")]
Ids = Annotated[list[str] | None, text("--id", "ID", "Only those with this id. Repeatable.")]


class _Selection(NamedTuple):
    """A dead letter must meet every condition that is given."""

    reason: str | None
    session: str | None
    ids: list[str] | None

    @property
    def is_everything(self) -> bool:
        return self.reason is None and self.session is None and not self.ids

    def holds(self, message: ReceivedMessage) -> bool:
        return (
            self.reason in (None, message.dead_letter_reason or "")
            and self.session in (None, message.session_id)
            and (not self.ids or message.message_id in self.ids)
        )

    async def sequence_numbers(self, client: Client, queue: str) -> list[int]:
        client.capabilities.require("selection")
        found = peek.pages(client.queue(queue).dead_letters, 0, None, self.holds)
        return [message.sequence_number or 0 async for page in found for message in page]


async def _act_on(client: Client, queue: str, numbers: list[int], *, redrive: bool) -> int:
    dead_letters = client.queue(queue).dead_letters
    act = dead_letters.redrive if redrive else dead_letters.purge
    count = 0
    for start in range(0, len(numbers), MAX_BATCH_MESSAGES):
        count += await act(sequence_numbers=numbers[start : start + MAX_BATCH_MESSAGES]) or 0
    return count


@app.command("list")
def list_dead_letters(
    queue: QueueName,
    count: Count = None,
    start: peek.Start = 0,
    reason: Reason = None,
    session: Session = None,
    ids: Ids = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Show dead letters and their reasons, without locking or removing them."""
    selection = _Selection(reason, session, ids)
    is_wanted = None if selection.is_everything else selection.holds

    async def look(client: Client) -> None:
        found = peek.pages(client.queue(queue).dead_letters, start, count, is_wanted)
        if not await peek.print_pages(found, _COLUMNS, as_json):
            output.note(f"No dead letters were found in {queue}.")

    with_queue(url, queue, look)


@app.command()
def redrive(
    queue: QueueName,
    message_ids: Annotated[
        list[str] | None, typer.Argument(metavar="MESSAGE_ID", help="Default: all.")
    ] = None,
    reason: Reason = None,
    session: Session = None,
    ids: Ids = None,
    # A redrive needs no confirmation. The flag is accepted for scripts that always pass it.
    yes: Annotated[bool, typer.Option("--yes", "-y", hidden=True)] = False,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Move dead letters back to their queue, with their delivery counts reset."""
    selection = _Selection(reason, session, [*(message_ids or ()), *(ids or ())] or None)

    async def move(client: Client) -> int:
        if reason is None and session is None:
            return await client.queue(queue).dead_letters.redrive(selection.ids)
        numbers = await selection.sequence_numbers(client, queue)
        return await _act_on(client, queue, numbers, redrive=True)

    count = with_queue(url, queue, move)
    moved = output.counted(count, "dead letter")
    output.outcome(as_json, {"redriven": count}, f"Moved {moved} back to {queue}.")
    if count < len(set(selection.ids or ())):
        raise output.Failure(f"not every id given is among the dead letters of {queue}")


@app.command()
def purge(
    queue: QueueName,
    reason: Reason = None,
    session: Session = None,
    ids: Ids = None,
    yes: Yes = False,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Remove a queue's dead letters, or the selected ones."""

    def confirm(held: int) -> None:
        output.confirm(f"Remove {output.counted(held, 'dead letter')} from {queue}, for good?", yes)

    selection = _Selection(reason, session, ids)
    if selection.is_everything:
        if not yes:
            confirm(stats_for_confirmation(queue, url).dead_lettered)
        count = with_exact_name(url, queue, lambda client: client.queue(queue).dead_letters.purge())
    else:
        # Only those that were counted are removed, and none that arrives while the user decides.
        numbers = with_exact_name(url, queue, partial(selection.sequence_numbers, queue=queue))
        if numbers:
            confirm(len(numbers))
        count = with_queue(
            url, queue, lambda client: _act_on(client, queue, numbers, redrive=False)
        )
    removed = "the dead letters" if count is None else output.counted(count, "dead letter")
    output.outcome(as_json, {"purged": count}, f"Removed {removed} from {queue}.")
