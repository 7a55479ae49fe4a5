"""An AMQP session: its links, its transfer windows and its unsettled deliveries."""

from __future__ import annotations

from collections import OrderedDict, deque
from typing import Any, Protocol

from queue_runtime._protocols.amqp import errors
from queue_runtime._protocols.amqp.codec import encode
from queue_runtime._protocols.amqp.composite import typed
from queue_runtime._protocols.amqp.errors import AmqpError
from queue_runtime_broker.frontends.amqp import performatives as p
from queue_runtime_broker.frontends.amqp.frames import (
    encode_disposition,
    encode_frame,
    encode_transfer,
)
from queue_runtime_broker.frontends.amqp.limits import Limits
from queue_runtime_broker.frontends.amqp.link import (
    SERIAL_MASK,
    Disposed,
    Event,
    FlowChanged,
    IncomingLink,
    Link,
    LinkRequested,
    OutgoingLink,
    remaining,
)
from queue_runtime_broker.frontends.amqp.spacer import Spacer

# Link credit and TCP limit what a peer sends, so the window only has to stay open.
WINDOW = 65_536
_TRANSFER_OVERHEAD_BYTES = 96
_MAX_HELD_CONTROL_FRAMES = 1_000


class SessionOwner(Protocol):
    """What a session needs from its connection, which applies the limits to all sessions."""

    limits: Limits
    peer_frame_bytes: int
    sessions: dict[int, Session]
    link_count: int
    unsettled_count: int

    def emit(self, event: Event) -> None: ...
    def count_partial(self, change: int) -> None: ...
    def write(self, data: bytes) -> None: ...
    def close(self, error: AmqpError | None = None) -> None: ...


