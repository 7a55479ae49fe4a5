"""Topics move between the broker, Azure and SNS, and the clouds' own SDKs go on using them."""

import asyncio
import io
import json
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import pytest
from azure.servicebus import ServiceBusClient, ServiceBusMessage
from azure.servicebus.aio.management import ServiceBusAdministrationClient
from azure.servicebus.management import SqlRuleAction, SqlRuleFilter

import queue_runtime as qr
from queue_runtime import migration
from queue_runtime_broker.core.commands import Peek
from tests.support.moto import bare_client
from tests.support.servicebus_frontend import admin_of, connection_string
from tests.support.sqs_frontend import SqsQueue

SQS_LACKS = ["retention", "session state"]
PAID = '{"kind": ["paid"]}'


def losses(plans, kind):
    return [loss.text for plan in plans for loss in plan.losses if loss.topic == kind]


async def publish(client, *kinds):
    messages = [qr.Message(kind, session_id="s", properties={"kind": kind}) for kind in kinds]
    await client.topic("events").send_batch(messages)


async def drained(queue, count):
    found = []
    while len(found) < count and (batch := await queue.receive(10, wait=5)):
        await queue.complete_batch(batch)
        found += [message.text for message in batch]
    return sorted(found)


@pytest.mark.parametrize(
    ("old", "new"),
    [("memory", "sqs"), ("sqs", "memory"), ("azure", "sqs"), ("azure", "memory"), ("sqs", "azure")],
)
async def test_a_topic_moves_with_its_rules_and_backlog(connect, old, new):
    source, target = await connect(old), await connect(new)
    rules = [qr.Rule("paid", "kind = 'paid'")]
    await source.create_topic(qr.TopicDefinition("events"))
    await source.create_subscription("events", qr.QueueDefinition("billing"), rules=rules)
    await publish(source, "placed", "paid")
    plans = await migration.plan(source, target, ["events"])
    assert losses(plans, "rules") == []
    reports = await migration.migrate(source, target, ["events"], accept_losses=True)
    assert [(report.complete, report.moved) for report in reports] == [(True, 0), (True, 1)]
    assert await target.list_rules("events", "billing") == rules
    backlog = billing = target.topic("events").subscription("billing")
    if new == "azure":
        assert "events-billing-moved-backlog" in losses(plans, "subscriptions")[0]
        backlog = target.queue("events-billing-moved-backlog")
    assert await drained(backlog, 1) == ["paid"]
    await publish(target, "placed", "paid")
    assert await drained(billing, 1) == ["paid"]


async def test_what_sns_cannot_do_is_a_loss_that_quotes_the_rule(connect):
    source, target = await connect("memory"), await connect("sqs")
    await source.create_topic(qr.TopicDefinition("events"))
    rules = {
        "sums": qr.Rule("big", "net + tax > 100"),
        "marked": qr.Rule("mark", "kind = 'paid'", action="SET seen = 1"),
    }
    for name, rule in rules.items():
        await source.create_subscription("events", qr.QueueDefinition(name), rules=[rule])
    await source.topic("events").send(qr.Message("later", delay=3600))
    with pytest.raises(migration.LossesNotAccepted) as refused:
        await migration.migrate(source, target, ["events"])
    assert sorted(refused.value.kinds) == ["long schedules", "retention", "rules"]
    action, filter = losses(refused.value.plans, "rules")
    assert "SET seen = 1" in action
    assert "net + tax > 100" in filter
    assert "if this loss is accepted, the subscription gets every message" in filter
    reports = await migration.migrate(source, target, ["events"], accept_losses=True)
    assert [report.left for report in reports] == [1, 0, 0]
    await publish(target, "placed", "paid")
    assert await drained(target.topic("events").subscription("sums"), 2) == ["paid", "placed"]
    assert await drained(target.topic("events").subscription("marked"), 1) == ["paid"]


async def test_sessions_get_a_fifo_topic_under_the_same_name(connect):
    source, target = await connect("memory"), await connect("sqs")
    await source.create_topic(qr.TopicDefinition("events"))
    await source.create_subscription("events", qr.QueueDefinition("ordered", sessions=True))
    await publish(source, "old")
    for _ in range(2):
        await migration.migrate(source, target, ["events"], accept_losses=SQS_LACKS)
    await publish(target, "new")
    for text in ("old", "new"):
        async with await target.topic("events").subscription("ordered").accept_session() as session:
            (message,) = await session.receive()
            await session.complete(message)
            assert (message.text, message.session_id) == (text, "s")
    assert [topic.name for topic in await target.list_topics()] == ["events"]


