"""What this server has been asked to do, by protocol, queue and operation."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Collection
from time import monotonic
from typing import Any, TypeVar

from queue_runtime.errors import QueueError
from queue_runtime.telemetry.metrics import OTHER_QUEUES, ProviderMetrics, QueueMetrics
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.engine.content import Delivery
from queue_runtime_broker.engine.handle import QueueHandle

R = TypeVar("R")

_OPERATIONS: dict[type, str] = {
    cmd.Send: "send",
    cmd.CancelScheduled: "cancel_scheduled",
    cmd.Renew: "renew",
    cmd.RenewSession: "renew_session",
    cmd.CloseSession: "close_session",
    cmd.SetSessionState: "set_state",
}


class Traffic(defaultdict[str, ProviderMetrics]):
    """Protocol → queue → its numbers."""

    def __init__(self) -> None:
        super().__init__(ProviderMetrics)

    def handle(self, *arguments: Any) -> QueueHandle:
        """Stands in for `QueueHandle` in the engine."""
        handle = _CountingHandle(*arguments)
        handle.traffic = self
        return handle

    def keep_only(self, queues: Collection[str]) -> None:
        for by_queue in self.values():
            for name in [name for name in by_queue if name not in queues and name != OTHER_QUEUES]:
                del by_queue[name]


class _CountingHandle(QueueHandle):
    __slots__ = ("traffic",)

    traffic: Traffic

    def _numbers(self) -> QueueMetrics:
        return self.traffic[self._actor.partition(":")[0] or "broker"][self.name]

    async def _timed(self, numbers: QueueMetrics, operation: str, call: Awaitable[R]) -> R:
        started = monotonic()
        try:
            return await call
        except QueueError as error:
            numbers.errors[operation, type(error).__name__] += 1
            raise
        finally:
            numbers.operation_seconds[operation].observe(monotonic() - started)

    async def run(self, command: cmd.Command[R]) -> R:
        operation = (
            command.action if isinstance(command, cmd.Settle) else _OPERATIONS.get(type(command))
        )
        if operation is None:
            return await super().run(command)
        numbers = self._numbers()
        reply = await self._timed(numbers, operation, super().run(command))
        if isinstance(command, cmd.Settle):
            numbers.settled[operation] += len(command.tokens)
        elif isinstance(command, cmd.Send):
            numbers.sent += len(command.new_messages)
            for new_message in command.new_messages:
                numbers.message_bytes.observe(new_message.size)
        return reply

    async def receive(
        self, command: cmd.Receive, wait: float = 0, stop: asyncio.Future[Any] | None = None
    ) -> list[Delivery]:
        numbers = self._numbers()
        deliveries = await self._timed(numbers, "receive", super().receive(command, wait, stop))
        numbers.received += len(deliveries)
        return deliveries

    async def accept_session(
        self, command: cmd.AcceptSession, wait: float = 0, stop: asyncio.Future[Any] | None = None
    ) -> cmd.HeldSession | None:
        accepting = super().accept_session(command, wait, stop)
        return await self._timed(self._numbers(), "accept_session", accepting)
