"""Turns the parts in appends into rows of `qrt_blobs`."""

from collections.abc import Sequence
from typing import NamedTuple

from queue_runtime_broker.store.protocol import Append


class Blob(NamedTuple):
    owner: int
    """The place, from 1, of the first append that has a part of it. It shares that verdict."""
    id: int
    data: bytes


def blobs_of(appends: Sequence[Append]) -> list[Blob]:
    owners: dict[int, int] = {}
    pieces: dict[int, dict[int, bytes]] = {}
    for owner, append in enumerate(appends, 1):
        for part in append.parts:
            owners.setdefault(part.blob, owner)
            pieces.setdefault(part.blob, {})[part.start] = part.data
    return [
        Blob(owners[blob], blob, b"".join([by_start[start] for start in sorted(by_start)]))
        for blob, by_start in pieces.items()
    ]
