"""Halted sessions, in the ways that only front ends and the broker itself reach."""

import pytest
from msgspec.structs import replace

from queue_runtime._model.arguments import Action
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.engine.content import encode_amendment
from tests.broker.engine.helpers import bodies, faults, held, make, sending, settle_down, settling

GROUPED = cmd.Receive(10, grouped=True)


async def orders(engine, **settings):
    return await make(engine, sessions=True, halt_sessions=True, **settings)


async def test_a_receive_that_finds_a_message_out_of_deliveries_stops_there(engine, clock):
    queue = await orders(engine, max_delivery_count=1, dead_letter_on_receive=True)
    await queue.run(sending("paid", "shipped", session="order"))
    await queue.receive(cmd.Receive(1, grouped=True))
    await queue.run(sending("goes on", session="other"))
    clock.advance(31)
    assert bodies(await queue.receive(GROUPED)) == ["goes on"]
    assert await held(queue, dead=True) == ["paid"]


async def test_a_lock_that_expires_takes_back_the_messages_behind_it(engine, clock):
    queue = await orders(engine, max_delivery_count=1)
    await queue.run(sending("paid", "shipped", session="order"))
    _, shipped = await queue.receive(GROUPED)
    await queue.run(cmd.Renew([shipped.token], 600_000))
    clock.advance(31)
    summary = await queue.run(cmd.Describe())
    assert (summary.active, summary.locked, summary.dead_lettered) == (1, 0, 1)


async def test_a_damaged_body_halts_its_session(start, database):
    queue = await orders(await start())
    await queue.run(sending("placed", "paid", "shipped", session="order"))
    await queue.run(sending("goes on", session="other"))
    database.streams[await queue.stream_id()].drop_body(2)
    elsewhere = (await start()).queue("q")
    assert bodies(await elsewhere.receive(GROUPED)) == ["placed", "goes on"]
    summary = await elsewhere.run(cmd.Describe())
    assert (summary.active, summary.halted_sessions) == (1, 1)


async def test_dead_letters_cannot_be_forwarded_away(engine):
    with pytest.raises(InvalidArgument, match="keep its dead letters"):
        await orders(engine, forward_dead_letters_to="elsewhere")
    await orders(engine)
    with pytest.raises(InvalidArgument, match="keep its dead letters"):
        await engine.update_queue("q", lambda old: replace(old, forward_dead_letters_to="other"))


async def test_forwarding_stops_at_a_message_that_the_target_refuses(engine):
    target = await make(engine, "target", sessions=True, max_message_bytes=8)
    queue = await orders(engine, forward_to="target")
    await queue.run(sending("placed", "far too large", "shipped", session="order"))
    await settle_down()
    assert (await held(target), await held(queue)) == (["placed"], ["shipped"])


async def test_halted_sessions_are_listed_and_outlast_a_snapshot(start):
    engine = await start(snapshot_steps=10)
    queue = await orders(engine)
    await queue.run(sending("paid", "shipped", session="order"))
    await queue.run(sending("sound", session="other"))
    paid = await queue.receive(cmd.Receive(1, grouped=True))
    await queue.run(settling(paid, Action.DEAD_LETTER, note=encode_amendment("Declined")))
    stream = await queue.stream_id()
    await engine.close()

    engine = await start()
    assert await engine.store.list_snapshots(stream)
    (session,) = await engine.queue("q").run(cmd.ListSessions(halted=True))
    assert (session.session_id, session.halted_by, session.messages) == ("order", 1, 1)
    assert bodies(await engine.queue("q").receive(GROUPED)) == ["sound"]
    assert await faults(engine) == []
