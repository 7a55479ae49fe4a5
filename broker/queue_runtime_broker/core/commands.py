"""What can be asked of a queue, and what it replies.

These are the commands that several parts of the broker know. One that only its caller and its
decision know, such as `Purge`, is declared beside that decision in `decisions/`.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from msgspec import Struct

from queue_runtime._model.arguments import Action, Request
from queue_runtime._model.limits import MAX_BATCH_MESSAGES
from queue_runtime.errors import Throttled
from queue_runtime_broker.core.events import Event
from queue_runtime_broker.core.filters.router import Router
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.state.records import Entry

R = TypeVar("R")


class Superseded(Throttled):
    """What a command was made from has changed since it was read. Read it again."""


class RulesChanged(Throttled):
    """A topic's subscriptions or rules have changed since a call was planned. Plan it again."""


class Command(Struct, Generic[R], kw_only=True):
    """`R` is the type of the reply."""

    format_level: ClassVar[int] = 1
    """The database's format level that its events need."""

    request: Request | None = None
    """A repeat of the same request by the same actor gets the first outcome, for five minutes."""


class Actor(Struct, frozen=True, gc=False):
    """Who gives a command, and the random bytes from which any lock tokens are made."""

    name: str = ""
    """As the log records it: `protocol:key name`, or empty for the broker itself."""
    salt: bytes = b""

    @property
    def protocol(self) -> str:
        return self.name.partition(":")[0]


class BodyWrite(Struct, gc=False):
    """Bytes to store beside the log. The core never looks inside `payload`."""

    number: int
    revision: int
    message_id: str | None
    payload: bytes
    payload_id: int = 0


class Decision(Struct, Generic[R]):
    events: list[Event]
    reply: R
    writes: Sequence[BodyWrite] = ()


# Sending


class NewMessage(Struct, gc=False):
    """A message to admit. `engine.content.encode_content` makes one."""

    payload: bytes
    size: int
    message_id: str
    session_id: str | None = None
    ttl_ms: int | None = None
    delay_ms: int = 0
    scheduled_for: int = 0
    duplicate_keys: Sequence[tuple[str, int]] = ()
    """More values to detect duplicates by, besides the message id. Each has its own window."""
    detect_duplicates: bool = True
    """Whether the queue's own detection by message id applies."""

    # For a message that has already lived in some queue:
    enqueued_at: int = 0
    deliveries: int = 0
    deferred: bool = False
    dead_letter: "Amendment | None" = None

    payload_id: int = 0
    """Copies that are committed together with one nonzero, random id store their payload once."""
    tenant: str | None = None
    """On a queue without sessions, tenants take turns. This needs `events.TENANT_LEVEL`."""
    replaces: int = 0
    """The dead letter that it is a copy of. If that halts its session, the copy takes its place."""


class Amendment(Struct, gc=False):
    """An amendment to store with a message. `engine.content.note_of` makes one."""

    payload: bytes
    reason: str = ""


class SendReply(Struct, gc=False):
    sequence: int
    """For a duplicate, this is the sequence number of the original."""
    duplicate: bool = False


class Send(Command[list[SendReply]]):
    """The whole batch takes effect, or none of it."""

    new_messages: Sequence[NewMessage]
    max_messages: int = MAX_BATCH_MESSAGES
    """A protocol that bounds its batches in bytes may raise this."""
    relayed: bool = False
    """The messages are imported or replayed, so they may go straight to a subscription's queue."""


class SendFromOutbox(Send, kw_only=True):
    """A send whose commit also deletes these rows of the outbox. It is never decided twice: if its
    commit is refused, it raises `Superseded`, because another process may have taken the rows."""

    outbox_ids: Sequence[int]


class CancelScheduled(Command[None]):
    sequences: Sequence[int]


# Receiving


class SessionLock(Struct, frozen=True):
    session_id: str
    token: bytes

    def __repr__(self) -> str:
        return f"SessionKey({self.session_id!r})"


class MessageRef(Struct, gc=False):
    """A message as a reply shows it. `token` is empty unless this reply locked it."""

    entry: Entry
    token: bytes = b""
    locked_until: int = 0


class Receive(Command[list[MessageRef]]):
    max_messages: int = 1
    lock_ms: int | None = None
    dead: bool = False
    session: SessionLock | None = None
    grouped: bool = False
    """Take from any sessions, as SQS does. Each is held only while it has messages locked."""
    consume: bool = False
    """Receive and delete: lock just long enough to read the bodies. `Consume` then removes them."""
    deferred: Sequence[int] | None = None
    """Take exactly these deferred messages."""
    max_bytes: int = 16 * 1024 * 1024
    """The message that reaches this total is the last."""
    chained: bool = False
    """Derive a redelivery's token from the lock before it, so that `tokens.current_token` leads
    from an older token to this one."""


