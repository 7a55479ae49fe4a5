"""Locks, receipts, settlement and delivery counts."""

from dataclasses import replace

import pytest

import queue_runtime as qr
from tests.contract.rig import needs, on_shared_loop

pytestmark = on_shared_loop


USES = {
    "complete": lambda queue, message: queue.complete(message),
    "abandon": lambda queue, message: queue.abandon(message),
    "release": lambda queue, message: queue.release(message),
    "dead_letter": lambda queue, message: queue.dead_letter(message, "Bad"),
    "renew": lambda queue, message: queue.renew(message),
}


async def test_a_locked_message_goes_to_nobody_else(rig):
    queue = await rig.queue("mine")
    await rig.one(queue)
    await rig.assert_nothing(queue)
    await rig.assert_nothing((await rig.another_client()).queue(queue.name))


async def test_an_abandoned_message_returns_with_a_higher_count_and_a_new_receipt(rig):
    queue = await rig.queue("again")
    deliveries = []
    for _ in range(3):
        deliveries.append(await rig.one(queue))
        await queue.abandon(deliveries[-1])
    assert [message.delivery_count for message in deliveries] == [1, 2, 3]
    assert len({message.receipt for message in deliveries}) == 3
    assert len({(message.message_id, message.text) for message in deliveries}) == 1


async def test_a_released_message_returns_without_using_up_a_delivery(rig):
    queue = await rig.queue("released", max_delivery_count=1)
    first = await rig.one(queue)
    await queue.release(first)
    again = await rig.one(queue)
    assert (again.message_id, again.delivery_count) == (first.message_id, 1)


async def test_a_receipt_settles_once(rig):
    queue = await rig.queue("once")
    message = await rig.one(queue)
    await queue.complete(message)
    for use in USES.values():
        with pytest.raises(qr.LockLost):
            await use(queue, message)
    await rig.assert_nothing(queue)
    await rig.assert_counts(queue, active=0, locked=0, dead_lettered=0)


async def test_an_old_receipt_cannot_touch_a_later_delivery(rig):
    queue = await rig.queue("contested")
    old = await rig.one(queue)
    await queue.abandon(old)
    new = await rig.one(queue)
    for use in USES.values():
        with pytest.raises(qr.LockLost):
            await use(queue, old)
    await rig.assert_nothing(queue)
    await queue.abandon(new)
    assert (await rig.one(queue)).delivery_count == 3


async def test_a_made_up_receipt_settles_nothing(rig):
    queue = await rig.queue("safe")
    message = await rig.one(queue)
    with pytest.raises((qr.LockLost, qr.InvalidArgument)):
        await queue.complete(replace(message, receipt="0" * len(message.receipt)))
    await queue.abandon(message)
    assert (await rig.one(queue)).text == "safe"


async def test_a_receipt_is_no_good_on_another_queue(rig):
    first, second = await rig.queue("first"), await rig.queue("second")
    of_first, of_second = await rig.one(first), await rig.one(second)
    with pytest.raises((qr.LockLost, qr.InvalidArgument)):
        await second.complete(of_first)
    await second.complete(of_second)
    await first.complete(of_first)


async def test_complete_batch_removes_every_message(rig):
    queue = await rig.queue()
    await queue.send_batch([qr.Message(str(n)) for n in range(12)])
    await queue.complete_batch(await rig.take(queue, 12))
    await rig.assert_counts(queue, active=0, locked=0)


async def test_complete_batch_reports_a_lost_lock(rig):
    queue = await rig.queue("a", "b")
    held, lost = await rig.take(queue, 2)
    await queue.abandon(lost)
    with pytest.raises(qr.LockLost):
        await queue.complete_batch([held, lost])
    assert (await rig.one(queue)).text == lost.text


@needs("defer")
async def test_a_deferred_message_is_reached_only_by_its_number(rig):
    queue = await rig.queue("later")
    message = await rig.one(queue)
    await queue.defer(message)
    await rig.assert_nothing(queue)
    await rig.assert_counts(queue, deferred=1, locked=0)
    (again,) = await queue.receive_deferred([message.sequence_number])
    assert (again.text, again.message_id) == ("later", message.message_id)
    assert again.delivery_count == 1
    await queue.complete(again)
    with pytest.raises(qr.MessageNotFound):
        await queue.receive_deferred([message.sequence_number])


@needs("defer")
async def test_only_a_deferred_message_can_be_received_by_number(rig):
    queue = await rig.queue("waiting")
    message = await rig.one(queue)
    await queue.abandon(message)
    with pytest.raises(qr.MessageNotFound):
        await queue.receive_deferred([message.sequence_number or 1])
    assert (await rig.one(queue)).text == "waiting"
