"""A message's content as it is stored, and as front ends give it to the engine and get it back."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct, msgpack

from queue_runtime._model import limits, validation
from queue_runtime._model import properties as typed
from queue_runtime._model.failures import out_of_deliveries
from queue_runtime._model.properties import Properties, PropertyValue
from queue_runtime.errors import MessageTooLarge, StorageError
from queue_runtime_broker.core.commands import Amendment, MessageRef, NewMessage
from queue_runtime_broker.core.state.records import (
    BUILT_IN_REASONS,
    EXPIRED_REASON,
    MAX_DELIVERIES_REASON,
    Entry,
)

_CONTENT_VERSION = b"\x01"
_MAX_NOTE_BYTES = 64 * 1024
REASON_LABEL_LENGTH = 128
_CLOCK_ERROR_MS = 2_000
"""How far two nodes may disagree about the time."""
_STATES = ("active", "locked", "scheduled", "scheduled", "deferred")


class Origin(Struct, array_like=True):
    """Where a message was last forwarded from, and why if it was a dead letter there."""

    queue: str
    sequence: int
    hops: int
    reason: str | None = None
    description: str | None = None

    @property
    def was_dead(self) -> bool:
        return self.reason is not None or self.description is not None


class Content(Struct, array_like=True, omit_defaults=True):
    """Stored by position: add fields at the end, with defaults."""

    body: bytes
    message_id: str
    sent_at: int = 0
    """When it was first sent. Schedules, redrives and forwarding leave this alone."""
    session_id: str | None = None
    properties: dict[str, Any] = {}
    correlation_id: str | None = None
    content_type: str | None = None
    subject: str | None = None
    reply_to: str | None = None
    ttl_ms: int | None = None
    scheduled_for: int = 0
    protocol_data: dict[str, bytes] = {}
    """Opaque, by protocol name."""
    origin: Origin | None = None
    system_properties: dict[str, str] = {}
    """Those that rules read and that have no field here: To, ReplyToSessionId and PartitionKey."""
    rule: str = ""
    """The rule that made this copy, if a rule's action or failure made one of its own."""


class _StoredAmendment(Struct, array_like=True, omit_defaults=True):
    """Stored by position. Earlier releases skip the fields that they do not know."""

    properties: dict[str, Any]
    reason: str | None
    description: str | None
    failure: str = ""
    """Why a delivery failed."""
    failed_at: int = 0


class Delivery(Struct):
    """A received or peeked message."""

    entry: Entry
    """`sequence`, `deliveries`, `enqueued_at`, `first_received_at`, `expires_at()` and so on."""
    content: Content
    token: bytes
    """Empty unless this call locked the message."""
    locked_until: int
    changed_properties: dict[str, Any] | None = None
    """Those set on settlement. `content.properties` includes them."""
    dead_letter_reason: str | None = None
    dead_letter_description: str | None = None

    @property
    def state(self) -> str:
        return "locked" if self.token else _STATES[self.entry.status]


_encode = msgpack.Encoder().encode
_decode_content = msgpack.Decoder(Content).decode
_decode_amendment = msgpack.Decoder(_StoredAmendment).decode


def encode_content(
    content: Content,
    *,
    size: int | None = None,
    delay_ms: int = 0,
    duplicate_keys: Sequence[tuple[str, int]] = (),
    detect_duplicates: bool = True,
) -> NewMessage:
    """`size` is what counts against the queue's limits: by default, body and properties.

    A delay counts from the commit, and `content.scheduled_for` is then only for show.
    """
    message_id, session_id = content.message_id, content.session_id
    # Only the ids reach SQL and the log as text, where one bad string would fail a whole commit.
    validation.text("message_id", message_id, limits.MAX_ID_LENGTH, empty=False)
    if session_id is not None:
        validation.text("session_id", session_id, limits.MAX_ID_LENGTH)
    return encode_checked_content(content, size, delay_ms, duplicate_keys, detect_duplicates)


