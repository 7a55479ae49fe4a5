"""What erasure leaves in real databases, and how it follows copies."""

import asyncio
import random
import sqlite3
import subprocess
from contextlib import closing

import pytest
from msgspec.structs import replace

import queue_runtime as qr
from queue_runtime._client.connect import open_client
from queue_runtime_broker.core.filters.rules import Rule, SqlAction, SqlFilter
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.background.history_limits import Limits
from queue_runtime_broker.store import common
from queue_runtime_broker.store.memory import MemoryStore
from queue_runtime_broker.store.sqlite import space
from tests.broker.engine.helpers import faults, settle_down
from tests.broker.history.conftest import _open_broker
from tests.support.client_faults import eventually
from tests.support.outbox import qrt_send
from tests.support.stores import sql

SECRET = "ann-secret"
SAMPLED = f"""
    SELECT tablename, attname FROM pg_stats
    WHERE concat(most_common_vals, histogram_bounds) ~ '{SECRET}|{SECRET.encode().hex()}'
"""


def of(session, body="", **fields):
    mark = SECRET if session == "ann" else f"{session}-kept"
    return qr.Message(mark + body + mark, session_id=session, properties={"p": mark}, **fields)


def in_files(folder):
    """Another process reads them, since closing a file here would drop SQLite's locks."""
    found = subprocess.run(["grep", "-rlaF", SECRET, folder], capture_output=True, text=True)
    return found.stdout.split()


async def stored(url):
    if url.startswith("sqlite"):
        return in_files(url.removeprefix("sqlite:///").rpartition("/")[0])
    tables = ("messages", "data"), ("blobs", "data"), ("log", "events")
    tables += ("outbox", "body"), ("outbox_refused", "body")
    query = f"SELECT 1 FROM qrt_{{}} WHERE position('{SECRET}'::bytea in {{}}) > 0"
    found = [table for table, column in tables if await sql(url, query.format(table, column))]
    return found + await sql(url, SAMPLED)


@pytest.mark.parametrize("database", ["sqlite", "postgresql"], indirect=True)
async def test_nothing_of_a_session_is_left_in_the_database(database):
    broker = await _open_broker(database)
    client, other = broker.client, await open_client(database, clock=broker.clock)
    async with client, other:
        await client.create_topic(qr.TopicDefinition("orders"))
        for name in ("billing", "audit"):
            await client.create_subscription("orders", qr.QueueDefinition(name, sessions=True))
        sizes = [random.Random(n).choice((10, 700, 1_900, 9_000)) for n in range(120)]
        messages = [of(("ann", "bob")[n % 2], "." * size) for n, size in enumerate(sizes)]
        await other.topic("orders").send_batch([*messages, of("ann", delay=10**6)])
        billing = client.topic("orders").subscription("billing")
        for earlier in (True, False):
            async with await billing.accept_session("ann") as session:
                done, dead, failed = await session.receive(3)
                await session.complete(done)
                await session.dead_letter(dead, "Declined", SECRET)
                await session.abandon(failed, reason=SECRET)
                for _ in range(2):
                    await session.set_state(SECRET * 500)
            if earlier:
                await broker.engine.maintain(Limits(0, 0))
                assert (await billing.log()).events[0].type == "pruned"
        assert await stored(database)
        await sql(database, "ANALYZE")

        # The topic's scheduled message, and all the copies but the one that was pruned.
        assert await billing.erase(session_id="ann") == 1 + 59 + 60
        assert await stored(database) == []
        assert await faults(broker.engine) == []
        async with await other.topic("orders").subscription("audit").accept_session() as session:
            assert [m.body for m in await session.receive(99)] == [m.body for m in messages[1::2]]


@pytest.mark.parametrize("database", ["sqlite", "postgresql"], indirect=True)
async def test_waiting_and_refused_rows_of_the_outbox_go_too(database):
    async with qr.connect(database) as client:
        await client.create_queue(qr.QueueDefinition("orders", max_messages=1, max_bytes=100))
        await qrt_send(database, "orders", SECRET * 20, session_id="ann")
        await client.queue("orders").send("fills the queue")
        for body, session in ((SECRET, "ann"), ("kept", "bob")):
            await qrt_send(database, "orders", body, session_id=session)

        async def one_is_refused():
            return await sql(database, "SELECT id FROM qrt_outbox_refused")

        await eventually(one_is_refused)
        await sql(database, "ANALYZE")

        assert await client.queue("orders").erase(session_id="ann") == 2
        assert await stored(database) == []
        assert await sql(database, "SELECT session_id FROM qrt_outbox") == [("bob",)]
        last = (await client.queue("orders").log()).events[-1]
        assert (last.type, last.details) == ("erased", {"outbox_rows": 2})


