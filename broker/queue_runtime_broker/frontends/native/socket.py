"""One remote provider's WebSocket: many calls at once, each answered when it is done.

Memory is bounded in three ways. A connection with too many calls under way is not read.
Past the server's own limits, calls are refused with `Throttled`. And a client that stops reading
its replies has its long polls ended, so that no more messages pile up for it.
"""

import asyncio
import contextlib
from typing import Any

import msgspec
from aiohttp import WSCloseCode, WSMsgType, web

from queue_runtime._model.limits import MIB
from queue_runtime._protocols.native import records
from queue_runtime._protocols.native.operation import Arguments
from queue_runtime._protocols.native.records import (
    Payload,
    ProtocolError,
    RecordReader,
    RecordWriter,
)
from queue_runtime._protocols.native.values import Greeting
from queue_runtime.errors import (
    ConnectionFailed,
    InvalidArgument,
    MessageTooLarge,
    QueueError,
    QueueNotFound,
    Throttled,
    TransientError,
    Unsupported,
)
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.engine.task_pool import Job, TaskPool
from queue_runtime_broker.frontends.common import request_log
from queue_runtime_broker.frontends.common.access import Key, redacted
from queue_runtime_broker.frontends.native import uploads
from queue_runtime_broker.frontends.native.authorized_broker import AuthorizedBroker
from queue_runtime_broker.frontends.native.load import Load
from queue_runtime_broker.frontends.native.long_polls import LongPolls
from queue_runtime_broker.frontends.native.responses import problem
from queue_runtime_broker.frontends.native.size_check import check_size
from queue_runtime_broker.operations.entries import ENTRIES, TableEntry

ENTRIES_BY_CODE = {entry.operation.code: entry for entry in ENTRIES.values()}

SHUTTING_DOWN = "the broker is shutting down"

MAX_CALLS = 1_024
MAX_CALL_BYTES = 32 * MIB
MAX_UNREAD_BYTES = 16 * MIB
MAX_LARGE_REPLIES = 8
_HEARTBEAT_SECONDS = 60
_BACKED_UP_SECONDS = 1
_CHECK_SECONDS = 2
_CLOSE_SECONDS = 2


