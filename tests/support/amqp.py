"""A bare AMQP client on a blocking socket, for what the SDKs cannot send or are too slow for."""

import base64
import contextlib
import hmac
import itertools
import socket
import time
from urllib.parse import quote

import websocket

from queue_runtime._protocols.amqp import codec
from queue_runtime._protocols.amqp.composite import typed
from queue_runtime._protocols.amqp.message import (
    AmqpMessage,
    Properties,
    Section,
    decode_message,
    encode_message,
)
from queue_runtime._protocols.amqp.types import Symbol
from queue_runtime_broker.frontends.amqp import frames
from queue_runtime_broker.frontends.amqp import performatives as p

PATIENCE = 60
SESSION_FILTER = Symbol("com.microsoft:session-filter")
WINDOW = 2**31 - 1


class Refused(Exception):
    def __init__(self, error):
        super().__init__(f"{error.condition}: {error.description}")


def sas(key, resource="sb://host/", lasts=3600):
    resource, expiry = quote(resource, safe=""), int(time.time() + lasts)
    digest = hmac.digest(key.secret.encode(), f"{resource}\n{expiry}".encode(), "sha256")
    signature = quote(base64.b64encode(digest), safe="")
    return f"SharedAccessSignature sr={resource}&sig={signature}&se={expiry}&skn={key.name}"


def command(value, **sections):
    body = [codec.encode(value)]
    return encode_message(AmqpMessage(body_kind=Section.VALUE, body=body, **sections))


def message(body=b"x", **fields):
    return encode_message(AmqpMessage(properties=Properties(**fields), body=[body]))


class WebSocketStream:
    """A WebSocket with the methods of a socket. It writes messages of at most `piece` bytes."""

    def __init__(self, over, path="/$servicebus/websocket", subprotocol="AMQPWSB10", piece=2**20):
        self.websocket = websocket.create_connection(
            f"ws://127.0.0.1{path}", PATIENCE, socket=over, subprotocols=[subprotocol]
        )
        self.close = over.close
        self._piece = piece

    def sendall(self, data):
        for start in range(0, len(data), self._piece):
            self.websocket.send_binary(data[start : start + self._piece])

    def recv(self, size):
        return self.websocket.recv() or b""


