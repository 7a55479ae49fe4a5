"""What a state remembers of a message, a session and an answered request."""

from struct import Struct as Layout
from typing import Final

from msgspec import Struct

# Plain integers, as they are packed into records and compared for every message.
READY: Final = 0
LOCKED: Final = 1
DELAYED: Final = 2
"""Abandoned with a delay. It keeps its place, and holds the rest of its session back."""
SCHEDULED: Final = 3
"""Not yet due. It takes its place in line when it is."""
DEFERRED: Final = 4

# A lane is a line of messages: a session's key, or one of these two.
MAIN_SUBQUEUE: Final = bytes(12)
DEAD_SUBQUEUE: Final = b"\xff" * 12

MAX_DELIVERIES_REASON: Final = "MaxDeliveryCountExceeded"
EXPIRED_REASON: Final = "TTLExpiredException"
BUILT_IN_REASONS: Final = {MAX_DELIVERIES_REASON: 1, EXPIRED_REASON: 2}

ENTRY = Layout(">QQ12sB???BIHIQQQQQ?")
READY_RECORD = Layout(">12sBQQ")
"""Lane, status, rank, sequence number."""
TIMER = Layout(">QB12s")
"""Deadline, kind, and a session key, or for a message:"""
MESSAGE_DEADLINE = Layout(">QBQ4x")
DUPLICATE_RECORD = Layout(">16sQQQ")
"""Duplicate detection: digest, end of its window, and the first send's number and enqueue time."""
NUMBER = Layout(">Q")

MESSAGE_TIMER: Final = 0
SESSION_TIMER: Final = 1


class Entry(Struct, gc=False):
    """A message without its content, unpacked from `ENTRY`. Zero stands for "none"."""

    sequence: int
    rank: int
    """Its place in line."""
    session: bytes
    status: int
    dead: bool
    deferred: bool
    """An unlock takes it back to `DEFERRED`."""
    explained: bool
    """Its dead-letter reason and description are in its latest amendment that has any."""
    reason: int
    """A key of `QueueState.reasons`."""
    deliveries: int
    """Those used up, and the current one if it is locked."""
    revisions: int
    size: int
    enqueued_at: int
    ttl: int
    due: int
    """When its lock or delay ends. Zero while it is locked under its session's lock."""
    lock: int
    """The digest of its latest lock token, kept after the lock ends."""
    first_received_at: int
    inherits_ttl: bool
    """It has no TTL of its own, so it outlives `ttl` if the queue's has been raised since."""

    def expires_at(self) -> int:
        return self.enqueued_at + self.ttl if self.ttl and not self.dead else 0


class Session(Struct, frozen=True, gc=False, array_like=True):
    id: str
    lock: int = 0
    locked_until: int = 0
    holder: str = ""
    turn: bytes = b""
    """Its record in `QueueState.turns`, while it has a message to give."""
    state_number: int = 0
    state_size: int = 0
    state_set_at: int = 0
    dead_letters: int = 0
    """While it has any it is remembered, so that a redrive finds its id."""


class Outcome(Struct, frozen=True, gc=False, array_like=True):
    """The outcome of a slot's latest request, from which its reply can be made again."""

    number: int
    until: int
    values: tuple[int, ...]
    salt: bytes
    session: str | None
    repeated: bool = False


class Reason(Struct, frozen=True, gc=False, array_like=True):
    label: str
    count: int


class Totals(Struct, array_like=True):
    """Counters. `statuses` counts messages other than dead letters, by status."""

    next_sequence: int = 1
    next_rank: int = 1
    next_turn: int = 1
    next_state_number: int = -1
    key_epoch: int = 0
    statuses: list[int] = []
    size: int = 0
    sent: int = 0
    completed: int = 0
    dead_lettered: int = 0
    bytes_stored: int = 0
    created_at: int = 0
    updated_at: int = 0
    active_at: int = 0
    deleted: bool = False
