"""The `Provider` protocol as calls to a server."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial

from queue_runtime._model.capabilities import Capabilities
from queue_runtime._model.definitions import QueueDefinition, QueueStats
from queue_runtime._model.history import (
    HistoryPage,
    HistoryQuery,
    PastQueue,
    ReplayQuery,
    ReplayStep,
)
from queue_runtime._model.messages import Message, ReceivedMessage, SendResult
from queue_runtime._protocols.native import operations as ops
from queue_runtime._protocols.native.operations import A, Operation, R
from queue_runtime._protocols.native.values import (
    Delivered,
    Place,
    Sent,
    definition_from,
    settings_of,
)
from queue_runtime._providers.protocol import (
    Action,
    Provider,
    ProviderOptions,
    Relay,
    Request,
    SessionLock,
    Settlement,
    Source,
)
from queue_runtime._providers.remote.connection import Connection
from queue_runtime._providers.remote.dialing import Address
from queue_runtime.errors import ConnectionFailed, QueueError, Unsupported

_CLOSE_SECONDS = 5
_LOG_SCAN_SECONDS = 120
"""Added to the timeout of a call that may read much of a queue's log."""


async def open_provider(url: str, options: ProviderOptions) -> Provider:
    address = Address.parse(url, options)
    return RemoteProvider(address, options, await Connection.open(address, options))


