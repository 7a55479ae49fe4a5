"""Reads the part of one queue's log that has not been pruned."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass
from datetime import datetime

from queue_runtime.errors import DataDamaged, InvalidArgument, Throttled
from queue_runtime_broker.engine.commit.loading import no_such_queue
from queue_runtime_broker.engine.engine import Engine, QueueInfo
from queue_runtime_broker.engine.names import Dialect
from queue_runtime_broker.engine.persistence.replica import Replica
from queue_runtime_broker.engine.persistence.snapshots import read_snapshot
from queue_runtime_broker.store.protocol import LogRow, SnapshotInfo, Store
from queue_runtime_broker.times import ms_of, precise, time_of

_READ_BYTES = 256 * 1024
_SLICE_SECONDS = 0.001
_LAST_TIME = 2**63 - 1
_IDS_AT_ONCE = 1_000

Covers = Callable[[str], bool]
"""Whether the reader may know of the queue with this name."""


class Pacer:
    """Makes a long read sleep for as long as it works, so that other calls stay fast.

    Only yielding is not enough: the read would then run between any two steps of every other call.
    """

    def __init__(self) -> None:
        self._since = time.perf_counter()

    async def throttle(self) -> None:
        if time.perf_counter() - self._since > _SLICE_SECONDS:
            await asyncio.sleep(_SLICE_SECONDS)
            self._since = time.perf_counter()


@dataclass(frozen=True, slots=True)
class QueueLog:
    """A queue's log from just after position `base` to `head`, its end when this was made."""

    store: Store
    queue: QueueInfo
    base: int
    head: int
    earliest: int
    """The earliest time from which the history is complete."""
    now: int
    skew: int
    """Log time minus wall-clock time, in milliseconds. The times above are in log time."""
    engine: Engine
    covers: Covers

    @classmethod
    async def of(cls, engine: Engine, name: str, covers: Covers = lambda _: False) -> "QueueLog":
        queue = await engine.directory.find(name, Dialect.NATIVE)
        if queue is None:
            raise no_such_queue(name)
        store, stream = engine.store, queue.stream
        first = (await store.read_log(stream, 0, 1))[0]
        base, earliest = 0, first.time
        if first.position > 1:
            # While a pruning is under way, the log reaches back past its oldest snapshot.
            usable = [
                s for s in await store.list_snapshots(stream) if s.head.position >= first.position
            ]
            if not usable:
                # A deleted queue leaves only its last row.
                if (now := await engine.find_queue(queue.name)) is None or now.stream != stream:
                    raise no_such_queue(name)
                raise DataDamaged(f"queue {name!r} has no snapshot from which its log starts")
            base, earliest = usable[0].head.position, usable[0].time + 1
        head = (await store.heads([stream]))[stream].position
        clock = engine.log_clock
        await clock.refresh()
        return cls(
            store,
            queue,
            base,
            head,
            earliest,
            clock.now(stream),
            clock.skew(stream),
            engine,
            covers,
        )

    def ms_of(self, time: datetime) -> int:
        return ms_of(time) + self.skew

    def time_of(self, ms: int) -> datetime:
        return time_of(ms - self.skew)

    @property
    def stream(self) -> int:
        return self.queue.stream

    async def message_ids(self, stream: int, sequences: Collection[int]) -> dict[int, str]:
        """The ids that are still kept of these messages, in this queue's stream or another."""
        numbers = sorted(sequences)
        ids: dict[int, str] = {}
        for start in range(0, len(numbers), _IDS_AT_ONCE):
            labels = await self.store.read_labels(stream, numbers[start : start + _IDS_AT_ONCE])
            ids.update((label.number, label.message_id) for label in labels)
        return ids

    def too_early(self) -> InvalidArgument:
        return InvalidArgument(
            f"the history of queue {self.queue.name!r} does not reach back that far; "
            f"the earliest time available is {precise(self.time_of(self.earliest))}"
        )

    async def position_at(self, ms: int) -> int:
        """The position of the last row written at or before `ms`."""
        found = await self.store.position_at(self.stream, max(0, min(ms, _LAST_TIME)))
        return max(self.base, min(found or 0, self.head))

    async def position_before(self, since: datetime | None) -> int:
        """The position after which events from `since` on begin. Raises if they were pruned."""
        if since is None:
            return self.base
        if self.base and self.ms_of(since) < self.earliest:
            raise self.too_early()
        return await self.position_at(self.ms_of(since) - 1)

    def cursor(self, *numbers: int) -> str:
        return "-".join(f"{number:x}" for number in (self.stream, *numbers))

    def read_cursor(self, cursor: str, length: int) -> list[int]:
        """The numbers that were passed to `cursor`. The first is a log position."""
        try:
            stream, *numbers = (int(part, 16) for part in cursor.split("-"))
        except ValueError:
            numbers = []
        if len(numbers) != length or max(numbers) >= 2**63:
            raise InvalidArgument("the cursor is not one that this call returned")
        if stream != self.stream or numbers[0] > self.head:
            raise InvalidArgument(
                f"the cursor does not fit queue {self.queue.name!r}, "
                "which may have been deleted or restored since"
            )
        if numbers[0] < self.base:
            raise self.too_early()
        return numbers

    async def rows(self, after: int, last: int) -> AsyncIterator[LogRow]:
        """The rows that follow position `after`, up to `last`, with none left out."""
        pacer = Pacer()
        while after < last:
            rows = await self.store.read_log(self.stream, after + 1, _READ_BYTES)
            if not rows or rows[0].position != after + 1:
                raise self.pruned_during_read()
            for row in rows[: last - after]:
                if row.position != after + 1:
                    raise DataDamaged(
                        f"log row {after + 1} of queue {self.queue.name!r} is missing"
                    )
                yield row
                after = row.position
                await pacer.throttle()

    def pruned_during_read(self) -> Throttled:
        return Throttled(f"the history of queue {self.queue.name!r} was pruned during the call")

    async def replica_before(self, position: int, only: Collection[str] | None = None) -> Replica:
        """The state in the newest undamaged snapshot up to `position`, or else an empty one."""
        snapshots: list[SnapshotInfo] = await self.store.list_snapshots(self.stream)
        damage = None
        for info in reversed(snapshots):
            if self.base <= info.head.position <= position:
                try:
                    return await read_snapshot(self.store, self.stream, info, only)
                except DataDamaged as error:
                    if info in await self.store.list_snapshots(self.stream):
                        damage = error
        if self.base:
            raise damage or self.pruned_during_read()
        return Replica(self.stream)