def encode_checked_content(
    content: Content,
    size: int | None = None,
    delay_ms: int = 0,
    duplicate_keys: Sequence[tuple[str, int]] = (),
    detect_duplicates: bool = True,
) -> NewMessage:
    """`encode_content`, for a caller that has checked the ids already."""
    message_id, session_id = content.message_id, content.session_id
    if size is None:
        size = len(content.body) + (typed.size_of(content.properties) if content.properties else 0)
    properties = content.properties
    if properties:
        content.properties = typed.to_msgpack(properties)
    payload = _CONTENT_VERSION + _encode(content)
    content.properties = properties
    scheduled_for = 0 if delay_ms else content.scheduled_for
    # fmt: off
    return NewMessage(
        payload, size, message_id, session_id, content.ttl_ms, delay_ms, scheduled_for,
        duplicate_keys, detect_duplicates,
    )
    # fmt: on


def encode_amendment(
    reason: str | None = None,
    description: str | None = None,
    properties: Mapping[str, PropertyValue] | None = None,
) -> Amendment:
    """A dead-letter reason, properties to change, or both."""
    for name, text in (("reason", reason), ("description", description)):
        if text is not None:
            validation.text(name, text, limits.MAX_REASON_LENGTH)
    changed = typed.checked(properties or {})
    if typed.size_of(changed) > _MAX_NOTE_BYTES:
        raise MessageTooLarge(f"changed properties are limited to {_MAX_NOTE_BYTES:,} bytes")
    amendment = _StoredAmendment(typed.to_msgpack(changed), reason, description)
    return Amendment(_CONTENT_VERSION + _encode(amendment), (reason or "")[:REASON_LABEL_LENGTH])


def encode_failure(failure: str, now: int) -> Amendment:
    """The note of an abandon that says why its delivery failed."""
    amendment = _StoredAmendment({}, None, None, failure, now)
    return Amendment(_CONTENT_VERSION + _encode(amendment), failure[:REASON_LABEL_LENGTH])


def _unwrapped(payload: bytes) -> bytes:
    if payload[:1] != _CONTENT_VERSION:
        raise StorageError(
            f"a message has format {payload[0]}, which this release cannot read; upgrade it"
        )
    return payload[1:]


def decode_content(payload: bytes) -> Content:
    content = _decode_content(_unwrapped(payload))
    if content.properties:
        content.properties = typed.from_msgpack(content.properties)
    return content


def decode_amendment(payload: bytes) -> tuple[Properties, str | None, str | None]:
    """What a later revision holds: changed properties, a reason and a description."""
    amendment = _decode_amendment(_unwrapped(payload))
    return typed.from_msgpack(amendment.properties), amendment.reason, amendment.description


def decode_failure(payload: bytes) -> str:
    return _decode_amendment(_unwrapped(payload)).failure


def delivery_of(ref: MessageRef, revisions: Sequence[bytes]) -> Delivery:
    entry = ref.entry
    delivery = Delivery(entry, decode_content(revisions[0]), ref.token, ref.locked_until)
    if entry.revisions:
        _apply_amendments(delivery, revisions[1:])
    if entry.dead and not entry.explained:
        why = _built_in_reason(entry, _last_failure(entry, revisions[1:]))
        delivery.dead_letter_reason, delivery.dead_letter_description = why
    return delivery


def _apply_amendments(delivery: Delivery, payloads: Sequence[bytes]) -> None:
    changed: Properties = {}
    for payload in payloads:
        amendment = _decode_amendment(_unwrapped(payload))
        changed |= typed.from_msgpack(amendment.properties)
        explains = amendment.reason is not None or amendment.description is not None
        if explains and delivery.entry.explained:
            delivery.dead_letter_reason = amendment.reason
            delivery.dead_letter_description = amendment.description
    delivery.changed_properties = changed or None
    delivery.content.properties |= changed


def _last_failure(entry: Entry, payloads: Sequence[bytes]) -> str:
    """A redrive enqueues a message anew, and the failures before that no longer explain it."""
    for payload in reversed(payloads):
        amendment = _decode_amendment(_unwrapped(payload))
        if amendment.failure and amendment.failed_at + _CLOCK_ERROR_MS >= entry.enqueued_at:
            return amendment.failure
    return ""


def _built_in_reason(entry: Entry, failure: str) -> tuple[str | None, str | None]:
    if entry.reason == BUILT_IN_REASONS[MAX_DELIVERIES_REASON]:
        return MAX_DELIVERIES_REASON, out_of_deliveries(entry.deliveries, failure)
    if entry.reason == BUILT_IN_REASONS[EXPIRED_REASON]:
        return EXPIRED_REASON, "The message's time to live ran out."
    return None, None
