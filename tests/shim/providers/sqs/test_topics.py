"""Topics: how they are spelled on SNS, and those that boto3 made."""

import json
from datetime import UTC, datetime
from uuid import UUID

import pytest

import queue_runtime as qr
from queue_runtime import migration
from tests.support import sqs_proxy as faults
from tests.support.moto import bare_client
from tests.support.sqs_frontend import SqsQueue

BILLING = qr.QueueDefinition("billing")


async def new_topic(aws, filter=None, **settings):
    name = aws.name()
    await aws.client.create_topic(qr.TopicDefinition(name, **settings))
    await aws.client.create_subscription(name, BILLING, filter=filter)
    return aws.client.topic(name)


def plain(aws, topic):
    """boto3's client, the topic's ARN and that of its one subscription."""
    sns = bare_client(aws.endpoint, "sns")
    account = bare_client(aws.endpoint, "sts").get_caller_identity()["Account"]
    arn = f"arn:aws:sns:us-east-1:{account}:{topic.name}"
    (listed,) = sns.list_subscriptions_by_topic(TopicArn=arn)["Subscriptions"]
    return sns, arn, listed["SubscriptionArn"]


async def texts(topic, name="billing"):
    return sorted(message.text for message in await topic.subscription(name).receive(10))


async def test_boto3_works_at_both_ends(sqs):
    topic = await new_topic(sqs, "kind = 'paid'")
    sns, arn, _ = plain(sqs, topic)
    for kind in ("placed", "paid"):
        attributes = {"kind": {"DataType": "String", "StringValue": kind}}
        sns.publish(TopicArn=arn, Message=kind, MessageAttributes=attributes)
    assert await texts(topic) == ["paid"]
    await topic.send(qr.Message("ours", properties={"kind": "paid"}))
    assert sqs.bare(topic, "--billing").bodies() == ["ours"]


@pytest.mark.parametrize("suffix", ["--billing", "--billing-dlq"])
async def test_a_subscriptions_queues_let_only_its_topic_send(sqs, suffix):
    topic = await new_topic(sqs)
    attributes = sqs.bare(topic, suffix).attributes()
    assert json.loads(attributes["Policy"])["Statement"] == [
        {
            "Effect": "Allow",
            "Principal": {"Service": "sns.amazonaws.com"},
            "Action": "sqs:SendMessage",
            "Resource": attributes["QueueArn"],
            "Condition": {"ArnEquals": {"aws:SourceArn": plain(sqs, topic)[1]}},
        }
    ]


async def test_values_that_sqs_cannot_hold_are_filtered_and_arrive_whole(strict):
    topic = await new_topic(strict, "yes = TRUE AND empty = '' AND zero = 0 AND odd = '\0'")
    properties = {"b": b"\0", "yes": True, "empty": "", "zero": 0.0, "odd": "\0", "none": None}
    properties |= {"u": UUID(int=1), "t": datetime(2030, 1, 1, tzinfo=UTC), "n": 1, "s": "s"}
    await topic.send(qr.Message(b"\xff", subject="hello", properties=properties))
    await topic.send(qr.Message("other", properties=properties | {"yes": False}))
    (message,) = await topic.subscription("billing").receive(10)
    assert (message.body, message.subject, message.properties) == (b"\xff", "hello", properties)
    with pytest.raises(qr.Unsupported, match="10 properties"):
        await topic.send(qr.Message("x", properties=properties | {"tenth": 1}))


async def test_a_refused_rule_is_quoted_and_nothing_is_made(strict):
    topic = await new_topic(strict)
    strict.proxy.calls.clear()
    with pytest.raises(qr.Unsupported, match=r"a \+ b > 1"):
        await strict.client.create_subscription(
            topic.name, qr.QueueDefinition("sums"), filter="a + b > 1"
        )
    assert strict.proxy.bodies("CreateQueue") == []


async def test_the_topics_ttl_applies_to_its_copies(strict):
    topic = await new_topic(strict, ttl=60)
    await topic.send("x")
    strict.clock.advance(61)
    assert await texts(topic) == []
    assert (await topic.subscription("billing").stats()).dead_lettered == 1


async def test_a_batch_is_split_to_fit_the_topics_limit(strict):
    topic = await new_topic(strict, max_message_bytes=200_000)
    await topic.send_batch([letter * 100_000 for letter in "abc"])
    assert [text[0] for text in await texts(topic)] == list("abc")


async def test_a_publish_whose_reply_is_lost_reaches_a_fifo_topic_once(strict):
    name = f"{strict.name()}.fifo"
    await strict.client.create_topic(qr.TopicDefinition(name))
    await strict.client.create_subscription(name, BILLING)
    strict.proxy.spoil("Publish", faults.dropped_reply)
    topic = strict.client.topic(name)
    for _ in range(2):
        await topic.send(qr.Message("x", message_id="same"))
    assert await texts(topic) == ["x", "x"]
    with pytest.raises(qr.QueueNotFound, match="whole name"):
        await strict.client.delete_topic(name.removesuffix(".fifo"))


