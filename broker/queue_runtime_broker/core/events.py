"""What can happen to a queue. Tags and fields are stored for good, so never change one.

An event's time is that of its log row. `by` is `protocol:key name`, or empty for the broker.
"""

from collections.abc import Sequence
from typing import ClassVar, Literal

from msgspec import Struct, field

from queue_runtime_broker.core.filters.rules import Rule
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.subscriptions import Subscription

EVENTS_VERSION = 1
TENANT_LEVEL = 2
RUNS_LEVEL = 2


class Event(Struct, omit_defaults=True, kw_only=True, forbid_unknown_fields=True, gc=False):
    format_level: ClassVar[int] = 1
    """The database's format level that allows this event. Older releases read only level 1."""

    by: str = ""


class Configured(Event, tag="configured"):
    settings: Settings


class Deleted(Event, tag="deleted"):
    """The last event of a deleted queue, which is kept as its tombstone."""


class Touched(Event, tag="touched"):
    """Somebody used a queue that deletes itself when idle."""


class RunsEnabled(Event, tag="runs_enabled"):
    """From here on, the queue's state holds runs, and the messages of a receive share a lock."""

    format_level = RUNS_LEVEL


class SentMessage(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    size: int
    session: str | None = None
    ttl: int = 0
    due: int = 0
    duplicate_keys: Sequence[tuple[bytes, int]] = field(default=(), name="keys")
    """Digests to remember for duplicate detection, each with the length of its window."""
    enqueued_at: int = 0
    deliveries: int = 0
    inherits_ttl: bool = False
    tenant: str | None = None
    """Needs format level 2."""
    rank: int = 0
    """That of the dead letter whose place it takes, on a queue with `halt_sessions`."""


class Sent(Event, tag="sent"):
    first: int
    """The sequence number of the first message; the others follow on."""
    messages: list[SentMessage]


class DuplicatesReset(Event, tag="keys_reset"):
    """Duplicate detection starts afresh."""


class MessageEvent(Event):
    sequences: list[int]


class Suppressed(MessageEvent, tag="suppressed"):
    """Copies of these messages were dropped as duplicates."""


class Locked(MessageEvent, tag="locked"):
    locks: list[int]
    """Each message's lock (see `tokens`), unless there are `counts`."""
    until: int = 0
    """Zero if the messages are held under their session's lock."""
    counts: Sequence[int] = ()
    """How many of the messages each lock holds. Needs format level 2."""


class Renewed(MessageEvent, tag="renewed"):
    until: int


class Completed(MessageEvent, tag="completed"):
    pass


class Abandoned(MessageEvent, tag="abandoned"):
    until: int = 0


class LockExpired(MessageEvent, tag="lock_expired"):
    pass


class Released(MessageEvent, tag="released"):
    pass


class Deferred(MessageEvent, tag="deferred"):
    pass


class Activated(MessageEvent, tag="activated"):
    """A schedule or an abandon's delay came due."""


class TtlExtended(MessageEvent, tag="reprieved"):
    """These messages outlived the queue's TTL as it was when they were sent. It is now longer."""

    ttl: int = 0


class Amended(MessageEvent, tag="amended"):
    """Each message gained a revision with new properties or a dead-letter reason."""


class DeadLettered(MessageEvent, tag="dead_lettered"):
    reason: str
    explained: bool = False
    halts: bool = False
    """For history: the queue had `halt_sessions`, which needs format level 2."""


class Redriven(MessageEvent, tag="redriven"):
    pass


class Removed(MessageEvent, tag="removed"):
    cause: Literal["consumed", "expired", "cancelled", "purged", "moved"]
    to: str | None = None


class Erased(MessageEvent, tag="erased"):
    """The content of these messages is being removed. Some may have been settled long ago."""

    format_level = 2

    outbox_rows: int = 0
    """How many were removed from the outbox, where messages have no sequence numbers."""


class TransactionPart(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    queue: str
    action: str
    """`send`, `cancel_scheduled`, `set_state`, or a settlement such as `complete`."""
    sequences: Sequence[int] = ()
    session: str | None = None


class TransactionCommitted(MessageEvent, tag="transaction_committed"):
    """Earlier events of this row belong to a transaction. Each of its queues logs one of these.

    `sequences` are its messages in this queue, and `parts` is all that it did, in every queue.
    """

    format_level = 2

    id: str
    parts: list[TransactionPart]


class Routed(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """The messages that the same rules selected for one subscription."""

    subscription: str
    queue: str
    """Empty if their copies were dropped, for the reason in `error`."""
    rules: tuple[str, ...]
    sequences: list[int]
    copies: list[int]
    """The sequence number in `queue` of each one's copy, or of the message that it duplicates."""
    error: str = ""


class Published(MessageEvent, tag="published"):
    """These messages left the topic. A subscription that is not in `routed` matched none."""

    format_level = 2

    routed: list[Routed]


class TopicEvent(Event):
    format_level = 2


class SubscriptionSet(TopicEvent, tag="subscription_set"):
    subscription: Subscription


class SubscriptionRemoved(TopicEvent, tag="subscription_removed"):
    """Its rules go with it."""

    name: str


class RuleSet(TopicEvent, tag="rule_set"):
    subscription: str
    rule: Rule


class RuleRemoved(TopicEvent, tag="rule_removed"):
    subscription: str
    name: str


class SessionEvent(Event):
    session: str


class SessionAccepted(SessionEvent, tag="session_accepted"):
    lock: int
    until: int


class SessionRenewed(SessionEvent, tag="session_renewed"):
    until: int


class SessionClosed(SessionEvent, tag="session_closed"):
    pass


class SessionExpired(SessionEvent, tag="session_expired"):
    pass


class SessionStateSet(SessionEvent, tag="session_state_set"):
    number: int = 0
    """Where the state is stored; zero clears it."""
    size: int = 0


class SessionErased(SessionEvent, tag="session_erased"):
    """Its lock ends, and every state that it has had is being removed."""

    format_level = 2


class OutcomeRecorded(Event, tag="answered"):
    """The outcome of a request, which a repeat of that request is given."""

    slot: bytes
    number: int
    values: tuple[int, ...] = ()
    salt: bytes = b""
    session: str | None = None
    repeated: bool = False
    """Its locks have been handed to more than one copy of the request."""


AnyEvent = (
    Configured
    | Deleted
    | Touched
    | RunsEnabled
    | Sent
    | DuplicatesReset
    | Suppressed
    | Locked
    | Renewed
    | Completed
    | Abandoned
    | LockExpired
    | Released
    | Deferred
    | Activated
    | TtlExtended
    | Amended
    | DeadLettered
    | Redriven
    | Removed
    | Erased
    | SessionAccepted
    | SessionRenewed
    | SessionClosed
    | SessionExpired
    | SessionStateSet
    | SessionErased
    | OutcomeRecorded
    | TransactionCommitted
    | Published
    | SubscriptionSet
    | SubscriptionRemoved
    | RuleSet
    | RuleRemoved
)


def format_level_of(event: Event) -> int:
    if type(event) is Locked and event.counts:
        return RUNS_LEVEL
    if type(event) is Sent and any(message.tenant for message in event.messages):
        return TENANT_LEVEL
    return event.settings.format_level if type(event) is Configured else event.format_level
