"""Nodes that share the queues of one PostgreSQL database.

A machine with few cores cannot show a speed-up, so this accounts for each node's CPU and memory.
The load has four connections, spread evenly over the nodes, and each uses all of the 64 queues.
"""

import asyncio
import itertools
import os
import random
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from pathlib import Path

import queue_runtime as qr
from benchmarks.harness import Result, Step, main, rate, rates, round_trip, run_async
from benchmarks.versions import environment_of
from tests.support.postgres import PostgresServer
from tests.support.server import ServerProcess

BEFORE_ROUTING = "a97ae30"
QUEUES = [f"q{number}" for number in range(64)]
CONNECTIONS = 4
SATURATING_TASKS = 2048
"""A node's capacity follows from its cost when it is busy, with commits and frames in batches."""
LIGHT_TASKS = 128
BACKLOG = 256_000

_FILL_BATCH = 100
_SESSION_LENGTH = 10

Nodes = Sequence[ServerProcess]


@contextmanager
def _nodes(
    postgres: PostgresServer, count: int, *, advertise: bool, env: dict[str, str] | None = None
) -> Iterator[Nodes]:
    url, arguments = postgres.create_database(), ["--advertise", "127.0.0.1"] * advertise
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        yield [
            stack.enter_context(
                ServerProcess(Path(folder, str(n)), database=url, arguments=arguments, env=env)
            )
            for n in range(count)
        ]


@asynccontextmanager
async def _clients(nodes: Nodes) -> AsyncIterator[list[qr.Client]]:
    async with AsyncExitStack() as stack:
        spread = itertools.islice(itertools.cycle(nodes), CONNECTIONS)
        yield [await stack.enter_async_context(qr.connect(node.url)) for node in spread]


@asynccontextmanager
async def _load(nodes: Nodes, queues: Sequence[str]) -> AsyncIterator[Step]:
    async with _clients(nodes) as clients:
        for name in queues:
            await clients[0].create_queue(qr.QueueDefinition(name))
        steps = [round_trip(client.queue(name), 1) for client in clients for name in queues]
        yield lambda: random.choice(steps)()


def _cpu_seconds(node: ServerProcess) -> float:
    fields = Path(f"/proc/{node.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _megabytes(node: ServerProcess) -> float:
    pages = Path(f"/proc/{node.process.pid}/statm").read_text().split()[1]
    return int(pages) * os.sysconf("SC_PAGE_SIZE") / 1e6


async def _busiest_cpu(
    clusters: Sequence[Nodes], tasks: int, seconds: float, turns: int = 2
) -> list[float]:
    """For each cluster, its busiest node's microseconds for each message of the whole cluster."""
    spent, messages = [[0.0] * len(nodes) for nodes in clusters], [0] * len(clusters)

    async def turn(index: int, step: Step) -> None:
        async def counted() -> int:
            done = await step()
            messages[index] += done
            return done

        before = list(map(_cpu_seconds, clusters[index]))
        await rate(counted, tasks, seconds / turns)
        for place, node in enumerate(clusters[index]):
            spent[index][place] += _cpu_seconds(node) - before[place]

    async with AsyncExitStack() as stack:
        steps = [await stack.enter_async_context(_load(nodes, QUEUES)) for nodes in clusters]
        for step in steps:
            await rate(step, tasks, seconds / 6)
        for _ in range(turns):
            for index, step in enumerate(steps):
                await turn(index, step)
    return [1e6 * max(each) / count for each, count in zip(spent, messages, strict=True)]


async def _largest_growth(nodes: Nodes) -> float:
    """The backlog has sessions and duplicate keys, since plain messages take almost no memory."""
    numbers = itertools.count()

    async def fill(client: qr.Client, count: int) -> None:
        for name in itertools.islice(itertools.cycle(QUEUES), count // _FILL_BATCH):
            sessions = [f"s{next(numbers) // _SESSION_LENGTH}" for _ in range(_FILL_BATCH)]
            queue = client.queue(f"backlog-{name}")
            await queue.send_batch([qr.Message("x", session_id=each) for each in sessions])

    async with _clients(nodes) as clients:
        for name in QUEUES:
            definition = qr.QueueDefinition(f"backlog-{name}", sessions=True, duplicate_window=3600)
            await clients[0].create_queue(definition)
        await asyncio.gather(*(fill(client, len(QUEUES) * _FILL_BATCH) for client in clients))
        before = list(map(_megabytes, nodes))
        await asyncio.gather(*(fill(client, BACKLOG // CONNECTIONS) for client in clients))
        return max(_megabytes(node) - was for node, was in zip(nodes, before, strict=True))


async def _rates(clusters: Sequence[Nodes], seconds: float) -> list[float]:
    async with AsyncExitStack() as stack:
        steps = [await stack.enter_async_context(_load(nodes, ["hot"])) for nodes in clusters]
        return await rates(steps, 64, seconds, turns=5)


def run(seconds: float) -> Iterator[Result]:
    no_cache = {"QUEUE_RUNTIME_CACHE_MAX_BYTES": "0"}
    with PostgresServer(fsync=True) as postgres:
        with _nodes(postgres, 1, advertise=False) as one:
            with _nodes(postgres, 4, advertise=True) as four:
                for tasks, target in ((SATURATING_TASKS, 0.45), (LIGHT_TASKS, None)):
                    length = seconds * (0.7 if target else 0.3)
                    busiest, single = run_async(_busiest_cpu([four, one], tasks, length))
                    case = f"four nodes, {tasks}x1: the busiest's CPU a message"
                    yield Result(case, busiest, single, "on one node", "us", at_most=target)

            with (
                _nodes(postgres, 2, advertise=True) as two,
                _nodes(postgres, 1, advertise=True) as lone,
            ):
                both, alone, plain = run_async(_rates([two, lone, one], seconds / 2))
            yield Result("two nodes on one queue, 64x1", both, plain, "on one node", at_least=0.9)
            case = "one node that advertises, with no other"
            yield Result(case, alone, plain, "without advertise")

            with (
                environment_of(BEFORE_ROUTING) as earlier,
                _nodes(postgres, 1, advertise=False, env=earlier) as old,
            ):
                now, before = run_async(_rates([one, old], seconds / 2))
            yield Result("one node, with routing unused", now, before, "before", at_least=0.97)

        growths = []
        for count in (4, 1):
            with _nodes(postgres, count, advertise=count > 1, env=no_cache) as nodes:
                growths.append(run_async(_largest_growth(nodes)))
        case = "four nodes: the largest memory for a backlog"
        yield Result(case, growths[0], growths[1], "on one node", "MB", at_most=0.35)


if __name__ == "__main__":
    main(run)
