"""The outbox's tables, for the memory store."""

from collections import defaultdict
from collections.abc import Collection
from itertools import count
from typing import Any

from queue_runtime_broker.store.outbox import (
    OutboxCounts,
    OutboxRow,
    RefusedRow,
    choose_batch,
    share_of,
)


class MemoryOutbox:
    def __init__(self) -> None:
        self.waiting: dict[int, OutboxRow] = {}
        self.refused: dict[int, tuple[RefusedRow, OutboxRow]] = {}
        self._ids = count(1)

    def new_row(
        self, queue: str, body: bytes, message_id: str, created_at: int, **fields: Any
    ) -> OutboxRow:
        """An unchecked row with the next id, unseen until `MemoryDatabase.commit_outbox`."""
        return OutboxRow(next(self._ids), queue, body, message_id, created_at, **fields)

    def read(self, max_rows: int, max_bytes: int, held_back: Collection[str]) -> list[OutboxRow]:
        queues = defaultdict(list)
        for row_id, row in sorted(self.waiting.items()):
            if row.queue not in held_back:
                queues[row.queue].append((row_id, _size(row)))
        sizes = (pair for q in queues.values() for pair in q[: share_of(max_rows, len(queues))])
        return [self.waiting[row_id] for row_id in choose_batch(sizes, max_rows, max_bytes)]

    def refuse(self, ids: Collection[int], reason: str, now: int) -> int:
        rows = [self.waiting.pop(row_id) for row_id in self.waiting.keys() & ids]
        for row in rows:
            names = row.queue, row.message_id, row.session_id
            listed = RefusedRow(row.id, *names, _size(row), row.created_at, now, reason)
            self.refused[row.id] = listed, row
        return len(rows)

    def list_refused(self, queue: str | None, after: int, limit: int) -> list[RefusedRow]:
        rows = sorted(listed for listed, _ in self.refused.values())
        return [row for row in rows if row.id > after and queue in (None, row.queue)][:limit]

    def take_refused(self, ids: Collection[int]) -> list[OutboxRow]:
        return [self.refused.pop(row_id)[1] for row_id in self.refused.keys() & ids]

    def erase(self, queue: str, message_id: str | None, session_id: str | None) -> int:
        rows = [*self.waiting.values(), *(row for _, row in self.refused.values())]
        ids = [
            row.id
            for row in rows
            if row.queue == queue
            and (
                row.message_id == message_id
                or (session_id is not None and row.session_id == session_id)
            )
        ]
        for row_id in ids:
            self.waiting.pop(row_id, None)
            self.refused.pop(row_id, None)
        return len(ids)

    def count(self) -> dict[str, OutboxCounts]:
        times: defaultdict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for row in self.waiting.values():
            times[row.queue][0].append(row.created_at)
        for _, row in self.refused.values():
            times[row.queue][1].append(row.created_at)
        return {
            queue: OutboxCounts(
                len(waiting), min(waiting, default=None), len(refused), min(refused, default=None)
            )
            for queue, (waiting, refused) in times.items()
        }


def _size(row: OutboxRow) -> int:
    return len(row.body) + len((row.properties or "").encode())
