"""One session's history. It has no index, so the log is scanned a page at a time."""

import msgspec

from queue_runtime._model.history import HistoryEvent, HistoryPage
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.records import ENTRY, Entry
from queue_runtime_broker.core.tokens import session_hash
from queue_runtime_broker.history.events import (
    FINAL_TYPES,
    DeliveryCounter,
    add_message_ids,
    history_events,
)
from queue_runtime_broker.history.log_reader import Pacer, QueueLog
from queue_runtime_broker.history.long_reads import LongReads
from queue_runtime_broker.store.protocol import LogRow

PAGE_EVENTS = 2_000
PAGE_BYTES = 16 * 1024 * 1024

_MAX_SETTLED = 10_000


class _SessionFilter:
    """Picks out a session's events by tracking which sequence numbers belong to the session."""

    def __init__(self, queue: str, session_id: str, members: set[int]) -> None:
        self._queue = queue
        self._session_id = session_id
        self._encoded_id = msgspec.json.encode(session_id)
        self._members = members
        self._settled: dict[int, None] = {}
        """Recently settled messages, since a duplicate can arrive after its original has left."""
        self._deliveries = DeliveryCounter()

    def __contains__(self, sequence: object) -> bool:
        return sequence in self._members or sequence in self._settled

    def read(self, row: LogRow, skew: int) -> list[HistoryEvent]:
        if not (self._members or self._encoded_id in row.events or b'"suppressed"' in row.events):
            return []
        events = []
        for event in history_events(row, skew, self, self._session_id, self._queue):
            event.session_id = self._session_id
            self._deliveries.count(event)
            events.append(event)
            if (sequence := event.sequence_number) is None:
                continue
            if event.type == "sent":
                self._members.add(sequence)
            elif event.type in FINAL_TYPES:
                self._members.discard(sequence)
                self._settled[sequence] = None
                if len(self._settled) > _MAX_SETTLED:
                    del self._settled[next(iter(self._settled))]
        return events


async def session_page(
    log: QueueLog, long_reads: LongReads, session_id: str, after: int
) -> HistoryPage:
    session_filter: _SessionFilter | None = long_reads.pop((log.stream, session_id, after))
    if session_filter is None:
        session_filter = await _filter_at(log, session_id, after)
    events: list[HistoryEvent] = []
    size = 0
    async for row in log.rows(after, log.head):
        events += session_filter.read(row, log.skew)
        after, size = row.position, size + len(row.events)
        if len(events) >= PAGE_EVENTS or size >= PAGE_BYTES:
            break
    await add_message_ids(log, events)
    long_reads.put((log.stream, session_id, after), session_filter)
    return HistoryPage(events, log.cursor(after), after < log.head)


async def members_of(state: QueueState, session_id: str) -> set[int]:
    """The sequence numbers of the session's messages and dead letters."""
    digest, pacer = session_hash(session_id), Pacer()
    members = set()
    for member in state.session_messages.scan(digest):
        members.add(int.from_bytes(member[len(digest) :]))
        await pacer.throttle()
    for record in state.dead.scan():
        if digest in record and (entry := Entry(*ENTRY.unpack(record))).session == digest:
            members.add(entry.sequence)
        await pacer.throttle()
    return members


async def _filter_at(log: QueueLog, session_id: str, position: int) -> _SessionFilter:
    replica = await log.replica_before(position, ("members", "dead"))
    members = await members_of(replica.state, session_id)
    session_filter = _SessionFilter(log.queue.name, session_id, members)
    async for row in log.rows(replica.head.position, position):
        session_filter.read(row, log.skew)
    return session_filter
