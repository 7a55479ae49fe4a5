"""What SQS can do by itself, and with a broker as its `state`."""

from queue_runtime._model.capabilities import SENT_BEFORE_COMPLETION, Capabilities
from queue_runtime._protocols.sqs import limits

_USE_STATE = "connect with `state=`, the URL of a broker that the consumers share"
_IN_STATE = "done by the `state` broker"

_LIMITS = {
    "max_message_bytes": limits.MESSAGE_BYTES,
    "max_lock_seconds": limits.LONGEST_LOCK_SECONDS,
    "retention_seconds": limits.RETENTION_SECONDS,
}
_ALWAYS_EMULATED = {
    "worker_send": SENT_BEFORE_COMPLETION,
    "topics": "SNS, with an SQS queue for each subscription; only rules that fit a filter policy",
}
_NEVER = {
    "transactions": "SQS has none; use `context.send` in a worker, or the broker",
    "halt_sessions": "SQS goes on with a group after a dead letter; use the broker",
    "selection": "SQS cannot pick messages out; receive and complete them, or use the broker",
    "erase": "SQS cannot find a message by its id; receive and complete it, or use the broker",
    "atomic_batch": "SQS accepts or refuses each message alone; see `BatchFailed.outcomes`",
    "queue_limits": "SQS never refuses a send because a queue is full; use the broker",
    "exact_stats": "SQS's counts are approximate, and it does not count sessions",
}
_NEED_STATE = (
    "duplicate_window",
    "session_scheduling",
    "cancel_scheduled",
    "defer",
    "peek",
    "named_sessions",
    "session_state",
    "sequence_numbers",
    "release",
)
_EMULATED_DIRECTLY = {
    "lock_fencing": "the client that received a message keeps its lock's deadline",
    "dead_letter_reasons": "a copy with the reason is sent, then the original is deleted",
    "redrive": "each message is copied back, then deleted from the dead letters",
    "ttl": "checked when a message is received; SQS deletes it after 14 days",
    "scheduling": "past 15 minutes, a receiver sends the message on with a new delay",
    "sessions": "an accepted session yields one message; accept again for the next",
}

DIRECT = Capabilities(
    "SQS",
    limits=_LIMITS | {"duplicate_window_seconds": limits.DUPLICATE_WINDOW_SECONDS},
    emulated=_EMULATED_DIRECTLY | _ALWAYS_EMULATED,
    unsupported=_NEVER
    | dict.fromkeys(_NEED_STATE, _USE_STATE)
    | {
        "duplicate_window": f"it has only 300 seconds, on session queues; for others, {_USE_STATE}",
        "release": f"in a session, giving a message back uses up a delivery; {_USE_STATE}",
        "history": "SQS keeps none; use the broker",
    },
)

BROKER_BACKED = Capabilities(
    "SQS with state",
    limits=_LIMITS,
    emulated=dict.fromkeys(
        (*_NEED_STATE, *_EMULATED_DIRECTLY, "lock_renewal", "abandon_delay", "duplicate_detection"),
        _IN_STATE,
    )
    | _ALWAYS_EMULATED,
    unsupported=_NEVER | {"history": "SQS keeps none; ask the `state` broker, by its own URL"},
)
