import asyncio
import logging
from datetime import UTC, datetime

import pytest
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

import queue_runtime as qr
from queue_runtime._model.arguments import Action
from queue_runtime.telemetry import metrics
from tests.support.crypto import BorrowedProvider, bodies, copy_of, flipped

IDS = {"message_id": "m1", "session_id": "s1", "correlation_id": "c1"}


async def test_only_the_body_changes_and_only_in_the_queue(rig):
    plain, queue = await rig.create(), await rig.encrypted()
    sent = qr.Message(b"card 4111", subject="paid", properties={"n": 1}, **IDS)
    await queue.send_batch([sent, sent])
    first, second = await plain.peek(2)
    assert first.body.startswith(b"QRE1")
    assert b"4111" not in first.body
    assert len(first.body) == len(sent.body) + 59 + len("k1")
    assert first.body != second.body
    [got] = await queue.receive()
    assert (got.body, got.subject, got.properties) == (b"card 4111", "paid", {"n": 1})
    assert sent.body == b"card 4111"


@pytest.mark.parametrize("body", [b"", b"QRE1 is how this starts"])
async def test_odd_bodies_survive(rig, body):
    await rig.create()
    queue = await rig.encrypted()
    await queue.send(qr.Message(body))
    assert bodies(await queue.receive()) == [body]


@pytest.mark.parametrize("policy", list(qr.PlaintextPolicy))
async def test_flipping_any_byte_is_caught_and_the_batch_goes_on(rig, policy):
    plain, queue = await rig.create(), await rig.encrypted(plaintext_policy=policy)
    good = await rig.ciphertext(qr.Message(b"secret", **IDS))
    bad = [copy_of(good, body=flipped(good.body, index)) for index in range(len(good.body))]
    await plain.send_batch([*bad[:30], copy_of(good), *bad[30:]])
    assert bodies(await queue.receive(1000)) == [b"secret"]
    assert bodies(await plain.dead_letters.peek(1000)) == bodies(bad)
    assert set(await rig.reasons()) == {"TamperedMessage", "UnknownKey"}


async def test_changing_a_bound_field_is_caught(rig):
    plain, queue = await rig.create(), await rig.encrypted()
    good = await rig.ciphertext(qr.Message(b"secret", **IDS))
    changes = [{field: value} for field in IDS for value in ("other", None)]
    changes += [{"session_id": "c1", "correlation_id": "s1"}, {"correlation_id": ""}]
    changes += [{"session_id": "s1c", "correlation_id": "1"}]
    await plain.send_batch([copy_of(good, **change) for change in changes])
    assert await queue.receive(3) == []
    assert await rig.reasons() == ["TamperedMessage"] * len(changes)


async def test_a_refusal_does_not_cut_a_long_poll_short(rig):
    plain, queue = await rig.create(), await rig.encrypted(plaintext_policy="reject")
    await plain.send(qr.Message(b"forged"))
    polling = asyncio.create_task(queue.receive(wait=60))
    assert await plain.dead_letters.receive(wait=60)
    await queue.send(qr.Message(b"real"))
    assert bodies(await polling) == [b"real"]


async def test_a_session_keeps_its_order_around_refused_messages(rig):
    plain, queue = await rig.create(sessions=True), await rig.encrypted(plaintext_policy="reject")
    for number in range(4):
        await plain.send(qr.Message(b"forged", session_id="s"))
        await queue.send(qr.Message(str(number), session_id="s"))
    seen = []
    async with await queue.accept_session() as session:
        while batch := await session.receive(3):
            seen += [(message.text, message.delivery_count) for message in batch]
            await session.complete_batch(batch)
    assert seen == [(str(number), 1) for number in range(4)]
    assert await rig.reasons() == ["PlaintextRejected"] * 4


