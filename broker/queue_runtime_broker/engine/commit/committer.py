"""Group commit: the one task of an engine that appends for many streams at once.

Theory of operation
-------------------

A *stream* is one queue's log, and the `Stream` object that schedules work on it. Its *head* is the
log's last row. Its *replica* is this process's copy of the queue's state, which may be behind the
log if another process writes too. A *call* is a command with the future that its caller awaits.

A call is added to its stream's pending calls, and the stream joins the ready queue
(`Scheduler.ready`). The committer repeats four steps:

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
own, which `scheduler.py` starts. So not every commit passes through here: a stream that commits
under its lock runs the same rounds in `locked.py`.

A *linked call* has steps on several streams. It waits in the ready queue too (`link_scheduler.py`),
and ties the rounds of its streams together. The store gives linked rounds one verdict, and they are
committed, rolled back or recovered as one. A step that is refused undoes its call alone, back to a
savepoint in each round (`linked.py`).

What a failure leads to (`Verdict` in `store/protocol.py` explains the first three words):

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
from queue_runtime_broker.engine.commit.link_scheduler import LinkScheduler
from queue_runtime_broker.engine.commit.linked import LinkedCalls, LinkedRounds
from queue_runtime_broker.engine.commit.loading import catch_up, mark_contended
from queue_runtime_broker.engine.commit.recovery import interrupted, resolve_unknown_outcome
from queue_runtime_broker.engine.commit.round import Budget, Round
from queue_runtime_broker.engine.commit.scheduler import Scheduler
from queue_runtime_broker.engine.commit.stream import COMMITTING, Stream
from queue_runtime_broker.engine.runtime import Runtime
from queue_runtime_broker.store.protocol import Verdict

_Group = dict[Stream, LinkedRounds]
"""The streams of one commit. Linked streams share one `LinkedRounds`; any other has its own."""


class Committer:
    def __init__(self, runtime: Runtime, scheduler: Scheduler, links: LinkScheduler) -> None:
        self._runtime = runtime
        self._scheduler = scheduler
        self._links = links

    async def run(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        while True:
            if self._scheduler.ready:
                # The callers just answered get to submit their next calls, and share this commit.
                await asyncio.sleep(0)
            else:
                await self._scheduler.wait_until_ready()
            group: _Group = {}
            try:
                self._decide(group)
                await self._commit(group)
            except (Exception, asyncio.CancelledError) as error:
                if task.cancelling():
                    raise
                self._runtime.failures.report("the committer", error)
                self._abort(group)

    def _decide(self, group: _Group) -> None:
        ready, budget = self._scheduler.ready, self._runtime.budget()
        while ready and not (budget.spent() or budget.extended):
            entry, _ = ready.popitem(last=False)
            if isinstance(entry, LinkedCalls):
                self._decide_linked_calls(group, entry, budget)
                continue
            linked = self._join(group, entry, budget)
            try:
                linked.rounds[0].run_calls()
            except Exception as error:
                self._fail(group, linked, error)

    def _decide_linked_calls(self, group: _Group, calls: LinkedCalls, budget: Budget) -> None:
        if (streams := self._links.streams_to_commit(calls)) is None:
            return
        try:
            linked, *others = dict.fromkeys([self._join(group, each, budget) for each in streams])
            for other in others:
                linked.absorb(other)
                group.update(dict.fromkeys(other.streams(), linked))
            linked.run_calls(calls)
        except Exception as error:
            calls.fail_pending(error)
            self._fail(group, group[streams[0]], error)
        finally:
            self._links.finish(calls)

    def _join(self, group: _Group, stream: Stream, budget: Budget) -> LinkedRounds:
        """Open a round on the stream, unless it has one in this commit already."""
        if stream not in group:
            self._scheduler.ready.pop(stream, None)
            stream.join_commit()
            assert stream.replica is not None
            round = Round(stream, stream.replica, self._runtime.log_clock, budget)
            group[stream] = LinkedRounds([round])
        return group[stream]

    async def _commit(self, group: _Group) -> None:
        runtime, sealed, appends = self._runtime, [], []
        for linked in dict.fromkeys(group.values()):
            try:
                appends += linked.seal(runtime.random(16), runtime.store.format_level)
                sealed.append(linked)
            except Exception as error:
                self._fail(group, linked, error)
        if not sealed:
            return
        try:
            verdicts = await runtime.store.append(appends)
        except asyncio.CancelledError:
            for linked in sealed:
                linked.rollback(interrupted())
            raise
        except Exception as error:
            for linked in sealed:
                self._after_failed_append(group, linked, error, alone=len(appends) == 1)
            return
        first = 0
        for linked in sealed:
            self._conclude(linked, verdicts[first])
            first += len(linked.rounds)

    def _conclude(self, linked: LinkedRounds, verdict: Verdict) -> None:
        runtime, scheduler = self._runtime, self._scheduler
        if verdict is Verdict.ACCEPTED:
            linked.commit(runtime.bodies)
            for round in linked.rounds:
                scheduler.release(round.stream)
            return
        linked.rollback()
        for stream in linked.streams():
            mark_contended(runtime, stream)
            if verdict is Verdict.CONFLICT:
                # Catch up before taking the lock, because there may be a long way to go.
                scheduler.run_in_own_task([stream], catch_up(runtime, stream, runtime.store))
            else:
                scheduler.release(stream)

    def _after_failed_append(
        self, group: _Group, linked: LinkedRounds, error: Exception, *, alone: bool
    ) -> None:
        if isinstance(error, OutcomeUnknown) and linked.has_rows():
            recovery = resolve_unknown_outcome(self._runtime, linked)
            self._scheduler.run_in_own_task(linked.streams(), recovery)
        elif isinstance(error, OutcomeUnknown) or not (alone or isinstance(error, TransientError)):
            # A read can simply be repeated, and a fault of one stream must not fail the others.
            # Treating it as BUSY makes each stream try again alone, under its lock.
            self._conclude(linked, Verdict.BUSY)
        else:
            self._fail(group, linked, error)

    def _fail(self, group: _Group, linked: LinkedRounds, error: Exception) -> None:
        linked.rollback(error)
        for stream in linked.streams():
            del group[stream]
            self._scheduler.fail(stream, error)

    def _abort(self, group: _Group) -> None:
        """After a fault in the committer itself, trust no replica that it holds, and leave no call
        unanswered. The queues load again on their next call."""
        error = ConnectionFailed("the broker failed before this call's turn came")
        for stream, linked in group.items():
            if stream.phase is COMMITTING:
                linked.fail_calls(OutcomeUnknown("the broker failed during the commit"))
        for stream in list(self._runtime.streams.values()):
            if stream.phase is COMMITTING:
                stream.fail(error)
                self._scheduler.release(stream)
        while self._scheduler.ready:
            entry, _ = self._scheduler.ready.popitem(last=False)
            if isinstance(entry, LinkedCalls):
                entry.fail_pending(error)
                self._links.finish(entry)
            else:
                entry.join_commit()
                self._scheduler.fail(entry, error)
