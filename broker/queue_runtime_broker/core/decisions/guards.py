"""Checks and look-ups that several decisions share."""

from collections.abc import Sequence, Sized
from typing import Any

from queue_runtime._model import limits, validation
from queue_runtime.errors import InvalidArgument, QueueDisabled, QueueFull, SessionLockLost
from queue_runtime_broker.core.commands import Actor, Command, SessionLock
from queue_runtime_broker.core.settings import MAX_SESSIONS, Settings
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.records import (
    LOCKED,
    Entry,
    Session,
)
from queue_runtime_broker.core.tokens import lock_digest, session_hash

LONGEST_MS = limits.MAX_DURATION_SECONDS * 1000
LAST_SEQUENCE = 2**63 - 1


def check_batch(items: Sized, what: str, most: int = limits.MAX_BATCH_MESSAGES) -> None:
    if not 1 <= len(items) <= most:
        raise InvalidArgument(f"a batch takes 1 to {most:,} {what}, not {len(items):,}")


def check_max_messages(max_messages: int) -> None:
    validation.whole_number("max_messages", max_messages, 1, limits.MAX_BATCH_MESSAGES)


def check_sending(settings: Settings) -> None:
    if not settings.send_enabled:
        raise QueueDisabled("sending to this queue is turned off")


def check_receiving(settings: Settings) -> None:
    if settings.is_topic:
        raise InvalidArgument("a topic cannot be received from; use one of its subscriptions")
    if not settings.receive_enabled:
        raise QueueDisabled("receiving from this queue is turned off")


def check_attaching_receiver(settings: Settings, *, dead: bool, with_session: bool) -> None:
    """Refuse a long-lived receiver that the queue could never serve.

    A single `Receive` on a forwarding queue is not refused.
    """
    check_receiving(settings)
    if dead:
        if with_session:
            raise InvalidArgument("a dead-letter queue is read without sessions")
    elif settings.forward_to:
        raise InvalidArgument(
            "this queue forwards its messages: receive from the one that gets them"
        )
    elif settings.sessions and not with_session:
        raise InvalidArgument("this queue requires sessions: use a session receiver")


def check_session_room(state: QueueState, session_ids: Sequence[str]) -> None:
    room = MAX_SESSIONS - len(state.sessions.values)
    if len(session_ids) > room and (
        len(set(map(session_hash, session_ids)) - state.sessions.values.keys()) > room
    ):
        raise QueueFull(f"the queue has {MAX_SESSIONS:,} sessions, which is the limit")


def lock_end(state: QueueState, lock_ms: int | None, now: int) -> int:
    if lock_ms is None:
        return now + state.settings.lock_ms
    return now + validation.whole_number(
        "the lock in ms", lock_ms, 0, limits.MAX_LOCK_SECONDS * 1000
    )


def token_seed(command: Command[Any], actor: Actor) -> bytes:
    """The log keeps a request's salt but not its slot, so only its client can remake the tokens."""
    if command.request is None:
        return actor.salt
    return actor.salt + command.request.slot.encode(errors="surrogatepass")


def find_all(state: QueueState, sequences: Sequence[int]) -> dict[int, Entry | None]:
    check_batch(sequences, "sequence numbers")
    return {n: state.find(n) if 0 < n <= LAST_SEQUENCE else None for n in sequences}


def held_session(state: QueueState, held: SessionLock) -> tuple[bytes, Session]:
    subqueue = session_hash(held.session_id)
    session = state.sessions.get(subqueue)
    if session is None or session.lock != lock_digest(held.token):
        raise SessionLockLost(
            f"the lock on session {held.session_id!r} has expired, or the session was closed"
        )
    return subqueue, session


def locked_in_session(state: QueueState, subqueue: bytes) -> list[Entry]:
    return list(state.in_order(subqueue, LOCKED))
