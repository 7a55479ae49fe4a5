"""One queue, reached through SQS and through the client API."""

import asyncio
import base64
import json
from dataclasses import replace
from datetime import UTC, datetime
from uuid import UUID

import pytest

import queue_runtime as qr
from queue_runtime._protocols.sqs import envelope
from tests.support.server import ServerThread
from tests.support.sqs_frontend import SqsQueue, refused, sqs_client, string, unique

AWKWARD = {
    "text": "plain",
    "count": 7,
    "ratio": 0.1,
    "raw": b"\0",
    "": "",
    "with space": "\0",
    "AWS.reserved": True,
    "queue-runtime": None,
    "id": UUID(int=1),
    "when": datetime(2030, 1, 1, tzinfo=UTC),
} | {f"more{n}": "x" for n in range(10)}
FIELDS = ("body", "message_id", "session_id", "correlation_id", "subject", "properties")


@pytest.fixture
async def client(open_server):
    async with qr.connect(open_server.url) as client:
        yield client


def fields_of(message):
    return {name: getattr(message, name) for name in FIELDS}


async def test_attributes_arrive_as_properties(client, standard):
    attributes = {
        "text": string("é", "String.label"),
        "count": string("007", "Number"),
        "ratio": string("1.5", "Number"),
        "exact": string("0." + "1" * 30, "Number"),
        "raw": {"DataType": "Binary", "BinaryValue": b"\xff"},
    }
    sent = standard.send("héllo", MessageAttributes=attributes)
    [message] = await client.queue(standard.name).receive()
    assert (message.message_id, message.text) == (sent["MessageId"], "héllo")
    assert message.properties == {
        "text": "é",
        "count": 7,
        "ratio": 1.5,
        "exact": "0." + "1" * 30,
        "raw": b"\xff",
    }
    assert standard.counts() == (0, 1, 0)


async def test_a_plain_message_with_a_uuid_needs_no_envelope(client, standard):
    properties = {"text": "a", "count": 1, "raw": b"\0"}
    id = str(UUID(int=1))
    await client.queue(standard.name).send(qr.Message("hi", message_id=id, properties=properties))
    [message] = standard.receive()
    assert (message["MessageId"], message["Body"]) == (id, "hi")
    assert message["MessageAttributes"] == {
        "text": string("a"),
        "count": string("1", "Number"),
        "raw": {"DataType": "Binary", "BinaryValue": b"\0"},
    }


@pytest.mark.parametrize(("body", "shown"), [(b"\xff\0", "/wA="), (b"", "-"), (b"text", "text")])
async def test_what_sqs_cannot_express_survives_a_trip_through_it(client, fifo, body, shown):
    original = qr.Message(
        body,
        message_id="order #1",
        session_id="a b",
        correlation_id="",
        subject="s",
        properties=AWKWARD,
    )
    queue = client.queue(fifo.name)
    await queue.send(original)
    [message] = fifo.receive()
    assert message["Body"] == shown
    fifo.delete_message_batch(
        Entries=[{"Id": message["MessageId"], "ReceiptHandle": message["ReceiptHandle"]}]
    )

    group = message["Attributes"]["MessageGroupId"]
    fifo.send(message["Body"], group, MessageAttributes=message["MessageAttributes"])
    async with await queue.accept_session("a b") as session:
        [returned] = await session.receive()
    assert fields_of(returned) == fields_of(original)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (base64.b64encode(b"\xff").decode(), '{"v":1, "id":"m", "body":"base64", "ttl":1, "x":0}'),
        ("/x==", '{"v":1,"body":"base64"}'),
        ("not base64", '{"v":1,"body":"base64"}'),
        ("not empty", '{"v":1,"body":"empty"}'),
        ("body", '{"v":1,"session_id":"other"}'),
        ("body", '{"v":99}'),
        ("body", "{"),
    ],
)
def test_any_envelope_passes_from_sqs_to_sqs_untouched(standard, sqs_clock, body, text):
    attributes = {envelope.ATTRIBUTE: string(text)}
    sent = standard.send(body, MessageAttributes=attributes)
    sqs_clock.advance(2)
    [message] = standard.receive()
    assert (message["MessageId"], message["Body"]) == (sent["MessageId"], body)
    assert message["MessageAttributes"] == attributes
    assert "MessageGroupId" not in message["Attributes"]


