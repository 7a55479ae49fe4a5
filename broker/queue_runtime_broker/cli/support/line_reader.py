"""Reads a text file line by line in bounded memory, with any encoding and line ending."""

import codecs
import select
from collections.abc import Callable, Iterator
from typing import BinaryIO

from queue_runtime._support.text_files import encoding_of
from queue_runtime.errors import InvalidArgument

CHUNK_BYTES = 1024 * 1024

Line = tuple[int, bytes]
"""A line's number, counting from 1, and its text as UTF-8."""

# Undecodable bytes become a lone surrogate, so that the error can name the line that holds them.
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
    """Returns no bytes only at the end of the file, even if it is a non-blocking pipe."""
    while (data := file.read(size)) is None:
        select.select([file], [], [])
    return data


def read_lines(
    read: Callable[[int], bytes], encoding: str | None, max_bytes: int
) -> Iterator[Line | None]:
    """Yields each line that is not blank, and None before each read that may block.

    `read` may return less than asked, as a pipe does. No line may exceed `max_bytes` bytes.
    """
    number, unfinished, ending = 0, "", None
    for text in _decoded(read, encoding):
        unfinished += text
        ending = ending or _line_ending(unfinished)
        *finished, unfinished = unfinished.split(ending or "\n")
        for line in finished:
            number += 1
            yield from _cleaned(number, line, encoding, max_bytes)
        if len(unfinished) > max_bytes + len("\ufeff\r"):
            raise _too_long(number + 1, max_bytes)
        yield None
    yield from _cleaned(number + 1, unfinished, encoding, max_bytes)


def _decoded(read: Callable[[int], bytes], encoding: str | None) -> Iterator[str]:
    chunk = read(CHUNK_BYTES)
    # `encoding_of` needs four bytes, but a shorter line from a pipe must not be kept waiting.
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


def _cleaned(number: int, line: str, encoding: str | None, max_bytes: int) -> Iterator[Line]:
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
    if len(body) > max_bytes:
        raise _too_long(number, max_bytes)
    yield number, body


def _too_long(number: int, max_bytes: int) -> BadLine:
    return BadLine(
        number, f"it is over the {max_bytes:,} bytes that max_message_bytes leaves a body"
    )
