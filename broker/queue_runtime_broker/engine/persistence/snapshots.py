"""Writing snapshots, and opening a queue from the best one."""

import asyncio
import logging
import zlib
from collections.abc import Callable, Collection, Coroutine, Iterator
from contextlib import suppress
from hashlib import sha256
from typing import Any

from msgspec.structs import replace

from queue_runtime.errors import DataDamaged, QueueError, Throttled
from queue_runtime_broker.core.state.snapshot import capture, restore_slice
from queue_runtime_broker.engine.persistence.replica import Diverged, Replica
from queue_runtime_broker.store.protocol import SnapshotInfo, Store

logger = logging.getLogger("queue_runtime.broker")

_INLINE_BYTES = 32 * 1024


async def _in_thread_if_large(function: Callable[[bytes], bytes], data: bytes) -> bytes:
    if len(data) <= _INLINE_BYTES:
        return function(data)
    return await asyncio.to_thread(function, data)


def _compressed(data: bytes) -> bytes:
    return zlib.compress(data, 1)


def _final_checksum(stream: int, info: SnapshotInfo, slices: bytes) -> bytes:
    facts = f"{stream} {info.head.position} {info.time} {info.slices} {info.log_bytes}"
    return sha256(facts.encode() + info.head.checksum + slices).digest()[:16]


def write_snapshot(
    store: Store, replica: Replica, snapshot_id: int
) -> Coroutine[Any, Any, SnapshotInfo | None]:
    """Capture the replica now, while all of it is committed; awaiting the result stores it."""
    info = SnapshotInfo(snapshot_id, replica.head, replica.time, 0, 0, replica.log_bytes, b"")
    return _store_slices(store, replica.stream_id, info, capture(replica.state))


async def _store_slices(
    store: Store, stream: int, info: SnapshotInfo, slices: Iterator[bytes]
) -> SnapshotInfo | None:
    digest = sha256()
    for index, plain in enumerate(slices):
        data = await _in_thread_if_large(_compressed, plain)
        digest.update(data)
        try:
            await store.write_slice(stream, info.id, index, data)
        except Throttled:
            # The disk may be full, and the slices so far would keep it so.
            with suppress(QueueError):
                await store.delete_snapshot(stream, info.id)
            raise
        info = replace(info, slices=index + 1, size=info.size + len(data))
    info = replace(info, checksum=_final_checksum(stream, info, digest.digest()))
    return info if await store.publish_snapshot(stream, info) else None


async def read_snapshot(
    store: Store, stream: int, info: SnapshotInfo, only: Collection[str] | None = None
) -> Replica:
    """Raises `DataDamaged` unless the snapshot is whole."""
    name = f"the snapshot of stream {stream} at log row {info.head.position}"
    replica, digest = Replica(stream), sha256()
    for index in range(info.slices):
        data = await store.read_slice(stream, info.id, index)
        if data is None:
            raise DataDamaged(f"{name} lacks slice {index}")
        digest.update(data)
        try:
            plain = await _in_thread_if_large(zlib.decompress, data)
        except zlib.error:
            raise DataDamaged(f"{name} has a damaged slice {index}") from None
        restore_slice(replica.state, plain, only)
    if info.checksum != _final_checksum(stream, info, digest.digest()):
        raise DataDamaged(f"{name} fails its checksum")
    replica.head, replica.time, replica.log_bytes = info.head, info.time, info.log_bytes
    replica.snapshot = info
    return replica


async def open_replica(store: Store, stream: int) -> Replica:
    """The newest intact snapshot plus the log after it, or failing that the whole log.

    A concurrent pruning can look like damage, so callers try more than once.
    """
    faults: dict[int, str] = {}
    for info in reversed(await store.list_snapshots(stream)):
        try:
            replica = await read_snapshot(store, stream, info)
        except DataDamaged as error:
            faults[info.id] = str(error)
            continue
        try:
            await replica.catch_up(store)
            break
        except Diverged:
            faults[info.id] = f"the snapshot at log row {info.head.position} does not fit the log"
    else:
        replica = Replica(stream)
        try:
            await replica.catch_up(store)
        except Diverged:
            cause = "; ".join(faults.values()) or f"stream {stream} has no snapshot"
            raise DataDamaged(f"{cause}, and the log does not reach back to its start") from None
    for fault in faults.values():
        logger.warning("%s; rebuilding it from the log", fault)
    replica.damaged_snapshots = list(faults)
    return replica
