"""Keeping a migration from using up a message's last delivery at the source.

A lock left by a crash uses up a delivery, and on SQS so does releasing it. So the queue's limit is
lifted while the migration may take a message on its last delivery. It is left alone otherwise,
since programs that create the queue as they start would find it changed.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from queue_runtime._model.arguments import Source
from queue_runtime._model.definitions import QueueStats
from queue_runtime.errors import InvalidArgument, QueueError, Unauthorized, Unsupported
from queue_runtime.migration.endpoint import PAGE, log
from queue_runtime.migration.items import Item, Kind
from queue_runtime.migration.losses import Accepted
from queue_runtime.migration.results import QueueReport, total
from queue_runtime.migration.source_queue import SourceQueue

_MOST_PAGES_CHECKED = 20


class DeliveryLimit:
    def __init__(self, source_queue: SourceQueue, report: QueueReport) -> None:
        self._queue = source_queue
        self._source = source_queue.endpoint
        self._report = report
        self._limit = source_queue.definition.max_delivery_count
        self._lifted = source_queue.was_left_lifted
        self._may_be_used_up = source_queue.was_left_lifted
        """Whether a message at the source may have used up the deliveries that its owner allows."""
        self._was_tried = self._is_marked = False
        self._changing = asyncio.Lock()

    async def start(self, accepted: Accepted) -> None:
        """Lift the limit before a message is taken, since a kill could come right after that.

        With a limit of one, every delivery is the last.
        """
        if self._limit != 1 and not self._lifted:
            if await self._next_delivery_may_be_last():
                await self._lift()
            elif self._limit and total(self._report.plan.counts):
                with contextlib.suppress(Unauthorized, Unsupported, InvalidArgument):
                    mark = self._queue.mark
                    self._is_marked = await self._source.call_with_retries(lambda _: mark())
            return
        refusal = await self._lift()
        if refusal and not ("delivery limit" in accepted or self._can_release):
            raise Unsupported(f"{refusal}; grant that right, or accept the loss delivery-limit")

    async def protect(self, held: Sequence[Item]) -> None:
        if self._any_used_up(held, 1):
            await self._lift()

    def note_lost_lock(self) -> None:
        self._may_be_used_up = True

    def note_given_back(self, items: Sequence[Item]) -> None:
        self._may_be_used_up |= self._any_used_up(items, 0 if self._can_release else 1)

    async def relax(self, counts: QueueStats) -> None:
        """Put the limit back between passes, if the next pass does not need it lifted anyway."""
        if not self._lifted:
            await self._unmark()
        elif not (
            self._limit == 1
            or await self._is_needed(counts)
            or await self._next_delivery_may_be_last()
        ):
            await self._source.call_with_retries(lambda _: self._restore())

    async def finish(self, counts: QueueStats | None) -> None:
        """Put the limit back, or say in the report why not. `counts` is None if unknown."""
        if not self._lifted:
            return await self._unmark()
        text = f"the source's max_delivery_count stays lifted; it was {self._limit}"
        try:
            if counts is not None and not await self._is_needed(counts):
                return await self._restore()
        except QueueError as error:
            self._report.error = self._report.error or f"{text}, and cannot be put back: {error}"
        self._report.notes.append(
            f"{text}. This keeps what is left from becoming a dead letter, "
            "and the run that moves it puts the limit back"
        )

    @property
    def _can_release(self) -> bool:
        return self._source.capabilities.supports("release")

    def _any_used_up(self, items: Sequence[Item], more: int) -> bool:
        live = (item for item in items if item.kind is not Kind.DEAD_LETTER)
        return any(self._limit and item.deliveries_used + more >= self._limit for item in live)

    async def _lift(self) -> str | None:
        """Return why it cannot be done, if so."""
        async with self._changing:
            if self._was_tried:
                return None
            # If the call's outcome is unknown, the limit may have been lifted.
            was_lifted, self._lifted = self._lifted, True
            try:
                await self._source.call_with_retries(lambda _: self._queue.lift_limit())
            except (Unauthorized, Unsupported, InvalidArgument) as error:
                self._lifted, self._was_tried = was_lifted, True
                text = f"the source's max_delivery_count could not be lifted ({error})"
                self._report.notes.append(
                    f"{text}, so a crash can use up a message's last delivery"
                )
                return text
            self._was_tried = True
            log.warning(
                "%s: the source's max_delivery_count of %s is lifted while messages on their last "
                "delivery move; if this run is killed, the next one puts it back",
                self._queue.name,
                self._limit,
            )
            return None

    async def _restore(self) -> None:
        await self._queue.restore_limit()
        self._lifted = self._was_tried = self._is_marked = self._may_be_used_up = False

    async def _unmark(self) -> None:
        """A mark that stays only makes the next run lift the limit, and then remove both."""
        if self._is_marked:
            with contextlib.suppress(QueueError):
                await self._queue.restore_limit()
                self._is_marked = False

    async def _next_delivery_may_be_last(self) -> bool:
        if self._source.traits.no_survey or not self._limit:
            return False
        # Where a peek does not count a delivery that is under way, a crash may have left one.
        unseen = int(self._report.plan.counts.locked is None)
        async for page in self._first_pages():
            delivered = [item for item in page if item.deliveries_used]
            if self._any_used_up(delivered, 1 + unseen):
                return True
            # Without sessions, deliveries start at the front.
            if not (delivered or self._queue.definition.sessions or page[-1].kind != Kind.WAITING):
                break
        return False

    async def _first_pages(self) -> AsyncIterator[list[Item]]:
        start = 0
        for _ in range(_MOST_PAGES_CHECKED):
            if not (page := await self._source.peek(Source(self._queue.queue), PAGE, start)):
                return
            yield page
            start = (page[-1].message.sequence_number or 0) + 1

    async def _is_needed(self, counts: QueueStats) -> bool:
        """Whether putting the limit back could make a dead letter of a message that is left."""
        if total(counts) == counts.dead_lettered:
            return False
        if self._source.traits.no_survey:
            return self._may_be_used_up
        if not (self._may_be_used_up or counts.locked):
            return False
        # Service Bus does not show which messages are locked, so any of them may be.
        unseen, pages = int(counts.locked is None), 0
        async for page in self._first_pages():
            if self._any_used_up(
                [item for item in page if item.kind is not Kind.SCHEDULED], unseen
            ):
                return True
            pages += 1
        return pages == _MOST_PAGES_CHECKED
