"""Copies of a message that share a `payload_id` store their payload once."""

import asyncio
import os
import secrets

import pytest
from msgspec.structs import replace

from queue_runtime._model.arguments import Action
from queue_runtime.errors import OutcomeUnknown, QueueFull
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.engine.content import Content, encode_content
from queue_runtime_broker.store.opening import open_store
from tests.broker.engine.helpers import faults, make, sending, settling
from tests.support.stores import sql

BODY = os.urandom(65_536)


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/queues.db"
    return request.getfixturevalue("postgres_url")


@pytest.fixture
async def stored(url, start, clock):
    """An engine on a real database, which has to read every body from it."""
    return await start(await open_store(url, clock), body_cache_bytes=0)


def shared(body=BODY):
    return replace(encode_content(Content(body, "id")), payload_id=secrets.randbits(62) + 1)


async def fan_out(engine, names, *messages):
    steps = [cmd.Step(name, cmd.Send(list(messages))) for name in names]
    await engine.transact(cmd.Transaction(steps))


async def peeked(queue):
    return [delivery.content.body for delivery in await queue.peek(cmd.Peek(100))]


async def count_shared(url):
    return (await sql(url, "SELECT count(*) FROM qrt_blobs WHERE stream = 0"))[0][0]


async def size_of(url):
    if url.startswith("sqlite"):
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    else:
        query = """
            SELECT sum(pg_total_relation_size(oid)) FROM pg_class
            WHERE relkind = 'r' AND relname LIKE 'qrt%'
        """
    return int((await sql(url, query))[0][0])


async def test_ten_copies_take_little_more_room_than_one(url, stored):
    queues = [await make(stored, name) for name in "abcdefghij"]
    growth = []
    for names in ("a", "abcdefghij"):
        before = await size_of(url)
        for _ in range(20):
            await fan_out(stored, names, shared(os.urandom(65_536)))
        growth.append(await size_of(url) - before)
    assert 20 * 65_536 < growth[1] <= 1.3 * growth[0]
    assert await peeked(queues[9]) == (await peeked(queues[0]))[20:]


async def test_a_payload_goes_when_its_last_copy_is_pruned(url, stored, clock):
    queues = [await make(stored, name) for name in "ab"]
    await fan_out(stored, "ab", shared())
    for queue, left in zip(queues, [1, 0], strict=True):
        (delivery,) = await queue.receive(cmd.Receive())
        assert delivery.content.body == BODY
        await queue.run(settling([delivery]))
        clock.advance(25 * 3600)
        assert await stored.maintain() == {}
        assert await count_shared(url) == left
    assert await sql(url, "SELECT * FROM qrt_shared") == []


async def test_a_payload_goes_when_its_last_queue_is_deleted(url, stored):
    _, last = [await make(stored, name) for name in "ab"]
    await fan_out(stored, "ab", shared())
    await stored.delete_queue("a")
    await stored.maintain()
    assert await peeked(last) == [BODY]
    await stored.delete_queue("b")
    await stored.maintain()
    assert await count_shared(url) == 0


async def test_a_payload_id_may_come_again_in_a_later_commit(url, stored):
    _, queue = [await make(stored, name) for name in "ab"]
    message = shared()
    for _ in range(2):
        await fan_out(stored, "ab", message)
    assert (await peeked(queue), await count_shared(url)) == ([BODY, BODY], 2)


@pytest.mark.parametrize(
    ("damage", "damaged"),
    [
        ("UPDATE qrt_blobs SET data = substr(data, 2) WHERE stream = 0", 2),
        ("DELETE FROM qrt_blobs WHERE stream = 0", 2),
        ("UPDATE qrt_blobs SET shares = substr(shares, 2) WHERE stream = {0}", 1),
        ("UPDATE qrt_blobs SET shares = NULL WHERE stream = {0}", 1),
        (
            "UPDATE qrt_blobs SET data = (SELECT data FROM qrt_blobs WHERE stream = {0}) "
            "WHERE stream <> 0",
            1,
        ),
    ],
)
async def test_verify_finds_damage(start, clock, tmp_path, damage, damaged):
    url = f"sqlite:///{tmp_path}/queues.db"
    engine = await start(await open_store(url, clock))
    queue, _ = [await make(engine, name) for name in "ab"]
    await fan_out(engine, "ab", shared())
    assert await faults(engine) == []
    await sql(url, damage.format(await queue.stream_id()))
    assert await faults(engine) == ["the body of message 1 is damaged or missing"] * damaged


