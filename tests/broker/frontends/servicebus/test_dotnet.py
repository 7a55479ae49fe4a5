"""The frames that .NET's Azure.Messaging.ServiceBus sends, alone and under MassTransit and
NServiceBus. They were worked out from the source of those, and none of them was run."""

import itertools
from dataclasses import dataclass, replace
from uuid import UUID, uuid4

import pytest

from queue_runtime._protocols.amqp import annotations as keys
from queue_runtime._protocols.amqp import codec
from queue_runtime._protocols.amqp.composite import typed
from queue_runtime._protocols.amqp.message import (
    AmqpMessage,
    Header,
    Properties,
    decode_message,
    encode_message,
)
from queue_runtime._protocols.amqp.types import Array, Int, Symbol, Timestamp, UInt, ULong
from queue_runtime_broker.frontends.amqp import frames
from queue_runtime_broker.frontends.amqp import performatives as p
from tests.support.amqp import SESSION_FILTER, RawClient, command, sas
from tests.support.servicebus_frontend import ADMIN, admin_of, new_queue, summary, unique

ANY_NUMBER = 2**32 - 1
TIMEOUT = {Symbol("com.microsoft:timeout"): UInt(59_000)}
SETTLE_ON_SEND = {"snd_settle_mode": p.SEND_SETTLED}
SETTLE_ON_DISPOSE = {"snd_settle_mode": p.SEND_UNSETTLED, "rcv_settle_mode": 1}
TRANSPORTS = {
    "tcp": None,
    "websocket": {"path": "/$servicebus/websocket/", "subprotocol": "amqp"},
}


@dataclass
class Link:
    channel: int
    handle: int
    reply: p.Attach
    received: int = 0


