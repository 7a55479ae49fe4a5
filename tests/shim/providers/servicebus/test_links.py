"""The SDK's traps: sharing links, leftover credit, settlement, and the local clock."""

import asyncio
import contextlib
import re
import threading
from dataclasses import replace
from pathlib import Path

import pytest

import queue_runtime as qr
from queue_runtime._model.clock import ManualClock
from queue_runtime._providers.servicebus import entity_connection, limits, links, receiver_link
from queue_runtime._providers.servicebus.entity_connection import EntityConnection
from queue_runtime_broker.frontends.servicebus.receiving import ConsumerLink
from tests.contract.rig import in_session, texts
from tests.support.server import ServerThread
from tests.support.servicebus_frontend import connection_string


async def test_many_tasks_are_served_by_a_bounded_pool_from_the_first_call(bus, monkeypatch):
    monkeypatch.setattr(limits, "POOLED_LINKS", 4)
    proxy = await bus.proxy()
    queue = await bus.seen_by(await bus.queue(), through=proxy)
    before = proxy.connections

    async def consume():
        messages = await bus.take(queue, 20)
        await queue.complete_batch(messages)
        return texts(messages)

    bodies = [f"{n:04}" for n in range(400)]
    consumers = asyncio.gather(*(consume() for _ in range(20)))
    await asyncio.gather(*map(queue.send, bodies))
    assert sorted(text for some in await consumers for text in some) == bodies
    assert 2 < proxy.connections - before <= 2 * 4


async def test_a_long_poll_holds_up_no_other_call(bus):
    queue = await bus.queue("a")
    message = await bus.one(queue)
    waiting = asyncio.create_task(queue.receive(wait=3000))
    await asyncio.sleep(0)
    assert await queue.receive() == []
    await queue.renew(message)
    await queue.complete(message)
    await queue.send("b")
    assert texts(await waiting) == ["b"]


async def test_no_credit_outlives_an_empty_or_a_partial_receive(bus):
    queue = await bus.queue("first")
    elsewhere = await bus.seen_by(queue)
    for expected in (["first"], []):
        assert texts(await queue.receive(10)) == expected
        await queue.send("later")
        [later] = await elsewhere.receive()
        assert (later.text, later.delivery_count) == ("later", 1)


async def test_nothing_is_fetched_ahead(bus):
    queue = await bus.queue("a", "b", "c")
    await bus.one(queue)
    assert bus.counts(queue).locked == 1


@pytest.mark.parametrize("sessions", [False, True])
async def test_what_was_on_its_way_to_a_cancelled_receive_goes_back_unseen(bus, sessions):
    proxy = await bus.proxy()
    queue = await bus.queue(sessions=sessions)
    receiver = await bus.seen_by(queue, through=proxy)
    if sessions:
        receiver = await receiver.accept_session("s")
    assert await receiver.receive() == []
    proxy.hold_replies()
    waiting = asyncio.create_task(receiver.receive(5, wait=3000))
    await queue.send_batch(in_session("s", "a", "b"))
    await proxy.reply_held.wait()
    waiting.cancel()
    await asyncio.wait([waiting])
    proxy.pass_replies()
    await bus.until(lambda: bus.counts(queue).locked == 0)
    assert [(m.text, m.delivery_count) for m in await bus.take(receiver, 2)] == [("a", 1), ("b", 1)]


@pytest.mark.parametrize("is_confirmed", [True, False])
async def test_no_later_message_overtakes_one_that_is_on_its_way_back(
    bus, monkeypatch, is_confirmed
):
    queue = await bus.queue(*in_session("s", "a", "b"), sessions=True)
    session = await queue.accept_session()
    first, settle = await bus.one(session), ConsumerLink._settle

    async def slowly(outbox, disposed):
        await asyncio.sleep(0.05 * is_confirmed)
        await settle(outbox, disposed if is_confirmed else replace(disposed, settled=True))

    monkeypatch.setattr(ConsumerLink, "_settle", slowly)
    monkeypatch.setattr(receiver_link, "_GRACE_SECONDS", 60 if is_confirmed else 0.1)
    await session.release(first)
    assert [(m.text, m.delivery_count) for m in await session.receive(wait=30)] == [("a", 1)]


