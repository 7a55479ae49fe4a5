"""Topics: fanning out against RabbitMQ, routing among many rules, and sharing large bodies.

In the first case both brokers are separate processes that sync before they confirm, and RabbitMQ is
used as in `network.py`. Each task publishes a batch, and then receives and completes as many
messages from every subscription.
"""

import asyncio
import os
import sqlite3
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from itertools import count
from pathlib import Path

import aio_pika
from aio_pika.abc import AbstractConnection, AbstractIncomingMessage

import queue_runtime as qr
from benchmarks.harness import BODY, Result, Step, main, next_body, rates, run_async
from benchmarks.rabbitmq import rabbitmq_node
from tests.support.server import ServerProcess

TASKS, BATCH = 8, 10
SUBSCRIPTIONS = 10
MANY_SUBSCRIPTIONS = 1_000

_PREFETCH = 1_000
_LARGE_BODIES, _LARGE_BYTES = 200, 64 * 1024

_Take = Callable[[int], Awaitable[int]]
"""Waits for up to that many messages of one subscription, completes them, and counts them."""


async def _create_topic(client: qr.Client, name: str, filters: Sequence[str | None]) -> qr.Topic:
    await client.create_topic(qr.TopicDefinition(name))
    for number, test in enumerate(filters):
        await client.create_subscription(name, qr.QueueDefinition(f"s{number}"), filter=test)
    return client.topic(name)


# Fanning out


def _fan_out(publish: Callable[[], Awaitable[object]], takes: Sequence[_Take]) -> Step:
    async def take_batch(take: _Take) -> int:
        taken = 0
        while taken < BATCH:
            taken += await take(BATCH - taken)
        return taken

    async def step() -> int:
        await publish()
        return sum(await asyncio.gather(*map(take_batch, takes)))

    return step


async def our_fan_out(client: qr.Client) -> Step:
    topic = await _create_topic(client, "fan-out", [None] * SUBSCRIPTIONS)

    def taking(queue: qr.Queue) -> _Take:
        async def take(most: int) -> int:
            received = await queue.receive(most, wait=30)
            await queue.complete_batch(received)
            return len(received)

        return take

    takes = [taking(topic.subscription(f"s{number}")) for number in range(SUBSCRIPTIONS)]
    return _fan_out(lambda: topic.send_batch([next_body() for _ in range(BATCH)]), takes)


async def _rabbit_fan_out(connection: AbstractConnection) -> Step:
    publishing = await connection.channel(publisher_confirms=True)
    exchange = await publishing.declare_exchange("fan-out", "fanout", durable=True)

    async def taking(name: str) -> _Take:
        # An acknowledgement of several messages covers its whole channel, so each queue has one.
        channel = await connection.channel()
        await channel.set_qos(prefetch_count=_PREFETCH)
        queue = await channel.declare_queue(
            name, durable=True, arguments={"x-queue-type": "quorum"}
        )
        await queue.bind(exchange.name)
        delivered: asyncio.Queue[AbstractIncomingMessage] = asyncio.Queue()
        await queue.consume(delivered.put)
        # RabbitMQ closes the channel if such acknowledgements overtake each other.
        in_order = asyncio.Lock()

        async def take(most: int) -> int:
            received = [await delivered.get()]
            while len(received) < most and not delivered.empty():
                received.append(delivered.get_nowait())
            async with in_order:
                await received[-1].ack(multiple=len(received) > 1)
            return len(received)

        return take

    async def publish() -> None:
        durable, body = aio_pika.DeliveryMode.PERSISTENT, BODY.encode()
        messages = [aio_pika.Message(body, delivery_mode=durable) for _ in range(BATCH)]
        await asyncio.gather(*[exchange.publish(message, "") for message in messages])

    return _fan_out(publish, [await taking(f"s{number}") for number in range(SUBSCRIPTIONS)])


async def _against_rabbitmq(our_url: str, rabbit_url: str, seconds: float) -> Result:
    async with qr.connect(our_url) as client, await aio_pika.connect(rabbit_url) as connection:
        steps = [await our_fan_out(client), await _rabbit_fan_out(connection)]
        ours, peer = await rates(steps, TASKS, seconds)
    case = f"deliveries to {SUBSCRIPTIONS} subscriptions, {TASKS}x{BATCH}"
    return Result(case, ours, peer, "RabbitMQ", at_least=2)


# Routing


def publishing(topic: qr.Topic, customers: int) -> Step:
    """The messages are for that many subscriptions in turn, and each matches one."""
    numbers = count()

    async def step() -> int:
        customer = f"c{next(numbers) % customers}"
        messages = [
            qr.Message(next_body(), properties={"customer": customer}) for _ in range(BATCH)
        ]
        return len(await topic.send_batch(messages))

    return step


async def _among_many_rules(url: str, seconds: float) -> list[Result]:
    filters = [f"customer = 'c{number}'" for number in range(MANY_SUBSCRIPTIONS)]
    async with qr.connect(url) as client:
        one = await _create_topic(client, "one", filters[:1])
        many = await _create_topic(client, "many", filters)
        steps = [publishing(one, 1), publishing(many, 1), publishing(many, MANY_SUBSCRIPTIONS)]
        # A subscription's queue is loaded on its first use, which is not what is measured here.
        await many.send_batch(
            qr.Message(next_body(), properties={"customer": f"c{n}"})
            for n in range(MANY_SUBSCRIPTIONS)
        )
        alone, same, in_turn = await rates(steps, TASKS, seconds)
    case = f"publishing to 1 of {MANY_SUBSCRIPTIONS:,} subscriptions"
    return [
        Result(f"{case}, {TASKS}x{BATCH}", same, alone, "with one", at_least=0.7),
        Result(f"{case}, each in turn", in_turn, alone, "with one", at_least=0.7),
    ]


# Sharing bodies


def _megabytes(file: Path) -> float:
    """The page count includes what is still in the write-ahead log."""
    with closing(sqlite3.connect(file)) as database:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return float(database.execute(query).fetchone()[0]) / 1e6


async def _growth(file: Path, subscriptions: int) -> float:
    async with qr.connect(f"sqlite:///{file}") as client:
        topic = await _create_topic(client, "large", [None] * subscriptions)
        before = _megabytes(file)
        for _ in range(_LARGE_BODIES):
            await topic.send(os.urandom(_LARGE_BYTES))
        return _megabytes(file) - before


def run(seconds: float) -> list[Result]:
    with tempfile.TemporaryDirectory(prefix="qrt-benchmark-") as folder:
        with ServerProcess(folder) as server:
            with rabbitmq_node() as rabbit_url:
                results = [run_async(_against_rabbitmq(server.url, rabbit_url, seconds))]
            results += run_async(_among_many_rules(server.url, seconds))
        many, one = (run_async(_growth(Path(folder, f"{n}.db"), n)) for n in (SUBSCRIPTIONS, 1))
    case = f"database growth, 64 KiB to {SUBSCRIPTIONS} subscriptions"
    return [*results, Result(case, many, one, "with one", "MB", at_most=1.3)]


if __name__ == "__main__":
    main(run)
