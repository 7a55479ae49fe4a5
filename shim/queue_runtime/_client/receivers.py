"""Receiving and settling: from a queue, from its dead letters, or within a session.

A method without an underscore is public API. What the worker needs beyond that is offered as
functions: `source_of` and `close_session` here, and `connection_of` beside `Client`.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Iterable
from datetime import datetime
from time import monotonic
from typing import Any, Self

from queue_runtime._client.connection import Connection
from queue_runtime._client.prefetched import Prefetched
from queue_runtime._client.session_progress import SessionProgress
from queue_runtime._client.settling import COMPLETE, RELEASE
from queue_runtime._client.stream import QueueStream, SessionStream, Stream
from queue_runtime._model import validation
from queue_runtime._model.arguments import Action, SessionLock, Settlement, Source
from queue_runtime._model.failures import abandoning
from queue_runtime._model.limits import (
    MAX_BATCH_MESSAGES,
    MAX_ID_LENGTH,
    MAX_REASON_LENGTH,
    MAX_WAIT_SECONDS,
)
from queue_runtime._model.messages import ReceivedMessage, SendResult
from queue_runtime._model.validation import Duration
from queue_runtime.errors import InvalidArgument, QueueError, SessionLockLost
from queue_runtime.telemetry import metrics

log = logging.getLogger("queue_runtime.client")

SequenceNumbers = int | SendResult | ReceivedMessage | Iterable[int | SendResult | ReceivedMessage]

_LAST_SEQUENCE_NUMBER = 2**63 - 1
_NOT_BATCHES = (str, bytes, bytearray, memoryview)


def batch_of(name: str, items: object) -> list[Any]:
    if isinstance(items, _NOT_BATCHES) or not isinstance(items, (list, Iterable)):
        raise InvalidArgument(f"{name} must be a list, not {type(items).__name__}")
    batch = list(items)
    if len(batch) > MAX_BATCH_MESSAGES:
        raise InvalidArgument(
            f"a batch of {len(batch):,} {name} is over the limit of {MAX_BATCH_MESSAGES:,}"
        )
    return batch


def sequence_numbers_of(given: SequenceNumbers) -> list[int]:
    numbers = []
    for item in batch_of("sequence numbers", given) if isinstance(given, Iterable) else [given]:
        if isinstance(item, SendResult | ReceivedMessage):
            if item.sequence_number is None:
                raise InvalidArgument(f"message {item.message_id!r} has no sequence number")
            item = item.sequence_number
        numbers.append(validation.whole_number("a sequence number", item, 0, _LAST_SEQUENCE_NUMBER))
    return numbers


def dead_lettering(reason: str, description: str | None) -> Settlement:
    validation.text("reason", reason, MAX_REASON_LENGTH, empty=False)
    if description is not None:
        validation.text("description", description, MAX_REASON_LENGTH)
    return Settlement(Action.DEAD_LETTER, 0, reason, description)


def state_bytes(state: object) -> bytes | None:
    if isinstance(state, str):
        return validation.utf8("state", state)
    if isinstance(state, bytes | bytearray | memoryview):
        return bytes(state)
    if state is not None:
        raise InvalidArgument(f"state must be bytes, str or None, not {type(state).__name__}")
    return None


def check_locked(message: object) -> None:
    if not isinstance(message, ReceivedMessage):
        raise InvalidArgument(f"expected a ReceivedMessage, not {type(message).__name__}")
    if message.receipt is None:
        raise InvalidArgument(
            f"message {message.message_id!r} was peeked, not received, so it holds no lock"
        )


def _locked_batch(name: str, given: object) -> list[ReceivedMessage]:
    batch = (
        [given] if isinstance(given, ReceivedMessage) else batch_of(f"messages to {name}", given)
    )
    for message in batch:
        check_locked(message)
    return batch


class Receiver:
    def __init__(self, connection: Connection, source: Source) -> None:
        self._connection = connection
        self._source = source

    async def receive(
        self,
        max_messages: int = 1,
        wait: Duration = 0,
        *,
        complete: ReceivedMessage | Iterable[ReceivedMessage] | None = None,
    ) -> list[ReceivedMessage]:
        """Lock and return up to `max_messages`, waiting up to `wait` for the first.

        The messages in `complete` are completed too. If that fails, nothing is received.
        """
        validation.whole_number("max_messages", max_messages, 1, MAX_BATCH_MESSAGES)
        wait = validation.seconds("wait", wait, 0, MAX_WAIT_SECONDS)
        finished = None if complete is None else _locked_batch("complete", complete)
        connection, source = self._connection, self._source
        if source.session is not None:
            await self._before_receiving()
        if finished and connection.on_broker:
            return await self._complete_and_receive(finished, max_messages, wait)
        if finished:
            await self._settle(finished, COMPLETE)
        provider = await connection.provider()
        with connection.requests.borrow() as request:
            return await provider.receive(source, max_messages, wait, request)

    def stream(
        self, prefetch: int = 1, wait: Duration | None = None
    ) -> AsyncGenerator[ReceivedMessage, None]:
        """Yield messages as they come, receiving up to `prefetch` at a time. Settle each one.

        It ends when no message has come for `wait`, or else when the client or session closes.
        """
        return self._stream(prefetch, wait).messages()

    async def receive_deferred(self, sequence_numbers: SequenceNumbers) -> list[ReceivedMessage]:
        """Lock and return messages that `defer` set aside."""
        self._connection.capabilities.require("defer")
        if not (numbers := sequence_numbers_of(sequence_numbers)):
            return []
        provider = await self._connection.provider()
        with self._connection.requests.borrow() as request:
            return await provider.receive_deferred(self._source, numbers, request)

    async def peek(
        self, max_messages: int = 1, from_sequence_number: int = 0
    ) -> list[ReceivedMessage]:
        """Look at messages in any state, without locking them or using up a delivery."""
        validation.whole_number("max_messages", max_messages, 1, MAX_BATCH_MESSAGES)
        validation.whole_number(
            "from_sequence_number", from_sequence_number, 0, _LAST_SEQUENCE_NUMBER
        )
        provider = await self._connection.provider()
        return await provider.peek(self._source, max_messages, from_sequence_number)

    async def complete(self, message: ReceivedMessage, *, wait: bool = True) -> None:
        """Remove a message for good.

        With `wait=False` it goes in the background. A failure is logged, and `close` raises it.
        """
        if wait is True or validation.flag("wait", wait):
            await self._settle([message], COMPLETE)
        else:
            check_locked(message)
            await self._complete_later(message)

    async def complete_batch(self, messages: Iterable[ReceivedMessage]) -> None:
        if batch := batch_of("messages", messages):
            await self._settle(batch, COMPLETE)

    async def abandon(
        self,
        message: ReceivedMessage,
        delay: Duration = 0,
        reason: str | BaseException | None = None,
    ) -> None:
        """Give a message back, to be delivered again after `delay`. This uses up a delivery.

        `reason` goes into the message's history, and the last one shows on its dead letter.
        """
        await self._settle([message], abandoning(delay, reason))

    async def release(self, message: ReceivedMessage) -> None:
        """Give a message back without using up a delivery, as far as the provider can."""
        await self._settle([message], RELEASE)

    async def dead_letter(
        self, message: ReceivedMessage, reason: str, description: str | None = None
    ) -> None:
        """Move a message to the queue's dead letters."""
        await self._settle([message], dead_lettering(reason, description))

    async def defer(self, message: ReceivedMessage) -> None:
        """Set a message aside until `receive_deferred` asks for its sequence number."""
        await self._settle([message], Settlement(Action.DEFER))

    async def renew(self, message: ReceivedMessage) -> datetime:
        """Extend a message's lock. Returns the new end, which `locked_until` also shows."""
        check_locked(message)
        until = await (await self._connection.provider()).renew(self._source, message)
        message.locked_until = until
        if self._source.session is not None:
            self._source.session.locked_until = until
        return until

    def _settle(self, messages: list[ReceivedMessage], settlement: Settlement) -> Awaitable[None]:
        for message in messages:
            check_locked(message)
        return self._connection.settle(self._source, messages, settlement)

    async def _complete_and_receive(
        self, finished: list[ReceivedMessage], max_messages: int, wait: float
    ) -> list[ReceivedMessage]:
        """Both calls start before the event loop next waits, so they share a frame and a commit.

        They stay two requests. So each has its own outcome and retries, a failed completion is
        raised without waiting for a message, and a server of any release understands them.
        """
        receiving = asyncio.create_task(self.receive(max_messages, wait))
        try:
            await self._settle(finished, COMPLETE)
            return await receiving
        except BaseException:
            if receiving.cancel():  # A cancelled receive gives back what it locked.
                await asyncio.wait([receiving])
            if not receiving.cancelled() and receiving.exception() is None:
                unseen = self._unseen()
                unseen.add(receiving.result())
                await unseen.try_to_release()
            raise

    # A session overrides the rest, to keep its order.

    async def _before_receiving(self) -> None:
        pass

    async def _complete_later(self, message: ReceivedMessage) -> None:
        await self._connection.provider()  # This refuses a call from another event loop.
        await self._connection.unawaited.add(self._source, message, None)

    def _stream(self, prefetch: int, wait: Duration | None) -> Stream:
        return QueueStream(self._connection, self._source, self.receive, prefetch, wait)

    def _unseen(self) -> Prefetched:
        return Prefetched(self._connection.settle, self._source, self._connection.prefetched)


