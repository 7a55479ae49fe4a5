"""Work that belongs to the database, and that any of its processes does when it falls due:
erasing deleted queues, pruning, deleting idle queues, and resuming forwarding.

A node that shares the queues with others does this for those that it owns, on its own schedule.
"""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from msgspec import Struct

from queue_runtime.errors import QueueError, QueueNotFound
from queue_runtime_broker.core.decide import TOUCHES_PER_IDLE_PERIOD
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.background.attempts import attempt, every, retry_until_done
from queue_runtime_broker.engine.background.history_limits import HistoryLimits, Limits
from queue_runtime_broker.engine.background.retention import BASES_PER_HISTORY, Retention
from queue_runtime_broker.engine.catalog import QueueInfo, info_of
from queue_runtime_broker.engine.commit.scheduler import Scheduler
from queue_runtime_broker.engine.persistence.shared_records import SharedRecord
from queue_runtime_broker.engine.runtime import Runtime
from queue_runtime_broker.engine.topics.administration import Topics

logger = logging.getLogger("queue_runtime.broker")

NO_HISTORY = Limits(0, 0)

_CHECK_SECONDS = 30
_LONGEST_PRUNING_INTERVAL_MS = 3_600_000
_CLOSING_SECONDS = 1
"""A closing client starts on no further queue after this long."""
_LONGEST_CLOSING_SECONDS = 10
"""After this long it also cancels the work that it has begun."""
_PRESSURE_AGES_MS = (6 * 3_600_000, 3_600_000, 600_000)
_PRESSURE_PAUSE = 4
"""Making room takes snapshots, so it then pauses this many times as long as it worked."""

_Visit = Callable[[QueueInfo], Awaitable[None]]


class _Progress(Struct, frozen=True, tag="housekeeping", omit_defaults=True):
    started_at: int = 0
    """When a process last began to go through the queues."""
    stopped_after: str | None = None
    """The last queue that it started on, if it left others for the next process."""


_PRUNING = SharedRecord(11, _Progress)
_FORWARDING_AND_EXPIRY = SharedRecord(12, _Progress)


