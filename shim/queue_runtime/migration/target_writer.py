"""Handing messages and session state to one target queue."""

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
from queue_runtime.migration.endpoint import Side, log
from queue_runtime.migration.items import Kind, Parcel
from queue_runtime.migration.results import QueueReport, Refusal
from queue_runtime.migration.tasks import Pace

MAX_REFUSALS = 1_000
BATCH_MESSAGES = 100
BATCH_BYTES = 2 * 1024 * 1024

_ABOUT_THE_MESSAGE = (MessageTooLarge, InvalidArgument, Unsupported)
_COUNTERS = {
    Kind.WAITING: "waiting",
    Kind.SCHEDULED: "scheduled",
    Kind.DEFERRED: "deferred",
    Kind.DEAD_LETTER: "dead_letters",
}

Watch = Callable[[QueueReport], None]


class Courier:
    def __init__(
        self, target: Side, report: QueueReport, pace: Pace, watch: Watch, *, waits_for_room: bool
    ) -> None:
        self.blocked: set[str | None] = set()
        """Sessions with something refused. Nothing more of theirs may go."""
        self._target = target
        self._report = report
        self._pace = pace
        self._watch = watch
        self._waits_for_room = waits_for_room
        self._source = report.plan.source
        self._queue = target.connection.full_name(report.plan.target.name)
        self._refused: set[str] = set()
        self._largest = BATCH_BYTES // 10

    @property
    def batch(self) -> int:
        """How many messages to take next, judging their size by the last ones."""
        return self._pace.batch(max(1, min(BATCH_MESSAGES, BATCH_BYTES // self._largest)))

    @property
    def carries_state(self) -> bool:
        return self._source.sessions and self._target.capabilities.supports("session_state")

    def may_send(self, parcel: Parcel) -> bool:
        if parcel.key in self._refused:
            return False
        return parcel.kind is Kind.DEAD_LETTER or parcel.message.session_id not in self.blocked

    async def deliver(self, parcels: Sequence[Parcel], arrived: list[Parcel]) -> None:
        """Add to `arrived` what the target has, so that the caller knows even after an error."""
        if not (parcels := [parcel for parcel in parcels if self.may_send(parcel)]):
            return
        self._largest = max(1, *(parcel.size for parcel in parcels))
        if delay := self._pace.delay(len(parcels)):
            await self._target.pause(delay)
        if len(parcels) > 1:
            try:
                return await self._send(parcels, arrived)
            except (*_ABOUT_THE_MESSAGE, QueueFull, BatchFailed) as error:
                if isinstance(error, BatchFailed) and isinstance(error, TransientError):
                    raise
        for parcel in parcels:
            if parcel not in arrived and self.may_send(parcel):
                await self._send_alone(parcel, arrived)

    async def deliver_state(self, session_id: str, state: bytes, *, replace: bool = False) -> bool:
        """False if it was refused. Raises `SessionLocked` while a consumer holds the session."""
        target = self._target
        if (session := await target.accept(self._queue, session_id, 0)) is None:
            raise SessionLocked(f"a consumer holds session {session_id!r} at the target")
        try:
            present = await target.state_of(session)
            if present not in (None, state) and not replace:
                raise InvalidArgument("the session has another state at the target")
            if present != state:
                await target.set_state(session, state)
        except _ABOUT_THE_MESSAGE as error:
            self.blocked.add(session_id)
            self._record(Refusal(None, session_id, str(error)))
            return False
        finally:
            await target.close_session(session)
        self._report.session_states += 1
        return True

    async def _send_alone(self, parcel: Parcel, arrived: list[Parcel]) -> None:
        message = parcel.message
        while True:
            try:
                return await self._send([parcel], arrived)
            except QueueFull as error:
                if not self._waits_for_room or self._target.stop.is_set():
                    raise
                self._target.warn(f"waiting for room in {self._queue}: {error}")
                await self._target.pause(1)
            except _ABOUT_THE_MESSAGE as error:
                self._refused.add(parcel.key)
                # The other kinds do not stand in their session's line.
                if self._source.sessions and parcel.kind is Kind.WAITING:
                    self.blocked.add(message.session_id)
                return self._record(Refusal(message.message_id, message.session_id, str(error)))

    async def _send(self, parcels: Sequence[Parcel], arrived: list[Parcel]) -> None:
        can_defer = self._target.capabilities.supports("defer")
        pairs = [
            parcel.outgoing(
                self._source, can_defer=can_defer, any_fields=self._target.traits.accepts_any_fields
            )
            for parcel in parcels
        ]
        messages, relays = zip(*pairs, strict=True)
        send = self._target.provider.send
        try:
            results = await self._target.ask(lambda r: send(self._queue, messages, r, relays))
        except BatchFailed as error:
            self._count(parcels, error.outcomes, arrived)
            if len(parcels) == 1 and error.outcomes and isinstance(error.outcomes[0], Exception):
                raise error.outcomes[0] from None
            raise
        self._count(parcels, results, arrived)

    def _count(
        self, parcels: Sequence[Parcel], outcomes: Sequence[object], arrived: list[Parcel]
    ) -> None:
        report = self._report
        for parcel, outcome in zip(parcels, outcomes, strict=False):
            if not isinstance(outcome, SendResult):
                continue
            arrived.append(parcel)
            counter = "repeats" if outcome.duplicate else _COUNTERS[parcel.kind]
            setattr(report, counter, getattr(report, counter) + 1)
            if parcel.kind is Kind.DEFERRED and outcome.sequence_number is not None:
                log.info(
                    "%s: deferred message %r had sequence number %s, and now has %s",
                    self._source.name,
                    outcome.message_id,
                    parcel.message.sequence_number,
                    outcome.sequence_number,
                )
        report.drained_at = None
        self._watch(report)

    def _record(self, refusal: Refusal) -> None:
        self._report.refusals.append(refusal)
        self._watch(self._report)
        if len(self._report.refusals) >= MAX_REFUSALS:
            raise Unsupported(f"stopped after {MAX_REFUSALS:,} refusals by the target")
