"""What a migration says before it starts, and afterwards."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple, Protocol

from queue_runtime._model.definitions import TOPIC_PREFIX, QueueDefinition, QueueStats
from queue_runtime._model.queue_details import NO_DETAILS, QueueDetails, Subscriber
from queue_runtime._model.topics import Rule
from queue_runtime.errors import PermanentError

EntityKind = Literal["queue", "topic", "subscription"]


@dataclass(frozen=True, slots=True)
class Finding:
    """Something that will not carry over as it is, or may not. Only a loss stops a run.

    `topic` is its kind, by which a loss can be accepted.
    """

    level: Literal["loss", "unknown", "note"]
    topic: str
    text: str
    way_out: str


class SubscribedQueue(NamedTuple):
    """A queue that is to be subscribed to a topic. The names have the target's prefix."""

    queue: str
    rules: Sequence[Rule]
    details: Subscriber


@dataclass(frozen=True, slots=True)
class QueuePlan:
    """A topic has a plan for its scheduled messages, followed by one for each subscription."""

    source: QueueDefinition
    target: QueueDefinition
    target_exists: bool
    counts: QueueStats
    findings: Sequence[Finding]
    kind: EntityKind = "queue"
    rules: Sequence[Rule] = ()
    """Those that a subscription will have at the target."""
    stays_behind: bool = False
    """The target cannot take the topic that this is, or belongs to."""
    dead_letters_go_to: str | None = None
    """The side queue for dead letters, if the target queue cannot take them unseen."""
    deferred_go_to: str | None = None
    """The same, for deferred messages."""
    _source_details: QueueDetails = field(default=NO_DETAILS, repr=False)
    _details: QueueDetails = field(default=NO_DETAILS, repr=False)
    _subscribers: Sequence[SubscribedQueue] = field(default=(), repr=False)
    _backlog_goes_to: str | None = field(default=None, repr=False)
    """The side queue for waiting and scheduled messages, if a subscription cannot be sent to."""

    @property
    def losses(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "loss"]


class LossesNotAccepted(PermanentError):
    """The run would lose something, so it did not start.

    `plans` says what, and `kinds` has the kinds of loss that were not accepted.
    """

    def __init__(self, plans: Sequence[QueuePlan], kinds: Sequence[str] | None = None) -> None:
        losses = [
            (plan.source.name, loss)
            for plan in plans
            for loss in plan.losses
            if kinds is None or loss.topic in kinds
        ]
        self.plans = list(plans)
        self.kinds = list(dict.fromkeys(loss.topic for _, loss in losses))
        queue, first = losses[0]
        more = f" (and {len(losses) - 1} more)" if len(losses) > 1 else ""
        super().__init__(
            f"nothing was moved, because of {queue!r}: {first.text}{more}; "
            f"to go on, add {self.kinds} to accept_losses, or pass accept_losses=True"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.plans, self.kinds)


@dataclass(frozen=True, slots=True)
class Refusal:
    """A message that stayed behind, or with no `message_id`, a session's state."""

    message_id: str | None
    session_id: str | None
    reason: str


@dataclass(slots=True)
class QueueReport:
    """One queue's reconciliation. The counts are of what this run moved."""

    plan: QueuePlan
    waiting: int = 0
    scheduled: int = 0
    deferred: int = 0
    dead_letters: int = 0
    session_states: int = 0
    repeats: int = 0
    """Messages that the target already had and dropped, where it says so."""
    refusals: list[Refusal] = field(default_factory=list)
    left: int | None = None
    """Messages and session states still at the source. None if they could not be counted."""
    at_target: int | None = None
    """All the messages that the target queue held at the end."""
    drained_at: datetime | None = None
    """Whatever was sent to the source before this time has been moved."""
    error: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def moved(self) -> int:
        return self.waiting + self.scheduled + self.deferred + self.dead_letters

    @property
    def complete(self) -> bool:
        return self.left == 0 and self.error is None


class _HasKind(Protocol):
    @property
    def kind(self) -> EntityKind: ...


def handle_name(plan: _HasKind, definition: QueueDefinition) -> str:
    """The name by which a provider or a file knows the plan's source or target."""
    return TOPIC_PREFIX + definition.name if plan.kind == "topic" else definition.name


def total(stats: QueueStats) -> int:
    counts = (stats.active, stats.locked, stats.scheduled, stats.deferred, stats.dead_lettered)
    return sum(count or 0 for count in counts)
