"""The CPU that the broker uses for Service Bus, against the Azure SDK's and the first release's.

The SDK has no call that completes a batch. Completed together, a batch's messages share commits.
Completed in turn, each waits for a commit and a sync of the disk of its own, so both are shown.

The SDK is slower than the broker, so even together its completions arrive a few at a time. A bare
AMQP client sends the same frames, but writes a batch's completions at once.
"""

import asyncio
import contextlib
import os
import statistics
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from azure.servicebus import ServiceBusMessage
from azure.servicebus.aio import ServiceBusClient

from benchmarks.harness import Result, Step, main, next_body, run_async
from benchmarks.versions import environment_of
from queue_runtime._protocols.amqp.message import AmqpMessage, encode_message
from queue_runtime_broker.frontends.amqp import performatives as p
from queue_runtime_broker.frontends.servicebus.sending import BATCH_FORMAT
from tests.support.amqp import RawClient, message
from tests.support.commits import RELEASE
from tests.support.server import ServerProcess

BATCH = 100
TURNS = 5

_CONFIG = "[queues.bench]\n"

Client = Callable[[int], contextlib.AbstractAsyncContextManager[Step]]
"""Connects to a port. Its step sends, receives and completes a batch."""


class Sample(NamedTuple):
    rate: float
    broker_cpu: float
    """In seconds for each message, as is `client_cpu`."""
    client_cpu: float


def _cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextlib.asynccontextmanager
async def _sdk(port: int, *, together: bool) -> AsyncIterator[Step]:
    address = (
        f"Endpoint=sb://localhost:{port};SharedAccessKeyName=dev;SharedAccessKey=dev;"
        "UseDevelopmentEmulator=true"
    )
    async with (
        ServiceBusClient.from_connection_string(address) as client,
        client.get_queue_sender("bench") as sender,
        client.get_queue_receiver("bench") as receiver,
    ):

        async def round_trip() -> int:
            await sender.send_messages([ServiceBusMessage(next_body()) for _ in range(BATCH)])
            received = await receiver.receive_messages(BATCH, max_wait_time=30)
            if together:
                await asyncio.gather(*map(receiver.complete_message, received))
            else:
                for each in received:
                    await receiver.complete_message(each)
            return len(received)

        yield round_trip


@contextlib.asynccontextmanager
async def _bare_client(port: int) -> AsyncIterator[Step]:
    with RawClient(port) as client:
        sender, receiver = client.sender("bench"), client.receiver("bench")

        async def round_trip() -> int:
            batch = [
                message(next_body().encode(), message_id=str(uuid.uuid4())) for _ in range(BATCH)
            ]
            client.send(sender, encode_message(AmqpMessage(body=batch)), BATCH_FORMAT)
            client.grant(receiver, BATCH)
            deliveries = [client.take(receiver)[0].delivery_id for _ in batch]
            with client.at_once():
                for delivery in deliveries:
                    client.write(p.Disposition(p.RECEIVER, delivery, state=p.Accepted()))
            for delivery in deliveries:
                client.outcome(delivery, p.SENDER)
            client.unread.clear()
            return BATCH

        yield round_trip


async def _sample(step: Step, pid: int, seconds: float) -> Sample:
    broker, client = _cpu_seconds(pid), time.process_time()
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        count += await step()
    return Sample(
        count / (time.perf_counter() - start),
        (_cpu_seconds(pid) - broker) / count,
        (time.process_time() - client) / count,
    )


async def _measure(client: Client, servers: list[ServerProcess], seconds: float) -> list[Sample]:
    """The medians for each server. They take turns, so that a noisy moment hits all alike."""
    async with contextlib.AsyncExitStack() as stack:
        steps = {s.process.pid: await stack.enter_async_context(client(s.port)) for s in servers}
        for step in steps.values():
            await step()
        turns = [
            [await _sample(step, pid, seconds / TURNS) for pid, step in steps.items()]
            for _ in range(TURNS)
        ]
    return [
        Sample(*map(statistics.median, zip(*samples, strict=True)))
        for samples in zip(*turns, strict=True)
    ]


def _against_sdk(case: str, ours: Sample, target: float | None) -> Iterator[Result]:
    yield Result(case, ours.rate)
    broker, sdk = ours.broker_cpu * 1e6, ours.client_cpu * 1e6
    yield Result(f"{case}: CPU", broker, sdk, "the SDK", "µs/msg", at_most=target)


def _against_release(case: str, ours: Sample, earlier: Sample, target: float | None) -> Result:
    now, then = 1 / ours.broker_cpu, 1 / earlier.broker_cpu
    return Result(case, now, then, RELEASE, "msg/CPU second", at_least=target)


def run(seconds: float) -> Iterator[Result]:
    case = f"Service Bus, {BATCH} a batch"
    with (
        tempfile.TemporaryDirectory() as folder,
        environment_of(RELEASE) as environment,
        ServerProcess(f"{folder}/current", config=_CONFIG) as current,
        ServerProcess(f"{folder}/released", config=_CONFIG, env=environment) as released,
    ):
        both = [current, released]
        ours, earlier = run_async(_measure(_bare_client, both, seconds))
        yield _against_release(f"{case}, from a bare client", ours, earlier, 1.5)
        ours, earlier = run_async(_measure(partial(_sdk, together=True), both, seconds))
        yield _against_release(f"{case}, from the SDK", ours, earlier, None)
        yield from _against_sdk(f"{case}, completed together", ours, 1)
        [ours] = run_async(_measure(partial(_sdk, together=False), [current], seconds))
        yield from _against_sdk(f"{case}, completed in turn", ours, None)


if __name__ == "__main__":
    main(run)
