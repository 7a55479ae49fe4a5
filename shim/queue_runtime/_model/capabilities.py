"""What a provider does natively, emulates or refuses."""

from collections.abc import Iterator, Mapping
from enum import StrEnum

from queue_runtime.errors import Unsupported

FEATURES: Mapping[str, str] = {
    "atomic_batch": "A batch is sent whole or not at all",
    "lock_renewal": "Renew a message's lock",
    "lock_fencing": "A stale receipt raises `LockLost`",
    "abandon_delay": "`abandon(delay=)`",
    "release": "Give back a message or close a session without using up a delivery",
    "dead_letter_reasons": "Dead-letter with a reason and description",
    "redrive": "Move dead letters back to their queue",
    "duplicate_detection": "Drop a repeated `message_id`",
    "duplicate_window": "Any duplicate window, on any queue",
    "ttl": "Time to live, per message and per queue",
    "scheduling": "`delay` and `scheduled_for`",
    "session_scheduling": "`delay` and `scheduled_for` on a session queue",
    "cancel_scheduled": "Cancel a scheduled message",
    "defer": "Defer, and receive by sequence number",
    "peek": "Look without locking",
    "purge": "Remove every message",
    "selection": "`purge(state=)`, and purging or redriving selected dead letters",
    "erase": "Erase a message or a session, with its copies and its history's content",
    "sessions": "Accept the next available session, in order",
    "named_sessions": "Accept a session by id",
    "session_state": "Keep state with a session",
    "halt_sessions": "Stop a session at a dead letter",
    "sequence_numbers": "Every received message has a sequence number",
    "queue_limits": "`max_messages` and `max_bytes`",
    "exact_stats": "`stats()` is exact and has every count",
    "history": "Message history, time travel and replay",
    "transactions": "`client.transaction()`: sends and settlements, all or nothing",
    "worker_send": "`context.send` commits with the message's completion",
    "topics": "Topics, subscriptions and rules",
}

SENT_BEFORE_COMPLETION = (
    "sent just before the completion, so a crash between the two sends it again; "
    "its id is the same on every delivery"
)
"""How a provider without transactions emulates `worker_send`."""


class Support(StrEnum):
    NATIVE = "native"
    EMULATED = "emulated"
    UNSUPPORTED = "unsupported"


class Capabilities(Mapping[str, Support]):
    """Feature name → native, emulated or unsupported.

    `limits` holds the provider's bounds, and `notes` says how a feature is emulated or what to
    do without it.
    """

    def __init__(
        self,
        provider: str,
        *,
        limits: Mapping[str, float],
        emulated: Mapping[str, str] | None = None,
        unsupported: Mapping[str, str] | None = None,
    ) -> None:
        self.provider = provider
        self.limits = dict(limits)
        self.notes = {**(emulated or {}), **(unsupported or {})}
        if unknown := self.notes.keys() - FEATURES.keys():
            raise ValueError(f"unknown features: {sorted(unknown)}")
        self._support = (
            dict.fromkeys(FEATURES, Support.NATIVE)
            | dict.fromkeys(emulated or (), Support.EMULATED)
            | dict.fromkeys(unsupported or (), Support.UNSUPPORTED)
        )

    def supports(self, feature: str) -> bool:
        return self[feature] is not Support.UNSUPPORTED

    def require(self, feature: str) -> None:
        """Unless the feature works, raise `Unsupported` with what to do instead."""
        if not self.supports(feature):
            raise Unsupported(f"{self.provider} cannot do {feature}: {self.notes[feature]}")

    def __getitem__(self, feature: str) -> Support:
        return self._support[feature]

    def __iter__(self) -> Iterator[str]:
        return iter(self._support)

    def __len__(self) -> int:
        return len(self._support)
