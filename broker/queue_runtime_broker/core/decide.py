"""Routes a command to its decision, unless it repeats a request that has an outcome."""

from typing import Any, TypeVar

from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.commands import Actor, Command, Decision

# Importing a module of decisions registers them. `idempotency` imports those not named here.
from queue_runtime_broker.core.decisions import (  # noqa: F401
    administration,
    erasing,
    idempotency,
    publishing,
    sending,
    topics,
)
from queue_runtime_broker.core.decisions.halting import halt_at_dead_letters
from queue_runtime_broker.core.decisions.registry import DECISIONS
from queue_runtime_broker.core.events import Event, Touched
from queue_runtime_broker.core.state.queue_state import QueueState

R = TypeVar("R")

TOUCHES_PER_IDLE_PERIOD = 20
"""A queue that deletes itself when idle logs that it is in use at most this often."""

_COUNT_AS_USE = (
    cmd.Send,
    cmd.Receive,
    cmd.Peek,
    cmd.AcceptSession,
    cmd.Settle,
    cmd.Renew,
    cmd.MoveOut,
)


def decide(state: QueueState, command: Command[R], now: int, actor: Actor) -> Decision[R]:
    """Return the events that the command causes and its reply, or raise a `QueueError`."""
    decision: Decision[R] | None = None
    if request := command.request:
        slot = idempotency.slot_of(type(command), actor.name, request.slot)
        if outcome := idempotency.earlier_outcome(state, slot, request, now):
            decision = idempotency.repeat(state, command, now, slot, outcome)
    if decision is not None:
        attribute_events(state, decision.events, command, now, actor)
        return decision
    decision = DECISIONS[type(command)](state, command, now, actor)
    if state.settings.halt_sessions:
        halt_at_dead_letters(state, decision.events)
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
    """Put the actor's name on the events. If the queue deletes itself when idle, log its use."""
    for event in events:
        event.by = actor.name
    if (idle := state.settings.auto_delete_ms) and isinstance(command, _COUNT_AS_USE):
        # A subscription that nobody reads is idle, however much its topic sends it.
        is_copy = type(command) is publishing.Deliver and state.settings.topic
        if not is_copy and now - state.totals.active_at > idle // TOUCHES_PER_IDLE_PERIOD:
            events.append(Touched())