async def test_copies_that_are_left_out_do_not_affect_the_others(start, engine):
    await make(engine, "a", duplicate_window_ms=60_000)
    await make(engine, "b")
    await make(engine, "c")
    await (await make(engine, "full", max_messages=1)).run(sending("x"))
    await fan_out(engine, "a", shared(b"first"))
    refused, _ = await asyncio.gather(
        fan_out(engine, ["b", "c", "full"], shared(b"refused")),
        fan_out(engine, "abc", shared()),
        return_exceptions=True,
    )
    assert isinstance(refused, QueueFull)
    other = await start()
    assert [await peeked(other.queue(name)) for name in "abc"] == [[b"first"], [BODY], [BODY]]


async def test_a_different_payload_under_one_payload_id_is_kept(engine):
    queue = await make(engine)
    message = shared()
    await fan_out(
        engine, "q", message, message, replace(shared(b"x"), payload_id=message.payload_id)
    )
    assert await peeked(queue) == [BODY, BODY, b"x"]


@pytest.mark.parametrize("landed", [False, True])
async def test_a_doubtful_commit_stores_one_payload(url, stored, monkeypatch, landed):
    queues = [await make(stored, name) for name in "ab"]
    await fan_out(stored, "ab", encode_content(Content(b"loads both", "first")))
    append, doubted = stored.store.append, []

    async def doubtful(appends):
        if not any(body.shared for each in appends for body in each.bodies):
            return await append(appends)
        doubted.append(await append(appends) if landed else None)
        raise OutcomeUnknown("the connection broke")

    monkeypatch.setattr(stored.store, "append", doubtful)
    await fan_out(stored, "ab", shared())
    assert [(await peeked(queue))[1:] for queue in queues] == [[BODY], [BODY]]
    assert (len(doubted), await count_shared(url)) == (1, 1)


async def test_a_level_1_database_keeps_each_copy_in_its_row(start, database):
    database.format_level = 1
    queue = await make(await start())
    await queue.run(cmd.Send([shared()] * 2))
    assert await peeked(queue) == [BODY, BODY]
    rows = [row for (row,) in database.streams[await queue.stream_id()].bodies.values()]
    assert [row.shared for row in rows] == [None, None]


async def test_the_cache_counts_a_shared_payload_once(start, database):
    engine = await start(body_cache_bytes=100_000)
    queues = [await make(engine, name) for name in "abcde"]
    for _ in range(3):
        await fan_out(engine, "abcde", shared())
        for stream in database.streams.values():
            stream.bodies.clear()
        for queue in queues:
            assert (await queue.receive(cmd.Receive()))[0].content.body == BODY


async def test_pending_bytes_count_a_shared_payload_once(start):
    engine = await start(max_pending_bytes=200_000)
    queues = [await make(engine, name) for name in "abcde"]
    await asyncio.gather(*(fan_out(engine, "abcde", shared()) for _ in range(2)))
    assert await peeked(queues[0]) == [BODY, BODY]


async def test_pruning_leaves_only_the_live_messages_of_a_topics_blobs(url, stored, clock):
    queues = [await make(stored, name) for name in "ab"]
    await fan_out(stored, "ab", *[shared(bytes([n]) * 3_000) for n in range(10)])
    for kept, queue in enumerate(queues, 4):
        deliveries = await queue.receive(cmd.Receive(10))
        await queue.run(settling([deliveries.pop(kept)], Action.DEFER))
        await queue.run(settling(deliveries))
    clock.advance(25 * 3600)
    assert await stored.maintain() == {}
    assert await sql(url, "SELECT copies FROM qrt_shared") == [(1,), (1,)]
    assert [await peeked(queue) for queue in queues] == [[b"\4" * 3_000], [b"\5" * 3_000]]
