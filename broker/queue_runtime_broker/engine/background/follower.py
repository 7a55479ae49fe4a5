"""The engine's slow rounds: noticing others' commits, and dropping idle queues from memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from queue_runtime.errors import PermanentError
from queue_runtime_broker.engine.background.attempts import attempt, every, insist_on
from queue_runtime_broker.engine.background.retention import Retention
from queue_runtime_broker.engine.catalog import info_of
from queue_runtime_broker.engine.commit.committer import Committer
from queue_runtime_broker.engine.commit.loading import load
from queue_runtime_broker.engine.commit.stream import Stream
from queue_runtime_broker.engine.persistence.disk import Disk
from queue_runtime_broker.engine.persistence.replica import Replica
from queue_runtime_broker.engine.runtime import Runtime

_RESTING_SECONDS = 5


class Follower:
    def __init__(
        self, runtime: Runtime, committer: Committer, disk: Disk, retention: Retention
    ) -> None:
        self._runtime = runtime
        self._disk = disk
        self._committer = committer
        self._retention = retention
        self._changed = asyncio.Event()
        self._forwarding: set[str] = set()

    def start(self) -> None:
        runtime, options = self._runtime, self._runtime.options
        runtime.store.watch(self._notified)
        runtime.spawn(self._compare_heads_when_told())
        runtime.spawn(every(options.poll_seconds, self._tick))
        if options.forward_on_start:
            runtime.spawn(insist_on(self._resume))

    # Following other processes

    def _notified(self, changed: int | None) -> None:
        self._disk.others_wrote()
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
            await attempt(lambda: self._compare_heads(list(self._runtime.streams.values())))

    async def _compare_heads(self, streams: list[Stream]) -> None:
        if replicas := [(stream, stream.replica) for stream in streams if stream.replica]:
            heads = await self._runtime.store.heads([replica.stream_id for _, replica in replicas])
            for stream, replica in replicas:
                if heads.get(replica.stream_id) != replica.head:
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
                await attempt(partial(self._reload_forwarding, name))

    def note_forwarding(self, name: str, forwards: bool) -> None:
        """A server watches such queues, as another may stop before it has forwarded all."""
        if forwards and self._runtime.options.forward_on_start:
            self._forwarding.add(name)
        else:
            self._forwarding.discard(name)

    async def _reload_forwarding(self, name: str) -> None:
        try:
            await self.load(name)
        except PermanentError:
            self._forwarding.discard(name)
            raise

    def _is_idle(self, stream: Stream, now: float) -> bool:
        """A queue with a deadline coming up is not idle, since it would only be loaded again."""
        idle_seconds = self._runtime.options.idle_seconds
        if now - stream.used_at <= idle_seconds:
            return False
        deadline = stream.replica and self._runtime.next_deadline(stream.replica)
        return not deadline or deadline > self._runtime.now() + idle_seconds * 1000

    def _rest(self, stream: Stream, *, idle: bool) -> None:
        replica = stream.replica
        if replica is not None and not idle:
            self._retention.consider(replica, resting=True)
        elif replica is None or not self._retention.under_way(replica.stream_id):
            stream.evict()
            self._committer.forget_if_unused(stream)

    # Queues that nobody may be using

    async def _resume(self) -> None:
        for queue in map(info_of, await self._runtime.store.list_queues()):
            if queue.settings.forward_to or queue.settings.forward_dead_letters_to:
                await insist_on(partial(self.load, queue.name))

    async def load(self, name: str) -> None:
        """Bring the queue into memory, which starts any forwarding that it has to do."""
        async with self.loaded(name):
            pass

    @asynccontextmanager
    async def loaded(self, name: str) -> AsyncIterator[Replica]:
        """The queue's replica, with nothing uncommitted in it."""
        runtime = self._runtime
        async with self._committer.owning([name]) as (stream,):
            stream.mark_used(runtime.loop.time())
            yield stream.replica or await load(runtime, stream)
