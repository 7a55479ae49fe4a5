"""`qrt peek`, and the listing that `qrt dlq list` shares with it."""

from collections.abc import AsyncIterator, Callable, Mapping
from operator import attrgetter
from typing import Annotated

import typer

from queue_runtime import Client, ReceivedMessage, Receiver, Topic
from queue_runtime_broker.cli.support import messages, output
from queue_runtime_broker.cli.support.connection import with_client
from queue_runtime_broker.cli.support.destinations import queue_or_topic
from queue_runtime_broker.cli.support.options import Json, QueueName, Url, text

PAGE = 250

Columns = Mapping[str, Callable[[ReceivedMessage], object]]
Start = Annotated[
    int, typer.Option("--from", min=0, metavar="N", help="Start at this sequence number.")
]

IDENTITY: Columns = {
    "sequence": attrgetter("sequence_number"),
    "message_id": attrgetter("message_id"),
    "session": attrgetter("session_id"),
    "enqueued": attrgetter("enqueued_at"),
    "deliveries": attrgetter("delivery_count"),
}
_COLUMNS: Columns = {**IDENTITY, "state": attrgetter("state"), "body": messages.preview}


def peek(
    queue: QueueName,
    count: Annotated[
        int, typer.Option("--count", "-n", min=1, metavar="N", help="Show at most this many.")
    ] = 10,
    everything: Annotated[bool, typer.Option("--all", help="Show every message.")] = False,
    start: Start = 0,
    session: Annotated[str | None, text("--session", "ID", "Show only this session.")] = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Show messages without locking or removing them. A topic holds only scheduled ones."""

    def in_session(message: ReceivedMessage) -> bool:
        return message.session_id == session

    async def look(client: Client) -> None:
        receiver = await queue_or_topic(client, queue)
        found = pages(
            receiver, start, None if everything else count, None if session is None else in_session
        )
        if not await print_pages(found, _COLUMNS, as_json):
            output.note(f"No messages were found in {queue}.")

    with_client(url, look)


async def pages(
    receiver: Receiver | Topic,
    start: int,
    count: int | None,
    is_wanted: Callable[[ReceivedMessage], bool] | None = None,
) -> AsyncIterator[list[ReceivedMessage]]:
    while count != 0:
        size = PAGE if count is None or is_wanted else min(PAGE, count)
        if not (page := await receiver.peek(size, start)):
            return
        start = (page[-1].sequence_number or start) + 1
        if wanted := list(filter(is_wanted, page))[:count]:
            count = None if count is None else count - len(wanted)
            yield wanted


async def print_pages(
    found: AsyncIterator[list[ReceivedMessage]], columns: Columns, as_json: bool
) -> int:
    """Print each page as it comes, and return how many messages there were."""
    table = output.Table(list(columns))
    shown = 0
    async for page in found:
        if as_json:
            output.write(messages.json_lines(page))
        else:
            table.print([cell(message) for cell in columns.values()] for message in page)
        shown += len(page)
    return shown
