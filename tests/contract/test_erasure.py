"""`erase`, and purging by state."""

import pytest

import queue_runtime as qr
from tests.contract.rig import in_session, needs, on_shared_loop, texts

pytestmark = on_shared_loop


def of_ann(*ids, **fields):
    return [qr.Message(f"ann {id}", message_id=id, session_id="ann", **fields) for id in ids]


@needs("erase")
async def test_erasing_an_id_takes_every_message_that_has_it(rig):
    queue = await rig.queue(*of_ann("x", "x", "x", "x"), qr.Message("other"))
    assert await queue.erase(message_id="unknown") == 0
    await queue.send_batch(of_ann("x", delay=3600))
    dead, deferred, locked = await rig.take(queue, 3)
    await queue.dead_letter(dead, "Declined")
    await queue.defer(deferred)
    assert await queue.erase(message_id="x") == 5
    assert texts(await queue.peek(9)) == ["other"]
    assert await queue.dead_letters.peek() == []
    with pytest.raises(qr.LockLost):
        await queue.complete(locked)
    assert await queue.erase(message_id="x") == 0


@needs("erase")
async def test_erasing_a_session_takes_its_state_and_ends_its_lock(rig):
    queue = await rig.queue(*of_ann("1", "2"), *in_session("bob", "bob 1"), sessions=True)
    assert await queue.erase(session_id="unknown") == 0
    session = await rig.accept(queue, "ann")
    await session.complete(await rig.one(session))
    await session.set_state("her address")
    assert await queue.erase(session_id="ann") == 2
    with pytest.raises(qr.SessionLockLost):
        await session.set_state("her address")
    assert texts(await queue.peek(9)) == ["bob 1"]
    assert await (await rig.accept(queue, "ann")).get_state() is None


@needs("erase")
async def test_history_keeps_the_erasure_and_none_of_the_content(rig):
    start = rig.now()
    queue = await rig.queue(*of_ann("done", "dead"), qr.Message("other"))
    assert await queue.erase(session_id="unknown") == 0
    done, dead, other = await rig.take(queue, 3)
    await queue.complete_batch([done, other])
    await queue.dead_letter(dead, "Declined", "Ann's card has expired")
    assert await queue.erase(session_id="ann") == 2
    events = await queue.history("dead")
    assert [event.type for event in events] == ["sent", "delivered", "dead_lettered", "erased"]
    assert events[-1].protocol == events[0].protocol
    assert "Ann" not in repr(events)
    assert await queue.replay(start) == 1
    assert texts(await queue.peek(9)) == ["other"]


@needs("topics", "erase")
async def test_erasing_in_a_subscription_takes_the_topics_other_copies(rig):
    topic = await rig.topic("one", "two")
    await topic.send_batch([*of_ann("x"), qr.Message("other")])
    await topic.send_batch(of_ann("later", delay=3600))
    assert await topic.subscription("one").erase(session_id="ann") == 4
    assert texts(await topic.subscription("two").peek(9)) == ["other"]
    assert (await topic.stats()).scheduled == 0


@pytest.mark.parametrize("ids", [{}, {"message_id": "a", "session_id": "b"}, {"session_id": ""}])
async def test_erase_needs_exactly_one_id(rig, ids):
    with pytest.raises(qr.InvalidArgument, match="session_id"):
        await rig.client.queue(rig.name()).erase(**ids)


@needs("selection")
async def test_a_purge_can_take_one_state(rig):
    queue = await rig.queue("locked", "deferred", "active")
    assert await queue.purge("deferred") == 0
    await queue.send(qr.Message("scheduled", delay=3600))
    await queue.defer((await rig.take(queue, 2))[1])
    left = ["locked", "deferred", "active", "scheduled"]
    while left:
        assert await queue.purge(state=left.pop()) == 1
        assert texts(await queue.peek(9)) == left
    with pytest.raises(qr.InvalidArgument, match="state must be one of active"):
        await queue.purge("")


@needs("selection")
async def test_dead_letters_can_be_picked_by_sequence_number(rig):
    queue = await rig.queue("back", "gone", "stays", "live")
    assert await queue.dead_letters.purge(sequence_numbers=[99]) == 0
    *dead, live = await rig.take(queue, 4)
    for message in dead:
        await queue.dead_letter(message, "Declined")
    back, gone, _ = [message.sequence_number for message in dead]
    assert await queue.dead_letters.purge(sequence_numbers=[]) == 0
    assert await queue.dead_letters.redrive(sequence_numbers=[]) == 0
    assert await queue.dead_letters.purge(sequence_numbers=[gone, live.sequence_number]) == 1
    assert await queue.dead_letters.redrive(sequence_numbers=[back]) == 1
    assert texts(await queue.peek(9)) == ["back", "live"]
    assert texts(await queue.dead_letters.peek(9)) == ["stays"]
