"""Decisions that hand messages out, or show them."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from heapq import merge
from itertools import repeat
from operator import itemgetter

from queue_runtime.errors import InvalidArgument, LockLost, MessageNotFound
from queue_runtime_broker.core import events as ev
from queue_runtime_broker.core.commands import (
    Actor,
    Command,
    Decision,
    MessageRef,
    Peek,
    PeekNext,
    Receive,
)
from queue_runtime_broker.core.decisions.guards import (
    LAST_SEQUENCE,
    check_max_messages,
    check_receiving,
    find_all,
    held_session,
    lock_end,
    locked_in_session,
    token_seed,
)
from queue_runtime_broker.core.decisions.registry import decides
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.records import (
    DEAD_SUBQUEUE,
    DEFERRED,
    LOCKED,
    MAIN_SUBQUEUE,
    MAX_DELIVERIES_REASON,
    MEMBER_SEQUENCE,
    NUMBER,
    PARTLY_LOCKED,
    QUEUED_RANK,
    QUEUED_SESSION,
    READY,
    UNLOCKED,
    Entry,
    Outcome,
)
from queue_runtime_broker.core.tokens import (
    chained_token,
    is_own_lock,
    lock_digest,
    message_token,
    message_tokens,
    session_hash,
    shared_lock,
)

_MAX_DEAD_LETTERS_PER_RECEIVE = 1_000
_CONSUME_LOCK_MS = 60_000
_SEARCHED_FOR_STATUS = 5_000


@decides(Receive)
def receive(
    state: QueueState, command: Receive, now: int, actor: Actor
) -> Decision[list[MessageRef]]:
    # A lone receiver takes them all. Deferred messages are not limited by `max_messages`.
    return receive_for(state, command, now, [(token_seed(command, actor), sys.maxsize)])


def receive_for(
    state: QueueState, command: Receive, now: int, receivers: Sequence[tuple[bytes, int]]
) -> Decision[list[MessageRef]]:
    """Each receiver is the seed of its tokens, and how many of the messages it takes."""
    check_receiving(state.settings)
    check_max_messages(command.max_messages)
    until = lock_end(state, _CONSUME_LOCK_MS if command.consume else command.lock_ms, now)
    subqueue = DEAD_SUBQUEUE if command.dead else MAIN_SUBQUEUE
    if command.session is not None:
        subqueue, session = held_session(state, command.session)
        until = session.locked_until
    elif state.settings.sessions and not (command.dead or command.grouped):
        raise InvalidArgument("this queue has sessions: accept a session and receive from that")

    events: list[ev.Event] = []
    if command.deferred is not None:
        taken = _deferred(state, command, subqueue)
    elif command.consume and command.session and (taken := _left_locked(state, subqueue, command)):
        events.append(ev.Released([entry.sequence for entry in taken]))
    else:
        taken, exhausted = _next_to_deliver(state, subqueue, command)
        if exhausted:
            events.append(ev.DeadLettered(exhausted, MAX_DELIVERIES_REASON))
    if not taken:
        return Decision(events, [])

    sequences = [entry.sequence for entry in taken]
    if not command.dead:
        for entry in taken:
            entry.deliveries += 1
            entry.first_received_at = entry.first_received_at or now
    locked = ev.Locked(sequences, [], 0 if command.session else until)
    if command.chained:
        tokens = _lock_chained(locked, taken, receivers)
    else:
        tokens = _lock(locked, receivers, may_share=state.totals.uses_runs)
    events.append(locked)
    return Decision(events, list(map(MessageRef, taken, tokens, repeat(until))))


def _lock(event: ev.Locked, receivers: Sequence[tuple[bytes, int]], may_share: bool) -> list[bytes]:
    """Fill in the event's locks, and return the tokens."""
    tokens: list[bytes] = []
    counts: list[int] = []
    for seed, most in receivers:
        own = event.sequences[len(tokens) : len(tokens) + most]
        if len(own) == 1:
            tokens.append(token := message_token(seed, own[0]))
            event.locks.append(lock_digest(token))
            counts.append(1)
        elif own and may_share:
            lock, shared_tokens = shared_lock(seed, own)
            tokens += shared_tokens
            event.locks.append(lock)
            counts.append(len(own))
        elif own:
            tokens += message_tokens(seed, own)
            event.locks += map(lock_digest, tokens[-len(own) :])
            counts += [1] * len(own)
    if len(counts) < len(tokens):
        event.counts = counts
    return tokens


