"""An engine whose calls pass the injected faults, and whose clock can be advanced."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any, cast

from queue_runtime._model.clock import Clock
from queue_runtime.errors import QueueNotFound
from queue_runtime_broker.core.commands import Command, Describe, Transaction
from queue_runtime_broker.engine.engine import Engine, EngineOptions
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.engine.quota import Quota
from queue_runtime_broker.store.protocol import Store
from queue_runtime_broker.testing import calls
from queue_runtime_broker.testing.faults import Faults
from queue_runtime_broker.testing.handle import FAULT_ACTOR, FaultyHandle

# A scheduled publish, and then up to four hops of forwarding.
_FOLLOW_UP_ROUNDS = 6


class ControlledEngine(Engine):
    def __init__(self, store: Store, options: EngineOptions, clock: Clock | None) -> None:
        super().__init__(store, options, clock)
        self.faults = Faults()

    def queue(self, name: str, actor: str = "", reply_quota: Quota | None = None) -> QueueHandle:
        plain = super().queue(name, actor, reply_quota)
        if not calls.is_client(actor):
            return plain
        as_fault = super().queue(name, FAULT_ACTOR)
        return cast(QueueHandle, FaultyHandle(self.faults, actor, plain, as_fault))

    async def transact(self, transaction: Transaction, actor: str = "") -> list[Any]:
        run = partial(super().transact, calls.since_reset(self.faults, transaction), actor)
        return await calls.with_faults(self.faults, list(transaction.steps), actor, run)

    async def run_on(self, names: list[str], command: Command[Any], actor: str) -> dict[str, Any]:
        """The reply of each queue that still exists. Queues in memory share one commit."""
        replies = {}

        async def run(name: str) -> None:
            with suppress(QueueNotFound):
                replies[name] = await self.queue(name, actor).run(command)

        await asyncio.gather(*map(run, names))
        return replies

    async def advance(self, milliseconds: int) -> None:
        """Returns once all that fell due has happened."""
        self.log_clock.advanced += milliseconds
        # These timers would now fire late. Each queue's next commit sets its timer again.
        for stream in self._runtime.streams.values():
            stream.timer.cancel()
        names = list(await self.stream_ids())
        summaries = await self.run_on(names, Describe(), "")
        await self.finish_follow_ups(names)
        if any(summary.settings.auto_delete_ms for summary in summaries.values()):
            await self.maintain()

    async def finish_follow_ups(self, names: list[str]) -> None:
        """Wait for the moves that the last commit started, and for those that they start."""
        for _ in range(_FOLLOW_UP_ROUNDS):
            if not (moves := list(filter(None, map(self._forwarding_under_way, names)))):
                return
            await asyncio.gather(*moves)
