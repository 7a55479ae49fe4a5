"""`receive(complete=…)`, `complete(wait=False)` and `stream()`."""

from contextlib import aclosing

import pytest

import queue_runtime as qr
from tests.contract.rig import in_session, needs, on_shared_loop, texts, timed
from tests.support.client_faults import eventually

pytestmark = on_shared_loop


async def test_a_receive_completes_what_it_is_given(rig):
    queue = await rig.queue("a", "b", "c")
    done = await rig.take(queue, 2)
    [last] = await queue.receive(wait=20, complete=done)
    assert await queue.receive(complete=last) == []
    assert sorted(texts([*done, last])) == ["a", "b", "c"]
    await rig.assert_counts(queue, active=0, locked=0)


async def test_a_receive_whose_completion_fails_takes_nothing_and_does_not_wait(rig):
    queue = await rig.queue("a")
    await queue.complete(done := await rig.one(queue))
    with pytest.raises(qr.LockLost):
        await queue.receive(wait=3_000, complete=[done])
    await queue.send("b")
    with pytest.raises(qr.LockLost):
        await queue.receive(wait=3_000, complete=[done])
    [kept] = await queue.receive(wait=20)
    assert (kept.text, kept.delivery_count) == ("b", 1)


async def test_closing_confirms_unawaited_completions_and_raises_for_one_that_failed(rig, caplog):
    queue = await rig.queue("a", "b", "c")
    if (client := await rig.another_client()) is rig.client:
        pytest.skip("closing the only client would take the queue with it")
    own = client.queue(queue.name)
    messages = await rig.take(own, 3)
    await own.complete(messages[1])
    for message in messages:
        await own.complete(message, wait=False)
    with pytest.raises(qr.LockLost, match="failed for 1 of"):
        await client.close()
    failed = [
        r.message_id for r in caplog.records if r.__dict__.get("event") == "completion_failed"
    ]
    assert failed == [messages[1].message_id]
    await rig.assert_counts(queue, active=0, locked=0)


async def consume(receiver, count):
    seen = []
    async with aclosing(receiver.stream(prefetch=3)) as stream:
        async for message in stream:
            await receiver.complete(message, wait=False)
            seen.append(message.text)
            if len(seen) == count:
                return sorted(seen)


async def emptied(queue):
    async def is_empty():
        stats = await queue.stats()
        return not (stats.active or stats.locked or stats.dead_lettered)

    await eventually(is_empty)


async def test_a_queue_and_its_dead_letters_stream(rig):
    queue = await rig.queue(*"abcd")
    for message in await rig.take(queue, 4):
        await queue.dead_letter(message, "Bad")
    await queue.send_batch(list("wxyz"))
    assert await consume(queue, 4) == list("wxyz")
    assert await consume(queue.dead_letters, 4) == list("abcd")
    await emptied(queue)
    assert [message async for message in queue.stream(wait=0)] == []


@needs("topics")
async def test_a_subscription_streams(rig):
    topic = await rig.topic("all")
    await topic.send_batch(list("abcd"))
    assert await consume(topic.subscription("all"), 4) == list("abcd")
    await emptied(topic.subscription("all"))


async def test_a_stream_that_ends_gives_back_what_it_prefetched(rig):
    queue = await rig.queue(*"abc")
    async with aclosing(queue.stream(prefetch=3)) as stream:
        await queue.complete(first := await anext(stream))
    rest = await rig.take(queue, 2)
    assert sorted(texts([first, *rest])) == list("abc")
    if rig.client.capabilities["release"] == "native":
        assert [message.delivery_count for message in rest] == [1, 1]


@timed
async def test_a_stream_hands_out_no_message_whose_lock_has_expired(rig):
    queue = await rig.queue("a", "b", lock_duration=5)
    async with aclosing(queue.stream(prefetch=2)) as stream:
        await queue.complete(await anext(stream))
        await rig.outlast(5)
        await queue.complete(await anext(stream))
    await rig.assert_counts(queue, active=0, locked=0)


async def test_a_session_stream_brings_an_abandoned_message_before_those_it_prefetched(rig):
    queue = await rig.queue(*in_session("s", *"abc"), sessions=True)
    seen = []
    while "c" not in seen:
        async with await rig.accept(queue) as session, aclosing(session.stream(3)) as stream:
            async for message in stream:
                seen.append(message.text)
                if seen == ["a", "b"]:
                    await session.abandon(message)
                else:
                    await session.complete(message, wait=False)
                if message.text == "c":
                    assert message.delivery_count == 1
                    break
    assert seen == list("abbc")
    await rig.assert_counts(queue, active=0, locked=0)


async def test_a_session_goes_on_in_order_after_its_stream_is_left(rig):
    queue = await rig.queue(*in_session("s", *"abcd"), sessions=True)
    async with await rig.accept(queue) as session:
        stream = session.stream(prefetch=3)
        seen, last = [], [await anext(stream)]
        while last:
            seen += last
            last = await session.receive(wait=0 if len(seen) == 4 else 20, complete=last)
        await stream.aclose()
    seen += await rig.work_through(queue, 4 - len(seen))
    assert texts(seen) == list("abcd")


@needs("halt_sessions")
async def test_a_session_stream_stops_at_a_dead_letter_that_halts_it(rig):
    queue = await rig.queue(*in_session("s", *"abc"), sessions=True, halt_sessions=True)
    seen = []
    async with await rig.accept(queue) as session:
        async for message in session.stream(prefetch=3, wait=0):
            seen.append(message.text)
            await session.dead_letter(message, "Bad")
    assert seen == ["a"]


@needs("transactions")
async def test_a_session_stream_sees_an_abandon_in_a_transaction(rig):
    queue = await rig.queue(*in_session("s", *"ab"), sessions=True)
    async with await rig.accept(queue) as session, aclosing(session.stream(2)) as stream:
        async with rig.client.transaction() as tx:
            tx.abandon(session, await anext(stream))
        assert texts([await anext(stream), await anext(stream)]) == list("ab")
