"""Databases that released versions wrote. Never regenerate them: migrate until they open."""

import gzip
from datetime import UTC, datetime
from pathlib import Path
from uuid import UUID

import pytest

import queue_runtime as qr
from queue_runtime._client.connect import open_client
from queue_runtime._model.clock import ManualClock
from queue_runtime_broker.engine.persistence.verify import verify_store
from queue_runtime_broker.store.opening import open_store, upgrade_database

FIXTURES = Path(__file__).parent / "fixtures" / "v1"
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
async def url(request, tmp_path):
    if request.param == "sqlite":
        file = tmp_path / "queues.db"
        file.write_bytes(gzip.decompress((FIXTURES / "broker.sqlite.gz").read_bytes()))
        url = f"sqlite:///{file}"
    else:
        server = request.getfixturevalue("postgres_server")
        url = server.create_database()
        dump = gzip.decompress((FIXTURES / "broker.postgresql.sql.gz").read_bytes()).decode()
        server.run("psql", "-Xq", "-v", "ON_ERROR_STOP=1", url, input=dump)
    await upgrade_database(url)
    return url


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
