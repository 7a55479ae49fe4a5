"""The events that time causes: locks and TTLs that run out, and schedules that fall due."""

from collections.abc import Iterator
from heapq import merge
from itertools import islice
from operator import itemgetter

from queue_runtime_broker.core import events as ev
from queue_runtime_broker.core.decisions.guards import locked_in_session
from queue_runtime_broker.core.decisions.halting import halt_at_dead_letters
from queue_runtime_broker.core.decisions.settling import with_dead_lettering
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.records import (
    EXPIRED_REASON,
    LOCKED,
    MESSAGE_TIMER,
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
    for deadline, _, entry in islice(_deadlines(state, now), _TIMERS_PER_STEP):
        if deadline > now:
            break
        if isinstance(entry, bytes):
            sessions.append(entry)
        elif entry.status == LOCKED:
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


def _deadlines(state: QueueState, now: int) -> Iterator[tuple[int, int, Entry | bytes]]:
    """The earliest deadlines in order, each with its kind and its message or session's hash."""
    sessions: list[tuple[int, int, Entry | bytes]] = []
    message_timers = []
    for timer in islice(state.timers.scan(), _TIMERS_PER_STEP):
        deadline, kind, subject = TIMER.unpack(timer)
        if deadline > now:
            break
        if kind == SESSION_TIMER:
            sessions.append((deadline, kind, subject))
        else:
            message_timers.append(timer)
    entries = state.by_deadline(message_timers)
    messages = ((state.deadline(entry), MESSAGE_TIMER, entry) for entry in entries)
    return iter(merge(messages, sessions, key=itemgetter(0, 1)))


def _locks_expired(state: QueueState, entries: list[Entry]) -> list[ev.Event]:
    if not entries:
        return []
    return with_dead_lettering(
        state, entries, ev.LockExpired([entry.sequence for entry in entries])
    )
