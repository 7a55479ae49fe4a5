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
