"""`sqs` is moto, which someone else wrote. `strict` is the broker's SQS front end, which keeps
the rules that moto lets pass and goes by an injected clock. Both are behind a proxy.
"""

import contextlib
import uuid

import pytest

import queue_runtime as qr
from queue_runtime._client.connect import open_client
from queue_runtime._model.clock import ManualClock
from tests.support.moto import bare_client, shared_moto, sqs_url
from tests.support.server import ServerThread
from tests.support.sqs_frontend import SqsQueue
from tests.support.sqs_proxy import sqs_proxy

QUICK_RETRIES = qr.RetryPolicy(max_attempts=6, initial_delay=0.001)


class Account:
    def __init__(self, endpoint, proxy, clock, cleanup):
        self.proxy = proxy
        self.clock = clock
        self.boto = bare_client(endpoint)
        self.endpoint = endpoint
        self._cleanup = cleanup

    async def connect(self, query="", **options):
        options = {"retry": QUICK_RETRIES, "circuit_breaker": False, "clock": self.clock} | options
        client = await open_client(sqs_url(self.proxy.endpoint) + query, **options)
        self._cleanup.push_async_callback(client.close)
        return client

    def name(self):
        return f"q-{uuid.uuid4().hex[:12]}"

    async def queue(self, *messages, client=None, **settings):
        client = client or self.client
        name = self.name()
        await client.create_queue(qr.QueueDefinition(name, **{"lock_duration": 300} | settings))
        queue = client.queue(name)
        await queue.send_batch(messages)
        return queue

    def bare(self, queue, suffix=""):
        """The same queue through boto3, past the proxy."""
        url = self.boto.get_queue_url(QueueName=queue.name + suffix)["QueueUrl"]
        return SqsQueue(self.boto, url)

    def foreign(self, **attributes):
        """A queue that someone else made."""
        return SqsQueue.create(self.boto, **attributes)

    async def drain_sessions(self, queue):
        done = []
        while session := await queue.accept_session():
            async with session:
                while batch := await session.receive(10):
                    await session.complete_batch(batch)
                    done += batch
        return done


@contextlib.asynccontextmanager
async def account(endpoint, clock=None):
    async with sqs_proxy(endpoint) as proxy, contextlib.AsyncExitStack() as cleanup:
        opened = Account(endpoint, proxy, clock, cleanup)
        opened.client = await opened.connect()
        yield opened


@pytest.fixture
async def sqs():
    async with account(shared_moto()) as opened:
        yield opened


@pytest.fixture(scope="package")
def front_end():
    clock = ManualClock()
    with ServerThread(clock=clock) as server:
        yield server.url, clock


@pytest.fixture
async def strict(front_end):
    async with account(*front_end) as opened:
        yield opened


@pytest.fixture
def state_url(tmp_path):
    return f"sqlite:///{tmp_path}/state.db"
