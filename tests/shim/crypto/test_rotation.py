import asyncio
from datetime import UTC, datetime

import pytest

import queue_runtime as qr
from queue_runtime._crypto import envelope
from queue_runtime._crypto.keys import cache
from queue_runtime._model.arguments import Action
from tests.support.crypto import KEY, OTHER_KEY, BorrowedProvider, RemoteKeys, bodies


async def key_ids(plain):
    return [envelope.parse(message.body).key_id for message in await plain.peek(99)]


async def test_keys_rotate_under_traffic_with_no_failure(rig, tmp_path):
    store = qr.FileKeyProvider(tmp_path / "keys.json")
    await store.update(lambda _: qr.KeySet([qr.Key.generate("k0")], "k0"))
    plain = await rig.create()
    producer = await rig.encrypted(store, key_cache_ttl=0)
    consumer = await rig.encrypted(qr.FileKeyProvider(store.location), key_cache_ttl=3600)
    received, used = [], set()

    async def consume():
        while True:
            batch = await consumer.receive(10, wait=60)
            await consumer.complete_batch(batch)
            received.extend(bodies(batch))
            used.update(envelope.parse(message.stored.body).key_id for message in batch)
            if b"end" in received:
                return

    async def rotate():
        for number in range(1, 4):
            while f"k{number - 1}" not in used:
                await asyncio.sleep(0.02)
            key = qr.Key.generate(f"k{number}")
            await store.update(lambda keys, key=key: keys.adding(key).using(key.id))

    sent = []
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(consume())
        tasks.create_task(rotate())
        while "k3" not in used:
            batch = [str(len(sent) + number).encode() for number in range(20)]
            await producer.send_batch([qr.Message(body) for body in batch])
            sent += batch
        await producer.send(qr.Message(b"end"))
    assert received == [*sent, b"end"]
    assert used == {"k0", "k1", "k2", "k3"}
    assert (await plain.stats()).dead_lettered == 0


async def test_keys_are_cached_until_their_ttl(rig):
    store = RemoteKeys()
    plain, queue = await rig.create(), await rig.encrypted(store)
    await asyncio.gather(*(queue.send(qr.Message(b"a")) for _ in range(3)))
    store.keys.rotate("k2", OTHER_KEY)
    await queue.send(qr.Message(b"b"))
    assert store.loads == 1
    rig.clock.advance(60)
    await queue.send(qr.Message(b"c"))
    assert await key_ids(plain) == ["k1"] * 4 + ["k2"]


async def test_a_read_begun_before_a_rotation_does_not_condemn_its_messages(rig):
    store = RemoteKeys()
    await rig.create()
    consumer = await rig.encrypted(store)
    await consumer.receive()
    rig.clock.advance(60)
    store.asked.clear()
    store.answering.clear()
    receiving = asyncio.create_task(consumer.receive(wait=60))
    await store.asked.wait()
    store.keys.rotate("k2", OTHER_KEY)
    producer = await rig.encrypted(store.keys)
    await producer.send(qr.Message(b"new"))
    while not (await producer.stats()).locked:
        await asyncio.sleep(0.05)
    store.answering.set()
    assert bodies(await receiving) == [b"new"]


async def test_a_retired_key_dead_letters_until_it_is_restored(rig):
    keys = RemoteKeys().keys
    await rig.create()
    queue = await rig.encrypted(keys)
    await queue.send(qr.Message(b"old"))
    keys.rotate("k2", OTHER_KEY)
    keys.retire("k1")
    assert await queue.receive() == []
    assert await rig.reasons() == ["UnknownKey"]
    assert await queue.dead_letters.redrive() == 0
    keys.add("k1", KEY)
    assert await queue.dead_letters.redrive() == 1
    assert bodies(await queue.receive()) == [b"old"]


async def test_an_expired_key_encrypts_nothing_but_decrypts_what_it_encrypted_in_time(rig):
    key = qr.Key("k1", KEY, expires_at=datetime.fromtimestamp(rig.clock.now() + 10, UTC))
    await rig.create()
    queue = await rig.encrypted(qr.InMemoryKeyProvider({"k1": key}, current="k1"))
    await queue.send(qr.Message(b"in time"))
    rig.clock.advance(10)
    with pytest.raises(qr.InvalidArgument, match=r"'k1', expired.*rotate"):
        await queue.send(qr.Message(b"refused"))
    await (await rig.encrypted()).send(qr.Message(b"from a sender that ignores expiry"))
    assert bodies(await queue.receive(9)) == [b"in time"]
    assert await rig.reasons() == ["ExpiredKey"]


