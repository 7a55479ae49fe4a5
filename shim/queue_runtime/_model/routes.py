"""Where a topic sends a message, and why."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Route:
    """One copy of a message, or a subscription that gets none."""

    subscription: str
    outcome: str
    """`matched`, `no_match` or `failed`."""
    rules: list[str] = field(default_factory=list)
    """The names of the rules that matched, or of the one that failed."""
    filters: dict[str, str] = field(default_factory=dict)
    """The filters of those rules by name, or with `no_match` of the rules that were tried."""
    queue: str | None = None
    """Where the copy goes. After a failure it goes to a dead-letter or fallback queue, if any."""
    sequence_number: int | None = None
    """The copy's, in `queue`."""
    error: str | None = None
    subscribed_queue: str | None = None
    """The queue of a subscription that has none of its own. SNS names those by a UUID."""
