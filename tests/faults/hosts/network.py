"""Hosts on one bridge, each a network namespace, and the partitions between them.

The caller must already be in namespaces of its own (`tests.support.offline`). It holds the bridge
and has no route out, and all that is made here ends with it.
"""

import asyncio
import json
import os
import socket
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

SUBNET = "192.0.2.0/24"
FOLDER = Path("/run/hosts")
_CLIENTS = "192.0.2.1"


class FaultMissed(Exception):
    """A fault did not have its effect, or was not mended, so the run proves nothing."""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{command} failed: {done.stdout}{done.stderr}")
    return done.stdout


class Host:
    def __init__(self, name, address):
        self.name = name
        self.address = address
        self.folder = FOLDER / name
        self.enter = ["nsenter", f"--net=/run/netns/{name}"]
        """Put this before a command to run it on the host."""

    def __repr__(self):
        return self.name

    def drop(self, addresses):
        """Silently drop what comes from the addresses, as a failed switch would."""
        rules = f"""table ip partition {{
            chain input {{
                type filter hook input priority 0
                ip saddr {{ {", ".join(addresses)} }} counter drop
            }}
        }}"""
        run(*self.enter, "nft", "--file", "-", input=rules)

    def dropped_packets(self):
        listed = json.loads(run(*self.enter, "nft", "--json", "list", "table", "ip", "partition"))
        (rule,) = [item["rule"] for item in listed["nftables"] if "rule" in item]
        return sum(part["counter"]["packets"] for part in rule["expr"] if "counter" in part)

    def reconnect(self):
        run(*self.enter, "nft", "delete", "table", "ip", "partition")


def is_isolated():
    """Whether this is the first process of namespaces that `offline` made. All ends with it."""
    # A machine's own user namespace maps every id, and that of `offline` maps one.
    maps_one_id = Path("/proc/self/uid_map").read_text().split()[2:] == ["1"]
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    return os.getpid() == 1 and maps_one_id and not routes


def make_hosts(**numbers):
    """Takes the last part of each host's address, by the host's name."""
    if not is_isolated():
        raise RuntimeError("hosts are made only inside the test's own namespaces")
    for path in ("/run", "/dev/shm"):
        run("mount", "-t", "tmpfs", "tmpfs", path)
    run("ip", "link", "add", "name", "switch", "up", "type", "bridge")
    run("ip", "address", "add", f"{_CLIENTS}/24", "dev", "switch")
    hosts = [Host(name, f"192.0.2.{number}") for name, number in numbers.items()]
    for host in hosts:
        host.folder.mkdir(parents=True)
        run("ip", "netns", "add", host.name)
        pair = "type", "veth", "peer", "name", "eth0", "netns", host.name
        run("ip", "link", "add", "name", host.name, "master", "switch", "up", *pair)
        run(*host.enter, "ip", "address", "add", f"{host.address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            run(*host.enter, "ip", "link", "set", device, "up")
    # With these, no program asks a name server.
    known = [f"{host.address} {host.name}\n" for host in hosts]
    _replace("/etc/hosts", f"127.0.0.1 localhost {socket.gethostname()}\n{''.join(known)}")
    _replace("/etc/resolv.conf", "nameserver 127.0.0.1\n")
    return hosts


def _replace(path, text):
    (own := FOLDER / Path(path).name).write_text(text)
    # A link into /run leads nowhere now.
    if os.path.exists(path):
        run("mount", "--bind", own, path)


@asynccontextmanager
async def partitioned(side, other_side, *, from_clients=False):
    """It fails unless it has dropped packets."""
    for host in side:
        host.drop([other.address for other in other_side] + [_CLIENTS] * from_clients)
    for host in other_side:
        host.drop([other.address for other in side])
    try:
        yield
        if not any(host.dropped_packets() for host in (*side, *other_side)):
            raise FaultMissed(f"nothing was dropped between {side} and {other_side}")
    finally:
        for host in (*side, *other_side):
            host.reconnect()


async def until(condition, what, seconds=120):
    """Wait for the coroutine function to return something true, and return that."""
    deadline = asyncio.get_running_loop().time() + seconds
    while not (result := await condition()):
        if asyncio.get_running_loop().time() > deadline:
            raise FaultMissed(f"waited {seconds} s for {what}")
        await asyncio.sleep(0.25)
    return result
