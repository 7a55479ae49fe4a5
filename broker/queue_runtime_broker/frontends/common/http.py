"""What the HTTP front ends have in common."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress

from aiohttp import StreamReader, web
from aiohttp.http import HttpProcessingError

from queue_runtime.errors import InvalidArgument, MessageTooLarge

BODY_STALL_SECONDS = 30
DISCARD_SECONDS = 600

_DISCARD_STALL_SECONDS = 10


def declared_size(request: web.BaseRequest) -> int | None:
    """The size of the body as it will be read, unless it is chunked or compressed."""
    compressed = request.headers.get("Content-Encoding", "identity").lower() != "identity"
    return None if compressed else request.content_length


async def read_body(
    request: web.BaseRequest,
    limit: int,
    reserve: Callable[[int], None] = lambda size: None,
    check: Callable[[bytes], None] = lambda piece: None,
) -> bytes:
    """The whole body. Use this in place of `request.read()`, which has no useful bounds.

    Raises `MessageTooLarge` as soon as it is known to pass `limit` bytes, and `InvalidArgument`
    if it is malformed or stalls. Answers `Expect: 100-continue`. `reserve(size)` and
    `check(piece)` are called for each piece, and may raise to refuse it.
    """
    # Compressing can make a body slightly larger.
    if (sent := request.content_length or 0) > limit and (
        declared_size(request) is not None or sent > limit + limit // 8 + 1024
    ):
        raise _too_large(limit)
    content = request.content
    expects = not content.is_eof() and request.headers.get("Expect", "").lower() == "100-continue"
    if expects and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    pieces: list[bytes] = []
    size = 0
    try:
        while not content.at_eof():
            if content.is_eof():
                piece = content.read_nowait()
            else:
                piece = await _next_piece(content, BODY_STALL_SECONDS)
            if (size := size + len(piece)) > limit:
                raise _too_large(limit)
            reserve(len(piece))
            check(piece)
            pieces.append(piece)
    except TimeoutError:
        raise InvalidArgument(f"the request body stalled for {BODY_STALL_SECONDS} s") from None
    except (HttpProcessingError, web.RequestPayloadError):
        raise InvalidArgument("the request body is cut short or wrongly encoded") from None
    return b"".join(pieces)


async def _next_piece(content: StreamReader, stall_seconds: float) -> bytes:
    # Decompressing can supply one piece after another without ever waiting for the socket.
    await asyncio.sleep(0)
    async with asyncio.timeout(stall_seconds):
        return await content.readany()


async def refuse_upload(request: web.BaseRequest, refusal: web.StreamResponse) -> None:
    """Answer a request whose body is still on its way, discard the body, and disconnect.

    Many clients read only once they have written everything. Hanging up before that would show
    them a broken connection, which they would retry, in place of the refusal.
    """
    refusal.force_close()
    await refusal.prepare(request)
    await refusal.write_eof()
    with suppress(TimeoutError, HttpProcessingError, web.RequestPayloadError):
        async with asyncio.timeout(DISCARD_SECONDS):
            while not request.content.at_eof():
                await _next_piece(request.content, _DISCARD_STALL_SECONDS)
    if request.transport:
        request.transport.close()


def _too_large(limit: int) -> MessageTooLarge:
    return MessageTooLarge(f"the request body is over the limit of {limit:,} bytes")


def has_more_values(document: bytes, most: int) -> bool:
    """Whether UTF-8 JSON holds over `most` values, found without building any.

    Call this before decoding, which turns the three bytes `{},` into about seventy.
    """
    # A comma or an opening bracket comes before each value but the outermost.
    if len(document) < most or sum(map(document.count, b",[{")) < most:
        return False
    up_to_value = rb'(?:[^",\[{]++|"(?:[^"\\]++|\\.)*+")*+[,\[{]'
    return re.match(rb"(?:%b){%d}+" % (up_to_value, most), document) is not None
