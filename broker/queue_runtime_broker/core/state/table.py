"""The two containers that a queue's state is made of. Both record how to undo each change."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from struct import Struct
from typing import Any, Generic, TypeVar

_CHUNK_RECORDS = 128
"""Snapshots hold chunks as they are, so this number must never be lowered."""
_OPEN_CHUNKS = 64
_TOUCHES_TO_OPEN = 4
_SCAN_STEP = 32

K = TypeVar("K")
V = TypeVar("V")


Journal = list[tuple[Callable[[Any, Any], object], Any, Any]]
"""Calls that undo changes, to be made in reverse order. They may add entries of their own."""


@cache
def _splitter(width: int, count: int) -> Struct:
    return Struct(f"{width}s" * count)


@cache
def _places(width: int, count: int) -> list[slice]:
    """Where each record of a packed chunk lies, so that C can bisect that too."""
    return [slice(at * width, at * width + width) for at in range(count)]


class Table:
    """Fixed-width byte records, sorted by a unique key: their first `key_width` bytes.

    Records lie in chunks. The few chunks in use are open, as lists that C can bisect; the rest
    are packed into one `bytes` each. So a million records cost little more than their bytes, the
    garbage collector has nothing to walk, and a snapshot is a copy of one short list.
    """

    __slots__ = (
        "_chunks",
        "_floors",
        "_journal",
        "_opened",
        "_places",
        "_touches",
        "count",
        "key_width",
        "width",
    )

    def __init__(self, width: int, key_width: int, journal: Journal) -> None:
        self.width = width
        self.key_width = key_width
        self.count = 0
        self._touches: dict[int, int] = {}
        self._places = _places(width, _CHUNK_RECORDS)
        self._journal = journal
        self._chunks: list[bytes | list[bytes]] = [b""]
        self._floors = [b""]
        self._opened: deque[bytes] = deque()

    def get(self, key: bytes) -> bytes | None:
        index = bisect_right(self._floors, key) - 1
        chunk = self._chunks[index]
        if not isinstance(chunk, list):
            at = self._offset_in(chunk, key)
            return chunk[at : at + self.width] if chunk.startswith(key, at) else None
        at = bisect_left(chunk, key)
        if at < len(chunk) and chunk[at].startswith(key):
            return chunk[at]
        return None

    def put(self, key: bytes, record: bytes | None) -> bytes | None:
        """Set the record that starts with `key`, or with None remove it. Return the old one."""
        index = bisect_right(self._floors, key) - 1
        chunk = self._chunks[index]
        if isinstance(chunk, list):
            at = bisect_left(chunk, key)
            previous = chunk[at] if at < len(chunk) and chunk[at].startswith(key) else None
            if record is None:
                if previous is None:
                    return None
                del chunk[at]
                if not chunk:
                    self._drop(index)
            elif previous is None:
                chunk.insert(at, record)
                if len(chunk) > _CHUNK_RECORDS:
                    self._split(index, chunk)
            else:
                chunk[at] = record
        elif self.width < len(chunk) < _CHUNK_RECORDS * self.width and self._is_cold(index):
            at = self._offset_in(chunk, key)
            previous = chunk[at : at + self.width] if chunk.startswith(key, at) else None
            rest = chunk[at + self.width :] if previous else chunk[at:]
            self._chunks[index] = b"".join((chunk[:at], record or b"", rest))
        else:
            self._open(index, chunk)
            return self.put(key, record)
        self.count += (previous is None) - (record is None)
        self._journal.append((self.put, key, previous))
        return previous

    def add(self, records: list[bytes]) -> None:
        """Add records whose keys are new. Neighbours go in as one slice."""
        records.sort()
        floors, chunks, done, total = self._floors, self._chunks, 0, len(records)
        while done < total:
            record = records[done]
            index = bisect_right(floors, record) - 1
            chunk = chunks[index]
            if not isinstance(chunk, list):
                if self._is_cold(index) and len(chunk) < _CHUNK_RECORDS * self.width:
                    at = self._offset_in(chunk, record)
                    chunks[index] = b"".join((chunk[:at], record, chunk[at:]))
                    done += 1
                    continue
                chunk = self._open(index, chunk)
            at = bisect_left(chunk, record)
            if done + 1 == total:
                chunk.insert(at, record)
                done = total
            else:
                end = min(total, done + _CHUNK_RECORDS // 2)
                if following := chunk[at : at + 1] or floors[index + 1 : index + 2]:
                    end = bisect_left(records, following[0], done + 1, end)
                chunk[at:at] = records[done:end]
                done = end
            if len(chunk) > _CHUNK_RECORDS:
                self._split(index, chunk)
        self.count += total
        self._journal.append((self._undo_add, records, None))

    def select(self, keys: list[bytes], *, remove: bool = False) -> list[bytes]:
        """The records of those distinct keys that exist, in key order."""
        keys.sort()
        floors, chunks, done, total = self._floors, self._chunks, 0, len(keys)
        found: list[bytes] = []
        while done < total:
            key = keys[done]
            index = bisect_right(floors, key) - 1
            chunk = chunks[index]
            if not isinstance(chunk, list):
                if self._is_cold(index) and len(chunk) > self.width:
                    at = self._offset_in(chunk, key)
                    if chunk.startswith(key, at):
                        found.append(chunk[at : at + self.width])
                        if remove:
                            chunks[index] = chunk[:at] + chunk[at + self.width :]
                    done += 1
                    continue
                chunk = self._open(index, chunk)
            at = bisect_left(chunk, key)
            if at == len(chunk) or not chunk[at].startswith(key):
                done += 1
                continue
            span = 1
            if done + 1 < total:
                span = min(total - done, len(chunk) - at)
                run = keys[done : done + span]
                if not chunk[at + span - 1].startswith(run[-1]) or not all(
                    map(bytes.startswith, chunk[at : at + span], run)
                ):
                    span = 1
            found += chunk[at : at + span]
            done += span
            if remove:
                del chunk[at : at + span]
                if not chunk:
                    self._drop(index)
        if remove and found:
            self.count -= len(found)
            self._journal.append((self._undo_removal, found.copy(), None))
        return found

    def change(self, records: list[bytes], change: int) -> None:
        """Add these records (1) or remove them (-1), in a table whose records are all key."""
        if len(records) == 1:
            self.put(records[0], records[0] if change > 0 else None)
        elif change > 0:
            self.add(records)
        else:
            self.select(records, remove=True)

    def _undo_add(self, records: list[bytes], _: None) -> None:
        self.select(records, remove=True)

    def _undo_removal(self, records: list[bytes], _: None) -> None:
        self.add(records)

    def first(self, prefix: bytes = b"") -> bytes | None:
        """The least record that starts with `prefix`."""
        index = bisect_right(self._floors, prefix) - 1
        chunk = self._chunks[index]
        if isinstance(chunk, list):
            at = bisect_left(chunk, prefix)
            record = chunk[at] if at < len(chunk) else b""
        else:
            at = self._offset_in(chunk, prefix) if prefix else 0
            record = chunk[at : at + self.width]
        if not record and index + 1 < len(self._chunks):
            following = self._chunks[index + 1]
            record = following[0] if isinstance(following, list) else following[: self.width]
        return record if record and record.startswith(prefix) else None

    def has_before(self, key: bytes) -> bool:
        """Whether any record's key is less than `key`, which must be no longer than a key."""
        if not self.count:
            return False
        chunk = self._chunks[0]
        return (chunk[0] if isinstance(chunk, list) else chunk) < key

    def before(self, key: bytes) -> bytes | None:
        """The greatest record whose key is less than `key`."""
        index = bisect_right(self._floors, key) - 1
        chunk = self._chunks[index]
        if isinstance(chunk, list):
            if at := bisect_left(chunk, key):
                return chunk[at - 1]
        elif at := self._offset_in(chunk, key):
            return chunk[at - self.width : at]
        if not index:
            return None
        chunk = self._chunks[index - 1]
        return chunk[-1] if isinstance(chunk, list) else chunk[-self.width :]

    def following(self, prefix: bytes, start: bytes, limit: int) -> list[bytes]:
        """The next few records that `scan` would give: at least one if there is any."""
        start = prefix + start
        for index in range(bisect_right(self._floors, start) - 1, len(self._chunks)):
            chunk = self._chunks[index]
            if not isinstance(chunk, list):
                chunk = self._open(index, chunk)
            at = bisect_left(chunk, start)
            if records := chunk[at : at + limit]:
                if records[-1].startswith(prefix):
                    return records
                return records[: bisect_left(records, prefix + b"\xff" * self.width)]
        return []

    def scan(self, prefix: bytes = b"", start: bytes = b"") -> Iterator[bytes]:
        """Records that start with `prefix`, from `prefix + start` on."""
        while records := self.following(prefix, start, _SCAN_STEP):
            yield from records
            start = records[-1][len(prefix) :] + b"\0"

    def smallest(self, count: int) -> list[bytes]:
        """The first `count` records, or all if there are fewer."""
        records = self.following(b"", b"", count)
        return (
            records if len(records) >= min(count, self.count) else list(islice(self.scan(), count))
        )

    def packed(self) -> list[bytes]:
        """All records, in pieces that later changes leave alone."""
        return [b"".join(chunk) if isinstance(chunk, list) else chunk for chunk in self._chunks]

    def extend(self, packed: bytes) -> None:
        """Take back one piece of `packed()`; pieces must come in order."""
        if not packed:
            return
        if self.count:
            self._chunks.append(packed)
            self._floors.append(packed[: self.key_width])
        else:
            self._chunks = [packed]
        self.count += len(packed) // self.width

    def _offset_in(self, packed: bytes, key: bytes) -> int:
        """Where the first record at or after `key` starts."""
        count = len(packed) // self.width
        return bisect_left(self._places, key, 0, count, key=packed.__getitem__) * self.width

    def _is_cold(self, index: int) -> bool:
        """Opening a chunk pays only if it is touched often; scattered keys never are."""
        touches = self._touches
        if len(touches) > _OPEN_CHUNKS // 2:
            touches.clear()
        count = touches[index] = touches.get(index, 0) + 1
        return count < _TOUCHES_TO_OPEN

    def _open(self, index: int, packed: bytes) -> list[bytes]:
        self._note_open(self._floors[index])
        records = list(_splitter(self.width, len(packed) // self.width).unpack(packed))
        self._chunks[index] = records
        return records

    def _drop(self, index: int) -> None:
        """Forget an empty chunk, unless it is the only one."""
        if len(self._chunks) > 1:
            del self._chunks[index], self._floors[index]
            self._floors[0] = b""

    def _split(self, index: int, chunk: list[bytes]) -> None:
        half = len(chunk) // 2
        floor = chunk[half][: self.key_width]
        self._chunks[index : index + 1] = b"".join(chunk[:half]), chunk[half:]
        self._floors.insert(index + 1, floor)
        self._note_open(floor)

    def _note_open(self, floor: bytes) -> None:
        if len(self._opened) >= _OPEN_CHUNKS:
            index = bisect_right(self._floors, self._opened.popleft()) - 1
            oldest = self._chunks[index]
            if isinstance(oldest, list):
                self._chunks[index] = b"".join(oldest)
        self._opened.append(floor)


class Map(Generic[K, V]):
    """A dict of immutable values. Read `values` freely; change it only through `put`."""

    __slots__ = ("_journal", "get", "values", "version")

    def __init__(self, journal: Journal) -> None:
        self.values: dict[K, V] = {}
        self.get = self.values.get
        self.version = 0
        """Grows with every change, and with every rollback of one."""
        self._journal = journal

    def put(self, key: K, value: V | None) -> None:
        self._journal.append((self.put, key, self.get(key)))
        self.version += 1
        if value is None:
            self.values.pop(key, None)
        else:
            self.values[key] = value
