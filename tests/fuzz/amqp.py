"""Fuzz the AMQP layer with atheris, which is not among the project's dependencies:

    pip install atheris
    python -m tests.fuzz.amqp -max_total_time=600 -timeout=5 -rss_limit_mb=1024

An input's first byte picks the target. Those in amqp_broker.py run the whole front end.
test_amqp_targets.py runs the same targets without atheris.
"""

import contextlib
import sys
import tempfile
from pathlib import Path
from uuid import UUID

if __name__ == "__main__":
    import atheris

    _importing = atheris.instrument_imports(
        include=["queue_runtime", "queue_runtime_broker"], enable_loader_override=False
    )
else:
    _importing = contextlib.nullcontext()

with _importing:
    from queue_runtime._protocols.amqp import codec
    from queue_runtime._protocols.amqp import types as t
    from queue_runtime._protocols.amqp.errors import AmqpError
    from queue_runtime._protocols.amqp.message import (
        AmqpMessage,
        Header,
        Properties,
        Section,
        decode_message,
        encode_message,
    )
    from queue_runtime_broker.frontends.amqp import frames
    from queue_runtime_broker.frontends.amqp import performatives as p
    from queue_runtime_broker.frontends.amqp.connection import Connection
    from queue_runtime_broker.frontends.amqp.limits import Limits
    from queue_runtime_broker.frontends.amqp.link import (
        Arrived,
        Disposed,
        FlowChanged,
        IncomingLink,
        LinkEnded,
        LinkRequested,
    )
    from tests.fuzz import amqp_broker

LIMITS = Limits(frame_bytes=4096, sessions=4, links=4, partial_bytes=300, unsettled=4)
OPENING = b"".join(
    [
        frames.AMQP_HEADER,
        frames.encode_frame(0, p.Open("peer", max_frame_size=512)),
        frames.encode_frame(0, p.Begin(incoming_window=3)),
        frames.encode_frame(0, p.Attach("in", 0, p.SENDER, target=p.Target("q"))),
        frames.encode_frame(0, p.Attach("out", 1, p.RECEIVER, source=p.Source("q"))),
    ]
)


def value(data):
    """Whatever decodes has the size that `skip` finds, and encodes to a fixed point."""
    with contextlib.suppress(AmqpError):
        codec.skip(data, 0)
    try:
        decoded, end = codec.decode(data)
    except AmqpError:
        return
    with contextlib.suppress(AmqpError):  # a long chain of descriptors, which `skip` counts in full
        assert codec.skip(data, 0) == end
    encoded = codec.encode(decoded)
    again, end = codec.decode(encoded)
    assert (codec.encode(again), end) == (encoded, len(encoded))


def message(data):
    try:
        decoded = decode_message(data)
    except AmqpError:
        return
    encoded = encode_message(decoded)
    assert encode_message(decode_message(encoded)) == encoded


def stream(data):
    """Nothing is raised, only whole frames are written, and every link that began ends."""
    connection = Connection("fuzz", {"ANONYMOUS": lambda _: True}, LIMITS, now=0)
    links = set()
    for start in range(0, len(data), 61):
        connection.feed(data[start : start + 61], now=0)
        _answer(connection, links)
        connection.tick(0)
    connection.close()
    _answer(connection, links)
    assert not links
    assert (connection.link_count, connection.unsettled_count) == (0, 0)
    output = connection.take_output()
    reader = frames.FrameReader(2**20)
    for header in (frames.SASL_HEADER, frames.AMQP_HEADER):
        output = output.removeprefix(header)
    if data.startswith(frames.AMQP_HEADER):
        reader.feed(output)
        with contextlib.suppress(AmqpError):  # an echoed terminus may be at the limit of nesting
            while reader.frame():
                pass
            assert not len(reader)


def _answer(connection, links):
    while event := connection.next_event():
        link = event.link
        match event:
            case LinkRequested() if isinstance(link, IncomingLink):
                links.add(link)
                link.accept(credit=4, max_message_bytes=200)
            case LinkRequested():
                links.add(link)
                link.close(AmqpError("no", "no")) if link.handle == 3 else link.accept()
            case LinkEnded():
                links.remove(link)
            case Arrived():
                message(event.payload or b"")
                link.settle(event, p.Accepted())
            case FlowChanged():
                for _ in range(min(link.credit, 3)):
                    link.send(b"tag", bytes(600))
                link.finish_drain()
            case Disposed():
                link.confirm(event, p.Accepted())


def open_session(data):
    stream(OPENING + data)


TARGETS = [value, message, stream, open_session, *amqp_broker.TARGETS]


def run_one(data):
    if data:
        TARGETS[data[0] % len(TARGETS)](data[1:])


def seeds():
    nested = [
        {t.Symbol("k"): t.Array(t.Symbol, ["a", "b"]), 1: t.Described(t.ULong(9), UUID(int=1))},
        t.Array(list, [[None, True], [t.Float(1.5)]], t.Symbol("d")),
        [t.Timestamp(1), t.Decimal32(b"1234"), t.Char(65), b"\xff", "é", t.Int(-300), 2.5],
    ]
    body = encode_message(
        AmqpMessage(
            Header(ttl=5),
            annotations={t.Symbol("a"): 1},
            properties=Properties("id", group_id="s"),
            application_properties={"n": t.Int(1)},
            body=[b"one", b"two"],
        )
    )
    valued = encode_message(AmqpMessage(body_kind=Section.VALUE, body=[codec.encode(nested)]))
    talk = b"".join(
        frames.encode_frame(0, *frame)
        for frame in [
            (p.Transfer(0, 0, b"t", 0, more=True), body[:9]),
            (p.Transfer(0), body[9:]),
            (p.Flow(0, 9, 2, 9, 1, 0, 5, drain=True, echo=True),),
            (p.Disposition(p.RECEIVER, 0, 2, state=p.Rejected(p.Error("c", "d", {"k": 1}))),),
            (p.Attach("x", 3, p.RECEIVER, source=p.Source("q", filter={t.Symbol("f"): None})),),
            (p.Detach(1, True),),
            (p.End(),),
            (p.Close(),),
        ]
    )
    sasl = frames.SASL_HEADER + frames.encode_frame(
        0, p.SaslInit("ANONYMOUS", b"x"), kind=frames.SASL_FRAME
    )
    return [
        b"\x00" + codec.encode(nested),
        b"\x01" + body,
        b"\x01" + valued,
        b"\x02" + sasl + OPENING + talk,
        b"\x03" + talk,
        *(bytes([TARGETS.index(target)]) + data for target, data in amqp_broker.seeds()),
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for index, seed in enumerate(seeds()):
            Path(corpus, f"seed-{index}").write_bytes(seed)
        atheris.Setup([*sys.argv, corpus], run_one)
        atheris.Fuzz()
