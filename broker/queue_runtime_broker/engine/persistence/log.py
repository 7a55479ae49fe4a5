"""Log rows: their JSON, their chained checksums, and the marks that index them."""

from collections.abc import Iterable
from hashlib import sha256
from struct import Struct as Layout

import msgspec
from msgspec import Struct

from queue_runtime.errors import DataDamaged, StorageError
from queue_runtime_broker.core.events import (
    EVENTS_VERSION,
    AnyEvent,
    Event,
    MessageEvent,
    Sent,
    TopicEvent,
)
from queue_runtime_broker.store.protocol import Head, LogRow

SUBSCRIPTIONS_MARK = 2**62
"""Marks the rows that change a topic's subscriptions or rules. It is above every message's."""

_HEADER = Layout(">QQQ")
_MARK_SHIFT = 8


class _Document(Struct):
    v: int
    events: list[AnyEvent]


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(_Document).decode


def _checksum(stream: int, head: Head, time: int, commit_id: bytes, events: bytes) -> bytes:
    header = _HEADER.pack(stream, head.position + 1, time)
    return sha256(head.checksum + header + commit_id + events).digest()[:16]


def row_after(stream: int, head: Head, time: int, commit_id: bytes, events: list[Event]) -> LogRow:
    encoded = _encode({"v": EVENTS_VERSION, "events": events})
    return row_of_json(stream, head, time, commit_id, encoded)


def row_of_json(stream: int, head: Head, time: int, commit_id: bytes, encoded: bytes) -> LogRow:
    checksum = _checksum(stream, head, time, commit_id, encoded)
    return LogRow(head.position + 1, time, commit_id, encoded, checksum)


def check_row(stream: int, head: Head, row: LogRow) -> None:
    """Raise `DataDamaged` unless `row` is whole and follows `head`."""
    if row.position != head.position + 1:
        raise DataDamaged(f"log row {head.position + 1} of stream {stream} is missing")
    if row.time < 0 or row.checksum != _checksum(stream, head, row.time, row.commit_id, row.events):
        raise DataDamaged(f"log row {row.position} of stream {stream} fails its checksum")


def events_of(row: LogRow) -> list[AnyEvent]:
    try:
        document = _decode(row.events)
        if document.v == EVENTS_VERSION:
            return document.events
        cause = f"version {document.v}"
    except msgspec.DecodeError as error:
        cause = str(error)
    raise StorageError(
        f"log row {row.position} has events that this release cannot read ({cause}); upgrade it"
    )


def mark_of(sequence: int) -> int:
    """Neighbouring messages share a mark, so that a commit adds few rows to the index."""
    return sequence >> _MARK_SHIFT


def marks_of(events: Iterable[Event]) -> set[int]:
    """The index entries for a log row, by which history finds the rows that touch a message."""
    marks: set[int] = set()
    for event in events:
        if isinstance(event, MessageEvent):
            for sequence in event.sequences:
                marks.add(sequence >> _MARK_SHIFT)
        elif isinstance(event, Sent):
            last = event.first + len(event.messages) - 1
            marks.update(range(mark_of(event.first), mark_of(last) + 1))
        elif isinstance(event, TopicEvent):
            marks.add(SUBSCRIPTIONS_MARK)
    return marks


def steps_of(event: Event) -> int:
    """The work of applying `event`, in message changes."""
    if isinstance(event, MessageEvent):
        return len(event.sequences)
    return len(event.messages) if isinstance(event, Sent) else 1
