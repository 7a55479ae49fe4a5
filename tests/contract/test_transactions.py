"""`client.transaction()`: all or nothing on the broker, and refused everywhere else."""

import asyncio

import pytest

import queue_runtime as qr
from tests.contract.rig import PATIENCE, in_session, needs, on_shared_loop, texts

pytestmark = on_shared_loop


@needs("transactions")
async def test_a_completion_and_sends_commit_together(rig):
    transaction = rig.client.transaction()
    orders, invoices = await rig.queue("order"), await rig.queue(duplicate_window=60)
    message = await rig.one(orders)
    async with transaction as tx:
        tx.complete(orders, message)
        tx.send(invoices, qr.Message("a", message_id="a"))
        tx.send_batch(invoices.name, ["b", qr.Message("again", message_id="a")])
        await rig.assert_nothing(invoices)
    received = await rig.take(invoices, 2)
    assert texts(received) == ["a", "b"]
    assert [result.duplicate for result in tx.results] == [False, False, True]
    assert [r.message_id for r in tx.results[:2]] == [m.message_id for m in received]
    await rig.assert_counts(orders, active=0, locked=0)


@needs("transactions")
async def test_every_settlement_and_a_cancellation_can_be_a_step(rig):
    transaction = rig.client.transaction()
    queue = await rig.queue(*"abcdef")
    later = await queue.send(qr.Message("later", delay=600))
    a, b, c, d, e, f = await rig.take(queue, 6)
    await queue.dead_letter(f, "Old")
    old = await rig.one(queue.dead_letters)
    async with transaction as tx:
        tx.abandon(queue, a)
        tx.release(queue, b)
        tx.defer(queue, c)
        tx.dead_letter(queue, d, "Bad", "very")
        tx.complete_batch(queue, [e])
        tx.complete(queue.dead_letters, old)
        tx.cancel_scheduled(queue, later)
    await rig.assert_counts(queue, active=2, locked=0, deferred=1, scheduled=0, dead_lettered=1)
    assert [m.delivery_count for m in await rig.take(queue, 2)] == [2, 1]
    dead = await rig.one(queue.dead_letters)
    assert (dead.dead_letter_reason, dead.dead_letter_description) == ("Bad", "very")


@needs("transactions")
async def test_session_state_commits_with_a_settlement(rig):
    transaction = rig.client.transaction()
    queue = await rig.queue(*in_session("s", "a"), sessions=True)
    async with rig.head(queue) as (session, message):
        async with transaction as tx:
            tx.complete(session, message)
            tx.set_state(session, "seen a")
            tx.send(rig.client.queue(queue.name, session_strategy=lambda _: "s"), "b")
        assert await session.get_state() == b"seen a"
        assert texts(await session.receive(2)) == ["b"]


@needs("transactions")
async def test_a_refused_send_leaves_the_message_locked(rig):
    transaction = rig.client.transaction()
    orders, full = await rig.queue("order"), await rig.queue("there", max_messages=1)
    message = await rig.one(orders)
    with pytest.raises(qr.QueueFull, match=full.name):
        async with transaction as tx:
            tx.complete(orders, message)
            tx.send(full, "more")
    await orders.complete(message)


@needs("transactions")
async def test_a_lost_lock_sends_nothing(rig):
    transaction = rig.client.transaction()
    orders, invoices = await rig.queue("order"), await rig.queue()
    message = await rig.one(orders)
    await orders.abandon(message)
    with pytest.raises(qr.LockLost):
        async with transaction as tx:
            tx.send(invoices, "invoice")
            tx.complete(orders, message)
    await rig.assert_nothing(invoices)


@needs("transactions")
async def test_an_exception_in_the_block_discards_the_steps(rig):
    transaction = rig.client.transaction()
    queue = await rig.queue()
    with pytest.raises(ZeroDivisionError):
        async with transaction as tx:
            tx.send(queue, "never")
            raise ZeroDivisionError
    await rig.assert_nothing(queue)


async def test_a_worker_sends_only_when_its_handler_returns(rig):
    orders, invoices = await rig.queue("order"), await rig.queue()

    async def handle(message, context):
        context.send(invoices.name, f"delivery {message.delivery_count}")
        assert message.delivery_count > 1
        worker.stop()

    worker = qr.Worker(orders, handle, backoff=0)
    await asyncio.wait_for(worker.run(), PATIENCE)
    assert texts(await rig.take(invoices, 1)) == ["delivery 2"]
    await rig.assert_nothing(invoices)
    await rig.assert_counts(orders, active=0, locked=0)


async def test_a_worker_sends_once_or_else_again_under_the_same_ids(rig):
    orders, invoices = await rig.queue("order"), await rig.queue()

    async def handle(message, context):
        context.send(invoices, "a")
        context.send(invoices, "b")
        if message.delivery_count == 1:
            await context.client.queue(orders.name).abandon(message)
        else:
            worker.stop()

    worker = qr.Worker(orders, handle)
    await asyncio.wait_for(worker.run(), PATIENCE)
    atomic = rig.client.capabilities["worker_send"] == "native"
    sent = await rig.take(invoices, 2 if atomic else 4)
    assert len({m.message_id for m in sent}) == 2
    await rig.assert_nothing(invoices)
