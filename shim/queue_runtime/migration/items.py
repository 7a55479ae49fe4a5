"""A message being migrated: its state at the source, and how to send it to the target."""

import hashlib
from dataclasses import dataclass, fields
from datetime import datetime
from enum import StrEnum

from queue_runtime._model.arguments import Relay
from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.messages import Message, ReceivedMessage, relayed_message, relayed_size
from queue_runtime._protocols import protocol_data
from queue_runtime._protocols.sqs.protocol_data import PROTOCOL as SQS

REMEMBER_SECONDS = 86400
"""How long a broker remembers a moved message, in order to drop a second copy."""


class Kind(StrEnum):
    WAITING = "waiting"
    SCHEDULED = "scheduled"
    DEFERRED = "deferred"
    DEAD_LETTER = "dead_letter"


@dataclass(slots=True, eq=False)
class Item:
    message: ReceivedMessage
    kind: Kind
    deliveries_used: int
    key: str
    """The relay key. It identifies the stored message, however often that is read."""

    def __post_init__(self) -> None:
        """A dead letter that waits in another queue keeps its reason, as Azure shows it there."""
        message = self.message
        if self.kind is Kind.DEAD_LETTER or message.dead_letter_reason is None:
            return
        # SQS's redrive policy shows no reason.
        is_from_sqs = SQS in (message._protocol_data or ())
        if not (is_from_sqs and message.dead_letter_reason == "MaxDeliveryCountExceeded"):
            message.properties = message.properties | reason_properties(message)

    @property
    def size(self) -> int:
        message = self.message
        return relayed_size(message) + protocol_data.size_of(message._protocol_data or {}, message)

    @property
    def available_at(self) -> datetime:
        """When its time to live starts."""
        message = self.message
        return max(message.enqueued_at, message.scheduled_for or message.enqueued_at)

    def ttl(self, source: QueueDefinition) -> float | None:
        return min(filter(None, (self.message.ttl, source.ttl)), default=None)

    def outgoing(self, source: QueueDefinition, *, any_fields: bool) -> tuple[Message, Relay]:
        """Without `any_fields`, a field that `Message` refuses raises `InvalidArgument`."""
        stored = self.message
        stored.message_id = stored.message_id or self.key  # Service Bus allows none at all.
        sendable = {field.name: getattr(stored, field.name) for field in fields(Message)}
        message = relayed_message(**sendable) if any_fields else Message(**sendable)
        dead = self.kind is Kind.DEAD_LETTER
        message.ttl = self.ttl(source)
        enqueued_at = stored.enqueued_at
        if self.kind is not Kind.SCHEDULED:
            # A clock that lags would schedule it again, behind later messages of its session.
            message.scheduled_for = None
            enqueued_at = self.available_at
        return message, Relay(
            key=self.key,
            window=REMEMBER_SECONDS,
            enqueued_at=enqueued_at,
            deliveries_used=self.deliveries_used,
            deferred=self.kind is Kind.DEFERRED,
            dead_letter_reason=(stored.dead_letter_reason or "") if dead else None,
            dead_letter_description=stored.dead_letter_description if dead else None,
            protocol_data=stored._protocol_data,
        )


def reason_properties(message: ReceivedMessage) -> dict[str, str]:
    named = {
        "DeadLetterReason": message.dead_letter_reason,
        "DeadLetterErrorDescription": message.dead_letter_description,
    }
    return {name: text for name, text in named.items() if text}


def key_of(message: ReceivedMessage, *place: object) -> str:
    """A relay key. Ids can repeat and sequence numbers restart, so it also covers the body."""
    digest = hashlib.sha256(repr((*place, message.message_id)).encode())
    digest.update(message.body)
    return digest.hexdigest()[:32]


def stored_key(queue: str, message: ReceivedMessage) -> str:
    milliseconds = round(message.enqueued_at.timestamp() * 1000)
    return key_of(message, queue, message.sequence_number, milliseconds)


def received_item(queue: str, message: ReceivedMessage, kind: Kind) -> Item:
    """The migration's own receive does not count as a delivery."""
    used = message.delivery_count - (kind is not Kind.DEAD_LETTER)
    return Item(message, kind, max(0, used), stored_key(queue, message))


def peeked_item(queue: str, message: ReceivedMessage, *, dead: bool) -> Item:
    kind = Kind.WAITING
    if dead:
        kind = Kind.DEAD_LETTER
    elif message.state == "deferred":
        kind = Kind.DEFERRED
    elif message.state == "scheduled" and not message.delivery_count:
        kind = Kind.SCHEDULED
    elif message.state == "scheduled":
        # It was abandoned with a delay, so it keeps its position and cannot be cancelled.
        message.scheduled_for = None
    return Item(message, kind, message.delivery_count, stored_key(queue, message))
