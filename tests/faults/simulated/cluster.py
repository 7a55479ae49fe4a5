"""Real engines on one memory database, what befalls them, and the network in front."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from queue_runtime.errors import ConnectionFailed, QueueError
from queue_runtime_broker.embedded import EmbeddedProvider
from queue_runtime_broker.engine.engine import Engine, EngineOptions
from queue_runtime_broker.store.memory import MemoryDatabase
from queue_runtime_broker.store.protocol import FORMAT_LEVEL
from tests.faults.simulated.faulty_store import FaultyStore
from tests.faults.simulated.loop import Process

EPOCH = 1_800_000_000
_CALL_SECONDS = 8
_HOUR = 3600


class Unanswered(Exception):
    """The client cannot tell what became of its request."""


class Cancelled(Unanswered):
    """The client gave up, and will not retry."""


class SkewedClock:
    def __init__(self):
        self._loop = asyncio.get_running_loop()
        self.offset = 0

    def now(self):
        return EPOCH + self._loop.time() + self.offset

    def call_later(self, delay, callback):
        return self._loop.call_later(delay, callback)


class SteppingClock(SkewedClock):
    """The clock of one machine that all processes share, as on SQLite."""

    def uptime(self):
        return self._loop.time()

    def boot_id(self):
        return "simulation"


def true_time(shown):
    """Clocks step by whole hours and a run lasts minutes, so the steps can be taken out again."""
    return shown - round((shown - EPOCH) / _HOUR) * _HOUR


def _options(weather):
    """Small enough that a short run snapshots, prunes, evicts and fills its commits."""
    return EngineOptions(
        history_seconds=weather.choice((40, 86_400)),
        history_bytes=weather.choice((1, 3_000, 2**30)),
        snapshot_steps=weather.choice((5, 30, 50_000)),
        body_cache_bytes=weather.choice((0, 1_500, 2**20)),
        idle_seconds=weather.choice((5, 300)),
        poll_seconds=weather.choice((1, 3)),
        doubt_seconds=weather.choice((0.1, 2)),
        commit_steps=weather.choice((3, 1_500)),
        server=True,
    )


class Node(Process):
    """One life of a server, or of a short-lived process."""

    def __init__(self, cluster, clock, options):
        super().__init__(asyncio.get_running_loop())
        self.clock = clock
        self.crashed = False
        self.calls = []
        self.store = FaultyStore(cluster.weather, clock, cluster.database)
        self.engine = self.context.run(
            self._make_engine, self.store, options, clock, cluster.weather.randbytes
        )
        self.provider = EmbeddedProvider(self.engine, "simulation")
        self.starting = self.spawn(self._start())

    def _make_engine(self, *arguments):
        return Engine(*arguments)

    async def _start(self):
        await self.engine.start()

    async def close(self):
        await self.starting
        await self.engine.close()

    def kill(self):
        """From now on, nothing that it does reaches the database or a client."""
        self.crashed, self.store.reachable = True, False


class Cluster:
    def __init__(self, weather, lowest_level):
        self.weather = weather
        self.database = MemoryDatabase()
        if weather.random() < 0.15:
            self.database.format_level = lowest_level
        self.options = _options(weather)
        self.clocks = [SkewedClock() for _ in range(weather.choice((1, 2, 2, 3)))]
        """One for each machine."""
        self.clock_steps = weather.random() < 0.4
        if self.clock_steps:
            self.clocks = [SteppingClock()] * len(self.clocks)
        self._short_lived_share = weather.choice((0, 0, 0, 0, 0.2, 0.2, 1))
        self.servers = self._first_servers()
        self._short_lived = []
        """Those that still take calls."""
        self.tasks = []
        """Every call and shutdown. None may hang."""
        self._furthest_offset = 0

    def _first_servers(self):
        has_servers = self._short_lived_share < 1
        return [Node(self, clock, self.options) for clock in self.clocks if has_servers]

    def _successor(self, old):
        return Node(self, old.clock, self.options)

    async def disturb(self, seconds):
        """Inject faults for that long, and then mend everything."""
        weather, loop = self.weather, asyncio.get_running_loop()
        weather.calm = False
        troubles, end = [], loop.time() + seconds
        while loop.time() < end:
            await asyncio.sleep(weather.uniform(0.1, 0.7))
            if self.database.format_level < FORMAT_LEVEL and loop.time() > end - seconds / 2:
                self.database.format_level = FORMAT_LEVEL
                weather.struck["format levels raised"] += 1
            if self.clock_steps:
                self._step_clock()
            if nodes := self.servers + self._short_lived:
                troubles.append(asyncio.create_task(self._trouble(weather.choice(nodes))))
        await asyncio.gather(*troubles)
        weather.calm = True
        for clock in () if self.clock_steps else self.clocks:
            clock.offset = self._furthest_offset

    def _step_clock(self):
        for fault, sign in (("clock steps back by hours", -1), ("clock steps forward by hours", 1)):
            if self.weather.strikes(fault):
                self.clocks[0].offset += sign * self.weather.choice((1, 5, 48)) * _HOUR

    def latest_time(self):
        """No machine's clock has yet shown a later time."""
        return EPOCH + asyncio.get_running_loop().time() + self._furthest_offset

    async def _trouble(self, node):
        weather = self.weather
        if weather.strikes("node crashes"):
            node.kill()
            self._replace(node)
        elif weather.strikes("node restarts"):
            self._replace(node)
        elif weather.strikes("node freezes"):
            node.freeze()
            await asyncio.sleep(2 * weather.delay())
            node.thaw()
        elif not self.clock_steps and weather.strikes("clock jumps"):
            # Too small to count as a step, so log time follows it.
            node.clock.offset = weather.uniform(-0.9, 0.9)
            self._furthest_offset = max(self._furthest_offset, node.clock.offset)
        elif weather.strikes("database is unreachable"):
            node.store.reachable = False
            await asyncio.sleep(2 * weather.delay())
            node.store.reachable = not (node.crashed or node.store.closed)

    def _replace(self, old):
        self.tasks.append(old.spawn(self._shut_down(old)))
        if old in self.servers:
            self.servers[self.servers.index(old)] = self._successor(old)
        elif old in self._short_lived:
            self._short_lived.remove(old)

    async def _shut_down(self, node):
        if self.weather.strikes("process is killed while closing"):
            asyncio.get_running_loop().call_later(3 * self.weather.moment(), node.kill)
        await node.close()

    async def close(self):
        """Ends every process. Later calls are made by short-lived ones."""
        self.tasks += [node.spawn(node.close()) for node in self.servers]
        self.servers = []
        await asyncio.wait(self.tasks, timeout=60)

    def _node_for_call(self):
        weather = self.weather
        if self.servers and (weather.calm or weather.random() >= self._short_lived_share):
            return weather.choice(self.servers)
        if not self._short_lived or weather.random() < 0.3:
            options = replace(self.options, server=False)
            self._short_lived.append(node := Node(self, weather.choice(self.clocks), options))
            self.tasks.append(asyncio.create_task(self._live_briefly(node)))
            return node
        return weather.choice(self._short_lived)

    async def _live_briefly(self, node):
        """Takes calls for a moment, finishes them, and closes."""
        self.weather.struck["short-lived processes"] += 1
        await asyncio.sleep(self.weather.choice((0, 0.1, 0.5)))
        if node in self._short_lived:
            self._short_lived.remove(node)
            await asyncio.wait(node.calls)
            await node.spawn(self._shut_down(node))

    async def call(self, work, wait=0):
        """One attempt at `work(provider)`, on any node."""
        weather, node = self.weather, self._node_for_call()
        late = weather.strikes("request arrives late")
        task = node.spawn(self._serve(node, work, weather.delay() if late else weather.moment()))
        self.tasks.append(task)
        node.calls.append(task)
        if late or weather.strikes("reply is lost"):
            await asyncio.sleep(weather.moment())
            # The server learns some time later that the connection is gone.
            noticed = weather.choice((weather.moment, weather.delay))()
            asyncio.get_running_loop().call_later(noticed, task.cancel)
            raise Unanswered
        cancelling = weather.strikes("call is cancelled")
        try:
            await asyncio.wait(
                [task], timeout=4 * weather.moment() if cancelling else wait + _CALL_SECONDS
            )
        except asyncio.CancelledError:
            task.cancel()
            raise
        if not task.done():
            if cancelling:
                task.cancel()
            raise Cancelled if cancelling else Unanswered
        if node.crashed or task.exception():
            raise Unanswered
        if isinstance(reply := task.result(), QueueError):
            raise reply
        return reply

    async def _serve(self, node, work, delay):
        await asyncio.sleep(delay)
        await asyncio.shield(node.starting)
        if node.crashed:
            return ConnectionFailed("the node is down")
        try:
            return await work(node.provider)
        except QueueError as error:
            return error

    def misbehaviour(self):
        for task in self.tasks:
            if not task.done():
                yield f"a call or shutdown never returned: {_waiting_in(task)}"
            elif not task.cancelled() and (error := task.exception()):
                yield f"a call or shutdown raised {error!r}"


def _waiting_in(task):
    names, waiting = [], task.get_coro()
    with suppress(AttributeError):
        while True:
            names.append(waiting.__qualname__)
            waiting = waiting.cr_await
    return " > ".join(names)
