"""A provider wrapped in retries, a circuit breaker and metrics."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from time import monotonic
from typing import Any, TypeVar

from queue_runtime._middleware.session_order import SessionReceives
from queue_runtime._middleware.wrapper import ProviderWrapper
from queue_runtime._model.arguments import Relay, Request, Settlement, Source
from queue_runtime._model.broker_capabilities import BROKER_CAPABILITIES
from queue_runtime._model.definitions import TOPIC_PREFIX, QueueStats
from queue_runtime._model.messages import Message, ReceivedMessage, SendResult
from queue_runtime._model.resilience import Circuit, CircuitBreaker, RetryPolicy
from queue_runtime._model.steps import SendStep, SettleStep, Step
from queue_runtime._protocols.native.operation import OPERATIONS, Arguments, Operation
from queue_runtime._providers.protocol import Provider
from queue_runtime.errors import (
    BatchFailed,
    ConnectionFailed,
    CredentialsExpired,
    OutcomeUnknown,
    QueueError,
    QueueNotFound,
    Throttled,
)
from queue_runtime.telemetry import metrics
from queue_runtime.telemetry.metrics import QueueMetrics

log = logging.getLogger("queue_runtime.client")

T = TypeVar("T")

RETRY_WINDOW_SECONDS = 240
"""No retry starts later than this, because a broker remembers an outcome for five minutes."""

UNAVAILABLE = (ConnectionFailed, Throttled, CredentialsExpired)
"""Only these are retried. Other transient errors are answers from a healthy provider."""

_NOT_REPEATABLE = {each.label for each in OPERATIONS.values() if not each.repeatable}


def _is_throttling(error: QueueError) -> bool:
    """A batch that partly failed has its first failure as its cause."""
    return isinstance(error.__cause__ if isinstance(error, BatchFailed) else error, Throttled)


def _uncertainty(error: QueueError) -> int:
    """How strongly an error suggests that the call took effect all the same."""
    return isinstance(error, ConnectionFailed) + isinstance(error, OutcomeUnknown)


_Count = Callable[[QueueMetrics, Arguments, Any], None]
"""Adds a call that succeeded to its queue's metrics, given its arguments and its result."""


def _count_sent(counts: QueueMetrics, messages: Sequence[Message]) -> None:
    counts.sent += len(messages)
    observe = counts.message_bytes.observe
    for message in messages:
        observe(len(message.body))


def _count_send(counts: QueueMetrics, arguments: Arguments, _: object) -> None:
    _count_sent(counts, arguments[1])


def _count_receive(counts: QueueMetrics, _: Arguments, messages: list[ReceivedMessage]) -> None:
    counts.received += len(messages)


def _count_settle(counts: QueueMetrics, arguments: Arguments, _: object) -> None:
    _, messages, settlement, _ = arguments
    counts.settled[settlement.action] += len(messages)


