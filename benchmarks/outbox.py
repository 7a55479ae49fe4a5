"""The outbox on PostgreSQL: its cost to the application, its latency, and draining without vacuum.

The broker is a `qrt serve` in a process of its own, as it is beside a real application.
"""

import asyncio
import json
import random
import statistics
import tempfile
import time
from typing import Any

import asyncpg

import queue_runtime as qr
from benchmarks.harness import BODY, Result, Step, main, next_body, rate, rates, run_async
from benchmarks.peers import pgmq_pool
from tests.support.postgres import PostgresServer
from tests.support.server import ServerProcess

_INSERT = "insert into orders (note) values ('an order')"
_BURST = 500


async def _transactions(pool: Any, seconds: float) -> Result:
    await pool.execute("create table orders (id bigserial primary key, note text)")
    await pool.execute("select pgmq.create('orders')")
    body = json.dumps(BODY)

    async def ours() -> int:
        async with pool.acquire() as connection, connection.transaction():
            await connection.execute(_INSERT)
            await qr.outbox.send_async(connection, "orders", qr.Message(next_body()))
        return 1

    async def pgmq() -> int:
        async with pool.acquire() as connection, connection.transaction():
            await connection.execute(_INSERT)
            await connection.execute("select pgmq.send($1::text, $2::jsonb)", "orders", body)
        return 1

    figures = await rates([ours, pgmq], 8, seconds)
    return Result("an insert and a send, 8 connections", *figures, "pgmq", "tx/s", at_least=0.9)


async def _latency(pool: Any, queue: qr.Queue, seconds: float) -> Result:
    handled: asyncio.Queue[float] = asyncio.Queue()

    async def handle(message: qr.ReceivedMessage) -> None:
        handled.put_nowait(time.perf_counter())

    worker = qr.Worker(queue, handle)
    running = asyncio.create_task(worker.run())
    samples = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        # A random pause keeps the commits out of step with the broker's polls.
        await asyncio.sleep(random.uniform(0.05, 0.15))
        async with pool.acquire() as connection, connection.transaction():
            await qr.outbox.send_async(connection, queue.name, BODY)
        committed = time.perf_counter()
        samples.append(await handled.get() - committed)
    worker.stop()
    await running
    median = statistics.median(samples) * 1000
    return Result("from commit to handler, idle: p50", median, unit="ms", at_most=50)


def _drain_step(pool: Any, queue: qr.Queue) -> Step:
    """Commit a burst, and take as many. Four of these at once keep rows waiting for the broker."""

    async def step() -> int:
        send = "select qrt_send($1, $2::text) from generate_series(1, $3::int)"
        await pool.execute(send, queue.name, BODY, _BURST)
        left = _BURST
        while left:
            if received := await queue.receive(left, wait=1):
                await queue.complete_batch(received)
                left -= len(received)
        return _BURST

    return step


async def _draining(url: str, step: Step, window: float) -> Result:
    holder = await asyncpg.connect(url)
    try:
        await holder.execute("begin isolation level repeatable read; select txid_current()")
        windows = [await rate(step, 4, window) for _ in range(7)]
    finally:
        await holder.close()
    case = f"draining after {6 * window:.0f} s with a snapshot held"
    return Result(case, windows[-1], windows[0], f"in the first {window:.3g} s", at_least=0.8)


async def _measure(url: str, server_url: str, seconds: float) -> list[Result]:
    async with qr.connect(server_url) as client, pgmq_pool(url) as pool:
        for name in ("orders", "idle", "drained"):
            await client.create_queue(qr.QueueDefinition(name))
        return [
            await _latency(pool, client.queue("idle"), seconds),
            await _transactions(pool, seconds),
            # The default of 6 seconds gives windows of 10.
            await _draining(url, _drain_step(pool, client.queue("drained")), seconds * 10 / 6),
        ]


def run(seconds: float) -> list[Result]:
    with PostgresServer(fsync=True) as postgres, tempfile.TemporaryDirectory() as folder:
        url = postgres.create_database()
        with ServerProcess(folder, database=url) as server:
            return run_async(_measure(url, server.url, seconds))


if __name__ == "__main__":
    main(run)