class DeadLetters(Receiver):
    """A queue's dead letters."""

    def __repr__(self) -> str:
        return f"<DeadLetters of {self._source.queue!r}>"

    async def redrive(
        self,
        message_ids: Iterable[str] | None = None,
        *,
        sequence_numbers: SequenceNumbers | None = None,
    ) -> int:
        """Move the named dead letters, or all, back to their queue. Returns how many moved."""
        if sequence_numbers is not None:
            if message_ids is not None:
                raise InvalidArgument("give message_ids or sequence_numbers, not both")
            numbers, provider = (
                sequence_numbers_of(sequence_numbers),
                await self._connection.provider(),
            )
            return await provider.redrive_selected(self._source.queue, numbers) if numbers else 0
        ids = None
        if message_ids is not None:
            ids = batch_of("message ids", message_ids)
            for message_id in ids:
                validation.text("a message id", message_id, MAX_ID_LENGTH, empty=False)
            if not ids:
                return 0
        return await (await self._connection.provider()).redrive(self._source.queue, ids)

    async def purge(self, *, sequence_numbers: SequenceNumbers | None = None) -> int | None:
        """Remove the named dead letters, or all. Returns how many, if the provider knows."""
        provider = await self._connection.provider()
        if sequence_numbers is None:
            return await provider.purge(self._source)
        numbers = sequence_numbers_of(sequence_numbers)
        return await provider.purge_selected(self._source.queue, numbers) if numbers else 0


