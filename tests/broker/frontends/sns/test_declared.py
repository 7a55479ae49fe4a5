"""The `[sns.topics]` table of the configuration file."""

import json
import tomllib

import pytest

import queue_runtime as qr
from tests.support.documents import ROOT, code_blocks
from tests.support.server import ServerThread
from tests.support.sns_frontend import SnsTopic, sns_client
from tests.support.sqs_frontend import sqs_client

((_, MANUAL),) = code_blocks(ROOT / "docs" / "sns.md", "toml")
FIFO = """
[sqs.queues."orders.fifo"]

[sns.topics."orders.fifo"]
content_based_deduplication = true
tags = { team = "shop" }

[sns.topics."orders.fifo".subscriptions."orders.fifo"]
raw_message_delivery = true
filter_policy_scope = "MessageBody"
filter_policy = '{"order": {"paid": [true]}}'
"""
PAID = {
    "kind": {"DataType": "String", "StringValue": "paid"},
    "total": {"DataType": "Number", "StringValue": "5"},
}


def server_with(text, database="memory://"):
    return ServerThread(config=tomllib.loads(text), database=database)


def topic_of(server, name):
    arn = f"arn:aws:sns:us-east-1:000000000000:{name}"
    return SnsTopic(sns_client(server.url), sqs_client(server.url), arn)


def received(topic, queue):
    reply = topic.sqs.receive_message(QueueUrl=queue, MaxNumberOfMessages=10)
    return [message["Body"] for message in reply.get("Messages", [])]


def test_declared_subscriptions_are_those_of_sns_and_follow_the_file(tmp_path):
    database = f"sqlite:///{tmp_path}/queues.db"
    with server_with(MANUAL, database) as server:
        topic = topic_of(server, "orders")
        topic.send("placed")
        topic.send("paid", MessageAttributes=PAID)
        assert [json.loads(b)["Message"] for b in received(topic, "audit")] == ["placed", "paid"]
        assert received(topic, "billing") == ["paid"]
        assert topic.attributes()["DisplayName"] == "Orders"
        listed = topic.list_subscriptions_by_topic()["Subscriptions"]
        # An application that subscribes as it starts gets the declared subscription.
        billing = topic.feed("arn:aws:sqs:us-east-1:000000000000:billing")
        assert billing.arn in [each["SubscriptionArn"] for each in listed]
        assert "billing-dead" in billing.attributes()["RedrivePolicy"]
    without_attributes = MANUAL.partition("raw_message_delivery")[0]
    with server_with(without_attributes, database) as server:
        topic = topic_of(server, "orders")
        assert topic.list_subscriptions_by_topic()["Subscriptions"] == listed
        topic.send("placed")
        notification = json.loads(received(topic, "billing")[-1])
        assert notification["Message"] == "placed"
        assert notification["SigningCertURL"].startswith(server.url)


def test_a_fifo_topic_may_share_its_queues_name_and_filter_on_the_body():
    with server_with(FIFO) as server:
        topic, paid = topic_of(server, "orders.fifo"), '{"order": {"paid": true}}'
        for body in (paid, paid, "{}"):
            topic.send(body, "g")
        assert received(topic, "orders.fifo") == [paid]
        tags = topic.sns.list_tags_for_resource(ResourceArn=topic.arn)["Tags"]
        assert tags == [{"Key": "team", "Value": "shop"}]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("subscriptions.audit", "subscriptions.adit", "no queue named 'adit'; declare it too"),
        ('= "billing-dead"', '= "dead"', "'billing' of topic 'orders'.*no queue named 'dead'"),
        ("numeric", "numerical", "'billing' of topic 'orders'.*FilterPolicy"),
        ('display_name = "Orders"', "content_based_deduplication = true", "needs a FIFO topic"),
    ],
)
def test_a_mistake_stops_the_server_and_is_named(old, new, cause):
    with pytest.raises(qr.QueueError, match=cause):
        server_with(MANUAL.replace(old, new)).start()
