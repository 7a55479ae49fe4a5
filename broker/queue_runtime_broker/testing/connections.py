"""Lets a fault find the connection on which the current call arrived, in any protocol."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, cast

current_connection: ContextVar[asyncio.Transport | None] = ContextVar("connection", default=None)


class TrackedProtocol(asyncio.Protocol):
    """Sets `current_connection` for a protocol's callbacks, and so for the tasks they start."""

    _transport: asyncio.Transport

    def __init__(self, inner: asyncio.Protocol) -> None:
        self._inner = inner

    def _call(self, callback: Callable[..., None], *arguments: Any) -> None:
        token = current_connection.set(self._transport)
        try:
            callback(*arguments)
        finally:
            current_connection.reset(token)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._call(self._inner.connection_made, transport)

    def data_received(self, data: bytes) -> None:
        self._call(self._inner.data_received, data)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._call(self._inner.resume_writing)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def connection_lost(self, error: Exception | None) -> None:
        self._inner.connection_lost(error)