async def test_with_no_keys_at_all_nothing_is_received(rig):
    store = RemoteKeys()
    store.down = True
    await rig.create(max_delivery_count=1)
    await (await rig.encrypted()).send(qr.Message(b"a"))
    queue = await rig.encrypted(store)
    for call in (queue.receive(), queue.peek(), queue.send(qr.Message(b"b"))):
        with pytest.raises(qr.KeyStoreUnavailable):
            await call
    store.down = False
    assert [(m.body, m.delivery_count) for m in await queue.receive(9)] == [(b"a", 1)]


async def test_cached_keys_carry_traffic_through_an_outage_for_a_day(rig):
    store = RemoteKeys()
    await rig.create()
    queue = await rig.encrypted(store)
    await queue.receive()
    store.down = True
    rig.clock.advance(3600)
    await queue.send(qr.Message(b"a"))
    assert bodies(await queue.receive()) == [b"a"]
    assert store.loads == 2
    rig.clock.advance(86400)
    with pytest.raises(qr.KeyStoreUnavailable):
        await queue.send(qr.Message(b"b"))


async def consumer_missing_a_key(rig, session_id=None, **settings):
    """A queue of `old`, `new` and `old again`, whose consumer has only the old key."""
    store = RemoteKeys()
    await rig.create(sessions=session_id is not None, max_delivery_count=1)
    consumer, old = await rig.encrypted(store, **settings), await rig.encrypted()
    await consumer.send(qr.Message(b"old", session_id=session_id))
    store.keys.rotate("k2", OTHER_KEY)
    await (await rig.encrypted(store.keys)).send(qr.Message(b"new", session_id=session_id))
    await old.send(qr.Message(b"old again", session_id=session_id))
    return store, consumer


async def test_a_message_whose_key_cannot_be_fetched_waits_and_loses_no_delivery(rig):
    store, queue = await consumer_missing_a_key(rig)
    store.down = True
    assert bodies(await queue.receive(9)) == [b"old", b"old again"]
    for _ in range(2):
        with pytest.raises(qr.KeyStoreUnavailable):
            await queue.receive(9)
    store.down = False
    assert [(m.body, m.delivery_count) for m in await queue.receive(9)] == [(b"new", 1)]
    assert await rig.reasons() == []


async def test_nothing_in_a_session_overtakes_a_message_that_waits_for_its_key(rig):
    store, queue = await consumer_missing_a_key(rig, "s", track_nonces=True)
    async with await queue.accept_session() as session:
        store.down = True
        [first] = await session.receive(9)
        await session.complete(first)
        store.down = False
        rest = await session.receive(9)
    assert [(m.body, m.delivery_count) for m in rest] == [(b"new", 1), (b"old again", 1)]


@pytest.mark.parametrize("released", [False, True])
async def test_a_message_that_could_not_be_given_back_is_not_overtaken(rig, released):
    class Unreliable(BorrowedProvider):
        failures = 2

        async def settle(self, source, messages, settlement, request):
            if settlement.action is not Action.RELEASE or not self.failures:
                return await self.provider.settle(source, messages, settlement, request)
            self.failures -= 1
            if released and self.failures:
                await self.provider.settle(source, messages, settlement, request)
            raise qr.ConnectionFailed("reset")

    store, queue = await consumer_missing_a_key(rig, "s", through=Unreliable)
    async with await queue.accept_session() as session:
        store.down = True
        await session.complete_batch(await session.receive(2))
        store.down = False
        with pytest.raises(qr.ConnectionFailed):
            await session.receive(9)
        rest = await session.receive(9)
    assert [(m.body, m.delivery_count) for m in rest] == [(b"new", 1), (b"old again", 1)]


async def test_a_receive_cancelled_while_it_waits_for_keys_gives_everything_back(rig):
    store, queue = await consumer_missing_a_key(rig)
    store.asked.clear()
    store.answering.clear()
    receiving = asyncio.create_task(queue.receive(9))
    await store.asked.wait()
    receiving.cancel()
    await asyncio.wait([receiving])
    store.answering.set()
    assert [message.delivery_count for message in await queue.receive(9)] == [1, 1, 1]


async def test_a_key_store_that_hangs_is_an_outage(rig, monkeypatch):
    monkeypatch.setattr(cache, "LOAD_TIMEOUT", 0.01)
    store = RemoteKeys()
    store.answering.clear()
    await rig.create()
    with pytest.raises(qr.KeyStoreUnavailable, match="TimeoutError"):
        await (await rig.encrypted(store)).receive()
