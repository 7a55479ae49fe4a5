"""What one run of a worker needs, with or without sessions."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from queue_runtime._client.queue import Queue
from queue_runtime._client.receivers import Receiver
from queue_runtime._middleware.resilience import RetryPolicy
from queue_runtime._model import clock
from queue_runtime._model.capabilities import Support
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._providers.protocol import Action, Settlement
from queue_runtime._worker.handlers import HandlerRunner
from queue_runtime._worker.leases import Lease, Leases
from queue_runtime.errors import (
    BatchFailed,
    DataDamaged,
    LockLost,
    QueueDisabled,
    QueueError,
    TransientError,
    Unsupported,
)

log = logging.getLogger("queue_runtime.worker")

T = TypeVar("T")

POLL_SECONDS = 20
MAX_PREFETCH = 200
PREFETCH_SECONDS = 0.02
"""A worker fetches ahead only as many messages as its handler gets through in this time."""
MAX_PARKED = 100

ABANDON = Settlement(Action.ABANDON)
RELEASE = Settlement(Action.RELEASE)

PASSING = (TransientError, QueueDisabled)
"""What a worker waits out. An administrator who turns a queue off will turn it on again."""

_SAME_DAMAGE_LIMIT = 3
_RECONNECT = RetryPolicy(initial_delay=0.1, max_delay=2)


class Stopping:
    """The request to stop, which ends waits for work but not the work itself."""

    def __init__(self) -> None:
        self.requested = False
        self._waits: set[asyncio.Future[Any]] = set()

    def request(self) -> None:
        self.requested = True
        # Each is cancelled only once: a second time would interrupt its giving back.
        while self._waits:
            self._waits.pop().cancel()

    async def cuts_short(self, waiting: Coroutine[Any, Any, T]) -> T | None:
        """The result of `waiting`, or None if a stop came first."""
        if self.requested:
            waiting.close()
            return None
        wait = asyncio.ensure_future(waiting)
        self._waits.add(wait)
        try:
            return await wait
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise
            return None
        finally:
            self._waits.discard(wait)


async def past_damage(queue: str, call: Callable[[], Awaitable[T]]) -> T:
    """Repeat a receive that met a damaged body, which the broker then dead-letters.

    The error names the message, so it differs each time. One that recurs is about the queue.
    """
    last, repeats = "", 0
    while True:
        try:
            return await call()
        except DataDamaged as error:
            last, repeats = str(error), repeats + 1 if str(error) == last else 1
            if repeats == _SAME_DAMAGE_LIMIT:
                raise
            if repeats == 1:
                about = {"event": "damage_met", "queue": queue}
                log.error("a receive from %r met damage: %s", queue, error, extra=about)
            else:
                await asyncio.sleep(_RECONNECT.delay(repeats))


async def persist(queue: str, call: Callable[[], Awaitable[T]]) -> T:
    """Repeat `call` for as long as it fails with an error that passes."""
    failures = 0
    while True:
        try:
            result = await past_damage(queue, call)
        except PASSING as error:
            failures += 1
            level = logging.WARNING if failures == 1 else logging.DEBUG
            about = {"event": "worker_waiting", "queue": queue}
            log.log(
                level, "cannot receive from %r, and keeps trying: %s", queue, error, extra=about
            )
            await asyncio.sleep(_RECONNECT.delay(failures))
        else:
            if failures:
                about = {"event": "worker_resumed", "queue": queue}
                log.info("receiving from %r again", queue, extra=about)
            return result


class Shift:
    def __init__(
        self,
        queue: Queue,
        handler: HandlerRunner,
        concurrency: int,
        leases: Leases,
        stopping: Stopping,
    ) -> None:
        self.queue = queue
        self.name = queue._source.queue
        self.handler = handler
        self.concurrency = concurrency
        self.leases = leases
        self.stopping = stopping
        self.tasks = asyncio.TaskGroup()
        self.failure: QueueError | None = None
        capabilities = queue._connection.capabilities
        self.can_release = capabilities["release"] is Support.NATIVE
        self._can_delay = capabilities.supports("abandon_delay")
        self._clock = queue._connection.clock
        self._parking = asyncio.Semaphore(MAX_PARKED)
        self._doubtful = False

    def fail(self, error: QueueError) -> None:
        """Finish what is held, as after `stop()`, and then have `run()` raise `error`."""
        self.failure = self.failure or error
        self.stopping.request()

    def note_received(self, messages: Sequence[ReceivedMessage]) -> None:
        # A message that crashes its process must not use up the deliveries of others with it.
        self._doubtful = any(message.delivery_count > 1 for message in messages)

    def prefetch(self, handlers: int) -> int:
        """How many messages to hold beyond those that `handlers` can start on at once."""
        usual = self.handler.usual_seconds
        if usual is None or self._doubtful or not self.can_release:
            return 0
        return min(MAX_PREFETCH, int(PREFETCH_SECONDS / max(usual, 1e-6)) * handlers)

    async def settle(
        self,
        receiver: Receiver,
        leased: Sequence[tuple[ReceivedMessage, Lease]],
        settlement: Settlement,
    ) -> bool:
        """Keep trying while the locks may last. Return whether every message was settled."""
        failures = 0
        while True:
            try:
                await receiver._settle([message for message, _ in leased], settlement)
                return True
            except QueueError as error:
                # Even if it is transient too: what it did settle must not be settled again.
                if isinstance(error, BatchFailed) and len(leased) > 1:
                    outcomes = zip(leased, error.outcomes, strict=False)
                    failed = [one for one, outcome in outcomes if isinstance(outcome, QueueError)]
                    return await self._settle_singly(receiver, failed or leased, settlement)
                if isinstance(error, TransientError):
                    failures += 1
                    if self.leases.now() >= max(lease.expires_at for _, lease in leased):
                        return self._give_up(leased, error)
                    await asyncio.sleep(_RECONNECT.delay(failures))
                    continue
                if isinstance(error, Unsupported) and settlement.delay:
                    raise
                if len(leased) == 1 or not isinstance(error, LockLost):
                    return self._give_up(leased, error)
                return await self._settle_singly(receiver, leased, settlement)

    async def _settle_singly(
        self,
        receiver: Receiver,
        leased: Sequence[tuple[ReceivedMessage, Lease]],
        settlement: Settlement,
    ) -> bool:
        return all(await asyncio.gather(*(self.settle(receiver, [x], settlement) for x in leased)))

    def _give_up(self, leased: Sequence[tuple[ReceivedMessage, Lease]], error: QueueError) -> bool:
        for _, lease in leased:
            self.leases.lose(lease, error)
        return False

    async def back_off(
        self,
        receiver: Receiver,
        message: ReceivedMessage,
        lease: Lease,
        settlement: Settlement,
        afterwards: Callable[[], Awaitable[None]],
    ) -> None:
        """Abandon with a delay. Where the provider has none, keep the lock for that long."""
        if self._can_delay or not settlement.delay:
            try:
                await self.settle(receiver, [(message, lease)], settlement)
            except Unsupported:
                pass
            else:
                await afterwards()
                return

        async def parked() -> None:
            try:
                await self.stopping.cuts_short(clock.sleep(self._clock, settlement.delay))
                await self.settle(receiver, [(message, lease)], ABANDON)
                await afterwards()
            finally:
                self._parking.release()

        await self._parking.acquire()
        self.tasks.create_task(parked())
