"""A queue's settings: those of `QueueDefinition`, and those that only front ends reach."""

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import astuple, replace

from queue_runtime._model import limits
from queue_runtime._model.definitions import TOPIC_PREFIX, QueueDefinition

MAX_SESSIONS = 1_000_000
MAX_DUPLICATE_KEYS = 10_000_000
MAX_OUTCOMES = 500_000
MAX_AMENDMENTS = 1_000
MAX_PROTOCOL_DATA_BYTES = 256 * 1024
OUTCOME_WINDOW_MS = 5 * 60 * 1000
_LEVEL_1_FIELDS = 16


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Stored by field name, defaults included, so an older release cannot read a new field.

    A field of format level 2 therefore has the default `UNSET`, which is false and is not stored.
    """

    sessions: bool = False
    lock_ms: int = 30_000
    max_delivery_count: int | None = 10
    ttl_ms: int | None = None
    dead_letter_on_expiry: bool = True
    duplicate_window_ms: int | None = None
    max_message_bytes: int = limits.DEFAULT_MESSAGE_BYTES
    max_messages: int = limits.DEFAULT_QUEUE_MESSAGES
    max_bytes: int | None = None

    dead_letter_on_receive: bool = False
    """A message that is out of deliveries waits for the next receive to dead-letter it."""
    forward_to: str | None = None
    forward_dead_letters_to: str | None = None
    auto_delete_ms: int | None = None
    send_enabled: bool = True
    receive_enabled: bool = True
    protocol_data: dict[str, bytes] = {}
    """What each front end stores about the queue, by protocol. The core never reads it."""

    is_topic: bool | UnsetType = UNSET
    topic: str | UnsetType = UNSET
    """For a subscription's own queue, the name of its topic, with the prefix."""
    halt_sessions: bool | UnsetType = UNSET

    @property
    def format_level(self) -> int:
        """The database's format level that allows these settings."""
        targets = self.forward_to or "", self.forward_dead_letters_to or ""
        if any(target.startswith(TOPIC_PREFIX) for target in targets):
            return 2
        return 1 if all(value is UNSET for value in astuple(self)[_LEVEL_1_FIELDS:]) else 2

    @property
    def forwards(self) -> bool:
        return bool(self.forward_to or self.forward_dead_letters_to)

    @property
    def largest_message(self) -> int:
        """The size of the largest message that the queue could take, even when empty."""
        return min(self.max_message_bytes, self.max_bytes or self.max_message_bytes)

    def with_definition(self, definition: QueueDefinition) -> "Settings":
        lock_ms = milliseconds(definition.lock_duration)
        return replace(
            self,
            sessions=definition.sessions,
            # A lock of no length reads as 1 ms, and writing that back must not change it.
            lock_ms=0 if (self.lock_ms, lock_ms) == (0, 1) else lock_ms,
            max_delivery_count=definition.max_delivery_count,
            ttl_ms=milliseconds(definition.ttl or 0) or None,
            dead_letter_on_expiry=definition.dead_letter_on_expiry,
            duplicate_window_ms=milliseconds(definition.duplicate_window or 0) or None,
            max_message_bytes=definition.max_message_bytes,
            max_messages=definition.max_messages,
            max_bytes=definition.max_bytes,
            halt_sessions=definition.halt_sessions or UNSET,
        )

    def definition(self, name: str) -> QueueDefinition:
        """Raises `InvalidArgument` if a setting is out of range."""
        return QueueDefinition(
            name,
            sessions=self.sessions,
            # SQS allows a lock of no length; a definition shows the shortest it can.
            lock_duration=(self.lock_ms or 1) / 1000,
            max_delivery_count=self.max_delivery_count,
            ttl=_seconds(self.ttl_ms),
            dead_letter_on_expiry=self.dead_letter_on_expiry,
            duplicate_window=_seconds(self.duplicate_window_ms),
            max_message_bytes=self.max_message_bytes,
            max_messages=self.max_messages,
            max_bytes=self.max_bytes,
            halt_sessions=bool(self.halt_sessions),
        )


def milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


def _seconds(duration_ms: int | None) -> float | None:
    return None if duration_ms is None else duration_ms / 1000
