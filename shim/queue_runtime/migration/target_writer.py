"""Sending messages and session state to one target queue."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.messages import SendResult
from queue_runtime.errors import (
    BatchFailed,
    InvalidArgument,
    MessageTooLarge,
    QueueError,
    QueueFull,
    SessionLocked,
    TransientError,
    Unsupported,
)
from queue_runtime.migration.differences import Part, Tally
from queue_runtime.migration.endpoint import log
from queue_runtime.migration.items import Item, Kind
from queue_runtime.migration.losses import Accepted, spelled
from queue_runtime.migration.placement import Outgoing, Placement
from queue_runtime.migration.results import QueueReport, Refusal, handle_name, total
from queue_runtime.migration.tasks import RateLimiter

MAX_REFUSALS = 1_000
BATCH_MESSAGES = 100
BATCH_BYTES = 2 * 1024 * 1024

_MESSAGE_ERRORS = (MessageTooLarge, InvalidArgument, Unsupported)
_COUNTERS = {
    Kind.WAITING: "waiting",
    Kind.SCHEDULED: "scheduled",
    Kind.DEFERRED: "deferred",
    Kind.DEAD_LETTER: "dead_letters",
}

OnProgress = Callable[[QueueReport], None]


class _Prepared(NamedTuple):
    item: Item
    outgoing: Outgoing
    differences: list[Part]


class TargetWriter:
    def __init__(
        self,
        placement: Placement,
        report: QueueReport,
        limiter: RateLimiter,
        on_progress: OnProgress,
        *,
        accepted: Accepted,
        waits_for_room: bool,
    ) -> None:
        self.blocked: set[str | None] = set()
        """Sessions whose message or state was refused. Their later messages must stay."""
        self._target = target = placement.target
        self._placement = placement
        self._accepted = accepted
        self._differences = Tally()
        self._side_queues: Counter[str] = Counter()
        """Those that are known to exist, and how many messages each has been given."""
        self._report = report
        self._limiter = limiter
        self._on_progress = on_progress
        self._waits_for_room = waits_for_room
        self._source = report.plan.source
        self.queue = target.full_name(handle_name(report.plan, report.plan.target))
        self._refused: set[str] = set()
        self._largest = BATCH_BYTES // 10

    @property
    def batch(self) -> int:
        """How many messages to take next, judging their size by the last ones."""
        return self._limiter.batch(max(1, min(BATCH_MESSAGES, BATCH_BYTES // self._largest)))

    @property
    def moves_state(self) -> bool:
        return self._source.sessions and self._target.capabilities.supports("session_state")

    def may_send(self, item: Item) -> bool:
        if item.key in self._refused:
            return False
        return item.kind is Kind.DEAD_LETTER or item.message.session_id not in self.blocked

    async def deliver(self, items: Sequence[Item], arrived: list[Item]) -> None:
        """Add to `arrived` what the target has, so that the caller knows even after an error."""
        if not (items := [item for item in items if self.may_send(item)]):
            return
        self._largest = max(1, *(item.size for item in items))
        if delay := self._limiter.delay(len(items)):
            await self._target.pause(delay)
        if len(items) > 1:
            try:
                return await self._send(items, arrived)
            except (*_MESSAGE_ERRORS, QueueFull, BatchFailed) as error:
                if isinstance(error, BatchFailed) and isinstance(error, TransientError):
                    raise
        for item in items:
            if item not in arrived and self.may_send(item):
                await self._send_one(item, arrived)

    async def deliver_state(self, session_id: str, state: bytes, *, replace: bool = False) -> bool:
        """False if it was refused. Raises `SessionLocked` while a consumer holds the session."""
        target = self._target
        if (session := await target.accept(self.queue, session_id, 0)) is None:
            raise SessionLocked(f"a consumer holds session {session_id!r} at the target")
        try:
            present = await target.state_of(session)
            if present not in (None, state) and not replace:
                raise InvalidArgument("the session has another state at the target")
            if present != state:
                await target.set_state(session, state)
        except _MESSAGE_ERRORS as error:
            self.blocked.add(session_id)
            self._record(Refusal(None, session_id, str(error)))
            return False
        finally:
            await target.close_session(session)
        self._report.session_states += 1
        return True

    async def finish(self) -> None:
        """Count what the target holds, and note what programs there will find changed."""
        report, stats = self._report, self._target.provider.stats
        for name, count in self._side_queues.items():
            report.notes.append(f"{count:,} of the messages went to the queue {name!r}")
        for kind, parts, which in self._differences.described():
            reader = self._placement.reader
            report.notes.append(f"lost, {kind}: {reader} does not see {parts} as before: {which}")
        with contextlib.suppress(QueueError):
            queues = [self.queue, *map(self._target.full_name, self._side_queues)]
            report.at_target = sum([total(await stats(queue)) for queue in queues])

    async def _send_one(self, item: Item, arrived: list[Item]) -> None:
        message = item.message
        while True:
            try:
                return await self._send([item], arrived)
            except QueueFull as error:
                if not self._waits_for_room or self._target.stop.is_set():
                    raise
                self._target.warn(f"waiting for room in {self.queue}: {error}")
                await self._target.pause(1)
            except _MESSAGE_ERRORS as error:
                self._refused.add(item.key)
                # Only a waiting message has a position in its session's order.
                if self._source.sessions and item.kind is Kind.WAITING:
                    self.blocked.add(message.session_id)
                return self._record(Refusal(message.message_id, message.session_id, str(error)))

    async def _send(self, items: Sequence[Item], arrived: list[Item]) -> None:
        prepared = [self._prepared(item) for item in items]
        for side_queue, run in itertools.groupby(prepared, lambda each: each.outgoing.side_queue):
            queue = self.queue if side_queue is None else await self._open(side_queue)
            await self._send_to(queue, list(run), arrived)

    def _prepared(self, item: Item) -> _Prepared:
        """The plan cannot have seen every message, so each is checked for losses here."""
        outgoing = self._placement.outgoing(item)
        parts = self._placement.differences(outgoing)
        if refused := [part for part in parts if part.kind not in self._accepted]:
            kinds = ", ".join(dict.fromkeys(spelled(part.kind) for part in refused))
            raise Unsupported(
                f"{self._placement.reader} would not see {refused[0].name} as before; "
                f"to move it, accept the loss {kinds}"
            )
        return _Prepared(item, outgoing, parts)

    async def _open(self, side_queue: QueueDefinition) -> str:
        """Create it when it is first needed. One that exists is used as it is."""
        target, name = self._target, side_queue.name
        if name not in self._side_queues:
            if await target.call_with_retries(lambda _: target.find(name)) is None:
                await target.call_with_retries(lambda _: target.client.create_queue(side_queue))
            self._side_queues[name] += 0
            log.info("%s: what consumers must not get goes to %r", self._source.name, name)
        return target.full_name(name)

    async def _send_to(self, queue: str, batch: Sequence[_Prepared], arrived: list[Item]) -> None:
        messages = [each.outgoing.message for each in batch]
        relays = [each.outgoing.relay for each in batch]
        send = self._target.provider.send
        try:
            results = await self._target.call_with_retries(
                lambda r: send(queue, messages, r, relays)
            )
        except BatchFailed as error:
            self._count(batch, error.outcomes, arrived)
            if len(batch) == 1 and error.outcomes and isinstance(error.outcomes[0], Exception):
                raise error.outcomes[0] from None
            raise
        self._count(batch, results, arrived)

    def _count(
        self, batch: Sequence[_Prepared], outcomes: Sequence[object], arrived: list[Item]
    ) -> None:
        report = self._report
        for (item, outgoing, parts), outcome in zip(batch, outcomes, strict=False):
            if not isinstance(outcome, SendResult):
                continue
            arrived.append(item)
            self._differences.add(outcome.message_id, parts)
            if outgoing.side_queue is not None:
                self._side_queues[outgoing.side_queue.name] += 1
            counter = "repeats" if outcome.duplicate else _COUNTERS[item.kind]
            setattr(report, counter, getattr(report, counter) + 1)
            if outgoing.relay.deferred and outcome.sequence_number is not None:
                log.info(
                    "%s: deferred message %r had sequence number %s, and now has %s",
                    self._source.name,
                    outcome.message_id,
                    item.message.sequence_number,
                    outcome.sequence_number,
                )
        report.drained_at = None
        self._on_progress(report)

    def _record(self, refusal: Refusal) -> None:
        self._report.refusals.append(refusal)
        self._on_progress(self._report)
        if len(self._report.refusals) >= MAX_REFUSALS:
            raise Unsupported(f"stopped after {MAX_REFUSALS:,} refusals by the target")
