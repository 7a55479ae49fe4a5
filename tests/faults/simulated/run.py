"""One run: queues and clients drawn from a seed, faults, calm, a drain, and an inspection."""

import asyncio
from dataclasses import astuple
from functools import partial

from msgspec.structs import replace

from queue_runtime._model.arguments import Source
from queue_runtime._model.messages import Message
from queue_runtime.errors import QueueExists, QueueNotFound
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.persistence.verify import verify_store
from queue_runtime_broker.store.memory import MemoryStore
from tests.faults.history import Rules
from tests.faults.simulated import streams
from tests.faults.simulated.applications import Application
from tests.faults.simulated.clients import LOCK_SECONDS, Client
from tests.faults.simulated.cluster import Cluster
from tests.faults.simulated.customers import Customers
from tests.faults.simulated.front_ends import FrontEndClient
from tests.faults.simulated.owners import RoutingCluster
from tests.faults.simulated.topics import TOPIC, Topic

_QUIET_SECONDS = 15
"""Longer than a lock and a schedule, plus the furthest that a clock can have been out."""
_DELETING_LOCK_SECONDS = 60
"""How long messages stay locked if a node dies in the middle of a receive-and-delete."""
_PAST_ALL_HISTORY_SECONDS = 8 * 86_400

_queue = partial(Settings, lock_ms=LOCK_SECONDS * 1000, max_delivery_count=3)
_HOUR = 3_600_000
LAYOUTS = [
    {"plain": _queue()},
    {"unique": _queue(duplicate_window_ms=_HOUR)},
    {"ordered": _queue(sessions=True, max_delivery_count=None)},
    {"ordered": _queue(sessions=True, max_delivery_count=None, duplicate_window_ms=_HOUR)},
    {"grouped": _queue(sessions=True)},
    {"inlet": _queue(forward_to="outlet"), "outlet": _queue()},
    {"source": _queue(forward_dead_letters_to="morgue"), "morgue": _queue()},
    {
        "source": _queue(forward_dead_letters_to="morgue", dead_letter_on_receive=True),
        "morgue": _queue(),
    },
    {"grouped": _queue(sessions=True, dead_letter_on_receive=True)},
]
_HALTING = [
    {"halting": _queue(sessions=True, halt_sessions=True, max_delivery_count=2, **more)}
    for more in ({}, {"dead_letter_on_receive": True})
]
_FED_BY = {"outlet": "inlet", "morgue": "source"}
_UNTIMED = ("ordered", "grouped", "inlet", "halting")


