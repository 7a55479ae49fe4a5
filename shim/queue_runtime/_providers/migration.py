"""What a migration needs to know of a provider, beyond its public `Capabilities`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, Literal, NamedTuple, Protocol

from msgspec.structs import replace

from queue_runtime._model.arguments import Relay
from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.messages import Message, ReceivedMessage
from queue_runtime._model.queue_details import QueueDetails
from queue_runtime._model.topics import Rule
from queue_runtime._protocols.sqs.names import fifo_name

USE_STATE = "give the target a state broker (--to-state)"
IGNORE_REPEATS = "let consumers ignore a message_id that they have handled"

UNFINISHED_RULE_NAME = "queue-runtime-unfinished"
"""A subscription has this rule if its creation was cut off. Creating it again finishes the work."""


class Caveat(NamedTuple):
    """A note for the plan, in the provider's own words."""

    topic: str
    text: str
    way_out: str


class NoSurvey(NamedTuple):
    """Why a plan cannot look at the messages, and what to do about delayed ones."""

    reason: str
    way_out_for_delays: str
    specimen: Callable[[], ReceivedMessage]
    """Makes a message with everything that the provider's own SDK can put in one."""


class PlainMessage(NamedTuple):
    """A message as a program reads it with the provider's own SDK."""

    message: Message
    protocol_data: Mapping[str, bytes]
    dead_letter_reason: str | None = None
    dead_letter_description: str | None = None


@dataclass(frozen=True, slots=True)
class LockedMessage:
    """A message that a `QueueReader` has received."""

    message: ReceivedMessage
    stored_id: str
    """Identifies the stored message, and is the same each time it is received."""
    dead_letter: bool
    due: float
    """When it becomes available, in seconds since the Unix epoch. 0 if it has no delay."""
    receipt: Any
    """Only the reader that issued it can interpret it."""


class QueueReader(Protocol):
    """Receives every message of one queue, including those that a consumer would not be given.

    It keeps each session in order: while messages are locked, it gives no more of their sessions.
    """

    definition: QueueDefinition
    """With the delivery limit that the queue's owner set."""
    limit_was_lifted: bool
    """Whether an earlier migration left the delivery limit lifted, or left its mark."""
    lock_seconds: float
    shares_dead_letters_with: Sequence[str]
    dead_letter_queue: str | None
    """The name by which the provider's own SDK reads the dead letters."""
    lacks_its_state: bool
    """Whether the queue was made with a state broker that this connection does not have."""

    async def receive(self, most: int, wait: float, dead_letters: bool) -> list[LockedMessage]: ...

    async def complete(self, batch: Sequence[LockedMessage]) -> None:
        """Here and below, a batch is not empty and comes from one `receive`."""

    async def renew(self, batch: Sequence[LockedMessage]) -> None: ...

    async def release(self, batch: Sequence[LockedMessage]) -> None: ...

    async def mark(self) -> None:
        """If this run is killed, make the next one lift the limit before it receives."""

    async def lift_limit(self) -> None: ...

    async def restore_limit(self) -> None:
        """This also removes the mark."""


