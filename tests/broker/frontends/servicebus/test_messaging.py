"""Sending, receiving and `$management`, frame by frame and on a clock that the tests move."""

from uuid import UUID

import pytest

from queue_runtime._protocols.amqp import types as t
from queue_runtime._protocols.amqp.codec import encode
from queue_runtime._protocols.amqp.message import (
    AmqpMessage,
    Header,
    Properties,
    Section,
    decode_message,
    encode_message,
)
from queue_runtime_broker.frontends.amqp import performatives as p
from queue_runtime_broker.frontends.servicebus.sending import BATCH_FORMAT
from tests.support.amqp import SESSION_FILTER, RawClient, Refused, message
from tests.support.servicebus_frontend import eventually, new_queue, summary

EVERY_TYPE = {
    "none": None,
    "bool": True,
    "ubyte": t.UByte(1),
    "short": t.Short(-2),
    "int": t.Int(3),
    "long": 4,
    "ulong": t.ULong(2**64 - 1),
    "float": t.Float("nan"),
    "double": 0.1,
    "decimal": t.Decimal128(bytes(range(16))),
    "char": t.Char(0x1F600),
    "surrogate": t.Char(0xD800),
    "time": t.Timestamp(-1),
    "far": t.Timestamp(2**62),
    "uuid": UUID(int=5),
    "binary": b"\xff",
    "string": "é\0",
    "symbol": t.Symbol("s"),
    "uri": t.Described(t.Symbol("com.microsoft:uri"), "https://example.com/"),
    "list": [t.Int(1), {"a": t.Array(t.UShort, [1])}],
}
BODIES = [
    (Section.DATA, []),
    (Section.DATA, [b""]),
    (Section.DATA, [b"a", b"", bytes(300_000)]),
    (Section.VALUE, [encode("é" * 200)]),
    (Section.VALUE, [b"\xa1\x01\xff"]),
    (Section.VALUE, [encode(b"binary")]),
    (Section.VALUE, [encode(None)]),
    (Section.VALUE, [encode(EVERY_TYPE)]),
    (Section.SEQUENCE, [encode([1]), encode([t.Symbol("two")])]),
]


def batch(*messages):
    return encode_message(AmqpMessage(body=list(messages)))


def bodies(taken):
    return [received.body[0] for _, received in taken]


def test_every_section_and_type_comes_back_unchanged(server, raw):
    queue = new_queue(server)
    sender, receiver = raw.sender(queue), raw.receiver(queue.upper(), delete=True)
    ids = [UUID(int=1), t.ULong(7), b"\x00id", "text"]
    for index, (kind, body) in enumerate(BODIES):
        identity = ids[index % len(ids)]
        sent = AmqpMessage(
            Header(True, 9, None, None, 0),
            {t.Symbol("hop"): 1},
            {t.Symbol("x-opt-partition-key"): "k", t.Symbol("x-opt-sequence-number"): 999},
            Properties(
                identity, b"u", "to", "s", "r", identity, t.Symbol("a/b"), None, 5, 4, "g", 3
            ),
            EVERY_TYPE,
            kind,
            body,
            {t.Symbol("sum"): b"x"},
        )
        raw.send(sender, encode_message(sent))
        [(_, received)] = raw.drain(receiver)
        assert received.annotations["x-opt-partition-key"] == "k"
        assert received.annotations["x-opt-sequence-number"] == index + 1
        received.annotations = sent.annotations
        assert encode_message(received) == encode_message(sent)


def test_a_batch_is_all_or_nothing_and_may_hold_thousands(server, raw):
    queue = new_queue(server, sessions=True)
    sender = raw.sender(queue)
    with pytest.raises(Refused, match=r"not-allowed.*session_id"):
        raw.send(sender, batch(message(group_id="s"), message()), BATCH_FORMAT)
    with pytest.raises(Refused, match="decode-error"):
        raw.send(sender, batch(message(group_id="s"), b"\x00\x53"), BATCH_FORMAT)
    raw.send(sender, batch(*[message(group_id="s")] * 1_500), BATCH_FORMAT)
    assert summary(server, queue).active == 1_500


