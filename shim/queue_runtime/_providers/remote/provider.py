"""The provider that sends each operation to a server."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from queue_runtime._model.arguments import Action, Request, SessionLock, Settlement, Source
from queue_runtime._model.capabilities import Capabilities
from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._model.outbox_health import OutboxHealth
from queue_runtime._protocols.native.operation import OPERATIONS, Arguments, Operation
from queue_runtime._providers.forwarding import ForwardingProvider
from queue_runtime._providers.protocol import Provider, ProviderOptions
from queue_runtime._providers.remote.connection import Connection
from queue_runtime._providers.remote.dialing import Address
from queue_runtime._providers.remote.http_api import patch_queue
from queue_runtime.errors import ConnectionFailed, QueueError, Unsupported

_CLOSE_SECONDS = 5


async def open_provider(url: str, options: ProviderOptions) -> Provider:
    address = Address.parse(url, options)
    return RemoteProvider(address, options, await Connection.open(address, options))


class RemoteProvider(ForwardingProvider):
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

    def forward(self, operation: Operation, arguments: Arguments) -> Awaitable[Any]:
        if self._closed or self._connection.failure is not None:
            return self._reconnect_and_call(operation, arguments)
        return self._call(operation, arguments)

    def _call(self, operation: Operation, arguments: Arguments) -> Awaitable[Any]:
        wait = operation.wait_of(arguments) + operation.extra_seconds
        undo = _UNDO.get(operation.name)
        give_back = None if undo is None else partial(undo, self, arguments[0])
        return self._connection.call(operation, arguments, wait, give_back)

    async def update_queue(self, definition: QueueDefinition) -> None:
        # A server takes `update_queue` to come from an earlier client, and keeps later settings.
        try:
            await super().change_queue(definition.name, asdict(definition))
        except Unsupported:
            await super().update_queue(definition)

    async def change_queue(self, queue: str, settings: dict[str, Any]) -> QueueDefinition:
        try:
            return await super().change_queue(queue, settings)
        except Unsupported:  # An earlier server offers this only in its HTTP API.
            return await patch_queue(
                self._address, queue, settings, self._options.operation_timeout
            )

    async def clock_warning(self) -> str:
        try:
            return await super().clock_warning()
        except Unsupported:  # An earlier server has no such operation.
            return ""

    async def outbox_health(self) -> list[OutboxHealth]:
        try:
            return await super().outbox_health()
        except Unsupported:  # An earlier server has no such operation.
            return []

    async def check_room(self) -> None:
        with contextlib.suppress(Unsupported):  # An earlier server has no such operation.
            await super().check_room()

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
                    await self._connection.wait_until_idle()
                    await asyncio.gather(*self._giving_back)
        finally:
            await self._connection.close()

    async def _reconnect_and_call(self, operation: Operation, arguments: Arguments) -> Any:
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
        return await self._call(operation, arguments)

    async def _replace_connection(self) -> QueueError | None:
        try:
            await self._connection.close()
            self._connection = await Connection.open(self._address, self._options)
        except QueueError as error:
            return error
        finally:
            self._reconnecting = None
        return None

    def _release_received(self, source: Source, unwanted: list[ReceivedMessage]) -> None:
        # In a session, the next receive repeats the request and gets these messages. If they were
        # released instead, that receive might arrive first and skip them.
        if source.session is None:
            self._release(source, unwanted)

    def _release(self, source: Source, unwanted: list[ReceivedMessage]) -> None:
        if unwanted:
            self._give_back("settle", source, unwanted, Settlement(Action.RELEASE))

    def _close_session(self, queue: str, unwanted: SessionLock | None) -> None:
        if unwanted is not None:
            self._give_back("close_session", Source(queue, session=unwanted), False)

    def _give_back(self, operation: str, *arguments: object) -> None:
        async def attempt() -> None:
            request = Request(secrets.token_hex(16), 0)
            # If this fails, the lock's expiry does the same a little later.
            with contextlib.suppress(QueueError):
                await self._connection.call(OPERATIONS[operation], (*arguments, request))

        task = asyncio.create_task(attempt())
        self._giving_back.add(task)
        task.add_done_callback(self._giving_back.discard)


_UNDO: dict[str, Callable[[RemoteProvider, Any, Any], None]] = {
    "receive": RemoteProvider._release_received,
    "receive_deferred": RemoteProvider._release,
    "accept_session": RemoteProvider._close_session,
}
"""For each operation that takes locks, how to free them if the caller has been cancelled."""
