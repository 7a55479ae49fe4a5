"""The engine: the one object that front ends and the embedded provider call."""

import asyncio
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from queue_runtime._model.clock import Clock, SystemClock
from queue_runtime._model.definitions import checked_destination
from queue_runtime.errors import InvalidArgument, QueueError
from queue_runtime_broker.core.commands import Summary, Transaction
from queue_runtime_broker.core.decisions.administration import summarize
from queue_runtime_broker.core.decisions.transactions import check_limits
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.background.attempts import retry_until_done
from queue_runtime_broker.engine.background.auto_forwarding import AutoForwarding
from queue_runtime_broker.engine.background.due_publishes import DuePublishes
from queue_runtime_broker.engine.background.eviction import Eviction
from queue_runtime_broker.engine.background.follower import Follower
from queue_runtime_broker.engine.background.forwarding import Forwarder, Route
from queue_runtime_broker.engine.background.history_limits import HistoryLimits, Limits
from queue_runtime_broker.engine.background.housekeeping import Housekeeping
from queue_runtime_broker.engine.background.indexer import Indexer
from queue_runtime_broker.engine.background.outbox import OutboxDrainer
from queue_runtime_broker.engine.background.retention import Retention
from queue_runtime_broker.engine.catalog import Catalog, Change, QueueInfo, info_of
from queue_runtime_broker.engine.commit.admission import Admission, closed
from queue_runtime_broker.engine.commit.committer import Committers
from queue_runtime_broker.engine.commit.link_scheduler import LinkScheduler
from queue_runtime_broker.engine.commit.loading import no_such_queue
from queue_runtime_broker.engine.commit.scheduler import Scheduler
from queue_runtime_broker.engine.commit.stream import Stream
from queue_runtime_broker.engine.commit.wall_time import summary_in_wall_time
from queue_runtime_broker.engine.directory import Directory
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.engine.observer import Observer
from queue_runtime_broker.engine.options import EngineOptions
from queue_runtime_broker.engine.persistence.replica import Replica
from queue_runtime_broker.engine.quota import Quota
from queue_runtime_broker.engine.refused_rows import RefusedRows
from queue_runtime_broker.engine.runtime import Runtime
from queue_runtime_broker.engine.stored_messages import StoredMessages
from queue_runtime_broker.engine.topics.administration import Topics
from queue_runtime_broker.engine.topics.handles import SubscriptionHandle, TopicHandle
from queue_runtime_broker.engine.topics.publisher import Publisher
from queue_runtime_broker.engine.turns import in_turns
from queue_runtime_broker.store.protocol import Head, Store

__all__ = ["Engine", "EngineOptions", "Head", "QueueInfo"]

_CLOSE_SECONDS = 10


