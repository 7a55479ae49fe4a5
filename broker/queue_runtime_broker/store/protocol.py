"""What the engine needs of a database. A store keeps bytes and knows nothing of queues' rules.

Times are milliseconds since the Unix epoch. Stream ids are random positive 63-bit integers.
Failures are `ConnectionFailed` (nothing was written), `OutcomeUnknown` (it may still commit),
`Throttled` (a lock was not granted in time, or the disk is full) and `StorageError`.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from enum import Enum, auto
from typing import NamedTuple, Protocol

from msgspec import Struct

from queue_runtime_broker.store.outbox import Outbox

FORMAT_LEVEL = 2
"""The newest stored format, which a new database gets. This release runs on older ones too."""
BLOB_LEVEL = 2


class Head(NamedTuple):
    """The last row of a stream."""

    position: int
    checksum: bytes


EMPTY_HEAD = Head(0, b"")


class LogRow(Struct, frozen=True, gc=False):
    """One commit of one stream. Positions count from 1, without gaps."""

    position: int
    time: int
    commit_id: bytes
    events: bytes
    """UTF-8 JSON, `{"v": 1, "events": [{"type": …}, …]}`, to be returned byte for byte."""
    checksum: bytes

    @property
    def head(self) -> Head:
        return Head(self.position, self.checksum)


class SharedPayload(Struct, frozen=True, gc=False):
    """Bytes that several messages have in common. They are stored once, until the last is removed.

    All those messages are written by one append or one link, and the id is never used again.
    """

    id: int
    data: bytes


class BodyRow(Struct, frozen=True, gc=False):
    """Written once. Revision 0 is a message, and later revisions amend it.

    `number` is the message's sequence number; a negative one holds a session's state. A new
    message's number is above that of every earlier message of its stream.
    """

    number: int
    revision: int
    message_id: str | None
    """Set on revision 0 of a message only, for `find_messages`."""
    data: bytes
    shared: SharedPayload | None = None
    """Only a message may have one, and its append's `level` must be `BLOB_LEVEL` or more."""


class Label(NamedTuple):
    """A stored message's id and size, which can be read without its body.

    The size is that of its data and its shared payload together, and zero once it is erased.
    """

    number: int
    message_id: str
    size: int


class Append(Struct, frozen=True):
    """Add `row` if the stream's head is `expected`. With no row, only compare the head."""

    stream: int
    expected: Head
    row: LogRow | None = None
    bodies: Sequence[BodyRow] = ()
    marks: Collection[int] = ()
    """Distinct numbers under which `read_marked` finds this row."""
    skew: int = 0
    """How far the row's time is meant to be ahead of `Store.now`."""
    link: int = 0
    """Appends of one call that share a nonzero link (a 64-bit integer) all get the worst verdict
    among them, so all are written or none is. A member without a row keeps its head from moving
    until the commit, so it can be BUSY."""
    level: int = 1
    """The format level that the row needs. If the database is below it, as after a restore,
    nothing is written: `append` says CONFLICT, and `Transaction.commit` raises `Unsupported`."""
    outbox_ids: Collection[int] = ()
    """Outbox rows to delete in the same transaction. Unless all still wait, it is a CONFLICT."""

    @property
    def writes(self) -> bool:
        return self.row is not None or bool(self.outbox_ids)


class Verdict(Enum):
    """From best to worst."""

    ACCEPTED = auto()
    CONFLICT = auto()
    """The head is not the expected one, or an outbox row is gone."""
    BUSY = auto()
    """Someone else holds the stream's lock."""
    CLOCK = auto()
    """The row's time is far ahead of both the database's clock and the previous row, or far
    behind that clock, even allowing for the skew. The store has since corrected `now()`."""


class CatalogRow(Struct, frozen=True):
    """A queue's name, its stream, and a copy of its settings so that listing loads no queue."""

    name: str
    stream: int
    settings: bytes
    """UTF-8 JSON."""
    created_at: int
    updated_at: int


class NameGuard(Struct, frozen=True):
    """A condition on a new queue's name, checked in the transaction that creates it."""

    lock: int
    """Creations with the same lock, a stream id that no stream has, run one at a time."""
    lowered: Sequence[str]
    check: Callable[[list[CatalogRow]], None]
    """Called with the queues whose lower-case names are in `lowered`, perhaps on another thread.
    It raises to refuse the name."""


class CatalogChange(Struct, frozen=True):
    operation: str
    """`create` (raises `QueueExists` if the name is taken), `update` or `delete`."""
    row: CatalogRow
    guard: NameGuard | None = None


class SnapshotInfo(Struct, frozen=True):
    """A complete snapshot of a stream's state just after the row `head`."""

    id: int
    """Random, so that two processes writing at one position do not mix their slices."""
    head: Head
    time: int
    slices: int
    size: int
    log_bytes: int
    """The size of all the stream's history up to `head`."""
    checksum: bytes


class Space(NamedTuple):
    """In bytes."""

    free: int
    """What the database can still take: free disk, and unused room within its own files."""
    reserve: int
    """The part of that which is kept for draining, pruning and deleting."""


class LogReader(Protocol):
    async def read_log(self, stream: int, start: int, max_bytes: int) -> list[LogRow]:
        """Rows from position `start` (or the first kept after it) on, in order.

        Stops at the end, at 1,000 rows, or once about `max_bytes` of events are read, but gives
        two rows if there are two.
        """


class Transaction(LogReader, Protocol):
    """Holds the locks of some streams. Leaving it without `commit` writes nothing."""

    async def commit(
        self, appends: Sequence[Append], catalog: Sequence[CatalogChange] = ()
    ) -> Verdict:
        """Write all of it durably, or none of it and return the first refusal. Called once."""


