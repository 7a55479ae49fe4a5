"""The list of a database's nodes, which each keeps itself on with heartbeats.

It is a shared record, so it works at every format level. No clocks are compared: a node drops
another once it has written several heartbeats of its own and seen none of the other's. So an outage
of the database, which stops all heartbeats, drops nobody.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from queue_runtime.errors import QueueError
from queue_runtime_broker.engine.persistence.shared_records import SharedRecord
from queue_runtime_broker.store.protocol import Store

logger = logging.getLogger("queue_runtime.broker")

MISSED_HEARTBEATS = 4

_READ_PAUSE_SECONDS = 0.02
"""Anybody who can connect can ask for a read, so their rate is bounded."""


class Node(Struct, frozen=True, kw_only=True):
    """Times are milliseconds, by `Store.now`.

    Every node writes every entry, so a new field needs a default: earlier releases will drop it.
    """

    name: str
    address: str
    key: bytes
    """The public key of this run of the node."""
    version: str
    """Of the protocol between nodes. Only nodes of one version pass calls to each other."""
    owns: bool
    tls: bool
    heartbeat_ms: int
    started_at: int
    seen_at: int = 0
    heartbeats: int = 0


class _Nodes(Struct, frozen=True, tag="nodes"):
    nodes: list[Node]


_RECORD = SharedRecord(4, _Nodes)


async def read_nodes(store: Store) -> list[Node]:
    """By name. The last nodes to be killed stay listed, since no other is left to drop them."""
    record = await _RECORD.read(store)
    return [] if record is None else record.nodes


class Roster:
    def __init__(
        self,
        store: Store,
        random: Callable[[int], bytes],
        node: Node,
        on_read: Callable[[list[Node]], None],
    ) -> None:
        self.node = node
        self.nodes = [node]
        self._store = store
        self._random = random
        self._on_read = on_read
        self._listed = False
        self._failing = False
        self._missed: dict[bytes, tuple[int, int]] = {}
        """By key: a node's count of heartbeats, and the milliseconds for which it has stood."""
        self._read_wanted = asyncio.Event()

    def read_soon(self) -> None:
        self._read_wanted.set()

    async def run(self) -> None:
        """One task does all reading and writing, so an older list never replaces a newer one."""
        loop, interval = asyncio.get_running_loop(), self.node.heartbeat_ms / 1000
        while True:
            due = loop.time() + interval
            while await self._is_read_wanted(due):
                with suppress(QueueError):
                    self._adopt(await read_nodes(self._store))
                await asyncio.sleep(_READ_PAUSE_SECONDS)
            await self.beat()

    async def _is_read_wanted(self, until: float) -> bool:
        try:
            async with asyncio.timeout_at(until):
                await self._read_wanted.wait()
        except TimeoutError:
            return False
        self._read_wanted.clear()
        return asyncio.get_running_loop().time() < until

    async def beat(self) -> None:
        store = self._store
        try:
            record = await _RECORD.update(store, self._with_heartbeat, self._random)
        except QueueError as error:
            self._missed.clear()
            if not self._failing:
                logger.warning("this node cannot write its heartbeat: %s", error)
            self._failing = True
            return
        assert record is not None
        self._listed, self._failing = True, False
        self._missed = {
            node.key: (node.heartbeats, self._silent_ms(node) + self.node.heartbeat_ms)
            for node in record.nodes
        }
        self._adopt(record.nodes)

    def _silent_ms(self, node: Node) -> int:
        heartbeats, silent_ms = self._missed.get(node.key, (-1, 0))
        return silent_ms if heartbeats == node.heartbeats else 0

    def _with_heartbeat(self, record: _Nodes | None) -> _Nodes:
        own = self.node = replace(
            self.node, seen_at=self._store.now(), heartbeats=self.node.heartbeats + 1
        )
        nodes = [own]
        for node in record.nodes if record else ():
            # Only a first heartbeat replaces a namesake, or two live ones would take turns.
            is_own = node.key == own.key or (node.name == own.name and not self._listed)
            if not is_own and self._silent_ms(node) < MISSED_HEARTBEATS * node.heartbeat_ms:
                nodes.append(node)
        return _Nodes(sorted(nodes, key=lambda node: (node.name, node.key)))

    def _adopt(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self._on_read(nodes)

    async def remove_self(self) -> None:
        def without_self(record: _Nodes | None) -> _Nodes | None:
            return record and _Nodes([node for node in record.nodes if node.key != self.node.key])

        await _RECORD.update(self._store, without_self, self._random)
