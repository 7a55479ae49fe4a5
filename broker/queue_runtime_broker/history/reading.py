"""A queue's events, a page at a time."""

from queue_runtime._model.history import HistoryEvent, HistoryPage, HistoryQuery
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.history.events import add_message_ids, history_events, pruned_event
from queue_runtime_broker.history.log_reader import Covers, QueueLog
from queue_runtime_broker.history.long_reads import long_reads_of
from queue_runtime_broker.history.messages import MAX_SENDS, message_page
from queue_runtime_broker.history.sessions import session_page

PAGE_EVENTS = 1_000
"""A page ends with the log row that brings it to this many events."""


async def read_history(
    engine: Engine, queue: str, query: HistoryQuery, covers: Covers
) -> HistoryPage:
    log = await QueueLog.of(engine, queue, covers)
    if query.cursor is None:
        after = await log.position_before(query.since)
    else:
        (after,) = log.read_cursor(query.cursor, 1)
    if query.message_id is not None:
        sequences = await log.store.find_messages(log.stream, query.message_id, MAX_SENDS)
        return await message_page(log, sequences, after)
    if query.session_id is None:
        page = await _queue_page(log, after)
    elif not log.queue.settings.sessions:
        raise InvalidArgument(f"queue {queue!r} has no sessions")
    else:
        long_reads = long_reads_of(engine)
        async with long_reads.slot():
            page = await session_page(log, long_reads, query.session_id, after)
    if log.base and query.cursor is None and query.since is None:
        page.events.insert(0, pruned_event(log))
    return page


async def _queue_page(log: QueueLog, after: int) -> HistoryPage:
    events: list[HistoryEvent] = []
    async for row in log.rows(after, min(log.head, after + PAGE_EVENTS)):
        events += history_events(row, log.skew)
        after = row.position
        if len(events) >= PAGE_EVENTS:
            break
    await add_message_ids(log, events)
    return HistoryPage(events, log.cursor(after), after < log.head)


async def latest_events(log: QueueLog, count: int) -> list[HistoryEvent]:
    """Up to `count` events, newest first."""
    rows = [row async for row in log.rows(max(log.base, log.head - count), log.head)]
    events: list[HistoryEvent] = []
    while rows and len(events) < count:
        events += reversed(list(history_events(rows.pop(), log.skew)))
    del events[count:]
    await add_message_ids(log, events)
    return events
