"""Lost replies, resets and throttling."""

import asyncio
import contextlib
import itertools
import random
from collections import Counter, defaultdict

import pytest

import queue_runtime as qr
from queue_runtime._protocols.amqp.errors import AmqpError
from queue_runtime._providers.servicebus import retries
from queue_runtime_broker.core import commands
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.frontends.amqp import performatives
from queue_runtime_broker.frontends.amqp.link import IncomingLink
from tests.contract.rig import in_session, texts

# How each AMQP performative begins.
ATTACH, FLOW, TRANSFER, DISPOSITION = (bytes((0, 0x53, code)) for code in range(0x12, 0x16))

SESSIONS = "abcd"
EACH = 25
LOCK = 30


@pytest.mark.parametrize("sessions", [False, True])
@pytest.mark.parametrize("action", ["complete", "abandon", "defer", "dead_letter"])
async def test_a_settlement_whose_reply_is_lost_gets_its_first_outcome(bus, action, sessions):
    proxy = await bus.proxy()
    queue = await bus.queue(*in_session("s", "x"), sessions=sessions)
    receiver = await bus.seen_by(queue, through=proxy)
    receiver = await receiver.accept_session() if sessions else receiver
    message = await bus.one(receiver)
    fault = proxy.drop_reply(DISPOSITION)
    await getattr(receiver, action)(message, *["Bad"] * (action == "dead_letter"))
    assert fault.answered.is_set()
    left = {"abandon": ["active"], "defer": ["deferred"]}.get(action, [])
    assert [m.state for m in await queue.peek()] == left
    assert bus.counts(queue).dead_lettered == (action == "dead_letter")


async def test_a_holder_hears_of_a_lost_session_before_it_goes_on_to_the_next_message(bus):
    proxy = await bus.proxy()
    queue = await bus.queue(*in_session("s", "a", "b"), sessions=True)
    session = await (await bus.seen_by(queue, through=proxy)).accept_session()
    first, _ = await bus.take(session, 2)
    proxy.drop_reply(DISPOSITION)
    with pytest.raises(qr.SessionLockLost, match="settlement was made"):
        await session.complete(first)
    assert texts(await queue.peek(9)) == ["b"]


async def test_a_completion_that_never_arrived_is_not_reported_as_done(bus):
    proxy = await bus.proxy()
    queue = await bus.seen_by(await bus.queue("x"), through=proxy)
    message = await bus.one(queue)
    bus.clock.advance(LOCK + 1)
    proxy.delay_request(DISPOSITION)
    with pytest.raises(qr.LockLost):
        await queue.complete(message)
    assert (await bus.one(queue)).text == "x"


@pytest.mark.parametrize(("window", "copies"), [(600, 1), (None, 2)])
async def test_a_send_whose_reply_is_lost_is_repeated_under_the_same_id(bus, window, copies):
    proxy = await bus.proxy()
    queue = await bus.seen_by(await bus.queue(duplicate_window=window), through=proxy)
    proxy.drop_reply(b"the body")
    result = await queue.send("the body")
    assert [m.message_id for m in await queue.peek(9)] == [result.message_id] * copies


@pytest.mark.parametrize("marker", [b"schedule-message", DISPOSITION])
async def test_a_delay_that_is_cut_off_at_either_step_leaves_one_message(bus, marker):
    proxy = await bus.proxy()
    queue = await bus.seen_by(await bus.queue("x", duplicate_window=600), through=proxy)
    message = await bus.one(queue)
    fault = proxy.drop_reply(marker)
    await queue.abandon(message, delay=60)
    assert fault.struck.is_set()
    assert [m.state for m in await queue.peek(9)] == ["scheduled"]


async def test_a_cancellation_whose_reply_is_lost_succeeds(bus):
    proxy = await bus.proxy()
    queue = await bus.seen_by(await bus.queue(), through=proxy)
    scheduled = await queue.send(qr.Message("x", delay=60))
    fault = proxy.drop_reply(b"cancel-scheduled-message")
    await queue.cancel_scheduled(scheduled)
    assert (fault.struck.is_set(), await queue.peek()) == (True, [])


def throttle(monkeypatch, should_refuse, kinds=(commands.Send, commands.Settle)):
    run = QueueHandle.run

    async def busy_or_run(self, command, *arguments, **options):
        if isinstance(command, kinds) and should_refuse():
            raise qr.Throttled("busy")
        return await run(self, command, *arguments, **options)

    monkeypatch.setattr(QueueHandle, "run", busy_or_run)


async def test_the_retry_of_a_partly_throttled_batch_settles_only_the_rest(bus, monkeypatch):
    queue = await bus.queue(*"abcd")
    messages = await bus.take(queue, 4)
    refusals = iter([False, True, False, True, True])
    throttle(monkeypatch, lambda: next(refusals, False))
    await queue.complete_batch(messages)
    assert (list(refusals), await queue.peek()) == ([], [])


