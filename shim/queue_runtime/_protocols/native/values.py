"""The shim's types as they travel.

Each is a MessagePack array. A later release may append fields that have defaults, and an earlier
one ignores them; any other change needs a new subprotocol.
"""

import dataclasses
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Self, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import asdict

from queue_runtime._model import properties
from queue_runtime._model.broker_capabilities import AfterUpgrade
from queue_runtime._model.capabilities import FEATURES, Capabilities, Support
from queue_runtime._model.definitions import QueueDefinition, QueueStats, settings_of
from queue_runtime._model.history import PastQueue
from queue_runtime._model.limits import MAX_BATCH_MESSAGES
from queue_runtime._model.messages import Message, ReceivedMessage, SendResult, relayed_message
from queue_runtime.errors import InvalidArgument, Unsupported

_SETTINGS = tuple(field.name for field in dataclasses.fields(QueueDefinition))

T = TypeVar("T")

# The length is checked before the list is built, so a small call cannot take much memory.
Batch = Annotated[list[T], Meta(max_length=MAX_BATCH_MESSAGES)]


class Value(Struct, array_like=True, gc=False):
    pass


class Greeting(Value):
    provider: str
    limits: dict[str, int | float]
    support: dict[str, str]
    notes: dict[str, str]
    after_upgrade: bool = False

    @classmethod
    def of(cls, capabilities: Capabilities) -> Self:
        support = {feature: level.value for feature, level in capabilities.items()}
        later = isinstance(capabilities, AfterUpgrade)
        return cls(capabilities.provider, capabilities.limits, support, capabilities.notes, later)

    def capabilities(self) -> Capabilities:
        """A feature that the server does not list is unsupported."""

        def notes_for(level: Support) -> dict[str, str]:
            return {
                feature: self.notes.get(feature, "upgrade the server")
                for feature in FEATURES
                if self.support.get(feature, Support.UNSUPPORTED) == level
            }

        return (AfterUpgrade if self.after_upgrade else Capabilities)(
            self.provider,
            limits=self.limits,
            emulated=notes_for(Support.EMULATED),
            unsupported=notes_for(Support.UNSUPPORTED),
        )


class Sent(Value):
    """A `Message`."""

    body: bytes
    message_id: str | None
    session_id: str | None
    correlation_id: str | None
    content_type: str | None
    subject: str | None
    reply_to: str | None
    properties: dict[str, Any] | None
    ttl: float | None
    delay: float | None
    scheduled_for: datetime | None

    @classmethod
    def of(cls, message: Message) -> Self:
        return cls(
            message.body,
            message.message_id,
            message.session_id,
            message.correlation_id,
            message.content_type,
            message.subject,
            message.reply_to,
            properties.to_msgpack(message.properties) if message.properties else None,
            message.ttl,
            message.delay,
            message.scheduled_for,
        )

    def message(self, *, relayed: bool = False) -> Message:
        """Checks every field, since a server cannot trust its clients to have done so.

        Call it once: it decodes the properties in place.
        """
        try:
            self.properties = properties.from_msgpack(self.properties) if self.properties else None
        except ValueError:
            raise InvalidArgument("a property holds an unknown extension type") from None
        if relayed:
            return relayed_message(**asdict(self))
        return Message._copy_of(self)  # type: ignore[arg-type]


class Delivered(Value):
    """A `ReceivedMessage`."""

    sent: Sent
    sequence_number: int | None
    delivery_count: int
    enqueued_at: datetime
    locked_until: datetime | None
    receipt: str | None
    dead_letter_reason: str | None
    dead_letter_description: str | None
    state: str
    route: str = ""
    protocol_data: Mapping[str, bytes] | None = None

    @classmethod
    def of(cls, message: ReceivedMessage) -> Self:
        return cls(
            Sent.of(message),
            message.sequence_number,
            message.delivery_count,
            message.enqueued_at,
            message.locked_until,
            message.receipt,
            message.dead_letter_reason,
            message.dead_letter_description,
            message.state,
            message._route,
            message._protocol_data,
        )

    def message(self) -> ReceivedMessage:
        sent = self.sent
        return ReceivedMessage(
            sent.body,
            sent.message_id or "",
            sent.session_id,
            sent.correlation_id,
            sent.content_type,
            sent.subject,
            sent.reply_to,
            properties.from_msgpack(sent.properties) if sent.properties else {},
            sent.ttl,
            sent.delay,
            sent.scheduled_for,
            self.sequence_number,
            self.delivery_count,
            self.enqueued_at,
            self.locked_until,
            self.receipt,
            self.dead_letter_reason,
            self.dead_letter_description,
            self.state,
            self.route,
            self.protocol_data,
        )


class Accepted(Value):
    """A `SendResult`."""

    message_id: str
    sequence_number: int | None
    duplicate: bool | None

    @classmethod
    def of(cls, result: SendResult) -> Self:
        return cls(result.message_id, result.sequence_number, result.duplicate)

    def result(self) -> SendResult:
        return SendResult(self.message_id, self.sequence_number, self.duplicate)


class Past(Value):
    """A `PastQueue`."""

    time: datetime
    settings: dict[str, Any]
    stats: QueueStats

    @classmethod
    def of(cls, past: PastQueue) -> Self:
        return cls(past.time, settings_of(past.definition), past.stats)

    def past_queue(self) -> PastQueue:
        return PastQueue(self.time, definition_from(self.settings, ignore_unknown=True), self.stats)


def refuse_unknown_settings(settings: dict[str, Any]) -> None:
    if unknown := settings.keys() - _SETTINGS:
        raise Unsupported(f"this server has no queue setting {min(unknown)[:100]!r}: upgrade it")


def definition_from(settings: dict[str, Any], *, ignore_unknown: bool) -> QueueDefinition:
    if not ignore_unknown:
        refuse_unknown_settings(settings)
    known = {name: settings[name] for name in _SETTINGS if name in settings}
    return QueueDefinition(known.pop("name", None), **known)
