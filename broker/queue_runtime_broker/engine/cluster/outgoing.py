"""The end of a connection that passes calls to another node."""

import asyncio
from typing import Any, Protocol

import msgspec

from queue_runtime.errors import ConnectionFailed
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.cluster import frames
from queue_runtime_broker.engine.cluster.connection import NONCE_BYTES, Connection, Identity
from queue_runtime_broker.engine.cluster.operations import encode
from queue_runtime_broker.engine.cluster.options import MAGIC
from queue_runtime_broker.engine.cluster.passed_call import PassedCall, Sender
from queue_runtime_broker.engine.cluster.roster import Node

_DECODER = msgspec.msgpack.Decoder(list[frames.OwnerFrame])


class Events(Protocol):
    def connected(self, connection: "Outgoing") -> None:
        """It is authenticated, or its node has begun to leave."""

    def disconnected(self, connection: "Outgoing", reason: str) -> None: ...

    def loaded(self, connection: "Outgoing", queue: str, settings: Settings | None) -> None: ...


class Outgoing(Connection):
    def __init__(self, identity: Identity, node: Node, events: Events) -> None:
        super().__init__(_DECODER, NONCE_BYTES)
        self.node = node
        self.leaving = False
        self.settings: dict[str, Settings] = {}
        """Of each queue that was called over this connection, while its node has it loaded."""
        self.settled = asyncio.Event()
        """Set once the attempt to connect has succeeded or failed."""
        self._identity = identity
        self._events = events
        self._greeting = MAGIC + identity.public + identity.random(NONCE_BYTES)
        self._last_id = 0
        self._calls: dict[int, PassedCall] = {}
        self._questions: dict[int, asyncio.Future[bytes]] = {}

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if self._transport is not None and not self.closed:
            self._transport.write(self._greeting)

    def _greeted(self, greeting: bytes) -> None:
        self._begin(*self._identity.secrets(self.node.key, self._greeting + greeting))
        self._write_record()

    def start(self, call: PassedCall) -> None:
        self._last_id = call.id = self._last_id + 1
        index = call.operation.index
        try:
            command = msgspec.Raw(encode(call.command))
            self.send(
                frames.Call(
                    call.id, index, call.queue, call.actor, call.deadline, call.wait, command
                )
            )
        except (TypeError, OverflowError, UnicodeError):
            call.sender.declined(call)
        else:
            self._calls[call.id] = call

    def stop(self, call: PassedCall) -> None:
        self.send(frames.Stop(call.id))

    async def ask(self, subject: str, payload: bytes) -> bytes:
        self._last_id = question = self._last_id + 1
        answer: asyncio.Future[bytes] = self._loop.create_future()
        self._questions[question] = answer
        self.send(frames.Question(question, subject, payload))
        try:
            return await answer
        finally:
            del self._questions[question]

    def _on_frames(self, received: list[frames.OwnerFrame]) -> None:
        changed = not self.settled.is_set()
        for frame in received:
            if isinstance(frame, frames.Loaded):
                self._note_settings(frame.queue, frame.settings)
            elif isinstance(frame, frames.Leaving):
                changed = self.leaving = True
            elif (call := self._calls.pop(frame.id, None)) is not None:
                self._end_call(call, frame)
            else:
                self._end_question(frame)
        if changed:
            self.settled.set()
            self._events.connected(self)
        if self.leaving and not self._calls:
            self.close("it has left")

    def _note_settings(self, queue: str, settings: Settings | None) -> None:
        if settings is None:
            self.settings.pop(queue, None)
        else:
            self.settings[queue] = settings
        self._events.loaded(self, queue, settings)

    def _end_call(
        self, call: PassedCall, frame: frames.Reply | frames.Failure | frames.Declined
    ) -> None:
        if isinstance(frame, frames.Reply):
            try:
                reply: Any = call.operation.decode_reply(frame.value)
            except msgspec.DecodeError as error:
                call.sender.answered(call, None, error)
            else:
                call.sender.answered(call, reply, None)
        elif isinstance(frame, frames.Failure):
            call.sender.answered(call, None, frames.error_of(frame, self.node.name))
        else:
            call.sender.declined(call)

    def _end_question(self, frame: frames.Reply | frames.Failure | frames.Declined) -> None:
        if (answer := self._questions.get(frame.id)) is None or answer.done():
            return
        if isinstance(frame, frames.Reply):
            answer.set_result(msgspec.msgpack.decode(frame.value, type=bytes))
        elif isinstance(frame, frames.Failure):
            answer.set_exception(frames.error_of(frame, self.node.name))

    def _on_closed(self, reason: str) -> None:
        self.settled.set()
        by_sender: dict[Sender, list[PassedCall]] = {}
        for call in self._calls.values():
            by_sender.setdefault(call.sender, []).append(call)
        self._calls = {}
        for sender, calls in by_sender.items():
            sender.lost(calls, self.id)
        for answer in self._questions.values():
            if not answer.done():
                answer.set_exception(ConnectionFailed(f"node {self.node.name}: {reason}"))
        self._events.disconnected(self, reason)
