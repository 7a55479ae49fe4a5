"""Dead letters and redrive."""

import queue_runtime as qr
from tests.contract.rig import in_session, needs, on_shared_loop, texts

pytestmark = on_shared_loop


async def kill(rig, queue, count):
    for message in await rig.take(queue, count):
        await queue.dead_letter(message, "Bad")


async def test_a_message_is_dead_lettered_after_its_last_failed_delivery(rig):
    poison = qr.Message(b"\xffpoison", message_id="p", properties={"n": 1})
    queue = await rig.queue(poison, max_delivery_count=2)
    for count in (1, 2):
        message = await rig.one(queue)
        assert message.delivery_count == count
        await queue.abandon(message)
    await rig.assert_nothing(queue)
    dead = await rig.one(queue.dead_letters)
    assert (dead.message_id, dead.body, dead.properties) == ("p", b"\xffpoison", {"n": 1})
    assert (dead.dead_letter_reason, dead.delivery_count) == ("MaxDeliveryCountExceeded", 2)


@needs("dead_letter_reasons")
async def test_a_dead_letter_shows_its_last_failure(rig):
    queue = await rig.queue("poison", max_delivery_count=2)
    await queue.abandon(await rig.one(queue), reason="the first")
    await queue.abandon(await rig.one(queue), 5, ValueError("line 1: <é>"))
    dead = await rig.one(queue.dead_letters)
    assert (dead.dead_letter_reason, dead.delivery_count) == ("MaxDeliveryCountExceeded", 2)
    assert dead.dead_letter_description == (
        "Not completed in 2 deliveries. Last failure: ValueError: line 1: <é>"
    )


async def test_the_last_delivery_can_still_succeed(rig):
    queue = await rig.queue("just in time", max_delivery_count=2)
    await queue.abandon(await rig.one(queue))
    await queue.complete(await rig.one(queue))
    await rig.assert_nothing(queue)
    await rig.assert_nothing(queue.dead_letters)


@needs("dead_letter_reasons")
async def test_a_dead_letter_keeps_the_message_and_says_why(rig):
    sent = qr.Message("bad", message_id="m", subject="s", correlation_id="c", properties={"n": 1})
    queue = await rig.queue(sent)
    await queue.abandon(await rig.one(queue))
    await queue.dead_letter(await rig.one(queue), "Unparsable", "line 1: <é>")
    await rig.assert_nothing(queue)
    dead = await rig.one(queue.dead_letters)
    assert (dead.message_id, dead.text, dead.subject, dead.correlation_id) == ("m", "bad", "s", "c")
    assert (dead.properties, dead.delivery_count) == ({"n": 1}, 2)
    assert (dead.dead_letter_reason, dead.dead_letter_description) == ("Unparsable", "line 1: <é>")


async def test_a_dead_letter_stays_until_it_is_completed(rig):
    queue = await rig.queue("bad", max_delivery_count=1)
    await kill(rig, queue, 1)
    for _ in range(2):
        await queue.dead_letters.abandon(await rig.one(queue.dead_letters))
    dead = await rig.one(queue.dead_letters)
    await rig.assert_nothing(queue.dead_letters)
    await queue.dead_letters.complete(dead)
    await rig.assert_nothing(queue)
    await rig.assert_counts(queue, active=0, dead_lettered=0)


@needs("peek")
async def test_dead_letters_are_peeked_apart_from_their_queue(rig):
    queue = await rig.queue("bad")
    await kill(rig, queue, 1)
    await queue.send(qr.Message("good"))
    assert [(m.text, m.dead_letter_reason) for m in await queue.dead_letters.peek(10)] == [
        ("bad", "Bad")
    ]
    assert texts(await queue.peek(10)) == ["good"]


@needs("purge")
async def test_purging_dead_letters_leaves_the_queue(rig):
    queue = await rig.queue("bad")
    await kill(rig, queue, 1)
    await queue.send(qr.Message("good"))
    await queue.dead_letters.purge()
    await rig.assert_counts(queue, active=1, dead_lettered=0)
    assert (await rig.one(queue)).text == "good"


@needs("redrive")
async def test_redrive_gives_a_message_a_fresh_start(rig):
    queue = await rig.queue(qr.Message("again", message_id="m", properties={"n": 1}))
    await queue.abandon(await rig.one(queue))
    await kill(rig, queue, 1)
    assert await queue.dead_letters.redrive() == 1
    message = await rig.one(queue)
    assert (message.message_id, message.text, message.properties) == ("m", "again", {"n": 1})
    assert (message.delivery_count, message.dead_letter_reason) == (1, None)
    assert await queue.dead_letters.redrive() == 0
    await rig.assert_counts(queue, dead_lettered=0)


@needs("redrive")
async def test_redrive_can_pick_messages_by_id(rig):
    queue = await rig.queue(*(qr.Message(name, message_id=name) for name in "abc"))
    await kill(rig, queue, 3)
    assert await queue.dead_letters.redrive([]) == 0
    assert await queue.dead_letters.redrive(["a", "c", "unknown"]) == 2
    assert sorted(texts(await rig.take(queue, 2))) == ["a", "c"]
    await rig.assert_nothing(queue)
    assert (await rig.one(queue.dead_letters)).text == "b"


@needs("redrive", "sessions", "duplicate_detection")
async def test_redrive_keeps_a_sessions_order_and_is_no_duplicate(rig):
    messages = [qr.Message(name, message_id=name, session_id="s") for name in "abc"]
    queue = await rig.queue(*messages, sessions=True, duplicate_window=300)
    for _ in messages:
        async with rig.head(queue) as (session, message):
            await session.dead_letter(message, "Bad")
    assert await queue.dead_letters.redrive() == 3
    again = await rig.work_through(queue, 3)
    assert [(m.message_id, m.session_id) for m in again] == [("a", "s"), ("b", "s"), ("c", "s")]


@needs("redrive", "named_sessions")
async def test_redrive_restores_send_order_whatever_order_messages_died_in(rig):
    queue = await rig.queue(*in_session("s", "a", "b", "c"), sessions=True)
    async with await rig.accept(queue, "s") as session:
        for message in reversed(await rig.take(session, 3)):
            await session.dead_letter(message, "Bad")
    assert await queue.dead_letters.redrive() == 3
    assert texts(await rig.work_through(queue, 3)) == ["a", "b", "c"]
