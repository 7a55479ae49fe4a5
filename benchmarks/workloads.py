"""Workloads for `versions.Runner`. They use only what the first release's public API had."""

import itertools
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

import queue_runtime as qr
from benchmarks.harness import Step, next_body, round_trip

SESSION_LENGTH = 10


def session_round_trip(queue: qr.Queue, session_ids: Iterator[str]) -> Step:
    """Send ten messages to one session; accept the next available and complete ten of its."""

    async def step() -> int:
        session_id = next(session_ids)
        batch = [qr.Message(next_body(), session_id=session_id) for _ in range(SESSION_LENGTH)]
        await queue.send_batch(batch)
        if not (session := await queue.accept_session()):
            return 0
        async with session:
            received = await session.receive(SESSION_LENGTH)
            await session.complete_batch(received)
        return len(received)

    return step


@asynccontextmanager
async def sessions_with_duplicate_detection(url: str) -> AsyncIterator[Step]:
    async with qr.connect(url) as client:
        await client.create_queue(qr.QueueDefinition("q", sessions=True, duplicate_window=600))
        yield session_round_trip(client.queue("q"), itertools.cycle(f"s{n}" for n in range(100)))


@asynccontextmanager
async def plain_queues(url: str, queues: str = "1", batch: str = "1") -> AsyncIterator[Step]:
    """Each round trip is on the next queue in turn."""
    async with qr.connect(url) as client:
        steps = []
        for number in range(int(queues)):
            await client.create_queue(qr.QueueDefinition(f"q{number}"))
            steps.append(round_trip(client.queue(f"q{number}"), int(batch)))
        in_turn = itertools.cycle(steps)
        yield lambda: next(in_turn)()
