"""What the broker promises beyond the contract that it shares with the clouds."""

import asyncio

import pytest

import queue_runtime as qr
from tests.contract import targets
from tests.contract.rig import in_session, on_shared_loop, texts

pytestmark = [on_shared_loop, pytest.mark.parametrize("target", targets.brokers(), indirect=True)]


async def test_nothing_is_emulated_or_refused(rig):
    assert set(rig.client.capabilities.values()) == {"native"}


async def test_a_fifo_queue_is_reached_without_its_suffix(rig):
    name = rig.name(".fifo")
    await rig.client.create_queue(qr.QueueDefinition(name, sessions=True))
    await rig.client.queue(name.removesuffix(".fifo")).send(qr.Message("found", session_id="s"))
    assert texts(await rig.work_through(rig.client.queue(name), 1)) == ["found"]


async def test_creating_a_session_queue_finds_its_fifo_namesake(rig):
    name = rig.name(".fifo")
    bare = name.removesuffix(".fifo")
    await rig.client.create_queue(qr.QueueDefinition(name, sessions=True))
    await rig.client.queue(name).send(qr.Message("found", session_id="s"))
    await rig.client.create_queue(qr.QueueDefinition(bare, sessions=True))
    with pytest.raises(qr.QueueExists, match=r"\.fifo"):
        await rig.client.create_queue(qr.QueueDefinition(bare, sessions=True, ttl=60))
    assert texts(await rig.work_through(rig.client.queue(bare), 1)) == ["found"]


async def test_at_the_bound_on_remembered_ids_a_send_is_refused_and_none_is_forgotten(
    rig, monkeypatch
):
    monkeypatch.setattr("queue_runtime_broker.core.decisions.sending.MAX_DUPLICATE_KEYS", 2)
    queue = await rig.queue(duplicate_window=600)
    first, second, third = (qr.Message(id, message_id=id) for id in "abc")
    await queue.send(first)
    with pytest.raises(qr.QueueFull, match="2 ids"):
        await queue.send_batch([second, third])
    assert [sent.duplicate for sent in await queue.send_batch([first, third])] == [True, False]
    assert texts(await queue.receive(10)) == ["a", "c"]


async def test_at_the_bound_on_sessions_a_new_one_is_refused_and_no_state_is_forgotten(
    rig, monkeypatch
):
    monkeypatch.setattr("queue_runtime_broker.core.decisions.guards.MAX_SESSIONS", 1)
    queue = await rig.queue(sessions=True)
    async with await queue.accept_session("kept") as session:
        await session.set_state(b"state")
    with pytest.raises(qr.QueueFull, match="sessions"):
        await queue.accept_session("another")
    with pytest.raises(qr.QueueFull, match="sessions"):
        await queue.send(qr.Message("x", session_id="another"))
    async with await queue.accept_session("kept") as session:
        assert await session.get_state() == b"state"


async def test_names_are_kept_as_given(rig):
    name = rig.name("/Orders.v2")
    await rig.client.create_queue(qr.QueueDefinition(name))
    assert (await rig.client.get_queue(name)).name == name
    with pytest.raises(qr.QueueNotFound):
        await rig.client.get_queue(name.lower())


async def test_a_plain_queue_delivers_in_send_order(rig):
    queue = await rig.queue()
    bodies = [str(n) for n in range(1000)]
    await queue.send_batch(bodies)
    await queue.abandon(await rig.one(queue))
    assert texts(await queue.receive(1000)) == bodies


async def test_a_message_of_exactly_the_size_limit_is_accepted(rig):
    queue = await rig.queue(qr.Message(b"x" * 2**20))
    assert (await rig.one(queue)).body == b"x" * 2**20


async def test_deliveries_can_be_unlimited(rig):
    queue = await rig.queue("stubborn", max_delivery_count=None)
    for _ in range(11):
        await queue.abandon(await rig.one(queue))
    assert (await rig.one(queue)).delivery_count == 12


async def test_peek_and_counts_show_every_state_and_purge_clears_them(rig):
    queue = await rig.queue("locked", "deferred", "active", qr.Message("scheduled", delay=3600))
    locked, deferred = await rig.take(queue, 2)
    await queue.defer(deferred)
    peeked = await queue.peek(10)
    assert (
        [m.state for m in peeked] == texts(peeked) == ["locked", "deferred", "active", "scheduled"]
    )
    await rig.assert_counts(queue, active=1, locked=1, scheduled=1, deferred=1)
    assert await queue.purge() == 4
    await rig.assert_counts(queue, active=0, locked=0, scheduled=0, deferred=0)
    with pytest.raises(qr.LockLost):
        await queue.complete(locked)


async def test_sessions_are_counted(rig):
    queue = await rig.queue(*in_session("a", "1", "2"), *in_session("b", "3"), sessions=True)
    await rig.assert_counts(queue, active=3, sessions=2)
    await rig.work_through(queue, 3)
    await rig.assert_counts(queue, active=0, sessions=0)


async def test_only_a_scheduled_message_can_be_cancelled(rig):
    queue = await rig.queue()
    sent = await queue.send("due already")
    with pytest.raises(qr.MessageNotFound):
        await queue.cancel_scheduled(sent)
    assert (await rig.one(queue)).text == "due already"


async def test_a_queue_made_again_shares_nothing_with_its_namesake(rig):
    queue = await rig.queue(qr.Message("old", message_id="m"), duplicate_window=600)
    old = await rig.one(queue)
    definition = await rig.client.get_queue(queue.name)
    await rig.client.delete_queue(queue.name)
    await rig.client.create_queue(definition)
    await queue.send(qr.Message("new", message_id="m"))
    new = await rig.one(queue)
    with pytest.raises(qr.LockLost):
        await queue.complete(old)
    assert new.text == "new"
    await queue.complete(new)


async def test_deleting_a_queue_ends_the_receives_that_wait_on_it(rig):
    queue = await rig.queue()
    waiting = asyncio.create_task(queue.receive(wait=3000))
    await asyncio.sleep(0.05)
    await (await rig.another_client()).delete_queue(queue.name)
    with pytest.raises(qr.QueueNotFound):
        await asyncio.wait_for(waiting, 60)


async def test_cancelled_receives_leave_a_session_in_order(rig):
    messages = [qr.Message(str(number), session_id="s") for number in range(12)]
    queue = await rig.queue(*messages, sessions=True)
    session, seen = await queue.accept_session(), []
    for turns in range(1, 7):
        impatient = asyncio.create_task(session.receive())
        for _ in range(turns):
            await asyncio.sleep(0)
        if not impatient.cancel():
            seen += impatient.result()
        await asyncio.wait([impatient])
        seen += await session.receive()
    assert [(m.text, m.delivery_count) for m in seen] == [(str(n), 1) for n in range(len(seen))]
    assert len(seen) >= 6


async def test_a_cancelled_receive_costs_no_message_and_no_delivery(rig):
    queue = await rig.queue()
    waiting = asyncio.create_task(queue.receive(wait=3000))
    await asyncio.sleep(0.05)
    waiting.cancel()
    await queue.send("kept")
    assert [(m.text, m.delivery_count) for m in await queue.receive(wait=60)] == [("kept", 1)]
