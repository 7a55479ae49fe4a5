"""Every protocol on one port, told apart by a connection's first bytes.

TLS is recognised by peeking, so that the event loop's own TLS layer gets the whole handshake.
What comes next, in the clear or decrypted, is AMQP if it starts with `AMQP`, another node if it
starts with `MAGIC`, and otherwise HTTP.
"""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from queue_runtime_broker.engine.cluster.options import MAGIC
from queue_runtime_broker.server.binding import raise_file_limit
from queue_runtime_broker.server.settings import ServerSettings

_TLS_HANDSHAKE = b"\x16"
_AMQP = b"AMQP"
# This protocol header tells an AMQP 1.0 client that it must use TLS.
_AMQP_TLS_HEADER = b"AMQP\x02\x01\x00\x00"
_ACCEPTS_AT_ONCE = 64
_TURN_SECONDS = 0.005
"""How long a new connection is left to a process that has fewer."""
_TLS_CLOSE_SECONDS = 2
_WARNING_SECONDS = 60

_log = logging.getLogger("queue_runtime.server")


class Balance:
    """How a listener takes turns with other processes that accept from the same sockets."""

    def show(self, connections: int | None) -> None:
        """This process has that many connections. None means that it accepts no more."""

    def is_ahead(self, connections: int) -> bool:
        return False


