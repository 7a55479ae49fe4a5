import asyncio
import socket
import sqlite3
from contextlib import closing

import pytest

import queue_runtime as qr
from queue_runtime._client.client import connection_of
from queue_runtime._middleware import retry as guarded
from tests.support.client_faults import Faults, eventually
from tests.support.server import ServerProcess
from tests.support.workers import new_queue

AWAY = qr.ConnectionFailed("away")


@pytest.fixture
def queue_options():
    return {
        "retry": qr.RetryPolicy(max_attempts=3, initial_delay=0),
        "circuit_breaker": qr.CircuitBreaker(failure_threshold=2, success_threshold=2, timeout=10),
    }


@pytest.fixture
async def queue(queue_client):
    return await new_queue(queue_client)


@pytest.fixture
def faults(queue_client, queue):
    return Faults(queue_client)


@pytest.fixture
def circuit(queue_client, queue_clock):
    circuit = connection_of(queue_client).retrying.circuit
    circuit._now = queue_clock.now
    return circuit


@pytest.mark.parametrize(
    ("backoff", "delays"),
    [("exponential", [1, 2, 4, 5]), ("linear", [1, 2, 3, 4]), (lambda n: 7 - n, [5, 5, 4, 3])],
)
def test_backoff(backoff, delays):
    policy = qr.RetryPolicy(backoff=backoff, initial_delay=1, max_delay=5, jitter=False)
    assert [policy.delay(failures) for failures in (1, 2, 3, 4)] == delays


def test_jitter_spreads_delays_below_the_maximum():
    delays = {qr.RetryPolicy(max_delay=8, jitter=0.25).delay(10**6) for _ in range(50)}
    assert len(delays) > 40
    assert 6 <= min(delays) < max(delays) <= 8


async def test_a_send_whose_reply_was_lost_is_stored_once(queue_server, queue_options):
    async with qr.connect(queue_server.url, **queue_options) as client:
        queue, faults = await new_queue(client), Faults(client)
        faults.fail("send", AWAY, qr.OutcomeUnknown("lost"), after_effect=True)
        await queue.send("once")
        assert (len(faults.calls["send"]), (await queue.stats()).active) == (3, 1)


@pytest.mark.parametrize("error", [qr.Unauthorized("no"), qr.QueueFull("full")])
async def test_an_answer_is_neither_retried_nor_held_against_the_provider(
    queue, faults, circuit, error
):
    faults.fail("send", *[error] * 3)
    for _ in range(3):
        with pytest.raises(type(error)):
            await queue.send("a")
    assert (len(faults.calls["send"]), circuit.state) == (3, "closed")


async def test_a_later_refusal_does_not_hide_a_doubtful_attempt(queue, faults):
    faults.fail("send", qr.OutcomeUnknown("maybe"), AWAY, qr.Throttled("nothing done"))
    with pytest.raises(qr.OutcomeUnknown):
        await queue.send("a")


async def test_no_retry_starts_after_the_broker_may_have_forgotten(queue, faults, monkeypatch):
    monkeypatch.setattr(guarded, "RETRY_WINDOW_SECONDS", 0)
    faults.fail("send", AWAY)
    with pytest.raises(qr.ConnectionFailed):
        await queue.send("a")


async def test_a_retried_receive_waits_only_for_what_is_left(queue, faults):
    await queue.send("a")
    faults.fail("receive", AWAY)
    assert await queue.receive(wait=30)
    first, second = (arguments[2] for arguments in faults.calls["receive"])
    assert 0 < second < first == 30


async def test_a_doubtful_purge_is_not_repeated_and_a_doubtful_delete_succeeds(
    queue_client, queue, faults
):
    faults.fail("purge", qr.OutcomeUnknown("maybe"))
    with pytest.raises(qr.OutcomeUnknown):
        await queue.purge()
    faults.fail("delete_queue", AWAY, after_effect=True)
    await queue_client.delete_queue("jobs")
    with pytest.raises(qr.QueueNotFound):
        await queue_client.delete_queue("jobs")


async def test_a_repeated_delete_spares_the_fifo_queue_of_the_same_name(queue_client, faults):
    await queue_client.create_queue(qr.QueueDefinition("mail"))
    await queue_client.create_queue(qr.QueueDefinition("mail.fifo", sessions=True))
    faults.fail("delete_queue", AWAY, after_effect=True)
    with pytest.raises(qr.OutcomeUnknown, match=r"mail\.fifo"):
        await queue_client.delete_queue("mail")
    assert (await queue_client.get_queue("mail.fifo")).sessions


