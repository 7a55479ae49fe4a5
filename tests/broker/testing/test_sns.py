"""The controls, as an SNS publisher and its subscribed queue see them."""

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ConnectionClosedError

from tests.support.sns_frontend import SnsTopic
from tests.support.sqs_frontend import refused


@pytest.fixture(scope="module")
def subscribed(testing_server):
    options = testing_server.boto3_options | {"config": Config(retries={"total_max_attempts": 1})}
    topic = SnsTopic.create(boto3.client("sns", **options), boto3.client("sqs", **options))
    queue = topic.queue(raw=True)
    yield topic, queue
    topic.delete_topic()
    queue.delete_queue()


@pytest.mark.parametrize(
    ("fault", "failure", "arrives"),
    [
        ("throttle", lambda: refused("Throttled"), []),
        ("error", lambda: refused("ServiceUnavailable"), []),
        ("disconnect", lambda: pytest.raises(ConnectionClosedError), []),
        ("lose_reply", lambda: pytest.raises(ConnectionClosedError), ["first"]),
    ],
)
def test_a_fault_hits_one_publish(server, subscribed, fault, failure, arrives):
    topic, queue = subscribed
    server.inject(fault, topic.name, 1, operation="send")
    with failure():
        topic.send("first")
    topic.send("second")
    assert queue.bodies() == [m.text for m in server.sent(topic.name)] == [*arrives, "second"]


def test_a_reset_keeps_the_subscription(server, subscribed):
    topic, queue = subscribed
    topic.send("before")
    server.reset()
    topic.send("after")
    assert queue.bodies() == [message.text for message in server.sent(queue.name)] == ["after"]


def test_an_arn_or_a_url_tells_a_topic_from_the_queue_of_the_same_name(server, subscribed):
    topic, _ = subscribed
    url = topic.sqs.create_queue(QueueName=topic.name)["QueueUrl"]
    server.inject("throttle", topic.arn, 1)
    topic.sqs.send_message(QueueUrl=url, MessageBody="to the queue")
    with refused("Throttled"):
        topic.send()
    topic.send("to the topic")
    names = topic.arn, url, topic.arn.replace(":sns:", ":sqs:")
    sent = [message.text for name in names for message in server.sent(name)]
    assert sent == ["to the topic", "to the queue", "to the queue"]
    topic.sqs.delete_queue(QueueUrl=url)
