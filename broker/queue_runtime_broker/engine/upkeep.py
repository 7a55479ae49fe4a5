"""The engine's slow rounds: noticing others' commits, dropping idle queues, and sweeping."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from queue_runtime.errors import PermanentError, QueueError, QueueNotFound, TransientError
from queue_runtime_broker.core.decide import TOUCHES_PER_IDLE_PERIOD
from queue_runtime_broker.core.state import QueueState
from queue_runtime_broker.engine.catalog import Catalog, QueueInfo, info_of
from queue_runtime_broker.engine.committer import Committer
from queue_runtime_broker.engine.loading import load
from queue_runtime_broker.engine.retention import BASES_PER_HISTORY, Retention
from queue_runtime_broker.engine.runtime import Runtime
from queue_runtime_broker.engine.stream import Stream

logger = logging.getLogger("queue_runtime.broker")

_RESTING_SECONDS = 5
_RETRY_SECONDS = 2
_LONGEST_SWEEP_INTERVAL = 3600
_IDLE_CHECK_SECONDS = 30


class Upkeep:
    def __init__(
        self, runtime: Runtime, committer: Committer, catalog: Catalog, retention: Retention
    ) -> None:
        self._runtime = runtime
        self._committer = committer
        self._catalog = catalog
        self._retention = retention
        self._changed = asyncio.Event()
        self._self_deleting: set[str] = set()
        self._forwarding: set[str] = set()

    def start(self) -> None:
        runtime, options = self._runtime, self._runtime.options
        sweep_interval = min(options.history_seconds / BASES_PER_HISTORY, _LONGEST_SWEEP_INTERVAL)
        runtime.store.watch(self._notified)
        runtime.spawn(self._compare_heads_when_told())
        runtime.spawn(self._every(options.poll_seconds, self._tick))
        runtime.spawn(self._every(max(sweep_interval, 1), self.sweep))
        runtime.spawn(self._every(_IDLE_CHECK_SECONDS, self.delete_idle_queues))
        if options.forward_on_start:
            runtime.spawn(self._insist_on(self._resume))

    async def _every(self, seconds: float, work: Callable[[], Awaitable[None]]) -> None:
        while True:
            await asyncio.sleep(seconds)
            await self._attempt(work)

    async def _insist_on(self, work: Callable[[], Awaitable[None]]) -> None:
        while not (await self._attempt(work) or self._runtime.closing):
            await asyncio.sleep(_RETRY_SECONDS)

    async def _attempt(self, work: Callable[[], Awaitable[None]]) -> bool:
        """False if it is worth trying again."""
        try:
            await work()
        except QueueNotFound:
            pass
        except QueueError as error:
            logger.warning("upkeep is put off: %s", error)
            return not isinstance(error, TransientError)
        except Exception:
            logger.exception("upkeep failed unexpectedly")
        return True

    # Following other processes

    def _notified(self, changed: int | None) -> None:
        if changed is None:
            self._changed.set()
        elif stream := self._runtime.loaded(changed):
            self._mark_stale(stream)

    def _mark_stale(self, stream: Stream) -> None:
        stream.mark_stale()
        self._committer.schedule(stream)

    async def _compare_heads_when_told(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            await self._attempt(lambda: self._compare_heads(list(self._runtime.streams.values())))

    async def _compare_heads(self, streams: list[Stream]) -> None:
        if replicas := [(stream, stream.replica) for stream in streams if stream.replica]:
            heads = await self._runtime.store.heads([replica.stream for _, replica in replicas])
            for stream, replica in replicas:
                if heads.get(replica.stream) != replica.head:
                    self._mark_stale(stream)

    async def _tick(self) -> None:
        now, waited_on = self._runtime.loop.time(), []
        for stream in list(self._runtime.streams.values()):
            if stream.waiters:
                waited_on.append(stream)
                self._committer.schedule(stream)
            elif stream.name in self._forwarding:
                waited_on.append(stream)
            elif not stream.owned and now - stream.used_at > _RESTING_SECONDS:
                self._rest(stream, idle=self._is_idle(stream, now))
        await self._compare_heads(waited_on)
        for name in sorted(self._forwarding):
            known = self._runtime.streams.get(name)
            if known is None or not (known.replica or known.owned):
                await self._attempt(partial(self._reload_forwarding, name))

    def note_forwarding(self, name: str, forwards: bool) -> None:
        """A server watches such queues, as another may stop before it has forwarded all."""
        if forwards and self._runtime.options.forward_on_start:
            self._forwarding.add(name)
        else:
            self._forwarding.discard(name)

    async def _reload_forwarding(self, name: str) -> None:
        try:
            await self._load(name)
        except PermanentError:
            self._forwarding.discard(name)
            raise

    def _is_idle(self, stream: Stream, now: float) -> bool:
        """A queue with a deadline coming up is not idle, since it would only be loaded again."""
        idle_seconds = self._runtime.options.idle_seconds
        if now - stream.used_at <= idle_seconds:
            return False
        deadline = stream.replica and stream.replica.state.next_deadline()
        return not deadline or deadline > self._runtime.store.now() + idle_seconds * 1000

    def _rest(self, stream: Stream, *, idle: bool) -> None:
        replica = stream.replica
        if replica is not None and not idle:
            self._retention.consider(replica, resting=True)
        elif replica is None or not self._retention.under_way(replica.stream):
            stream.evict()
            self._committer.forget_if_unused(stream)

    # Queues that nobody may be using

    def note_settings(self, name: str, auto_delete_ms: int | None) -> None:
        if auto_delete_ms:
            self._self_deleting.add(name)

    async def _queues(self) -> list[QueueInfo]:
        queues = [info_of(row) for row in await self._runtime.store.list_queues()]
        for queue in queues:
            self.note_settings(queue.name, queue.settings.auto_delete_ms)
        return queues

    async def _resume(self) -> None:
        for queue in await self._queues():
            if queue.settings.forward_to or queue.settings.forward_dead_letters_to:
                await self._insist_on(partial(self._load, queue.name))
        await self._erase_leftovers()

    async def _load(self, name: str, *, snapshot: bool = False) -> None:
        runtime = self._runtime
        async with self._committer.owning([name]) as (stream,):
            stream.mark_used(runtime.loop.time())
            replica = stream.replica or await load(runtime, stream)
            writing = self._retention.snapshot(replica) if snapshot else None
        if writing is not None:
            await asyncio.wait([writing])

    async def sweep(self) -> None:
        """Prune the queues whose history has aged without any commit to prompt it."""
        for queue in await self._queues():
            await self._attempt(partial(self._sweep, queue))
        await self._erase_leftovers()

    async def _sweep(self, queue: QueueInfo) -> None:
        store = self._runtime.store
        if writing := self._retention.under_way(queue.stream):
            await asyncio.wait([writing])
        aged = store.now() - round(self._runtime.options.history_seconds * 1000)
        last_aged = await store.position_at(queue.stream, aged) or 0
        snapshots = await store.list_snapshots(queue.stream)
        if last_aged > (snapshots[-1].head.position if snapshots else 1):
            await self._load(queue.name, snapshot=True)
        else:
            await self._retention.prune(queue.stream)

    async def _erase_leftovers(self) -> None:
        for stream in await self._runtime.store.unerased_streams():
            await self._runtime.store.erase(stream)

    def erase(self, stream: int) -> None:
        self._runtime.spawn(self._insist_on(lambda: self._runtime.store.erase(stream)))

    async def delete_idle_queues(self) -> None:
        for name in sorted(self._self_deleting):
            await self._attempt(partial(self._delete_if_idle, name))

    async def _delete_if_idle(self, name: str) -> None:
        def idle(state: QueueState) -> bool:
            limit = state.settings.auto_delete_ms or 0
            unused = self._runtime.store.now() - state.totals.active_at
            return bool(limit) and unused > limit + limit // TOUCHES_PER_IDLE_PERIOD

        stream = self._runtime.streams.get(name)
        if stream and stream.replica and (stream.waiters or not idle(stream.replica.state)):
            return
        self._self_deleting.discard(name)
        try:
            deleted = await self._catalog.delete(name, "", idle)
        except QueueNotFound:
            return
        except QueueError:
            self._self_deleting.add(name)
            raise
        if deleted is not None:
            logger.info("queue %r was idle, and has deleted itself", name)
            self.erase(deleted)
