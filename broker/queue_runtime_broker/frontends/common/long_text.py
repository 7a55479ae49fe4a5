"""Large bodies in JSON and XML replies, encoded and written without stalling the event loop.

A reply is first encoded with a NUL in the place of each large body, since neither format has one
of its own. The bodies are then encoded on a thread. One long call would keep the interpreter's
lock, so the thread works in slices, and the reply stays in pieces until it is written.
"""

import asyncio
import base64
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import msgspec
from aiohttp import web

from queue_runtime._model import body_text
from queue_runtime._model.limits import MIB

T = TypeVar("T")

LONG_BYTES = MIB
PLACEHOLDER = "\0"


class LongText:
    """A large string in a reply: `data` in base64, or `data` itself if it is UTF-8."""

    def __init__(self, data: bytes, *, as_base64: bool) -> None:
        self._data = data
        self.as_base64 = as_base64

    def slices(self) -> Iterator[str]:
        if self.as_base64:
            return (base64.b64encode(part).decode() for part in body_text.slices(self._data))
        return body_text.decoded_slices(self._data)


async def off_loop_if_long(bodies: Iterable[bytes], work: Callable[[], T]) -> T:
    """Do `work`, which reads these bodies in slices."""
    return await asyncio.to_thread(work) if sum(map(len, bodies)) > LONG_BYTES else work()


async def spliced(
    outline: bytes, texts: list[LongText], escape: Callable[[str], bytes]
) -> list[bytes]:
    """The pieces of `outline`, with `texts` in the places of its placeholders."""

    def splice() -> list[bytes]:
        first, *others = outline.split(PLACEHOLDER.encode())
        pieces = [first]
        for text, following in zip(texts, others, strict=True):
            pieces += [*map(escape, text.slices()), following]
        return pieces

    return await asyncio.to_thread(splice) if texts else [outline]


async def json_pieces(value: object, ending: bytes = b"") -> list[bytes]:
    texts: list[LongText] = []

    def set_aside(text: object) -> msgspec.Raw:
        if not isinstance(text, LongText):
            raise TypeError(f"a {type(text).__name__} has no JSON form")
        texts.append(text)
        return msgspec.Raw(f'"{PLACEHOLDER}"')

    outline = msgspec.json.encode(value, enc_hook=set_aside) + ending
    return await spliced(outline, texts, _json_escaped) if texts else [outline]


def _json_escaped(text: str) -> bytes:
    return msgspec.json.encode(text)[1:-1]


async def write_reply(
    request: web.BaseRequest, pieces: list[bytes], headers: dict[str, str]
) -> web.StreamResponse:
    """Returns once the socket has taken nearly all of it."""
    response: web.StreamResponse
    if len(pieces) == 1:
        # This sends the headers and the body in one packet.
        response = web.Response(body=pieces[0], headers=headers)
        await response.prepare(request)
    else:
        response = web.StreamResponse(headers=headers)
        response.content_length = sum(map(len, pieces))
        await response.prepare(request)
        for piece in pieces:
            await response.write(piece)
            await asyncio.sleep(0)  # A write that the socket takes at once does not yield.
    await response.write_eof()
    return response