class Engine:
    """Make it on the event loop that will use it. `actor` names a caller in the log, as
    `protocol:key name`. `clock` must be the one that the store was opened with."""

    def __init__(
        self,
        store: Store,
        options: EngineOptions | None = None,
        clock: Clock | None = None,
        random: Callable[[int], bytes] = os.urandom,
    ) -> None:
        self.store = store
        self.options = options or EngineOptions()
        self.now = store.now
        """The wall clock, which commands and replies go by. Measure durations by `log_clock`."""
        self._runtime = runtime = Runtime(store, self.options, clock or SystemClock(), random)
        self.log_clock = runtime.log_clock
        self.disk = runtime.disk
        self.signer = runtime.signer
        scheduler = Scheduler(runtime, self._on_committed)
        self._links = LinkScheduler(runtime, scheduler)
        Committers(runtime, scheduler, self._links).start()
        self._admission = Admission(runtime, scheduler, self._links)
        self.buffered_bytes = self._admission.buffered_bytes
        """What front ends hold for open transactions. It counts against `max_pending_bytes`."""
        self._catalog = Catalog(runtime, scheduler)
        self.history_limits = HistoryLimits(runtime)
        self._retention = Retention(runtime, self.history_limits)
        self._indexer = Indexer(runtime)
        self.topics = Topics(runtime, self._admission, self._catalog, self._erase)
        self.publisher = Publisher(runtime, scheduler, self._admission)
        self.forwarder = Forwarder(runtime, scheduler, self.publisher)
        auto_forwarding = AutoForwarding(runtime, self.forwarder, self.queue)
        self._due_publishes = DuePublishes(runtime, self.forwarder, self.publisher, self.queue)
        self.forwarder.add_route(auto_forwarding)
        self.forwarder.add_route(self._due_publishes)
        routes: list[Route] = [auto_forwarding, self._due_publishes]
        self._forwarding_under_way = partial(self.forwarder.under_way, routes)
        self._follower = Follower(runtime, scheduler, self.forwarder.watched)
        self._eviction = Eviction(runtime, self._retention, self.forwarder.watched)
        self._housekeeping = Housekeeping(
            runtime,
            scheduler,
            self.topics,
            self.history_limits,
            self._retention,
            self._forwarding_under_way,
        )
        self._outbox = OutboxDrainer(runtime, self._admission, self.queue)
        self.refused_rows = RefusedRows(store)
        self.directory = Directory(runtime, self._catalog, self.is_loaded)

    async def start(self) -> None:
        self._runtime.spawn(self.log_clock.keep_watch())
        self._follower.start()
        self._eviction.start()
        self.forwarder.start()
        await self._housekeeping.start()
        await self._outbox.start()

    async def ping(self) -> None:
        """Raise unless the database answers and the engine itself is working."""
        await self.store.ping()
        self._runtime.failures.check()

    def _on_committed(self, stream: Stream) -> None:
        assert stream.replica is not None
        if self._runtime.owns(stream.name):
            self._retention.consider(stream.replica)
        self._indexer.consider(stream.replica)
        self.forwarder.consider(stream)

    def queue(self, name: str, actor: str = "", reply_quota: Quota | None = None) -> QueueHandle:
        """The queue, topic or subscription's queue of exactly that name. Does no I/O.

        While `reply_quota` is over its limit, the handle refuses calls with large replies.
        """
        if name not in self._runtime.streams:
            self._check_could_exist(name)
        parts = self._runtime, self._admission, self._forwarding_under_way, name, actor, reply_quota
        if names.is_topic(name):
            return TopicHandle(self.publisher, self._due_publishes.catch_up, *parts)
        if "/subscriptions/" in name:
            return SubscriptionHandle(self._due_publishes.catch_up, *parts)
        return QueueHandle(*parts)

    def _check_could_exist(self, name: str) -> None:
        try:
            checked_destination(name)
        except InvalidArgument:
            raise no_such_queue(name[:300]) from None

    def observe(self, observer: Observer) -> None:
        self._runtime.observer = observer

    def is_loaded(self, name: str) -> bool:
        stream = self._runtime.streams.get(name)
        return stream is not None and stream.replica is not None

    async def find_queue(self, name: str) -> QueueInfo | None:
        """Read the catalog, which is always current. This loads no queue."""
        try:
            checked_destination(name)
        except InvalidArgument:
            return None
        row = await self.store.find_queue(name)
        return None if row is None else info_of(row)

    async def list_queues(self) -> list[QueueInfo]:
        """Those that are neither topics nor subscriptions."""
        entities = await self.list_entities()
        return [info for info in entities if not (info.settings.is_topic or info.settings.topic)]

    async def list_entities(self) -> list[QueueInfo]:
        """Queues, topics and subscriptions' own queues, by name."""
        return [info_of(row) async for row in in_turns(await self.store.list_queues())]

    async def stream_ids(self) -> dict[str, int]:
        """Every queue's stream id, by name. Unlike `list_queues`, this decodes no settings."""
        return {row.name: row.stream for row in await self.store.list_queues()}

    async def heads(self, stream_ids: Sequence[int]) -> dict[int, Head]:
        """The last log row of each stream, which shows whether a queue has changed."""
        return await self.store.heads(stream_ids)

    def stored_messages(self, stream_id: int) -> StoredMessages:
        return StoredMessages(self.store, stream_id)

    def loaded_names(self) -> Iterator[str]:
        return (name for name, stream in self._runtime.streams.items() if stream.replica)

    def loaded_summaries(self, only: Iterable[str] | None = None) -> dict[str, Summary]:
        """Summarize the queues in memory. This does no I/O, so it may be off by a commit."""
        streams = self._runtime.streams
        return {
            name: self._summary_of(stream.replica)
            for name in (streams if only is None else only)
            if (stream := streams.get(name)) is not None and stream.replica is not None
        }

    def _summary_of(self, replica: Replica) -> Summary:
        summary = summarize(replica.state, self.log_clock.now(replica.stream_id))
        return summary_in_wall_time(summary, self.log_clock.skew(replica.stream_id))

    async def create_queue(
        self, name: str, settings: Settings, actor: str = "", *, share_name: bool = False
    ) -> QueueInfo:
        """Raises `QueueExists` if the name reaches a queue already, in any protocol, or a topic.

        Only AWS lets a queue `share_name` with a topic.
        """
        return await self._catalog.create(name, settings, actor, share_name=share_name)

    async def update_queue(self, name: str, change: Change, actor: str = "") -> QueueInfo:
        """Read, change and write the settings under the queue's lock, so no update is lost."""
        self._check_could_exist(name)
        return await self._catalog.update(name, change, actor)

    async def delete_queue(self, name: str, actor: str = "") -> None:
        """Delete a queue, a subscription by its queue's name, or a topic and its subscriptions."""
        if (info := await self.find_queue(name)) is None:
            raise no_such_queue(name[:300])
        await self.directory.protect_namesakes(name, actor)
        await self.topics.delete_entity(info, actor)

    def _erase(self, stream_id: int) -> None:
        """Begin at once. `qrt_deleted` lists the stream until some process has finished."""
        self._runtime.spawn(retry_until_done(partial(self.store.erase, stream_id)))

    async def transact(self, transaction: Transaction, actor: str = "") -> list[Any]:
        """Commit steps on any queues, all or nothing, and return each step's reply.

        A refusal names the queue of the step that was refused.
        """
        check_limits(transaction)
        await self.store.require_level(transaction.format_level, "transactions")
        runtime = self._runtime
        with ExitStack() as observed:
            for queue, command in transaction.steps:
                if queue not in runtime.streams:
                    self._check_could_exist(queue)
                observed.enter_context(runtime.observer.call(actor, queue, command))
            for queue, _ in transaction.steps:
                if names.is_topic(queue):
                    await self._due_publishes.catch_up(queue)
            return await self.publisher.run_linked(transaction, actor)

    async def maintain(self, limits: Limits | None = None) -> dict[str, QueueError]:
        """`qrt db prune`: do all housekeeping now, and return the queues at which it failed.

        `limits` replace the stored history limits for this run only.
        """
        return await self._housekeeping.run(limits)

    def end_waits(self) -> None:
        """Let every long poll return what there is."""
        for stream in list(self._runtime.streams.values()):
            for call in [*stream.pending, *stream.waiters]:
                self._admission.stop_waiting(stream.name, call)

    async def close(self) -> None:
        """Finish the calls under way, leave snapshots that make the next start fast, and close
        the store."""
        runtime = self._runtime
        if runtime.closing:
            return
        self.end_waits()
        try:
            await self._housekeeping.before_closing()
            self.end_waits()
            runtime.closing = True
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await self._finish_work()
        finally:
            runtime.closing = True
            await runtime.cancel_tasks()
            for stream in runtime.streams.values():
                stream.close(closed())
            self._links.close(closed())
            await self.store.close()

    async def _finish_work(self) -> None:
        streams = self._runtime.streams
        await asyncio.sleep(0)
        while self._links.scheduled or any(stream.owned for stream in streams.values()):
            await asyncio.sleep(0.002)
        with suppress(QueueError):
            await self.log_clock.save()
        for stream in list(streams.values()):
            if (replica := stream.replica) is None:
                continue
            if writing := self._retention.under_way(replica.stream_id):
                await asyncio.wait([writing])
            if not stream.owned and self._retention.wants_snapshot(replica, quiet=True):
                await asyncio.wait([self._retention.snapshot(replica)])
        await self._indexer.finish()
