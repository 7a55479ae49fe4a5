"""The clients of a run over real processes, and the checks at its end. Any rig can use these."""

import asyncio
import random
import threading
import time
from contextlib import asynccontextmanager
from dataclasses import astuple
from itertools import groupby

import queue_runtime as qr
from queue_runtime_broker.engine.persistence.verify import verify_store
from queue_runtime_broker.store.opening import open_store
from tests.faults.history import OK, Rules
from tests.faults.real.applications import application_on
from tests.faults.real.clients import LOCK_SECONDS, native_url
from tests.faults.real.publishers import SUBSCRIBED

QUEUES = {"plain": {}, "unique": {"duplicate_window": 86_400}, "ordered": {"sessions": True}}
QUEUES |= {name: {"sessions": True} for name in SUBSCRIBED}
_PATIENCE_SECONDS = 90


def series(kinds, count, chance):
    rounds = (chance.sample(kinds, len(kinds)) for _ in range(count))
    return [fault for shuffled in rounds for fault in shuffled][:count]


async def create_queues(door, history, queues):
    async with qr.connect(native_url(door)) as client:
        for name, settings in queues.items():
            await client.create_queue(
                qr.QueueDefinition(
                    name, lock_duration=LOCK_SECONDS, max_delivery_count=None, **settings
                )
            )
            history.rules[name] = Rules(None, name == "unique", "sessions" in settings)


class Traffic:
    """Clients on threads of their own. The methods that add and stop them block."""

    def __init__(self, history, chance):
        self._history, self._chance = history, chance
        self.clients, self.senders = [], []
        self._threads = {True: [], False: []}
        self._ended = {True: threading.Event(), False: threading.Event()}

    def add_protocols(self, protocols, doors):
        """A sender and a receiver of each, at opposite doors."""
        for index, protocol in enumerate(protocols):
            for sending in (True, False):
                self._add(protocol, doors[(index + sending) % 2], sending)

    def add_applications(self, database_url):
        """Two users of the outbox."""
        for _ in range(2):
            self._add(application_on, database_url, True)

    def _add(self, kind, target, sending):
        client = kind(target, self._history, random.Random(self._chance.random()))
        self.clients.append(client)
        if sending:
            self.senders.append(client)
        thread = threading.Thread(target=self._run, args=(client, sending), daemon=True)
        self._threads[sending].append(thread)
        thread.start()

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

    def tally(self, counter):
        for client in self.clients:
            counter.update({f"{type(client).__name__} {k}": n for k, n in client.done.items()})
        counter["sends unanswered"] = sum(send.call.outcome != OK for send in self._history.sends)


async def progress(clients, history, since):
    """Wait until each of the clients has sent or received again."""
    before = {client: client.done.total() for client in clients}
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while stuck := [type(c).__name__ for c in clients if c.done.total() == before[c]]:
        if time.monotonic() > deadline:
            history.surprises.append(f"{stuck} got nothing done after {since}")
            return False
        await asyncio.sleep(0.05)
    return True


async def drain(door, database_url, history, queues):
    """Wait for as long as the backlog shrinks, and return how large it was.

    The outbox's senders go on while nodes are down, so a longer run leaves a larger backlog.
    """
    sizes = []
    async with qr.connect(native_url(door)) as client, _opened(database_url) as store:
        while True:
            unsent = await store.count_outbox()
            counts = {name: await client.queue(name).stats() for name in queues}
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


def read_log(node, history):
    if "Traceback" in (log := node.output):
        start = max(0, log.index("Traceback") - 200)
        history.surprises.append(f"a node logged: {log[start : start + 4_000]}")


async def inspect(nodes, database_url, history):
    for node in nodes:
        if status := await asyncio.to_thread(node.stop):
            history.surprises.append(f"a node ended with status {status}")
        read_log(node, history)
    async with _opened(database_url) as store:
        async for report in verify_store(store):
            history.surprises += [f"verify: {report.queue}: {fault}" for fault in report.faults]


def print_results(name, violations, tally):
    for what, count in sorted(tally.items()):
        print(f"{count:>10,}  {what}", flush=True)
    for rule, found in groupby(violations, lambda violation: violation.rule):
        details = [violation.detail for violation in found]
        print(f"{name}: {rule}, {len(details):,} times:", *details[:10], sep="\n  ", flush=True)


@asynccontextmanager
async def _opened(url):
    store = await open_store(url)
    try:
        yield store
    finally:
        await store.close()
