import asyncio

import pytest

from queue_runtime._model.arguments import Request
from queue_runtime.errors import (
    ConnectionFailed,
    InvalidArgument,
    LockLost,
    MessageTooLarge,
    QueueNotFound,
    Throttled,
)
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.events import RunsEnabled
from queue_runtime_broker.engine.persistence.log import events_of
from queue_runtime_broker.store.memory import MemoryStore
from tests.broker.engine.helpers import bodies, held, make, sending, settle_down, settling
from tests.broker.engine.hooks import GatedStore


@pytest.fixture
def store(clock, database):
    return GatedStore(clock, database)


@pytest.fixture
async def engine(start, store):
    return await start(store)


async def test_concurrent_calls_share_a_commit_across_queues_and_a_bad_one_fails_alone(
    engine, store
):
    one, two = await make(engine, "one", max_message_bytes=5), await make(engine, "two")
    await held(one), await held(two)
    store.appends.clear()
    calls = [one.run(sending("a")), one.run(sending("too large")), two.run(sending("b"))]
    results = await asyncio.gather(*calls, one.run(sending("c")), return_exceptions=True)
    assert [len(appends) for appends in store.appends] == [2]
    assert isinstance(results[1], MessageTooLarge)
    assert (await held(one), await held(two)) == (["a", "c"], ["b"])


async def test_a_caller_hears_nothing_before_the_commit_and_a_failed_one_leaves_nothing(
    engine, store
):
    queue = await make(engine)
    store.gate.clear()
    send = asyncio.ensure_future(queue.run(sending("a")))
    receive = asyncio.ensure_future(queue.receive(cmd.Receive()))
    await settle_down()
    assert not send.done() and not receive.done()
    store.failure = ConnectionFailed("down")
    store.gate.set()
    for call in (send, receive):
        with pytest.raises(ConnectionFailed):
            await call
    store.failure = None
    assert await held(queue) == []


async def test_a_commit_is_capped(start, store):
    queue = await make(await start(store, commit_bytes=1000))
    await asyncio.gather(*(queue.run(sending(str(n) * 600)) for n in range(6)))
    assert [len(appends[0].bodies) for appends in store.appends] == [2, 2, 2]


async def test_a_waiting_receive_is_served_in_the_commit_of_the_send(engine, store):
    queue = await make(engine)
    receives = [asyncio.ensure_future(queue.receive(cmd.Receive(), 60)) for _ in range(3)]
    await settle_down()
    store.appends.clear()
    await queue.run(sending("a", "b"))
    assert [bodies(await receive) for receive in receives[:2]] == [["a"], ["b"]]
    assert len(store.appends) == 1
    engine.end_waits()
    assert await receives[2] == []


@pytest.mark.parametrize("turns", range(8))
async def test_a_receive_cancelled_at_any_moment_uses_up_nothing(engine, turns):
    queue = await make(engine)
    await queue.run(sending("a"))
    receive = asyncio.ensure_future(queue.receive(cmd.Receive(), 60))
    for _ in range(turns):
        await asyncio.sleep(0)
    if receive.cancel():
        await settle_down()
        receive = queue.receive(cmd.Receive())
    assert [delivery.entry.deliveries for delivery in await receive] == [1]


async def test_a_queue_locked_elsewhere_holds_up_no_other(engine, clock, database):
    stuck, free = await make(engine, "stuck"), await make(engine, "free")
    async with MemoryStore(clock, database).locked([await stuck.stream_id()]):
        waiting = asyncio.ensure_future(stuck.run(sending("a")))
        await free.run(sending("b"))
        assert not waiting.done()
    await waiting
    assert await held(stuck) == ["a"]


async def test_overload_is_refused_and_long_polls_leave_room_for_sends(start):
    queue = await make(await start(max_pending_calls=4))
    polls = [asyncio.ensure_future(queue.receive(cmd.Receive(), 60)) for _ in range(2)]
    await settle_down()
    with pytest.raises(Throttled, match="overloaded"):
        await queue.receive(cmd.Receive(), 60)
    await queue.run(sending("a", "b"))
    assert [bodies(await poll) for poll in polls] == [["a"], ["b"]]


