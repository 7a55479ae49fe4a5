"""Decides when to bring the index for history up to date. No commit waits for it."""

import asyncio
from functools import partial

from queue_runtime_broker.engine.background.attempts import attempt
from queue_runtime_broker.engine.persistence.replica import Replica
from queue_runtime_broker.engine.runtime import Runtime

EVERY_ROWS = 512
EVERY_MESSAGES = 4_096
"""A look-up searches what is not indexed yet, which is normally less than this."""


class Indexer:
    """Indexing is due when a stream's log or its sequence numbers pass a multiple of the above.

    That depends on the stream alone, so processes that each make one commit keep the index up to
    date too. What a crash leaves undone is done by the next process that uses the stream.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._due: dict[int, tuple[int, int]] = {}
        self._working: asyncio.Task[None] | None = None

    def consider(self, replica: Replica) -> None:
        position, number = replica.head.position, replica.state.totals.next_sequence - 1
        goal = position - position % EVERY_ROWS, number - number % EVERY_MESSAGES
        if goal != replica.index_goal:
            replica.index_goal = self._due[replica.stream_id] = goal
            if self._working is None:
                self._working = self._runtime.spawn(self._work())

    async def finish(self) -> None:
        if self._working is not None:
            await asyncio.wait([self._working])

    async def _work(self) -> None:
        """One stream at a time, so that indexing takes one connection. What fails is left for the
        stream's next turn."""
        try:
            while self._due:
                stream = next(iter(self._due))
                goal = self._due.pop(stream)
                await attempt(partial(self._runtime.store.update_index, stream, *goal))
        finally:
            self._working = None
