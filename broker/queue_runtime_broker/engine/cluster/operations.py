"""The calls that one node can pass to another, and how the node that gets one runs it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Protocol, get_args

import msgspec
from msgspec import Struct

from queue_runtime._model import properties
from queue_runtime._model.arguments import Action, Request
from queue_runtime.errors import SessionLocked
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.commands import Command
from queue_runtime_broker.core.decisions import (
    administration,
    erasing,
    idempotency,
    receiving,
    sending,
    sessions,
    topics,
    transactions,
)
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.catalog import QueueInfo
from queue_runtime_broker.engine.cluster.frames import CallerFrame, OwnerFrame
from queue_runtime_broker.engine.content import Delivery
from queue_runtime_broker.engine.handle import QueueHandle

_REVISION = 1
"""Raise this when a frame or an operation changes its meaning but not its fields."""


class Release(Command[None]):
    """Release the locks of a reply that never reached its caller."""

    undelivered: Request | None
    """The client's own request, with which it may have retried and been given these locks."""
    tokens: list[bytes]
    session: cmd.SessionLock | None = None


class FindStream(Command[int]):
    pass


class Update(Command[QueueInfo]):
    """A change of settings is a function, which cannot be passed. So its caller applies it, and
    this raises `Superseded` unless the settings are still those that the caller saw."""

    seen: Settings
    wanted: Settings


class Delete(Command[None]):
    stream: int


class _PassedStep(Struct, array_like=True):
    """One of the commands is set."""

    queue: str
    send: cmd.Send | None = None
    settle: cmd.Settle | None = None
    set_state: cmd.SetSessionState | None = None
    cancel: cmd.CancelScheduled | None = None


_STEP_FIELDS: dict[type, str] = {
    cmd.Send: "send",
    cmd.Settle: "settle",
    cmd.SetSessionState: "set_state",
    cmd.CancelScheduled: "cancel",
}


class Transact(Command[list[list[cmd.SendReply] | None]]):
    steps: list[_PassedStep]

    @classmethod
    def of(cls, transaction: cmd.Transaction) -> "Transact":
        steps = []
        for queue, command in transaction.steps:
            steps.append(step := _PassedStep(queue))
            setattr(step, _STEP_FIELDS[type(command)], command)
        return cls(steps, request=transaction.request)

    def transaction(self) -> cmd.Transaction:
        steps = [
            cmd.Step(step.queue, command)
            for step in self.steps
            if (command := step.send or step.settle or step.set_state or step.cancel)
        ]
        return cmd.Transaction(steps, request=self.request)


def size_of(command: Command[Any]) -> int:
    if isinstance(command, Transact):
        return sum([transactions.size_of(step.command) for step in command.transaction().steps])
    return transactions.size_of(command)


class Runner(Protocol):
    """The engine, with nothing passed on."""

    def queue_here(self, name: str, actor: str) -> QueueHandle: ...

    async def transact_here(self, transaction: cmd.Transaction, actor: str) -> list[Any]: ...

    async def update_here(self, name: str, update: Update, actor: str) -> QueueInfo: ...

    async def delete_here(self, name: str, stream: int, actor: str) -> None: ...


class Invocation(Struct, gc=False):
    """A passed call, as the node that runs it sees it."""

    runner: Runner
    queue: str
    actor: str
    command: Any
    wait: float
    stop: asyncio.Future[None] | None

    def handle(self) -> QueueHandle:
        return self.runner.queue_here(self.queue, self.actor)


@dataclass(slots=True, eq=False)
class Operation:
    command: type[Command[Any]]
    run: Callable[[Invocation], Awaitable[Any]]
    changes: bool
    """Whether running it twice, or late, could do harm. Such a call is given a request."""
    reply: Any = None
    """The type of its reply, if that is not the command's own."""
    index: int = 0
    has_bodies: bool = field(init=False)
    decode_command: Callable[[msgspec.Raw], Command[Any]] = field(init=False)
    decode_reply: Callable[[msgspec.Raw], Any] = field(init=False)
    encode_reply: Callable[[Any], bytes] = field(init=False)

    def __post_init__(self) -> None:
        self.reply = self.reply or get_args(vars(self.command)["__orig_bases__"][0])[0]
        self.decode_command = msgspec.msgpack.Decoder(self.command).decode
        self.decode_reply, self.encode_reply = msgspec.msgpack.Decoder(self.reply).decode, encode
        self.has_bodies = self.reply == list[Delivery]
        if self.has_bodies:
            self.decode_reply, self.encode_reply = _decode_deliveries, _encode_deliveries


