"""Every state transition."""

from collections.abc import Callable, Collection
from itertools import islice
from typing import Any

from msgspec.structs import replace

from queue_runtime_broker.core import events as ev
from queue_runtime_broker.core.settings import OUTCOME_WINDOW_MS
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.records import (
    BUILT_IN_REASONS,
    DEFERRED,
    DELAYED,
    DUPLICATE_RECORD,
    LOCKED,
    MAIN_SUBQUEUE,
    NUMBER,
    READY,
    SCHEDULED,
    Entry,
    Outcome,
    Reason,
    Session,
)
from queue_runtime_broker.core.tokens import session_hash

_OTHER_REASON_KEYS = range(3, 256)
_ANSWER_SWEEP_MS = 60_000


def evolve(state: QueueState, event: ev.Event, now: int) -> Collection[bytes]:
    """Apply an event, and return the keys of the sessions that it touched."""
    kind = type(event)
    if kind in _QUEUE_CHANGES:
        return _QUEUE_CHANGES[kind](state, event, now) or ()
    if isinstance(event, ev.SessionEvent):
        key = session_hash(event.session)
        session = state.sessions.get(key) or Session(event.session)
        state.put_session(key, _changed_session(state, session, event, now))
        state.reindex_session(key)
        return (key,)
    if isinstance(event, ev.MessageEvent) and kind is not ev.Suppressed:
        entries = state.remove_entries(event.sequences)
        _MESSAGE_CHANGES[kind](state, entries, event, now)
        if state.settings.sessions:
            touched = dict.fromkeys([entry.session for entry in entries])
            for key in touched:
                state.reindex_session(key)
            return touched
    return ()


# Messages. Each function changes lifted entries, and places them again unless they are gone.


def _locked(state: QueueState, entries: list[Entry], event: ev.Locked, now: int) -> None:
    for entry, lock in zip(entries, event.locks, strict=True):
        entry.status, entry.due, entry.lock = LOCKED, event.until, lock
        if not entry.dead:
            entry.deliveries += 1
            entry.first_received_at = entry.first_received_at or now
    state.insert_entries(entries)


def _renewed(state: QueueState, entries: list[Entry], event: ev.Renewed, now: int) -> None:
    for entry in entries:
        entry.status, entry.due = LOCKED, event.until
    state.insert_entries(entries)


def _completed(state: QueueState, entries: list[Entry], event: ev.Event, now: int) -> None:
    state.totals.completed += len(entries)
    state.update_totals(entries, -1)


def _removed(state: QueueState, entries: list[Entry], event: ev.Removed, now: int) -> None:
    if event.cause == "consumed":
        state.totals.completed += len(entries)
    state.update_totals(entries, -1)


def _unlock(entry: Entry) -> None:
    entry.status, entry.due = DEFERRED if entry.deferred else READY, 0


def _give_delivery_back(entry: Entry) -> None:
    if entry.status == LOCKED and not entry.dead:
        entry.deliveries -= 1


def _abandoned(state: QueueState, entries: list[Entry], event: ev.Abandoned, now: int) -> None:
    for entry in entries:
        _unlock(entry)
        if event.until and not entry.deferred:
            entry.status, entry.due = DELAYED, event.until
    state.insert_entries(entries)


def _lock_expired(state: QueueState, entries: list[Entry], event: ev.Event, now: int) -> None:
    for entry in entries:
        _unlock(entry)
    state.insert_entries(entries)


def _released(state: QueueState, entries: list[Entry], event: ev.Event, now: int) -> None:
    for entry in entries:
        _give_delivery_back(entry)
        _unlock(entry)
        if not entry.deliveries:
            entry.first_received_at = 0
    state.insert_entries(entries)


def _deferred(state: QueueState, entries: list[Entry], event: ev.Event, now: int) -> None:
    for entry in entries:
        _give_delivery_back(entry)
        entry.deferred = True
        _unlock(entry)
    state.insert_entries(entries)


