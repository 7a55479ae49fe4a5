import hashlib

import pytest

from tests.support.sqs_frontend import SqsQueue, refused


def test_groups_are_drained_in_order_and_blocked_while_in_flight(fifo):
    numbers = [int(fifo.send(body, body[0])["SequenceNumber"]) for body in ("a1", "b1", "a2", "a3")]
    assert numbers == sorted(set(numbers))
    a1, a2 = fifo.receive(2)
    assert (a1["Body"], a2["Body"]) == ("a1", "a2")
    assert int(a2["Attributes"]["SequenceNumber"]) == numbers[2]
    assert fifo.bodies() == ["b1"]
    fifo.delete(a1)
    assert fifo.bodies() == []
    fifo.delete(a2)
    assert fifo.bodies() == ["a3"]


@pytest.mark.parametrize(
    ("released", "served"), [("a", "a"), ("ac", "a"), ("bc", ""), ("ba", "ab")]
)
def test_the_visible_prefix_of_a_group_is_served(fifo, released, served):
    for body in "abc":
        fifo.send(body, "g")
    held = {message["Body"]: message for message in fifo.receive()}
    for body in released:
        fifo.hide(held[body], 0)
    assert fifo.bodies() == list(served)


def test_duplicates_are_dropped_for_five_minutes_even_after_deletion(fifo, sqs_clock):
    first = fifo.send("same", "g")
    [message] = fifo.receive()
    assert message["Attributes"]["MessageDeduplicationId"] == hashlib.sha256(b"same").hexdigest()
    fifo.delete(message)
    sqs_clock.advance(299)
    again = fifo.send("same", "other")
    assert (again["MessageId"], again["SequenceNumber"]) == (
        first["MessageId"],
        first["SequenceNumber"],
    )
    assert fifo.bodies() == []
    sqs_clock.advance(2)
    assert fifo.send("same", "g")["MessageId"] != first["MessageId"]
    assert fifo.bodies() == ["same"]


def test_an_explicit_id_wins_over_the_content_also_within_a_batch(fifo):
    entries = [
        {"Id": str(n), "MessageBody": body, "MessageGroupId": "g", "MessageDeduplicationId": key}
        for n, (body, key) in enumerate([("x", "1"), ("x", "2"), ("y", "1")])
    ]
    assert len(fifo.send_message_batch(Entries=entries)["Successful"]) == 3
    assert fifo.bodies() == ["x", "x"]


def test_deduplication_can_be_scoped_to_the_group(sqs):
    queue = SqsQueue.create(sqs, fifo=True, DeduplicationScope="messageGroup")
    for group, key in [("a", "bc"), ("ab", "c"), ("b", "bc"), ("a", "bc")]:
        queue.send(group, group, MessageDeduplicationId=key)
    assert queue.bodies() == ["a", "ab", "b"]


def test_a_purge_forgets_deduplication_ids(fifo):
    fifo.send("same", "g")
    fifo.purge_queue()
    assert fifo.bodies() == []
    fifo.send("same", "g")
    assert fifo.bodies() == ["same"]


def test_what_a_fifo_send_needs(sqs):
    queue = SqsQueue.create(sqs, fifo=True)
    with refused("MissingParameter", "MessageGroupId"):
        queue.send(MessageDeduplicationId="d")
    with refused("InvalidParameterValue", "ContentBasedDeduplication"):
        queue.send(group="g")
    with refused("InvalidParameterValue", "DelaySeconds"):
        queue.send(group="g", MessageDeduplicationId="d", DelaySeconds=1)
    for bad in ("", "a b", "é", "x" * 129):
        with refused("InvalidParameterValue", "MessageDeduplicationId"):
            queue.send(group="g", MessageDeduplicationId=bad)
    good = {"Id": "a", "MessageBody": "x", "MessageGroupId": "g", "MessageDeduplicationId": "d"}
    for field in ("MessageGroupId", "MessageDeduplicationId"):
        lacking = {name: value for name, value in good.items() if name != field} | {"Id": "b"}
        with refused("InvalidParameterValue", field):
            queue.send_message_batch(Entries=[good, lacking])
    assert queue.counts() == (0, 0, 0)


def test_the_queue_delay_applies_despite_a_zero_message_delay(fifo, sqs_clock):
    fifo.set_queue_attributes(Attributes={"DelaySeconds": "5"})
    for body in "abc":
        fifo.send(body, "g", DelaySeconds=0)
    assert fifo.bodies() == []
    sqs_clock.advance(5)
    assert fifo.bodies() == ["a", "b", "c"]


def test_lowering_the_delay_keeps_the_order(fifo, sqs_clock):
    for body, seconds in [("a", "60"), ("b", "30"), ("c", "0")]:
        fifo.set_queue_attributes(Attributes={"DelaySeconds": seconds})
        fifo.send(body, "g")
        sqs_clock.advance(1)
    assert fifo.bodies() == []
    sqs_clock.advance(60)
    fifo.send("d", "g")
    assert fifo.bodies() == list("abcd")


def test_an_expired_handle_is_refused(fifo, sqs_clock):
    fifo.send(group="g")
    [message] = fifo.receive()
    sqs_clock.advance(31)
    with refused("InvalidParameterValue", "expired"):
        fifo.delete(message)
    with refused("InvalidParameterValue", "expired"):
        fifo.hide(message, 10)
    assert fifo.counts() == (1, 0, 0)


def test_a_retried_delete_succeeds(fifo):
    fifo.send(group="g")
    [message] = fifo.receive()
    fifo.delete(message)
    fifo.delete(message)
    assert fifo.counts() == (0, 0, 0)


def test_a_repeated_attempt_id_returns_the_same_delivery_and_restarts_it(fifo, sqs_clock):
    fifo.send("a", "g")
    fifo.send("b", "g")
    first = fifo.receive(ReceiveRequestAttemptId="try")
    sqs_clock.advance(20)
    assert fifo.receive(ReceiveRequestAttemptId="try") == first
    sqs_clock.advance(20)
    assert fifo.receive(ReceiveRequestAttemptId="another") == []
    for message in first:
        fifo.delete(message)
    assert fifo.receive(ReceiveRequestAttemptId="try") == []


def test_a_group_that_becomes_available_again_goes_to_the_back(fifo):
    for body in ("a1", "a2", "b1"):
        fifo.send(body, body[0])
    a1, _ = fifo.receive(2)
    fifo.hide(a1, 0)
    fifo.send("c1", "c")
    assert fifo.bodies() == ["b1", "a1", "c1"]


def test_a_limit_for_each_group_needs_deduplication_for_each_group(fifo):
    per_group = {"FifoThroughputLimit": "perMessageGroupId"}
    with refused("InvalidAttributeValue", "DeduplicationScope"):
        fifo.set_queue_attributes(Attributes=per_group)
    fifo.set_queue_attributes(Attributes=per_group | {"DeduplicationScope": "messageGroup"})
    with refused("InvalidAttributeValue", "DeduplicationScope"):
        fifo.set_queue_attributes(Attributes={"DeduplicationScope": "queue"})


def test_a_standard_queue_has_no_fifo_attributes_to_read(standard):
    with refused("InvalidAttributeName", "Unknown Attribute FifoQueue."):
        standard.get_queue_attributes(AttributeNames=["FifoQueue"])