def _lock_chained(
    event: ev.Locked, taken: list[Entry], receivers: Sequence[tuple[bytes, int]]
) -> list[bytes]:
    """These locks are never shared, because a chain needs each lock to follow from its token."""
    tokens = _lock(event, receivers, may_share=False)
    for index, entry in enumerate(taken):
        # A token made from a shared lock would give away those of the whole batch.
        if is_own_lock(entry.lock):
            tokens[index] = chained_token(entry.sequence, entry.lock)
            event.locks[index] = lock_digest(tokens[index])
    return tokens


def receive_values(command: Receive, reply: list[MessageRef]) -> tuple[int, ...]:
    """The sequence numbers, and then the negated locks from which any chained tokens were made."""
    values = [ref.entry.sequence for ref in reply]
    if command.chained and any(ref.entry.lock for ref in reply):
        values += [-ref.entry.lock for ref in reply]
    return tuple(values)


def receive_again(
    state: QueueState, command: Receive, now: int, outcome: Outcome
) -> Decision[list[MessageRef]] | None:
    """Repeat the first reply and restart its locks. Return None if any of them has ended.

    In a session nobody else can have taken a message, so the reply has those still locked.
    """
    seed = token_seed(command, Actor(salt=outcome.salt))
    if command.session is None:
        until = lock_end(state, command.lock_ms, now)
    else:
        until = held_session(state, command.session)[1].locked_until
    sequences = [value for value in outcome.values if value > 0]
    # The first reply may have come before the queue began to share locks.
    lock, shared_tokens = shared_lock(seed, sequences)
    own_tokens = message_tokens(seed, sequences)
    for index, negated_lock in enumerate(outcome.values[len(sequences) :]):
        if is_own_lock(-negated_lock):
            own_tokens[index] = chained_token(sequences[index], -negated_lock)
    refs = []
    for sequence, shared, own in zip(sequences, shared_tokens, own_tokens, strict=True):
        entry = state.find(sequence)
        if entry is not None and entry.status == LOCKED and entry.lock in (lock, lock_digest(own)):
            token = shared if entry.lock == lock else own
            refs.append(MessageRef(entry, token, max(until, entry.due)))
        elif command.session is None:
            return None
    if not refs:
        # This may be a delayed duplicate whose reply no client reads. Locking new messages for it
        # would make the next receive skip them.
        raise LockLost("the messages that this request received are no longer locked")
    # A delayed duplicate must not shorten a lock that the receiver has since renewed for longer.
    renewed = [ref.entry.sequence for ref in refs if ref.entry.due <= until]
    return Decision([ev.Renewed(renewed, until)] if renewed and not command.session else [], refs)


def _deliverable(state: QueueState, subqueue: bytes, step: int) -> Iterable[Entry]:
    """The messages that may be delivered now, in order."""
    if subqueue == DEAD_SUBQUEUE or not state.settings.sessions:
        return state.in_order(subqueue, READY, step)
    if subqueue != MAIN_SUBQUEUE:
        return state.in_order(subqueue, READY, step, state.barrier(subqueue))
    return _across_sessions(state, step)


def _across_sessions(state: QueueState, step: int) -> Iterator[Entry]:
    # A group that becomes available again waits its turn, even if it still has messages locked.
    queued = state.session_queue.scan(PARTLY_LOCKED), state.session_queue.scan(UNLOCKED)
    for record in merge(*queued, key=itemgetter(QUEUED_RANK)):
        subqueue = record[QUEUED_SESSION]
        barrier = min(state.barrier(subqueue), state.first_rank(subqueue, LOCKED))
        yield from state.in_order(subqueue, READY, step, barrier)


def _next_to_deliver(
    state: QueueState, subqueue: bytes, command: Receive
) -> tuple[list[Entry], list[int]]:
    """The messages to take, and those passed over because they are out of deliveries."""
    most = None if command.dead else state.settings.max_delivery_count
    count, size = command.max_messages, command.max_bytes
    taken, exhausted = [], []
    halted: set[bytes] = set()
    for entry in _deliverable(state, subqueue, count):
        if halted and entry.session in halted:
            continue
        if most is None or entry.deliveries < most:
            taken.append(entry)
            count, size = count - 1, size - entry.size
            if not count or size <= 0:
                break
        else:
            exhausted.append(entry.sequence)
            if state.settings.halt_sessions:
                if subqueue != MAIN_SUBQUEUE:
                    break
                halted.add(entry.session)
            if len(exhausted) == _MAX_DEAD_LETTERS_PER_RECEIVE:
                break
    return taken, exhausted


