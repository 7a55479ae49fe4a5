"""Calling a handler, whatever its kind, and turning how it ended into a settlement."""

import asyncio
import inspect
import logging
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from queue_runtime import telemetry
from queue_runtime._client.connection import Connection
from queue_runtime._client.leases import Leases
from queue_runtime._client.loop_thread import is_running
from queue_runtime._client.settling import COMPLETE
from queue_runtime._client.transaction import BUFFERED
from queue_runtime._model import validation
from queue_runtime._model.arguments import Action, Settlement
from queue_runtime._model.failures import abandoning
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._model.resilience import RetryPolicy
from queue_runtime._model.validation import Duration
from queue_runtime._worker.attempt import Attempt, HandlerTimeout
from queue_runtime._worker.context import Context, Reject, Retry
from queue_runtime._worker.stopping import StopRequest
from queue_runtime._worker.threads import HandlerThreads
from queue_runtime.errors import InvalidArgument, QueueError, Unsupported
from queue_runtime.telemetry import metrics

log = logging.getLogger("queue_runtime.worker")

Handler = Callable[[ReceivedMessage], object] | Callable[[ReceivedMessage, Context], object]
WorkerBackoff = RetryPolicy | Duration | Callable[[int], Duration]

DEFAULT_BACKOFF = RetryPolicy(initial_delay=1, max_delay=60)

MAX_STUCK_THREADS = 100
"""With this many plain handlers still running past their timeout, the worker stops."""
CANCEL_SECONDS = 5
"""How long a cancelled handler may take to end before its lock is left to run out."""

_WEIGHT_OF_LATEST = 0.25


def delays_from(backoff: WorkerBackoff | None) -> Callable[[int], Duration]:
    if backoff is None:
        return DEFAULT_BACKOFF.delay
    if isinstance(backoff, RetryPolicy):
        return backoff.delay
    if callable(backoff):
        return backoff
    seconds = validation.seconds("backoff", backoff)
    return lambda _: seconds


def _wants_context(handler: Callable[..., object]) -> bool:
    try:
        signature = inspect.signature(handler)
    except (TypeError, ValueError):
        return False  # Some built-ins have no signature.

    def accepts(count: int) -> bool:
        try:
            signature.bind(*[None] * count)
        except TypeError:
            return False
        return True

    if not accepts(1) and not accepts(2):
        raise InvalidArgument(
            f"a handler takes (message) or (message, context), but this one takes {signature}"
        )
    second = list(signature.parameters)[1:2]
    return accepts(2) and (not accepts(1) or second in (["context"], ["ctx"]))


def _is_current(task: asyncio.Task[Any]) -> bool:
    return is_running(task.get_loop()) and asyncio.current_task() is task


def _with_stack(why: str, attempt: Attempt) -> HandlerTimeout:
    error = HandlerTimeout(why)
    error.add_note("The handler was here:\n" + "".join(attempt.stack().format()).rstrip())
    return error


