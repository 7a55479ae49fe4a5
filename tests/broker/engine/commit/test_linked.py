"""Calls with steps on several queues: all or nothing, on the fast path and on the locked one."""

import asyncio

import pytest

from queue_runtime.errors import (
    ConnectionFailed,
    InvalidArgument,
    LockLost,
    OutcomeUnknown,
    QueueFull,
    QueueNotFound,
    Unsupported,
)
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.commands import Request
from queue_runtime_broker.engine.commit.stream import Stream
from queue_runtime_broker.store.memory import MemoryStore
from tests.broker.engine.helpers import bodies, faults, held, make, sending, settle_down, settling
from tests.broker.engine.hooks import GatedStore


@pytest.fixture
def store(clock, database):
    return GatedStore(clock, database)


@pytest.fixture
async def engine(start, store):
    return await start(store)


@pytest.fixture
async def pipeline(engine, store):
    """Two loaded queues, and the locked messages a to d of the first."""
    source, target = await make(engine, "in"), await make(engine, "out", max_messages=3)
    await source.run(sending(*"abcd"))
    received = await source.receive(cmd.Receive(4))
    await held(target)
    store.appends.clear()
    return source, target, received


def pass_on(engine, delivery, request=None):
    steps = [
        cmd.Step("in", settling([delivery])),
        cmd.Step("out", sending(delivery.content.body.decode().upper())),
    ]
    return engine.transact(cmd.Transaction(steps, request=request), "test")


async def test_a_transaction_is_one_append_with_linked_rows(engine, store, pipeline):
    source, target, received = pipeline
    assert await pass_on(engine, received[0]) == [None, [cmd.SendReply(1)]]
    ((one, other),) = store.appends
    assert one.link == other.link != 0
    assert (await held(source), await held(target)) == (["b", "c", "d"], ["A"])
    assert await faults(engine) == []


async def test_concurrent_transactions_share_a_commit_and_their_events(engine, store, pipeline):
    _, target, received = pipeline
    await asyncio.gather(*(pass_on(engine, delivery) for delivery in received[:3]))
    ((one, other),) = store.appends
    assert (one.row.events + other.row.events).count(b'"type":"sent"') == 1
    assert await held(target) == ["A", "B", "C"]


async def test_a_refused_step_undoes_its_own_call_alone(engine, pipeline):
    source, target, received = pipeline
    calls = [pass_on(engine, delivery) for delivery in received]
    *passed, refused = await asyncio.gather(*calls, return_exceptions=True)
    assert [replies[1][0].sequence for replies in passed] == [1, 2, 3]
    assert isinstance(refused, QueueFull) and "queue 'out'" in str(refused)
    assert (await held(source), await held(target)) == (["d"], ["A", "B", "C"])
    await source.run(settling(received[3:]))
    assert await faults(engine) == []


async def test_a_lost_lock_stops_a_send_that_came_before_it(engine, pipeline, clock):
    _, target, received = pipeline
    clock.advance(31)
    steps = [cmd.Step("out", sending("A")), cmd.Step("in", settling(received[:1]))]
    with pytest.raises(LockLost):
        await engine.transact(cmd.Transaction(steps))
    assert await held(target) == []
    assert await target.run(sending("next")) == [cmd.SendReply(1)]


async def test_a_waiting_receive_is_served_in_the_transactions_commit(engine, store, pipeline):
    _, target, received = pipeline
    waiting = asyncio.create_task(target.receive(cmd.Receive(), 60))
    await settle_down()
    store.appends.clear()
    await pass_on(engine, received[0])
    assert bodies(await waiting) == ["A"]
    assert len(store.appends) == 1


async def test_a_retry_on_another_node_gets_the_first_outcome(engine, start, pipeline):
    _, target, received = pipeline
    first = await pass_on(engine, received[0], Request("slot", 1))
    assert await pass_on(await start(), received[0], Request("slot", 1)) == first
    assert await held(target) == ["A"]


async def test_a_retry_that_meets_its_first_attempt_in_one_commit_has_no_effect(engine, pipeline):
    _, target, _ = pipeline
    steps = [cmd.Step("in", sending("x")), cmd.Step("out", sending("y"))]
    twice = [engine.transact(cmd.Transaction(steps, request=Request("slot", 1))) for _ in range(2)]
    first, second = await asyncio.gather(*twice)
    assert first == second
    assert await held(target) == ["y"]


