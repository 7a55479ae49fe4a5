"""One stream's share of one commit.

A round decides commands against the replica and applies their events in memory at once, so that
each command sees those before it. `seal` turns the events into one log row. Then `commit` answers
the callers, or `rollback` restores the state from its journal.
"""

import logging
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import starmap
from typing import Any, NamedTuple, TypeVar

import msgspec

from queue_runtime._model.limits import MAX_BATCH_MESSAGES
from queue_runtime.errors import QueueError
from queue_runtime_broker.core.batching import ActorCommand, batch_key, decide_batch
from queue_runtime_broker.core.commands import (
    AcceptSession,
    Actor,
    BodyWrite,
    Command,
    Decision,
    PeekNext,
    Receive,
    SendFromOutbox,
    Superseded,
)
from queue_runtime_broker.core.decide import decide
from queue_runtime_broker.core.decisions.expiry import expire
from queue_runtime_broker.core.events import RUNS_LEVEL, Erased, Event, RunsEnabled, format_level_of
from queue_runtime_broker.core.evolve import evolve
from queue_runtime_broker.core.state import queue_state
from queue_runtime_broker.engine.commit.call import Call
from queue_runtime_broker.engine.commit.stream import Stream
from queue_runtime_broker.engine.commit.wall_time import command_in_log_time, reply_in_wall_time
from queue_runtime_broker.engine.log_clock import LogClock
from queue_runtime_broker.engine.persistence.bodies import Bodies, Shared, rows_of, size_of
from queue_runtime_broker.engine.persistence.log import marks_of, row_after, steps_of
from queue_runtime_broker.engine.persistence.replica import Replica
from queue_runtime_broker.store.protocol import BLOB_LEVEL, Append, CatalogRow

logger = logging.getLogger("queue_runtime.broker")

R = TypeVar("R")

ROUNDS_BEFORE_INTERLEAVING = 8
"""Lapsed deadlines get this many whole rounds before calls share the rounds with them."""

RECENT_ROW_MS = 10
"""After a log row this recent, a waiter parks without a check of the head. Any later row is
announced by a notification, as it would be to a waiter that had parked at the time of this one."""

_NOTHING_SHARED: Mapping[int, Shared] = {}


def _takes_from_the_front(call: Call) -> bool:
    return isinstance(call.command, (Receive, AcceptSession, PeekNext))


def outbox_rows_taken() -> Superseded:
    return Superseded("another process may have sent these rows of the outbox")


