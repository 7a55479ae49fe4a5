"""Notices what other processes commit, so that this one's replicas catch up."""

import asyncio
from collections.abc import Container

from queue_runtime_broker.engine.background.attempts import attempt, every
from queue_runtime_broker.engine.commit.scheduler import Scheduler
from queue_runtime_broker.engine.commit.stream import Stream
from queue_runtime_broker.engine.runtime import Runtime


class Follower:
    def __init__(self, runtime: Runtime, scheduler: Scheduler, watched: Container[str]) -> None:
        """Queues with waiters are polled in case a notification is lost, and so are `watched`."""
        self._runtime = runtime
        self._scheduler = scheduler
        self._watched = watched
        self._any_changed = asyncio.Event()

    def start(self) -> None:
        runtime = self._runtime
        runtime.store.watch(self._notified)
        runtime.spawn(self._compare_heads_when_notified())
        runtime.spawn(every(runtime.options.poll_seconds, self._poll))

    def _notified(self, stream_id: int | None) -> None:
        self._runtime.disk.others_wrote()
        if stream_id is None:
            self._any_changed.set()
        elif stream := self._runtime.loaded(stream_id):
            self._mark_stale(stream)

    def _mark_stale(self, stream: Stream) -> None:
        stream.mark_stale()
        self._scheduler.schedule(stream)

    async def _compare_heads_when_notified(self) -> None:
        while await self._any_changed.wait():
            self._any_changed.clear()
            await attempt(lambda: self._compare_heads(list(self._runtime.streams.values())))

    async def _poll(self) -> None:
        streams = self._runtime.streams.values()
        polled = [stream for stream in streams if stream.waiters or stream.name in self._watched]
        for stream in polled:
            # This also tries the waiters again after a commit has failed.
            self._scheduler.schedule(stream)
        await self._compare_heads(polled)

    async def _compare_heads(self, streams: list[Stream]) -> None:
        if replicas := [(stream, stream.replica) for stream in streams if stream.replica]:
            heads = await self._runtime.store.heads([replica.stream_id for _, replica in replicas])
            for stream, replica in replicas:
                if heads.get(replica.stream_id) != replica.head:
                    self._mark_stale(stream)
