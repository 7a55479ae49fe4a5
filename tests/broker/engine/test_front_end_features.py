"""What front ends need beyond the client's contract."""

import asyncio

import pytest
from msgspec.structs import replace

from queue_runtime._model.arguments import Action
from queue_runtime.errors import LockLost, QueueDisabled, QueueFull
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.decisions import guards
from queue_runtime_broker.core.decisions import sending as admission
from queue_runtime_broker.core.decisions.administration import ResetDuplicates
from queue_runtime_broker.engine.content import Content, encode_amendment, encode_content
from tests.broker.engine.helpers import (
    bodies,
    faults,
    held,
    make,
    sending,
    settle_down,
    settling,
)


async def test_grouped_receives_serve_the_visible_prefix_of_each_session(engine):
    queue, grouped = await make(engine, sessions=True), cmd.Receive(3, grouped=True)
    await queue.run(sending("a", "b", "c", "d", session="one"))
    await queue.run(sending("x", session="two"))
    a, b, c = await queue.receive(grouped)
    assert bodies(await queue.receive(grouped)) == ["x"]
    await queue.run(settling([a, c], Action.ABANDON))
    assert await queue.accept_session(cmd.AcceptSession()) is None
    again = await queue.receive(grouped)
    assert bodies(again) == ["a"]
    await queue.run(settling([*again, b]))
    assert bodies(await queue.receive(grouped)) == ["c", "d"]


async def test_next_available_rotates_so_that_a_long_session_starves_none(engine):
    queue, order = await make(engine, sessions=True), []
    for session in "abc":
        await queue.run(sending("1", "2", session=session))
    while session := await queue.accept_session(cmd.AcceptSession()):
        await queue.run(settling(await queue.receive(cmd.Receive(session=session.key))))
        await queue.run(cmd.CloseSession(session.key))
        order.append(session.key.session_id)
    assert "".join(order) == "abcabc"


async def test_an_expired_token_settles_late_only_until_the_next_receive(engine, clock):
    queue = await make(engine)
    await queue.run(sending("a", "b"))
    a, b = await queue.receive(cmd.Receive(2, lock_ms=1000))
    clock.advance(1)
    await queue.run(settling([a], late=True))
    await queue.receive(cmd.Receive())
    with pytest.raises(LockLost):
        await queue.run(settling([b], late=True))
    assert await held(queue) == ["b"]


async def test_changed_properties_accumulate_and_a_redrive_clears_the_reason(engine):
    queue = await make(engine)
    await queue.run(sending("a"))
    notes = (
        (Action.ABANDON, encode_amendment(properties={"x": 1})),
        (
            Action.DEAD_LETTER,
            encode_amendment("Bad", "very", {"y": b"2"}),
        ),
    )
    for action, note in notes:
        await queue.run(settling(await queue.receive(cmd.Receive()), action, note=note))
    (dead,) = await queue.peek(cmd.Peek(dead=True))
    assert (dead.dead_letter_reason, dead.dead_letter_description) == ("Bad", "very")
    assert (await queue.run(cmd.Describe())).reasons == {"Bad": 1}
    await queue.redrive()
    (back,) = await queue.receive(cmd.Receive(consume=True))
    assert (back.content.properties, back.dead_letter_reason) == ({"x": 1, "y": b"2"}, None)
    assert await held(queue) == []


async def test_each_duplicate_key_has_its_own_window_and_a_reset_forgets_them(engine, clock):
    queue = await make(engine)

    async def duplicate(key):
        return (await queue.run(sending("a", duplicate_keys=[key])))[0].duplicate

    short, long = ("short", 1000), ("long", 9000)
    assert [await duplicate(key) for key in (short, long, short, long)] == [0, 0, 1, 1]
    clock.advance(1)
    assert [await duplicate(key) for key in (short, long)] == [False, True]
    await queue.run(ResetDuplicates())
    assert not await duplicate(long)


