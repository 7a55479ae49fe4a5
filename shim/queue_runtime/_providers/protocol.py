"""The operations of a provider, which is whatever holds the messages.

Each `@operation` is declared only here. Its signature gives the native protocol its arguments
and its result, and the wrappers and the remote provider pass it on without further code. Its body
is what a provider does if it has no method of its own. `queue_runtime_broker.operations` says how
to add one.

The client checks arguments, assigns message ids and applies the name prefix before it calls a
provider. A provider raises only `QueueError`s and does not retry: the client does.
"""

import ssl
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from queue_runtime._model.arguments import Relay, Request, SessionLock, Settlement, Source
from queue_runtime._model.capabilities import Capabilities
from queue_runtime._model.clock import Clock
from queue_runtime._model.definitions import QueueDefinition, QueueStats
from queue_runtime._model.history import (
    HistoryPage,
    HistoryQuery,
    PastQueue,
    ReplayQuery,
    ReplayStep,
)
from queue_runtime._model.messages import Message, ReceivedMessage, SendResult
from queue_runtime._model.outbox_health import OutboxHealth
from queue_runtime._model.queue_details import QueueDetails, Subscriber
from queue_runtime._model.routes import Route
from queue_runtime._model.steps import Step
from queue_runtime._model.topics import Rule, RuleChange, Subscription, TopicDefinition
from queue_runtime._protocols.native import calls
from queue_runtime._protocols.native.operation import operation
from queue_runtime._providers.migration import BROKER_TRAITS, MigrationTraits
from queue_runtime.errors import Unsupported

_LOG_SCAN_SECONDS = 120
_ERASE_SECONDS = 900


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


