"""A queue's messages other than dead letters, stored as runs and found by sequence number."""

from bisect import bisect_left
from collections.abc import Iterator
from struct import Struct as Layout

from msgspec.structs import astuple, replace

from queue_runtime_broker.core.state.records import ENTRY, NUMBER, Entry
from queue_runtime_broker.core.state.runs import (
    FOLLOWER,
    LONGEST_RUN,
    Run,
    Span,
    extend,
    length_of,
    messages_of,
    part,
    partition,
    spans_of,
)
from queue_runtime_broker.core.state.table import Journal, Map, Table

_pack_number = NUMBER.pack
_unpack_entry = ENTRY.unpack
# A field of no width takes the run's followers, which are not stored in the record.
_pack_run = Layout(ENTRY.format + "0s").pack


def record_of(run: Run) -> bytes:
    return _pack_run(*astuple(run))


class RunTable:
    """While no run is longer than one message, `heads` is the whole table of format level 1."""

    __slots__ = ("followers", "heads")

    def __init__(self, journal: Journal) -> None:
        self.heads = Table(ENTRY.size, 8, journal)
        """The first message of each run."""
        self.followers: Map[int, bytes] = Map(journal)
        """The `Run.followers` of each run that has any, by its first sequence number."""

    def starting_at(self, key: bytes) -> Entry:
        """The run whose first message has this packed sequence number, or just that message if
        it has no followers."""
        record = self.heads.get(key)
        assert record is not None
        entry = Entry(*_unpack_entry(record))
        return self._run_of(record) if entry.sequence in self.followers.values else entry

    def find(self, sequence: int) -> Entry | None:
        record = self.heads.before(_pack_number(sequence + 1))
        if record is None:
            return None
        entry = Entry(*_unpack_entry(record))
        if offset := sequence - entry.sequence:
            followers = self.followers.get(entry.sequence, b"")
            if offset * FOLLOWER.size > len(followers):
                return None
            entry.sequence, entry.rank = sequence, entry.rank + offset
            at = (offset - 1) * FOLLOWER.size
            entry.size, entry.enqueued_at = FOLLOWER.unpack_from(followers, at)
        return entry

    def entries(self, sequences: list[int]) -> list[Entry]:
        """Those of these messages that exist, by ascending sequence number."""
        if not (followers := self.followers.values):
            records = self.heads.select(list(map(_pack_number, sequences)))
            return [Entry(*_unpack_entry(record)) for record in records]
        entries: list[Entry] = []
        for first, stop in sorted(spans_of(sequences)):
            if stop - first == 1:
                if entry := self.find(first):
                    entries.append(entry)
                continue
            for record in self._records_near(first, stop):
                fields = _unpack_entry(record)
                if fields[0] in followers:
                    run = self._run_of(record)
                    start, end = first - run.sequence, min(stop - run.sequence, length_of(run))
                    if start < end:
                        is_whole = start <= 0 and end == length_of(run)
                        wanted = run if is_whole else part(run, max(start, 0), end)
                        entries += messages_of(wanted, Entry)
                elif fields[0] >= first:
                    entries.append(Entry(*fields))
        return entries

    def scan(self, start: int = 0) -> Iterator[Entry]:
        """The messages from this sequence number on."""
        for run in self._runs_from(start):
            skipped = max(0, start - run.sequence)
            yield from messages_of(part(run, skipped, length_of(run)) if skipped else run, Entry)

    def ranges(self, first: int, stop: int) -> Iterator[Span]:
        """The sequence numbers that are in use from `first` up to `stop`, a run at a time."""
        for run in self._runs_from(first):
            if run.sequence >= stop:
                return
            yield max(first, run.sequence), min(stop, run.sequence + length_of(run))

    def add(self, runs: list[Run]) -> None:
        records = []
        for run in runs:
            records.append(_pack_run(*astuple(run)))
            if run.followers:
                self.followers.put(run.sequence, run.followers)
        if len(records) == 1:
            self.heads.put(records[0][:8], records[0])
        else:
            self.heads.add(records)

    def append(self, run: Run) -> bool:
        """Add `run` to the end of the stored run before it, if together they are a run."""
        record = self.heads.before(_pack_number(run.sequence))
        if record is None or not extend(previous := self._run_of(record), run):
            return False
        self.followers.put(previous.sequence, previous.followers)
        return True

    def remove(self, sequences: list[int]) -> tuple[list[Run], list[Run], list[Run]]:
        """Remove every run that holds any of these messages.

        Return those runs, their parts that were asked for, and their other parts.
        """
        if len(sequences) == 1 and (record := self.heads.put(_pack_number(sequences[0]), None)):
            # One message is usually the first of its run.
            run = Run(*_unpack_entry(record))
            if not (followers := self.followers.get(run.sequence)):
                return [run], [run], []
            self.followers.put(run.sequence, None)
            whole = replace(run, followers=followers)
            return [whole], [run], [part(whole, 1, LONGEST_RUN)]
        if not self.followers.values:
            records = self.heads.select(list(map(_pack_number, sequences)), remove=True)
            runs = [Run(*_unpack_entry(record)) for record in records]
            return runs, runs, []
        spans = sorted(spans_of(sequences))
        runs, records, reached, divided = [], [], 0, False
        for first, stop in spans:
            if stop <= reached:
                continue
            for record in self._records_near(first, stop):
                run = Run(*_unpack_entry(record))
                if run.sequence < reached:
                    continue
                end = run.sequence + 1
                if followers := self.followers.get(run.sequence):
                    end += len(followers) // FOLLOWER.size
                    if end > first:
                        run.followers, divided = followers, True
                        self.followers.put(run.sequence, None)
                if end > first:
                    runs.append(run)
                    records.append(record)
                    reached = end
        self.heads.select(records, remove=True)
        return (runs, *partition(runs, spans)) if divided else (runs, runs, [])

    def _run_of(self, record: bytes) -> Run:
        run = Run(*_unpack_entry(record))
        run.followers = self.followers.get(run.sequence, b"")
        return run

    def _records_near(self, first: int, stop: int) -> list[bytes]:
        """The last record at or before `first`, whose run may end earlier, and those after."""
        start = _pack_number(first + 1)
        records = [record] if (record := self.heads.before(start)) else []
        if stop - first > 1:
            end = _pack_number(stop)
            while following := self.heads.following(b"", start, stop - first):
                records += following[: bisect_left(following, end)]
                if following[-1] > end:
                    break
                start = following[-1] + b"\0"
        return records

    def _runs_from(self, sequence: int) -> Iterator[Run]:
        start = _pack_number(sequence)
        if record := self.heads.before(start):
            run = self._run_of(record)
            if run.sequence + length_of(run) > sequence:
                yield run
        yield from map(self._run_of, self.heads.scan(start=start))
