"""Decides what each stream does next, and runs the steps that need a task of their own.

`stream.py` has the table of phases and steps. A stream whose next step is a group commit waits in
the ready queue, from which a committer takes it.
"""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from queue_runtime.errors import (
    QueueError,
    QueueNotFound,
    TransientError,
)
from queue_runtime_broker.engine.commit.call import Call
from queue_runtime_broker.engine.commit.linked import LinkedCalls, LinkedRounds
from queue_runtime_broker.engine.commit.loading import catch_up, load
from queue_runtime_broker.engine.commit.locked import commit_locked
from queue_runtime_broker.engine.commit.recovery import not_attempted
from queue_runtime_broker.engine.commit.stream import (
    CATCH_UP,
    GROUP_COMMIT,
    IDLE,
    LOAD,
    LOCKED_COMMIT,
    Stream,
)
from queue_runtime_broker.engine.persistence.replica import Replica
from queue_runtime_broker.engine.runtime import Runtime
from queue_runtime_broker.store.protocol import CatalogChange

logger = logging.getLogger("queue_runtime.broker")

_RETRY_MS = 1_000
_STOPPED_SECONDS = 2


class Scheduler:
    def __init__(self, runtime: Runtime, on_committed: Callable[[Stream], None]) -> None:
        """`on_committed` is called whenever a loaded stream has no uncommitted changes."""
        self._runtime = runtime
        self._on_committed = on_committed
        self.ready: OrderedDict[Stream | LinkedCalls, None] = OrderedDict()
        self._idle_committers: list[asyncio.Future[None]] = []
        self._waking = False
        self._after_release: dict[Stream, list[Callable[[], None]]] = {}

    def submit(self, stream: Stream, call: Call) -> None:
        stream.submit(call, self._runtime.loop.time())
        if stream.phase is IDLE:
            self.schedule(stream)

    def schedule(self, stream: Stream) -> None:
        """Start the stream's next step. If it has an owner, that happens when it is released."""
        if stream.phase is not IDLE:
            return
        runtime = self._runtime
        step = stream.next_step(runtime.loop.time())
        if step is None:
            return
        if step is GROUP_COMMIT:
            stream.enqueue()
            self.add_ready(stream)
        elif step is LOAD:
            self.run_in_own_task([stream], self._load(stream))
        elif step is LOCKED_COMMIT:
            self.run_in_own_task([stream], self._commit_contended(stream))
        elif step is CATCH_UP:
            self.run_in_own_task([stream], catch_up(runtime, stream, runtime.store))

    @asynccontextmanager
    async def owning(self, names: Sequence[str]) -> AsyncIterator[list[Stream]]:
        """Own these streams exclusively. Everybody claims in name order, so nobody deadlocks."""
        claims: dict[str, tuple[Stream, asyncio.Future[None]]] = {}
        try:
            for name in sorted(names):
                stream = self._runtime.stream(name)
                claims[name] = stream, (granted := stream.claim())
                await granted
            yield [claims[name][0] for name in names]
        finally:
            for stream, granted in claims.values():
                if not granted.cancelled() and granted.exception() is None:
                    self.release(stream)

    @asynccontextmanager
    async def loaded(self, name: str) -> AsyncIterator[Replica]:
        """Own the queue's replica, loading it if need be. It has no uncommitted changes."""
        async with self.owning([name]) as (stream,):
            stream.mark_used(self._runtime.loop.time())
            yield stream.replica or await load(self._runtime, stream)

    async def load(self, name: str) -> None:
        async with self.loaded(name):
            pass

    def add_ready(self, entry: Stream | LinkedCalls) -> None:
        self.ready[entry] = None
        if not self._waking:
            self.wake_committer()

    def wake_committer(self) -> None:
        """One at a time, so that a commit is on its way to the store before the next is decided."""
        if self._idle_committers and not self._waking:
            self._waking = True
            if not (idle := self._idle_committers.pop()).cancelled():
                idle.set_result(None)

    async def wait_for_work(self) -> None:
        self._idle_committers.append(idle := self._runtime.loop.create_future())
        await idle
        self._waking = False

    def after_release(self, stream: Stream, callback: Callable[[], None]) -> None:
        self._after_release.setdefault(stream, []).append(callback)

    def release(self, stream: Stream, retry_at: int = 0) -> None:
        """Give up ownership. With `retry_at`, no next step starts before that time."""
        try:
            if stream.replica is not None:
                if (deadline := self._runtime.next_deadline(stream.replica)) is not None:
                    self._set_timer(stream, deadline, retry_at)
                self._on_committed(stream)
        except Exception as error:
            self._runtime.failures.report(f"the background work of queue {stream.name!r}", error)
        stream.release()
        if not retry_at:
            self.schedule(stream)
        if self._after_release:
            for callback in self._after_release.pop(stream, ()):
                callback()
        if stream.replica is None:
            self._runtime.forget_if_unused(stream)

    # Deadlines

    def _set_timer(self, stream: Stream, deadline: int | None, not_before: int = 0) -> None:
        # A timer that is set too early stays: firing in vain costs less than moving it each commit.
        if deadline is not None and not stream.timer.fires_by(deadline):
            runtime, on_timer = self._runtime, partial(self._on_timer, stream)
            stream.timer.set(max(deadline, not_before), runtime.now(), runtime.clock, on_timer)

    def _on_timer(self, stream: Stream, deadline: int | None) -> None:
        if stream.owned or self._runtime.closing:
            return
        if stream.replica is not None:
            deadline = self._runtime.next_deadline(stream.replica)
        if deadline is not None and deadline <= self._runtime.now():
            stream.mark_due()
            self.schedule(stream)
        else:
            self._set_timer(stream, deadline)

    # Steps in a task of their own

    def run_in_own_task(self, streams: list[Stream], step: Coroutine[Any, Any, object]) -> None:
        for stream in streams:
            stream.make_exclusive()
        task = self._runtime.spawn(self._run_and_release(streams, step))
        # The step never starts if the task is cancelled first.
        task.add_done_callback(lambda _: step.close())

    async def _run_and_release(
        self, streams: list[Stream], step: Coroutine[Any, Any, object]
    ) -> None:
        try:
            await step
        except Exception as error:
            for stream in streams:
                self.fail(stream, error)
        else:
            for stream in streams:
                self.release(stream)

    async def _load(self, stream: Stream) -> None:
        if error := stream.why_stopped(self._runtime.loop.time()):
            stream.fail(type(error)(*error.args))
        else:
            await load(self._runtime, stream)

    async def _commit_contended(self, stream: Stream) -> None:
        def run_calls(linked: LinkedRounds) -> Sequence[CatalogChange]:
            linked.rounds[0].run_calls()
            return ()

        await commit_locked(self._runtime, [stream], run_calls)
        if stream.pending:
            await asyncio.sleep(0)

    def fail(self, stream: Stream, error: Exception) -> None:
        """Tell the stream's callers, and give up ownership."""
        runtime = self._runtime
        if isinstance(error, TransientError):
            logger.warning("queue %r cannot commit: %s", stream.name, error)
            stream.fail_pending(not_attempted(error))
            retry_at = runtime.now() + _RETRY_MS
            if (stream.take_due() or stream.waiters) and stream.replica is None:
                self._set_timer(stream, retry_at)
            self.release(stream, retry_at)
            return
        if not isinstance(error, QueueError):
            self._runtime.failures.report(f"queue {stream.name!r}", error)
        elif not isinstance(error, QueueNotFound):
            logger.error("queue %r is stopped: %s", stream.name, error)
            stream.stop(error, runtime.loop.time() + _STOPPED_SECONDS)
        stream.fail(error)
        self.release(stream)
