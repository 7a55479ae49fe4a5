"""Blobs in the stores, with no engine above them."""

import asyncio
import secrets

from msgspec.structs import replace

from queue_runtime_broker.store.postgres import store as postgres_store
from queue_runtime_broker.store.protocol import BlobPart, BodyRow, Head, Label, Verdict
from queue_runtime_broker.store.sql import procedures
from tests.support.stores import Stream, sql

MIB = 2**20


def linked(streams, parts):
    """One link that gives every stream these parts."""
    bodies = [BodyRow(part.number, 0, "id", b"row") for part in parts]
    return [replace(s.next(bodies=bodies), link=streams[0].id, parts=parts) for s in streams]


async def share(streams, parts):
    appends = linked(streams, parts)
    assert set(await streams[0].store.append(appends)) == {Verdict.ACCEPTED}
    for stream, append in zip(streams, appends, strict=True):
        stream.rows.append(append.row)


async def test_a_blob_may_hold_several_messages(connect):
    store, blob = await connect(), secrets.randbits(62)
    stream = Stream(store)
    parts = [BlobPart(1, blob, 0, b"\0\xff"), BlobPart(2, blob, 2, b"second")]
    await share([stream], parts)
    assert set(await store.read_parts(stream.id, [1, 2, 3])) == set(parts)
    assert sorted(await store.read_labels(stream.id, [1, 2])) == [
        Label(1, "id", 5),
        Label(2, "id", 9),
    ]
    assert await store.delete_bodies(stream.id, await stream.snapshot(1), [1])
    assert await store.read_parts(stream.id, [1, 2]) == parts[1:]


async def test_only_accepted_links_write_their_blobs(empty_url, opened):
    store = await opened(empty_url)
    refused, accepted = (
        linked([Stream(store), Stream(store)], [BlobPart(1, blob, 0, b"data")]) for blob in (7, 8)
    )
    refused[1] = replace(refused[1], expected=Head(5, b"other"))
    assert await store.append(refused + accepted) == [Verdict.CONFLICT] * 2 + [Verdict.ACCEPTED] * 2
    assert await store.append(accepted) == [Verdict.CONFLICT] * 2
    assert await sql(empty_url, "SELECT * FROM qrt_blobs") == [(8, b"data")]
    assert await sql(empty_url, "SELECT blob FROM qrt_blob_parts") == [(8,), (8,)]


async def test_a_level_1_database_takes_no_part(level_1_url, opened):
    store = await opened(level_1_url)
    stream = Stream(store)
    assert await store.append(linked([stream], [BlobPart(1, 7, 0, b"")])) == [Verdict.CONFLICT]
    assert (await stream.stored(), await store.read_parts(stream.id, [1])) == ([], [])


async def test_a_pruning_step_counts_the_bytes_in_blobs(sqlite_url, opened):
    stream = Stream(await opened(sqlite_url))
    await share([stream], [BlobPart(n, n, 0, bytes(MIB)) for n in range(1, 6)])
    step = procedures.delete_bodies(stream.id, await stream.snapshot(1), [1, 2, 3, 4, 5])
    assert await stream.store._write(stream.id, step) == 3
    assert await sql(sqlite_url, "SELECT id FROM qrt_blobs ORDER BY id") == [(4,), (5,)]


async def test_processes_that_prune_at_once_leave_no_blob(postgres_url, opened):
    first, second = [Stream(await opened(postgres_url)) for _ in range(2)]
    await share([first, second], [BlobPart(1, 7, 0, b"data")])
    step = procedures.delete_bodies(first.id, await first.snapshot(1), [1])
    base = await second.snapshot(1)
    waiting = """
        SELECT 1 FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event_type = 'Lock'
    """
    async with first.store._holding([first.id]) as (connection, _):
        await postgres_store._run(connection, step)
        pruning = asyncio.create_task(second.store.delete_bodies(second.id, base, [1]))
        while not (pruning.done() or await sql(postgres_url, waiting)):
            await asyncio.sleep(0.01)
        await connection.execute("COMMIT", commits=True)
    assert await pruning
    assert await sql(postgres_url, "SELECT id FROM qrt_blobs") == []
