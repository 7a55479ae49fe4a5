"""Ten minutes of steady traffic with a history limit of 32 MiB: does anything keep growing?"""

import asyncio
import tempfile
from pathlib import Path

import asyncpg

import queue_runtime as qr
from benchmarks.harness import (
    Result,
    in_own_process,
    main,
    next_body,
    rate,
    resident_megabytes,
    run_async,
)
from queue_runtime._middleware.request_ids import RequestPool
from queue_runtime._model.arguments import Action, Settlement, Source
from queue_runtime._model.messages import new_message_id
from queue_runtime_broker.embedded import EmbeddedProvider
from queue_runtime_broker.engine.engine import Engine, EngineOptions
from queue_runtime_broker.store.opening import open_store
from queue_runtime_broker.store.urls import sqlite_path
from tests.support.postgres import PostgresServer

MINUTES = 10
_SAMPLE_SECONDS = 5
_PAUSE_SECONDS = 0.04


async def _database_megabytes(url: str) -> float:
    if url.startswith("sqlite"):
        file = Path(sqlite_path(url))
        return sum(path.stat().st_size for path in file.parent.iterdir()) / 1e6
    connection = await asyncpg.connect(url)
    try:
        return await connection.fetchval("select pg_database_size(current_database())") / 1e6
    finally:
        await connection.close()


async def _sample(url: str) -> list[tuple[float, float]]:
    engine = Engine(await open_store(url), EngineOptions(history_bytes=32 * 1024 * 1024))
    await engine.start()
    provider, pool = EmbeddedProvider(engine), RequestPool()
    await provider.create_queue(qr.QueueDefinition("q", duplicate_window=30))

    async def paced() -> int:
        await asyncio.sleep(_PAUSE_SECONDS)
        batch = [qr.Message(next_body(), message_id=new_message_id()) for _ in range(10)]
        with pool.borrow() as request:
            await provider.send("q", batch, request)
        with pool.borrow() as request:
            received = await provider.receive(Source("q"), 10, 0, request)
        with pool.borrow() as request:
            await provider.settle(Source("q"), received, Settlement(Action.COMPLETE), request)
        return len(received)

    samples = []
    try:
        for _ in range(MINUTES * 60 // _SAMPLE_SECONDS):
            await rate(paced, 8, _SAMPLE_SECONDS)
            samples.append((resident_megabytes(), await _database_megabytes(url)))
    finally:
        await engine.close()
    return samples


def sample(url: str) -> list[tuple[float, float]]:
    return run_async(_sample(url))


def run(seconds: float) -> list[Result]:
    results = []
    with PostgresServer(fsync=True) as server, tempfile.TemporaryDirectory() as folder:
        urls = {"PostgreSQL": server.create_database(), "SQLite": f"sqlite:///{folder}/queues.db"}
        running = {kind: in_own_process(sample, url) for kind, url in urls.items()}
        for kind, samples in running.items():
            for what, sizes in zip(
                ("memory", "size"), zip(*samples.result(), strict=True), strict=True
            ):
                half = len(sizes) // 2
                later, earlier = max(sizes[half:]), max(sizes[:half])
                case = f"{kind}: peak {what}, last five minutes"
                results.append(Result(case, later, earlier, "in the first five", "MB", at_most=1.1))
    return results


if __name__ == "__main__":
    main(run)
