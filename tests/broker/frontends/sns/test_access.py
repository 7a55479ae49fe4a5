"""Signature Version 4 and the keys' rights."""

import pytest
from botocore.awsrequest import AWSRequest

from queue_runtime_broker.frontends.common.access import Key
from tests.support.sns_frontend import SnsSubscription, SnsTopic, notifications, redrive_policy
from tests.support.sns_frontend import sns_client as client_for
from tests.support.sqs_frontend import KEYS, SqsQueue, perform, refused, sqs_client


@pytest.fixture(scope="module")
def clients(keyed_server):
    return {name: client_for(keyed_server.url, key) for name, key in KEYS.items()}


@pytest.fixture(scope="module")
def sqs(keyed_server):
    return sqs_client(keyed_server.url)


@pytest.fixture
def topic(clients, sqs):
    return SnsTopic.create(clients["admin"], sqs)


@pytest.mark.parametrize(
    ("key", "code"),
    [(Key("admin", "wrong"), "SignatureDoesNotMatch"), (Key("who", "x"), "InvalidClientTokenId")],
)
def test_a_bad_signature_publishes_nothing(keyed_server, topic, key, code):
    queue = topic.queue()
    with refused(code):
        client_for(keyed_server.url, key).publish(TopicArn=topic.arn, Message="hello")
    assert queue.bodies() == []


def test_each_action_needs_its_right(clients, topic):
    subscription = {"SubscriptionArn": (queue := topic.queue()).subscription.arn}
    on, resource = {"TopicArn": topic.arn}, {"ResourceArn": topic.arn}
    grant = {"Label": "a", "AWSAccountId": ["111122223333"], "ActionName": ["Publish"]}
    batch = {"PublishBatchRequestEntries": [{"Id": "a", "Message": "a"}]}
    raw = {"AttributeName": "RawMessageDelivery", "AttributeValue": "true"}
    anyone, senders = ["admin", "sender", "listener"], ["admin", "sender"]
    for action, given, allowed in (
        ("get_topic_attributes", on, anyone),
        ("get_subscription_attributes", subscription, anyone),
        ("list_subscriptions_by_topic", on, anyone),
        ("list_tags_for_resource", resource, anyone),
        ("publish", on | {"Message": "a"}, senders),
        ("publish_batch", on | batch, senders),
        ("create_topic", {"Name": topic.name}, ["admin"]),
        ("set_topic_attributes", on | {"AttributeName": "DisplayName"}, ["admin"]),
        ("tag_resource", resource | {"Tags": [{"Key": "a", "Value": "b"}]}, ["admin"]),
        ("untag_resource", resource | {"TagKeys": ["a"]}, ["admin"]),
        ("add_permission", on | grant, ["admin"]),
        ("remove_permission", on | {"Label": "a"}, ["admin"]),
        ("subscribe", on | {"Protocol": "sqs", "Endpoint": queue.arn}, ["admin"]),
        ("set_subscription_attributes", subscription | raw, ["admin"]),
        ("unsubscribe", subscription, ["admin"]),
        ("delete_topic", on, ["admin"]),
    ):
        for name in KEYS.keys() - allowed:
            with refused("AuthorizationError", f"topic {topic.name!r}"):
                getattr(clients[name], action)(**given)
        for name in allowed:
            getattr(clients[name], action)(**given)
    assert queue.counts() == (4, 0, 0)


def test_feeding_a_queue_needs_a_right_on_that_queue(clients, sqs):
    topic = SnsTopic.create(clients["team"], sqs, prefix="team")
    own, foreign = SqsQueue.create(sqs, prefix="team"), SqsQueue.create(sqs)
    lacking = f"lacks the send right on queue {foreign.name!r}"
    with refused("AuthorizationError", lacking):
        topic.feed(foreign.arn)
    with refused("AuthorizationError", lacking):
        topic.feed(own.arn, RedrivePolicy=redrive_policy(foreign))
    with refused("AuthorizationError", lacking):
        topic.feed(own.arn).set("RedrivePolicy", redrive_policy(foreign))
    granted = SnsTopic(clients["admin"], sqs, topic.arn).feed(foreign.arn, FilterPolicy='{"a":[1]}')
    # This caller did not name the queue, so the refusal does not name it either.
    with refused("AuthorizationError", "lacks the send right on the queue or topic that"):
        SnsSubscription(clients["team"], granted.arn).set("FilterPolicy", "")
    topic.send()
    assert (len(own.bodies()), foreign.bodies()) == (1, [])


def test_lists_show_only_the_topics_that_the_key_covers(clients, sqs, topic):
    own = SnsTopic.create(clients["admin"], sqs, prefix="team")
    own.queue(), topic.queue()
    team = clients["team"]
    for listed in (team.list_topics()["Topics"], team.list_subscriptions()["Subscriptions"]):
        arns = {each["TopicArn"] for each in listed}
        assert own.arn in arns
        assert topic.arn not in arns


def test_the_unsubscribe_link_works_only_on_a_broker_without_keys(server, topic):
    unkeyed = SnsTopic.create(client_for(server.url), sqs_client(server.url))
    for each, status, left in ((topic, 403, 1), (unkeyed, 200, 0)):
        queue = each.queue()
        each.send()
        (notification,) = notifications(queue)
        assert perform(AWSRequest("GET", notification["UnsubscribeURL"])).status == status
        assert len(each.list_subscriptions_by_topic()["Subscriptions"]) == left
