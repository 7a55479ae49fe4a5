"""Blobs in the stores, with no engine above them."""

import asyncio
import json
import os

import pytest
from msgspec.structs import replace

from queue_runtime.errors import DataDamaged
from queue_runtime_broker.store import blobs
from queue_runtime_broker.store.opening import upgrade_database
from queue_runtime_broker.store.postgres import store as postgres_store
from queue_runtime_broker.store.protocol import BodyRow, Head, Label, SharedPayload, Verdict
from queue_runtime_broker.store.sql import procedures
from tests.support.stores import Stream, sql

MIB = 2**20
RANGES = "SELECT first, last FROM qrt_blobs ORDER BY stream, last"


@pytest.fixture
async def stream(empty_url, opened):
    return Stream(await opened(empty_url))


def messages(numbers, size=1000):
    return [BodyRow(number, 0, f"m{number}", os.urandom(size)) for number in numbers]


async def read(stream, numbers):
    return sorted(await stream.store.read_bodies(stream.id, numbers), key=lambda row: row.number)


def linked(streams, payloads):
    """One link that gives every stream a copy of each of these payloads."""
    bodies = [BodyRow(n, 0, "id", b"row", payload) for n, payload in enumerate(payloads, 1)]
    return [replace(s.next(bodies=bodies), link=streams[0].id, level=2) for s in streams]


async def share(streams, payloads):
    appends = linked(streams, payloads)
    assert set(await streams[0].store.append(appends)) == {Verdict.ACCEPTED}
    for stream, append in zip(streams, appends, strict=True):
        stream.rows.append(append.row)


async def test_a_commit_writes_blobs_of_bounded_size_and_no_index(empty_url, stream):
    bodies = [*messages(range(1, 11)), *messages([11], MIB), *messages([12, 13, 20])]
    await stream.write(bodies=bodies, marks=[0])
    assert await sql(empty_url, RANGES) == [(1, 7), (8, 10), (11, 11), (12, 13), (20, 20)]
    for table in ("messages", "marks", "ids"):
        assert await sql(empty_url, f"SELECT * FROM qrt_{table}") == []
    assert await read(stream, range(30)) == bodies
    assert await read(stream, [3, 14]) == [bodies[2]]


async def test_a_blob_takes_the_longest_ids(stream):
    ids = ["".join(chr(0x10000 + byte * 99) for byte in os.urandom(128)) for _ in range(200)]
    bodies = [BodyRow(number, 0, id, b"x") for number, id in enumerate(ids, 1)]
    await stream.write(bodies=bodies)
    assert await read(stream, range(201)) == bodies


async def test_a_live_message_pins_only_its_own_bytes(empty_url, stream):
    bodies = messages(range(1, 3001))
    await stream.write(bodies=bodies)
    await stream.store.update_index(stream.id, 1, 3000)
    live = [500, 1500, 1501, 2500]
    settled = [number for number in range(1, 3001) if number not in live]
    assert await stream.store.delete_bodies(stream.id, await stream.snapshot(1), settled)
    assert await sql(empty_url, RANGES) == [(500, 500), (1500, 1501), (2500, 2500)]
    assert await sql(empty_url, "SELECT sum(length(data)) FROM qrt_blobs") == [(4000,)]
    assert await sql(empty_url, "SELECT count(*) FROM qrt_ids") == [(3,)]
    assert await read(stream, range(3001)) == [bodies[number - 1] for number in live]
    assert await stream.store.find_messages(stream.id, "m1501", 9) == [1501]


async def test_another_process_reads_a_message_throughout_compaction(empty_url, opened, stream):
    bodies = messages(range(1, 61), size=50)
    await stream.write(bodies=bodies)
    base, reader = await stream.snapshot(1), await opened(empty_url)

    async def prune():
        for number in (*range(1, 30), *range(60, 30, -1)):
            await stream.store.delete_bodies(stream.id, base, [number])

    pruning = asyncio.create_task(prune())
    while not pruning.done():
        assert await reader.read_bodies(stream.id, [30]) == [bodies[29]]
    await pruning
    assert await sql(empty_url, RANGES) == [(30, 30)]


async def test_erasing_takes_one_messages_bytes_out_of_its_blob(empty_url, stream):
    first, _, third = bodies = messages([1, 2, 3])
    await stream.write(bodies=bodies)
    await stream.store.erase_content(stream.id, [2])
    assert await sql(empty_url, "SELECT data FROM qrt_blobs") == [(first.data + third.data,)]
    assert await read(stream, [1, 2, 3]) == [first, BodyRow(2, 0, "m2", b""), third]


@pytest.mark.parametrize("column", ["first", "ends", "ids", "shares", "data"])
async def test_a_damaged_column_stops_neither_reading_nor_pruning(empty_url, stream, column):
    bodies = messages(range(1, 15))
    await stream.write(bodies=bodies)
    damage = "-4000000000000" if column == "first" else "substr(data, 1, 5)"
    await sql(empty_url, f"UPDATE qrt_blobs SET {column} = {damage} WHERE last = 7")
    await stream.store.update_index(stream.id, 1, 14)
    assert (await read(stream, range(1, 15)))[7:] == bodies[7:]
    assert await stream.store.delete_bodies(stream.id, await stream.snapshot(1), range(2, 9))
    assert await read(stream, range(2, 15)) == bodies[8:]


