import pytest

from queue_runtime._model.clock import ManualClock
from tests.support.server import ServerThread
from tests.support.sqs_frontend import KEYS, SqsQueue, sqs_client


@pytest.fixture(scope="session")
def sqs_clock():
    return ManualClock()


@pytest.fixture(scope="session")
def open_server(sqs_clock):
    with ServerThread(clock=sqs_clock) as server:
        yield server


@pytest.fixture(scope="session")
def keyed_server():
    with ServerThread(keys=list(KEYS.values())) as server:
        yield server


@pytest.fixture(scope="session")
def sqs(open_server):
    return sqs_client(open_server.url)


@pytest.fixture
def standard(sqs):
    return SqsQueue.create(sqs)


@pytest.fixture
def fifo(sqs):
    return SqsQueue.create(sqs, fifo=True, ContentBasedDeduplication="true")