class DotNet:
    """A ServiceBusClient. It gives each link a session, unless transactions may span entities."""

    def __init__(self, server, transport="tcp", cross_entity=False):
        self.raw = raw = RawClient(server.port, greet=False, websocket=TRANSPORTS[transport])
        self._cross_entity, self._shared, self._control = cross_entity, None, None
        self._channels, self._requests = itertools.count(), itertools.count(1)
        self._handles, self._deliveries, self._nodes = {}, {}, {}
        raw.socket.sendall(frames.SASL_HEADER)
        assert raw.read_header() == frames.SASL_HEADER
        assert "MSSBCBS" in raw.expect(p.SaslMechanisms).mechanisms.items
        raw.write(p.SaslInit("MSSBCBS"), kind=frames.SASL_FRAME)
        assert raw.expect(p.SaslOutcome).code == p.SASL_OK
        raw.socket.sendall(frames.AMQP_HEADER)
        assert raw.read_header() == frames.AMQP_HEADER
        product = {Symbol("product"): "azsdk-net-Messaging.ServiceBus"}
        raw.write(p.Open(uuid4().hex, "localhost", 65_536, 8_191, 60_000, properties=product))
        raw.expect(p.Open)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.raw.socket.close()

    def write(self, channel, performative, payload=b""):
        self.raw.socket.sendall(frames.encode_frame(channel, performative, payload))

    def read(self, channel, kind, **fields):
        return self.raw.frame(kind, channel, **fields)

    def _begin(self):
        channel = next(self._channels)
        self._handles[channel], self._deliveries[channel] = itertools.count(), itertools.count()
        self.write(channel, p.Begin(None, 1, ANY_NUMBER, 5_000, 262_143, properties={}))
        self.raw.expect(p.Begin, remote_channel=channel)
        return channel

    def _session(self):
        if not self._cross_entity:
            return self._begin()
        if self._shared is None:
            self._shared = self._begin()
            self._coordinator(self._shared)  # It is never used, and tells Azure of the mode.
        return self._shared

    def _attach(self, channel, role, source, target, **fields):
        handle = next(self._handles[channel])
        count = 0 if role == p.SENDER else None
        request = p.Attach(uuid4().hex, handle, role, source=source, target=target, **fields)
        self.write(channel, replace(request, initial_delivery_count=count))
        reply = self.read(channel, p.Attach, name=request.name).performative
        assert reply.source is not None and reply.target is not None
        if role == p.SENDER:
            assert self.read(channel, p.Flow, handle=handle).performative.link_credit
        return Link(channel, handle, reply)

    def _coordinator(self, channel):
        source = p.Source(uuid4().hex, distribution_mode=Symbol("move"))
        link = self._attach(channel, p.SENDER, source, p.Coordinator())
        assert isinstance(typed(link.reply.target), p.Coordinator)
        return link

    def _transfer(self, link, payload, state=None, message_format=0, settled=False):
        delivery = next(self._deliveries[link.channel])
        tag = b"" if settled else delivery.to_bytes(4, "little")
        transfer = p.Transfer(link.handle, delivery, tag, message_format, settled, state=state)
        self.write(link.channel, replace(transfer, batchable=True), payload)
        if not settled:
            answer = self.read(link.channel, p.Disposition, role=p.RECEIVER, first=delivery)
            assert answer.performative.settled
            return outcome_in(answer.performative, state)

    def grant(self, link, credit, drain=False):
        flow = p.Flow(0, ANY_NUMBER, 1, 5_000, link.handle, link.received, credit, 0, drain)
        self.write(link.channel, flow)

    def take(self, link):
        frame = self.read(link.channel, p.Transfer, handle=link.handle)
        link.received += 1
        return frame.performative, decode_message(frame.payload)

    def _call(self, address, properties, body, state=None):
        if address not in self._nodes:
            channel, reply_to = self._begin() if address == "$cbs" else self._session(), uuid4().hex
            requests = self._attach(
                channel, p.SENDER, p.Source(), p.Target(address), **SETTLE_ON_SEND
            )
            replies = self._attach(
                channel, p.RECEIVER, p.Source(address), p.Target(reply_to), **SETTLE_ON_SEND
            )
            self.grant(replies, 50)
            self._nodes[address] = requests, replies, reply_to
        requests, replies, reply_to = self._nodes[address]
        fields = Properties(ULong(next(self._requests)), reply_to=reply_to)
        request = command(body, properties=fields, application_properties=properties)
        self._transfer(requests, request, state, settled=True)
        reply = self.take(replies)[1]
        assert codec.encode(reply.properties.correlation_id) == codec.encode(fields.message_id)
        return reply.application_properties, codec.decode(reply.body[0])[0]

    def _authorize(self, path):
        request = {"operation": "put-token", "type": "servicebus.windows.net:sastoken"}
        request |= {"name": f"amqp://localhost/{path}", "expiration": Timestamp(2**41)}
        status = self._call("$cbs", request, sas(ADMIN, "amqp://localhost"))[0]["status-code"]
        assert (type(status), status) == (Int, 202)

    def manage(self, entity, operation, body, state=None):
        if (address := f"{entity}/$management") not in self._nodes:
            self._authorize(address)
        request = {"operation": f"com.microsoft:{operation}"}
        request["com.microsoft:server-timeout"] = UInt(60_000)
        status, value = self._call(address, request, body, state)
        assert (type(status["statusCode"]), status["statusCode"]) == (Int, 200), status
        return value

    def sender(self, entity):
        self._authorize(entity)
        source, target = p.Source(uuid4().hex), p.Target(f"/{entity}")
        link = self._attach(self._session(), p.SENDER, source, target, properties=TIMEOUT)
        assert link.reply.max_message_size  # CreateMessageBatchAsync sizes a batch by it.
        return link

    def receiver(self, entity, filters=None):
        self._authorize(entity)
        source, target = p.Source(f"/{entity}", filter=filters or {}), p.Target(uuid4().hex)
        return self._attach(
            self._session(),
            p.RECEIVER,
            source,
            target,
            properties=filters and TIMEOUT,
            **SETTLE_ON_DISPOSE,
        )

    def send(self, link, *messages, state=None):
        payload, message_format = messages[0], 0
        if len(messages) > 1:
            payload, message_format = encode_message(AmqpMessage(body=[*messages])), 0x80013700
        assert self._transfer(link, payload, state, message_format) == p.Accepted()

    def settle(self, link, transfer, outcome, state=None):
        """Returns whether the broker settled the delivery, after which the library forgets it."""
        given = replace(state, outcome=outcome) if state else outcome
        self.write(
            link.channel, p.Disposition(p.RECEIVER, transfer.delivery_id, None, False, given, True)
        )
        answer = self.read(link.channel, p.Disposition, role=p.SENDER, first=transfer.delivery_id)
        confirmed = outcome_in(answer.performative, state)
        assert type(confirmed) is type(outcome) and not getattr(confirmed, "error", None)
        return answer.performative.settled

    def declare(self):
        self._control = self._control or self._coordinator(self._session())
        return p.TransactionalState(self._transfer(self._control, command(p.Declare())).txn_id)

    def discharge(self, state, fail=False):
        assert (
            self._transfer(self._control, command(p.Discharge(state.txn_id, fail))) == p.Accepted()
        )


def outcome_in(disposition, state):
    answer = typed(disposition.state)
    return typed(answer.outcome) if state else answer


def message(body, annotations=None, properties=None, **fields):
    given = Properties(uuid4().hex, content_type=Symbol("application/json"), **fields)
    return encode_message(AmqpMessage(Header(), None, annotations, given, properties, body=[body]))


def later(server):
    return {keys.SCHEDULED_FOR: Timestamp(server.context.engine.now() + 3_600_000)}


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_processor_receives_renews_and_completes(keyed, transport):
    queue = new_queue(keyed)
    with DotNet(keyed, transport) as bus:
        bus.send(bus.sender(queue), message(b"1"), message(b"2"))
        receiver = bus.receiver(queue)
        for body in (b"1", b"2"):
            bus.grant(receiver, 1)
            transfer, received = bus.take(receiver)
            assert (received.body, received.header.delivery_count) == ([body], 0)
            tokens = Array(UUID, [UUID(bytes_le=transfer.delivery_tag)])
            [until] = bus.manage(queue, "renew-lock", {"lock-tokens": tokens})["expirations"].items
            assert until >= received.annotations[keys.LOCKED_UNTIL]
            assert bus.settle(receiver, transfer, p.Accepted())
    assert summary(keyed, queue).total_completed == 2