def test_pipelined_sends_and_settlements_keep_their_order_and_share_commits(server, raw):
    queue, engine = new_queue(server), server.context.engine
    sender, receiver = raw.sender(queue), raw.receiver(queue)
    sent = [b"%d" % n for n in range(200)]
    with raw.at_once():
        deliveries = [raw.transfer(sender, message(body)) for body in sent]
    assert [raw.outcome(delivery) for delivery in deliveries] == [p.Accepted()] * 200
    assert bodies(raw.drain(receiver, 200)) == sent
    raw.write(p.Disposition(p.RECEIVER, 0, 199, state=p.Accepted()))
    assert [raw.outcome(n, p.SENDER) for n in range(200)] == [p.Accepted()] * 200
    stream = server.run(engine.queue(queue).stream_id())
    assert len(server.run(engine.store.read_log(stream, 0, 2**30))) < 20


def test_a_lock_expires_and_the_last_delivery_ends_in_the_dead_letters(server, raw):
    queue = new_queue(server, max_delivery_count=2)
    raw.send(raw.sender(queue), message())
    receiver = raw.receiver(queue)
    [(released, _)] = raw.drain(receiver)
    raw.settle(released, p.Released())
    [(expired, first)] = raw.drain(receiver)
    assert len(first.properties.message_id) == 32
    server.clock.advance(31)
    with pytest.raises(Refused, match="message-lock-lost"):
        raw.settle(expired, p.Accepted())
    [(abandoned, second)] = raw.drain(receiver)
    raw.settle(abandoned, p.Modified(message_annotations={t.Symbol("try"): t.Int(2)}))
    [(_, dead)] = raw.drain(raw.receiver(f"{queue}/$DeadLetterQueue"))
    assert [m.header.delivery_count for m in (first, second, dead)] == [0, 1, 2]
    assert dead.application_properties["DeadLetterReason"] == "MaxDeliveryCountExceeded"
    assert dead.application_properties["try"] == 2
    assert raw.drain(raw.receiver(f"{queue}/$Transfer/$DeadLetterQueue")) == []


def test_a_receivers_reason_does_not_change_the_delivery_count(server, raw):
    queue = new_queue(server)
    raw.send(raw.sender(queue), message())
    [(transfer, _)] = raw.drain(raw.receiver(queue))
    raw.settle(transfer, p.Rejected(p.Error("MaxDeliveryCountExceeded")))
    [(_, dead)] = raw.drain(raw.receiver(f"{queue}/$DeadLetterQueue"))
    assert dead.header.delivery_count == 0


def test_a_lock_outlives_its_link_and_is_settled_from_another_connection(server, raw):
    queue = new_queue(server)
    raw.send(raw.sender(queue), message())
    with RawClient(server.port) as first:
        [(transfer, _)] = first.drain(first.receiver(queue))
    tokens = t.Array(UUID, [UUID(bytes_le=transfer.delivery_tag)])
    explained = {"deadletter_reason": "why", "deadletter_description": "x" * 9_000}
    raw.manage(
        queue, "update-disposition", lock_tokens=tokens, disposition_status="suspended", **explained
    )
    dead = f"{queue}/$deadletterqueue"
    [peeked] = raw.manage(dead, "peek-message", from_sequence_number=0, message_count=5)["messages"]
    assert decode_message(peeked["message"]).application_properties == {
        "DeadLetterReason": "why",
        "DeadLetterErrorDescription": "x" * 4_096,
    }


def test_credit_that_is_taken_back_costs_no_message(server, raw):
    queue = new_queue(server)
    sender, receiver = raw.sender(queue), raw.receiver(queue, delete=True)
    raw.grant(receiver, 10)
    assert raw.drain(receiver, 0) == []
    raw.send(sender, message())
    assert summary(server, queue).active == 1


def test_a_receive_and_delete_link_that_has_ended_takes_nothing_more(server, raw):
    queue = new_queue(server)
    sender, receiver = raw.sender(queue), raw.receiver(queue, delete=True)
    raw.grant(receiver, 10)
    raw.send(sender, message(b"taken"))
    raw.take(receiver)
    with raw.at_once():
        delivery = raw.transfer(sender, message(b"kept"))
        raw.write(p.Detach(receiver, True))
    raw.outcome(delivery)
    assert bodies(raw.drain(raw.receiver(queue))) == [b"kept"]


