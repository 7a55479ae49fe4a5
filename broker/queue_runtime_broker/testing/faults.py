"""The faults that have been injected and are not used up. `handle.py` acts them out."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.engine import names

Kind = Literal[
    "throttle",
    "error",
    "lose_reply",
    "duplicate",
    "reorder",
    "expire_locks",
    "disconnect",
    "latency",
]
Operation = Literal["send", "receive", "settle"]

DELIVERY_KINDS = ("duplicate", "reorder", "expire_locks")
MAX_FAULTS = 1_000


@dataclass(slots=True, eq=False)
class Fault:
    """None stands for every queue, every operation, or no limit."""

    kind: Kind
    queue: str | None
    """The name of a stream. A topic's also covers receiving and settling in its subscriptions."""
    operation: Operation | None
    times: int | None
    seconds: float

    def covers(self, queue: str, operation: Operation) -> bool:
        return self.operation in (None, operation) and self.covers_queue(queue)

    def covers_queue(self, queue: str) -> bool:
        if self.queue is None or self.queue == queue:
            return True
        subscriptions = f"{names.without_topic_prefix(self.queue)}/subscriptions/"
        return names.is_topic(self.queue) and queue.startswith(subscriptions)


class Faults:
    """Also holds what else the handles must forget at a reset."""

    def __init__(self) -> None:
        self.resets = 0
        self.duplicated: set[tuple[str, int]] = set()
        """The queue and sequence number of each duplicated message, and of each copy."""
        self._faults: list[Fault] = []
        self._receivers: dict[object, tuple[str, asyncio.Transport]] = {}
        self._cleared = asyncio.Event()

    def add(self, fault: Fault) -> None:
        if len(self._faults) >= MAX_FAULTS:
            raise InvalidArgument(f"at most {MAX_FAULTS:,} faults can wait at once; reset first")
        self._faults.append(fault)

    def clear(self) -> None:
        self.resets += 1
        self.duplicated.clear()
        self._faults.clear()
        self._cleared.set()
        self._cleared = asyncio.Event()

    def find(self, queue: str, operation: Operation, *kinds: Kind) -> Fault | None:
        """The earliest fault of one of these kinds that applies to such a call."""
        found = (each for each in self._faults if each.kind in kinds)
        return next((fault for fault in found if fault.covers(queue, operation)), None)

    def take(self, queue: str, operation: Operation, *kinds: Kind) -> Fault | None:
        """`find` a fault, and `use` it."""
        if fault := self.find(queue, operation, *kinds):
            self.use(fault)
        return fault

    def use(self, fault: Fault) -> None:
        if fault.times is not None and fault in self._faults:
            fault.times -= 1
            if not fault.times:
                self._faults.remove(fault)

    async def delay(self, queue: str, operation: Operation) -> None:
        """Wait out any latency. A reset ends the wait."""
        if fault := self.take(queue, operation, "latency"):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._cleared.wait(), fault.seconds)

    @contextmanager
    def receiving(self, queue: str, connection: asyncio.Transport) -> Iterator[None]:
        key = object()
        self._receivers[key] = queue, connection
        try:
            yield
        finally:
            del self._receivers[key]

    def disconnect_receivers(self, fault: Fault) -> None:
        """A receiver that is waiting makes no new call, so its connection is cut at once."""
        for queue, connection in list(self._receivers.values()):
            cuts = fault in self._faults and fault.covers(queue, "receive")
            if cuts and not connection.is_closing():
                self.use(fault)
                connection.abort()
