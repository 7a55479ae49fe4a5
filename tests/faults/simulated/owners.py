"""Servers that share the queues between them, and what makes their owners change and disagree."""

import asyncio
import itertools
import math
from functools import partial
from unittest.mock import patch

from queue_runtime_broker.engine.cluster.engine import ClusterEngine
from queue_runtime_broker.engine.cluster.operations import RECEIVE
from queue_runtime_broker.engine.cluster.options import NodeOptions
from queue_runtime_broker.engine.cluster.proxy import Proxy
from queue_runtime_broker.engine.cluster.roster import MISSED_HEARTBEATS
from tests.faults.history import Call
from tests.faults.simulated.cluster import Cluster, Node
from tests.faults.simulated.network import Network

_MOST_SERVERS = 4
_LONGEST_MISSED_HEARTBEAT = 1
"""Waiting for slower heartbeats to be missed would make a run long, and show nothing new."""


def lost_receives_noted(history):
    """A reply that is lost between two nodes may use up a delivery, like one lost to a client."""
    lost = Proxy.lost

    def noting(proxy, calls, connection_id):
        for call in calls:
            if call.operation is RECEIVE:
                history.unheard[call.queue].append(Call(-math.inf))
        lost(proxy, calls, connection_id)

    return patch.object(Proxy, "lost", noting)


class RoutingNode(Node):
    def __init__(self, cluster, clock, place):
        self.place = place
        self.address = place.address
        self.connections = []
        self.vanished = False
        """Its machine went with it, so its connections fall silent instead of closing."""
        self._network = cluster.network
        super().__init__(cluster, clock, cluster.options)

    def _make_engine(self, *arguments):
        return ClusterEngine(*arguments, node=self.place, dial=partial(self._network.dial, self))

    async def _start(self):
        await self.engine.start()
        self._network.listening[self.address] = self
        await self.engine.join()

    def kill(self):
        super().kill()
        self.vanished = self._network.weather.strikes("machine vanishes")
        for connection in self.connections:
            connection.abort()


class RoutingCluster(Cluster):
    """Short-lived processes and some servers pass on no calls, as an earlier release's do."""

    def __init__(self, weather, lowest_level, heartbeats=(1, 2, 5), silences=(1.5, 3)):
        self.network = Network(weather)
        self._addresses = (f"host{n}:{weather.randrange(1024, 9999)}" for n in itertools.count())
        self._times = {
            "heartbeat_seconds": weather.choice(heartbeats),
            "silence_seconds": weather.choice(silences),
            "call_seconds": weather.choice((6, 120)),
        }
        self._last_owners = {}
        super().__init__(weather, lowest_level)

    def _first_servers(self):
        weather = self.weather
        self.clocks *= 2 if len(self.clocks) == 1 else 1
        self._short_lived_share = min(self._short_lived_share, 0.2)
        first, *others = self.clocks
        servers = [self._new_server(first, owns=True), *map(self._new_server, others)]
        if weather.random() < 0.1:
            servers.append(Node(self, weather.choice(self.clocks), self.options))
        return servers

    def _new_server(self, clock, *, owns=False):
        owns = owns or self.weather.random() < 0.85
        return RoutingNode(
            self, clock, NodeOptions(next(self._addresses), owns=owns, **self._times)
        )

    def _successor(self, old):
        if isinstance(old, RoutingNode):
            return RoutingNode(self, old.clock, old.place)
        return self._new_server(old.clock)

    def _routing(self):
        return [node for node in self.servers if isinstance(node, RoutingNode)]

    async def _trouble(self, node):
        weather, nodes = self.weather, self._routing()
        self._watch_owners(nodes)
        silence, heartbeat = self._times["silence_seconds"], self._times["heartbeat_seconds"]
        length = weather.choice((0.5, 1.5, 1.5)) * silence
        if heartbeat <= _LONGEST_MISSED_HEARTBEAT and weather.random() < 0.3:
            length = (MISSED_HEARTBEATS + 2) * heartbeat
        if len(nodes) > 1 and weather.strikes("nodes are partitioned"):
            one, other = weather.sample(nodes, 2)
            self.network.partition(one.address, other.address, length)
            await asyncio.sleep(length)
        elif (owners := self._owners(nodes)) and weather.strikes("owner freezes"):
            owner = weather.choice(owners)
            owner.freeze()
            await asyncio.sleep(length)
            owner.thaw()
        elif len(self.servers) < _MOST_SERVERS and weather.strikes("node joins"):
            self.servers.append(self._new_server(weather.choice(self.clocks)))
        elif self._may_leave(node) and weather.strikes("node leaves"):
            self.servers.remove(node)
            self.tasks.append(node.spawn(self._shut_down(node)))
        else:
            await super()._trouble(node)

    def _may_leave(self, node):
        """A node that owns nothing is a server's worker, and so never lasts without an owner."""
        others = [other for other in self._routing() if other is not node]
        return node in self.servers and any(other.place.owns for other in others)

    def _owners(self, nodes):
        """Those that take themselves for the owner of some queue."""
        queues = self.database.catalog
        return [n for n in nodes if any(n.engine.owner(queue) == n.address for queue in queues)]

    def _watch_owners(self, nodes):
        struck = self.weather.struck
        for queue in self.database.catalog:
            views = {node: node.engine.owner(queue) for node in nodes if node.starting.done()}
            struck["times that nodes disagreed on an owner"] += len(set(views.values())) > 1
            for node, owner in views.items():
                changed = self._last_owners.setdefault((node, queue), owner) != owner
                struck["times that a node changed a queue's owner"] += changed
                self._last_owners[node, queue] = owner
