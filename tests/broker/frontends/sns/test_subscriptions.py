"""Subscribing queues, a subscription's attributes, and its redrive policy."""

import json

import pytest

import queue_runtime as qr
from tests.support.sns_frontend import notifications, redrive_policy
from tests.support.sqs_frontend import SqsQueue, refused, string, unique

QUEUES = "arn:aws:sqs:us-east-1:000000000000:"
ELEVEN = {f"a{n}": string("x") for n in range(11)}


def test_a_queues_subscription_is_confirmed_at_once(topic):
    queue = topic.queue()
    listed = {
        "SubscriptionArn": queue.subscription.arn,
        "Owner": "000000000000",
        "Protocol": "sqs",
        "Endpoint": queue.arn,
        "TopicArn": topic.arn,
    }
    assert topic.list_subscriptions_by_topic()["Subscriptions"] == [listed]
    assert queue.subscription.attributes() == listed | {
        "SubscriptionPrincipal": "arn:aws:iam::000000000000:root",
        "PendingConfirmation": "false",
        "ConfirmationWasAuthenticated": "true",
        "RawMessageDelivery": "false",
    }
    assert topic.attributes()["SubscriptionsConfirmed"] == "1"
    with refused("InvalidParameter", "Token"):
        topic.confirm_subscription(Token="made-up")


def test_subscribing_again_compares_only_what_is_given(topic):
    queue = topic.queue(raw=True)
    assert topic.feed(queue.arn).arn == queue.subscription.arn
    assert topic.feed(queue.arn, RawMessageDelivery="TRUE").arn == queue.subscription.arn
    with refused("InvalidParameter", "Subscription already exists with different attributes"):
        topic.feed(queue.arn, RawMessageDelivery="false")
    topic.send()
    assert queue.bodies() == ["hello"]


def test_unsubscribing_stops_deliveries_and_can_be_repeated(topic):
    queue = topic.queue(raw=True)
    topic.send("before")
    queue.subscription.end()
    queue.subscription.end()
    topic.send("after")
    assert queue.bodies() == ["before"]


@pytest.mark.parametrize("fifo", [False, True])
def test_the_queue_can_be_created_later(sqs, fifo_topic, fifo):
    name = unique() + ".fifo" * fifo
    fifo_topic.feed(QUEUES + name, RawMessageDelivery="true")
    fifo_topic.send("too early", "g")
    created = sqs.create_queue(QueueName=name, Attributes={"FifoQueue": "true"} if fifo else {})
    fifo_topic.send("in time", "g")
    assert SqsQueue(sqs, created["QueueUrl"]).bodies() == ["in time"]


@pytest.mark.parametrize("role", ["subscriber", "dead-letter queue"])
@pytest.mark.parametrize("suffixes", [("", ".fifo"), (".fifo", "")])
def test_an_arn_reaches_its_queue_when_that_is_made_again_another_way(
    server, sqs, fifo_topic, role, suffixes
):
    name = unique()
    queue = SqsQueue(sqs, f"{name}.fifo")
    with qr.sync.connect(server.url) as client:
        for suffix in suffixes:
            client.create_queue(qr.QueueDefinition(name + suffix, sessions=True))
            if role == "subscriber":
                fifo_topic.feed(queue.arn)
            else:
                fifo_topic.feed(QUEUES + "absent.fifo", RedrivePolicy=redrive_policy(queue))
            fifo_topic.send(name + suffix, "g")
            assert [each["Message"] for each in notifications(queue)] == [name + suffix]
            client.delete_queue(name + suffix)
    assert len(fifo_topic.list_subscriptions_by_topic()["Subscriptions"]) == 1


def test_a_full_queue_refuses_the_publish_for_all(server, topic):
    full, other = topic.queue(raw=True), topic.queue(raw=True)
    with qr.sync.connect(server.url) as client:
        client.change_queue(full.name, max_messages=1)
    topic.send("first")
    with refused("OverLimit", f"subscribed queue {full.name!r}"):
        topic.send("second")
    assert full.bodies() == other.bodies() == ["first"]


@pytest.mark.parametrize(
    "protocol", ["http", "https", "email", "email-json", "sms", "lambda", "firehose", "application"]
)
def test_other_protocols_are_refused(server, topic, protocol):
    with refused("InvalidParameter", f"delivers only to SQS queues, and not by {protocol}"):
        topic.subscribe(Protocol=protocol, Endpoint=server.url)
    assert topic.list_subscriptions_by_topic()["Subscriptions"] == []


