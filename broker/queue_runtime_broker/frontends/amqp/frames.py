"""Cutting a byte stream into frames, and writing them."""

import struct
from typing import Any

from msgspec import Struct

from queue_runtime._protocols.amqp.codec import ENCODERS, decode, encode, encode_list
from queue_runtime._protocols.amqp.composite import typed
from queue_runtime._protocols.amqp.errors import FRAMING_ERROR, AmqpError
from queue_runtime._protocols.amqp.types import UInt

AMQP_HEADER = b"AMQP\x00\x01\x00\x00"
SASL_HEADER = b"AMQP\x03\x01\x00\x00"
AMQP_FRAME, SASL_FRAME = 0, 1
MIN_FRAME_BYTES = 512

_HEADER = struct.Struct(">IBBH")
HEADER_BYTES = _HEADER.size
HEARTBEAT = _HEADER.pack(HEADER_BYTES, 2, AMQP_FRAME, 0)

_TRANSFER, _DISPOSITION = b"\x00\x53\x14", b"\x00\x53\x15"
_NULL, _ZERO, _FALSE = encode(None), encode(UInt(0)), encode(False)
_BOOLEANS = _FALSE, encode(True)
_uint, _binary = ENCODERS[UInt], ENCODERS[bytes]


class Frame(Struct):
    kind: int
    channel: int
    performative: Any
    """None in a heartbeat."""
    payload: bytes


def encode_frame(
    channel: int, performative: Any, payload: bytes = b"", kind: int = AMQP_FRAME
) -> bytes:
    body = encode(performative)
    return _HEADER.pack(HEADER_BYTES + len(body) + len(payload), 2, kind, channel) + body + payload


def encode_transfer(
    channel: int, handle: int, delivery: int, tag: bytes, settled: bool, more: bool, payload: bytes
) -> bytes:
    """The same bytes as `encode_frame` gives for a `Transfer`, without building one."""
    fields = [_uint(handle), _uint(delivery), _binary(tag), _ZERO]
    fields += _BOOLEANS[settled], _BOOLEANS[more], _NULL, _NULL, _FALSE, _FALSE, _FALSE
    body = _TRANSFER + encode_list(fields)
    size = HEADER_BYTES + len(body) + len(payload)
    return _HEADER.pack(size, 2, AMQP_FRAME, channel) + body + payload


def encode_disposition(channel: int, role: bool, delivery: int, settled: bool, state: Any) -> bytes:
    """The same bytes as `encode_frame` gives for a `Disposition`, without building one."""
    fields = [_BOOLEANS[role], _uint(delivery), _NULL, _BOOLEANS[settled], encode(state), _FALSE]
    body = _DISPOSITION + encode_list(fields)
    return _HEADER.pack(HEADER_BYTES + len(body), 2, AMQP_FRAME, channel) + body


class FrameReader:
    """Holds bytes until they make a frame. An oversized frame is refused from its header."""

    def __init__(self, max_frame_bytes: int) -> None:
        self._max_frame_bytes = max_frame_bytes
        self._buffer = bytearray()

    def __len__(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def clear(self) -> None:
        self._buffer.clear()

    def protocol_header(self) -> bytes | None:
        return self._take(len(AMQP_HEADER))

    def frame(self) -> Frame | None:
        if len(self._buffer) < HEADER_BYTES:
            return None
        size, words, kind, channel = _HEADER.unpack_from(self._buffer)
        if size > self._max_frame_bytes:
            raise AmqpError(
                FRAMING_ERROR, f"a frame of {size:,} bytes; the limit is {self._max_frame_bytes:,}"
            )
        start = words * 4
        if not HEADER_BYTES <= start <= size:
            raise AmqpError(FRAMING_ERROR, "a frame's data offset lies outside the frame")
        data = self._take(size)
        if data is None:
            return None
        if start == size:
            return Frame(kind, channel, None, b"")
        body, end = decode(data, start)
        if body is None:
            raise AmqpError(FRAMING_ERROR, "a frame's body is null")
        return Frame(kind, channel, typed(body), data[end:])

    def _take(self, size: int) -> bytes | None:
        if len(self._buffer) < size:
            return None
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data
