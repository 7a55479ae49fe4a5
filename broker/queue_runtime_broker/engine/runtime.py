"""What every part of one engine shares."""

import asyncio
from collections.abc import Callable, Coroutine
from io import BytesIO
from typing import Any
from weakref import WeakValueDictionary

from queue_runtime._model.clock import Clock
from queue_runtime_broker.engine.aws.signing import Signer
from queue_runtime_broker.engine.commit.failures import Failures
from queue_runtime_broker.engine.commit.round import Budget
from queue_runtime_broker.engine.commit.stream import Stream
from queue_runtime_broker.engine.log_clock import LogClock
from queue_runtime_broker.engine.observer import Observer
from queue_runtime_broker.engine.options import EngineOptions
from queue_runtime_broker.engine.persistence.bodies import Bodies
from queue_runtime_broker.engine.persistence.disk import Disk
from queue_runtime_broker.engine.persistence.replica import Replica
from queue_runtime_broker.store.protocol import Store

_ENTROPY_BYTES = 4096


class Runtime:
    def __init__(
        self, store: Store, options: EngineOptions, clock: Clock, random: Callable[[int], bytes]
    ) -> None:
        self.store = store
        self.options = options
        self.clock = clock
        self._draw = random
        self._entropy = BytesIO()
        self.loop = asyncio.get_running_loop()
        # A body is copied several times on its way from the database to a socket.
        max_reading = options.max_pending_bytes // 4
        self.bodies = Bodies(store, options.body_cache_bytes, max_reading, self.spawn)
        self.disk = Disk(store, self.spawn)
        self.signer = Signer(store, self.random)
        self.failures = Failures()
        self.observer = Observer()
        self.streams: dict[str, Stream] = {}
        self.by_id: WeakValueDictionary[int, Stream] = WeakValueDictionary()
        self.log_clock = LogClock(store, clock, self.random, self.loaded)
        self.now = self.log_clock.now
        self.closing = False
        self.on_unloaded: Callable[[str], None] = lambda name: None
        self.share: Callable[[str], bool] | None = None
        """On a node that shares the queues with others, says whether it owns the named one."""
        self._tasks: dict[asyncio.Task[None], None] = {}

    def owns(self, name: str) -> bool:
        """Whether this process does the queue's background work, and keeps it in memory."""
        return self.share is None or self.share(name)

    def next_deadline(self, replica: Replica) -> int | None:
        """The replica's next deadline on the clock that `now()` reads."""
        deadline = replica.state.next_deadline()
        return deadline and deadline - self.log_clock.lead(replica.stream_id)

    def random(self, size: int) -> bytes:
        """Random bytes are drawn in bulk, because a system call for each receive is too slow."""
        if len(drawn := self._entropy.read(size)) < size:
            self._entropy = BytesIO(self._draw(_ENTROPY_BYTES))
            drawn = self._entropy.read(size)
        return drawn

    def random_id(self) -> int:
        """Bit 62 is always set, which leaves the smaller ids for reserved streams."""
        return int.from_bytes(self.random(8)) >> 2 | 1 << 62

    def budget(self) -> Budget:
        return Budget(self.options.commit_steps, self.options.commit_bytes)

    def stream(self, name: str) -> Stream:
        stream = self.streams.get(name)
        if stream is None:
            stream = self.streams[name] = Stream(name)
        return stream

    def forget_if_unused(self, stream: Stream) -> None:
        """Call this whenever a stream is left without a replica."""
        self.on_unloaded(stream.name)
        if stream.is_unused() and self.streams.get(stream.name) is stream:
            del self.streams[stream.name]

    def loaded(self, stream_id: int) -> Stream | None:
        stream = self.by_id.get(stream_id)
        return (
            stream if stream and stream.replica and stream.replica.stream_id == stream_id else None
        )

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self.loop.create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[None]) -> None:
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()):
            self.failures.report("a background task of the engine", error)

    async def cancel_tasks(self) -> None:
        while tasks := list(self._tasks):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
