"""What Service Bus lacks: delayed abandons, redrive, purge and relays."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

import queue_runtime as qr
from queue_runtime._model.arguments import Relay
from queue_runtime._providers.servicebus import limits, queue_admin, retries
from queue_runtime._providers.servicebus.receiver_link import ReceiverLink
from queue_runtime._providers.servicebus.receiving import EntityReceiver
from tests.contract.rig import in_session, texts
from tests.support.servicebus_frontend import ADMIN, LISTENER, SENDER


async def let_pass(bus, seconds, renewed):
    """Move time in steps, each time waiting for the lock's holder to renew it."""
    for _ in range(seconds // 10):
        await bus.until(lambda: any(t.due <= bus.clock.now() + 10 for t in own_timers(bus)))
        before = renewed()
        bus.clock.advance(10)
        await bus.until(lambda before=before: renewed() > before)


def own_timers(bus):
    return [t for t in bus.clock._pending.copy() if t.loop is asyncio.get_running_loop()]


async def test_a_delayed_copy_is_no_duplicate_and_keeps_the_count_to_the_limit(bus):
    sent = qr.Message("x", message_id="m", properties={"n": 1})
    queue = await bus.queue(sent, duplicate_window=3600, max_delivery_count=4)
    first = message = await bus.one(queue)
    for count, delay in [(1, 5), (2, 0), (3, 5), (4, 5)]:
        assert (message.message_id, message.delivery_count) == ("m", count)
        assert (message.properties, message.enqueued_at) == ({"n": 1}, first.enqueued_at)
        await queue.abandon(message, delay)
        bus.clock.advance(5)
        message = next(iter(await queue.receive()), None)
    assert message is None
    dead = await bus.one(queue.dead_letters)
    assert (dead.message_id, dead.delivery_count) == ("m", 4)
    assert dead.dead_letter_reason == "MaxDeliveryCountExceeded"


@pytest.mark.parametrize(
    ("key", "delivered"), [(ADMIN, ["x"]), (LISTENER, [])], ids=["manage", "listen"]
)
async def test_a_raised_delivery_limit_applies_to_copies_where_it_can_be_read(bus, key, delivered):
    queue = await bus.queue(max_delivery_count=2)
    await bus.relay(queue, relayed("x", deliveries_used=2))
    await bus.client.update_queue(qr.QueueDefinition(queue.name, max_delivery_count=50))
    assert texts(await (await bus.seen_by(queue, key)).receive()) == delivered
    assert bus.counts(queue).dead_lettered == 1 - len(delivered)


async def test_a_delay_outlives_its_client_and_does_not_extend_the_ttl(bus):
    queue = await bus.queue(qr.Message("x", ttl=20))
    client = await bus.connect()
    await client.queue(queue.name).abandon(await bus.one(client.queue(queue.name)), delay=15)
    await client.close()
    assert await queue.receive() == []
    bus.clock.advance(15)
    assert [m.ttl for m in await queue.peek()] == [20]
    bus.clock.advance(6)
    assert await queue.receive() == []
    assert (await bus.one(queue.dead_letters)).dead_letter_reason == "TTLExpiredException"


@pytest.mark.parametrize("lost_at_once", [True, False])
async def test_a_delay_with_a_lost_lock_leaves_no_copy(bus, monkeypatch, lost_at_once):
    queue = await bus.queue("x")
    message = await bus.one(queue)
    settle = EntityReceiver.settle

    async def too_late(*arguments):
        bus.clock.advance(31)
        await settle(*arguments)

    monkeypatch.setattr(EntityReceiver, "settle", too_late)
    bus.clock.advance(31 * lost_at_once)
    with pytest.raises(qr.LockLost):
        await queue.abandon(message, delay=600)
    assert [m.state for m in await queue.peek(9)] == ["active"]


@pytest.mark.parametrize("first_try", ["cancelled", "still waiting"])
async def test_a_repeated_delay_does_not_cancel_the_only_copy(bus, monkeypatch, first_try):
    queue = await bus.queue("x")
    message = await bus.one(queue)
    settle, completed, heard = ReceiverLink.settle, asyncio.Event(), asyncio.Event()

    async def slow_to_hear(*arguments):
        answers = await settle(*arguments)
        completed.set()
        await heard.wait()
        return answers

    monkeypatch.setattr(ReceiverLink, "settle", slow_to_hear)
    first = asyncio.create_task(queue.abandon(message, delay=60))
    await completed.wait()
    if first_try == "cancelled":
        first.cancel()
    with pytest.raises(qr.LockLost):
        await queue.abandon(message, delay=60)
    heard.set()
    await asyncio.wait([first])
    assert [m.state for m in await queue.peek(9)] == ["scheduled"]


async def test_delays_that_come_together_share_one_read_of_the_definition(bus, monkeypatch):
    monkeypatch.setattr(queue_admin, "_CURRENT_SECONDS", 0)
    proxy = await bus.proxy()
    queue = await bus.seen_by(await bus.queue(), through=proxy)
    admin = (await bus.provider(qr.Client(queue._connection)))._admin
    await admin.cached(queue.name)
    proxy.requests.clear()
    answers = await asyncio.gather(*(admin.may_detect_duplicates(queue.name) for _ in range(20)))
    assert (set(answers), len(proxy.requests)) == ({False}, 1)


async def test_a_queue_made_anew_with_duplicate_detection_loses_no_copy(bus, monkeypatch):
    monkeypatch.setattr(queue_admin, "_CURRENT_SECONDS", 0)
    queue = await bus.queue("x")
    operator = await bus.connect()
    await operator.delete_queue(queue.name)
    await operator.create_queue(qr.QueueDefinition(queue.name, duplicate_window=600))
    await queue.send("y")
    await queue.abandon(await bus.one(queue), delay=1)
    assert texts(await queue.peek(9)) == ["y"]


async def test_a_listener_delays_by_keeping_the_lock(bus):
    queue = await bus.queue("x")
    listener = await bus.seen_by(queue, LISTENER)
    message = await bus.one(listener)
    delivery = (
        (await bus.provider(qr.Client(listener._connection)))
        ._receiver(listener._source)
        .find(message)
    )
    await listener.abandon(message, delay=65)
    with pytest.raises(qr.LockLost):
        await listener.complete(message)
    await let_pass(bus, 60, lambda: delivery.locked_until)
    assert await queue.receive() == []
    await bus.until(lambda: own_timers(bus))
    bus.clock.advance(5)
    assert (await bus.one(queue)).delivery_count == 2


async def test_a_session_is_held_back_for_longer_than_its_lock(bus):
    queue = await bus.queue(*in_session("s", "a", "b"), sessions=True)
    elsewhere = await bus.seen_by(queue)
    async with await queue.accept_session() as session:
        held = (await bus.provider())._session(session._source)
        a, _ = await bus.take(session, 2)
        waiting = asyncio.create_task(session.receive(wait=0.3))
        await asyncio.sleep(0)
        await session.abandon(a, delay=65)
        assert await waiting == []
    await let_pass(bus, 60, lambda: held.locked_until)
    assert await elsewhere.accept_session() is None
    await bus.until(lambda: own_timers(bus))
    bus.clock.advance(5)
    async with await elsewhere.accept_session(wait=60) as session:
        again = await bus.take(session, 2)
    assert [(m.text, m.delivery_count) for m in again] == [("a", 2), ("b", 1)]


async def test_held_delays_are_bounded_and_end_with_their_client(bus, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DELAY_LOCKS", 1)
    plain, ordered = await bus.queue("x", "y"), await bus.queue(sessions=True)
    await ordered.send_batch(in_session("s", "a", "b"))
    client = await bus.connect(LISTENER)
    listener = client.queue(plain.name)
    x, y = await bus.take(listener, 2)
    await listener.abandon(x, delay=600)
    with pytest.raises(qr.Unsupported, match="without a delay"):
        await listener.abandon(y, delay=600)
    await listener.complete(y)
    async with await client.queue(ordered.name).accept_session() as session:
        await session.abandon(await bus.one(session), delay=600)
    await client.close()
    assert (await bus.one(plain)).text == "x"
    async with await ordered.accept_session(wait=60) as session:
        assert texts(await bus.take(session, 2)) == ["a", "b"]


async def test_a_dead_letter_can_be_delayed_and_purging_it_ends_no_other_delay(bus):
    queue = await bus.queue(*in_session("s", "dead", "later"), sessions=True)
    async with await queue.accept_session() as session:
        await session.dead_letter(await bus.one(session), "Bad")
        await session.abandon(await bus.one(session), delay=20)
    await queue.dead_letters.abandon(await bus.one(queue.dead_letters), delay=20)
    assert await queue.dead_letters.receive() == []
    assert await queue.dead_letters.purge() == 1
    assert await queue.accept_session() is None


async def dead_session(bus, count, **settings):
    queue = await bus.queue(*in_session("s", *map(str, range(count))), sessions=True, **settings)
    async with await queue.accept_session() as session:
        for message in reversed(await bus.take(session, count)):
            await session.dead_letter(message, "Bad")
    return queue


async def test_redrive_restores_order_across_many_receives(bus):
    queue = await dead_session(bus, 230, duplicate_window=600)
    assert await queue.dead_letters.redrive() == 230
    assert texts(await queue.peek(1000)) == list(map(str, range(230)))


async def test_redrive_does_not_overtake_a_dead_letter_that_someone_holds(bus):
    queue = await dead_session(bus, 3)
    dead = {m.text: m for m in await bus.take(queue.dead_letters, 3)}
    for text in "02":
        await queue.dead_letters.abandon(dead[text])
    assert await queue.dead_letters.redrive() == 1
    await queue.dead_letters.abandon(dead["1"])
    assert await queue.dead_letters.redrive() == 2
    assert texts(await queue.peek(9)) == ["0", "1", "2"]


@pytest.mark.parametrize("error", [qr.ConnectionFailed, qr.LockLost])
async def test_a_redrive_that_dies_after_its_copy_adds_no_second_one(bus, monkeypatch, error):
    monkeypatch.setattr(retries, "_RETRY_DELAYS", [0])
    queue = await dead_session(bus, 3, duplicate_window=600)

    async def cut_off(*_):
        raise error("cut off")

    with monkeypatch.context() as patch:
        patch.setattr(EntityReceiver, "settle", cut_off)
        with pytest.raises(qr.OutcomeUnknown, match="run it again"):
            await queue.dead_letters.redrive()
    assert await queue.dead_letters.redrive() == 3
    assert texts(await queue.peek(9)) == ["0", "1", "2"]


@pytest.mark.parametrize("sessions", [False, True])
async def test_purge_takes_scheduled_and_deferred_messages_but_not_locked_ones(bus, sessions):
    queue = await bus.queue(*in_session("held", "locked"), sessions=sessions)
    holder = await queue.accept_session() if sessions else queue
    locked = await bus.one(holder)
    await queue.send_batch(in_session("s", *map(str, range(300))))
    await queue.send(qr.Message("later", session_id="t", delay=600))
    receiver = await queue.accept_session("s") if sessions else queue
    await receiver.defer(await bus.one(receiver))
    if sessions:
        await receiver.close()
    assert await queue.purge() == 301
    assert texts(await queue.peek(9)) == ["locked"]
    await holder.complete(locked)


def relayed(text, session_id=None, **how):
    return qr.Message(text, message_id=text, session_id=session_id), Relay(text, 3600, **how)


async def test_a_relay_is_dropped_by_its_key_and_not_by_its_id(bus):
    queue = await bus.queue(qr.Message("first", message_id="m"), duplicate_window=600)
    message = qr.Message("relayed", message_id="m")
    for relay in (Relay("k", 60), Relay("k", 60), Relay("other", 60, detect_duplicates=True)):
        await bus.relay(queue, (message, relay))
    assert [(m.message_id, m.text) for m in await queue.peek(9)] == [
        ("m", "first"),
        ("m", "relayed"),
    ]


async def test_a_relay_keeps_its_age_its_count_and_what_is_left_of_its_ttl(bus):
    queue = await bus.queue(max_delivery_count=3)
    then = datetime.fromtimestamp(int(bus.clock.now()), UTC) - timedelta(seconds=100)
    due = then + timedelta(seconds=50)
    aging = qr.Message("aging", message_id="a", ttl=60, scheduled_for=due)
    await bus.relay(
        queue, relayed("used", deliveries_used=2), (aging, Relay("a", 1, enqueued_at=then))
    )
    used = await bus.one(queue)
    assert used.delivery_count == 3
    [seen] = await queue.peek(1, used.sequence_number + 1)
    assert (seen.enqueued_at, seen.scheduled_for, seen.ttl) == (then, due, 60)
    await queue.abandon(used)
    bus.clock.advance(11)
    assert await queue.receive(9) == []
    assert {m.text: m.dead_letter_reason for m in await bus.take(queue.dead_letters, 2)} == {
        "used": "MaxDeliveryCountExceeded",
        "aging": "TTLExpiredException",
    }


@pytest.mark.parametrize("session_id", [None, "s"])
async def test_relayed_dead_letters_and_deferrals_are_placed_at_once(bus, session_id):
    queue = await bus.queue(sessions=session_id is not None)
    why = {"dead_letter_reason": "Old", "dead_letter_description": "why", "deliveries_used": 4}
    *_, deferred = await bus.relay(
        queue,
        relayed("waiting", session_id),
        relayed("dead", session_id, **why),
        relayed("deferred", session_id, deferred=True),
    )
    [dead] = await queue.dead_letters.peek(9)
    assert (dead.text, dead.dead_letter_reason, dead.dead_letter_description) == (
        "dead",
        "Old",
        "why",
    )
    assert dead.delivery_count == 4
    receiver = await queue.accept_session(wait=60) if session_id else queue
    waiting = await bus.one(receiver)
    assert (waiting.text, waiting.delivery_count) == ("waiting", 1)
    assert texts(await receiver.receive_deferred(deferred)) == ["deferred"]
    assert await queue.dead_letters.redrive() == 1
    assert (await bus.one(receiver)).text == "dead"


async def test_a_relayed_dead_letter_that_its_sender_cannot_place_reaches_no_caller(bus):
    queue = await bus.queue()
    sender = await bus.seen_by(queue, SENDER)
    await bus.relay(sender, relayed("dead", dead_letter_reason="Old"), relayed("live"))
    assert texts(await queue.receive()) == ["live"]
    assert (await bus.one(queue.dead_letters)).dead_letter_reason == "Old"


async def test_relays_past_the_batch_limit_go_in_order_and_a_retry_sends_only_the_rest(bus):
    proxy = await bus.proxy()
    queue = await bus.seen_by(await bus.queue(sessions=True), through=proxy)
    names = [f"message-{n}" for n in range(6)]
    fault = proxy.delay_request(b"message-4")
    messages = [qr.Message(b"x" * 100_000, message_id=name, session_id="s") for name in names]
    await bus.relay(queue, *((message, Relay(message.message_id, 60)) for message in messages))
    assert fault.struck.is_set()
    assert [m.message_id for m in await queue.peek(9)] == names


@pytest.mark.parametrize("sessions", [False, True])
async def test_a_worker_backs_off_and_keeps_each_sessions_order(bus, sessions):
    sent = [qr.Message(f"{name}{n}", session_id=name) for n in range(4) for name in "abc"]
    queue = await bus.queue(*sent, sessions=sessions, lock_duration=300, duplicate_window=3600)
    done = []

    async def handle(message):
        if message.text[1] == "1" and message.delivery_count < 3:
            raise RuntimeError("not yet")
        done.append(message.text)

    worker = qr.Worker(queue, handle, concurrency=3)
    running = asyncio.create_task(worker.run())
    await bus.until(lambda: bus.clock.advance(0.05) or len(done) == len(sent) or running.done())
    worker.stop()
    await running
    assert sorted(done) == sorted(message.body.decode() for message in sent)
    if sessions:
        assert sorted(done, key=lambda text: text[0]) == sorted(done)
    assert await queue.peek() == []
