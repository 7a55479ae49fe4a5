"""Converts messages to and from Service Bus's form. An envelope carries what that cannot hold.

The envelope is a JSON object in the application property `queue-runtime`, and an ordinary message
has none. Readers ignore fields they do not know; a change that an old reader would misread must
raise `v`.
"""

import contextlib
import hashlib
from dataclasses import replace
from datetime import datetime
from typing import Annotated, Any

import msgspec

from queue_runtime._model import properties as typed
from queue_runtime._model.arguments import Relay
from queue_runtime._model.failures import deliveries_in
from queue_runtime._model.limits import MAX_DELIVERY_COUNT, MAX_DURATION_SECONDS
from queue_runtime._model.messages import Message, ReceivedMessage
from queue_runtime._protocols.amqp import protocol_data as amqp_data
from queue_runtime._protocols.amqp.annotations import PARTITION_KEY
from queue_runtime._protocols.amqp.errors import AmqpError
from queue_runtime._protocols.amqp.message import Properties as Fields
from queue_runtime._protocols.amqp.message import decode_message
from queue_runtime._protocols.amqp.types import Symbol, Timestamp
from queue_runtime._providers.servicebus import codec, protocol_data
from queue_runtime._providers.servicebus.codec import Sections
from queue_runtime.errors import InvalidArgument

PROPERTY = "queue-runtime"
VERSION = 1
OUT_OF_DELIVERIES = "MaxDeliveryCountExceeded"
SCHEDULED_FOR = Symbol("x-opt-scheduled-enqueue-time")

_EXPIRED = "TTLExpiredException"
_RESERVED = (PROPERTY, codec.REASON, codec.DESCRIPTION)
_LONGEST_HEADER_TTL_MS = 2**32 - 1
_STATES: dict[object, str] = {1: "deferred", 2: "scheduled"}
_LABELS = {
    "session_id": "group_id",
    "correlation_id": "correlation_id",
    "content_type": "content_type",
    "subject": "subject",
    "reply_to": "reply_to",
}
_TEXT_FIELDS = ("message_id", "to", "reply_to_group_id", *_LABELS.values())
_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_DELIVERY_COUNT)]
_Ttl = Annotated[int, msgspec.Meta(ge=0, le=MAX_DURATION_SECONDS * 1000)]


class Envelope(msgspec.Struct, omit_defaults=True):
    """Times are milliseconds since the Unix epoch."""

    v: int
    id: str | None = None
    """The original id, if a copy was given a new one to get past duplicate detection."""
    labels: dict[str, str] = {}
    properties: dict[str, Any] = {}
    enqueued_at: int | None = None
    scheduled_for: int | None = None
    """In a copy, this and `enqueued_at` are the times of the original message."""
    ttl_ms: _Ttl | None = None
    """The original time to live, or 0 for none, if the header holds only the time remaining."""
    deliveries: _Count = 0
    """Deliveries used before this copy was made."""
    max_deliveries: _Count | None = None
    """The service counts only this copy's deliveries, so receivers enforce the queue's limit."""
    deferred: bool = False
    reason: str | None = None
    """If set, the first receiver dead-letters the message. `deferred` likewise has it deferred."""
    description: str | None = None


class _Versioned(msgspec.Struct):
    v: int


_EMPTY_ENVELOPE = Envelope(VERSION)


