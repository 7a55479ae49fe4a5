"""Handlers that hang, exit or choose their own retry."""

import asyncio
import threading

import pytest

import queue_runtime as qr
from queue_runtime._worker import handlers
from tests.support.client_faults import eventually
from tests.support.workers import drained, new_queue, working


@pytest.fixture(params=[False, True], ids=["messages", "sessions"])
async def queue(request, queue_client):
    queue = await new_queue(queue_client, sessions=request.param, lock_duration=300)
    await queue.send(qr.Message("a", session_id="s"))
    return queue


class Hanging:
    """Handlers whose first delivery does not end."""

    def __init__(self):
        self.contexts, self.go = [], threading.Event()

    def plain(self, message, context):
        self.contexts.append(context)
        if message.delivery_count == 1:
            self.go.wait(60)

    async def awaiting(self, message, context):
        self.contexts.append(context)
        if message.delivery_count == 1:
            await asyncio.Future()


@pytest.fixture
def hanging():
    yield (hanging := Hanging())
    hanging.go.set()


async def states(queue):
    return [(message.state, message.delivery_count) for message in await queue.peek()]


@pytest.mark.parametrize("kind", ["plain", "awaiting"])
async def test_a_timeout_fails_the_delivery_and_logs_where(
    queue, queue_clock, hanging, kind, caplog
):
    async with working(queue, getattr(hanging, kind), timeout=10, backoff=0):
        await eventually(lambda: hanging.contexts)
        queue_clock.advance(10)
        await drained(queue)
    assert len(hanging.contexts) == 2
    assert hanging.contexts[0].lock_lost
    assert "did not finish in 10 s" in caplog.text
    assert f"in {kind}" in caplog.text


@pytest.mark.parametrize("kind", ["plain", "awaiting"])
async def test_shutdown_timeout_gives_the_message_back(queue, queue_clock, hanging, kind):
    worker = qr.Worker(queue, getattr(hanging, kind), shutdown_timeout=10)
    running = asyncio.create_task(worker.run())
    await eventually(lambda: hanging.contexts)
    worker.stop()
    await asyncio.sleep(0)
    queue_clock.advance(9)
    assert await states(queue) == [("locked", 1)]
    queue_clock.advance(1)
    await asyncio.wait_for(running, 60)
    assert await states(queue) == [("active", 1)]


async def test_too_many_stuck_threads_stop_the_worker(queue, queue_clock, hanging, monkeypatch):
    monkeypatch.setattr(handlers, "MAX_STUCK_THREADS", 1)
    running = asyncio.create_task(qr.Worker(queue, hanging.plain, timeout=10).run())
    await eventually(lambda: hanging.contexts)
    queue_clock.advance(10)
    with pytest.raises(qr.QueueError, match="past their timeout"):
        await asyncio.wait_for(running, 60)


def raising(error, plain):
    def handle(message):
        if message.delivery_count == 1:
            raise error

    async def handle_async(message):
        handle(message)

    return handle if plain else handle_async


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(
    "error", [BaseException, GeneratorExit, StopIteration, asyncio.CancelledError]
)
async def test_the_worker_goes_on_after_an_unusual_exception(queue, error, plain, caplog):
    async with working(queue, raising(error, plain), backoff=0):
        await drained(queue)
    assert "failed on delivery 1" in caplog.text


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(
    ("error", "text"),
    [(SystemExit(0), "1"), (SystemExit(3), "3"), (qr.Unsupported("no state"), "no state")],
)
async def test_an_exit_or_an_unsupported_call_stops_the_worker(queue, error, text, plain):
    with pytest.raises(type(error), match=text):
        await qr.Worker(queue, raising(error, plain)).run()
    assert await states(queue) == [("active", 1)]


async def test_a_handler_that_cancels_its_own_task_stops_the_worker(queue):
    async def handle(message):
        asyncio.current_task().cancel()
        await asyncio.sleep(0)

    with pytest.raises(qr.QueueError, match="cancelled the task"):
        await asyncio.wait_for(qr.Worker(queue, handle).run(), 60)


async def test_a_handler_chooses_the_delay_of_its_retry(queue, queue_clock):
    async def is_held_back():
        return await states(queue) == [("scheduled", 1)]

    async with working(queue, raising(qr.Retry(100), False), backoff=0):
        await eventually(is_held_back)
        queue_clock.advance(99)
        assert await is_held_back()
        queue_clock.advance(1)
        await drained(queue)