class Session:
    """A session answers on the same channel number that the peer chose for it."""

    def __init__(self, connection: SessionOwner, channel: int, begin: p.Begin) -> None:
        self.connection = connection
        self.channel = channel
        self.links: dict[int, Link] = {}
        self._next_incoming_id = begin.next_outgoing_id
        self._incoming_window = WINDOW
        self._next_outgoing_id = 0
        self._peer_window = begin.incoming_window
        self._next_delivery_id = 0
        self._unsettled: OrderedDict[int, tuple[OutgoingLink, bytes]] = OrderedDict()
        # Transfers wait here while the peer's window is closed, and later frames wait behind them.
        self._held: deque[Any] = deque()
        self._held_control_frames = 0
        self._spacer: Spacer | None = None
        self.write(p.Begin(channel, 0, WINDOW, WINDOW, connection.limits.links - 1))

    @property
    def has_window(self) -> bool:
        return self._peer_window > 0 and self.room_for(1) > 0

    def room_for(self, credit: int) -> int:
        """How much of a link's credit can be used now, if each delivery may need a gap filled."""
        if self._spacer is None or self._spacer.ended:
            return credit
        return min(credit, self._spacer.credit, self._peer_window // 2)

    def space_deliveries(self) -> None:
        """From now on, give no two unsettled deliveries consecutive ids."""
        if self._spacer is None:
            # The peer was told to choose its handles below this one.
            self._spacer = Spacer(self, self.connection.limits.links)

    def on_frame(self, performative: Any, payload: bytes) -> None:
        match performative:
            case p.Disposition():
                self._on_disposition(performative)
            case p.Transfer():
                self._on_transfer(performative, payload)
            case p.Flow():
                self._on_flow(performative)
            case p.Attach():
                self._on_attach(performative)
            case p.Detach():
                self._on_detach(performative)
            case _:
                raise AmqpError(errors.ILLEGAL_STATE, "a frame does not belong in a session")

    def end(self) -> None:
        self.connection.unsettled_count -= len(self._unsettled)
        self.connection.link_count -= len(self.links)
        self._unsettled.clear()
        self._held.clear()
        for link in self.links.values():
            link.end()
        self.links.clear()

    def emit(self, event: Event) -> None:
        self.connection.emit(event)

    def count_partial(self, change: int) -> None:
        self.connection.count_partial(change)

    def write(self, performative: Any) -> None:
        self.connection.write(encode_frame(self.channel, performative))

    def write_disposition(self, role: bool, delivery_id: int, settled: bool, state: Any) -> None:
        self.connection.write(encode_disposition(self.channel, role, delivery_id, settled, state))

    def write_in_order(self, performative: Any) -> None:
        """Write a frame that has to follow every transfer made so far."""
        if not self._held:
            self._write_control(performative)
        elif self._held_control_frames < _MAX_HELD_CONTROL_FRAMES:
            self._held_control_frames += 1
            self._held.append(performative)
        else:
            self.connection.close(
                AmqpError(errors.RESOURCE_LIMIT_EXCEEDED, "a session's window stays closed")
            )

    def write_flow(self, handle: int, delivery_count: int, credit: int, drain: bool) -> None:
        self.write_in_order(
            p.Flow(handle=handle, delivery_count=delivery_count, link_credit=credit, drain=drain)
        )

    def transfer(self, link: OutgoingLink, tag: bytes, payload: bytes, settled: bool) -> None:
        if (
            self._spacer is not None
            and not settled
            and (self._next_delivery_id - 1) & SERIAL_MASK in self._unsettled
        ):
            self._spacer.fill_gap()
        delivery_id = self._next_delivery_id
        self._next_delivery_id = (delivery_id + 1) & SERIAL_MASK
        if not settled:
            self._remember(delivery_id, link, tag)
        room = self.connection.peer_frame_bytes - _TRANSFER_OVERHEAD_BYTES
        for start in range(0, len(payload) or 1, room):
            part, more = payload[start : start + room], start + room < len(payload)
            self._held.append(
                encode_transfer(self.channel, link.handle, delivery_id, tag, settled, more, part)
            )
        self._write_held()

    def forget_delivery(self, delivery_id: int) -> None:
        if self._unsettled.pop(delivery_id, None) is not None:
            self.connection.unsettled_count -= 1

    def forget_deliveries(self, link: OutgoingLink) -> None:
        for delivery_id in [i for i, (owner, _) in self._unsettled.items() if owner is link]:
            self.forget_delivery(delivery_id)

    def _remember(self, delivery_id: int, link: OutgoingLink, tag: bytes) -> None:
        self._unsettled[delivery_id] = link, tag
        connection = self.connection
        if connection.unsettled_count < connection.limits.unsettled:
            connection.unsettled_count += 1
        else:
            fullest = max(connection.sessions.values(), key=lambda one: len(one._unsettled))
            fullest._unsettled.popitem(last=False)

    def _write_control(self, performative: Any) -> None:
        if isinstance(performative, p.Flow):
            self._incoming_window = WINDOW
            performative.next_incoming_id = self._next_incoming_id
            performative.next_outgoing_id = self._next_outgoing_id
            performative.incoming_window = performative.outgoing_window = WINDOW
        self.write(performative)

    def _write_held(self) -> None:
        while self._held:
            if not isinstance(self._held[0], bytes):
                self._held_control_frames -= 1
                self._write_control(self._held.popleft())
            elif self._peer_window > 0:
                self._peer_window -= 1
                self._next_outgoing_id = (self._next_outgoing_id + 1) & SERIAL_MASK
                self.connection.write(self._held.popleft())
            else:
                return

    def _link(self, handle: int) -> Link:
        if handle not in self.links:
            raise AmqpError(errors.UNATTACHED_HANDLE, f"no link has handle {handle}")
        return self.links[handle]

    def _on_attach(self, attach: p.Attach) -> None:
        limits = self.connection.limits
        if attach.handle in self.links:
            raise AmqpError(errors.HANDLE_IN_USE, f"handle {attach.handle} is in use")
        if self.connection.link_count >= limits.links:
            raise AmqpError(
                errors.RESOURCE_LIMIT_EXCEEDED, f"a connection may have {limits.links:,} links"
            )
        if len(encode(attach)) > limits.attach_bytes:
            raise AmqpError(
                errors.RESOURCE_LIMIT_EXCEEDED, f"an attach may take {limits.attach_bytes:,} bytes"
            )
        self.connection.link_count += 1
        if self._spacer is not None and attach.name == self._spacer.request.name:
            self.links[attach.handle] = self._spacer
            return
        attach.target = typed(attach.target)
        link = (OutgoingLink if attach.role == p.RECEIVER else IncomingLink)(self, attach)
        self.links[attach.handle] = link
        self.emit(LinkRequested(link))

    def _on_detach(self, detach: p.Detach) -> None:
        was_closed = not self.has_window
        link = self._link(detach.handle)
        del self.links[detach.handle]
        self.connection.link_count -= 1
        link.close(closed=detach.closed)
        if was_closed:
            self._announce_window()

    def _on_transfer(self, transfer: p.Transfer, payload: bytes) -> None:
        link = self._link(transfer.handle)
        if not isinstance(link, IncomingLink):
            raise AmqpError(errors.NOT_ALLOWED, "a receiver sent a transfer")
        self._next_incoming_id = (self._next_incoming_id + 1) & SERIAL_MASK
        self._incoming_window -= 1
        if self._incoming_window < WINDOW // 2:
            self._write_control(p.Flow())
        link.on_transfer(transfer, payload)

    def _on_flow(self, flow: p.Flow) -> None:
        was_closed = not self.has_window
        seen = flow.next_incoming_id or 0
        self._peer_window = remaining(flow.incoming_window, seen, self._next_outgoing_id)
        self._write_held()
        if flow.handle is not None:
            self._link(flow.handle).on_flow(flow)
        elif flow.echo:
            self._write_control(p.Flow())
        if was_closed:
            self._announce_window()

    def _announce_window(self) -> None:
        if self.has_window:
            for link in self.links.values():
                if isinstance(link, OutgoingLink) and link.ready:
                    self.emit(FlowChanged(link))

    def _on_disposition(self, disposition: p.Disposition) -> None:
        state = typed(disposition.state)
        undecided = state is None or isinstance(state, p.Received)
        if disposition.role == p.SENDER or (undecided and not disposition.settled):
            return
        for delivery_id in self._unsettled_between(disposition.first, disposition.last):
            link, tag = self._unsettled[delivery_id]
            # After a rollback, the peer may give the delivery another outcome.
            if disposition.settled or not isinstance(state, p.TransactionalState):
                self.forget_delivery(delivery_id)
            if not undecided:
                self.connection.emit(Disposed(link, delivery_id, tag, disposition.settled, state))

    def _unsettled_between(self, first: int, last: int | None) -> list[int]:
        if last is None or last == first:
            return [first] if first in self._unsettled else []
        span = (last - first) & SERIAL_MASK
        if span >= len(self._unsettled):
            return [i for i in self._unsettled if (i - first) & SERIAL_MASK <= span]
        named = ((first + offset) & SERIAL_MASK for offset in range(span + 1))
        return [i for i in named if i in self._unsettled]
