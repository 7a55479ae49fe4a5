"""Applies events. Every change of a queue's state is made here."""

from collections.abc import Callable, Collection
from itertools import groupby
from operator import attrgetter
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
    DUPLICATE_RECORD,
    DUPLICATE_WINDOW_END,
    EXPIRY_SUBJECT,
    LOCKED,
    MAIN_SUBQUEUE,
    NUMBER,
    READY,
    SCHEDULED,
    Outcome,
    Reason,
    Session,
    deadline_of,
)
from queue_runtime_broker.core.state.runs import (
    LONGEST_RUN,
    Run,
    followers_of,
    grouped,
    length_of,
    singles,
)
from queue_runtime_broker.core.subscriptions import subscription_id
from queue_runtime_broker.core.tokens import session_hash

_ONLY_FOR_HISTORY = (ev.Suppressed, ev.TransactionCommitted)
_OTHER_REASON_CODES = range(3, 256)
_OUTCOME_SWEEP_MS = 60_000

_size = attrgetter("size")
_duplicate_keys = attrgetter("duplicate_keys")
_all_but_size_and_keys = attrgetter(
    *(name for name in ev.SentMessage.__struct_fields__ if name not in ("size", "duplicate_keys"))
)


def evolve(state: QueueState, event: ev.Event, now: int) -> Collection[bytes]:
    """Apply an event, and return the hashes of the sessions that it touched."""
    kind = type(event)
    if kind in _QUEUE_CHANGES:
        return _QUEUE_CHANGES[kind](state, event, now) or ()
    if isinstance(event, ev.MessageEvent) and kind not in _ONLY_FOR_HISTORY:
        sequences = event.sequences
        if kind is ev.Erased:
            sequences = [entry.sequence for entry in state.entries(sequences)]
        runs = state.remove_runs(sequences) if sequences else []
        _MESSAGE_CHANGES[kind](state, runs, event, now)
        if state.settings.sessions:
            touched = dict.fromkeys([run.session for run in runs])
            for subqueue in touched:
                # What happens to its messages changes nothing for a session that is held.
                if (own := state.sessions.get(subqueue)) and not own.lock:
                    state.reindex_session(subqueue)
            return touched
    elif isinstance(event, ev.SessionEvent):
        subqueue = session_hash(event.session)
        session = state.sessions.get(subqueue) or Session(event.session)
        state.put_session(subqueue, _changed_session(state, session, event, now))
        state.reindex_session(subqueue)
        return (subqueue,)
    return ()


# Messages. Each function gets runs that were removed, and inserts them unless they are gone.


def _locked(state: QueueState, runs: list[Run], event: ev.Locked, now: int) -> None:
    if event.counts:
        parts = list(grouped(runs, event.counts))
        runs, locks = [run for _, run in parts], [event.locks[index] for index, _ in parts]
    else:
        runs, locks = runs if len(runs) == len(event.locks) else singles(runs), event.locks
    for run, lock in zip(runs, locks, strict=True):
        run.status, run.due, run.lock = LOCKED, event.until, lock
        if not run.dead:
            run.deliveries += 1
            run.first_received_at = run.first_received_at or now
    if state.tenants.in_use and not runs[-1].dead:
        state.tenants.note_served(max(run.rank + length_of(run) - 1 for run in runs))
    state.insert_runs(runs)


def _renewed(state: QueueState, runs: list[Run], event: ev.Renewed, now: int) -> None:
    for run in runs:
        run.status, run.due = LOCKED, event.until
    state.insert_runs(runs)


def _completed(state: QueueState, runs: list[Run], event: ev.MessageEvent, now: int) -> None:
    state.totals.completed += len(event.sequences)
    state.update_totals(runs, -1)


def _removed(state: QueueState, runs: list[Run], event: ev.Removed, now: int) -> None:
    if event.cause == "consumed":
        state.totals.completed += len(event.sequences)
    state.update_totals(runs, -1)


def _erased(state: QueueState, runs: list[Run], event: ev.Event, now: int) -> None:
    state.update_totals(runs, -1)


def _unlock(run: Run) -> None:
    run.status, run.due = DEFERRED if run.deferred else READY, 0


def _give_delivery_back(run: Run) -> None:
    if run.status == LOCKED and not run.dead:
        run.deliveries -= 1


