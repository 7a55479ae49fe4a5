import asyncio
import functools
import signal
import threading

import pytest

import queue_runtime as qr
from queue_runtime._client.client import connection_of
from queue_runtime._worker import message_loop
from tests.support.client_faults import Faults, eventually
from tests.support.workers import drained, new_queue, working


@pytest.fixture
def queue_options():
    return {"retry": False, "circuit_breaker": False}


@pytest.fixture
async def queue(queue_client):
    return await new_queue(queue_client, max_delivery_count=3)


async def count(queue, state):
    return getattr(await queue.stats(), state)


async def reaches(queue, state, number):
    async def is_there():
        return await count(queue, state) == number

    await eventually(is_there)


async def record(seen, message):
    seen.append(message.text)


class Recorder:
    def __init__(self, seen):
        self.seen = seen

    async def __call__(self, message, context=None):
        self.seen.append(message.text if context else "no context")


@pytest.mark.parametrize(
    "make",
    [
        lambda seen: functools.partial(record, seen),
        lambda seen: lambda message: record(seen, message),
        lambda seen: lambda message, into=seen: into.append(message.text),
        lambda seen: lambda message, _: seen.append(message.text),
        Recorder,
    ],
)
async def test_every_kind_of_handler_runs_and_returning_completes(queue, make):
    seen, bodies = [], [str(number) for number in range(300)]
    await queue.send_batch(bodies)
    async with working(queue, make(seen)):
        await drained(queue)
    assert seen == bodies


def generator(message):
    yield


@pytest.mark.parametrize(
    ("handler", "options", "cause"),
    [
        ("app:handle", {}, "callable"),
        (lambda: None, {}, r"takes \(\)"),
        (generator, {}, "generator"),
        (print, {"concurrency": 0}, "concurrency"),
        (print, {"backoff": "soon"}, "backoff"),
    ],
)
async def test_bad_arguments(queue, handler, options, cause):
    with pytest.raises(qr.InvalidArgument, match=cause):
        qr.Worker(queue, handler, **options)


async def test_plain_handlers_run_as_many_at_once_as_asked_and_no_more(queue):
    started, go = [], threading.Event()
    await queue.send_batch("x" for _ in range(50))
    async with working(queue, lambda m: (started.append(m), go.wait(60)), concurrency=40):
        await eventually(lambda: len(started) == 40)
        assert await count(queue, "locked") == 40
        go.set()
        await drained(queue)


async def test_a_failure_backs_off_until_the_deliveries_run_out(queue, queue_clock):
    deliveries = []

    async def handle(message):
        deliveries.append(message.delivery_count)
        raise qr.Unauthorized("even a permanent error is only a failure")

    faults = Faults(qr.Client(queue._connection))
    await queue.send("a")
    async with working(queue, handle, backoff=lambda deliveries: deliveries * 100):
        for delivery in (1, 2):
            await eventually(lambda n=delivery: len(deliveries) == n)
            await reaches(queue, "locked", 0)
            assert len(deliveries) == delivery
            queue_clock.advance(delivery * 100)
        await reaches(queue, "dead_lettered", 1)
    assert [arguments[2].delay for arguments in faults.calls["settle"]] == [100, 200, 300]
    assert (await queue.dead_letters.peek())[0].dead_letter_reason == "MaxDeliveryCountExceeded"


@pytest.mark.parametrize("error", [asyncio.CancelledError, StopIteration])
async def test_odd_exceptions_are_failures_too(queue, error):
    def handle(_):
        raise error

    await queue.send("a")
    async with working(queue, handle, backoff=0):
        await reaches(queue, "dead_lettered", 1)


async def test_reject_dead_letters_at_once_whatever_it_says(queue):
    def handle(_):
        raise qr.Reject("Bad", "\0\ud800" + "x" * 9000)

    await queue.send("a")
    async with working(queue, handle):
        await reaches(queue, "dead_lettered", 1)
    [dead] = await queue.dead_letters.peek()
    assert (dead.dead_letter_reason, dead.delivery_count) == ("Bad", 1)
    assert dead.dead_letter_description.startswith(r"\x00\ud800xxx")


async def test_without_abandon_delay_the_worker_holds_the_message_but_no_handler(
    queue_client, queue, queue_clock
):
    lacking = qr.Capabilities("x", limits={}, unsupported={"abandon_delay": "", "release": ""})
    connection_of(queue_client).capabilities = lacking
    seen = []

    async def handle(message):
        seen.append(message.text)
        assert len(seen) > 1

    await queue.send_batch(["fails once", "next"])
    async with working(queue, handle, backoff=5):
        await eventually(lambda: len(seen) == 2)
        await reaches(queue, "locked", 1)
        queue_clock.advance(5)
        await drained(queue)
    assert seen == ["fails once", "next", "fails once"]


async def test_quick_handlers_share_round_trips(queue_client, queue):
    await queue.send_batch("x" for _ in range(1000))
    faults = Faults(queue_client)
    async with working(queue, functools.partial(record, [])):
        await drained(queue)
    assert len(faults.calls["receive"]) + len(faults.calls["settle"]) < 500


