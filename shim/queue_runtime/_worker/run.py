"""What the message loop and the session loop share: prefetching, settling and backing off."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from queue_runtime._client.client import connection_of
from queue_runtime._client.leases import Lease, Leases
from queue_runtime._client.outages import OUTAGE_ERRORS
from queue_runtime._client.queue import Queue
from queue_runtime._client.receivers import Session, source_of
from queue_runtime._client.settling import COMPLETE, RELEASE, settle_each
from queue_runtime._model import clock
from queue_runtime._model.arguments import Action, Settlement
from queue_runtime._model.capabilities import Support
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._model.steps import Step
from queue_runtime._worker.attempt import Attempt
from queue_runtime._worker.committing import Committer
from queue_runtime._worker.context import Context
from queue_runtime._worker.handlers import HandlerRunner
from queue_runtime._worker.outgoing import Outgoing
from queue_runtime._worker.stopping import StopRequest
from queue_runtime.errors import (
    LockLost,
    QueueError,
    Unsupported,
)

log = logging.getLogger("queue_runtime.worker")

MAX_PREFETCH = 200
PREFETCH_SECONDS = 0.02
"""A worker fetches ahead only as many messages as its handler gets through in this time."""
MAX_BACKING_OFF = 100
"""How many failed messages stay locked for their backoff, where `abandon` takes no delay."""

ABANDON = Settlement(Action.ABANDON)


Leased = tuple[ReceivedMessage, Lease]


class WorkerRun:
    """The state of one call of `Worker.run`."""

    def __init__(
        self,
        queue: Queue,
        handler: HandlerRunner,
        concurrency: int,
        leases: Leases,
        stopping: StopRequest,
    ) -> None:
        self.queue = queue
        self.connection = connection_of(queue)
        self.source = source_of(queue)
        self.handler = handler
        self.concurrency = concurrency
        self.leases = leases
        self.stopping = stopping
        self.tasks = asyncio.TaskGroup()
        self._owner = asyncio.current_task()
        capabilities = self.connection.capabilities
        self.can_release = capabilities["release"] is Support.NATIVE
        self._can_delay = capabilities.supports("abandon_delay")
        self._backing_off = asyncio.Semaphore(MAX_BACKING_OFF)
        self._saw_redelivery = False
        self._committer = Committer(self.connection, leases, stopping)

    def note_received(self, messages: Sequence[ReceivedMessage]) -> None:
        # A redelivered message may have crashed a worker. Prefetching pauses, so that another
        # crash does not use up the deliveries of other messages.
        self._saw_redelivery = any(message.delivery_count > 1 for message in messages)

    def prefetch(self, handlers: int) -> int:
        """How many messages to hold beyond those that `handlers` can start on at once."""
        average = self.handler.average_seconds
        if average is None or self._saw_redelivery or not self.can_release:
            return 0
        return min(MAX_PREFETCH, int(PREFETCH_SECONDS / max(average, 1e-6)) * handlers)

    async def handle(
        self, message: ReceivedMessage, lease: Lease, session: Session | None = None
    ) -> Settlement | None:
        """Run the handler and commit what it sent. Returns the settlement, if one is left to do."""
        if not self.handler.wants_context:
            return await self._call_handler(Attempt(message, lease, None))
        outgoing = Outgoing(self.connection, lease.source, message)
        try:
            context = Context(lease, session, outgoing)
            settlement = await self._call_handler(Attempt(message, lease, context))
        finally:
            steps = outgoing.close()
        if settlement is not COMPLETE or not steps:
            return settlement
        return await self._commit(message, lease, steps)

    async def _call_handler(self, attempt: Attempt) -> Settlement:
        try:
            return await self.handler.run(attempt, self.leases)
        except asyncio.CancelledError:
            # Otherwise the worker would hold this message for ever, with one task fewer.
            if self._owner is not None and not self._owner.cancelling():
                self.stopping.fail(QueueError("a handler cancelled the task that it runs in"))
            raise

    async def _commit(
        self, message: ReceivedMessage, lease: Lease, steps: Sequence[Step]
    ) -> Settlement | None:
        if lease.lost:
            return None
        try:
            return None if await self._committer.commit(steps, lease) else COMPLETE
        except LockLost as error:
            self.leases.lose(lease, error)
            return None
        except QueueError as error:
            log.error(
                "could not commit what the handler sent for message %r, so it is given back: %s",
                message.message_id,
                error,
                extra={
                    "event": "commit_failed",
                    "queue": self.source.queue,
                    "message_id": message.message_id,
                    "session_id": message.session_id,
                },
            )
            give_back = RELEASE if self.can_release else ABANDON
            if isinstance(error, OUTAGE_ERRORS):
                return give_back
            # A broker without transactions would fail every message, until all were dead letters.
            on_broker = self.connection.capabilities["worker_send"] is not Support.EMULATED
            if on_broker and isinstance(error, Unsupported):
                self.stopping.fail(error)
                return give_back
            return self.handler.commit_failed(message, error)

    async def settle(self, leased: Sequence[Leased], settlement: Settlement) -> bool:
        """Retry until the locks expire, and return whether every message was settled.

        The messages must come from one source.
        """
        source, messages = leased[0][1].source, [message for message, _ in leased]

        def keep_trying() -> bool:
            return self.leases.now() < max(lease.expires_at for _, lease in leased)

        settle = self.connection.settle
        unsettled = await settle_each(settle, source, messages, settlement, keep_trying)
        leases = {id(message): lease for message, lease in leased} if unsettled else {}
        for message, error in unsettled:
            if isinstance(error, Unsupported) and settlement.delay:
                raise error
            self.leases.lose(leases[id(message)], error)
        return not unsettled

    async def back_off(
        self,
        message: ReceivedMessage,
        lease: Lease,
        settlement: Settlement,
        afterwards: Callable[[], Awaitable[None]],
    ) -> None:
        """Abandon with a delay. If the provider cannot delay, keep the lock for that long."""
        if self._can_delay or not settlement.delay:
            try:
                await self.settle([(message, lease)], settlement)
            except Unsupported:
                pass
            else:
                await afterwards()
                return

        async def abandon_later() -> None:
            try:
                await self.stopping.unless_stopped(
                    clock.sleep(self.connection.clock, settlement.delay)
                )
                await self.settle([(message, lease)], replace(settlement, delay=0))
                await afterwards()
            finally:
                self._backing_off.release()

        await self._backing_off.acquire()
        self.tasks.create_task(abandon_later())