def test_a_transaction_scope_declares_before_any_token_is_put(keyed):
    queue = new_queue(keyed)
    with DotNet(keyed) as bus:
        state = bus.declare()
        bus.send(bus.sender(queue), message(b"now"), state=state)
        entry = {"message": message(b"later", later(keyed)), "message-id": "id"}
        reply = bus.manage(queue, "schedule-message", {"messages": [entry]}, state)
        assert summary(keyed, queue).total_sent == 0
        bus.discharge(state)
        bus.manage(queue, "cancel-scheduled-message", reply)
    after = summary(keyed, queue)
    assert (after.total_sent, after.active, after.scheduled) == (2, 1, 0)


def test_a_session_receiver_can_settle_again_after_a_rollback(keyed):
    queue = new_queue(keyed, sessions=True)
    with DotNet(keyed) as bus:
        bus.send(bus.sender(queue), message(b"1", group_id="s"))
        receiver = bus.receiver(queue, {SESSION_FILTER: None})
        assert receiver.reply.source.filter[SESSION_FILTER] == "s"
        assert type(receiver.reply.properties["com.microsoft:locked-until-utc"]) is int
        bus.grant(receiver, 5)
        transfer, _ = bus.take(receiver)
        bus.grant(receiver, 4, drain=True)
        bus.read(receiver.channel, p.Flow, drain=True, link_credit=0)
        state = bus.declare()
        # A session receiver reports a lost lock for a delivery that its library has forgotten.
        assert not bus.settle(receiver, transfer, p.Accepted(), state)
        bus.discharge(state, fail=True)
        assert summary(keyed, queue).locked == 1
        assert bus.settle(receiver, transfer, p.Accepted())
    assert summary(keyed, queue).total_completed == 1


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_nservicebus_sends_atomically_with_its_receive(keyed, transport):
    endpoint, other, topic = new_queue(keyed), new_queue(keyed), unique("bundle")
    with admin_of(keyed) as admin:
        admin.create_topic(topic)
        admin.create_subscription(topic, "billing")
    with DotNet(keyed) as outside:
        outside.send(outside.sender(endpoint), message(b"order"))
    via = {Symbol("x-opt-via-partition-key"): "key"}
    headers = {"NServiceBus.EnclosedMessageTypes": "Shop.OrderBilled"}
    with DotNet(keyed, transport, cross_entity=True) as bus:
        receiver = bus.receiver(endpoint)
        bus.grant(receiver, 10)
        commands, events = bus.sender(other), bus.sender(topic)
        for handler_fails in (True, False):
            transfer, received = bus.take(receiver)
            assert received.header.delivery_count == (0 if handler_fails else 1)
            state = bus.declare()
            bus.send(
                commands, message(b"bill", via), message(b"remind", via | later(keyed)), state=state
            )
            bus.send(events, message(b"billed", via, headers), state=state)
            if handler_fails:
                bus.discharge(state, fail=True)
                bus.settle(receiver, transfer, p.Modified())
            else:
                bus.settle(receiver, transfer, p.Accepted(), state)
                bus.discharge(state)
    assert summary(keyed, endpoint).total_completed == 1
    assert (summary(keyed, other).active, summary(keyed, other).scheduled) == (1, 1)
    assert summary(keyed, f"{topic}/subscriptions/billing").active == 1


def test_masstransit_abandons_and_dead_letters_with_its_headers(keyed):
    queue, topic = new_queue(keyed), unique("Shop.Contracts/OrderPlaced")
    with admin_of(keyed) as admin:
        admin.create_topic(topic)
        admin.create_subscription(topic, queue, forward_to=queue)
    fault = {Symbol("MT-Reason"): "fault", Symbol("MT-Fault-StackTrace"): "at Shop\r\n" * 500}
    dead_letter = p.Error("com.microsoft:dead-letter", None, {Symbol("MT-Reason"): "dead-letter"})
    with DotNet(keyed) as bus:
        bus.send(bus.sender(topic), message(b"{}"))
        receiver = bus.receiver(queue)
        bus.grant(receiver, 16)
        bus.settle(receiver, bus.take(receiver)[0], p.Modified(message_annotations=fault))
        transfer, again = bus.take(receiver)
        assert (again.application_properties, again.header.delivery_count) == (fault, 1)
        bus.settle(receiver, transfer, p.Rejected(dead_letter))
        dead = bus.receiver(f"{queue}/$DeadLetterQueue")
        bus.grant(dead, 1)
        assert bus.take(dead)[1].application_properties["MT-Reason"] == "dead-letter"
