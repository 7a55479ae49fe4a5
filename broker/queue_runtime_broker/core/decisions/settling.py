"""Decisions that end or extend a message's lock."""

from collections.abc import Sequence

from queue_runtime._model import validation
from queue_runtime._model.arguments import Action
from queue_runtime.errors import InvalidArgument, LockLost
from queue_runtime_broker.core import events as ev
from queue_runtime_broker.core.commands import (
    Actor,
    Amendment,
    BodyWrite,
    Consume,
    Decision,
    Renew,
    Settle,
)
from queue_runtime_broker.core.decisions.guards import LONGEST_MS, check_batch, lock_end
from queue_runtime_broker.core.decisions.registry import decides
from queue_runtime_broker.core.settings import MAX_AMENDMENTS
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.records import LOCKED, MAX_DELIVERIES_REASON, Entry
from queue_runtime_broker.core.tokens import sequence_of, tokens_fit

MAX_RECORDED_FAILURES = 100
"""Each delivery reads all of a message's amendments. Past this many, only the failure that uses up
its deliveries is recorded."""


@decides(Settle)
def settle(state: QueueState, command: Settle, now: int, actor: Actor) -> Decision[None]:
    entries = _locked_by(state, command.tokens, command.late)
    sequences = [entry.sequence for entry in entries]
    action, note = command.action, command.note
    if action is Action.COMPLETE:
        return Decision([ev.Completed(sequences)], None)
    if action is Action.DEAD_LETTER:
        return dead_letter(entries, note)

    # An abandon's note holds either changed properties, or the reason why the delivery failed.
    failure = None
    if action is Action.ABANDON and note and note.reason:
        failure, note = note, None
    if note and any(entry.revisions >= MAX_AMENDMENTS for entry in entries):
        raise InvalidArgument(f"a message's properties can change at most {MAX_AMENDMENTS:,} times")
    decision = _amend(entries, note)
    if action is Action.ABANDON:
        delay = validation.whole_number("the delay in ms", command.delay_ms, 0, LONGEST_MS)
        abandoned = ev.Abandoned(sequences, now + delay if delay else 0)
        outcome = with_dead_lettering(state, entries, abandoned)
        if failure and (recorded := [one for one in entries if _records_failure(state, one)]):
            # History knows a failure's amendment by its place, which is just after the abandon.
            recording = _amend(recorded, failure)
            outcome[1:1], decision.writes = recording.events, recording.writes
        decision.events += outcome
    else:
        event = ev.Deferred if action is Action.DEFER else ev.Released
        decision.events.append(event(sequences))
    return decision


def _records_failure(state: QueueState, entry: Entry) -> bool:
    """A dead letter keeps the reason that it has."""
    most = state.settings.max_delivery_count
    is_last = most is not None and entry.deliveries >= most
    limit = 2 * MAX_AMENDMENTS if is_last else MAX_RECORDED_FAILURES
    return not entry.dead and entry.revisions < limit


@decides(Consume)
def consume(state: QueueState, command: Consume, now: int, actor: Actor) -> Decision[None]:
    entries = _locked_by(state, command.tokens, late=False)
    return Decision([ev.Removed([entry.sequence for entry in entries], "consumed")], None)


def with_dead_lettering(
    state: QueueState, entries: Sequence[Entry], failure: ev.Event
) -> list[ev.Event]:
    """Return `failure`, and an event that dead-letters the messages that are out of deliveries."""
    most = state.settings.max_delivery_count
    if most is None or state.settings.dead_letter_on_receive:
        return [failure]
    exhausted = [entry.sequence for entry in entries if entry.deliveries >= most and not entry.dead]
    return [failure, ev.DeadLettered(exhausted, MAX_DELIVERIES_REASON)] if exhausted else [failure]


def dead_letter(entries: Sequence[Entry], note: Amendment | None) -> Decision[None]:
    if any(entry.dead for entry in entries):
        raise InvalidArgument("the message is already a dead letter")
    reason = note.reason if note else ""
    if any(entry.revisions >= 2 * MAX_AMENDMENTS for entry in entries):
        note = None  # Dead-lettering must stay possible; the log still has the reason.
    decision = _amend(entries, note)
    sequences = [entry.sequence for entry in entries]
    decision.events.append(ev.DeadLettered(sequences, reason, note is not None))
    return decision


def _amend(entries: Sequence[Entry], note: Amendment | None) -> Decision[None]:
    if note is None:
        return Decision([], None)
    writes = [
        BodyWrite(entry.sequence, entry.revisions + 1, None, note.payload) for entry in entries
    ]
    return Decision([ev.Amended([entry.sequence for entry in entries])], None, writes)


@decides(Renew)
def renew(state: QueueState, command: Renew, now: int, actor: Actor) -> Decision[int]:
    entries = _locked_by(state, command.tokens, command.late)
    until = lock_end(state, command.lock_ms, now)
    own_locks, sessions = [], {}
    for entry in entries:
        if entry.status == LOCKED and not entry.due:
            sessions[entry.session] = state.sessions.values[entry.session].id
        else:
            own_locks.append(entry.sequence)
    events: list[ev.Event] = [ev.SessionRenewed(session, until) for session in sessions.values()]
    if own_locks:
        events.append(ev.Renewed(own_locks, until))
    return Decision(events, until)


def _locked_by(state: QueueState, tokens: Sequence[bytes], late: bool) -> list[Entry]:
    check_batch(tokens, "receipts")
    # On a session queue a late token could reach past the session's next holder.
    late = late and not state.settings.sessions
    sequences = list(map(sequence_of, tokens))
    if len(sequences) > 1 and len(set(sequences)) < len(sequences):
        raise LockLost("a message is in the batch twice, and can be settled only once")
    entries = state.entries(sequences)
    if len(entries) < len(sequences):
        raise _lock_lost(min(set(sequences) - {entry.sequence for entry in entries}))
    start, count = 0, len(entries)
    for stop, entry in enumerate(entries, 1):
        if entry.status != LOCKED and not late:
            raise _lock_lost(_first_lost(entries, tokens, late))
        # Neighbours that share a lock are checked together.
        if stop == count or entries[stop].lock != entry.lock:
            if not tokens_fit(entry.lock, tokens[start:stop], sequences[start:stop]):
                raise _lock_lost(_first_lost(entries, tokens, late))
            start = stop
    return entries


def _first_lost(entries: list[Entry], tokens: Sequence[bytes], late: bool) -> int:
    return next(
        entry.sequence
        for entry, token in zip(entries, tokens, strict=True)
        if not (
            (entry.status == LOCKED or late) and tokens_fit(entry.lock, [token], [entry.sequence])
        )
    )


def _lock_lost(sequence: int) -> LockLost:
    return LockLost(f"the lock on message {sequence} has expired, or it was already settled")
