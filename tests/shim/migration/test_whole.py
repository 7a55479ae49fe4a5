"""After a move, or an export and an import, programs that use a cloud's own SDK work unchanged."""

import io
import itertools
import json
from datetime import timedelta
from unittest.mock import patch

import pytest
from azure.servicebus import ServiceBusClient
from azure.servicebus.amqp import AmqpAnnotatedMessage

import queue_runtime as qr
from queue_runtime import migration
from queue_runtime._client.client import connection_of
from queue_runtime._model.arguments import Relay, Request
from tests.support import migration as m
from tests.support.documents import ROOT
from tests.support.moto import bare_client
from tests.support.servicebus_frontend import admin_of, connection_string, receive

FIXTURE = ROOT / "tests/fixtures/v2/export.jsonl"
ATTRIBUTES = {
    "price": {"DataType": "Number.float", "StringValue": "19.90"},
    "picture": {"DataType": "Binary.png", "BinaryValue": b"\xff"},
    **{f"p{n}": {"DataType": "String", "StringValue": "x"} for n in range(8)},
}
FIFO = {"FifoQueue": "true", "MessageRetentionPeriod": "7200"}
ORDERS = FIFO | {"ContentBasedDeduplication": "true", "VisibilityTimeout": "45"}
AZURE_SETTINGS = {
    "user_metadata": "team=shop",
    "enable_partitioning": True,
    "enable_batched_operations": False,
    "auto_delete_on_idle": timedelta(days=9),
    "max_size_in_megabytes": 2048,
    "max_delivery_count": 4,
}
AMQP_FIELDS = {"to": "there", "reply_to_group_id": "replies", "content_encoding": "gzip"}
EVERYTHING = {"AttributeNames": ["All"], "MessageAttributeNames": ["All"]}


def start_sqs_program(sqs, prefix):
    """SQS refuses to create a queue that exists with other attributes."""
    failed = sqs.create_queue(QueueName=f"{prefix}failed.fifo", Attributes=FIFO)["QueueUrl"]
    arn = sqs.get_queue_attributes(QueueUrl=failed, AttributeNames=["QueueArn"])["Attributes"]
    policy = json.dumps({"deadLetterTargetArn": arn["QueueArn"], "maxReceiveCount": 2})
    attributes = ORDERS | {"RedrivePolicy": policy}
    reply = sqs.create_queue(QueueName=f"{prefix}orders.fifo", Attributes=attributes)
    return reply["QueueUrl"], failed


def fill_sqs(sqs, prefix):
    orders, failed = start_sqs_program(sqs, prefix)
    sqs.tag_queue(QueueUrl=orders, Tags={"team": "shop"})
    sqs.send_message(
        QueueUrl=failed, MessageBody="poison", MessageGroupId="g", MessageDeduplicationId="d"
    )
    sqs.send_message(
        QueueUrl=orders, MessageBody="paid", MessageGroupId="g", MessageAttributes=ATTRIBUTES
    )


def check_sqs(sqs, prefix):
    orders, failed = start_sqs_program(sqs, prefix)
    assert sqs.list_queue_tags(QueueUrl=orders)["Tags"] == {"team": "shop"}
    sqs.send_message(QueueUrl=orders, MessageBody="no deduplication id", MessageGroupId="g")
    for _ in range(2):
        (message,) = sqs.receive_message(
            QueueUrl=orders, WaitTimeSeconds=9, VisibilityTimeout=0, **EVERYTHING
        )["Messages"]
        assert (message["Body"], message["MessageAttributes"]) == ("paid", ATTRIBUTES)
    sqs.receive_message(QueueUrl=orders)
    bodies = []
    while len(bodies) < 2:
        (message,) = sqs.receive_message(QueueUrl=failed, WaitTimeSeconds=9)["Messages"]
        sqs.delete_message(QueueUrl=failed, ReceiptHandle=message["ReceiptHandle"])
        bodies.append(message["Body"])
    assert bodies == ["poison", "paid"]


def fill_azure(server, prefix):
    with admin_of(server) as admin:
        admin.create_queue(f"{prefix}parked")
        forward = {"forward_dead_lettered_messages_to": f"{prefix}parked"}
        admin.create_queue(f"{prefix}mail", **AZURE_SETTINGS, **forward)
    message = AmqpAnnotatedMessage(
        value_body={"a": 1},
        properties=AMQP_FIELDS | {"message_id": "m1"},
        annotations={"x-opt-partition-key": "key"},
        header={"priority": 7},
        footer={"sum": 3},
    )
    with ServiceBusClient.from_connection_string(connection_string(server)) as client:
        client.get_queue_sender(f"{prefix}mail").send_messages(message)


