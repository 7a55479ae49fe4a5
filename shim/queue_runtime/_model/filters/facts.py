"""What rules can read of a message."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import cached_property
from typing import Any
from uuid import UUID

import msgspec
from msgspec import Struct

TEXT_FIELDS = (
    "MessageId",
    "CorrelationId",
    "To",
    "ReplyTo",
    "Label",
    "SessionId",
    "ReplyToSessionId",
    "ContentType",
    "PartitionKey",
)
SETTABLE_FIELDS = (*TEXT_FIELDS, "TimeToLive", "ScheduledEnqueueTimeUtc")
READABLE_FIELDS = (
    *SETTABLE_FIELDS,
    "ViaPartitionKey",
    "SequenceNumber",
    "EnqueuedSequenceNumber",
    "DeliveryCount",
    "EnqueuedTimeUtc",
    "ExpiresAtUtc",
    "Size",
    "LockToken",
    "LockedUntilUtc",
    "DeadLetterSource",
    "State",
    "ForcePersistence",
)
FIELD_DEFAULTS = {"DeliveryCount": 1, "ScheduledEnqueueTimeUtc": datetime(1, 1, 1, tzinfo=UTC)}


class Facts(Struct):
    properties: dict[str, Any] = {}
    body: bytes = b""
    system: dict[str, object] = {}
    """By Azure's `sys.` names. A field that is absent is unset."""
    attribute_types: dict[str, str] = {}
    """SNS's `DataType` by property name, since a `String.Array` is stored as plain text."""


class Context:
    """One message during evaluation, with the look-ups that its rules share."""

    def __init__(self, facts: Facts, new_id: Callable[[], UUID]) -> None:
        self.facts = facts
        self.new_id = new_id
        self.spellings = {name.lower(): name for name in reversed(facts.properties)}
        self.policy_values: dict[object, list[Any]] = {}

    def spelling(self, name: str) -> str | None:
        """The message's name for a property. Case matters only if it has several that fit."""
        return name if name in self.facts.properties else self.spellings.get(name.lower())

    @cached_property
    def document(self) -> dict[str, Any] | None:
        """The body, if it is a JSON object."""
        try:
            return msgspec.json.decode(self.facts.body, type=dict[str, Any])
        except (ValueError, RecursionError):
            return None
