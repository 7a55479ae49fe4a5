"""Sending, and living beside plain producers and consumers."""

from datetime import UTC, datetime

import pytest

import queue_runtime as qr
from queue_runtime._client.client import connection_of
from queue_runtime._model.arguments import Relay
from tests.contract.rig import in_session, texts
from tests.support import sqs_proxy as faults
from tests.support.sqs_frontend import string

MIB = 2**20


async def relay(client, queue, message, **placement):
    connection = connection_of(client)
    with connection.requests.borrow() as request:
        provider = await connection.provider()
        await provider.send(queue.name, [message], request, [Relay(window=3600, **placement)])


async def test_a_plain_consumer_reads_our_text_and_simple_properties(sqs):
    queue = await sqs.queue(qr.Message('{"é": 1}', properties={"kind": "push"}))
    (seen,) = sqs.bare(queue).receive()
    assert seen["Body"] == '{"é": 1}'
    assert seen["MessageAttributes"]["kind"] == string("push")


async def test_we_read_a_plain_producers_message(sqs):
    theirs = sqs.foreign(fifo=True, ContentBasedDeduplication="true")
    attributes = {"n": string("7", "Number"), "b": {"DataType": "Binary.gif", "BinaryValue": b"\0"}}
    sent = theirs.send("aGk=", group="g", MessageAttributes=attributes)
    (message,) = await sqs.drain_sessions(sqs.client.queue(theirs.name.removesuffix(".fifo")))
    assert (message.text, message.message_id, message.session_id) == (
        "aGk=",
        sent["MessageId"],
        "g",
    )
    assert message.properties == {"n": 7, "b": b"\0"}


async def test_size_is_checked_as_sqs_counts_it(strict):
    queue = await strict.queue()
    for body in (b"\xff" * (MIB * 3 // 4), "x" * (MIB - 100)):
        with pytest.raises(qr.MessageTooLarge, match="as SQS carries it"):
            await queue.send_batch(["small", body])
    assert strict.bare(queue).counts() == (0, 0, 0)
    await queue.send_batch(["x" * (MIB * 2 // 5)] * 3)
    assert strict.bare(queue).counts() == (3, 0, 0)


async def test_session_ids_that_sqs_refuses_stay_apart(strict):
    names = ["", " ", "a b", "é", "a"]
    queue = await strict.queue(*(qr.Message("x", session_id=s) for s in names), sessions=True)
    held = [await queue.accept_session() for _ in names]
    assert [session.session_id for session in held] == names


async def test_a_failed_batch_says_what_befell_each_message(sqs):
    queue = await sqs.queue()
    refused = faults.failing_entries(1, code="InvalidMessageContents", sender_fault=True)
    sqs.proxy.spoil("SendMessageBatch", refused)
    with pytest.raises(qr.BatchFailed) as caught:
        await queue.send_batch(["a", "b", "c"])
    kinds = [type(outcome) for outcome in caught.value.outcomes]
    assert kinds == [qr.SendResult, qr.InvalidArgument, qr.SendResult]
    assert sorted(sqs.bare(queue).bodies()) == ["a", "c"]


async def test_a_retry_sends_only_what_failed(sqs):
    queue = await sqs.queue()
    sqs.proxy.spoil("SendMessageBatch", faults.failing_entries(2, 5), faults.throttled)
    await queue.send_batch([str(n) for n in range(25)])
    assert sqs.bare(queue).counts() == (25, 0, 0)


async def test_a_batch_that_runs_out_of_retries_still_has_its_outcomes(sqs):
    queue = await sqs.queue()
    sqs.proxy.spoil("SendMessageBatch", faults.passing, *[faults.throttled] * 6)
    with pytest.raises(qr.BatchFailed) as caught:
        await queue.send_batch(["x"] * 15)
    assert [type(o) for o in caught.value.outcomes] == [qr.SendResult] * 10 + [qr.Throttled] * 5


async def test_nothing_is_sent_past_a_failed_message_of_its_session(sqs):
    queue = await sqs.queue(sessions=True)
    refused = faults.failing_entries(0, code="InvalidMessageContents", sender_fault=True)
    sqs.proxy.spoil("SendMessageBatch", faults.passing, refused)
    with pytest.raises(qr.BatchFailed):
        await queue.send_batch([*in_session("a", "a1", "a2", "a3"), *in_session("b", *"123")])
    assert sorted(texts(await sqs.drain_sessions(queue))) == ["1", "2", "3", "a1"]


async def test_a_send_whose_reply_was_lost_is_not_doubled_in_a_session(sqs):
    queue = await sqs.queue(sessions=True)
    sqs.proxy.spoil("SendMessage", faults.dropped_reply)
    for _ in range(2):
        await queue.send(qr.Message("same", message_id="same", session_id="s"))
    assert texts(await sqs.drain_sessions(queue)) == ["same", "same"]


async def test_a_long_schedule_is_sent_on_until_due_at_no_cost_in_deliveries(strict):
    start = strict.clock.now()
    queue = await strict.queue(qr.Message("x", message_id="m", delay=2000), max_delivery_count=1)
    for seconds in (900, 900, 199):
        strict.clock.advance(seconds)
        assert await queue.receive() == []
    strict.clock.advance(1)
    (message,) = await queue.receive()
    assert (message.message_id, message.delivery_count) == ("m", 1)
    assert message.enqueued_at.timestamp() == pytest.approx(start, abs=0.001)


async def test_a_relay_keeps_its_history(sqs):
    queue = await sqs.queue(max_delivery_count=3)
    then = datetime(2020, 1, 2, tzinfo=UTC)
    history = {"enqueued_at": then, "deliveries_used": 2}
    await relay(sqs.client, queue, qr.Message("live", message_id="1"), key="1", **history)
    why = {"dead_letter_reason": "Bad", "dead_letter_description": "very"}
    await relay(sqs.client, queue, qr.Message("dead", message_id="2"), key="2", **history, **why)

    (dead,) = await queue.dead_letters.receive(10)
    assert (dead.text, dead.enqueued_at, dead.delivery_count) == ("dead", then, 2)
    assert (dead.dead_letter_reason, dead.dead_letter_description) == ("Bad", "very")
    (live,) = await queue.receive(10)
    assert (live.text, live.enqueued_at, live.delivery_count) == ("live", then, 3)
    await queue.abandon(live)
    assert texts(await queue.dead_letters.receive(10)) == ["live"]
    with pytest.raises(qr.Unsupported, match="state="):
        await relay(sqs.client, queue, qr.Message("x", message_id="3"), key="3", deferred=True)


async def test_a_relay_is_a_duplicate_by_its_key_and_not_by_its_id(sqs):
    queue = await sqs.queue(sessions=True, duplicate_window=300)
    for body, key in [("first", "a"), ("repeat", "a"), ("second", "b")]:
        await relay(sqs.client, queue, qr.Message(body, message_id="m", session_id="s"), key=key)
    assert texts(await sqs.drain_sessions(queue)) == ["first", "second"]
