"""One AMQP connection as a state machine: bytes and time in, events and bytes out.

    SASL header -> sasl-init -> AMQP header -> open -> sessions and links -> close

A peer may skip SASL. A protocol error closes the connection and raises nothing to the owner. The
peer is sent the error if the handshake has come far enough to carry one.
"""

import enum
from collections import deque
from collections.abc import Callable, Mapping

from queue_runtime._protocols.amqp import errors
from queue_runtime._protocols.amqp.errors import AmqpError
from queue_runtime._protocols.amqp.types import Array, Symbol
from queue_runtime_broker.frontends.amqp import frames
from queue_runtime_broker.frontends.amqp import performatives as p
from queue_runtime_broker.frontends.amqp.frames import Frame, FrameReader, encode_frame
from queue_runtime_broker.frontends.amqp.limits import Limits
from queue_runtime_broker.frontends.amqp.link import Event
from queue_runtime_broker.frontends.amqp.session import Session

Mechanisms = Mapping[str, Callable[[bytes], bool]]
"""The SASL mechanisms on offer, each with a function that checks the initial response."""


class Phase(enum.Enum):
    FIRST_HEADER = enum.auto()
    SASL = enum.auto()
    SECOND_HEADER = enum.auto()
    OPENING = enum.auto()
    OPEN = enum.auto()
    CLOSED = enum.auto()


_AWAITING_HEADER = (Phase.FIRST_HEADER, Phase.SECOND_HEADER)
_SASL, _OPENING = Phase.SASL, Phase.OPENING