def _abandoned(state: QueueState, runs: list[Run], event: ev.Abandoned, now: int) -> None:
    for run in runs:
        _unlock(run)
        if event.until and not run.deferred:
            run.status, run.due = DELAYED, event.until
    state.insert_runs(runs)


def _lock_expired(state: QueueState, runs: list[Run], event: ev.Event, now: int) -> None:
    for run in runs:
        _unlock(run)
    state.insert_runs(runs)


def _released(state: QueueState, runs: list[Run], event: ev.Event, now: int) -> None:
    for run in runs:
        _give_delivery_back(run)
        _unlock(run)
        if not run.deliveries:
            run.first_received_at = 0
    state.insert_runs(runs)


def _deferred(state: QueueState, runs: list[Run], event: ev.Event, now: int) -> None:
    for run in runs:
        _give_delivery_back(run)
        run.deferred = True
        _unlock(run)
    state.insert_runs(runs)


def _activated(state: QueueState, runs: list[Run], event: ev.Event, now: int) -> None:
    tenants = state.tenants
    if tenants.in_use:
        _catch_up(state)
    for run in runs:
        if run.status == SCHEDULED:
            tenant = tenants.unschedule(run) if tenants.scheduled.count else None
            run.rank = tenants.next_rank(state.totals, tenant)
        _unlock(run)
    state.insert_runs(runs)


def _ttl_extended(state: QueueState, runs: list[Run], event: ev.TtlExtended, now: int) -> None:
    for run in runs:
        run.ttl = event.ttl
    state.insert_runs(runs)


def _amended(state: QueueState, runs: list[Run], event: ev.Event, now: int) -> None:
    for run in runs:
        run.revisions += 1
    state.insert_runs(runs)


def _dead_lettered(state: QueueState, runs: list[Run], event: ev.DeadLettered, now: int) -> None:
    state.update_totals(runs, -1)
    runs = singles(runs)
    state.totals.dead_lettered += len(runs)
    reason = _reason_code(state, event.reason)
    for run in runs:
        run.dead, run.deferred, run.lock = True, False, 0
        run.reason, run.explained = reason, event.explained
        _unlock(run)
    state.update_totals(runs, 1)
    state.insert_runs(runs)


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


def _redriven(state: QueueState, runs: list[Run], event: ev.Event, now: int) -> None:
    state.update_totals(runs, -1)
    for run in runs:
        run.dead = run.deferred = run.explained = False
        run.reason = run.deliveries = run.lock = run.first_received_at = 0
        run.enqueued_at = now
        _unlock(run)
    state.update_totals(runs, 1)
    state.insert_runs(runs)