@pytest.mark.parametrize("obstacle", ["long read", "free disk"])
async def test_it_fails_if_the_bytes_must_stay_and_a_repeat_finishes(
    obstacle, tmp_path, monkeypatch
):
    async with qr.connect(f"sqlite:///{tmp_path}/q.db", retry=False) as client:
        await client.create_queue(qr.QueueDefinition("orders"))
        await client.queue("orders").send(of("ann"))
        with closing(sqlite3.connect(tmp_path / "q.db")) as reader, monkeypatch.context() as patch:
            if obstacle == "long read":
                patch.setattr(common, "LOCK_WAIT_SECONDS", 0.1)
                reader.execute("BEGIN").execute("SELECT count(*) FROM qrt_log").fetchall()
            else:
                patch.setattr(space, "BYTES_IN_USE", f"SELECT {2**60}")
            with pytest.raises(qr.Throttled, match=f"bytes may still be in the file.*{obstacle}"):
                await client.queue("orders").erase(session_id="ann")
        assert in_files(tmp_path)
        await client.queue("orders").erase(session_id="ann")
        assert in_files(tmp_path) == []


def in_memory(broker):
    streams = broker.engine.store.database.streams.values()
    rows = (row for stream in streams for rows in stream.bodies.values() for row in rows)
    cached = broker.engine._runtime.bodies._cache.values()
    return sum(SECRET.encode() in data for data in (*(row.data for row in rows), *cached))


async def forwarding(broker, **targets):
    for source, target in targets.items():
        await broker.engine.create_queue(source, Settings(forward_to=target))
    return [broker.client.queue(name) for name in targets]


@pytest.mark.parametrize("named", ["first", "last"])
async def test_forwarded_copies_are_followed_both_ways_whatever_the_settings_are_now(broker, named):
    last, _, first = await forwarding(broker, last=None, middle="last", first="middle")
    await first.send_batch([of("ann"), of("bob")])
    await settle_down()
    for name in ("first", "middle"):
        await broker.engine.update_queue(name, lambda old: replace(old, forward_to=None))
    assert await broker.client.queue(named).erase(session_id="ann") == 3
    assert in_memory(broker) == 0
    assert [message.session_id for message in await last.peek(9)] == ["bob"]


async def test_an_equal_id_from_an_unrelated_queue_stays(broker):
    shared, orders, invoices = await forwarding(
        broker, shared=None, orders="shared", invoices="shared"
    )
    await orders.send(of("ann", message_id="42"))
    await invoices.send(qr.Message("an invoice", message_id="42"))
    await settle_down()
    assert await orders.erase(message_id="42") == 2
    assert [message.text for message in await shared.peek(9)] == ["an invoice"]


async def test_a_copy_is_found_though_a_rule_changed_its_id(broker):
    await forwarding(broker, last=None)
    await broker.engine.topics.create("topic:t", Settings())
    rule = Rule("r", filter=SqlFilter("1 = 1"), action=SqlAction("SET sys.MessageId = 'new'"))
    await broker.engine.topics.subscribe("topic:t", "s", Settings(forward_to="last"), [rule])
    await broker.client.topic("t").send_batch([of("ann", message_id="old"), of("bob")])
    await settle_down()
    assert await broker.provider.erase("topic:t", "old", None) == 3
    assert in_memory(broker) == 0
    assert len(await broker.client.queue("last").peek(9)) == 1


@pytest.mark.parametrize("steps", [0, 1])
async def test_an_erasure_that_is_cut_off_leaves_a_sound_queue_and_can_be_repeated(
    broker, monkeypatch, steps
):
    last, first = await forwarding(broker, last=None, first="last")
    await first.send_batch([of("ann", message_id="x")] * 600)
    await first.send_batch([of("ann", message_id="x")] * 600)
    while (await last.stats()).active < 1_200:
        await asyncio.sleep(0)
    erase, allowed = MemoryStore.erase_content, iter(range(steps))

    async def cut_off(*arguments):
        if next(allowed, None) is None:
            raise qr.ConnectionFailed("injected")
        await erase(*arguments)

    with monkeypatch.context() as patch, pytest.raises(qr.ConnectionFailed):
        patch.setattr(MemoryStore, "erase_content", cut_off)
        await first.erase(message_id="x")
    assert await last.peek() == []
    assert await faults(broker.engine) == []
    assert await first.erase(message_id="x") == 1_200 * (2 - steps)
    assert in_memory(broker) == 0


async def test_a_message_whose_body_is_lost_is_erased_with_its_session(broker):
    queue = await broker.queue(sessions=True)
    await queue.send(of("ann"))
    stream = (await broker.engine.find_queue(queue.name)).stream
    broker.engine.store.database.streams[stream].drop_body(1)
    assert await queue.erase(session_id="ann") == 1
    assert (await queue.stats()).active == 0


async def test_a_level_1_database_refuses_erasing_and_halting(broker):
    queue = await broker.queue(sessions=True)
    broker.engine.store.format_level = broker.engine.store.database.format_level = 1
    with pytest.raises(qr.Unsupported, match="qrt db upgrade"):
        await queue.erase(session_id="ann")
    with pytest.raises(qr.Unsupported, match="qrt db upgrade"):
        await broker.client.change_queue(queue.name, halt_sessions=True)
