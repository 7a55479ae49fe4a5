import pytest

from queue_runtime._protocols.amqp import errors
from queue_runtime_broker.frontends.amqp import frames
from queue_runtime_broker.frontends.amqp import performatives as p
from queue_runtime_broker.frontends.amqp.connection import Connection
from queue_runtime_broker.frontends.amqp.limits import Limits
from queue_runtime_broker.frontends.amqp.link import LinkEnded

LIMITS = Limits(frame_bytes=1024, sessions=2, links=3, partial_bytes=150, unsettled=3)


class Pair:
    """A connection, and the frames that its peer reads."""

    def __init__(self, window=100, **opening):
        self.connection = Connection("test", {}, LIMITS, now=0)
        self.feed(frames.AMQP_HEADER)
        self.connection.take_output()
        self.send(p.Open(**opening))
        self.send(p.Begin(incoming_window=window))
        self.read()

    def feed(self, data, now=0):
        self.connection.feed(data, now)
        return list(iter(self.connection.next_event, None))

    def send(self, performative, payload=b"", channel=0):
        return self.feed(frames.encode_frame(channel, performative, payload))

    def frames(self):
        reader = frames.FrameReader(self.connection.peer_frame_bytes)
        reader.feed(self.connection.take_output())
        return list(iter(reader.frame, None))

    def read(self):
        return [frame.performative for frame in self.frames()]

    def incoming(self, handle=0, credit=4, **fields):
        [event] = self.send(p.Attach("in", handle, p.SENDER, target=p.Target("q"), **fields))
        event.link.accept(credit=credit, max_message_bytes=100)
        self.read()
        return event.link

    def outgoing(self, credit, window=100, handle=1):
        [event] = self.send(p.Attach("out", handle, p.RECEIVER, source=p.Source("q")))
        event.link.accept()
        self.send(p.Flow(0, window, 0, 9, handle, 0, credit))
        self.read()
        return event.link


@pytest.mark.parametrize(("response", "code"), [(b"good", p.SASL_OK), (b"bad", p.SASL_REFUSED)])
def test_sasl_works_a_byte_at_a_time(response, code):
    connection = Connection("test", {"PLAIN": lambda given: given == b"good"}, LIMITS, now=0)
    init = frames.encode_frame(0, p.SaslInit("PLAIN", response), kind=frames.SASL_FRAME)
    for byte in frames.SASL_HEADER + init:
        connection.feed(bytes([byte]), 0)
        assert connection.next_event() is None
    reader = frames.FrameReader(512)
    reader.feed(connection.take_output())
    assert reader.protocol_header() == frames.SASL_HEADER
    assert reader.frame().performative.mechanisms.items == ["PLAIN"]
    assert reader.frame().performative.code == code
    assert connection.closed == (code == p.SASL_REFUSED)


def test_another_version_of_amqp_is_told_ours():
    connection = Connection("test", {}, LIMITS, now=0)
    connection.feed(b"AMQP\x00\x00\x09\x01", 0)
    connection.next_event()
    assert (connection.take_output(), connection.closed) == (frames.SASL_HEADER, True)


def test_a_message_is_joined_from_frames_and_an_oversized_or_aborted_one_is_not_kept():
    pair = Pair()
    pair.incoming()
    assert pair.send(p.Transfer(0, 0, b"t", more=True), b"gone") == []
    assert pair.send(p.Transfer(0, aborted=True)) == []
    pair.send(p.Transfer(0, 1, b"t", more=True), b"one ")
    [whole] = pair.send(p.Transfer(0), b"two")
    assert (whole.delivery_id, whole.payload) == (1, b"one two")
    for _ in range(50):
        pair.send(p.Transfer(0, 2, b"t", more=True), bytes(90))
    [large] = pair.send(p.Transfer(0))
    assert (large.size, large.payload, pair.connection.closed) == (4500, None, False)


