"""The `[sqs]` table of the configuration file."""

from typing import Annotated, Literal

from msgspec import Meta, field

from queue_runtime._model.limits import MIB
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.frontends.common import documents
from queue_runtime_broker.frontends.common.context import Section

DEFAULT_REGION = "us-east-1"


def _whole_seconds(value: object) -> int:
    seconds = documents.seconds_or_none(value)
    if seconds is None or round(seconds, 6) % 1:
        raise InvalidArgument(f"SQS takes a whole number of seconds, which {value!r} is not")
    return round(seconds)


_Duration = Annotated[int, documents.read_by(_whole_seconds)]
_Cooldown = Annotated[float, Meta(ge=0, le=3600)]


class DeclaredQueue(Section, frozen=True, kw_only=True):
    """A queue to create at start. A name that ends in `.fifo` makes it a FIFO queue.

    Except for the last three, each field is the SQS attribute of the same name.
    """

    visibility_timeout: _Duration | None = None
    delay_seconds: _Duration | None = None
    message_retention_period: _Duration | None = None
    maximum_message_size: int | None = None
    receive_message_wait_time_seconds: _Duration | None = None
    content_based_deduplication: bool | None = None
    deduplication_scope: Literal["queue", "messageGroup"] | None = None
    dead_letter_queue: str | None = None
    max_receive_count: int | None = None
    tags: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if (self.dead_letter_queue is None) != (self.max_receive_count is None):
            raise ValueError("give both dead_letter_queue and max_receive_count, or neither")


class SqsSection(Section, frozen=True, kw_only=True):
    account_id: Annotated[str, Meta(pattern=r"^[0-9]{12}\Z")] = "000000000000"
    region: Annotated[str, Meta(pattern=r"^[a-z0-9-]{1,64}\Z")] | None = None
    """For ARNs. Unset, they carry the region for which each request was signed."""
    max_clock_skew: Annotated[float, Meta(ge=1, le=7 * 86400)] = 900
    purge_cooldown: _Cooldown = 0
    delete_cooldown: _Cooldown = 0
    max_pending_bytes: Annotated[int, Meta(ge=MIB)] = 256 * MIB
    queues: dict[str, DeclaredQueue] = field(default_factory=dict)
