"""A link that receives, for any number of tasks at once.

Its credit is exactly what the waiting callers have asked for. When one stops waiting, the link is
drained before that caller returns, so no message is ever locked to a receiver that is not there.
Azure can be slow to answer a drain, so a caller that already has messages waits only briefly.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from azure.servicebus._pyamqp.error import AMQPError
from azure.servicebus._pyamqp.outcomes import Accepted, Modified, Rejected, Released
from azure.servicebus._pyamqp.performatives import DispositionFrame, FlowFrame

from queue_runtime._model.arguments import Action, Settlement
from queue_runtime._providers.servicebus import codec
from queue_runtime._providers.servicebus.entity_connection import EntityConnection, Frame
from queue_runtime._providers.servicebus.failures import translated
from queue_runtime.errors import QueueError

_COUNT_MODULUS = 2**32
_GRACE_SECONDS = 2


class Transfer(NamedTuple):
    delivery_id: int
    token: UUID
    payload: bytes


@dataclass(slots=True, eq=False)
class _PendingReceive:
    count: int
    answered: asyncio.Future[None]
    transfers: list[Transfer] = field(default_factory=list)
    is_due: bool = False
    is_drained: bool = False
    """Whether this caller's wait had ended when the current drain began, so the drain ends it."""


class ReceiverLink(EntityConnection):
    keeps_order = False
    session_wait: float | None = None
    """How long the service should wait for a free session, if no session id was given."""

    async def _attach(self) -> None:
        self._pending: list[_PendingReceive] = []
        self._unwanted: list[Transfer] = []
        self._parts: list[Frame] = []
        self._drain_timer: asyncio.TimerHandle | None = None
        self._last_activity_at = 0.0
        self._returned_mid_drain = False
        """Whether a session's receive returned mid-drain, so later transfers must be released."""
        self._releasing: set[int] = set()
        self._is_adjustment_scheduled = False

        def prepare(link: Any) -> None:
            link._incoming_transfer = self._on_transfer
            link._incoming_flow = self._on_flow

        wait = 0.0
        if self.session_wait is not None:
            wait = max(self.session_wait, self.min_wait)
            self._handler._link_properties[b"com.microsoft:timeout"] = codec.uint(wait * 1000 + 1)
        await self._attach_link(prepare, wait)

    @property
    def session(self) -> tuple[str, datetime]:
        """The session that the service granted, and the end of its first lock."""
        granted = self._endpoint.session
        return granted.session_id, granted.locked_until_utc

    async def take(self, count: int, wait: float) -> list[Transfer]:
        self._check_usable()
        with self._in_use():
            receive = _PendingReceive(count, self._loop.create_future())
            self._pending.append(receive)
            timer = self._loop.call_later(max(wait, self.min_wait), self._stop_waiting, receive)
            self._adjust_credit_soon()
            try:
                await receive.answered
            except asyncio.CancelledError:
                if receive in self._pending:
                    self._pending.remove(receive)
                self._unwanted += receive.transfers
                self._adjust_credit()
                raise
            finally:
                timer.cancel()
            if not receive.transfers:
                self._check_usable()
            return receive.transfers

    def _stop_waiting(self, receive: _PendingReceive) -> None:
        receive.is_due = True
        self._adjust_credit_soon()

    def _answer(self, receive: _PendingReceive) -> None:
        self._pending.remove(receive)
        if not receive.answered.done():
            receive.answered.set_result(None)

    async def _on_transfer(self, frame: Frame) -> None:
        self._parts.append(frame)
        self._last_activity_at = self._loop.time()
        more, aborted = frame[5], frame[9]
        if more and not aborted:
            return
        parts, self._parts = self._parts, []
        self._use_credit(1)
        if aborted:
            return
        payload = b"".join(part[11] for part in parts)
        transfer = Transfer(parts[0][1], UUID(bytes_le=bytes(parts[0][2])), payload)
        # Once one message is to be released, later ones must be too, to keep their order.
        if self._unwanted or self._returned_mid_drain or not self._pending:
            self._unwanted.append(transfer)
            return
        receive = self._pending[0]
        receive.transfers.append(transfer)
        if len(receive.transfers) == receive.count:
            self._answer(receive)

    async def _on_flow(self, frame: Frame) -> None:
        """A drained sender uses up the rest of its credit by advancing its count."""
        handle, count = frame[4:6]
        if handle is not None and count is not None:
            advance = (count - self._link.delivery_count) % _COUNT_MODULUS
            if advance <= self._link.current_link_credit:
                self._use_credit(advance)

    def _use_credit(self, used: int) -> None:
        link = self._link
        link.delivery_count = (link.delivery_count + used) % _COUNT_MODULUS
        link.current_link_credit = max(0, link.current_link_credit - used)
        self._adjust_credit_soon()

    def _adjust_credit_soon(self) -> None:
        """Schedule one adjustment for all the frames and callers of this event loop iteration."""
        if not self._is_adjustment_scheduled:
            self._is_adjustment_scheduled = True
            self._loop.call_soon(self._adjust_credit)

    def _adjust_credit(self) -> None:
        """Bring the credit into line with what the callers want."""
        self._is_adjustment_scheduled = False
        credit = self._link.current_link_credit
        if self.failure is not None or (credit and self._drain_timer):
            return
        if not credit:
            self._on_credit_used_up()
            if self._releasing:
                return
        wanted = sum(receive.count - len(receive.transfers) for receive in self._pending)
        if (
            self._unwanted
            or credit > wanted
            or any(each.transfers or each.is_due for each in self._pending)
        ):
            for receive in self._pending:
                receive.is_drained = receive.is_due
            self._last_activity_at = self._loop.time()
            self._watch_drain()
            self._grant(max(credit, wanted), drain=True)
        elif wanted > credit:
            self._grant(wanted, drain=False)

    def _watch_drain(self) -> None:
        silence = self._loop.time() - self._last_activity_at
        if (left := self._options.operation_timeout - silence) <= 0:
            self.fail(TimeoutError())
            return
        pause = min(left, _GRACE_SECONDS - silence % _GRACE_SECONDS)
        self._drain_timer = self._loop.call_later(pause, self._watch_drain)
        if silence >= _GRACE_SECONDS:
            for receive in [receive for receive in self._pending if receive.transfers]:
                self._returned_mid_drain = self.keeps_order
                self._answer(receive)

    def _on_credit_used_up(self) -> None:
        """Answer callers and release unwanted messages, now that no more can arrive."""
        self._returned_mid_drain = False
        if self._drain_timer is not None:
            self._drain_timer.cancel()
            self._drain_timer = None
        for receive in [
            each
            for each in self._pending
            if each.transfers or (each.is_drained and not self._unwanted)
        ]:
            self._answer(receive)
        for receive in self._pending:
            receive.is_drained = False
        if self._unwanted:
            self.release([transfer.delivery_id for transfer in self._unwanted])
            self._unwanted = []

    def _grant(self, credit: int, *, drain: bool) -> None:
        link, session = self._link, self._session
        link.current_link_credit = credit
        windows = session.incoming_window, session.next_outgoing_id, session.outgoing_window
        counts = link.handle, link.delivery_count, credit
        self._send_frames(
            FlowFrame(session.next_incoming_id, *windows, *counts, None, drain, None, None)
        )

    def fail(self, error: BaseException) -> None:
        super().fail(error)
        if self._link is not None:
            if self._drain_timer is not None:
                self._drain_timer.cancel()
            for receive in self._pending.copy():
                self._answer(receive)

    async def _finish(self) -> None:
        """Drain the link, and release the messages that waiting callers have not yet been given."""
        for receive in self._pending.copy():
            self._unwanted += receive.transfers
            receive.transfers = []
            self._answer(receive)
        self._adjust_credit()
        await self._until(lambda: not self._link.current_link_credit)
        self._adjust_credit()

    def _check_usable(self) -> None:
        self.check()
        if self.is_closing:
            raise translated(ConnectionError("the link was closed"), self.path)

    def release(self, delivery_ids: Sequence[int]) -> None:
        """Release deliveries. If the release is lost, their locks expire.

        A session gets no more credit until the service confirms the release or a grace period
        ends. Otherwise a later message could overtake a released one.
        """
        self._dispose(delivery_ids, Released(), settled=not self.keeps_order)
        if self.keeps_order and self.failure is None:
            self._releasing.update(delivery_ids)
            for delivery_id in delivery_ids:
                released = partial(self._on_released, delivery_id)
                self._expect(delivery_id).add_done_callback(released)
                self._loop.call_later(_GRACE_SECONDS, released)

    def _on_released(self, delivery_id: int, *_: object) -> None:
        self._outcomes.pop(delivery_id, None)
        self._releasing.discard(delivery_id)
        self._adjust_credit_soon()

    async def settle(
        self, delivery_ids: Sequence[int], settlement: Settlement
    ) -> list[QueueError | None]:
        """Return the service's error for each delivery, or None if it was settled."""
        state = _outcome_for(settlement)
        with self._awaiting_answer():
            outcomes = list(map(self._expect, delivery_ids))
            self._dispose(delivery_ids, state, settled=False)
            expected = type(state).__name__.lower()
            return [self._problem_with(await outcome, expected) for outcome in outcomes]

    def _dispose(self, delivery_ids: Sequence[int], state: Any, *, settled: bool) -> None:
        role = self._link.role
        self._send_frames(
            *(DispositionFrame(role, id_, None, settled, state, None) for id_ in delivery_ids)
        )


def _outcome_for(settlement: Settlement) -> Any:
    if settlement.action is Action.COMPLETE:
        return Accepted()
    if settlement.action is not Action.DEAD_LETTER:
        is_deferral = settlement.action is Action.DEFER
        return Modified(
            delivery_failed=True, undeliverable_here=is_deferral, message_annotations=None
        )
    why = {codec.REASON: settlement.reason, codec.DESCRIPTION: settlement.description}
    info = {name: text for name, text in why.items() if text is not None}
    return Rejected(error=AMQPError(b"com.microsoft:dead-letter", settlement.description, info))
