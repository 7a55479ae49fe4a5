"""Removing is done in steps that are bounded by bytes."""

import pytest

from queue_runtime_broker.store.protocol import (
    EMPTY_HEAD,
    Append,
    BodyRow,
    CatalogChange,
    CatalogRow,
    LogRow,
    SnapshotInfo,
)
from queue_runtime_broker.store.sql import blobs, queries

MIB = 2**20
STREAM = 2**62
QUEUE = CatalogRow("q", STREAM, b"{}", 0, 0)
COUNT = 12


@pytest.fixture(params=["sqlite_url", "postgres_url"])
def url(request):
    return request.getfixturevalue(request.param)


async def filled(store):
    """Bodies, log rows and snapshot slices of 1 MiB each. Returns a small, last snapshot."""
    head, events = EMPTY_HEAD, b'{"v": 1, "events": []}'.ljust(MIB)
    for number in range(1, COUNT + 1):
        row = LogRow(number, store.now(), bytes([number]) * 16, events, bytes([number]) * 16)
        append = Append(STREAM, head, row, [BodyRow(number, 0, "id", bytes(MIB))])
        async with store.locked([STREAM]) as transaction:
            await transaction.commit([append], [CatalogChange("create", QUEUE)][: number == 1])
        head = row.head
        await store.write_slice(STREAM, 1, number - 1, bytes(MIB))
        if number == 1:
            large = SnapshotInfo(1, head, row.time, COUNT, 0, 0, b"")
    last = SnapshotInfo(2, head, row.time, 0, 0, 0, b"")
    assert await store.publish_snapshot(STREAM, large)
    assert await store.publish_snapshot(STREAM, last)
    return last


async def rows_left(store):
    span = {"stream": STREAM, "first": 0, "last": COUNT, "limit": 100}
    calls = (blobs.list_ranges, queries.list_row_marks, queries.list_slices)
    return sum([len(await store._read(call(**span))) for call in calls])


async def prune(store, base):
    assert await store.delete_bodies(STREAM, base, range(1, COUNT + 1))
    assert await store.prune_log(STREAM, base)


async def erase(store, base):
    async with store.locked([STREAM]) as transaction:
        await transaction.commit([Append(STREAM, base.head)], [CatalogChange("delete", QUEUE)])
    await store.erase(STREAM)


@pytest.mark.parametrize("remove", [prune, erase])
async def test_no_transaction_removes_more_than_four_mebibytes(url, opened, remove):
    store = await opened(url)
    base = await filled(store)
    write, removed = store._write, []

    async def counted(stream, procedure):
        before = await rows_left(store)
        result = await write(stream, procedure)
        removed.append(before - await rows_left(store))
        return result

    store._write = counted
    await remove(store, base)
    assert await rows_left(store) == 1
    assert max(removed) == 4


async def test_erasing_does_not_copy_the_bodies_into_the_wal(sqlite_url, opened):
    store = await opened(sqlite_url)
    base = await filled(store)
    writer = store._writer
    await writer.run(lambda: writer.handle.execute("PRAGMA wal_checkpoint(TRUNCATE)"))
    await erase(store, base)
    path = writer.handle.path
    assert path.with_name(f"{path.name}-wal").stat().st_size < 2 * MIB
