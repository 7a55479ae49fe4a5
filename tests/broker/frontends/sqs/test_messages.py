"""Sending, receiving and settling on standard queues."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.sqs_frontend import (
    SqsQueue,
    eventually,
    json_request,
    perform,
    refused,
    start,
    string,
)

MIB = 1024 * 1024


def test_a_message_comes_back_as_it_was_sent(standard, sqs_clock):
    body = 'Héllo <&> "😀"\r\n\t'
    attributes = {
        "text": string("øßä"),
        "price": string("1.5", "Number.float"),
        "blob": {"DataType": "Binary.gif", "BinaryValue": b"\0\xff"},
    }
    sent = standard.send(
        body,
        group="tenant",
        MessageAttributes=attributes,
        MessageSystemAttributes={"AWSTraceHeader": string("Root=1-abc")},
    )
    sent_at = sqs_clock.now()
    sqs_clock.advance(2)
    [message] = standard.receive()

    assert message["MessageId"] == sent["MessageId"]
    assert message["Body"] == body
    assert message["MD5OfBody"] == sent["MD5OfMessageBody"]
    assert message["MD5OfBody"] == hashlib.md5(body.encode()).hexdigest()
    assert message["MessageAttributes"] == attributes
    assert message["MD5OfMessageAttributes"] == sent["MD5OfMessageAttributes"]
    assert "MD5OfMessageSystemAttributes" in sent and "SequenceNumber" not in sent
    assert message["Attributes"] == {
        "SenderId": "000000000000",
        "SentTimestamp": str(round(sent_at * 1000)),
        "ApproximateFirstReceiveTimestamp": str(round(sent_at * 1000) + 2000),
        "ApproximateReceiveCount": "1",
        "MessageGroupId": "tenant",
        "AWSTraceHeader": "Root=1-abc",
    }
    standard.delete(message)
    assert standard.counts() == (0, 0, 0)


@pytest.mark.parametrize(
    ("attributes", "digest"),
    [
        ({"Foo": "Bar"}, "ae7155c6026991b6d54b11589678bf9c"),
        ({"Hello": "There", "General": "Kenobi"}, "fca026605781cb4126a1e9044df24232"),
    ],
)
def test_digests_equal_those_recorded_from_aws(standard, attributes, digest):
    typed = {name: string(value) for name, value in attributes.items()}
    assert standard.send(MessageAttributes=typed)["MD5OfMessageAttributes"] == digest
    assert standard.receive()[0]["MD5OfMessageAttributes"] == digest


def test_only_the_attributes_asked_for_are_returned_and_digested(standard):
    standard.send(MessageAttributes={"Foo": string("Bar"), "Hello": string("There")})

    def ask(*names):
        return standard.receive(MessageAttributeNames=names, VisibilityTimeout=0)[0]

    assert ask("Foo")["MD5OfMessageAttributes"] == "ae7155c6026991b6d54b11589678bf9c"
    assert list(ask("Hel.*")["MessageAttributes"]) == ["Hello"]
    assert len(ask(".*")["MessageAttributes"]) == len(ask("*")["MessageAttributes"]) == 2
    assert not {"MessageAttributes", "MD5OfMessageAttributes"} & set(ask("AWS.", "foo"))


def with_attribute(name, value):
    return {"MessageAttributes": {name: value}}


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"body": ""}, "MissingParameter"),
        ({"body": "a\0b"}, "InvalidMessageContents"),
        ({"body": "é\ufffe"}, "InvalidMessageContents"),
        ({"body": "half \ud83d"}, "InvalidMessageContents"),
        ({"body": "é" * (MIB // 2) + "x"}, "InvalidParameterValue"),
        ({"body": "x" * (MIB - 7), **with_attribute("a", string("b"))}, "InvalidParameterValue"),
        ({"DelaySeconds": 901}, "InvalidParameterValue"),
        ({"DelaySeconds": -1}, "InvalidParameterValue"),
        ({"group": "a b"}, "InvalidParameterValue"),
        ({"MessageDeduplicationId": "d"}, "InvalidParameterValue"),
        ({"MessageAttributes": {f"a{n}": string("v") for n in range(11)}}, "InvalidParameterValue"),
        *(
            (with_attribute(name, string("v")), "InvalidParameterValue")
            for name in ("", ".a", "a.", "a..b", "a b", "a\n", "aWs.x", "Amazon.x", "n" * 257)
        ),
        *(
            (with_attribute("a", value), "InvalidParameterValue")
            for value in (
                string(""),
                string("\x01"),
                string("v", ""),
                string("v", "Text"),
                string("v", "Binary"),
                string("NaN", "Number"),
                string("1e127", "Number"),
                string("1" * 39, "Number"),
            )
        ),
        (with_attribute("a", string("v") | {"StringListValues": ["v"]}), "UnsupportedOperation"),
        ({"MessageSystemAttributes": {"SenderId": string("me")}}, "InvalidParameterValue"),
    ],
    ids=lambda value: ascii(value)[:70],
)
def test_a_bad_message_is_refused_and_not_stored(standard, fields, code):
    with refused(code):
        standard.send(**fields)
    assert standard.counts() == (0, 0, 0)


def test_a_message_of_exactly_the_limit_is_accepted(standard):
    trace = {"AWSTraceHeader": string("not counted")}
    standard.send("x" * MIB, MessageSystemAttributes=trace)
    standard.send("y" * (MIB - 8), **with_attribute("n", string("1", "Number")))
    assert [len(body) for body in standard.bodies(1) + standard.bodies(1)] == [MIB, MIB - 8]


def test_a_batch_fails_only_its_bad_entries(sqs):
    queue = SqsQueue.create(sqs, MaximumMessageSize="1024")
    bodies = {"first": "1", "nul": "\0", "long": "x" * 1025, "last": "2"}
    reply = queue.send_message_batch(
        Entries=[{"Id": name, "MessageBody": body} for name, body in bodies.items()]
    )
    assert [entry["Id"] for entry in reply["Successful"]] == ["first", "last"]
    assert [(entry["Id"], entry["Code"], entry["SenderFault"]) for entry in reply["Failed"]] == [
        ("nul", "InvalidMessageContents", True),
        ("long", "InvalidParameterValue", True),
    ]
    assert queue.bodies() == ["1", "2"]


@pytest.mark.parametrize(
    "action", ["send_message_batch", "delete_message_batch", "change_message_visibility_batch"]
)
def test_the_shape_of_every_batch_is_checked(standard, action):
    for ids, code in [
        ([], "EmptyBatchRequest"),
        ([str(n) for n in range(11)], "TooManyEntriesInBatchRequest"),
        (["a.b"], "InvalidBatchEntryId"),
        (["a", "a"], "BatchEntryIdsNotDistinct"),
    ]:
        with refused(code):
            getattr(standard, action)(Entries=[{"Id": entry_id} for entry_id in ids])


def test_a_batch_over_one_mebibyte_is_refused_whole(standard):
    entries = [{"Id": str(n), "MessageBody": "x" * (MIB // 2 + n)} for n in range(2)]
    with refused("BatchRequestTooLong", f"You have sent {MIB + 1} bytes"):
        standard.send_message_batch(Entries=entries)
    assert standard.counts() == (0, 0, 0)


def test_batches_settle_each_entry_on_its_own(standard):
    for body in "abc":
        standard.send(body)
    a, b, c = (message["ReceiptHandle"] for message in standard.receive())

    def entries(*handles, **fields):
        return [{"Id": str(n), "ReceiptHandle": h, **fields} for n, h in enumerate(handles)]

    deleted = standard.delete_message_batch(Entries=entries(a, "junk", b, a))
    assert [entry["Id"] for entry in deleted["Successful"]] == ["0", "2", "3"]
    assert [entry["Code"] for entry in deleted["Failed"]] == ["ReceiptHandleIsInvalid"]

    changed = standard.change_message_visibility_batch(Entries=entries(a, c, VisibilityTimeout=0))
    assert changed["Successful"] == [{"Id": "1"}]
    assert [entry["Code"] for entry in changed["Failed"]] == ["InvalidParameterValue"]
    assert standard.bodies() == ["c"]


@pytest.mark.parametrize(
    "fields",
    [
        {"MaxNumberOfMessages": 0},
        {"MaxNumberOfMessages": 11},
        {"WaitTimeSeconds": 21},
        {"VisibilityTimeout": -1},
        {"VisibilityTimeout": 43201},
    ],
)
def test_receive_limits(standard, fields):
    with refused("InvalidParameterValue", *fields):
        standard.receive_message(**fields)


def test_visibility_counts_from_the_change_and_for_one_delivery(standard, sqs_clock):
    standard.send()
    [first] = standard.receive(VisibilityTimeout=10)
    sqs_clock.advance(9)
    standard.hide(first, 100)
    sqs_clock.advance(99)
    assert standard.counts() == (0, 1, 0)
    sqs_clock.advance(1)
    [second] = standard.receive()
    assert second["Attributes"] == first["Attributes"] | {"ApproximateReceiveCount": "2"}
    sqs_clock.advance(30)
    assert standard.counts() == (1, 0, 0)


def test_visibility_can_be_shortened(standard, sqs_clock):
    standard.send()
    standard.hide(standard.receive(VisibilityTimeout=600)[0], 5)
    sqs_clock.advance(5)
    assert standard.bodies() == ["hello"]


def test_a_delivery_cannot_be_hidden_for_more_than_twelve_hours(standard, sqs_clock):
    standard.send()
    [message] = standard.receive(VisibilityTimeout=600)
    sqs_clock.advance(300)
    with refused("InvalidParameterValue", "beyond the limit"):
        standard.hide(message, 43200)
    standard.hide(message, 42900)


def test_an_expired_handle_works_until_the_next_receive(standard, sqs_clock):
    standard.send()
    [message] = standard.receive()
    sqs_clock.advance(31)
    standard.hide(message, 10)
    assert standard.counts() == (0, 1, 0)
    sqs_clock.advance(11)
    standard.delete(message)
    standard.delete(message)
    assert standard.counts() == (0, 0, 0)
    with refused("InvalidParameterValue", "does not exist"):
        standard.hide(message, 10)


def test_an_old_handle_cannot_delete_a_later_delivery(standard):
    standard.send()
    [old] = standard.receive(VisibilityTimeout=0)
    [new] = standard.receive()
    standard.delete(old)
    assert standard.counts() == (0, 1, 0)
    standard.delete(new)
    assert standard.counts() == (0, 0, 0)


def test_an_old_handle_changes_the_visibility_of_a_later_delivery(standard, sqs_clock):
    standard.send()
    [old] = standard.receive(VisibilityTimeout=0)
    standard.receive(VisibilityTimeout=0)
    standard.receive(VisibilityTimeout=30)
    standard.hide(old, 100)
    sqs_clock.advance(99)
    assert standard.bodies() == []
    standard.hide(old, 0)
    assert standard.bodies() == ["hello"]


def test_a_handle_from_a_deleted_queue_releases_nothing_in_its_successor(sqs, standard):
    standard.send()
    [old] = standard.receive()
    standard.delete_queue()
    sqs.create_queue(QueueName=standard.name)
    standard.send()
    standard.receive(VisibilityTimeout=0)
    standard.receive()
    standard.hide(old, 0)
    assert standard.counts() == (0, 1, 0)


def test_a_handle_is_good_only_for_its_own_queue(sqs, standard):
    other = SqsQueue.create(sqs)
    standard.send()
    other.send()
    [message], _ = standard.receive(), other.receive()
    with refused("ReceiptHandleIsInvalid"):
        other.delete(message)
    assert other.counts() == standard.counts() == (0, 1, 0)


def test_a_message_delay_overrides_the_queue_delay(sqs, sqs_clock):
    queue = SqsQueue.create(sqs, DelaySeconds="10")
    sent_at = sqs_clock.now()
    queue.send("queue's")
    queue.send("none", DelaySeconds=0)
    queue.send("own", DelaySeconds=20)
    assert queue.counts() == (1, 0, 2)
    assert queue.bodies() == ["none"]
    sqs_clock.advance(10)
    assert queue.bodies() == ["queue's"]
    sqs_clock.advance(10)
    [message] = queue.receive()
    assert message["Body"] == "own"
    assert message["Attributes"]["SentTimestamp"] == str(round(sent_at * 1000))


def test_retention_deletes_and_does_not_dead_letter(sqs, standard, sqs_clock):
    queue = SqsQueue.create(sqs, MessageRetentionPeriod="60")
    queue.redrive_to(standard)
    queue.send()
    sqs_clock.advance(59)
    assert queue.counts() == (1, 0, 0)
    sqs_clock.advance(2)
    assert queue.receive() == standard.receive() == []


@pytest.mark.parametrize("cause", ["send", "release", "expiry", "delay"])
def test_a_waiting_receive_wakes(standard, sqs_clock, cause):
    if cause != "send":
        standard.send(DelaySeconds=30 if cause == "delay" else 0)
    held = standard.receive()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(standard.bodies, WaitTimeSeconds=20)
        with pytest.raises(TimeoutError):
            waiting.result(0.1)
        if cause == "send":
            standard.send()
        elif cause == "release":
            standard.hide(held[0], 0)
        else:
            sqs_clock.advance(30)
        assert waiting.result(15) == ["hello"]


def test_an_empty_long_poll_ends_with_no_messages_field(sqs, open_server):
    queue = SqsQueue.create(sqs, ReceiveMessageWaitTimeSeconds="1")
    reply = perform(json_request(open_server.url, "ReceiveMessage", {"QueueUrl": queue.url}))
    assert (reply.status, json.loads(reply.body)) == (200, {})


def test_hanging_up_mid_poll_uses_up_no_delivery(standard, open_server):
    fields = {"QueueUrl": standard.url, "WaitTimeSeconds": 20}
    connection = start(json_request(open_server.url, "ReceiveMessage", fields))
    standard.counts()
    connection.close()
    standard.counts()
    standard.send()
    [message] = eventually(standard.receive, 15)
    assert message["Attributes"]["ApproximateReceiveCount"] == "1"


def test_a_wait_out_of_range_is_refused_in_the_words_of_aws(standard):
    with refused("InvalidParameterValue", "Reason: Must be >= 0 and <= 20, if provided."):
        standard.receive(WaitTimeSeconds=21)


def test_a_number_loses_its_outer_zeros(standard):
    sent = {"a": "007.50", "b": "100", "c": "-00.0", "d": "1.0E10", "e": "10.00"}
    standard.send(MessageAttributes={name: string(text, "Number") for name, text in sent.items()})
    [message] = standard.receive()
    received = [message["MessageAttributes"][name]["StringValue"] for name in sent]
    assert received == ["7.5", "100", "-0", "1E10", "10"]


def test_the_trace_header_of_a_send_is_kept_unless_the_message_has_its_own(standard):
    own = {"MessageSystemAttributes": {"AWSTraceHeader": string("Root=own")}}
    entries = [{"Id": "a", "MessageBody": "a"}, {"Id": "b", "MessageBody": "b", **own}]
    request = json_request(standard.url, "SendMessageBatch", {"Entries": entries})
    request.headers["X-Amzn-Trace-Id"] = "Root=request"
    assert perform(request).status == 200
    headers = [message["Attributes"]["AWSTraceHeader"] for message in standard.receive()]
    assert headers == ["Root=request", "Root=own"]
