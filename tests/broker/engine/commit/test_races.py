"""Unlucky timings, each pinned down from a simulated run or a reading of the engine."""

import asyncio
import gc
import weakref

import pytest

from queue_runtime._model.arguments import Request
from queue_runtime.errors import ConnectionFailed, DataDamaged, LockLost, OutcomeUnknown, Throttled
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.store.memory import MemoryStore
from tests.broker.engine.helpers import bodies, held, make, sending, settle_down, settling
from tests.broker.engine.hooks import HookedStore, in_virtual_time, raising
from tests.faults.simulated.cluster import SkewedClock

REQUEST = Request("slot", 1)


@pytest.fixture
def store(clock, database):
    return HookedStore(clock, database)


async def test_a_cancelled_receive_leaves_the_locks_that_its_retry_was_given(engine, start, store):
    queue = await make(engine)
    await queue.run(sending("a"))
    store.before["read_bodies"] = asyncio.Event().wait
    first = asyncio.create_task(
        (await start(store)).queue("q", "test").receive(cmd.Receive(request=REQUEST))
    )
    await settle_down()
    retried = await queue.receive(cmd.Receive(request=REQUEST))
    first.cancel()
    await settle_down()
    assert await queue.receive(cmd.Receive()) == []
    await queue.run(settling(retried))


@pytest.mark.parametrize("turns", range(1, 6))
async def test_a_late_cancelled_accept_leaves_the_session_with_its_retry(engine, turns):
    queue = await make(engine, sessions=True)
    session = await queue.accept_session(cmd.AcceptSession("s", request=REQUEST))
    late = asyncio.create_task(queue.accept_session(cmd.AcceptSession("s", request=REQUEST)))
    for _ in range(turns):
        await asyncio.sleep(0)
    late.cancel()
    await settle_down()
    await queue.run(cmd.RenewSession(session.key))


async def test_a_late_copy_of_a_receive_does_not_take_the_sessions_next_message(engine):
    queue = await make(engine, sessions=True)
    await queue.run(sending("a", "b", "c", session="s"))
    key = (await queue.accept_session(cmd.AcceptSession("s"))).key
    await queue.run(settling(await queue.receive(cmd.Receive(session=key, request=REQUEST))))
    with pytest.raises(LockLost, match="no longer locked"):
        await queue.receive(cmd.Receive(session=key, request=REQUEST))
    assert bodies(await queue.receive(cmd.Receive(session=key))) == ["b"]


async def test_more_waiters_than_fit_in_a_commit_neither_spin_nor_starve_the_last(start, store):
    queue = await make(await start(store, commit_steps=5), sessions=True)
    key = (await queue.accept_session(cmd.AcceptSession("s"))).key
    rivals = [queue.accept_session(cmd.AcceptSession("s"), wait=60) for _ in range(10)]
    *rivals, holder = map(
        asyncio.create_task, [*rivals, queue.receive(cmd.Receive(session=key), 60)]
    )
    await settle_down()
    await queue.run(sending("a", session="s"))
    await settle_down()
    store.before["append"] = raising(AssertionError("it is still committing"))
    await settle_down()
    assert holder.done() and bodies(holder.result()) == ["a"]
    assert not any(rival.done() for rival in rivals)
    store.before.clear()
    for rival in rivals:
        rival.cancel()


async def test_senders_that_fill_every_commit_do_not_starve_a_waiting_receive(start):
    queue = await make(await start(commit_steps=5))
    waiting = asyncio.create_task(queue.receive(cmd.Receive(), wait=60))
    await settle_down()
    flood = [asyncio.create_task(queue.run(sending(*"abcde"))) for _ in range(20)]
    assert bodies(await waiting) == ["a"]
    assert not flood[5].done()
    await asyncio.gather(*flood)


async def test_a_receive_that_was_given_back_is_decided_afresh(engine, start, store):
    await (await make(engine, sessions=True)).run(sending("a", session="s"))
    queue = (await start(store)).queue("q", "test")
    command = cmd.Receive(session=(await queue.accept_session(cmd.AcceptSession())).key)
    command.request = REQUEST
    store.before["read_bodies"] = raising(ConnectionFailed())
    with pytest.raises(ConnectionFailed):
        await queue.receive(command)
    store.before.clear()
    assert [delivery.entry.deliveries for delivery in await queue.receive(command)] == [1]


async def test_pruning_under_a_slow_load_is_not_damage(start, store):
    busy = await make(await start(snapshot_steps=1, history_bytes=1))

    async def move_on():
        for _ in range(3):
            await busy.purge()
            await busy.run(sending("a", "b"))
            await settle_down()

    await move_on()
    slow = (await start(store)).queue("q")
    store.before["read_slice"] = move_on
    with pytest.raises(Throttled):
        await held(slow)
    store.before.clear()
    assert await held(slow)


async def test_a_call_behind_a_doubtful_commit_is_not_told_that_it_may_have_happened(start, store):
    queue, gate = await make(await start(store, doubt_seconds=0)), asyncio.Event()
    await held(queue)
    store.before = {"append": raising(OutcomeUnknown()), "read_log": gate.wait}
    doubtful = asyncio.create_task(queue.run(sending("a")))
    await settle_down()
    behind = asyncio.create_task(queue.run(sending("b")))
    await settle_down()
    await store.close()
    gate.set()
    errors = await asyncio.gather(doubtful, behind, return_exceptions=True)
    assert list(map(type, errors)) == [OutcomeUnknown, ConnectionFailed]


