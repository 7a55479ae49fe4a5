import pytest

from queue_runtime._model.clock import ManualClock
from tests.support.server import ServerThread
from tests.support.sns_frontend import SnsTopic, sns_client
from tests.support.sqs_frontend import KEYS, sqs_client


@pytest.fixture(scope="session")
def sns_clock():
    return ManualClock()


@pytest.fixture(scope="session")
def server(sns_clock):
    with ServerThread(clock=sns_clock) as server:
        yield server


@pytest.fixture(scope="session")
def keyed_server():
    with ServerThread(keys=list(KEYS.values())) as server:
        yield server


@pytest.fixture(scope="session")
def sns(server):
    return sns_client(server.url)


@pytest.fixture(scope="session")
def sqs(server):
    return sqs_client(server.url)


@pytest.fixture
def topic(sns, sqs):
    return SnsTopic.create(sns, sqs)


@pytest.fixture
def fifo_topic(sns, sqs):
    return SnsTopic.create(sns, sqs, fifo=True, ContentBasedDeduplication="true")
