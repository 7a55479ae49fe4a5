"""A provider wrapped in retries, a circuit breaker and metrics."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from time import monotonic
from typing import Any, TypeVar, cast

from queue_runtime._middleware.resilience import Circuit, CircuitBreaker, RetryPolicy
from queue_runtime._middleware.session_order import SessionReceives
from queue_runtime._model.capabilities import Capabilities
from queue_runtime._model.definitions import QueueDefinition, QueueStats
from queue_runtime._model.history import (
    HistoryPage,
    HistoryProvider,
    HistoryQuery,
    PastQueue,
    ReplayQuery,
    ReplayStep,
)
from queue_runtime._model.messages import Message, ReceivedMessage, SendResult
from queue_runtime._providers.broker_capabilities import BROKER_CAPABILITIES
from queue_runtime._providers.protocol import (
    Provider,
    Relay,
    Request,
    SessionLock,
    Settlement,
    Source,
)
from queue_runtime.errors import (
    ConnectionFailed,
    CredentialsExpired,
    OutcomeUnknown,
    QueueError,
    QueueNotFound,
    Throttled,
)
from queue_runtime.telemetry import metrics

log = logging.getLogger("queue_runtime.client")

T = TypeVar("T")

RETRY_WINDOW_SECONDS = 240
"""No retry starts later than this, because a broker remembers an outcome for five minutes."""

UNAVAILABLE = (ConnectionFailed, Throttled, CredentialsExpired)
"""The other transient errors are answers from a healthy provider, for the caller to act on."""

# A repeat of these would act on messages that arrived after the first attempt.
_NOT_REPEATABLE = ("purge", "redrive")


def _doubt(error: QueueError) -> int:
    """How strongly an error suggests that the call took effect all the same."""
    return isinstance(error, ConnectionFailed) + isinstance(error, OutcomeUnknown)


class RetryingProvider:
    def __init__(self, inner: Provider, retry: RetryPolicy, breaker: CircuitBreaker | None) -> None:
        self.inner = inner
        self.name = inner.capabilities.provider
        self.circuit = Circuit(breaker, self.name)
        self.metrics = metrics.by_provider[self.name]
        self.calls_in_flight = 0
        self.closing = False
        self._retry = retry
        self._on_broker = self.name == BROKER_CAPABILITIES.provider
        self._in_sessions = SessionReceives(inner.receive, inner.settle)
        metrics.circuits[self.circuit] = self.name

    @property
    def capabilities(self) -> Capabilities:
        return self.inner.capabilities

    async def _call(
        self,
        operation: str,
        queue: str,
        method: Callable[..., Awaitable[T]],
        *arguments: Any,
        wait: float = 0,
    ) -> T:
        """Call `method`. One that waits has `wait` as its last argument but one."""
        circuit = self.circuit
        numbers = self.metrics[queue]
        started = monotonic()
        self.calls_in_flight += 1
        try:
            if not circuit.closed:
                if not wait:
                    return await self._trial(method, *arguments)
                # A long poll as the trial would keep every other call out while it waits.
                await self._trial(self.inner.ping)
            try:
                result = await method(*arguments)
            except UNAVAILABLE as error:
                result = await self._repeat(
                    operation, queue, method, arguments, error, started, wait
                )
            circuit.failures = 0
            return result
        except QueueError as error:
            numbers.errors[operation, type(error).__name__] += 1
            if circuit.closed and not isinstance(error, UNAVAILABLE):
                circuit.failures = 0
            raise
        finally:
            self.calls_in_flight -= 1
            numbers.operation_seconds[operation].observe(monotonic() - started)

    async def _trial(self, method: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        self.circuit.begin_trial()
        try:
            result = await method(*arguments)
        except UNAVAILABLE as error:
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
        arguments: tuple[Any, ...],
        error: QueueError,
        started: float,
        wait: float,
    ) -> T:
        for failures in range(1, self._retry.max_attempts):
            delay = self._retry.delay(failures)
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
                # "Nothing was done" must not hide an earlier attempt that may have been.
                error = later if _doubt(later) >= _doubt(error) else error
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

    async def create_queue(self, definition: QueueDefinition) -> None:
        await self._call("create_queue", definition.name, self.inner.create_queue, definition)

    async def update_queue(self, definition: QueueDefinition) -> None:
        await self._call("update_queue", definition.name, self.inner.update_queue, definition)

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

        if not await self._call("delete_queue", "", delete):
            raise OutcomeUnknown(
                f"{queue!r} may have been deleted, and a repeat would delete "
                f"'{queue}.fifo': if you mean that queue, give its whole name"
            )
        self.metrics.pop(queue, None)

    async def _reaches_fifo_queue(self, queue: str) -> bool:
        """Once a broker has no `orders`, that name reaches `orders.fifo`."""
        if not self._on_broker:
            return False
        names = {definition.name for definition in await self.inner.list_queues()}
        return queue not in names and f"{queue}.fifo" in names

    async def get_queue(self, queue: str) -> QueueDefinition:
        return await self._call("get_queue", queue, self.inner.get_queue, queue)

    async def list_queues(self) -> list[QueueDefinition]:
        return await self._call("list_queues", "", self.inner.list_queues)

    async def stats(self, queue: str) -> QueueStats:
        stats = await self._call("stats", queue, self.inner.stats, queue)
        self.metrics[queue].depth = stats
        return stats

    async def send(
        self,
        queue: str,
        messages: Sequence[Message],
        request: Request,
        relays: Sequence[Relay] | None = None,
    ) -> list[SendResult]:
        results = await self._call("send", queue, self.inner.send, queue, messages, request, relays)
        numbers = self.metrics[queue]
        numbers.sent += len(messages)
        observe = numbers.message_bytes.observe
        for message in messages:
            observe(len(message.body))
        return results

    async def cancel_scheduled(
        self, queue: str, sequence_numbers: Sequence[int], request: Request
    ) -> None:
        cancel = self.inner.cancel_scheduled
        await self._call("cancel_scheduled", queue, cancel, queue, sequence_numbers, request)

    async def receive(
        self, source: Source, max_messages: int, wait: float, request: Request
    ) -> list[ReceivedMessage]:
        in_session = source.session is not None and self._on_broker
        receive = self._in_sessions.receive if in_session else self.inner.receive
        messages = await self._call(
            "receive", source.queue, receive, source, max_messages, wait, request, wait=wait
        )
        self.metrics[source.queue].received += len(messages)
        return messages

    async def receive_deferred(
        self, source: Source, sequence_numbers: Sequence[int], request: Request
    ) -> list[ReceivedMessage]:
        receive = self.inner.receive_deferred
        messages = await self._call(
            "receive_deferred", source.queue, receive, source, sequence_numbers, request
        )
        self.metrics[source.queue].received += len(messages)
        return messages

    async def peek(
        self, source: Source, max_messages: int, from_sequence_number: int
    ) -> list[ReceivedMessage]:
        return await self._call(
            "peek", source.queue, self.inner.peek, source, max_messages, from_sequence_number
        )

    async def settle(
        self,
        source: Source,
        messages: Sequence[ReceivedMessage],
        settlement: Settlement,
        request: Request,
    ) -> None:
        action = settlement.action
        await self._call(
            action, source.queue, self.inner.settle, source, messages, settlement, request
        )
        self.metrics[source.queue].settled[action] += len(messages)

    async def renew(self, source: Source, message: ReceivedMessage) -> datetime:
        return await self._call("renew", source.queue, self.inner.renew, source, message)

    async def accept_session(
        self, queue: str, session_id: str | None, wait: float, request: Request
    ) -> SessionLock | None:
        accept = self.inner.accept_session
        return await self._call(
            "accept_session", queue, accept, queue, session_id, wait, request, wait=wait
        )

    async def renew_session(self, source: Source) -> datetime:
        return await self._call("renew_session", source.queue, self.inner.renew_session, source)

    async def close_session(self, source: Source, failed: bool, request: Request) -> None:
        close = self.inner.close_session
        await self._call("close_session", source.queue, close, source, failed, request)
        self._in_sessions.forget(source)

    async def get_session_state(self, source: Source) -> bytes | None:
        return await self._call("get_state", source.queue, self.inner.get_session_state, source)

    async def set_session_state(
        self, source: Source, state: bytes | None, request: Request
    ) -> None:
        set_state = self.inner.set_session_state
        await self._call("set_state", source.queue, set_state, source, state, request)

    async def list_sessions(self, queue: str, after: str | None, limit: int) -> list[str]:
        return await self._call(
            "list_sessions", queue, self.inner.list_sessions, queue, after, limit
        )

    async def purge(self, source: Source) -> int | None:
        return await self._call("purge", source.queue, self.inner.purge, source)

    async def redrive(self, queue: str, message_ids: Sequence[str] | None) -> int:
        return await self._call("redrive", queue, self.inner.redrive, queue, message_ids)

    def _historian(self) -> HistoryProvider:
        self.capabilities.require("history")
        return cast(HistoryProvider, self.inner)

    async def read_history(self, queue: str, query: HistoryQuery) -> HistoryPage:
        return await self._call("history", queue, self._historian().read_history, queue, query)

    async def queue_at(self, queue: str, time: datetime) -> PastQueue:
        return await self._call("queue_at", queue, self._historian().queue_at, queue, time)

    async def replay(self, queue: str, query: ReplayQuery) -> ReplayStep:
        return await self._call("replay", queue, self._historian().replay, queue, query)

    async def ping(self) -> None:
        await self._call("ping", "", self.inner.ping)

    async def close(self) -> None:
        self.closing = True
        metrics.circuits.pop(self.circuit, None)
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
        *arguments: Any,
        wait: float = 0,
    ) -> T:
        try:
            async with asyncio.timeout(self._seconds + wait):
                return await super()._call(operation, queue, method, *arguments, wait=wait)
        except TimeoutError:
            error = OutcomeUnknown(f"the database did not answer in {self._seconds:g} s (timeout)")
        self.metrics[queue].errors[operation, type(error).__name__] += 1
        self.circuit.record_failure(error)
        raise error
