"""Whether a body goes into JSON as text or as base64.

Large bodies are read in slices, so that the thread that reads them gives up the GIL often.
"""

import base64
import codecs
from collections.abc import Iterator

ALWAYS_TEXT_BYTES = 64 * 1024
JSON_CONTROLS = bytes(set(range(0x20)) - set(b"\b\t\n\f\r"))
"""The control characters that JSON writes as a six-byte escape."""

# A multiple of 3, so that the slices can be encoded as base64 one by one.
_SLICE_BYTES = 3 * 64 * 1024


def slices(data: bytes) -> Iterator[bytes]:
    return (data[at : at + _SLICE_BYTES] for at in range(0, len(data), _SLICE_BYTES))


def decoded_slices(data: bytes) -> Iterator[str]:
    """Raises `UnicodeDecodeError` on reaching what is not UTF-8."""
    return codecs.iterdecode(slices(data), "utf-8")


def grows_when_escaped(data: bytes, controls: bytes = JSON_CONTROLS) -> bool:
    """Whether `data` is large, and escaping its `controls` would add more than half to it."""
    if len(data) <= ALWAYS_TEXT_BYTES:
        return False
    others = sum(len(part.translate(None, controls)) for part in slices(data))
    return 5 * (len(data) - others) > len(data) // 2


def is_utf8(data: bytes) -> bool:
    try:
        for _ in decoded_slices(data):
            pass
    except UnicodeDecodeError:
        return False
    return True


def text_or_base64(data: bytes, controls: bytes = JSON_CONTROLS) -> tuple[str, bool]:
    """The string for JSON, and whether it is base64."""
    if not grows_when_escaped(data, controls):
        try:
            return data.decode(), False
        except UnicodeDecodeError:
            pass
    return base64.b64encode(data).decode(), True
