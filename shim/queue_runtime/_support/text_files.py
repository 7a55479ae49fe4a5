"""The one rule by which a file's bytes are read as text."""

import json


def encoding_of(start: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark, from a file's first 4 bytes."""
    return json.detect_encoding(start)
