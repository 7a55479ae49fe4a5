import asyncio
import contextlib
from types import SimpleNamespace

import pytest
from azure.servicebus import ServiceBusClient

import queue_runtime as qr
from queue_runtime._client.client import connection_of
from queue_runtime._client.connect import open_client
from queue_runtime._model.clock import ManualClock
from tests.support.proxy import Proxy
from tests.support.server import ServerThread
from tests.support.servicebus_frontend import ADMIN, KEYS, connection_string, summary, unique

QUICK_RETRIES = qr.RetryPolicy(max_attempts=50, initial_delay=0.001, max_delay=0.01)


@pytest.fixture(scope="package")
def server():
    with ServerThread(clock=ManualClock(), keys=KEYS) as server:
        yield server


class Bus:
    """A namespace on the broker's front end, whose time moves only when told to."""

    def __init__(self, server, stack):
        self.server = server
        self.clock = server.clock
        self._stack = stack

    async def connect(self, key=ADMIN, *, url=None, through=None, **options):
        address = self.server if through is None else SimpleNamespace(port=through.port)
        defaults = {"clock": self.clock, "retry": QUICK_RETRIES, "circuit_breaker": False}
        client = await open_client(url or connection_string(address, key), **defaults | options)
        self._stack.push_async_callback(client.close)
        return client

    async def proxy(self):
        return await self._stack.enter_async_context(Proxy(self.server.port))

    async def queue(self, *messages, **settings):
        name = unique()
        await self.client.create_queue(qr.QueueDefinition(name, **settings))
        queue = self.client.queue(name)
        await queue.send_batch(messages)
        return queue

    async def seen_by(self, queue, key=ADMIN, **options):
        return (await self.connect(key, **options)).queue(queue.name)

    async def take(self, receiver, count=1):
        taken = []
        async with asyncio.timeout(60):
            while len(taken) < count:
                taken += await receiver.receive(count - len(taken), wait=1)
        return taken

    async def one(self, receiver):
        return (await self.take(receiver))[0]

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0.01)

    def counts(self, queue):
        """The broker's own, which are exact."""
        return summary(self.server, queue.name)

    async def relay(self, queue, *pairs):
        connection = queue._connection
        messages, relays = zip(*pairs, strict=True)
        with connection.requests.borrow() as request:
            return await (await connection.unencrypted()).send(
                queue.name, messages, request, relays
            )

    async def provider(self, client=None):
        return (await connection_of(client or self.client).unencrypted()).inner

    def plain_sdk(self):
        """Azure's own client, with none of the shim."""
        return ServiceBusClient.from_connection_string(connection_string(self.server))


@pytest.fixture
async def bus(server):
    async with contextlib.AsyncExitStack() as stack:
        bus = Bus(server, stack)
        bus.client = await bus.connect()
        yield bus
