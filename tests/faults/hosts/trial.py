"""One run over several hosts: traffic, a series of faults, a drain, and the verdict."""

import asyncio
import random
import time
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from tests.faults.checker import check
from tests.faults.history import History
from tests.faults.hosts.network import FaultMissed
from tests.faults.hosts.rig import UPGRADE, Rig
from tests.faults.hosts.workers import WORKER_QUEUES, SessionWorker, Worker
from tests.faults.real.applications import PostgresApplication
from tests.faults.real.clients import Azure, Boto3, Native, Transacting
from tests.faults.real.publishers import Sns, create_topic
from tests.faults.real.traffic import (
    QUEUES,
    Traffic,
    create_queues,
    drain,
    inspect,
    progress,
    read_log,
)

_QUEUES = QUEUES | WORKER_QUEUES


class Pauses(NamedTuple):
    """The longest times, in seconds, for which nothing succeeded during one fault."""

    fault: str
    database: float
    """For a bare client of PostgreSQL that tries every host at once."""
    senders: float
    """For any one sender that goes through the balancer."""
    workers: float


async def trial(faults, seed, *, synchronous=True):
    """The violations, a tally and the pauses. A rolling upgrade can only be the first fault."""
    history, chance, tally, pauses = History(time.time), random.Random(seed), Counter(), []
    released = faults[0] == UPGRADE
    traffic = Traffic(history, chance)

    async def clients_resume():
        await _carry_on(_senders(traffic) + _workers(traffic), history)

    async with Rig(chance, clients_resume, released=released, synchronous=synchronous) as rig:
        await create_queues(rig.doors[0], history, _QUEUES)
        try:
            protocols = Native, Boto3, Azure, Worker, SessionWorker
            await asyncio.to_thread(traffic.add_protocols, protocols, rig.doors)
            if released:
                await progress(traffic.clients, history, "the start")
                pauses.append(await _do(UPGRADE, rig, traffic, history))
            # These need format level 2.
            await asyncio.to_thread(create_topic, rig.doors[0].url, history)
            await asyncio.to_thread(traffic.add_protocols, (Transacting, Sns), rig.doors)
            traffic.add_applications(rig.url)
            await progress(traffic.clients, history, "the start")
            for fault in faults[released:]:
                pauses.append(await _do(fault, rig, traffic, history))
        except FaultMissed as error:
            history.surprises.append(f"in {faults[len(pauses)]}: {error}")
        await asyncio.to_thread(traffic.stop_sending)
        await drain(rig.doors[0], rig.url, history, _QUEUES)
        await asyncio.to_thread(traffic.stop)
        for node in rig.replaced_nodes:
            read_log(node, history)
        await inspect(rig.nodes, rig.url, history)
    traffic.tally(tally)
    return check(history), tally, pauses


async def _do(fault, rig, traffic, history):
    start = time.time()
    await getattr(rig, fault)()
    await rig.settled()
    await _carry_on(traffic.clients, history)
    pauses = Pauses(
        fault,
        _longest_gap([rig.cluster.commit_times], start),
        _longest_gap([client.progress_times for client in _senders(traffic)], start),
        _longest_gap([client.progress_times for client in _workers(traffic)], start),
    )
    print(f"{time.strftime('%X')} {format_pauses(pauses)}", flush=True)
    return pauses


async def _carry_on(clients, history):
    if not await progress(clients, history, "a fault"):
        raise FaultMissed("the clients did not carry on")


def _senders(traffic):
    """Those that go through the balancer."""
    return [client for client in traffic.senders if not isinstance(client, PostgresApplication)]


def _workers(traffic):
    return [c for c in traffic.clients if isinstance(c, Worker) and c not in traffic.senders]


def _longest_gap(timelines, start):
    moments = ([start, *(t for t in times if t > start), time.time()] for times in timelines)
    return max(later - earlier for times in moments for earlier, later in pairwise(times))


def format_pauses(pauses):
    return f"{pauses.fault:<18}" + "".join(f"{seconds:>8.1f} s" for seconds in pauses[1:])
