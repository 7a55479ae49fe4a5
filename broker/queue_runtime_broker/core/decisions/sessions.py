"""Decisions about session locks and session state."""

from collections.abc import Sequence
from heapq import merge
from itertools import groupby, islice
from typing import Literal, NamedTuple

from msgspec.structs import replace

from queue_runtime._model import limits, validation
from queue_runtime.errors import InvalidArgument, MessageTooLarge, QueueFull, SessionLockLost
from queue_runtime_broker.core import events as ev
from queue_runtime_broker.core.commands import (
    AcceptSession,
    Actor,
    BodyWrite,
    CloseSession,
    Command,
    Decision,
    FindSessionState,
    HeldSession,
    ListSessions,
    RenewSession,
    SessionInfo,
    SessionLock,
    SetSessionState,
)
from queue_runtime_broker.core.decisions.guards import (
    LAST_SEQUENCE,
    check_receiving,
    check_session_room,
    held_session,
    lock_end,
    locked_in_session,
    token_seed,
)
from queue_runtime_broker.core.decisions.registry import decides
from queue_runtime_broker.core.decisions.settling import with_dead_lettering
from queue_runtime_broker.core.settings import MAX_SESSIONS
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.records import (
    LOCKED,
    MEMBER_SEQUENCE,
    QUEUED_SESSION,
    UNLOCKED,
    Outcome,
)
from queue_runtime_broker.core.tokens import lock_digest, session_hash, session_token

_MESSAGES_COUNTED = 1_000
_SEARCH_STEPS = 5_000
_STEPS_TO_COUNT = 10


@decides(AcceptSession)
def accept(
    state: QueueState, command: AcceptSession, now: int, actor: Actor
) -> Decision[HeldSession | None]:
    check_receiving(state.settings)
    if not state.settings.sessions:
        raise InvalidArgument("this queue has no sessions: receive from it directly")
    session_id = command.session_id
    if session_id is None:
        record = state.session_queue.first(UNLOCKED)
        if record is None:
            return Decision([], None)
        session_id = state.sessions.values[record[QUEUED_SESSION]].id
    else:
        subqueue = session_hash(validation.text("session_id", session_id, limits.MAX_ID_LENGTH))
        session = state.sessions.get(subqueue)
        if session is None:
            check_session_room(state, [session_id])
        elif session.lock or state.ready_index.first(subqueue + bytes((LOCKED,))):
            return Decision([], None)
    token, until = session_token(token_seed(command, actor)), lock_end(state, None, now)
    accepted = ev.SessionAccepted(session_id, lock_digest(token), until)
    return Decision([accepted], HeldSession(SessionLock(session_id, token), until))


def accept_again(
    state: QueueState, command: AcceptSession, now: int, outcome: Outcome
) -> Decision[HeldSession | None] | None:
    """Repeat the first reply and restart its lock. Return None if the lock has ended."""
    token = session_token(token_seed(command, Actor(salt=outcome.salt)))
    held = SessionLock(outcome.session or "", token)
    try:
        renewal = renew(state, RenewSession(held), now, Actor())
    except SessionLockLost:
        return None
    return Decision(renewal.events, HeldSession(held, renewal.reply))


@decides(RenewSession)
def renew(state: QueueState, command: RenewSession, now: int, actor: Actor) -> Decision[int]:
    _, session = held_session(state, command.session)
    until = lock_end(state, None, now)
    return Decision([ev.SessionRenewed(session.id, until)], until)


@decides(CloseSession)
def close(state: QueueState, command: CloseSession, now: int, actor: Actor) -> Decision[None]:
    try:
        subqueue, session = held_session(state, command.session)
    except SessionLockLost:
        return Decision([], None)
    events: list[ev.Event] = []
    if unsettled := locked_in_session(state, subqueue):
        sequences = [entry.sequence for entry in unsettled]
        if command.failed:
            events += with_dead_lettering(state, unsettled, ev.Abandoned(sequences))
        else:
            events.append(ev.Released(sequences))
    return Decision([*events, ev.SessionClosed(session.id)], None)


@decides(SetSessionState)
def set_state(
    state: QueueState, command: SetSessionState, now: int, actor: Actor
) -> Decision[None]:
    _, session = held_session(state, command.session)
    if command.state is None:
        return Decision([ev.SessionStateSet(session.id)], None)
    size, settings = len(command.state), state.settings
    if size > settings.max_message_bytes:
        raise MessageTooLarge(
            f"the session state is {size:,} bytes; "
            f"the queue's max_message_bytes is {settings.max_message_bytes:,}"
        )
    growth = size - session.state_size
    if settings.max_bytes and growth > 0 and state.totals.size + growth > settings.max_bytes:
        raise QueueFull(f"the queue would pass its max_bytes of {settings.max_bytes:,}")
    number = state.totals.next_state_number
    write = BodyWrite(number, 0, None, command.state)
    return Decision([ev.SessionStateSet(session.id, number, size)], None, [write])


