"""Millions of waiting messages, plain and in sessions with duplicate detection, on PostgreSQL.

Only a backlog's first million bodies are 1 KiB, so that it fills in minutes. The rate is measured
on those. The later ones are 50 to 149 bytes, and a body's size has no bearing on memory.
"""

import asyncio
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass

import queue_runtime as qr
from benchmarks.harness import (
    Result,
    in_own_process,
    main,
    next_body,
    rates,
    resident_megabytes,
    round_trip,
    run_async,
)
from benchmarks.workloads import SESSION_LENGTH, session_round_trip
from queue_runtime_broker.engine.options import EngineOptions
from queue_runtime_broker.store.opening import upgrade_database
from tests.support.postgres import PostgresServer

FILL_BATCH = 250
FULL_SIZE_MESSAGES = 1_000_000
DEEP_BACKLOG = 10_000_000
SMALL_BODIES = [next_body()[: 50 + n % 100] for n in range(FILL_BATCH)]


async def fill(queue: qr.Queue, session_ids: Iterator[str | None], count: int) -> None:
    batches = iter(range(count // FILL_BATCH))

    async def send() -> None:
        for batch in batches:
            is_small = batch * FILL_BATCH >= FULL_SIZE_MESSAGES
            bodies = SMALL_BODIES if is_small else [next_body() for _ in range(FILL_BATCH)]
            pairs = zip(bodies, session_ids, strict=False)
            await queue.send_batch([qr.Message(body, session_id=id) for body, id in pairs])

    await asyncio.gather(send(), send())


@dataclass
class Costs:
    fill_seconds: float = 0
    open_seconds: float = 0
    megabytes: float = 0
    process_megabytes: float = 0
    """The peak of the whole process, with the interpreter and the body cache."""
    stall_ms: float = 0
    rate: float = 0
    empty_rate: float = 0


async def _watch(costs: Costs, baseline: float) -> None:
    while True:
        before = time.perf_counter()
        await asyncio.sleep(0.005)
        costs.stall_ms = max(costs.stall_ms, (time.perf_counter() - before - 0.005) * 1000)
        costs.process_megabytes = max(costs.process_megabytes, resident_megabytes())
        costs.megabytes = costs.process_megabytes - baseline


async def _measure(url: str, count: int, sessions: bool, seconds: float) -> Costs:
    costs, window = Costs(), 3600 if sessions else None
    fresh_ids = (f"fresh-{n}" for n in itertools.count())
    spread = (f"s{n % (count // SESSION_LENGTH)}" if sessions else None for n in itertools.count())
    async with qr.connect(url) as client:
        for name in ("full", "empty"):
            definition = qr.QueueDefinition(
                name, sessions=sessions, duplicate_window=window, max_messages=2 * count
            )
            await client.create_queue(definition)
        watcher = asyncio.create_task(_watch(costs, resident_megabytes()))
        start = time.perf_counter()
        await fill(client.queue("full"), spread, count)
        costs.fill_seconds = time.perf_counter() - start
        queues = client.queue("full"), client.queue("empty")
        steps = [
            session_round_trip(q, fresh_ids) if sessions else round_trip(q, 10) for q in queues
        ]
        costs.rate, costs.empty_rate = await rates(steps, 8, seconds)
        watcher.cancel()
    return costs


async def _reopen(url: str) -> Costs:
    costs = Costs()
    async with qr.connect(url) as client:
        watcher = asyncio.create_task(_watch(costs, resident_megabytes()))
        start = time.perf_counter()
        await client.queue("full").stats()
        costs.open_seconds = time.perf_counter() - start
        watcher.cancel()
    return costs


def measure(url: str, count: int, sessions: bool, seconds: float) -> Costs:
    return run_async(_measure(url, count, sessions, seconds))


def reopen(url: str) -> Costs:
    return run_async(_reopen(url))


def _costs(count: int, sessions: bool, seconds: float) -> Costs:
    with PostgresServer(fsync=True) as server:
        url = server.create_database()
        # Setting a database up loads Alembic, which a process that opens one never does.
        run_async(upgrade_database(url))
        costs = in_own_process(measure, url, count, sessions, seconds).result()
        reopened = in_own_process(reopen, url).result()
    costs.open_seconds = reopened.open_seconds
    costs.stall_ms = max(costs.stall_ms, reopened.stall_ms)
    costs.process_megabytes = max(costs.process_megabytes, reopened.process_megabytes)
    costs.megabytes -= EngineOptions().body_cache_bytes / 1e6
    return costs


def deep_backlog(count: int, seconds: float) -> Iterator[Result]:
    costs, kind = _costs(count, False, seconds), f"{count / 1e6:g}M plain"
    yield Result(f"{kind}: 8x10", costs.rate, costs.empty_rate, "empty", at_least=0.8)
    peak = costs.process_megabytes
    yield Result(f"{kind}: peak memory of the process", peak, unit="MB", at_most=1_000)
    yield Result(f"{kind}: fill", costs.fill_seconds, costs.open_seconds, "to open", "s")
    yield Result(f"{kind}: longest stall", costs.stall_ms, unit="ms")


def run(seconds: float) -> Iterator[Result]:
    for sessions, kind in ((False, "1M plain"), (True, "1M in 100k sessions")):
        small, large = (_costs(count, sessions, seconds) for count in (100_000, 1_000_000))
        yield Result(f"{kind}: 8x10", large.rate, large.empty_rate, "empty", at_least=0.8)
        yield Result(
            f"{kind}: peak memory, less the cache", large.megabytes, unit="MB", at_most=300
        )
        yield Result(f"{kind}: fill", large.fill_seconds, large.open_seconds, "to open", "s", 10)
        yield Result(f"{kind}: longest stall", large.stall_ms, unit="ms", at_most=100)
        for cost, unit in (("fill_seconds", "s"), ("open_seconds", "s"), ("megabytes", "MB")):
            ours, peer = getattr(large, cost), getattr(small, cost)
            yield Result(f"{kind}: growth of {cost}", ours, peer, "at 100k", unit, at_most=10)
    yield from deep_backlog(DEEP_BACKLOG, seconds)


if __name__ == "__main__":
    main(run)
