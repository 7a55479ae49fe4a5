"""The CPU that one message costs the broker and PostgreSQL, for docs/sizing.md.

A message is sent, received and completed, over loopback, with an access key and without TLS.
128 tasks share 8 queues; with the Azure SDK there are 16. The client's own CPU is not counted.
"""

import asyncio
import itertools
import os
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import aiohttp
from azure.servicebus import ServiceBusMessage
from azure.servicebus.aio import ServiceBusClient, ServiceBusReceiver, ServiceBusSender

import queue_runtime as qr
from benchmarks.harness import BODY, Result, Step, main, rate, round_trip, run_async
from tests.broker.server.test_metrics import scrape
from tests.support.postgres import PostgresServer
from tests.support.server import ServerProcess
from tests.support.servicebus_frontend import connection_string
from tests.support.sqs_frontend import KEYS, json_request, signed

_TASKS = 128
_CONNECTIONS = 4
_QUEUES = [f"q{number}" for number in range(8)]
_KEY = KEYS["admin"]
_CONFIG = f'[keys.{_KEY.name}]\nsecret = "{_KEY.secret}"\nrights = ["manage"]\n' + "".join(
    f"[queues.{name}]\n" for name in _QUEUES
)

Steps = Callable[[AsyncExitStack, ServerProcess, int], Awaitable[list[Step]]]
"""Connects, and makes one step for each task."""


def _places() -> Iterator[tuple[int, str]]:
    """Each task's connection and queue. Every connection uses every queue."""
    return itertools.islice(
        itertools.cycle(itertools.product(range(_CONNECTIONS), _QUEUES)), _TASKS
    )


async def _native(stack: AsyncExitStack, server: ServerProcess, batch: int) -> list[Step]:
    url = server.url_for(_KEY)
    clients = [await stack.enter_async_context(qr.connect(url)) for _ in range(_CONNECTIONS)]
    return [round_trip(clients[index].queue(name), batch) for index, name in _places()]


async def _sqs(stack: AsyncExitStack, server: ServerProcess, batch: int) -> list[Step]:
    """boto3 is too slow to keep a server busy from one process, so this signs its own requests."""
    session = await stack.enter_async_context(aiohttp.ClientSession())
    entries = [{"Id": str(number), "MessageBody": BODY} for number in range(batch)]

    async def call(action: str, queue: str, **fields: object) -> Any:
        request = signed(json_request(server.url, action, {"QueueUrl": queue, **fields}))
        async with session.post(server.url, data=request.data, headers=dict(request.headers)) as r:
            r.raise_for_status()
            return await r.json(content_type=None)

    def step_on(queue: str) -> Step:
        async def step() -> int:
            if batch == 1:
                await call("SendMessage", queue, MessageBody=BODY)
            else:
                await call("SendMessageBatch", queue, Entries=entries)
            reply = await call("ReceiveMessage", queue, MaxNumberOfMessages=batch)
            handles = [message["ReceiptHandle"] for message in reply.get("Messages", [])]
            if len(handles) == 1:
                await call("DeleteMessage", queue, ReceiptHandle=handles[0])
            elif handles:
                deleted = [{"Id": str(n), "ReceiptHandle": h} for n, h in enumerate(handles)]
                await call("DeleteMessageBatch", queue, Entries=deleted)
            return len(handles)

        return step

    return [step_on(name) for _, name in _places()]


async def _service_bus(stack: AsyncExitStack, server: ServerProcess, batch: int) -> list[Step]:
    """The SDK opens a connection for each sender and receiver."""
    address = connection_string(server, _KEY)
    client = await stack.enter_async_context(ServiceBusClient.from_connection_string(address))
    links: list[ServiceBusSender | ServiceBusReceiver] = []
    # The SDK takes a second to close each, so they close together.
    stack.push_async_callback(lambda: asyncio.gather(*(link.close() for link in links)))

    def step_on(queue: str) -> Step:
        sender, receiver = client.get_queue_sender(queue), client.get_queue_receiver(queue)
        links.extend((sender, receiver))

        async def step() -> int:
            await sender.send_messages([ServiceBusMessage(BODY) for _ in range(batch)])
            received = await receiver.receive_messages(batch, max_wait_time=30)
            await asyncio.gather(*map(receiver.complete_message, received))
            return len(received)

        return step

    return [step_on(name) for name in _QUEUES * 2]


_CASES: list[tuple[str, Steps, int]] = [
    ("native", _native, 1),
    ("native", _native, 10),
    ("native", _native, 100),
    ("SQS", _sqs, 1),
    ("SQS", _sqs, 10),
    ("Service Bus", _service_bus, 1),
    ("Service Bus", _service_bus, 100),
]


def _cpu_seconds_of_tree(pid: int) -> float:
    """Children that have ended are included."""
    seconds = 0.0
    with suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            seconds += _cpu_seconds_of_tree(int(child))
    return seconds


def _cpu_seconds(server: ServerProcess, postmaster: int | None) -> dict[str, float]:
    seen = scrape(server, _KEY)
    used = {"broker": seen["process_cpu_seconds_total",]}
    if engine := seen.get(("server_worker_cpu_seconds_total", "engine")):
        used["its engine"] = engine
    if postmaster is not None:
        used["PostgreSQL"] = _cpu_seconds_of_tree(postmaster)
    return used


async def _per_message(
    server: ServerProcess, postmaster: int | None, make: Steps, batch: int, seconds: float
) -> dict[str, float]:
    async with AsyncExitStack() as stack:
        idle, finished = await make(stack, server, batch), 0

        async def next_step() -> int:
            nonlocal finished
            step = idle.pop(0)
            count = await step()
            finished += count
            idle.append(step)
            return count

        await rate(next_step, len(idle), seconds / 10)
        before, finished = _cpu_seconds(server, postmaster), 0
        await rate(next_step, len(idle), seconds)
        after = _cpu_seconds(server, postmaster)
    return {part: (after[part] - before[part]) / finished * 1e6 for part in before}


def _on(database: PostgresServer | None, workers: int, seconds: float) -> Iterator[Result]:
    url = postmaster = None
    if database is not None:
        url = database.create_database()
        postmaster = int((database.data / "postmaster.pid").read_text().split()[0])
    layout = f"{'PostgreSQL' if database else 'SQLite'}, --workers {workers}"
    with (
        tempfile.TemporaryDirectory(prefix="qrt-benchmark-") as folder,
        ServerProcess(folder, database=url, config=f"workers = {workers}\n{_CONFIG}") as server,
    ):
        for protocol, make, batch in _CASES:
            costs = run_async(_per_message(server, postmaster, make, batch, seconds))
            for part, cost in costs.items():
                yield Result(f"{layout}, {protocol} x{batch}: {part}", cost, unit="µs of CPU")


def run(seconds: float) -> Iterator[Result]:
    with PostgresServer(fsync=True) as postgres:
        for database, workers in ((postgres, 1), (postgres, 4), (None, 1), (None, 2)):
            yield from _on(database, workers, seconds / 5)


if __name__ == "__main__":
    main(run)