_MESSAGE_CHANGES: dict[type[ev.Event], Callable[[QueueState, list[Run], Any, int], None]] = {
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
    totals, messages = state.totals, event.messages
    batches = [messages] if len(messages) == 1 else _alike(state, messages)
    sessions: dict[str, bytes] = {}
    runs, sequence, rank_offset = [], event.first, totals.next_rank - event.first
    by_tenant = state.tenants.in_use
    for batch in batches:
        message, subqueue = batch[0], MAIN_SUBQUEUE
        if message.session is not None:
            subqueue = sessions[message.session] = session_hash(message.session)
        if message.tenant:
            by_tenant = True
        status = SCHEDULED if message.due else READY
        enqueued_at = message.due or message.enqueued_at or now
        followers = followers_of(map(_size, batch[1:]), enqueued_at) if len(batch) > 1 else b""
        # fmt: off
        runs.append(Run(
            sequence, message.rank or sequence + rank_offset, subqueue, status, False, False,
            False, 0, message.deliveries, 0, message.size, enqueued_at, message.ttl, message.due,
            0, 0, message.inherits_ttl, followers,
        ))
        # fmt: on
        sequence += len(batch)
    if any(map(_duplicate_keys, messages)):
        _remember_duplicate_keys(state, event, now)
    if by_tenant:
        runs = singles(runs)
        _rank_by_tenant(state, runs, event)
    else:
        totals.next_rank += len(messages)
    size = totals.size
    state.update_totals(runs, 1)
    state.append_runs(runs)
    totals.bytes_stored += totals.size - size
    totals.next_sequence = sequence
    totals.sent += len(messages)
    for session_id, subqueue in sessions.items():
        session = state.sessions.get(subqueue)
        if session is None:
            state.put_session(subqueue, Session(session_id))
        elif session.queue_record or session.lock:
            # One more message changes nothing for a session that is queued or held.
            continue
        state.reindex_session(subqueue)
    return sessions.values()


def _alike(state: QueueState, messages: list[ev.SentMessage]) -> list[list[ev.SentMessage]]:
    """The messages in batches that each start out as one run."""
    batches = []
    for _, group in groupby(messages, _all_but_size_and_keys):
        alike = list(group)
        is_single = alike[0].due or alike[0].rank or not state.totals.uses_runs
        most = 1 if is_single else LONGEST_RUN
        if len(alike) <= most:
            batches.append(alike)
        else:
            batches += [alike[at : at + most] for at in range(0, len(alike), most)]
    return batches


def _rank_by_tenant(state: QueueState, runs: list[Run], event: ev.Sent) -> None:
    _catch_up(state)
    for run, message in zip(runs, event.messages, strict=True):
        tenant = session_hash(message.tenant) if message.tenant else None
        if tenant and run.status == SCHEDULED:
            state.tenants.schedule(run, tenant)
        else:
            run.rank = state.tenants.next_rank(state.totals, tenant)


def _catch_up(state: QueueState) -> None:
    first = state.first_rank(MAIN_SUBQUEUE, READY) if state.totals.statuses[READY] else None
    state.tenants.catch_up(state.totals, first)


def _remember_duplicate_keys(state: QueueState, event: ev.Sent, now: int) -> None:
    keys, expiry, after_now = state.duplicate_keys, state.duplicate_expiry, NUMBER.pack(now + 1)
    unlapsed: dict[bytes, bytes] = {}
    any_lapsed = expiry.has_before(after_now)
    for sequence, message in enumerate(event.messages, event.first):
        for digest, window in message.duplicate_keys:
            # Two lapsed records are removed for each one added, so they need no timer and no event.
            if any_lapsed:
                for oldest in expiry.smallest(2):
                    if oldest < after_now:
                        expiry.put(oldest, None)
                        keys.put(oldest[EXPIRY_SUBJECT], None)
                any_lapsed = expiry.has_before(after_now)
            first_sent_at = message.enqueued_at or now
            record = DUPLICATE_RECORD.pack(digest, now + window, sequence, first_sent_at)
            if (replaced := keys.put(digest, record)) and not unlapsed.pop(digest, None):
                expiry.put(replaced[DUPLICATE_WINDOW_END] + digest, None)
            if window:
                unlapsed[digest] = record[DUPLICATE_WINDOW_END] + digest
            else:
                expiry.add([record[DUPLICATE_WINDOW_END] + digest])
                any_lapsed = True
    expiry.add(list(unlapsed.values()))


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
    for oldest in state.outcome_expiry.smallest(2):
        if deadline_of(oldest) <= now:
            state.outcome_expiry.put(oldest, None)
            state.outcomes.put(oldest[EXPIRY_SUBJECT], None)


def _configured(state: QueueState, event: ev.Configured, now: int) -> Collection[bytes]:
    halted_before, state.settings = state.settings.halt_sessions, event.settings
    state.totals.created_at = state.totals.created_at or now
    state.totals.updated_at = state.totals.active_at = now
    touched: dict[bytes, None] = {}
    if event.settings.halt_sessions != halted_before:
        for entry in state.scan(dead=True):
            state.halts.update(entry, 1 if event.settings.halt_sessions else -1)
            touched[entry.session] = None
        for subqueue in touched:
            state.reindex_session(subqueue)
    return touched


def _touched(state: QueueState, event: ev.Event, now: int) -> None:
    state.totals.active_at = now


def _runs_enabled(state: QueueState, event: ev.Event, now: int) -> None:
    state.totals.uses_runs = True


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
    ev.RunsEnabled: _runs_enabled,
    ev.DuplicatesReset: _duplicates_reset,
    ev.Deleted: _deleted,
    ev.SubscriptionSet: _subscription_set,
    ev.SubscriptionRemoved: _subscription_removed,
    ev.RuleSet: _rule_set,
    ev.RuleRemoved: _rule_removed,
}
