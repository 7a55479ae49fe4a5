"""Remembering the outcome of a request, so that a retry gets that outcome and has no effect.

A client has a pool of slots. It runs one call at a time in each, and numbers the calls. So the
latest outcome of each slot is all that a queue needs to remember.

A node that passes a call to another may give up on it and run it elsewhere. The first copy must
then never run, however late it is decided. A fence shuts it out for as long as outcomes are kept,
and its deadline does after that.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from queue_runtime._model import validation
from queue_runtime._model.arguments import Request
from queue_runtime.errors import InvalidArgument, Throttled
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.commands import Actor, Command, Decision, SendReply
from queue_runtime_broker.core.decisions import receiving, sessions, settling
from queue_runtime_broker.core.decisions.registry import decides
from queue_runtime_broker.core.events import OutcomeRecorded
from queue_runtime_broker.core.settings import MAX_OUTCOMES
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.records import Outcome, deadline_of
from queue_runtime_broker.core.tokens import name_digest

_STORED_NAMES: dict[type, str] = {
    cmd.Send: "Send",
    cmd.CancelScheduled: "CancelScheduled",
    cmd.Receive: "Receive",
    cmd.Settle: "Settle",
    cmd.AcceptSession: "AcceptSession",
    cmd.SetSessionState: "SetSessionState",
    cmd.Transaction: "Transaction",
}
"""The commands that a client can give a request. Logged slots are hashed from these names."""


class PassedRequest(Request, frozen=True):
    """The request of a call that one node has passed to another."""

    connection_id: bytes
    deadline: int


class Fence(Command[list[bool]]):
    """Refuse every call that was passed over these connections, from now on.

    Replies whether each of the requests in doubt has an outcome, which is now final.
    """

    connection_ids: Sequence[bytes]
    in_doubt: Sequence[tuple[bytes, int]] = ()
    """Each is a result of `slot_of`, and a request's number."""


@decides(Fence)
def fence(state: QueueState, command: Fence, now: int, actor: Actor) -> Decision[list[bool]]:
    has_run = [
        (outcome := state.outcomes.get(slot)) is not None and outcome.number == number
        for slot, number in command.in_doubt
    ]
    return Decision([OutcomeRecorded(each, 0) for each in command.connection_ids], has_run)


@lru_cache(maxsize=4096)
def slot_of(kind: type, actor: str, name: str) -> bytes:
    """Each actor and each kind of command has its own slots, so none reads another's outcome."""
    return name_digest(f"{_STORED_NAMES.get(kind, 'Other')} {actor}", name)


def earlier_outcome(state: QueueState, slot: bytes, request: Request, now: int) -> Outcome | None:
    validation.whole_number("a request's number", request.number, 0, 2**63 - 1)
    if isinstance(request, PassedRequest):
        _check_not_stale(state, request, now)
    outcome = state.outcomes.get(slot)
    if outcome is None:
        _check_room(state, now)
    elif outcome.until > now and outcome.number >= request.number:
        if outcome.number > request.number:
            raise InvalidArgument("a later request has superseded this one")
        return outcome
    return None


def _check_not_stale(state: QueueState, request: PassedRequest, now: int) -> None:
    if now > request.deadline or state.outcomes.get(request.connection_id) is not None:
        raise Throttled("the call took too long to reach the queue's owner; try again")


def _check_room(state: QueueState, now: int) -> None:
    if len(state.outcomes.values) >= MAX_OUTCOMES:
        oldest = state.outcome_expiry.first() or b""
        if deadline_of(oldest) > now:
            raise Throttled(
                f"the queue remembers {MAX_OUTCOMES:,} idempotency keys, which is the limit; "
                "each lapses after five minutes"
            )


def send_values(replies: Iterable[SendReply]) -> tuple[int, ...]:
    return tuple([-sent.sequence if sent.duplicate else sent.sequence for sent in replies])


def send_replies(values: Iterable[int]) -> list[SendReply]:
    return [SendReply(abs(value), value < 0) for value in values]


def outcome_events(
    slot: bytes, number: int, command: Command[Any], reply: Any, actor: Actor
) -> list[OutcomeRecorded]:
    if reply is None:
        return [OutcomeRecorded(slot, number)] if not isinstance(command, cmd.AcceptSession) else []
    if isinstance(command, cmd.Send):
        return [OutcomeRecorded(slot, number, send_values(reply))]
    if isinstance(command, cmd.Receive) and reply and not command.consume:
        return [OutcomeRecorded(slot, number, receiving.receive_values(command, reply), actor.salt)]
    if isinstance(command, cmd.AcceptSession):
        return [OutcomeRecorded(slot, number, (), actor.salt, reply.key.session_id)]
    return []


def repeat(
    state: QueueState, command: Command[Any], now: int, slot: bytes, outcome: Outcome
) -> Decision[Any] | None:
    """Give the first reply again. If its locks have ended, return None to decide it afresh."""
    if isinstance(command, cmd.Send):
        if len(outcome.values) != len(command.new_messages):
            raise InvalidArgument("this idempotency key was used for a batch of another size")
        return Decision([], send_replies(outcome.values))
    if not isinstance(command, (cmd.Receive, cmd.AcceptSession)):
        return Decision([], None)
    again = _locks_again(state, command, now, outcome)
    if again is not None and again.reply and not outcome.repeated:
        facts = outcome.number, outcome.values, outcome.salt, outcome.session
        again.events.append(OutcomeRecorded(slot, *facts, repeated=True))
    return again


def _locks_again(
    state: QueueState, command: cmd.Receive | cmd.AcceptSession, now: int, outcome: Outcome
) -> Decision[Any] | None:
    if not outcome.values and outcome.session is None:
        return None  # The first reply was never delivered, and its locks were released.
    if isinstance(command, cmd.AcceptSession):
        return sessions.accept_again(state, command, now, outcome)
    return receiving.receive_again(state, command, now, outcome)


@decides(cmd.ReleaseUndelivered)
def release_undelivered(
    state: QueueState, command: cmd.ReleaseUndelivered, now: int, actor: Actor
) -> Decision[None]:
    forgotten = []
    if request := command.undelivered.request:
        slot = slot_of(type(command.undelivered), actor.name, request.slot)
        outcome = state.outcomes.get(slot)
        if outcome is None or outcome.number != request.number or outcome.repeated:
            return Decision([], None)
        forgotten.append(OutcomeRecorded(slot, request.number))
    if isinstance(command.undo, cmd.Settle):
        decision = settling.settle(state, command.undo, now, actor)
    else:
        decision = sessions.close(state, command.undo, now, actor)
    if decision.events:
        decision.events += forgotten
    return decision
