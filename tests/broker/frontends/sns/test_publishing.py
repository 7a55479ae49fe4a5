"""Publish and PublishBatch, and what the subscribed queues get."""

import hashlib
import json
import re
from uuid import UUID

import pytest

from tests.support.clocks import HOUR, SteppingClock
from tests.support.server import ServerThread
from tests.support.sns_frontend import SnsTopic, notifications, sns_client
from tests.support.sqs_frontend import refused, sqs_client, string

ATTRIBUTES = {
    "text": string("é", "String.label"),
    "list": string('["a", 1]', "String.Array"),
    "number": string("1.5", "Number"),
    "bytes": {"DataType": "Binary", "BinaryValue": b"\0\xff"},
}


def entries(*messages, **fields):
    return [{"Id": f"e{n}", "Message": each, **fields} for n, each in enumerate(messages)]


def test_a_notification_has_the_fields_of_aws_in_their_order(server, topic):
    queue, text = topic.queue(), 'a "line"\r\n\x01<😀>'
    reply = topic.send(text, Subject="News", MessageAttributes=ATTRIBUTES)
    (message,) = queue.receive()
    notification = json.loads(message["Body"])
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", notification["Timestamp"])
    arn = queue.subscription.arn
    expected = {
        "Type": "Notification",
        "MessageId": str(UUID(reply["MessageId"])),
        "TopicArn": topic.arn,
        "Subject": "News",
        "Message": text,
        "Timestamp": notification["Timestamp"],
        "SignatureVersion": "1",
        "Signature": notification["Signature"],
        "SigningCertURL": f"{server.url}/SimpleNotificationService.pem",
        "UnsubscribeURL": f"{server.url}/?Action=Unsubscribe&SubscriptionArn={arn}",
        "MessageAttributes": {
            "text": {"Type": "String.label", "Value": "é"},
            "list": {"Type": "String.Array", "Value": '["a", 1]'},
            "number": {"Type": "Number", "Value": "1.5"},
            "bytes": {"Type": "Binary", "Value": "AP8="},
        },
    }
    assert list(notification.items()) == list(expected.items())
    assert "MessageAttributes" not in message
    assert UUID(message["MessageId"]) != UUID(reply["MessageId"])
    assert "SequenceNumber" not in reply


def test_raw_delivery_gives_each_queue_the_message_and_its_attributes(sns, topic):
    queues = [topic.queue(raw=True) for _ in range(2)]
    sns.publish(TargetArn=topic.arn, Message="hi", Subject="Lost", MessageAttributes=ATTRIBUTES)
    messages = [message for queue in queues for message in queue.receive()]
    assert [(m["Body"], m["MessageAttributes"]) for m in messages] == [("hi", ATTRIBUTES)] * 2
    assert len({message["MessageId"] for message in messages}) == 2


def test_a_raw_message_that_sqs_forbids_arrives_in_base64(topic):
    queue = topic.queue(raw=True)
    topic.send("\x01")
    (message,) = queue.receive()
    envelope = json.loads(message["MessageAttributes"]["queue-runtime"]["StringValue"])
    assert (message["Body"], envelope["body"]) == ("AQ==", "base64")


@pytest.mark.parametrize(
    ("structure", "expected"),
    [
        ({"default": "any", "sqs": "queues", "http": "web"}, "queues"),
        ({"default": "any", "email": "mail"}, "any"),
        ({"default": "any", "sqs": {"not": "text"}}, "any"),
    ],
)
def test_message_structure_chooses_the_text_for_sqs(topic, structure, expected):
    raw, wrapped = topic.queue(raw=True), topic.queue()
    topic.send(json.dumps(structure), MessageStructure="json")
    assert raw.bodies() == [each["Message"] for each in notifications(wrapped)] == [expected]


