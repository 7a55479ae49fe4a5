"""A producer and a separate consumer, from send to handler, against a RabbitMQ quorum queue.

Each has a connection of its own. They share this process, so that the producer can hear that a
message has been handled, and only then send its next. Both brokers sync a message to the same disk
before they confirm or deliver it, and neither consumer waits for its acknowledgements.
"""

import asyncio
import itertools
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

import aio_pika
from aio_pika.abc import AbstractIncomingMessage

import queue_runtime as qr
from benchmarks import harness
from benchmarks.harness import Result
from benchmarks.network import PEER
from benchmarks.rabbitmq import rabbitmq_node
from tests.support.server import ServerProcess

# Messages in flight, and the ratio to reach.
CASES = [(1, 1.0), (32, None)]

_PREFETCH = 100
_NUMBER_BYTES = 20
_PADDING = harness.BODY.encode()[_NUMBER_BYTES:]


class Pair:
    """One producer and its consumer."""

    def __init__(self, send: Callable[[bytes], Awaitable[object]]) -> None:
        self.latencies: list[float] = []
        self._send = send
        self._numbers = itertools.count()
        self._in_flight: dict[int, asyncio.Future[float]] = {}

    async def step(self) -> int:
        number = next(self._numbers)
        handled = self._in_flight[number] = asyncio.get_running_loop().create_future()
        started = time.perf_counter()
        await self._send(b"%020d%b" % (number, _PADDING))
        self.latencies.append((await handled - started) * 1000)
        return 1

    def handle(self, body: bytes) -> None:
        self._in_flight.pop(int(body[:_NUMBER_BYTES])).set_result(time.perf_counter())


async def by_stream(queue: qr.Queue, pair: Pair) -> None:
    async for message in queue.stream(prefetch=_PREFETCH):
        pair.handle(message.body)
        await queue.complete(message, wait=False)


async def by_worker(queue: qr.Queue, pair: Pair) -> None:
    async def handle(message: qr.ReceivedMessage) -> None:
        pair.handle(message.body)

    await qr.Worker(queue, handle).run()


async def by_receive(queue: qr.Queue, pair: Pair) -> None:
    """This one does wait until its completions are durable."""
    messages: list[qr.ReceivedMessage] = []
    while True:
        messages = await queue.receive(_PREFETCH, wait=20, complete=messages)
        for message in messages:
            pair.handle(message.body)


CONSUMERS = {"stream": by_stream, "worker": by_worker, "receive": by_receive}


@asynccontextmanager
async def _ours(url: str, kind: str) -> AsyncIterator[Pair]:
    async with qr.connect(url) as producer, qr.connect(url) as consumer:
        await producer.create_queue(qr.QueueDefinition(kind, lock_duration=3_600))
        pair = Pair(producer.queue(kind).send)
        async with asyncio.TaskGroup() as tasks:
            consuming = tasks.create_task(CONSUMERS[kind](consumer.queue(kind), pair))
            yield pair
            consuming.cancel()


@asynccontextmanager
async def _rabbit(url: str) -> AsyncIterator[Pair]:
    async with await aio_pika.connect(url) as producer, await aio_pika.connect(url) as consumer:
        exchange = (await producer.channel(publisher_confirms=True)).default_exchange
        durable = aio_pika.DeliveryMode.PERSISTENT
        pair = Pair(
            lambda body: exchange.publish(aio_pika.Message(body, delivery_mode=durable), "q")
        )

        async def handle(message: AbstractIncomingMessage) -> None:
            pair.handle(message.body)
            await message.ack()

        channel = await consumer.channel()
        await channel.set_qos(prefetch_count=_PREFETCH)
        queue = await channel.declare_queue("q", durable=True, arguments={"x-queue-type": "quorum"})
        await queue.consume(handle)
        yield pair


async def _measure(our_url: str, rabbit_url: str, seconds: float) -> list[Result]:
    results = []
    async with AsyncExitStack() as stack:
        pairs = [await stack.enter_async_context(_ours(our_url, kind)) for kind in CONSUMERS]
        pairs.append(rabbit := await stack.enter_async_context(_rabbit(rabbit_url)))
        for in_flight, target in CASES:
            for pair in pairs:
                pair.latencies.clear()
            *rates, peer = await harness.rates([pair.step for pair in pairs], in_flight, seconds)
            for kind, pair, rate in zip(CONSUMERS, pairs, rates, strict=False):
                case = f"{kind}, {in_flight} in flight"
                at_least = None if kind == "receive" else target
                results.append(Result(case, rate, peer, PEER, at_least=at_least))
                ours, theirs = (statistics.quantiles(p.latencies, n=100) for p in (pair, rabbit))
                for percent in (50, 99):
                    label, at = f"{case}, send to handler p{percent}", percent - 1
                    results.append(Result(label, ours[at], theirs[at], PEER, "ms"))
    return results


def run(seconds: float) -> list[Result]:
    with (
        tempfile.TemporaryDirectory(prefix="qrt-benchmark-") as folder,
        ServerProcess(folder) as server,
        rabbitmq_node() as rabbit_url,
    ):
        return harness.run_async(_measure(server.url, rabbit_url, seconds))


if __name__ == "__main__":
    harness.main(run)
