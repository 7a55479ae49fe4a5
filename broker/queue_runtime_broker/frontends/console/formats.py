"""Numbers, times and bodies as the pages show them. All of it is plain text."""

import json
import re
from datetime import datetime
from typing import NamedTuple

import msgspec

from queue_runtime._crypto.envelope import is_encrypted
from queue_runtime._model import properties
from queue_runtime._model.properties import PropertyValue
from queue_runtime_broker.times import time_of

SHOWN_BYTES = 64 * 1024

_DUMPED_BYTES = 2 * 1024
_PREVIEW_CHARACTERS = 160
_LARGEST_JSON_BYTES = 16 * 1024 * 1024
_INDENTED_CHARACTERS = 4 * SHOWN_BYTES
_JSON_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*+"?|\[\s*\]|\{\s*\}|[][{},:]|[^][{},:"\s]+""")


class Body(NamedTuple):
    kind: str
    text: str
    cut: bool


def count(value: float) -> str:
    return f"{value:,.0f}"


def counted(value: int, noun: str) -> str:
    return f"{value:,} {noun}{'s' * (value != 1)}"


def compact(value: float) -> str:
    for size, letter in ((1e6, "M"), (1e3, "k")):
        if value >= size * 0.9995:
            return f"{value / size:.3g}{letter}" if value < size * 999 else f"{value:,.0f}"
    return f"{value:.0f}" if value >= 10 else f"{value:.1f}".removesuffix(".0")


def size(value: int) -> str:
    for power, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB")):
        if value >= 1024**power:
            return f"{value / 1024**power:,.1f}".removesuffix(".0") + f" {unit}"
    return f"{value} B"


def age(seconds: float) -> str:
    for length, unit in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= length:
            return f"{compact(seconds / length)} {unit}"
    return f"{seconds * 1000:.0f} ms" if 0 < seconds < 0.9995 else f"{compact(max(0, seconds))} s"


def moment(time: datetime | int, precise: bool = False) -> str:
    text = (time_of(time) if isinstance(time, int) else time).isoformat(" ", "milliseconds")
    return text[: 23 if precise else 19]


def abridged(text: str) -> str:
    """Both ends of a long text, since similar texts often differ only at one of them."""
    half = _PREVIEW_CHARACTERS // 2
    return text if len(text) <= _PREVIEW_CHARACTERS else f"{text[:half]} … {text[-half:]}"


def property_text(value: PropertyValue) -> str:
    shown = properties.to_json({"": value})[""]
    shown = shown["value"] if isinstance(shown, dict) else shown
    return (shown if isinstance(shown, str) else json.dumps(shown))[:SHOWN_BYTES]


def _text(data: bytes, most: int) -> str | None:
    try:
        text = data[:most].decode()
    except UnicodeDecodeError as error:
        cut_in_a_character = len(data) > most and error.reason == "unexpected end of data"
        return _text(data[: error.start], most) if cut_in_a_character else None
    return None if "\0" in text else text


def preview(data: bytes) -> Body:
    if is_encrypted(data):
        return Body("Encrypted", "", False)
    if (text := _text(data, 4 * _PREVIEW_CHARACTERS)) is None:
        return Body("Binary", "", False)
    return Body("Text", text[:_PREVIEW_CHARACTERS], len(text) > _PREVIEW_CHARACTERS)


def body(data: bytes) -> Body:
    if is_encrypted(data) or (text := _text(data, SHOWN_BYTES)) is None:
        kind = "Encrypted" if is_encrypted(data) else "Binary"
        return Body(kind, _dump(data[:_DUMPED_BYTES]), len(data) > _DUMPED_BYTES)
    if text.lstrip().startswith(("{", "[")) and _is_json(data):
        indented, whole = _indented(text)
        return Body("JSON", indented, len(data) > SHOWN_BYTES or not whole)
    return Body("Text", text, len(data) > SHOWN_BYTES)


def _is_json(data: bytes) -> bool:
    try:
        return len(data) <= _LARGEST_JSON_BYTES and bool(
            msgspec.json.decode(data, type=msgspec.Raw)
        )
    except (msgspec.DecodeError, RecursionError):
        return False


def _indented(start: str) -> tuple[str, bool]:
    """The start of a JSON text, and whether all of that fitted.

    A library would need the whole text, and indenting multiplies its size by its depth.
    """
    parts, length, depth = [], 0, 0
    for token in _JSON_TOKEN.findall(start):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token in ("[", "{", ","):
            token += "\n" + "  " * depth
        elif token in ("]", "}"):
            token = "\n" + "  " * depth + token
        parts.append(": " if token == ":" else token)
        if (length := length + len(token)) > _INDENTED_CHARACTERS:
            return "".join(parts), False
    return "".join(parts), True


def _dump(data: bytes) -> str:
    return "\n".join(f"{at:04x}  {data[at : at + 16].hex(' ')}" for at in range(0, len(data), 16))
