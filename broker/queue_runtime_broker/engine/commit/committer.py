"""Group commit: the one writer of an engine, and the scheduler around it.

Theory of operation
-------------------

A call is appended to its stream's pending calls, and the stream joins the ready queue. The writer
task repeats four steps:

1. It takes streams from the ready queue until the commit's budget is spent, and opens a `Round` on
   each. A round decides the stream's calls and applies their events in memory.
2. It sends every round's log row to the store in one transaction. Each row names the head that it
   expects, and the store gives a verdict for each stream.
3. An accepted round is committed, which answers its callers. A refused round is rolled back, and
   its calls are decided again later, against the newer state.
4. It releases the streams. Those with calls that arrived meanwhile join the ready queue again.

So one commit carries whatever arrived during the last one, and no timer adds latency. A round
without events still has its head checked, so no reply rests on a stale replica.

The writer never waits for a single stream. A stream that has to load, catch up with another
process, wait for the database's lock or learn the outcome of a commit does so in a task of its
own. `stream.py` has the table of phases and steps.

What a failure leads to:

    The store says           The round is              The stream then
    -----------------------  ------------------------  ------------------------------------------
    CONFLICT                 rolled back, to retry     catches up, and commits under its lock
    BUSY or CLOCK            rolled back, to retry     commits under its lock
    OutcomeUnknown           left open                 finds out the outcome (`recovery.py`)
    another transient error  rolled back, calls fail   keeps its waiters, and tries in a second
    a permanent error        rolled back, calls fail   is stopped for two seconds, then reloaded

After a permanent error in a commit of several streams, each first tries alone under its lock, so
that one stream's fault does not fail the others.
"""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from queue_runtime.errors import (
    ConnectionFailed,
    OutcomeUnknown,
    QueueError,
    QueueNotFound,
    TransientError,
)
from queue_runtime_broker.engine.commit.failures import Failures
from queue_runtime_broker.engine.commit.loading import catch_up, load, mark_contended
from queue_runtime_broker.engine.commit.locked import commit_locked
from queue_runtime_broker.engine.commit.recovery import interrupted, resolve_unknown_outcome
from queue_runtime_broker.engine.commit.round import Round
from queue_runtime_broker.engine.commit.stream import COMMITTING, Step, Stream
from queue_runtime_broker.engine.runtime import Runtime
from queue_runtime_broker.store.protocol import CatalogChange, Verdict

logger = logging.getLogger("queue_runtime.broker")

_RETRY_MS = 1_000
_STOPPED_SECONDS = 2


