"""The public API against pgmq on the same PostgreSQL server, with SQLite beside it."""

import tempfile

import queue_runtime as qr
from benchmarks.harness import Result, main, rates, round_trip, run_async
from benchmarks.peers import pgmq_pool, pgmq_round_trip
from tests.support.postgres import PostgresServer

# Tasks, batch size, and the ratio to reach.
CASES = ((1, 1, 0.9), (32, 1, 7.5), (8, 10, 3), (4, 100, 1.8))


async def _compare(url: str, folder: str, seconds: float) -> list[Result]:
    results = []
    async with (
        qr.connect(url) as postgresql,
        qr.connect(f"sqlite:///{folder}/queues.db") as sqlite,
        pgmq_pool(url) as pool,
    ):
        for tasks, batch, target in CASES:
            name = f"q{tasks}x{batch}"
            steps = [await pgmq_round_trip(pool, name, batch)]
            for client in (postgresql, sqlite):
                await client.create_queue(qr.QueueDefinition(name))
                steps.append(round_trip(client.queue(name), batch))
            pgmq, on_postgresql, on_sqlite = await rates(steps, tasks, seconds)
            case = f"{tasks}x{batch}"
            results += [
                Result(f"PostgreSQL {case}", on_postgresql, pgmq, "pgmq", at_least=target),
                Result(f"SQLite {case}", on_sqlite, pgmq, "pgmq"),
            ]
    return results


def run(seconds: float) -> list[Result]:
    with PostgresServer(fsync=True) as server, tempfile.TemporaryDirectory() as folder:
        return run_async(_compare(server.create_database(), folder, seconds))


if __name__ == "__main__":
    main(run)
