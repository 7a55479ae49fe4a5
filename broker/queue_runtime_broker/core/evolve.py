"""Applies events. Every change of a queue's state is made here."""

from collections.abc import Callable, Collection
from itertools import islice
from typing import Any

from msgspec.structs import replace

from queue_runtime_broker.core import events as ev
from queue_runtime_broker.core.filters.rules import Rule
from queue_runtime_broker.core.settings import OUTCOME_WINDOW_MS
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.records import (
    BUILT_IN_REASONS,
    DEFERRED,
    DELAYED,
    DUPLICATE_DIGEST,
    DUPLICATE_RECORD,
    DUPLICATE_WINDOW_END,
    ENTRY,
    EXPIRY_SUBJECT,
    LOCKED,
    MAIN_SUBQUEUE,
    NUMBER,
    READY,
    SCHEDULED,
    Entry,
    Outcome,
    Reason,
    Session,
    deadline_of,
)
from queue_runtime_broker.core.subscriptions import subscription_id
from queue_runtime_broker.core.tokens import session_hash

_ONLY_FOR_HISTORY = (ev.Suppressed, ev.TransactionCommitted)
_OTHER_REASON_CODES = range(3, 256)
_OUTCOME_SWEEP_MS = 60_000


def evolve(state: QueueState, event: ev.Event, now: int) -> Collection[bytes]:
    """Apply an event, and return the hashes of the sessions that it touched."""
    kind = type(event)
    if kind in _QUEUE_CHANGES:
        return _QUEUE_CHANGES[kind](state, event, now) or ()
    if isinstance(event, ev.SessionEvent):
        subqueue = session_hash(event.session)
        session = state.sessions.get(subqueue) or Session(event.session)
        state.put_session(subqueue, _changed_session(state, session, event, now))
        state.reindex_session(subqueue)
        return (subqueue,)
    if isinstance(event, ev.MessageEvent) and kind not in _ONLY_FOR_HISTORY:
        sequences = event.sequences
        if kind is ev.Erased:
            sequences = [entry.sequence for entry in state.entries(sequences)]
        entries = state.remove_entries(sequences)
        _MESSAGE_CHANGES[kind](state, entries, event, now)
        if state.settings.sessions:
            touched = dict.fromkeys([entry.session for entry in entries])
            for subqueue in touched:
                state.reindex_session(subqueue)
            return touched
    return ()


# Messages. Each function gets entries that were removed, and inserts them unless they are gone.


def _locked(state: QueueState, entries: list[Entry], event: ev.Locked, now: int) -> None:
    for entry, lock in zip(entries, event.locks, strict=True):
        entry.status, entry.due, entry.lock = LOCKED, event.until, lock
        if not entry.dead:
            entry.deliveries += 1
            entry.first_received_at = entry.first_received_at or now
    if state.tenants.in_use and not entries[-1].dead:
        state.tenants.note_served(max(entry.rank for entry in entries))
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


def _erased(state: QueueState, entries: list[Entry], event: ev.Event, now: int) -> None:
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
    tenants = state.tenants
    if tenants.in_use:
        _catch_up(state)
    for entry in entries:
        if entry.status == SCHEDULED:
            tenant = tenants.unschedule(entry) if tenants.scheduled.count else None
            entry.rank = tenants.next_rank(state.totals, tenant)
        _unlock(entry)
    state.insert_entries(entries)


def _ttl_extended(state: QueueState, entries: list[Entry], event: ev.TtlExtended, now: int) -> None:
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
    reason = _reason_code(state, event.reason)
    for entry in entries:
        entry.dead, entry.deferred, entry.lock = True, False, 0
        entry.reason, entry.explained = reason, event.explained
        _unlock(entry)
    state.update_totals(entries, 1)
    state.insert_entries(entries)


def _reason_code(state: QueueState, label: str) -> int:
    """Zero once every code is taken. Such dead letters are counted under no reason."""
    known = state.reasons.values
    code = (
        BUILT_IN_REASONS.get(label)
        or next((code for code, reason in known.items() if reason.label == label), 0)
        or next((code for code in _OTHER_REASON_CODES if code not in known), 0)
    )
    if code and code not in known:
        state.reasons.put(code, Reason(label, 0))
    return code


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
    ev.Published: _completed,
    ev.Removed: _removed,
    ev.Erased: _erased,
    ev.Abandoned: _abandoned,
    ev.LockExpired: _lock_expired,
    ev.Released: _released,
    ev.Deferred: _deferred,
    ev.Activated: _activated,
    ev.TtlExtended: _ttl_extended,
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
    entries, rank_offset = [], totals.next_rank - event.first
    for sequence, message in enumerate(event.messages, event.first):
        subqueue = MAIN_SUBQUEUE
        if message.session is not None:
            subqueue = sessions.get(message.session) or session_hash(message.session)
            sessions[message.session] = subqueue
        status = SCHEDULED if message.due else READY
        enqueued_at = message.due or message.enqueued_at or now
        # fmt: off
        entries.append(Entry(
            sequence, message.rank or sequence + rank_offset, subqueue, status, False, False,
            False, 0, message.deliveries, 0, message.size, enqueued_at, message.ttl, message.due,
            0, 0, message.inherits_ttl,
        ))
        # fmt: on
        for digest, window in message.duplicate_keys:
            first_sent_at = message.enqueued_at or now
            record = DUPLICATE_RECORD.pack(digest, now + window, sequence, first_sent_at)
            _remember_duplicate_key(state, record, now)
    if state.tenants.in_use or any(message.tenant for message in event.messages):
        _rank_by_tenant(state, entries, event)
    else:
        totals.next_rank += len(entries)
    size = totals.size
    state.update_totals(entries, 1)
    state.insert_entries(entries)
    totals.bytes_stored += totals.size - size
    totals.next_sequence = event.first + len(entries)
    totals.sent += len(entries)
    for session_id, subqueue in sessions.items():
        session = state.sessions.get(subqueue)
        if session is None:
            state.put_session(subqueue, Session(session_id))
        elif session.queue_record or session.lock:
            # One more message changes nothing for a session that is queued or held.
            continue
        state.reindex_session(subqueue)
    return sessions.values()