class Budget:
    """What is left of a commit's size. The command that crosses the limit is the last.

    `size` is bytes of bodies. `steps` counts work: one for each call, and one for each message that
    an event changes. It has nothing to do with a stream's `Step` or the steps of a linked call.
    """

    __slots__ = ("_full", "extended", "payload_ids", "size", "steps")

    def __init__(self, steps: int, size: int) -> None:
        self.steps = steps
        self.size = size
        self.extended = False
        """Once the budget is extended, no further stream may join the commit."""
        self.payload_ids: set[int] = set()
        """The shared payloads that have been counted."""
        self._full = steps, size

    def spent(self) -> bool:
        return self.steps <= 0 or self.size <= 0

    def extend_by_half(self) -> None:
        steps, size = self._full
        self.steps, self.size, self.extended = max(1, steps // 2), max(1, size // 2), True


class Savepoint(NamedTuple):
    state: queue_state.Savepoint
    events: int
    writes: int
    outbox_ids: int
    steps: int


class Round:
    __slots__ = (
        "_bytes_stored",
        "_calls",
        "_check_deadlines",
        "_events",
        "_interleaving",
        "_outbox_ids",
        "_served_waiters",
        "_settings",
        "_skew",
        "_start",
        "_steps",
        "append",
        "budget",
        "now",
        "replica",
        "state",
        "stream",
        "writes",
    )

    append: Append
    """Set by `seal`."""

    def __init__(
        self, stream: Stream, replica: Replica, clock: LogClock, wall_time: int, budget: Budget
    ) -> None:
        self.stream = stream
        self.replica = replica
        self.state = state = replica.state
        self._skew = clock.skew(replica.stream_id)
        """Log time minus wall time. Commands and replies hold wall time, and the state log time."""
        now = wall_time + self._skew
        self.now = now if now > replica.time else replica.time
        self.budget = budget
        self._events: list[Event] = []
        self.writes: list[BodyWrite] = []
        self._calls: list[Call] = []
        self._served_waiters: list[Call] = []
        self._steps = 0
        self._check_deadlines = True
        """Whether the state has changed since it was last found to have no lapsed deadline."""
        self._interleaving = False
        """Whether calls are being decided although some lapsed deadlines are not applied yet."""
        self._bytes_stored = state.totals.bytes_stored
        self._settings = state.settings
        self._outbox_ids: Sequence[int] = ()
        self._start = state.savepoint()

    def expire(self) -> bool:
        """Apply lapsed deadlines, and say whether the round has room for another command.

        Normally no command is decided until every lapsed deadline is applied. When very many lapse
        together, each round applies a full share of them and then gives calls half a share.
        """
        budget = self.budget
        while budget.steps > 0 and budget.size > 0:
            if self._interleaving or not self._check_deadlines:
                return True
            if not (self.state.is_overdue(self.now) and (events := expire(self.state, self.now))):
                self.replica.overdue_rounds, self._check_deadlines = 0, False
                return True
            self.record(events)
            if budget.spent():
                self.replica.overdue_rounds += 1
                if self.replica.overdue_rounds > ROUNDS_BEFORE_INTERLEAVING:
                    budget.extend_by_half()
                    self._interleaving = self.state.is_overdue(self.now)
        return False

    def execute(self, command: Command[R], actor: Actor) -> R:
        """Run a command that has no `Call`. Use this only after `expire` has returned True."""
        decision = decide(self.state, command_in_log_time(command, self._skew), self.now, actor)
        self._adopt(decision)
        if type(command) is SendFromOutbox:
            self._outbox_ids = [*self._outbox_ids, *command.outbox_ids]
        return decision.reply

    def execute_all(self, commands: list[ActorCommand]) -> list[Any]:
        """`execute` each of these commands of one type, as a batch where that is possible."""
        if len(commands) > 1:
            keys, counts = zip(*starmap(batch_key, commands), strict=True)
            alike = all(counts) and len(set(keys)) == 1
            if alike and (replies := self._execute_batch(commands, counts)) is not None:
                return replies
        return list(starmap(self.execute, commands))

    def savepoint(self) -> Savepoint:
        return Savepoint(
            self.state.savepoint(),
            len(self._events),
            len(self.writes),
            len(self._outbox_ids),
            self._steps,
        )

    def rollback_to(self, savepoint: Savepoint) -> None:
        """Undo what was executed since the savepoint. The budget that it used stays used."""
        self.state.rollback_to(savepoint.state)
        del self._events[savepoint.events :], self.writes[savepoint.writes :]
        self._outbox_ids = self._outbox_ids[: savepoint.outbox_ids]
        self._steps, self._check_deadlines = savepoint.steps, True

    def changed_settings(self) -> bool:
        return self.state.settings is not self._settings

    def catalog_row(self) -> CatalogRow:
        settings, totals = msgspec.json.encode(self.state.settings), self.state.totals
        name, stream_id = self.stream.name, self.replica.stream_id
        return CatalogRow(name, stream_id, settings, totals.created_at, totals.updated_at)

    def run_calls(self) -> None:
        """Decide the stream's pending calls and woken waiters, as far as the budget goes."""
        stream, pending, waiters = self.stream, self.stream.pending, self.stream.waiters
        stream.take_due()
        # Waiters that the last commit had no room for go first, or a flood would starve them.
        has_room = self.expire() and (not waiters.woken or self._serve_waiters())
        # These calls cannot be answered until all lapsed deadlines are applied, in a later round.
        postponed: list[Call] = []
        # This many calls at the front could not be batched, and are decided one at a time.
        singly = 0
        while has_room and pending:
            call = pending[0]
            # A new receive must not take what an earlier one is waiting for.
            if waiters.woken and _takes_from_the_front(call) and not self._serve_waiters():
                break
            if not singly and len(pending) > 1:
                singly = self._run_batch(pending)
                if not singly:
                    has_room = self.expire()
                    continue
            if singly:
                singly -= 1
            if not call.future.done() and not self._try(call):
                if call.may_wait:
                    waiters.park(call)
                    self.budget.steps -= 1
                else:
                    postponed.append(call)
            pending.popleft()
            has_room = self.expire()
        if postponed:
            pending.extendleft(reversed(postponed))
        if waiters.woken and self.expire():
            self._serve_waiters()

    def _run_batch(self, pending: deque[Call]) -> int:
        """Decide the calls at the front that share a `batch_key` as one command.

        Return 0 if that was done, and otherwise how many calls to decide one at a time.
        """
        if self._interleaving and _takes_from_the_front(pending[0]):
            return 1
        kind, _ = batch_key(pending[0].command, pending[0].actor)
        steps, size = min(self.budget.steps, MAX_BATCH_MESSAGES), self.budget.size
        batch, counts = [], []
        for call in pending:
            command, actor = call.command, call.actor
            other, count = batch_key(command, actor)
            steps -= count
            if other != kind or not count or steps < 0 or size <= 0 or call.future.done():
                break
            batch.append((command, actor))
            counts.append(count)
            size -= call.size
        if len(batch) < 2:
            return 1
        if (replies := self._execute_batch(batch, counts)) is None:
            return len(batch)
        self.budget.steps -= len(replies)
        for reply in replies:
            call = pending.popleft()
            call.reply, call.error = reply, None
            self._calls.append(call)
        return 0

    def _execute_batch(self, batch: list[ActorCommand], counts: Sequence[int]) -> list[Any] | None:
        if self._skew:
            batch = [(command_in_log_time(each, self._skew), actor) for each, actor in batch]
        if (decision := decide_batch(self.state, batch, counts, self.now)) is None:
            return None
        self._adopt(decision)
        return decision.reply

    def _serve_waiters(self) -> bool:
        """Give woken waiters what there is, in this commit. False if the budget ran out first."""
        waiters = self.stream.waiters
        for call in waiters.to_retry():
            if call.future.done():
                waiters.unpark(call)
            elif self._try(call):
                waiters.unpark(call)
                self._served_waiters.append(call)
                if not self.expire():
                    return False
        return self.expire()

    def _try(self, call: Call) -> bool:
        """Decide a call. False if it has no answer yet.

        Such a try costs no step, or a long line of waiters would never be tried to its end.
        """
        try:
            command = command_in_log_time(call.command, self._skew) if self._skew else call.command
            decision = decide(self.state, command, self.now, call.actor)
        except Exception as error:
            if not isinstance(error, QueueError):
                logger.exception("a command on queue %r failed unexpectedly", self.stream.name)
            call.reply, call.error = None, error
        else:
            if self._interleaving and self._depends_on_deadlines(call, decision.reply):
                return False
            self._adopt(decision)
            if type(command) is SendFromOutbox:
                self._outbox_ids = [*self._outbox_ids, *command.outbox_ids]
            if call.may_wait and not decision.reply:
                return False
            call.reply, call.error = decision.reply, None
        self.budget.steps -= 1
        self._calls.append(call)
        return True

    def _depends_on_deadlines(self, call: Call, reply: Any) -> bool:
        """Whether a reply would be wrong because some lapsed deadlines are not applied yet."""
        if not _takes_from_the_front(call):
            return False
        if isinstance(reply, list) and any(0 < g.entry.expires_at() <= self.now for g in reply):
            return True
        return not reply

    def _adopt(self, decision: Decision[Any]) -> None:
        if decision.events:
            self.record(decision.events)
        if decision.writes:
            self.writes += decision.writes
            self.budget.size -= size_of(decision.writes, self.budget.payload_ids)

    def record(self, events: list[Event]) -> None:
        steps, waiters = 0, self.stream.waiters
        for event in events:
            touched_sessions = evolve(self.state, event, self.now)
            if waiters.lists:
                waiters.wake(touched_sessions)
            if type(event) is Erased:
                self.replica.note_erased(event)
            steps += steps_of(event)
        self._events += events
        self._check_deadlines = True
        self._steps += steps
        self.budget.steps -= steps

    def needs_append(self) -> bool:
        """False if the round changed nothing and answers nobody, and the head is a recent row."""
        return bool(self._events or self._calls) or self.now - self.replica.time > RECENT_ROW_MS

    def seal(
        self,
        commit_id: bytes,
        format_level: int,
        link: int = 0,
        shared: Mapping[int, Shared] = _NOTHING_SHARED,
    ) -> Append:
        """End the round, and return what the store must append for it.

        With no events, the append only checks that the replies came from the latest state.
        """
        stream, head, events = self.replica.stream_id, self.replica.head, self._events
        if not events:
            self.append = Append(stream, head, link=link)
            return self.append
        # A queue begins to use runs with its first log row at a format level that allows them.
        totals = self.state.totals
        if not totals.uses_runs and format_level >= RUNS_LEVEL and not totals.deleted:
            self.record([RunsEnabled()])
        self.append = Append(
            stream,
            head,
            row_after(stream, head, self.now, commit_id, events),
            rows_of(stream, self.writes, shared) if self.writes else (),
            marks_of(events),
            self._skew,
            link,
            max(BLOB_LEVEL if shared else 1, *map(format_level_of, events)),
            self._outbox_ids,
        )
        return self.append

    def commit(self, bodies: Bodies) -> None:
        """The append is durable: keep the changes and answer the callers."""
        replica = self.replica
        if self.append.row is not None:
            replica.advance(self.append.row, self._steps, self._bytes_stored)
        if self.writes and not self.state.settings.is_topic:
            sent = [(w.number, w.payload) for w in self.writes if w.message_id is not None]
            bodies.remember(replica, sent)
        for call in self._calls:
            if call.error is not None:
                call.fail(call.error)
                continue
            call.replica = replica
            if self._skew:
                call.reply = reply_in_wall_time(call.command, call.reply, self._skew)
            if call.future.done():
                call.release_undelivered()
            else:
                call.future.set_result(call.reply)

    def rollback(self, error: Exception | None = None) -> None:
        """The append did not happen. The calls fail with `error`, or else are decided again."""
        self.state.rollback_to(self._start)
        if error is None:
            self._requeue_calls()
        else:
            self.fail_calls(error)
        self._calls = self._served_waiters = []
        self.stream.waiters.wake_all()

    def fail_calls(self, error: Exception) -> None:
        for call in self._calls:
            call.fail(error)

    def _requeue_calls(self) -> None:
        """Put each call back where it was, so that a waiter keeps its place."""
        served_waiters = set(self._served_waiters)
        for call in reversed(self._calls):
            if type(call.command) is SendFromOutbox:
                call.fail(outbox_rows_taken())
            elif call.may_wait and call in served_waiters:
                self.stream.waiters.park(call, first=True)
            else:
                self.stream.pending.appendleft(call)
