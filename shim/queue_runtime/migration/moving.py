"""Moving one queue, in passes, until the source is empty.

Nothing is remembered between runs: whatever the source still holds is what remains to be done.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from queue_runtime._model.definitions import QueueStats
from queue_runtime._providers.protocol import Source
from queue_runtime.errors import (
    InvalidArgument,
    LockLost,
    QueueError,
    SessionLocked,
    Unauthorized,
    Unsupported,
)
from queue_runtime.migration import tasks
from queue_runtime.migration.endpoint import Side
from queue_runtime.migration.items import Kind, Parcel
from queue_runtime.migration.origins import Hold, Origin, ProviderHold, ProviderOrigin
from queue_runtime.migration.reader_source import ReaderSource
from queue_runtime.migration.results import QueueReport, total
from queue_runtime.migration.target_writer import Courier, Watch

DUE_SOON_SECONDS = 5
"""A message due this soon could come due between its copy and its cancellation, so it waits."""

_BATCHES_PER_TURN = 20
_RESCAN_SECONDS = 30
_MOST_LOCKS_LOST = 100
_MOST_BYTES_KEPT = 256 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class Settings:
    parallel: int
    follow: bool
    wait: float | None
    accept_losses: bool
    pace: tasks.Pace
    watch: Watch


class QueueMove:
    def __init__(self, origin: Origin, target: Side, report: QueueReport, settings: Settings):
        self._origin = origin
        self._source = origin.side
        self._target = target
        self._report = report
        self._settings = settings
        self._courier = Courier(
            target, report, settings.pace, settings.watch, waits_for_room=settings.follow
        )
        self._kept: list[Hold] = []
        """Locks on what was refused, so that the source does not offer it again."""
        self._removed = 0
        self._locks_lost = 0
        self._states_out_of_reach = 0
        self._due_soon = False
        self._lifted = False
        self._worn_out = origin.was_left_lifted
        """Whether a message at the source may have used up the deliveries that its owner allows."""
        self._last_scan: tuple[object, float] = (None, 0)
        self._scan_wanted = isinstance(origin, ProviderOrigin)
        self._states_unchecked = self._scan_wanted and self._courier.carries_state

    async def run(self) -> None:
        try:
            await self._lift_limit()
            await self._move_all()
        except QueueError as error:
            self._report.error = str(error)
        finally:
            for hold in self._kept:
                await self._end(hold)
            await self._reconcile()
            self._settings.watch(self._report)

    @property
    def _stopping(self) -> bool:
        return self._source.stop.is_set()

    async def _lift_limit(self) -> None:
        try:
            await self._source.ask(lambda _: self._origin.lift_limit())
            self._lifted = self._origin.definition.max_delivery_count is not None
        except (Unauthorized, Unsupported, InvalidArgument) as error:
            text = f"the source's max_delivery_count could not be lifted ({error})"
            if not (self._settings.accept_losses or self._source.capabilities.supports("release")):
                raise Unsupported(f"{text}; grant that right, or accept losses") from error
            self._report.notes.append(f"{text}, so a crash can use up a message's last delivery")

    async def _move_all(self) -> None:
        settings, counts = self._settings, self._report.plan.counts
        patience = self._origin.lock_seconds + 5 if settings.wait is None else settings.wait
        progress_at = time.monotonic()
        while not self._stopping:
            # A cloud's counts lag, so only what came before the pass is known to have gone.
            removed, started_at = self._removed, datetime.now(UTC)
            idle = time.monotonic() - progress_at
            await self._pass(counts)
            if self._stopping:
                return
            counts = await self._source.stats(self._origin.definition.name)
            self._report.left = self._left(counts)
            self._report.drained_at = started_at if self._report.left == 0 else None
            settings.watch(self._report)
            if self._removed > removed:
                progress_at, idle = time.monotonic(), 0
            if not settings.follow and (not self._more_may_come(counts) or idle > patience):
                return
            if not settings.follow and idle > 2:
                text = f"waiting {patience - idle:.0f} s more for what is locked or delayed"
                self._source.warn(f"{self._origin.definition.name}: {text}")
            if self._removed == removed:
                await self._source.pause(self._source.traits.idle_pause_seconds)

    async def _pass(self, counts: QueueStats) -> None:
        """Dead letters and deferred messages go first: Service Bus places them by receiving them,
        which a backlog would hinder. Scheduled ones go last, so that none overtakes its session.
        """
        origin, parallel = self._origin, self._settings.parallel
        scanned = origin if isinstance(origin, ProviderOrigin) and self._scan_due(counts) else None
        if counts.dead_lettered:
            await tasks.until_idle(lambda found: self._batch_turn(found, dead=True), 1)
        if scanned and (counts.active if counts.deferred is None else counts.deferred):
            await self._move_deferred(scanned)
        if isinstance(origin, ProviderOrigin) and origin.definition.sessions:
            await tasks.until_idle(lambda found: self._session_turn(origin, found), parallel)
        else:
            # Where both ends keep a queue without sessions in order, a single task preserves it.
            ordered = self._source.traits.keeps_order and self._target.traits.keeps_order
            await tasks.until_idle(self._batch_turn, 1 if ordered else parallel)
        if scanned and self._courier.carries_state:
            await self._move_idle_states(scanned)
        if scanned and counts.scheduled:
            await self._move_scheduled(scanned)

    def _scan_due(self, counts: QueueStats) -> bool:
        """What a scan could not move would be found again, so wait for the counts to change."""
        hidden = counts.active if counts.deferred is None else counts.deferred
        sign, now = (counts.scheduled, hidden, counts.sessions), time.monotonic()
        unchanged = sign == self._last_scan[0] and now - self._last_scan[1] < _RESCAN_SECONDS
        if unchanged and not self._scan_wanted:
            return False
        self._last_scan, self._scan_wanted = (sign, now), False
        return True

    def _scan_again(self) -> None:
        self._scan_wanted = isinstance(self._origin, ProviderOrigin)

    def _left(self, counts: QueueStats) -> int | None:
        refused = sum(refusal.message_id is None for refusal in self._report.refusals)
        left = total(counts) + refused + self._states_out_of_reach
        return None if self._states_unchecked and not left else left

    def _more_may_come(self, counts: QueueStats) -> bool:
        """Whether anything that is left could yet be moved, such as a dead run's locks."""
        kept = [parcel.kind for hold in self._kept for parcel in hold.parcels]
        dead = kept.count(Kind.DEAD_LETTER)
        # Nobody counts the messages that wait behind a refused one.
        live = (counts.locked or 0) + (0 if self._courier.blocked else counts.active)
        return (
            live > len(kept) - dead
            or (counts.dead_lettered > dead and not self._origin.shares_dead_letters_with)
            or (counts.scheduled > 0 and (self._due_soon or isinstance(self._origin, ReaderSource)))
            or self._scan_wanted
        )

    async def _batch_turn(self, found: Callable[[], None], *, dead: bool = False) -> bool:
        if self._stopping or not (hold := await self._origin.take(self._courier.batch, dead=dead)):
            return False
        async with self._holding(hold):
            found()
            await self._forward(hold, hold.parcels)
        return True

    async def _session_turn(self, origin: ProviderOrigin, found: Callable[[], None]) -> bool:
        if self._stopping or not (hold := await origin.accept(None)):
            return False
        batches = 0
        async with self._holding(hold):
            found()
            if not await self._move_state(hold):
                return self._is_blocked(hold)
            while batches < _BATCHES_PER_TURN and not (self._stopping or hold.parcels):
                if not (taken := await hold.receive(self._courier.batch)):
                    break
                await self._forward(hold, taken)
                batches += 1
                found()
        return batches > 0

    async def _move_state(self, hold: ProviderHold) -> bool:
        """Whether the session's messages may go. A consumer must find the state there first."""
        assert hold.source.session is not None
        if self._is_blocked(hold):
            return False
        if not self._courier.carries_state:
            return True
        if (state := await self._source.state_of(hold.source)) is None:
            return True
        try:
            if not await self._courier.deliver_state(hold.source.session.session_id, state):
                return False
        except SessionLocked as error:
            self._target.warn(f"{self._origin.definition.name}: {error}, so its state must wait")
            await self._source.pause(1)
            return False
        # Left here, it would later be taken for news and clash with the target's.
        await self._source.set_state(hold.source, None)
        self._removed += 1
        return True

    async def _move_idle_states(self, origin: ProviderOrigin) -> None:
        """The state of sessions that had no waiting message."""
        out_of_reach: set[str] = set()

        async def visit(session_id: str) -> None:
            if session_id in self._courier.blocked:
                return
            out_of_reach.add(session_id)
            if not self._stopping and (hold := await origin.accept(session_id)):
                async with self._holding(hold):
                    if await self._move_state(hold) or self._is_blocked(hold):
                        out_of_reach.remove(session_id)

        missed, removed = 0, self._removed
        async for page in self._source.session_ids(origin.queue):
            await tasks.for_each(page, self._settings.parallel, visit)
            missed += len(out_of_reach)
            out_of_reach.clear()
        if self._stopping:
            return
        self._states_out_of_reach, self._states_unchecked = missed, False
        # A list can skip entries while it shrinks.
        if missed or self._removed > removed:
            self._scan_again()

    async def _move_deferred(self, origin: ProviderOrigin) -> None:
        async def fetch(group: tuple[str | None, list[Parcel]]) -> None:
            session_id, deferred = group
            hold = origin.hold() if session_id is None else await origin.accept(session_id)
            if hold is None:
                return self._scan_again()
            async with self._holding(hold, keep=False):
                if session_id is None or await self._move_state(hold):
                    for batch in self._batches(deferred):
                        await self._forward(hold, await hold.receive_deferred(_numbers(batch)))

        async for page in self._source.pages(Source(origin.queue)):
            groups: dict[str | None, list[Parcel]] = defaultdict(list)
            for parcel in page:
                if parcel.kind is Kind.DEFERRED and self._courier.may_send(parcel):
                    session_id = parcel.message.session_id if origin.definition.sessions else None
                    groups[session_id].append(parcel)
            await tasks.for_each(groups.items(), self._settings.parallel, fetch)

    async def _move_scheduled(self, origin: ProviderOrigin) -> None:
        sessions = origin.definition.sessions
        can_schedule = not sessions or self._target.capabilities.supports("session_scheduling")
        self._due_soon = False
        stuck = await self._sessions_still_waiting(origin) if sessions and can_schedule else set()

        def may_go(parcel: Parcel) -> bool:
            if parcel.available_at.timestamp() <= self._source.now() + DUE_SOON_SECONDS:
                self._due_soon = True
                return False
            if parcel.message.session_id in stuck:
                self._scan_again()
                return False
            return can_schedule

        async for page in self._source.pages(Source(origin.queue)):
            scheduled = [parcel for parcel in page if parcel.message.state == "scheduled"]
            for batch in self._batches(scheduled):
                arrived: list[Parcel] = []
                try:
                    await self._courier.deliver(list(filter(may_go, batch)), arrived)
                finally:
                    if arrived:
                        await origin.cancel_scheduled(_numbers(arrived))
                        self._removed += len(arrived)

    async def _sessions_still_waiting(self, origin: ProviderOrigin) -> set[str | None]:
        """Their scheduled messages stay, or they could come due at the target ahead of the rest."""
        return {
            parcel.message.session_id
            async for page in self._source.pages(Source(origin.queue))
            for parcel in page
            if parcel.kind is Kind.WAITING and self._courier.may_send(parcel)
        }

    def _batches(self, parcels: list[Parcel]) -> Iterator[list[Parcel]]:
        while parcels and not self._stopping:
            size = self._courier.batch
            yield parcels[:size]
            parcels = parcels[size:]

    async def _forward(self, hold: Hold, parcels: Sequence[Parcel]) -> None:
        arrived: list[Parcel] = []
        try:
            await self._courier.deliver(parcels, arrived)
        finally:
            if arrived:
                await hold.complete(arrived)
                self._removed += len(arrived)
                self._locks_lost = 0

    @contextlib.asynccontextmanager
    async def _holding(self, hold: Hold, *, keep: bool = True) -> AsyncIterator[None]:
        """A lost lock is no failure: its messages come round again, in their order."""
        kept = False
        try:
            yield
            if kept := keep and (bool(hold.parcels) or self._is_blocked(hold)):
                self._keep(hold)
        except LockLost as error:
            self._scan_again()
            self._worn_out = True
            self._locks_lost += 1
            if self._locks_lost >= _MOST_LOCKS_LOST:
                raise LockLost(f"{error}, again and again: raise lock_duration") from error
        finally:
            if not kept:
                await self._end(hold)

    def _keep(self, hold: Hold) -> None:
        self._kept = [*(earlier for earlier in self._kept if not earlier.lost), hold]
        if sum(parcel.size for kept in self._kept for parcel in kept.parcels) > _MOST_BYTES_KEPT:
            raise Unsupported("stopped after 256 MiB of messages that the target refuses")

    def _is_blocked(self, hold: Hold) -> bool:
        session = hold.source.session if isinstance(hold, ProviderHold) else None
        return session is not None and session.session_id in self._courier.blocked

    async def _end(self, hold: Hold) -> None:
        limit = self._origin.definition.max_delivery_count
        cost = not self._source.capabilities.supports("release")
        live = (parcel for parcel in hold.parcels if parcel.kind is not Kind.DEAD_LETTER)
        self._worn_out |= any(limit and parcel.deliveries_used + cost >= limit for parcel in live)
        await hold.end()

    async def _reconcile(self) -> None:
        report, definition = self._report, self._origin.definition
        report.left, restored = None, False
        with contextlib.suppress(QueueError):
            counts = await self._source.provider.stats(self._origin.queue)
            report.left = self._left(counts)
            if not (counts.locked or (self._worn_out and total(counts) > counts.dead_lettered)):
                await self._origin.restore_limit()
                restored = True
        if not restored and self._lifted:
            report.notes.append(
                "the source's max_delivery_count stays lifted, so that what is left does not "
                f"become a dead letter; it was {definition.max_delivery_count}, and the run that "
                "empties the queue puts it back"
            )
        with contextlib.suppress(QueueError):
            report.at_target = total(
                await self._target.client.queue(report.plan.target.name).stats()
            )


def _numbers(parcels: Sequence[Parcel]) -> list[int]:
    return [parcel.message.sequence_number or 0 for parcel in parcels]
