"""Working through a queue without sessions.

One task fetches, `concurrency` tasks run the handler, and one completes whatever has finished
since its last call, so that quick handlers share round trips.
"""

import asyncio
from collections import deque
from contextlib import suppress
from time import monotonic

from queue_runtime._client.leases import Lease
from queue_runtime._client.outages import retry_through_outages
from queue_runtime._client.settling import COMPLETE, LINGER_SECONDS, RELEASE
from queue_runtime._client.stream import POLL_SECONDS
from queue_runtime._model.arguments import Action, Settlement
from queue_runtime._model.limits import MAX_BATCH_MESSAGES
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._worker.run import ABANDON, Leased, WorkerRun
from queue_runtime.errors import QueueError

STALLED_SECONDS = 1
"""Messages fetched ahead go back to the queue if no handler gets to them in this time."""
_YIELD_AFTER_SECONDS = 0.005


class MessageLoop:
    def __init__(self, run: WorkerRun) -> None:
        self._run = run
        self._waiting: deque[Leased] = deque()
        self._running: dict[Lease, Leased] = {}
        self._finished: list[Leased] = []
        self._handlers = 0
        self._completing = False
        self._room = asyncio.Event()
        self._batch_full = asyncio.Event()

    async def run(self) -> None:
        try:
            await self._run.stopping.unless_stopped(self._fetch())
        except QueueError as error:
            self._run.stopping.fail(error)
        await self._release_waiting()

    async def after_cancellation(self) -> None:
        give_back = RELEASE if self._run.can_release else ABANDON
        leased = [(self._finished, COMPLETE), (list(self._waiting), give_back)]
        if self._run.handler.is_async:  # A thread cannot be stopped, so its lock must run out.
            leased.append((list(self._running.values()), ABANDON))
        for batch, settlement in leased:
            await self._settle(batch, settlement)

    def _wanted(self) -> int:
        run = self._run
        limit = run.concurrency + run.prefetch(run.concurrency)
        if self._waiting or len(self._finished) > limit:
            return 0
        return min(limit - len(self._running), MAX_BATCH_MESSAGES)

    async def _fetch(self) -> None:
        run = self._run
        while True:
            if self._wanted() <= 0:
                await self._wait_for_room()
                continue
            messages = await retry_through_outages(run.source.queue, self._receive)
            run.note_received(messages)
            hold, source = run.leases.hold, run.source
            self._waiting.extend((message, hold(source, message)) for message in messages)
            for _ in range(min(len(messages), run.concurrency - self._handlers)):
                self._handlers += 1
                run.tasks.create_task(self._handle_waiting())
            # A cloud bills each receive, so there the next one waits for a handler to finish.
            if messages and run.connection.on_broker:
                await self._let_handlers_start()

    async def _let_handlers_start(self) -> None:
        """Return as soon as a handler is free for another message.

        If the next receive reaches the broker before the next send, they need only one commit.
        """
        await asyncio.sleep(0)
        if self._handlers == self._run.concurrency:
            await self._wait_for_room()
        elif not self._may_linger():
            await asyncio.sleep(0)  # Completions that are due leave before the receive.

    async def _receive(self) -> list[ReceivedMessage]:
        return await self._run.queue.receive(max(1, self._wanted()), POLL_SECONDS)

    async def _wait_for_room(self) -> None:
        self._room.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(STALLED_SECONDS):
                await self._room.wait()
            return
        if self._waiting and self._run.can_release:
            self._run.handler.average_seconds = None
            self._run.tasks.create_task(self._release_waiting())
            await asyncio.sleep(0)

    async def _release_waiting(self) -> None:
        # Without `release` nothing is prefetched, so each waiting message has a free handler.
        if self._run.can_release:
            batch = list(self._waiting)
            self._waiting.clear()
            await self._settle(batch, RELEASE)

    async def _handle_waiting(self) -> None:
        run = self._run
        yield_at = monotonic() + _YIELD_AFTER_SECONDS
        while self._waiting and not (run.stopping.requested and run.can_release):
            leased = message, lease = self._waiting.popleft()
            if lease.lost:
                continue
            self._running[lease] = leased
            settlement = await run.handle(message, lease)
            if settlement is None:
                run.leases.drop(lease)
            elif settlement is COMPLETE:
                self._complete_soon(leased)
            else:
                await self._settle_failed(leased, settlement)
            del self._running[lease]
            if monotonic() > yield_at:  # A handler that never awaits would block the event loop.
                await asyncio.sleep(0)
                yield_at = monotonic() + _YIELD_AFTER_SECONDS
        self._handlers -= 1
        self._room.set()

    async def _settle_failed(self, leased: Leased, settlement: Settlement) -> None:
        message, lease = leased

        async def drop() -> None:
            self._run.leases.drop(lease)

        if settlement.action is Action.ABANDON:
            lease.settling = True
            await self._run.back_off(message, lease, settlement, drop)
        else:
            await self._settle([leased], settlement)

    def _complete_soon(self, leased: Leased) -> None:
        self._finished.append(leased)
        if not self._may_linger():
            self._batch_full.set()
        if not self._completing:
            self._completing = True
            self._run.tasks.create_task(self._complete_finished())

    def _may_linger(self) -> bool:
        """A few completions wait for more, so that they do not hold up the next send's commit.

        Without prefetching there is no wait, since the next message may crash the worker.
        """
        return len(self._finished) <= self._run.prefetch(self._run.concurrency) // 4

    async def _complete_finished(self) -> None:
        while self._finished:
            if self._may_linger():
                self._batch_full.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(LINGER_SECONDS):
                        await self._batch_full.wait()
            batch = self._finished.copy()
            await self._settle(batch, COMPLETE)
            del self._finished[: len(batch)]
            self._room.set()
        self._completing = False

    async def _settle(self, leased: list[Leased], settlement: Settlement) -> None:
        for _, lease in leased:
            lease.settling = True
        for start in range(0, len(leased), MAX_BATCH_MESSAGES):
            batch = leased[start : start + MAX_BATCH_MESSAGES]
            await self._run.settle(batch, settlement)
        for _, lease in leased:
            self._run.leases.drop(lease)
