"""What else happens when a message of a queue with `halt_sessions` is dead-lettered."""

from queue_runtime_broker.core import events as ev
from queue_runtime_broker.core.decisions.guards import locked_in_session
from queue_runtime_broker.core.state.queue_state import QueueState

_END_A_LOCK = (ev.Abandoned, ev.LockExpired, ev.Released, ev.DeadLettered)


def halt_at_dead_letters(state: QueueState, events: list[ev.Event]) -> None:
    """Add to the `events` of a decision, which are not applied yet.

    A receiver may hold messages that come after a new dead letter. They are released, so that none
    can be completed ahead of it.
    """
    stops: dict[bytes, int] = {}
    unlocked: set[int] = set()
    for event in events:
        if isinstance(event, _END_A_LOCK):
            unlocked.update(event.sequences)
        if isinstance(event, ev.DeadLettered):
            event.halts = True
            for entry in state.entries(event.sequences):
                stops[entry.session] = min(entry.rank, stops.get(entry.session, entry.rank))
    behind = [
        entry.sequence
        for subqueue, rank in stops.items()
        for entry in locked_in_session(state, subqueue)
        if entry.rank > rank and entry.sequence not in unlocked
    ]
    if behind:
        events.append(ev.Released(behind))
