from datetime import UTC, datetime

import pytest

import queue_runtime as qr
from queue_runtime._client.client import connection_of
from queue_runtime._client.connect import open_client
from queue_runtime._model.clock import ManualClock
from tests.support.native import unique


class Broker:
    """An embedded broker on a clock that stands still."""

    def __init__(self, client, clock):
        self.client, self.clock = client, clock
        self.provider = connection_of(client).retrying.inner
        self.engine = self.provider.engine

    def advance(self, seconds=1):
        """Advance the clock, and return the new time."""
        self.clock.advance(seconds)
        return datetime.fromtimestamp(self.clock.now(), UTC)

    async def queue(self, **settings):
        name = unique()
        await self.client.create_queue(qr.QueueDefinition(name, **settings))
        return self.client.queue(name)

    async def prune(self, queue):
        """Age everything so far beyond the history limit, and prune it."""
        self.advance(4 * 3600)
        await queue.send(qr.Message("marker", session_id="marker"))
        stream = (await self.engine.find_queue(queue.name)).stream
        await self.engine._retention.snapshot(self.engine._runtime.loaded(stream).replica)
        self.advance(25 * 3600)
        await self.engine.maintain()
        assert (await self.engine.store.read_log(stream, 0, 1))[0].position > 1


async def _open_broker(url):
    clock = ManualClock()
    client = await open_client(url, clock=clock, retry=False, circuit_breaker=False)
    return Broker(client, clock)


@pytest.fixture
async def broker():
    made = await _open_broker("memory://")
    yield made
    await made.client.close()


@pytest.fixture(params=["memory", "sqlite", "postgresql"])
def database(request, tmp_path):
    if request.param == "postgresql":
        return request.getfixturevalue("postgres_url")
    return f"sqlite:///{tmp_path}/q.db" if request.param == "sqlite" else "memory://"


@pytest.fixture
async def broker_on_each_store(database):
    made = await _open_broker(database)
    yield made
    await made.client.close()
