"""One process's copy of a queue's state, and how it follows the log."""

import asyncio
import itertools
from collections.abc import Callable, Collection, Sequence

from queue_runtime_broker.core.events import Erased
from queue_runtime_broker.core.evolve import evolve
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.engine.persistence.log import check_row, events_of, steps_of
from queue_runtime_broker.store.protocol import EMPTY_HEAD, LogReader, LogRow, SnapshotInfo

READ_BYTES = 512 * 1024
_STEPS_BETWEEN_YIELDS = 1_500

_serials = itertools.count()

OnEvent = Callable[[Collection[bytes]], None]
"""Called after each event, with the keys of the sessions that it touched."""


class Diverged(Exception):
    """The log no longer has this replica's last row: it was pruned, restored or deleted."""


class Replica:
    def __init__(self, stream_id: int) -> None:
        self.stream_id = stream_id
        self.serial = next(_serials)
        """Part of the body cache's key, so that a reloaded queue never sees its former bodies."""
        self.read_ahead_trigger = 0
        self.read_ahead_subqueue = b""
        """When that message is delivered, the cache reads further ahead in this subqueue."""
        self.on_erased: Callable[[int, Sequence[int]], None] | None = None
        """Called with `serial` and sequence numbers. The cache sets it once it holds a body."""
        self.state = QueueState()
        self.head = EMPTY_HEAD
        self.time = 0
        self.log_bytes = 0
        """The size of all the history so far, bodies included."""
        self.snapshot: SnapshotInfo | None = None
        self.steps_since_snapshot = 0
        self.damaged_snapshots: list[int] = []
        self.index_goal = 0, 0
        """The log position and the sequence number up to which indexing was last asked for."""
        self.overdue_rounds = 0
        """How many rounds in a row have ended with lapsed deadlines still to apply."""

    def advance(self, row: LogRow, steps: int, bytes_stored_before: int) -> None:
        """Note that `row`, whose events are applied, is in the log."""
        self.state.commit()
        self.head, self.time = row.head, row.time
        self.log_bytes += len(row.events) + self.state.totals.bytes_stored - bytes_stored_before
        self.steps_since_snapshot += steps

    def note_erased(self, event: Erased) -> None:
        if self.on_erased is not None:
            self.on_erased(self.serial, event.sequences)

    def apply(self, row: LogRow, on_event: OnEvent | None = None) -> int:
        check_row(self.stream_id, self.head, row)
        bytes_stored, steps = self.state.totals.bytes_stored, 0
        for event in events_of(row):
            touched_sessions = evolve(self.state, event, row.time)
            if type(event) is Erased:
                self.note_erased(event)
            if on_event is not None:
                on_event(touched_sessions)
            steps += steps_of(event)
        self.advance(row, steps, bytes_stored)
        return steps

    async def catch_up(
        self, reader: LogReader, until: int | None = None, on_event: OnEvent | None = None
    ) -> int:
        """Apply the log's later rows, up to position `until`, and return how many there were."""
        start, steps = self.head.position, 0
        while True:
            rows = await reader.read_log(self.stream_id, self.head.position, READ_BYTES)
            complete = len(rows) < 1_000 and sum(len(row.events) for row in rows) < READ_BYTES // 2
            if self.head != EMPTY_HEAD:
                if not rows or rows[0].head != self.head:
                    raise Diverged
                rows = rows[1:]
            elif not rows or rows[0].position != 1:
                raise Diverged
            for row in rows:
                if until is not None and row.position > until:
                    return self.head.position - start
                steps += self.apply(row, on_event)
                if steps > _STEPS_BETWEEN_YIELDS:
                    steps = 0
                    await asyncio.sleep(0)
            if complete or not rows:
                return self.head.position - start
