"""The end of a connection that runs the calls of another node."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Protocol

import msgspec

from queue_runtime._model.limits import MIB
from queue_runtime.errors import QueueError, Throttled
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.cluster import frames
from queue_runtime_broker.engine.cluster.connection import (
    KEY_BYTES,
    NONCE_BYTES,
    Connection,
    Identity,
)
from queue_runtime_broker.engine.cluster.local import Local
from queue_runtime_broker.engine.cluster.operations import OPERATIONS, encode
from queue_runtime_broker.engine.cluster.options import MAGIC
from queue_runtime_broker.engine.task_pool import Job, TaskPool

logger = logging.getLogger("queue_runtime.broker")

Answer = Callable[[str, bytes], Awaitable[bytes]]

_DECODER = msgspec.msgpack.Decoder(list[frames.CallerFrame])
_MAX_UNREAD_BYTES = 64 * MIB


class Events(Protocol):
    def greeted(self, connection: "Incoming") -> None:
        """Call `admit` once its `caller` is known to be a node's key."""

    def ended(self, connection: "Incoming") -> None: ...


class Incoming(Connection):
    def __init__(self, identity: Identity, local: Local, answer: Answer, events: Events) -> None:
        super().__init__(_DECODER, len(MAGIC) + KEY_BYTES + NONCE_BYTES)
        self.caller = b""
        """The public key that the greeting claims."""
        self._greeting = b""
        self._identity = identity
        self._local = local
        self._answer = answer
        self._events = events
        self._tasks = TaskPool()
        self._jobs: dict[int, Job] = {}
        self._stops: dict[int, asyncio.Future[None]] = {}
        self._told: dict[str, Settings] = {}

    def _greeted(self, greeting: bytes) -> None:
        if not greeting.startswith(MAGIC):
            return self.close("it does not speak the protocol of nodes")
        self._greeting, self.caller = greeting, greeting[len(MAGIC) : -NONCE_BYTES]
        self._events.greeted(self)

    def admit(self, *, leaving: bool) -> None:
        assert self._transport is not None
        nonce = self._identity.random(NONCE_BYTES)
        opener, sealer, connection_id = self._identity.secrets(self.caller, self._greeting + nonce)
        self._begin(sealer, opener, connection_id)
        self._transport.write(nonce)
        if leaving:
            self.send(frames.Leaving())
        self._write_record()

    def _on_frames(self, received: list[frames.CallerFrame]) -> None:
        for frame in received:
            if isinstance(frame, frames.Call):
                if frame.wait:
                    self._stops[frame.id] = self._loop.create_future()
                self._jobs[frame.id] = self._tasks.start(self._run(frame))
            elif isinstance(frame, frames.Question):
                self._jobs[frame.id] = self._tasks.start(self._answer_question(frame))
            elif (stop := self._stops.get(frame.id)) is not None and not stop.done():
                stop.set_result(None)

    async def _run(self, call: frames.Call) -> None:
        operation, queue = OPERATIONS[call.operation], call.queue
        answer: frames.OwnerFrame
        try:
            try:
                command = operation.decode_command(call.command)
            except msgspec.ValidationError:
                answer = frames.Declined(call.id)
            else:
                if operation.has_bodies:
                    self._check_unread()
                stop = self._stops.get(call.id)
                reply = await self._local.run(
                    operation, queue, call.actor, command, self.id, call.deadline, call.wait, stop
                )
                answer = frames.Reply(call.id, msgspec.Raw(operation.encode_reply(reply)))
        except Exception as error:
            answer = self._failure(call.id, error)
        finally:
            del self._jobs[call.id]
            self._stops.pop(call.id, None)
        self._tell_settings(queue)
        self.send(answer)

    def _check_unread(self) -> None:
        assert self._transport is not None
        if self._transport.get_write_buffer_size() > _MAX_UNREAD_BYTES:
            raise Throttled("the broker is overloaded: one node's replies to another are piling up")

    async def _answer_question(self, question: frames.Question) -> None:
        try:
            answer = await self._answer(question.subject, question.payload)
            self.send(frames.Reply(question.id, msgspec.Raw(encode(answer))))
        except Exception as error:
            self.send(self._failure(question.id, error))
        finally:
            del self._jobs[question.id]

    def _failure(self, call_id: int, error: Exception) -> frames.Failure:
        if not isinstance(error, QueueError):
            logger.error("a call from another node failed unexpectedly", exc_info=error)
        return frames.failure_of(call_id, error)

    # Keeping the caller's copy of each queue's settings current

    def _tell_settings(self, queue: str) -> None:
        if (settings := self._local.settings(queue)) is not self._told.get(queue):
            if settings is None:
                del self._told[queue]
            else:
                self._told[queue] = settings
            self.send(frames.Loaded(queue, settings))

    def changed(self, queue: str) -> None:
        if queue in self._told:
            self._tell_settings(queue)

    def _on_closed(self, reason: str) -> None:
        # A cancelled receive releases what it locked.
        for job in self._jobs.values():
            job.cancel()
        self._tasks.close()
        self._events.ended(self)
