"""Three database hosts that run etcd and Patroni on the files in docker/patroni/."""

import asyncio
import os
import signal
import subprocess
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from string import Template

import aiohttp
import asyncpg

from queue_runtime_broker.store.postgres.errors import FAILURES
from tests.faults.hosts.network import SUBNET, run, until
from tests.support.documents import ROOT
from tests.support.postgres import find_binaries

_PASSWORD = "testing"

# Each host has its own folders and process ids, and the shell reaps its orphans as init would.
# PostgreSQL refuses to run as root, so a user namespace gives Patroni another id.
_BOOT = """
mkdir -p /var/run/postgresql data sockets
mount --bind data /var/lib/postgresql
mount --bind sockets /var/run/postgresql
(set -a; . ./etcd.env; exec etcd --data-dir etcd >>etcd.log 2>&1) &
unshare --map-user=65534 --map-group=65534 patroni patroni.yml >>patroni.log 2>&1 &
wait
"""
_UNSHARE = ["unshare", "--pid", "--ipc", "--mount-proc", "--kill-child"]
_WRITE = "SELECT pg_logical_emit_message(true, 'probe', '') WHERE NOT pg_is_in_recovery()"


class Cluster:
    def __init__(self, hosts, *, synchronous=True):
        self.hosts = hosts
        places = ",".join(host.address for host in hosts)
        self.url = f"postgresql://queues:{_PASSWORD}@{places}/queues?target_session_attrs=primary"
        self.commit_times = []
        """When a bare client's commits succeeded. The gaps are the database's own pauses."""
        self._synchronous = synchronous
        self._booted = {}

    async def __aenter__(self):
        self._http = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=2))
        for host in self.hosts:
            self._configure(host)
            self.boot(host)
        primary, _, _ = await self.settled()
        await self.sql(primary, f"CREATE ROLE queues LOGIN PASSWORD '{_PASSWORD}'")
        await self.sql(primary, "CREATE DATABASE queues OWNER queues")
        self._probes = [asyncio.create_task(self._probe_forever(host)) for host in self.hosts]
        return self

    async def __aexit__(self, *_):
        for probe in self._probes:
            probe.cancel()
        await self._http.close()
        for host in list(self._booted):
            self.kill(host)

    def _configure(self, host):
        values = {each.name.upper(): each.address for each in self.hosts}
        values |= {f"{of}_PASSWORD": _PASSWORD for of in ("PATRONI", "POSTGRES", "REPLICATION")}
        values |= {"NAME": host.name, "ADDRESS": host.address, "NETWORK": SUBNET}
        for path in (ROOT / "docker" / "patroni").iterdir():
            text = Template(path.read_text()).substitute(values, POSTGRES_BIN=find_binaries())
            if not self._synchronous:
                text = text.replace("synchronous_mode: true", "synchronous_mode: false")
            (host.folder / path.name).write_text(text)

    def boot(self, host):
        self._booted[host] = subprocess.Popen(
            [*host.enter, *_UNSHARE, "sh", "-ec", _BOOT],
            cwd=host.folder,
            env={"PATH": os.environ["PATH"], "HOME": str(host.folder)},
            stdin=subprocess.DEVNULL,
        )

    def kill(self, host):
        """End every process of the host at once."""
        process = self._booted.pop(host)
        process.kill()
        process.wait()

    @asynccontextmanager
    async def patroni_frozen(self, host):
        (shell,) = _children(self._booted[host].pid)
        (patroni,) = [
            child
            for child in _children(shell)
            if b"patroni.yml" in Path(f"/proc/{child}/cmdline").read_bytes()
        ]
        os.kill(patroni, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(patroni, signal.SIGCONT)

    async def switch_over(self, primary, replica):
        options = "--leader", primary.name, "--candidate", replica.name, "--force"
        command = "patronictl", "-c", replica.folder / "patroni.yml", "switchover", *options
        await asyncio.to_thread(run, *command)

    async def _status(self, host):
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self._http.get(f"http://{host.address}:8008/patroni") as response:
                return await response.json()
        return {}

    async def _roles(self):
        for host in self.hosts:
            rows = (await self._status(host)).get("replication", [])
            streaming = [row for row in rows if row["state"] == "streaming"]
            streaming.sort(key=lambda row: row["sync_state"] != "sync")
            if len(streaming) == 2 and await self._may_take_over(streaming[0]):
                by_name = {each.name: each for each in self.hosts}
                return host, *(by_name[row["application_name"]] for row in streaming)
        return None

    async def _may_take_over(self, replica):
        """Patroni promotes only a replica that it has recorded in etcd as synchronous."""
        path = "synchronous" if self._synchronous else "replica"
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self._http.get(f"http://{replica['client_addr']}:8008/{path}") as response:
                return response.ok
        return False

    async def settled(self):
        """Wait for a primary with two replicas, and return the three. The second is synchronous."""
        return await until(self._roles, "a primary with two replicas")

    async def promoted(self, candidates):
        """Wait until one of the candidates is a primary with a replica, and return it."""

        async def new_primary():
            for host in candidates:
                status = await self._status(host)
                if status.get("role") in ("master", "primary") and status.get("replication"):
                    return host
            return None

        return await until(new_primary, f"one of {candidates} to be promoted")

    async def is_synchronous(self, primary, replica):
        rows = (await self._status(primary)).get("replication", [])
        return [row["application_name"] for row in rows if row["sync_state"] == "sync"] == [
            replica.name
        ]

    async def sql(self, host, statement):
        connection = await _connect(host)
        try:
            return await connection.fetch(statement)
        finally:
            connection.terminate()

    async def _probe_forever(self, host):
        while True:
            with suppress(*FAILURES):
                connection = await _connect(host, timeout=2)
                try:
                    while True:
                        if await connection.fetch(_WRITE, timeout=2):
                            self.commit_times.append(time.time())
                        await asyncio.sleep(0.2)
                finally:
                    connection.terminate()
            await asyncio.sleep(0.2)


def _connect(host, timeout=10):
    return asyncpg.connect(
        host=host.address, user="postgres", password=_PASSWORD, ssl=False, timeout=timeout
    )


def _children(process):
    return list(map(int, Path(f"/proc/{process}/task/{process}/children").read_text().split()))
