"""Small records that belong to the database as a whole, which all its processes share.

Each record is the last row of a reserved stream. That needs no table of its own, so it works at
every format level, and the head check makes a change safe against other processes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from queue_runtime._model.limits import MIB
from queue_runtime.errors import DataDamaged, StorageError, Throttled
from queue_runtime_broker.engine.persistence.log import check_row, row_of_json
from queue_runtime_broker.store.protocol import (
    EMPTY_HEAD,
    Append,
    Head,
    LogReader,
    LogRow,
    Store,
    Verdict,
)

T = TypeVar("T", bound=msgspec.Struct)

_ATTEMPTS = 10
_ROWS_KEPT = 50
_CATCH_UP_BYTES = 2 * MIB


class _Document(msgspec.Struct, Generic[T]):
    """The shape of every log row, so that the `qrt_events` view shows these rows too."""

    v: int
    events: list[T]


@dataclass(frozen=True)
class SharedRecord(Generic[T]):
    stream: int
    """A small number. A queue's stream id always has bit 62 set."""
    kind: type[T]
    """A struct with a literal tag."""

    async def read(self, store: Store) -> T | None:
        return (await self._latest(store))[1]

    async def update(
        self, store: Store, change: Callable[[T | None], T | None], random: Callable[[int], bytes]
    ) -> T | None:
        """Store what `change` makes of the record, and return that. It may be called again."""
        for _ in range(_ATTEMPTS):
            head, current = await self._latest(store)
            wanted = change(current)
            if wanted is None or wanted == current:
                return current
            async with store.locked([self.stream]) as transaction:
                # Others may have written while this one waited for the lock. If it started again,
                # only one of many writers would succeed in each attempt.
                if newer := await self._newer_row(transaction, head):
                    head, current = newer.head, self._decode(newer)
                    if (wanted := change(current)) is None or wanted == current:
                        return current
                encoded = msgspec.json.encode(_Document(1, [wanted]))
                row = row_of_json(self.stream, head, store.now(), random(16), encoded)
                verdict = await transaction.commit([Append(self.stream, head, row)])
            if verdict is Verdict.ACCEPTED:
                if row.position % _ROWS_KEPT == 0:
                    await store.trim_log(self.stream, row.position - _ROWS_KEPT)
                return wanted
        raise Throttled("other processes kept changing the database's settings; try again")

    async def _latest(self, store: Store) -> tuple[Head, T | None]:
        for _ in range(_ATTEMPTS):
            if (head := (await store.heads([self.stream])).get(self.stream)) is None:
                return EMPTY_HEAD, None
            rows = await store.read_log(self.stream, max(1, head.position - 1), 0)
            # If this process was paused between the reads, others may have trimmed those rows.
            place = 1 if head.position > 1 else 0
            if len(rows) > place and rows[place].head == head:
                check_row(self.stream, rows[0].head if place else EMPTY_HEAD, rows[place])
                return head, self._decode(rows[place])
        raise DataDamaged(f"the last log rows of stream {self.stream} are incomplete")

    async def _newer_row(self, reader: LogReader, head: Head) -> LogRow | None:
        """The last that one read finds. If it is not the stream's last, the commit is refused."""
        rows = await reader.read_log(self.stream, max(1, head.position), _CATCH_UP_BYTES)
        if len(rows) < 2:
            return None
        check_row(self.stream, rows[-2].head, rows[-1])
        return rows[-1]

    def _decode(self, row: LogRow) -> T:
        try:
            record: T = msgspec.json.decode(row.events, type=_Document[self.kind]).events[0]  # type: ignore[name-defined]
        except msgspec.DecodeError as error:
            raise StorageError(f"the database's settings cannot be read: {error}") from None
        return record
