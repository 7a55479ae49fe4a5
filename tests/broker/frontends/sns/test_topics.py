"""Creating, listing and deleting topics, and their attributes, tags and permissions."""

import gzip
import json
from pathlib import Path

import pytest
from defusedxml import ElementTree

from tests.support.server import ServerThread
from tests.support.sns_frontend import SnsTopic, sns_client
from tests.support.sqs_frontend import SqsQueue, perform, query_request, refused, sqs_client, unique

RELEASED = Path(__file__).parents[3] / "fixtures" / "v1" / "broker.sqlite.gz"


def tags(**values):
    return [{"Key": key, "Value": value} for key, value in values.items()]


def test_a_new_topic_has_the_defaults_of_aws(topic, fifo_topic):
    attributes = topic.attributes()
    (statement,) = json.loads(attributes.pop("Policy"))["Statement"]
    assert (statement["Sid"], statement["Resource"]) == ("__default_statement_ID", topic.arn)
    delivery = json.loads(attributes.pop("EffectiveDeliveryPolicy"))
    assert delivery["http"]["defaultHealthyRetryPolicy"]["numRetries"] == 3
    assert attributes == {
        "TopicArn": f"arn:aws:sns:us-east-1:000000000000:{topic.name}",
        "Owner": "000000000000",
        "DisplayName": "",
        "SubscriptionsConfirmed": "0",
        "SubscriptionsPending": "0",
        "SubscriptionsDeleted": "0",
    }
    added = fifo_topic.attributes().keys() - topic.attributes().keys()
    assert added == {"FifoTopic", "ContentBasedDeduplication"}


def test_creating_again_compares_only_what_is_given(sns):
    name, shown = unique(), {"DisplayName": "Orders"}
    arn = sns.create_topic(Name=name, Attributes=shown, Tags=tags(a="1", b="2"))["TopicArn"]
    for same in ({}, {"Attributes": shown | {"FifoTopic": "false"}}, {"Tags": tags(a="1")}):
        assert sns.create_topic(Name=name, **same)["TopicArn"] == arn
    with refused("InvalidParameter", "Topic already exists with different attributes"):
        sns.create_topic(Name=name, Attributes={"DisplayName": "Other"})
    with refused("InvalidParameter", "Topic already exists with different tags"):
        sns.create_topic(Name=name, Tags=tags(c="3"))


@pytest.mark.parametrize(
    ("name", "fifo"),
    [("", "false"), ("a b", "false"), ("x" * 257, "false"), ("a.fifo", "false"), ("a", "true")],
)
def test_a_bad_name_is_refused(sns, name, fifo):
    with refused("InvalidParameter", "Invalid parameter: Topic Name"):
        sns.create_topic(Name=name, Attributes={"FifoTopic": fifo})


def test_the_longest_name_works(sns, sqs):
    topic = SnsTopic(sns, sqs, sns.create_topic(Name=unique().ljust(256, "x"))["TopicArn"])
    queue = topic.queue(raw=True)
    topic.send()
    assert queue.bodies() == ["hello"]


def test_a_topic_and_a_queue_can_share_a_name(sns, sqs):
    queue = SqsQueue.create(sqs)
    topic = SnsTopic(sns, sqs, sns.create_topic(Name=queue.name)["TopicArn"])
    topic.feed(queue.arn, RawMessageDelivery="true")
    topic.send()
    topic.delete_topic()
    assert queue.bodies() == ["hello"]


@pytest.mark.parametrize(
    ("arn", "code", "saying"),
    [
        ("orders", "InvalidParameter", "An ARN must have at least 6 elements, not 1"),
        ("arn:aws:sqs:us-east-1:000000000000:orders", "InvalidParameter", "TopicArn"),
        ("arn:aws:sns:eu-west-1:000000000000:orders", "InvalidParameter", "TopicArn"),
        ("arn:aws:sns:us-east-1:000000000000:absent", "NotFound", "Topic does not exist"),
        ("arn:aws:sns:us-east-1:000000000000:", "NotFound", "Topic does not exist"),
        ("arn:aws:sns:us-east-1:000000000000:a:<\0", "NotFound", "Topic does not exist"),
    ],
)
def test_an_arn_that_names_no_topic(sns, arn, code, saying):
    with refused(code, saying):
        sns.get_topic_attributes(TopicArn=arn)
    with refused(code, saying):
        sns.publish(TopicArn=arn, Message="hello")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DisplayName", "<Orders & more>"),
        ("Policy", '{"Statement":  []}'),
        ("DeliveryPolicy", '{"http":{"disableSubscriptionOverrides":true}}'),
        ("SignatureVersion", "2"),
        ("MaximumMessageSize", "2048"),
        ("KmsMasterKeyId", "alias/aws/sns"),
        ("TracingConfig", "Active"),
        ("SQSSuccessFeedbackSampleRate", "50"),
    ],
)
def test_an_attribute_reads_back_as_it_was_set_until_it_is_cleared(topic, name, value):
    before = topic.attributes()
    topic.set(name, value)
    assert topic.attributes()[name] == value
    topic.set(name, "")
    assert topic.attributes() == before


