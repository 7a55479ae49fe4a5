"""pgmq, the peer on PostgreSQL: its own SQL functions, through an asyncpg pool of 8."""

import itertools
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import distribution
from typing import Any

import asyncpg

from benchmarks.harness import BODIES, Step


@asynccontextmanager
async def pgmq_pool(url: str) -> AsyncIterator[Any]:
    async def no_reset(connection: Any) -> None:
        """The pool's default reset would cost pgmq an extra round trip on every call."""

    async with asyncpg.create_pool(url, min_size=8, max_size=8, reset=no_reset) as pool:
        await pool.execute(distribution("pgmq").locate_file("pgmq/sql/pgmq.sql").read_text())
        yield pool


async def pgmq_round_trip(pool: Any, queue: str, batch: int) -> Step:
    await pool.execute("select pgmq.create($1)", queue)
    bodies = itertools.cycle([json.dumps(body) for body in BODIES])
    read = "select msg_id, message from pgmq.read($1::text, 30, $2::int)"

    async def single() -> int:
        await pool.fetch("select pgmq.send($1::text, $2::jsonb)", queue, next(bodies))
        rows = await pool.fetch(read, queue, 1)
        for row in rows:
            await pool.fetch("select pgmq.delete($1::text, $2::bigint)", queue, row[0])
        return len(rows)

    async def batched() -> int:
        sent = list(itertools.islice(bodies, batch))
        await pool.fetch("select pgmq.send_batch($1::text, $2::jsonb[])", queue, sent)
        if ids := [row[0] for row in await pool.fetch(read, queue, batch)]:
            await pool.fetch("select pgmq.delete($1::text, $2::bigint[])", queue, ids)
        return len(ids)

    return single if batch == 1 else batched
