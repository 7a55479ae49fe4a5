"""The limits and timeouts of one connection."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Limits:
    frame_bytes: int = 256 * 1024
    sessions: int = 5_000
    links: int = 5_000
    attach_bytes: int = 8 * 1024
    """The encoded size of an attach, which is kept for as long as its link."""
    partial_bytes: int = 128 * 1024 * 1024
    """The total size, over all links, of messages whose last frame has not arrived."""
    unsettled: int = 100_000
    """Deliveries awaiting the peer's outcome. Past this, the fullest session forgets its oldest."""
    stall_seconds: float = 30
    """The time allowed for the handshake, and for any one frame to arrive whole."""
    idle_seconds: float = 240
    pause_seconds: float = 1
    """How long a session's next messages wait for a receiver that may release earlier ones."""
    transactions: int = 1_000
    transaction_seconds: float = 120
    min_heartbeat_seconds: float = 0.1
