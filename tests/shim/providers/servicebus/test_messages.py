"""What goes on the wire, and what is made of other programs' messages."""

import json
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from azure.servicebus import ServiceBusMessage
from azure.servicebus.amqp import AmqpAnnotatedMessage

import queue_runtime as qr
from queue_runtime._protocols.amqp import types as t
from queue_runtime._protocols.amqp.codec import encode
from queue_runtime._protocols.amqp.message import (
    AmqpMessage,
    Properties,
    Section,
    decode_message,
    encode_message,
)
from queue_runtime._providers.servicebus import codec
from queue_runtime._providers.servicebus.envelope import StoredMessage

FIXTURE = Path(__file__).parents[3] / "fixtures" / "v1" / "servicebus_message.json"
NOON = datetime(2030, 1, 2, 12, tzinfo=UTC)


def send_plain(bus, queue, *messages):
    with bus.plain_sdk() as sdk, sdk.get_queue_sender(queue.name) as sender:
        sender.send_messages(list(messages))


def peek_plain(bus, queue):
    with bus.plain_sdk() as sdk, sdk.get_queue_receiver(queue.name) as receiver:
        return receiver.peek_messages(10)


async def test_a_plain_consumer_reads_everything_and_sees_no_envelope(bus):
    token = uuid.uuid4()
    properties = {"text": "é", "big": 2**40, "id": token, "at": NOON, "none": None}
    queue = await bus.queue(qr.Message("héllo", message_id="m", subject="s", properties=properties))
    [seen] = peek_plain(bus, queue)
    assert (str(seen), seen.message_id, seen.subject) == ("héllo", "m", "s")
    assert seen.application_properties == {
        b"text": "é".encode(),
        b"big": 2**40,
        b"id": token,
        b"at": NOON.timestamp() * 1000,
        b"none": None,
    }


async def test_bytes_properties_go_in_the_envelope_as_azure_refuses_binary_ones(bus):
    properties = {"raw": b"\xff", "empty": b"", "n": 1}
    queue = await bus.queue(qr.Message("x", properties=properties))
    await queue.abandon(await bus.one(queue), delay=1)
    [seen] = peek_plain(bus, queue)
    assert seen.application_properties.keys() == {b"n", b"queue-runtime"}
    bus.clock.advance(1)
    assert (await bus.one(queue)).properties == properties


async def test_a_plain_producers_messages_keep_their_types_also_in_a_copy(bus):
    queue = await bus.queue()
    token = uuid.uuid4()
    properties = {"text": "é", "at": NOON, "raw": bytearray(b"abc"), "n": 7}
    send_plain(
        bus,
        queue,
        ServiceBusMessage("data", application_properties=properties, to="there"),
        AmqpAnnotatedMessage(value_body="value", properties={"message_id": token}),
        AmqpAnnotatedMessage(data_body=[b"two ", b"parts"]),
        AmqpAnnotatedMessage(value_body={"a": [1]}),
    )
    for _ in range(2):
        data, value, parts, _ = received = await bus.take(queue, 4)
        assert [data.text, value.text, parts.text] == ["data", "value", "two parts"]
        assert data.properties == {"text": "é", "at": NOON, "raw": b"abc", "n": 7}
        assert value.message_id == str(token)
        for message in received:
            await queue.dead_letter(message, "Bad")
        assert await queue.dead_letters.redrive() == 4
    data, value, parts, mapping = peek_plain(bus, queue)
    assert (data.to, value.body, list(parts.body)) == ("there", b"value", [b"two ", b"parts"])
    assert mapping.body == {b"a": [1]}
    assert b"DeadLetterReason" not in data.application_properties


async def test_every_amqp_type_that_the_sdk_can_encode_survives_it(bus):
    price = t.Decimal128(((6176 - 2) << 113 | 1990).to_bytes(16))
    numbers = [t.Byte(-1), t.Short(2), t.Int(3), 4, t.UByte(5), t.UShort(6), t.UInt(7), t.ULong(8)]
    others = [t.Float(0.5), t.Symbol("s"), b"\xff", t.Timestamp(9), price, t.Array(int, [1, 2])]
    described = t.Described(t.Symbol("com.microsoft:uri"), "https://example.test")
    properties = {f"p{n}": value for n, value in enumerate([*numbers, *others, described])}
    body = [encode({t.Symbol("TYPE"): [4, b"\xff", {"a": None}]})]
    sent = AmqpMessage(None, None, None, Properties(t.ULong(7)), properties, Section.VALUE, body)
    queue = await bus.queue()
    links = (await bus.provider())._links
    await (await links.sender(queue.name)).send([sent])
    [received] = await (await links.requests(queue.name)).peek(0, 1)
    found = decode_message(received.payload)
    assert (encode(found.application_properties), found.body) == (encode(properties), body)
    assert "19.90" in (await bus.one(queue)).properties.values()