@pytest.mark.parametrize(
    ("fields", "code", "saying"),
    [
        ({"Message": ""}, "InvalidParameter", "Empty message"),
        ({"Subject": ""}, "InvalidParameter", "Subject"),
        ({"Subject": "a\nb"}, "InvalidParameter", "Subject"),
        ({"Subject": "x" * 100}, "InvalidParameter", "Subject"),
        ({"MessageStructure": "xml"}, "InvalidParameter", "MessageStructure"),
        ({"MessageStructure": "json"}, "InvalidParameter", "JSON message body failed to parse"),
        ({"MessageStructure": "json", "Message": "{}"}, "InvalidParameter", "No default entry"),
        ({"MessageGroupId": "a b"}, "InvalidParameter", "MessageGroupId"),
        ({"MessageDeduplicationId": "d"}, "InvalidParameter", "not valid for this topic type"),
        ({"MessageAttributes": {"a": string("")}}, "ParameterValueInvalid", "non-empty"),
        ({"MessageAttributes": {"a": string("x", "Number")}}, "ParameterValueInvalid", "cast"),
        ({"MessageAttributes": {"a": string("x", "Colour")}}, "ParameterValueInvalid", "type"),
        ({"MessageAttributes": {"AWS.a": string("x")}}, "ParameterValueInvalid", ""),
        ({"MessageAttributes": {"a": {"StringValue": "x"}}}, "ValidationError", "dataType"),
    ],
)
def test_a_bad_message_is_refused_and_fails_its_whole_batch(topic, fields, code, saying):
    queue, bad = topic.queue(), {"Message": "hello"} | fields
    with refused(code, saying):
        topic.publish(**bad)
    with refused(code, saying):
        topic.publish_batch(PublishBatchRequestEntries=[*entries("good"), {"Id": "bad", **bad}])
    assert queue.bodies() == []


def test_sms_is_refused(sns):
    with refused("InvalidParameter", "publishes only to topics"):
        sns.publish(PhoneNumber="+15555550100", Message="hello")


def test_the_size_limit_counts_attributes_and_can_be_raised(topic):
    queue, attributes = topic.queue(raw=True), {"a": string("b")}
    fits = "x" * (262_144 - len("aStringb"))
    topic.send(fits, MessageAttributes=attributes)
    with refused("InvalidParameter", "Message too long"):
        topic.send(fits + "x", MessageAttributes=attributes)
    with refused("BatchRequestTooLong"):
        topic.publish_batch(PublishBatchRequestEntries=entries(fits, "x" * 9))
    topic.set("MaximumMessageSize", "1048576")
    topic.send(fits * 2)
    assert queue.bodies() == [fits, fits * 2]


def test_a_batch_is_delivered_in_order(topic):
    queue, texts = topic.queue(), list("abcdefghij")
    batch = entries(*texts, Subject="S", MessageAttributes={"k": string("v")})
    reply = topic.publish_batch(PublishBatchRequestEntries=batch)
    assert reply["Failed"] == []
    assert [each["Id"] for each in reply["Successful"]] == [each["Id"] for each in batch]
    assert [
        (each["MessageId"], each["Message"], each["Subject"], list(each["MessageAttributes"]))
        for each in notifications(queue)
    ] == [(r["MessageId"], t, "S", ["k"]) for r, t in zip(reply["Successful"], texts, strict=True)]


@pytest.mark.parametrize(
    ("batch", "code"),
    [
        ([], "EmptyBatchRequest"),
        (entries(*"abcdefghijk"), "TooManyEntriesInBatchRequest"),
        (entries("a") * 2, "BatchEntryIdsNotDistinct"),
        (entries("a", Id="a b"), "InvalidBatchEntryId"),
    ],
)
def test_a_malformed_batch(topic, batch, code):
    with refused(code):
        topic.publish_batch(PublishBatchRequestEntries=batch)


@pytest.mark.parametrize("raw", [False, True])
def test_a_standard_topics_groups_are_a_fair_queues_tenants(topic, raw):
    queue = topic.queue(raw=raw)
    topic.publish_batch(PublishBatchRequestEntries=entries(*"0123456789", MessageGroupId="noisy"))
    topic.send("hello", "quiet")
    groups = [message["Attributes"]["MessageGroupId"] for message in queue.receive(3)]
    assert groups == ["noisy", "quiet", "noisy"]