async def test_a_failure_to_dead_letter_spares_the_batch_and_drops_nothing(rig):
    class FailsOnce(BorrowedProvider):
        failed = False

        async def settle(self, source, messages, settlement, request):
            if settlement.action is Action.DEAD_LETTER and not self.failed:
                self.failed = True
                raise qr.ConnectionFailed("reset")
            await self.provider.settle(source, messages, settlement, request)

    plain = await rig.create()
    queue = await rig.encrypted(plaintext_policy="reject", through=FailsOnce)
    await plain.send(qr.Message(b"forged"))
    await queue.send(qr.Message(b"real"))
    [real] = await queue.receive(10)
    await queue.complete(real)
    rig.clock.advance(31)
    assert await queue.receive(10) == []
    assert await rig.reasons() == ["PlaintextRejected"]


async def test_the_provider_never_gets_the_plaintext_back(rig):
    given = []

    class Watching(BorrowedProvider):
        async def settle(self, source, messages, *rest):
            given.extend(messages)
            await self.provider.settle(source, messages, *rest)

        async def renew(self, source, message):
            given.append(message)
            return await self.provider.renew(source, message)

    await rig.create()
    queue = await rig.encrypted(through=Watching)
    await queue.send(qr.Message(b"secret"))
    [message] = await queue.receive()
    await queue.renew(message)
    await queue.dead_letter(message, "Poison")
    await queue.dead_letters.complete(*await queue.dead_letters.receive())
    assert [message.body[:4] for message in given] == [b"QRE1"] * 3


@pytest.mark.parametrize(
    ("policy", "level", "alerts"),
    [("allow", logging.WARNING, 0), ("AllowWithAlert", logging.ERROR, 1)],
)
async def test_allowed_plaintext_is_reported(rig, caplog, policy, level, alerts):
    plain, queue = (
        await rig.create(),
        await rig.encrypted(plaintext_policy=policy, freshness="receive"),
    )
    errors = metrics.by_provider[rig.plain_client.capabilities.provider]["q"].errors
    before = errors["unseal", "PlaintextAllowed"]
    await plain.send(qr.Message(b"legacy"))
    assert bodies(await queue.receive()) == [b"legacy"]
    assert [r.levelno for r in caplog.records if r.name == "queue_runtime.crypto"] == [level]
    assert errors["unseal", "PlaintextAllowed"] - before == alerts


async def test_peek_and_dead_letters_mark_what_they_cannot_verify(rig):
    plain, queue = await rig.create(), await rig.encrypted()
    good = await rig.ciphertext(qr.Message(b"secret"))
    bad = copy_of(good, body=flipped(good.body, -1))
    await plain.send_batch([copy_of(good), bad])
    rig.clock.advance(301)
    expected = [(b"secret", {}), (bad.body, {"qrt-unverified": "TamperedMessage"})]
    assert [(m.body, m.properties) for m in await queue.peek(9)] == expected
    assert await rig.reasons() == []
    assert await queue.receive(9) == []
    dead = await queue.dead_letters.receive(9)
    assert [(m.body, m.properties) for m in dead] == expected
    await queue.dead_letters.complete_batch(dead)
    assert await rig.reasons() == []


async def test_a_deferred_message_is_decrypted(rig):
    await rig.create()
    queue = await rig.encrypted(track_nonces=True)
    await queue.send(qr.Message(b"later"))
    [message] = await queue.receive()
    await queue.defer(message)
    assert bodies(await queue.receive_deferred(message)) == [b"later"]


async def test_a_backlog_is_stale_by_default_and_the_description_names_the_way_out(rig):
    plain, queue = await rig.create(), await rig.encrypted()
    await queue.send_batch([qr.Message(b"just in time"), qr.Message(b"late")])
    rig.clock.advance(300)
    await queue.complete(*await queue.receive())
    rig.clock.advance(1)
    assert await queue.receive() == []
    [dead] = await plain.dead_letters.peek(9)
    assert dead.dead_letter_reason == "StaleMessage"
    assert 'freshness="enqueue"' in dead.dead_letter_description


