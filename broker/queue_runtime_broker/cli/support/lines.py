"""Reading a text file line by line, however it was saved, in bounded memory."""

import codecs
import select
from collections.abc import Callable, Iterator
from typing import BinaryIO

from queue_runtime._support.text_files import encoding_of
from queue_runtime.errors import InvalidArgument

CHUNK_BYTES = 1024 * 1024

Line = tuple[int, bytes]
"""A line's number, counting from 1, and its text as UTF-8."""

# Undecodable bytes become a lone surrogate, so that the error can wait for its line's number.
_MARK_UNDECODABLE = "qrt-mark-undecodable"
codecs.register_error(_MARK_UNDECODABLE, lambda error: ("\udfff", error.end))


class BadLine(InvalidArgument):
    def __init__(self, number: int, problem: str) -> None:
        super().__init__(f"line {number}: {problem}")


def checked_encoding(name: str) -> str:
    try:
        " ".encode(name)
    except (LookupError, ValueError):
        raise InvalidArgument(f"{name!r} is not a text encoding: try cp1252 or utf-16") from None
    return name


def read_some(file: BinaryIO, size: int) -> bytes:
    """Empty only at the end, even on a pipe that its other users have made non-blocking."""
    while (data := file.read(size)) is None:
        select.select([file], [], [])
    return data


def read_lines(
    read: Callable[[int], bytes], encoding: str | None, longest: int
) -> Iterator[Line | None]:
    """The lines that are not blank, and None wherever the next may have to be waited for.

    `read` may return less than asked, as a pipe does. No line may pass `longest` bytes.
    """
    number, unfinished, ending = 0, "", None
    for text in _decoded(read, encoding):
        unfinished += text
        ending = ending or _line_ending(unfinished)
        *finished, unfinished = unfinished.split(ending or "\n")
        for line in finished:
            number += 1
            yield from _cleaned(number, line, encoding, longest)
        if len(unfinished) > longest + len("\ufeff\r"):
            raise _too_long(number + 1, longest)
        yield None
    yield from _cleaned(number + 1, unfinished, encoding, longest)


def _decoded(read: Callable[[int], bytes], encoding: str | None) -> Iterator[str]:
    chunk = read(CHUNK_BYTES)
    # Four bytes tell the Unicode encodings apart, unless a short line is all there is for now.
    while 0 < len(chunk) < 4 and not chunk.endswith(b"\n") and (more := read(CHUNK_BYTES)):
        chunk += more
    decoder = codecs.getincrementaldecoder(encoding or encoding_of(chunk))(_MARK_UNDECODABLE)
    try:
        while chunk:
            yield decoder.decode(chunk)
            chunk = read(CHUNK_BYTES)
        yield decoder.decode(b"", final=True)
    except UnicodeError as error:
        raise BadLine(1, f"it is not {encoding} text: {error}") from None


def _line_ending(start: str) -> str | None:
    """A carriage return ends lines only in a file that starts without line feeds."""
    if "\n" in start:
        return "\n"
    return "\r" if "\r" in start.rstrip("\r") else None


def _cleaned(number: int, line: str, encoding: str | None, longest: int) -> Iterator[Line]:
    # Files that were joined with `cat` have byte order marks in the middle.
    line = line.lstrip("\ufeff\n").rstrip("\r")
    if not line or line.isspace():
        return
    try:
        body = line.encode()
    except UnicodeEncodeError as error:
        raise BadLine(
            number,
            f"character {error.start + 1} is not valid {encoding or 'Unicode'}; "
            "save the file as UTF-8, or name its encoding, as in --encoding cp1252",
        ) from None
    if len(body) > longest:
        raise _too_long(number, longest)
    yield number, body


def _too_long(number: int, longest: int) -> BadLine:
    return BadLine(number, f"it is over the {longest:,} bytes that max_message_bytes leaves a body")
