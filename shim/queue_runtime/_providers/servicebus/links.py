"""A client's connections: opened on first use, shared, and closed in the background."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from azure.servicebus import NEXT_AVAILABLE_SESSION

from queue_runtime._providers.servicebus import limits
from queue_runtime._providers.servicebus.account import Account
from queue_runtime._providers.servicebus.receiver_link import ReceiverLink
from queue_runtime._providers.servicebus.sender_link import SenderLink
from queue_runtime._providers.servicebus.wire import Wire
from queue_runtime.errors import InvalidArgument, QueueNotFound, Unauthorized

DEAD_LETTERS = "/$DeadLetterQueue"

_NAME = re.compile(r"[A-Za-z0-9](.*[A-Za-z0-9])?")

W = TypeVar("W", bound=Wire)


class Links:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._client = account.client()
        self._cached: dict[tuple[type[Wire], str], asyncio.Task[Any]] = {}
        self._open: set[Wire] = set()
        self._closing: set[asyncio.Task[None]] = set()
        self._closed = False

    def path(self, queue: str, *, dead_letters: bool = False) -> str:
        if not _NAME.fullmatch(queue):
            raise InvalidArgument(
                f"{queue!r} is not a Service Bus name: it must start and end with a letter or digit"
            )
        only = self._account.only_queue
        if only and queue.lower() != only.lower():
            raise Unauthorized(f"the connection string is for {only!r} alone, not {queue!r}")
        return queue + DEAD_LETTERS if dead_letters else queue

    async def sender(self, path: str) -> SenderLink:
        return await self._shared(SenderLink, path, self._client.get_queue_sender)

    async def receiver(self, path: str) -> ReceiverLink:
        return await self._shared(ReceiverLink, path, self._client.get_queue_receiver)

    async def node(self, path: str) -> Wire:
        """`$management` with no link, so it needs no particular right and suits any queue."""
        return await self._shared(Wire, path, self._client.get_queue_sender)

    async def session(self, path: str, session_id: str | None, wait: float) -> ReceiverLink:
        wanted = NEXT_AVAILABLE_SESSION if session_id is None else session_id
        endpoint = self._client.get_queue_receiver(path, session_id=wanted)
        link = ReceiverLink(endpoint, path, self._account.options)
        link.keeps_order = True
        link.session_wait = wait if session_id is None else None
        return await self._opened(link)

    async def ping(self) -> None:
        """A key may be for one queue alone, so prove it on a queue that is in use."""
        in_use = (wire.path for wire in self._open if wire.failure is None)
        path = self._account.only_queue or next(in_use, "")
        endpoint: Any = self._client.get_queue_sender(path or "-")
        endpoint._auth_uri = endpoint._auth_uri.removesuffix("-")
        with suppress(QueueNotFound):
            self.discard(await self._opened(Wire(endpoint, path, self._account.options)))

    async def _shared(self, kind: type[W], path: str, endpoint: Callable[[str], Any]) -> W:
        key = kind, path.lower()
        opening = self._cached.get(key)
        if opening is not None and opening.done():
            if (wire := _result(opening)) is not None and wire.is_usable:
                return wire  # type: ignore[return-value]
            opening = None
        if opening is None:
            self._make_room()
            # A task of its own, so that one caller's cancellation does not fail the others.
            opened = self._opened(kind(endpoint(path), path, self._account.options))
            opening = self._cached[key] = asyncio.create_task(opened)
            opening.add_done_callback(_result)
        shared: W = await asyncio.shield(opening)
        return shared

    async def _opened(self, wire: W) -> W:
        if self._closed:
            raise InvalidArgument("the client is closed")
        self._open.add(wire)
        try:
            await wire.open()
            if self._closed:
                raise InvalidArgument("the client is closed")
        except BaseException:
            self._open.add(wire)
            self.discard(wire)
            raise
        return wire

    def _make_room(self) -> None:
        """Drop what has failed, and past the bound the link that has been idle longest."""
        self._open = {wire for wire in self._open if wire.failure is None}
        idle = []
        for key, opening in list(self._cached.items()):
            if opening.done():
                if (wire := _result(opening)) is None or wire.failure is not None:
                    del self._cached[key]
                elif not wire.users:
                    idle.append((key, wire))
        if idle and len(self._cached) >= limits.CACHED_LINKS:
            key, wire = min(idle, key=lambda pair: pair[1].used_at)
            del self._cached[key]
            self.discard(wire)

    def forget(self, queue: str, *, senders_only: bool = False) -> None:
        """Close the links to a queue that is gone, or whose size limit may have changed."""
        paths = queue.lower(), (queue + DEAD_LETTERS).lower()
        for key, opening in list(self._cached.items()):
            wire = _result(opening) if key[1] in paths and opening.done() else None
            if wire and (not senders_only or (isinstance(wire, SenderLink) and not wire.users)):
                del self._cached[key]
                self.discard(wire)

    def discard(self, wire: Wire) -> None:
        if wire in self._open:
            self._open.remove(wire)
            closing = asyncio.create_task(wire.close())
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)

    async def close(self) -> None:
        self._closed = True
        for wire in self._open.copy():
            self.discard(wire)
        await asyncio.gather(*self._closing, *self._cached.values(), return_exceptions=True)
        await asyncio.gather(*self._closing, return_exceptions=True)
        self._cached.clear()


def _result(opening: asyncio.Task[Any]) -> Wire | None:
    return None if opening.cancelled() or opening.exception() else opening.result()
