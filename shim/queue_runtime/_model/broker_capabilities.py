"""What the broker offers, embedded or over the network."""

from queue_runtime._model import limits
from queue_runtime._model.capabilities import Capabilities

BROKER_CAPABILITIES = Capabilities(
    "broker",
    limits={
        "max_message_bytes": limits.MAX_MESSAGE_BYTES,
        "max_batch_messages": limits.MAX_BATCH_MESSAGES,
        "max_batch_bytes": limits.MAX_BATCH_BYTES,
        "max_lock_seconds": limits.MAX_LOCK_SECONDS,
        "max_duplicate_window_seconds": limits.MAX_DUPLICATE_WINDOW_SECONDS,
    },
)

_LEVEL_2_FEATURES = ("erase", "halt_sessions", "topics", "transactions", "worker_send")


class AfterUpgrade(Capabilities):
    """What a broker at format level 1 will offer at level 2.

    The client checks its calls against these and leaves the refusal to the broker, so that an
    upgrade takes effect without a restart of the application.
    """


def as_shown(capabilities: Capabilities) -> Capabilities:
    """What `client.capabilities` tells the application."""
    if not isinstance(capabilities, AfterUpgrade):
        return capabilities
    note = "the database is at format level 1; run `qrt db upgrade`"
    unsupported = capabilities.notes | dict.fromkeys(_LEVEL_2_FEATURES, note)
    return Capabilities(capabilities.provider, limits=capabilities.limits, unsupported=unsupported)