def _activated(state: QueueState, entries: list[Entry], event: ev.Event, now: int) -> None:
    for entry in entries:
        if entry.status == SCHEDULED:
            entry.rank = state.totals.next_rank
            state.totals.next_rank += 1
        _unlock(entry)
    state.insert_entries(entries)


def _reprieved(state: QueueState, entries: list[Entry], event: ev.TtlExtended, now: int) -> None:
    for entry in entries:
        entry.ttl = event.ttl
    state.insert_entries(entries)


def _amended(state: QueueState, entries: list[Entry], event: ev.Event, now: int) -> None:
    for entry in entries:
        entry.revisions += 1
    state.insert_entries(entries)


def _dead_lettered(
    state: QueueState, entries: list[Entry], event: ev.DeadLettered, now: int
) -> None:
    state.update_totals(entries, -1)
    state.totals.dead_lettered += len(entries)
    reason = _reason_key(state, event.reason)
    for entry in entries:
        entry.dead, entry.deferred, entry.lock = True, False, 0
        entry.reason, entry.explained = reason, event.explained
        _unlock(entry)
    state.update_totals(entries, 1)
    state.insert_entries(entries)


def _reason_key(state: QueueState, label: str) -> int:
    """Zero once every key is taken: such dead letters are counted under no reason."""
    known = state.reasons.values
    key = (
        BUILT_IN_REASONS.get(label)
        or next((key for key, reason in known.items() if reason.label == label), 0)
        or next((key for key in _OTHER_REASON_KEYS if key not in known), 0)
    )
    if key and key not in known:
        state.reasons.put(key, Reason(label, 0))
    return key


def _redriven(state: QueueState, entries: list[Entry], event: ev.Event, now: int) -> None:
    state.update_totals(entries, -1)
    for entry in entries:
        entry.dead = entry.deferred = entry.explained = False
        entry.reason = entry.deliveries = entry.lock = entry.first_received_at = 0
        entry.enqueued_at = now
        _unlock(entry)
    state.update_totals(entries, 1)
    state.insert_entries(entries)


_MESSAGE_CHANGES: dict[type[ev.Event], Callable[[QueueState, list[Entry], Any, int], None]] = {
    ev.Locked: _locked,
    ev.Renewed: _renewed,
    ev.Completed: _completed,
    ev.Removed: _removed,
    ev.Abandoned: _abandoned,
    ev.LockExpired: _lock_expired,
    ev.Released: _released,
    ev.Deferred: _deferred,
    ev.Activated: _activated,
    ev.TtlExtended: _reprieved,
    ev.Amended: _amended,
    ev.DeadLettered: _dead_lettered,
    ev.Redriven: _redriven,
}


# Sessions


def _changed_session(
    state: QueueState, session: Session, event: ev.SessionEvent, now: int
) -> Session:
    if isinstance(event, ev.SessionAccepted):
        return replace(session, lock=event.lock, locked_until=event.until, holder=event.by)
    if isinstance(event, ev.SessionRenewed):
        return replace(session, locked_until=event.until)
    if isinstance(event, ev.SessionStateSet):
        state.totals.next_state_number = min(state.totals.next_state_number, event.number - 1)
        state.totals.size += event.size - session.state_size
        state.totals.bytes_stored += event.size
        return replace(session, state_number=event.number, state_size=event.size, state_set_at=now)
    return replace(session, lock=0, locked_until=0, holder="")


# The queue as a whole


