"""Every direction between Service Bus, SQS and the broker."""

import os
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from azure.servicebus import ServiceBusMessage
from azure.servicebus.aio import ServiceBusClient

import queue_runtime as qr
from queue_runtime import migration
from tests.support import migration as m
from tests.support.moto import bare_client
from tests.support.native import call

DIRECTIONS = [
    ("azure", "broker"),
    ("broker", "azure"),
    *(
        pair
        for sqs in ("sqs", "moto")
        for other in ("azure", "broker")
        for pair in ((sqs, other), (other, sqs))
    ),
]
PROPERTIES = {
    "text": "naïve",
    "large": 2**40,
    "half": 0.5,
    "yes": True,
    "raw": b"\xff\0",
    "nothing": None,
    "uuid": uuid.UUID(int=7),
    "at": datetime(2030, 1, 2, 3, 4, 5, 678901, tzinfo=UTC),
}
LABELS = {"correlation_id": "c", "content_type": "a/b", "subject": "s", "reply_to": "r"}


async def send_bare(places, kind, queue):
    """Three messages of the session `bare`, from a program that has never heard of the shim."""
    if kind == "azure":
        async with ServiceBusClient.from_connection_string(places.url(kind)) as sdk:
            messages = [
                ServiceBusMessage(str(n), session_id="bare", application_properties={"n": n})
                for n in range(3)
            ]
            async with sdk.get_queue_sender(queue) as sender:
                await sender.send_messages(messages)
    elif kind == "broker":
        messages = [
            {"body": str(n), "session_id": "bare", "properties": {"n": n}} for n in range(3)
        ]
        path = f"/v1/queues/{queue}/send-batch"
        assert call(places.server(kind), "POST", path, {"messages": messages}).status == 200
    else:
        sqs = bare_client(places.endpoint(kind))
        for n in range(3):
            sqs.send_message(
                QueueUrl=sqs.get_queue_url(QueueName=f"{queue}.fifo")["QueueUrl"],
                MessageBody=str(n),
                MessageGroupId="bare",
                MessageDeduplicationId=str(n),
                MessageAttributes={"n": {"DataType": "Number", "StringValue": str(n)}},
            )


@pytest.mark.parametrize(("old", "new"), DIRECTIONS)
async def test_everything_arrives_as_it_was(places, connect, old, new):
    source, target = await connect(old), await connect(new)
    await m.fill(source, "orders", m.numbered(3, 4), sessions=True, lock_duration=45)
    await send_bare(places, old, connect.prefix + "orders")
    await m.fill(source, "plain", [qr.Message("bad", message_id="bad")], max_delivery_count=7)
    plain = source.queue("plain")
    await plain.dead_letter((await plain.receive(wait=10))[0], "Broken", "no such customer")
    rich = qr.Message(b"\xff\0", message_id="rich", properties=PROPERTIES, ttl=3600, **LABELS)
    await plain.send(rich)
    (seen,) = await plain.receive(wait=10)
    await plain.abandon(seen)

    # moto can hand one message to two receives at once, which SQS's FIFO queues never do.
    parallel = 1 if old == "moto" else 4
    reports = await migration.migrate(
        source, target, accept_losses=True, in_place=True, parallel=parallel
    )

    assert [(r.plan.source.name, r.waiting, r.dead_letters, r.complete) for r in reports] == [
        ("orders", 15, 0, True),
        ("plain", 1, 1, True),
    ]
    assert [report.at_target for report in reports] == [15, 2]
    assert (await target.get_queue("orders")).lock_duration == 45
    for client in (source, target):
        assert (await client.get_queue("plain")).max_delivery_count == 7
    ordered = await m.take_sessions(target.queue("orders"), 15)
    assert m.by_session(ordered) == m.in_order(3, 4) | {"bare": [0, 1, 2]}
    assert [x.properties for x in ordered if x.session_id == "bare"] == [{"n": n} for n in range(3)]
    assert {x.message_id for x in ordered} > {x.message_id for x in m.numbered(3, 4)}
    (moved,) = await m.take(target.queue("plain"), 1)
    assert (moved.message_id, moved.body, moved.ttl) == ("rich", b"\xff\0", 3600)
    assert {name: getattr(moved, name) for name in LABELS} == LABELS
    assert repr(sorted(moved.properties.items())) == repr(sorted(PROPERTIES.items()))
    assert moved.delivery_count == 2
    assert abs(moved.enqueued_at - seen.enqueued_at) < timedelta(milliseconds=2)
    (dead,) = await m.take(target.queue("plain").dead_letters, 1)
    assert (dead.message_id, dead.delivery_count) == ("bad", 1)
    assert (dead.dead_letter_reason, dead.dead_letter_description) == ("Broken", "no such customer")


