"""Group commit: the tasks of an engine that append for many streams at once.

Theory of operation
-------------------

A *stream* is one queue's log, and the `Stream` object that schedules work on it. Its *head* is the
log's last row. Its *replica* is this process's copy of the queue's state, which may be behind the
log if another process writes too. A *call* is a command with the future that its caller awaits.

A call is added to its stream's pending calls, and the stream joins the ready queue
(`Scheduler.ready`). A *committer* is a task that repeats four steps (`group_commit.py`):

1. It takes streams from the ready queue until the commit's budget is spent, and opens a `Round` on
   each. A round decides the stream's calls and applies their events in memory.
2. It sends every round's log row to the store in one transaction. Each row names the head that it
   expects, and the store gives a verdict for each stream.
3. An accepted round is committed, which answers its callers. A refused round is rolled back, and
   its calls are decided again later, against the newer state.
4. It releases the streams. Those with calls that arrived meanwhile join the ready queue again.

So one commit carries whatever arrived during the last one, and no timer adds latency. A round
without events still has its head checked, so no reply rests on a stale replica. Step 2 is left out
only if long polls have parked and nothing else has happened (`Round.needs_append`).

There is a committer for each append that the store can make at a time: two on PostgreSQL, so that
one commit is decided and its callers run while the database writes the other. A stream belongs to
one commit from step 1 to step 4, so two commits never share a stream, and neither depends on the
other's outcome. An append waits for no stream's lock, so they cannot deadlock.

The database syncs one commit at a time, so a second one pays only if the process has about as much
to do as the database. A commit therefore starts beside another only with enough work to fill half
the time of an append. With less, or on a slow disk, its calls wait and share the next commit.

A committer never waits for a single stream. A stream that has to load, catch up with another
process, wait for the database's lock or learn the outcome of a commit does so in a task of its
own, which `scheduler.py` starts. So not every commit passes through here: a stream that commits
under its lock runs the same rounds in `locked.py`.

A *linked call* has steps on several streams. It waits in the ready queue too (`link_scheduler.py`),
and ties the rounds of its streams together. The store gives linked rounds one verdict, and they are
committed, rolled back or recovered as one. A step that is refused undoes its call alone, back to a
savepoint in each round (`linked.py`). While a linked call waits for a stream that is in one commit,
no other commit starts. Otherwise its streams could take turns in the two, and never be free
together.

What a failure leads to (`Verdict` in `store/protocol.py` explains the first three words):

    The store says           The round is              The stream then
    -----------------------  ------------------------  ------------------------------------------
    CONFLICT                 rolled back, to retry     catches up, and commits under its lock
    BUSY or CLOCK            rolled back, to retry     commits once under its lock
    OutcomeUnknown           left open                 finds out the outcome (`recovery.py`)
    another transient error  rolled back, calls fail   keeps its waiters, and tries in a second
    a permanent error        rolled back, calls fail   is stopped for two seconds, then reloaded

After a permanent error in a commit of several streams, each first tries alone under its lock, so
that one stream's fault does not fail the others.
"""

import asyncio
import math

from queue_runtime.errors import ConnectionFailed
from queue_runtime_broker.engine.commit.group_commit import GroupCommit
from queue_runtime_broker.engine.commit.link_scheduler import LinkScheduler
from queue_runtime_broker.engine.commit.linked import LinkedCalls
from queue_runtime_broker.engine.commit.scheduler import Scheduler
from queue_runtime_broker.engine.runtime import Runtime

# Roughly what the process spends on a round and on a call, with the caller's part.
ROUND_SECONDS = 70e-6
CALL_SECONDS = 30e-6

TURNS_FOR_A_REQUEST = 5
"""The turns of the event loop in which a reply leaves and the client's next request becomes a call.

A busy server on SQLite lets them pass between commits. Otherwise its clients form two groups that
take turns, and the second commit costs more than it overlaps, as both threads need the GIL.
"""


class Committers:
    def __init__(self, runtime: Runtime, scheduler: Scheduler, links: LinkScheduler) -> None:
        self._runtime = runtime
        self._scheduler = scheduler
        self._links = links
        self._count = runtime.store.concurrent_appends
        self._in_flight = 0
        gathers = runtime.options.server and self._count == 1
        self._turns_between_commits = TURNS_FOR_A_REQUEST if gathers else 1

    def start(self) -> None:
        for _ in range(self._count):
            self._runtime.spawn(self._run())

    async def _run(self) -> None:
        task, scheduler = asyncio.current_task(), self._scheduler
        assert task is not None
        while True:
            if scheduler.ready:
                # The callers just answered get to submit their next calls, and share this commit.
                for _ in range(self._turns_between_commits):
                    await asyncio.sleep(0)
            # If this waits although streams are ready, the other committer takes them when done.
            while not scheduler.ready or (self._in_flight and not self._may_overlap()):
                await scheduler.wait_for_work()
            commit, share = GroupCommit(self._runtime, scheduler, self._links), self._share()
            self._in_flight += 1
            try:
                commit.decide(share)
                if scheduler.ready:
                    scheduler.wake_committer()
                await commit.append()
            except (Exception, asyncio.CancelledError) as error:
                if task.cancelling():
                    raise
                self._runtime.failures.report("the committer", error)
                self._abort(commit)
            finally:
                self._in_flight -= 1

    def _may_overlap(self) -> bool:
        enough = self._has_work_for(self._runtime.store.append_seconds / 2)
        return enough and not self._links.wait_for_a_commit()

    def _share(self) -> int:
        """How many entries of the ready queue the next commit takes.

        Callers that are answered together call again together. So if one commit took them all,
        the other committer would never find work, and the process would idle during each commit.
        """
        ready = len(self._scheduler.ready)
        if ready == 1 or self._count == 1 or self._in_flight or self._links.scheduled:
            return ready
        if not self._has_work_for(self._runtime.store.append_seconds):
            return ready
        return math.ceil(ready / self._count)

    def _has_work_for(self, seconds: float) -> bool:
        for entry in self._scheduler.ready:
            seconds -= ROUND_SECONDS + CALL_SECONDS * len(entry.pending)
            if seconds <= 0:
                return True
        return False

    def _abort(self, commit: GroupCommit) -> None:
        """Fail the ready queue's calls too, or a fault that recurs would keep them waiting."""
        error = ConnectionFailed("the broker failed before this call's turn came")
        commit.abort(error)
        while self._scheduler.ready:
            entry, _ = self._scheduler.ready.popitem(last=False)
            if isinstance(entry, LinkedCalls):
                entry.fail_pending(error)
                self._links.finish(entry)
            else:
                entry.join_commit()
                self._scheduler.fail(entry, error)