def _sent(state: QueueState, event: ev.Sent, now: int) -> Collection[bytes]:
    totals = state.totals
    sessions: dict[str, bytes] = {}
    entries, ahead = [], totals.next_rank - event.first
    for sequence, message in enumerate(event.messages, event.first):
        subqueue = MAIN_SUBQUEUE
        if message.session is not None:
            subqueue = sessions.get(message.session) or session_hash(message.session)
            sessions[message.session] = subqueue
        status = SCHEDULED if message.due else READY
        enqueued_at = message.due or message.enqueued_at or now
        # fmt: off
        entries.append(Entry(
            sequence, sequence + ahead, subqueue, status, False, False, False, 0,
            message.deliveries, 0, message.size, enqueued_at, message.ttl, message.due, 0, 0,
            message.inherits_ttl,
        ))
        # fmt: on
        for digest, window in message.keys:
            key = DUPLICATE_RECORD.pack(digest, now + window, sequence, message.enqueued_at or now)
            _remember_key(state, key, now)
    size = totals.size
    state.update_totals(entries, 1)
    state.insert_entries(entries)
    totals.bytes_stored += totals.size - size
    totals.next_sequence = event.first + len(entries)
    totals.next_rank += len(entries)
    totals.sent += len(entries)
    for session_id, key in sessions.items():
        session = state.sessions.get(key)
        if session is None:
            state.put_session(key, Session(session_id))
        elif session.turn or session.lock:
            # A message at its tail changes nothing for a session that is in line or held.
            continue
        state.reindex_session(key)
    return sessions.values()


def _remember_key(state: QueueState, key: bytes, now: int) -> None:
    # Forgetting two for each one added drains lapsed keys with no timer and no event.
    for _ in range(2):
        oldest = state.duplicate_expiry.first()
        if oldest is None or int.from_bytes(oldest[:8]) > now:
            break
        state.duplicate_expiry.put(oldest, None)
        state.duplicate_keys.put(oldest[8:], None)
    digest, end = key[:16], key[16:24]
    if lapsed := state.duplicate_keys.put(digest, key):
        state.duplicate_expiry.put(lapsed[16:24] + digest, None)
    state.duplicate_expiry.add([end + digest])


def _answer_expiry(slot: bytes, outcome: Outcome) -> bytes:
    # Rounded up, so that a busy slot seldom moves in the index.
    return NUMBER.pack((outcome.until // _ANSWER_SWEEP_MS + 1) * _ANSWER_SWEEP_MS) + slot


def _answered(state: QueueState, event: ev.OutcomeRecorded, now: int) -> None:
    until = now + OUTCOME_WINDOW_MS
    outcome = Outcome(event.number, until, event.values, event.salt, event.session, event.repeated)
    before = state.outcomes.get(event.slot)
    state.outcomes.put(event.slot, outcome)
    if before is not None:
        if before.until // _ANSWER_SWEEP_MS == outcome.until // _ANSWER_SWEEP_MS:
            return
        state.outcome_expiry.put(_answer_expiry(event.slot, before), None)
    state.outcome_expiry.add([_answer_expiry(event.slot, outcome)])
    for oldest in list(islice(state.outcome_expiry.scan(), 2)):
        if int.from_bytes(oldest[:8]) <= now:
            state.outcome_expiry.put(oldest, None)
            state.outcomes.put(oldest[8:], None)


def _configured(state: QueueState, event: ev.Configured, now: int) -> None:
    state.settings = event.settings
    state.totals.created_at = state.totals.created_at or now
    state.totals.updated_at = state.totals.active_at = now


def _touched(state: QueueState, event: ev.Event, now: int) -> None:
    state.totals.active_at = now


def _keys_reset(state: QueueState, event: ev.Event, now: int) -> None:
    state.totals.key_epoch += 1


def _deleted(state: QueueState, event: ev.Event, now: int) -> None:
    state.totals.deleted = True


_QUEUE_CHANGES: dict[type[ev.Event], Callable[[QueueState, Any, int], Collection[bytes] | None]] = {
    ev.Sent: _sent,
    ev.OutcomeRecorded: _answered,
    ev.Configured: _configured,
    ev.Touched: _touched,
    ev.DuplicatesReset: _keys_reset,
    ev.Deleted: _deleted,
}