async def test_a_repeated_request_gets_its_first_outcome_on_any_node(engine, start, clock):
    queue = await make(engine)
    other = (await start()).queue("q", "test")
    sent = await queue.run(sending("a", request=Request("slot", 1)))
    assert await other.run(sending("a", request=Request("slot", 1))) == sent
    receive = cmd.Receive(request=Request("slot", 2))
    first, again = await queue.receive(receive), await other.receive(receive)
    assert (again[0].token, again[0].entry.deliveries) == (first[0].token, 1)
    assert await engine.queue("q", "somebody else").receive(receive) == []
    for node in (queue, other):
        await node.run(settling(first, request=Request("slot", 3)))
    with pytest.raises(LockLost):
        await queue.run(settling(first, request=Request("slot", 4)))
    with pytest.raises(InvalidArgument, match="superseded"):
        await queue.run(sending("late", request=Request("slot", 0)))
    clock.advance(301)
    await queue.run(sending("b", request=Request("slot", 1)))
    assert await held(queue) == ["b"]


async def test_the_log_holds_neither_tokens_nor_slots(engine, database):
    queue = await make(engine)
    await queue.run(sending("a"))
    (delivery,) = await queue.receive(cmd.Receive(request=Request("secret-slot", 1)))
    log = b"".join(row.events for stream in database.streams.values() for row in stream.log)
    assert b'"locked"' in log
    assert b"secret-slot" not in log and delivery.token[6:].hex().encode() not in log


async def test_deleting_ends_waits_elsewhere_and_a_new_queue_honours_no_old_token(engine, start):
    queue = await make(engine)
    other = (await start()).queue("q")
    await queue.run(sending("old"))
    old = await other.receive(cmd.Receive())
    poll = asyncio.ensure_future(other.receive(cmd.Receive(), 60))
    await settle_down()
    await engine.delete_queue("q")
    with pytest.raises(QueueNotFound):
        await poll
    await make(engine)
    await queue.run(sending("new"))
    assert bodies(await other.receive(cmd.Receive())) == ["new"]
    with pytest.raises(LockLost):
        await other.run(settling(old))


async def test_a_backlog_larger_than_the_cache_is_read_back_in_order(start):
    queue = await make(await start(body_cache_bytes=20_000))
    sent = [f"{n:0100}" for n in range(600)]
    await queue.run(sending(*sent))
    batches = await asyncio.gather(*(queue.receive(cmd.Receive(20)) for _ in range(30)))
    assert [body for batch in batches for body in bodies(batch)] == sent


@pytest.mark.parametrize(("idle_seconds", "checks"), [(0, 0), (1, 1)])
async def test_a_long_poll_parks_without_a_head_check_only_just_after_a_commit(
    engine, store, clock, idle_seconds, checks
):
    queue = await make(engine)
    clock.advance(idle_seconds)
    store.appends.clear()
    receive = asyncio.ensure_future(queue.receive(cmd.Receive(), 60))
    await settle_down()
    assert len(store.appends) == checks
    engine.end_waits()
    assert await receive == []
    assert len(store.appends) == checks + 1


async def test_a_long_poll_that_parked_unchecked_ends_with_what_another_node_sent(start, store):
    store.watch = lambda _: None
    engine = await start(store, poll_seconds=600)
    queue = await make(engine)
    await (await start()).queue("q").run(sending("unannounced"))
    receive = asyncio.ensure_future(queue.receive(cmd.Receive(), 60))
    await settle_down()
    engine.end_waits()
    assert bodies(await receive) == ["unannounced"]


async def test_a_queue_from_before_an_upgrade_begins_to_use_runs_with_a_plain_call(start, database):
    database.format_level = 1
    queue = await make(await start())
    database.format_level = 2
    for body in "abc":
        await queue.run(sending(body))
    rows = await MemoryStore(None, database).read_log(await queue.stream_id(), 0, 2**20)
    assert sum(type(event) is RunsEnabled for row in rows for event in events_of(row)) == 1