class Listener:
    def __init__(
        self,
        sockets: list[socket.socket],
        settings: ServerSettings,
        tls: Callable[[], ssl.SSLContext | None],
        http: Callable[[], asyncio.Protocol | None],
        amqp: Callable[[], asyncio.Protocol | None],
        balance: Balance | None = None,
        node: Callable[[], asyncio.Protocol] | None = None,
    ) -> None:
        """`node` serves a connection from another node."""
        self.settings = settings
        self.http = http
        self.amqp = amqp
        self.node = node
        self.connections: set[ProtocolSwitch] = set()
        self._sockets = sockets
        self._tls = tls
        self._balance = balance or Balance()
        self._loop = asyncio.get_running_loop()
        self._max_connections = raise_file_limit(settings.connections.max_open)
        self._handshakes: set[asyncio.Task[None]] = set()
        self._next_warning = 0.0

    def start(self) -> None:
        for listening in self._sockets:
            self._loop.add_reader(listening.fileno(), self._accept, listening)
        self.show_count()

    def show_count(self) -> None:
        self._balance.show(self._count if self._sockets else None)

    @property
    def _count(self) -> int:
        return len(self._handshakes) + len(self.connections)

    async def stop(self) -> None:
        """Take no new connections."""
        self._pause()
        while self._sockets:
            self._sockets.pop().close()
        self.show_count()
        for task in self._handshakes:
            task.cancel()
        await asyncio.gather(*self._handshakes, return_exceptions=True)

    async def close_connections(self) -> None:
        """Close every connection, and abort those that have not flushed within a second."""
        for connection in list(self.connections):
            connection.transport.close()
        for _ in range(100):
            if self.connections:
                await asyncio.sleep(0.01)
        for connection in list(self.connections):
            connection.transport.abort()
        await asyncio.sleep(0)

    def _pause(self) -> None:
        for listening in self._sockets:
            self._loop.remove_reader(listening.fileno())

    def _accept(self, listening: socket.socket, *, has_waited: bool = False) -> None:
        for _ in range(1 if has_waited else _ACCEPTS_AT_ONCE):
            if not has_waited and self._balance.is_ahead(self._count):
                self._loop.remove_reader(listening.fileno())
                self._loop.call_later(_TURN_SECONDS, self._accept_after_waiting, listening)
                return
            try:
                accepted, _address = listening.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                self._warn(f"Cannot accept connections: {error.strerror}")
                self._pause()
                self._loop.call_later(1, self.start)
                return
            if self._count >= self._max_connections:
                limit = self._max_connections
                self._warn(f"Refusing connections: {limit:,} are open (connections.max_open)")
                accepted.close()
                continue
            task = self._loop.create_task(self._handshake(accepted))
            self._handshakes.add(task)
            task.add_done_callback(self._handshake_ended)
            self.show_count()

    def _accept_after_waiting(self, listening: socket.socket) -> None:
        if listening in self._sockets:
            self._loop.add_reader(listening.fileno(), self._accept, listening)
            self._accept(listening, has_waited=True)

    def _handshake_ended(self, task: asyncio.Task[None]) -> None:
        self._handshakes.discard(task)
        self.show_count()

    def _warn(self, text: str) -> None:
        if self._loop.time() >= self._next_warning:
            self._next_warning = self._loop.time() + _WARNING_SECONDS
            _log.warning("%s", text)

    async def _handshake(self, accepted: socket.socket) -> None:
        timeout = self.settings.connections.handshake_timeout
        first = b""
        try:
            with suppress(OSError):
                async with asyncio.timeout(timeout):
                    first = await self._peek(accepted)
        finally:
            secure = first == _TLS_HANDSHAKE
            if refused := not first or (secure and self._tls() is None):
                accepted.close()
        if refused:
            return
        try:
            await self._loop.connect_accepted_socket(
                lambda: ProtocolSwitch(self, secure),
                accepted,
                ssl=self._tls() if secure else None,
                ssl_handshake_timeout=timeout if secure else None,
                ssl_shutdown_timeout=_TLS_CLOSE_SECONDS if secure else None,
            )
        except OSError as error:
            _log.debug("A connection failed before its first request: %s", error)

    async def _peek(self, accepted: socket.socket) -> bytes:
        accepted.setblocking(False)
        accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        accepted.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        readable = asyncio.Event()
        self._loop.add_reader(accepted.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            self._loop.remove_reader(accepted.fileno())
        return accepted.recv(1, socket.MSG_PEEK)


class ProtocolSwitch(asyncio.Protocol):
    """One connection. It chooses HTTP or AMQP from the first bytes, and then delegates to that."""

    transport: asyncio.Transport

    def __init__(self, listener: Listener, secure: bool) -> None:
        self._listener = listener
        self._secure = secure
        self._first = b""
        self._inner: asyncio.Protocol | None = None
        self._is_http = False
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._listener.connections.add(self)
        self._set_timer(self._listener.settings.connections.handshake_timeout, self.transport.abort)

    def data_received(self, data: bytes) -> None:
        if self._inner is not None:
            self._inner.data_received(data)
            return
        data = self._first = self._first + data
        if len(data) < len(_AMQP) and (_AMQP.startswith(data) or MAGIC.startswith(data)):
            return
        self._first = b""
        self._inner = self._choose(data)
        if self._inner is None:
            self.transport.close()
            return
        self._cancel_timer()
        self._inner.connection_made(self.transport)
        self._inner.data_received(data)

    def _choose(self, first: bytes) -> asyncio.Protocol | None:
        if first.startswith(MAGIC):
            node, require_tls = self._listener.node, self._listener.settings.tls.require
            return node() if node is not None and (self._secure or not require_tls) else None
        self._is_http = not first.startswith(_AMQP)
        if self._is_http:
            return self._listener.http()
        if self._listener.settings.tls.require and not self._secure:
            self.transport.write(_AMQP_TLS_HEADER)
            return None
        return self._listener.amqp()

    def eof_received(self) -> bool | None:
        return None if self._inner is None else self._inner.eof_received()

    def pause_writing(self) -> None:
        if self._inner is not None:
            self._inner.pause_writing()
        # Only HTTP is timed here: AMQP clients stop reading while they work, and have heartbeats.
        if self._is_http:
            self._drop_if_stalled(-1)

    def resume_writing(self) -> None:
        self._cancel_timer()
        if self._inner is not None:
            self._inner.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self._cancel_timer()
        self._listener.connections.discard(self)
        self._listener.show_count()
        if self._inner is not None:
            self._inner.connection_lost(error)

    def _drop_if_stalled(self, unsent_before: int) -> None:
        unsent = self.transport.get_write_buffer_size()
        if 0 <= unsent_before <= unsent:
            self.transport.abort()
        else:
            timeout = self._listener.settings.connections.idle_timeout
            self._set_timer(timeout, lambda: self._drop_if_stalled(unsent))

    def _set_timer(self, delay: float, callback: Callable[[], None]) -> None:
        self._cancel_timer()
        self._timer = asyncio.get_running_loop().call_later(delay, callback)

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