class Boto3Program:
    """Declares a FIFO topic and two queues at every start, as such programs do."""

    def __init__(self, endpoint, prefix, ordered="events.fifo"):
        self.sns, sqs = bare_client(endpoint, "sns"), bare_client(endpoint)
        by_content = {"ContentBasedDeduplication": "true"}
        fifo = {"FifoTopic": "true"} | by_content
        tags = [{"Key": "team", "Value": "shop"}]
        self.arn = self.sns.create_topic(Name=f"{prefix}events.fifo", Attributes=fifo, Tags=tags)[
            "TopicArn"
        ]
        self.raw, self.wrapped = (
            SqsQueue(sqs, sqs.create_queue(QueueName=prefix + name, Attributes=given)["QueueUrl"])
            for name, given in [("billing", {}), (ordered, {"FifoQueue": "true"} | by_content)]
        )

    def subscribe(self):
        filtered = {"RawMessageDelivery": "true", "FilterPolicy": PAID}
        for queue, given in [(self.raw, filtered), (self.wrapped, {})]:
            arn = queue.attributes()["QueueArn"]
            self.sns.subscribe(TopicArn=self.arn, Protocol="sqs", Endpoint=arn, Attributes=given)

    def publish(self, text, kind):
        attributes = {"kind": {"DataType": "String", "StringValue": kind}}
        self.sns.publish(
            TopicArn=self.arn, Message=text, MessageGroupId="g", MessageAttributes=attributes
        )


async def everything(source, target, queues, **options):
    return await migration.migrate(source, target, **options)


