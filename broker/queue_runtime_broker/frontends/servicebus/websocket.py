"""AMQP over WebSockets: the same bytes as on TCP, carried in binary messages."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from aiohttp import WSMsgType, web

from queue_runtime._model.limits import MIB
from queue_runtime_broker.frontends.common import request_log

SUBPROTOCOLS = ("AMQPWSB10", "amqp")
MAX_MESSAGE_BYTES = 4 * MIB

_WRITE_BYTES = 64 * 1024
_CLOSE_SECONDS = 1


async def serve(
    request: web.BaseRequest, new_protocol: Callable[[], asyncio.Protocol]
) -> web.StreamResponse:
    """Upgrade the request, and run one AMQP connection until either side ends it."""
    socket = web.WebSocketResponse(
        protocols=SUBPROTOCOLS,
        compress=False,
        timeout=_CLOSE_SECONDS,
        max_msg_size=MAX_MESSAGE_BYTES + 1,
    )
    if not socket.can_prepare(request).ok:
        return web.Response(status=400, text="this path takes a WebSocket upgrade, for AMQP")
    await socket.prepare(request)
    request_log.record("amqp", "upgrade", "websocket", "ok")
    await _WebSocketTransport(request, socket, new_protocol()).run()
    return socket


class _WebSocketTransport(asyncio.Transport):
    """Makes a WebSocket look like a TCP socket, with the same backpressure in both directions."""

    def __init__(
        self, request: web.BaseRequest, socket: web.WebSocketResponse, protocol: asyncio.Protocol
    ) -> None:
        super().__init__()
        self._request = request
        self._socket = socket
        self._protocol = protocol
        self._unsent: deque[bytes] = deque()
        self._unsent_bytes = 0
        self._writing_paused = False
        self._closing = False
        self._has_work = asyncio.Event()
        self._may_read = asyncio.Event()
        self._may_read.set()

    async def run(self) -> None:
        writer = asyncio.create_task(self._write_all())
        try:
            self._protocol.connection_made(self)
            await self._read_all()
            if self._closing:
                await writer
        finally:
            self._closing = True
            writer.cancel()
            self._protocol.connection_lost(None)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        for start in range(0, len(data), _WRITE_BYTES):
            self._unsent.append(bytes(data[start : start + _WRITE_BYTES]))
        self._unsent_bytes += len(data)
        self._has_work.set()
        if self._unsent_bytes > _WRITE_BYTES and not self._writing_paused:
            self._writing_paused = True
            self._protocol.pause_writing()

    def pause_reading(self) -> None:
        self._may_read.clear()

    def resume_reading(self) -> None:
        self._may_read.set()

    def is_closing(self) -> bool:
        return self._closing

    def close(self) -> None:
        self._closing = True
        self._has_work.set()
        self._may_read.set()

    def abort(self) -> None:
        if self._request.transport is not None:
            self._request.transport.abort()

    async def _read_all(self) -> None:
        with suppress(ConnectionError):  # Answering a ping writes to the socket.
            async for message in self._socket:
                if message.type is not WSMsgType.BINARY or self._closing:
                    return
                self._protocol.data_received(message.data)
                await self._may_read.wait()

    async def _write_all(self) -> None:
        with suppress(ConnectionError):
            while self._unsent or not self._closing:
                if self._unsent:
                    data = self._unsent.popleft()
                    await self._socket.send_bytes(data)
                    self._unsent_bytes -= len(data)
                elif self._writing_paused:
                    self._writing_paused = False
                    self._protocol.resume_writing()
                else:
                    self._has_work.clear()
                    await self._has_work.wait()
        self.close()
        await self._socket.close()
