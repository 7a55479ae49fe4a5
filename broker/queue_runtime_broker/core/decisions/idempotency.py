"""Remembering the outcome of a request, so that a repeat of it gets the same."""

from functools import lru_cache
from typing import Any

from queue_runtime._model import validation
from queue_runtime._providers.protocol import Request
from queue_runtime.errors import InvalidArgument, Throttled
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.commands import Accepted, Caller, Command, Decision
from queue_runtime_broker.core.decisions import receiving, sessions, settling
from queue_runtime_broker.core.events import Answered
from queue_runtime_broker.core.settings import MAX_ANSWERS
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.records import Answer
from queue_runtime_broker.core.tokens import name_digest


@lru_cache(maxsize=4096)
def slot_of(kind: type, caller: str, name: str) -> bytes:
    """No caller, and no other kind of command, can reach this slot's outcome."""
    return name_digest(f"{kind.__name__} {caller}", name)


def earlier_answer(state: QueueState, slot: bytes, request: Request, now: int) -> Answer | None:
    validation.whole_number("a request's number", request.number, 0, 2**63 - 1)
    answer = state.answers.get(slot)
    if answer is None:
        _check_room(state, now)
    elif answer.until > now and answer.number >= request.number:
        if answer.number > request.number:
            raise InvalidArgument("a later request has superseded this one")
        return answer
    return None


def _check_room(state: QueueState, now: int) -> None:
    if len(state.answers.values) >= MAX_ANSWERS:
        oldest = state.answer_expiry.first() or b""
        if int.from_bytes(oldest[:8]) > now:
            raise Throttled(
                f"the queue remembers {MAX_ANSWERS:,} idempotency keys, which is the limit; "
                "each lapses after five minutes"
            )


def to_remember(
    slot: bytes, number: int, command: Command[Any], reply: Any, caller: Caller
) -> list[Answered]:
    if reply is None:
        return [Answered(slot, number)] if not isinstance(command, cmd.AcceptSession) else []
    if isinstance(command, cmd.Send):
        signed = [-sent.sequence if sent.duplicate else sent.sequence for sent in reply]
        return [Answered(slot, number, tuple(signed))]
    if isinstance(command, cmd.Receive) and reply and not command.consume:
        sequences = tuple([grant.entry.sequence for grant in reply])
        return [Answered(slot, number, sequences, caller.salt)]
    if isinstance(command, cmd.AcceptSession):
        return [Answered(slot, number, (), caller.salt, reply.key.session_id)]
    return []


def repeat(
    state: QueueState, command: Command[Any], now: int, slot: bytes, answer: Answer
) -> Decision[Any] | None:
    """None if the locks that the first reply gave have ended, so that it is decided afresh."""
    if isinstance(command, cmd.Send):
        if len(answer.values) != len(command.drafts):
            raise InvalidArgument("this idempotency key was used for a batch of another size")
        return Decision([], [Accepted(abs(value), value < 0) for value in answer.values])
    if not isinstance(command, (cmd.Receive, cmd.AcceptSession)):
        return Decision([], None)
    again = _locks_again(state, command, now, answer)
    if again is not None and again.reply and not answer.repeated:
        facts = answer.number, answer.values, answer.salt, answer.session
        again.events.append(Answered(slot, *facts, repeated=True))
    return again


def _locks_again(
    state: QueueState, command: cmd.Receive | cmd.AcceptSession, now: int, answer: Answer
) -> Decision[Any] | None:
    if not answer.values and answer.session is None:
        return None  # It was withdrawn.
    if isinstance(command, cmd.AcceptSession):
        return sessions.accept_again(state, command, now, answer)
    return receiving.receive_again(state, command, now, answer)


def withdraw(state: QueueState, command: cmd.Withdraw, now: int, caller: Caller) -> Decision[None]:
    forgotten = []
    if request := command.unheard.request:
        slot = slot_of(type(command.unheard), caller.name, request.slot)
        answer = state.answers.get(slot)
        if answer is None or answer.number != request.number or answer.repeated:
            return Decision([], None)
        forgotten.append(Answered(slot, request.number))
    if isinstance(command.undo, cmd.Settle):
        decision = settling.settle(state, command.undo, now, caller)
    else:
        decision = sessions.close(state, command.undo, now, caller)
    if decision.events:
        decision.events += forgotten
    return decision
