"""What commands print. Data goes to standard output, and everything else to standard error.

Ids, bodies and reasons are other people's text, so control characters in them are escaped.
"""

import json
import re
import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime

import typer

from queue_runtime_broker.cli.support.times import format_time
from queue_runtime_broker.engine.names import is_topic, without_topic_prefix

INTERRUPTED = 130
"""The exit status after Ctrl-C."""

# Control characters, line separators, text direction overrides and lone surrogates.
_UNSAFE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Failure(Exception):
    """Ends the command with this text as one line, and exit status 1."""


def printable(text: str) -> str:
    """`text` on one line, with whatever a terminal would act on spelled as an escape."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def write(data: bytes) -> None:
    """Write bytes as they are, and return only once the operating system has them all."""
    sys.stdout.flush()
    unwritten = memoryview(data)
    while unwritten:
        # Under `python -u` the stream is raw, and a write may take only part.
        unwritten = unwritten[sys.stdout.buffer.write(unwritten) :]
    sys.stdout.buffer.flush()


def encoded_line(text: str) -> bytes:
    return f"{printable(text)}\n".encode(sys.stdout.encoding, "backslashreplace")


def line(text: str = "") -> None:
    write(encoded_line(text))


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def encoded_json(value: object) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_json_form)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode() + b"\n"


def json_line(value: object) -> None:
    """One JSON value on one line, in UTF-8. Datetimes become RFC 3339 text."""
    write(encoded_json(value))


def _json_form(value: object) -> str:
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat().replace("+00:00", "Z")
    raise TypeError(f"a {type(value).__name__} has no JSON form")


def outcome(as_json: bool, document: object, sentence: str) -> None:
    """Print a command's result, as JSON or as a sentence."""
    write(encoded_json(document) if as_json else encoded_line(sentence))


class Table:
    """Aligned columns, printed a page at a time. No value is wrapped or cut."""

    def __init__(self, headings: Sequence[str] = ()) -> None:
        self._unprinted = [[heading.upper() for heading in headings]] if headings else []
        self._widths: dict[int, int] = {}

    def print(self, rows: Iterable[Sequence[object]]) -> None:
        page = self._unprinted + [[printable(_cell(value)) for value in row] for row in rows]
        self._unprinted = []
        for index, column in enumerate(zip(*page, strict=True)):
            self._widths[index] = max(self._widths.get(index, 0), *map(_width, column))
        write(b"".join(encoded_line(self._padded(row)) for row in page))

    def _padded(self, row: Sequence[str]) -> str:
        cells = (cell + " " * (self._widths[i] - _width(cell)) for i, cell in enumerate(row))
        return "  ".join(cells).rstrip()


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    Table(headings).print(rows)


def fields(values: Mapping[str, object]) -> None:
    """One name and value a line."""
    Table().print(values.items())


def _cell(value: object) -> str:
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case datetime():
            return format_time(value)
    return str(value)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    visible = (character for character in text if not unicodedata.combining(character))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in visible)


def sentence(error: Exception) -> str:
    """An error's text, ready for another sentence to follow."""
    text = str(error)
    return text if text.endswith((".", "?")) else f"{text}."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def counted_kinds(kinds: Mapping[str, int]) -> str:
    """Such as `2 queues, 1 topic and 3 subscriptions`."""
    nouns = [noun for noun in ("queue", "topic", "subscription") if kinds.get(noun)] or ["queue"]
    *others, last = (counted(kinds.get(noun, 0), noun) for noun in nouns)
    return f"{', '.join(others)} and {last}" if others else last


def destination(name: str) -> str:
    """A queue's name as it is, or a topic's as `topic NAME`."""
    return f"topic {without_topic_prefix(name)}" if is_topic(name) else name


def confirm(question: str, yes: bool) -> None:
    """Return only if the user agrees, or gave `--yes`."""
    if yes:
        return
    typer.echo(f"{printable(question)} [y/N] ", nl=False, err=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not (answer and sys.stdin.isatty()):
        typer.echo(err=True)
    if not answer:
        raise Failure("nothing was changed: there was no answer; pass --yes to go ahead unasked")
    if answer.strip().lower() not in ("y", "yes"):
        raise Failure("nothing was changed")
