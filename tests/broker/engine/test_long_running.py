"""Faults that show only in a process that keeps running: leaks, reloads, and a failing writer."""

import asyncio
import gc

import pytest

from queue_runtime.errors import ConnectionFailed, OutcomeUnknown, QueueError
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.tokens import session_hash
from queue_runtime_broker.engine.commit.round import Round
from queue_runtime_broker.engine.content import Content, encode_content
from tests.broker.engine.helpers import bodies, held, make, sending, settle_down, settling
from tests.broker.engine.hooks import HookedStore, in_virtual_time, raising


@pytest.fixture
def store(clock, database):
    return HookedStore(clock, database)


@in_virtual_time
async def test_an_idle_queue_with_frequent_deadlines_is_not_reloaded(engine, store):
    await engine.start()
    queue = await make(engine)
    new_messages = [encode_content(Content(b"", f"m{n}"), delay_ms=n * 2000) for n in range(1, 60)]
    await queue.run(cmd.Send(new_messages))
    loads = []

    async def note_load():
        loads.append(engine.now())

    store.before["find_queue"] = note_load
    await asyncio.sleep(200)
    assert loads == []
    assert not engine.is_loaded("q")


async def test_a_standby_keeps_nothing_of_the_groups_that_it_has_followed(engine, start):
    queue = await make(engine, sessions=True)
    await held((await start()).queue("q"))
    for number in range(20):
        await queue.run(sending("a", session=f"group {number}"))
        await queue.run(settling(await queue.receive(cmd.Receive(grouped=True))))
    await settle_down()
    key = session_hash("group 7")
    assert not [found for found in gc.get_objects() if type(found) is set and key in found]


@pytest.mark.parametrize("error", [RuntimeError("a bug"), asyncio.CancelledError()], ids=repr)
async def test_a_fault_in_the_writer_hangs_no_queue(engine, monkeypatch, error):
    queues = [await make(engine, name) for name in ("one", "two")]

    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(Round, "commit", fail)
        sends = [queue.run(sending("a")) for queue in queues]
        results = await asyncio.wait_for(asyncio.gather(*sends, return_exceptions=True), 30)
    assert [type(result) for result in results] == [OutcomeUnknown] * 2
    for queue in queues:
        await queue.run(sending("b"))
        assert await held(queue) == ["a", "b"]


async def test_a_fault_in_the_writer_fails_the_health_check(engine, monkeypatch):
    queue = await make(engine)
    await engine.ping()
    monkeypatch.setattr(Round, "commit", None)
    with pytest.raises(QueueError):
        await asyncio.wait_for(queue.run(sending("a")), 30)
    with pytest.raises(ConnectionFailed, match="failed with TypeError"):
        await engine.ping()


async def test_receive_and_delete_loses_nothing_when_the_bodies_cannot_be_read(start, store):
    sent = [f"m{number}" for number in range(50)]
    await (await make(await start())).run(sending(*sent))
    queue = (await start(store)).queue("q")
    store.before["read_bodies"] = raising(ConnectionFailed())
    with pytest.raises(ConnectionFailed):
        await queue.receive(cmd.Receive(50, consume=True))
    store.before.clear()
    received = await queue.receive(cmd.Receive(50, consume=True))
    assert bodies(received) == sent
    assert {delivery.entry.deliveries for delivery in received} == {1}
    assert await held(queue) == []


async def test_receive_and_delete_keeps_a_damaged_message_as_a_dead_letter(engine, start, database):
    queue = await make(engine)
    await queue.run(sending("a", "b"))
    del database.streams[await queue.stream_id()].bodies[1]
    assert bodies(await (await start()).queue("q").receive(cmd.Receive(2, consume=True))) == ["b"]
    (dead,) = await queue.peek(cmd.Peek(dead=True))
    assert dead.dead_letter_reason == "BodyDamaged"


async def test_receive_and_delete_keeps_a_sessions_order_through_an_outage(start, store):
    await (await make(await start(), sessions=True)).run(sending("a", "b", session="s"))
    queue = (await start(store)).queue("q")
    lock = (await queue.accept_session(cmd.AcceptSession("s"))).key

    async def lose_the_database():
        store.before["append"] = raising(ConnectionFailed())
        raise ConnectionFailed

    store.before["read_bodies"] = lose_the_database
    with pytest.raises(ConnectionFailed):
        await queue.receive(cmd.Receive(session=lock, consume=True))
    await settle_down()
    store.before.clear()
    (first,) = await queue.receive(cmd.Receive(session=lock, consume=True))
    assert (first.content.body, first.entry.deliveries) == (b"a", 1)
    assert await held(queue) == ["b"]