class Connection:
    """`on_output` is called when output starts to wait, and when the connection closes."""

    def __init__(
        self,
        container_id: str,
        mechanisms: Mechanisms,
        limits: Limits,
        now: float,
        on_output: Callable[[], None] = lambda: None,
    ) -> None:
        self.limits = limits
        self.phase = Phase.FIRST_HEADER
        self.closed = False
        self.error: AmqpError | None = None
        self.peer_frame_bytes = frames.MIN_FRAME_BYTES
        self.peer_properties: p.Fields = {}
        self.sessions: dict[int, Session] = {}
        self.link_count = 0
        self.unsettled_count = 0
        self._container_id = container_id
        self._mechanisms = mechanisms
        self._on_output = on_output
        self._reader = FrameReader(limits.frame_bytes)
        self._events: deque[Event] = deque()
        self._output: list[bytes] = []
        self._partial_bytes = 0
        self._heartbeat_seconds: float | None = None
        self._started_at = self._heard_at = self._frame_began_at = self._heartbeat_at = now

    def feed(self, data: bytes, now: float) -> None:
        if self.closed:
            return
        if not len(self._reader):
            self._frame_began_at = now
        self._heard_at = now
        self._reader.feed(data)

    def next_event(self) -> Event | None:
        """Read frames until one makes an event, so that the owner acts before the next is read."""
        try:
            while not self._events and not self.closed and self._step():
                self._frame_began_at = self._heard_at
        except AmqpError as error:
            self.close(error)
        return self._events.popleft() if self._events else None

    def take_output(self) -> bytes:
        output = b"".join(self._output)
        self._output.clear()
        return output

    def reset_read_timeouts(self, now: float) -> None:
        """Call this while reading is paused, so that the peer is not timed out for our delay."""
        self._heard_at = self._frame_began_at = now

    def tick(self, now: float) -> float:
        """Enforce timeouts and send heartbeats. Returns the time to call again by."""
        limits = self.limits
        deadline, condition = self._heard_at + limits.idle_seconds, errors.CONNECTION_FORCED
        reason = f"nothing arrived for {limits.idle_seconds:g} seconds"
        if self.phase is not Phase.OPEN:
            deadline = self._started_at + limits.stall_seconds
            reason = f"the connection was not opened within {limits.stall_seconds:g} seconds"
        elif len(self._reader):
            deadline, condition = self._frame_began_at + limits.stall_seconds, errors.FRAMING_ERROR
            reason = f"a frame did not arrive whole within {limits.stall_seconds:g} seconds"
        if now >= deadline:
            self.close(AmqpError(condition, reason))
        if self._heartbeat_seconds is not None:
            if now >= self._heartbeat_at:
                self.write(frames.HEARTBEAT)
                self._heartbeat_at = now + self._heartbeat_seconds
            deadline = min(deadline, self._heartbeat_at)
        return min(deadline, now + limits.stall_seconds)

    def close(self, error: AmqpError | None = None) -> None:
        if self.closed:
            return
        if self.phase is Phase.OPENING:
            self._write_open()  # AMQP allows a close only after an open.
        if self.phase in (Phase.OPENING, Phase.OPEN):
            self.write(encode_frame(0, p.Close(p.error_of(error))))
        self.phase, self.closed, self.error = Phase.CLOSED, True, error
        self._reader.clear()
        for session in self.sessions.values():
            session.end()
        self.sessions.clear()
        self._on_output()

    def write(self, data: bytes) -> None:
        if not self.closed:
            self._output.append(data)
            if len(self._output) == 1:
                self._on_output()

    def emit(self, event: Event) -> None:
        self._events.append(event)

    def count_partial(self, change: int) -> None:
        self._partial_bytes += change
        if change > 0 and self._partial_bytes > self.limits.partial_bytes:
            raise AmqpError(
                errors.RESOURCE_LIMIT_EXCEEDED,
                f"unfinished messages may take {self.limits.partial_bytes:,} bytes",
            )

    def _step(self) -> bool:
        if self.phase in _AWAITING_HEADER:
            header = self._reader.protocol_header()
            if header is not None:
                self._on_header(header)
            return header is not None
        frame = self._reader.frame()
        if frame is None:
            return False
        in_sasl = self.phase is _SASL
        if frame.kind != (frames.SASL_FRAME if in_sasl else frames.AMQP_FRAME):
            raise AmqpError(errors.FRAMING_ERROR, f"a frame of type {frame.kind} is out of place")
        if in_sasl:
            self._on_sasl(frame.performative)
        elif frame.performative is not None:
            self._on_frame(frame)
        return True

    def _on_header(self, header: bytes) -> None:
        first = self.phase is Phase.FIRST_HEADER
        if header == frames.AMQP_HEADER:
            self.write(header)
            self.phase = Phase.OPENING
        elif header == frames.SASL_HEADER and first:
            offer = p.SaslMechanisms(Array(Symbol, list(self._mechanisms)))
            self.write(header + encode_frame(0, offer, kind=frames.SASL_FRAME))
            self.phase = Phase.SASL
        else:
            self.write(frames.SASL_HEADER if first else frames.AMQP_HEADER)
            raise AmqpError(errors.NOT_IMPLEMENTED, "the protocol header is not that of AMQP 1.0")

    def _on_sasl(self, init: object) -> None:
        if not isinstance(init, p.SaslInit):
            raise AmqpError(errors.ILLEGAL_STATE, "the first SASL frame must be sasl-init")
        check = self._mechanisms.get(init.mechanism)
        passed = check is not None and check(init.initial_response or b"")
        outcome = p.SaslOutcome(p.SASL_OK if passed else p.SASL_REFUSED)
        self.write(encode_frame(0, outcome, kind=frames.SASL_FRAME))
        if not passed:
            raise AmqpError(errors.UNAUTHORIZED_ACCESS, "SASL authentication failed")
        self.phase = Phase.SECOND_HEADER

    def _on_frame(self, frame: Frame) -> None:
        performative, channel = frame.performative, frame.channel
        if type(performative).__module__ != p.__name__:
            raise errors.DecodeError("a frame's body is not a performative")
        if self.phase is _OPENING:
            self._on_open(performative)
        elif isinstance(performative, p.Close):
            self.close()
        elif isinstance(performative, p.Begin):
            self._on_begin(channel, performative)
        elif channel not in self.sessions:
            raise AmqpError(errors.ILLEGAL_STATE, f"channel {channel} has no session")
        elif isinstance(performative, p.End):
            self.sessions.pop(channel).end()
            self.write(encode_frame(channel, p.End()))
        else:
            self.sessions[channel].on_frame(performative, frame.payload)

    def _on_open(self, request: object) -> None:
        if not isinstance(request, p.Open):
            raise AmqpError(errors.ILLEGAL_STATE, "the first frame must be open")
        if request.max_frame_size < frames.MIN_FRAME_BYTES:
            raise AmqpError(errors.INVALID_FIELD, "max-frame-size is under AMQP's minimum of 512")
        if request.idle_time_out:
            # A third of the peer's limit leaves room for a busy event loop at either end.
            self._heartbeat_seconds = max(
                request.idle_time_out / 3000, self.limits.min_heartbeat_seconds
            )
            self._heartbeat_at = self._heard_at + self._heartbeat_seconds
        self.peer_frame_bytes = min(request.max_frame_size, self.limits.frame_bytes)
        self.peer_properties = request.properties or {}
        self._write_open()
        self.phase = Phase.OPEN

    def _write_open(self) -> None:
        reply = p.Open(
            self._container_id,
            max_frame_size=self.limits.frame_bytes,
            channel_max=self.limits.sessions - 1,
            # The standard asks for half of the real limit to be announced.
            idle_time_out=int(self.limits.idle_seconds * 500),
        )
        self.write(encode_frame(0, reply))

    def _on_begin(self, channel: int, begin: p.Begin) -> None:
        if channel in self.sessions or begin.remote_channel is not None:
            raise AmqpError(errors.ILLEGAL_STATE, f"a session cannot begin on channel {channel}")
        if channel >= self.limits.sessions:
            raise AmqpError(errors.FRAMING_ERROR, f"channel {channel} is over channel-max")
        self.sessions[channel] = Session(self, channel, begin)
