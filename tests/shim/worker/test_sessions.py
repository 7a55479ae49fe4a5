import asyncio
from collections import Counter, defaultdict

import pytest

import queue_runtime as qr
from queue_runtime._worker.session_loop import TURN_MESSAGES
from tests.support.client_faults import Faults, eventually
from tests.support.moto import sqs_url
from tests.support.workers import drained, new_queue, working


@pytest.fixture
def queue_options():
    return {"retry": False}


@pytest.fixture
async def queue(queue_client):
    return await new_queue(queue_client, sessions=True)


def numbered(session, count):
    return [qr.Message(str(number), session_id=session) for number in range(count)]


@pytest.mark.parametrize("provider", ["broker", "plain SQS"])
async def test_many_sessions_at_once_and_one_message_at_a_time_in_each(provider, queue_server):
    seen, running, together = defaultdict(list), Counter(), asyncio.Barrier(3)

    async def handle(message, context):
        running[context.session_id] += 1
        if message.text == "0":
            await together.wait()
        await asyncio.sleep(0)
        seen[message.session_id].append((message.text, running[context.session_id]))
        running[context.session_id] -= 1

    async with qr.connect(
        "memory://" if provider == "broker" else sqs_url(queue_server.url)
    ) as client:
        queue = await new_queue(client, "worker-sessions", sessions=True)
        for session in "abc":
            await queue.send_batch(numbered(session, 3))
        async with working(queue, handle, concurrency=3):
            await eventually(lambda: sum(map(len, seen.values())) == 9)
        await drained(queue)
        await client.delete_queue(queue.name)
    assert seen == {session: [("0", 1), ("1", 1), ("2", 1)] for session in "abc"}


async def test_a_failure_holds_back_its_own_session_only(queue, queue_clock):
    seen = []

    async def handle(message):
        seen.append((message.session_id, message.text, message.delivery_count))
        if seen[-1] == ("a", "1", 1):
            raise RuntimeError

    await queue.send_batch(numbered("a", 3) + numbered("b", 1))
    async with working(queue, handle, backoff=10):
        await eventually(lambda: len(seen) == 3)
        assert seen == [("a", "0", 1), ("a", "1", 1), ("b", "0", 1)]
        queue_clock.advance(10)
        await drained(queue)
    assert seen[3:] == [("a", "1", 2), ("a", "2", 1)]


async def test_a_busy_session_makes_way_and_an_idle_one_is_released(queue):
    seen = []

    async def handle(message):
        seen.append((message.session_id, int(message.text)))

    await queue.send_batch(numbered("busy", 200) + numbered("quiet", 1))
    async with working(queue, handle):
        await drained(queue)
        assert await queue.accept_session("busy", wait=30)
    assert seen.index(("quiet", 0)) <= TURN_MESSAGES
    assert [number for session, number in seen if session == "busy"] == list(range(200))


async def add_async(message, context):
    await context.set_state((await context.get_state() or b"") + message.body)


def add_plain(message, context):
    context.set_state((context.get_state() or b"") + message.body)


@pytest.mark.parametrize("handler", [add_async, add_plain])
async def test_the_context_has_the_sessions_state(queue, handler):
    await queue.send_batch(numbered("a", 4))
    async with working(queue, handler):
        await drained(queue)
    assert await (await queue.accept_session("a")).get_state() == b"0123"


async def test_a_receive_whose_reply_was_lost_skips_nothing(queue_client, queue):
    seen = []
    await queue.send_batch(numbered("a", 3))
    Faults(queue_client).fail("receive", qr.ConnectionFailed("lost"), after_effect=True)
    async with working(queue, lambda message: seen.append(message.text)):
        await drained(queue)
    assert seen == ["0", "1", "2"]


async def test_stopping_frees_the_session_and_uses_up_no_delivery(queue):
    async def handle(message):
        if message.text == "1":
            worker.stop()

    await queue.send_batch(numbered("a", 4))
    worker = qr.Worker(queue, handle, concurrency=4)
    await worker.run()
    left = await (await queue.accept_session("a")).receive(9)
    assert [(m.text, m.delivery_count) for m in left] == [("2", 1), ("3", 1)]


async def test_cancelling_frees_the_session(queue):
    started = asyncio.Event()

    async def handle(_):
        started.set()
        await asyncio.Future()

    await queue.send_batch(numbered("a", 1))
    running = asyncio.create_task(qr.Worker(queue, handle).run())
    await started.wait()
    running.cancel()
    await asyncio.wait([running])
    assert (await (await queue.accept_session("a")).receive())[0].delivery_count == 2


async def test_a_message_that_cannot_be_settled_does_not_come_back_for_ever(queue_client):
    queue = await new_queue(queue_client, sessions=True, max_delivery_count=3)
    await queue.send_batch(numbered("a", 1))
    Faults(queue_client).fail("settle", *[qr.InvalidArgument("refused")] * 99)
    async with working(queue, lambda _: None):
        await drained(queue)
    assert (await queue.dead_letters.peek())[0].delivery_count == 3
