"""Several clients, with and without keys, on one in-memory broker."""

import asyncio
from dataclasses import replace

import queue_runtime as qr
from queue_runtime._client.client import connection_of
from queue_runtime._client.connect import open_client

KEY = bytes(range(32))
OTHER_KEY = bytes(range(32, 64))


def one_key():
    return qr.InMemoryKeyProvider({"k1": KEY}, current="k1")


def copy_of(message, **changes):
    """What someone without keys can send after seeing `message` in the queue."""
    ids = {name: getattr(message, name) for name in ("message_id", "session_id", "correlation_id")}
    return qr.Message(**{"body": message.body, **ids, **changes})


def flipped(body, index):
    changed = bytearray(body)
    changed[index] ^= 1
    return bytes(changed)


class RemoteKeys:
    """A user's key provider, whose store can be taken down or made to hang."""

    def __init__(self, keys=None):
        self.keys = keys or one_key()
        self.loads = 0
        self.down = False
        self.asked = asyncio.Event()
        self.answering = asyncio.Event()
        self.answering.set()

    async def load(self):
        self.loads += 1
        keys = await self.keys.load()
        self.asked.set()
        await self.answering.wait()
        if self.down:
            raise OSError("connection refused")
        return keys


class BorrowedProvider:
    """A provider that outlives the client it is lent to. Subclass it to change a call."""

    def __init__(self, provider):
        self.provider = provider

    def __getattr__(self, name):
        return getattr(self.provider, name)

    async def close(self):
        pass


class WithoutSequenceNumbers(BorrowedProvider):
    async def receive(self, *arguments):
        messages = await self.provider.receive(*arguments)
        return [replace(message, sequence_number=None) for message in messages]


class Rig:
    def __init__(self, clock, plain_client, monkeypatch):
        self.clock = clock
        self.plain_client = plain_client
        self.clients = []
        self._monkeypatch = monkeypatch

    async def create(self, name="q", **definition):
        """Create a queue, and return it as a client without keys sees it."""
        await self.plain_client.create_queue(qr.QueueDefinition(name, **definition))
        return self.plain_client.queue(name)

    async def encrypted(self, keys=None, *, name="q", through=BorrowedProvider, **settings):
        """The queue as a new client with keys sees it."""
        provider = through((await connection_of(self.plain_client).unencrypted()).inner)

        async def lend(options):
            return provider

        with self._monkeypatch.context() as patch:
            patch.setattr("queue_runtime._client.connection._open_provider", lend)
            crypto = qr.CryptoConfig(keys or one_key(), **settings)
            client = await open_client("memory://", clock=self.clock, crypto=crypto, retry=False)
        self.clients.append(client)
        return client.queue(name)

    async def reasons(self, name="q"):
        dead = await self.plain_client.queue(name).dead_letters.peek(1000)
        return [message.dead_letter_reason for message in dead]

    async def ciphertext(self, message, keys=None):
        """`message` as stored, without putting it in the queue under test."""
        scratch = await self.create("scratch")
        await (await self.encrypted(keys, name="scratch")).send(message)
        [stored] = await scratch.receive()
        await scratch.complete(stored)
        return stored


def bodies(messages):
    return [message.body for message in messages]
