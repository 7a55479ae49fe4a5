"""Fuzz targets that run the Service Bus front end on a real engine, without sockets.

Whatever a client sends, nothing unexpected is logged, every task ends with the connection, no
buffer stays counted, and messages sent in a transaction appear only if it was committed.
"""

import asyncio
import itertools
import logging
import struct
from logging.handlers import BufferingHandler
from unittest import mock

from aiohttp import web

from queue_runtime._model.clock import ManualClock
from queue_runtime._protocols.amqp import annotations, codec
from queue_runtime._protocols.amqp.message import AmqpMessage, Properties, Section, encode_message
from queue_runtime._protocols.amqp.types import Symbol, Timestamp
from queue_runtime_broker.core.commands import Describe, Send
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.content import Content, encode_content
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.frontends.amqp import frames
from queue_runtime_broker.frontends.amqp import performatives as p
from queue_runtime_broker.frontends.common.access import Access
from queue_runtime_broker.frontends.common.context import Context, Endpoint

# The front end imports `connection` late, which would keep it from being instrumented.
from queue_runtime_broker.frontends.servicebus import connection, transactions  # noqa: F401
from queue_runtime_broker.frontends.servicebus.config import ServiceBusSection
from queue_runtime_broker.frontends.servicebus.frontend import ServiceBusFrontend
from queue_runtime_broker.store.memory import MemoryStore

