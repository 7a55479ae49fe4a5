"""Damage done with SQL to real databases, as a client and `verify` meet it."""

import pytest

import queue_runtime as qr
from queue_runtime_broker.engine.engine import Engine, EngineOptions
from queue_runtime_broker.engine.persistence.verify import verify_store
from queue_runtime_broker.store.opening import open_store
from tests.broker.engine.helpers import make, sending
from tests.support.stores import sql

HURT = "stream = (SELECT stream FROM qrt_queues WHERE name = 'hurt')"


@pytest.fixture(params=["sqlite", "postgresql"])
async def url(request, tmp_path):
    """Two queues, each with a snapshot after a, b and c, and then rows 3 and 4 for d and e."""
    url = f"sqlite:///{tmp_path}/queues.db"
    if request.param == "postgresql":
        url = request.getfixturevalue("postgres_url")
    engine = Engine(await open_store(url), EngineOptions(snapshot_steps=20))
    for name in ("hurt", "sound"):
        await (await make(engine, name)).run(sending(*"abc"))
    await engine.close()
    async with qr.connect(url) as client:
        for name in ("hurt", "sound"):
            for body in "de":
                await client.queue(name).send(qr.Message(body))
    assert await sql(url, f"SELECT position FROM qrt_snapshots WHERE {HURT}") == [(2,)]
    return url


async def faults(url):
    store = await open_store(url)
    try:
        return {
            report.queue: report.faults async for report in verify_store(store) if report.faults
        }
    finally:
        await store.close()


async def received(client, name):
    return "".join(message.text for message in await client.queue(name).receive(10))


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        ("UPDATE qrt_log SET time = time + 1", "log row 3 .* fails its checksum"),
        (
            "UPDATE qrt_log SET events = (SELECT events FROM qrt_log WHERE position = 4 LIMIT 1)",
            "log row 3 .* fails its checksum",
        ),
        ("DELETE FROM qrt_log", "log row 3 .* is missing"),
    ],
    ids=["time", "events", "missing"],
)
async def test_a_damaged_log_row_stops_only_its_queue(url, damage, named):
    await sql(url, f"{damage} WHERE {HURT} AND position = 3")
    async with qr.connect(url) as client:
        with pytest.raises(qr.DataDamaged, match=f"'hurt'.*{named}"):
            await received(client, "hurt")
        with pytest.raises(qr.DataDamaged):
            await client.queue("hurt").send(qr.Message("f"))
        assert await received(client, "sound") == "abcde"
    found = await faults(url)
    assert list(found) == ["hurt"]
    assert "log row 3" in found["hurt"][0]


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE qrt_blobs SET data = substr(data, 1, length(data) - 1)",
        "UPDATE qrt_blobs SET data = (SELECT data FROM qrt_blobs WHERE last = 5 LIMIT 1)",
        "UPDATE qrt_blobs SET ends = ids, ids = data, data = ends",
        "DELETE FROM qrt_blobs",
    ],
    ids=["cut short", "another's", "mixed up", "missing"],
)
async def test_a_damaged_body_is_set_aside_and_never_served(url, damage):
    await sql(url, f"{damage} WHERE {HURT} AND last = 4")
    assert await faults(url) == {"hurt": ["the body of message 4 is damaged or missing"]}
    async with qr.connect(url) as client:
        assert await received(client, "hurt") == "abce"
        assert await received(client, "sound") == "abcde"
        dead_letters = client.queue("hurt").dead_letters
        (listed,) = await dead_letters.peek(10)
        assert (listed.sequence_number, listed.body) == (4, b"")
        assert listed.dead_letter_reason == "BodyDamaged"
        with pytest.raises(qr.DataDamaged, match="body of message 4 in queue 'hurt'"):
            await dead_letters.receive()


async def test_a_damaged_body_does_not_affect_the_others_in_its_blob(url):
    ((data,),) = await sql(url, f"SELECT data FROM qrt_blobs WHERE {HURT} AND last = 3")
    damaged = bytearray(data)
    damaged[len(data) // 2] ^= 1
    value = f"x'{damaged.hex()}'" if url.startswith("sqlite") else f"'\\x{damaged.hex()}'"
    await sql(url, f"UPDATE qrt_blobs SET data = {value} WHERE {HURT} AND last = 3")
    assert await faults(url) == {"hurt": ["the body of message 2 is damaged or missing"]}
    async with qr.connect(url) as client:
        assert await received(client, "hurt") == "acde"


SNAPSHOT_DAMAGE = [
    "UPDATE qrt_slices SET data = substr(data, 1, length(data) - 1)",
    "DELETE FROM qrt_slices",
    "UPDATE qrt_snapshots SET time = time + 1",
]


@pytest.mark.parametrize("damage", SNAPSHOT_DAMAGE, ids=["cut short", "missing", "time"])
async def test_a_damaged_snapshot_is_rebuilt_from_the_log(url, damage):
    await sql(url, f"{damage} WHERE {HURT}")
    assert "the snapshot of stream" in (await faults(url))["hurt"][0]
    async with qr.connect(url) as client:
        assert await received(client, "hurt") == "abcde"
    assert await faults(url) == {}
    assert await sql(url, f"SELECT count(*) FROM qrt_snapshots WHERE {HURT}") == [(1,)]


async def test_a_damaged_snapshot_beyond_the_logs_reach_stops_only_its_queue(url):
    await sql(url, f"{SNAPSHOT_DAMAGE[0]} WHERE {HURT}")
    await sql(url, f"DELETE FROM qrt_log WHERE {HURT} AND position = 1")
    async with qr.connect(url) as client:
        with pytest.raises(qr.DataDamaged, match=r"'hurt'.*damaged slice.*does not reach back"):
            await received(client, "hurt")
        assert await received(client, "sound") == "abcde"


@pytest.mark.parametrize("which", ["position = 3", "position > 0"])
async def test_a_queue_that_damage_has_stopped_can_be_deleted_and_made_again(url, which):
    await sql(url, f"DELETE FROM qrt_log WHERE {HURT} AND {which}")
    async with qr.connect(url) as client:
        with pytest.raises(qr.DataDamaged):
            await received(client, "hurt")
        await client.delete_queue("hurt")
        await client.create_queue(qr.QueueDefinition("hurt"))
        await client.queue("hurt").send("f")
        assert await received(client, "hurt") == "f"
    assert await faults(url) == {}


@pytest.mark.parametrize("way_out", ["delete_rule", "delete_subscription"])
async def test_a_damaged_subscription_stops_publishes_until_it_is_taken_out(url, way_out):
    async with qr.connect(url) as client:
        await client.create_topic(qr.TopicDefinition("events"))
        for name in ("audit", "billing"):
            await client.create_subscription("events", qr.QueueDefinition(name))
        await client.topic("events").send("a")
    billing = HURT.replace("hurt", "events/subscriptions/billing")
    await sql(url, f"UPDATE qrt_log SET time = time + 1 WHERE {billing}")
    async with qr.connect(url) as client:
        with pytest.raises(qr.DataDamaged, match="events/subscriptions/billing"):
            await client.topic("events").send("b")
        if way_out == "delete_rule":
            await client.delete_rule("events", "billing", "$Default")
        else:
            await client.delete_subscription("events", "billing")
        await client.topic("events").send("c")
        assert await received(client, "events/subscriptions/audit") == "ac"
