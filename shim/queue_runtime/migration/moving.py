"""Moving one queue, in passes, until the source is empty.

Nothing is remembered between runs: whatever the source still holds is what remains to be done.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from queue_runtime._model.arguments import Source
from queue_runtime._model.definitions import QueueStats
from queue_runtime.errors import (
    LockLost,
    QueueError,
    SessionLocked,
    Unsupported,
)
from queue_runtime.migration import tasks
from queue_runtime.migration.delivery_limit import DeliveryLimit
from queue_runtime.migration.endpoint import MigrationEndpoint
from queue_runtime.migration.items import Item, Kind
from queue_runtime.migration.losses import Accepted
from queue_runtime.migration.placement import Placement
from queue_runtime.migration.reader_queue import ReaderQueue
from queue_runtime.migration.results import QueueReport, total
from queue_runtime.migration.source_queue import (
    HeldLocks,
    ProviderLocks,
    ProviderQueue,
    SourceQueue,
)
from queue_runtime.migration.target_writer import OnProgress, TargetWriter

DUE_SOON_SECONDS = 5
"""A message due this soon could come due between its copy and its cancellation, so it waits."""

_BATCHES_PER_SESSION_LOCK = 20
_RESCAN_SECONDS = 30
_MOST_LOCKS_LOST = 100
_MOST_BYTES_KEPT = 256 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class MoveOptions:
    parallel: int
    follow: bool
    wait: float | None
    accepted: Accepted
    limiter: tasks.RateLimiter
    on_progress: OnProgress


class QueueMove:
    def __init__(
        self,
        source_queue: SourceQueue,
        target: MigrationEndpoint,
        report: QueueReport,
        options: MoveOptions,
    ):
        self._source_queue = source_queue
        self._source = source_queue.endpoint
        self._target = target
        self._report = report
        self._options = options
        self._writer = TargetWriter(
            Placement(report.plan, target, self._source.traits),
            report,
            options.limiter,
            options.on_progress,
            accepted=options.accepted,
            waits_for_room=options.follow,
        )
        self._limit = DeliveryLimit(source_queue, report)
        self._kept: list[HeldLocks] = []
        """Locks on what was refused, so that the source does not offer it again."""
        self._removed = 0
        self._locks_lost = 0
        self._states_out_of_reach = 0
        self._due_soon = False
        self._last_scan: tuple[object, float] = (None, 0)
        self._scan_wanted = isinstance(source_queue, ProviderQueue)
        self._states_unchecked = self._scan_wanted and self._writer.moves_state

    async def run(self) -> None:
        try:
            await self._limit.start(self._options.accepted)
            await self._move_all()
        except QueueError as error:
            self._report.error = str(error)
        finally:
            for locks in self._kept:
                await self._end(locks)
            await self._reconcile()
            self._options.on_progress(self._report)

    @property
    def _stopping(self) -> bool:
        return self._source.stop.is_set()

    async def _move_all(self) -> None:
        options, counts = self._options, self._report.plan.counts
        max_idle = self._source_queue.lock_seconds + 5 if options.wait is None else options.wait
        progress_at = time.monotonic()
        while not self._stopping:
            # A cloud's counts lag, so they prove only that messages sent before the pass are gone.
            removed, started_at = self._removed, datetime.now(UTC)
            idle = time.monotonic() - progress_at
            await self._run_pass(counts)
            if self._stopping:
                return
            counts = await self._source.call_with_retries(lambda _: self._source_queue.stats())
            self._report.left = self._left(counts)
            self._report.drained_at = started_at if self._report.left == 0 else None
            if options.follow and not self._kept:
                await self._limit.relax(counts)
            options.on_progress(self._report)
            if self._removed > removed:
                progress_at, idle = time.monotonic(), 0
            if not options.follow and (not self._more_may_come(counts) or idle > max_idle):
                return
            if not options.follow and idle > 2:
                text = f"waiting {max_idle - idle:.0f} s more for what is locked or delayed"
                self._source.warn(f"{self._source_queue.definition.name}: {text}")
            if self._removed == removed:
                await self._source.pause(self._source.traits.idle_pause_seconds)

    async def _run_pass(self, counts: QueueStats) -> None:
        """Dead letters and deferred messages go first: in place, Service Bus needs to receive them,
        which a backlog would hinder. Scheduled ones go last, so that none overtakes its session.
        """
        source_queue, parallel = self._source_queue, self._options.parallel
        scanned = (
            source_queue
            if isinstance(source_queue, ProviderQueue) and self._scan_due(counts)
            else None
        )
        if counts.dead_lettered:
            await tasks.until_idle(lambda found: self._move_batch(found, dead=True), 1)
        if scanned and (counts.active if counts.deferred is None else counts.deferred):
            await self._move_deferred(scanned)
        if isinstance(source_queue, ProviderQueue) and source_queue.definition.sessions:
            await tasks.until_idle(lambda found: self._move_session(source_queue, found), parallel)
        else:
            # Where both ends keep a queue without sessions in order, a single task preserves it.
            ordered = self._source.traits.keeps_order and self._target.traits.keeps_order
            await tasks.until_idle(self._move_batch, 1 if ordered else parallel)
        if scanned and self._writer.moves_state:
            await self._move_idle_states(scanned)
        if scanned and counts.scheduled:
            await self._move_scheduled(scanned)

    def _scan_due(self, counts: QueueStats) -> bool:
        """A scan would find the same unmovable messages, so repeat it once the counts change."""
        snapshot, now = _scanned_counts(counts), time.monotonic()
        unchanged = snapshot == self._last_scan[0] and now - self._last_scan[1] < _RESCAN_SECONDS
        if unchanged and not self._scan_wanted:
            return False
        self._last_scan, self._scan_wanted = (snapshot, now), False
        return True

    def _scan_again(self) -> None:
        self._scan_wanted = isinstance(self._source_queue, ProviderQueue)

    def _left(self, counts: QueueStats) -> int | None:
        refused = sum(refusal.message_id is None for refusal in self._report.refusals)
        left = total(counts) + refused + self._states_out_of_reach
        return None if self._states_unchecked and not left else left

    def _more_may_come(self, counts: QueueStats) -> bool:
        """Whether waiting could help, as when a crashed run has left messages locked."""
        kept = [item.kind for locks in self._kept for item in locks.items]
        dead = kept.count(Kind.DEAD_LETTER)
        # The number of messages behind a refused one is unknown, so ignore the active count.
        live = (counts.locked or 0) + (0 if self._writer.blocked else counts.active)
        return (
            live > len(kept) - dead
            or (counts.dead_lettered > dead and not self._source_queue.shares_dead_letters_with)
            or (
                counts.scheduled > 0
                and (self._due_soon or isinstance(self._source_queue, ReaderQueue))
            )
            or self._scan_wanted
            # A deferred message that was locked has come back since the last scan.
            or bool(counts.deferred and _scanned_counts(counts) != self._last_scan[0])
        )

    async def _move_batch(self, found: Callable[[], None], *, dead: bool = False) -> bool:
        if self._stopping or not (
            locks := await self._source_queue.take(self._writer.batch, dead=dead)
        ):
            return False
        async with self._holding(locks):
            found()
            await self._move_items(locks, locks.items)
        return True

    async def _move_session(self, source_queue: ProviderQueue, found: Callable[[], None]) -> bool:
        if self._stopping or not (locks := await source_queue.accept(None)):
            return False
        batches = 0
        async with self._holding(locks):
            found()
            if not await self._move_state(locks):
                return self._is_blocked(locks)
            while batches < _BATCHES_PER_SESSION_LOCK and not (self._stopping or locks.items):
                if not (taken := await locks.receive(self._writer.batch)):
                    break
                await self._move_items(locks, taken)
                batches += 1
                found()
        return batches > 0

    async def _move_state(self, locks: ProviderLocks) -> bool:
        """Move the session's state, and return whether its messages may now follow."""
        assert locks.source.session is not None
        if self._is_blocked(locks):
            return False
        if not self._writer.moves_state:
            return True
        if (state := await self._source.state_of(locks.source)) is None:
            return True
        try:
            if not await self._writer.deliver_state(locks.source.session.session_id, state):
                return False
        except SessionLocked as error:
            self._target.warn(
                f"{self._source_queue.definition.name}: {error}, so its state must wait"
            )
            await self._source.pause(1)
            return False
        # If it stayed, a later pass would send it again and conflict with the target's newer state.
        await self._source.set_state(locks.source, None)
        self._removed += 1
        return True

    async def _move_idle_states(self, source_queue: ProviderQueue) -> None:
        """Move the state of sessions that had no waiting message."""
        out_of_reach: set[str] = set()

        async def visit(session_id: str) -> None:
            if session_id in self._writer.blocked:
                return
            out_of_reach.add(session_id)
            if not self._stopping and (locks := await source_queue.accept(session_id)):
                async with self._holding(locks):
                    if await self._move_state(locks) or self._is_blocked(locks):
                        out_of_reach.remove(session_id)

        missed, removed = 0, self._removed
        async for page in self._source.session_ids(source_queue.queue):
            await tasks.for_each(page, self._options.parallel, visit)
            missed += len(out_of_reach)
            out_of_reach.clear()
        if self._stopping:
            return
        self._states_out_of_reach, self._states_unchecked = missed, False
        # A list can skip entries while it shrinks.
        if missed or self._removed > removed:
            self._scan_again()

    async def _move_deferred(self, source_queue: ProviderQueue) -> None:
        async def fetch(group: tuple[str | None, list[Item]]) -> None:
            session_id, deferred = group
            locks = (
                source_queue.locks()
                if session_id is None
                else await source_queue.accept(session_id)
            )
            if locks is None:
                return self._scan_again()
            async with self._holding(locks, keep=False):
                if session_id is None or await self._move_state(locks):
                    for batch in self._batches(deferred):
                        taken = await locks.receive_deferred(_numbers(batch))
                        if len(taken) < len(batch):
                            self._scan_again()  # A crash may have left the others locked.
                        await self._move_items(locks, taken)

        async for page in self._source.pages(Source(source_queue.queue)):
            groups: dict[str | None, list[Item]] = defaultdict(list)
            for item in page:
                if item.kind is Kind.DEFERRED and self._writer.may_send(item):
                    session_id = (
                        item.message.session_id if source_queue.definition.sessions else None
                    )
                    groups[session_id].append(item)
            await tasks.for_each(groups.items(), self._options.parallel, fetch)

    async def _move_scheduled(self, source_queue: ProviderQueue) -> None:
        sessions = source_queue.definition.sessions
        can_schedule = not sessions or self._target.capabilities.supports("session_scheduling")
        self._due_soon = False
        stuck = (
            await self._sessions_still_waiting(source_queue) if sessions and can_schedule else set()
        )

        def may_go(item: Item) -> bool:
            if item.available_at.timestamp() <= self._source.now() + DUE_SOON_SECONDS:
                self._due_soon = True
                return False
            if item.message.session_id in stuck:
                self._scan_again()
                return False
            return can_schedule

        async for page in self._source.pages(Source(source_queue.queue)):
            scheduled = [item for item in page if item.message.state == "scheduled"]
            for batch in self._batches(scheduled):
                arrived: list[Item] = []
                try:
                    await self._writer.deliver(list(filter(may_go, batch)), arrived)
                finally:
                    if arrived:
                        await source_queue.cancel_scheduled(_numbers(arrived))
                        self._removed += len(arrived)

    async def _sessions_still_waiting(self, source_queue: ProviderQueue) -> set[str | None]:
        """Their scheduled messages must stay, or they could overtake the waiting ones."""
        return {
            item.message.session_id
            async for page in self._source.pages(Source(source_queue.queue))
            for item in page
            if item.kind is Kind.WAITING and self._writer.may_send(item)
        }

    def _batches(self, items: list[Item]) -> Iterator[list[Item]]:
        while items and not self._stopping:
            size = self._writer.batch
            yield items[:size]
            items = items[size:]

    async def _move_items(self, locks: HeldLocks, items: Sequence[Item]) -> None:
        arrived: list[Item] = []
        await self._limit.protect(items)
        try:
            await self._writer.deliver(items, arrived)
        finally:
            if arrived:
                await locks.complete(arrived)
                self._removed += len(arrived)
                self._locks_lost = 0

    @contextlib.asynccontextmanager
    async def _holding(self, locks: HeldLocks, *, keep: bool = True) -> AsyncIterator[None]:
        """Release the locks afterwards. If one is lost, its messages are received again."""
        kept = False
        try:
            yield
            if kept := keep and (bool(locks.items) or self._is_blocked(locks)):
                self._keep(locks)
        except LockLost as error:
            self._scan_again()
            self._limit.note_lost_lock()
            self._locks_lost += 1
            if self._locks_lost >= _MOST_LOCKS_LOST:
                raise LockLost(f"{error}, again and again: raise lock_duration") from error
        finally:
            if not kept:
                await self._end(locks)

    def _keep(self, locks: HeldLocks) -> None:
        self._kept = [*(earlier for earlier in self._kept if not earlier.lost), locks]
        if sum(item.size for kept in self._kept for item in kept.items) > _MOST_BYTES_KEPT:
            raise Unsupported("stopped after 256 MiB of messages that the target refuses")

    def _is_blocked(self, locks: HeldLocks) -> bool:
        session = locks.source.session if isinstance(locks, ProviderLocks) else None
        return session is not None and session.session_id in self._writer.blocked

    async def _end(self, locks: HeldLocks) -> None:
        self._limit.note_given_back(locks.items)
        await locks.end()

    async def _reconcile(self) -> None:
        self._report.left = counts = None
        with contextlib.suppress(QueueError):
            counts = await self._source_queue.stats()
            self._report.left = self._left(counts)
        await self._limit.finish(counts)
        await self._writer.finish()


def _scanned_counts(counts: QueueStats) -> object:
    hidden = counts.active if counts.deferred is None else counts.deferred
    return counts.scheduled, hidden, counts.sessions


def _numbers(items: Sequence[Item]) -> list[int]:
    return [item.message.sequence_number or 0 for item in items]