async def test_a_blob_that_cannot_be_decompressed_affects_no_other(stream, monkeypatch):
    bodies = messages(range(1, 15))
    await stream.write(bodies=bodies)
    read_blobs = procedures.blobs.read_blobs

    class Failing:
        def __init__(self, **values):
            self.values = values

        def render(self, dialect):
            if any(low <= 7 for low, _ in json.loads(self.values["spans"])):
                raise DataDamaged("compressed lz4 data is corrupt")
            return read_blobs(**self.values).render(dialect)

    monkeypatch.setattr(procedures.blobs, "read_blobs", Failing)
    lost = [replace(body, data=b"") for body in bodies[:7]]
    assert await read(stream, range(15)) == lost + bodies[7:]
    assert await stream.store.delete_bodies(stream.id, await stream.snapshot(1), [3, 8])
    monkeypatch.undo()
    assert await read(stream, range(15)) == lost[:2] + lost[3:] + bodies[8:]


async def test_postgresql_compresses_blobs_with_lz4_or_not_at_all(postgres_url, opened):
    stream = Stream(await opened(postgres_url))
    await stream.write(
        bodies=[BodyRow(n, 0, "id", bytes(size)) for n, size in ((1, 7000), (2, MIB))]
    )
    offered = "SELECT enumvals FROM pg_settings WHERE name = 'default_toast_compression'"
    ((methods,),) = await sql(postgres_url, offered)
    used = await sql(postgres_url, "SELECT pg_column_compression(data) FROM qrt_blobs")
    assert used == [("lz4" if "lz4" in methods else None,)] * 2


async def test_a_database_that_is_upgraded_while_in_use_holds_both_kinds(level_1_url, opened):
    store = await opened(level_1_url)
    stream, bodies = Stream(store), [BodyRow(n, 0, "id", b"%d" % n) for n in range(1, 5)]
    await stream.change_catalog("create", "both")
    await stream.write(bodies=bodies[:2], marks=[7])
    await upgrade_database(level_1_url)
    await stream.write(bodies=bodies[2:], marks=[7])
    assert await sql(level_1_url, RANGES) == [(3, 4)]
    for _ in range(2):
        assert await read(stream, range(9)) == bodies
        assert await store.find_messages(stream.id, "id", 3) == [2, 3, 4]
        assert await store.read_marked(stream.id, 7, 0, 9) == stream.rows[1:]
        await store.update_index(stream.id, 3, 4)
    assert await store.delete_bodies(stream.id, await stream.snapshot(3), [2, 3])
    assert await store.body_numbers(stream.id, 0, 9, 9) == [1, 4]


# Shared payloads


async def test_a_shared_payload_is_read_with_each_copy(connect):
    store = await connect()
    stream, first_id = Stream(store), int.from_bytes(os.urandom(7))
    payloads = [SharedPayload(first_id, b"\0\xff"), None, SharedPayload(first_id + 1, b"second")]
    await share([stream], payloads)
    assert [row.shared for row in await read(stream, [1, 2, 3, 4])] == payloads
    labels = await store.read_labels(stream.id, [1, 2, 3])
    assert sorted(labels) == [Label(1, "id", 5), Label(2, "id", 3), Label(3, "id", 9)]
    assert await store.delete_bodies(stream.id, await stream.snapshot(1), [1])
    assert [row.shared for row in await read(stream, [1, 2, 3])] == payloads[1:]


async def test_only_accepted_links_write_their_payloads(empty_url, opened):
    store = await opened(empty_url)
    refused, accepted = (
        linked([Stream(store), Stream(store)], [SharedPayload(id, b"data")]) for id in (7, 8)
    )
    refused[1] = replace(refused[1], expected=Head(5, b"other"))
    assert await store.append(refused + accepted) == [Verdict.CONFLICT] * 2 + [Verdict.ACCEPTED] * 2
    assert await store.append(accepted) == [Verdict.CONFLICT] * 2
    stored = await sql(empty_url, "SELECT last, data FROM qrt_blobs ORDER BY stream")
    assert stored == [(8, b"data"), (1, b"row"), (1, b"row")]
    assert await sql(empty_url, "SELECT * FROM qrt_shared") == [(8, 2)]


async def test_a_level_1_database_takes_no_shared_payload(level_1_url, opened):
    stream = Stream(await opened(level_1_url))
    appends = linked([stream], [SharedPayload(7, b"")])
    assert await stream.store.append(appends) == [Verdict.CONFLICT]
    assert (await stream.stored(), await read(stream, [1])) == ([], [])


async def test_a_pruning_step_counts_the_shared_bytes(sqlite_url, opened):
    stream = Stream(await opened(sqlite_url))
    await share([stream], [SharedPayload(n, bytes(MIB)) for n in range(1, 6)])
    step = procedures.delete_bodies(stream.id, await stream.snapshot(1), [1, 2, 3, 4, 5])
    assert await stream.store._write(stream.id, step) == 3
    left = f"SELECT last FROM qrt_blobs WHERE stream = {blobs.SHARED_STREAM} ORDER BY last"
    assert await sql(sqlite_url, left) == [(4,), (5,)]


async def test_processes_that_prune_at_once_leave_no_blob(postgres_url, opened):
    first, second = [Stream(await opened(postgres_url)) for _ in range(2)]
    await share([first, second], [SharedPayload(7, b"data")])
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
    assert (
        await sql(postgres_url, "SELECT last FROM qrt_blobs UNION SELECT id FROM qrt_shared") == []
    )
