"""The layout of a blob: one row that holds the bodies of consecutive messages of one stream.

A blob has no gaps. Removing some of its messages replaces it, in one transaction, by a blob for
each range that is left. So a message pins no bytes but its own, and a reader that finds blobs by
message number in one statement sees either the old row or the new ones.

A payload that several messages share is a blob too, in `SHARED_STREAM`, with the payload's id as
its number.
"""

import struct
from collections.abc import Container, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from msgspec import Struct

from queue_runtime_broker.store.protocol import Append, BodyRow

SHARED_STREAM = 0
MAX_BYTES = 8_000
"""A larger message has a blob to itself. This much fits a PostgreSQL page, which is cheaper to
write than one large value, and bounds what is read or rewritten for the sake of one message."""

_MESSAGE_OVERHEAD = 20
_MAX_MESSAGES = MAX_BYTES // _MESSAGE_OVERHEAD
_END = struct.Struct(">I")
_SHARE = struct.Struct(">qI")


class Blob(NamedTuple):
    """A row of `qrt_blobs`."""

    stream: int
    first: int
    last: int
    ends: bytes
    """Where in `data` each message ends."""
    ids: bytes
    """UTF-8, with a NUL between two ids. No id contains one."""
    shares: bytes | None
    """If any message has a shared payload: each message's id and size of one, or zeros."""
    data: bytes = b""
    """Left empty by queries that do not need it."""


class Member(Struct, gc=False):
    """One message of a blob."""

    number: int
    id: bytes
    start: int
    end: int
    shared: int
    shared_size: int

    @property
    def size(self) -> int:
        return max(0, self.end - self.start) + self.shared_size


class Packed(NamedTuple):
    """What some appends store beside their log rows. An owner is an append's place, from 1."""

    blobs: list[Blob]
    owners: list[int]
    """For each blob, the append whose verdict it shares."""
    copies: dict[int, int]
    """How many messages refer to each shared payload."""
    rows: list[tuple[int, BodyRow]]
    """Amendments and session states, with their owners. They go in `qrt_messages`."""


def pack(appends: Iterable[Append]) -> Packed:
    packed = Packed([], [], {}, [])
    for owner, append in enumerate(appends, 1):
        if not (bodies := append.bodies) or append.row is None:
            continue
        body = bodies[0]
        if len(bodies) > 1 or body.message_id is None or body.shared is not None:
            _pack_append(packed, owner, append)
            continue
        # One plain message is the commonest case, and needs none of the grouping.
        number, end, id = body.number, _END.pack(len(body.data)), body.message_id.encode()
        packed.blobs.append(Blob(append.stream, number, number, end, id, None, body.data))
        packed.owners.append(owner)
    return packed


def _pack_append(packed: Packed, owner: int, append: Append) -> None:
    blobs, owners, copies, rows = packed
    neighbours: list[BodyRow] = []
    room = following = 0
    for body in append.bodies:
        if body.message_id is None:
            rows.append((owner, body))
            continue
        size = len(body.data) + len(body.message_id) + _MESSAGE_OVERHEAD
        if size > room or body.number != following:
            if neighbours:
                blobs.append(_blob_of(append.stream, neighbours))
            neighbours, room = [], MAX_BYTES
        neighbours.append(body)
        room -= size
        following = body.number + 1
        if (shared := body.shared) is not None:
            if shared.id not in copies:
                end = _END.pack(len(shared.data))
                blobs.append(Blob(SHARED_STREAM, shared.id, shared.id, end, b"", None, shared.data))
            copies[shared.id] = copies.get(shared.id, 0) + 1
    if neighbours:
        blobs.append(_blob_of(append.stream, neighbours))
    owners += [owner] * (len(blobs) - len(owners))


def _blob_of(stream: int, bodies: Sequence[BodyRow]) -> Blob:
    ids, pieces, shares = [], [], None
    for body in bodies:
        ids.append(body.message_id or "")
        pieces.append(body.data)
        if body.shared is not None:
            shares = shares or bytearray(_SHARE.size * len(bodies))
            offset = _SHARE.size * (body.number - bodies[0].number)
            _SHARE.pack_into(shares, offset, body.shared.id, len(body.shared.data))
    return Blob(
        stream,
        bodies[0].number,
        bodies[-1].number,
        _ends_of(pieces),
        "\0".join(ids).encode(),
        bytes(shares) if shares else None,
        b"".join(pieces),
    )


def _ends_of(pieces: Sequence[bytes]) -> bytes:
    return struct.pack(f">{len(pieces)}I", *accumulate(map(len, pieces)))


def numbers_in(first: int, last: int) -> range:
    """A blob's message numbers. They are few even if `first` is damaged."""
    return range(max(min(first, last), last - _MAX_MESSAGES), last + 1)


def members_of(blob: Blob) -> list[Member]:
    """Damaged columns raise nothing here. A message that they misplace fails its own checksum."""
    numbers = numbers_in(blob.first, blob.last)
    count = len(numbers)
    ends = struct.unpack_from(f">{count}I", blob.ends.ljust(_END.size * count, b"\0"))
    ids = blob.ids.split(b"\0")
    ids += [b""] * (count - len(ids))
    shares = (blob.shares or b"")[: _SHARE.size * count].ljust(_SHARE.size * count, b"\0")
    shared, sizes = zip(*_SHARE.iter_unpack(shares), strict=True)
    return list(map(Member, numbers, ids, (0, *ends), ends, shared, sizes))


def without(blob: Blob, numbers: Container[int], *, keep_ids: bool) -> list[Blob]:
    """What replaces the blob once those messages are removed, or emptied if `keep_ids`."""
    ranges: list[list[Member]] = [[]]
    for member in members_of(blob):
        if member.number not in numbers:
            ranges[-1].append(member)
        elif keep_ids:
            ranges[-1].append(Member(member.number, member.id, 0, 0, 0, 0))
        else:
            ranges.append([])
    return [_part_of(blob, members) for members in ranges if members]


def _part_of(blob: Blob, members: Sequence[Member]) -> Blob:
    pieces = [blob.data[member.start : member.end] for member in members]
    shares = b"".join([_SHARE.pack(member.shared, member.shared_size) for member in members])
    return Blob(
        blob.stream,
        members[0].number,
        members[-1].number,
        _ends_of(pieces),
        b"\0".join([member.id for member in members]),
        shares if any(shares) else None,
        b"".join(pieces),
    )
