import pytest

import queue_runtime as qr
from queue_runtime._crypto import envelope, redrive
from queue_runtime._model.arguments import Action
from tests.support.crypto import (
    OTHER_KEY,
    BorrowedProvider,
    RemoteKeys,
    bodies,
    copy_of,
    flipped,
    one_key,
)


async def go_stale(rig, queue, messages):
    await queue.send_batch(messages)
    rig.clock.advance(301)
    assert await queue.receive(1000) == []


async def test_stale_messages_are_encrypted_again_and_not_dropped_as_duplicates(rig):
    keys = one_key()
    plain = await rig.create(duplicate_window=3600)
    queue = await rig.encrypted(keys, track_nonces=True)
    await go_stale(rig, queue, [qr.Message(b"a", message_id="m", properties={"n": 1}, subject="s")])
    keys.rotate("k2", OTHER_KEY)
    assert await queue.dead_letters.redrive() == 1
    assert envelope.parse((await plain.peek())[0].body).key_id == "k2"
    [got] = await queue.receive()
    assert (got.body, got.message_id, got.properties, got.subject) == (b"a", "m", {"n": 1}, "s")
    assert got.delivery_count == 1
    await queue.dead_letter(got, "Again")
    assert await queue.dead_letters.redrive() == 1
    assert bodies(await queue.receive(9)) == [b"a"]


async def test_what_cannot_be_verified_stays_and_is_never_encrypted(rig):
    plain, queue = await rig.create(), await rig.encrypted(plaintext_policy="reject")
    real = await rig.ciphertext(qr.Message(b"real"))
    await plain.send_batch([qr.Message(b"plain"), copy_of(real, body=flipped(real.body, -1))])
    await go_stale(rig, queue, [qr.Message(b"stale")])
    assert await queue.dead_letters.redrive() == 1
    assert await rig.reasons() == ["PlaintextRejected", "TamperedMessage"]
    assert bodies(await queue.receive(9)) == [b"stale"]
    assert await (await rig.encrypted()).dead_letters.redrive() == 1
    assert bodies(await plain.receive(9)) == [b"plain"]
    assert len(await plain.dead_letters.receive(9)) == 1


async def test_a_replay_is_redriven_only_by_id(rig):
    plain, queue = await rig.create(), await rig.encrypted(track_nonces=True)
    await queue.send(qr.Message(b"pay", message_id="m"))
    await plain.send(copy_of(*await plain.peek()))
    await queue.complete_batch(await queue.receive(9))
    assert await queue.dead_letters.redrive() == 0
    assert await queue.dead_letters.redrive(["m"]) == 1
    assert bodies(await queue.receive()) == [b"pay"]


async def test_a_named_message_is_found_behind_many_others(rig):
    plain, queue = await rig.create(), await rig.encrypted()
    await go_stale(rig, queue, [qr.Message(str(n), message_id=str(n)) for n in range(700)])
    assert await queue.dead_letters.redrive(["699", "absent"]) == 1
    assert bodies(await queue.receive(9)) == [b"699"]
    assert len(await plain.dead_letters.receive(1000)) == 699


async def test_passing_over_too_many_is_an_error_that_loses_nothing(rig, monkeypatch):
    monkeypatch.setattr(redrive, "MAX_PASSED_MESSAGES", 2)
    plain, queue = await rig.create(), await rig.encrypted()
    await go_stale(rig, queue, [qr.Message(b"a") for _ in range(3)])
    with pytest.raises(qr.Unsupported, match="at most 2 dead letters"):
        await queue.dead_letters.redrive(["absent"])
    assert len(await plain.dead_letters.receive(9)) == 3


async def test_each_session_comes_back_in_send_order(rig):
    await rig.create(sessions=True)
    queue = await rig.encrypted()
    await queue.send_batch([qr.Message(str(n), session_id="ab"[n % 2]) for n in range(8)])
    for session_id in "ba":
        async with await queue.accept_session(session_id) as session:
            for message in reversed(await session.receive(9)):
                await session.dead_letter(message, "Poison")
    assert await queue.dead_letters.redrive() == 8
    for session_id, expected in (("a", "0246"), ("b", "1357")):
        async with await queue.accept_session(session_id) as session:
            assert "".join(message.text for message in await session.receive(9)) == expected


@pytest.mark.parametrize("failing", ["send", Action.COMPLETE])
async def test_an_interrupted_redrive_loses_and_repeats_nothing(rig, failing):
    class Interrupted(BorrowedProvider):
        async def send(self, *arguments):
            if failing == "send":
                raise qr.ConnectionFailed("reset")
            return await self.provider.send(*arguments)

        async def settle(self, source, messages, settlement, request):
            if settlement.action is failing:
                raise qr.ConnectionFailed("reset")
            await self.provider.settle(source, messages, settlement, request)

    await rig.create()
    queue = await rig.encrypted()
    await go_stale(rig, queue, [qr.Message(b"a"), qr.Message(b"b")])
    with pytest.raises(qr.ConnectionFailed):
        await (await rig.encrypted(through=Interrupted)).dead_letters.redrive()
    assert len(await rig.reasons()) == 2
    assert await queue.dead_letters.redrive() == 2
    assert bodies(await queue.receive(9)) == [b"a", b"b"]


async def test_a_key_store_outage_stops_a_redrive(rig):
    store = RemoteKeys()
    plain, queue = await rig.create(), await rig.encrypted(store)
    await queue.receive()
    store.keys.rotate("k2", OTHER_KEY)
    await go_stale(rig, await rig.encrypted(store.keys), [qr.Message(b"a")])
    store.down = True
    with pytest.raises(qr.KeyStoreUnavailable):
        await queue.dead_letters.redrive()
    assert len(await plain.dead_letters.receive()) == 1


async def test_a_redrive_that_outlasts_its_locks_renews_them(rig):
    class Slow(BorrowedProvider):
        async def send(self, *arguments):
            rig.clock.advance(10)
            return await self.provider.send(*arguments)

    plain = await rig.create(sessions=True, lock_duration=30)
    ids = [str(n) for n in range(10)]
    await (await rig.encrypted()).send_batch(qr.Message(n, message_id=n, session_id=n) for n in ids)
    while session := await plain.accept_session():
        async with session:
            await session.dead_letter(*await session.receive(), "Poison")
    assert await (await rig.encrypted(through=Slow)).dead_letters.redrive(ids[1:]) == 9
    assert [message.message_id for message in await plain.peek(99)] == ids[1:]
    assert [message.message_id for message in await plain.dead_letters.receive(99)] == ["0"]


async def test_a_redrive_that_keeps_losing_its_locks_ends(rig, monkeypatch):
    class TooSlow(BorrowedProvider):
        async def receive(self, *arguments):
            messages = await self.provider.receive(*arguments)
            rig.clock.advance(31)
            return messages

    monkeypatch.setattr(redrive, "MAX_PASSED_MESSAGES", 5)
    await rig.create(lock_duration=30)
    await go_stale(rig, await rig.encrypted(), [qr.Message(b"a")])
    with pytest.raises(qr.Unsupported, match="at most 5 dead letters"):
        await (await rig.encrypted(through=TooSlow)).dead_letters.redrive(["absent"])
