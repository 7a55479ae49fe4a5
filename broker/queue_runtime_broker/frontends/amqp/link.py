"""Links and their events: attaching, credit, drain, and messages that span frames.

Every method is safe to call on a link that has ended, and then does nothing.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Protocol

from queue_runtime._protocols.amqp import errors
from queue_runtime._protocols.amqp.composite import typed
from queue_runtime._protocols.amqp.errors import AmqpError
from queue_runtime_broker.frontends.amqp import performatives as p

SERIAL_MASK = 2**32 - 1


def remaining(granted: int, theirs: int, ours: int) -> int:
    """The unused part of a credit or window. The peer granted it when it had counted `theirs`
    transfers, and we have now counted `ours`. Both counters wrap at 32 bits."""
    used = (ours - theirs + 2**31) % 2**32 - 2**31
    return max(0, granted - used)


@dataclass(slots=True)
class LinkRequested:
    """The peer wants a link. Answer, now or later, with `link.accept` or `link.close`."""

    link: Link


@dataclass(slots=True)
class LinkEnded:
    """A link is gone, whichever side ended it. Every requested link ends exactly once."""

    link: Link


@dataclass(slots=True)
class FlowChanged:
    """A link's credit, drain flag or window has changed."""

    link: OutgoingLink


@dataclass(slots=True)
class Arrived:
    """A whole message. Answer with `link.settle`, which also gives its credit back."""

    link: IncomingLink
    delivery_id: int
    message_format: int
    settled: bool
    state: Any
    """The transfer's delivery state, which a sender sets to put the message in a transaction."""
    size: int = 0
    payload: bytes | None = None
    """None if the message was over the link's size limit, and so was not kept."""


@dataclass(slots=True)
class Disposed:
    """The peer's outcome for a message that we sent. Answer with `link.confirm`."""

    link: OutgoingLink
    delivery_id: int
    tag: bytes
    settled: bool
    state: Any


Event = LinkRequested | LinkEnded | FlowChanged | Arrived | Disposed


def _answer_to(state: Any, outcome: p.Outcome | p.Declared) -> Any:
    """An outcome in a transaction names it. A refusal takes effect at once, so it does not."""
    if not isinstance(state, p.TransactionalState):
        return outcome
    is_refusal = isinstance(outcome, p.Rejected) and outcome.error is not None
    return outcome if is_refusal else p.TransactionalState(state.txn_id, outcome)


class LinkOwner(Protocol):
    """What a link needs from its session."""

    @property
    def has_window(self) -> bool: ...
    def room_for(self, credit: int) -> int: ...
    def space_deliveries(self) -> None: ...
    def emit(self, event: Event) -> None: ...
    def count_partial(self, change: int) -> None: ...
    def write_disposition(
        self, role: bool, delivery_id: int, settled: bool, state: Any
    ) -> None: ...
    def write_in_order(self, performative: Any) -> None: ...
    def write_flow(self, handle: int, delivery_count: int, credit: int, drain: bool) -> None: ...
    def transfer(self, link: OutgoingLink, tag: bytes, payload: bytes, settled: bool) -> None: ...
    def forget_delivery(self, delivery_id: int) -> None: ...
    def forget_deliveries(self, link: OutgoingLink) -> None: ...


class Link:
    """What both directions share. Our handle for a link is the number that the peer chose."""

    def __init__(self, session: LinkOwner, request: p.Attach) -> None:
        self.session = session
        self.request = request
        self.handle = request.handle
        self.credit = 0
        self.attached = False
        self.ended = False
        self._answered = False
        self._delivery_count = 0

    @property
    def target(self) -> Any:
        return self.request.target

    def close(self, error: AmqpError | None = None, *, closed: bool = True) -> None:
        """Detach the link, or refuse it if it was never accepted."""
        if self.ended:
            return
        if not self._answered:
            self._answer(source=None, target=None)
        self.session.write_in_order(p.Detach(self.handle, closed, p.error_of(error)))
        self.end()

    def end(self) -> None:
        if not self.ended:
            self.attached, self.ended, self.credit = False, True, 0
            self.session.emit(LinkEnded(self))

    def on_flow(self, flow: p.Flow) -> None:
        if flow.echo and self.attached:
            self._write_flow()

    def _answer(self, **fields: Any) -> None:
        request = self.request
        reply = p.Attach(
            request.name,
            self.handle,
            not request.role,
            request.snd_settle_mode,
            request.rcv_settle_mode,
            request.source,
            request.target,
            initial_delivery_count=0 if request.role == p.RECEIVER else None,
        )
        self._answered = True
        self.session.write_in_order(replace(reply, **fields))

    def _write_flow(self, *, drain: bool = False) -> None:
        self.session.write_flow(self.handle, self._delivery_count, self.credit, drain)