async def test_a_node_that_never_finishes_catching_up_still_gets_its_turn(engine, start, store):
    busy, slow = await make(engine), (await start(store)).queue("q")
    await held(slow)
    others = []

    async def commit_meanwhile():
        if len(others) < 50:
            others.append(asyncio.create_task(busy.run(sending("other"))))
            await settle_down()

    store.before["read_log"] = commit_meanwhile
    await commit_meanwhile()
    await slow.run(sending("mine"))
    assert len(others) < 10
    store.before.clear()
    await asyncio.gather(*others)


async def test_a_cancelled_send_keeps_no_body_while_the_database_stalls(start, store):
    class Drafts(list):
        pass

    queue, gate = await make(await start(store)), asyncio.Event()
    store.before["find_queue"] = gate.wait
    command = cmd.Send(Drafts(sending("a").new_messages))
    kept, send = weakref.ref(command.new_messages), asyncio.create_task(queue.run(command))
    await settle_down()
    send.cancel()
    await asyncio.wait([send])
    del command, send
    await settle_down()
    gc.collect()
    assert kept() is None
    gate.set()


async def test_a_damaged_body_is_named_when_it_is_consumed(engine, start, database):
    queue = await make(engine)
    await queue.run(sending("a"))
    database.streams[await queue.stream_id()].bodies.clear()
    with pytest.raises(DataDamaged, match="body of message 1"):
        await (await start()).queue("q").receive(cmd.Receive(consume=True))


@in_virtual_time
async def test_forwarding_outlasts_the_idle_limit(engine, store):
    await engine.start()
    await (await make(engine, forward_to="target")).run(sending("a"))
    await asyncio.sleep(60)
    target = await make(engine, "target")
    assert bodies(await target.receive(cmd.Receive(), wait=60)) == ["a"]


@in_virtual_time
async def test_an_idle_queues_deadline_outlasts_an_outage(engine, store):
    await engine.start()
    target = await make(engine, "target")
    await (await make(engine, ttl_ms=30_000, forward_dead_letters_to="target")).run(sending("a"))
    await asyncio.sleep(20)
    store.before["find_queue"] = raising(ConnectionFailed())
    await asyncio.sleep(20)
    store.before.clear()
    assert bodies(await target.receive(cmd.Receive(), wait=60)) == ["a"]


@in_virtual_time
async def test_forwarding_resumes_after_a_start_during_an_outage(engine, store):
    earlier = Engine(MemoryStore(clock := SkewedClock(), store.database), clock=clock)
    await (await make(earlier, forward_to="target")).run(sending("a"))
    await earlier.close()
    target = await make(engine, "target")
    store.before["list_queues"] = raising(ConnectionFailed())
    await engine.start()
    await asyncio.sleep(5)
    store.before.clear()
    assert bodies(await target.receive(cmd.Receive(), wait=60)) == ["a"]


async def test_receives_that_wait_for_a_read_ahead_count_as_reading(start, store):
    await (await make(await start())).run(sending(*[letter * 100 for letter in "abc"]))
    queue = (await start(store, max_pending_bytes=800)).queue("q")
    store.before["read_bodies"] = (gate := asyncio.Event()).wait
    waiting = []
    for _ in range(2):
        waiting.append(asyncio.create_task(queue.receive(cmd.Receive())))
        await settle_down()
    with pytest.raises(Throttled, match="reading 200 bytes"):
        await asyncio.wait_for(queue.receive(cmd.Receive()), 10)
    gate.set()
    await asyncio.gather(*waiting)


@pytest.mark.parametrize("sessions", [False, True])
async def test_only_the_first_receive_from_a_backlog_waits_for_bodies(start, store, sessions):
    filled = await make(await start(), sessions=sessions)
    for batch in range(20):
        await filled.run(sending(*"x" * 100, session=f"s{batch}" if sessions else None))
    queue, readers = (await start(store)).queue("q"), []

    async def note_reader():
        readers.append(asyncio.current_task())

    store.before["read_bodies"] = note_reader
    for _ in range(20):
        assert len(await queue.receive(cmd.Receive(100, grouped=sessions))) == 100
        await settle_down()
    assert readers.count(asyncio.current_task()) == 1 < len(readers) < 6


async def test_bodies_being_read_are_bounded_and_a_refused_receive_uses_up_nothing(start, store):
    queue = await make(await start(store, max_pending_bytes=400, body_cache_bytes=0))
    await queue.run(sending("a" * 100, "b" * 100, "c"))
    store.before["read_bodies"] = (gate := asyncio.Event()).wait
    first = asyncio.create_task(queue.receive(cmd.Receive()))
    await settle_down()
    with pytest.raises(Throttled, match="reading 100 bytes"):
        await queue.receive(cmd.Receive())
    with pytest.raises(Throttled, match="reading 100 bytes"):
        await queue.receive(cmd.Receive(consume=True))
    gate.set()
    await first
    consumed = await queue.receive(cmd.Receive(consume=True))
    assert [(one.entry.sequence, one.entry.deliveries) for one in consumed] == [(2, 1)]


@in_virtual_time
async def test_a_server_forwards_what_another_left_behind(engine, store):
    await engine.start()
    await held(await make(engine, forward_to="target"))
    await asyncio.sleep(60)
    store.database.watchers.clear()
    other = Engine(MemoryStore(clock := SkewedClock(), store.database), clock=clock)
    await other.queue("q").run(sending("a"))
    await other.close()
    target = await make(engine, "target")
    assert bodies(await target.receive(cmd.Receive(), wait=60)) == ["a"]
