"""Linked appends: calls with steps on several queues, and the rounds that they tie together."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from queue_runtime._model.limits import MAX_BATCH_MESSAGES
from queue_runtime.errors import QueueError
from queue_runtime_broker.core.commands import Linked, SendFromOutbox
from queue_runtime_broker.core.decisions import transactions
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.commit.call import Call
from queue_runtime_broker.engine.commit.fan_out import fan_out
from queue_runtime_broker.engine.commit.round import Budget, Round, outbox_rows_taken
from queue_runtime_broker.engine.commit.stream import Stream
from queue_runtime_broker.engine.persistence.bodies import Bodies, shared_payloads
from queue_runtime_broker.store.protocol import BLOB_LEVEL, Append

logger = logging.getLogger("queue_runtime.broker")


class LinkedCalls:
    """The pending calls that need one particular set of streams, oldest first."""

    def __init__(
        self, names: tuple[str, ...], needs_lock: bool, on_pending: Callable[["LinkedCalls"], None]
    ) -> None:
        self.names = names
        self.needs_lock = needs_lock
        """The calls change settings, and only a locked commit can update the catalog."""
        self.pending: deque[Call] = deque()
        self.times_postponed = 0
        self.commits_filled = 0
        self._on_pending = on_pending

    def submit(self, call: Call) -> None:
        self.pending.append(call)
        self._on_pending(self)

    def requeue(self, call: Call) -> None:
        self.pending.appendleft(call)
        self._on_pending(self)

    def fail_pending(self, error: Exception) -> None:
        while self.pending:
            self.pending.popleft().fail(error)


class LinkedRounds:
    """Rounds that are committed all or nothing. Usually there is just one."""

    __slots__ = ("_calls", "rounds")

    def __init__(self, rounds: list[Round]) -> None:
        self.rounds = rounds
        self._calls: list[tuple[LinkedCalls, Call]] = []

    def streams(self) -> list[Stream]:
        return [round.stream for round in self.rounds]

    def absorb(self, other: "LinkedRounds") -> None:
        self.rounds += other.rounds
        self._calls += other._calls

    def run_calls(self, calls: LinkedCalls) -> None:
        """Decide linked calls as far as the budget goes, and then each stream's own calls."""
        rounds = {r.stream.name: r for r in self.rounds if r.stream.name in calls.names}
        pending, budget, singly = calls.pending, self.rounds[0].budget, 0
        decided_before = len(self._calls)
        while pending and all(round.expire() for round in rounds.values()):
            if pending[0].future.done():
                pending.popleft()
                continue
            batch = [pending[0]] if singly else _like_calls(pending, budget)
            left = budget.steps, budget.size
            if not _decide(rounds, batch):
                # A batch that used up the budget would otherwise be tried again in every commit.
                budget.steps, budget.size = left
                budget.payload_ids.clear()
                singly = len(batch)
                continue
            singly = max(0, singly - 1)
            budget.steps -= len(batch)
            self._calls += [(calls, pending.popleft()) for _ in batch]
        in_turn = deque(rounds.values())
        if budget.spent() and not budget.extended and len(self._calls) > decided_before:
            # The streams have left the ready queue for this commit, so linked calls that fill every
            # commit would starve their own calls. They take turns to be first in the extra room.
            budget.extend_by_half()
            in_turn.rotate(-calls.commits_filled)
            calls.commits_filled += 1
        for round in in_turn:
            round.run_calls()

    def seal(self, commit_id: bytes, format_level: int) -> list[Append]:
        link = self.rounds[0].replica.stream_id if len(self.rounds) > 1 else 0
        copies = [write for round in self.rounds for write in round.writes if write.payload_id]
        shared = shared_payloads(copies, commit_id) if copies and format_level >= BLOB_LEVEL else {}
        return [round.seal(commit_id, format_level, link, shared) for round in self.rounds]

    def has_rows(self) -> bool:
        return any(round.append.row is not None for round in self.rounds)

    def commit(self, bodies: Bodies) -> None:
        for round in self.rounds:
            round.commit(bodies)
        for _, call in self._calls:
            if call.error is not None:
                call.fail(call.error)
            elif not call.future.done():
                call.future.set_result(call.reply)

    def rollback(self, error: Exception | None = None) -> None:
        """The calls fail with `error`, or else are decided again."""
        for round in self.rounds:
            round.rollback(error)
        for calls, call in reversed(self._calls):
            # A call that was cancelled meanwhile has let go of its steps.
            if call.future.done():
                continue
            if error is not None:
                call.fail(error)
            elif type(_linked(call).steps[0].command) is SendFromOutbox:
                call.fail(outbox_rows_taken())
            else:
                calls.requeue(call)
        self._calls = []

    def fail_calls(self, error: Exception) -> None:
        for round in self.rounds:
            round.fail_calls(error)
        for _, call in self._calls:
            call.fail(error)


