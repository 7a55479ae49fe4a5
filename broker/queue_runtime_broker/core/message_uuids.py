"""UUIDs that stand for message ids, for protocols whose clients expect nothing else.

Such a UUID holds the id's fingerprint, from which a store finds the id in the index that it has
anyway. So nothing is written for it, and it also works for messages that are stored already. The
rest of the UUID tells apart messages that have the same id. Clients keep these UUIDs, so the
layout must not change.
"""

import re
from hashlib import blake2s
from typing import NamedTuple
from zlib import crc32

_UUID = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_MADE_HERE = re.compile(r"(\w{8})-\w{4}-4(\w{3})-8\w{3}-\w{6}(\w{6})")


class Fingerprint(NamedTuple):
    """An id's UTF-8 bytes, reduced to what its hash in any queue is computed from."""

    checksum: int
    """Of all but the last three bytes."""
    length: int
    """How many bytes the checksum covers."""
    tail: int
    """The last three bytes."""


def fingerprint_of(message_id: str) -> Fingerprint:
    text = message_id.encode(errors="surrogatepass")
    return Fingerprint(crc32(text[:-3]), len(text[:-3]), int.from_bytes(text[-3:]))


def is_uuid(text: str) -> bool:
    return _UUID.fullmatch(text) is not None


def uuid_for(message_id: str, distinction: str) -> str:
    """The same UUID for the same two strings, in the form of version 4."""
    checksum, length, tail = fingerprint_of(message_id)
    rest = blake2s(f"{distinction} {message_id}".encode(errors="surrogatepass")).hexdigest()
    return f"{checksum:08x}-{rest[:4]}-4{length:03x}-8{rest[4:7]}-{rest[7:13]}{tail:06x}"


def fingerprint_in(text: str) -> Fingerprint | None:
    """None if `uuid_for` cannot have made this text."""
    found = is_uuid(text) and _MADE_HERE.fullmatch(text)
    return Fingerprint(*(int(part, 16) for part in found.groups())) if found else None
