"""`context.send` and `context.client` on the broker. The contract suite covers the clouds."""

import asyncio

import pytest

import queue_runtime as qr
from queue_runtime._client.client import connection_of
from tests.support.client_faults import Faults, eventually
from tests.support.workers import drained, new_queue, working


@pytest.fixture
async def client():
    async with qr.connect("memory://", prefix="app-", retry=False) as client:
        yield client


async def pipeline(client, sessions=False, **target_settings):
    source = await new_queue(client, "in", sessions=sessions, max_delivery_count=2)
    await source.send(qr.Message("a", message_id="a", session_id="s"))
    return source, await new_queue(client, "out", **target_settings)


async def forward(message, context):
    context.send("out", message.body)


def logged(caplog, event):
    return [record for record in caplog.records if getattr(record, "event", "") == event]


both_loops = pytest.mark.parametrize("sessions", [False, True])


@both_loops
async def test_a_lost_reply_sends_once(client, sessions, caplog):
    source, target = await pipeline(client, sessions)
    faults = Faults(client)
    faults.fail("transact", qr.OutcomeUnknown("cut"), after_effect=True)
    async with working(source, forward):
        await drained(source)
    assert (len(await target.peek(9)), len(faults.calls["transact"])) == (1, 2)
    assert not logged(caplog, "lock_lost")


@both_loops
async def test_a_full_destination_is_waited_for_without_using_a_delivery(client, sessions, caplog):
    source, target = await pipeline(client, sessions, max_messages=1)
    await target.send("in the way")
    async with working(source, forward):
        await eventually(lambda: logged(caplog, "commit_waiting"))
        await target.purge()
        await drained(source)
    assert [m.text for m in await target.peek(9)] == ["a"]
    assert [e.type for e in await source.history("a")].count("delivered") == 1


@both_loops
async def test_stopping_at_a_full_destination_releases_the_message(client, sessions, caplog):
    source, target = await pipeline(client, sessions, max_messages=1)
    await target.send("in the way")
    async with working(source, forward):
        await eventually(lambda: logged(caplog, "commit_waiting"))
    assert [(m.state, m.delivery_count) for m in await source.peek()] == [("active", 0)]


@both_loops
async def test_a_missing_destination_fails_the_delivery(client, sessions, caplog):
    source, _ = await pipeline(client, sessions)
    await client.delete_queue("out")
    async with working(source, forward, backoff=0):
        await drained(source)
    assert len(await source.dead_letters.peek()) == 1
    assert "app-out" in logged(caplog, "commit_failed")[0].getMessage()


async def test_a_lost_lock_sends_nothing(client, caplog):
    source, target = await pipeline(client)

    async def handle(message, context):
        context.send(target, "never")
        await source.purge()

    async with working(source, handle):
        await eventually(lambda: logged(caplog, "lock_lost"))
    assert await target.peek() == []


@both_loops
async def test_a_database_at_level_1_stops_the_worker_and_keeps_the_message(
    client, sessions, monkeypatch
):
    source, target = await pipeline(client, sessions)
    store = connection_of(client).retrying.inner.engine.store
    monkeypatch.setattr(store, "format_level", 1)
    monkeypatch.setattr(store, "_read_level", lambda: 1)
    with pytest.raises(qr.Unsupported, match="qrt db upgrade"):
        await asyncio.wait_for(qr.Worker(source, forward).run(), 60)
    assert [(m.state, m.delivery_count) for m in await source.peek()] == [("active", 0)]
    assert await target.peek() == []


async def test_state_set_with_the_completion_is_dropped_if_the_handler_fails(client):
    source, _ = await pipeline(client, sessions=True)
    seen = []

    async def handle(message, context):
        await context.set_state(str(int(await context.get_state() or 0) + 1), with_completion=True)
        seen.append(await context.get_state())
        assert message.delivery_count > 1

    async with working(source, handle, backoff=0):
        await drained(source)
    async with await source.accept_session("s") as session:
        assert (seen, await session.get_state()) == ([b"1", b"1"], b"1")


async def test_a_plain_handler_gets_a_sync_client_on_an_async_worker(client):
    source, target = await pipeline(client)

    def handle(message, context):
        context.client.queue("out").send("now")
        context.send(context.client.queue("out"), "with the completion")

    async with working(source, handle):
        await drained(source)
    assert [m.text for m in await target.peek(9)] == ["now", "with the completion"]


async def test_a_send_after_the_handler_has_ended_is_refused(client):
    source, _ = await pipeline(client)
    contexts = []
    async with working(source, lambda message, context: contexts.append(context)):
        await drained(source)
    with pytest.raises(qr.InvalidArgument, match="has ended"):
        contexts[0].send("out", "late")
