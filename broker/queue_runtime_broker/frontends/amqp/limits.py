"""What one connection may cost."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Limits:
    frame_bytes: int = 256 * 1024
    sessions: int = 5_000
    links: int = 5_000
    attach_bytes: int = 8 * 1024
    """The encoded size of an attach, which is kept for as long as its link."""
    partial_bytes: int = 128 * 1024 * 1024
    """Of messages whose last frame has not arrived, on all links together."""
    unsettled: int = 100_000
    """Deliveries awaiting the peer's outcome. Past this, the fullest session forgets its oldest."""
    stall_seconds: float = 30
    """For the handshake to finish, and for any one frame to arrive whole."""
    idle_seconds: float = 240
    pause_seconds: float = 1
    """How long a session's next messages wait for a receiver that may release earlier ones."""
    min_heartbeat_seconds: float = 0.1
