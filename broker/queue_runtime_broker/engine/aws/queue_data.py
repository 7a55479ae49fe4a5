"""What only SQS knows about a queue, kept in the queue's settings and so in its log."""

import functools
from typing import Literal

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from queue_runtime.errors import StorageError
from queue_runtime_broker.core.settings import Settings

PROTOCOL = "sqs"


class MoveTask(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Times are in milliseconds since the Unix epoch."""

    id: str
    key: str
    """The name of the access key that started it."""
    status: Literal["RUNNING", "COMPLETED", "CANCELLED", "FAILED"]
    started_at: int
    to_move: int
    moved: int = 0
    destination: str | None = None
    rate: int | None = None
    next_at: int = 0
    """When it may move more. Storing this keeps the rate however many servers run the task."""
    failure: str | None = None


class QueueData(Struct, frozen=True, kw_only=True, omit_defaults=True):
    version: Literal[1]
    attributes: dict[str, str] = field(default_factory=dict)
    """Attributes that were set and have no equivalent among the broker's own settings."""
    tags: dict[str, str] = field(default_factory=dict)
    purged_at: int = 0
    held_until: int = 0
    """No FIFO message is due before this, so that none overtakes one sent with a longer delay."""
    tasks: tuple[MoveTask, ...] = ()
    """The latest move tasks that had this queue as their source, newest first."""


_NOTHING = QueueData(version=1)


def data_of(settings: Settings) -> QueueData:
    stored = settings.protocol_data.get(PROTOCOL)
    return _NOTHING if stored is None else _decoded(stored)


@functools.lru_cache(maxsize=256)
def _decoded(stored: bytes) -> QueueData:
    try:
        return msgspec.json.decode(stored, type=QueueData)
    except msgspec.DecodeError as error:
        raise StorageError(f"this release cannot read the queue's SQS settings: {error}") from None


def with_data(settings: Settings, **changes: object) -> Settings:
    stored = msgspec.json.encode(replace(data_of(settings), **changes), order="deterministic")
    return replace(settings, protocol_data=settings.protocol_data | {PROTOCOL: stored})


def delay(settings: Settings) -> int:
    """In seconds."""
    return int(data_of(settings).attributes.get("DelaySeconds", 0))
