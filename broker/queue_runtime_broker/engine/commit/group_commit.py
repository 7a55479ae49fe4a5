"""One transaction for many streams: deciding their calls, appending, and acting on the verdicts.

`committer.py` has the theory of operation.
"""

import asyncio

from queue_runtime.errors import OutcomeUnknown, TransientError
from queue_runtime_broker.engine.commit.link_scheduler import LinkScheduler
from queue_runtime_broker.engine.commit.linked import LinkedCalls, LinkedRounds
from queue_runtime_broker.engine.commit.loading import catch_up, mark_contended
from queue_runtime_broker.engine.commit.recovery import interrupted, resolve_unknown_outcome
from queue_runtime_broker.engine.commit.round import Round
from queue_runtime_broker.engine.commit.scheduler import Scheduler
from queue_runtime_broker.engine.commit.stream import COMMITTING, Stream
from queue_runtime_broker.engine.runtime import Runtime
from queue_runtime_broker.store.protocol import Append, Verdict


class GroupCommit:
    def __init__(self, runtime: Runtime, scheduler: Scheduler, links: LinkScheduler) -> None:
        self._runtime = runtime
        self._scheduler = scheduler
        self._links = links
        self._budget = runtime.budget()
        self._wall_time = 0
        self._streams: dict[Stream, Round | LinkedRounds | None] = {}
        """The streams that this commit owns, each with what is committed or rolled back as one:
        its own round, or the rounds that linked calls have tied it to."""

    def decide(self, most: int) -> None:
        """Take up to `most` entries from the ready queue, as far as the budget goes."""
        ready, budget = self._scheduler.ready, self._budget
        # Every call in this commit has arrived by now, so one reading serves them all.
        self._wall_time = self._runtime.log_clock.wall_time()
        while ready and most and not (budget.spent() or budget.extended):
            most -= 1
            entry, _ = ready.popitem(last=False)
            if isinstance(entry, LinkedCalls):
                self._decide_linked_calls(entry)
                continue
            round = self._open_round(entry)
            try:
                round.run_calls()
            except Exception as error:
                self._fail(round, error)

    def _open_round(self, stream: Stream) -> Round:
        stream.join_commit()
        # If the round cannot be opened, `abort` still has to release the stream.
        self._streams[stream] = None
        assert stream.replica is not None
        clock = self._runtime.log_clock
        round = Round(stream, stream.replica, clock, self._wall_time, self._budget)
        self._streams[stream] = round
        return round

    def _decide_linked_calls(self, calls: LinkedCalls) -> None:
        if (streams := self._links.streams_to_commit(calls)) is None:
            return
        try:
            linked, *others = dict.fromkeys([self._join_link(stream) for stream in streams])
            for other in others:
                linked.absorb(other)
                self._streams.update(dict.fromkeys(other.streams(), linked))
            linked.run_calls(calls)
        except Exception as error:
            calls.fail_pending(error)
            if (failed := self._streams.get(streams[0])) is None:
                raise
            self._fail(failed, error)
        finally:
            self._links.finish(calls)

    def _join_link(self, stream: Stream) -> LinkedRounds:
        """Open a round on the stream, unless it has one in this commit already."""
        if (rounds := self._streams.get(stream)) is None:
            self._scheduler.ready.pop(stream, None)
            rounds = self._open_round(stream)
        self._streams[stream] = linked = _as_link(rounds)
        return linked

    async def append(self) -> None:
        """Send the rounds to the store, and commit or roll back each by its verdict."""
        if not any(map(_needs_append, self._streams.values())):
            # Only long polls have parked. The check of the head would hold up their next send.
            for stream in self._streams:
                self._scheduler.release(stream)
            return
        sealed, appends = self._seal()
        if not sealed:
            return
        try:
            verdicts = await self._runtime.store.append(appends)
        except asyncio.CancelledError:
            for rounds in sealed:
                rounds.rollback(interrupted())
            raise
        except Exception as error:
            for rounds in sealed:
                self._after_failed_append(_as_link(rounds), error, alone=len(appends) == 1)
            return
        bodies, accepted, refused = self._runtime.bodies, Verdict.ACCEPTED, {}
        for rounds, first in sealed.items():
            if verdicts[first] is accepted:
                rounds.commit(bodies)
            else:
                refused[rounds] = verdicts[first]
        # Releasing can wake a committer. It comes second, so that the callers just answered run
        # before that committer does, and their next calls share its commit.
        for stream, owner in self._streams.items():
            if owner not in refused:
                self._scheduler.release(stream)
        for rounds, verdict in refused.items():
            self._retry(_as_link(rounds), verdict)

    def _seal(self) -> tuple[dict[Round | LinkedRounds, int], list[Append]]:
        """Return the appends, and the index of the first that belongs to each round or link."""
        random, level = self._runtime.random, self._runtime.store.format_level
        sealed: dict[Round | LinkedRounds, int] = {}
        appends: list[Append] = []
        for rounds in dict.fromkeys(self._streams.values()):
            assert rounds is not None
            first = len(appends)
            try:
                if isinstance(rounds, Round):
                    appends.append(rounds.seal(random(16), level))
                else:
                    appends += rounds.seal(random(16), level)
                sealed[rounds] = first
            except Exception as error:
                self._fail(rounds, error)
        return sealed, appends

    def _retry(self, linked: LinkedRounds, verdict: Verdict) -> None:
        runtime, scheduler = self._runtime, self._scheduler
        linked.rollback()
        for stream in linked.streams():
            if verdict is Verdict.CONFLICT:
                mark_contended(runtime, stream)
                # Catch up before taking the lock, because there may be a long way to go.
                scheduler.run_in_own_task([stream], catch_up(runtime, stream, runtime.store))
            else:
                # The lock's holder may be only a snapshot, which is no reason to keep taking it.
                stream.was_refused = True
                scheduler.release(stream)

    def _after_failed_append(self, linked: LinkedRounds, error: Exception, *, alone: bool) -> None:
        if isinstance(error, OutcomeUnknown) and linked.has_rows():
            recovery = resolve_unknown_outcome(self._runtime, linked)
            self._scheduler.run_in_own_task(linked.streams(), recovery)
        elif isinstance(error, OutcomeUnknown) or not (alone or isinstance(error, TransientError)):
            # A read can simply be repeated, and a fault of one stream must not fail the others.
            # Treating it as BUSY makes each stream try again alone, under its lock.
            self._retry(linked, Verdict.BUSY)
        else:
            self._fail(linked, error)

    def _fail(self, rounds: Round | LinkedRounds, error: Exception) -> None:
        rounds.rollback(error)
        for stream in _as_link(rounds).streams():
            del self._streams[stream]
            self._scheduler.fail(stream, error)

    def abort(self, error: Exception) -> None:
        """After a fault in this code, trust no replica that the commit still owns, and leave none
        of their calls unanswered. The queues load again on their next call."""
        for stream, rounds in self._streams.items():
            if stream.phase is COMMITTING:
                if rounds is not None:
                    rounds.fail_calls(OutcomeUnknown("the broker failed during the commit"))
                stream.fail(error)
                self._scheduler.release(stream)


def _as_link(rounds: Round | LinkedRounds) -> LinkedRounds:
    return LinkedRounds([rounds]) if isinstance(rounds, Round) else rounds


def _needs_append(rounds: Round | LinkedRounds | None) -> bool:
    return not isinstance(rounds, Round) or rounds.needs_append()
