"""Snapshots, pruning, idle queues, and damage."""

import asyncio

import pytest
from msgspec.structs import replace

from queue_runtime._model.arguments import Action
from queue_runtime.errors import DataDamaged
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.engine.background import eviction
from tests.broker.engine.helpers import (
    bodies,
    faults,
    held,
    make,
    sending,
    settle_down,
    settling,
)


async def churn(queue, count):
    for _ in range(count):
        await queue.run(sending("x" * 1000))
        await queue.run(settling(await queue.receive(cmd.Receive())))
    await settle_down()


async def test_pruning_bounds_history_and_keeps_every_unsettled_body(start, database):
    engine = await start(history_bytes=20_000)
    queue = await make(engine)
    await queue.run(sending("dead", "deferred"))
    dead, deferred = await queue.receive(cmd.Receive(2))
    await queue.run(settling([dead], Action.DEAD_LETTER))
    await queue.run(settling([deferred], Action.DEFER))
    await churn(queue, 200)
    stored = database.streams[await queue.stream_id()]
    assert len(stored.bodies) < 30 and len(stored.log) < 90 and len(stored.snapshots) < 12
    fresh = (await start()).queue("q")
    assert (await held(fresh), await held(fresh, dead=True)) == (["deferred"], ["dead"])
    assert await faults(engine) == []


async def test_a_quiet_queue_is_pruned_by_age_but_keeps_session_state(engine, clock, database):
    queue = await make(engine, sessions=True)
    await queue.run(sending("a", session="s"))
    session = await queue.accept_session(cmd.AcceptSession())
    await queue.run(settling(await queue.receive(cmd.Receive(session=session.key))))
    for state in (b"old", b"new"):
        await queue.run(cmd.SetSessionState(session.key, state))
    await queue.run(cmd.CloseSession(session.key))
    stored = database.streams[await queue.stream_id()]
    clock.advance(23 * 3600)
    await engine.maintain()
    assert len(stored.bodies) == 3
    clock.advance(2 * 3600)
    await engine.maintain()
    assert (len(stored.log), len(stored.bodies)) == (1, 1)
    assert await queue.session_state("s") == b"new"


async def test_an_idle_queue_leaves_memory_and_still_meets_its_deadline(
    start, clock, database, monkeypatch
):
    monkeypatch.setattr(eviction, "_QUIET_SECONDS", 0)
    engine = await start(idle_seconds=0, poll_seconds=0.001)
    queue = await make(engine, ttl_ms=5000)
    await queue.run(sending("a"))
    log = database.streams[await queue.stream_id()].log
    while engine.is_loaded("q"):
        await asyncio.sleep(0.001)
    clock.advance(5)
    await settle_down()
    assert b"TTLExpiredException" in log[-1].events


async def test_a_damaged_row_stops_its_queue_alone_and_is_named(engine, start, database):
    queue = await make(engine)
    await make(engine, "sound")
    await queue.run(sending("a"))
    log = database.streams[await queue.stream_id()].log
    log[1] = replace(log[1], events=log[1].events.replace(b'"size":1', b'"size":2'))
    fresh = await start()
    with pytest.raises(DataDamaged, match=r"'q'.*log row 2 .* fails its checksum"):
        await held(fresh.queue("q"))
    await fresh.queue("sound").run(sending("b"))
    assert "log row 2" in (await faults(fresh))[0]


async def test_a_damaged_body_is_never_served_and_holds_up_no_other(engine, start, database):
    queue = await make(engine)
    await queue.run(sending("a", "b"))
    rows = database.streams[await queue.stream_id()].bodies[1]
    rows[0] = replace(rows[0], data=rows[0].data.replace(b"a", b"z"))
    fresh = (await start()).queue("q")
    with pytest.raises(DataDamaged, match="body of message 1 in queue 'q'"):
        await fresh.receive(cmd.Receive())
    assert bodies(await fresh.receive(cmd.Receive())) == ["b"]
    assert (await fresh.run(cmd.Describe())).reasons == {"BodyDamaged": 1}
    assert await faults(engine) == ["the body of message 1 is damaged or missing"]


async def test_a_damaged_snapshot_is_rebuilt_from_the_log(start, database):
    engine = await start(snapshot_steps=5)
    queue = await make(engine)
    await queue.run(sending(*"abcdefgh"))
    stored = database.streams[await queue.stream_id()]
    await engine.close()
    (slices,) = stored.slices.values()
    slices[0] = slices[0][:-9] + bytes(9)
    fresh = await start()
    assert "damaged slice" in (await faults(fresh))[0]
    assert await held(fresh.queue("q")) == list("abcdefgh")
    await settle_down()
    assert len(stored.snapshots) == 1
    assert await faults(fresh) == []
