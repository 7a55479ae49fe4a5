"""The characters that AWS accepts in text, which are those of XML 1.0."""

import re

_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROLS = bytes(code for code in range(32) if code not in b"\t\n\r")

ALLOWED = "#x9 | #xA | #xD | #x20 to #xD7FF | #xE000 to #xFFFD | #x10000 to #x10FFFF"


def is_legal(text: str) -> bool:
    return _FORBIDDEN.search(text) is None


def is_legal_utf8(data: bytes) -> bool:
    """`is_legal` for valid UTF-8, and several times faster on a long body."""
    if len(data.translate(None, _CONTROLS)) != len(data):
        return False
    return data.isascii() or not (b"\xef\xbf\xbe" in data or b"\xef\xbf\xbf" in data)


def made_legal(text: str) -> str:
    return _FORBIDDEN.sub("\ufffd", text)


def without_surrogates(text: str) -> str:
    """Broken Unicode becomes U+FFFF, which can be encoded and which every check still refuses."""
    return text if text.isascii() else _SURROGATE.sub("\uffff", text)
