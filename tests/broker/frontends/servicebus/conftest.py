import socket

import pytest

from queue_runtime._model.clock import ManualClock
from tests.support.amqp import RawClient
from tests.support.server import ServerThread
from tests.support.servicebus_frontend import HOST_NAME, KEYS


@pytest.fixture(scope="session")
def keyed():
    """On the real clock, against which the SDKs check their locks."""
    with ServerThread(keys=KEYS, config={"host_names": [HOST_NAME]}) as server:
        yield server


@pytest.fixture(scope="session")
def keyless():
    with ServerThread() as server:
        yield server


@pytest.fixture(scope="module")
def server():
    with ServerThread(clock=ManualClock()) as server:
        yield server


@pytest.fixture
def raw(server):
    with RawClient(server.port) as client:
        yield client


@pytest.fixture
def host_name(monkeypatch):
    resolve = socket.getaddrinfo

    def to_loopback(host, *arguments, **options):
        return resolve("127.0.0.1" if host == HOST_NAME else host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", to_loopback)
    return HOST_NAME