@decides(FindSessionState)
def find_state(
    state: QueueState, command: FindSessionState, now: int, actor: Actor
) -> Decision[int]:
    if isinstance(command.session, SessionLock):
        return Decision([], held_session(state, command.session)[1].state_number)
    session = state.sessions.get(session_hash(command.session))
    return Decision([], session.state_number if session else 0)


@decides(ListSessions)
def list_sessions(
    state: QueueState, command: ListSessions, now: int, actor: Actor
) -> Decision[list[SessionInfo]]:
    limit = validation.whole_number("limit", command.limit, 1, limits.MAX_BATCH_MESSAGES)
    skip = validation.whole_number("skip", command.skip, 0, MAX_SESSIONS)
    start = b"" if command.after is None else session_hash(command.after) + b"\0"
    index = state.halts.sessions if command.halted else state.session_index
    subqueues = list(islice(index.scan(start=start), skip, skip + limit))
    return Decision([], [describe_session(state, subqueue) for subqueue in subqueues])


def describe_session(state: QueueState, subqueue: bytes) -> SessionInfo:
    session, halt = state.sessions.values[subqueue], state.halts.first(subqueue)
    return SessionInfo(
        session.id,
        messages=_count_messages(state, subqueue),
        holder=session.holder if session.lock else None,
        locked_until=session.locked_until,
        state_size=session.state_size if session.state_number else None,
        state_set_at=session.state_set_at,
        halted_by=halt[1] if halt else None,
    )


def _count_messages(state: QueueState, subqueue: bytes) -> int:
    return len(list(islice(state.session_messages.scan(subqueue), _MESSAGES_COUNTED)))


class DescribeSessions(Command[list[SessionInfo]]):
    """Those of these sessions that exist, with the locks of grouped receives too."""

    session_ids: Sequence[str]


@decides(DescribeSessions)
def describe_sessions(
    state: QueueState, command: DescribeSessions, now: int, actor: Actor
) -> Decision[list[SessionInfo]]:
    found = []
    for subqueue in filter(state.sessions.get, map(session_hash, command.session_ids)):
        info = describe_session(state, subqueue)
        locked = islice(state.in_order(subqueue, LOCKED), _MESSAGES_COUNTED)
        if info.holder is None and (until := max((entry.due for entry in locked), default=0)):
            info = replace(info, in_flight=True, locked_until=until)
        found.append(info)
    return Decision([], found)


SessionOrder = Literal["id", "messages", "oldest"]


class FoundSessions(NamedTuple):
    ranked: list[tuple[int, str]]
    """Each id after a number, such that sorting the pairs gives the order that was asked for."""
    following: bytes | None
    """Where to go on from, if there may be more."""


class SearchSessions(Command[FoundSessions]):
    """Search the next few thousand sessions for those whose id holds `text`, in any case."""

    text: str = ""
    order: SessionOrder = "id"
    halted: bool = False
    start: bytes = b""


@decides(SearchSessions)
def search_sessions(
    state: QueueState, command: SearchSessions, now: int, actor: Actor
) -> Decision[FoundSessions]:
    # A halted session that has nothing but dead letters is not in `session_index`.
    tables = [state.halts.sessions] + ([] if command.halted else [state.session_index])
    text, steps = command.text.casefold(), 0
    ranked: list[tuple[int, str]] = []
    for subqueue, _ in groupby(merge(*(table.scan(start=command.start) for table in tables))):
        if steps >= _SEARCH_STEPS:
            return Decision([], FoundSessions(ranked, subqueue))
        steps += 1
        session_id = state.sessions.values[subqueue].id
        if text not in session_id.casefold():
            continue
        rank = 0
        if command.order == "messages":
            count = _count_messages(state, subqueue)
            rank, steps = -count, steps + _STEPS_TO_COUNT + count // _STEPS_TO_COUNT
        elif command.order == "oldest":
            first = state.session_messages.first(subqueue)
            rank = int.from_bytes(first[MEMBER_SEQUENCE]) if first else LAST_SEQUENCE
        ranked.append((rank, session_id))
    return Decision([], FoundSessions(ranked, None))
