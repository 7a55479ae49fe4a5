"""The message counts of every queue and topic. Idle ones are included, since alerts watch them."""

import asyncio
import logging
from contextlib import suppress

from queue_runtime._model.outbox_health import OutboxHealth
from queue_runtime.errors import QueueError, QueueNotFound
from queue_runtime_broker.core.commands import Describe, Summary
from queue_runtime_broker.core.decisions.topics import ListSubscriptions
from queue_runtime_broker.engine.engine import Engine, QueueInfo
from queue_runtime_broker.engine.outbox_health import outbox_health
from queue_runtime_broker.store.protocol import Head

_WAIT_SECONDS = 5
_QUEUES_AT_ONCE = 8

_log = logging.getLogger("queue_runtime.server")


class QueueCounts:
    """Reads a queue again only when its log has grown, so that idle queues can leave memory."""

    def __init__(self, engine: Engine) -> None:
        self.database_is_up = False
        self.queues: dict[str, Summary | None] = {}
        """None for a queue that failed, or has yet to be read."""
        self.subscriptions: dict[str, int] = {}
        """How many each topic has."""
        self.outbox: list[OutboxHealth] = []
        self._engine = engine
        self._heads: dict[int, Head | None] = {}
        self._counting: asyncio.Task[None] | None = None

    async def refresh(self) -> None:
        """Concurrent scrapes share one count. If it is slow, they return and it continues."""
        if self._counting is None or self._counting.done():
            self._counting = asyncio.create_task(self._count())
        await asyncio.wait([self._counting], timeout=_WAIT_SECONDS)

    async def close(self) -> None:
        if self._counting is not None:
            self._counting.cancel()
            with suppress(asyncio.CancelledError):
                await self._counting

    async def _count(self) -> None:
        self.database_is_up = False
        try:
            queues = await self._engine.list_entities()
            heads = await self._engine.store.heads([queue.stream for queue in queues])
            self.outbox = await outbox_health(self._engine.store)
        except QueueError as error:
            _log.warning("Cannot count the queues for /metrics: %s", error)
            return
        self.database_is_up = True
        self.queues = {queue.name: self.queues.get(queue.name) for queue in queues}
        self.subscriptions = {t: n for t, n in self.subscriptions.items() if t in self.queues}
        self._heads = {stream: head for stream, head in self._heads.items() if stream in heads}
        changed = [q for q in queues if self._heads.get(q.stream, ()) != heads.get(q.stream)]
        unread = iter(changed)

        async def read_some() -> None:
            for queue in unread:
                await self._read(queue, heads.get(queue.stream))

        await asyncio.gather(*(read_some() for _ in range(_QUEUES_AT_ONCE)))

    async def _read(self, queue: QueueInfo, head: Head | None) -> None:
        try:
            handle = self._engine.queue(queue.name)
            if queue.settings.is_topic:
                self.subscriptions[queue.name] = len(await handle.run(ListSubscriptions()))
            self.queues[queue.name] = await handle.run(Describe())
            self._heads[queue.stream] = head
        except QueueNotFound:
            del self.queues[queue.name]
        except QueueError:
            self.queues[queue.name] = None
