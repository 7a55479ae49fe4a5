"""`Worker`: it finds out whether its queue has sessions, and runs the matching loop."""

import asyncio
import logging
from contextlib import suppress

from queue_runtime._client.client import connection_of
from queue_runtime._client.leases import Leases
from queue_runtime._client.outages import retry_through_outages
from queue_runtime._client.queue import Queue
from queue_runtime._client.receivers import Session, source_of
from queue_runtime._model import validation
from queue_runtime._model.clock import Timer
from queue_runtime._model.validation import Duration
from queue_runtime._worker.handlers import Handler, HandlerRunner, WorkerBackoff
from queue_runtime._worker.message_loop import MessageLoop
from queue_runtime._worker.run import WorkerRun
from queue_runtime._worker.session_loop import SessionLoop
from queue_runtime._worker.signals import stop_on_sigterm
from queue_runtime._worker.stopping import StopRequest
from queue_runtime._worker.watchdog import Watchdog
from queue_runtime.errors import CredentialsExpired, InvalidArgument, QueueError, Unauthorized

log = logging.getLogger("queue_runtime.worker")

MAX_CONCURRENCY = 10_000
_CLEAN_UP_SECONDS = 5
_MIN_TIMEOUT_SECONDS = 0.001


class Worker:
    """Calls `handler(message)` or `handler(message, context)` for each message of `queue`.

    Returning completes the message, raising `Reject` dead-letters it, and any other exception
    abandons it for `backoff`: a `RetryPolicy`, a duration, or a function of the delivery count.
    A plain handler runs in a thread. Up to `concurrency` run at once, and one per session.

    A handler that runs for longer than `timeout` has failed. After a stop, running handlers have
    `shutdown_timeout` to finish. Neither has a limit by default.
    """

    def __init__(
        self,
        queue: Queue,
        handler: Handler,
        *,
        concurrency: int = 1,
        backoff: WorkerBackoff | None = None,
        timeout: Duration | None = None,
        shutdown_timeout: Duration | None = None,
    ) -> None:
        if not isinstance(queue, Queue):
            raise InvalidArgument(
                "queue must come from an async client's queue(name); "
                "with qr.sync.connect, use qr.sync.Worker"
            )
        self._queue = queue
        self._connection = connection_of(queue)
        self._name = source_of(queue).queue
        self._concurrency = validation.whole_number("concurrency", concurrency, 1, MAX_CONCURRENCY)
        if timeout is not None:
            timeout = validation.seconds("timeout", timeout, _MIN_TIMEOUT_SECONDS)
        if shutdown_timeout is not None:
            shutdown_timeout = validation.seconds("shutdown_timeout", shutdown_timeout)
        self._shutdown_timeout = shutdown_timeout
        self._shutdown_timer: Timer | None = None
        self._stopping = StopRequest(self._start_shutdown_timer)
        self._handler = HandlerRunner(
            self._connection, self._name, handler, backoff, timeout, self._stopping
        )
        self._stop_wanted = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._accepted: Session | None = None

    def stop(self) -> None:
        """Take no more messages; `run` returns once running handlers finish. Thread-safe."""
        self._stop_wanted = True
        if self._loop is None:
            return
        with suppress(RuntimeError):  # The loop is closed, so the worker has stopped already.
            self._stopping.requested = True
            self._loop.call_soon_threadsafe(self._stopping.request)

    def _terminate(self, at_once: bool) -> None:
        self.stop()
        if self._loop is not None:
            then = self._handler.give_up_all if at_once else self._log_stopping
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(then)

    def _log_stopping(self) -> None:
        log.info(
            "finishing the running handlers of %r; a second SIGTERM gives up on them",
            self._name,
            extra={"event": "worker_stopping", "queue": self._name},
        )

    def _start_shutdown_timer(self) -> None:
        if self._shutdown_timeout is not None and self._shutdown_timer is None:
            self._shutdown_timer = self._connection.clock.call_later(
                self._shutdown_timeout, self._handler.give_up_all
            )

    async def run(self) -> None:
        """Work until `stop()` or SIGTERM. Outages are waited out; a permanent error is raised."""
        if self._loop is not None:
            raise InvalidArgument("a worker runs only once; make a new one")
        self._loop = asyncio.get_running_loop()
        if self._stop_wanted:
            return
        name = self._name
        with stop_on_sigterm(self._terminate):
            try:
                if kind := await self._stopping.unless_stopped(
                    retry_through_outages(name, self._inspect_queue)
                ):
                    log.info(
                        "working on %r", name, extra={"event": "worker_started", "queue": name}
                    )
                    await self._work(*kind)
            finally:
                self._handler.close()
                if self._shutdown_timer is not None:
                    self._shutdown_timer.cancel()
        log.info("stopped working on %r", name, extra={"event": "worker_stopped", "queue": name})

    async def _inspect_queue(self) -> tuple[bool, float | None]:
        """Whether the queue has sessions, and its lock duration if the access key may read it."""
        provider = await self._connection.provider()
        try:
            definition = await provider.get_queue(self._name)
        except CredentialsExpired:
            raise
        except Unauthorized:
            return await self._accepts_sessions(), None
        return definition.sessions, definition.lock_duration

    async def _accepts_sessions(self) -> bool:
        try:
            session = await self._queue.accept_session()
        except InvalidArgument:
            return False
        # The session loop starts with it, because on SQS closing it would use up a delivery.
        self._accepted = session
        return True

    async def _work(self, has_sessions: bool, lock_duration: float | None) -> None:
        leases = Leases(self._connection, self._name, lock_duration)
        run = WorkerRun(self._queue, self._handler, self._concurrency, leases, self._stopping)
        loop = SessionLoop(run, self._accepted) if has_sessions else MessageLoop(run)
        watchdog = Watchdog(self._connection, leases)
        watchdog.start()
        try:
            async with run.tasks:
                await loop.run()
        except asyncio.CancelledError:
            self._stopping.request()
            with suppress(TimeoutError, QueueError):
                await asyncio.wait_for(loop.after_cancellation(), _CLEAN_UP_SECONDS)
            raise
        finally:
            watchdog.stop()
            leases.close()
        if self._stopping.failure is not None:
            raise self._stopping.failure
