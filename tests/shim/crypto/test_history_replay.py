"""A replay from history encrypts its messages again."""

from datetime import UTC, datetime

import queue_runtime as qr
from queue_runtime._crypto import envelope
from queue_runtime_broker.history import replay
from tests.support.cli import qrt
from tests.support.crypto import OTHER_KEY, bodies, copy_of, flipped, one_key
from tests.support.server import ServerThread


def now(rig):
    return datetime.fromtimestamp(rig.clock.now(), UTC)


async def test_copies_are_fresh_in_order_and_not_dropped_as_duplicates(rig, monkeypatch):
    monkeypatch.setattr(replay, "STEP_MESSAGES", 2)
    keys, since = one_key(), now(rig)
    plain = await rig.create(duplicate_window=86400)
    queue = await rig.encrypted(keys, track_nonces=True)
    fields = {"correlation_id": "c", "subject": "s", "properties": {"n": b"1"}, "ttl": 60}
    await queue.send_batch(qr.Message(id, message_id=id, **fields) for id in "abc")
    await queue.complete_batch(await queue.receive(9))
    rig.clock.advance(3600)
    keys.rotate("k2", OTHER_KEY)

    assert await queue.replay(since, dry_run=True) == 3
    assert await plain.peek() == []
    assert await queue.replay(since) == 3
    assert {envelope.parse(each.body).key_id for each in await plain.peek(9)} == {"k2"}
    copies = await queue.receive(9)
    assert [(each.message_id, each.text) for each in copies] == [(id, id) for id in "abc"]
    assert {name: getattr(copies[0], name) for name in fields} == fields


async def test_a_forgery_is_left_out_and_plaintext_is_not_encrypted(rig, caplog):
    plain, queue, since = await rig.create(), await rig.encrypted(), now(rig)
    real = await rig.ciphertext(qr.Message(b"real"))
    await plain.send_batch([b"plain", copy_of(real, body=flipped(real.body, -1)), copy_of(real)])
    await plain.complete_batch(await plain.receive(9))
    rig.clock.advance(3600)
    assert await queue.replay(since) == 2
    assert "left out of the replay" in caplog.text
    assert (await plain.peek())[0].body == b"plain"
    assert bodies(await queue.receive(9)) == [b"plain", b"real"]


def test_the_command_uses_the_keys_or_says_that_it_has_none(tmp_path, monkeypatch):
    monkeypatch.setenv("QUEUE_RUNTIME_CRYPTO_KEYS", str(tmp_path / "keys.json"))
    qrt("keys", "generate")
    with ServerThread() as server:
        monkeypatch.setenv("QUEUE_RUNTIME_URL", server.url)
        monkeypatch.setenv("QUEUE_RUNTIME_CRYPTO_TRACK_NONCES", "true")
        with qr.sync.connect() as client:
            for name in ("first", "second"):
                client.create_queue(qr.QueueDefinition(name))
            (first := client.queue("first")).send("secret")
            first.complete_batch(first.receive())
            replaying = ("replay", "first", "--since", "1h", "--to", "second")
            assert "warning" not in qrt(*replaying).errors
            assert bodies(client.queue("second").receive()) == [b"secret"]
        monkeypatch.delenv("QUEUE_RUNTIME_CRYPTO_KEYS")
        monkeypatch.delenv("QUEUE_RUNTIME_CRYPTO_TRACK_NONCES")
        assert "1 of them cannot be encrypted again" in qrt(*replaying, "--dry-run").errors


async def test_the_default_freshness_warns_once_and_its_dead_letter_names_the_way_out(rig, caplog):
    await rig.create()
    await (await rig.encrypted(freshness="receive")).receive()
    assert "by default" not in caplog.text
    queue = await rig.encrypted()
    await queue.send("late")
    rig.clock.advance(301)
    assert await queue.receive() == await queue.receive() == []
    assert caplog.text.count("by default") == 1
    description = (await queue.dead_letters.peek())[0].dead_letter_description
    assert 'freshness="enqueue"' in description
    assert "redrive" in description