@pytest.mark.parametrize(
    ("endpoint", "attributes", "saying"),
    [
        ("orders", {}, "SQS endpoint ARN"),
        (QUEUES + "a b", {}, "SQS endpoint ARN"),
        (QUEUES + "t/subscriptions/s", {}, "fed by its own topic"),
        (QUEUES + "q.fifo", {}, "FIFO SQS Queues can not be subscribed to standard SNS topics"),
        (QUEUES + "q", {"Colour": "red"}, "Attributes Reason: AttributeName"),
        (QUEUES + "q", {"RawMessageDelivery": "yes"}, "Must be true or false"),
        (QUEUES + "q", {"FilterPolicy": "{"}, "Attributes Reason: FilterPolicy: failed to parse"),
        (QUEUES + "q", {"FilterPolicyScope": "Both"}, "FilterPolicyScope: Invalid value"),
        (QUEUES + "q", {"RedrivePolicy": "{}"}, "deadLetterTargetArn is an invalid arn"),
        (QUEUES + "q", {"DeliveryPolicy": "{}" + " " * 30_720}, "at most 30720 bytes"),
        (QUEUES + "q", {"ReplayPolicy": "{}"}, "does not replay"),
    ],
)
def test_a_bad_subscription_is_not_made(topic, endpoint, attributes, saying):
    with refused("InvalidParameter", saying):
        topic.feed(endpoint, **attributes)
    assert topic.list_subscriptions_by_topic()["Subscriptions"] == []


def test_the_scope_is_remembered_and_shown_only_with_a_policy(topic):
    queue = topic.queue(raw=True, FilterPolicyScope="MessageBody")
    subscription, policy = queue.subscription, '{"a":{"b":[1]}}'
    plain = subscription.attributes()
    assert "FilterPolicyScope" not in plain
    for nothing in ("", "{}"):
        subscription.set("FilterPolicy", policy)
        with refused("InvalidParameter", "does not support nested filter policy"):
            subscription.set("FilterPolicyScope", "MessageAttributes")
        filtered = {"FilterPolicy": policy, "FilterPolicyScope": "MessageBody"}
        assert subscription.attributes() == plain | filtered
        topic.send("filtered out")
        subscription.set("FilterPolicy", nothing)
        assert subscription.attributes() == plain
        topic.send("let through")
    assert queue.bodies() == ["let through"] * 2


def test_raw_delivery_can_be_switched(topic):
    queue = topic.queue()
    queue.subscription.set("RawMessageDelivery", "True")
    topic.send()
    assert queue.bodies() == ["hello"]
    queue.subscription.set("RawMessageDelivery", "false")
    topic.send()
    assert [each["Message"] for each in notifications(queue)] == ["hello"]


def test_the_dead_letter_queue_gets_what_a_deleted_queue_would_have(sns, sqs, topic):
    dead = SqsQueue.create(sqs)
    queue = topic.queue(RedrivePolicy=redrive_policy(dead))
    assert queue.subscription.attributes()["RedrivePolicy"] == redrive_policy(dead)
    topic.send("delivered")
    queue.delete_queue()
    topic.send("redriven")
    sns.set_subscription_attributes(
        SubscriptionArn=queue.subscription.arn, AttributeName="RedrivePolicy"
    )
    assert "RedrivePolicy" not in queue.subscription.attributes()
    topic.send("dropped")
    assert [each["Message"] for each in notifications(dead)] == ["redriven"]


def test_a_fifo_subscription_needs_a_fifo_dead_letter_queue_and_keeps_its_ids(sqs, fifo_topic):
    queue, dead = fifo_topic.queue(raw=True, fifo=True), SqsQueue.create(sqs, fifo=True)
    with refused("InvalidParameter", "must use a FIFO queue as DLQ"):
        queue.subscription.set("RedrivePolicy", redrive_policy(SqsQueue.create(sqs)))
    queue.subscription.set("RedrivePolicy", redrive_policy(dead))
    queue.delete_queue()
    fifo_topic.send("hello", "g", MessageDeduplicationId="d")
    (message,) = dead.receive()
    ids = [message["Attributes"][name] for name in ("MessageGroupId", "MessageDeduplicationId")]
    assert (message["Body"], ids) == ("hello", ["g", "d"])


@pytest.mark.parametrize(
    ("fields", "why"),
    [({"MessageAttributes": ELEVEN}, "has 11"), ({"message": "x" * 1025}, "queue takes 1,024")],
)
def test_a_copy_that_its_queue_cannot_take_is_kept(server, sqs, topic, fields, why):
    dead, other = SqsQueue.create(sqs), topic.queue()
    redriven = topic.queue(raw=True, RedrivePolicy=redrive_policy(dead))
    plain = topic.queue(raw=True)
    for queue in (redriven, plain):
        queue.set_queue_attributes(Attributes={"MaximumMessageSize": "1024"})
    topic.send(**fields)
    body = fields.get("message", "hello")
    assert redriven.bodies() == plain.bodies() == []
    assert dead.bodies() == [json.loads(other.bodies()[0])["Message"]] == [body]
    with qr.sync.connect(server.url) as client:
        (kept,) = client.queue(plain.name).dead_letters.peek()
    assert (kept.text, kept.dead_letter_reason) == (body, "Undeliverable")
    assert why in kept.dead_letter_description
