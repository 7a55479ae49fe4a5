"""Ten minutes of traffic in which one message in 1,000 is never settled, with a history limit of
32 MiB: do memory and disk stay in proportion to what is live?"""

import asyncio
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import queue_runtime as qr
from benchmarks.harness import (
    Result,
    in_own_process,
    main,
    rate,
    resident_megabytes,
    run_async,
)
from queue_runtime._middleware.request_ids import RequestPool
from queue_runtime._model.arguments import Action, Settlement, Source
from queue_runtime._model.messages import new_message_id
from queue_runtime_broker.embedded import EmbeddedProvider
from queue_runtime_broker.engine.background.history_limits import Limits
from queue_runtime_broker.engine.engine import Engine, EngineOptions
from queue_runtime_broker.store.opening import open_store
from queue_runtime_broker.store.urls import sqlite_path
from tests.support.postgres import PostgresServer
from tests.support.stores import sql

_LENGTH_FACTOR = 100
"""The run is this many times as long as `--seconds`, so ten minutes by default."""
_SAMPLES = 120
_PAUSE_SECONDS = 0.04
_BODY_BYTES = 1024
_NEVER_SETTLED = 1_000

# A row counts for 64 bytes more than its values.
_BYTES_FOR_MESSAGES = """
    SELECT (SELECT coalesce(sum(length(ends) + length(ids) + length(data) + 64), 0) FROM qrt_blobs)
        + (SELECT coalesce(sum(length(data) + 64), 0) FROM qrt_messages)
        + 64 * ((SELECT count(*) FROM qrt_ids) + (SELECT count(*) FROM qrt_marks))
"""


class Outcome(NamedTuple):
    """In megabytes."""

    memory: list[float]
    size: list[float]
    live: float
    """The bodies of the messages that were never settled."""
    kept: float
    """The bodies and index entries that are left once all history is pruned."""


async def _database_megabytes(url: str) -> float:
    if url.startswith("sqlite"):
        file = Path(sqlite_path(url))
        return sum(path.stat().st_size for path in file.parent.iterdir()) / 1e6
    return (await sql(url, "SELECT pg_database_size(current_database())"))[0][0] / 1e6


async def _sample(url: str, seconds: float) -> Outcome:
    engine = Engine(await open_store(url), EngineOptions(history_bytes=32 * 1024 * 1024))
    await engine.start()
    provider, pool = EmbeddedProvider(engine), RequestPool()
    await provider.create_queue(qr.QueueDefinition("q", duplicate_window=30))
    live = 0

    async def paced() -> int:
        nonlocal live
        await asyncio.sleep(_PAUSE_SECONDS)
        # Random bodies keep compression from hiding any growth.
        batch = [
            qr.Message(os.urandom(_BODY_BYTES), message_id=new_message_id()) for _ in range(10)
        ]
        with pool.borrow() as request:
            await provider.send("q", batch, request)
        with pool.borrow() as request:
            received = await provider.receive(Source("q"), 10, 0, request)
        done = [each for each in received if each.sequence_number % _NEVER_SETTLED]
        left = [each for each in received if not each.sequence_number % _NEVER_SETTLED]
        live += len(left)
        # A deferred message stays in the queue, and is not delivered again.
        for action, messages in ((Action.COMPLETE, done), (Action.DEFER, left)):
            if messages:
                with pool.borrow() as request:
                    await provider.settle(Source("q"), messages, Settlement(action), request)
        return len(received)

    memory, size = [], []
    try:
        for _ in range(_SAMPLES):
            await rate(paced, 8, seconds / _SAMPLES)
            memory.append(resident_megabytes())
            size.append(await _database_megabytes(url))
        if failures := await engine.maintain(Limits(0, 0)):
            raise failures["q"]
    finally:
        await engine.close()
    ((kept,),) = await sql(url, _BYTES_FOR_MESSAGES)
    return Outcome(memory, size, live * _BODY_BYTES / 1e6, float(kept) / 1e6)


def sample(url: str, seconds: float) -> Outcome:
    return run_async(_sample(url, seconds))


def run(seconds: float) -> list[Result]:
    results = []
    with PostgresServer(fsync=True) as server, tempfile.TemporaryDirectory() as folder:
        urls = {"PostgreSQL": server.create_database(), "SQLite": f"sqlite:///{folder}/queues.db"}
        seconds *= _LENGTH_FACTOR
        running = {kind: in_own_process(sample, url, seconds) for kind, url in urls.items()}
        for kind, future in running.items():
            memory, size, live, kept = future.result()
            for what, samples in (("memory", memory), ("size", size)):
                later, earlier = max(samples[_SAMPLES // 2 :]), max(samples[: _SAMPLES // 2])
                case = f"{kind}: peak {what}, second half"
                results.append(Result(case, later, earlier, "in the first", "MB", at_most=1.1))
            case = f"{kind}: stored without history"
            results.append(Result(case, kept, live, "of live bodies", "MB", at_most=1.5))
    return results


if __name__ == "__main__":
    main(run)