class Peek(Command[list[MessageRef]]):
    """Messages in any state, by sequence number."""

    max_messages: int = 1
    start: int = 0
    dead: bool = False
    session_id: str | None = None
    sequences: Sequence[int] | None = None
    """Show only these messages, if they exist."""
    max_bytes: int = 16 * 1024 * 1024


class PeekNext(Command[list[MessageRef]]):
    """Show the messages that a grouped receive would take next, without locking them."""

    max_messages: int = 1
    dead: bool = False
    max_bytes: int = 4 * 1024 * 1024


class Settle(Command[None]):
    """The whole batch takes effect, or none of it."""

    tokens: Sequence[bytes]
    action: Action
    delay_ms: int = 0
    note: Amendment | None = None
    late: bool = False
    """Accept an expired token if nobody has received the message since."""


class Consume(Command[None]):
    """The second half of a receive-and-delete. All or nothing."""

    tokens: Sequence[bytes]


class Renew(Command[int]):
    """Replies with the lock's new end. Under a session's lock, renews that."""

    tokens: Sequence[bytes]
    lock_ms: int | None = None
    late: bool = False


# Sessions


class HeldSession(Struct, frozen=True):
    key: SessionLock
    locked_until: int


class AcceptSession(Command[HeldSession | None]):
    """Replies None if no session is free, or the named one is held."""

    session_id: str | None = None


class RenewSession(Command[int]):
    session: SessionLock


class CloseSession(Command[None]):
    """It is no error if the lock is already lost."""

    session: SessionLock
    failed: bool = False


class ReleaseUndelivered(Command[None]):
    """Release the locks in a reply that never reached its caller, unless a retry has them now."""

    undelivered: Receive | AcceptSession
    undo: Settle | CloseSession


class SetSessionState(Command[None]):
    session: SessionLock
    state: bytes | None


class FindSessionState(Command[int]):
    """Replies with the number under which the state is stored, or zero. An id needs no lock."""

    session: SessionLock | str


class SessionInfo(Struct, frozen=True):
    session_id: str
    messages: int
    """The count stops at 1,000."""
    holder: str | None
    locked_until: int
    state_size: int | None
    state_set_at: int
    halted_by: int | None = None
    """The sequence number of the dead letter at which it stops."""
    in_flight: bool = False
    """It has no holder, but a grouped receive has locked its messages until `locked_until`."""


class ListSessions(Command[list[SessionInfo]]):
    """List sessions in a stable order. Start after the id `after`, and skip `skip` more."""

    limit: int = 100
    after: str | None = None
    skip: int = 0
    halted: bool = False
    """List the halted sessions instead, including those that have nothing but dead letters."""


# Administration


class Summary(Struct, frozen=True, kw_only=True):
    settings: Settings
    active: int
    locked: int
    scheduled: int
    deferred: int
    dead_lettered: int
    sessions: int
    halted_sessions: int
    size: int
    next_sequence: int
    oldest_enqueued_at: int | None
    reasons: dict[str, int]
    """Dead letters by the first 128 characters of their reason, for up to 255 reasons."""
    total_sent: int
    total_completed: int
    total_dead_lettered: int
    created_at: int
    updated_at: int
    active_at: int
    time: int


class Describe(Command[Summary]):
    pass


class MoveOut(Command[None]):
    """Remove these ready messages for the queue `to`, or with a `note` dead-letter them.

    Raises `Superseded` if any has changed since it was seen.
    """

    seen: Sequence[Entry]
    to: str | None = None
    note: Amendment | None = None


class Configure(Command[None]):
    settings: Settings


class Reconfigure(Command[None]):
    """Change the settings as a step of a linked call. `change` must be pure, and may raise."""

    change: Callable[[Settings], Settings]


class Delete(Command[None]):
    pass


# Several queues


class Step(NamedTuple):
    queue: str
    command: Command[Any]


class CopyRoute(NamedTuple):
    """Why a subscription gets a copy, and where. `queue` is empty if the copy was dropped."""

    subscription: str
    queue: str
    rules: tuple[str, ...]
    error: str = ""


class PlannedCopy(NamedTuple):
    source: int
    """The message's index in its step."""
    route: CopyRoute
    message: NewMessage | None


class FanOut(NamedTuple):
    """Where the messages of one step on a topic go. It holds only while `router` is the topic's."""

    router: Router
    routed: list[int]
    """The indexes of the messages that are due, whether or not they have any copies."""
    copies: list[PlannedCopy]


class Linked(Command[list[Any]]):
    """Steps on any queues that take effect in order, all or nothing. Replies with their replies."""

    steps: Sequence[Step]
    fan_outs: dict[int, FanOut] = {}
    """The plan of each step that sends to a topic, by the step's index."""

    def queues(self) -> set[str]:
        queues = {step.queue for step in self.steps}
        for plan in self.fan_outs.values():
            queues.update([copy.route.queue for copy in plan.copies if copy.route.queue])
        return queues


class Transaction(Linked):
    """A client's sends, settlements, cancellations and session states, recorded as one."""

    format_level = 2
