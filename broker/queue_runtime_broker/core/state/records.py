"""The records that a queue's state is made of. Snapshots store them field by field, in order."""

from struct import Struct as Layout
from typing import Final

from msgspec import Struct

# A message's status. These are plain integers because they are packed into every record.
READY: Final = 0
LOCKED: Final = 1
DELAYED: Final = 2
"""Abandoned with a delay. The message keeps its rank, and blocks the later ones of its session."""
SCHEDULED: Final = 3
"""Not yet due. The message gets its rank when it is."""
DEFERRED: Final = 4

# A subqueue is a sequence of messages that are delivered in order. Each session is one, named by
# the hash of its id. These are the other two.
MAIN_SUBQUEUE: Final = bytes(12)
DEAD_SUBQUEUE: Final = b"\xff" * 12

MAX_DELIVERIES_REASON: Final = "MaxDeliveryCountExceeded"
EXPIRED_REASON: Final = "TTLExpiredException"
BUILT_IN_REASONS: Final = {MAX_DELIVERIES_REASON: 1, EXPIRED_REASON: 2}

# The layouts of the tables' records. Integers are big-endian, so records sort by their fields from
# left to right. Each slice names a field, which is faster to cut out than to unpack.

NUMBER = Layout(">Q")

ENTRY = Layout(">QQ12sB???BIHIQQQQQ?")
"""The fields of `Entry`."""

READY_RECORD = Layout(">12sBQQ")
"""Subqueue, status, rank, sequence number."""
READY_RANK: Final = slice(13, 21)
READY_SEQUENCE: Final = slice(21, None)
READY_POSITION: Final = slice(13, None)

TIMER = Layout(">QB12s")
"""Deadline, kind, and subject: a session's hash, or a sequence number and padding."""
MESSAGE_DEADLINE = Layout(">QBQ4x")
TIMER_SEQUENCE: Final = slice(9, 17)
MESSAGE_TIMER: Final = 0
SESSION_TIMER: Final = 1

MEMBER = Layout(">12sQ")
"""A record of `session_messages`: a session's hash and a sequence number."""
MEMBER_SEQUENCE: Final = slice(12, None)

# A record of `session_queue` is an availability, a rank and a session's hash.
PARTLY_LOCKED: Final = b"\0"
"""The session's next message is ready, but a grouped receive has locked later ones."""
UNLOCKED: Final = b"\1"
QUEUED_AVAILABILITY: Final = slice(0, 1)
QUEUED_RANK: Final = slice(1, 9)
QUEUED_SESSION: Final = slice(9, None)

DUPLICATE_RECORD = Layout(">16sQQQ")
"""A duplicate key's digest, the end of its window, and the first send's number and enqueue time."""
DUPLICATE_DIGEST: Final = slice(0, 16)
DUPLICATE_WINDOW_END: Final = slice(16, 24)

# A record of an expiry table is a deadline and the digest or slot that lapses then.
EXPIRY_SUBJECT: Final = slice(8, None)


def deadline_of(record: bytes) -> int:
    """The time with which a timer or a record of an expiry table starts."""
    return int.from_bytes(record[:8])


class Entry(Struct, gc=False):
    """A message without its content, unpacked from `ENTRY`. Zero stands for "none"."""

    sequence: int
    rank: int
    """Messages are delivered in the order of their ranks."""
    session: bytes
    """Its session's hash, or `MAIN_SUBQUEUE`."""
    status: int
    dead: bool
    deferred: bool
    """When its lock ends it becomes `DEFERRED` again."""
    explained: bool
    """An amendment holds its dead-letter reason and description."""
    reason: int
    """The code of its dead-letter reason in `QueueState.reasons`."""
    deliveries: int
    """How often it has been delivered, counting the current delivery if it is locked."""
    revisions: int
    """How many amendments it has."""
    size: int
    enqueued_at: int
    ttl: int
    due: int
    """When its lock or delay ends. Zero while it is locked under its session's lock."""
    lock: int
    """Its latest lock (see `tokens`), kept after the lock ends."""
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
    queue_record: bytes = b""
    """Its record in `QueueState.session_queue`, while it has a message to deliver."""
    state_number: int = 0
    """The negative number under which its state is stored among the bodies, or zero."""
    state_size: int = 0
    state_set_at: int = 0
    dead_letters: int = 0
    """A session with dead letters is remembered, so that a redrive can find its id."""


class Outcome(Struct, frozen=True, gc=False, array_like=True):
    """The outcome of a slot's latest request, from which its reply can be made again."""

    number: int
    until: int
    values: tuple[int, ...]
    """The sequence numbers that were sent or received. A duplicate's is negative."""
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
    next_session_rank: int = 1
    next_state_number: int = -1
    duplicate_epoch: int = 0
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
    uses_runs: bool = False
    """Messages form runs and share locks. Earlier releases skip this field."""
