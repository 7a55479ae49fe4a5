"""Calling a handler, whatever its kind, and turning how it ended into a settlement."""

import asyncio
import contextvars
import inspect
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any

from queue_runtime import telemetry
from queue_runtime._client.connection import Connection
from queue_runtime._client.receivers import COMPLETE
from queue_runtime._client.transaction import BUFFERED
from queue_runtime._model import validation
from queue_runtime._model.arguments import Action, Settlement
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._model.resilience import RetryPolicy
from queue_runtime._model.validation import Duration
from queue_runtime._worker.context import Context, Reject
from queue_runtime.errors import InvalidArgument
from queue_runtime.telemetry import metrics

log = logging.getLogger("queue_runtime.worker")

Handler = Callable[[ReceivedMessage], object] | Callable[[ReceivedMessage, Context], object]
WorkerBackoff = RetryPolicy | Duration | Callable[[int], Duration]

DEFAULT_BACKOFF = RetryPolicy(initial_delay=1, max_delay=60)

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


class HandlerRunner:
    def __init__(
        self,
        connection: Connection,
        queue: str,
        handler: Handler,
        concurrency: int,
        backoff: WorkerBackoff | None,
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
        self._threads = ThreadPoolExecutor(concurrency, "queue-runtime-handler")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def run(self, message: ReceivedMessage, context: Context | None) -> Settlement:
        arguments = (message,) if context is None else (message, context)
        started = monotonic()
        try:
            if telemetry.tracing_is_on():
                from queue_runtime.telemetry import tracing

                with tracing.processing(self._scheme, self._queue, message):
                    await self._call(arguments)
            elif self.is_async:
                await self._handler(*arguments)
            else:
                await self._call(arguments)
        except (Exception, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            # A handler that awaited some other cancelled task has failed like any other.
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            self.average_seconds = None
            return self._failed(message, error)
        finally:
            took = monotonic() - started
            metrics.by_provider[self._provider][self._queue].processing_seconds.observe(took)
        average = took if self.average_seconds is None else self.average_seconds
        self.average_seconds = average + (took - average) * _WEIGHT_OF_LATEST
        return COMPLETE

    def commit_failed(self, message: ReceivedMessage) -> Settlement:
        """A send that can never succeed counts as a failure of the handler."""
        self.average_seconds = None
        metrics.by_provider[self._provider][self._queue].handler_failures += 1
        return Settlement(Action.ABANDON, self._delay_after(message.delivery_count))

    async def _call(self, arguments: tuple[Any, ...]) -> None:
        if self.is_async:
            await self._handler(*arguments)
            return
        result = await asyncio.get_running_loop().run_in_executor(
            self._threads, contextvars.copy_context().run, self._call_plain, arguments
        )
        # A lambda may return what `context.send` gave it.
        if result is not BUFFERED and inspect.isawaitable(result):
            await result

    def _call_plain(self, arguments: tuple[Any, ...]) -> object:
        try:
            return self._handler(*arguments)
        except StopIteration as error:
            # A future cannot carry this exception, and would never finish.
            raise RuntimeError("the handler raised StopIteration") from error

    def _failed(self, message: ReceivedMessage, error: BaseException) -> Settlement:
        metrics.by_provider[self._provider][self._queue].handler_failures += 1
        about = {
            "queue": self._queue,
            "message_id": message.message_id,
            "session_id": message.session_id,
            "delivery_count": message.delivery_count,
        }
        if isinstance(error, Reject):
            log.warning(
                "the handler rejected message %r: %r",
                message.message_id,
                error.reason,
                extra={"event": "message_rejected", **about},
            )
            return Settlement(Action.DEAD_LETTER, 0, error.reason, error.description)
        delay = self._delay_after(message.delivery_count)
        log.error(
            "the handler failed on delivery %d of message %r; backing off for %.1f s",
            message.delivery_count,
            message.message_id,
            delay,
            exc_info=error,
            extra={"event": "handler_failed", **about},
        )
        return Settlement(Action.ABANDON, delay)

    def _delay_after(self, deliveries: int) -> float:
        try:
            return validation.seconds("the result of backoff", self._delay(max(1, deliveries)))
        except Exception:
            log.exception("backoff failed, so the default is used", extra={"event": "bad_backoff"})
            return DEFAULT_BACKOFF.delay(max(1, deliveries))
