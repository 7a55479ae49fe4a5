"""What the contract suite cannot see of streams and unawaited completions: cost, bounds, faults."""

import asyncio
import subprocess
import sys
from contextlib import aclosing

import pytest

import queue_runtime as qr
from queue_runtime._client import stream as streams
from queue_runtime._client import unawaited
from queue_runtime._protocols.native.records import RecordWriter
from queue_runtime._worker import message_loop
from queue_runtime_broker.engine.commit.round import Round
from tests.support.client_faults import Faults, eventually
from tests.support.moto import sqs_url
from tests.support.native import unique
from tests.support.proxy import Proxy
from tests.support.server import ServerThread
from tests.support.workers import drained, new_queue, working


@pytest.fixture
def queue_options():
    return {"retry": False, "circuit_breaker": False}


@pytest.fixture(scope="module")
def server():
    with ServerThread() as running:
        yield running


async def filled(client, bodies, **settings):
    queue = await new_queue(client, unique(), **settings)
    session_id = "s" if settings.get("sessions") else None
    await queue.send_batch(qr.Message(body, session_id=session_id) for body in bodies)
    return queue


@pytest.mark.parametrize("sessions", [False, True])
async def test_a_receive_and_its_completions_are_one_frame_and_one_commit(
    server, monkeypatch, sessions
):
    async with qr.connect(server.url) as client:
        queue = await filled(client, "ab", sessions=sessions)
        receiver = await queue.accept_session() if sessions else queue
        first = await receiver.receive()
        store, commits, frames = server.context.engine.store, [], []
        append, take = store.append, RecordWriter._take
        monkeypatch.setattr(store, "append", lambda rows: commits.append(rows) or append(rows))
        monkeypatch.setattr(RecordWriter, "_take", lambda self: frames.append(self) or take(self))
        [second] = await receiver.receive(wait=5, complete=first)
        assert (second.text, len(commits)) == ("b", 1)
        assert frames.count(frames[0]) == 1


@pytest.mark.parametrize("concurrency", [1, 4])
async def test_a_worker_asks_again_in_time_to_share_the_next_sends_commit(monkeypatch, concurrency):
    monkeypatch.setattr("queue_runtime._worker.run.PREFETCH_SECONDS", 1_000)
    monkeypatch.setattr(message_loop, "LINGER_SECONDS", 1_000)
    # A pause of this process must not change the order of the loop's turns.
    monkeypatch.setattr(message_loop, "_YIELD_AFTER_SECONDS", 1_000)
    monkeypatch.setattr(message_loop, "STALLED_SECONDS", 1_000)
    monkeypatch.setattr("queue_runtime_broker.engine.commit.round.RECENT_ROW_MS", 10**6)
    handled, network, commits, seal = asyncio.Queue(), asyncio.Lock(), [], Round.seal

    def record(round, *arguments):
        commits.append([type(call.command).__name__ for call in round._calls])
        return seal(round, *arguments)

    def one_by_one(call):
        """The broker has dealt with each call before the next arrives, as a quick one would."""

        async def arrive(*arguments):
            async with network:
                for _ in range(30):
                    await asyncio.sleep(0)
            return await call(*arguments)

        return arrive

    async def handle(message):
        handled.put_nowait(message)

    async def send_one_at_a_time(count):
        for _ in range(count):
            await queue.send("x")
            await handled.get()

    async with qr.connect("memory://") as client:
        queue, faults = await new_queue(client), Faults(client)
        faults.send, faults.receive = one_by_one(faults.send), one_by_one(faults.receive)
        async with working(queue, handle, concurrency=concurrency):
            await send_one_at_a_time(2)
            with monkeypatch.context() as patched:
                patched.setattr(Round, "seal", record)
                await send_one_at_a_time(20)
            await send_one_at_a_time(29)  # This fills the batch of completions.
    assert [sorted(calls) for calls in commits if calls] == [["Receive", "Send"]] * 20


async def test_bad_arguments_are_refused_before_anything_is_done(queue_client):
    queue = await filled(queue_client, "ab")
    held, peeked = await queue.receive(), await queue.peek()
    for arguments in ({"complete": "a"}, {"complete": held + peeked}, {"wait": -1}):
        with pytest.raises(qr.InvalidArgument):
            await queue.receive(**{"complete": held, **arguments})
    for message, wait in ((peeked[0], False), (held[0], 5)):
        with pytest.raises(qr.InvalidArgument):
            await queue.complete(message, wait=wait)
    for arguments in ({"prefetch": -1}, {"prefetch": 1_001}, {"wait": "soon"}):
        with pytest.raises(qr.InvalidArgument, match=next(iter(arguments))):
            queue.stream(**arguments)
    stats = await queue.stats()
    assert (stats.active, stats.locked) == (1, 1)


