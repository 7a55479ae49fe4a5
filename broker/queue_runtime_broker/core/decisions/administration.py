"""Decisions about a queue as a whole, and about messages that nobody has locked."""

from collections.abc import Iterable, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core import events as ev
from queue_runtime_broker.core.commands import (
    Actor,
    Command,
    Configure,
    Decision,
    Delete,
    Describe,
    MoveOut,
    Reconfigure,
    Summary,
    Superseded,
)
from queue_runtime_broker.core.decisions.guards import (
    LAST_SEQUENCE,
    check_max_messages,
    find_all,
)
from queue_runtime_broker.core.decisions.registry import decides
from queue_runtime_broker.core.decisions.settling import dead_letter
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.records import (
    DEFERRED,
    DELAYED,
    LOCKED,
    MAIN_SUBQUEUE,
    QUEUED_SESSION,
    READY,
    SCHEDULED,
    Entry,
)

_PURGED_PER_COMMAND = 1_000
_REDRIVEN_PER_COMMAND = 1_000
_SEARCHED_FOR_OLDEST = 100
_SEARCHED_FOR_REASON = 2_000


@decides(Configure)
def configure(state: QueueState, command: Configure, now: int, actor: Actor) -> Decision[None]:
    old, new = state.settings, command.settings
    if state.totals.created_at:
        if new.sessions != old.sessions:
            raise InvalidArgument("sessions cannot be turned on or off; create another queue")
        if (new.is_topic, new.topic) != (old.is_topic, old.topic):
            raise InvalidArgument("a queue, a topic or a subscription cannot become another kind")
    if new.is_topic and (new.sessions or new.forwards or new.dead_letter_on_expiry):
        raise InvalidArgument("a topic has no sessions, forwarding or dead letters of its own")
    if new.halt_sessions and new.forward_dead_letters_to:
        raise InvalidArgument(
            "halt_sessions needs the queue to keep its dead letters, and this one would send them "
            f"to {new.forward_dead_letters_to!r}; remove the forwarding or redrive policy"
        )
    return Decision([ev.Configured(command.settings)], None)


@decides(Reconfigure)
def reconfigure(state: QueueState, command: Reconfigure, now: int, actor: Actor) -> Decision[None]:
    return configure(state, Configure(command.change(state.settings)), now, actor)


@decides(Delete)
def delete(state: QueueState, command: Delete, now: int, actor: Actor) -> Decision[None]:
    return Decision([ev.Deleted()], None)


class ResetDuplicates(Command[None]):
    """Forget everything that duplicate detection knows."""


@decides(ResetDuplicates)
def reset_duplicates(
    state: QueueState, command: ResetDuplicates, now: int, actor: Actor
) -> Decision[None]:
    return Decision([ev.DuplicatesReset()], None)


def _between(state: QueueState, start: int, below: int | None, dead: bool) -> Iterable[Entry]:
    end = LAST_SEQUENCE if below is None else below
    return takewhile(lambda entry: entry.sequence < end, state.scan(start, dead=dead))


class FoundDeadLetters(NamedTuple):
    sequences: list[int]
    unlabelled: list[int]
    """Those among them that are counted under no reason."""
    following: int | None
    """Where to go on from, if there may be more."""


class FindDeadLetters(Command[FoundDeadLetters]):
    """Search the next 2,000 dead letters for those with a reason, as `Summary.reasons` spells it.

    With neither `reason` nor `unlabelled`, it finds all.
    """

    reason: str | None = None
    start: int = 0
    limit: int = 1_000
    unlabelled: bool = False
    """Also find those that are counted under no reason, because the state had no room for it."""


@decides(FindDeadLetters)
def find_dead_letters(
    state: QueueState, command: FindDeadLetters, now: int, actor: Actor
) -> Decision[FoundDeadLetters]:
    reasons = state.reasons.values
    codes = [code for code, reason in reasons.items() if reason.label == command.reason]
    if command.unlabelled and state.dead.count > sum(each.count for each in reasons.values()):
        codes.append(0)
    everything = command.reason is None and not command.unlabelled
    found = FoundDeadLetters([], [], None)
    if codes or everything:
        for searched, entry in enumerate(state.scan(command.start, dead=True)):
            wanted = everything or entry.reason in codes
            full = len(found.sequences) == command.limit
            if searched == _SEARCHED_FOR_REASON or (wanted and full):
                return Decision([], found._replace(following=entry.sequence))
            if wanted:
                found.sequences.append(entry.sequence)
                if not entry.reason:
                    found.unlabelled.append(entry.sequence)
    return Decision([], found)


