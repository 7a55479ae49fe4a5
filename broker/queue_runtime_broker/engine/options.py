"""The engine's settings."""

from dataclasses import dataclass

from queue_runtime._model.limits import MIB


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineOptions:
    """Sizes are bytes and times are seconds."""

    history_seconds: float | None = None
    history_bytes: int | None = None
    """Limits on each queue's history, to store in the database. None leaves the stored one."""
    body_cache_bytes: int = 64 * MIB
    idle_seconds: float = 300
    """A queue unused for this long leaves memory."""
    poll_seconds: float = 1
    """How often waiting receives look for commits whose notification was lost."""
    contention_seconds: float = 0.2
    """After losing a race, a queue commits under its lock until no other has written this long."""
    doubt_seconds: float = 15
    """How long to try to learn the outcome of a commit before reporting `OutcomeUnknown`."""
    commit_bytes: int = 8 * MIB
    commit_steps: int = 1_500
    """Commands and message changes in one commit, which bounds a pause of the event loop."""
    snapshot_steps: int = 50_000
    """A snapshot is taken only if it saves replaying at least this many message changes."""
    max_pending_calls: int = 100_000
    max_pending_bytes: int = 256 * MIB
    """Beyond either limit, new calls are refused with `Throttled`."""
    server: bool = False
    """A server watches every forwarding queue. Other processes do housekeeping as they close."""
