"""The message counts of every queue and topic. Idle ones are included, since alerts watch them."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress

from msgspec import Struct, msgpack

from queue_runtime._model.outbox_health import OutboxHealth
from queue_runtime.errors import QueueError, QueueNotFound
from queue_runtime_broker.core.commands import Describe, Summary
from queue_runtime_broker.core.decisions.topics import ListSubscriptions
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.engine.names import is_topic
from queue_runtime_broker.engine.outbox_health import outbox_health
from queue_runtime_broker.engine.summaries import stored_summary
from queue_runtime_broker.engine.turns import slices_in_turns
from queue_runtime_broker.frontends.common.owners import AtOwners
from queue_runtime_broker.store.protocol import Head

_WAIT_SECONDS = 5
_READS_AT_ONCE = 4
_HEADS_AT_ONCE = 2_000
_REMEMBERED_SECONDS = 3_600

_log = logging.getLogger("queue_runtime.server")


class Counts(Struct, array_like=True, gc=False):
    """The part of a queue's or topic's summary that the metrics show."""

    active: int
    locked: int
    scheduled: int
    deferred: int
    dead_lettered: int
    sessions: int
    halted_sessions: int
    size: int
    oldest_enqueued_at: int | None
    total_sent: int
    total_completed: int
    total_dead_lettered: int
    max_messages: int | None
    max_bytes: int | None
    subscriptions: int

    @classmethod
    def of(cls, summary: Summary, subscriptions: int) -> "Counts":
        return cls(
            summary.active,
            summary.locked,
            summary.scheduled,
            summary.deferred,
            summary.dead_lettered,
            summary.sessions,
            summary.halted_sessions,
            summary.size,
            summary.oldest_enqueued_at,
            summary.total_sent,
            summary.total_completed,
            summary.total_dead_lettered,
            summary.settings.max_messages,
            summary.settings.max_bytes,
            subscriptions,
        )


class _Known(Struct, gc=False):
    counts: Counts | None = None
    head: Head | None = None
    """Where the log ended before `counts` was read."""
    deadline: int | None = None
    deleted: bool = False
    asked_at: float = 0


class CountsCache:
    """Reads a queue again only when its log has grown, so that idle queues stay out of memory."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._known: dict[int, _Known] = {}
        self._unread: dict[int, tuple[str, Head | None, _Known]] = {}
        self._readers: set[asyncio.Task[None]] = set()

    async def counts(
        self, streams: Mapping[str, int], wait_seconds: float
    ) -> dict[str, Counts | None]:
        """A queue that fails has None. So has a new one whose read goes on after this returns."""
        now, log_time = asyncio.get_running_loop().time(), self._engine.log_clock.now()
        entries: dict[str, _Known] = {}
        async for names in slices_in_turns(list(streams), _HEADS_AT_ONCE):
            heads = await self._engine.heads([streams[name] for name in names])
            for name in names:
                stream = streams[name]
                known = entries[name] = self._known.setdefault(stream, _Known())
                known.asked_at, head = now, heads.get(stream)
                has_lapsed = known.deadline is not None and known.deadline <= log_time
                if known.counts is None or known.head != head or has_lapsed:
                    self._unread[stream] = name, head, known
        for stream in [s for s, k in self._known.items() if now - k.asked_at > _REMEMBERED_SECONDS]:
            del self._known[stream]
        self._readers = {reader for reader in self._readers if not reader.done()}
        while len(self._readers) < min(_READS_AT_ONCE, len(self._unread)):
            self._readers.add(asyncio.create_task(self._read_unread()))
        if self._readers:
            await asyncio.wait(self._readers, timeout=wait_seconds)
        return {name: known.counts for name, known in entries.items() if not known.deleted}

    async def close(self) -> None:
        for reader in self._readers:
            reader.cancel()
        await asyncio.gather(*self._readers, return_exceptions=True)

    async def _read_unread(self) -> None:
        while self._unread:
            stream, (name, head, known) = self._unread.popitem()
            try:
                known.counts, known.deadline = await self._read(name, stream, known)
                known.head = head
            except QueueNotFound:
                known.deleted = True
            except QueueError:
                known.counts = None
            await asyncio.sleep(0)

    async def _read(self, name: str, stream: int, known: _Known) -> tuple[Counts, int | None]:
        engine = self._engine
        # A queue that has changed since the last scrape is in use, so it is worth loading.
        is_at_rest = known.head is None and not engine.is_loaded(name)
        if is_at_rest and (stored := await stored_summary(engine.store, engine.log_clock, stream)):
            return Counts.of(stored.summary, stored.subscriptions), stored.deadline
        handle = engine.queue(name)
        subscriptions = len(await handle.run(ListSubscriptions())) if is_topic(name) else 0
        # The engine applies a loaded queue's deadlines on time, and that moves the log's head.
        return Counts.of(await handle.run(Describe()), subscriptions), None


class QueueCounts:
    """What the last count of the whole database found. Each queue is counted by its owner."""

    def __init__(self, engine: Engine) -> None:
        self.database_is_up = False
        self.queues: dict[str, Counts | None] = {}
        self.outbox: list[OutboxHealth] = []
        self._engine = engine
        self._cache = CountsCache(engine)
        decode = msgpack.Decoder(dict[str, Counts | None]).decode
        self._owners = AtOwners(engine, "queue counts", self._cache.counts, msgpack.encode, decode)
        self._counting: asyncio.Task[bool] | None = None

    async def refresh(self) -> bool:
        """Returns whether the count succeeded in time. Concurrent scrapes share one, and a slow one
        continues after they return."""
        if self._counting is None or self._counting.done():
            self._counting = asyncio.create_task(self._count())
        done, _ = await asyncio.wait([self._counting], timeout=_WAIT_SECONDS + 2)
        return any(count.result() for count in done)

    async def close(self) -> None:
        if self._counting is not None:
            self._counting.cancel()
            with suppress(asyncio.CancelledError):
                await self._counting
        await self._cache.close()

    async def _count(self) -> bool:
        self.database_is_up = False
        try:
            streams = await self._engine.stream_ids()
            self.outbox = await outbox_health(self._engine.store)
            self.database_is_up = True
            self.queues = await self._owners.ask(streams, _WAIT_SECONDS)
        except QueueError as error:
            self.database_is_up = False
            _log.warning("Cannot count the queues for /metrics: %s", error)
        return self.database_is_up