@pytest.mark.parametrize("concurrency", [1, 3])
async def test_a_worker_asks_for_as_long_as_a_handler_is_free(
    queue_client, queue, monkeypatch, concurrency
):
    monkeypatch.setattr(message_loop, "STALLED_SECONDS", 1000)
    faults, started, go = Faults(queue_client), asyncio.Queue(), asyncio.Event()

    async def handle(message):
        started.put_nowait(message)
        await go.wait()

    async with working(queue, handle, concurrency=concurrency):
        for _ in range(concurrency):
            await queue.send("x")
            await asyncio.wait_for(started.get(), 10)
        await queue.send("for another worker")
        assert await count(queue, "active") == 1
        assert [call[1] for call in faults.calls["receive"]] == list(range(concurrency, 0, -1))
        go.set()
        await drained(queue)


@pytest.fixture
async def stuck_with_more_fetched(queue, monkeypatch):
    monkeypatch.setattr("queue_runtime._worker.run.PREFETCH_SECONDS", 1000)
    monkeypatch.setattr(message_loop, "STALLED_SECONDS", 1000)
    stuck, go = asyncio.Event(), asyncio.Event()

    async def handle(message):
        if message.text == "slow":
            stuck.set()
            await go.wait()

    await queue.send_batch(["quick", "slow", *["ahead"] * 5])
    return handle, stuck, go


async def test_stopping_finishes_what_runs_and_releases_the_rest(queue, stuck_with_more_fetched):
    handle, stuck, go = stuck_with_more_fetched
    async with working(queue, handle) as worker:
        await stuck.wait()
        await reaches(queue, "locked", 6)
        worker.stop()
        await reaches(queue, "locked", 1)
        go.set()
    assert [(m.text, m.delivery_count) for m in await queue.receive(9)] == [("ahead", 1)] * 5


async def test_messages_behind_a_slow_one_go_back(queue, stuck_with_more_fetched, monkeypatch):
    monkeypatch.setattr(message_loop, "STALLED_SECONDS", 0.05)
    handle, stuck, go = stuck_with_more_fetched
    async with working(queue, handle):
        await stuck.wait()
        await reaches(queue, "active", 5)
        go.set()
        await drained(queue)


async def test_cancelling_abandons_what_runs_and_releases_the_rest(queue, stuck_with_more_fetched):
    handle, stuck, _ = stuck_with_more_fetched
    running = asyncio.create_task(qr.Worker(queue, handle).run())
    await stuck.wait()
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    left = [(m.text, m.delivery_count) for m in await queue.receive(9)]
    assert left == [("slow", 2), *[("ahead", 1)] * 5]


async def test_one_lost_lock_does_not_fail_the_completions_beside_it(queue):
    seen, together = [], asyncio.Barrier(3)

    async def handle(message):
        seen.append(message.text)
        if message.text == "b":
            await queue.complete(message)
        await together.wait()

    await queue.send_batch(["a", "b", "c"])
    async with working(queue, handle, concurrency=3):
        await drained(queue)
    assert seen == ["a", "b", "c"]


async def test_outages_are_waited_out(queue_client, queue):
    seen, faults = [], Faults(queue_client)
    await queue.send("a")
    for method in ("get_queue", "receive", "settle"):
        faults.fail(method, qr.ConnectionFailed("away"))
    async with working(queue, functools.partial(record, seen)):
        await drained(queue)
    assert seen == ["a"]


async def test_a_permanent_error_ends_the_run(queue_client, queue):
    with pytest.raises(qr.QueueNotFound):
        await qr.Worker(queue_client.queue("absent"), print).run()
    Faults(queue_client).fail("receive", qr.Unauthorized("revoked"))
    with pytest.raises(qr.Unauthorized):
        await qr.Worker(queue, print).run()


@pytest.mark.parametrize("sessions", [False, True])
async def test_a_worker_needs_no_right_to_read_the_definition(queue_client, sessions):
    seen, queue = [], await new_queue(queue_client, sessions=sessions)
    await queue.send(qr.Message("a", session_id="s"))
    Faults(queue_client).fail("get_queue", qr.Unauthorized("listen only"))
    async with working(queue, lambda message: seen.append(message.delivery_count)):
        await drained(queue)
    assert seen == [1]


async def test_a_stop_before_the_run_is_kept(queue):
    await queue.send("a")
    worker = qr.Worker(queue, print)
    worker.stop()
    await worker.run()
    assert await count(queue, "active") == 1


async def test_a_programs_own_sigterm_handler_is_left_alone(queue):
    during = []

    async def handle(_):
        during.append(signal.getsignal(signal.SIGTERM))

    original = signal.getsignal(signal.SIGTERM)
    try:
        for installed in (signal.SIG_DFL, signal.SIG_IGN):
            signal.signal(signal.SIGTERM, installed)
            await queue.send("a")
            async with working(queue, handle):
                await drained(queue)
            assert signal.getsignal(signal.SIGTERM) is installed
    finally:
        signal.signal(signal.SIGTERM, original)
    assert callable(during[0])
    assert during[1] is signal.SIG_IGN
