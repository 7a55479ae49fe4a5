"""A queue handle that acts out the injected faults."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from queue_runtime._model.arguments import Action
from queue_runtime.errors import LockLost, QueueFull
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.engine.content import Delivery, encode_content
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.frontends.servicebus.errors import amqp_error
from queue_runtime_broker.testing import calls
from queue_runtime_broker.testing.decisions import AddCopies, ExpireLocks
from queue_runtime_broker.testing.faults import Faults

R = TypeVar("R")

FAULT_ACTOR = "fault"


class FaultyHandle:
    """Stands in for the handle of a queue, a topic or a subscription."""

    def __init__(
        self, faults: Faults, actor: str, plain: QueueHandle, as_fault: QueueHandle
    ) -> None:
        self.name = plain.name
        self._faults = faults
        self._actor = actor
        self._plain = plain
        self._as_fault = as_fault
        """For what a fault itself does to the queue."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    async def run(self, command: cmd.Command[R]) -> R:
        run = partial(self._plain.run, calls.since_reset(self._faults, command))
        return await calls.with_faults(self._faults, [(self.name, command)], self._actor, run)

    async def receive(
        self, command: cmd.Receive, wait: float = 0, stop: asyncio.Future[Any] | None = None
    ) -> list[Delivery]:
        faults, name = self._faults, self.name
        if (connection := calls.client_connection(self._actor)) is None:
            return await self._plain.receive(command, wait, stop)
        await faults.delay(name, "receive")
        if error := calls.refusal(faults, name, "receive", self._actor, connection):
            on_link = cmd.Actor(self._actor).protocol == "servicebus" and command.deferred is None
            # A link waits out the engine's transient errors unseen. An AMQP error detaches it.
            raise amqp_error(error) if on_link else error
        with faults.receiving(name, connection):
            deliveries = await self._receive(calls.since_reset(faults, command), wait, stop)
        if deliveries:
            await self._duplicate(deliveries)
            if not command.consume and faults.take(name, "receive", "expire_locks"):
                await self._as_fault.run(ExpireLocks())
            if faults.take(name, "receive", "lose_reply"):
                calls.cut(connection)
        return deliveries

    async def _receive(
        self, command: cmd.Receive, wait: float, stop: asyncio.Future[Any] | None
    ) -> list[Delivery]:
        if command.deferred is not None or (await self._plain.settings()).sessions:
            return await self._plain.receive(command, wait, stop)
        # Messages must stay locked until it is known which of them are delivered.
        consume_later = command.consume and self._faults.find(self.name, "receive", "reorder")
        if consume_later:
            command = replace(command, consume=False, lock_ms=60_000)
        deliveries = await self._plain.receive(command, wait, stop)
        if deliveries and not command.consume:
            deliveries = await self._reordered(command, deliveries)
            if consume_later:
                await self._plain.run(cmd.Consume([each.token for each in deliveries]))
                return [replace(each, token=b"", locked_until=0) for each in deliveries]
        return deliveries

    async def _reordered(self, command: cmd.Receive, first: list[Delivery]) -> list[Delivery]:
        """Take as many messages again, deliver the latest first, and release what is over."""
        if (fault := self._faults.find(self.name, "receive", "reorder")) is None:
            return first
        # A full receive may have left messages behind. Any other has seen all that there are.
        full = len(first) == command.max_messages
        more = await self._plain.receive(replace(command, request=None)) if full else []
        latest_first = list({each.entry.sequence: each for each in first + more}.values())[::-1]
        if len(latest_first) > 1:
            self._faults.use(fault)
        if over := latest_first[len(first) :]:
            with suppress(LockLost):
                await self._as_fault.run(cmd.Settle([each.token for each in over], Action.RELEASE))
        return latest_first[: len(first)]

    async def _duplicate(self, deliveries: list[Delivery]) -> None:
        """Put a second copy of each message at the back of the queue, once."""
        faults, copies = self._faults, []
        for delivery in deliveries:
            entry = delivery.entry
            fresh = not entry.dead and (self.name, entry.sequence) not in faults.duplicated
            if fresh and faults.take(self.name, "receive", "duplicate"):
                faults.duplicated.add((self.name, entry.sequence))
                copy = encode_content(delivery.content, size=entry.size, detect_duplicates=False)
                # After an advance, a past schedule can still lie ahead of the wall clock.
                copies.append(replace(copy, scheduled_for=0))
        if copies:
            with suppress(QueueFull):
                replies = await self._as_fault.run(AddCopies(copies))
                faults.duplicated.update((self.name, reply.sequence) for reply in replies)
