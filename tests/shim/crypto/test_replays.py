import asyncio
import sqlite3
from contextlib import closing

import pytest

import queue_runtime as qr
from queue_runtime._crypto.nonces.sql import SqlNonceStore
from queue_runtime._crypto.nonces.store import MemoryNonceStore, NonceClaim
from tests.support.crypto import BorrowedProvider, WithoutSequenceNumbers, bodies, copy_of, flipped


@pytest.fixture(params=["memory", "sqlite"])
def tracking(request, tmp_path):
    return request.param == "memory" or f"sqlite:///{tmp_path}/nonces.db"


@pytest.fixture(params=[BorrowedProvider, WithoutSequenceNumbers], ids=["numbered", "unnumbered"])
def settings(request, tracking):
    return {"through": request.param, "track_nonces": tracking}


@pytest.mark.parametrize("first_is", ["in the batch", "in flight", "completed"])
async def test_a_resent_ciphertext_is_a_replay(rig, settings, first_is):
    plain, queue = await rig.create(), await rig.encrypted(**settings)
    await queue.send(qr.Message(b"pay"))
    await plain.send(copy_of(*await plain.peek()))
    [first] = await queue.receive(2 if first_is == "in the batch" else 1)
    if first_is == "completed":
        await queue.complete(first)
    assert await queue.receive(9) == []
    assert await rig.reasons() == ["ReplayedMessage"]


async def test_a_redelivery_is_not_a_replay(rig, settings):
    await rig.create()
    queue = await rig.encrypted(**settings)
    await queue.send(qr.Message(b"pay"))
    await queue.abandon(*await queue.receive())
    await queue.abandon(*await queue.receive(), delay=5)
    rig.clock.advance(5)
    await queue.receive()
    rig.clock.advance(31)
    assert [(m.body, m.delivery_count) for m in await queue.receive()] == [(b"pay", 4)]


async def test_in_a_session_a_release_is_no_replay_and_a_copy_is(rig, settings):
    plain, queue = await rig.create(sessions=True), await rig.encrypted(**settings)
    await queue.send(qr.Message(b"pay", session_id="s"))
    await plain.send(copy_of(*await plain.peek()))
    async with await queue.accept_session() as session:
        assert await session.receive()
    async with await queue.accept_session() as session:
        await session.complete(*await session.receive())
        assert await session.receive() == []
    assert await rig.reasons() == ["ReplayedMessage"]


async def test_a_copy_ahead_in_the_batch_does_not_condemn_the_original(rig):
    class Reversed(BorrowedProvider):
        async def receive(self, *arguments):
            return (await self.provider.receive(*arguments))[::-1]

    plain, queue = await rig.create(), await rig.encrypted(track_nonces=True, through=Reversed)
    await queue.send(qr.Message(b"pay"))
    await queue.abandon(*await queue.receive())
    await plain.send(copy_of(*await plain.peek()))
    assert [message.delivery_count for message in await queue.receive(9)] == [2]
    assert await rig.reasons() == ["ReplayedMessage"]


async def test_a_forgery_does_not_use_up_the_real_nonce(rig):
    plain, queue = await rig.create(), await rig.encrypted(track_nonces=True)
    real = await rig.ciphertext(qr.Message(b"pay"))
    await plain.send_batch([copy_of(real, body=flipped(real.body, -1)), copy_of(real)])
    assert bodies(await queue.receive()) == [b"pay"]


async def test_consumers_that_share_a_database_catch_a_copy_in_another_queue(rig, tmp_path):
    url = f"sqlite:///{tmp_path}/nonces.db"
    plain, elsewhere = await rig.create(), await rig.create("elsewhere")
    queue = await rig.encrypted(track_nonces=url)
    await queue.send(qr.Message(b"pay"))
    await elsewhere.send(copy_of(*await plain.peek()))
    assert await queue.receive()
    assert await (await rig.encrypted(name="elsewhere", track_nonces=url)).receive() == []
    assert await rig.reasons("elsewhere") == ["ReplayedMessage"]


async def test_a_full_memory_store_refuses_until_nonces_expire(rig):
    await rig.create(max_delivery_count=1)
    queue = await rig.encrypted(track_nonces=True, max_nonces=1, freshness="enqueue")
    await queue.send_batch([qr.Message(b"a"), qr.Message(b"b")])
    await queue.complete(*await queue.receive())
    for _ in range(2):
        with pytest.raises(qr.NonceStoreUnavailable, match="max_nonces"):
            await queue.receive()
    rig.clock.advance(600)
    assert [(m.body, m.delivery_count) for m in await queue.receive()] == [(b"b", 1)]