class RetryingProvider(ProviderWrapper):
    def __init__(self, inner: Provider, retry: RetryPolicy, breaker: CircuitBreaker | None) -> None:
        super().__init__(inner)
        self.name = inner.capabilities.provider
        self.circuit = Circuit(breaker, self.name)
        self.metrics = metrics.by_provider[self.name]
        self.calls_in_flight = 0
        self.closing = False
        self._retry = retry
        self._on_broker = self.name == BROKER_CAPABILITIES.provider
        self._session_receives = SessionReceives(inner.receive, inner.settle)
        metrics.client_opened(self.circuit, self.name)

    def forward(self, operation: Operation, arguments: Arguments) -> Awaitable[Any]:
        if operation.feature is not None:
            self.capabilities.require(operation.feature)
        queue, wait = operation.queue_of(arguments) or "", operation.wait_of(arguments)
        method = getattr(self.inner, operation.name)
        return self._call(operation.label, queue, method, arguments, wait)

    async def _call(
        self,
        operation: str,
        queue: str,
        method: Callable[..., Awaitable[T]],
        arguments: Arguments,
        wait: float = 0,
        count: _Count | None = None,
    ) -> T:
        """Call `method` with retries. If it waits, `wait` is its last argument but one."""
        circuit = self.circuit
        queue_metrics = self.metrics[queue]
        started = monotonic()
        self.calls_in_flight += 1
        try:
            if not circuit.closed and not wait:
                result = await self._trial(method, *arguments)
            else:
                if not circuit.closed:
                    # A long poll as the trial would keep every other call out while it waits.
                    await self._trial(self.inner.ping)
                try:
                    result = await method(*arguments)
                except UNAVAILABLE as error:
                    result = await self._repeat(
                        operation, queue, method, arguments, error, started, wait
                    )
                circuit.failures = 0
            if count is not None:
                count(queue_metrics, arguments, result)
            return result
        except QueueError as error:
            queue_metrics.errors[operation, type(error).__name__] += 1
            if circuit.closed and (not isinstance(error, UNAVAILABLE) or _is_throttling(error)):
                circuit.failures = 0
            raise
        finally:
            self.calls_in_flight -= 1
            queue_metrics.operation_seconds[operation].observe(monotonic() - started)

    async def _trial(self, method: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        self.circuit.begin_trial()
        try:
            result = await method(*arguments)
        except UNAVAILABLE as error:
            if _is_throttling(error):
                self.circuit.trial_succeeded()
            else:
                self.circuit.trial_failed(error)
            raise
        except QueueError:
            self.circuit.trial_succeeded()
            raise
        except BaseException:
            self.circuit.trial_cancelled()
            raise
        self.circuit.trial_succeeded()
        return result

    async def _repeat(
        self,
        operation: str,
        queue: str,
        method: Callable[..., Awaitable[T]],
        arguments: Arguments,
        error: QueueError,
        started: float,
        wait: float,
    ) -> T:
        is_throttled = _is_throttling(error)
        for failures in range(1, self._retry.max_attempts):
            delay = self._retry.delay(failures)
            if is_throttled:
                asked = self.capabilities.limits.get("throttle_seconds", 0)
                delay = min(asked + delay, self._retry.max_delay)
            too_late = monotonic() + delay > started + wait + RETRY_WINDOW_SECONDS
            unsafe = operation in _NOT_REPEATABLE and isinstance(error, OutcomeUnknown)
            if too_late or unsafe or self.closing:
                break
            self._note_retry(operation, queue, error, delay)
            await asyncio.sleep(delay)
            if self.closing or not self.circuit.closed:
                break
            if wait:
                arguments = (*arguments[:-2], max(0, started + wait - monotonic()), arguments[-1])
            try:
                return await method(*arguments)
            except UNAVAILABLE as later:
                is_throttled = _is_throttling(later)
                # A later refusal must not hide that an earlier attempt may have taken effect.
                error = later if _uncertainty(later) >= _uncertainty(error) else error
        if not is_throttled:  # A provider that throttles is answering.
            self.circuit.record_failure(error)
        raise error

    def _note_retry(self, operation: str, queue: str, error: QueueError, delay: float) -> None:
        self.metrics[queue].retries[operation] += 1
        log.info(
            "%s failed, and is tried again in %.2f s: %s",
            operation,
            delay,
            error,
            extra={"event": "retry", "provider": self.name, "queue": queue, "operation": operation},
        )

    async def delete_queue(self, queue: str) -> None:
        maybe_deleted = False

        async def delete() -> bool:
            nonlocal maybe_deleted
            if maybe_deleted and await self._reaches_fifo_queue(queue):
                return False
            try:
                await self.inner.delete_queue(queue)
            except ConnectionFailed:
                maybe_deleted = True
                raise
            except QueueNotFound:
                if not maybe_deleted:
                    raise
            return True

        if not await self._call("delete_queue", "", delete, ()):
            raise OutcomeUnknown(
                f"{queue!r} may have been deleted, and a repeat would delete "
                f"'{queue}.fifo': if you mean that queue, give its whole name"
            )
        self.metrics.pop(queue.removeprefix(TOPIC_PREFIX), None)

    async def _reaches_fifo_queue(self, queue: str) -> bool:
        """Once a broker has no `orders`, that name reaches `orders.fifo`."""
        if not self._on_broker:
            return False
        names = {definition.name for definition in await self.inner.list_queues()}
        return queue not in names and f"{queue}.fifo" in names

    async def stats(self, queue: str) -> QueueStats:
        stats = await super().stats(queue)
        self.metrics[queue].depth = stats
        return stats

    def send(
        self,
        queue: str,
        messages: Sequence[Message],
        request: Request,
        relays: Sequence[Relay] | None = None,
    ) -> Coroutine[Any, Any, list[SendResult]]:
        arguments = queue, messages, request, relays
        return self._call("send", queue, self.inner.send, arguments, 0, _count_send)

    async def transact(self, steps: Sequence[Step], request: Request) -> list[SendResult]:
        """Its duration, errors and retries are counted under the queue of its first step."""
        self.capabilities.require("transactions")
        results = await self._call(
            "transaction", steps[0].queue, self.inner.transact, (steps, request)
        )
        for step in steps:
            if isinstance(step, SendStep):
                _count_sent(self.metrics[step.queue], step.messages)
            elif isinstance(step, SettleStep):
                self.metrics[step.queue].settled[step.settlement.action] += len(step.receipts)
        return results

    def receive(
        self, source: Source, max_messages: int, wait: float, request: Request
    ) -> Coroutine[Any, Any, list[ReceivedMessage]]:
        in_session = source.session is not None and self._on_broker
        receive = self._session_receives.receive if in_session else self.inner.receive
        arguments = source, max_messages, wait, request
        return self._call("receive", source.queue, receive, arguments, wait, _count_receive)

    async def receive_deferred(
        self, source: Source, sequence_numbers: Sequence[int], request: Request
    ) -> list[ReceivedMessage]:
        messages = await super().receive_deferred(source, sequence_numbers, request)
        self.metrics[source.queue].received += len(messages)
        return messages

    def settle(
        self,
        source: Source,
        messages: Sequence[ReceivedMessage],
        settlement: Settlement,
        request: Request,
    ) -> Coroutine[Any, Any, None]:
        action, arguments = settlement.action, (source, messages, settlement, request)
        return self._call(action, source.queue, self.inner.settle, arguments, 0, _count_settle)

    async def close_session(self, source: Source, failed: bool, request: Request) -> None:
        await super().close_session(source, failed, request)
        self._session_receives.forget(source)

    async def close(self) -> None:
        self.closing = True
        metrics.client_closed(self.circuit, self.name)
        await self.inner.close()


class DeadlineProvider(RetryingProvider):
    """Also gives up on a call after `seconds`, for a provider that would wait longer.

    Such a call is not retried: it may yet commit, and the provider would not know the repeat.
    """

    def __init__(
        self, inner: Provider, retry: RetryPolicy, breaker: CircuitBreaker | None, seconds: float
    ) -> None:
        super().__init__(inner, retry, breaker)
        self._seconds = seconds

    async def _call(
        self,
        operation: str,
        queue: str,
        method: Callable[..., Awaitable[T]],
        arguments: Arguments,
        wait: float = 0,
        count: _Count | None = None,
    ) -> T:
        try:
            async with asyncio.timeout(self._seconds + wait):
                return await super()._call(operation, queue, method, arguments, wait, count)
        except TimeoutError:
            error = OutcomeUnknown(f"the database did not answer in {self._seconds:g} s (timeout)")
        self.metrics[queue].errors[operation, type(error).__name__] += 1
        self.circuit.record_failure(error)
        raise error
