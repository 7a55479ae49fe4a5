"""The `[servicebus]` table of the configuration file."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, field

from queue_runtime._model.limits import MAX_MESSAGE_BYTES
from queue_runtime_broker.frontends.common import documents
from queue_runtime_broker.frontends.common.context import Section
from queue_runtime_broker.frontends.servicebus import durations
from queue_runtime_broker.frontends.servicebus.description import (
    QueueDescription,
    SubscriptionDescription,
    TopicDescription,
)


def _as_iso(value: object) -> str:
    seconds = documents.seconds_or_none(value)
    return durations.format_iso(None if seconds is None else round(seconds * 1000))


_Duration = Annotated[str, documents.read_by(_as_iso)]
_Ttl = Literal["default_message_time_to_live"]
_Window = Literal["duplicate_detection_history_time_window"]
_Deliveries = Literal["max_delivery_count"]
_LEAST_WINDOW_MS = 5_000  # The emulator's limit, which is below Azure's.


class DeclaredQueue(QueueDescription, frozen=True, kw_only=True):
    """A queue to create at start, or to update if it exists."""

    least_window_ms: ClassVar[int] = _LEAST_WINDOW_MS

    lock_duration: _Duration = "PT1M"
    default_message_time_to_live: _Duration = durations.NEVER
    duplicate_detection_history_time_window: _Duration = "PT10M"
    auto_delete_on_idle: _Duration = durations.NEVER
    only_when_new: list[Literal[_Ttl, _Window, _Deliveries]] = field(default_factory=list)
    """Settings that apply when the queue is created. A queue that exists keeps its own."""


class DeclaredCorrelation(Section, frozen=True, kw_only=True):
    correlation_id: str | None = None
    message_id: str | None = None
    to: str | None = None
    reply_to: str | None = None
    subject: str | None = None
    session_id: str | None = None
    reply_to_session_id: str | None = None
    content_type: str | None = None
    properties: dict[str, Any] = field(default_factory=dict)


class DeclaredRule(Section, frozen=True, kw_only=True):
    """A rule without a filter matches every message."""

    sql_filter: str | None = None
    correlation_filter: DeclaredCorrelation | None = None
    action: str | None = None


class DeclaredSubscription(SubscriptionDescription, frozen=True, kw_only=True):
    lock_duration: _Duration = "PT1M"
    default_message_time_to_live: _Duration = durations.NEVER
    auto_delete_on_idle: _Duration = durations.NEVER
    only_when_new: list[Literal[_Ttl, _Deliveries]] = field(default_factory=list)
    rules: dict[str, DeclaredRule] = field(default_factory=dict)


class DeclaredTopic(TopicDescription, frozen=True, kw_only=True):
    least_window_ms: ClassVar[int] = _LEAST_WINDOW_MS

    default_message_time_to_live: _Duration = durations.NEVER
    duplicate_detection_history_time_window: _Duration = "PT10M"
    auto_delete_on_idle: _Duration = durations.NEVER
    only_when_new: list[Literal[_Ttl, _Window]] = field(default_factory=list)
    subscriptions: dict[str, DeclaredSubscription] = field(default_factory=dict)


class ServiceBusSection(Section, frozen=True, kw_only=True):
    max_message_size_in_kilobytes: Annotated[int, Meta(ge=1, le=MAX_MESSAGE_BYTES // 1024)] = 256
    """For queues and topics that give none. The default is that of Azure's Standard tier."""
    enforce_standard_tier: bool = False
    """Refuse a request for larger messages than Azure's Standard tier allows, as that tier does."""
    queues: dict[str, DeclaredQueue] = field(default_factory=dict)
    topics: dict[str, DeclaredTopic] = field(default_factory=dict)
