"""The broker as one access key may use it.

A provider trusts the client to have checked its arguments. A server can trust nobody, so the
same checks are made here, along with the key's rights, for HTTP and the socket alike.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence, Sized
from datetime import UTC, datetime
from typing import TypeVar

from queue_runtime._model import limits, validation
from queue_runtime._model.definitions import QueueDefinition, QueueStats, checked_queue_name
from queue_runtime._model.history import (
    HistoryPage,
    HistoryQuery,
    PastQueue,
    ReplayQuery,
    ReplayStep,
)
from queue_runtime._model.messages import Message, ReceivedMessage, SendResult, new_message_id
from queue_runtime._providers.protocol import (
    Action,
    Relay,
    Request,
    SessionLock,
    Settlement,
    Source,
)
from queue_runtime.errors import ConnectionFailed, InvalidArgument
from queue_runtime_broker.core.commands import Describe
from queue_runtime_broker.embedded import EmbeddedProvider
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.frontends.common.access import Key, Right
from queue_runtime_broker.frontends.native.load import Load

T = TypeVar("T")

_MAX_NUMBER = 2**63 - 1
_MAX_TOKEN_LENGTH = 1_024
_EPOCH = datetime.fromtimestamp(0, UTC)
_KNOWN_QUEUES = 1_000


class Interrupted(ConnectionFailed):
    """The server ended a long poll early."""


class LongPolls:
    """The waits under way, so that they can be ended early."""

    def __init__(self, load: Load) -> None:
        self._allowance = load.long_polls
        self._waits: set[asyncio.Timeout] = set()
        self._reason: str | None = None

    async def run(self, poll: Callable[[], Awaitable[T]]) -> T:
        if self._reason is not None:
            raise Interrupted(self._reason)
        self._allowance.take()
        wait = asyncio.timeout(None)
        try:
            async with wait:
                self._waits.add(wait)
                return await poll()
        except TimeoutError:
            raise Interrupted(self._reason or "the wait was ended early") from None
        finally:
            self._waits.discard(wait)
            self._allowance.give()

    def interrupt(self, reason: str) -> None:
        """End every wait, and refuse new ones until `resume`."""
        self._reason = reason
        while self._waits:
            self._waits.pop().reschedule(0)

    def resume(self) -> None:
        self._reason = None


class Caller:
    def __init__(self, engine: Engine, key: Key, long_polls: LongPolls) -> None:
        self.actor = f"native:{key.name}"
        self.provider = EmbeddedProvider(engine, self.actor)
        self.key = key
        self._long_polls = long_polls
        self._allowed: set[tuple[Right | None, str]] = set()

    def require(self, right: Right | None, queue: str) -> None:
        """Check the queue's name and the key's right on it. None stands for any right."""
        if (right, queue) not in self._allowed:
            self.key.require(right, checked_queue_name(queue))
            if len(self._allowed) < _KNOWN_QUEUES:
                self._allowed.add((right, queue))

    async def create_queue(self, definition: QueueDefinition) -> None:
        self.require(Right.MANAGE, definition.name)
        await self.provider.create_queue(definition)

    async def update_queue(self, definition: QueueDefinition) -> None:
        self.require(Right.MANAGE, definition.name)
        await self.provider.update_queue(definition)

    async def change_queue(
        self, queue: str, change: Callable[[QueueDefinition], QueueDefinition]
    ) -> QueueDefinition:
        """Apply `change` under the queue's lock, so that concurrent changes all take effect."""
        self.require(Right.MANAGE, queue)
        info = await self.provider.engine.update_queue(
            await self.provider.resolve_to_change(queue),
            lambda settings: settings.with_definition(change(settings.definition(queue))),
            self.actor,
        )
        return info.settings.definition(queue)

    async def delete_queue(self, queue: str) -> None:
        self.require(Right.MANAGE, queue)
        await self.provider.delete_queue(queue)

    async def get_queue(self, queue: str) -> QueueDefinition:
        self.require(None, queue)
        return await self.provider.get_queue(queue)

    async def list_queues(self) -> list[QueueDefinition]:
        return [queue for queue in await self.provider.list_queues() if self.key.covers(queue.name)]

    async def max_message_bytes(self, right: Right | None, queue: str, wanted: int) -> int:
        """The queue's limit. If below `wanted` it is read anew, in case a node has raised it."""
        self.require(right, queue)
        handle = await self.provider.queue(queue)
        if (limit := (await handle.settings()).max_message_bytes) >= wanted:
            return limit
        return (await handle.run(Describe())).settings.max_message_bytes

    async def stats(self, queue: str) -> QueueStats:
        self.require(None, queue)
        return await self.provider.stats(queue)

    async def send(
        self,
        queue: str,
        messages: Sequence[Message],
        request: Request | None,
        relays: Sequence[Relay] | None = None,
    ) -> list[SendResult]:
        self.require(Right.SEND, queue)
        _check_batch("messages", messages)
        if relays is not None:
            _check_relays(relays, len(messages))
        for message in messages:
            if message.message_id is None:
                message.message_id = new_message_id()
        return await self.provider.send(queue, messages, request, relays)

    async def cancel_scheduled(
        self, queue: str, numbers: Sequence[int], request: Request | None
    ) -> None:
        self.require(Right.SEND, queue)
        _check_numbers(numbers)
        await self.provider.cancel_scheduled(queue, numbers, request)

    async def receive(
        self, source: Source, max_messages: int, wait: float, request: Request | None
    ) -> list[ReceivedMessage]:
        self._listen(source)
        validation.whole_number("max_messages", max_messages, 1, limits.MAX_BATCH_MESSAGES)
        return await self._poll(
            wait, lambda: self.provider.receive(source, max_messages, wait, request)
        )

    async def receive_deferred(
        self, source: Source, numbers: Sequence[int], request: Request | None
    ) -> list[ReceivedMessage]:
        self._listen(source)
        _check_numbers(numbers)
        return await self.provider.receive_deferred(source, numbers, request)

    async def peek(self, source: Source, max_messages: int, start: int) -> list[ReceivedMessage]:
        self._listen(source)
        validation.whole_number("max_messages", max_messages, 1, limits.MAX_BATCH_MESSAGES)
        validation.whole_number("from_sequence_number", start, 0, _MAX_NUMBER)
        return await self.provider.peek(source, max_messages, start)

    async def settle(
        self,
        source: Source,
        receipts: Sequence[str | None],
        settlement: Settlement,
        request: Request | None,
    ) -> None:
        self._listen(source)
        _check_batch("receipts", receipts)
        if settlement.action is not Action.COMPLETE:
            validation.seconds("delay", settlement.delay)
            _check_reasons(settlement.reason, settlement.description)
        if settlement.action is Action.DEAD_LETTER and not settlement.reason:
            raise InvalidArgument("dead-lettering needs a reason")
        held = [_held(receipt) for receipt in receipts]
        await self.provider.settle(source, held, settlement, request)

    async def renew(self, source: Source, receipt: str | None) -> datetime:
        self._listen(source)
        return await self.provider.renew(source, _held(receipt))

    async def accept_session(
        self, queue: str, session_id: str | None, wait: float, request: Request | None
    ) -> SessionLock | None:
        self.require(Right.LISTEN, queue)
        if session_id is not None:
            validation.text("session_id", session_id, limits.MAX_ID_LENGTH)
        return await self._poll(
            wait, lambda: self.provider.accept_session(queue, session_id, wait, request)
        )

    async def renew_session(self, source: Source) -> datetime:
        self._hold_session(source)
        return await self.provider.renew_session(source)

    async def close_session(self, source: Source, failed: bool, request: Request | None) -> None:
        self._hold_session(source)
        await self.provider.close_session(source, failed, request)

    async def get_session_state(self, source: Source) -> bytes | None:
        self._hold_session(source)
        return await self.provider.get_session_state(source)

    async def set_session_state(
        self, source: Source, state: bytes | None, request: Request | None
    ) -> None:
        self._hold_session(source)
        await self.provider.set_session_state(source, state, request)

    async def list_sessions(self, queue: str, after: str | None, limit: int) -> list[str]:
        self.require(Right.LISTEN, queue)
        validation.whole_number("limit", limit, 1, limits.MAX_BATCH_MESSAGES)
        if after is not None:
            validation.text("after", after, limits.MAX_ID_LENGTH)
        return await self.provider.list_sessions(queue, after, limit)

    async def purge(self, source: Source) -> int | None:
        self.require(Right.MANAGE, source.queue)
        return await self.provider.purge(Source(source.queue, source.dead_letters))

    async def redrive(self, queue: str, message_ids: Sequence[str] | None) -> int:
        self.require(Right.MANAGE, queue)
        for message_id in message_ids or ():
            validation.text("a message id", message_id, limits.MAX_ID_LENGTH)
        return await self.provider.redrive(queue, message_ids)

    async def read_history(self, queue: str, query: HistoryQuery) -> HistoryPage:
        self.require(Right.LISTEN, queue)
        return await self.provider.read_history(queue, query)

    async def queue_at(self, queue: str, time: datetime) -> PastQueue:
        self.require(Right.LISTEN, queue)
        return await self.provider.queue_at(queue, validation.aware_time("time", time))

    async def replay(self, queue: str, query: ReplayQuery) -> ReplayStep:
        self.require(Right.MANAGE, queue)
        self.require(Right.SEND, query.to or queue)
        return await self.provider.replay(queue, query)

    def _poll(self, wait: float, poll: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        validation.seconds("wait", wait, 0, limits.MAX_WAIT_SECONDS)
        return self._long_polls.run(poll) if wait else poll()

    def _listen(self, source: Source) -> None:
        self.require(Right.LISTEN, source.queue)
        if source.session is not None:
            if source.dead_letters:
                raise InvalidArgument("dead letters are received without a session")
            validation.text("session_id", source.session.session_id, limits.MAX_ID_LENGTH)
            validation.text("a session's token", source.session.token, _MAX_TOKEN_LENGTH)

    def _hold_session(self, source: Source) -> None:
        self._listen(source)
        if source.session is None:
            raise InvalidArgument("this call needs an accepted session")


def _held(receipt: str | None) -> ReceivedMessage:
    """The broker needs only the receipt of a message that is to be settled or renewed."""
    if receipt is None:
        raise InvalidArgument("a peeked message has no receipt, so it cannot be settled or renewed")
    validation.text("a receipt", receipt, _MAX_TOKEN_LENGTH)
    return ReceivedMessage(
        b"", "", None, None, None, None, None, {}, None, None, None, None, 0, _EPOCH, None, receipt
    )


def _check_batch(name: str, items: Sized) -> None:
    if not 1 <= len(items) <= limits.MAX_BATCH_MESSAGES:
        raise InvalidArgument(
            f"a call takes 1 to {limits.MAX_BATCH_MESSAGES:,} {name}, not {len(items):,}"
        )


def _check_numbers(numbers: Sequence[int]) -> None:
    _check_batch("sequence numbers", numbers)
    for number in numbers:
        validation.whole_number("a sequence number", number, 0, _MAX_NUMBER)


def _check_reasons(reason: str | None, description: str | None) -> None:
    if reason is not None:
        validation.text("reason", reason, limits.MAX_REASON_LENGTH)
    if description is not None:
        validation.text("description", description, limits.MAX_REASON_LENGTH)


def _check_relays(relays: Sequence[Relay], messages: int) -> None:
    if len(relays) != messages:
        raise InvalidArgument(f"{len(relays):,} relays were given for {messages:,} messages")
    for relay in relays:
        validation.text("a relay's key", relay.key, _MAX_TOKEN_LENGTH)
        validation.seconds("a relay's window", relay.window)
        validation.whole_number(
            "deliveries_used", relay.deliveries_used, 0, limits.MAX_DELIVERY_COUNT
        )
        _check_reasons(relay.dead_letter_reason, relay.dead_letter_description)
        if relay.enqueued_at is not None:
            validation.aware_time("enqueued_at", relay.enqueued_at)
