"""Halted sessions, as the clouds' SDKs and an operator meet them."""

import json
from urllib.request import urlopen

import pytest
from azure.servicebus import ServiceBusClient, ServiceBusMessage

from tests.support.cli import qrt
from tests.support.server import ServerThread
from tests.support.servicebus_frontend import connection_string
from tests.support.sqs_frontend import SqsQueue, refused, sqs_client


@pytest.fixture(scope="module")
def server():
    with ServerThread() as server:
        yield server


def get(server, path):
    with urlopen(server.url + path) as response:
        return response.read().decode()


def test_a_fifo_group_stops_at_a_dead_letter(server):
    sqs, url = sqs_client(server.url), ("--url", server.url)
    fifo = SqsQueue.create(sqs, fifo=True, ContentBasedDeduplication="true")
    qrt("queue", "update", fifo.name, "--halt-sessions", "--max-delivery-count", "1", *url)
    with refused("InvalidParameterValue", "halt_sessions"):
        fifo.redrive_to(SqsQueue.create(sqs, fifo=True))
    for body in ("paid", "shipped"):
        fifo.send(body, "order")
    fifo.hide(fifo.receive(1)[0], 0)
    assert fifo.bodies() == []

    listed = json.loads(get(server, f"/v1/queues/{fifo.name}/sessions?halted=true"))
    assert listed == {"session_ids": ["order"]}
    assert f'queue_halted_sessions{{queue="{fifo.name}"}} 1' in get(server, "/metrics")
    assert qrt("queue", "show", fifo.name, *url).text.split()[-2:] == ["halted_sessions", "1"]
    assert "halts its session" in qrt("history", fifo.name, "--session", "order", *url).text
    qrt("dlq", "redrive", fifo.name, *url)
    assert fifo.bodies() == ["paid", "shipped"]


def test_a_service_bus_session_stops_at_a_dead_letter(server):
    qrt("queue", "create", "orders", "--sessions", "--halt-sessions", "--url", server.url)
    with ServiceBusClient.from_connection_string(connection_string(server)) as client:
        messages = [ServiceBusMessage(body, session_id="order") for body in ("paid", "shipped")]
        client.get_queue_sender("orders").send_messages(messages)
        with client.get_queue_receiver("orders", session_id="order") as receiver:
            receiver.dead_letter_message(receiver.receive_messages(1, 60)[0], "Declined")
            assert receiver.receive_messages(1, 0.2) == []
            qrt("dlq", "redrive", "orders", "--url", server.url)
            again = [receiver.receive_messages(1, 60)[0] for _ in messages]
    assert list(map(str, again)) == ["paid", "shipped"]
