"""Decisions that record an erasure, and take what it erases out of the queue."""

from collections.abc import Sequence

from queue_runtime_broker.core import events as ev
from queue_runtime_broker.core.commands import Actor, Command, Decision
from queue_runtime_broker.core.decisions.guards import locked_in_session
from queue_runtime_broker.core.decisions.registry import decides
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.tokens import session_hash


class Erase(Command[None]):
    """Remove these distinct messages if they are still held, in any state."""

    format_level = ev.Erased.format_level

    sequences: Sequence[int]
    outbox_rows: int = 0


@decides(Erase)
def erase(state: QueueState, command: Erase, now: int, actor: Actor) -> Decision[None]:
    return Decision([ev.Erased(list(command.sequences), command.outbox_rows)], None)


class EraseSession(Command[None]):
    """Clear its state and end its lock, so that its holder cannot write the state back."""

    format_level = ev.SessionErased.format_level

    session_id: str


@decides(EraseSession)
def erase_session(
    state: QueueState, command: EraseSession, now: int, actor: Actor
) -> Decision[None]:
    subqueue = session_hash(command.session_id)
    events: list[ev.Event] = []
    if session := state.sessions.get(subqueue):
        if locked := locked_in_session(state, subqueue):
            events.append(ev.Released([entry.sequence for entry in locked]))
        if session.state_number:
            events.append(ev.SessionStateSet(session.id))
    return Decision([*events, ev.SessionErased(command.session_id)], None)
