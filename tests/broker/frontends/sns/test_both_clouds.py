"""One topic, with boto3 and the Azure SDK at either end."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from azure.servicebus import ServiceBusClient, ServiceBusMessage
from azure.servicebus.management import ServiceBusAdministrationClient, SqlRuleFilter

from queue_runtime._protocols.sqs.names import FIFO_ID
from tests.support.cli import qrt
from tests.support.servicebus_frontend import connection_string
from tests.support.sns_frontend import SnsTopic, notifications
from tests.support.sqs_frontend import eventually, string, unique


@pytest.fixture(scope="module")
def azure(server):
    with ServiceBusClient.from_connection_string(connection_string(server)) as client:
        yield client


@pytest.fixture(scope="module")
def admin(server):
    with ServiceBusAdministrationClient.from_connection_string(
        connection_string(server), connection_verify=server.ca_file
    ) as client:
        yield client


def send(azure, topic, *messages):
    with azure.get_topic_sender(topic.name) as sender:
        sender.send_messages(list(messages))


def test_what_boto3_publishes_reaches_an_azure_subscription(admin, azure, topic):
    admin.create_subscription(topic.name, "large")
    admin.delete_rule(topic.name, "large", "$Default")
    admin.create_rule(topic.name, "large", "over-100", filter=SqlRuleFilter("total > 100"))
    queue = topic.queue(raw=True)
    topic.send("small", MessageAttributes={"total": string("5", "Number")})
    attributes = {"total": string("500", "Number"), "region": string("eu")}
    reply = topic.send("large", Subject="Order", MessageAttributes=attributes)
    with azure.get_subscription_receiver(topic.name, "large") as receiver:
        (message,) = receiver.receive_messages(1, max_wait_time=30)
        receiver.complete_message(message)
    assert (str(message), message.subject) == ("large", "Order")
    assert message.message_id == reply["MessageId"]
    assert message.application_properties == {b"total": 500, b"region": b"eu"}
    assert queue.bodies() == ["small", "large"]
    (listed,) = topic.list_subscriptions_by_topic()["Subscriptions"]
    assert listed["Endpoint"] == queue.arn
    assert [each.name for each in admin.list_subscriptions(topic.name)] == ["large"]


def test_a_fifo_topics_groups_are_sessions(admin, azure, fifo_topic):
    name = fifo_topic.name
    admin.create_subscription(name, "ordered", requires_session=True)
    queue = fifo_topic.queue(raw=True, fifo=True)
    fifo_topic.send("from AWS", "g")
    send(azure, fifo_topic, ServiceBusMessage("from Azure", session_id="g"))
    with azure.get_subscription_receiver(name, "ordered", session_id="g") as receiver:
        received = [str(receiver.receive_messages(1, max_wait_time=30)[0]) for _ in range(2)]
    assert received == queue.bodies() == ["from AWS", "from Azure"]


def test_what_azure_sends_reaches_subscribed_queues(admin, azure, sns, sqs):
    admin.create_topic(name := unique("t"))
    topic = SnsTopic(sns, sqs, sns.create_topic(Name=name)["TopicArn"])
    policy = json.dumps({"total": [{"numeric": [">", 100]}]})
    raw, wrapped = topic.queue(raw=True, FilterPolicy=policy), topic.queue(FilterPolicy=policy)
    send(
        azure,
        topic,
        ServiceBusMessage("small", application_properties={"total": 5}),
        ServiceBusMessage("large", application_properties={"total": 500}, subject="Order"),
    )
    (message,), (notification,) = raw.receive(), notifications(wrapped)
    assert message["Body"] == notification["Message"] == "large"
    assert message["MessageAttributes"]["total"] == string("500", "Number")
    assert notification["MessageAttributes"]["total"] == {"Type": "Number", "Value": "500"}
    assert (notification["Subject"], notification["TopicArn"]) == ("Order", topic.arn)


def test_what_sns_cannot_express_is_in_the_envelope(azure, topic):
    queue, session = topic.queue(), "no group has a space"
    send(azure, topic, ServiceBusMessage(b"\xff", message_id="order-1", session_id=session))
    (message,) = queue.receive()
    notification = json.loads(message["Body"])
    envelope = json.loads(notification["MessageAttributes"]["queue-runtime"]["Value"])
    assert (notification["Message"], envelope["body"]) == ("/w==", "base64")
    assert (envelope["id"], envelope["session_id"]) == ("order-1", session)
    assert FIFO_ID.fullmatch(message["Attributes"]["MessageGroupId"])


def test_a_scheduled_message_reaches_the_queue_when_it_is_due(server, azure, topic, sns_clock):
    queue = topic.queue(raw=True)
    due = datetime.fromtimestamp(server.context.engine.now() / 1000, UTC) + timedelta(hours=1)
    send(azure, topic, ServiceBusMessage("later", scheduled_enqueue_time_utc=due))
    assert queue.bodies() == []
    sns_clock.advance(3601)
    assert eventually(queue.bodies, 10) == ["later"]


def test_history_names_the_queue_of_a_subscription_that_did_not_match(server, sns, sqs):
    topic = SnsTopic.create(sns, sqs)
    queue = topic.queue(FilterPolicy='{"kind": ["paid"]}')
    message_id, url = topic.send()["MessageId"], server.url
    history = qrt("history", topic.name, message_id, "--url", url).text
    assert f"(queue {queue.name}): no rule matched" in history
    assert f"(queue {queue.name})  no " in qrt("topic", "test", topic.name, "--url", url).text
