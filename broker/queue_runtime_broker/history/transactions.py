"""What history shows of a transaction: its parts, in the queues that the reader may know of."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from queue_runtime._model.history import HistoryEvent
from queue_runtime_broker.core.events import TransactionPart
from queue_runtime_broker.history.log_reader import QueueLog
from queue_runtime_broker.times import ms_of

MAX_PARTS = 100
MAX_MESSAGES = 20
"""How many of a part's messages are listed. Its `count` is of all of them."""


async def describe_transactions(log: QueueLog, events: Sequence[HistoryEvent]) -> None:
    """Replace each transaction's stored parts with those that the reader is shown."""
    listed: dict[str, list[tuple[int, dict[str, Any]]]] = defaultdict(list)
    for event in events:
        if event.type != "transaction":
            continue
        stored: list[TransactionPart] = event.details["parts"]
        visible = [p for p in stored if p.queue == log.queue.name or log.covers(p.queue)]
        event.details["parts"] = shown = list(map(_described, visible[:MAX_PARTS]))
        if len(shown) < len(stored):
            event.details["parts_not_shown"] = len(stored) - len(shown)
        for part in shown:
            listed[part["queue"]] += [(ms_of(event.time), each) for each in part["messages"]]
    for name, messages in listed.items():
        await _add_ids(log, name, messages)


def _described(part: TransactionPart) -> dict[str, Any]:
    return {
        "queue": part.queue,
        "action": part.action,
        "session_id": part.session,
        "count": len(part.sequences),
        "messages": [
            {"sequence_number": sequence, "message_id": None}
            for sequence in part.sequences[:MAX_MESSAGES]
        ],
    }


async def _add_ids(log: QueueLog, name: str, messages: list[tuple[int, dict[str, Any]]]) -> None:
    """`messages` come with the times of their transactions."""
    if (queue := await log.engine.find_queue(name)) is None:
        return
    # A later queue of the same name has other messages under these sequence numbers.
    created = queue.created_at - log.engine.log_clock.skew(queue.stream)
    own = [each for time, each in messages if queue.stream == log.stream or time >= created]
    ids = await log.message_ids(queue.stream, {each["sequence_number"] for each in own})
    for each in own:
        each["message_id"] = ids.get(each["sequence_number"])
