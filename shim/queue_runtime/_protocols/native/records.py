"""Records, and how they are packed into the binary frames of a WebSocket.

A record is a header (payload size, call number, kind) and a MessagePack payload. A call's kind is
its operation's code, and it gets exactly one reply. Records that are ready together share a
frame. One that is larger than a frame continues in the next, so that the receiver learns its size
before holding any of it.
"""

import asyncio
import struct
from collections import deque
from collections.abc import Awaitable, Callable, Iterator

from msgspec import msgpack

from queue_runtime._model.limits import MAX_BATCH_BYTES, MIB

SUBPROTOCOL = "qrt.v1"
PATH = "/v1/socket"
ERROR_HEADER = "Queue-Error"
"""Repeats the text of a refused handshake, whose body WebSocket clients do not read."""

FRAME_BYTES = 256 * 1024
MAX_CALL_BYTES = MAX_BATCH_BYTES + 28 * MIB
MAX_CALL_NUMBER = 2**32 - 1

# The kinds that are not operations. The server's first record is its greeting.
RESULT, ERROR, CANCEL, GREETING = range(4)

_HEADER = struct.Struct("!IIH")
_encode = msgpack.Encoder().encode

Payload = bytes | bytearray | memoryview


class ProtocolError(Exception):
    """The peer sent something that this protocol does not allow."""


def encode(number: int, kind: int, value: object = None) -> bytes:
    payload = _encode(value)
    return _HEADER.pack(len(payload), number, kind) + payload


class RecordReader:
    """Turns frames back into records.

    `admit(size)` is asked before a record that spans frames is collected. If it returns False, the
    record's bytes are dropped as they come, and it is yielded with None for a payload.
    """

    def __init__(self, admit: Callable[[int], bool] = lambda size: True) -> None:
        self._admit = admit
        self._missing = 0
        self._partial: tuple[int, int, bytearray | None] = (0, 0, None)

    def feed(self, frame: bytes) -> Iterator[tuple[int, int, Payload | None]]:
        """Yield the call number, kind and payload of each record that `frame` completes."""
        view = memoryview(frame)
        offset, end = 0, len(frame)
        while offset < end:
            if self._missing:
                piece = view[offset : offset + self._missing]
                offset += len(piece)
                if self._collect(piece):
                    whole, self._partial = self._partial, (0, 0, None)
                    yield whole
                continue
            if end - offset < _HEADER.size:
                raise ProtocolError("a frame ends inside a record's header")
            size, number, kind = _HEADER.unpack_from(frame, offset)
            offset += _HEADER.size
            if offset + size <= end:
                yield number, kind, view[offset : offset + size]
                offset += size
            else:
                self._missing = size
                self._partial = (number, kind, bytearray() if self._admit(size) else None)

    @property
    def unfinished(self) -> tuple[int, bytearray] | None:
        """The kind of the record that is being collected, and what has come of it."""
        _, kind, payload = self._partial
        return None if payload is None else (kind, payload)

    def drop(self) -> None:
        """Treat the record that is being collected as if it had not been admitted."""
        self._partial = (*self._partial[:2], None)

    def _collect(self, piece: memoryview) -> bool:
        if (payload := self._partial[2]) is not None:
            payload += piece
        self._missing -= len(piece)
        return not self._missing


class RecordWriter:
    """Records waiting to be written. No timer delays them: `write_to` takes whatever is there."""

    def __init__(self, written: Callable[[int], None] = lambda size: None) -> None:
        self.size = 0
        """Bytes that the socket has not taken yet."""
        self._written = written
        self._records: deque[bytes] = deque()
        self._idle: asyncio.Future[None] | None = None
        """What `write_to` waits on while there is nothing to write."""
        self._finishing = False

    def put(self, record: bytes) -> None:
        if not self._records:
            self._wake()
        self._records.append(record)
        self.size += len(record)

    def finish(self) -> None:
        """Make `write_to` return once everything is written."""
        self._finishing = True
        self._wake()

    def _wake(self) -> None:
        if self._idle is not None and not self._idle.done():
            self._idle.set_result(None)

    async def write_to(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        loop = asyncio.get_running_loop()
        while self._records or not self._finishing:
            if not self._records:
                self._idle = loop.create_future()
                await self._idle
                continue
            data = self._take()
            for start in range(0, len(data), FRAME_BYTES):
                frame = data[start : start + FRAME_BYTES]
                await send(frame)
                self.size -= len(frame)
                self._written(len(frame))

    def _take(self) -> bytes:
        """As many whole records as fit in a frame, or one that does not."""
        records = self._records
        if self.size <= FRAME_BYTES:
            self._records = deque()
            return b"".join(records)
        taken = [records.popleft()]
        room = FRAME_BYTES - len(taken[0])
        while records and len(records[0]) <= room:
            room -= len(records[0])
            taken.append(records.popleft())
        return b"".join(taken)
