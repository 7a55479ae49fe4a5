"""Standing where LocalStack, ElasticMQ or the Service Bus emulator stood."""

import socket
from contextlib import closing
from http.client import HTTPConnection

import pytest

from queue_runtime_broker.server.config import load_config
from tests.support.cli import refusal
from tests.support.native import ADMIN, call
from tests.support.postgres import free_port
from tests.support.server import ServerThread


@pytest.fixture(scope="module")
def server():
    config = {"extra_ports": [free_port()], "queues": {"health": {}}}
    with ServerThread(keys=[ADMIN], config=config) as server:
        yield server


def get_from_extra_port(server, path):
    with closing(HTTPConnection("127.0.0.1", *server.settings.extra_ports)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("/health", '"status": "healthy"'),
        ("/_localstack/health", '"sqs": "running"'),
        ("/_localstack/init", '"READY": true'),
        ("/_localstack/init/ready", '"completed": true'),
    ],
)
def test_the_old_tools_health_paths_answer_without_a_key(server, path, text):
    status, body = get_from_extra_port(server, path)
    assert status == 200
    assert text in body


def test_they_fail_when_the_server_is_not_ready():
    with ServerThread() as server:
        server.context.stopping.set()
        assert call(server, "GET", "/_localstack/health").status == 503


def test_a_call_to_a_queue_named_health_is_no_probe(server):
    assert get_from_extra_port(server, "/health?Action=ReceiveMessage")[0] == 403


def test_a_further_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as held:
        port = held.getsockname()[1]
        line = refusal("serve", "--data-dir", tmp_path, "--port", 0, "--port", port)
    assert f"port {port} on 127.0.0.1 is already in use" in line


def test_extra_ports_can_come_from_a_variable():
    assert load_config(None, {"QUEUE_RUNTIME_EXTRA_PORTS": "4566,9324"}).extra_ports == [4566, 9324]