def _as_base_type(value: object) -> object:
    """AMQP's symbols and sized integers are subclasses, which the encoder does not take."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    raise TypeError(f"a {type(value).__name__} cannot be passed to another node")


encode = msgspec.msgpack.Encoder(enc_hook=_as_base_type).encode
_deliveries_decoder = msgspec.msgpack.Decoder(list[Delivery])


def _encode_deliveries(deliveries: list[Delivery]) -> bytes:
    return encode(_with_properties(deliveries, properties.to_msgpack))


def _decode_deliveries(encoded: msgspec.Raw) -> list[Delivery]:
    return _with_properties(_deliveries_decoder.decode(encoded), properties.from_msgpack)


def _with_properties(
    deliveries: list[Delivery], convert: Callable[[dict[str, Any]], dict[str, Any]]
) -> list[Delivery]:
    for delivery in deliveries:
        if delivery.content.properties:
            delivery.content.properties = convert(delivery.content.properties)
        if delivery.changed_properties:
            delivery.changed_properties = convert(delivery.changed_properties)
    return deliveries


def _run(call: Invocation) -> Awaitable[Any]:
    return call.handle().run(call.command)


def _receive(call: Invocation) -> Awaitable[list[Delivery]]:
    return call.handle().receive(call.command, call.wait, call.stop)


async def _accept_session(call: Invocation) -> cmd.HeldSession | None:
    try:
        return await call.handle().accept_session(call.command, call.wait, call.stop)
    except SessionLocked:
        return None


def _release(call: Invocation) -> Awaitable[None]:
    release: Release = call.command
    if release.session is None:
        undo = cmd.ReleaseUndelivered(
            cmd.Receive(request=release.undelivered), cmd.Settle(release.tokens, Action.RELEASE)
        )
    else:
        undo = cmd.ReleaseUndelivered(
            cmd.AcceptSession(request=release.undelivered), cmd.CloseSession(release.session)
        )
    return call.handle().run(undo)


def _transact(call: Invocation) -> Awaitable[list[Any]]:
    return call.runner.transact_here(call.command.transaction(), call.actor)


_CHANGING: list[type[Command[Any]]] = [
    cmd.Send,
    cmd.CancelScheduled,
    cmd.Settle,
    cmd.Consume,
    cmd.Renew,
    cmd.RenewSession,
    cmd.CloseSession,
    cmd.SetSessionState,
    cmd.MoveOut,
    administration.ResetDuplicates,
    administration.Purge,
    administration.PurgeByStatus,
    administration.Redrive,
    erasing.Erase,
    erasing.EraseSession,
]
_HARMLESS: list[type[Command[Any]]] = [
    cmd.Describe,
    cmd.Peek,
    cmd.PeekNext,
    cmd.ListSessions,
    cmd.FindSessionState,
    administration.FindDeadLetters,
    idempotency.Fence,
    receiving.FindMessages,
    sending.FindByKeys,
    sessions.DescribeSessions,
    sessions.SearchSessions,
    topics.ListSubscriptions,
]

RUN: dict[type, Operation] = {
    command: Operation(command, _run, command in _CHANGING) for command in _CHANGING + _HARMLESS
}
"""`QueueHandle.run`, by the command's type. Any other command runs where it is given."""
PEEK: dict[type, Operation] = {
    command: Operation(command, lambda c: c.handle().peek(c.command), False, list[Delivery])
    for command in (cmd.Peek, cmd.PeekNext)
}
RECEIVE = Operation(cmd.Receive, _receive, True, list[Delivery])
ACCEPT_SESSION = Operation(cmd.AcceptSession, _accept_session, True)
RELEASE = Operation(Release, _release, False)
SESSION_STATE = Operation(
    cmd.FindSessionState, lambda c: c.handle().session_state(c.command.session), False, bytes | None
)
FIND_STREAM = Operation(FindStream, lambda c: c.handle().stream_id(), False)
TRANSACT = Operation(Transact, _transact, True)
UPDATE = Operation(Update, lambda c: c.runner.update_here(c.queue, c.command, c.actor), True)
DELETE = Operation(Delete, lambda c: c.runner.delete_here(c.queue, c.command.stream, c.actor), True)

OPERATIONS = [
    *RUN.values(),
    *PEEK.values(),
    RECEIVE,
    ACCEPT_SESSION,
    RELEASE,
    SESSION_STATE,
    FIND_STREAM,
    TRANSACT,
    UPDATE,
    DELETE,
]
for _index, _operation in enumerate(OPERATIONS):
    _operation.index = _index


def _version() -> str:
    """It covers every type that is passed, so that no change to one can go unnoticed."""
    types: list[Any] = [CallerFrame, OwnerFrame]
    types += [kind for each in OPERATIONS for kind in (each.command, each.reply)]
    described = repr(msgspec.inspect.multi_type_info(types))
    return f"{_REVISION}-{sha256(described.encode()).hexdigest()[:8]}"


VERSION = _version()
