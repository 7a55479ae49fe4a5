"""Polls, locks and settlement on SQS alone."""

import asyncio

import pytest

import queue_runtime as qr
from queue_runtime._client.client import connection_of
from queue_runtime._model.arguments import Action, Settlement, Source
from queue_runtime._providers.sqs import polling
from tests.contract.rig import in_session, texts
from tests.support import sqs_proxy as faults

HOUR = 3600


async def cancelled_poll(account, queue):
    """Leave a poll with no caller at the proxy. It goes on to SQS when the event is set."""
    reached, go_on = asyncio.Event(), asyncio.Event()

    async def held(call):
        reached.set()
        await go_on.wait()
        return await call.forward()

    account.proxy.spoil("ReceiveMessage", held)
    poll = asyncio.create_task(queue.receive(wait=20))
    await reached.wait()
    poll.cancel()
    await asyncio.wait([poll])
    return go_on


async def test_what_a_cancelled_poll_takes_goes_to_the_next_caller(sqs):
    queue = await sqs.queue("x")
    go_on = await cancelled_poll(sqs, queue)
    waiting = asyncio.create_task(queue.receive(wait=60))
    go_on.set()
    assert [message.delivery_count for message in await waiting] == [1]


@pytest.mark.parametrize("closed", [False, True])
async def test_what_a_cancelled_poll_takes_is_given_back_if_nobody_comes(sqs, monkeypatch, closed):
    monkeypatch.setattr(polling, "CLOSE_WAIT_SECONDS", 0.01)
    queue = await sqs.queue("x")
    go_on = await cancelled_poll(sqs, queue)
    if closed:
        await sqs.client.close()
    go_on.set()
    async with asyncio.timeout(60):
        while not sqs.proxy.bodies("ChangeMessageVisibility"):
            await asyncio.sleep(0.02)
    assert texts(await (await sqs.connect()).queue(queue.name).receive(wait=60)) == ["x"]


async def test_a_lost_reply_costs_a_session_no_delivery_and_no_wait(strict):
    queue = await strict.queue(*in_session("s", "a"), sessions=True, max_delivery_count=1)
    strict.proxy.spoil("ReceiveMessage", faults.dropped_reply, faults.dropped_reply)
    assert [(m.text, m.delivery_count) for m in await strict.drain_sessions(queue)] == [("a", 1)]


async def test_time_spent_in_a_long_poll_is_not_taken_from_the_lock(strict):
    queue = await strict.queue("x", lock_duration=30)

    async def slow(call):
        strict.clock.advance(19)
        return await call.forward()

    strict.proxy.spoil("ReceiveMessage", slow)
    (message,) = await queue.receive(wait=20)
    assert message.locked_until.timestamp() == pytest.approx(strict.clock.now() + 30, abs=0.001)
    strict.clock.advance(29)
    await queue.complete(message)


async def test_a_stale_receipt_never_reaches_sqs(strict):
    queue = await strict.queue("x", lock_duration=30)
    (message,) = await queue.receive()
    strict.clock.advance(30)
    strict.proxy.calls.clear()
    with pytest.raises(qr.LockLost):
        await queue.complete(message)
    assert strict.proxy.calls == []


async def test_a_handle_that_sqs_calls_expired_is_a_lost_lock(strict):
    queue = await strict.queue(
        *in_session("s", "x"), sessions=True, client=await strict.connect(clock=None)
    )
    session = await queue.accept_session()
    (message,) = await session.receive()
    strict.clock.advance(301)
    with pytest.raises(qr.LockLost) as caught:
        await session.complete(message)
    assert caught.value.__cause__ is not None


async def test_of_two_settlements_at_once_one_wins(sqs):
    queue = await sqs.queue("x")
    (message,) = await queue.receive()
    both = queue.complete(message), queue.dead_letter(message, "Bad")
    first, second = await asyncio.gather(*both, return_exceptions=True)
    assert first is None
    assert isinstance(second, qr.LockLost)