async def test_a_slow_drain_holds_up_no_message_and_brings_none_out_of_order(bus, monkeypatch):
    queue = await bus.queue(*in_session("s", "a", "b"), sessions=True)
    receive, go_on = ConsumerLink._receive, threading.Event()

    async def stall_at_the_second(outbox, command):
        command.max_messages = 1
        deliveries = await receive(outbox, command)
        if outbox.link._delivery_count == 1:
            await asyncio.to_thread(go_on.wait, 20)
        return deliveries

    monkeypatch.setattr(ConsumerLink, "_receive", stall_at_the_second)
    async with await queue.accept_session() as session:
        with monkeypatch.context() as patch:
            patch.setattr(receiver_link, "_GRACE_SECONDS", 0.02)
            [first] = await asyncio.wait_for(session.receive(5, wait=30), 10)
        await session.abandon(first)
        again = asyncio.create_task(bus.take(session, 2))
        await asyncio.sleep(0)
        go_on.set()
        assert [(m.text, m.delivery_count) for m in await again] == [("a", 2), ("b", 1)]


async def test_a_cancelled_accept_holds_no_session(bus):
    proxy = await bus.proxy()
    queue = await bus.queue(sessions=True)
    waiting = asyncio.create_task((await bus.seen_by(queue, through=proxy)).accept_session(wait=99))
    await bus.until(lambda: any(b"session-filter" in request for request in proxy.requests))
    proxy.hold_replies()
    await queue.send(qr.Message("a", session_id="s"))
    await proxy.reply_held.wait()
    waiting.cancel()
    await asyncio.wait([waiting])
    proxy.pass_replies()
    async with await queue.accept_session("s", wait=60) as session:
        assert (await bus.one(session)).delivery_count == 1


async def test_closing_the_client_ends_its_waits_and_leaves_no_task(bus):
    plain, ordered = await bus.queue(), await bus.queue(*in_session("s", "a"), sessions=True)
    await plain.receive()
    before = asyncio.all_tasks()
    client = await bus.connect()
    session = await client.queue(ordered.name).accept_session()
    await bus.one(session)
    calls = [
        client.queue(plain.name).receive(wait=3000),
        session.receive(wait=3000),
        client.queue(ordered.name).accept_session(wait=3000),
    ]
    waits = [asyncio.create_task(call) for call in calls]
    await asyncio.sleep(0.05)
    await client.close()
    for outcome in await asyncio.gather(*waits, return_exceptions=True):
        assert isinstance(outcome, qr.QueueError)
    await bus.until(lambda: asyncio.all_tasks() <= before)
    async with await ordered.accept_session(wait=60) as again:
        assert (await bus.one(again)).delivery_count == 1


async def test_a_refused_settlement_raises(bus):
    queue = await bus.queue("a", "b")
    expired = await bus.one(queue)
    bus.clock.advance(20)
    live = await bus.one(queue)
    bus.clock.advance(20)
    with pytest.raises(qr.BatchFailed) as caught:
        await queue.complete_batch([expired, live])
    lost, done = caught.value.outcomes
    assert (type(lost), done) == (qr.LockLost, None)
    assert "message-lock-lost" in str(lost.__cause__)
    assert texts(await queue.peek(9)) == ["a"]


async def test_locks_are_judged_by_the_services_clock_alone(bus):
    with ServerThread(clock=ManualClock(1_000_000_000)) as behind:
        async with qr.connect(connection_string(behind)) as client:
            await client.create_queue(qr.QueueDefinition("q", sessions=True))
            await client.queue("q").send(qr.Message("a", session_id="s"))
            async with await client.queue("q").accept_session() as session:
                message = await bus.one(session)
                assert await session.renew(message) == message.locked_until == session.locked_until
                await session.complete(message)
            assert (await client.queue("q").stats()).active == 0


async def test_a_message_is_settled_after_its_link_has_gone(bus):
    proxy = await bus.proxy()
    queue = await bus.seen_by(await bus.queue(*"abcd"), through=proxy)
    a, b, c, d = await bus.take(queue, 4)
    await proxy.cut()
    await queue.renew(a)
    await queue.complete(a)
    await queue.abandon(b)
    await queue.defer(c)
    await queue.dead_letter(d, "Bad", "why")
    assert [(m.text, m.state) for m in await queue.peek(9)] == [("b", "active"), ("c", "deferred")]
    assert (await bus.one(queue.dead_letters)).dead_letter_description == "why"


