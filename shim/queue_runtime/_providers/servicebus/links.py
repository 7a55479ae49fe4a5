"""A client's connections: opened on first use, shared, and closed in the background."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from azure.servicebus import NEXT_AVAILABLE_SESSION

from queue_runtime._providers.servicebus import limits
from queue_runtime._providers.servicebus.account import Account
from queue_runtime._providers.servicebus.entities import entity_of
from queue_runtime._providers.servicebus.entity_connection import EntityConnection
from queue_runtime._providers.servicebus.receiver_link import ReceiverLink
from queue_runtime._providers.servicebus.sender_link import SenderLink
from queue_runtime.errors import InvalidArgument, QueueNotFound, Unauthorized

DEAD_LETTERS = "/$DeadLetterQueue"

_NAME = re.compile(r"[A-Za-z0-9](.*[A-Za-z0-9])?")

W = TypeVar("W", bound=EntityConnection)


class LinkPool:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._client = account.client()
        self._cached: dict[tuple[type[EntityConnection], str], asyncio.Task[Any]] = {}
        self._open: set[EntityConnection] = set()
        self._closing: set[asyncio.Task[None]] = set()
        self._closed = False

    def path(self, queue: str, *, dead_letters: bool = False) -> str:
        entity = entity_of(queue)
        queue = entity.path
        if not all(map(_NAME.fullmatch, entity.names)):
            raise InvalidArgument(
                f"{queue!r} is not a Service Bus name: it must start and end with a letter or digit"
            )
        only = self._account.only_queue
        if only and only.lower() not in (queue.lower(), entity.names[0].lower()):
            raise Unauthorized(f"the connection string is for {only!r} alone, not {queue!r}")
        return queue + DEAD_LETTERS if dead_letters else queue

    async def sender(self, path: str) -> SenderLink:
        return await self._shared(SenderLink, path, self._client.get_queue_sender)

    async def receiver(self, path: str) -> ReceiverLink:
        return await self._shared(ReceiverLink, path, self._client.get_queue_receiver)

    async def management(self, path: str) -> EntityConnection:
        """Return a connection for `$management` only. It needs no send or listen right."""
        return await self._shared(EntityConnection, path, self._client.get_queue_sender)

    async def session(self, path: str, session_id: str | None, wait: float) -> ReceiverLink:
        wanted = NEXT_AVAILABLE_SESSION if session_id is None else session_id
        endpoint = self._client.get_queue_receiver(path, session_id=wanted)
        link = ReceiverLink(endpoint, path, self._account.options)
        link.keeps_order = True
        link.session_wait = wait if session_id is None else None
        return await self._open_connection(link)

    async def ping(self) -> None:
        """Authenticate on a queue that is in use, because an access key may cover only one."""
        in_use = (connection.path for connection in self._open if connection.failure is None)
        path = self._account.only_queue or next(in_use, "")
        endpoint: Any = self._client.get_queue_sender(path or "-")
        endpoint._auth_uri = endpoint._auth_uri.removesuffix("-")
        with suppress(QueueNotFound):
            self.discard(
                await self._open_connection(EntityConnection(endpoint, path, self._account.options))
            )

    async def _shared(self, kind: type[W], path: str, endpoint: Callable[[str], Any]) -> W:
        key = kind, path.lower()
        opening = self._cached.get(key)
        if opening is not None and opening.done():
            if (connection := _result(opening)) is not None and connection.is_usable:
                return connection  # type: ignore[return-value]
            opening = None
        if opening is None:
            self._make_room()
            # It opens in its own task, so that one caller's cancellation does not fail the others.
            opened = self._open_connection(kind(endpoint(path), path, self._account.options))
            opening = self._cached[key] = asyncio.create_task(opened)
            opening.add_done_callback(_result)
        shared: W = await asyncio.shield(opening)
        return shared

    async def _open_connection(self, connection: W) -> W:
        if self._closed:
            raise InvalidArgument("the client is closed")
        self._open.add(connection)
        try:
            await connection.open()
            if self._closed:
                raise InvalidArgument("the client is closed")
        except BaseException:
            self._open.add(connection)
            self.discard(connection)
            raise
        return connection

    def _make_room(self) -> None:
        """Drop failed links. If the pool is full, also close the one that was idle longest."""
        self._open = {connection for connection in self._open if connection.failure is None}
        idle = []
        for key, opening in list(self._cached.items()):
            if opening.done():
                if (connection := _result(opening)) is None or connection.failure is not None:
                    del self._cached[key]
                elif not connection.users:
                    idle.append((key, connection))
        if idle and len(self._cached) >= limits.CACHED_LINKS:
            key, connection = min(idle, key=lambda pair: pair[1].used_at)
            del self._cached[key]
            self.discard(connection)

    def forget(self, queue: str, *, senders_only: bool = False) -> None:
        """Close the links to a queue that is gone, or whose size limit may have changed."""
        paths = queue.lower(), (queue + DEAD_LETTERS).lower()
        for key, opening in list(self._cached.items()):
            connection = _result(opening) if key[1] in paths and opening.done() else None
            if connection and (
                not senders_only or (isinstance(connection, SenderLink) and not connection.users)
            ):
                del self._cached[key]
                self.discard(connection)

    def discard(self, connection: EntityConnection) -> None:
        if connection in self._open:
            self._open.remove(connection)
            closing = asyncio.create_task(connection.close())
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)

    async def close(self) -> None:
        self._closed = True
        for connection in self._open.copy():
            self.discard(connection)
        await asyncio.gather(*self._closing, *self._cached.values(), return_exceptions=True)
        await asyncio.gather(*self._closing, return_exceptions=True)
        self._cached.clear()


def _result(opening: asyncio.Task[Any]) -> EntityConnection | None:
    return None if opening.cancelled() or opening.exception() else opening.result()
