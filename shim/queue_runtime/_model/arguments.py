"""The values that a provider's operations take, besides messages and queue definitions.

`Request`, `Source`, `SessionLock`, `Action` and `Relay` travel in the native protocol as they are,
so the names and the order of their fields are fixed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum

from msgspec import Struct


class Request(Struct, frozen=True, array_like=True, gc=False):
    """Names one call across its retries, so that a repeat gets the first outcome.

    A client keeps a pool of random, secret slot names. Each call borrows a free slot and raises
    its number, so a broker need only remember the latest outcome of each slot.
    """

    slot: str
    number: int


@dataclass(slots=True)
class SessionLock:
    """A held session. `token` means something only to the provider that issued it."""

    session_id: str
    token: str = field(repr=False)
    locked_until: datetime


class Source(Struct, frozen=True, array_like=True, gc=False):
    """Where a receiver reads: a queue, its dead letters, or one held session."""

    queue: str
    dead_letters: bool = False
    session: SessionLock | None = None
    whole: bool = False
    """Whether messages come with their protocol data, as a migration needs them."""


class Action(StrEnum):
    COMPLETE = "complete"
    ABANDON = "abandon"
    RELEASE = "release"
    """Give back a message that was never looked at; no delivery is used up."""
    DEFER = "defer"
    DEAD_LETTER = "dead_letter"


class Settlement(Struct, frozen=True, gc=False):
    action: Action
    delay: float = 0
    reason: str | None = None
    description: str | None = None


@dataclass(frozen=True, slots=True)
class Relay:
    """How to place a message that has already lived in some queue.

    A repeat of `key` within `window` seconds is dropped. The queue's own duplicate detection
    applies as well only if `detect_duplicates` is set.
    """

    key: str
    window: float
    detect_duplicates: bool = False
    enqueued_at: datetime | None = None
    """The message's TTL runs from this, or from its due time, so give the original TTL."""
    deliveries_used: int = 0
    deferred: bool = False
    dead_letter_reason: str | None = None
    """If set, the message goes straight to the dead letters."""
    dead_letter_description: str | None = None
    replaces: int = 0
    """The sequence number of the dead letter that it is a copy of, in the same queue. If that
    halts its session, the copy takes its place in the order."""
    protocol_data: Mapping[str, bytes] | None = None
    """What only SQS or AMQP knows about the message, so that their SDKs get it as it was."""