class Committer:
    def __init__(
        self, runtime: Runtime, failures: Failures, on_committed: Callable[[Stream], None]
    ) -> None:
        """`on_committed` is called whenever a loaded stream has no uncommitted changes."""
        self._runtime = runtime
        self._failures = failures
        self._on_committed = on_committed
        self._ready: deque[Stream] = deque()
        self._has_ready = asyncio.Event()
        runtime.spawn(self._write_forever())

    # Scheduling

    def schedule(self, stream: Stream) -> None:
        """Start the stream's next step. If it has an owner, that happens when it is released."""
        if stream.owned:
            return
        runtime = self._runtime
        match stream.next_step(runtime.loop.time()):
            case Step.GROUP_COMMIT:
                stream.enqueue()
                self._ready.append(stream)
                self._has_ready.set()
            case Step.LOAD:
                self._run_in_own_task(stream, self._load(stream))
            case Step.LOCKED_COMMIT:
                self._run_in_own_task(stream, self._commit_contended(stream))
            case Step.CATCH_UP:
                self._run_in_own_task(stream, catch_up(runtime, stream, runtime.store))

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
                    self._release(stream)

    def _release(self, stream: Stream, retry_at: int = 0) -> None:
        """Give up ownership. With `retry_at`, no next step starts before that time."""
        try:
            if stream.replica is not None:
                self._set_timer(stream, self._runtime.next_deadline(stream.replica), retry_at)
                self._on_committed(stream)
        except Exception as error:
            self._failures.report(f"the upkeep of queue {stream.name!r}", error)
        stream.release()
        if not retry_at:
            self.schedule(stream)
        self.forget_if_unused(stream)

    def forget_if_unused(self, stream: Stream) -> None:
        if stream.is_unused() and self._runtime.streams.get(stream.name) is stream:
            del self._runtime.streams[stream.name]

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

    # The writer

    async def _write_forever(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        while True:
            if self._ready:
                # The callers just answered get to submit their next calls, and share this commit.
                await asyncio.sleep(0)
            else:
                self._has_ready.clear()
                await self._has_ready.wait()
            rounds: list[Round] = []
            try:
                self._decide_group(rounds)
                if rounds:
                    await self._commit_group(rounds)
            except (Exception, asyncio.CancelledError) as error:
                if task.cancelling():
                    raise
                self._failures.report("the writer", error)
                self._abort_group(rounds)

    def _decide_group(self, rounds: list[Round]) -> None:
        runtime = self._runtime
        budget = runtime.budget()
        while self._ready and not budget.spent():
            stream = self._ready.popleft()
            stream.join_commit()
            assert stream.replica is not None
            rounds.append(round := Round(stream, stream.replica, runtime.log_clock, budget))
            try:
                round.run_calls()
                round.seal(runtime.random(16))
            except Exception as error:
                round.rollback(error)
                self._fail(stream, error)
                rounds.pop()

    async def _commit_group(self, rounds: list[Round]) -> None:
        runtime = self._runtime
        try:
            verdicts = await runtime.store.append([round.append for round in rounds])
        except asyncio.CancelledError:
            for round in rounds:
                round.rollback(interrupted())
            raise
        except Exception as error:
            for round in rounds:
                self._after_failed_commit(round, error, alone=len(rounds) == 1)
            return
        for round, verdict in zip(rounds, verdicts, strict=True):
            stream = round.stream
            if verdict is Verdict.ACCEPTED:
                round.commit(runtime.bodies)
                self._release(stream)
                continue
            round.rollback()
            mark_contended(runtime, stream)
            if verdict is Verdict.CONFLICT:
                # Catch up before taking the lock, because there may be a long way to go.
                self._run_in_own_task(stream, catch_up(runtime, stream, runtime.store))
            else:
                self._release(stream)

    def _after_failed_commit(self, round: Round, error: Exception, *, alone: bool) -> None:
        if isinstance(error, OutcomeUnknown) and round.append.row is not None:
            self._run_in_own_task(round.stream, resolve_unknown_outcome(self._runtime, [round]))
        elif isinstance(error, OutcomeUnknown) or not (alone or isinstance(error, TransientError)):
            # A read can simply be repeated, and a fault of one stream must not fail the others.
            round.rollback()
            mark_contended(self._runtime, round.stream)
            self._release(round.stream)
        else:
            round.rollback(error)
            self._fail(round.stream, error)

    def _abort_group(self, rounds: list[Round]) -> None:
        """After a fault in the writer itself, trust no replica that it holds, and leave no call
        unanswered. The queues load again on their next call."""
        for round in rounds:
            if round.stream.phase is COMMITTING:
                round.fail_calls(OutcomeUnknown("the broker failed during the commit"))
        for stream in list(self._runtime.streams.values()):
            if stream.phase is COMMITTING:
                stream.fail(ConnectionFailed("the broker failed before this call's turn came"))
                self._release(stream)
        while self._ready:
            (stream := self._ready.popleft()).join_commit()
            stream.fail_pending(ConnectionFailed("the broker failed before this call's turn came"))
            self._release(stream, self._runtime.now() + _RETRY_MS)

    # Steps in a task of their own

    def _run_in_own_task(self, stream: Stream, step: Coroutine[Any, Any, object]) -> None:
        stream.make_exclusive()
        task = self._runtime.spawn(self._run_and_release(stream, step))
        # The step never starts if the task is cancelled first.
        task.add_done_callback(lambda _: step.close())

    async def _run_and_release(self, stream: Stream, step: Coroutine[Any, Any, object]) -> None:
        try:
            await step
        except Exception as error:
            self._fail(stream, error)
        else:
            self._release(stream)

    async def _load(self, stream: Stream) -> None:
        if error := stream.why_stopped(self._runtime.loop.time()):
            stream.fail(type(error)(*error.args))
        else:
            await load(self._runtime, stream)

    async def _commit_contended(self, stream: Stream) -> None:
        def run_calls(rounds: list[Round]) -> Sequence[CatalogChange]:
            rounds[0].run_calls()
            return ()

        await commit_locked(self._runtime, [stream], run_calls)
        if stream.pending:
            await asyncio.sleep(0)

    def _fail(self, stream: Stream, error: Exception) -> None:
        """Tell the stream's callers, and give up ownership."""
        runtime = self._runtime
        if isinstance(error, TransientError):
            logger.warning("queue %r cannot commit: %s", stream.name, error)
            if isinstance(error, OutcomeUnknown):
                error = ConnectionFailed("the database failed before this call's turn came")
            stream.fail_pending(error)
            retry_at = runtime.now() + _RETRY_MS
            if (stream.take_due() or stream.waiters) and stream.replica is None:
                self._set_timer(stream, retry_at)
            self._release(stream, retry_at)
            return
        if not isinstance(error, QueueError):
            self._failures.report(f"queue {stream.name!r}", error)
        elif not isinstance(error, QueueNotFound):
            logger.error("queue %r is stopped: %s", stream.name, error)
            stream.stop(error, runtime.loop.time() + _STOPPED_SECONDS)
        stream.fail(error)
        self._release(stream)