def wire_id(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def pack(message: Message, now_ms: int) -> Sections:
    return _with_envelope(*_packed(message, now_ms))


def pack_relayed(
    message: Message, relay: Relay, now_ms: int, *, fresh_id: bool, max_deliveries: int | None
) -> Sections:
    if relay.dead_letter_reason is not None or relay.deferred:
        message = Message._copy_of(message)
        message.delay = message.scheduled_for = None
    sections, envelope = _packed(message, now_ms)
    for name in (codec.REASON, codec.DESCRIPTION):
        # A dead letter that waits in another queue has these, and Azure's SDKs read them.
        if isinstance(text := message.properties.get(name), str):
            sections.properties[name] = text
    if relay.protocol_data and amqp_data.PROTOCOL in relay.protocol_data:
        sections.restored = amqp_data.unpacked(relay.protocol_data)
        if key := (sections.restored.annotations or {}).get(PARTITION_KEY):
            sections.annotations[Symbol(PARTITION_KEY)] = str(key)
    if fresh_id:
        _replace_id(sections, envelope, wire_id("relay", relay.key))
    envelope.deliveries, envelope.deferred = relay.deliveries_used, relay.deferred
    envelope.max_deliveries = max_deliveries if relay.deliveries_used else None
    envelope.reason, envelope.description = relay.dead_letter_reason, relay.dead_letter_description
    if relay.enqueued_at is not None:
        envelope.enqueued_at = codec.milliseconds_of(relay.enqueued_at)
        if message.scheduled_for is not None:
            envelope.scheduled_for = codec.milliseconds_of(message.scheduled_for)
    if message.ttl is not None and SCHEDULED_FOR not in sections.annotations:
        envelope.ttl_ms = round(message.ttl * 1000)
        start = max(envelope.enqueued_at or now_ms, envelope.scheduled_for or 0)
        left = start + envelope.ttl_ms - now_ms
        _set_ttl(sections, None if envelope.reason is not None else max(1, left), now_ms)
    return _with_envelope(sections, envelope)


def _packed(message: Message, now_ms: int) -> tuple[Sections, Envelope]:
    envelope, fields = Envelope(VERSION), dict[str, Any]()
    for name, field in _LABELS.items():
        if (text := getattr(message, name)) is not None:
            # A content type is a symbol, which is ASCII, and the service may drop empty labels.
            fits = name != "content_type" or text.isascii()
            if fits:
                fields[field] = Symbol(text) if name == "content_type" else text
            if not (fits and text):
                envelope.labels[name] = text
    sections = Sections(Fields(message.message_id, **fields), body=[message.body])
    for name, value in message.properties.items():
        # AMQP has binary values, but Azure refuses a message with one among its properties.
        fits = name not in _RESERVED and not isinstance(value, bytes)
        if fits:
            sections.properties[name] = codec.amqp_value(value)
        if not fits or (isinstance(value, datetime) and value.microsecond % 1000):
            envelope.properties |= typed.to_json({name: value})
    due_ms = now_ms + round((message.delay or 0) * 1000)
    if message.scheduled_for is not None:
        due_ms = codec.milliseconds_of(message.scheduled_for)
    if due_ms > now_ms:
        sections.annotations[SCHEDULED_FOR] = Timestamp(due_ms)
    if message.ttl is not None:
        _set_ttl(sections, round(message.ttl * 1000), now_ms)
    return sections, envelope


def _set_ttl(sections: Sections, ttl_ms: int | None, now_ms: int) -> None:
    """The header holds at most 49.7 days, so the creation and expiry times carry the full TTL."""
    sections.ttl_ms = ttl_ms and min(ttl_ms, _LONGEST_HEADER_TTL_MS)
    start, end = (now_ms, now_ms + ttl_ms) if ttl_ms else (None, None)
    sections.fields = replace(sections.fields, creation_time=start, absolute_expiry_time=end)


def _replace_id(sections: Sections, envelope: Envelope, fresh_id: str) -> None:
    envelope.id = envelope.id or sections.fields.message_id
    sections.fields = replace(sections.fields, message_id=fresh_id)


def _with_envelope(sections: Sections, envelope: Envelope) -> Sections:
    if envelope != _EMPTY_ENVELOPE:
        sections.properties[PROPERTY] = msgspec.json.encode(envelope).decode()
    return sections


def _parse_envelope(text: object) -> Envelope:
    if not isinstance(text, str):
        raise InvalidArgument("it is not text")
    if (version := msgspec.json.decode(text, type=_Versioned).v) != VERSION:
        raise InvalidArgument(f"it has version {version}, and this release reads {VERSION}")
    envelope = msgspec.json.decode(text, type=Envelope)
    typed.from_json(envelope.properties)
    return envelope


class StoredMessage:
    """A message as the service holds it."""

    __slots__ = ("decode_error", "envelope", "payload", "sections")

    def __init__(self, payload: bytes) -> None:
        self.payload = payload
        self.envelope = _EMPTY_ENVELOPE
        self.decode_error: str | None = None
        try:
            self.sections = codec.decoded(payload)
        except AmqpError as error:
            self.sections = Sections(body=[payload])
            self.decode_error = f"the AMQP message cannot be read: {error!r}"
        if PROPERTY in self.sections.properties:
            try:
                self.envelope = _parse_envelope(self.sections.properties[PROPERTY])
            except (InvalidArgument, msgspec.DecodeError, RecursionError) as error:
                self.decode_error = f"the {PROPERTY} property cannot be read: {error}"

    @property
    def sequence_number(self) -> int:
        return int(self.sections.annotations.get("x-opt-sequence-number", 0))

    @property
    def message_id(self) -> str:
        return self.envelope.id or codec.label(self.sections.fields.message_id) or ""

    @property
    def session_id(self) -> str | None:
        return self.envelope.labels.get("session_id", codec.label(self.sections.fields.group_id))

    @property
    def state(self) -> str:
        return _STATES.get(self.sections.annotations.get("x-opt-message-state"), "active")

    @property
    def accepted_at(self) -> datetime:
        """When the service took this copy, or when it became due."""
        return self._time("x-opt-enqueued-time") or codec.time_of(0)

    @property
    def locked_until(self) -> datetime | None:
        return self._time("x-opt-locked-until")

    @property
    def _scheduled_for(self) -> datetime | None:
        first = self.envelope.scheduled_for
        if self.envelope.enqueued_at is None or self.state == "scheduled":
            return self._time(SCHEDULED_FOR)
        return None if first is None else codec.time_of(first)

    def _time(self, annotation: str) -> datetime | None:
        value = self.sections.annotations.get(annotation)
        value = codec.time_of(value) if isinstance(value, int) else value
        return value if isinstance(value, datetime) else None

    @property
    def deliveries_used(self) -> int:
        return self.envelope.deliveries + self.sections.failed_deliveries

    @property
    def is_out_of_deliveries(self) -> bool:
        most = self.envelope.max_deliveries
        return most is not None and self.deliveries_used >= most

    @property
    def _ttl_ms(self) -> int | None:
        ttl_ms, fields = self.sections.ttl_ms, self.sections.fields
        if ttl_ms == _LONGEST_HEADER_TTL_MS:
            ttl_ms = (fields.absolute_expiry_time or 0) - (fields.creation_time or 0)
        return ttl_ms if ttl_ms and 0 < ttl_ms <= MAX_DURATION_SECONDS * 1000 else None

    @property
    def _whole_ttl_ms(self) -> int | None:
        return self._ttl_ms if self.envelope.ttl_ms is None else self.envelope.ttl_ms or None

    def message(
        self, *, dead: bool, receipt: str | None = None, locked_until: datetime | None = None
    ) -> ReceivedMessage:
        sections, envelope = self.sections, self.envelope
        properties = {
            name: codec.property_value(value)
            for name, value in sections.properties.items()
            if name != PROPERTY or self.decode_error
        }
        reason = codec.label(properties.pop(codec.REASON, None)) if dead else None
        description = codec.label(properties.pop(codec.DESCRIPTION, None)) if dead else None
        description = description or None  # The SDK may send a missing one as empty text.
        if envelope.properties:
            properties |= typed.from_json(envelope.properties)
        # The service counts only failed deliveries. Our count includes the current one.
        count = (
            self._dead_letter_count(reason, description)
            if dead
            else self.deliveries_used + bool(receipt)
        )
        ttl_ms, first = self._whole_ttl_ms, envelope.enqueued_at
        labels: dict[str, Any] = {
            name: envelope.labels.get(name, codec.label(getattr(sections.fields, field)))
            for name, field in _LABELS.items()
        }
        return ReceivedMessage(
            body=codec.body_of(sections),
            message_id=self.message_id,
            **labels,
            properties=properties,
            ttl=ttl_ms and ttl_ms / 1000,
            delay=None,
            scheduled_for=self._scheduled_for,
            sequence_number=self.sequence_number,
            delivery_count=count,
            enqueued_at=self.accepted_at if first is None else codec.time_of(first),
            locked_until=locked_until,
            receipt=receipt,
            dead_letter_reason=reason,
            dead_letter_description=description,
            state=self.state if receipt is None else "locked",
        )

    def add_protocol_data(self, message: ReceivedMessage) -> None:
        with contextlib.suppress(AmqpError):
            received = decode_message(self.payload)
            protocol_data.attach(message, received, set(self.envelope.properties))

    def _dead_letter_count(self, reason: str | None, description: str | None) -> int:
        """Count a dead letter's deliveries, except one that served only to dead-letter it."""
        envelope = self.envelope
        if envelope.reason is not None:
            return envelope.deliveries
        # The service does not count the delivery in which this library dead-lettered it.
        if reason == OUT_OF_DELIVERIES and (stated := deliveries_in(description)):
            return stated
        if reason == OUT_OF_DELIVERIES and envelope.max_deliveries:
            return min(self.deliveries_used, max(envelope.max_deliveries, envelope.deliveries))
        return self.deliveries_used + (reason not in (OUT_OF_DELIVERIES, _EXPIRED))

    def redriven(self, fresh_id: str | None, now_ms: int) -> Sections:
        """Return a copy with no dead-letter reason, no deliveries and its whole time to live."""
        sections, envelope = self._copy(fresh_id)
        for name in (codec.REASON, codec.DESCRIPTION):
            sections.properties.pop(name, None)
        _set_ttl(sections, self._whole_ttl_ms, now_ms)
        return sections if self.decode_error else _with_envelope(sections, envelope)

    def delayed(self, fresh_id: str | None, due_ms: int, max_deliveries: int | None) -> Sections:
        """Return a scheduled copy that counts this delivery and expires with the original."""
        sections, envelope = self._copy(fresh_id)
        accepted_ms = codec.milliseconds_of(self.accepted_at)
        envelope.enqueued_at = self.envelope.enqueued_at or accepted_ms
        if (scheduled_for := self._scheduled_for) is not None:
            envelope.scheduled_for = codec.milliseconds_of(scheduled_for)
        envelope.deliveries = min(self.deliveries_used + 1, MAX_DELIVERY_COUNT)
        envelope.max_deliveries = max_deliveries
        if (ttl_ms := self._ttl_ms) is not None:
            envelope.ttl_ms = self._whole_ttl_ms or 0
            due_ms = min(due_ms, accepted_ms + ttl_ms)
            _set_ttl(sections, max(1, accepted_ms + ttl_ms - due_ms), due_ms)
        sections.annotations[SCHEDULED_FOR] = Timestamp(due_ms)
        return _with_envelope(sections, envelope)

    def _copy(self, fresh_id: str | None) -> tuple[Sections, Envelope]:
        old, kept = self.sections, self.envelope
        texts: dict[str, Any] = {
            name: codec.label(getattr(old.fields, name)) for name in _TEXT_FIELDS
        }
        sections = replace(
            old,
            fields=Fields(**texts, content_encoding=old.fields.content_encoding),
            properties={
                k: v for k, v in old.properties.items() if k != PROPERTY or self.decode_error
            },
            annotations=codec.partition_key(old.annotations),
            ttl_ms=None,
        )
        envelope = Envelope(VERSION, kept.id, kept.labels, kept.properties)
        if fresh_id is not None:
            _replace_id(sections, envelope, fresh_id)
        return sections, envelope