async def test_unawaited_completions_are_bounded_and_outlast_an_outage(queue_client, monkeypatch):
    monkeypatch.setattr(unawaited, "MAX_UNCONFIRMED", 3)
    queue = await filled(queue_client, "abcd")
    faults, (*first, last) = Faults(queue_client), await queue.receive(4)
    faults.fail("settle", *[qr.ConnectionFailed("down")] * 1_000)
    for message in first:
        await queue.complete(message, wait=False)
    over = asyncio.create_task(queue.complete(last, wait=False))
    await eventually(lambda: len(faults.calls["settle"]) > 1)
    assert not over.done()
    faults.heal()
    await over
    await drained(queue)
    assert {len(call[1]) for call in faults.calls["settle"][:-1]} == {3}


async def test_closing_in_an_outage_raises_but_hides_no_other_exception(caplog):
    async def fail_to_complete(client):
        queue = await filled(client, "a")
        Faults(client).fail("settle", *[qr.ConnectionFailed("down")] * 1_000)
        await queue.complete((await queue.receive())[0], wait=False)

    with pytest.raises(qr.QueueError, match=r"failed for 1 of.*down"):
        async with qr.connect("memory://", retry=False) as client:
            await fail_to_complete(client)
    with pytest.raises(ZeroDivisionError):
        async with qr.connect("memory://", retry=False) as client:
            await fail_to_complete(client)
            raise ZeroDivisionError
    assert caplog.text.count("could not complete message") == 2


async def test_a_session_completes_nothing_behind_a_completion_that_failed(queue_client):
    queue = await filled(queue_client, "abc", sessions=True)
    faults = Faults(queue_client)
    async with await queue.accept_session() as session:
        a, b, c = await session.receive(3)
        faults.fail("settle", qr.StorageError("broken"))
        await session.complete(a, wait=False)
        for call in (session.complete(b), session.complete(c, wait=False), session.receive()):
            with pytest.raises(qr.SessionLockLost, match="broken"):
                await call
    async with await queue.accept_session() as session:
        assert [message.text for message in await session.receive(3)] == list("abc")


async def test_a_session_does_not_skip_what_it_could_not_release(queue_client, monkeypatch, caplog):
    queue = await filled(queue_client, "abc", sessions=True)
    async with await queue.accept_session() as session:
        first = await session.receive()

        async def fail_after_the_receive(*_):
            while (await queue.stats()).locked < 2:
                pass
            raise qr.ConnectionFailed("down")

        with monkeypatch.context() as patched, pytest.raises(qr.ConnectionFailed):
            patched.setattr(Faults(queue_client), "settle", fail_after_the_receive)
            await session.receive(complete=first)
        assert "could not release" in caplog.text
        assert [message.text for message in await session.receive(complete=first)] == ["b"]


@pytest.mark.parametrize("sessions", [False, True])
async def test_prefetched_messages_are_renewed(queue_client, queue_clock, sessions):
    queue = await filled(queue_client, "ab", sessions=sessions, lock_duration=3)
    receiver = await queue.accept_session() if sessions else queue
    calls = Faults(queue_client).calls
    async with aclosing(receiver.stream(prefetch=2)) as stream:
        await receiver.complete(await anext(stream))
        for renewals in range(1, 5):
            queue_clock.advance(1)
            await eventually(lambda n=renewals: len(calls["renew"] + calls["renew_session"]) == n)
            await queue.stats()
        await receiver.complete(second := await anext(stream))
    assert (second.delivery_count, len(calls["settle"])) == (1, 2)


async def test_a_stalled_stream_releases_and_then_goes_on(queue_client, queue_clock):
    queue = await filled(queue_client, "abc")
    async with aclosing(queue.stream(prefetch=3, wait=0)) as stream:
        await queue.complete(await anext(stream))
        queue_clock.advance(streams.STALLED_SECONDS)
        [taken] = await queue.receive(wait=60)
        assert [(m.text, m.delivery_count) async for m in stream] == [("c", 1)]
    assert (taken.text, taken.delivery_count) == ("b", 1)