def test_a_request_that_can_get_no_answer_consumes_nothing(server, raw, monkeypatch):
    queue = new_queue(server)
    raw.send(raw.sender(queue), message())
    [(transfer, _)] = raw.drain(raw.receiver(queue))
    raw.settle(transfer, p.Modified(undeliverable_here=True))
    node, arguments = f"{queue}/$management", {"sequence-numbers": [1], "receiver-settle-mode": 0}
    requests, replies = raw.sender(node), raw.receiver(node)
    request = AmqpMessage(
        application_properties={"operation": "com.microsoft:receive-by-sequence-number"},
        body_kind=Section.VALUE,
        body=[encode(arguments)],
    )
    with raw.at_once():
        raw.transfer(requests, encode_message(request))
        raw.write(p.Detach(replies, True))
    raw.expect(p.Detach, handle=replies)
    with monkeypatch.context() as patch:
        for connection in list(server.server.frontends["servicebus"].connections):
            patch.setattr(connection.peer, "stopping", True)
        with pytest.raises(Refused, match="shutting down"):
            raw.manage(queue, "receive-by-sequence-number", **arguments)
    assert len(raw.manage(queue, "receive-by-sequence-number", **arguments)["messages"]) == 1


def test_sessions_wait_time_out_expire_and_are_freed(server, raw):
    queue = new_queue(server, sessions=True)
    with pytest.raises(Refused, match="microsoft:timeout"):
        raw.receiver(queue, session=None, properties={t.Symbol("com.microsoft:timeout"): t.UInt(5)})
    given_up = raw.receiver(queue, session=None, wait=False)
    raw.detach(given_up)
    waiting = raw.receiver(queue, session=None, wait=False)
    raw.send(raw.sender(queue), message(group_id="s"))
    assert raw.attached(waiting).source.filter == {SESSION_FILTER: "s"}
    raw.grant(waiting, 5)
    raw.take(waiting)
    server.clock.advance(31)
    assert raw.expect(p.Detach, handle=waiting).error.condition == "com.microsoft:session-lock-lost"

    counts = []
    for leave in (RawClient.close, lambda client: client.socket.close(), RawClient.close):
        with RawClient(server.port) as other:
            [(_, received)] = other.drain(other.receiver(queue, session=None))
            counts.append(received.header.delivery_count)
            with pytest.raises(Refused, match="session-lock-lost"):
                raw.manage(queue, "get-session-state", session_id="s")
            leave(other)
    assert counts == [1, 1, 2]


def test_a_described_session_filter_is_answered_in_kind(server, raw):
    queue, descriptor = new_queue(server, sessions=True), t.ULong(0x137000000C)
    raw.send(raw.sender(queue), message(group_id="s"))
    handle = raw.receiver(queue, session=t.Described(descriptor, None), wait=False)
    assert raw.attached(handle).source.filter == {SESSION_FILTER: t.Described(descriptor, "s")}


def test_a_sessions_messages_show_the_largest_lock_time(server, raw):
    queue = new_queue(server, sessions=True)
    raw.send(raw.sender(queue), message(group_id="s"))
    [(_, received)] = raw.drain(raw.receiver(queue, session="s"))
    assert received.annotations["x-opt-locked-until"] == 253_402_300_799_999


def test_a_session_is_free_for_the_very_next_frame_after_its_detach(server, raw):
    queue = new_queue(server, sessions=True)
    first = raw.receiver(queue, session="s")
    raw.grant(first, 1)
    raw.send(raw.sender(queue), message(group_id="other"))
    with raw.at_once():
        raw.write(p.Detach(first, True))
        second = raw.receiver(queue, session="s", wait=False)
    assert raw.attached(second).source.filter == {SESSION_FILTER: "s"}


def test_sessions_are_listed_in_pages_and_by_the_time_of_their_state(server, raw):
    queue = new_queue(server, sessions=True)
    ids = [f"s{n}" for n in range(25)]
    raw.send(raw.sender(queue), batch(*(message(group_id=id) for id in ids)), BATCH_FORMAT)

    def page(skip, since=253402300800000):
        arguments = {"last_updated_time": t.Timestamp(since), "skip": t.Int(skip), "top": t.Int(10)}
        found = raw.manage(queue, "get-message-sessions", **arguments)
        return found["sessions-ids"].items if found else []

    listed = page(0) + page(10) + page(20)
    assert (sorted(listed), page(25), page(5)) == (sorted(ids), [], listed[5:15])
    raw.receiver(queue, session=t.Described(t.ULong(0x137000000C), "s3"))
    raw.manage(queue, "set-session-state", session_id="s3", session_state=b"x")
    now = server.context.engine.now()
    assert (page(0, now - 1), page(0, now)) == (["s3"], [])


