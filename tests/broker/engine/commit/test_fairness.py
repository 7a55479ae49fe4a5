"""Who is served first, and that nobody waits behind the engine's own work."""

import asyncio

import pytest

from queue_runtime._model.arguments import Action
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.decisions.administration import ResetDuplicates
from queue_runtime_broker.store.memory import MemoryStore
from tests.broker.engine.helpers import bodies, held, make, sending, settle_down, settling

BACKLOG = [f"m{number}" for number in range(30_000)]


async def fill(queue, names, **options):
    for start in range(0, len(names), 1000):
        await queue.run(sending(*names[start : start + 1000], **options))


async def drain(queue):
    received = []
    while batch := await queue.receive(cmd.Receive(1000)):
        received += bodies(batch)
    return received


async def parked(call):
    task = asyncio.create_task(call)
    await settle_down()
    return task


async def test_a_new_receive_does_not_overtake_a_parked_one(engine):
    queue = await make(engine)
    first = await parked(queue.receive(cmd.Receive(), 60))
    _, newcomer = await asyncio.gather(queue.run(sending("a")), queue.receive(cmd.Receive()))
    assert newcomer == []
    assert bodies(await first) == ["a"]


async def test_a_new_receive_does_not_take_a_released_message_from_a_parked_one(engine):
    queue = await make(engine)
    await queue.run(sending("a"))
    release = settling(await queue.receive(cmd.Receive()), Action.RELEASE)
    first = await parked(queue.receive(cmd.Receive(), 60))
    _, newcomer = await asyncio.gather(queue.run(release), queue.receive(cmd.Receive()))
    assert newcomer == []
    assert bodies(await first) == ["a"]


async def test_a_new_accept_does_not_overtake_a_parked_one(engine):
    queue = await make(engine, sessions=True)
    first = await parked(queue.accept_session(cmd.AcceptSession(), 60))
    _, newcomer = await asyncio.gather(
        queue.run(sending("a", session="s")), queue.accept_session(cmd.AcceptSession())
    )
    assert newcomer is None
    assert (await first).key.session_id == "s"


async def test_a_waiter_for_a_named_session_is_not_starved_by_waiters_for_any(engine):
    queue = await make(engine, sessions=True)
    await queue.run(sending("a", session="s"))
    holder = await queue.accept_session(cmd.AcceptSession("s"))
    named = await parked(queue.accept_session(cmd.AcceptSession("s"), 60))
    unnamed = await parked(queue.accept_session(cmd.AcceptSession(), 60))
    await queue.run(cmd.CloseSession(holder.key))
    await settle_down()
    assert (named.done(), unnamed.done()) == (True, False)


async def test_a_waiter_keeps_its_place_when_its_commit_loses_a_race(start, clock, database):
    unnotified = MemoryStore(clock, database)
    unnotified.watch = lambda changed: None
    queue = await make(await start(unnotified))
    first = await parked(queue.receive(cmd.Receive(), 60))
    second = await parked(queue.receive(cmd.Receive(), 60))
    await (await start()).queue("q").run(ResetDuplicates())
    await queue.run(sending("a"))
    await settle_down()
    assert (first.done(), second.done()) == (True, False)


async def test_a_queue_serves_receivers_while_many_schedules_fall_due(engine, clock):
    queue = await make(engine)
    await fill(queue, BACKLOG, delay_ms=1000)
    clock.advance(1)
    assert bodies(await queue.receive(cmd.Receive())) == ["m0"]
    assert (await queue.run(cmd.Describe())).scheduled > 0


async def test_a_send_does_not_overtake_schedules_that_are_falling_due(engine, clock):
    queue = await make(engine)
    await fill(queue, BACKLOG, delay_ms=1000)
    clock.advance(1)
    await queue.run(sending("last"))
    assert (await queue.run(cmd.Describe())).scheduled > 1
    assert await drain(queue) == [*BACKLOG, "last"]


async def test_a_receive_finds_the_live_message_behind_many_expired_ones(engine, clock):
    queue = await make(engine, ttl_ms=1000, dead_letter_on_expiry=False)
    await fill(queue, BACKLOG)
    clock.advance(1)
    await queue.run(sending("live"))
    assert (await queue.run(cmd.Describe())).active > 1
    assert bodies(await queue.receive(cmd.Receive(10))) == ["live"]


async def test_counts_are_exact_right_after_a_few_thousand_deadlines(engine, clock):
    queue = await make(engine)
    await fill(queue, BACKLOG[:5000], delay_ms=1000)
    clock.advance(1)
    assert (await queue.run(cmd.Describe())).active == 5000


@pytest.mark.parametrize("limit", [{"max_bytes": 1024 * 1024}, {"max_messages": 10}])
async def test_forwarding_fills_a_target_that_cannot_take_the_whole_batch(engine, limit):
    target = await make(engine, "target", **limit)
    await target.run(sending("-" * 100_000))
    source = await make(engine, forward_to="target")
    await source.run(sending(*[f"{number:02}" * 50_000 for number in range(20)]))
    await settle_down()
    await settle_down()
    assert [body[:2] for body in await held(target)] == ["--", *(f"{n:02}" for n in range(9))]
    assert len(await held(source)) == 11


async def test_a_message_that_can_never_fit_its_target_does_not_block_forwarding(engine):
    target = await make(engine, "target", max_bytes=1000)
    source = await make(engine, forward_to="target")
    await source.run(sending("x" * 2000, "small"))
    await settle_down()
    assert await held(target) == ["small"]
    (refused,) = await source.peek(cmd.Peek(dead=True))
    assert refused.dead_letter_reason == "MessageTooLarge"


async def test_a_flood_of_transactions_leaves_room_for_each_queues_own_calls(start):
    engine = await start(commit_steps=4)
    queues = [await make(engine, name) for name in "ab"]
    steps = [cmd.Step(name, sending("x")) for name in "ab"]
    flood = [asyncio.create_task(engine.transact(cmd.Transaction(steps))) for _ in range(100)]
    await flood[0]
    flood += [asyncio.create_task(queues[0].run(sending("y"))) for _ in range(200)]
    summary = await queues[1].run(cmd.Describe())
    assert summary.active < 10
    await asyncio.gather(*flood)
