"""This node's connections to and from the other nodes in the roster."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

from queue_runtime.errors import ConnectionFailed, QueueError, Unsupported
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.cluster import frames
from queue_runtime_broker.engine.cluster.connection import Identity
from queue_runtime_broker.engine.cluster.dialing import Dial
from queue_runtime_broker.engine.cluster.incoming import Incoming
from queue_runtime_broker.engine.cluster.local import Local
from queue_runtime_broker.engine.cluster.operations import VERSION
from queue_runtime_broker.engine.cluster.options import NodeOptions
from queue_runtime_broker.engine.cluster.outgoing import Outgoing
from queue_runtime_broker.engine.cluster.roster import Node, Roster
from queue_runtime_broker.engine.runtime import Runtime

logger = logging.getLogger("queue_runtime.broker.nodes")

Handler = Callable[[bytes], Awaitable[bytes]]


class Events(Protocol):
    def owners_changed(self) -> None: ...

    def loaded(self, connection: Outgoing, queue: str, settings: Settings | None) -> None: ...

    def tick(self) -> None: ...


class Peers:
    def __init__(
        self, runtime: Runtime, options: NodeOptions, dial: Dial, local: Local, events: Events
    ) -> None:
        self._runtime = runtime
        self._options = options
        self._dial = dial
        self._local = local
        self._events = events
        self._identity = Identity(runtime.random)
        node = Node(
            name=options.name or options.address,
            address=options.address,
            key=self._identity.public,
            version=VERSION,
            owns=options.owns,
            tls=options.tls,
            heartbeat_ms=round(options.heartbeat_seconds * 1000),
            started_at=runtime.store.now(),
        )
        self.roster = Roster(runtime.store, runtime.random, node, self._roster_read)
        self.handlers: dict[str, Handler] = {}
        self.joined = False
        self.leaving = False
        self.reaches_all = False
        """Whether it is connected to every other node in the roster."""
        self._others: dict[bytes, Node] = {}
        """Those that calls could be passed to, by key."""
        self._outgoing: dict[bytes, Outgoing] = {}
        self._incoming: dict[Incoming, None] = {}
        self._none_incoming = asyncio.Event()
        self._logged: dict[bytes, str] = {}
        """What was last logged about each node."""
        self._tasks: list[asyncio.Task[None]] = []

    # Joining and leaving

    async def join(self) -> None:
        await self.roster.beat()
        self._tasks = [self._runtime.spawn(self.roster.run()), self._runtime.spawn(self._tick())]
        for connection in list(self._outgoing.values()):
            await connection.settled.wait()
        self.joined = True
        self._events.owners_changed()

    async def leave(self) -> None:
        """Returns once the other nodes have had their answers, or have stopped asking for them."""
        if self.leaving:
            return
        self.leaving = True
        self._events.owners_changed()
        if callers := [connection for connection in self._incoming if connection.id]:
            self._none_incoming.clear()
            for connection in callers:
                connection.send(frames.Leaving())
            with suppress(TimeoutError):
                await asyncio.wait_for(self._none_incoming.wait(), self._options.silence_seconds)

    async def remove_from_roster(self) -> None:
        if self._tasks:
            self._tasks[0].cancel()
            # If this fails, the others drop the node after its missed heartbeats.
            with suppress(QueueError, TimeoutError):
                await asyncio.wait_for(self.roster.remove_self(), self._options.heartbeat_seconds)

    def close(self) -> None:
        self.leaving, self._others = True, {}
        for connection in [*self._outgoing.values(), *self._incoming]:
            connection.close("this node is stopping")

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self._options.tick_seconds)
            for connection in [*self._outgoing.values(), *self._incoming]:
                connection.tick()
            self._dial_missing()
            self._events.tick()

    def _roster_read(self, nodes: list[Node]) -> None:
        own = self.roster.node
        self._logged = {n.key: self._logged[n.key] for n in nodes if n.key in self._logged}
        known, self._others = self._others, {}
        for node in nodes:
            if node.key == own.key:
                continue
            if node.name == own.name:
                self._log(node, "has this node's name; each must advertise an address of its own")
            elif node.version != own.version:
                self._log(node, "is of another release, so the two pass each other no calls")
            else:
                self._others[node.key] = node
        for key, connection in list(self._outgoing.items()):
            if key not in self._others:
                connection.close("its heartbeats have stopped")
        for key, node in self._others.items():
            if key not in known:
                self._dial_if_missing(node)
        self._count_reached()
        for incoming in list(self._incoming):
            if not incoming.id and incoming.caller in self._others:
                incoming.admit(leaving=self.leaving)

    def _log(self, node: Node, news: str, level: int = logging.WARNING) -> None:
        if self._logged.get(node.key) != news:
            self._logged[node.key] = news
            logger.log(level, "node %r %s", node.name, news)

    # Connections to the others

    def reachable(self) -> list[Outgoing]:
        return [each for each in self._outgoing.values() if each.authenticated and not each.leaving]

    def _dial_missing(self) -> None:
        for node in self._others.values():
            self._dial_if_missing(node)

    def _dial_if_missing(self, node: Node) -> None:
        if node.key not in self._outgoing and not self._runtime.closing:
            self._outgoing[node.key] = connection = Outgoing(self._identity, node, self)
            self._runtime.spawn(self._connect(connection))

    def _owners_changed(self) -> None:
        self._count_reached()
        self._events.owners_changed()

    def _count_reached(self) -> None:
        others = [node for node in self.roster.nodes if node.key != self.roster.node.key]
        self.reaches_all = len(self.reachable()) == len(others)

    async def _connect(self, connection: Outgoing) -> None:
        node, options = connection.node, self._options
        try:
            async with asyncio.timeout(options.silence_seconds):
                await self._dial(node, node.tls or options.tls, connection)
        except (OSError, ValueError) as error:
            connection.close(getattr(error, "strerror", None) or str(error) or "it does not answer")

    def connected(self, connection: Outgoing) -> None:
        self._log(connection.node, "is leaving" if connection.leaving else "is up", logging.INFO)
        self._owners_changed()

    def disconnected(self, connection: Outgoing, reason: str) -> None:
        node = connection.node
        del self._outgoing[node.key]
        if not self.leaving and self._logged.get(node.key) in (None, "is up"):
            self._log(node, f"cannot be reached at {node.address!r}: {reason}")
        if connection.authenticated:
            self._owners_changed()

    def loaded(self, connection: Outgoing, queue: str, settings: Settings | None) -> None:
        self._events.loaded(connection, queue, settings)

    async def ask(self, node: str, subject: str, payload: bytes) -> bytes:
        if node == self.roster.node.name:
            return await self._answer(subject, payload)
        for connection in self.reachable():
            if connection.node.name == node:
                return await connection.ask(subject, payload)
        raise ConnectionFailed(f"node {node!r} cannot be reached")

    # Connections from the others

    def accept(self) -> Incoming:
        connection = Incoming(self._identity, self._local, self._answer, self)
        self._incoming[connection] = None
        return connection

    def greeted(self, connection: Incoming) -> None:
        if connection.caller in self._others:
            connection.admit(leaving=self.leaving)
        else:
            self.roster.read_soon()

    def ended(self, connection: Incoming) -> None:
        del self._incoming[connection]
        if not any(other.id for other in self._incoming):
            self._none_incoming.set()

    def changed(self, queue: str) -> None:
        """The queue's settings may have changed, or it may have left memory."""
        for connection in self._incoming:
            connection.changed(queue)

    async def _answer(self, subject: str, payload: bytes) -> bytes:
        if (handler := self.handlers.get(subject)) is None:
            raise Unsupported(f"node {self.roster.node.name!r} does not answer {subject!r}")
        return await handler(payload)