@pytest.mark.parametrize(
    ("name", "value", "saying"),
    [
        ("Colour", "red", "AttributeName"),
        ("FifoTopic", "true", "AttributeName"),
        ("ContentBasedDeduplication", "true", "AttributeName"),
        ("Policy", "[]", "failed to parse JSON"),
        ("SignatureVersion", "3", "Must be 1 or 2"),
        ("MaximumMessageSize", "1023", "from 1024 to 1048576"),
        ("DisplayName", "\0", "Valid unicode characters"),
        pytest.param("DisplayName", "x" * 30_721, "at most 30720 bytes", id="long"),
    ],
)
def test_a_bad_attribute_changes_nothing(topic, name, value, saying):
    before = topic.attributes()
    with refused("InvalidParameter", saying):
        topic.set(name, value)
    assert topic.attributes() == before


def test_tags(sns, topic):
    resource = {"ResourceArn": topic.arn}
    sns.tag_resource(**resource, Tags=tags(a="1", b="2"))
    sns.tag_resource(**resource, Tags=tags(a="", c="3"))
    sns.untag_resource(**resource, TagKeys=["b", "absent"])
    with refused("TagLimitExceeded"):
        sns.tag_resource(**resource, Tags=tags(**{f"k{n}": "" for n in range(49)}))
    with refused("InvalidParameter", "Duplicated keys"):
        sns.tag_resource(**resource, Tags=tags(d="1") * 2)
    assert sns.list_tags_for_resource(**resource)["Tags"] == tags(a="", c="3")
    for unknown in (topic.arn + "x", topic.name):
        with refused("ResourceNotFound"):
            sns.list_tags_for_resource(ResourceArn=unknown)


def test_permissions_edit_the_policy(topic):
    before = topic.attributes()["Policy"]
    grant = {"Label": "partner", "AWSAccountId": ["111122223333"], "ActionName": ["Publish"]}
    topic.add_permission(**grant)
    assert json.loads(topic.attributes()["Policy"])["Statement"][1] == {
        "Sid": "partner",
        "Effect": "Allow",
        "Principal": {"AWS": "arn:aws:iam::111122223333:root"},
        "Action": "SNS:Publish",
        "Resource": topic.arn,
    }
    with refused("InvalidParameter", "Statement already exists"):
        topic.add_permission(**grant)
    with refused("InvalidParameter", "out of service scope"):
        topic.add_permission(**grant | {"Label": "other", "ActionName": ["SendMessage"]})
    topic.remove_permission(Label="partner")
    topic.remove_permission(Label="partner")
    assert topic.attributes()["Policy"] == before


def test_deleting_a_topic_ends_its_subscriptions_and_spares_their_queues(topic):
    queue = topic.queue(raw=True)
    topic.send()
    topic.delete_topic()
    topic.delete_topic()
    with refused("NotFound", "Subscription does not exist"):
        queue.subscription.attributes()
    assert queue.bodies() == ["hello"]


def test_lists_come_in_pages_of_100():
    with ServerThread() as server:
        sns = sns_client(server.url)
        arns = [sns.create_topic(Name=f"t{n:03}")["TopicArn"] for n in range(101)]
        first = sns.list_topics(NextToken="")
        last = sns.list_topics(NextToken=first["NextToken"])
        assert [each["TopicArn"] for each in first["Topics"]] == arns[:100]
        assert (last["Topics"], "NextToken" in last) == ([{"TopicArn": arns[100]}], False)
        with refused("InvalidParameter", "NextToken"):
            sns.list_topics(NextToken="?")

        made = [
            SnsTopic(sns, None, arn).feed(f"arn:aws:sqs:us-east-1:000000000000:q{n}").arn
            for n, arn in enumerate([arns[0]] * 101 + [arns[1]])
        ]
        for action, given, expected in (
            ("list_subscriptions", {}, made),
            ("list_subscriptions_by_topic", {"TopicArn": arns[0]}, made[:101]),
        ):
            pages = [page["Subscriptions"] for page in sns.get_paginator(action).paginate(**given)]
            assert len(pages[0]) == 100
            assert [each["SubscriptionArn"] for page in pages for each in page] == sorted(expected)


def test_replies_have_the_elements_that_strict_clients_need(server, topic):
    def children(action, **fields):
        response = perform(query_request(server.url, action, {"Version": "2010-03-31", **fields}))
        namespace = "{http://sns.amazonaws.com/doc/2010-03-31/}"
        return [each.tag.replace(namespace, "") for each in ElementTree.fromstring(response.body)]

    tagged = children("TagResource", ResourceArn=topic.arn, Tags="")
    assert tagged == ["TagResourceResult", "ResponseMetadata"]
    # SQS has an action of this name too.
    assert children("RemovePermission", TopicArn=topic.arn, Label="a") == ["ResponseMetadata"]
    assert children("Publish", TopicArn=topic.arn) == ["Error", "RequestId"]


def test_a_level_1_database_says_how_to_get_topics(tmp_path):
    (tmp_path / "old.db").write_bytes(gzip.decompress(RELEASED.read_bytes()))
    with ServerThread(database=f"sqlite:///{tmp_path}/old.db") as server:
        sns = sns_client(server.url)
        with refused("UnsupportedOperation", "qrt db upgrade"):
            sns.create_topic(Name="events")
        assert sns.list_topics()["Topics"] == sns.list_subscriptions()["Subscriptions"] == []
        assert sqs_client(server.url).list_queues()["QueueUrls"]


@pytest.mark.parametrize("name", ["Policy", "DeliveryPolicy"])
def test_a_policy_too_deep_to_read_again_is_refused(topic, name):
    with refused("InvalidParameter", "at most 32 levels deep"):
        topic.set_topic_attributes(
            AttributeName=name, AttributeValue='{"a":' * 900 + "1" + "}" * 900
        )
    assert "EffectiveDeliveryPolicy" in topic.attributes()