class HandlerRunner:
    def __init__(
        self,
        connection: Connection,
        queue: str,
        handler: Handler,
        backoff: WorkerBackoff | None,
        timeout: float | None,
        stopping: StopRequest,
    ) -> None:
        if not callable(handler):
            raise InvalidArgument(f"handler must be callable, not {type(handler).__name__}")
        forms = (handler, type(handler).__call__)
        if any(inspect.isgeneratorfunction(f) or inspect.isasyncgenfunction(f) for f in forms):
            raise InvalidArgument("a handler cannot be a generator: its body would never run")
        self.is_async = any(map(inspect.iscoroutinefunction, forms))
        self.average_seconds: float | None = None
        """A moving average of the handler's duration. A failure or a stall resets it to None."""
        self._handler: Callable[..., Any] = handler
        self.wants_context = _wants_context(handler)
        self._delay = delays_from(backoff)
        self._queue = queue
        self._scheme = connection.options.scheme
        self._provider = connection.capabilities.provider
        self._clock = connection.clock
        self._timeout = timeout
        self._stopping = stopping
        self._threads = HandlerThreads()
        self._attempts: dict[Attempt, Leases] = {}
        self._out_of_time = False

    def close(self) -> None:
        self._threads.close()

    def give_up_all(self) -> None:
        """End the running handlers, and start no more, because the worker must stop now."""
        self._out_of_time = True
        for attempt in self._attempts:
            self._give_up(attempt, "the worker had to stop before the handler finished")

    def _give_up(self, attempt: Attempt, why: str) -> None:
        if attempt.overdue is not None or attempt not in self._attempts:
            return
        log.error(
            "gave up on message %r: %s",
            attempt.message.message_id,
            why,
            exc_info=_with_stack(why, attempt),
            extra={"event": "handler_timed_out", **self._about(attempt.message)},
        )
        attempt.give_up(why)
        if attempt.timer is not None:
            attempt.timer.cancel()
        cause = "the handler goes on although it was cancelled"
        lose = partial(self._attempts[attempt].lose, attempt.lease, cause)
        attempt.timer = self._clock.call_later(CANCEL_SECONDS, lose)

    async def run(self, attempt: Attempt, leases: Leases) -> Settlement:
        if self._out_of_time:
            return Settlement(Action.ABANDON)
        message = attempt.message
        self._attempts[attempt] = leases
        if self._timeout is not None:
            why = f"the handler did not finish in {self._timeout:g} s"
            expire = partial(self._give_up, attempt, why)
            attempt.timer = self._clock.call_later(self._timeout, expire)
        failure: BaseException | None = None
        started = monotonic()
        try:
            if telemetry.tracing_is_on():
                from queue_runtime.telemetry import tracing

                with tracing.processing(self._scheme, self._queue, message):
                    await self._call(attempt)
            else:
                await self._call(attempt)
        except BaseException as error:
            if isinstance(error, GeneratorExit) and not _is_current(attempt.task):
                raise  # The garbage collector is closing this coroutine.
            failure = error
        finally:
            del self._attempts[attempt]
            attempt.end()
            took = monotonic() - started
            metrics.by_provider[self._provider][self._queue].processing_seconds.observe(took)
        # A handler that awaited some other cancelled task has failed like any other.
        if isinstance(failure, asyncio.CancelledError) and attempt.task.cancelling():
            raise failure
        if attempt.overdue is not None:
            failure = attempt.overdue
        if failure is not None:
            self.average_seconds = None
            return self._failed(message, failure)
        average = took if self.average_seconds is None else self.average_seconds
        self.average_seconds = average + (took - average) * _WEIGHT_OF_LATEST
        return COMPLETE

    def commit_failed(self, message: ReceivedMessage, error: QueueError) -> Settlement:
        """A send that can never succeed counts as a failure of the handler."""
        self.average_seconds = None
        metrics.by_provider[self._provider][self._queue].handler_failures += 1
        return abandoning(self._delay_after(message.delivery_count), error)

    async def _call(self, attempt: Attempt) -> None:
        message, context = attempt.message, attempt.context
        arguments = (message,) if context is None else (message, context)
        if self.is_async:
            await self._handler(*arguments)
            return
        call = attempt.thread_call = self._threads.start(partial(self._handler, *arguments))
        try:
            result = await call.result()
        finally:
            attempt.thread_call = None
            if attempt.overdue is None:
                self._threads.finished(call)
            else:
                self._threads.give_up(call)
        # A lambda may return what `context.send` gave it.
        if result is not BUFFERED and inspect.isawaitable(result):
            await result

    def _about(self, message: ReceivedMessage) -> dict[str, object]:
        return {
            "queue": self._queue,
            "message_id": message.message_id,
            "session_id": message.session_id,
            "delivery_count": message.delivery_count,
        }

    def _failed(self, message: ReceivedMessage, error: BaseException) -> Settlement:
        metrics.by_provider[self._provider][self._queue].handler_failures += 1
        about = self._about(message)
        if isinstance(error, Reject):
            log.warning(
                "the handler rejected message %r: %r",
                message.message_id,
                error.reason,
                extra={"event": "message_rejected", **about},
            )
            return Settlement(Action.DEAD_LETTER, 0, error.reason, error.description)
        if isinstance(error, Retry):
            log.info(
                "the handler wants message %r again in %.1f s",
                message.message_id,
                error.delay,
                extra={"event": "message_retried", **about},
            )
            return abandoning(error.delay, error)
        if isinstance(error, Unsupported | SystemExit | KeyboardInterrupt):
            log.error(
                "the handler of message %r raised %s, so the worker stops",
                message.message_id,
                type(error).__name__,
                exc_info=error,
                extra={"event": "handler_failed", **about},
            )
            # A supervisor would take the status 0 for a clean stop, and not restart the worker.
            is_clean_exit = isinstance(error, SystemExit) and not error.code
            self._stopping.fail(SystemExit(1) if is_clean_exit else error)
            return abandoning(0, error)
        delay = 0 if self._out_of_time else self._delay_after(message.delivery_count)
        if isinstance(error, HandlerTimeout):
            if not self._out_of_time and (stuck := self._threads.stuck()) >= MAX_STUCK_THREADS:
                self._stopping.fail(
                    QueueError(
                        f"{stuck} handlers of {self._queue!r} are still running past their "
                        "timeout; only a restart of the process can end their threads"
                    )
                )
            return abandoning(delay, error)
        log.error(
            "the handler failed on delivery %d of message %r; backing off for %.1f s",
            message.delivery_count,
            message.message_id,
            delay,
            exc_info=error,
            extra={"event": "handler_failed", **about},
        )
        return abandoning(delay, error)

    def _delay_after(self, deliveries: int) -> float:
        try:
            return validation.seconds("the result of backoff", self._delay(max(1, deliveries)))
        except Exception:
            log.exception("backoff failed, so the default is used", extra={"event": "bad_backoff"})
            return DEFAULT_BACKOFF.delay(max(1, deliveries))
