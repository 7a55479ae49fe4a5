"""Sending messages and session state to one target queue."""

from collections.abc import Callable, Sequence

from queue_runtime._model.messages import SendResult
from queue_runtime.errors import (
    BatchFailed,
    InvalidArgument,
    MessageTooLarge,
    QueueFull,
    SessionLocked,
    TransientError,
    Unsupported,
)
from queue_runtime.migration.endpoint import MigrationEndpoint, log
from queue_runtime.migration.items import Item, Kind
from queue_runtime.migration.results import QueueReport, Refusal, handle_name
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


class TargetWriter:
    def __init__(
        self,
        target: MigrationEndpoint,
        report: QueueReport,
        limiter: RateLimiter,
        on_progress: OnProgress,
        *,
        waits_for_room: bool,
    ) -> None:
        self.blocked: set[str | None] = set()
        """Sessions whose message or state was refused. Their later messages must stay."""
        self._target = target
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
        can_defer = self._target.capabilities.supports("defer")
        pairs = [
            item.outgoing(
                self._source, can_defer=can_defer, any_fields=self._target.traits.accepts_any_fields
            )
            for item in items
        ]
        messages, relays = zip(*pairs, strict=True)
        send = self._target.provider.send
        try:
            results = await self._target.call_with_retries(
                lambda r: send(self.queue, messages, r, relays)
            )
        except BatchFailed as error:
            self._count(items, error.outcomes, arrived)
            if len(items) == 1 and error.outcomes and isinstance(error.outcomes[0], Exception):
                raise error.outcomes[0] from None
            raise
        self._count(items, results, arrived)

    def _count(
        self, items: Sequence[Item], outcomes: Sequence[object], arrived: list[Item]
    ) -> None:
        report = self._report
        for item, outcome in zip(items, outcomes, strict=False):
            if not isinstance(outcome, SendResult):
                continue
            arrived.append(item)
            counter = "repeats" if outcome.duplicate else _COUNTERS[item.kind]
            setattr(report, counter, getattr(report, counter) + 1)
            if item.kind is Kind.DEFERRED and outcome.sequence_number is not None:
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
