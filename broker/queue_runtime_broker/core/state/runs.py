"""Runs: neighbouring messages that are in the same state, and so are stored as one record.

The messages of a run have consecutive sequence numbers and ranks. They differ in nothing else but
their sizes and their enqueue times, which never fall along the run. So its first message is also
the first to be delivered and the first to expire, and stands for the run in the indexes.

Dead letters and scheduled messages are always runs of one.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import chain, repeat
from math import inf
from operator import attrgetter, itemgetter
from struct import Struct as Layout
from typing import Any, TypeVar

from msgspec.structs import astuple, replace

from queue_runtime_broker.core.state.records import SCHEDULED, Entry

E = TypeVar("E", bound=Entry)

LONGEST_RUN = 256
"""`qrt verify` expects a replay to make the same runs as a snapshot has, so never change this."""

FOLLOWER = Layout(">IQ")
"""The size and the enqueue time of a message that is not the first of its run."""
_WIDTH = FOLLOWER.size

Span = tuple[int, int]
"""A sequence number, and the one after the last of those that follow it without a gap."""

_shared_fields = attrgetter(
    *(
        name
        for name in Entry.__struct_fields__
        if name not in ("sequence", "rank", "size", "enqueued_at")
    )
)


class Run(Entry, gc=False):
    """Its fields are those of its first message. A change to one applies to all its messages."""

    followers: bytes = b""
    """A `FOLLOWER` for each later message."""


def length_of(run: Run) -> int:
    return len(run.followers) // _WIDTH + 1


def size_of(run: Run) -> int:
    return run.size + sum(map(itemgetter(0), FOLLOWER.iter_unpack(run.followers)))


def followers_of(sizes: Iterable[int], enqueued_at: int) -> bytes:
    return b"".join(map(FOLLOWER.pack, sizes, repeat(enqueued_at)))


def messages_of(run: Run, kind: type[E]) -> Iterator[E]:
    """A new record for each of the run's messages."""
    # fmt: off
    (
        sequence, rank, session, status, dead, deferred, explained, reason, deliveries, revisions,
        size, enqueued_at, ttl, due, lock, first_received_at, inherits_ttl, followers,
    ) = astuple(run)
    for own in chain(((size, enqueued_at),), FOLLOWER.iter_unpack(followers)):
        yield kind(
            sequence, rank, session, status, dead, deferred, explained, reason, deliveries,
            revisions, own[0], own[1], ttl, due, lock, first_received_at, inherits_ttl,
        )
        sequence += 1
        rank += 1
    # fmt: on


def singles(runs: list[Run]) -> list[Run]:
    """The same messages as runs of one."""
    result: list[Run] = []
    for run in runs:
        if run.followers:
            result += messages_of(run, Run)
        else:
            result.append(run)
    return result


def part(run: Run, start: int, stop: int) -> Run:
    """A new run of the messages from offset `start` up to `stop`."""
    followers = run.followers[start * _WIDTH : (stop - 1) * _WIDTH]
    if not start:
        return replace(run, followers=followers)
    size, enqueued_at = FOLLOWER.unpack_from(run.followers, (start - 1) * _WIDTH)
    return replace(
        run,
        sequence=run.sequence + start,
        rank=run.rank + start,
        size=size,
        enqueued_at=enqueued_at,
        followers=followers,
    )


def extend(run: Run, following: Run) -> bool:
    """Add `following` to the end of `run`, if together they are a run."""
    length = len(run.followers) // _WIDTH + 1
    if (
        run.lock != following.lock
        or run.sequence + length != following.sequence
        or run.rank + length != following.rank
        or run.dead
        or run.status == SCHEDULED
        or _shared_fields(run) != _shared_fields(following)
        or length + length_of(following) > LONGEST_RUN
    ):
        return False
    latest = FOLLOWER.unpack(run.followers[-_WIDTH:])[1] if run.followers else run.enqueued_at
    if following.enqueued_at < latest:
        return False
    run.followers += FOLLOWER.pack(following.size, following.enqueued_at) + following.followers
    return True


def joined(runs: list[Run]) -> list[Run]:
    """The same messages in as few runs as their order allows. This changes the runs given."""
    result = runs[:1]
    for run in runs[1:]:
        if run.lock != result[-1].lock or not extend(result[-1], run):
            result.append(run)
    return result


def spans_of(sequences: list[int]) -> list[Span]:
    """The spans that these numbers make in the order given."""
    first = stop = sequences[0]
    last = sequences[-1]
    if last - first + 1 == len(sequences) and sequences == list(range(first, last + 1)):
        return [(first, last + 1)]
    spans = []
    for sequence in sequences:
        if sequence != stop:
            spans.append((first, stop))
            first = sequence
        stop = sequence + 1
    spans.append((first, stop))
    return spans


def partition(runs: list[Run], spans: list[Span]) -> tuple[list[Run], list[Run]]:
    """The parts of the runs that are inside the spans, and the parts that are outside.

    Both lists must be ascending, and each run must have a message in some span.
    """
    inside, outside = [], []
    index = 0
    for run in runs:
        if not run.followers:
            inside.append(run)
            continue
        length, done = length_of(run), 0
        while index < len(spans):
            start, stop = spans[index][0] - run.sequence, spans[index][1] - run.sequence
            if start >= length:
                break
            if stop > 0:
                if start > done:
                    outside.append(part(run, done, start))
                start, done = max(start, 0), min(stop, length)
                inside.append(run if done - start == length else part(run, start, done))
                if stop > length:
                    break
            index += 1
        if done < length:
            outside.append(part(run, done, length))
    return inside, outside


def grouped(runs: list[Run], lengths: Sequence[int]) -> Iterator[tuple[int, Run]]:
    """Divide the messages into groups of these lengths. Yield each part with its group's index."""
    index, room = 0, lengths[0]
    for run in runs:
        start, length = 0, length_of(run)
        while start < length:
            if not room:
                index += 1
                room = lengths[index]
            count = min(room, length - start)
            yield index, run if count == length else part(run, start, start + count)
            start += count
            room -= count


def merged(runs: Iterable[Entry], key: Callable[[Entry], int]) -> Iterator[Entry]:
    """The messages by `key` and then by sequence number, from runs that start in that order.

    The key must not fall along a run. Runs overlap when tenants take turns, for example.
    A run of one may be given as a plain `Entry`.
    """
    begun: list[tuple[Any, ...]] = []
    for run in chain(runs, (None,)):
        while begun and (run is None or begun[0] < (key(run), run.sequence)):
            _, _, entry, rest = heappop(begun)
            yield entry
            if run is None and not begun:
                yield from rest
                return
            bound = min(inf if run is None else key(run), begun[0][0] if begun else inf)
            for entry in rest:
                if key(entry) >= bound:
                    heappush(begun, (key(entry), entry.sequence, entry, rest))
                    break
                yield entry
        if run is None:
            return
        if not isinstance(run, Run):
            yield run
            continue
        rest = messages_of(run, Entry)
        yield next(rest)
        if second := next(rest, None):
            heappush(begun, (key(second), second.sequence, second, rest))