class MigrationTraits:
    """The defaults describe the broker. Another provider overrides those in which it differs."""

    label = "the broker"
    """What plans and errors call the provider."""

    sdk: str | None = None
    """What plans call the provider's own SDK. None if messages are stored as the broker does."""

    keeps_order = True
    """Whether a queue without sessions delivers in the order of sending."""

    credential_selects_account = False
    """Whether one URL can lead to different queues, depending on the credential."""

    # As a source.

    receive_wait_seconds: float = 0
    """The shortest wait after which an empty receive shows that a queue is empty."""

    session_wait_seconds: float = 0
    """The same, for a receive within a session."""

    idle_pause_seconds = 0.25
    """The pause after a pass over the queue that moved nothing."""

    no_survey: NoSurvey | None = None
    """Set if looking at the messages would change the queue."""

    shows_forwarded = True
    """Whether the waiting messages of a queue that forwards them can be peeked and received."""

    why_limit_is_fixed: str | None = None
    """Set if `update_queue` must not be used to lift the delivery limit."""

    # As a target.

    accepts_any_fields = True
    """Whether it stores fields that `Message` refuses, which other protocols can send."""

    accepts_any_limits = True
    """Whether a new queue's limits can be raised until an import fits."""

    longest_delay_seconds = inf
    """Past this delay, only this library's receivers keep a message back until it is due."""

    receives_to_place = False
    """Whether it takes a dead letter or a deferred message only as a waiting one, which must then
    be received and settled. Any consumer could receive it first."""

    has_sessions_only_on_session_queues = False
    """Whether its SDK shows a session id only there, and a dead-letter queue must match."""

    hides_messages: Caveat | None = None
    """Set if its own SDK would find none of the messages that were moved."""

    # As a target for topics.

    has_sns = True
    """Whether it can wrap a copy in SNS's notification, and let a topic have a queue's name."""

    has_actions = True

    schedules_publishes = True

    sends_to_subscriptions = True
    """Whether a message can be put in one subscription, past the topic and its rules."""

    sessions_need_fifo_topic = False

    def allowed_topic_name(self, name: str, prefix: str) -> str:
        return self.allowed_name(name, False, prefix)

    def allowed_subscription_name(self, name: str) -> str:
        return name

    def nearest_of_kind(
        self,
        kind: Literal["topic", "subscription"],
        source: QueueDefinition,
        queue: QueueDefinition,
    ) -> QueueDefinition:
        """`queue` is the nearest queue to `source`. A topic or a subscription may differ."""
        return queue

    def held_topic_details(
        self, definition: QueueDefinition, details: QueueDetails
    ) -> QueueDetails:
        """What a new topic keeps of `details`."""
        return replace(self.held_details(definition, details), sns=details.sns.portable())

    def held_subscription_details(
        self, definition: QueueDefinition, details: QueueDetails
    ) -> QueueDetails:
        return self.held_details(definition, details)

    def held_rules(self, rules: Sequence[Rule]) -> Sequence[Rule]:
        """Rules that mean the same, which one subscription can have. Or raise `Unsupported`."""
        return rules

    def rules_shown(self, rules: Sequence[Rule]) -> Sequence[Rule]:
        """How held rules read back from a subscription without a queue of its own."""
        return rules

    def rule_caveat(self, rules: Sequence[Rule]) -> Caveat | None:
        """Where the translation of these rules can select other messages."""
        return None

    # Queues.

    async def open_reader(self, queue: str) -> QueueReader | None:
        """None if the provider's ordinary operations reach every message."""
        return None

    def state_queue(self, queue: str) -> str | None:
        """The queue's name in the `state` broker, if the provider uses one."""
        return None

    def allowed_name(self, name: str, sessions: bool, prefix: str) -> str:
        """The nearest name that a new queue can have after the client's `prefix`."""
        return name

    def canonical_name(self, name: str, sessions: bool, exists: bool) -> str:
        """Two target queues collide if this is the same for both."""
        name = fifo_name(name) if sessions else name
        return name if exists else name.lower()

    async def has_dead_letters(
        self, definition: QueueDefinition, details: QueueDetails, existing: str | None
    ) -> bool:
        """Whether the queue has a place for them. `existing` is its name, if it exists."""
        return True

    def held_details(self, definition: QueueDefinition, details: QueueDetails) -> QueueDetails:
        """What a new queue keeps of `details`."""
        unheld = replace(details.servicebus, status="Active", authorization_rules=())
        # With a lock of no length, no session could be held, not even to move the queue again.
        sqs = replace(details.sqs, visibility_timeout=None)
        return replace(details, sqs=sqs, servicebus=unheld)

    def read_back_definition(
        self, definition: QueueDefinition, details: QueueDetails
    ) -> QueueDefinition:
        """The settings that the service itself applies, without this library's help."""
        return definition

    def read_back(
        self, message: Message, relay: Relay, definition: QueueDefinition, details: QueueDetails
    ) -> PlainMessage:
        """Encode a message as a send would, and decode it as the provider's own SDK would.

        Raises `MessageTooLarge` or `InvalidArgument` if the encoding refuses it.
        """
        reason, description = relay.dead_letter_reason, relay.dead_letter_description
        return PlainMessage(message, relay.protocol_data or {}, reason, description)

    def caveats(self, definition: QueueDefinition) -> Iterable[Caveat]:
        """What follows from moving into this queue, such as second copies after a crash."""
        return ()


class CloudTraits(MigrationTraits):
    """What the cloud services have in common."""

    receive_wait_seconds = 1
    idle_pause_seconds = 0.5
    accepts_any_fields = False
    accepts_any_limits = False


BROKER_TRAITS = MigrationTraits()
