"""The annotations that Service Bus gives a meaning."""

from queue_runtime._protocols.amqp.types import Symbol

PARTITION_KEY = Symbol("x-opt-partition-key")
SEQUENCE = Symbol("x-opt-sequence-number")
ENQUEUED_AT = Symbol("x-opt-enqueued-time")
LOCKED_UNTIL = Symbol("x-opt-locked-until")
STATE = Symbol("x-opt-message-state")
SCHEDULED_FOR = Symbol("x-opt-scheduled-enqueue-time")
FIRST_SEQUENCE = Symbol("x-opt-enqueue-sequence-number")
DEAD_LETTER_SOURCE = Symbol("x-opt-deadletter-source")
LOCK_TOKEN = Symbol("x-opt-lock-token")
# A received message that is sent again still carries these.
BROKERS_OWN = frozenset(
    {SEQUENCE, ENQUEUED_AT, LOCKED_UNTIL, STATE, SCHEDULED_FOR, FIRST_SEQUENCE}
    | {DEAD_LETTER_SOURCE, LOCK_TOKEN}
)
