"""One session's history. No index leads to it, so it is a scan of the log, a page at a time."""

import msgspec

from queue_runtime._model.history import HistoryEvent, HistoryPage
from queue_runtime_broker.core.state.records import ENTRY, Entry
from queue_runtime_broker.core.tokens import session_hash
from queue_runtime_broker.history.events import (
    GONE,
    DeliveryCounter,
    add_message_ids,
    history_events,
)
from queue_runtime_broker.history.log_reader import Pacer, QueueLog
from queue_runtime_broker.history.workspace import Workspace
from queue_runtime_broker.store.protocol import LogRow

PAGE_EVENTS = 2_000
PAGE_BYTES = 16 * 1024 * 1024

_SETTLED_REMEMBERED = 10_000


def as_logged(text: str) -> bytes:
    return msgspec.json.encode(text)


class _Follower:
    """Knows which sequence numbers are the session's, as events name only those."""

    def __init__(self, session_id: str, members: set[int]) -> None:
        self._session_id = session_id
        self._clue = as_logged(session_id)
        self._members = members
        self._settled: dict[int, None] = {}
        """A duplicate can come after its original has gone."""
        self._deliveries = DeliveryCounter()

    def __contains__(self, sequence: object) -> bool:
        return sequence in self._members or sequence in self._settled

    def read(self, row: LogRow, skew: int) -> list[HistoryEvent]:
        if not (self._members or self._clue in row.events or b'"suppressed"' in row.events):
            return []
        events = []
        for event in history_events(row, skew, self, self._session_id):
            event.session_id = self._session_id
            self._deliveries.count(event)
            events.append(event)
            if (sequence := event.sequence_number) is None:
                continue
            if event.type == "sent":
                self._members.add(sequence)
            elif event.type in GONE:
                self._members.discard(sequence)
                self._settled[sequence] = None
                if len(self._settled) > _SETTLED_REMEMBERED:
                    del self._settled[next(iter(self._settled))]
        return events


async def session_page(
    log: QueueLog, workspace: Workspace, session_id: str, after: int
) -> HistoryPage:
    follower: _Follower | None = workspace.take((log.stream, session_id, after))
    if follower is None:
        follower = await _follower_at(log, session_id, after)
    events: list[HistoryEvent] = []
    size = 0
    async for row in log.rows(after, log.head):
        events += follower.read(row, log.skew)
        after, size = row.position, size + len(row.events)
        if len(events) >= PAGE_EVENTS or size >= PAGE_BYTES:
            break
    await add_message_ids(log, events)
    workspace.keep((log.stream, session_id, after), follower)
    return HistoryPage(events, log.cursor(after), after < log.head)


async def _follower_at(log: QueueLog, session_id: str, position: int) -> _Follower:
    replica = await log.replica_before(position, ("members", "dead"))
    key, pacer = session_hash(session_id), Pacer()
    members = set()
    for member in replica.state.session_messages.scan(key):
        members.add(int.from_bytes(member[len(key) :]))
        await pacer.throttle()
    for record in replica.state.dead.scan():
        if key in record and (entry := Entry(*ENTRY.unpack(record))).session == key:
            members.add(entry.sequence)
        await pacer.throttle()
    follower = _Follower(session_id, members)
    async for row in log.rows(replica.head.position, position):
        follower.read(row, log.skew)
    return follower