class Session(Receiver):
    """A held session. Leaving `async with` closes it; an exception abandons what is unsettled."""

    def __init__(self, connection: Connection, queue: str, lock: SessionLock) -> None:
        super().__init__(connection, Source(queue, session=lock))
        self._lock = lock
        self._closed = False
        self._progress = SessionProgress(connection, self._source)
        self._accepted_at = monotonic()
        self._metrics = metrics.by_provider[connection.capabilities.provider][queue]
        self._metrics.active_sessions += 1

    def __repr__(self) -> str:
        return f"<Session {self.session_id!r} of {self._source.queue!r}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            await self.close()
            return
        try:
            await self._close(failed=True)
        except QueueError as error:
            # The lock will expire to the same effect, and the caller's exception matters more.
            log.warning(
                "could not close session %r: %s",
                self.session_id,
                error,
                extra={"event": "session_close_failed", "queue": self._source.queue},
            )

    @property
    def session_id(self) -> str:
        return self._lock.session_id

    @property
    def locked_until(self) -> datetime:
        return self._lock.locked_until

    async def renew_lock(self) -> datetime:
        """Extend the session's lock, and with it those of its messages. Returns the new end."""
        until = await (await self._connection.provider()).renew_session(self._source)
        self._lock.locked_until = until
        return until

    async def get_state(self) -> bytes | None:
        return await (await self._connection.provider()).get_session_state(self._source)

    async def set_state(self, state: bytes | str | None) -> None:
        """Keep bytes with the session; they outlive its messages. None clears them."""
        state = state_bytes(state)
        await self._progress.before_settling()
        provider = await self._connection.provider()
        with self._connection.requests.borrow() as request:
            await provider.set_session_state(self._source, state, request)

    async def close(self) -> None:
        """Free the session, and give back unsettled messages without using up a delivery."""
        await self._close(failed=False)
        self._progress.raise_failures(again=False)

    async def _before_receiving(self) -> None:
        await self._progress.before_receiving()

    async def _settle(self, messages: list[ReceivedMessage], settlement: Settlement) -> None:
        await self._progress.before_settling()
        try:
            await super()._settle(messages, settlement)
        finally:
            self._progress.after_settling(settlement)

    async def _complete_later(self, message: ReceivedMessage) -> None:
        await self._connection.provider()
        self._progress.raise_failures()
        if self._progress.closing:
            raise SessionLockLost(f"session {self.session_id!r} is closed")
        await self._connection.unawaited.add(self._source, message, self._progress.failures)

    def _stream(self, prefetch: int, wait: Duration | None) -> Stream:
        connection, source = self._connection, self._source
        return SessionStream(connection, source, self.receive, self._progress, prefetch, wait)

    def _unseen(self) -> Prefetched:
        return self._progress.prefetched

    async def _close(self, *, failed: bool) -> None:
        if self._closed or self._connection.closed:
            self._count_closed()
            return
        try:
            await self._progress.before_closing(failed=failed)
            provider = await self._connection.provider()
            with self._connection.requests.borrow() as request:
                await provider.close_session(self._source, failed, request)
            self._closed = True
        except SessionLockLost:
            self._closed = True
        finally:
            if self._closed:
                self._progress.prefetched.forget()
            self._count_closed()

    def _count_closed(self) -> None:
        if self._accepted_at:
            self._metrics.active_sessions -= 1
            self._metrics.session_seconds.observe(monotonic() - self._accepted_at)
            self._accepted_at = 0

    def __del__(self) -> None:
        self._count_closed()


def source_of(receiver: Receiver) -> Source:
    """Where a receiver reads, as the provider knows it."""
    return receiver._source


async def close_session(session: Session, *, failed: bool) -> None:
    """Like `session.close()`, but unsettled messages use up a delivery if `failed`."""
    await session._close(failed=failed)
