"""The events that time causes: locks and TTLs that run out, and schedules that fall due."""

from itertools import islice

from queue_runtime_broker.core import events as ev
from queue_runtime_broker.core.decisions.guards import locked_in_session
from queue_runtime_broker.core.decisions.halting import halt_at_dead_letters
from queue_runtime_broker.core.decisions.settling import with_dead_lettering
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.records import (
    EXPIRED_REASON,
    LOCKED,
    NUMBER,
    SESSION_TIMER,
    TIMER,
    Entry,
)

_TIMERS_PER_STEP = 500


def expire(state: QueueState, now: int) -> list[ev.Event]:
    """Events for the earliest lapsed deadlines. Apply them and ask again, until there are none."""
    if not state.is_overdue(now):
        return []
    unlocked: list[Entry] = []
    expired: list[int] = []
    activated: list[int] = []
    extended: list[int] = []
    sessions: list[bytes] = []
    ttl = state.settings.ttl_ms or 0
    for timer in list(islice(state.timers.scan(), _TIMERS_PER_STEP)):
        deadline, kind, subject = TIMER.unpack(timer)
        if deadline > now:
            break
        if kind == SESSION_TIMER:
            sessions.append(subject)
            continue
        (entry,) = state.entries([NUMBER.unpack_from(subject)[0]])
        if entry.status == LOCKED:
            unlocked.append(entry)
        elif deadline == entry.due:
            activated.append(entry.sequence)
        elif entry.inherits_ttl and (not ttl or ttl > entry.ttl):
            extended.append(entry.sequence)
        else:
            expired.append(entry.sequence)

    events: list[ev.Event] = []
    for subqueue in sessions:
        events += _locks_expired(state, locked_in_session(state, subqueue))
        events.append(ev.SessionExpired(state.sessions.values[subqueue].id))
    events += _locks_expired(state, unlocked)
    if activated:
        events.append(ev.Activated(activated))
    if extended:
        events.append(ev.TtlExtended(extended, ttl))
    if expired and state.settings.dead_letter_on_expiry:
        events.append(ev.DeadLettered(expired, EXPIRED_REASON))
    elif expired:
        events.append(ev.Removed(expired, "expired"))
    if state.settings.halt_sessions:
        halt_at_dead_letters(state, events)
    return events


def _locks_expired(state: QueueState, entries: list[Entry]) -> list[ev.Event]:
    if not entries:
        return []
    return with_dead_lettering(
        state, entries, ev.LockExpired([entry.sequence for entry in entries])
    )
