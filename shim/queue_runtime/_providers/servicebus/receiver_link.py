"""A link that receives, for any number of tasks at once.

Its credit is exactly what the waiting callers have asked for. When one stops waiting, the link is
drained before that caller returns, so no message is ever locked to a receiver that is not there.
Azure can be slow to answer a drain, so messages in hand wait only a short while for that.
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

from queue_runtime._providers.protocol import Action, Settlement
from queue_runtime._providers.servicebus import codec
from queue_runtime._providers.servicebus.failures import translated
from queue_runtime._providers.servicebus.wire import Frame, Wire
from queue_runtime.errors import QueueError

_COUNTS = 2**32
_GRACE_SECONDS = 2


class Transfer(NamedTuple):
    delivery_id: int
    token: UUID
    payload: bytes


@dataclass(slots=True, eq=False)
class _Ask:
    count: int
    answered: asyncio.Future[None]
    got: list[Transfer] = field(default_factory=list)
    is_due: bool = False
    is_drained: bool = False
    """Whether the drain in progress speaks for this caller."""


class ReceiverLink(Wire):
    keeps_order = False
    session_wait: float | None = None
    """For the next free session: how long the service is to wait for one."""

    async def _attach(self) -> None:
        self._asks: list[_Ask] = []
        self._unwanted: list[Transfer] = []
        self._parts: list[Frame] = []
        self._drain_timer: asyncio.TimerHandle | None = None
        self._heard_at = 0.0
        self._is_behind = False
        """Whether a session's holder has gone on without the rest of what the drain brings."""
        self._returning: set[int] = set()
        self._is_due_to_regulate = False

        def prepare(link: Any) -> None:
            link._incoming_transfer = self._on_transfer
            link._incoming_flow = self._on_flow

        wait = 0.0
        if self.session_wait is not None:
            wait = max(self.session_wait, self.glance)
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
            ask = _Ask(count, self._loop.create_future())
            self._asks.append(ask)
            timer = self._loop.call_later(max(wait, self.glance), self._stop_waiting, ask)
            self._regulate_soon()
            try:
                await ask.answered
            except asyncio.CancelledError:
                if ask in self._asks:
                    self._asks.remove(ask)
                self._unwanted += ask.got
                self._regulate()
                raise
            finally:
                timer.cancel()
            if not ask.got:
                self._check_usable()
            return ask.got

    def _stop_waiting(self, ask: _Ask) -> None:
        ask.is_due = True
        self._regulate_soon()

    def _answer(self, ask: _Ask) -> None:
        self._asks.remove(ask)
        if not ask.answered.done():
            ask.answered.set_result(None)

    async def _on_transfer(self, frame: Frame) -> None:
        self._parts.append(frame)
        self._heard_at = self._loop.time()
        more, aborted = frame[5], frame[9]
        if more and not aborted:
            return
        parts, self._parts = self._parts, []
        self._use_credit(1)
        if aborted:
            return
        payload = b"".join(part[11] for part in parts)
        transfer = Transfer(parts[0][1], UUID(bytes_le=bytes(parts[0][2])), payload)
        # Behind an unwanted message, a later one would arrive out of order.
        if self._unwanted or self._is_behind or not self._asks:
            self._unwanted.append(transfer)
            return
        ask = self._asks[0]
        ask.got.append(transfer)
        if len(ask.got) == ask.count:
            self._answer(ask)

    async def _on_flow(self, frame: Frame) -> None:
        """A drained sender uses up the rest of its credit by advancing its count."""
        handle, count = frame[4:6]
        if handle is not None and count is not None:
            advance = (count - self._link.delivery_count) % _COUNTS
            if advance <= self._link.current_link_credit:
                self._use_credit(advance)

    def _use_credit(self, used: int) -> None:
        link = self._link
        link.delivery_count = (link.delivery_count + used) % _COUNTS
        link.current_link_credit = max(0, link.current_link_credit - used)
        self._regulate_soon()

    def _regulate_soon(self) -> None:
        """Once, after the frames or the callers that came together."""
        if not self._is_due_to_regulate:
            self._is_due_to_regulate = True
            self._loop.call_soon(self._regulate)

    def _regulate(self) -> None:
        """Bring the credit into line with what the callers want."""
        self._is_due_to_regulate = False
        credit = self._link.current_link_credit
        if self.failure is not None or (credit and self._drain_timer):
            return
        if not credit:
            self._wind_up()
            if self._returning:
                return
        wanted = sum(ask.count - len(ask.got) for ask in self._asks)
        if self._unwanted or credit > wanted or any(a.got or a.is_due for a in self._asks):
            for ask in self._asks:
                ask.is_drained = ask.is_due
            self._heard_at = self._loop.time()
            self._watch_drain()
            self._grant(max(credit, wanted), drain=True)
        elif wanted > credit:
            self._grant(wanted, drain=False)

    def _watch_drain(self) -> None:
        silence = self._loop.time() - self._heard_at
        if (left := self._options.operation_timeout - silence) <= 0:
            self.fail(TimeoutError())
            return
        pause = min(left, _GRACE_SECONDS - silence % _GRACE_SECONDS)
        self._drain_timer = self._loop.call_later(pause, self._watch_drain)
        if silence >= _GRACE_SECONDS:
            for ask in [ask for ask in self._asks if ask.got]:
                self._is_behind = self.keeps_order
                self._answer(ask)

    def _wind_up(self) -> None:
        """With no credit left, nothing more is on its way."""
        self._is_behind = False
        if self._drain_timer is not None:
            self._drain_timer.cancel()
            self._drain_timer = None
        for ask in [a for a in self._asks if a.got or (a.is_drained and not self._unwanted)]:
            self._answer(ask)
        for ask in self._asks:
            ask.is_drained = False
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
            for ask in self._asks.copy():
                self._answer(ask)

    async def _finish(self) -> None:
        """What is on its way to callers that are still waiting goes back unseen."""
        for ask in self._asks.copy():
            self._unwanted += ask.got
            ask.got = []
            self._answer(ask)
        self._regulate()
        await self._until(lambda: not self._link.current_link_credit)
        self._regulate()

    def _check_usable(self) -> None:
        self.check()
        if self.is_closing:
            raise translated(ConnectionError("the link was closed"), self.path)

    def release(self, delivery_ids: Sequence[int]) -> None:
        """A release that is lost ends as an expired lock.

        A session gets no more credit until the service confirms it, or has had a while to: a later
        message could overtake one that is still on its way back.
        """
        self._dispose(delivery_ids, Released(), settled=not self.keeps_order)
        if self.keeps_order and self.failure is None:
            self._returning.update(delivery_ids)
            for delivery_id in delivery_ids:
                returned = partial(self._on_returned, delivery_id)
                self._expect(delivery_id).add_done_callback(returned)
                self._loop.call_later(_GRACE_SECONDS, returned)

    def _on_returned(self, delivery_id: int, *_: object) -> None:
        self._outcomes.pop(delivery_id, None)
        self._returning.discard(delivery_id)
        self._regulate_soon()

    async def settle(
        self, delivery_ids: Sequence[int], settlement: Settlement
    ) -> list[QueueError | None]:
        """What the service answered for each delivery."""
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