class Socket:
    def __init__(self, engine: Engine, key: Key, load: Load) -> None:
        self.key = key
        self._load = load
        self._long_polls = LongPolls(load)
        self._broker = AuthorizedBroker(engine, key, self._long_polls, load.bytes)
        self._response = web.WebSocketResponse(
            protocols=[records.SUBPROTOCOL],
            compress=False,
            heartbeat=_HEARTBEAT_SECONDS,
            timeout=_CLOSE_SECONDS,
            max_msg_size=records.FRAME_BYTES + 1,
        )
        self._loop = asyncio.get_running_loop()
        self._writer = RecordWriter(self._written)
        self._pool = TaskPool()
        self._running: dict[int, tuple[Job, TableEntry]] = {}
        self._calls = 0
        self._bytes = 0
        self._arriving = 0
        """Bytes set aside for the record that is being collected."""
        self._unchecked = False
        """Whether that record has yet to be checked against its queue's size limit."""
        self._refusal: QueueError = Throttled()
        """The answer to the record that is being dropped, which is sent once it has ended."""
        self._progress = asyncio.Event()
        self._large_replies = asyncio.Semaphore(MAX_LARGE_REPLIES)
        self._backed_up: asyncio.TimerHandle | None = None
        """Set while too many replies are unread."""
        self._draining: str | None = None
        """Why the connection is being ended, if it is."""
        self._ended = False

    async def serve(self, request: web.BaseRequest) -> web.StreamResponse:
        ready = self._response.can_prepare(request)
        if not ready.ok or ready.protocol is None:
            raise Unsupported(f"this path takes a WebSocket that speaks {records.SUBPROTOCOL}")
        await self._response.prepare(request)
        self._put(0, records.GREETING, Greeting.of(self._broker.capabilities))
        loops = [self._loop.create_task(each) for each in (self._read(), self._write())]
        try:
            ended, _ = await asyncio.wait(loops, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._ended = True
            self._load.bytes.give(self._arriving + self._writer.size)
            self._pool.close()
            for task in loops:
                task.cancel()
            for job, _ in self._running.values():
                job.cancel()
        # With no reader left, closing waits for the client to agree, so no reply is cut off.
        await asyncio.wait(loops)
        code, reason = ended.pop().result()
        await self._response.close(code=code, message=reason.encode())
        return self._response

    def drain(self, reason: str) -> None:
        """End long polls, refuse new calls, answer those under way, and then close."""
        self._draining = reason
        self._long_polls.interrupt(reason)
        if not self._running:
            self._writer.finish()

    async def _write(self) -> tuple[WSCloseCode, str]:
        with contextlib.suppress(ConnectionError):
            await self._writer.write_to(self._response.send_bytes)
        return WSCloseCode.GOING_AWAY, self._draining or SHUTTING_DOWN

    async def _read(self) -> tuple[WSCloseCode, str]:
        try:
            with contextlib.suppress(ConnectionError):
                await self._read_calls()
        except ProtocolError as error:
            return WSCloseCode.PROTOCOL_ERROR, str(error)
        return WSCloseCode.OK, ""

    async def _read_calls(self) -> None:
        reader = RecordReader(self._admit_large)
        while (frame := await self._response.receive()).type is WSMsgType.BINARY:
            for number, kind, payload in reader.feed(frame.data):
                self._accept(number, kind, payload)
                while self._calls >= MAX_CALLS or self._bytes > MAX_CALL_BYTES or self._backed_up:
                    await self._wait_for_progress()
            if self._unchecked:
                await self._check_large(reader)
        if frame.type is WSMsgType.TEXT:
            raise ProtocolError("frames must be binary")

    async def _check_large(self, reader: RecordReader) -> None:
        """Drop the call that has begun to arrive if its queue cannot take it."""
        self._unchecked = False
        if (unfinished := reader.unfinished) is None:
            return
        kind, start = unfinished
        try:
            # The connection's other calls wait meanwhile, so a slow queue is not waited for.
            with contextlib.suppress(TimeoutError, TransientError, QueueNotFound):
                async with asyncio.timeout(_CHECK_SECONDS):
                    await uploads.check_call(self._broker, kind, self._arriving, start)
        except QueueError as error:
            reader.drop()
            self._load.bytes.give(self._arriving)
            self._refusal, self._arriving = error, 0

    async def _wait_for_progress(self) -> None:
        self._progress.clear()
        await self._progress.wait()

    def _admit_large(self, size: int) -> bool:
        try:
            if size > records.MAX_CALL_BYTES:
                raise MessageTooLarge(f"a call may have at most {records.MAX_CALL_BYTES:,} bytes")
            self._load.bytes.take(size)
        except QueueError as error:
            self._refusal = error
            return False
        self._arriving, self._unchecked = size, True
        return True

    def _accept(self, number: int, kind: int, payload: Payload | None) -> None:
        if self._arriving:
            self._load.bytes.give(self._arriving)
            self._arriving = 0
        running = self._running.get(number)
        if kind == records.CANCEL:
            if running is not None and running[1].locks:
                running[0].cancel()
        elif running is not None:
            raise ProtocolError("a call's number is already in use")
        elif payload is None:
            self._put_error(number, self._refusal)
        else:
            try:
                self._start(number, kind, payload)
            except QueueError as error:
                self._put_error(number, error)

    def _start(self, number: int, kind: int, payload: Payload) -> None:
        if self._draining:
            raise ConnectionFailed(self._draining)
        if (entry := ENTRIES_BY_CODE.get(kind)) is None:
            raise Unsupported(f"this server has no operation {kind}: upgrade it")
        try:
            check_size(entry.operation, payload)
            arguments = entry.operation.decode_arguments(payload)
        except QueueError:
            raise
        except (msgspec.DecodeError, ValueError, OverflowError, RecursionError) as error:
            raise InvalidArgument(f"the call is malformed: {error}") from None
        size = len(payload)
        # Long polls have a quota of their own, so that they cannot keep out sends.
        calls = 0 if entry.operation.wait_of(arguments) else 1
        self._load.bytes.take(size)
        try:
            self._load.calls.take(calls)
        except Throttled:
            self._load.bytes.give(size)
            raise
        self._calls += calls
        self._bytes += size
        job = self._pool.start(self._run(number, entry, arguments, calls, size))
        self._running[number] = job, entry

    async def _run(
        self, number: int, entry: TableEntry, arguments: Arguments, calls: int, size: int
    ) -> None:
        call = self._call_for_large_reply if entry.large_reply else self._broker.call
        try:
            result = await call(entry, arguments)
            self._put(number, records.RESULT, entry.operation.pack_result(result))
            outcome = "ok"
        except Exception as error:
            self._put_error(number, error)
            outcome = type(error).__name__
        except asyncio.CancelledError:
            self._put_error(number, ConnectionFailed("the call was cancelled"))
            raise
        finally:
            self._finish(number, calls, size)
        if request_log.enabled():
            # An operation on a queue takes the queue's name first.
            target = arguments[0] if arguments and isinstance(arguments[0], str) else ""
            request_log.record("native", entry.operation.name, target, outcome)

    async def _call_for_large_reply(self, entry: TableEntry, arguments: Arguments) -> Any:
        async with self._large_replies:
            while self._backed_up:
                await self._wait_for_progress()
            return await self._broker.call(entry, arguments)

    def _finish(self, number: int, calls: int, size: int) -> None:
        del self._running[number]
        self._calls -= calls
        self._bytes -= size
        self._load.calls.give(calls)
        self._load.bytes.give(size)
        self._progress.set()
        if self._draining and not self._running:
            self._writer.finish()

    def _put_error(self, number: int, error: Exception) -> None:
        found = problem(redacted(error, self.key.covers))
        self._put(number, records.ERROR, (found.error, found.message))

    def _put(self, number: int, kind: int, value: object) -> None:
        if self._ended:
            return
        record = records.encode(number, kind, value)
        self._load.bytes.add(len(record))
        self._writer.put(record)
        if self._writer.size > MAX_UNREAD_BYTES and not self._backed_up:
            self._backed_up = self._loop.call_later(_BACKED_UP_SECONDS, self._stop_long_polls)

    def _stop_long_polls(self) -> None:
        if not self._draining:
            self._long_polls.interrupt("this connection is not reading its replies fast enough")

    def _written(self, size: int) -> None:
        if self._ended:
            return
        self._load.bytes.give(size)
        if self._backed_up and self._writer.size <= MAX_UNREAD_BYTES // 2:
            self._backed_up.cancel()
            self._backed_up = None
            self._progress.set()
            if not self._draining:
                self._long_polls.resume()
