"""Requests and replies between the supervisor and one worker, over a socket pair."""

import asyncio
import itertools
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from msgspec import Raw, Struct, msgpack

from queue_runtime.errors import ConnectionFailed

R = TypeVar("R")

_LENGTH_BYTES = 4


class Started(Struct, tag=True):
    """From a worker that could serve now. The reply tells it to begin."""


class Failed(Struct, tag=True):
    """From a worker that cannot start."""

    reason: str


class Stopping(Struct, tag=True):
    """From a worker that takes no more connections."""


class Ping(Struct, tag=True):
    """From the supervisor, to see that the worker's event loop runs."""


# A worker sends these three to ask about all workers, and the supervisor passes them to each.


class GetReadiness(Struct, tag=True):
    pass


class GetReport(Struct, tag=True):
    pass


class Forget(Struct, tag=True):
    queues: set[str]


Request = Started | Failed | Stopping | Ping | GetReadiness | GetReport | Forget


class _Frame(Struct, array_like=True):
    number: int
    request: Request | None
    """None in a reply."""
    reply: Raw


_NOTHING = Raw(msgpack.encode(None))


class Channel:
    """Either end may call the other. `closed` is done once the other process has gone."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        answer: Callable[[Request], Awaitable[object]],
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._answer = answer
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Raw]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self.closed = asyncio.create_task(self._read())

    @classmethod
    async def over(
        cls, end: socket.socket, answer: Callable[[Request], Awaitable[object]]
    ) -> "Channel":
        return cls(*await asyncio.open_connection(sock=end), answer)

    async def call(self, request: Request, reply_type: type[R]) -> R:
        """Raises `ConnectionFailed` if the other process has gone."""
        if self.closed.done():
            raise _gone()
        number = next(self._numbers)
        reply = self._calls[number] = asyncio.get_running_loop().create_future()
        try:
            self._write(_Frame(number, request, _NOTHING))
            return msgpack.decode(await reply, type=reply_type)
        finally:
            del self._calls[number]

    async def tell(self, request: Request) -> None:
        """Returns once the other process has acted on it."""
        await self.call(request, type(None))

    def _write(self, frame: _Frame) -> None:
        if not self._writer.is_closing():
            data = msgpack.encode(frame)
            self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    async def _read(self) -> None:
        try:
            with suppress(asyncio.IncompleteReadError, OSError):
                while True:
                    size = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
                    self._take(msgpack.decode(await self._reader.readexactly(size), type=_Frame))
        finally:
            self._writer.close()
            for reply in self._calls.values():
                if not reply.done():
                    reply.set_exception(_gone())

    def _take(self, frame: _Frame) -> None:
        if frame.request is not None:
            task = asyncio.create_task(self._reply(frame.number, frame.request))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
        elif (reply := self._calls.get(frame.number)) is not None and not reply.done():
            reply.set_result(frame.reply)

    async def _reply(self, number: int, request: Request) -> None:
        self._write(_Frame(number, None, Raw(msgpack.encode(await self._answer(request)))))


def _gone() -> ConnectionFailed:
    return ConnectionFailed("the server's other process has ended")