def test_credit_comes_back_only_as_messages_are_settled_and_its_count_wraps():
    pair = Pair()
    link = pair.incoming(initial_delivery_count=2**32 - 1)
    arrived = [pair.send(p.Transfer(0, n, b"t"), b"m")[0] for n in range(4)]
    assert pair.read() == []
    link.settle(arrived[0], p.Accepted())
    link.settle(arrived[1], p.Accepted())
    *_, flow = pair.read()
    assert (flow.delivery_count, flow.link_credit, flow.next_incoming_id) == (3, 2, 4)


def test_credit_allows_for_messages_in_flight_and_a_drain_uses_up_the_rest():
    pair = Pair()
    link = pair.outgoing(credit=2)
    link.send(b"a", b"m")
    link.send(b"b", b"m")
    assert not link.ready
    pair.send(p.Flow(0, 100, 0, 9, 1, delivery_count=1, link_credit=5, drain=True))
    assert (link.credit, link.draining) == (4, True)
    link.finish_drain()
    flow = pair.read()[-1]
    assert (flow.delivery_count, flow.link_credit, flow.drain) == (6, 0, True)


def test_a_message_is_split_for_the_peer_and_waits_for_its_window_ahead_of_a_detach():
    pair = Pair(max_frame_size=512)
    link, payload = pair.outgoing(credit=1, window=2), bytes(range(250)) * 6
    link.send(bytes(32), payload)
    link.close()
    first = pair.frames()
    assert len(first) == 2
    pair.send(p.Flow(2, 100, 0, 9))
    *rest, detach = pair.frames()
    assert b"".join(frame.payload for frame in first + rest) == payload
    assert [frame.performative.more for frame in first + rest] == [True, True, True, False]
    assert detach.performative == p.Detach(1, True)


def test_dispositions_cover_ranges_and_skip_what_is_forgotten_or_detached():
    pair = Pair()
    link = pair.outgoing(credit=9)
    for tag in (b"a", b"b", b"c", b"d"):
        link.send(tag, b"m")
    disposed = pair.send(p.Disposition(p.RECEIVER, 0, 2, state=p.Released()))
    assert [event.tag for event in disposed] == [b"b", b"c"]
    assert pair.send(p.Detach(1, True)) == [LinkEnded(link)]
    assert pair.send(p.Disposition(p.RECEIVER, 0, 2**32 - 1, state=p.Accepted())) == []


def test_a_link_that_the_peer_gives_up_before_its_answer_is_still_answered():
    pair = Pair()
    [event] = pair.send(p.Attach("out", 0, p.RECEIVER, source=p.Source("q")))
    pair.send(p.Detach(0, True))
    event.link.accept()
    attach, detach = pair.read()
    assert (attach.source, detach) == (None, p.Detach(0, True))


def frame(performative, payload=b"", channel=0):
    return frames.encode_frame(channel, performative, payload)


def attach(handle, name="x"):
    return frame(p.Attach(name, handle, p.SENDER))


