"""Nodes on virtual time and one database in memory, joined by pipes that a test can hold or cut."""

import asyncio
import functools
import inspect
from itertools import count

from queue_runtime_broker.engine.cluster.engine import ClusterEngine
from queue_runtime_broker.engine.cluster.options import NodeOptions
from queue_runtime_broker.engine.cluster.ownership import owner_of
from queue_runtime_broker.engine.engine import Engine, EngineOptions
from queue_runtime_broker.store.memory import MemoryDatabase
from tests.broker.engine.helpers import make
from tests.broker.engine.hooks import HookedStore
from tests.faults.simulated.cluster import SkewedClock
from tests.faults.simulated.loop import Process, VirtualLoop


class PipeEnd(asyncio.Transport):
    def __init__(self, protocol, process):
        super().__init__()
        self.protocol, self.process = protocol, process
        self.other = None
        self.written = []
        self.held = None
        self.closed = False

    def _soon(self, callback, *arguments):
        asyncio.get_running_loop().call_soon(callback, *arguments, context=self.process.context)

    def write(self, data):
        self.written.append(data)
        self._to_other(self.other.receive, data)

    def _to_other(self, *event):
        if self.held is None:
            self.other._soon(*event)
        else:
            self.held.append(event)

    def receive(self, data):
        if not self.closed:
            self.protocol.data_received(data)

    def hold(self):
        """Keep back what this end sends, its closing included."""
        self.held = []

    def deliver(self):
        held, self.held = self.held, None
        for event in held:
            self._to_other(*event)

    def abort(self):
        if not self.closed:
            self.closed = True
            self._soon(self.protocol.connection_lost, None)
            self._to_other(self.other.abort)

    def get_write_buffer_size(self):
        return 0


class Cluster:
    def __init__(self):
        self.clock, self.database = SkewedClock(), MemoryDatabase()
        self.engines, self.processes = {}, {}
        self.unreachable = set()
        self._pipes = {}
        self._started = []

    async def node(self, name, /, *, options=None, **node):
        process = self.processes[name] = Process(asyncio.get_running_loop())

        async def start():
            engine = self.engines[name] = ClusterEngine(
                HookedStore(self.clock, self.database),
                EngineOptions(server=True, **options or {}),
                self.clock,
                node=NodeOptions(name, **node),
                dial=functools.partial(self._dial, name),
            )
            self._started.append(engine)
            await engine.start()
            await engine.join()
            return engine

        engine = await process.spawn(start())
        await asyncio.sleep(0.1)
        return engine

    async def nodes(self, names):
        return [await self.node(name) for name in names]

    async def embedded(self):
        self._started.append(
            engine := Engine(HookedStore(self.clock, self.database), None, self.clock)
        )
        await engine.start()
        return engine

    async def _dial(self, caller, node, tls, protocol):
        if node.address in self.unreachable:
            raise ConnectionRefusedError
        self._pipes[caller, node.address] = self.connect(protocol, node.address, caller)

    def connect(self, protocol, name, caller=None):
        process = self.processes[name]
        near = PipeEnd(protocol, self.processes.get(caller) or Process(asyncio.get_running_loop()))
        far = PipeEnd(process.context.copy().run(self.engines[name].accept), process)
        near.other, far.other = far, near
        far.protocol.connection_made(far)
        protocol.connection_made(near)
        return near

    def calls(self, caller, owner):
        """The end that carries one node's calls to another."""
        return self._pipes[caller, owner]

    def replies(self, caller, owner):
        return self._pipes[caller, owner].other

    def name_owned_by(self, owner, among=None, prefix="q"):
        names = (f"{prefix}{number}" for number in count())
        return next(name for name in names if owner_of(name, among or self.engines) == owner)

    async def queue(self, owner, through, among=None, **settings):
        return await make(self.engines[through], self.name_owned_by(owner, among), **settings)

    def holders(self, queue):
        """The nodes that have the queue in memory."""
        return [name for name, engine in self.engines.items() if queue in engine.loaded_names()]

    async def close(self):
        for process in self.processes.values():
            process.thaw()
        for engine in self._started:
            await engine.close()


def on_cluster(scenario):
    """Makes a test of a coroutine whose first argument is a `Cluster`."""

    @functools.wraps(scenario)
    def test(**arguments):
        async def main():
            await scenario(cluster := Cluster(), **arguments)
            await cluster.close()

        (loop := VirtualLoop()).run(main())
        assert loop.errors == []

    signature = inspect.signature(scenario)
    test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    del test.__wrapped__
    return test


async def started(work):
    """A task that has run as far as it can without time passing."""
    task = asyncio.ensure_future(work)
    await asyncio.sleep(0.001)
    return task


def now():
    return asyncio.get_running_loop().time()
