"""Every operation, with its code, its arguments and its result.

To add one, give it a new code here, a handler in the native front end and a method on the remote
provider. Codes are never reused. A server answers one it does not know with `Unsupported`.
"""

from datetime import datetime
from typing import Annotated, Any, Generic, TypeVar

from msgspec import Meta, msgpack

from queue_runtime._model.definitions import QueueStats
from queue_runtime._model.history import HistoryPage, HistoryQuery, ReplayQuery, ReplayStep
from queue_runtime._model.limits import MAX_BATCH_MESSAGES
from queue_runtime._protocols.native.values import Delivered, Place, Sent, Value
from queue_runtime._providers.protocol import Action, Relay, Request, SessionLock

A = TypeVar("A")
R = TypeVar("R")

# Checked before a list is built, so that a small call cannot swell into a huge one.
Batch = Annotated[list[A], Meta(max_length=MAX_BATCH_MESSAGES)]


class Operation(Generic[A, R]):
    """`changes` marks those whose outcome is unknown if the connection fails under them."""

    def __init__(self, code: int, arguments: Any, result: Any, *, changes: bool = False) -> None:
        self.code = code
        self.changes = changes
        self.arguments: msgpack.Decoder[A] = msgpack.Decoder(arguments)
        self.result: msgpack.Decoder[R] = msgpack.Decoder(result)


class Send(Value):
    queue: str
    messages: Batch[Sent]
    request: Request
    relays: Batch[Relay] | None = None


class Accepted(Value):
    """A `SendResult`."""

    message_id: str
    sequence_number: int | None
    duplicate: bool | None


class Receive(Value):
    place: Place
    max_messages: int
    wait: float
    request: Request


class ByNumber(Value):
    place: Place
    sequence_numbers: Batch[int]
    request: Request


class Peek(Value):
    place: Place
    max_messages: int
    from_sequence_number: int


class Settle(Value):
    place: Place
    receipts: Batch[str | None]
    request: Request
    action: Action
    delay: float = 0
    reason: str | None = None
    description: str | None = None


class Renew(Value):
    place: Place
    receipt: str | None


class AcceptSession(Value):
    queue: str
    session_id: str | None
    wait: float
    request: Request


class CloseSession(Value):
    place: Place
    failed: bool
    request: Request


class SetState(Value):
    place: Place
    state: bytes | None
    request: Request


class ListSessions(Value):
    queue: str
    after: str | None
    limit: int


class Redrive(Value):
    queue: str
    message_ids: list[str] | None


class ReadHistory(Value):
    queue: str
    query: HistoryQuery


class QueueAt(Value):
    queue: str
    time: datetime


class Past(Value):
    """A `PastQueue`."""

    time: datetime
    settings: dict[str, Any]
    stats: QueueStats


class Replay(Value):
    queue: str
    query: ReplayQuery


Settings = dict[str, Any]
Deliveries = list[Delivered]

PING: Operation[None, None] = Operation(16, None, None)
CREATE_QUEUE: Operation[Settings, None] = Operation(17, Settings, None, changes=True)
UPDATE_QUEUE: Operation[Settings, None] = Operation(18, Settings, None, changes=True)
DELETE_QUEUE: Operation[str, None] = Operation(19, str, None, changes=True)
GET_QUEUE: Operation[str, Settings] = Operation(20, str, Settings)
LIST_QUEUES: Operation[None, list[Settings]] = Operation(21, None, list[Settings])
STATS: Operation[str, QueueStats] = Operation(22, str, QueueStats)
SEND: Operation[Send, list[Accepted]] = Operation(23, Send, list[Accepted], changes=True)
CANCEL_SCHEDULED: Operation[ByNumber, None] = Operation(24, ByNumber, None, changes=True)
RECEIVE: Operation[Receive, Deliveries] = Operation(25, Receive, Deliveries)
RECEIVE_DEFERRED: Operation[ByNumber, Deliveries] = Operation(26, ByNumber, Deliveries)
PEEK: Operation[Peek, Deliveries] = Operation(27, Peek, Deliveries)
SETTLE: Operation[Settle, None] = Operation(28, Settle, None, changes=True)
RENEW: Operation[Renew, datetime] = Operation(29, Renew, datetime)
ACCEPT_SESSION: Operation[AcceptSession, SessionLock | None] = Operation(
    30, AcceptSession, SessionLock | None
)
RENEW_SESSION: Operation[Place, datetime] = Operation(31, Place, datetime)
CLOSE_SESSION: Operation[CloseSession, None] = Operation(32, CloseSession, None, changes=True)
GET_STATE: Operation[Place, bytes | None] = Operation(33, Place, bytes | None)
SET_STATE: Operation[SetState, None] = Operation(34, SetState, None, changes=True)
LIST_SESSIONS: Operation[ListSessions, list[str]] = Operation(35, ListSessions, list[str])
PURGE: Operation[Place, int | None] = Operation(36, Place, int | None, changes=True)
REDRIVE: Operation[Redrive, int] = Operation(37, Redrive, int, changes=True)
READ_HISTORY: Operation[ReadHistory, HistoryPage] = Operation(38, ReadHistory, HistoryPage)
QUEUE_AT: Operation[QueueAt, Past] = Operation(39, QueueAt, Past)
REPLAY: Operation[Replay, ReplayStep] = Operation(40, Replay, ReplayStep, changes=True)
CHECK_ROOM: Operation[None, None] = Operation(41, None, None)
CLOCK_WARNING: Operation[None, str] = Operation(42, None, str)
