"""A node's settings."""

from dataclasses import dataclass

MAGIC = b"QRTN"
"""The first bytes of a connection from another node."""
SILENT_TICKS = 4


@dataclass(frozen=True, slots=True)
class NodeOptions:
    """Times are seconds."""

    address: str
    """Where other nodes connect to: `HOST:PORT` or `unix:PATH`."""
    name: str = ""
    """Decides which queues the node owns, so it should outlast a restart. Empty is the address."""
    tls: bool = False
    """Whether its connections, in both directions, must use TLS."""
    owns: bool = True
    """Otherwise it runs calls only while it can reach no node that owns queues."""
    heartbeat_seconds: float = 1
    silence_seconds: float = 3
    """A connection ends when nothing has arrived for this long, and so does an attempt at one."""
    call_seconds: float = 120
    """A passed call lapses after this long. It must be well within `OUTCOME_WINDOW_MS`."""

    @property
    def tick_seconds(self) -> float:
        """How often a node checks its connections, and dials again where it has none."""
        return self.silence_seconds / SILENT_TICKS