@pytest.mark.parametrize("value", ["", False, 2**40, t.Symbol("s"), t.Array(int, [1])])
def test_a_value_that_the_sdk_cannot_send_is_copied_as_data_that_reads_the_same(value):
    sections = codec.decoded(
        encode_message(AmqpMessage(body_kind=Section.VALUE, body=[encode(value)]))
    )
    copy = sections.whole()
    assert (copy.body_kind, copy.body) == (Section.DATA, [codec.body_of(sections)])


async def test_what_amqp_cannot_hold_goes_in_the_envelope(bus):
    properties = {
        "at": NOON + timedelta(microseconds=7),
        "queue-runtime": "mine",
        "DeadLetterReason": 1,
    }
    labels = {"correlation_id": "", "session_id": "", "content_type": "text/é"}
    queue = await bus.queue(qr.Message("x", properties=properties, **labels))
    await queue.dead_letter(await bus.one(queue), "Bad")
    dead = await bus.one(queue.dead_letters)
    assert (dead.properties, dead.dead_letter_reason) == (properties, "Bad")
    assert {name: getattr(dead, name) for name in labels} == labels


@pytest.mark.parametrize("ttl", [0.5, 100 * 86400])
async def test_a_ttl_may_be_under_a_second_or_over_what_the_header_holds(bus, ttl):
    queue = await bus.queue(qr.Message("x", ttl=ttl))
    assert (await bus.one(queue)).ttl == ttl


async def test_an_unreadable_envelope_is_dead_lettered_whole(bus):
    queue = await bus.queue()
    envelopes = ['{"v":2}', "{", 7, '{"v":1,"deliveries":-1}', '{"v":1,"properties":{"a":[]}}']
    spoiled = [
        ServiceBusMessage("x", application_properties={"queue-runtime": e}) for e in envelopes
    ]
    send_plain(bus, queue, *spoiled, ServiceBusMessage("good"))
    assert (await bus.one(queue)).text == "good"
    assert await queue.dead_letters.redrive() == len(envelopes)
    assert await queue.receive(10) == []
    dead = await bus.take(queue.dead_letters, len(envelopes))
    assert [m.properties["queue-runtime"] for m in dead] == envelopes
    assert {m.dead_letter_reason for m in dead} == {"UnreadableEnvelope"}


def test_a_version_1_message_stays_readable():
    fixture = json.loads(FIXTURE.read_text())
    message = StoredMessage(bytes.fromhex(fixture["amqp"])).message(dead=False, receipt="r")
    assert (message.message_id, message.text, message.correlation_id) == ("first-id", "paid", "")
    assert message.properties == {"at": NOON + timedelta(microseconds=7), "n": 2**40}
    assert (message.delivery_count, message.enqueued_at, message.ttl) == (3, NOON, 3600)


def test_bytes_that_are_not_amqp_are_kept_as_the_body():
    stored = StoredMessage(b"\x00\x53\x70\x01junk")
    assert stored.decode_error
    assert stored.message(dead=True).body == b"\x00\x53\x70\x01junk"


async def test_sizes_past_the_tiers_limits_are_refused_with_nothing_written(bus):
    queue = await bus.queue()
    third = "x" * 30_000
    for batch, limit in [
        ([qr.Message(b"x" * (256 * 1024 + 1))], "262,144"),
        ([qr.Message(b"x" * 256 * 1024)], "261,632"),
        ([qr.Message(b"x" * 100_000)] * 3, "262,144: send it as smaller batches"),
        ([qr.Message("x", properties={"p": "x" * 40_000})], "32,768"),
        ([qr.Message("x", properties=dict.fromkeys("abc", third))], "65,536"),
        ([qr.Message("x", properties=dict.fromkeys("ab", bytes(13_000)))], "Base64.*32,768"),
    ]:
        with pytest.raises(qr.MessageTooLarge, match=limit):
            await queue.send_batch([qr.Message("small"), *batch])
    assert await queue.peek() == []


async def test_the_largest_message_can_still_be_delayed_and_redriven(bus):
    body = bytes(range(256)) * 1021
    queue = await bus.queue(qr.Message(body, message_id="m" * 128), duplicate_window=60, ttl=900)
    await queue.abandon(await bus.one(queue), delay=5)
    assert bus.counts(queue).scheduled == 1
    bus.clock.advance(5)
    await queue.dead_letter(await bus.one(queue), "Bad")
    assert await queue.dead_letters.redrive() == 1
    assert (await bus.one(queue)).body == body


async def test_only_a_wholly_scheduled_batch_has_sequence_numbers(bus):
    queue = await bus.queue()
    later = await queue.send_batch([qr.Message("a", delay=5), qr.Message("b", delay=9)])
    mixed = await queue.send_batch([qr.Message("c", delay=5), qr.Message("d")])
    assert [result.sequence_number for result in mixed] == [None, None]
    await queue.cancel_scheduled(later[0])
    assert [(m.text, m.state) for m in await queue.peek(9)] == [
        ("b", "scheduled"),
        ("c", "scheduled"),
        ("d", "active"),
    ]


async def test_peek_has_no_cursor_and_goes_past_the_services_page(bus):
    queue = await bus.queue(*map(str, range(300)))
    await bus.take(queue, 5)
    assert [m.text for m in await queue.peek(1000)] == list(map(str, range(300)))
