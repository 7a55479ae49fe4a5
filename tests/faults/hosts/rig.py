"""Two nodes behind HAProxy, on a Patroni cluster, and the faults that can be done to them."""

import asyncio
import json
from contextlib import AsyncExitStack, suppress
from types import SimpleNamespace
from urllib.request import urlopen

from queue_runtime_broker.store.postgres.errors import FAILURES
from tests.faults.hosts.cluster import Cluster
from tests.faults.hosts.network import FOLDER, FaultMissed, make_hosts, partitioned, run, until
from tests.faults.real.clients import KEY
from tests.support.cli import QRT
from tests.support.commits import RELEASE, extract
from tests.support.documents import ROOT
from tests.support.haproxy import haproxy
from tests.support.server import ServerProcess

FAULTS = (
    "kill_primary",
    "isolate_primary",
    "interrupt_commits",
    "strand_primary",
    "partition_replica",
    "switch_over",
    "partition_node",
    "isolate_node",
    "partition_nodes",
)
UPGRADE = "rolling_upgrade"

_PORT = 9672
_CONFIG = """
host = "0.0.0.0"
[history]
max_bytes = 200_000
"""
_INTERRUPT_WAITS = """
    SELECT {}(pid) FROM pg_stat_activity
    WHERE wait_event = 'SyncRep' AND application_name = 'queue-runtime'
"""


class Rig:
    """Each fault returns once it has been mended, and raises `FaultMissed` if it had no effect."""

    def __init__(self, chance, clients_resume, *, released, synchronous):
        """`clients_resume` waits until every sender and worker has got something done again.
        With `released`, the nodes start on the earlier release."""
        self._clients_resume = clients_resume
        self._chance = chance
        self._released = released
        # Ownership follows from the addresses, and these give each node a share of the queues.
        *databases, first, second = make_hosts(db1=11, db2=12, db3=13, node1=21, node2=22)
        self._node_hosts = [first, second]
        self.cluster = Cluster(databases, synchronous=synchronous)
        self.url = self.cluster.url
        self.doors = [SimpleNamespace(port=_PORT, url=f"http://127.0.0.1:{_PORT}")] * 2
        self.replaced_nodes = []

    async def __aenter__(self):
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self.cluster)
            older = extract(RELEASE, FOLDER / "released") if self._released else None
            self.nodes = [await self._start_node(host, older) for host in self._node_hosts]
            places = {
                f"NODE_{n}": f"{h.address}:{_PORT}" for n, h in enumerate(self._node_hosts, 1)
            }
            places["BALANCER_BIND"] = f"127.0.0.1:{_PORT}"
            config = ROOT / "docker" / "haproxy.cfg"
            with (FOLDER / "haproxy.log").open("w") as log:
                stack.enter_context(haproxy(config, lambda: _is_ready("127.0.0.1"), places, log))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def _start_node(self, host, older=None):
        node = ServerProcess(
            host.folder,
            database=self.url,
            config=_CONFIG,
            # The earlier release knows no routing.
            arguments=() if older else ("--advertise", host.address),
            env={"QUEUE_RUNTIME_KEY": KEY} | (older or {}),
            port=_PORT,
            launcher=host.enter,
        )
        return await asyncio.to_thread(node.start)

    async def settled(self):
        await self.cluster.settled()
        for host in self._node_hosts:
            await _readiness(host, True)

    async def kill_primary(self):
        """As when its power fails, no connection is closed: the host just stops answering."""
        primary, *replicas = await self.cluster.settled()
        async with partitioned([primary], replicas + self._node_hosts, from_clients=True):
            self.cluster.kill(primary)
            await self.cluster.promoted(replicas)
            await self._clients_resume()
        self.cluster.boot(primary)

    async def isolate_primary(self):
        """The nodes still reach it, until Patroni demotes it for want of etcd."""
        primary, *replicas = await self.cluster.settled()
        async with partitioned([primary], replicas):
            await self.cluster.promoted(replicas)

    async def interrupt_commits(self):
        """Isolate the primary, and end its waits for the replica. Those commits become visible
        there, and the failover loses them."""
        primary, *replicas = await self.cluster.settled()
        interrupted = 0
        async with partitioned([primary], replicas):
            # The loop ends when Patroni stops the primary.
            with suppress(*FAILURES):
                while not (await self.cluster.sql(primary, "SELECT pg_is_in_recovery()"))[0][0]:
                    how = self._chance.choice(("pg_cancel_backend", "pg_terminate_backend"))
                    interrupted += len(
                        await self.cluster.sql(primary, _INTERRUPT_WAITS.format(how))
                    )
                    await asyncio.sleep(0.2)
            await self.cluster.promoted(replicas)
        if not interrupted:
            raise FaultMissed("no commit was waiting for the replica")

    async def strand_primary(self):
        """Isolate the primary with its Patroni frozen. Nothing demotes it, so there are two."""
        primary, *replicas = await self.cluster.settled()
        async with self.cluster.patroni_frozen(primary), partitioned([primary], replicas):
            await self.cluster.promoted(replicas)
            await self._clients_resume()
            if (await self.cluster.sql(primary, "SELECT pg_is_in_recovery()"))[0][0]:
                raise FaultMissed("the old primary was demoted")

    async def partition_replica(self):
        """Between the primary and its synchronous replica, until the other has taken that role."""
        primary, replica, other = await self.cluster.settled()
        async with partitioned([primary], [replica]):
            await until(lambda: self.cluster.is_synchronous(primary, other), "another replica")

    async def switch_over(self):
        primary, replica, _ = await self.cluster.settled()
        await self.cluster.switch_over(primary, replica)
        await self.cluster.promoted([replica])

    async def partition_node(self):
        """Between a node and the database. The balancer must move that node's clients."""
        host = self._chance.choice(self._node_hosts)
        async with partitioned([host], self.cluster.hosts):
            await _readiness(host, False)
            await self._clients_resume()

    async def isolate_node(self):
        """A node's host stops answering anyone, while it owns queues and has clients."""
        host, other = self._chance.sample(self._node_hosts, 2)
        async with partitioned([host], [other, *self.cluster.hosts], from_clients=True):
            await asyncio.sleep(1)
            await self._clients_resume()

    async def partition_nodes(self):
        first, second = self._node_hosts
        async with partitioned([first], [second]):
            # That is long enough for each to give up on the other.
            await asyncio.sleep(5)
            await self._clients_resume()

    async def rolling_upgrade(self):
        for index, host in enumerate(self._node_hosts):
            self.replaced_nodes.append(old := self.nodes[index])
            await asyncio.to_thread(old.stop)
            self.nodes[index] = await self._start_node(host)
            await self.settled()
            # The balancer takes a node back after two checks, and the releases then run together.
            await asyncio.sleep(5)
        done = await asyncio.to_thread(run, *QRT, "db", "upgrade", "--json", "--url", self.url)
        if json.loads(done) != {"before": "0001", "after": "0002"}:
            raise FaultMissed(f"the upgrade did {done}")


def _is_ready(address):
    with suppress(OSError), urlopen(f"http://{address}:{_PORT}/readyz", timeout=5):
        return True
    return False


async def _readiness(host, wanted):
    async def matches():
        return await asyncio.to_thread(_is_ready, host.address) == wanted

    await until(matches, f"{host} to be {'ready' if wanted else 'unready'}")