class IncomingLink(Link):
    """A link on which the peer sends. It gets credit back as its messages are settled."""

    def __init__(self, session: LinkOwner, request: p.Attach) -> None:
        super().__init__(session, request)
        self._delivery_count = request.initial_delivery_count or 0
        self._window = 0
        self._unsettled = 0
        self._max_message_bytes = 0
        self._arriving: Arrived | None = None
        self._partial = bytearray()

    def accept(
        self, *, credit: int, max_message_bytes: int, properties: p.Fields | None = None
    ) -> None:
        if self.ended:
            return
        self._answer(max_message_size=max_message_bytes, properties=properties)
        self.attached = True
        self._max_message_bytes = max_message_bytes
        self.credit = self._window = credit
        self._write_flow()

    def settle(self, message: Arrived, outcome: p.Outcome | p.Declared) -> None:
        if self.ended:
            return
        if not message.settled:
            state = _answer_to(message.state, outcome)
            self.session.write_disposition(p.RECEIVER, message.delivery_id, True, state)
        self._release_credit()

    def reject(self, message: Arrived, error: AmqpError) -> None:
        self.settle(message, p.Rejected(p.error_of(error)))
        if message.settled:
            # A sender that settles in advance reads no outcomes, but it does see a detach.
            self.close(error)

    def end(self) -> None:
        self._take_partial()
        super().end()

    def on_transfer(self, transfer: p.Transfer, payload: bytes) -> None:
        if self.ended:
            return  # The peer sent this before it saw our detach.
        message = self._arriving or self._start(transfer)
        message.settled = message.settled or bool(transfer.settled)
        message.size += len(payload)
        fits = message.size <= self._max_message_bytes
        self._arriving = message if transfer.more and not transfer.aborted else None
        if self._arriving and fits:
            self._partial += payload
            self.session.count_partial(len(payload))
            return
        earlier = self._take_partial()
        if transfer.aborted:
            self._release_credit()
        elif not transfer.more:
            message.payload = earlier + payload if fits else None
            self.session.emit(message)

    def _start(self, transfer: p.Transfer) -> Arrived:
        if transfer.delivery_id is None:
            raise AmqpError(errors.INVALID_FIELD, "a message's first transfer has no delivery-id")
        if self.credit <= 0:
            raise AmqpError(errors.TRANSFER_LIMIT_EXCEEDED, "a message was sent without credit")
        self.credit -= 1
        self._unsettled += 1
        self._delivery_count = (self._delivery_count + 1) & SERIAL_MASK
        message_format = transfer.message_format or 0
        return Arrived(self, transfer.delivery_id, message_format, False, typed(transfer.state))

    def _take_partial(self) -> bytes:
        if not self._partial:
            return b""
        taken, self._partial = bytes(self._partial), bytearray()
        self.session.count_partial(-len(taken))
        return taken

    def _release_credit(self) -> None:
        self._unsettled -= 1
        free = self._window - self._unsettled
        if free - self.credit >= self._window / 2:
            self.credit = free
            self._write_flow()


class OutgoingLink(Link):
    """A link on which we send, within the credit that the peer has granted."""

    def __init__(self, session: LinkOwner, request: p.Attach) -> None:
        super().__init__(session, request)
        self.draining = False
        self.grants = 0
        """How many times the peer has set the credit."""
        self.presettled = request.snd_settle_mode == p.SEND_SETTLED

    @property
    def ready(self) -> bool:
        """Whether a message sent now would leave at once."""
        return self.attached and self.credit > 0 and self.session.has_window

    @property
    def room(self) -> int:
        """How many messages may be sent now."""
        return self.session.room_for(self.credit)

    def accept(self, *, source: p.Source | None = None, properties: p.Fields | None = None) -> None:
        if not self.ended:
            self._answer(source=source or self.request.source, properties=properties)
            self.attached = True

    def space_deliveries(self) -> None:
        if not self.ended:
            self.session.space_deliveries()

    def send(self, tag: bytes, payload: bytes, *, settled: bool = False) -> None:
        if self.attached:
            self.credit = max(0, self.credit - 1)
            self._delivery_count = (self._delivery_count + 1) & SERIAL_MASK
            self.session.transfer(self, tag, payload, settled or self.presettled)

    def finish_drain(self) -> None:
        """Answer a drain request: discard the unused credit and tell the peer."""
        if self.attached and self.draining:
            self._delivery_count = (self._delivery_count + self.credit) & SERIAL_MASK
            self.credit, self.draining = 0, False
            self._write_flow(drain=True)

    def confirm(self, disposed: Disposed, outcome: p.Outcome, *, settled: bool = True) -> None:
        """Leave it unsettled while a rollback could give the peer a second chance to settle it."""
        if self.attached and not disposed.settled:
            state = _answer_to(disposed.state, outcome)
            self.session.write_disposition(p.SENDER, disposed.delivery_id, settled, state)
            if settled:
                self.session.forget_delivery(disposed.delivery_id)

    def end(self) -> None:
        if not self.ended:
            self.session.forget_deliveries(self)
        super().end()

    def on_flow(self, flow: p.Flow) -> None:
        if self.ended:
            return
        if flow.link_credit is not None:
            self.grants += 1
            seen = flow.delivery_count or 0
            self.credit = remaining(flow.link_credit, seen, self._delivery_count)
        self.draining = flow.drain
        super().on_flow(flow)
        self.session.emit(FlowChanged(self))