class RawClient:
    """One connection with one session. A link is known by its handle."""

    def __init__(self, port, *, greet=True, tls=None, websocket=None):
        self.socket = socket.create_connection(("127.0.0.1", port), PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_hostname="localhost")
        if websocket is not None:
            self.socket = WebSocketStream(self.socket, **websocket)
        self.reader = frames.FrameReader(2**20)
        self.unread = []
        self._send = self.socket.sendall
        self._handles, self._deliveries = itertools.count(), itertools.count()
        self._received = {}
        self._nodes = {}
        if greet:
            self.greet()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close()

    def greet(self):
        self.socket.sendall(frames.AMQP_HEADER)
        self.write(p.Open("test"))
        self.write(p.Begin(incoming_window=WINDOW))
        assert self.read_header() == frames.AMQP_HEADER
        self.expect(p.Open)
        self.expect(p.Begin)

    def write(self, performative, payload=b"", kind=frames.AMQP_FRAME):
        self._send(frames.encode_frame(0, performative, payload, kind))

    @contextlib.contextmanager
    def at_once(self):
        """What is written inside goes out in one piece."""
        pieces = []
        self._send = pieces.append
        yield
        self._send = self.socket.sendall
        self._send(b"".join(pieces))

    def read_header(self):
        return self._read(self.reader.protocol_header)

    def _read(self, take):
        while (found := take()) is None:
            if not (data := self.socket.recv(2**16)):
                raise EOFError
            self.reader.feed(data)
        return found

    def frame(self, kind, channel=None, **fields):
        """The first frame of that kind with those fields. Others are kept for later."""
        for index in itertools.count():
            if index == len(self.unread):
                self.unread.append(self._read(self.reader.frame))
            if channel not in (None, self.unread[index].channel):
                continue
            found = self.unread[index].performative
            if isinstance(found, kind) and all(getattr(found, k) == v for k, v in fields.items()):
                return self.unread.pop(index)

    def expect(self, kind, **fields):
        return self.frame(kind, **fields).performative

    def close(self):
        self.write(p.Close())
        self.expect(p.Close)
        self.socket.close()

    def closing_error(self):
        error = self.expect(p.Close).error
        with contextlib.suppress(ConnectionResetError):
            assert self.socket.recv(1) == b""
        return error

    def request_link(self, role, **fields):
        handle = next(self._handles)
        self.write(p.Attach(f"link-{handle}", handle, role, **fields))
        self._received[handle] = 0
        return handle

    def attached(self, handle):
        reply = self.expect(p.Attach, handle=handle)
        if reply.source is None and reply.target is None:
            raise Refused(self.expect(p.Detach, handle=handle).error)
        return reply

    def sender(self, address, **fields):
        target = p.Target(address) if isinstance(address, str) else address
        handle = self.request_link(p.SENDER, target=target, initial_delivery_count=0, **fields)
        self.attached(handle)
        self.expect(p.Flow, handle=handle)
        return handle

    def receiver(self, address, *, session=..., delete=False, wait=True, **fields):
        source = p.Source(address, filter=None if session is ... else {SESSION_FILTER: session})
        handle = self.request_link(p.RECEIVER, snd_settle_mode=int(delete), source=source, **fields)
        if wait:
            self.attached(handle)
        return handle

    def detach(self, handle):
        self.write(p.Detach(handle, True))
        self.expect(p.Detach, handle=handle)

    def transfer(self, handle, payload, message_format=0, state=None):
        delivery, room = next(self._deliveries), 200_000
        for start in range(0, len(payload) or 1, room):
            more = start + room < len(payload)
            transfer = p.Transfer(handle, delivery, b"t", message_format, more=more, state=state)
            self.write(transfer, payload[start : start + room])
        return delivery

    def outcome(self, delivery, role=p.RECEIVER):
        outcome = typed(self.expect(p.Disposition, role=role, first=delivery).state)
        if isinstance(outcome, p.Rejected) and outcome.error:
            raise Refused(outcome.error)
        return outcome

    def send(self, handle, payload, message_format=0):
        assert self.outcome(self.transfer(handle, payload, message_format)) == p.Accepted()

    def grant(self, handle, credit, drain=False):
        self.write(
            p.Flow(0, WINDOW, 0, WINDOW, handle, self._received[handle], credit, None, drain)
        )

    def take(self, handle):
        """The next delivery: its last transfer, and the message."""
        parts = [self.frame(p.Transfer, handle=handle)]
        while parts[-1].performative.more:
            parts.append(self.frame(p.Transfer, handle=handle))
        self._received[handle] += 1
        return parts[-1].performative, decode_message(b"".join(part.payload for part in parts))

    def drain(self, handle, credit=100):
        """All that can be received now."""
        self.grant(handle, credit, drain=True)
        count, taken = self.expect(p.Flow, handle=handle, drain=True).delivery_count, []
        while any(
            isinstance(frame.performative, p.Transfer) and frame.performative.handle == handle
            for frame in self.unread
        ):
            taken.append(self.take(handle))
        self._received[handle] = count
        return taken

    def settle(self, transfer, outcome):
        self.write(p.Disposition(p.RECEIVER, transfer.delivery_id, state=outcome))
        return self.outcome(transfer.delivery_id, p.SENDER)

    def declare(self, coordinator):
        """The state that puts a transfer in a new transaction."""
        declared = self.outcome(self.transfer(coordinator, command(p.Declare())))
        return p.TransactionalState(declared.txn_id)

    def discharge(self, coordinator, state, fail=False):
        self.send(coordinator, command(p.Discharge(state.txn_id, fail)))

    def call(self, address, properties, body, state=None):
        """A request's reply: its application properties and its value."""
        if address not in self._nodes:
            self._nodes[address] = self.sender(address), self.receiver(address)
        requests, replies = self._nodes[address]
        request = AmqpMessage(
            properties=Properties(7),
            application_properties=properties,
            body_kind=Section.VALUE,
            body=[codec.encode(body)],
        )
        self.grant(replies, 1)
        self.outcome(self.transfer(requests, encode_message(request), state=state))
        reply = self.take(replies)[1]
        assert reply.properties.correlation_id == 7
        return reply.application_properties, codec.decode(reply.body[0])[0]

    def put_token(self, token, audience="sb://host/"):
        request = {"operation": "put-token", "name": audience}
        return self.call("$cbs", request, token)[0]["status-code"]

    def manage(self, queue, operation, state=None, **arguments):
        body = {name.replace("_", "-"): value for name, value in arguments.items()}
        request = {"operation": f"com.microsoft:{operation}"}
        status, value = self.call(f"{queue}/$management", request, body, state)
        if status["statusCode"] >= 400:
            raise Refused(p.Error(status["errorCondition"], status["statusDescription"]))
        return value
