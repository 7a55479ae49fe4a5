"""A store whose methods a test can delay or fail, and an engine on virtual time."""

import asyncio

from queue_runtime_broker.engine.engine import Engine, EngineOptions
from queue_runtime_broker.store.memory import MemoryStore
from tests.faults.simulated.cluster import SkewedClock
from tests.faults.simulated.loop import VirtualLoop


class HookedStore(MemoryStore):
    """Awaits `before[name]()` ahead of the method of that name."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.before = {}
        for name in (
            "append",
            "read_log",
            "read_bodies",
            "read_slice",
            "find_queue",
            "list_queues",
        ):
            setattr(self, name, self._hooked(name, getattr(self, name)))

    def _hooked(self, name, method):
        async def call(*arguments, **options):
            if hook := self.before.get(name):
                await hook()
            return await method(*arguments, **options)

        return call


class GatedStore(MemoryStore):
    """Counts appends, and holds them back while `gate` is shut."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.gate, self.appends, self.failure = asyncio.Event(), [], None
        self.gate.set()

    async def append(self, appends):
        await self.gate.wait()
        if self.failure:
            raise self.failure
        self.appends.append(appends)
        return await super().append(appends)


def raising(error):
    async def hook():
        raise error

    return hook


def in_virtual_time(scenario):
    async def main():
        store = HookedStore(clock := SkewedClock())
        engine = Engine(store, EngineOptions(idle_seconds=10, server=True), clock)
        await scenario(engine, store)
        await engine.close()

    return lambda: VirtualLoop().run(main())
