"""Databases that released versions wrote. Never regenerate them: migrate until they open."""

import gzip
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from uuid import UUID

import pytest

import queue_runtime as qr
from queue_runtime._client.connect import open_client
from queue_runtime._model.clock import ManualClock
from queue_runtime_broker.engine.persistence.verify import verify_store
from queue_runtime_broker.store.opening import open_store, upgrade_database

FIXTURES = Path(__file__).parent / "fixtures"
WRITTEN_AT = 1_790_000_000
PROPERTIES = {
    "text": "é",
    "int": 2**62,
    "float": 0.5,
    "bool": True,
    "bytes": b"\xff",
    "none": None,
    "uuid": UUID(int=7),
    "time": datetime(2026, 1, 2, tzinfo=UTC),
}


@pytest.fixture(params=["sqlite", "postgresql"])
def load(request, tmp_path):
    """Gives the URL of an upgraded copy of that version's database."""

    async def load(version):
        folder = FIXTURES / version
        if request.param == "sqlite":
            file = tmp_path / "queues.db"
            file.write_bytes(gzip.decompress((folder / "broker.sqlite.gz").read_bytes()))
            url = f"sqlite:///{file}"
        else:
            server = request.getfixturevalue("postgres_server")
            url = server.create_database()
            dump = gzip.decompress((folder / "broker.postgresql.sql.gz").read_bytes()).decode()
            server.run("psql", "-Xq", "-v", "ON_ERROR_STOP=1", url, input=dump)
        await upgrade_database(url)
        return url

    return load


@pytest.fixture
async def url(load):
    return await load("v1")


async def test_version_1_verifies_from_its_first_row_through_its_snapshots(url):
    store = await open_store(url, ManualClock(WRITTEN_AT + 2))
    try:
        reports = [(r.queue, r.snapshots, r.faults) async for r in verify_store(store)]
    finally:
        await store.close()
    assert reports == [("jobs", 1, []), ("orders", 1, [])]


async def test_version_1_opens_whole(url):
    clock = ManualClock(WRITTEN_AT + 2)
    client = await open_client(url, clock=clock)
    try:
        assert await client.list_queues() == [
            qr.QueueDefinition("jobs", ttl=3600, max_delivery_count=3),
            qr.QueueDefinition("orders", sessions=True, duplicate_window=600),
        ]
        orders, jobs = client.queue("orders"), client.queue("jobs")
        assert (await orders.send(qr.Message("x", message_id="done", session_id="s"))).duplicate
        assert (await orders.history("done"))[0].type == "sent"
        async with await orders.accept_session() as session:
            assert await session.get_state() == b"\x00state"
            assert [m.text for m in await session.receive(9)] == ["first", "second", "third"]

        assert await jobs.stats() == qr.QueueStats(1, 1, 1, 1, 1, 0)
        (dead,) = await jobs.dead_letters.peek()
        assert (dead.dead_letter_reason, dead.dead_letter_description) == ("Poison", "cannot parse")
        assert [m.text for m in await jobs.receive_deferred([2])] == ["deferred"]
        clock.advance(100)
        locked, typed, scheduled = await jobs.receive(9)
        assert (locked.delivery_count, scheduled.text) == (2, "scheduled")
        assert (typed.body, typed.correlation_id, typed.subject) == (b"\xff\x00", "c", "s")
        assert typed.properties == PROPERTIES
    finally:
        await client.close()


# Version 2 is the database of version 1, upgraded and then added to, so it holds both formats.


async def test_version_2_verifies(load):
    store = await open_store(await load("v2"), ManualClock(WRITTEN_AT + 2))
    try:
        reports = [report async for report in verify_store(store)]
    finally:
        await store.close()
    assert len(reports) == 10
    assert all(report.snapshots and not report.faults for report in reports)


async def test_version_2_opens_whole(load):
    clock = ManualClock(WRITTEN_AT + 2)
    async with await open_client(await load("v2"), clock=clock) as client:
        await check_runs_and_blobs(client)
        await check_index(client.queue("plain"))
        await check_topic(client.topic("events"), clock)

        texts = [message.text for message in await client.queue("orders").peek(9)]
        assert texts == ["first", "second", "third", "at level 2"]
        halting = client.queue("halting")
        assert await halting.accept_session() is None
        assert [message.text for message in await halting.peek(9)] == ["behind"]
        invoices = client.queue("invoices")
        assert [message.text for message in await invoices.receive()] == ["by transaction"]
        assert [message.text for message in await invoices.receive(wait=60)] == ["by outbox"]


async def check_runs_and_blobs(client):
    plain = client.queue("plain")
    held = await plain.peek(1000)
    assert [int(message.text) for message in held] == [*range(6, 20), *range(21, 302)]
    assert [message.state for message in held[:6]] == ["locked"] * 5 + ["active"]
    (dead,) = await plain.dead_letters.peek()
    assert (dead.message_id, dead.dead_letter_description) == ("plain-004", "cannot parse")
    # This message's body is the receipt of the last one that a batch locked.
    (receipt,) = await client.queue("receipts").peek()
    await plain.complete(replace(held[4], receipt=receipt.text))
    assert [message.text for message in await client.queue("pruned").receive_deferred([5])] == ["5"]


async def check_index(plain):
    for message_id, types in (
        ("plain-001", ["sent", "delivered", "completed"]),
        ("plain-005", ["sent", "delivered", "completed", "transaction"]),
        ("plain-020", ["sent", "erased"]),
        ("plain-301", ["sent"]),
    ):
        assert [event.type for event in await plain.history(message_id)] == types


async def check_topic(events, clock):
    clock.advance(50)
    large = bytes(range(256)) * 12
    assert [m.body for m in await events.subscription("billing").receive(9)] == [large]
    assert [m.body for m in await events.subscription("audit").receive(9)] == [large, b"later"]