async def test_a_session_queue_is_a_fifo_queue_and_a_group_is_a_session(client, sqs):
    name = unique()
    await client.create_queue(qr.QueueDefinition(name, sessions=True))
    [url] = sqs.list_queues(QueueNamePrefix=name)["QueueUrls"]
    fifo = SqsQueue(sqs, url)
    assert (fifo.name, fifo.attributes()["FifoQueue"]) == (f"{name}.fifo", "true")
    again = sqs.create_queue(QueueName=fifo.name, Attributes={"FifoQueue": "true"})
    assert again["QueueUrl"] == url
    with refused("QueueAlreadyExists", "FifoQueue"):
        sqs.create_queue(QueueName=name)

    for body in "ab":
        fifo.send(body, "g", MessageDeduplicationId=body)
    async with await client.queue(name).accept_session() as session:
        assert fifo.bodies() == []
        [first] = await session.receive()
        await session.complete(first)
    assert (first.session_id, first.text, fifo.bodies()) == ("g", "a", ["b"])


async def test_an_old_handle_cannot_release_the_lock_of_another_protocol(client, standard):
    standard.send()
    [old] = standard.receive(VisibilityTimeout=0)
    queue = client.queue(standard.name)
    [held] = await queue.receive()
    standard.hide(old, 0)
    assert standard.bodies() == []
    await queue.complete(held)


def test_a_plain_queue_is_not_reached_as_fifo(sqs, standard):
    with refused("NonExistentQueue"):
        sqs.get_queue_url(QueueName=f"{standard.name}.fifo")


async def test_a_name_that_sqs_could_not_create_is_still_reached(client, sqs):
    name = f"{unique()}/eu.orders"
    await client.create_queue(qr.QueueDefinition(name))
    queue = SqsQueue(sqs, sqs.get_queue_url(QueueName=name)["QueueUrl"])
    assert sqs.list_queues(QueueNamePrefix=name)["QueueUrls"] == [queue.url]
    queue.send()
    assert [message.text for message in await client.queue(name).receive()] == ["hello"]


async def test_settings_are_shared_and_sqs_ones_outlive_an_update(client, sqs, standard):
    dead = SqsQueue.create(sqs)
    standard.redrive_to(dead, 3)
    standard.tag_queue(Tags={"a": "b"})
    assert (await client.get_queue(standard.name)).max_delivery_count == 3
    await client.update_queue(
        qr.QueueDefinition(standard.name, lock_duration=7, max_delivery_count=5)
    )
    attributes = standard.attributes()
    assert attributes["VisibilityTimeout"] == "7"
    assert json.loads(attributes["RedrivePolicy"])["maxReceiveCount"] == 5
    assert standard.list_queue_tags()["Tags"] == {"a": "b"}


async def test_a_change_through_one_protocol_keeps_what_the_other_set(client, sqs):
    own = {"duplicate_window": 600, "max_delivery_count": 3, "max_message_bytes": 2**22}
    definition = qr.QueueDefinition(unique(), max_bytes=2**30, lock_duration=2.5, **own)
    await client.create_queue(definition)
    queue = SqsQueue(sqs, sqs.get_queue_url(QueueName=definition.name)["QueueUrl"])
    queue.set_queue_attributes(Attributes={"DelaySeconds": "5", "RedrivePolicy": ""})
    assert await client.get_queue(definition.name) == definition

    queue.set_queue_attributes(Attributes={"VisibilityTimeout": "0"})
    await client.update_queue(replace(await client.get_queue(definition.name), max_messages=9))
    attributes = queue.attributes()
    assert (attributes["DelaySeconds"], attributes["VisibilityTimeout"]) == ("5", "0")


@pytest.fixture(params=["sqlite", "postgresql"])
def two_servers(request, tmp_path):
    database = f"sqlite:///{tmp_path}/queues.db"
    if request.param == "postgresql":
        database = request.getfixturevalue("postgres_url")
    with ServerThread(database=database) as one, ServerThread(database=database) as other:
        yield sqs_client(one.url), sqs_client(other.url)


async def test_a_receive_waiting_on_one_server_wakes_for_another(two_servers):
    here = SqsQueue.create(two_servers[0])
    there = SqsQueue(two_servers[1], here.url)

    async def received_after(cause):
        waiting = asyncio.create_task(asyncio.to_thread(here.receive, WaitTimeSeconds=20))
        await asyncio.sleep(0.1)
        cause()
        [message] = await asyncio.wait_for(waiting, 15)
        return message

    sent = await received_after(there.send)
    released = await received_after(lambda: there.hide(sent, 0))
    expired = await received_after(lambda: there.hide(released, 1))
    assert expired["Attributes"]["ApproximateReceiveCount"] == "3"
    there.delete(expired)
    there.delete(await received_after(lambda: there.send(DelaySeconds=1)))
    assert here.counts() == (0, 0, 0)
