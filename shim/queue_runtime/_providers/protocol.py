"""The seam between the client and whatever holds the messages.

The client checks arguments, assigns message ids and applies the name prefix before it calls a
provider. A provider raises only `QueueError`s and does not retry: the client does.
"""

import ssl
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple, Protocol

from queue_runtime._model.capabilities import Capabilities
from queue_runtime._model.clock import Clock
from queue_runtime._model.definitions import QueueDefinition, QueueStats
from queue_runtime._model.messages import Message, ReceivedMessage, SendResult


class Request(NamedTuple):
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


@dataclass(frozen=True, slots=True)
class Source:
    """Where a receiver reads: a queue, its dead letters, or one held session."""

    queue: str
    dead_letters: bool = False
    session: SessionLock | None = None


class Action(StrEnum):
    COMPLETE = "complete"
    ABANDON = "abandon"
    RELEASE = "release"
    """Give back a message that was never looked at; no delivery is used up."""
    DEFER = "defer"
    DEAD_LETTER = "dead_letter"


@dataclass(frozen=True, slots=True)
class Settlement:
    action: Action
    delay: float = 0
    reason: str | None = None
    description: str | None = None


@dataclass(frozen=True, slots=True)
class Relay:
    """How to place a message that has already lived in some queue.

    A repeat of `key` within `window` seconds is dropped, whatever the queue's own duplicate
    detection; that applies as well only with `detect_duplicates`.
    """

    key: str
    window: float
    detect_duplicates: bool = False
    enqueued_at: datetime | None = None
    """The message's TTL runs from this, or from its due time: pass the whole TTL, not the rest."""
    deliveries_used: int = 0
    deferred: bool = False
    dead_letter_reason: str | None = None
    """If set, the message goes straight to the dead letters."""
    dead_letter_description: str | None = None


@dataclass(frozen=True, slots=True)
class ProviderOptions:
    """What `connect` hands to a provider's `open_provider(url, options)`."""

    connect_timeout: float = 10
    operation_timeout: float = 30
    tls: ssl.SSLContext | None = None
    ca_file: str | None = None
    verify_tls: bool = True
    credential: Any = field(default=None, repr=False)
    """A boto3 session, or an Azure token credential."""
    state: "Provider | None" = None
    """The broker that completes the contract on SQS. The provider that gets it closes it."""
    clock: Clock | None = None
    """None means the system's clock, or on PostgreSQL the database's."""


class Provider(Protocol):
    @property
    def capabilities(self) -> Capabilities: ...

    async def create_queue(self, definition: QueueDefinition) -> None:
        """Do nothing if an equal queue exists; raise `QueueExists` if a different one does."""

    async def update_queue(self, definition: QueueDefinition) -> None: ...

    async def delete_queue(self, queue: str) -> None: ...

    async def get_queue(self, queue: str) -> QueueDefinition: ...

    async def list_queues(self) -> list[QueueDefinition]: ...

    async def stats(self, queue: str) -> QueueStats: ...

    async def send(
        self,
        queue: str,
        messages: Sequence[Message],
        request: Request,
        relays: Sequence[Relay] | None = None,
    ) -> list[SendResult]:
        """Every message has its id. `relays`, if given, has one entry per message."""

    async def cancel_scheduled(
        self, queue: str, sequence_numbers: Sequence[int], request: Request
    ) -> None: ...

    async def receive(
        self, source: Source, max_messages: int, wait: float, request: Request
    ) -> list[ReceivedMessage]:
        """Return as soon as there is any message. If cancelled, give back what was locked."""

    async def receive_deferred(
        self, source: Source, sequence_numbers: Sequence[int], request: Request
    ) -> list[ReceivedMessage]: ...

    async def peek(
        self, source: Source, max_messages: int, from_sequence_number: int
    ) -> list[ReceivedMessage]:
        """Messages in any state, by sequence number. Only an empty list means the end."""

    async def settle(
        self,
        source: Source,
        messages: Sequence[ReceivedMessage],
        settlement: Settlement,
        request: Request,
    ) -> None: ...

    async def renew(self, source: Source, message: ReceivedMessage) -> datetime:
        """Return the lock's new end. In a session this renews the session's lock."""

    async def accept_session(
        self, queue: str, session_id: str | None, wait: float, request: Request
    ) -> SessionLock | None:
        """None if no session is free; `SessionLocked` if the named one is still held."""

    async def renew_session(self, source: Source) -> datetime: ...

    async def close_session(self, source: Source, failed: bool, request: Request) -> None:
        """Free the session. Unsettled messages are abandoned if `failed`, else released.

        Closing a session whose lock is already lost is no error.
        """

    async def get_session_state(self, source: Source) -> bytes | None: ...

    async def set_session_state(
        self, source: Source, state: bytes | None, request: Request
    ) -> None: ...

    async def list_sessions(self, queue: str, after: str | None, limit: int) -> list[str]:
        """Ids of sessions with messages or state, in a stable order, following `after`."""

    async def purge(self, source: Source) -> int | None:
        """Remove a queue's messages, or its dead letters; return how many, if known."""

    async def redrive(self, queue: str, message_ids: Sequence[str] | None) -> int: ...

    async def ping(self) -> None:
        """Raise unless the provider is reachable and accepts the credentials."""

    async def close(self) -> None: ...


OpenProvider = Callable[[str, ProviderOptions], Awaitable[Provider]]
"""What an entry point in the group `queue_runtime.providers`, named for its scheme, refers to."""
