"""`halt_sessions`: a session stops at a dead letter."""

import asyncio

import pytest

import queue_runtime as qr
from tests.contract.rig import in_session, needs, on_shared_loop, texts, timed

pytestmark = on_shared_loop


async def orders(rig, *bodies, **settings):
    messages = [qr.Message(body, session_id="order", message_id=body) for body in bodies]
    return await rig.queue(*messages, sessions=True, **{"halt_sessions": True, **settings})


async def dead_letter_head(rig, queue):
    async with rig.head(queue) as (session, message):
        await session.dead_letter(message, "Declined")


async def halted(queue):
    return (await queue.stats()).halted_sessions


async def test_without_the_setting_a_session_goes_on(rig):
    queue = await orders(rig, "paid", "shipped", halt_sessions=False)
    await dead_letter_head(rig, queue)
    assert texts(await rig.work_through(queue, 1)) == ["shipped"]
    assert await halted(queue) == 0


async def test_it_needs_sessions(rig):
    with pytest.raises(qr.InvalidArgument, match="needs a queue with sessions"):
        await rig.queue(halt_sessions=True)


@needs("halt_sessions")
async def test_a_session_stops_until_its_dead_letter_is_redriven(rig):
    queue = await orders(rig, "paid", "shipped", max_delivery_count=1)
    async with rig.head(queue) as (session, message):
        await session.abandon(message)
        assert await session.receive() == []
    await queue.send_batch([*in_session("order", "delivered"), *in_session("other", "goes on")])
    assert texts(await rig.work_through(queue, 1)) == ["goes on"]
    await rig.assert_no_session(queue)
    assert await halted(queue) == 1
    assert (await queue.history("paid"))[-1].details["halts_session"]

    waiting = asyncio.create_task(queue.accept_session(wait=3000))
    await asyncio.sleep(0.02)
    assert await queue.dead_letters.redrive() == 1
    async with await asyncio.wait_for(waiting, 60) as session:
        assert texts(await session.receive(9)) == ["paid", "shipped", "delivered"]
    assert await halted(queue) == 0


@needs("halt_sessions")
@pytest.mark.parametrize("way", ["complete", "purge", "setting"])
async def test_a_session_goes_on_once_nothing_halts_it(rig, way):
    queue = await orders(rig, "paid", "shipped")
    await dead_letter_head(rig, queue)
    if way == "complete":
        await queue.dead_letters.complete(await rig.one(queue.dead_letters))
    elif way == "purge":
        await queue.dead_letters.purge()
    else:
        await rig.client.change_queue(queue.name, halt_sessions=False)
    assert await halted(queue) == 0
    assert texts(await rig.work_through(queue, 1)) == ["shipped"]


@needs("halt_sessions")
async def test_turning_it_on_halts_the_sessions_that_have_dead_letters(rig):
    queue = await orders(rig, "paid", "shipped", halt_sessions=False)
    await dead_letter_head(rig, queue)
    assert (await rig.client.change_queue(queue.name, halt_sessions=True)).halt_sessions
    await rig.assert_no_session(queue)
    assert await halted(queue) == 1


@needs("halt_sessions")
async def test_later_messages_that_were_received_already_are_taken_back(rig):
    queue = await orders(rig, "placed", "paid", "shipped")
    async with await rig.accept(queue) as session:
        placed, paid, shipped = await rig.take(session, 3)
        await session.dead_letter(paid, "Declined")
        await session.complete(placed)
        with pytest.raises(qr.LockLost):
            await session.complete(shipped)
        await queue.dead_letters.redrive()
        again = await session.receive(9)
    assert [(m.text, m.delivery_count) for m in again] == [("paid", 1), ("shipped", 1)]


@needs("halt_sessions")
async def test_a_session_stops_at_each_of_its_dead_letters(rig):
    queue = await orders(rig, "1", "2", "3", "4")
    async with await rig.accept(queue) as session:
        one, _, three = await rig.take(session, 3)
        await session.dead_letter(three, "Declined")
        await session.dead_letter(one, "Declined")
        await queue.dead_letters.redrive(["1"])
        assert texts(await session.receive(9)) == ["1", "2"]


@needs("halt_sessions")
async def test_a_deferred_message_is_held_back_too(rig):
    queue = await orders(rig, "paid", "shipped")
    async with await rig.accept(queue) as session:
        paid, shipped = await rig.take(session, 2)
        await session.defer(shipped)
        await session.dead_letter(paid, "Declined")
        with pytest.raises(qr.MessageNotFound, match="halts its session"):
            await session.receive_deferred([shipped.sequence_number])


@timed
@needs("halt_sessions")
async def test_an_expired_message_stops_only_those_behind_it(rig):
    queue = await orders(rig, "placed")
    await queue.send(qr.Message("paid", session_id="order", ttl=1))
    await queue.send_batch(in_session("order", "shipped"))
    await rig.outlast(1)
    async with await rig.accept(queue) as session:
        assert texts(await session.receive(9)) == ["placed"]


@needs("topics", "halt_sessions")
async def test_a_subscription_halts_alone(rig):
    topic = await rig.topic()
    strict = await rig.subscribe(topic, "strict", sessions=True, halt_sessions=True)
    loose = await rig.subscribe(topic, "loose", sessions=True)
    await topic.send_batch(in_session("order", "paid", "shipped"))
    for queue in (strict, loose):
        await dead_letter_head(rig, queue)
    await rig.assert_no_session(strict)
    assert texts(await rig.work_through(loose, 1)) == ["shipped"]
