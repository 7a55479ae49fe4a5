"""Group commit: the one task of an engine that appends for many streams at once.

Theory of operation
-------------------

A call is appended to its stream's pending calls, and the stream joins the ready queue. The
committer repeats four steps:

1. It takes streams from the ready queue until the commit's budget is spent, and opens a `Round` on
   each. A round decides the stream's calls and applies their events in memory.
2. It sends every round's log row to the store in one transaction. Each row names the head that it
   expects, and the store gives a verdict for each stream.
3. An accepted round is committed, which answers its callers. A refused round is rolled back, and
   its calls are decided again later, against the newer state.
4. It releases the streams. Those with calls that arrived meanwhile join the ready queue again.

So one commit carries whatever arrived during the last one, and no timer adds latency. A round
without events still has its head checked, so no reply rests on a stale replica.

The committer never waits for a single stream. A stream that has to load, catch up with another
process, wait for the database's lock or learn the outcome of a commit does so in a task of its
own, which `scheduler.py` starts.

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

from queue_runtime.errors import (
    ConnectionFailed,
    OutcomeUnknown,
    TransientError,
)
from queue_runtime_broker.engine.commit.loading import catch_up, mark_contended
from queue_runtime_broker.engine.commit.recovery import interrupted, resolve_unknown_outcome
from queue_runtime_broker.engine.commit.round import Round
from queue_runtime_broker.engine.commit.scheduler import Scheduler
from queue_runtime_broker.engine.commit.stream import COMMITTING
from queue_runtime_broker.engine.runtime import Runtime
from queue_runtime_broker.store.protocol import Verdict


class Committer:
    def __init__(self, runtime: Runtime, scheduler: Scheduler) -> None:
        self._runtime = runtime
        self._scheduler = scheduler

    async def run(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        while True:
            if self._scheduler.ready:
                # The callers just answered get to submit their next calls, and share this commit.
                await asyncio.sleep(0)
            else:
                await self._scheduler.wait_until_ready()
            rounds: list[Round] = []
            try:
                self._decide_group(rounds)
                if rounds:
                    await self._commit_group(rounds)
            except (Exception, asyncio.CancelledError) as error:
                if task.cancelling():
                    raise
                self._runtime.failures.report("the committer", error)
                self._abort_group(rounds)

    def _decide_group(self, rounds: list[Round]) -> None:
        runtime = self._runtime
        budget = runtime.budget()
        while self._scheduler.ready and not budget.spent():
            stream = self._scheduler.ready.popleft()
            stream.join_commit()
            assert stream.replica is not None
            rounds.append(round := Round(stream, stream.replica, runtime.log_clock, budget))
            try:
                round.run_calls()
                round.seal(runtime.random(16))
            except Exception as error:
                round.rollback(error)
                self._scheduler.fail(stream, error)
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
                self._scheduler.release(stream)
                continue
            round.rollback()
            mark_contended(runtime, stream)
            if verdict is Verdict.CONFLICT:
                # Catch up before taking the lock, because there may be a long way to go.
                self._scheduler.run_in_own_task(stream, catch_up(runtime, stream, runtime.store))
            else:
                self._scheduler.release(stream)

    def _after_failed_commit(self, round: Round, error: Exception, *, alone: bool) -> None:
        if isinstance(error, OutcomeUnknown) and round.append.row is not None:
            self._scheduler.run_in_own_task(
                round.stream, resolve_unknown_outcome(self._runtime, [round])
            )
        elif isinstance(error, OutcomeUnknown) or not (alone or isinstance(error, TransientError)):
            # A read can simply be repeated, and a fault of one stream must not fail the others.
            round.rollback()
            mark_contended(self._runtime, round.stream)
            self._scheduler.release(round.stream)
        else:
            round.rollback(error)
            self._scheduler.fail(round.stream, error)

    def _abort_group(self, rounds: list[Round]) -> None:
        """After a fault in the committer itself, trust no replica that it holds, and leave no call
        unanswered. The queues load again on their next call."""
        for round in rounds:
            if round.stream.phase is COMMITTING:
                round.fail_calls(OutcomeUnknown("the broker failed during the commit"))
        for stream in list(self._runtime.streams.values()):
            if stream.phase is COMMITTING:
                stream.fail(ConnectionFailed("the broker failed before this call's turn came"))
                self._scheduler.release(stream)
        while self._scheduler.ready:
            (stream := self._scheduler.ready.popleft()).join_commit()
            self._scheduler.fail(
                stream, ConnectionFailed("the broker failed before this call's turn came")
            )
