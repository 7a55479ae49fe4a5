"""One run over real processes: traffic, a series of faults, a drain, and the verdict."""

import asyncio
import random
import threading
import time
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import astuple

import queue_runtime as qr
from queue_runtime_broker.engine.persistence.verify import verify_store
from queue_runtime_broker.store.opening import open_store
from tests.faults.checker import check
from tests.faults.history import OK, History, Rules
from tests.faults.real.applications import application_on
from tests.faults.real.clients import LOCK_SECONDS, Azure, Boto3, Native, Transacting
from tests.faults.real.publishers import SUBSCRIBED, Sns, create_topic
from tests.faults.real.rig import Rig

_PATIENCE_SECONDS = 90
_QUEUES = {"plain": {}, "unique": {"duplicate_window": 86_400}, "ordered": {"sessions": True}}
_QUEUES |= {name: {"sessions": True} for name in SUBSCRIBED}
_PROTOCOLS = Native, Transacting, Boto3, Azure, Sns


async def trial(database, faults=None, seed=0, *, mount=True):
    """The violations, and a tally. With `faults` None, each kind of fault is done once."""
    history, chance, tally = History(time.time), random.Random(seed), Counter()
    async with Rig(database, history, chance, mount=mount) as rig:
        await _create_queues(rig, history)
        await asyncio.to_thread(create_topic, rig.nodes[0].url, history)
        traffic = await asyncio.to_thread(_Traffic, rig, history, chance)
        try:
            await _progress(traffic.clients, history, "the start")
            for fault in _series(rig.faults, faults or len(rig.faults), chance):
                await fault()
                tally[fault.__name__] += 1
                natives = [client for client in traffic.clients if isinstance(client, Native)]
                if not await _progress(natives, history, fault.__name__):
                    break
            await _progress(traffic.clients, history, "the last fault")
            await asyncio.to_thread(traffic.stop_sending)
            tally["waiting after the last fault"] = await _drain(rig, history)
        finally:
            await asyncio.to_thread(traffic.stop)
        await _inspect(rig, history)
    for client in traffic.clients:
        tally.update({f"{type(client).__name__} {what}": n for what, n in client.done.items()})
    tally["sends unanswered"] = sum(send.call.outcome != OK for send in history.sends)
    return check(history), tally


def _series(kinds, count, chance):
    rounds = (chance.sample(kinds, len(kinds)) for _ in range(count))
    return [fault for shuffled in rounds for fault in shuffled][:count]


async def _create_queues(rig, history):
    async with qr.connect(rig.nodes[0].url) as client:
        for name, settings in _QUEUES.items():
            await client.create_queue(
                qr.QueueDefinition(
                    name, lock_duration=LOCK_SECONDS, max_delivery_count=None, **settings
                )
            )
            history.rules[name] = Rules(None, name == "unique", "sessions" in settings)


class _Traffic:
    """A sender and a receiver of each kind on opposite nodes, and two users of the outbox."""

    def __init__(self, rig, history, chance):
        self.clients, self._threads = [], {True: [], False: []}
        self._ended = {True: threading.Event(), False: threading.Event()}
        for index, protocol in enumerate(_PROTOCOLS):
            for sending in (True, False):
                door = rig.doors[(index + sending) % 2]
                self._add(protocol(door, history, random.Random(chance.random())), sending)
        for _ in range(2):
            self._add(application_on(rig.url, history, random.Random(chance.random())), True)
        for thread in (*self._threads[True], *self._threads[False]):
            thread.start()

    def _add(self, client, sending):
        self.clients.append(client)
        thread = threading.Thread(target=self._run, args=(client, sending), daemon=True)
        self._threads[sending].append(thread)

    def _run(self, client, sending):
        while not self._ended[sending].wait(0.15 if sending else 0.03):
            client.step(sending=sending)
        client.close()

    def _end(self, sending):
        self._ended[sending].set()
        for thread in self._threads[sending]:
            thread.join(_PATIENCE_SECONDS)

    def stop_sending(self):
        for client in self.clients:
            client.careless = False
        self._end(True)

    def stop(self):
        self.stop_sending()
        self._end(False)


async def _progress(clients, history, since):
    """Wait until each of the clients has sent or received again."""
    before = {client: client.done.total() for client in clients}
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while stuck := [type(c).__name__ for c in clients if c.done.total() == before[c]]:
        if time.monotonic() > deadline:
            history.surprises.append(f"{stuck} got nothing done after {since}")
            return False
        await asyncio.sleep(0.05)
    return True


async def _drain(rig, history):
    """Wait for as long as the backlog shrinks, and return how large it was.

    The outbox's senders go on while nodes are down, so a longer run leaves a larger backlog.
    """
    sizes = []
    async with qr.connect(rig.nodes[0].url) as client, _opened(rig.url) as store:
        while True:
            unsent = await store.count_outbox()
            counts = {name: await client.queue(name).stats() for name in _QUEUES}
            history.leftovers = {name: c for name, c in counts.items() if any(astuple(c)[:5])}
            if unsent:
                history.leftovers["the outbox"] = unsent
            size = sum(sum(astuple(c)[:5]) for c in counts.values())
            size += sum(each.waiting for each in unsent.values())
            if not sizes or size < sizes[-1]:
                sizes.append(size)
                deadline = time.monotonic() + _PATIENCE_SECONDS
            if not history.leftovers or time.monotonic() > deadline:
                return sizes[0]
            await asyncio.sleep(0.2)


async def _inspect(rig, history):
    for node in rig.nodes:
        if status := await asyncio.to_thread(node.stop):
            history.surprises.append(f"a node ended with status {status}")
        rig.read_log(node)
    async with _opened(rig.url) as store:
        async for report in verify_store(store):
            history.surprises += [f"verify: {report.queue}: {fault}" for fault in report.faults]


@asynccontextmanager
async def _opened(url):
    store = await open_store(url)
    try:
        yield store
    finally:
        await store.close()
