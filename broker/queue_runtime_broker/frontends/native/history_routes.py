"""The HTTP API's routes into the log."""

from datetime import datetime

from msgspec import Struct

from queue_runtime._model.history import (
    HistoryPage,
    HistoryQuery,
    PastQueue,
    ReplayQuery,
    replay_steps,
)
from queue_runtime_broker.frontends.native import shapes
from queue_runtime_broker.frontends.native.routing import QUEUE_PATH, HttpCall, route


class ReadHistory(shapes.Arguments):
    """With neither id, the events of the whole queue."""

    message_id: str | None = None
    session_id: str | None = None
    since: datetime | None = None
    cursor: str | None = None


class Moment(shapes.Arguments):
    time: datetime


class Replay(shapes.Arguments):
    """`since` and `until` bound the time of completion."""

    since: datetime
    until: datetime | None = None
    session_id: str | None = None
    to: str | None = None
    dry_run: bool = False
    from_sequence_number: int = 0


class Replayed(Struct, omit_defaults=True):
    count: int
    warning: str | None = None


@route("GET", f"{QUEUE_PATH}/history")
async def read_history(call: HttpCall, wanted: ReadHistory) -> HistoryPage:
    """Tell what happened to a message, a session or the queue."""
    query = HistoryQuery(wanted.message_id, wanted.session_id, wanted.since, wanted.cursor)
    return await call.broker.read_history(call.queue, query)


@route("GET", f"{QUEUE_PATH}/at")
async def queue_at(call: HttpCall, moment: Moment) -> PastQueue:
    """Show a queue's settings and counts as they were."""
    return await call.broker.queue_at(call.queue, moment.time)


@route("POST", f"{QUEUE_PATH}/replay")
async def replay(call: HttpCall, wanted: Replay) -> Replayed:
    """Send completed messages again, in order."""
    query = ReplayQuery(**{name: getattr(wanted, name) for name in wanted.__struct_fields__})
    count = still_encrypted = 0
    async for step in replay_steps(call.broker, call.queue, query):
        count += len(step.messages)
        still_encrypted += step.still_encrypted or 0
    if not still_encrypted:
        return Replayed(count)
    return Replayed(
        count,
        f"{still_encrypted:,} of these cannot be encrypted again, because the server has no keys. "
        "A receiver that checks freshness or nonces will dead-letter those. With the keys, "
        "redrive them by id, or replay with `qrt replay` instead.",
    )
