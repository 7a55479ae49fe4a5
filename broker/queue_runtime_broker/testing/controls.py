"""What each control does. Its arguments are those of its HTTP route."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

from msgspec import Meta

from queue_runtime._model.limits import MAX_BATCH_BYTES, MAX_BATCH_MESSAGES, MAX_DURATION_SECONDS
from queue_runtime.errors import InvalidArgument, QueueError, QueueNotFound
from queue_runtime_broker.core.commands import Describe
from queue_runtime_broker.core.settings import milliseconds
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.engine import QueueInfo
from queue_runtime_broker.engine.names import Dialect
from queue_runtime_broker.frontends.native.shapes import Arguments, Nothing
from queue_runtime_broker.frontends.sqs.names import in_arn, in_url
from queue_runtime_broker.operations.decoding import send_command
from queue_runtime_broker.server.settings import Seed
from queue_runtime_broker.testing.decisions import Clear, ExpireLocks
from queue_runtime_broker.testing.engine import ControlledEngine
from queue_runtime_broker.testing.faults import DELIVERY_KINDS, Fault, Kind, Operation
from queue_runtime_broker.testing.handle import FAULT_ACTOR
from queue_runtime_broker.testing.sent import sent_page

_RESET_ACTOR = "reset"
_SEED_ACTOR = "seed"
# History shows old events as that much earlier, and a date cannot go back past the year 1.
_MAX_ADVANCED_YEARS = 1_000
_YEAR_MS = 365 * 86_400_000
_ONCE_BY_DEFAULT = ("disconnect", "expire_locks")
_TOPIC_ARN = re.compile(r"arn:[a-z-]+:sns:[^:]*:[^:]*:([^:]+)")
_QUEUE_URL = re.compile(r"https?://.{1,2000}")


class Advance(Arguments):
    seconds: Annotated[float, Meta(ge=0, le=MAX_DURATION_SECONDS)]


class Inject(Arguments):
    kind: Kind
    queue: str | None = None
    times: Annotated[int, Meta(ge=1)] | None = None
    operation: Operation | None = None
    seconds: Annotated[float, Meta(ge=0, le=3600)] | None = None


class ListSent(Arguments):
    queue: str
    from_sequence_number: int = 0
    everything: bool = False
    """Include seeds, injected duplicates and what was sent before the last reset."""


class Delete(Arguments):
    name: str


class Controls:
    def __init__(self, engine: ControlledEngine, seeds: Sequence[Seed]) -> None:
        self._engine = engine
        self._seeds = seeds
        self._reset_at: dict[int, int] = {}
        """Each stream's log position at the last reset."""
        self._resetting = asyncio.Lock()

    async def reset(self, _: Nothing) -> None:
        # A client that hangs up must not leave the broker half cleared.
        await asyncio.shield(self._reset())

    async def _reset(self) -> None:
        engine = self._engine
        async with self._resetting:
            engine.faults.clear()
            await self._clear_outbox()
            streams = await engine.stream_ids()
            left = list(streams)
            # Loaded queues are cleared in one commit, so no forwarded message slips between two.
            await engine.run_on(
                [name for name in left if not engine.is_loaded(name)], Describe(), ""
            )
            heads = await engine.heads(list(streams.values()))
            self._reset_at = {stream: head.position for stream, head in heads.items()}
            while left:
                replies = await engine.run_on(left, Clear(), _RESET_ACTOR)
                left = [name for name, more in replies.items() if more]
            await self.send_seeds(skip_deleted=True)

    async def _clear_outbox(self) -> None:
        """A row that a full queue held back would otherwise arrive in the next test."""
        store = self._engine.store
        while rows := await store.read_outbox(MAX_BATCH_MESSAGES, MAX_BATCH_BYTES):
            await store.refuse_outbox([row.id for row in rows], "the broker was reset")
        while refused := await store.list_refused(limit=MAX_BATCH_MESSAGES):
            await store.delete_refused([row.id for row in refused])

    async def send_seeds(self, *, skip_deleted: bool = False) -> None:
        engine, by_queue = self._engine, dict[str, list[Seed]]()
        for seed in self._seeds:
            by_queue.setdefault(seed.queue, []).append(seed)
        for name, seeds in by_queue.items():
            try:
                queue = engine.queue((await self._find(name)).name, _SEED_ACTOR)
                await queue.run(
                    send_command([each.message() for each in seeds], None, engine.now())
                )
            except QueueError as error:
                if not (skip_deleted and isinstance(error, QueueNotFound)):
                    raise type(error)(f"the seeds of {name!r} cannot be sent: {error}") from None

    async def advance(self, wanted: Advance) -> None:
        by = milliseconds(wanted.seconds)
        if self._engine.log_clock.advanced + by > _MAX_ADVANCED_YEARS * _YEAR_MS:
            raise InvalidArgument(
                f"the clock can be advanced by {_MAX_ADVANCED_YEARS:,} years in all; "
                "restart the broker"
            )
        await self._engine.advance(by)

    async def inject(self, wanted: Inject) -> None:
        engine, kind = self._engine, wanted.kind
        if wanted.seconds is not None and kind != "latency":
            raise InvalidArgument(f"seconds is for latency, and not for {kind}")
        if kind in DELIVERY_KINDS and wanted.operation not in (None, "receive"):
            raise InvalidArgument(f"{kind} acts on deliveries, so leave out the operation")
        queue = None if wanted.queue is None else await self._find(wanted.queue)
        if kind == "reorder" and queue and queue.settings.sessions:
            raise InvalidArgument(f"{queue.name!r} has sessions or is FIFO, so it keeps its order")
        times = wanted.times or (1 if kind in _ONCE_BY_DEFAULT else None)
        seconds = 1 if wanted.seconds is None else wanted.seconds
        fault = Fault(kind, queue.name if queue else None, wanted.operation, times, seconds)
        if kind == "expire_locks":
            await self._expire_held_locks(fault)
        if fault.times != 0:
            engine.faults.add(fault)
        if kind == "disconnect":
            engine.faults.disconnect_receivers(fault)

    async def _expire_held_locks(self, fault: Fault) -> None:
        assert fault.times is not None
        queues = list(filter(fault.covers_queue, await self._engine.stream_ids()))
        if any((await self._engine.run_on(queues, ExpireLocks(), FAULT_ACTOR)).values()):
            fault.times -= 1
            await self._engine.finish_follow_ups(queues)

    async def sent(self, wanted: ListSent) -> dict[str, Any]:
        queue, first = await self._find(wanted.queue), wanted.from_sequence_number
        if wanted.everything:
            return await sent_page(self._engine, queue, 0, first, ())
        position = self._reset_at.get(queue.stream, 0)
        return await sent_page(self._engine, queue, position, first, (_SEED_ACTOR, FAULT_ACTOR))

    async def names(self, _: Nothing) -> list[str]:
        """Every queue, topic and subscription, so that the fixture can delete those of a test."""
        return list(await self._engine.stream_ids())

    async def delete(self, wanted: Delete) -> None:
        # A subscription may have gone with its topic.
        with suppress(QueueNotFound):
            await self._engine.delete_queue(wanted.name, _RESET_ACTOR)

    async def _find(self, name: str) -> QueueInfo:
        """The queue, or else the topic, that any protocol calls by this name."""
        for spelling in _spellings(name):
            for dialect in Dialect:
                if found := await self._engine.directory.find(spelling, dialect):
                    return found
        raise QueueNotFound(f"there is no queue or topic named {name[:300]!r}")


def _spellings(name: str) -> list[str]:
    """A test that uses an AWS SDK holds a queue's URL or an ARN, which also tells the kind."""
    if topic := _TOPIC_ARN.fullmatch(name):
        return [names.with_topic_prefix(topic[1])]
    if queue := (in_url(name) if _QUEUE_URL.fullmatch(name) else in_arn(name)):
        return [queue]
    return [name, names.with_topic_prefix(name)]
