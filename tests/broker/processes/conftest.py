from contextlib import AsyncExitStack
from dataclasses import dataclass
from unittest.mock import patch

import pytest

from queue_runtime._client.client import Client
from queue_runtime._client.connect import open_client
from queue_runtime_broker import embedded
from queue_runtime_broker.engine.engine import Engine, EngineOptions
from queue_runtime_broker.engine.persistence.verify import verify_store
from tests.support.proxy import Proxy


@dataclass
class Node:
    """What one broker process has. Its client does not retry, so it hides nothing."""

    client: Client
    engine: Engine

    @property
    def orders(self):
        return self.client.queue("orders")

    @property
    def store(self):
        return self.engine.store

    @property
    def stream(self):
        return self.engine._runtime.streams["orders"]

    async def bodies(self):
        return [message.text for message in await self.orders.peek(max_messages=1000)]

    async def prune(self):
        """Leave only the log's last row. The node must have been made with no history."""
        await self.orders.stats()
        replica = self.stream.replica
        for _ in range(2):  # The first may find a snapshot of an earlier row under way.
            await self.engine.maintain()
        (row,) = await self.store.read_log(replica.stream_id, 1, 1)
        assert row.head == replica.head

    async def faults(self):
        return [fault async for report in verify_store(self.store) for fault in report.faults]


@pytest.fixture
async def node():
    """Starts nodes. Unless they are `notified`, they learn of others only by asking."""

    async def start(url, *, clock=None, notified=False, **options):
        engines = []

        def make_engine(store, clock):
            if not notified:
                store.watch = lambda changed: None
            engines.append(Engine(store, EngineOptions(**{"poll_seconds": 3600, **options}), clock))
            return engines[0]

        with patch.object(embedded, "Engine", make_engine):
            client = await open_client(url, clock=clock, retry=False, circuit_breaker=False)
        stack.push_async_callback(client.close)
        return Node(client, engines[0])

    async with AsyncExitStack() as stack:
        yield start


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/queues.db"


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
async def proxy(postgres_server):
    async with Proxy(postgres_server.port) as proxy:
        yield proxy
