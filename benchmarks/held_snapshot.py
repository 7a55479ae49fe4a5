"""8x10 for a minute while another session holds a snapshot open, so that nothing is vacuumed."""

import asyncpg

import queue_runtime as qr
from benchmarks.harness import Result, Step, main, rate, round_trip, run_async
from benchmarks.peers import pgmq_pool, pgmq_round_trip
from tests.support.postgres import PostgresServer


async def _first_and_last(url: str, step: Step) -> tuple[float, float]:
    holder = await asyncpg.connect(url)
    try:
        await holder.execute("begin isolation level repeatable read; select txid_current()")
        windows = [await rate(step, 8, 10) for _ in range(6)]
    finally:
        await holder.close()
    return windows[0], windows[-1]


async def _compare(url: str) -> list[Result]:
    async with qr.connect(url) as client:
        await client.create_queue(qr.QueueDefinition("q"))
        first, last = await _first_and_last(url, round_trip(client.queue("q"), 10))
    async with pgmq_pool(url) as pool:
        _, pgmq = await _first_and_last(url, await pgmq_round_trip(pool, "q", 10))
    return [
        Result("snapshot held 60 s: last 10 s", last, first, "in the first", at_least=0.8),
        Result("snapshot held 60 s: last 10 s", last, pgmq, "pgmq", at_least=25),
    ]


def run(seconds: float) -> list[Result]:
    with PostgresServer(fsync=True) as server:
        return run_async(_compare(server.create_database()))


if __name__ == "__main__":
    main(run)