@pytest.mark.parametrize("action", ["TagQueue", "SetQueueAttributes", "Subscribe"])
async def test_an_interrupted_subscription_is_finished_by_the_next_attempt(strict, action):
    strict.proxy.spoil(action, faults.reset, faults.dropped_reply)
    topic = await new_topic(strict, "a = 1")
    assert await strict.client.list_rules(topic.name, "billing") == [qr.Rule("$Default", "a = 1")]
    await topic.send_batch([qr.Message(str(a), properties={"a": a}) for a in (1, 2)])
    assert await texts(topic) == ["1"]


async def test_the_rules_on_show_are_those_that_sns_applies(strict):
    client, topic = strict.client, await new_topic(strict, "a = 1")
    strict.proxy.spoil("SetSubscriptionAttributes", faults.denied)
    with pytest.raises(qr.Unauthorized):
        await client.create_rule(topic.name, "billing", qr.Rule("more", "a = 2"))
    assert await client.list_rules(topic.name, "billing") == [qr.Rule("$Default", "a = 1")]
    sns, _, arn = plain(strict, topic)
    sns.set_subscription_attributes(
        SubscriptionArn=arn, AttributeName="FilterPolicy", AttributeValue='{"b": [1]}'
    )
    theirs = qr.Rule("$Default", qr.PolicyFilter('{"b": [1]}'))
    assert await client.list_rules(topic.name, "billing") == [theirs]


async def test_any_subscription_name_gets_a_queue_of_its_own(strict):
    topic, names = (
        await new_topic(strict),
        ["a.b", "a-b", "a--b", "x" * 90, "billing-dlq", "c.fifo"],
    )
    for name in names:
        await strict.client.create_subscription(topic.name, qr.QueueDefinition(name))
    await topic.send("x")
    assert [await texts(topic, name) for name in names] == [["x"]] * len(names)
    listed = await strict.client.list_subscriptions(topic.name)
    assert [each.name for each in listed] == sorted([*names, "billing"])


async def test_a_queue_and_a_subscription_never_share_a_name(strict):
    client, topic = strict.client, await new_topic(strict)
    with pytest.raises(qr.QueueExists, match="subscription"):
        await client.create_queue(qr.QueueDefinition(f"{topic.name}--billing"))
    await client.create_queue(qr.QueueDefinition(f"{topic.name}--audit"))
    with pytest.raises(qr.QueueExists):
        await client.create_subscription(topic.name, qr.QueueDefinition("audit"))
    with pytest.raises(qr.QueueNotFound):
        await topic.subscription("audit").receive()
    await client.delete_topic(topic.name)
    left = strict.boto.list_queues(QueueNamePrefix=topic.name)["QueueUrls"]
    assert sorted(url.rpartition("--")[2] for url in left) == ["audit", "audit-dlq"]


async def test_a_topic_that_boto3_made_is_used_as_it_is_and_its_queues_are_kept(sqs):
    sns, name, theirs = bare_client(sqs.endpoint, "sns"), sqs.name(), SqsQueue.create(sqs.boto)
    arn = sns.create_topic(Name=name)["TopicArn"]
    sns.subscribe(TopicArn=arn, Protocol="sqs", Endpoint=theirs.attributes()["QueueArn"])
    await sqs.client.create_topic(qr.TopicDefinition(name))
    assert sns.list_tags_for_resource(ResourceArn=arn)["Tags"] == []
    (found,) = await sqs.client.list_subscriptions(name)
    assert (found.queue, found.definition) == (theirs.name, None)
    await sqs.client.topic(name).send(qr.Message("x", subject="hello"))
    await sqs.client.delete_topic(name)
    (notification,) = map(json.loads, theirs.bodies())
    assert (notification["Message"], notification["Subject"]) == ("x", "hello")


async def test_publishing_needs_no_right_to_describe_the_topic(strict):
    topic, refused = await new_topic(strict), faults.refusal("AuthorizationError", 403)
    describing = ("GetTopicAttributes", "ListTagsForResource")
    strict.proxy.choose = lambda call: refused if call.action in describing else faults.passing
    await (await strict.connect()).topic(topic.name).send("x")
    assert await texts(topic) == ["x"]


@pytest.mark.parametrize("fault", [faults.reset, faults.refusal("MissingAction")])
async def test_a_queue_moves_from_an_endpoint_without_sns(strict, fault):
    queue = await strict.queue()
    strict.proxy.choose = lambda call: fault if call.is_form else faults.passing
    async with qr.connect("memory://") as target:
        (plan,) = await migration.plan(strict.client, target, [queue.name])
    assert plan.source.name == queue.name
