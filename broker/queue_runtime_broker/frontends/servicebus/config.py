"""The `[servicebus]` table of the configuration file."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, field
from msgspec.structs import replace

from queue_runtime._model.limits import MAX_MESSAGE_BYTES
from queue_runtime_broker.frontends.common import documents
from queue_runtime_broker.frontends.common.context import Section
from queue_runtime_broker.frontends.servicebus import durations
from queue_runtime_broker.frontends.servicebus.description import QueueDescription


def _as_iso(value: object) -> str:
    seconds = documents.seconds_or_none(value)
    return durations.format_iso(None if seconds is None else round(seconds * 1000))


_Duration = Annotated[str, documents.read_by(_as_iso)]
_Initial = Literal[
    "default_message_time_to_live", "duplicate_detection_history_time_window", "max_delivery_count"
]


class DeclaredQueue(QueueDescription, frozen=True, kw_only=True):
    """A queue to create at start, or to update if it exists."""

    least_window_ms: ClassVar[int] = 5_000  # The emulator's limit, which is below Azure's.

    lock_duration: _Duration = "PT1M"
    default_message_time_to_live: _Duration = durations.NEVER
    duplicate_detection_history_time_window: _Duration = "PT10M"
    auto_delete_on_idle: _Duration = durations.NEVER
    only_when_new: list[_Initial] = field(default_factory=list)
    """Settings that apply when the queue is created. A queue that exists keeps its own."""

    def for_existing(self, current: QueueDescription) -> "DeclaredQueue":
        return replace(self, **{name: getattr(current, name) for name in self.only_when_new})


class ServiceBusSection(Section, frozen=True, kw_only=True):
    max_message_size_in_kilobytes: Annotated[int, Meta(ge=1, le=MAX_MESSAGE_BYTES // 1024)] = 256
    """For queues whose description gives none. The default is that of Azure's Standard tier."""
    queues: dict[str, DeclaredQueue] = field(default_factory=dict)