async def test_a_repeated_delete_is_no_lost_lock(sqs):
    queue = await sqs.queue("x")
    sqs.proxy.spoil("DeleteMessage", faults.dropped_reply, faults.refusal("ReceiptHandleIsInvalid"))
    await queue.complete((await queue.receive())[0])
    assert sqs.bare(queue).counts() == (0, 0, 0)


async def test_a_batch_of_completions_retries_some_failures_and_reports_the_others(sqs):
    queue = await sqs.queue(*"abcd")
    messages = await queue.receive(10)
    lost = faults.failing_entries(1, code="ReceiptHandleIsInvalid", sender_fault=True)
    sqs.proxy.spoil("DeleteMessageBatch", faults.failing_entries(0, 3, code="Throttling"), lost)
    with pytest.raises(qr.BatchFailed) as caught:
        await queue.complete_batch(messages)
    assert [type(o) for o in caught.value.outcomes] == [type(None)] * 3 + [qr.LockLost]
    assert sqs.bare(queue).counts() == (0, 1, 0)


async def test_renewal_and_delay_end_at_twelve_hours(strict):
    queue = await strict.queue("x", lock_duration=8 * HOUR)
    start = strict.clock.now()
    (message,) = await queue.receive()
    strict.clock.advance(7 * HOUR)
    until = (await queue.renew(message)).timestamp()
    assert start + 12 * HOUR - 10 < until <= start + 12 * HOUR
    with pytest.raises(qr.Unsupported, match="12 hours"):
        await queue.abandon(message, delay=6 * HOUR)
    await queue.complete(message)


async def test_releasing_outside_a_session_keeps_the_count_and_the_ttl(strict):
    queue = await strict.queue(qr.Message("x", ttl=100), max_delivery_count=1)
    connection = connection_of(strict.client)
    for _ in range(2):
        (message,) = await queue.receive()
        assert message.delivery_count == 1
        strict.clock.advance(50)
        with connection.requests.borrow() as request:
            release = Settlement(Action.RELEASE)
            await (await connection.provider()).settle(
                Source(queue.name), [message], release, request
            )
    assert await queue.receive() == []
    assert (await queue.dead_letters.receive())[0].dead_letter_reason == "TTLExpiredException"


async def test_refusals_name_state_and_take_no_message(sqs):
    queue = await sqs.queue(*in_session("s", "x"), sessions=True)
    later = qr.Message("x", session_id="s", delay=5)
    for call in (queue.peek(), queue.accept_session("s"), queue.send(later)):
        with pytest.raises(qr.Unsupported, match="state="):
            await call
    assert sqs.proxy.bodies("ReceiveMessage") == []


async def test_unclaimed_replies_are_handed_over_whole(strict):
    messages = in_session("a", "1", "2", "3") + in_session("b", *"0123456789")
    queue = await strict.queue(*messages, sessions=True)
    url = strict.bare(queue, ".fifo").url
    poller = (await connection_of(strict.client).unencrypted()).inner._poller
    replies = [await poller.poll(url, most, 0, 30) for most in (3, 10)]
    for reply in replies:
        poller.put_back(url, reply)
    assert [await poller.poll(url, 10, 0, 30) for _ in replies] == replies


async def test_a_renewal_on_its_way_does_not_undo_an_abandon(strict):
    queue = await strict.queue("x")
    [message] = await queue.receive()
    reached, go_on = asyncio.Event(), asyncio.Event()

    async def held(call):
        reached.set()
        await go_on.wait()
        return await call.forward()

    strict.proxy.spoil("ChangeMessageVisibility", held)
    renewing = asyncio.create_task(queue.renew(message))
    await reached.wait()
    abandoning = asyncio.create_task(queue.abandon(message))
    await asyncio.wait([abandoning], timeout=0.2)
    go_on.set()
    await asyncio.gather(renewing, abandoning)
    assert texts(await queue.receive()) == ["x"]