async def test_a_redrive_and_a_purge_wait_out_throttling(bus, monkeypatch):
    monkeypatch.setattr(retries, "_RETRY_DELAYS", [0] * 9)
    queue = await bus.queue(*"abcd")
    for message in await bus.take(queue, 4):
        await queue.dead_letter(message, "Bad")
    refusals = itertools.cycle([True, False, False])
    with monkeypatch.context() as patch:
        throttle(patch, lambda: next(refusals), (commands.Send, commands.Settle, commands.Peek))
        assert await queue.dead_letters.redrive() == 4
        assert texts(await queue.peek(9)) == list("abcd")
        assert await queue.purge() == 4
    assert await queue.peek() == await queue.dead_letters.peek() == []


async def test_a_send_whose_link_ends_as_busy_is_not_reported_as_undone(bus, monkeypatch):
    queue = await bus.seen_by(await bus.queue(), retry=False)
    await queue.send("warm")
    busy = AmqpError("com.microsoft:server-busy", "busy")
    monkeypatch.setattr(IncomingLink, "settle", lambda link, *_: link.close(busy))
    with pytest.raises(qr.OutcomeUnknown, match="busy"):
        await queue.send("x")
    assert bus.counts(queue).active == 2


async def test_a_link_whose_amqp_session_is_ended_is_replaced_after_the_timeout(bus, monkeypatch):
    queue = await bus.seen_by(await bus.queue(), retry=False)
    await queue.send("warm")

    def end_and_say_no_more(link, *_):
        link.session.write(performatives.End())
        link.session.connection.write = lambda _: None

    with monkeypatch.context() as patch:
        patch.setattr(IncomingLink, "settle", end_and_say_no_more)
        settings = (await bus.provider(qr.Client(queue._connection)))._account.options
        patch.setattr(type(settings), "operation_timeout", 0.5)
        with pytest.raises(qr.OutcomeUnknown, match="in time"):
            await asyncio.wait_for(queue.send("a"), 10)
    await queue.send("b")
    assert texts(await queue.peek(9)) == ["warm", "a", "b"]


async def spoil(proxy, dice, dealt):
    """Keep one fault lying in wait at all times."""
    while True:
        kind = dice.choice([proxy.drop_reply, proxy.delay_request])
        fault = kind(dice.choice([ATTACH, FLOW, TRANSFER, DISPOSITION, DISPOSITION]))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(fault.struck.wait(), 0.2)
            dealt[kind.__name__] += 1
        if dice.random() < 0.2:
            await proxy.cut()
            dealt["reset"] += 1
        seen = len(proxy.requests)
        while len(proxy.requests) < seen + 40:  # Enough for some calls to get through.
            await asyncio.sleep(0.002)


@contextlib.asynccontextmanager
async def receiver_of(queue, sessions):
    if not sessions:
        yield queue
    elif session := await queue.accept_session():
        async with session:
            yield session
    else:
        yield None


@pytest.mark.parametrize("sessions", [False, True], ids=["plain", "sessions"])
async def test_no_message_is_lost_and_no_session_reordered(bus, monkeypatch, sessions):
    proxy, dealt, dice = await bus.proxy(), Counter(), random.Random(sessions)
    settings = {"lock_duration": LOCK, "max_delivery_count": None, "duplicate_window": 7 * 86400}
    queue = await bus.queue(sessions=sessions, **settings)
    ends = [await bus.seen_by(queue, through=proxy) for _ in range(3)]
    handled = defaultdict(list)

    def should_refuse():
        dealt["throttled"] += (refuse := dice.random() < 0.1)
        return refuse

    async def produce(name):
        for n in range(0, EACH, 5):
            await ends[0].send_batch(in_session(name, *map(str, range(n, n + 5))))

    async def consume(end):
        while not (producers.done() and await queue.peek() == []):
            with contextlib.suppress(qr.LockLost, qr.ConnectionFailed):
                async with receiver_of(end, sessions) as receiver:
                    if not (messages := receiver and await receiver.receive(3)):
                        bus.clock.advance(LOCK / 3)  # Frees what a lost reply left locked.
                    for message in messages or ():
                        handled[message.session_id].append(int(message.text))
                        await receiver.complete(message)

    throttle(monkeypatch, should_refuse)
    spoiler = asyncio.create_task(spoil(proxy, dice, dealt))
    producers = asyncio.gather(*map(produce, SESSIONS))
    try:
        await asyncio.wait_for(asyncio.gather(producers, *map(consume, ends[1:])), 150)
    finally:
        spoiler.cancel()

    assert dealt["throttled"]
    assert dealt["drop_reply"] + dealt["delay_request"]
    assert texts(await queue.dead_letters.peek()) == []
    for name in SESSIONS:
        assert set(handled[name]) == set(range(EACH))
        if sessions:  # A message may come again, but never after a later one.
            assert handled[name] == sorted(handled[name])