def _rank_by_tenant(state: QueueState, entries: list[Entry], event: ev.Sent) -> None:
    _catch_up(state)
    for entry, message in zip(entries, event.messages, strict=True):
        tenant = session_hash(message.tenant) if message.tenant else None
        if tenant and entry.status == SCHEDULED:
            state.tenants.schedule(entry, tenant)
        else:
            entry.rank = state.tenants.next_rank(state.totals, tenant)


def _catch_up(state: QueueState) -> None:
    first = state.first_rank(MAIN_SUBQUEUE, READY) if state.totals.statuses[READY] else None
    state.tenants.catch_up(state.totals, first)


def _remember_duplicate_key(state: QueueState, record: bytes, now: int) -> None:
    # Two lapsed records are removed for each one added, so they need no timer and no event.
    for _ in range(2):
        oldest = state.duplicate_expiry.first()
        if oldest is None or deadline_of(oldest) > now:
            break
        state.duplicate_expiry.put(oldest, None)
        state.duplicate_keys.put(oldest[EXPIRY_SUBJECT], None)
    digest = record[DUPLICATE_DIGEST]
    if lapsed := state.duplicate_keys.put(digest, record):
        state.duplicate_expiry.put(lapsed[DUPLICATE_WINDOW_END] + digest, None)
    state.duplicate_expiry.add([record[DUPLICATE_WINDOW_END] + digest])


def _outcome_expiry(slot: bytes, outcome: Outcome) -> bytes:
    # The deadline is rounded up, so that a busy slot seldom moves in the index.
    return NUMBER.pack((outcome.until // _OUTCOME_SWEEP_MS + 1) * _OUTCOME_SWEEP_MS) + slot


def _outcome_recorded(state: QueueState, event: ev.OutcomeRecorded, now: int) -> None:
    until = now + OUTCOME_WINDOW_MS
    outcome = Outcome(event.number, until, event.values, event.salt, event.session, event.repeated)
    before = state.outcomes.get(event.slot)
    state.outcomes.put(event.slot, outcome)
    if before is not None:
        if before.until // _OUTCOME_SWEEP_MS == outcome.until // _OUTCOME_SWEEP_MS:
            return
        state.outcome_expiry.put(_outcome_expiry(event.slot, before), None)
    state.outcome_expiry.add([_outcome_expiry(event.slot, outcome)])
    for oldest in list(islice(state.outcome_expiry.scan(), 2)):
        if deadline_of(oldest) <= now:
            state.outcome_expiry.put(oldest, None)
            state.outcomes.put(oldest[EXPIRY_SUBJECT], None)


def _configured(state: QueueState, event: ev.Configured, now: int) -> Collection[bytes]:
    halted_before, state.settings = state.settings.halt_sessions, event.settings
    state.totals.created_at = state.totals.created_at or now
    state.totals.updated_at = state.totals.active_at = now
    touched: dict[bytes, None] = {}
    if event.settings.halt_sessions != halted_before:
        for record in state.dead.scan():
            entry = Entry(*ENTRY.unpack(record))
            state.halts.update(entry, 1 if event.settings.halt_sessions else -1)
            touched[entry.session] = None
        for subqueue in touched:
            state.reindex_session(subqueue)
    return touched


def _touched(state: QueueState, event: ev.Event, now: int) -> None:
    state.totals.active_at = now


def _duplicates_reset(state: QueueState, event: ev.Event, now: int) -> None:
    state.totals.duplicate_epoch += 1


def _deleted(state: QueueState, event: ev.Event, now: int) -> None:
    state.totals.deleted = True


# A topic's subscriptions and rules


def _subscription_set(state: QueueState, event: ev.SubscriptionSet, now: int) -> None:
    state.subscriptions.put(subscription_id(event.subscription.name), event.subscription)


def _subscription_removed(state: QueueState, event: ev.SubscriptionRemoved, now: int) -> None:
    state.subscriptions.put(subscription_id(event.name), None)
    state.rules.put(subscription_id(event.name), None)


def _rule_set(state: QueueState, event: ev.RuleSet, now: int) -> None:
    rules = _rules_by_id(state, event.subscription)
    rules[subscription_id(event.rule.name)] = event.rule
    state.rules.put(subscription_id(event.subscription), tuple(rules.values()))


def _rule_removed(state: QueueState, event: ev.RuleRemoved, now: int) -> None:
    rules = _rules_by_id(state, event.subscription)
    del rules[subscription_id(event.name)]
    state.rules.put(subscription_id(event.subscription), tuple(rules.values()) or None)


def _rules_by_id(state: QueueState, subscription: str) -> dict[str, Rule]:
    rules = state.rules.get(subscription_id(subscription), ())
    return {subscription_id(rule.name): rule for rule in rules}


_QUEUE_CHANGES: dict[type[ev.Event], Callable[[QueueState, Any, int], Collection[bytes] | None]] = {
    ev.Sent: _sent,
    ev.OutcomeRecorded: _outcome_recorded,
    ev.Configured: _configured,
    ev.Touched: _touched,
    ev.DuplicatesReset: _duplicates_reset,
    ev.Deleted: _deleted,
    ev.SubscriptionSet: _subscription_set,
    ev.SubscriptionRemoved: _subscription_removed,
    ev.RuleSet: _rule_set,
    ev.RuleRemoved: _rule_removed,
}
