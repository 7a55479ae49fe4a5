"""What Service Bus can do, by tier."""

from queue_runtime._model.capabilities import SENT_BEFORE_COMPLETION, Capabilities
from queue_runtime._providers.servicebus import limits

_NOT_ON_BASIC = (
    "sessions",
    "named_sessions",
    "session_state",
    "session_scheduling",
    "duplicate_detection",
    "duplicate_window",
    "topics",
)


def _tier(message_bytes: int, batch_bytes: int, *, is_basic: bool = False) -> Capabilities:
    return Capabilities(
        "Service Bus",
        limits={
            "max_message_bytes": message_bytes,
            "max_batch_bytes": batch_bytes,
            "max_property_bytes": limits.PROPERTY_BYTES,
            "min_lock_seconds": limits.SHORTEST_LOCK_SECONDS,
            "max_lock_seconds": limits.LONGEST_LOCK_SECONDS,
            "min_duplicate_window_seconds": limits.SHORTEST_DUPLICATE_WINDOW_SECONDS,
            "max_duplicate_window_seconds": limits.LONGEST_DUPLICATE_WINDOW_SECONDS,
            "throttle_seconds": limits.THROTTLE_SECONDS,
            **({"max_ttl_seconds": limits.BASIC_TTL_SECONDS} if is_basic else {}),
        },
        emulated={
            "worker_send": SENT_BEFORE_COMPLETION,
            "abandon_delay": "a copy is scheduled; in a session, or without the rights for that, "
            "this client keeps the lock, so the delay ends early if it stops",
            "redrive": "each message is copied back, then completed in the dead letters",
            "purge": "messages are received and completed; those that others have locked stay",
        },
        unsupported={
            "queue_limits": "Service Bus bounds a queue only by size, so `max_bytes` must be "
            "1 to 5 whole GiB (on Premium also 10, 20, 40 or 80); for others, use the broker",
            "exact_stats": "Service Bus counts locked and deferred messages as active",
            "transactions": "the Python SDK has none; use `context.send` in a worker, "
            "or the broker",
            "halt_sessions": "Service Bus goes on with a session after a dead letter; "
            "use the broker",
            "selection": "Service Bus cannot pick messages out; receive and complete them, "
            "or use the broker",
            "erase": "Service Bus cannot find a message by its id; receive and complete it, "
            "or use the broker",
            "history": "Service Bus keeps none; use the broker",
            **dict.fromkeys(_NOT_ON_BASIC if is_basic else (), "it needs the Standard tier"),
        },
    )


BASIC = _tier(limits.STANDARD_MESSAGE_BYTES, limits.STANDARD_MESSAGE_BYTES, is_basic=True)
STANDARD = _tier(limits.STANDARD_MESSAGE_BYTES, limits.STANDARD_MESSAGE_BYTES)
PREMIUM = _tier(limits.PREMIUM_MESSAGE_BYTES, limits.PREMIUM_BATCH_BYTES)
BY_SKU = {"Basic": BASIC, "Standard": STANDARD, "Premium": PREMIUM}
