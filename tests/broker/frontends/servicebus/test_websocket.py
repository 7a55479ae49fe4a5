"""AMQP over WebSockets, on the port that serves everything else."""

import gc
import logging

import pytest
import websocket
from azure.servicebus import ServiceBusClient, ServiceBusMessage, TransportType, aio

from queue_runtime_broker.core.commands import Send
from queue_runtime_broker.engine.content import Content, encode_content
from queue_runtime_broker.frontends.amqp import performatives as p
from tests.support.amqp import RawClient, Refused, message
from tests.support.server import ServerThread
from tests.support.servicebus_frontend import (
    ADMIN,
    connection_string,
    eventually,
    new_queue,
    receive,
    run_node,
    summary,
)

BODY = b"ab" * 100_000


@pytest.fixture
def upgraded(caplog):
    """Fails the test unless its client came through the WebSocket's path."""
    caplog.set_level(logging.DEBUG, "queue_runtime.requests")
    yield
    assert "amqp upgrade websocket: ok" in [line.message for line in caplog.get_records("call")]


def options(server):
    return {
        "transport_type": TransportType.AmqpOverWebsocket,
        "custom_endpoint_address": f"sb://localhost:{server.port}",
        "retry_total": 0,
    }


def test_the_python_sdk(keyed, upgraded):
    queue = new_queue(keyed)
    with ServiceBusClient.from_connection_string(connection_string(keyed), **options(keyed)) as bus:
        bus.get_queue_sender(queue).send_messages(ServiceBusMessage(BODY))
        receiver = bus.get_queue_receiver(queue)
        [received] = receive(receiver, 1)
        assert b"".join(received.body) == BODY
        receiver.complete_message(received)
    assert summary(keyed, queue).total_completed == 1


async def test_the_python_aio_sdk(keyed, upgraded):
    queue, address = new_queue(keyed), connection_string(keyed)
    async with aio.ServiceBusClient.from_connection_string(address, **options(keyed)) as bus:
        async with bus.get_queue_sender(queue) as sender:
            await sender.send_messages(ServiceBusMessage(BODY))
        async with bus.get_queue_receiver(queue) as receiver:
            [received] = await receiver.receive_messages(max_wait_time=60)
            assert b"".join(received.body) == BODY
            await receiver.complete_message(received)
    # The SDK never closes its WebSockets, so have them collected while their loop still runs.
    del bus, sender, receiver, received
    gc.collect()
    assert summary(keyed, queue).total_completed == 1


def test_the_javascript_sdk(keyed, upgraded, monkeypatch):
    monkeypatch.setenv("NODE_OPTIONS", "--experimental-websocket")
    queue = new_queue(keyed)
    run_node("servicebus_websocket.mjs", keyed, key=ADMIN, input=queue)
    assert summary(keyed, queue).total_completed == 1


def test_messages_need_not_end_where_frames_do(server):
    with RawClient(server.port, websocket={"piece": 5}) as raw:
        queue = new_queue(server)
        raw.send(raw.sender(queue), message(b"in pieces"))
        [(_, received)] = raw.drain(raw.receiver(queue))
        assert received.body == [b"in pieces"]


def test_a_token_is_needed_as_on_tcp(keyed):
    with RawClient(keyed.port, websocket={}) as raw, pytest.raises(Refused, match="unauthorized"):
        raw.sender(new_queue(keyed))


def test_another_sites_page_is_refused(server):
    url = f"ws://127.0.0.1:{server.port}/$servicebus/websocket"
    with pytest.raises(websocket.WebSocketBadStatusException, match="403"):
        websocket.create_connection(url, origin="https://elsewhere.test", http_no_proxy=["*"])


def test_a_text_message_ends_the_connection_and_frees_its_session(server, raw):
    queue = new_queue(server, sessions=True)
    raw.send(raw.sender(queue), message(group_id="s"))
    with RawClient(server.port, websocket={}) as other:
        other.receiver(queue, session="s")
        other.socket.websocket.send("text")
        assert other.socket.recv(1) == b""
    assert len(raw.drain(raw.receiver(queue, session=None))) == 1


def test_a_consumer_that_stops_reading_is_handed_no_more_until_it_reads(server, raw):
    queue, count = new_queue(server), 150
    batch = [encode_content(Content(BODY, str(number))) for number in range(count)]
    server.run(server.context.engine.queue(queue).run(Send(batch)))
    with RawClient(server.port, websocket={}) as slow:
        receiver = slow.receiver(queue)
        slow.grant(receiver, count)
        connections = server.server.frontends["servicebus"].connections
        eventually(lambda: any(not each.writable for each in list(connections)))
        for _ in range(50):
            raw.manage(queue, "peek-message", message_count=1, from_sequence_number=count + 1)
        assert 0 < summary(server, queue).locked < count
        ids = [slow.take(receiver)[1].properties.message_id for _ in range(count)]
        assert ids == [str(number) for number in range(count)]


def test_a_shutdown_tells_the_client():
    with ServerThread() as server, RawClient(server.port, websocket={}) as raw:
        server.stop()
        assert raw.expect(p.Close).error.condition == "amqp:connection:forced"