class Provider:
    """The number of an operation is its code in the native protocol, and is never reused."""

    @property
    def capabilities(self) -> Capabilities:
        raise NotImplementedError

    @property
    def migration_traits(self) -> MigrationTraits:
        """A provider that does not lead to the broker must override this."""
        return BROKER_TRAITS

    async def close(self) -> None:
        raise NotImplementedError

    # Queues

    @operation(17, changes=True)
    async def create_queue(self, definition: QueueDefinition) -> None:
        """Do nothing if an equal queue exists; raise `QueueExists` if a different one does."""
        raise NotImplementedError

    @operation(70, changes=True)
    async def create_queue_with_details(
        self, definition: QueueDefinition, details: QueueDetails
    ) -> None:
        """`create_queue`, for a migration. A new queue gets the details that it can hold."""
        raise NotImplementedError

    @operation(71)
    async def get_queue_details(self, queue: str) -> QueueDetails:
        raise NotImplementedError

    @operation(18, changes=True)
    async def update_queue(self, definition: QueueDefinition) -> None:
        """Replace every setting."""
        raise NotImplementedError

    @operation(43, changes=True)
    async def change_queue(self, queue: str, settings: dict[str, Any]) -> QueueDefinition:
        """Change the given settings and keep the others. Only the broker does it atomically."""
        definition = replace(await self.get_queue(queue), **settings)
        await self.update_queue(definition)
        return definition

    @operation(19, changes=True)
    async def delete_queue(self, queue: str) -> None:
        raise NotImplementedError

    @operation(20)
    async def get_queue(self, queue: str) -> QueueDefinition:
        raise NotImplementedError

    @operation(21)
    async def list_queues(self) -> list[QueueDefinition]:
        raise NotImplementedError

    @operation(22)
    async def stats(self, queue: str) -> QueueStats:
        raise NotImplementedError

    @operation(36, changes=True, repeatable=False)
    async def purge(self, source: Source) -> int | None:
        """Remove a queue's messages, or its dead letters; return how many, if known."""
        raise NotImplementedError

    @operation(37, changes=True, repeatable=False)
    async def redrive(self, queue: str, message_ids: Sequence[str] | None) -> int:
        raise NotImplementedError

    # An earlier server would ignore a new argument of `purge` or `redrive`, and act on everything.

    @operation(90, changes=True, repeatable=False, feature="selection", label="purge")
    async def purge_state(self, queue: str, state: str) -> int:
        raise NotImplementedError

    @operation(91, changes=True, repeatable=False, feature="selection", label="purge")
    async def purge_selected(self, queue: str, sequence_numbers: Sequence[int]) -> int:
        """Remove those of these dead letters that exist."""
        raise NotImplementedError

    @operation(92, changes=True, repeatable=False, feature="selection", label="redrive")
    async def redrive_selected(self, queue: str, sequence_numbers: Sequence[int]) -> int:
        raise NotImplementedError

    @operation(93, changes=True, repeatable=False, feature="erase", extra_seconds=_ERASE_SECONDS)
    async def erase(self, queue: str, message_id: str | None, session_id: str | None) -> int:
        """Exactly one id is given. Return how many stored messages were erased."""
        raise NotImplementedError

    # Topics. These take a topic's plain name. The operations on queues take `topic:NAME`, and that
    # is how a topic is sent to, counted and deleted.

    @operation(46, changes=True, feature="topics")
    async def create_topic(self, definition: TopicDefinition) -> None:
        """Do nothing if an equal topic exists; raise `QueueExists` if a different one does."""
        raise NotImplementedError

    @operation(47, changes=True, feature="topics")
    async def change_topic(self, topic: str, settings: dict[str, Any]) -> TopicDefinition:
        """Change the given settings and keep the others."""
        raise NotImplementedError

    @operation(48, feature="topics")
    async def get_topic(self, topic: str) -> TopicDefinition:
        raise NotImplementedError

    @operation(49, feature="topics")
    async def list_topics(self) -> list[TopicDefinition]:
        raise NotImplementedError

    @operation(50, changes=True, feature="topics")
    async def create_subscription(
        self, topic: str, definition: QueueDefinition, rules: Sequence[Rule]
    ) -> None:
        """`definition` has the subscription's name. Do nothing if an equal one exists."""
        raise NotImplementedError

    @operation(77, changes=True, feature="topics")
    async def create_topic_with_details(
        self, definition: TopicDefinition, details: QueueDetails
    ) -> None:
        """`create_topic`, for a migration. `details` are those that the provider's traits hold."""
        raise NotImplementedError

    @operation(78, changes=True, feature="topics")
    async def create_subscription_with_details(
        self, topic: str, definition: QueueDefinition, rules: Sequence[Rule], details: QueueDetails
    ) -> None:
        """`create_subscription`, for a migration. The queues that `details` name must exist."""
        raise NotImplementedError

    @operation(79, changes=True, feature="topics")
    async def subscribe_queue(
        self, topic: str, queue: str, rules: Sequence[Rule], details: Subscriber, server_url: str
    ) -> None:
        """Deliver to an existing queue, for a migration. Do nothing if the topic does already.

        The links in the broker's SNS notifications start with `server_url`.
        """
        raise NotImplementedError

    @operation(51, feature="topics")
    async def list_subscriptions(self, topic: str, name: str | None) -> list[Subscription]:
        """All of them by name, or only the named one, which must exist."""
        raise NotImplementedError

    @operation(52, changes=True, feature="topics", repeatable=False)
    async def delete_subscription(self, topic: str, name: str) -> None:
        raise NotImplementedError

    @operation(53, changes=True, feature="topics")
    async def change_rules(
        self, topic: str, subscription: str, rules: Sequence[Rule], change: RuleChange
    ) -> None:
        raise NotImplementedError

    @operation(54, changes=True, feature="topics", repeatable=False)
    async def delete_rule(self, topic: str, subscription: str, name: str) -> None:
        raise NotImplementedError

    @operation(60, feature="topics", layout=calls.TryRoutes)
    async def try_routes(self, topic: str, message: Message) -> list[Route]:
        """Where the topic would send the message now. Nothing is sent."""
        raise Unsupported("only the broker can say where a message would go")

    # Messages

    @operation(23, changes=True, layout=calls.Send)
    async def send(
        self,
        queue: str,
        messages: Sequence[Message],
        request: Request,
        relays: Sequence[Relay] | None = None,
    ) -> list[SendResult]:
        """Every message has its id. `relays`, if given, has one entry per message."""
        raise NotImplementedError

    @operation(24, changes=True, layout=calls.CancelScheduled)
    async def cancel_scheduled(
        self, queue: str, sequence_numbers: Sequence[int], request: Request
    ) -> None:
        raise NotImplementedError

    @operation(25)
    async def receive(
        self, source: Source, max_messages: int, wait: float, request: Request
    ) -> list[ReceivedMessage]:
        """Return as soon as there is any message. If cancelled, give back what was locked."""
        raise NotImplementedError

    @operation(26)
    async def receive_deferred(
        self, source: Source, sequence_numbers: Sequence[int], request: Request
    ) -> list[ReceivedMessage]:
        raise NotImplementedError

    @operation(27)
    async def peek(
        self, source: Source, max_messages: int, from_sequence_number: int
    ) -> list[ReceivedMessage]:
        """Messages in any state, by sequence number. Only an empty list means the end."""
        raise NotImplementedError

    @operation(28, changes=True, layout=calls.Settle)
    async def settle(
        self,
        source: Source,
        messages: Sequence[ReceivedMessage],
        settlement: Settlement,
        request: Request,
    ) -> None:
        raise NotImplementedError

    @operation(29, layout=calls.Renew)
    async def renew(self, source: Source, message: ReceivedMessage) -> datetime:
        """Return the lock's new end. In a session this renews the session's lock."""
        raise NotImplementedError

    # Sessions

    @operation(30)
    async def accept_session(
        self, queue: str, session_id: str | None, wait: float, request: Request
    ) -> SessionLock | None:
        """None if no session is free; `SessionLocked` if the named one is still held."""
        raise NotImplementedError

    @operation(31)
    async def renew_session(self, source: Source) -> datetime:
        raise NotImplementedError

    @operation(32, changes=True)
    async def close_session(self, source: Source, failed: bool, request: Request) -> None:
        """Free the session. Unsettled messages are abandoned if `failed`, else released.

        Closing a session whose lock is already lost is no error.
        """
        raise NotImplementedError

    @operation(33, label="get_state")
    async def get_session_state(self, source: Source) -> bytes | None:
        raise NotImplementedError

    @operation(34, changes=True, label="set_state")
    async def set_session_state(
        self, source: Source, state: bytes | None, request: Request
    ) -> None:
        raise NotImplementedError

    @operation(35)
    async def list_sessions(self, queue: str, after: str | None, limit: int) -> list[str]:
        """Ids of sessions with messages or state, in a stable order, following `after`."""
        raise NotImplementedError

    # Transactions

    @operation(44, changes=True, feature="transactions", label="transaction", layout=calls.Transact)
    async def transact(self, steps: Sequence[Step], request: Request) -> list[SendResult]:
        """Take every step in order, or none. Returns a result for each message sent."""
        raise NotImplementedError

    # History

    @operation(38, feature="history", label="history")
    async def read_history(self, queue: str, query: HistoryQuery) -> HistoryPage:
        raise NotImplementedError

    @operation(39, feature="history", extra_seconds=_LOG_SCAN_SECONDS)
    async def queue_at(self, queue: str, time: datetime) -> PastQueue:
        raise NotImplementedError

    @operation(40, changes=True, feature="history", extra_seconds=_LOG_SCAN_SECONDS)
    async def replay(self, queue: str, query: ReplayQuery) -> ReplayStep:
        raise NotImplementedError

    @operation(73, feature="history")
    async def read_sent(self, queue: str, sequence_numbers: Sequence[int]) -> list[ReceivedMessage]:
        """The messages of one step of a replay, as they were sent."""
        raise NotImplementedError

    # Health

    @operation(16)
    async def ping(self) -> None:
        """Raise unless the provider is reachable and accepts the credentials."""
        raise NotImplementedError

    @operation(41)
    async def check_room(self) -> None:
        """Raise if the provider's disk is too full to take messages."""

    @operation(45)
    async def outbox_health(self) -> list[OutboxHealth]:
        """The queues that have messages in the outbox."""
        return []

    @operation(42)
    async def clock_warning(self) -> str:
        """What is wrong with the provider's clock, or an empty string."""
        return ""


OpenProvider = Callable[[str, ProviderOptions], Awaitable[Provider]]
"""What an entry point in the group `queue_runtime.providers`, named for its scheme, refers to."""