async def test_a_lost_connection_ends_a_session_for_good(bus):
    proxy = await bus.proxy()
    queue = await bus.queue(*in_session("", "a"), sessions=True)
    session = await (await bus.seen_by(queue, through=proxy)).accept_session("")
    message = await bus.one(session)
    await proxy.cut()
    for call in (session.receive, session.renew_lock, lambda: session.complete(message)):
        with pytest.raises(qr.SessionLockLost):
            await call()
    await session.close()
    async with await queue.accept_session(wait=60) as again:
        assert (again.session_id, (await bus.one(again)).text) == ("", "a")


async def test_a_silent_service_times_out_and_the_next_call_reconnects(bus):
    proxy = await bus.proxy()
    options = {"through": proxy, "retry": False}
    queue = await bus.seen_by(await bus.queue(), **options)
    await queue.send("warm")
    await queue.complete(await bus.one(queue))
    settings = (await bus.provider(qr.Client(queue._connection)))._account.options
    proxy.silent = True
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(settings), "operation_timeout", 0.05)
        patch.setattr(type(settings), "connect_timeout", 0.05)
        with pytest.raises(qr.OutcomeUnknown, match="in time"):
            await queue.send("unheard")
        for call in (queue.receive, queue.peek, queue.stats, queue.accept_session):
            with pytest.raises(qr.ConnectionFailed, match="in time"):
                await call()
    proxy.silent = False
    await queue.send("heard")
    assert texts(await queue.receive(9)) == ["heard"]


async def test_management_replies_never_run_out_of_credit(bus):
    queue = await bus.queue("a")
    await queue.peek()
    link = await (await bus.provider())._links.requests(queue.name)
    [pair] = link._internals._transport._request_links()
    await pair._response_link.flow(link_credit=2)
    for _ in range(5):
        assert texts(await queue.peek()) == ["a"]
    assert link.failure is None


async def test_every_call_on_a_missing_queue_says_that_it_is_missing(bus):
    queue, provider = bus.client.queue("missing"), await bus.provider()
    for call in (
        queue.peek,
        queue.receive,
        queue.accept_session,
        queue.purge,
        queue.dead_letters.redrive,
        lambda: queue.send("x"),
        lambda: queue.receive_deferred([1]),
        lambda: queue.cancel_scheduled([1]),
        lambda: provider.list_sessions("missing", None, 10),
    ):
        with pytest.raises(qr.QueueNotFound):
            await call()


@pytest.mark.parametrize("sessions", [False, True])
async def test_a_cancelled_settlement_leaves_the_other_locks_usable(bus, sessions):
    proxy = await bus.proxy()
    queue = await bus.seen_by(
        await bus.queue(*in_session("s", *"ab"), sessions=sessions), through=proxy
    )
    receiver = await queue.accept_session() if sessions else queue
    first, second = await bus.take(receiver, 2)
    proxy.hold_replies()
    settling = asyncio.create_task(receiver.complete(first))
    await proxy.reply_held.wait()
    settling.cancel()
    await asyncio.wait([settling])
    proxy.pass_replies()
    await receiver.complete(second)
    assert (settling.cancelled(), await queue.peek()) == (True, [])


async def test_one_failure_is_enough_to_replace_every_idle_connection(bus):
    proxy = await bus.proxy()
    queue = await bus.seen_by(await bus.queue(), through=proxy, retry=False)
    await asyncio.gather(*(queue.send("x") for _ in range(5)))
    pool = await bus.provider(qr.Client(queue._connection))
    await bus.until(lambda: not any(each.opening for each in pool._links._pools.values()))
    assert len(pool._links._open) > 1
    await proxy.cut()
    with pytest.raises(qr.ConnectionFailed):
        await queue.send("lost")
    await queue.send("y")


async def test_links_are_bounded_and_idle_ones_close(bus, monkeypatch):
    monkeypatch.setattr(limits, "CACHED_LINKS", 2)
    monkeypatch.setattr(links, "_SWEEP_SECONDS", 0.01)
    pool = (await bus.provider())._links
    queues = [await bus.queue("a") for _ in range(4)]
    assert len(pool._open) == 2
    with monkeypatch.context() as patch:
        patch.setattr(EntityConnection, "idle_seconds", 0)
        await bus.until(lambda: not (pool._open or pool._pools))
    for queue in queues:
        await queue.send("b")
        assert texts(await queue.peek(9)) == ["a", "b"]