async def test_closing_ends_streams_and_releases_what_they_hold(server):
    async with qr.connect(server.url) as other:
        async with qr.connect(server.url) as client:
            queue = await filled(client, "abc")
            await anext(holding := queue.stream(prefetch=3))
            waiting = asyncio.ensure_future(anext(queue.dead_letters.stream(), "ended"))
            await queue.stats()
        assert (await waiting, await anext(holding, "ended")) == ("ended", "ended")
        assert [m.delivery_count for m in await other.queue(queue.name).receive(9)] == [1, 1]


async def test_a_session_stream_keeps_its_order_when_replies_are_lost(server):
    bodies, seen = [str(number) for number in range(12)], []
    async with Proxy(server.port) as proxy, qr.connect(proxy.url, retry=False) as client:
        queue = await filled(client, bodies, sessions=True, lock_duration=3_600)
        async with await queue.accept_session() as session:
            async for message in session.stream(prefetch=3):
                seen.append(message.text)
                await session.complete(message)
                if len(seen) == len(bodies):
                    break
                if len(seen) % 3 == 0:
                    proxy.drop_reply(b"")
        assert (seen, proxy.connections) == (bodies, 4)


@pytest.mark.parametrize("sessions", [False, True])
async def test_an_encrypted_message_that_was_prefetched_is_not_taken_for_a_replay(sessions):
    crypto = qr.CryptoConfig(qr.InMemoryKeyProvider({"k": bytes(32)}, "k"), track_nonces=True)
    async with qr.connect("memory://", crypto=crypto) as client:
        queue = await filled(client, "abcd", sessions=sessions)
        receiver = await queue.accept_session() if sessions else queue
        async with aclosing(receiver.stream(prefetch=4)) as stream:
            await receiver.complete(await anext(stream), wait=False)
            second = await anext(stream)
        rest = await receiver.receive(9, complete=second)
        assert [message.text for message in rest] == ["c", "d"]


async def test_a_worker_starts_no_message_of_a_session_until_the_last_is_completed(queue_client):
    queue = await filled(queue_client, "ab", sessions=True)
    faults, seen = Faults(queue_client), []
    faults.fail("settle", *[qr.ConnectionFailed("down")] * 1_000)

    async def handle(message):
        seen.append(message.text)

    async with working(queue, handle):
        await eventually(lambda: len(faults.calls["settle"]) > 2)
        assert (seen, (await queue.stats()).locked) == (["a"], 2)
        faults.heal()
        await drained(queue)
    assert seen == ["a", "b"]


def test_a_sync_stream_releases_the_rest_when_its_loop_is_left(sync_queue_client):
    sync_queue_client.create_queue(qr.QueueDefinition("jobs"))
    queue = sync_queue_client.queue("jobs")
    queue.send_batch(list("abc"))
    for first in queue.stream(prefetch=3):  # noqa: B007
        break
    rest = queue.receive(9, complete=first)
    assert [(message.text, message.delivery_count) for message in rest] == [("b", 1), ("c", 1)]


_NEVER_CLOSES = """
import sys
import queue_runtime as qr
from queue_runtime._client import unawaited

unawaited.LINGER_SECONDS = 600
queue = qr.sync.connect(sys.argv[1]).queue(sys.argv[2])
stream = queue.stream(prefetch=3)
queue.complete(next(stream), wait=False)
"""


@pytest.mark.parametrize("on_sqs", [False, True])
async def test_a_sync_program_that_never_closes_still_settles(server, on_sqs):
    url = sqs_url(server.url) if on_sqs else server.url
    async with qr.connect(url) as client, qr.connect(server.url) as broker:
        queue = await filled(client, "abc")
        command = [sys.executable, "-c", _NEVER_CLOSES, url, queue.name]
        ended = subprocess.run(command, capture_output=True, timeout=90, check=True)
        stats = await broker.queue(queue.name).stats()
        assert (ended.stderr, stats.active, stats.locked) == (b"", 2, 0)


def test_an_event_loop_that_ends_first_logs_what_was_not_completed(server, caplog):
    async def main():
        client = await qr.connect(server.url)
        queue = await filled(client, "a")
        await queue.complete((await queue.receive())[0], wait=False)
        return client

    with asyncio.Runner() as runner:
        client = runner.run(main())
        for task in asyncio.all_tasks(runner.get_loop()):
            task.cancel()
        with pytest.raises(qr.QueueError, match="event loop ended"):
            runner.run(client.close())
    assert "close the client before that" in caplog.text