class RemoteProvider:
    """Locks belong to no connection, so when one is lost the next call simply opens another."""

    def __init__(self, address: Address, options: ProviderOptions, connection: Connection) -> None:
        self._address = address
        self._options = options
        self._connection = connection
        self._reconnecting: asyncio.Task[QueueError | None] | None = None
        self._giving_back: set[asyncio.Task[None]] = set()
        self._closed = False

    @property
    def capabilities(self) -> Capabilities:
        return self._connection.capabilities

    async def create_queue(self, definition: QueueDefinition) -> None:
        await self._call(ops.CREATE_QUEUE, settings_of(definition))

    async def update_queue(self, definition: QueueDefinition) -> None:
        await self._call(ops.UPDATE_QUEUE, settings_of(definition))

    async def delete_queue(self, queue: str) -> None:
        await self._call(ops.DELETE_QUEUE, queue)

    async def get_queue(self, queue: str) -> QueueDefinition:
        return definition_from(await self._call(ops.GET_QUEUE, queue), ignore_unknown=True)

    async def list_queues(self) -> list[QueueDefinition]:
        queues = await self._call(ops.LIST_QUEUES, None)
        return [definition_from(settings, ignore_unknown=True) for settings in queues]

    async def stats(self, queue: str) -> QueueStats:
        return await self._call(ops.STATS, queue)

    async def send(
        self,
        queue: str,
        messages: Sequence[Message],
        request: Request,
        relays: Sequence[Relay] | None = None,
    ) -> list[SendResult]:
        sent = [Sent.of(message) for message in messages]
        arguments = ops.Send(queue, sent, request, None if relays is None else list(relays))
        return [
            SendResult(accepted.message_id, accepted.sequence_number, accepted.duplicate)
            for accepted in await self._call(ops.SEND, arguments)
        ]

    async def cancel_scheduled(
        self, queue: str, sequence_numbers: Sequence[int], request: Request
    ) -> None:
        arguments = ops.ByNumber(Place(queue), list(sequence_numbers), request)
        await self._call(ops.CANCEL_SCHEDULED, arguments)

    async def receive(
        self, source: Source, max_messages: int, wait: float, request: Request
    ) -> list[ReceivedMessage]:
        place = Place.of(source)
        arguments = ops.Receive(place, max_messages, wait, request)
        give_back = partial(self._release, place) if source.session is None else _keep_for_holder
        found = await self._call(ops.RECEIVE, arguments, wait, give_back)
        return [delivered.message() for delivered in found]

    async def receive_deferred(
        self, source: Source, sequence_numbers: Sequence[int], request: Request
    ) -> list[ReceivedMessage]:
        place = Place.of(source)
        arguments = ops.ByNumber(place, list(sequence_numbers), request)
        found = await self._call(ops.RECEIVE_DEFERRED, arguments, 0, partial(self._release, place))
        return [delivered.message() for delivered in found]

    async def peek(
        self, source: Source, max_messages: int, from_sequence_number: int
    ) -> list[ReceivedMessage]:
        arguments = ops.Peek(Place.of(source), max_messages, from_sequence_number)
        return [delivered.message() for delivered in await self._call(ops.PEEK, arguments)]

    async def settle(
        self,
        source: Source,
        messages: Sequence[ReceivedMessage],
        settlement: Settlement,
        request: Request,
    ) -> None:
        arguments = ops.Settle(
            Place.of(source),
            [message.receipt for message in messages],
            request,
            settlement.action,
            settlement.delay,
            settlement.reason,
            settlement.description,
        )
        await self._call(ops.SETTLE, arguments)

    async def renew(self, source: Source, message: ReceivedMessage) -> datetime:
        return await self._call(ops.RENEW, ops.Renew(Place.of(source), message.receipt))

    async def accept_session(
        self, queue: str, session_id: str | None, wait: float, request: Request
    ) -> SessionLock | None:
        arguments = ops.AcceptSession(queue, session_id, wait, request)
        return await self._call(ops.ACCEPT_SESSION, arguments, wait, partial(self._free, queue))

    async def renew_session(self, source: Source) -> datetime:
        return await self._call(ops.RENEW_SESSION, Place.of(source))

    async def close_session(self, source: Source, failed: bool, request: Request) -> None:
        await self._call(ops.CLOSE_SESSION, ops.CloseSession(Place.of(source), failed, request))

    async def get_session_state(self, source: Source) -> bytes | None:
        return await self._call(ops.GET_STATE, Place.of(source))

    async def set_session_state(
        self, source: Source, state: bytes | None, request: Request
    ) -> None:
        await self._call(ops.SET_STATE, ops.SetState(Place.of(source), state, request))

    async def list_sessions(self, queue: str, after: str | None, limit: int) -> list[str]:
        return await self._call(ops.LIST_SESSIONS, ops.ListSessions(queue, after, limit))

    async def purge(self, source: Source) -> int | None:
        return await self._call(ops.PURGE, Place.of(source))

    async def redrive(self, queue: str, message_ids: Sequence[str] | None) -> int:
        chosen = None if message_ids is None else list(message_ids)
        return await self._call(ops.REDRIVE, ops.Redrive(queue, chosen))

    async def read_history(self, queue: str, query: HistoryQuery) -> HistoryPage:
        return await self._call(ops.READ_HISTORY, ops.ReadHistory(queue, query))

    async def queue_at(self, queue: str, time: datetime) -> PastQueue:
        past = await self._call(ops.QUEUE_AT, ops.QueueAt(queue, time), _LOG_SCAN_SECONDS)
        return PastQueue(past.time, definition_from(past.settings, ignore_unknown=True), past.stats)

    async def replay(self, queue: str, query: ReplayQuery) -> ReplayStep:
        return await self._call(ops.REPLAY, ops.Replay(queue, query), _LOG_SCAN_SECONDS)

    async def ping(self) -> None:
        await self._call(ops.PING, None)

    async def clock_warning(self) -> str | None:
        try:
            return await self._call(ops.CLOCK_WARNING, None) or None
        except Unsupported:  # An earlier server has no such operation.
            return None

    async def check_room(self) -> None:
        # An earlier server has no such operation.
        with suppress(Unsupported):
            await self._call(ops.CHECK_ROOM, None)

    async def close(self) -> None:
        """End long polls, and wait briefly for other calls and for unwanted locks to be freed."""
        self._closed = True
        if (reconnecting := self._reconnecting) is not None:
            reconnecting.cancel()
            await asyncio.wait([reconnecting])
        try:
            self._connection.cancel_locking_calls()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await self._connection.settle_down()
                    await asyncio.gather(*self._giving_back)
        finally:
            await self._connection.close()

    async def _call(
        self,
        operation: Operation[A, R],
        arguments: A,
        wait: float = 0,
        give_back: Callable[[R], None] | None = None,
    ) -> R:
        if self._closed or self._connection.failure is not None:
            await self._reconnect()
        return await self._connection.call(operation, arguments, wait, give_back)

    async def _reconnect(self) -> None:
        """Every caller shares one attempt, and none of them can cancel it for the others."""
        if not self._closed:
            if self._reconnecting is None:
                self._reconnecting = asyncio.create_task(self._replace_connection())
            attempt = self._reconnecting
            await asyncio.wait([attempt])
        if self._closed or attempt.cancelled():
            raise ConnectionFailed("the client is closed")
        if (error := attempt.result()) is not None:
            raise type(error)(*error.args)

    async def _replace_connection(self) -> QueueError | None:
        try:
            await self._connection.close()
            self._connection = await Connection.open(self._address, self._options)
        except QueueError as error:
            return error
        finally:
            self._reconnecting = None
        return None

    def _release(self, place: Place, unwanted: list[Delivered]) -> None:
        if unwanted:
            receipts = [delivered.receipt for delivered in unwanted]
            self._give_back(ops.SETTLE, ops.Settle(place, receipts, _once(), Action.RELEASE))

    def _free(self, queue: str, unwanted: SessionLock | None) -> None:
        if unwanted is not None:
            place = Place(queue, session=unwanted)
            self._give_back(ops.CLOSE_SESSION, ops.CloseSession(place, False, _once()))

    def _give_back(self, operation: Operation[A, None], arguments: A) -> None:
        async def attempt() -> None:
            # If this fails, the lock's expiry does the same a little later.
            with contextlib.suppress(QueueError):
                await self._connection.call(operation, arguments)

        task = asyncio.create_task(attempt())
        self._giving_back.add(task)
        task.add_done_callback(self._giving_back.discard)


def _keep_for_holder(unheard: list[Delivered]) -> None:
    """The session's next receive repeats the request and gets these. It could outrun a release."""


def _once() -> Request:
    return Request(secrets.token_hex(16), 0)