async def test_a_receive_that_finds_every_receiver_waiting_ends_with_nothing(bus, monkeypatch):
    monkeypatch.setattr(limits, "POOLED_LINKS", 1)
    monkeypatch.setattr(links, "_SHORTEST_POOL_WAIT_SECONDS", 0.01)
    queue = await bus.queue()
    assert await queue.receive() == []
    waiting = asyncio.create_task(queue.receive(wait=3000))
    await asyncio.sleep(0)
    assert await queue.receive() == []
    await queue.send("a")
    assert texts(await waiting) == ["a"]


def test_only_one_module_uses_the_sdks_private_names():
    private = re.compile(r"azure[\w.]*\._\w|_sdk(\.session)?\._[a-z]")
    modules = Path(links.__file__).parent.glob("*.py")
    assert [m.name for m in modules if private.search(m.read_text())] == ["sdk_internals.py"]


async def test_sessions_with_messages_or_state_are_listed_in_order(bus):
    names = [f"{n:03}" for n in range(130)]
    queue = await bus.queue(*(qr.Message("x", session_id=name) for name in names), sessions=True)
    async with await queue.accept_session("state alone") as session:
        await session.set_state(b"kept")
    provider, listed = await bus.provider(), []
    while page := await provider.list_sessions(queue.name, listed[-1] if listed else None, 50):
        listed += page
    assert listed == [*names, "state alone"]


async def test_a_receiver_that_holds_a_lock_is_not_closed_to_make_room(bus, monkeypatch):
    monkeypatch.setattr(limits, "CACHED_LINKS", 2)
    pool, queue = (await bus.provider())._links, await bus.queue("a")
    message = await bus.one(queue)
    [receiver] = [each for each in pool._open if isinstance(each, receiver_link.ReceiverLink)]
    for _ in range(3):
        await bus.queue("x")
    await queue.release(message)
    assert bus.counts(queue).locked == 0
    await queue.complete(await bus.one(queue))
    for _ in range(3):
        await bus.queue("x")
    assert receiver not in pool._open


async def test_an_error_in_making_a_connection_reaches_the_caller(bus, monkeypatch):
    def refuse(*_):
        raise ValueError("no such option")

    queue = await bus.seen_by(await bus.queue(), retry=False)
    monkeypatch.setattr(links.LinkPool, "_sdk_sender", refuse)
    with pytest.raises(qr.ConnectionFailed, match="no such option"):
        await asyncio.wait_for(queue.send("a"), 10)


async def stalled_sender(bus):
    """A client, and the socket of its sender, on which no write ever finishes."""
    client = await bus.connect()
    await client.queue((await bus.queue()).name).send("a")
    [sender] = (await bus.provider(client))._links._open
    writer = sender._internals._transport.client._connection._transport.writer
    writer.drain = asyncio.Event().wait
    return client, writer


async def test_closing_ends_when_the_service_has_stopped_reading(bus, monkeypatch):
    monkeypatch.setattr(entity_connection, "_CLOSE_SECONDS", 0.05)
    client, writer = await stalled_sender(bus)
    assert (await asyncio.wait([asyncio.create_task(client.close())], timeout=10))[0]
    assert writer.is_closing()


async def test_a_cancelled_close_still_closes_the_sockets(bus, monkeypatch):
    monkeypatch.setattr(entity_connection, "_CLOSE_SECONDS", 0.05)
    client, writer = await stalled_sender(bus)
    pool = (await bus.provider(client))._links
    closing = asyncio.create_task(pool.close())
    await asyncio.sleep(0)
    closing.cancel()
    await bus.until(writer.is_closing)


async def test_an_idle_session_sends_heartbeats_that_do_not_count_as_use(bus, monkeypatch):
    monkeypatch.setattr(links, "_SWEEP_SECONDS", 0.01)
    proxy = await bus.proxy()
    queue = await bus.seen_by(await bus.queue(sessions=True), through=proxy)
    async with await queue.accept_session("s") as session:
        [link] = (await bus.provider(qr.Client(queue._connection)))._links._open
        used_at, empty_frame = link.used_at, bytes((0, 0, 0, 8, 2, 0, 0, 0))
        link._internals._transport.client._connection._remote_idle_timeout_send_frame = 0
        await bus.until(lambda: sum(empty_frame in sent for sent in proxy.requests) > 1)
        assert link.used_at == used_at
        await session.renew_lock()


async def test_a_block_that_swallows_its_interruption_is_interrupted_again():
    with entity_connection.Interruptible(0):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()
    assert asyncio.current_task().cancelling() == 0
