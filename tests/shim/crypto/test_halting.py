"""Encryption with `halt_sessions`, and with a redrive of selected dead letters."""

import queue_runtime as qr
from tests.support.crypto import bodies, copy_of


def in_order(*texts):
    return [qr.Message(text, session_id="order") for text in texts]


async def test_a_redriven_copy_takes_the_place_of_its_dead_letter(rig):
    await rig.create(sessions=True, halt_sessions=True)
    queue = await rig.encrypted(track_nonces=True)
    await queue.send_batch(in_order("paid", "shipped"))
    async with await queue.accept_session() as session:
        paid, _ = await session.receive(2)
        await session.dead_letter(paid, "Declined")
        assert await queue.dead_letters.redrive() == 1
        assert bodies(await session.receive(9)) == [b"paid", b"shipped"]


async def test_only_the_selected_dead_letters_are_redriven(rig):
    await rig.create()
    queue = await rig.encrypted()
    await queue.send_batch([qr.Message(text, message_id="same") for text in ("stays", "goes")])
    for message in await queue.receive(2):
        await queue.dead_letter(message, "Declined")
    assert await queue.dead_letters.redrive(sequence_numbers=[2]) == 1
    assert bodies(await queue.receive(9)) == [b"goes"]


async def test_nothing_behind_a_refused_message_is_handed_out(rig):
    plain = await rig.create(sessions=True, halt_sessions=True)
    queue = await rig.encrypted(track_nonces=True)
    await queue.send_batch(in_order("placed"))
    await plain.send(copy_of((await plain.peek())[0], message_id="forged"))
    await queue.send_batch(in_order("shipped"))
    async with await queue.accept_session() as session:
        assert bodies(await session.receive(9)) == [b"placed"]
        await queue.dead_letters.purge()
        assert bodies(await session.receive(9)) == [b"shipped"]