CONTROL, SENDER, RECEIVER, REQUESTS, REPLIES, SESSION, SESSION_REQUESTS = range(7)
UPGRADE = (
    b"GET /$servicebus/websocket HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\n"
    b"Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Protocol: amqp\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)
_TURNS = 12
"""Enough turns of the event loop for a commit in memory to be answered."""


def _frames(*given):
    return b"".join(frames.encode_frame(0, *frame) for frame in given)


def _attach(handle, role, address, **source):
    if role == p.RECEIVER:
        return (p.Attach(str(handle), handle, role, source=p.Source(address, **source)),)
    return (p.Attach(str(handle), handle, role, target=p.Target(address)),)


def _valued(value, **sections):
    return AmqpMessage(body_kind=Section.VALUE, body=[codec.encode(value)], **sections)


# After this, deliveries 0 and 1 are locked on RECEIVER and SESSION.
OPENING = frames.AMQP_HEADER + _frames(
    (p.Open("peer"),),
    (p.Begin(incoming_window=100),),
    (p.Attach("control", CONTROL, p.SENDER, target=p.Coordinator()),),
    _attach(SENDER, p.SENDER, "out"),
    _attach(RECEIVER, p.RECEIVER, "q"),
    _attach(REQUESTS, p.SENDER, "q/$management"),
    _attach(REPLIES, p.RECEIVER, "q/$management"),
    _attach(SESSION, p.RECEIVER, "s", filter={Symbol("com.microsoft:session-filter"): "a"}),
    _attach(SESSION_REQUESTS, p.SENDER, "s/$management"),
    _attach(7, p.RECEIVER, "s/$management"),
    *(
        (p.Flow(0, 100, 0, 100, handle, 0, credit),)
        for handle, credit in {RECEIVER: 1, SESSION: 1, REPLIES: 50, 7: 50}.items()
    ),
)
# After this, transaction "0" is open. A client learns the id from the answer, so an input that
# declared its own transaction would use it too early.
DECLARING = _frames((p.Transfer(CONTROL, 0, b"t", 0), encode_message(_valued(p.Declare()))))


class Socket(asyncio.Transport):
    def __init__(self, protocol):
        super().__init__()
        self.protocol = protocol
        self.closed = False
        protocol.connection_made(self)

    async def feed(self, data, piece):
        for start in range(0, len(data), piece):
            if not self.closed:
                self.protocol.data_received(data[start : start + piece])
                for _ in range(_TURNS):
                    await asyncio.sleep(0)

    def close(self):
        if not self.closed:
            self.closed = True
            asyncio.get_running_loop().call_soon(self.protocol.connection_lost, None)

    def is_closing(self):
        return self.closed

    def _ignore(self, *_):
        pass

    abort = close
    write = writelines = pause_reading = resume_reading = _ignore


def in_message(data, opcode=0x82):
    """One WebSocket frame. A mask of zeros leaves the bytes open to mutation."""
    if len(data) < 126:
        return struct.pack(">BBI", opcode, 0x80 | len(data), 0) + data
    return struct.pack(">BBHI", opcode, 0xFE, len(data), 0) + data


_WEBSOCKET_OPENING = [UPGRADE, in_message(OPENING), in_message(DECLARING)]


def over_tcp(data):
    return _run([OPENING, DECLARING], data, upgrade=False)


def over_websocket(data):
    """The input is AMQP, cut into valid WebSocket messages."""
    pieces = (in_message(data[start : start + 100]) for start in range(0, len(data), 100))
    return _run(_WEBSOCKET_OPENING, b"".join(pieces), upgrade=True)


def websocket_frames(data):
    """The input is what follows the upgrade, with WebSocket's own framing."""
    return _run(_WEBSOCKET_OPENING, data, upgrade=True)


TARGETS = [over_tcp, over_websocket, websocket_frames]


def _run(opening, data, upgrade):
    """Returns how many transactions were committed."""
    problems = BufferingHandler(1_000)
    problems.setLevel(logging.ERROR)
    loggers = [logging.getLogger(name) for name in ("queue_runtime", "aiohttp.server")]
    for logger in loggers:
        logger.addHandler(problems)
    ids, tickets = itertools.count(), itertools.count()
    try:
        # Ids are random so that nobody can guess them, which the fuzzer has to.
        with mock.patch.multiple(
            transactions, token_bytes=lambda _: b"%d" % next(ids), randbits=lambda _: next(tickets)
        ):
            commits = asyncio.run(_converse(opening, data, upgrade))
    finally:
        for logger in loggers:
            logger.removeHandler(problems)
    assert not problems.buffer, problems.format(problems.buffer[0])
    return commits


class CountingEngine(Engine):
    commits = sent_in_commits = 0

    async def transact(self, transaction, actor=""):
        replies = await super().transact(transaction, actor)
        self.commits += 1
        self.sent_in_commits += sum(
            len(command.new_messages)
            for queue, command in transaction.steps
            if queue == "out" and isinstance(command, Send)
        )
        return replies


def _report(loop, context):
    logging.getLogger("queue_runtime").error(context["message"], exc_info=context.get("exception"))


async def _converse(opening, data, upgrade):
    asyncio.get_running_loop().set_exception_handler(_report)
    clock = ManualClock()
    engine = CountingEngine(MemoryStore(clock), clock=clock)
    await engine.create_queue("out", Settings())
    for name in ("q", "s"):
        await engine.create_queue(name, Settings(sessions=name == "s"))
        await engine.queue(name).run(Send([encode_content(Content(b"", "m", session_id="a"))] * 3))
    frontend = ServiceBusFrontend(
        Context(engine, Access(), clock, Endpoint("h", 1)), ServiceBusSection()
    )
    http = web.Server(frontend.handle, handler_cancellation=True, access_log=None)
    socket = Socket(http() if upgrade else frontend.amqp_protocol())
    for part in opening:
        await socket.feed(part, len(part))
    [served] = frontend.connections
    while served.amqp.unsettled_count < 2:
        await asyncio.sleep(0)
    plain_sends = _watch_plain_sends(served)
    # The length picks between frames that arrive one by one and frames that arrive together.
    await socket.feed(data, 4096 if len(data) % 3 == 0 else 97)
    socket.close()
    async with asyncio.timeout(3):
        while frontend.connections:
            await asyncio.sleep(0)
        await http.shutdown()
    assert engine.buffered_bytes.used == 0
    assert (served.amqp.link_count, served.amqp.unsettled_count) == (0, 0)
    if not plain_sends:
        assert (await engine.queue("out").run(Describe())).total_sent == engine.sent_in_commits
    await engine.close()
    return engine.commits


def _watch_plain_sends(served):
    """Collects the transfers that name no transaction, other than those to the coordinator."""
    seen, on_event = [], served.on_event

    def watching(event):
        outside = hasattr(event, "payload") and not isinstance(event.state, p.TransactionalState)
        if outside and not isinstance(event.link.target, p.Coordinator):
            seen.append(event)
        on_event(event)

    served.on_event = watching
    return seen


def seeds():
    numbers, within = itertools.count(1), p.TransactionalState(b"0")

    def transfer(handle, message, state=within):
        return p.Transfer(handle, next(numbers), b"t", 0, state=state), encode_message(message)

    def control(command):
        return transfer(CONTROL, _valued(command), None)

    def request(handle, operation, body):
        named = {"operation": operation}
        return transfer(handle, _valued(body, application_properties=named))

    def settle(delivery, outcome):
        return (p.Disposition(p.RECEIVER, delivery, state=p.TransactionalState(b"0", outcome)),)

    declare, commit = control(p.Declare()), control(p.Discharge(b"0"))
    send = transfer(SENDER, AmqpMessage(properties=Properties("id"), body=[b"x"]))
    later = AmqpMessage(annotations={annotations.SCHEDULED_FOR: Timestamp(2**41)}, body=[b"x"])
    via = {Symbol("com.microsoft:transfer-destination-address"): "out"}
    conversations = [
        _frames(send, settle(0, p.Accepted()), settle(1, p.Modified(True)), commit),
        _frames(
            *(send, settle(0, p.Rejected(p.Error("c"))), control(p.Discharge(b"0", True))),
            (p.Disposition(p.RECEIVER, 0, 1, state=p.Accepted()),),
            commit,
        ),
        _frames(
            request(
                REQUESTS, "schedule-message", {"messages": [{"message": encode_message(later)}]}
            ),
            request(REQUESTS, "cancel-scheduled-message", {"sequence-numbers": [2**62]}),
            request(
                SESSION_REQUESTS, "set-session-state", {"session-id": "a", "session-state": b"s"}
            ),
            commit,
        ),
        _frames(
            (p.Attach("via", 8, p.SENDER, target=p.Target("q"), properties=via),),
            *(send, declare, (p.Detach(CONTROL, True),), send, (p.Close(),)),
        ),
    ]
    first = conversations[0]
    fragments = (
        in_message(first[:50], 0x02) + in_message(b"ping", 0x89) + in_message(first[50:], 0x80)
    )
    return [
        *((over_tcp, conversation) for conversation in conversations),
        (over_websocket, first),
        (websocket_frames, fragments + in_message(b"\x03\xe8", 0x88)),
    ]
