"""Working through a session queue: `concurrency` sessions at once, one message at a time in each.

A message is settled before the next of its session starts, so a crash repeats at most that one.
"""

import asyncio
import logging
from time import monotonic

from queue_runtime._client.leases import Lease
from queue_runtime._client.outages import OUTAGE_ERRORS, retry_past_damage, retry_through_outages
from queue_runtime._client.receivers import Session, close_session, source_of
from queue_runtime._client.settling import COMPLETE
from queue_runtime._client.stream import POLL_SECONDS
from queue_runtime._model.arguments import Action, Settlement
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._worker.run import ABANDON, Leased, WorkerRun
from queue_runtime.errors import LockLost, QueueError, TransientError

log = logging.getLogger("queue_runtime.worker")

TURN_MESSAGES = 25
TURN_SECONDS = 1
"""After either limit the worker closes a busy session, so that other sessions get a turn."""

_FIRST_WAIT_SECONDS = 1
"""A turn's first receive waits, or a session with nothing ready would be accepted in a loop."""
_PAUSE_SECONDS = 0.2


class SessionLoop:
    def __init__(self, run: WorkerRun, accepted: Session | None) -> None:
        """`accepted` is a session that the worker holds already."""
        self._run = run
        self._name = run.source.queue
        self._accepted = accepted
        self._polling = asyncio.Lock()
        self._held: set[Session] = set()
        self._running: dict[Session, Leased] = {}

    async def run(self) -> None:
        for _ in range(self._run.concurrency):
            self._run.tasks.create_task(self._serve_sessions())

    async def after_cancellation(self) -> None:
        async def give_back(session: Session) -> None:
            if running := self._running.get(session):
                if not self._run.handler.is_async:
                    return  # A thread cannot be stopped, so its lock must run out.
                await self._run.settle([running], ABANDON)
            await self._close(session, None)

        await asyncio.gather(*map(give_back, self._held.copy()))

    async def _serve_sessions(self) -> None:
        run = self._run
        busy = False
        accepted, self._accepted = self._accepted, None
        try:
            if accepted is not None:
                await self._take_turn(accepted)
            while not run.stopping.requested:
                session = await run.stopping.unless_stopped(self._accept(busy))
                busy = session is not None
                if session is not None:
                    await self._take_turn(session)
        except QueueError as error:
            run.stopping.fail(error)

    async def _accept(self, busy: bool) -> Session | None:
        queue, name = self._run.queue, self._name
        if busy:
            return await retry_through_outages(name, queue.accept_session)
        # One long poll is enough while the queue is idle, however many sessions we could take.
        async with self._polling:
            return await retry_through_outages(
                name, lambda: queue.accept_session(wait=POLL_SECONDS)
            )

    async def _take_turn(self, session: Session) -> None:
        self._held.add(session)
        lease = self._run.leases.hold(source_of(session))
        try:
            failure = await self._handle_messages(session, lease)
        except LockLost as error:
            self._run.leases.lose(lease, error)
            failure = None
        except QueueError:
            await self._close(session, lease)
            raise
        if failure is None:
            await self._close(session, lease)
        else:
            message, settlement = failure
            await self._run.back_off(
                message, lease, settlement, lambda: self._close(session, lease)
            )

    async def _handle_messages(
        self, session: Session, lease: Lease
    ) -> tuple[ReceivedMessage, Settlement] | None:
        """Return the message that failed, if one did; later messages of its session wait for it."""
        run = self._run
        left, ends_at = TURN_MESSAGES, monotonic() + TURN_SECONDS

        def is_over() -> bool:
            return run.stopping.requested or lease.lost or monotonic() > ends_at

        def wanted() -> int:
            return min(left, 1 + run.prefetch(1))

        # A turn always has one receive: on plain SQS, accepting has used a delivery already.
        messages = await self._receive(session, wanted(), _FIRST_WAIT_SECONDS)
        while messages:
            left -= len(messages)
            finished = None
            for index, message in enumerate(messages):
                if lease.lost or (index and is_over()):
                    return None
                self._running[session] = message, lease
                settlement = await run.handle(message, lease, session)
                del self._running[session]
                lease.settling = False  # A session's lock outlasts the commit of one message.
                if settlement is None:
                    continue
                if settlement.action is Action.RELEASE:
                    return None  # Closing the session releases it, with those behind it.
                if settlement.action is Action.ABANDON:
                    return message, settlement
                goes_on = message is messages[-1] and left and not is_over()
                if settlement is COMPLETE and goes_on and run.connection.on_broker:
                    finished = message, lease
                elif not await run.settle([(message, lease)], settlement):
                    return None
                if settlement.action is Action.DEAD_LETTER and message is not messages[-1]:
                    return None  # The session may have halted, so the rest must be received again.
            if finished is not None:
                messages = await self._complete_and_receive(session, finished, wanted())
            elif left and not is_over():
                messages = await self._receive(session, wanted(), 0)
            else:
                break
        return None

    async def _complete_and_receive(
        self, session: Session, finished: Leased, count: int
    ) -> list[ReceivedMessage]:
        """Both share a round trip and a commit. The completion lasts through an outage."""
        receiving = asyncio.create_task(self._receive(session, count, 0))
        try:
            # If it fails, closing the session gives back whatever was received.
            return await receiving if await self._run.settle([finished], COMPLETE) else []
        finally:
            if not receiving.cancel() and not receiving.cancelled():
                receiving.exception()

    async def _receive(self, session: Session, count: int, wait: float) -> list[ReceivedMessage]:
        try:
            messages = await retry_past_damage(self._name, lambda: session.receive(count, wait))
        except OUTAGE_ERRORS as error:
            # The failed receive may have locked messages. Asking again would skip them, whereas
            # closing the session puts them back at its head.
            about = {"event": "worker_waiting", "queue": self._name}
            log.warning(
                "cannot receive from session %r: %s", session.session_id, error, extra=about
            )
            await asyncio.sleep(_PAUSE_SECONDS)
            return []
        self._run.note_received(messages)
        return messages

    async def _close(self, session: Session, lease: Lease | None) -> None:
        if lease is not None:
            self._run.leases.drop(lease)
        while True:
            try:
                # A failed settlement must use up a delivery, or the message would repeat for ever.
                await close_session(session, failed=lease is not None and lease.lost)
                break
            except QueueError as error:
                now = self._run.leases.now()
                still_locked = lease is not None and now < lease.expires_at
                if (
                    still_locked
                    and isinstance(error, TransientError)
                    and not self._run.stopping.requested
                ):
                    await asyncio.sleep(_PAUSE_SECONDS)
                    continue
                log.warning(
                    "could not close session %r, so it stays locked until it expires: %s",
                    session.session_id,
                    error,
                    extra={"event": "session_close_failed", "queue": self._name},
                )
                break
        self._held.discard(session)