class Store(LogReader, Outbox, Protocol):
    has_own_clock: bool
    """Whether the database's clock may be another machine's."""
    concurrent_appends: int
    """How many calls of `append`, on different streams, the database can work on at a time."""
    append_seconds: float
    """About the least time that an append has lately taken to write, with no other in flight.
    It matters only with several `concurrent_appends`."""
    announces_outbox: bool
    """Whether an application's commit to the outbox calls the watchers."""
    format_level: int
    """The database's level as last seen. Every append brings it up to date."""

    async def require_level(self, level: int, feature: str) -> None:
        """Raise `Unsupported`, naming `feature`, if the database is below `level`.

        Does no I/O unless `format_level` is lower.
        """

    async def close(self) -> None: ...

    async def ping(self) -> None: ...

    async def space(self) -> Space | None:
        """None if the store cannot see its disk."""

    async def scrub(self) -> None:
        """Leave no trace of removed rows in the database's files, if the store can reach them."""

    def now(self) -> int:
        """The injected clock if there is one, else the database's. Does no I/O."""

    def watch(self, changed: Callable[[int | None], None]) -> None:
        """Call `changed(stream)` soon after another process commits; None means any stream."""

    def join_nodes(self, is_own: Callable[[int], bool]) -> None:
        """This process is a node, and no other node waits on a stream for which `is_own` holds.

        So while only nodes watch, they may be told of its commits late. Call it before `watch`.
        """

    async def append(self, appends: Sequence[Append]) -> list[Verdict]:
        """One durable transaction with a verdict for each stream. It waits for no stream's lock."""

    def locked(self, streams: Sequence[int]) -> AbstractAsyncContextManager[Transaction]:
        """Wait, fairly and for a bounded time, for the streams' locks.

        Once they are held, any earlier write to those streams has committed or never will.
        Rows that were read are known to survive a failover only once the block has been left,
        which can raise `ConnectionFailed`.
        """

    async def heads(self, streams: Sequence[int]) -> dict[int, Head]:
        """Each stream's head, in one query. Streams without rows are left out."""

    async def read_marked(self, stream: int, mark: int, start: int, limit: int) -> list[LogRow]:
        """Rows from position `start` on that were appended with `mark`, in order."""

    async def position_at(self, stream: int, time: int) -> int | None:
        """The last kept row written at or before `time`, in O(log n)."""

    async def read_bodies(self, stream: int, numbers: Sequence[int]) -> list[BodyRow]:
        """Every revision of those numbers that exists, in any order. Damage is not checked."""

    async def read_labels(self, stream: int, numbers: Sequence[int]) -> list[Label]:
        """The labels of those messages that are stored, in any order."""

    async def find_messages(self, stream: int, message_id: str, limit: int) -> list[int]:
        """The latest `limit` sequence numbers sent with that id, ascending.

        A UUID from `core.message_uuids` counts as the id for which it stands.
        """

    async def body_numbers(self, stream: int, above: int, below: int, limit: int) -> list[int]:
        """Distinct stored numbers strictly between the two, ascending."""

    async def find_queue(self, name: str) -> CatalogRow | None: ...

    async def find_queues_in_any_case(self, lowered: Sequence[str]) -> list[CatalogRow]:
        """The queues whose names, in lower case, are among these."""

    async def list_queues(self) -> list[CatalogRow]:
        """Every queue, by name in code point order."""

    async def list_snapshots(self, stream: int) -> list[SnapshotInfo]:
        """Complete snapshots, oldest position first."""

    async def read_slice(self, stream: int, snapshot: int, index: int) -> bytes | None: ...

    async def update_index(self, stream: int, position: int, number: int) -> None:
        """Index what the stream holds, unless the index reaches that log row and message already.

        `read_marked` and `find_messages` are complete without this, but slow down as the index
        falls behind. It works in short transactions.
        """

    # Everything below takes the stream's lock.

    async def write_slice(self, stream: int, snapshot: int, index: int, data: bytes) -> None: ...

    async def publish_snapshot(self, stream: int, info: SnapshotInfo) -> bool:
        """Make written slices a snapshot, if all are there and the log has the row `info.head`.

        Otherwise drop them and return False. Slices that some crashed writer left unpublished
        over an hour ago are dropped too.
        """

    async def delete_snapshot(self, stream: int, snapshot: int) -> bool:
        """Refuse, with False, if it is the last snapshot from which the kept log can be replayed.

        That is: the log's first kept row is past position 1, and no other snapshot lies at or
        before this one's position while at or after that row.
        """

    async def prune_log(self, stream: int, base: SnapshotInfo) -> bool:
        """Remove rows, marks and snapshots before `base`'s position; its own row stays.

        Works in short transactions, oldest first. Each first checks that `base` is still
        published, and the result is False if it is not.
        """

    async def delete_bodies(self, stream: int, base: SnapshotInfo, numbers: Sequence[int]) -> bool:
        """Remove every revision of `numbers`, unless `base` is no longer published."""

    async def erase_content(self, stream: int, numbers: Sequence[int]) -> None:
        """Remove every revision of `numbers`, in short transactions.

        A message keeps a row with its id and no data, so that its history can still be found.
        """

    async def trim_log(self, stream: int, keep: int) -> None:
        """Remove the rows before position `keep`, of a stream that needs no snapshot."""

    async def erase(self, stream: int) -> None:
        """Remove a deleted queue's data, except its last log row, in short transactions."""

    async def unerased_streams(self) -> list[int]:
        """Streams whose catalog row was deleted and for which no `erase` has finished."""