async def test_a_nonce_database_that_is_down_is_transient(rig, tmp_path):
    await rig.create(max_delivery_count=1)
    queue = await rig.encrypted(track_nonces=f"sqlite:///{tmp_path}/later/nonces.db")
    await queue.send(qr.Message(b"a"))
    with pytest.raises(qr.NonceStoreUnavailable, match="unable to open"):
        await queue.receive()
    (tmp_path / "later").mkdir()
    assert bodies(await queue.receive()) == [b"a"]


@pytest.fixture(params=["memory", "sqlite", "postgresql"])
async def stores(request, tmp_path):
    """Two consumers' views of one store."""
    if request.param == "memory":
        pair = [MemoryNonceStore(10_000)] * 2
    elif request.param == "sqlite":
        pair = [SqlNonceStore(f"sqlite:///{tmp_path}/nonces.db") for _ in range(2)]
    else:
        url = request.getfixturevalue("postgres_url")
        pair = [SqlNonceStore(url) for _ in range(2)]
    await asyncio.gather(*(store.check(0) for store in pair))
    yield pair
    for store in pair:
        await store.close()


async def test_every_store_grants_by_the_same_rules(stores):
    one, other = stores
    first = NonceClaim(b"n", b"a", turn=1, next_turn=2, expires_at=10)
    second = first._replace(turn=2, next_turn=3)
    rival = second._replace(holder=b"b", expires_at=20)
    assert await one.claim([first], 0) == {b"n"}
    assert await other.claim([first], 0) == set()
    assert await other.claim([second], 0) == {b"n"}
    await one.forget([first])
    assert await one.claim([rival], 9) == set()
    assert await one.claim([rival], 10) == {b"n"}
    await one.forget([rival])
    assert await other.claim([first._replace(expires_at=30)], 11) == {b"n"}
    assert await one.claim([rival], 25) == set()


async def test_racing_consumers_never_both_get_a_nonce(stores):
    nonces = [number.to_bytes(12, "big") for number in range(1000)]
    one, other = await asyncio.gather(
        stores[0].claim([NonceClaim(nonce, b"a", 1, 0, 10) for nonce in nonces], 0),
        stores[1].claim([NonceClaim(nonce, b"b", 1, 0, 10) for nonce in reversed(nonces)], 0),
    )
    assert sorted([*one, *other]) == nonces


async def test_expired_rows_are_deleted(tmp_path):
    store = SqlNonceStore(f"sqlite:///{tmp_path}/nonces.db")
    await store.check(0)
    await store.claim([NonceClaim(b"old", b"a", 1, 0, 10)], 0)
    await store.claim([NonceClaim(b"new", b"a", 1, 0, 99)], 60)
    await store.close()
    with closing(sqlite3.connect(tmp_path / "nonces.db")) as database:
        assert database.execute("SELECT nonce FROM qrt_nonces_v1").fetchall() == [(b"new",)]


async def test_without_sequence_numbers_a_higher_count_does_not_revive_a_completed_message(rig):
    plain = await rig.create()
    queue = await rig.encrypted(track_nonces=True, through=WithoutSequenceNumbers)
    await queue.send(qr.Message(b"pay"))
    await plain.send(copy_of(*await plain.peek()))
    await queue.complete(*await queue.receive())
    await plain.abandon(*await plain.receive())
    assert await queue.receive() == []
    assert await rig.reasons() == ["ReplayedMessage"]


async def test_claims_at_once_each_get_their_own_answer(stores):
    claims = [NonceClaim(bytes([n % 3]), bytes([n + 1]), 1, 0, 10) for n in range(6)]
    granted = await asyncio.gather(*(stores[0].claim([claim], 0) for claim in claims))
    assert granted == [{b"\0"}, {b"\1"}, {b"\2"}, set(), set(), set()]


async def test_a_cancelled_claim_can_be_forgotten(stores):
    claim = NonceClaim(b"n", b"a", 1, 2, 10)
    claiming = asyncio.create_task(stores[0].claim([claim], 0))
    await asyncio.sleep(0)
    claiming.cancel()
    await stores[0].forget([claim])
    assert await stores[0].claim([claim], 0) == {b"n"}


async def test_a_claim_whose_reply_was_lost_does_not_make_a_replay(rig, monkeypatch):
    claim = MemoryNonceStore.claim

    async def down(*arguments):
        raise qr.NonceStoreUnavailable("reset")

    async def unanswered(*arguments):
        await claim(*arguments)
        await down()

    await rig.create()
    queue = await rig.encrypted(track_nonces=True, through=WithoutSequenceNumbers)
    await queue.send(qr.Message(b"pay"))
    with monkeypatch.context() as patch:
        patch.setattr(MemoryNonceStore, "claim", unanswered)
        patch.setattr(MemoryNonceStore, "forget", down)
        with pytest.raises(qr.NonceStoreUnavailable):
            await queue.receive()
    assert bodies(await queue.receive()) == [b"pay"]
