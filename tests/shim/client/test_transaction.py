"""The client's side of a transaction: misuse, retries, encryption and the sync form."""

import pytest

import queue_runtime as qr
from queue_runtime._client.client import connection_of
from queue_runtime._model.arguments import Source
from tests.support.client_faults import Faults
from tests.support.crypto import one_key
from tests.support.workers import new_queue


@pytest.fixture
async def client():
    async with qr.connect("memory://", prefix="app-") as client:
        await new_queue(client)
        yield client


async def test_a_retry_after_an_unknown_outcome_has_one_effect(client):
    Faults(client).fail("transact", qr.OutcomeUnknown("cut"), after_effect=True)
    async with client.transaction() as tx:
        tx.send("jobs", "once")
    (stored,) = await client.queue("jobs").peek(9)
    assert tx.results == [qr.SendResult(stored.message_id, stored.sequence_number, False)]


async def test_an_empty_transaction_makes_no_call(client):
    faults = Faults(client)
    async with client.transaction() as tx:
        tx.send_batch("jobs", [])
    assert (tx.results, faults.calls) == ([], {})


async def test_a_transaction_works_only_inside_its_block(client):
    tx = client.transaction()
    with pytest.raises(qr.InvalidArgument, match="async with"):
        tx.send("jobs", "early")
    with pytest.raises(qr.InvalidArgument, match="async with"), tx:
        pass
    with pytest.raises(qr.InvalidArgument, match="async with"):
        await tx
    async with tx:
        with pytest.raises(qr.InvalidArgument, match="once it has committed"):
            _ = tx.results
    with pytest.raises(qr.InvalidArgument, match="has ended"):
        tx.send("jobs", "late")
    with pytest.raises(qr.InvalidArgument, match="used once"):
        await tx.__aenter__()


async def test_awaiting_a_step_is_refused(client):
    with pytest.raises(qr.InvalidArgument, match="do not await"):
        async with client.transaction() as tx:
            await tx.send("jobs", "never")
    assert await client.queue("jobs").peek() == []


async def test_a_handle_of_another_client_is_refused(client):
    async with qr.connect("memory://") as other, client.transaction() as tx:
        with pytest.raises(qr.InvalidArgument, match="another client"):
            tx.send(other.queue("jobs"), "never")


async def test_bodies_and_state_are_stored_encrypted():
    async with qr.connect("memory://", crypto=qr.CryptoConfig(one_key())) as client:
        queue = await new_queue(client, sessions=True)
        await queue.send(qr.Message("first", session_id="s"))
        async with await queue.accept_session() as session:
            async with client.transaction() as tx:
                tx.complete(session, (await session.receive())[0])
                tx.send(queue, qr.Message("secret", session_id="s"))
                tx.set_state(session, "secret")
            plain = await connection_of(client).unencrypted()
            (stored,) = await plain.peek(Source("jobs"), 9, 0)
            assert b"secret" not in stored.body + await plain.get_session_state(session._source)
            assert (await session.receive())[0].body == await session.get_state() == b"secret"


def test_the_sync_form_commits_or_discards():
    with qr.sync.connect("memory://") as client:
        client.create_queue(qr.QueueDefinition("jobs"))
        queue = client.queue("jobs")
        with client.transaction() as tx:
            tx.send(queue, "kept")
        with pytest.raises(ZeroDivisionError), client.transaction() as failed:
            failed.complete(queue, queue.receive()[0])
            raise ZeroDivisionError
        assert [m.message_id for m in queue.peek(9)] == [tx.results[0].message_id]
