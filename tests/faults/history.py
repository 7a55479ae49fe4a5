"""What clients saw. Every message has a body of its own, by which it is known here."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

OK, REFUSED, UNKNOWN = "ok", "refused", "unknown"
COMPLETE, ABANDON, RELEASE, DEAD_LETTER = "complete", "abandon", "release", "dead_letter"


@dataclass(eq=False)
class Call:
    """One call with its retries. Until it is answered it may take effect at any time."""

    start: float
    end: float = math.inf
    outcome: str = UNKNOWN

    def before(self, other):
        return self.end < other.start

    def may_precede(self, other):
        return self.outcome != REFUSED and self.start <= other.end


@dataclass(frozen=True)
class Rules:
    """What a queue promises. A duplicate window must outlast the run."""

    max_deliveries: int | None = None
    detects_duplicates: bool = False
    ordered: bool = False
    fed_by: str | None = None
    """The queue that forwards to this one, or the topic that gives it every message."""
    is_topic: bool = False
    halts: bool = False
    """A session stops at a dead letter."""


@dataclass(eq=False)
class Send:
    call: Call
    queue: str
    body: str
    message_id: str
    session: str | None = None
    scheduled_for: float = 0
    expires: bool = False
    duplicate: bool | None = None
    """None if the protocol does not say."""
    through_outbox: bool = False
    """Its call is the application's SQL transaction, and it is enqueued some time after that."""
    colour: str | None = None
    """What subscriptions select a published message by."""
    pipelined_after: Sequence["Send"] = ()
    """Earlier sends on its connection, whose answers it did not wait for."""


@dataclass(eq=False)
class Selection:
    """A call after which a subscription selects these colours. Unsubscribing selects none."""

    call: Call
    colours: Sequence[str]

    @classmethod
    def from_the_start(cls, colours):
        return cls(Call(-math.inf, -math.inf, OK), colours)


@dataclass(eq=False, kw_only=True)
class Lock:
    """A lock on a session or a message. Its times are the broker's, which may differ from ours."""

    call: Call
    queue: str
    subject: str
    granted_by: float
    """It was granted no later than this."""
    until: float
    """It lasts at least until this."""
    endings: list[tuple[str, Call]] = field(default_factory=list)

    def attempts(self, *actions):
        return [c for action, c in self.endings if action in actions and c.outcome != REFUSED]

    def successes(self, *actions):
        return [call for call in self.attempts(*actions) if call.outcome == OK]


@dataclass(eq=False, kw_only=True)
class Delivery(Lock):
    """`subject` is the body."""

    count: int
    session: str | None = None
    sequence: int | None = None
    holder: object = None
    """What the deliveries under one session lock, or of one grouped receive, share."""
    grouped: bool = False
    """Its lock keeps its session from being accepted."""
    granted_within: tuple[float, float] = (-math.inf, math.inf)
    """When it can have been granted, as known from other things than its lock's end."""
    refused_late: Call | None = None
    """A settlement that needed no live lock, and was told that the lock was lost."""
    dead: bool = False
    reason: str | None = None
    expired: bool = False
    """Its own times show that its TTL had run out."""


@dataclass(eq=False)
class Removal:
    """A receive-and-delete that went unanswered, or whose outcome the broker did not know."""

    call: Call
    queue: str
    most: int


@dataclass(eq=False)
class StateAccess:
    call: Call
    queue: str
    session: str
    value: str | None


@dataclass(eq=False)
class Transaction:
    """Its parts share its call. Each is also recorded as it would be on its own."""

    call: Call
    sends: list[Send] = field(default_factory=list)
    completed: list[Delivery] = field(default_factory=list)
    state_writes: list[StateAccess] = field(default_factory=list)


@dataclass(eq=False)
class PersonalData:
    """A body or a session's state that may be erased. The other rules do not know of it."""

    call: Call
    value: str
    session: str
    message_id: str | None = None
    reads: list[Call] = field(default_factory=list)


@dataclass(eq=False)
class Erasure:
    """Even one that was refused may have done a part of its work."""

    call: Call
    session: str | None = None
    message_id: str | None = None
    still_stored: set[str] = field(default_factory=set)
    """The values in the database when it was acknowledged."""
    emptied: set[str] = field(default_factory=set)
    """The ids of the messages that had no data then."""

    def covers(self, data):
        return data.session == self.session if self.session else data.message_id == self.message_id


@dataclass
class History:
    now: Callable[[], float] = field(repr=False)
    rules: dict[str, Rules] = field(default_factory=dict)
    sends: list[Send] = field(default_factory=list)
    deliveries: list[Delivery] = field(default_factory=list)
    session_locks: list[Lock] = field(default_factory=list)
    state_writes: list[StateAccess] = field(default_factory=list)
    state_reads: list[StateAccess] = field(default_factory=list)
    transactions: list[Transaction] = field(default_factory=list)
    selections: dict[str, list[Selection]] = field(default_factory=dict)
    """By queue, for the subscriptions that are not `fed_by` the topic. A run has one topic."""
    unheard: dict[str, list[Call]] = field(default_factory=lambda: defaultdict(list))
    """By queue, the receives that may have locked messages which no client saw."""
    removals: list[Removal] = field(default_factory=list)
    redrives: dict[str, list[Call]] = field(default_factory=lambda: defaultdict(list))
    personal_data: list[PersonalData] = field(default_factory=list)
    erasures: list[Erasure] = field(default_factory=list)
    rewinds: list[Call] = field(default_factory=list)
    """Each lasts from the start of a backup to the end of its restore."""
    leftovers: dict[str, object] = field(default_factory=dict)
    """The counts of each queue that was not empty after the drain."""
    unpruned: list[str] = field(default_factory=list)
    """What was still stored long after it should have been pruned or erased."""
    surprises: list[str] = field(default_factory=list)
    """Errors that no fault excuses, and calls that never returned."""

    def subject(self, body, queue):
        """Each subscription's copy is a message of its own."""
        return f"{body}@{queue}" if queue in self.selections else body

    def begin(self):
        return Call(self.now())

    def finish(self, call, outcome=OK):
        if outcome != UNKNOWN:
            call.end, call.outcome = self.now(), outcome
        return call

    def stands(self, call):
        """Whether the call succeeded, and no restore can have undone it."""
        return call.outcome == OK and all(call.before(r) or r.before(call) for r in self.rewinds)
