"""The way in: routes a command to its decision."""

from collections.abc import Callable
from typing import Any, TypeVar

from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.commands import Actor, Command, Decision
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

_DECISIONS: dict[type, Callable[[QueueState, Any, int, Actor], Decision[Any]]] = {
    cmd.Send: sending.send,
    cmd.CancelScheduled: sending.cancel_scheduled,
    cmd.Receive: receiving.receive,
    cmd.Peek: receiving.peek,
    cmd.PeekNext: receiving.peek_next,
    cmd.Settle: settling.settle,
    cmd.Consume: settling.consume,
    cmd.Renew: settling.renew,
    cmd.AcceptSession: sessions.accept,
    cmd.RenewSession: sessions.renew,
    cmd.CloseSession: sessions.close,
    cmd.ReleaseUndelivered: idempotency.release_undelivered,
    cmd.SetSessionState: sessions.set_state,
    cmd.FindSessionState: sessions.find_state,
    cmd.ListSessions: sessions.list_sessions,
    cmd.Describe: administration.describe,
    cmd.FindDeadLetters: administration.find_dead_letters,
    cmd.Purge: administration.purge,
    cmd.Redrive: administration.redrive,
    cmd.ResetDuplicates: administration.reset_duplicates,
    cmd.MoveOut: administration.move_out,
    cmd.Configure: administration.configure,
    cmd.Delete: administration.delete,
}

_USES = (cmd.Send, cmd.Receive, cmd.Peek, cmd.AcceptSession, cmd.Settle, cmd.Renew)


def decide(state: QueueState, command: Command[R], now: int, actor: Actor) -> Decision[R]:
    """Raises a `QueueError` to refuse."""
    decision: Decision[R] | None = None
    if request := command.request:
        slot = idempotency.slot_of(type(command), actor.name, request.slot)
        if outcome := idempotency.earlier_outcome(state, slot, request, now):
            decision = idempotency.repeat(state, command, now, slot, outcome)
    if decision is not None:
        attribute_events(state, decision.events, command, now, actor)
        return decision
    decision = _DECISIONS[type(command)](state, command, now, actor)
    changes = bool(decision.events)
    attribute_events(state, decision.events, command, now, actor)
    if request and changes:
        decision.events += idempotency.outcome_events(
            slot, request.number, command, decision.reply, actor
        )
    return decision


def attribute_events(
    state: QueueState, events: list[Event], command: Command[Any], now: int, actor: Actor
) -> None:
    """Say who did it, and that the queue is in use."""
    for event in events:
        event.by = actor.name
    if (idle := state.settings.auto_delete_ms) and isinstance(command, _USES):  # noqa: SIM102
        if now - state.totals.active_at > idle // TOUCHES_PER_IDLE_PERIOD:
            events.append(Touched())