class Run:
    storm_seconds = 4

    def __init__(self, weather, history, seed):
        self._weather = weather
        self._history = history
        self._queues = {}
        self._topic = None
        self._transacting = self._halting = self._erasing = self._deleting = False
        self._draw(seed)
        self._targets = {
            name: {"sessions": settings.sessions, "timed": name not in _UNTIMED}
            for name, settings in self._queues.items()
            if name not in _FED_BY
        }
        """The queues that clients send to, and what their messages may have."""
        if self._topic:
            self._targets[TOPIC] = self._topic.traits
        self._clients = []

    def _draw(self, seed):
        """Chooses the queues, and the features that clients use."""
        weather = self._weather
        self._transacting = weather.random() < 0.4
        self._using_outbox = weather.random() < 0.4
        self._topic = Topic(weather, self._history, _queue()) if weather.random() < 0.25 else None
        layouts = 2 if self._transacting else weather.choice((1, 1, 2))
        for layout in weather.sample(LAYOUTS, int(self._transacting) if self._topic else layouts):
            self._queues |= layout
        self._halting, self._erasing = seed % 8 == 6, seed % 8 == 7
        self._streaming = seed % 5 == 1
        self._routing = seed % 3 == 0
        if self._halting:
            self._queues = dict(weather.choice(_HALTING))
        self._like_sqs = weather.random() < 0.5
        # Most runs go without, since an unanswered receive-and-delete can hide a lost message.
        self._deleting = weather.random() < 0.3

    async def main(self):
        needs_level_2 = self._topic or self._halting or self._erasing
        self.cluster = self._make_cluster(lowest_level=2 if needs_level_2 else 1)
        self._customers = Customers(self._weather, self._history, self.cluster, _queue())
        if self._erasing:
            await self.cluster.call(self._customers.create)
        for name, settings in self._queues.items():
            await self.cluster.call(lambda p, n=name, s=settings: p.engine.create_queue(n, s))
            self._history.rules[name] = Rules(
                settings.max_delivery_count,
                bool(settings.duplicate_window_ms),
                name == "ordered",
                _FED_BY.get(name),
                halts=bool(settings.halt_sessions),
            )
        if self._topic:
            await self.cluster.call(self._topic.create)
            self._queues |= self._topic.queues
        storm = asyncio.create_task(self.cluster.disturb(self.storm_seconds))
        await asyncio.sleep(0)
        await self._work()
        await storm
        if self._deleting:
            await asyncio.sleep(_DELETING_LOCK_SECONDS)
        if self._topic:
            await self.cluster.call(self._topic.prepare_to_drain)
            self._queues |= self._topic.queues
        await self._drain()
        if self._erasing:
            await self._customers.erase_everyone()
        await self._inspect()

    def _make_cluster(self, lowest_level):
        return (RoutingCluster if self._routing else Cluster)(self._weather, lowest_level)

    def _start(self, step, going, pause):
        name = f"client{len(self._clients)}"
        client = Application(name, self.cluster, self._history, self._targets, self._transacting)
        self._clients.append(asyncio.create_task(client.repeat(step, going, pause)))

    def _consumers(self, name, wait):
        """For the queue's messages and for its dead letters; None for what is forwarded."""
        settings = self._queues[name]
        live = partial(Client.consume, source=Source(name), wait=wait)
        if settings.sessions:
            live = partial(Client.consume_session, queue=name, wait=wait)
        dead = partial(Client.consume, source=Source(name, dead_letters=True), wait=wait)
        return (
            None if settings.forward_to else live,
            None if settings.forward_dead_letters_to else dead,
        )

    def _front_end_consumers(self, name, wait):
        settings, source = self._queues[name], Source(name)
        if self._like_sqs:
            visible = FrontEndClient.consume_visible
            yield from [partial(visible, source=source, wait=wait, grouped=settings.sessions)] * 2
        if self._deleting:
            if not settings.forward_dead_letters_to and self._weather.random() < 0.2:
                source = Source(name, dead_letters=True)
            if settings.sessions and not source.dead_letters:
                yield partial(FrontEndClient.delete_from_session, queue=name, wait=wait)
            else:
                yield partial(FrontEndClient.receive_and_delete, source=source, wait=wait)

    async def _work(self):
        weather, end = self._weather, self._history.now() + self.storm_seconds
        start = partial(self._start, going=lambda: self._history.now() < end)
        for name, traits in self._targets.items():
            send = partial(Client.send, queue=name, **traits)
            if name == "ordered":
                start(partial(FrontEndClient.send_pipelined, queue=name), pause=2)
            start(send, pause=2 if self._transacting or self._using_outbox else 1)
            if not (self._transacting or self._using_outbox):
                start(send, pause=weather.choice((0.5, 2)))
        if self._topic:
            for pause in (0.5, 2):
                start(self._topic.change, pause=pause)
        if self._erasing:
            for step in (self._customers.send, self._customers.consume, self._customers.erase):
                start(step, pause=0.8)
        for name in self._queues:
            wait = weather.choice((0, 1, 3))
            live, dead = self._consumers(name, wait)
            if live and self._streaming:
                live = partial(streams.consume, queue=name, sessions=self._queues[name].sessions)
            if live:
                steps = list(self._front_end_consumers(name, wait))
                steps += [live] * (weather.choice((2, 3)) - len(steps))
                if self._topic and name in self._topic.queues:
                    # Other runs have consumers compete. One each keeps this run as short as those.
                    steps = [weather.choice(steps)]
                for step in steps:
                    start(step, pause=0.6)
            if live and dead and weather.random() < 0.5:
                start(dead, pause=3)
            if live and weather.random() < 0.4:
                start(partial(Client.redrive, queue=name), pause=3)
        for _ in range(2):
            if self._transacting:
                start(Application.send_in_transaction, pause=2)
            if self._using_outbox:
                start(Application.send_through_outbox, pause=1.5)
        if weather.random() < 0.5:
            start(self._administer, pause=1)
        await asyncio.gather(*self._clients)

    async def _administer(self, client):
        """Changes that must disturb no message, and the life of a queue that holds none of ours."""
        name, size = self._weather.choice(list(self._queues)), self._weather.randrange(10**3, 10**6)
        work = self._weather.choice(
            [
                lambda p: p.engine.update_queue(name, partial(replace, max_message_bytes=size)),
                lambda p: p.engine.maintain(),
                lambda p: p.peek(Source(name), 10, 0),
                lambda p: p.engine.create_queue("scratch", _queue()),
                lambda p: p.send("scratch", [Message("x", message_id="x")], None),
                lambda p: p.receive(Source("scratch"), 1, 1, None),
                lambda p: p.delete_queue("scratch"),
            ]
        )
        call, expected = self._history.begin(), (QueueExists, QueueNotFound)
        await client.call(call, lambda provider, _: work(provider), expected=expected)

    async def _drain(self):
        """Only endless long polls, so that a lost wake-up, timer or forwarding leaves messages.

        Where there is no server, a long poll would keep a process alive, so those runs ask anew.
        """
        wait, pause = (3_600, 0.01) if self.cluster.servers else (0, _QUIET_SECONDS / 2)
        for name, settings in self._queues.items():
            if not settings.forward_to:
                for step in filter(None, self._consumers(name, wait)):
                    self._start(step, lambda: True, pause)
            elif not self.cluster.servers:
                # Without a server, only a process that uses a queue forwards from it.
                self._start(partial(self._count, queue=name), lambda: True, pause)
        await self._wait_until_drained()
        for client in self._clients:
            client.cancel()

    async def _wait_until_drained(self):
        deliveries = None
        for _ in range(40):
            if deliveries == len(self._history.deliveries):
                break
            deliveries = len(self._history.deliveries)
            await asyncio.sleep(_QUIET_SECONDS)

    async def _count(self, client, queue):
        await client.call(self._history.begin(), lambda provider, _: provider.stats(queue))

    async def _inspect_housekeeping(self):
        """Processes that each make one unrelated call must, in time, remove every body."""
        cluster = self.cluster
        for _ in range(2):
            await asyncio.sleep(_PAST_ALL_HISTORY_SECONDS)
            await cluster.call(lambda provider: provider.list_queues())
            await cluster.close()
        # The queue `scratch` is not drained, and the state of a session stays until it is cleared.
        scratch = cluster.database.catalog.get("scratch")
        for stream, stored in cluster.database.streams.items():
            kept = sum(number > 0 for number in stored.bodies)
            if kept and not (scratch and scratch.stream == stream):
                self._history.unpruned.append(f"stream {stream} keeps {kept} bodies")
        self._history.unpruned += [f"stream {s} is not erased" for s in cluster.database.unerased]

    async def _leftovers(self):
        cluster, left = self.cluster, {}
        for name in self._queues | self._targets:
            stats = await cluster.call(lambda provider, name=name: provider.stats(name))
            if any(astuple(stats)[:5]):
                left[name] = stats
        if unsent := cluster.database.outbox.count():
            left["the outbox"] = unsent
        return left

    async def _inspect(self):
        history, cluster = self._history, self.cluster
        if self._topic:
            await cluster.call(self._topic.delete_unread)
        history.leftovers = await self._leftovers()
        had_servers = bool(cluster.servers)
        await cluster.close()
        if not (had_servers or history.leftovers):
            await self._inspect_housekeeping()
        history.surprises += cluster.misbehaviour()
        async for report in verify_store(MemoryStore(cluster.clocks[0], cluster.database)):
            history.surprises += [f"verify: {report.queue}: {fault}" for fault in report.faults]
