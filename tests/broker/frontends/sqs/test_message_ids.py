"""A `MessageId` is always a UUID, by which the broker finds the message."""

import asyncio
import json
import urllib.request
from uuid import UUID

import pytest

import queue_runtime as qr
from tests.support.server import ServerThread
from tests.support.sqs_frontend import SqsQueue, eventually, sqs_client, string


@pytest.fixture
async def client(open_server):
    async with qr.connect(open_server.url) as client:
        yield client


def id_of(message):
    assert str(UUID(message["MessageId"])) == message["MessageId"]
    return message["MessageId"]


async def ids_in_history(client, queue, message_id):
    events = await client.queue(queue.name).history(message_id=message_id)
    return {event.message_id for event in events}


async def test_an_id_stays_the_same_through_deliveries_and_dead_lettering(client, sqs, standard):
    dead = SqsQueue.create(sqs)
    standard.redrive_to(dead, 2)
    await client.queue(standard.name).send(qr.Message("x", message_id="o1-paid"))
    seen = [*standard.receive(VisibilityTimeout=0), *standard.receive(VisibilityTimeout=0)]
    assert standard.receive() == []
    seen += await asyncio.to_thread(eventually, dead.receive)
    [shown] = set(map(id_of, seen))
    assert (
        json.loads(seen[0]["MessageAttributes"]["queue-runtime"]["StringValue"])["id"] == "o1-paid"
    )
    assert await ids_in_history(client, dead, shown) == {"o1-paid"}


async def test_messages_that_share_a_senders_id_are_told_apart(client, standard):
    await client.queue(standard.name).send_batch([qr.Message(b, message_id="m") for b in "ab"])
    assert len(set(map(id_of, standard.receive()))) == 2


async def test_the_id_of_a_send_with_an_envelope_finds_the_message(client, standard):
    sent = standard.send(MessageAttributes={"queue-runtime": string('{"v":1,"id":"mine"}')})
    assert await ids_in_history(client, standard, id_of(sent)) == {"mine"}


async def test_the_console_finds_a_message_by_its_uuid(client, open_server, standard):
    await client.queue(standard.name).send(qr.Message("x", message_id="o1-paid"))
    [message] = standard.receive()
    url = f"{open_server.url}/console/queues/{standard.name}/find?id={id_of(message)}"
    with urllib.request.urlopen(url) as page:
        assert b"o1-paid" in page.read()


@pytest.mark.parametrize("store", ["sqlite", "postgresql"])
async def test_a_database_finds_any_id_by_its_uuid(request, tmp_path, store):
    database = f"sqlite:///{tmp_path}/queues.db"
    if store == "postgresql":
        database = request.getfixturevalue("postgres_url")
    ids = ["a", "abc", "abcd", "0" * 32, "😀" * 128]
    with ServerThread(database=database) as server:
        queue = SqsQueue.create(sqs_client(server.url))
        async with qr.connect(server.url) as client:
            await client.queue(queue.name).send_batch([qr.Message("x", message_id=i) for i in ids])
            found = [await ids_in_history(client, queue, id_of(m)) for m in queue.receive()]
            assert found == [{id} for id in ids]
            assert (
                await ids_in_history(client, queue, "0" * 8 + "-0000-4000-8000-" + "0" * 12)
                == set()
            )
