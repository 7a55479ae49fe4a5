"""Working through a queue without sessions.

One task fetches, `concurrency` tasks run the handler, and one completes whatever has finished
since its last call, so that quick handlers share round trips.
"""

import asyncio
from collections import deque
from contextlib import suppress
from time import monotonic

from queue_runtime._client.receivers import COMPLETE
from queue_runtime._model.limits import MAX_BATCH_MESSAGES
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._providers.protocol import Action, Settlement
from queue_runtime._worker.leases import Lease
from queue_runtime._worker.run import ABANDON, POLL_SECONDS, RELEASE, Shift, persist
from queue_runtime.errors import QueueError

Leased = tuple[ReceivedMessage, Lease]

STALLED_SECONDS = 1
"""Messages fetched ahead go back to the queue if no handler gets to them in this time."""
_LONGEST_RUN_SECONDS = 0.005


class MessageLoop:
    def __init__(self, shift: Shift) -> None:
        self._shift = shift
        self._queue = shift.queue
        self._waiting: deque[Leased] = deque()
        self._running: dict[Lease, Leased] = {}
        self._finished: list[Leased] = []
        self._handlers = 0
        self._completing = False
        self._room = asyncio.Event()

    async def run(self) -> None:
        try:
            await self._shift.stopping.cuts_short(self._fetch())
        except QueueError as error:
            self._shift.fail(error)
        await self._give_back_waiting()

    async def after_cancellation(self) -> None:
        leased = [(self._finished, COMPLETE), (list(self._waiting), self._unseen())]
        if self._shift.handler.is_async:  # A thread cannot be stopped, so its lock must run out.
            leased.append((list(self._running.values()), ABANDON))
        for batch, settlement in leased:
            await self._settle(batch, settlement)

    def _unseen(self) -> Settlement:
        return RELEASE if self._shift.can_release else ABANDON

    def _wanted(self) -> int:
        shift = self._shift
        limit = shift.concurrency + shift.prefetch(shift.concurrency)
        if self._waiting or len(self._finished) > limit:
            return 0
        return min(limit - len(self._running), MAX_BATCH_MESSAGES)

    async def _fetch(self) -> None:
        shift = self._shift
        while True:
            if self._wanted() <= 0:
                await self._wait_for_room()
                continue
            messages = await persist(shift.name, self._receive)
            shift.note_received(messages)
            hold, source = shift.leases.hold, self._queue._source
            self._waiting.extend((message, hold(source, message)) for message in messages)
            for _ in range(min(len(messages), shift.concurrency - self._handlers)):
                self._handlers += 1
                shift.tasks.create_task(self._handle_waiting())

    async def _receive(self) -> list[ReceivedMessage]:
        return await self._queue.receive(max(1, self._wanted()), POLL_SECONDS)

    async def _wait_for_room(self) -> None:
        self._room.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(STALLED_SECONDS):
                await self._room.wait()
            return
        if self._waiting and self._shift.can_release:
            self._shift.handler.usual_seconds = None
            self._shift.tasks.create_task(self._give_back_waiting())
            await asyncio.sleep(0)

    async def _give_back_waiting(self) -> None:
        # Where giving back would use up a delivery, nothing was fetched that cannot start at once.
        if self._shift.can_release:
            batch = list(self._waiting)
            self._waiting.clear()
            await self._settle(batch, RELEASE)

    async def _handle_waiting(self) -> None:
        shift = self._shift
        yield_at = monotonic() + _LONGEST_RUN_SECONDS
        while self._waiting and not (shift.stopping.requested and shift.can_release):
            leased = message, lease = self._waiting.popleft()
            if lease.lost:
                continue
            self._running[lease] = leased
            settlement = await shift.handler.run(message, lease)
            if settlement is COMPLETE:
                self._complete_soon(leased)
            else:
                await self._settle_failed(leased, settlement)
            del self._running[lease]
            if monotonic() > yield_at:  # A handler need not await anything.
                await asyncio.sleep(0)
                yield_at = monotonic() + _LONGEST_RUN_SECONDS
        self._handlers -= 1
        self._room.set()

    async def _settle_failed(self, leased: Leased, settlement: Settlement) -> None:
        message, lease = leased

        async def drop() -> None:
            self._shift.leases.drop(lease)

        if settlement.action is Action.ABANDON:
            lease.settling = True
            await self._shift.back_off(self._queue, message, lease, settlement, drop)
        else:
            await self._settle([leased], settlement)

    def _complete_soon(self, leased: Leased) -> None:
        self._finished.append(leased)
        if not self._completing:
            self._completing = True
            self._shift.tasks.create_task(self._complete_finished())

    async def _complete_finished(self) -> None:
        while batch := self._finished.copy():
            await self._settle(batch, COMPLETE)
            del self._finished[: len(batch)]
            self._room.set()
        self._completing = False

    async def _settle(self, leased: list[Leased], settlement: Settlement) -> None:
        for _, lease in leased:
            lease.settling = True
        for start in range(0, len(leased), MAX_BATCH_MESSAGES):
            batch = leased[start : start + MAX_BATCH_MESSAGES]
            await self._shift.settle(self._queue, batch, settlement)
        for _, lease in leased:
            self._shift.leases.drop(lease)
