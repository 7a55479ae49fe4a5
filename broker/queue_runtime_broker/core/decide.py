"""The way in: routes a command to its decision."""

from collections.abc import Callable
from typing import Any, TypeVar

from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.commands import Caller, Command, Decision
from queue_runtime_broker.core.decisions import (
    administration,
    idempotency,
    receiving,
    sending,
    sessions,
    settling,
)
from queue_runtime_broker.core.events import Event, Touched
from queue_runtime_broker.core.state.queue_state import QueueState

R = TypeVar("R")

TOUCHES_PER_IDLE_PERIOD = 20

_DECISIONS: dict[type, Callable[[QueueState, Any, int, Caller], Decision[Any]]] = {
    cmd.Send: sending.send,
    cmd.CancelScheduled: sending.cancel_scheduled,
    cmd.Receive: receiving.receive,
    cmd.Peek: receiving.peek,
    cmd.Front: receiving.front,
    cmd.Settle: settling.settle,
    cmd.Consume: settling.consume,
    cmd.Renew: settling.renew,
    cmd.AcceptSession: sessions.accept,
    cmd.RenewSession: sessions.renew,
    cmd.CloseSession: sessions.close,
    cmd.Withdraw: idempotency.withdraw,
    cmd.SetSessionState: sessions.set_state,
    cmd.FindSessionState: sessions.find_state,
    cmd.ListSessions: sessions.list_sessions,
    cmd.Describe: administration.describe,
    cmd.FindDeadLetters: administration.find_dead_letters,
    cmd.Purge: administration.purge,
    cmd.Redrive: administration.redrive,
    cmd.ResetKeys: administration.reset_keys,
    cmd.Take: administration.take,
    cmd.Configure: administration.configure,
    cmd.Delete: administration.delete,
}

_USES = (cmd.Send, cmd.Receive, cmd.Peek, cmd.AcceptSession, cmd.Settle, cmd.Renew)


def decide(state: QueueState, command: Command[R], now: int, caller: Caller) -> Decision[R]:
    """Raises a `QueueError` to refuse."""
    decision: Decision[R] | None = None
    if request := command.request:
        slot = idempotency.slot_of(type(command), caller.name, request.slot)
        if answer := idempotency.earlier_answer(state, slot, request, now):
            decision = idempotency.repeat(state, command, now, slot, answer)
    if decision is not None:
        sign(state, decision.events, command, now, caller)
        return decision
    decision = _DECISIONS[type(command)](state, command, now, caller)
    changes = bool(decision.events)
    sign(state, decision.events, command, now, caller)
    if request and changes:
        decision.events += idempotency.to_remember(
            slot, request.number, command, decision.reply, caller
        )
    return decision


def sign(
    state: QueueState, events: list[Event], command: Command[Any], now: int, caller: Caller
) -> None:
    """Say who did it, and that the queue is in use."""
    for event in events:
        event.by = caller.name
    if (idle := state.settings.auto_delete_ms) and isinstance(command, _USES):  # noqa: SIM102
        if now - state.totals.active_at > idle // TOUCHES_PER_IDLE_PERIOD:
            events.append(Touched())