def check_azure(server, prefix):
    with admin_of(server) as admin:
        queue = admin.get_queue(f"{prefix}mail")
    assert {name: getattr(queue, name) for name in AZURE_SETTINGS} == AZURE_SETTINGS
    assert queue.forward_dead_lettered_messages_to.endswith(f"{prefix}parked")
    with ServiceBusClient.from_connection_string(connection_string(server)) as client:
        (message,) = receive(client.get_queue_receiver(f"{prefix}mail"), 1)
    raw = message.raw_amqp_message
    assert (message.to, message.reply_to_session_id, message.partition_key) == (
        "there",
        "replies",
        "key",
    )
    assert (raw.body, raw.properties.content_encoding) == ({b"a": 1}, b"gzip")
    assert (message.message_id, raw.header.priority, raw.footer) == ("m1", 7, {b"sum": 3})


async def move(*clients, names):
    for source, target in itertools.pairwise(clients):
        reports = await migration.migrate(source, target, names, accept_losses=["session state"])
        assert [(report.complete, report.notes) for report in reports] == [(True, [])] * 2


@pytest.mark.parametrize("last", ["broker", "sqs"])
async def test_a_boto3_program_works_after_its_queue_has_moved(places, connect, last):
    fill_sqs(bare_client(places.endpoint("moto")), connect.prefix)

    await move(*[await connect(kind) for kind in ("moto", "memory", last)], names=["orders"])

    sqs = bare_client(places.endpoint(last))
    # A real send trims the zero, on our front end as on AWS.
    with patch.dict(ATTRIBUTES["price"], StringValue="19.9" if last == "sqs" else "19.90"):
        check_sqs(sqs, connect.prefix)


@pytest.mark.parametrize("last", ["broker", "azure"])
async def test_an_azure_program_works_after_its_queue_has_moved(places, connect, last):
    fill_azure(places.server("azure"), connect.prefix)
    other_prefix = f"new-{connect.prefix}"

    clients = (
        await connect("azure"),
        await connect("memory"),
        await connect(last, prefix=other_prefix),
    )
    await move(*clients, names=["mail"])

    check_azure(places.server(last), other_prefix)


async def test_a_version_2_file_imports_whole_and_is_exported_the_same(places, connect):
    broker = await connect("broker")

    await migration.import_queues(broker, FIXTURE, fresh=True)

    await migration.export_queues(broker, file := io.BytesIO())
    assert lines_of(file.getvalue()) == lines_of(FIXTURE.read_bytes())
    check_sqs(bare_client(places.endpoint("broker")), connect.prefix)
    check_azure(places.server("broker"), connect.prefix)


def lines_of(data):
    varying = {"sequence_number", "enqueued_at", "exported_at"}
    lines = map(json.loads, data.splitlines())
    return [{name: line[name] for name in line.keys() - varying} for line in lines]


async def test_links_follow_a_new_name_and_one_that_leads_nowhere_is_a_loss(places, connect):
    fill_azure(places.server("azure"), connect.prefix)
    with admin_of(places.server("azure")) as admin:
        forward = {"forward_dead_lettered_messages_to": f"{connect.prefix}parked"}
        admin.create_queue(f"{connect.prefix}other", **forward)
    source, target = await connect("azure"), await connect("broker")

    (plan,) = await migration.plan(source, target, ["mail"])
    assert m.topics(plan, "loss") == {"forwarding"}

    await migration.migrate(source, target, {"mail": None, "other": None, "parked": "failed"})
    with admin_of(places.server("broker")) as admin:
        address = admin.get_queue(f"{connect.prefix}mail").forward_dead_lettered_messages_to
    assert address.endswith(f"{connect.prefix}failed")


async def test_a_server_that_is_too_old_to_keep_it_all_is_a_loss(places, connect):
    fill_azure(places.server("azure"), connect.prefix)
    source, target = await connect("azure"), await connect("memory")
    provider = (await connection_of(target).unencrypted()).inner

    with patch.object(provider, "get_queue_details", side_effect=qr.Unsupported("no such call")):
        plan, _ = await migration.plan(source, target, ["mail"])

    assert m.topics(plan, "loss") == {"body", "labels", "forwarding", "settings"}
    assert {loss.way_out for loss in plan.losses} == {"upgrade the target's server"}


@pytest.mark.parametrize("protocol", ["sqs", "servicebus", "other"])
async def test_a_server_refuses_protocol_data_that_it_could_not_deliver(connect, protocol):
    broker = await connect("broker")
    await m.fill(broker, "q", [])
    provider = await connection_of(broker).unencrypted()
    relay = Relay("key", 1, protocol_data={protocol: b"\x01junk"})
    with pytest.raises(qr.InvalidArgument, match=protocol):
        await provider.send(connect.prefix + "q", [qr.Message("x")], Request("slot", 1), [relay])


async def test_a_dead_letter_queue_is_not_taken_for_its_namesake(places, connect):
    sqs = bare_client(places.endpoint("moto"))
    fill_sqs(sqs, connect.prefix)
    sqs.create_queue(QueueName=f"{connect.prefix}Failed")

    names = {"orders": None, "Failed": "other"}
    plans = await migration.plan(await connect("moto"), await connect("memory"), names)

    found = [(plan.source.name, plan.counts.active, plan.losses) for plan in plans]
    assert found == [("orders", 1, []), ("Failed", 0, []), ("failed.fifo", 1, [])]