async def test_a_conflict_on_one_queue_holds_the_other_back_too(start, clock, database):
    unnotified = GatedStore(clock, database)
    unnotified.watch = lambda changed: None
    engine = await start(unnotified)
    source, target = await make(engine, "in"), await make(engine, "out", max_messages=1)
    await source.run(sending("a"))
    (delivery,) = await source.receive(cmd.Receive())
    await held(target)
    await (await start()).queue("out").run(sending("other"))
    with pytest.raises(QueueFull):
        await pass_on(engine, delivery)
    assert (await held(source), await held(target)) == (["a"], ["other"])


async def test_a_queue_locked_elsewhere_delays_the_whole_transaction(
    engine, pipeline, clock, database
):
    source, target, received = pipeline
    stream = await source.stream_id()
    before = database.streams[stream].head
    async with MemoryStore(clock, database).locked([await target.stream_id()]):
        passing = asyncio.create_task(pass_on(engine, received[0]))
        await settle_down()
        assert not passing.done() and database.streams[stream].head == before
    await passing
    assert await held(target) == ["A"]


@pytest.mark.parametrize("landed", [True, False])
async def test_a_doubtful_commit_is_resolved_whole(engine, store, pipeline, landed):
    source, target, received = pipeline
    append = store.append

    async def lose_the_connection(appends):
        store.append = append
        if landed:
            await append(appends)
        raise OutcomeUnknown

    store.append = lose_the_connection
    await pass_on(engine, received[0])
    assert (await held(source), await held(target)) == (["b", "c", "d"], ["A"])


async def test_a_doubtful_commit_that_lost_one_of_its_places_is_decided_again(
    engine, start, store, pipeline
):
    source, target, received = pipeline
    append, other = store.append, (await start()).queue("out")

    async def lose_the_connection(appends):
        store.append = append
        await other.run(sending("x", "y", "z"))
        raise OutcomeUnknown

    store.append = lose_the_connection
    with pytest.raises(QueueFull):
        await pass_on(engine, received[0])
    assert (await held(source), await held(target)) == (list("abcd"), list("xyz"))


async def test_a_failed_commit_leaves_neither_half(engine, store, pipeline):
    source, target, received = pipeline
    store.failure = ConnectionFailed("down")
    with pytest.raises(ConnectionFailed):
        await pass_on(engine, received[0])
    store.failure = None
    assert (await held(source), await held(target)) == (list("abcd"), [])


async def test_a_missing_queue_fails_the_transaction_and_no_other_call(engine, pipeline):
    source, _, received = pipeline
    waiting = asyncio.create_task(source.receive(cmd.Receive(), 60))
    await engine.delete_queue("out")
    with pytest.raises(QueueNotFound, match="'out'"):
        await pass_on(engine, received[0])
    await source.run(sending("e"))
    assert bodies(await waiting) == ["e"]


async def test_a_chain_of_links_shares_one_commit(engine, store):
    names = ["a", "b", "c", "d"]
    for name in names:
        await held(await make(engine, name))
    store.appends.clear()
    pairs = [("a", "b"), ("c", "d"), ("b", "c")]
    steps = [[cmd.Step(name, sending("x")) for name in pair] for pair in pairs]
    await asyncio.gather(*(engine.transact(cmd.Transaction(each)) for each in steps))
    (appends,) = store.appends
    assert len(appends) == 4 and len({append.link for append in appends}) == 1


async def test_a_transaction_has_the_limits_of_a_batch(engine, pipeline):
    steps = [cmd.Step("in", sending(*"x" * 501))] * 2
    with pytest.raises(InvalidArgument, match="not 1,002"):
        await engine.transact(cmd.Transaction(steps))


async def test_at_format_level_1_forwarding_works_and_a_transaction_asks_for_the_upgrade(
    start, database
):
    database.format_level = 1
    engine = await start()
    target = await make(engine, "out")
    await (await make(engine, "in", forward_to="out")).run(sending("a"))
    assert bodies(await target.receive(cmd.Receive(), 60)) == ["a"]
    with pytest.raises(Unsupported, match="qrt db upgrade"):
        await engine.transact(cmd.Transaction([cmd.Step("out", sending("b"))]))


async def test_a_stream_left_owned_at_close_refuses_later_claims():
    stream = Stream("q")
    stream.make_exclusive()
    stream.close(ConnectionFailed("the broker is shutting down"))
    with pytest.raises(ConnectionFailed, match="shutting down"):
        stream.claim().result()