def _up_to(entries: Iterable[Entry], count: int, size: int) -> list[Entry]:
    taken = []
    for entry in entries:
        taken.append(entry)
        size -= entry.size
        if len(taken) == count or size <= 0:
            break
    return taken


def _left_locked(state: QueueState, subqueue: bytes, command: Receive) -> list[Entry]:
    """What an earlier receive-and-delete locked and failed to remove, as it is once released.

    The session's later messages must not overtake these.
    """
    locked = (entry for entry in locked_in_session(state, subqueue) if not entry.deferred)
    taken = _up_to(locked, command.max_messages, command.max_bytes)
    for entry in taken:
        entry.deliveries -= 1
    return taken


def _deferred(state: QueueState, command: Receive, subqueue: bytes) -> list[Entry]:
    taken = []
    for sequence, entry in find_all(state, command.deferred or ()).items():
        if (
            entry is None
            or entry.status != DEFERRED
            or subqueue != (DEAD_SUBQUEUE if entry.dead else entry.session)
        ):
            raise MessageNotFound(f"no deferred message here has the sequence number {sequence}")
        if state.halts.holds_back(entry):
            raise MessageNotFound(
                f"message {sequence} is behind a dead letter that halts its session; "
                "redrive or remove that first"
            )
        taken.append(entry)
    return taken


def upcoming(state: QueueState, subqueue: bytes, count: int, size: int) -> list[Entry]:
    """The next messages to deliver. On a session queue, `MAIN_SUBQUEUE` means all sessions."""
    return _up_to(_deliverable(state, subqueue, count), count, size)


@decides(PeekNext)
def peek_next(
    state: QueueState, command: PeekNext, now: int, actor: Actor
) -> Decision[list[MessageRef]]:
    check_max_messages(command.max_messages)
    deliverable = _deliverable(
        state, DEAD_SUBQUEUE if command.dead else MAIN_SUBQUEUE, command.max_messages
    )
    taken = _up_to(deliverable, command.max_messages, command.max_bytes)
    return Decision([], [MessageRef(entry) for entry in taken])


@decides(Peek)
def peek(state: QueueState, command: Peek, now: int, actor: Actor) -> Decision[list[MessageRef]]:
    check_max_messages(command.max_messages)
    entries: Iterable[Entry]
    if command.sequences is not None:
        found = find_all(state, command.sequences).values()
        entries = (entry for entry in found if entry and entry.dead == command.dead)
    else:
        entries = _by_sequence(state, command.start, command.session_id, command.dead)
    taken = _up_to(entries, command.max_messages, command.max_bytes)
    return Decision([], [MessageRef(entry) for entry in taken])


def _by_sequence(
    state: QueueState, first: int, session_id: str | None, dead: bool = False
) -> Iterable[Entry]:
    start = max(0, min(first, LAST_SEQUENCE))
    if session_id is not None and not dead:
        members = state.session_messages.scan(session_hash(session_id), NUMBER.pack(start))
        sequences = (int.from_bytes(member[MEMBER_SEQUENCE]) for member in members)
        return filter(None, map(state.find, sequences))
    return state.scan(start, dead=dead)


class FindMessages(Command[tuple[list[int], int | None]]):
    """Search the next 5,000 messages for those that have one of `statuses`.

    Replies with their sequence numbers, and where to go on from if there may be more.
    """

    statuses: Sequence[int]
    session_id: str | None
    start: int
    limit: int


@decides(FindMessages)
def find_messages(
    state: QueueState, command: FindMessages, now: int, actor: Actor
) -> Decision[tuple[list[int], int | None]]:
    found: list[int] = []
    if any(state.totals.statuses[status] for status in command.statuses):
        for searched, entry in enumerate(_by_sequence(state, command.start, command.session_id)):
            wanted = entry.status in command.statuses
            if searched == _SEARCHED_FOR_STATUS or (wanted and len(found) == command.limit):
                return Decision([], (found, entry.sequence))
            if wanted:
                found.append(entry.sequence)
    return Decision([], (found, None))