async def test_enqueue_freshness_lets_a_backlog_wait_but_not_a_late_copy(rig):
    plain, queue = await rig.create(), await rig.encrypted(freshness="enqueue")
    await queue.send(qr.Message(b"backlog"))
    rig.clock.advance(86400)
    await plain.send(copy_of(*await plain.peek()))
    assert bodies(await queue.receive(9)) == [b"backlog"]
    assert await rig.reasons() == ["StaleMessage"]


@pytest.mark.parametrize(("late", "expected"), [(299, [b"a", b"b"]), (301, [])])
async def test_a_scheduled_message_ages_from_its_due_time(rig, late, expected):
    await rig.create()
    queue = await rig.encrypted()
    due = datetime.fromtimestamp(rig.clock.now() + 3600, UTC)
    await queue.send_batch([qr.Message(b"a", delay=3600), qr.Message(b"b", scheduled_for=due)])
    rig.clock.advance(3600 + late)
    assert bodies(await queue.receive(9)) == expected


async def test_a_due_time_in_the_past_does_not_age_a_message(rig):
    await rig.create()
    queue = await rig.encrypted()
    await queue.send(qr.Message(b"a", scheduled_for=datetime(2001, 1, 1, tzinfo=UTC)))
    assert bodies(await queue.receive()) == [b"a"]


async def test_a_message_encrypted_in_the_future_is_refused(rig):
    await rig.create()
    queue = await rig.encrypted()
    true_clock, rig.clock = rig.clock, type(rig.clock)(rig.clock.now() + 3600)
    await (await rig.encrypted()).send(qr.Message(b"a"))
    rig.clock = true_clock
    assert await queue.receive() == []
    assert await rig.reasons() == ["StaleMessage"]


async def test_session_state_is_encrypted_bound_to_its_session_and_never_stale(rig):
    plain, queue = await rig.create(sessions=True), await rig.encrypted()
    async with await queue.accept_session("a") as session:
        await session.set_state(b"balance 7")
    async with await plain.accept_session("a") as session:
        stored = await session.get_state()
    assert stored.startswith(b"QRE1")
    async with await plain.accept_session("b") as session:
        await session.set_state(stored)
    rig.clock.advance(86400)
    async with await queue.accept_session("a") as session:
        assert await session.get_state() == b"balance 7"
    async with await queue.accept_session("b") as session:
        with pytest.raises(qr.VerificationFailed, match="state of session 'b'"):
            await session.get_state()
        await session.set_state(None)
        assert await session.get_state() is None


async def test_plain_session_state_follows_the_plaintext_policy(rig):
    async with await (await rig.create(sessions=True)).accept_session("a") as session:
        await session.set_state(b"old")
    async with await (await rig.encrypted()).accept_session("a") as session:
        assert await session.get_state() == b"old"
    async with await (await rig.encrypted(plaintext_policy="reject")).accept_session(
        "a"
    ) as session:
        with pytest.raises(qr.VerificationFailed) as refusal:
            await session.get_state()
    assert refusal.value.reason == "PlaintextRejected"


class ChaCha:
    algorithm = 128
    broken = False

    def encrypt(self, key, nonce, plaintext, associated):
        return ChaCha20Poly1305(key).encrypt(nonce, plaintext, associated)

    def decrypt(self, key, nonce, ciphertext, associated):
        if self.broken:
            raise RuntimeError("the HSM is unplugged")
        return ChaCha20Poly1305(key).decrypt(nonce, ciphertext, associated)


async def test_the_cipher_can_be_replaced_and_its_crash_costs_no_delivery(rig):
    cipher = ChaCha()
    plain, queue = await rig.create(), await rig.encrypted(crypto_provider=cipher)
    await queue.send(qr.Message(b"secret"))
    assert (await plain.peek())[0].body[12] == 128
    cipher.broken = True
    with pytest.raises(RuntimeError):
        await queue.receive()
    cipher.broken = False
    assert [(m.body, m.delivery_count) for m in await queue.receive()] == [(b"secret", 1)]