class Purge(Command[int]):
    """Remove up to `limit` messages in any state. Replies with how many."""

    dead: bool = False
    below: int | None = None
    """Only sequence numbers below this."""
    sequences: Sequence[int] | None = None
    limit: int = 1_000


@decides(Purge)
def purge(state: QueueState, command: Purge, now: int, actor: Actor) -> Decision[int]:
    check_max_messages(command.limit)
    if command.sequences is None:
        entries = _between(state, 0, command.below, command.dead)
    else:
        found = find_all(state, command.sequences).values()
        entries = (entry for entry in found if entry and entry.dead == command.dead)
    sequences = [entry.sequence for entry in islice(entries, command.limit)]
    return Decision([ev.Removed(sequences, "purged")] if sequences else [], len(sequences))


class PurgeByStatus(Command[tuple[int, int | None]]):
    """Among the next 1,000 messages, remove those that have one of `statuses`.

    Replies with how many, and where to go on from if there may be more.
    """

    statuses: Sequence[int]
    start: int
    below: int


@decides(PurgeByStatus)
def purge_by_status(
    state: QueueState, command: PurgeByStatus, now: int, actor: Actor
) -> Decision[tuple[int, int | None]]:
    entries = _between(state, command.start, command.below, dead=False)
    seen = list(islice(entries, _PURGED_PER_COMMAND))
    sequences = [entry.sequence for entry in seen if entry.status in command.statuses]
    following = seen[-1].sequence + 1 if len(seen) == _PURGED_PER_COMMAND else None
    events: list[ev.Event] = [ev.Removed(sequences, "purged")] if sequences else []
    return Decision(events, (len(sequences), following))


class Redrive(Command[list[int]]):
    """Put up to 1,000 unlocked dead letters back in their old places. Replies with which."""

    start: int = 0
    below: int | None = None
    sequences: Sequence[int] | None = None


@decides(Redrive)
def redrive(state: QueueState, command: Redrive, now: int, actor: Actor) -> Decision[list[int]]:
    if command.sequences is None:
        entries = _between(state, command.start, command.below, dead=True)
    else:
        entries = (e for e in find_all(state, command.sequences).values() if e and e.dead)
    unlocked = (entry.sequence for entry in entries if entry.status != LOCKED)
    sequences = list(islice(unlocked, _REDRIVEN_PER_COMMAND))
    return Decision([ev.Redriven(sequences)] if sequences else [], sequences)


@decides(MoveOut)
def move_out(state: QueueState, command: MoveOut, now: int, actor: Actor) -> Decision[None]:
    found = find_all(state, [entry.sequence for entry in command.seen])
    if list(found.values()) != list(command.seen) or any(e.status != READY for e in command.seen):
        raise Superseded("the messages to move have changed")
    if any(map(state.halts.holds_back, command.seen)):
        raise Superseded("a session of the messages to move has halted")
    if command.note is None:
        return Decision([ev.Removed(list(found), "moved", command.to)], None)
    return dead_letter(command.seen, command.note)


@decides(Describe)
def describe(state: QueueState, command: Describe, now: int, actor: Actor) -> Decision[Summary]:
    return Decision([], summarize(state, now))


def summarize(state: QueueState, now: int) -> Summary:
    totals = state.totals
    return Summary(
        settings=state.settings,
        active=totals.statuses[READY],
        locked=totals.statuses[LOCKED],
        scheduled=totals.statuses[SCHEDULED] + totals.statuses[DELAYED],
        deferred=totals.statuses[DEFERRED],
        dead_lettered=state.dead.count,
        sessions=state.session_index.count,
        halted_sessions=state.halts.sessions.count,
        size=totals.size,
        next_sequence=totals.next_sequence,
        oldest_enqueued_at=_oldest_enqueued_at(state),
        reasons={reason.label: reason.count for reason in state.reasons.values.values()},
        total_sent=totals.sent,
        total_completed=totals.completed,
        total_dead_lettered=totals.dead_lettered,
        created_at=totals.created_at,
        updated_at=totals.updated_at,
        active_at=totals.active_at,
        time=now,
    )


def _oldest_enqueued_at(state: QueueState) -> int | None:
    """An estimate at a fixed cost: it looks at the first messages sent and the next to deliver."""
    earliest = islice(state.scan(), _SEARCHED_FOR_OLDEST)
    waiting = [entry for entry in earliest if entry.status <= DELAYED]
    next_session = state.session_queue.first()
    subqueue = next_session[QUEUED_SESSION] if next_session else MAIN_SUBQUEUE
    waiting += islice(state.in_order(subqueue, READY, 1), 1)
    return min((entry.enqueued_at for entry in waiting), default=None)