async def by_file(source, target, queues, **options):
    await migration.export_queues(source, file := io.BytesIO(), queues)
    return await migration.import_queues(target, io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize(
    ("old", "new", "carry"),
    [
        ("moto", "broker", migration.migrate),
        ("broker", "sqs", migration.migrate),
        ("sqs", "broker", everything),
        ("broker", "second broker", by_file),
    ],
)
async def test_a_boto3_program_goes_on_after_its_topic_has_moved(connect, places, old, new, carry):
    before = Boto3Program(places.endpoint(old), connect.prefix)
    before.subscribe()
    before.publish("old", "paid")
    source, target = await connect(old), await connect(new)
    for _ in range(2):
        reports = await carry(source, target, ["events.fifo"], accept_losses=SQS_LACKS)
        assert all(report.complete for report in reports)
    after = Boto3Program(places.endpoint(new), connect.prefix)
    after.publish("placed", "placed")
    after.subscribe()
    for _ in range(2):
        after.publish("new", "paid")
    assert sorted(after.raw.bodies()) == ["new", "old"]
    notifications = map(json.loads, after.wrapped.bodies())
    assert [each["Message"] for each in notifications] == ["old", "placed", "new"]


async def test_sns_subscriptions_become_forwarding_ones_on_azure(connect, places):
    program = Boto3Program(places.endpoint("moto"), connect.prefix, "audit.fifo")
    program.subscribe()
    program.sns.subscribe(TopicArn=program.arn, Protocol="email", Endpoint="ann@example.test")
    source, target = await connect("moto"), await connect("azure")
    names = {"events.fifo": "events"}
    plans = await migration.plan(source, target, names)
    assert "notification" in losses(plans, "body")[0]
    (email,) = losses(plans, "subscriptions")
    assert "email" in email
    assert "ann@" not in email
    for _ in range(2):
        await migration.migrate(source, target, names, accept_losses=True)
    await publish(target, "placed", "paid")
    assert await drained(target.queue("billing"), 1) == ["paid"]


@pytest.mark.parametrize("kind", ["broker", "second azure"])
async def test_an_azure_program_goes_on_after_its_topic_has_moved(connect, places, kind):
    topic, mail = f"{connect.prefix}events", f"{connect.prefix}mail"

    def declare():
        with admin_of(places.server("azure")) as admin:
            admin.create_queue(mail)
            admin.create_topic(topic, user_metadata="shop")
            admin.create_subscription(
                topic, "notify", forward_to=mail, auto_delete_on_idle=timedelta(days=1)
            )
            admin.delete_rule(topic, "notify", "$Default")
            rule = {
                "filter": SqlRuleFilter("sys.Label = 'a'"),
                "action": SqlRuleAction("SET n = 1"),
            }
            admin.create_rule(topic, "notify", "labelled", **rule)

    def use():
        server = places.server(kind)
        with admin_of(server) as admin:
            assert admin.get_topic(topic).user_metadata == "shop"
            assert admin.get_subscription(topic, "notify").auto_delete_on_idle == timedelta(days=1)
        with ServiceBusClient.from_connection_string(connection_string(server)) as client:
            with client.get_topic_sender(topic) as sender:
                sender.send_messages([ServiceBusMessage(each, subject=each) for each in "ba"])
            with client.get_queue_receiver(mail) as receiver:
                (message,) = receiver.receive_messages(max_wait_time=5)
                assert (str(message), message.application_properties[b"n"]) == ("a", 1)

    await asyncio.to_thread(declare)
    url = places.url(kind) if kind == "broker" else connection_string(places.server(kind))
    async with qr.connect(url, prefix=connect.prefix) as target:
        await migration.migrate(await connect("azure"), target, ["events", "mail"])
    await asyncio.to_thread(use)


async def test_an_export_keeps_further_settings_or_the_import_reports_them(connect, places):
    topic, mail = f"{connect.prefix}events", f"{connect.prefix}mail"
    given = {"user_metadata": "x", "dead_lettering_on_filter_evaluation_exceptions": False}
    with admin_of(places.server("broker")) as admin:
        admin.create_queue(mail)
        admin.create_topic(topic, user_metadata="shop")
        admin.create_subscription(topic, "notify", forward_to=mail, **given)
    source, target = await connect("broker"), await connect("second broker")

    with pytest.raises(migration.LossesNotAccepted, match="forwarding"):
        await by_file(source, target, ["events"])
    with pytest.raises(migration.LossesNotAccepted) as caught:
        await by_file(source, await connect("sqs"), ["events", "mail"])
    losses = [loss.text for plan in caught.value.plans for loss in plan.losses]
    assert any("dead_letter_on_rule_error is false" in text for text in losses)

    for _ in range(2):
        await by_file(source, target, ["events", "mail"])
    with admin_of(places.server("second broker")) as admin:
        moved = admin.get_subscription(topic, "notify")
        assert admin.get_topic(topic).user_metadata == "shop"
    assert {name: getattr(moved, name) for name in given} == given
    assert moved.forward_to.endswith(mail)


async def test_a_subscription_that_a_kill_left_without_its_rules_gets_them(connect):
    source, target = await connect("memory"), await connect("azure")
    rules = [qr.Rule("paid", "kind = 'paid'")]
    await source.create_topic(qr.TopicDefinition("events"))
    await source.create_subscription("events", qr.QueueDefinition("billing"), rules=rules)
    killed = patch.object(
        ServiceBusAdministrationClient, "create_rule", side_effect=asyncio.CancelledError
    )
    with killed, pytest.raises(asyncio.CancelledError):
        await migration.migrate(source, target, accept_losses=True)

    await migration.migrate(source, target, accept_losses=True)

    assert await target.list_rules("events", "billing") == rules


@pytest.mark.parametrize("carry", [migration.migrate, by_file])
async def test_what_rules_read_and_set_in_amqp_fields_moves(connect, places, carry):
    source, target = await connect("broker"), await connect("second broker")
    rules = [qr.Rule("addressed", "sys.To = 'shop'", action="SET sys.ReplyToSessionId = 'set'")]
    await source.create_topic(qr.TopicDefinition("events"))
    await source.create_subscription("events", qr.QueueDefinition("all"), rules=rules)
    topic, due = f"{connect.prefix}events", datetime.now(UTC) + timedelta(hours=1)

    def client_of(kind):
        return ServiceBusClient.from_connection_string(connection_string(places.server(kind)))

    with client_of("broker") as client, client.get_topic_sender(topic) as sender:
        sender.send_messages(ServiceBusMessage("now", to="shop"))
        sender.schedule_messages(ServiceBusMessage("later", to="shop"), due)

    await carry(source, target, ["events"])

    with (
        client_of("second broker") as client,
        client.get_subscription_receiver(topic, "all") as receiver,
    ):
        (copy,) = receiver.peek_messages(9)
    assert (copy.to, copy.reply_to_session_id) == ("shop", "set")
    engine = places.server("second broker").context.engine
    (scheduled,) = places.server("second broker").run(engine.queue(f"topic:{topic}").peek(Peek(9)))
    assert scheduled.content.system_properties == {"To": "shop"}
