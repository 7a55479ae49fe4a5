"""Encryption on each provider that the contract suite knows."""

import asyncio
import uuid
from contextlib import AsyncExitStack

import pytest

import queue_runtime as qr
from queue_runtime._client.client import connection_of
from queue_runtime._client.connect import open_client
from tests.contract import targets
from tests.support.crypto import copy_of, flipped, one_key

PATIENCE = 20


@pytest.fixture(scope="module", params=list(targets.selected()))
def target(request):
    with targets.selected()[request.param](request) as found:
        yield found


@pytest.fixture
async def connect(target):
    """Makes a new queue, and returns it as seen with keys and without."""
    async with AsyncExitStack() as stack:

        async def connect(**definition):
            crypto = qr.CryptoConfig(one_key(), "reject", freshness="enqueue", track_nonces=True)
            client = await open_client(
                target.url, clock=target.clock, crypto=crypto, **target.options
            )
            stack.push_async_callback(client.close)
            name = f"sealed-{uuid.uuid4().hex}"
            await client.create_queue(qr.QueueDefinition(name, **definition))
            stack.push_async_callback(client.delete_queue, name)
            return client.queue(name), (await without_keys(client)).queue(name)

        yield connect


async def without_keys(client):
    """A view of the same connection, since a second `memory://` would be another broker."""
    connection = connection_of(client)
    view = type(connection)(connection.options, None)
    view._outermost = view.retrying = await connection.unencrypted()
    view.capabilities = connection.capabilities
    return qr.Client(view)


async def take(receiver, count):
    messages = []
    async with asyncio.timeout(PATIENCE):
        while len(messages) < count:
            messages += await receiver.receive(count - len(messages), wait=1)
    return messages


async def test_refusals_redeliveries_and_redrive(connect):
    queue, plain = await connect()
    await queue.send(qr.Message(b"secret", correlation_id="", session_id="s é"))
    [stored] = await take(plain, 1)
    await plain.abandon(stored)
    await queue.abandon(*await take(queue, 1))
    [message] = await take(queue, 1)
    assert (message.body, message.delivery_count) == (b"secret", 3)
    await queue.dead_letter(message, "Poison")

    tampered = copy_of(stored, body=flipped(stored.body, -1))
    await plain.send_batch([copy_of(stored), tampered, qr.Message(b"plain")])
    await queue.send(qr.Message(b"next"))
    [following] = await take(queue, 1)
    assert following.body == b"next"
    await queue.complete(following)
    assert await queue.receive(9) == []

    assert await queue.dead_letters.redrive() == 1
    assert [message.body for message in await take(queue, 1)] == [b"secret"]
    assert {m.dead_letter_reason: m.body for m in await take(plain.dead_letters, 3)} == {
        "ReplayedMessage": stored.body,
        "TamperedMessage": tampered.body,
        "PlaintextRejected": b"plain",
    }


async def drain_session(queue, count, settle):
    texts = []
    async with asyncio.timeout(PATIENCE):
        while len(texts) < count:
            if session := await queue.accept_session(wait=1):
                async with session:
                    for message in await session.receive(9, wait=1):
                        texts.append(message.text)
                        await settle(session, message)
    return texts


async def test_a_session_stays_in_order_through_refusal_and_redrive(connect):
    queue, plain = await connect(sessions=True)
    for text in "abc":
        await queue.send(qr.Message(text, session_id="s"))
    await plain.send(qr.Message(b"forged", session_id="s"))
    await queue.send(qr.Message("d", session_id="s"))
    failed = await drain_session(queue, 4, lambda session, m: session.dead_letter(m, "Poison"))
    assert failed == list("abcd")
    assert await queue.dead_letters.redrive() == 4
    assert await drain_session(queue, 4, lambda session, m: session.complete(m)) == list("abcd")


async def test_a_body_encrypted_on_another_broker_moves_here_without_keys(connect, rig):
    queue, plain = await connect()
    stored = await rig.ciphertext(qr.Message(b"secret", session_id="s", correlation_id="c"))
    await plain.send(copy_of(stored))
    assert [message.body for message in await take(queue, 1)] == [b"secret"]