async def trip(queue, faults):
    faults.fail("stats", *[AWAY] * 6)
    for _ in range(2):
        with pytest.raises(qr.ConnectionFailed):
            await queue.stats()


async def test_the_breaker_opens_half_opens_and_closes(queue, faults, circuit, queue_clock):
    await trip(queue, faults)
    with pytest.raises(qr.CircuitOpen, match="away"):
        await queue.send("a")
    assert not faults.calls["send"]

    queue_clock.advance(10)
    assert circuit.state == "half_open"
    faults.fail("send", AWAY)
    with pytest.raises(qr.ConnectionFailed):
        await queue.send("a")
    assert circuit.state == "open"

    queue_clock.advance(10)
    trial, refused = await asyncio.gather(queue.send("a"), queue.send("b"), return_exceptions=True)
    assert (type(trial), type(refused), circuit.state) == (
        qr.SendResult,
        qr.CircuitOpen,
        "half_open",
    )
    await queue.send("c")
    assert circuit.state == "closed"


async def test_a_success_resets_the_count(queue, faults, circuit):
    for _ in range(3):
        faults.fail("stats", *[AWAY] * 3)
        with pytest.raises(qr.ConnectionFailed):
            await queue.stats()
        await queue.stats()
    assert circuit.state == "closed"


async def test_a_long_poll_does_not_hold_the_trial(queue, faults, circuit, queue_clock):
    await trip(queue, faults)
    queue_clock.advance(10)
    receiving = asyncio.create_task(queue.receive(wait=60))
    await eventually(lambda: faults.calls["receive"])
    await queue.send("a")
    assert [message.text for message in await receiving] == ["a"]


@pytest.mark.parametrize("scheme", ["http", "postgresql"])
async def test_a_server_that_never_answers_times_out(scheme):
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(qr.ConnectionFailed):
        url = f"{scheme}://127.0.0.1:{silent.getsockname()[1]}"
        await asyncio.wait_for(qr.connect(url, timeout=0.2, retry=False), 8)


async def test_a_locked_database_times_out_and_the_call_is_not_repeated(tmp_path):
    async with qr.connect(f"sqlite:///{tmp_path}/q.db", timeout=60) as client:
        queue, faults = await new_queue(client), Faults(client)
        connection_of(client).retrying._seconds = 0.2
        with closing(sqlite3.connect(tmp_path / "q.db")) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(qr.OutcomeUnknown, match="did not answer"):
                await queue.send("a")
        assert len(faults.calls["send"]) == 1


async def test_the_breaker_and_a_worker_outlive_a_real_server_restart(tmp_path):
    options = {"retry": False, "circuit_breaker": qr.CircuitBreaker(failure_threshold=2, timeout=1)}
    database = f"sqlite:///{tmp_path}/q.db"
    seen = []

    async def handle(message):
        seen.append(message.text)

    with ServerProcess(tmp_path, database=database) as server:
        client = await qr.connect(server.url, **options)
        consumer = await qr.connect(server.url, **options)
        queue = await new_queue(client)
        worker = qr.Worker(consumer.queue("jobs"), handle)
        running = asyncio.create_task(worker.run())
        await queue.send("before")
        await eventually(lambda: seen)
        server.kill()

    async with client, consumer:
        for expected in (qr.ConnectionFailed, qr.ConnectionFailed, qr.CircuitOpen):
            with pytest.raises(expected):
                await queue.stats()
        assert not (await client.health()).healthy

        async def has_recovered():
            await asyncio.gather(queue.stats(), return_exceptions=True)
            health = await client.health()
            return health.healthy and health.circuit == "closed"

        with ServerProcess(tmp_path, database=database, port=server.port):
            await eventually(has_recovered)
            await queue.send("after")
            await eventually(lambda: "after" in seen)
            worker.stop()
            await running
    assert seen == ["before", "after"]


async def test_throttling_never_opens_the_breaker(queue, faults, circuit):
    faults.fail("send", *[qr.Throttled("busy")] * 9)
    for _ in range(3):
        with pytest.raises(qr.Throttled):
            await queue.send("x")
    assert (circuit.state, circuit.failures) == ("closed", 0)
    await queue.send("x")
