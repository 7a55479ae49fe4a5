"""What this server has been asked to do, by protocol, queue and operation."""

import functools
from collections import defaultdict
from collections.abc import Collection
from contextlib import AbstractContextManager
from time import monotonic
from typing import Any

from queue_runtime.errors import QueueError
from queue_runtime.telemetry.metrics import ProviderMetrics, QueueMetrics
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.engine.observer import Observer
from queue_runtime_broker.engine.turns import in_turns
from queue_runtime_broker.server.metrics.report import QueueTraffic

_OPERATIONS: dict[type, str] = {
    cmd.Send: "send",
    cmd.CancelScheduled: "cancel_scheduled",
    cmd.Receive: "receive",
    cmd.Renew: "renew",
    cmd.AcceptSession: "accept_session",
    cmd.RenewSession: "renew_session",
    cmd.CloseSession: "close_session",
    cmd.SetSessionState: "set_state",
}


@functools.lru_cache(maxsize=256)
def _protocol_of(actor: str) -> str:
    return cmd.Actor(actor).protocol or "broker"


class Traffic(Observer, defaultdict[str, ProviderMetrics]):
    """The metrics of each queue, by protocol and then by the queue's name."""

    def __init__(self) -> None:
        super().__init__(ProviderMetrics)

    def call(
        self, actor: str, queue: str, command: cmd.Command[Any]
    ) -> AbstractContextManager[None]:
        # `isinstance` is slow to rule out a class of msgspec's.
        operation = (
            command.action if type(command) is cmd.Settle else _OPERATIONS.get(type(command))
        )
        if operation is None:
            return super().call(actor, queue, command)
        return _CountedCall(self._metrics(actor, queue), operation, command)

    def delivered(self, actor: str, queue: str, count: int) -> None:
        self._metrics(actor, queue).received += count

    def _metrics(self, actor: str, queue: str) -> QueueMetrics:
        return self[_protocol_of(actor)][queue]

    async def snapshot(self) -> dict[tuple[str, str], QueueTraffic]:
        rows = [((p, queue), numbers) for p in self for queue, numbers in self[p].items()]
        return {key: QueueTraffic.of(numbers) async for key, numbers in in_turns(rows)}

    def forget(self, queues: Collection[str]) -> None:
        for by_queue in self.values():
            for name in queues:
                by_queue.pop(name, None)


class _CountedCall:
    __slots__ = ("_command", "_metrics", "_operation", "_started")

    def __init__(self, metrics: QueueMetrics, operation: str, command: cmd.Command[Any]) -> None:
        self._metrics = metrics
        self._operation = operation
        self._command = command

    def __enter__(self) -> None:
        self._started = monotonic()

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: object) -> None:
        metrics, operation, command = self._metrics, self._operation, self._command
        metrics.operation_seconds[operation].observe(monotonic() - self._started)
        if kind is not None:
            if issubclass(kind, QueueError):
                metrics.errors[operation, kind.__name__] += 1
        elif type(command) is cmd.Settle:
            metrics.settled[operation] += len(command.tokens)
        elif type(command) is cmd.Send:
            metrics.sent += len(command.new_messages)
            for message in command.new_messages:
                metrics.message_bytes.observe(message.size)