class Housekeeping:
    def __init__(
        self,
        runtime: Runtime,
        scheduler: Scheduler,
        topics: Topics,
        limits: HistoryLimits,
        retention: Retention,
        forwarding_under_way: Callable[[str], Awaitable[object] | None],
    ) -> None:
        self._runtime = runtime
        self._disk = runtime.disk
        self._store = runtime.store
        self._topics = topics
        self._limits = limits
        self._retention = retention
        self._forwarding_under_way = forwarding_under_way
        self._scheduler = scheduler
        self._started = False
        self._busy = asyncio.Lock()
        self._stop_at = math.inf
        self._unfinished: dict[SharedRecord[_Progress], str] = {}
        self._share_due_at: dict[SharedRecord[_Progress], float] = {}

    async def start(self) -> None:
        runtime = self._runtime
        self._started = True
        await attempt(self._disk.measure)
        if not await attempt(self._limits.read):
            runtime.spawn(retry_until_done(self._limits.read))
        runtime.spawn(self._run_periodically())
        if self._disk.space is not None:
            runtime.spawn(every(runtime.options.poll_seconds, self._watch_disk))

    async def _run_periodically(self) -> None:
        await asyncio.sleep(self._runtime.options.poll_seconds)
        while not self._runtime.closing:
            await attempt(self._do_what_is_due)
            await asyncio.sleep(min(self._pruning_interval() / 1000, _CHECK_SECONDS))

    def _pruning_interval(self) -> int:
        interval = self._limits.latest.max_age_ms // BASES_PER_HISTORY
        return max(1000, min(interval, _LONGEST_PRUNING_INTERVAL_MS))

    async def before_closing(self) -> None:
        """A client may live too briefly for its timers to fire, so it does its share now."""
        runtime = self._runtime
        if runtime.options.server or not self._started:
            return
        self._started = False
        self._stop_at = runtime.loop.time() + _CLOSING_SECONDS
        work = runtime.spawn(self._work_before_closing())
        await asyncio.wait([work], timeout=_LONGEST_CLOSING_SECONDS)
        work.cancel()
        if self._unfinished:
            with suppress(TimeoutError):
                await asyncio.wait_for(attempt(self._save_unfinished), _CLOSING_SECONDS)

    async def _work_before_closing(self) -> None:
        try:
            # A database that does not answer must not hold up the exit.
            await asyncio.wait_for(self._store.ping(), _CLOSING_SECONDS)
        except (QueueError, TimeoutError):
            return
        for name in list(self._runtime.streams):
            await self._wait_for_forwarding(name)
        await attempt(self._do_what_is_due)
        await attempt(self._make_room)

    async def run(self, limits: Limits | None = None) -> dict[str, QueueError]:
        """Do all of it now, whether due or not. Returns why any queue had to be passed over."""
        failures = {}
        async with self._busy:
            await self._erase_deleted()
            for queue in await self._queues():
                try:
                    with suppress(QueueNotFound):
                        await self._forward_or_expire(queue)
                        await self._prune(queue, limits)
                except QueueError as error:
                    failures[queue.name] = error
            await self._erase_deleted()
        await self._make_room()
        return failures

    # Sharing the work between processes

    async def _do_what_is_due(self) -> None:
        async with self._busy:
            await attempt(self._erase_deleted)
            await self._limits.read()
            queues = [queue for queue in await self._queues() if self._runtime.owns(queue.name)]
            unattended = [
                queue for queue in queues if _moves_messages(queue) or _deletes_itself(queue)
            ]
            await self._visit_queues(
                _FORWARDING_AND_EXPIRY, _CHECK_SECONDS * 1000, unattended, self._forward_or_expire
            )
            await self._visit_queues(_PRUNING, self._pruning_interval(), queues, self._prune)

    async def _visit_queues(
        self, record: SharedRecord[_Progress], interval: int, queues: list[QueueInfo], visit: _Visit
    ) -> None:
        if not queues or (after := await self._claim(record, interval)) is None:
            return
        left = [queue for queue in queues if queue.name > after]
        for count, queue in enumerate(left):
            if count and self._out_of_time():
                return
            # Noted first, so that a queue too large for a short process holds up no other.
            self._unfinished[record] = queue.name
            await attempt(partial(visit, queue))
        self._unfinished.pop(record, None)

    async def _claim(self, record: SharedRecord[_Progress], interval: int) -> str | None:
        """The name to go on after, or None if the work is not due or another process has it."""
        if self._runtime.share is not None:
            return await self._claim_share(record, interval)
        after: str | None = None

        def claim(progress: _Progress | None) -> _Progress | None:
            nonlocal after
            now, progress = self._runtime.now(), progress or _Progress()
            # A time in the future is left from a wrong clock.
            due = progress.stopped_after is not None or abs(now - progress.started_at) >= interval
            after = (progress.stopped_after or "") if due else None
            return _Progress(now) if due else None

        await record.update(self._store, claim, self._runtime.random)
        return after

    async def _claim_share(self, record: SharedRecord[_Progress], interval: int) -> str | None:
        """The record is still written, so that processes that own nothing leave the work alone."""
        now = self._runtime.loop.time()
        if now < self._share_due_at.get(record, now):
            return None
        await self._save_progress(record, _Progress(self._runtime.now()))
        self._share_due_at[record] = now + interval / 1000
        return ""

    async def _save_unfinished(self) -> None:
        for record, name in list(self._unfinished.items()):
            await self._save_progress(record, _Progress(self._runtime.now(), name))

    async def _save_progress(self, record: SharedRecord[_Progress], progress: _Progress) -> None:
        await record.update(self._store, lambda _: progress, self._runtime.random)

    def _out_of_time(self) -> bool:
        return self._runtime.loop.time() >= self._stop_at

    async def _queues(self) -> list[QueueInfo]:
        return [info_of(row) for row in await self._store.list_queues()]

    # Deleted queues

    async def _erase_deleted(self) -> None:
        for stream in await self._store.unerased_streams():
            await self._store.erase(stream)

    # Queues that nobody may be using

    async def _forward_or_expire(self, queue: QueueInfo) -> None:
        if _moves_messages(queue):
            await self._scheduler.load(queue.name)
            await self._wait_for_forwarding(queue.name)
        if _deletes_itself(queue):
            await self._delete_if_idle(queue)

    async def _wait_for_forwarding(self, name: str) -> None:
        """A server forwards in the background. A client waits, as it may be about to close."""
        while not self._runtime.options.server and (forwarding := self._forwarding_under_way(name)):
            await forwarding
            if self._out_of_time():
                return

    async def _delete_if_idle(self, queue: QueueInfo) -> None:
        name = queue.name

        def idle(state: QueueState) -> bool:
            limit = state.settings.auto_delete_ms or 0
            unused = self._runtime.now(queue.stream) - state.totals.active_at
            return bool(limit) and unused > limit + limit // TOUCHES_PER_IDLE_PERIOD

        stream = self._runtime.streams.get(name)
        if stream and stream.replica and (stream.waiters or not idle(stream.replica.state)):
            return
        if await self._topics.delete_entity(queue, "", idle):
            logger.info("%s was idle, and has deleted itself", names.described(name))
            await self._erase_deleted()

    # History

    async def _prune(self, queue: QueueInfo, limits: Limits | None = None) -> None:
        """Pruning needs a snapshot to stop at, which a quiet queue may not have taken."""
        store, retention = self._store, self._retention
        limits = limits or await self._limits.read()
        if writing := retention.under_way(queue.stream):
            await asyncio.wait([writing])
        await retention.prune(queue.stream, limits)
        last_aged = (
            await store.position_at(
                queue.stream, self._runtime.now(queue.stream) - limits.max_age_ms
            )
            or 0
        )
        snapshots = await store.list_snapshots(queue.stream)
        if last_aged > (snapshots[-1].head.position if snapshots else 1):
            async with self._scheduler.loaded(queue.name) as replica:
                writing = retention.snapshot(replica)
            await asyncio.wait([writing])
            await retention.prune(queue.stream, limits)

    async def _watch_disk(self) -> None:
        loop = self._runtime.loop
        started = loop.time()
        await self._make_room()
        await asyncio.sleep((loop.time() - started) * _PRESSURE_PAUSE)

    async def _make_room(self) -> None:
        """History holds on to settled bodies, so on a full disk it gives way, oldest first."""
        disk = self._disk
        await disk.measure()
        if not disk.wants_room:
            return
        await self._erase_deleted()
        max_age, max_bytes = await self._limits.read()
        for age in (*(age for age in _PRESSURE_AGES_MS if age < max_age), 0):
            for queue in await self._queues():
                await disk.measure()
                if not disk.wants_room:
                    return
                await attempt(partial(self._prune_early, queue, Limits(age, max_bytes)))
        await disk.measure()

    async def _prune_early(self, queue: QueueInfo, limits: Limits) -> None:
        before = await self._store.read_log(queue.stream, 0, 1)
        await self._prune(queue, limits)
        if (await self._store.read_log(queue.stream, 0, 1))[:1] != before[:1]:
            logger.warning("the disk is nearly full, so queue %r loses history early", queue.name)


def _moves_messages(queue: QueueInfo) -> bool:
    """A topic moves its scheduled messages when they fall due."""
    return queue.settings.forwards or bool(queue.settings.is_topic)


def _deletes_itself(queue: QueueInfo) -> bool:
    return bool(queue.settings.auto_delete_ms)