@pytest.mark.parametrize(
    ("old", "new"), [("azure", "broker"), ("broker", "azure"), ("azure", "sqs"), ("sqs", "azure")]
)
async def test_schedules_deferrals_and_session_state_carry_over(connect, old, new):
    source = await connect(old, state="memory://" if old == "sqs" else None)
    target = await connect(new, state="memory://" if new == "sqs" else None)
    due = datetime.now(UTC).replace(microsecond=0) + timedelta(days=30)
    await m.fill(source, "q", m.numbered(2, 3), sessions=True, duplicate_window=600)
    queue = source.queue("q")
    await queue.send(qr.Message("9", message_id="later", session_id="s0", scheduled_for=due))
    async with await queue.accept_session("s1", wait=10) as session:
        await session.defer((await session.receive(wait=10))[0])
        await session.set_state(b"\xffone")
    await m.set_state(queue, "idle", b"no messages")

    (report,) = await migration.migrate(source, target, accept_losses=True, in_place=True)

    counts = report.waiting, report.scheduled, report.deferred, report.session_states
    assert (counts, report.complete) == ((5, 1, 1, 2), True)
    moved = target.queue("q")
    found = {message.message_id: message for message in await m.peek_all(moved)}
    assert (found["later"].state, found["later"].scheduled_for) == ("scheduled", due)
    assert await m.state_of(moved, "idle") == b"no messages"
    async with await moved.accept_session("s1", wait=10) as session:
        assert await session.get_state() == b"\xffone"
        (deferred,) = await session.receive_deferred([found["s1-0"].sequence_number])
        assert deferred.message_id == "s1-0"
        assert [message.text for message in await m.take(session, 2)] == ["1", "2"]
    assert await m.peek_all(queue) == []


async def test_encrypted_messages_and_state_move_without_keys_and_still_verify(connect):
    keys = qr.InMemoryKeyProvider({"k": os.urandom(32)}, current="k")
    crypto = qr.CryptoConfig(keys, plaintext_policy="reject", freshness="enqueue")
    sender = await connect("azure", crypto=crypto)
    secret = qr.Message("7", session_id="s", correlation_id="")
    await m.fill(sender, "q", [secret], sessions=True)
    await m.set_state(sender.queue("q"), "s", b"private")
    azure, sqs, broker = [await connect(kind) for kind in ("azure", "sqs", "broker")]

    await migration.migrate(azure, sqs, accept_losses=True)
    await migration.migrate(sqs, broker, accept_losses=True)
    await migration.migrate(sender, broker)  # The state, which plain SQS could not take.

    assert (await broker.queue("q").peek())[0].body.startswith(b"QRE1")
    reader = (await connect("broker", crypto=crypto)).queue("q")
    assert await m.state_of(reader, "s") == b"private"
    assert [message.text for message in await m.take_sessions(reader, 1)] == ["7"]


@pytest.mark.parametrize("home", ["azure", "broker"])
async def test_a_rollback_inside_the_duplicate_window_drops_nothing(connect, home):
    old, new = await connect(home), await connect("memory")
    await m.fill(old, "q", m.numbered(1, 3), duplicate_window=600)

    await migration.migrate(old, new)
    await migration.migrate(new, old)

    assert [x.message_id for x in await m.take(old.queue("q"), 3)] == ["s0-0", "s0-1", "s0-2"]


async def test_an_sqs_queue_made_by_someone_else_moves_with_its_dead_letter_queue(places, connect):
    sqs, name = bare_client(places.endpoint("sqs")), connect.prefix + "jobs"
    failed = sqs.create_queue(QueueName=f"{name}_failed")["QueueUrl"]
    arn = sqs.get_queue_attributes(QueueUrl=failed, AttributeNames=["QueueArn"])["Attributes"]
    policy = f'{{"deadLetterTargetArn": "{arn["QueueArn"]}", "maxReceiveCount": 1}}'
    url = sqs.create_queue(QueueName=name, Attributes={"RedrivePolicy": policy})["QueueUrl"]
    sqs.send_message(QueueUrl=url, MessageBody="poison")
    for _ in range(2):
        sqs.receive_message(QueueUrl=url, VisibilityTimeout=0)
    sent = sqs.send_message(QueueUrl=url, MessageBody="delayed", DelaySeconds=2)
    before = sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["RedrivePolicy"])["Attributes"]
    target = await connect("memory")

    reports = await migration.migrate(await connect("sqs"), target)

    assert [(r.plan.target.name, r.complete) for r in reports] == [
        ("jobs", True),
        ("jobs_failed", True),
    ]
    assert [x.message_id for x in await target.queue("jobs").peek(9)] == [sent["MessageId"]]
    assert [x.text for x in await target.queue("jobs_failed").peek(9)] == ["poison"]
    (delayed,) = await target.queue("jobs").receive()
    await target.queue("jobs").dead_letter(delayed, "Broken")
    failed_later = (await m.take(target.queue("jobs_failed"), 2))[1]
    assert (failed_later.text, failed_later.dead_letter_reason) == ("delayed", "Broken")
    after = sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["RedrivePolicy"])["Attributes"]
    assert after == before
    assert not sqs.list_queue_tags(QueueUrl=url).get("Tags")
