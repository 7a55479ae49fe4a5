"""Refusing an upload as soon as it is known to be too large for its queue."""

import re
from collections.abc import Callable

from aiohttp import web

from queue_runtime._model.limits import MAX_BATCH_BYTES, MIB
from queue_runtime._protocols.native.operation import OPERATIONS
from queue_runtime._protocols.native.records import Payload
from queue_runtime.errors import MessageTooLarge
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.common.http import declared_size, read_body
from queue_runtime_broker.frontends.native.authorized_broker import AuthorizedBroker
from queue_runtime_broker.frontends.native.routing import Route

# Room for the largest batch in base64.
MAX_BODY_BYTES = MAX_BATCH_BYTES * 4 // 3 + 8 * MIB
MAX_ARGUMENT_BYTES = MIB

_SMALL_BYTES = 64 * 1024
"""An upload of this size is read without a look at its queue."""
_FIELD_BYTES = 256 * 1024
"""Room for all that a socket call says of a message and `max_message_bytes` does not count."""
_SEND, _SET_STATE = OPERATIONS["send"].code, OPERATIONS["set_session_state"].code
_JSON_ESCAPE_BYTES = 6
_UP_TO_LAST_QUOTE = re.compile(rb'.*(?<!\\)"', re.DOTALL)


async def read_request(
    request: web.BaseRequest,
    route: Route,
    broker: AuthorizedBroker,
    queue: str,
    take: Callable[[int], None],
) -> bytes:
    if not route.takes_bodies:
        return await read_body(request, MAX_ARGUMENT_BYTES, take)
    if not queue:
        # A transaction names its queues in its body, so only the largest limit is known so far.
        return await read_body(request, MAX_BODY_BYTES, take)
    size = declared_size(request)
    if size is not None and not _SMALL_BYTES < size <= MAX_BODY_BYTES:
        return await read_body(request, MAX_BODY_BYTES, take)
    limit = await broker.max_message_bytes(route.right, queue, size or MAX_BODY_BYTES)
    if not route.raw_body:
        return await read_body(request, MAX_BODY_BYTES, take, _StringWatch(limit).check)
    try:
        return await read_body(request, limit, take)
    except MessageTooLarge:
        raise _too_large(limit) from None


class _StringWatch:
    """Finds a JSON string that is too long for a queue, however it is escaped.

    The request's own length says little, because a batch may hold a thousand messages.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._length = 0

    def check(self, piece: bytes) -> None:
        found = _UP_TO_LAST_QUOTE.match(piece) if b'"' in piece else None
        if found is not None:
            self._length, piece = 0, piece[found.end() :]
        # An escape gives at least one byte. So does any other byte but a NUL, which is UTF-16's.
        escapes = piece.count(b"\\")
        plain = len(piece) - piece.count(0) - _JSON_ESCAPE_BYTES * escapes
        self._length += max(plain + escapes, len(piece) // (4 * _JSON_ESCAPE_BYTES))
        # Twice the limit leaves room for base64, and for UTF-16's two bytes a character.
        if self._length > 2 * self._limit + _FIELD_BYTES:
            raise _too_large(self._limit)


async def check_call(broker: AuthorizedBroker, kind: int, size: int, start: Payload) -> None:
    """Raises if a socket call of `size` bytes that begins with `start` cannot fit its queue."""
    if kind not in (_SEND, _SET_STATE):
        return
    head = _Head(start)
    try:
        head.array()
        if kind == _SEND:
            right, queue, count = Right.SEND, head.string(), head.array()
        else:
            head.array()
            right, queue, count = Right.LISTEN, head.string(), 1
        least = size // count - _FIELD_BYTES
    except (ValueError, ZeroDivisionError):
        return  # Decoding the whole call will say what is wrong with it.
    if least > 0 and least > (limit := await broker.max_message_bytes(right, queue, least)):
        raise _too_large(limit)


class _Head:
    """Reads the start of a MessagePack document, which msgspec decodes only when it is whole."""

    def __init__(self, start: Payload) -> None:
        self._unread = bytes(start[:512])

    def array(self) -> int:
        return self._length(range(0x90, 0xA0), {0xDC: 2, 0xDD: 4})

    def string(self) -> str:
        return self._take(self._length(range(0xA0, 0xC0), {0xD9: 1, 0xDA: 2})).decode()

    def _length(self, short_marks: range, widths: dict[int, int]) -> int:
        mark = self._take(1)[0]
        if mark in widths:
            return int.from_bytes(self._take(widths[mark]))
        return short_marks.index(mark)

    def _take(self, size: int) -> bytes:
        if size > len(self._unread):
            raise ValueError("the start is too short")
        taken, self._unread = self._unread[:size], self._unread[size:]
        return taken


def _too_large(limit: int) -> MessageTooLarge:
    return MessageTooLarge(
        f"a message or session state is over the queue's max_message_bytes of {limit:,}"
    )