@pytest.mark.parametrize(
    ("data", "condition"),
    [
        (bytes.fromhex("ffffffff 02000000"), errors.FRAMING_ERROR),
        (bytes.fromhex("00000004 02000000"), errors.FRAMING_ERROR),
        (bytes.fromhex("00000008 01000000"), errors.FRAMING_ERROR),
        (bytes.fromhex("00000008 02010000"), errors.FRAMING_ERROR),
        (bytes.fromhex("00000100 02000000") + bytes(248), errors.DECODE_ERROR),
        (frame("text"), errors.DECODE_ERROR),
        (frame(p.Open()), errors.ILLEGAL_STATE),
        (frame(p.Begin()), errors.ILLEGAL_STATE),
        (frame(p.End(), channel=1), errors.ILLEGAL_STATE),
        (frame(p.Begin(), channel=2), errors.FRAMING_ERROR),
        (frame(p.Detach(9)), errors.UNATTACHED_HANDLE),
        (attach(0), errors.HANDLE_IN_USE),
        (attach(2) + attach(3), errors.RESOURCE_LIMIT_EXCEEDED),
        (frame(p.Transfer(0)), errors.INVALID_FIELD),
        (frame(p.Transfer(0, 0)) * 5, errors.TRANSFER_LIMIT_EXCEEDED),
        (
            b"".join(frame(p.Transfer(n, n, more=True), bytes(90)) for n in (0, 1)),
            errors.RESOURCE_LIMIT_EXCEEDED,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_violation_closes_the_connection_with_its_error_and_ends_the_links(data, condition):
    pair = Pair()
    links = pair.incoming(0), pair.incoming(1)
    happened = pair.feed(data)
    assert pair.read()[-1].error.condition == condition
    assert all(LinkEnded(link) in happened for link in links)


def test_heartbeats_go_out_and_a_silent_peer_is_dropped():
    pair = Pair(idle_time_out=60_000)
    assert pair.connection.tick(0) == 20
    assert (pair.connection.tick(20), pair.read()) == (40, [None])
    pair.feed(frames.HEARTBEAT, now=100)
    pair.connection.tick(339)
    assert not pair.connection.closed
    pair.connection.tick(340)
    assert pair.read()[-1].error.condition == errors.CONNECTION_FORCED


def test_trickling_does_not_keep_a_frame_or_a_handshake_alive():
    pair = Pair()
    pair.feed(bytes.fromhex("00000100 02000000"), now=100)
    pair.feed(b"x", now=129)
    pair.connection.tick(129)
    assert not pair.connection.closed
    pair.connection.tick(130)
    assert pair.read()[-1].error.condition == errors.FRAMING_ERROR

    unopened = Connection("test", {}, LIMITS, now=0)
    unopened.feed(frames.AMQP_HEADER + frames.HEARTBEAT, 29)
    unopened.next_event()
    unopened.tick(30)
    assert unopened.closed


def test_a_session_that_never_settles_does_not_keep_another_from_settling():
    pair = Pair()
    hoarder = pair.outgoing(credit=9)
    for _ in range(LIMITS.unsettled):
        hoarder.send(b"old", b"x")
    pair.send(p.Begin(incoming_window=9), channel=1)
    [event] = pair.send(p.Attach("other", 0, p.RECEIVER, source=p.Source("q")), channel=1)
    event.link.accept()
    event.link.send(b"new", b"x")
    disposed = pair.send(p.Disposition(p.RECEIVER, 0, state=p.Accepted()), channel=1)
    assert [one.tag for one in disposed] == [b"new"]
    assert pair.connection.unsettled_count == LIMITS.unsettled - 1


def spaced(window=100):
    """A spaced link with plenty of credit. The peer has attached the spacer as handle 2."""
    pair = Pair(window)
    link = pair.outgoing(credit=50, window=window)
    link.space_deliveries()
    [offer] = pair.read()
    assert pair.send(p.Attach(offer.name, 2, p.RECEIVER)) == []
    return pair, link


def test_only_unsettled_deliveries_are_spaced():
    pair, link = spaced()
    pair.send(p.Flow(0, 100, 0, 9, 2, 0, 5))
    link.send(b"a", b"m")
    link.send(b"b", b"m")
    pair.send(p.Disposition(p.RECEIVER, 2, None, True, p.Accepted()))
    link.send(b"c", b"m")
    sent = [(one.delivery_id, one.handle == link.handle, one.settled) for one in pair.read()]
    assert sent == [(0, True, False), (1, False, True), (2, True, False), (3, True, False)]


def test_a_spaced_link_stays_within_the_spacers_credit_and_half_the_window():
    pair, link = spaced(window=10)
    assert (link.ready, link.room) == (False, 0)
    woken = pair.send(p.Flow(0, 10, 0, 9, 2, 0, 3))
    assert link in [event.link for event in woken]
    assert link.room == 3
    pair.send(p.Flow(0, 10, 0, 9, 2, 0, 30))
    assert link.room == 5


def test_deliveries_go_on_if_the_peer_refuses_the_spacer():
    pair, link = spaced()
    assert link in [event.link for event in pair.send(p.Detach(2, True))]
    pair.read()
    link.send(b"a", b"m")
    link.send(b"b", b"m")
    assert [one.delivery_id for one in pair.read()] == [0, 1]
