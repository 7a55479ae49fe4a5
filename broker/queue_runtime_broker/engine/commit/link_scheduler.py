"""Decides how the linked calls on each set of streams get committed.

They wait in the scheduler's ready queue, like a stream. When a committer comes to them, the first
row that applies decides:

    Condition                                   The calls are
    ------------------------------------------  ----------------------------------------------
    they change settings, have been postponed   committed under the locks, by a task that owns
    3 times, or a stream is contended           all their streams
    a stream is not loaded                      postponed while it loads, holding no other stream
    another task owns a stream                  postponed until it is released
    otherwise                                   decided in this group commit
"""

from collections.abc import Sequence
from functools import partial

from queue_runtime.errors import QueueError
from queue_runtime_broker.core.commands import Linked, Reconfigure
from queue_runtime_broker.engine.commit.call import Call
from queue_runtime_broker.engine.commit.linked import LinkedCalls, LinkedRounds
from queue_runtime_broker.engine.commit.locked import commit_locked
from queue_runtime_broker.engine.commit.recovery import not_attempted
from queue_runtime_broker.engine.commit.scheduler import Scheduler
from queue_runtime_broker.engine.commit.stream import COMMITTING, EXCLUSIVE, Stream
from queue_runtime_broker.engine.runtime import Runtime
from queue_runtime_broker.store.protocol import CatalogChange

_MAX_POSTPONEMENTS = 3


class LinkScheduler:
    def __init__(self, runtime: Runtime, scheduler: Scheduler) -> None:
        self._runtime = runtime
        self._scheduler = scheduler
        self.scheduled: dict[LinkedCalls, None] = {}
        """The sets of calls that are ready, postponed or being committed under the locks."""
        self._by_streams: dict[tuple[tuple[str, ...], bool], LinkedCalls] = {}

    def submit(self, call: Call, linked: Linked) -> None:
        names = tuple(sorted(linked.queues()))
        needs_lock = any(type(step.command) is Reconfigure for step in linked.steps)
        if (calls := self._by_streams.get((names, needs_lock))) is None:
            calls = LinkedCalls(names, needs_lock, self._schedule)
            self._by_streams[names, needs_lock] = calls
        calls.submit(call)

    def _schedule(self, calls: LinkedCalls) -> None:
        if calls not in self.scheduled:
            self.scheduled[calls] = None
            self._scheduler.add_ready(calls)

    def wait_for_a_commit(self) -> bool:
        """Whether some calls need a stream that is in a group commit now."""
        streams = self._runtime.streams
        return any(
            name in streams and streams[name].phase is COMMITTING
            for calls in self.scheduled
            for name in calls.names
        )

    def streams_to_commit(self, calls: LinkedCalls) -> list[Stream] | None:
        """The calls' streams, if they can all join the group commit. Then call `finish`."""
        runtime, now = self._runtime, self._runtime.loop.time()
        streams = [stream for name in calls.names if (stream := runtime.streams.get(name))]
        if (
            calls.needs_lock
            or calls.times_postponed >= _MAX_POSTPONEMENTS
            or any(stream.is_contended(now) for stream in streams)
        ):
            runtime.spawn(self._commit_locked(calls))
            return None
        if len(streams) < len(calls.names) or any(stream.replica is None for stream in streams):
            calls.times_postponed += 1
            runtime.spawn(self._load(calls))
            return None
        for stream in streams:
            stream.mark_used(now)
            # Claiming the stream instead would in turn keep other links out of the group commit.
            if stream.phase is EXCLUSIVE:
                calls.times_postponed += 1
                self._scheduler.after_release(stream, partial(self._scheduler.add_ready, calls))
                return None
        return streams

    def finish(self, calls: LinkedCalls) -> None:
        """The calls have had their turn. Those that are still pending wait for another."""
        del self.scheduled[calls]
        calls.times_postponed = 0
        if calls.pending:
            self._schedule(calls)
        elif self._by_streams.get(key := (calls.names, calls.needs_lock)) is calls:
            del self._by_streams[key]

    async def _load(self, calls: LinkedCalls) -> None:
        try:
            for name in calls.names:
                stream = self._runtime.streams.get(name)
                if stream is None or stream.replica is None:
                    await self._scheduler.load(name)
        except Exception as error:
            self._fail(calls, error)
            self.finish(calls)
        else:
            self._scheduler.add_ready(calls)

    async def _commit_locked(self, calls: LinkedCalls) -> None:
        def run_calls(linked: LinkedRounds) -> Sequence[CatalogChange]:
            linked.run_calls(calls)
            changed = [round for round in linked.rounds if round.changed_settings()]
            return [CatalogChange("update", round.catalog_row()) for round in changed]

        runtime = self._runtime
        try:
            async with self._scheduler.owning(calls.names) as streams:
                for stream in streams:
                    stream.mark_used(runtime.loop.time())
                await commit_locked(runtime, streams, run_calls)
        except Exception as error:
            self._fail(calls, error)
        self.finish(calls)

    def _fail(self, calls: LinkedCalls, error: Exception) -> None:
        if not isinstance(error, QueueError):
            self._runtime.failures.report(f"a linked commit on {', '.join(calls.names)}", error)
        calls.fail_pending(not_attempted(error))

    def close(self, error: Exception) -> None:
        for calls in self.scheduled:
            calls.fail_pending(error)
