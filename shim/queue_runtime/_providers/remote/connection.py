"""One WebSocket, carrying any number of calls at once."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from typing import Any, Self

import aiohttp
import msgspec

from queue_runtime._model.capabilities import Capabilities
from queue_runtime._protocols.native import records
from queue_runtime._protocols.native.operation import Arguments, Operation
from queue_runtime._protocols.native.records import (
    Payload,
    ProtocolError,
    RecordReader,
    RecordWriter,
)
from queue_runtime._protocols.native.values import Greeting
from queue_runtime._providers.protocol import ProviderOptions
from queue_runtime._providers.remote.dialing import Address, dial
from queue_runtime._providers.remote.window import Window
from queue_runtime.errors import (
    ConnectionFailed,
    InvalidArgument,
    MessageTooLarge,
    OutcomeUnknown,
    QueueError,
    error_named,
)

_TIMER_SLACK_SECONDS = 0.05
_CLOSE_SECONDS = 2
_TLS_CLOSE_CHECKS = 50
_decode_greeting = msgspec.msgpack.Decoder(Greeting).decode
_decode_error = msgspec.msgpack.Decoder(tuple[str, str]).decode


class _Call(msgspec.Struct):
    operation: Operation
    reply: asyncio.Future[Any]
    deadline: float
    weight: int | None
    """Its bytes in the window. Long polls stay outside it, or they would block the sends that
    they wait for."""
    give_back: Callable[[Any], None] | None
    """Undoes a result that holds locks, if its caller has gone by the time it arrives."""


class Connection:
    def __init__(self, address: Address, timeout: float) -> None:
        self.failure: str | None = None
        """Why the connection can take no more calls."""
        self._address = address
        self._timeout = timeout
        self._timer: asyncio.TimerHandle | None = None
        self._timer_deadline = math.inf
        self._session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout())
        self._loop = asyncio.get_running_loop()
        self._greeting: asyncio.Future[Capabilities] = self._loop.create_future()
        self._calls: dict[int, _Call] = {}
        self._number = 0
        self._tcp_socket: Any = None
        self._writer = RecordWriter()
        self._window = Window()
        self._idle = asyncio.Event()
        self._task = self._loop.create_task(self._run())

    @classmethod
    async def open(cls, address: Address, options: ProviderOptions) -> Self:
        connection, timeout = cls(address, options.operation_timeout), options.connect_timeout
        try:
            async with asyncio.timeout(timeout):
                await connection._greeting
        except BaseException as error:
            await connection.close()
            if isinstance(error, TimeoutError):
                raise ConnectionFailed(f"{address.url} did not answer in {timeout:g} s") from None
            raise
        return connection

    @property
    def capabilities(self) -> Capabilities:
        return self._greeting.result()

    async def call(
        self,
        operation: Operation,
        arguments: Arguments,
        wait: float = 0,
        give_back: Callable[[Any], None] | None = None,
    ) -> Any:
        """The timeout starts once there is room for the call, and `wait` is added to it."""
        number = self._number = self._number % records.MAX_CALL_NUMBER + 1
        record = _encoded(number, operation, arguments)
        weight = None if wait else len(record)
        if weight is not None and not self._window.try_enter(weight):
            await self._window.enter(weight)
        if self.failure is not None:
            if weight is not None:
                self._window.leave(weight)
            raise ConnectionFailed(self.failure)
        deadline = self._loop.time() + self._timeout + wait
        call = _Call(operation, self._loop.create_future(), deadline, weight, give_back)
        self._calls[number] = call
        self._writer.put(record)
        del record
        if deadline < self._timer_deadline:
            self._set_timer(deadline)
        try:
            result = await call.reply
        except asyncio.CancelledError:
            self._cancel(number, call)
            raise
        return operation.unpack_result(result)

    def cancel_locking_calls(self) -> None:
        """Fail every call that would take a lock, and tell the server to cancel it."""
        for number, call in self._calls.items():
            if call.give_back is not None and not call.reply.done():
                call.reply.set_exception(ConnectionFailed("the client is closed"))
                self._writer.put(records.encode(number, records.CANCEL))

    async def wait_until_idle(self) -> None:
        """Wait until the server has answered every call, cancelled ones included."""
        while self._calls:
            self._idle.clear()
            await self._idle.wait()

    async def close(self) -> None:
        self._fail("the client is closed")
        if self._greeting.cancelled():
            self._task.cancel()
        await asyncio.wait([self._task], timeout=_CLOSE_SECONDS)
        self._task.cancel()
        await asyncio.wait([self._task])
        await self._session.close()
        # aiohttp does not wait for TLS to finish closing, and the event loop may be about to end.
        for _ in range(_TLS_CLOSE_CHECKS if self._address.url.startswith("https:") else 0):
            if self._tcp_socket is not None and self._tcp_socket.fileno() >= 0:
                await asyncio.sleep(0.005)

    def _cancel(self, number: int, call: _Call) -> None:
        if call.give_back is None:
            return
        if call.reply.cancelled():
            if number in self._calls:
                self._writer.put(records.encode(number, records.CANCEL))
        elif call.reply.exception() is None:
            call.give_back(call.operation.unpack_result(call.reply.result()))

    def _set_timer(self, deadline: float) -> None:
        # One timer for the earliest deadline costs far less than one for each call.
        if self._timer is not None:
            self._timer.cancel()
        self._timer_deadline = deadline
        self._timer = self._loop.call_at(deadline + _TIMER_SLACK_SECONDS, self._time_out_calls)

    def _time_out_calls(self) -> None:
        self._timer_deadline, now = math.inf, self._loop.time()
        for number, call in list(self._calls.items()):
            if call.deadline > now:
                continue
            # The locks of a late reply are kept, because a retry must get the same result.
            self._forget(number)
            self._writer.put(records.encode(number, records.CANCEL))
            if not call.reply.done():
                text = f"{self._address.url} did not answer in {self._timeout:g} s"
                call.reply.set_exception(_failure_of(call, text))
        if self._calls:
            self._set_timer(min(call.deadline for call in self._calls.values()))

    def _forget(self, number: int) -> None:
        if (weight := self._calls.pop(number).weight) is not None:
            self._window.leave(weight)
        if not self._calls:
            self._idle.set()

    async def _run(self) -> None:
        reason = "it was closed"
        try:
            async with self._session, await dial(self._session, self._address) as socket:
                self._tcp_socket = socket.get_extra_info("socket")
                writing = self._loop.create_task(self._write(socket))
                try:
                    reason = await self._read(socket)
                finally:
                    writing.cancel()
                    self._fail(f"lost the connection to {self._address.url}: {reason}")
        except QueueError as error:
            if not self._greeting.done():
                self._greeting.set_exception(error)
        finally:
            self._fail(f"lost the connection to {self._address.url}: {reason}")

    async def _write(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        with contextlib.suppress(aiohttp.ClientError, OSError):
            await self._writer.write_to(socket.send_bytes)
        await socket.close()

    async def _read(self, socket: aiohttp.ClientWebSocketResponse) -> str:
        """Hand out replies until the connection ends, and return why it did."""
        reader = RecordReader()
        try:
            while (frame := await socket.receive()).type is aiohttp.WSMsgType.BINARY:
                for number, kind, payload in reader.feed(frame.data):
                    self._handle_reply(number, kind, payload or b"")
        except (ProtocolError, msgspec.DecodeError) as error:
            return f"its reply is malformed ({error})"
        except (aiohttp.ClientError, OSError):
            return "it was cut"
        if isinstance(frame.data, TimeoutError):
            return "it stopped answering heartbeats"
        return (
            frame.extra if frame.type is aiohttp.WSMsgType.CLOSE and frame.extra else "it was cut"
        )

    def _handle_reply(self, number: int, kind: int, payload: Payload) -> None:
        if kind == records.GREETING and not self._greeting.done():
            self._greeting.set_result(_decode_greeting(payload).capabilities())
        call = self._calls.get(number)
        if call is None:
            return
        if kind == records.RESULT:
            result = call.operation.decode_result(payload)
            if not call.reply.done():
                call.reply.set_result(result)
            elif call.give_back is not None:
                call.give_back(call.operation.unpack_result(result))
        elif not call.reply.done():
            name, text = _decode_error(payload)
            call.reply.set_exception(error_named(name)(text))
        self._forget(number)

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        self._writer.finish()
        if self._timer is not None:
            self._timer.cancel()
        if not self._greeting.done():
            self._greeting.set_exception(ConnectionFailed(self.failure))
        for number, call in list(self._calls.items()):
            self._forget(number)
            if not call.reply.done():
                call.reply.set_exception(_failure_of(call, self.failure))


def _encoded(number: int, operation: Operation, arguments: Arguments) -> bytes:
    try:
        record = records.encode(number, operation.code, operation.pack_arguments(arguments))
    except (OverflowError, UnicodeEncodeError, TypeError) as error:
        raise InvalidArgument(f"an argument cannot be sent: {error}") from None
    if len(record) > records.MAX_CALL_BYTES:
        raise MessageTooLarge(
            f"the call has {len(record):,} bytes; the limit is {records.MAX_CALL_BYTES:,}"
        )
    return record


def _failure_of(call: _Call, text: str) -> ConnectionFailed:
    return OutcomeUnknown(text) if call.operation.changes else ConnectionFailed(text)
