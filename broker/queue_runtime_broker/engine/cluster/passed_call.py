"""A call on its way to the node that runs it, and back."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from queue_runtime._model.arguments import Request
from queue_runtime_broker.core.commands import Command
from queue_runtime_broker.engine.cluster.operations import Operation


class Target(Protocol):
    """Where a call is run: another node, or this one."""

    def start(self, call: "PassedCall") -> None:
        """Calls take effect in the order in which they are started."""

    def stop(self, call: "PassedCall") -> None:
        """End the wait of a call that was started here."""


class Sender(Protocol):
    """Hears, once, how each start of a call ended."""

    def answered(self, call: "PassedCall", reply: Any, error: Exception | None) -> None: ...

    def declined(self, call: "PassedCall") -> None:
        """The call cannot be passed as it is, and was not run."""

    def lost(self, calls: list["PassedCall"], connection_id: bytes) -> None:
        """The connection has ended. These calls may have run, and may still run."""


class PassedCall:
    __slots__ = (
        "actor",
        "command",
        "deadline",
        "future",
        "id",
        "in_doubt",
        "on_undelivered",
        "operation",
        "queue",
        "sender",
        "size",
        "slot",
        "target",
        "wait",
    )

    def __init__(
        self,
        sender: Sender,
        operation: Operation,
        queue: str,
        actor: str,
        command: Command[Any],
        deadline: int,
        future: asyncio.Future[Any],
    ) -> None:
        self.sender = sender
        self.operation = operation
        self.queue = queue
        self.actor = actor
        self.command = command
        self.deadline = deadline
        """The log time at which it lapses. A repeat keeps it, so that none outlives the outcome."""
        self.future = future
        self.wait = 0.0
        self.size: int | None = None
        """The bytes that it was admitted with. None for a call that is never refused."""
        self.slot: Request | None = None
        """The slot that this node gave it, if its client gave none."""
        self.target: Target | None = None
        self.id = 0
        """Its number at the target."""
        self.in_doubt = False
        """Whether an earlier start of it may have changed the queue."""
        self.on_undelivered: Callable[[Any], None] | None = None
        """Releases the locks in a reply that the caller will never see."""

    def stop_waiting(self, _: object = None) -> None:
        if self.wait:
            self.wait = 0
            if self.target is not None:
                self.target.stop(self)
