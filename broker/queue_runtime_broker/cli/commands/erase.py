"""`qrt erase`: removing one customer's data for good."""

from typing import Annotated

from queue_runtime import Client
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.cli.support import output
from queue_runtime_broker.cli.support.connection import with_client
from queue_runtime_broker.cli.support.destinations import queue_or_topic
from queue_runtime_broker.cli.support.options import Json, QueueName, Url, Yes, text


def erase(
    queue: QueueName,
    message_id: Annotated[str | None, text("--id", "ID", "The messages with this id.")] = None,
    session: Annotated[
        str | None, text("--session", "ID", "This session's messages and state.")
    ] = None,
    yes: Yes = False,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Erase a message or a session from a queue or topic, with its history's content and copies."""
    if (message_id is None) == (session is None):
        raise InvalidArgument("give either --id or --session")
    what = f"message {message_id!r}" if session is None else f"session {session!r}"
    output.confirm(f"Erase {what} from {queue}, and its copies in other queues, for good?", yes)

    async def work(client: Client) -> int:
        place = await queue_or_topic(client, queue)
        return await place.erase(message_id=message_id, session_id=session)

    count = with_client(url, work)
    erased = output.counted(count, "stored message")
    output.outcome(as_json, {"erased": count}, f"Erased {what}: {erased}, counting copies.")