async def test_at_a_bound_the_queue_refuses_rather_than_forgets(engine, clock, monkeypatch):
    monkeypatch.setattr(admission, "MAX_DUPLICATE_KEYS", 2)
    monkeypatch.setattr(guards, "MAX_SESSIONS", 1)
    queue = await make(engine, sessions=True, duplicate_window_ms=1000)
    await queue.run(sending("a", "b", session="s"))
    with pytest.raises(QueueFull, match="duplicate detection"):
        await queue.run(sending("c", session="s"))
    assert (await queue.run(sending("a", session="s")))[0].duplicate
    clock.advance(1)
    with pytest.raises(QueueFull, match="sessions"):
        await queue.run(sending("c", session="another"))
    await queue.run(sending("c", session="s"))


async def test_spent_messages_move_to_another_queue_at_the_next_receive(engine):
    policy = {"dead_letter_on_receive": True, "forward_dead_letters_to": "dlq"}
    queue = await make(engine, max_delivery_count=1, **policy)
    dlq = await make(engine, "dlq", max_delivery_count=None)
    await queue.run(sending("a"))
    await queue.run(settling(await queue.receive(cmd.Receive()), Action.ABANDON))
    await settle_down()
    assert await held(dlq) == []
    assert await queue.receive(cmd.Receive()) == []
    (moved,) = await dlq.receive(cmd.Receive())
    assert (moved.entry.deliveries, moved.content.origin.queue) == (2, "q")
    assert await held(queue, dead=True) == await faults(engine) == []


async def test_forwarding_keeps_messages_until_the_target_exists_and_survives_a_restart(start):
    engine = await start()
    queue = await make(engine, forward_to="next")
    await queue.run(sending("a", "b"))
    await settle_down()
    assert await held(queue) == ["a", "b"]
    await make(engine, "next")
    await engine.close()
    engine = await start(server=True)
    assert bodies(await engine.queue("next").receive(cmd.Receive(5), 30)) == ["a", "b"]


async def test_a_forwarding_loop_ends_in_the_dead_letters(engine):
    queue = await make(engine, forward_to="back")
    await make(engine, "back", forward_to="q")
    await queue.run(sending("a"))
    (dead,) = await queue.receive(cmd.Receive(dead=True), 30)
    assert dead.dead_letter_reason == "MaxTransferHopCountExceeded"


async def test_a_transfer_is_all_or_nothing(engine):
    source, target = await make(engine), await make(engine, "target", max_messages=1)
    await source.run(sending("a", "b"))
    moves = [(d.entry, encode_content(d.content)) for d in await source.peek(cmd.PeekNext(2))]
    with pytest.raises(QueueFull):
        await engine.forwarder.move("q", "target", moves)
    await source.receive(cmd.Receive())
    assert not await engine.forwarder.move("q", "target", moves[:1])
    assert await engine.forwarder.move("q", "target", moves[1:])
    assert (await held(source), await held(target)) == (["a"], ["b"])


async def test_turning_receiving_off_ends_a_wait(engine):
    poll = asyncio.ensure_future((await make(engine)).receive(cmd.Receive(), 60))
    await settle_down()
    await engine.update_queue("q", lambda settings: replace(settings, receive_enabled=False))
    with pytest.raises(QueueDisabled):
        await poll


async def test_a_queue_deletes_itself_only_when_idle(engine, clock):
    queue = await make(engine, auto_delete_ms=300_000)
    for _ in range(3):
        clock.advance(290)
        await queue.receive(cmd.Receive())
        await engine.maintain()
    assert await engine.find_queue("q")
    clock.advance(320)
    await engine.maintain()
    assert await engine.find_queue("q") is None


async def test_raising_a_queues_ttl_saves_the_waiting_messages_that_have_none_of_their_own(
    engine, clock
):
    queue = await make(engine, ttl_ms=10_000)
    await queue.run(sending("inherits"))
    await queue.run(cmd.Send([encode_content(Content(b"own", "own", ttl_ms=5_000))]))
    await engine.update_queue("q", lambda settings: replace(settings, ttl_ms=20_000))
    clock.advance(19)
    assert await held(queue) == ["inherits"]
    clock.advance(1)
    assert await held(queue) == []