def _linked(call: Call) -> Linked:
    assert isinstance(call.command, Linked)
    return call.command


def _like_calls(pending: deque[Call], budget: Budget) -> list[Call]:
    """The first call, and those behind it that can be decided with it as one batch."""
    first = pending[0]
    if len(pending) == 1 or (shape := transactions.shape_of(_linked(first), first.actor)) is None:
        return [first]
    steps, size, copies = min(budget.steps, MAX_BATCH_MESSAGES), budget.size, budget.steps
    batch: list[Call] = []
    slots = set()
    for call in pending:
        if call.future.done():
            break
        linked = _linked(call)
        for _, command in linked.steps:
            steps -= transactions.item_count(command)
        slot = linked.request.slot if linked.request else call
        if steps < 0 or size <= 0 or copies <= 0 or slot in slots:
            break
        if transactions.shape_of(linked, call.actor) != shape:
            break
        slots.add(slot)
        batch.append(call)
        size -= call.size
        for plan in linked.fan_outs.values():
            copies -= len(plan.copies)
    return batch or [first]


def _decide(rounds: dict[str, Round], batch: Sequence[Call]) -> bool:
    """Give each call its reply or its error. False if the batch must be decided singly instead."""
    savepoints = [(round, round.savepoint()) for round in rounds.values()]
    try:
        for call in batch:
            linked, call.error = _linked(call), None
            first = rounds[linked.steps[0].queue]
            call.reply = transactions.earlier_replies(first.state, linked, first.now, call.actor)
            if call.reply is not None:
                return len(batch) == 1
        _run_steps(rounds, batch)
    except Exception as error:
        for round, savepoint in savepoints:
            round.rollback_to(savepoint)
        if len(batch) > 1:
            return False
        if not isinstance(error, QueueError):
            logger.exception("a linked call on queues %s failed unexpectedly", list(rounds))
        batch[0].reply, batch[0].error = None, error
    return True


def _run_steps(rounds: dict[str, Round], batch: Sequence[Call]) -> None:
    replies_by_step: list[list[Any]] = []
    for index, steps in enumerate(zip(*[_linked(call).steps for call in batch], strict=True)):
        queue = steps[0].queue
        commands = [(step.command, call.actor) for step, call in zip(steps, batch, strict=True)]
        try:
            replies_by_step.append(rounds[queue].execute_all(commands))
        except QueueError as error:
            # The core's refusals say "this queue", which does not tell one of several from another.
            error.args = (f"{names.described(queue)}: {error}",)
            raise
        if index in _linked(batch[0]).fan_outs:
            plans = [_linked(call).fan_outs[index] for call in batch]
            fan_out(
                rounds, queue, list(zip(plans, replies_by_step[-1], strict=True)), batch[0].actor
            )
    for call, replies in zip(batch, zip(*replies_by_step, strict=True), strict=True):
        call.reply = list(replies)
        for queue, event in transactions.closing_events(_linked(call), replies, call.actor):
            rounds[queue].record([event])