def test_the_queues_delay_applies(topic, sns_clock):
    queue = topic.queue(raw=True)
    queue.set_queue_attributes(Attributes={"DelaySeconds": "30"})
    topic.send()
    assert queue.counts() == (0, 0, 1)
    sns_clock.advance(30)
    assert queue.bodies() == ["hello"]


def test_a_fifo_notification_is_numbered_and_not_signed(fifo_topic):
    queue = fifo_topic.queue(fifo=True)
    replies = [fifo_topic.send("a", "g")]
    batch = entries("b", '"SequenceNumber":"00000000000000000000"', MessageGroupId="g")
    replies += fifo_topic.publish_batch(PublishBatchRequestEntries=batch)["Successful"]
    messages = queue.receive()
    received = [json.loads(message["Body"]) for message in messages]
    assert [each["Message"] for each in received] == ["a", "b", batch[1]["Message"]]
    numbers = [reply["SequenceNumber"] for reply in replies]
    assert [each["SequenceNumber"] for each in received] == numbers == sorted(set(numbers))
    assert " ".join(received[0]) == (
        "Type MessageId SequenceNumber TopicArn Message Timestamp UnsubscribeURL"
    )
    first = messages[0]["Attributes"]
    assert first["MessageGroupId"] == "g"
    assert first["MessageDeduplicationId"] == hashlib.sha256(b"a").hexdigest()


def test_a_standard_queue_gets_neither_id_from_a_fifo_topic(fifo_topic):
    queue = fifo_topic.queue(raw=True)
    fifo_topic.send("hello", "g")
    (message,) = queue.receive()
    assert not {"MessageGroupId", "MessageDeduplicationId"} & message["Attributes"].keys()


def test_a_fifo_topic_needs_both_ids(sns, sqs):
    topic = SnsTopic.create(sns, sqs, fifo=True)
    with refused("InvalidParameter", "The MessageGroupId parameter is required for FIFO topics"):
        topic.send(MessageDeduplicationId="d")
    with refused("InvalidParameter", "should either have ContentBasedDeduplication enabled"):
        topic.send("hello", "g")


def test_a_duplicate_gets_the_first_reply_for_five_minutes(fifo_topic, sns_clock):
    def publish(text, group):
        reply = fifo_topic.send(text, group, MessageDeduplicationId="d")
        return reply["MessageId"], reply["SequenceNumber"]

    queue = fifo_topic.queue(raw=True)
    first = publish("first", "g")
    sns_clock.advance(299)
    assert publish("duplicate", "other") == first
    sns_clock.advance(2)
    assert publish("late", "g") != first
    assert queue.bodies() == ["first", "late"]


def test_duplicates_can_be_counted_within_a_group(fifo_topic):
    fifo_topic.set("FifoThroughputScope", "MessageGroup")
    queue = fifo_topic.queue(raw=True, fifo=True)
    for group in "aba":
        fifo_topic.send("same", group)
    assert [message["Attributes"]["MessageGroupId"] for message in queue.receive()] == ["a", "b"]


def test_lowering_a_fifo_queues_delay_keeps_the_order_even_after_a_clock_step():
    clock = SteppingClock()
    with ServerThread(clock=clock) as server:
        topic = SnsTopic.create(sns_client(server.url), sqs_client(server.url), fifo=True)
        queue = topic.queue(raw=True, fifo=True)
        clock.step(HOUR)
        for text, delay in (("first", "60"), ("second", "0")):
            queue.set_queue_attributes(Attributes={"DelaySeconds": delay})
            topic.send(text, "g", MessageDeduplicationId=text)
        assert queue.bodies() == []
        clock.advance(60)
        assert queue.bodies() == ["first", "second"]
