"""A message received from SQS, with its envelope decoded."""

import copy
import logging
import math
from datetime import UTC, datetime
from typing import Any

from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.messages import Message, ReceivedMessage
from queue_runtime._protocols.sqs import envelope, limits, protocol_data
from queue_runtime._protocols.sqs.envelope import Envelope, Packed, UnreadableEnvelope
from queue_runtime._protocols.sqs.names import digest

MAX_DELIVERIES = "MaxDeliveryCountExceeded"
EXPIRED = "TTLExpiredException"
UNREADABLE = "UnreadableEnvelope"

log = logging.getLogger("queue_runtime.sqs")


class Arrival:
    """One delivery. `taken_at` and `deadline` are monotonic, and never later than SQS's own.

    Messages that came in one reply have the same `batch`.
    """

    def __init__(
        self, raw: dict[str, Any], taken_at: float, deadline: float, batch: object = None
    ) -> None:
        self.batch = batch
        self.taken_at = taken_at
        self.deadline = deadline
        self.sqs_id: str = raw["MessageId"]
        self.handle: dict[str, Any] = {"ReceiptHandle": raw["ReceiptHandle"]}
        self.system: dict[str, str] = raw["Attributes"]
        self.packed = Packed(raw["Body"], raw.get("MessageAttributes", {}))
        self.sent_at = int(self.system["SentTimestamp"]) / 1000
        self.receive_count = int(self.system["ApproximateReceiveCount"])
        try:
            self._read(*envelope.unpack(*self.packed), readable=True)
        except UnreadableEnvelope as error:
            self._read_plain(error)

    def _read(self, message: Message, fields: Envelope, *, readable: bool) -> None:
        self._message = message
        self.fields = fields
        self.readable = readable
        self.message_id = fields.id or self.sqs_id
        self.enqueued_at = self.sent_at if fields.enqueued_at is None else fields.enqueued_at
        self.delivery_count = fields.deliveries + self.receive_count

    def _read_plain(self, cause: Exception) -> None:
        fields = Envelope(envelope.VERSION, reason=UNREADABLE, description=str(cause)[:1000])
        self._read(envelope.unpack_plain(*self.packed), fields, readable=False)

    def as_unreadable(self, cause: Exception) -> "Arrival":
        """The same delivery, with its envelope treated as an ordinary attribute."""
        plain = copy.copy(self)
        plain._read_plain(cause)
        return plain

    def reset_if_redriven(self) -> None:
        """Reset a live message's age and count, which SQS's own redrive leaves in the envelope."""
        if self.fields.reason is not None:
            self.enqueued_at, self.delivery_count = self.sent_at, self.receive_count

    @property
    def available_at(self) -> float:
        return max(self.enqueued_at, self.fields.due or 0)

    def has_expired(self, definition: QueueDefinition, now: float) -> bool:
        own, shared = self.fields.ttl, definition.ttl
        ttl = min(own, shared) if own and shared else own or shared
        return ttl is not None and self.available_at + ttl <= now

    def hide_for(self, seconds: float) -> dict[str, Any]:
        return self.handle | {"VisibilityTimeout": math.ceil(seconds)}

    def longest_hide(self, wanted: float, now: float) -> float:
        """SQS keeps a delivery hidden for at most 12 hours. The margin is for the call itself."""
        return min(wanted, math.floor(self.taken_at + limits.LONGEST_LOCK_SECONDS - now) - 5)

    def received(self, definition: QueueDefinition, *, dead: bool) -> ReceivedMessage:
        """The message, without its receipt and lock time."""
        message, fields = self._message, self.fields
        session_id = message.session_id
        if definition.sessions and session_id is None:
            session_id = self.system.get("MessageGroupId")
        sequence_number = self.system.get("SequenceNumber")
        received = ReceivedMessage(
            body=message.body,
            message_id=self.message_id,
            session_id=session_id,
            correlation_id=message.correlation_id,
            content_type=message.content_type,
            subject=message.subject,
            reply_to=message.reply_to,
            properties=message.properties,
            ttl=message.ttl,
            delay=None,
            scheduled_for=message.scheduled_for,
            sequence_number=None if sequence_number is None else int(sequence_number),
            delivery_count=self.delivery_count,
            enqueued_at=datetime.fromtimestamp(self.enqueued_at, UTC),
        )
        if dead:
            received.dead_letter_reason = fields.reason
            received.dead_letter_description = fields.description
            received.delivery_count = fields.deliveries
            if fields.reason is None:
                # SQS moved it by the redrive policy, and that records no reason.
                received.dead_letter_reason = MAX_DELIVERIES
                received.delivery_count += definition.max_delivery_count or 0
        return received

    def whole(self, definition: QueueDefinition, *, dead: bool) -> ReceivedMessage:
        """`received`, with the protocol data from which a boto3 program gets the same again."""
        message, packed = self.received(definition, dead=dead), envelope.verbatim(self.packed)
        group = self.system.get("MessageGroupId")
        if message.session_id is None:
            message.session_id = group
        if self.fields.deliveries:
            # The next queue counts these itself.
            packed = envelope.amend(packed, deliveries=0)
        data = protocol_data.MessageData(
            version=1,
            sender=self.system.get("SenderId"),
            deduplication_id=self.system.get("MessageDeduplicationId"),
            attributes=protocol_data.attributes_from(packed.attributes) or None,
            trace_header=self.system.get("AWSTraceHeader"),
            body_form=self.fields.body,
            message_id=None if self.sqs_id == message.message_id else self.sqs_id,
            group_id=None if group == message.session_id else group or "",
        )
        message._protocol_data = {protocol_data.PROTOCOL: protocol_data.packed(data)}
        return message

    def copy(self, **changes: Any) -> dict[str, Any]:
        """A send entry for this message with `changes` to its envelope, keeping its id."""
        packed = self._amended({"id": self.message_id, "enqueued_at": self.enqueued_at} | changes)
        entry: dict[str, Any] = {"MessageBody": packed.body}
        if packed.attributes:
            entry["MessageAttributes"] = packed.attributes
        if group := self.system.get("MessageGroupId"):
            entry["MessageGroupId"] = group
        if "SequenceNumber" in self.system:
            entry["MessageDeduplicationId"] = digest("copy", self.sqs_id, "redrive" in changes)
        if trace := self.system.get("AWSTraceHeader"):
            header = {"DataType": "String", "StringValue": trace}
            entry["MessageSystemAttributes"] = {"AWSTraceHeader": header}
        return entry

    def _amended(self, changes: dict[str, Any]) -> Packed:
        """If need be, shorten the description and then the reason until the copy fits."""
        while self.readable:
            packed = envelope.amend(self.packed, **changes)
            if packed.size <= limits.MESSAGE_BYTES:
                return packed
            name = "description" if changes.get("description") else "reason"
            if not changes.get(name):
                log.warning("message %r has no room for an envelope; copied bare", self.message_id)
                break
            changes[name] = changes[name][: len(changes[name]) // 2]
        return envelope.verbatim(self.packed)


def transfer_lock_seconds(lock_duration: float) -> float:
    """How long to hide a message while copying it elsewhere. A crash delays it by this much."""
    return min(max(lock_duration, 2), 30)