def test_batch_deletion_takes_only_waiting_messages_from_before_the_time(server, raw):
    queue = new_queue(server)
    sender, receiver = raw.sender(queue), raw.receiver(queue)
    raw.send(sender, batch(*[message(b"old")] * 4), BATCH_FORMAT)
    raw.drain(receiver, 1)
    server.clock.advance(1)
    raw.send(sender, message(b"new"))
    before = {"enqueued_time_utc": t.Timestamp(server.context.engine.now())}
    times = [{"enqueued_time_utc": t.Timestamp(0)}, before, before, before]
    deleted = [raw.manage(queue, "batch-delete-messages", message_count=2, **at) for at in times]
    assert [reply["message-count"] for reply in deleted] == [0, 2, 1, 0]
    assert (bodies(raw.drain(receiver)), summary(server, queue).locked) == ([b"new"], 2)


def test_what_cannot_work_is_refused_at_once_with_its_cause(server, raw):
    plain, sessions = new_queue(server), new_queue(server, sessions=True)
    off = new_queue(server, send_enabled=False, receive_enabled=False)
    forwarding = new_queue(server, forward_to=plain)
    for attempt, complaint in [
        (lambda: raw.sender(p.Target()), "not-allowed: a link needs the address"),
        (lambda: raw.receiver("news/Subscriptions/all"), "amqp:not-found"),
        (lambda: raw.manage(plain, "add-rule"), "not-allowed: only a subscription"),
        (lambda: raw.manage(plain, "frobnicate"), "not-implemented.*frobnicate"),
        (lambda: raw.manage(plain, "renew-lock", lock_tokens=[1]), "argument-error.*lock-tokens"),
        (lambda: raw.manage(plain, "cancel-scheduled-message", sequence_numbers=[9]), "not-found"),
        (lambda: raw.manage("missing", "peek-message"), "amqp:not-found"),
        (lambda: raw.sender(f"{plain}/$DeadLetterQueue"), "not-allowed"),
        (lambda: raw.sender(f"{plain}/$other"), "not the address"),
        (lambda: raw.sender(off), "entity-disabled"),
        (lambda: raw.receiver(off), "entity-disabled"),
        (lambda: raw.receiver(forwarding), "forwards"),
        (lambda: raw.receiver(sessions), "requires sessions"),
        (lambda: raw.receiver(sessions, session=5), "must be a string"),
        (lambda: raw.receiver(plain, session="s"), "no sessions"),
        (lambda: raw.send(raw.sender(plain), message(message_id="x" * 129)), "message_id"),
        (lambda: raw.send(raw.sender(plain), message(bytes(2**20))), "message-size-exceeded"),
    ]:
        with pytest.raises(Refused, match=complaint):
            attempt()
    assert summary(server, plain).total_sent == 0


def test_a_waiting_receiver_hears_that_its_queue_was_deleted(server, raw):
    queue = new_queue(server)
    receiver = raw.receiver(queue)
    raw.grant(receiver, 1)
    server.run(server.context.engine.delete_queue(queue))
    assert raw.expect(p.Detach, handle=receiver).error.condition == "amqp:not-found"


def test_forwarded_dead_letters_say_where_they_came_from(server, raw):
    target = new_queue(server)
    source = new_queue(server, forward_dead_letters_to=target)
    raw.send(raw.sender(source), message())
    [(transfer, _)] = raw.drain(raw.receiver(source))
    raw.settle(
        transfer, p.Rejected(p.Error("com.microsoft:dead-letter", None, {"DeadLetterReason": "r"}))
    )
    eventually(lambda: summary(server, target).active)
    [(_, moved)] = raw.drain(raw.receiver(target))
    assert moved.annotations["x-opt-deadletter-source"] == source
    assert moved.application_properties == {"DeadLetterReason": "r"}
