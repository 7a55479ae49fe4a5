"""The kinds of loss, and which of them a user has accepted."""

from collections.abc import Iterable, Sequence

from queue_runtime.errors import InvalidArgument
from queue_runtime.migration.results import LossesNotAccepted, QueuePlan

KINDS = (
    "body",
    "dead letters",
    "dead-letter reasons",
    "deferred messages",
    "delivery limit",
    "duplicate window",
    "fields",
    "forwarding",
    "labels",
    "long schedules",
    "name",
    "properties",
    "property types",
    "replays",
    "retention",
    "rules",
    "session state",
    "settings",
    "size limit",
    "stale messages",
    "state broker",
    "subscriptions",
    "tags",
    "time to live",
    "topics",
)
"""The `topic` of every finding that can be a loss. Scripts name them, so none is ever renamed."""

AcceptLosses = bool | Iterable[str]
"""True for all of them, or the kinds."""


def spelled(kind: str) -> str:
    """As one word, for a command line."""
    return kind.replace(" ", "-")


class Accepted:
    def __init__(self, given: AcceptLosses) -> None:
        names = [given] if isinstance(given, str) else given
        self.everything = not isinstance(names, Iterable) and bool(names)
        self._kinds = (
            {spelled(str(name)) for name in names} if isinstance(names, Iterable) else set()
        )
        if unknown := self._kinds.difference(map(spelled, KINDS)):
            raise InvalidArgument(
                f"{min(unknown)[:100]!r} is not a kind of loss; "
                f"the kinds are {', '.join(map(spelled, KINDS))}"
            )

    def __contains__(self, kind: str) -> bool:
        return self.everything or spelled(kind) in self._kinds

    def remaining(self, plans: Sequence[QueuePlan]) -> list[str]:
        """The kinds of the plans' losses that are not accepted."""
        kinds = dict.fromkeys(loss.topic for plan in plans for loss in plan.losses)
        return [kind for kind in kinds if kind not in self]

    def require(self, plans: Sequence[QueuePlan]) -> None:
        if kinds := self.remaining(plans):
            raise LossesNotAccepted(plans, kinds)
