"""The index that history reads, which is written after the commits."""

import random

import queue_runtime as qr
from queue_runtime._model.messages import new_message_id
from queue_runtime_broker.core.message_uuids import uuid_for
from queue_runtime_broker.engine.background import indexer
from queue_runtime_broker.store.memory import MemoryStore
from queue_runtime_broker.store.protocol import BodyRow, Verdict
from queue_runtime_broker.store.sql import indexing, procedures
from tests.support.stores import Stream, sql

PROGRESS = "SELECT position, number FROM qrt_indexed"


async def count(url, table):
    return (await sql(url, f"SELECT count(*) FROM qrt_{table}"))[0][0]


class Pair:
    """Does the same to a database and to the memory store, whose index never lags."""

    def __init__(self, store, seed):
        self.random = random.Random(seed)
        self.stream, self.model = Stream(store), MemoryStore()
        self.stores = store, self.model
        self.ids, self.base = [], None

    def new_id(self):
        number = len(self.ids)
        unique = self.random.randbytes(8).hex()
        return self.random.choice(("a", "ab", "same", f"{number}", f"order-é{number}", unique))

    async def append(self):
        bodies = []
        for _ in range(self.random.choice((0, 0, 1, 3, 40))):
            self.ids.append(self.new_id())
            data = self.random.randbytes(self.random.choice((1, 900)))
            bodies.append(BodyRow(len(self.ids), 0, self.ids[-1], data))
        marks = self.random.sample(range(6), self.random.randrange(3))
        append = self.stream.next(bodies=bodies, marks=marks)
        for store in self.stores:
            assert await store.append([append]) == [Verdict.ACCEPTED]
        self.stream.rows.append(append.row)

    async def index_one_step(self):
        stream = self.stream.id
        await self.stream.store._write(indexing.lock_of(stream), procedures.index_step(stream))

    async def prune(self):
        earliest = self.base.head.position if self.base else 1
        position = min(earliest + self.random.randrange(20), len(self.stream.rows))
        self.base, numbers = self.stream.describe_snapshot(position, 0), self.some_numbers(60)
        for store in self.stores:
            assert await store.publish_snapshot(self.stream.id, self.base)
            assert await store.delete_bodies(self.stream.id, self.base, numbers)
            assert await store.prune_log(self.stream.id, self.base)

    async def erase(self):
        numbers = self.some_numbers(5)
        for store in self.stores:
            await store.erase_content(self.stream.id, numbers)

    def some_numbers(self, most):
        first = self.random.randrange(len(self.ids) + 1)
        return [n for n in range(first, first + most) if self.random.random() < 0.9]

    async def compare(self):
        choice, numbers = self.random.choice, self.some_numbers(30)
        message_id, limit = choice([*self.ids, "none"]), choice((1, 3, 999))
        for name, *arguments in (
            ("find_messages", message_id, limit),
            ("find_messages", uuid_for(message_id, ""), limit),
            ("read_marked", choice(range(6)), choice(range(len(self.stream.rows))), limit),
            ("body_numbers", numbers[0], numbers[-1], limit),
            ("read_labels", numbers),
            ("read_bodies", numbers),
        ):
            real, model = [await getattr(s, name)(self.stream.id, *arguments) for s in self.stores]
            if name in ("read_labels", "read_bodies"):
                real.sort(key=lambda each: each.number)
            assert real == model, (name, arguments)


async def test_answers_are_complete_whatever_the_lag(empty_url, opened, monkeypatch):
    for name, value in (("ROWS_PER_STEP", 9), ("MESSAGES_PER_STEP", 50), ("_ENTRIES_PER_READ", 2)):
        monkeypatch.setattr(indexing, name, value)
    pair = Pair(await opened(empty_url), seed=1)
    await pair.append()
    for _ in range(200):
        changes = pair.append, pair.index_one_step, pair.prune, pair.erase
        await pair.random.choices(changes, (14, 3, 1, 1))[0]()
        await pair.compare()

    stream = pair.stream
    await stream.store.update_index(stream.id, len(stream.rows), len(pair.ids))
    await stream.write()
    base = await stream.snapshot(len(stream.rows))
    await stream.store.delete_bodies(stream.id, base, range(len(pair.ids) + 1))
    await stream.store.prune_log(stream.id, base)
    assert [await count(empty_url, table) for table in ("blobs", "ids", "marks")] == [0, 0, 0]


async def test_generated_ids_are_indexed_as_ranges(empty_url, opened):
    stream = Stream(await opened(empty_url))
    bodies = [BodyRow(number, 0, new_message_id(), b"") for number in range(1, 10_001)]
    await stream.write(bodies=bodies)
    await stream.store.update_index(stream.id, 1, 10_000)
    assert await sql(empty_url, PROGRESS) == [(1, 10_000)]
    assert await count(empty_url, "ids") < 50
    assert await stream.store.find_messages(stream.id, bodies[4_999].message_id, 9) == [5_000]


async def test_indexing_does_not_take_the_streams_lock(postgres_url, opened):
    stream = Stream(await opened(postgres_url))
    await stream.write(bodies=[BodyRow(1, 0, "id", b"")])
    async with stream.store.locked([stream.id]):
        await stream.store.update_index(stream.id, 1, 1)
    assert await sql(postgres_url, PROGRESS) == [(1, 1)]


async def test_nothing_is_written_when_nothing_is_left_to_index(postgres_url, opened):
    """Messages from level 1 are in no blob, so each new process asks for them to be indexed."""
    stream, version = Stream(await opened(postgres_url)), "SELECT xmin::text FROM qrt_indexed"
    await stream.write(bodies=[BodyRow(1, 0, "id", b"")])
    await stream.store.update_index(stream.id, 1, 1)
    before = await sql(postgres_url, version)
    await stream.store.update_index(stream.id, 0, 4_096)
    assert await sql(postgres_url, version) == before != []


async def test_an_erased_queue_keeps_no_index(empty_url, opened):
    stream = Stream(await opened(empty_url))
    await stream.change_catalog("create", "q")
    await stream.write(bodies=[BodyRow(1, 0, "id", b"")], marks=[0])
    await stream.store.update_index(stream.id, 2, 1)
    await stream.change_catalog("delete", "q")
    await stream.store.erase(stream.id)
    await stream.store.update_index(stream.id, 3, 1)
    for table in ("blobs", "ids", "marks", "indexed"):
        assert await count(empty_url, table) == 0


async def test_processes_that_each_make_one_commit_keep_up_the_index(sqlite_url, monkeypatch):
    monkeypatch.setattr(indexer, "EVERY_ROWS", 4)
    async with qr.connect(sqlite_url) as client:
        await client.create_queue(qr.QueueDefinition("q"))
    for _ in range(8):
        async with qr.connect(sqlite_url) as client:
            await client.queue("q").send("x")
    assert await sql(sqlite_url, PROGRESS) == [(8, 7)]


async def test_the_next_process_indexes_what_an_earlier_one_left(sqlite_url, monkeypatch):
    async with qr.connect(sqlite_url) as client:
        await client.create_queue(qr.QueueDefinition("q"))
        await client.queue("q").send_batch([qr.Message("x") for _ in range(5)])
    assert await sql(sqlite_url, PROGRESS) == []
    monkeypatch.setattr(indexer, "EVERY_MESSAGES", 4)
    async with qr.connect(sqlite_url) as client:
        await client.queue("q").peek()
    assert await sql(sqlite_url, PROGRESS) == [(2, 5)]
