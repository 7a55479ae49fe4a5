"""Service Bus's documented bounds, and this provider's own."""

from queue_runtime._model.limits import MIB

STANDARD_MESSAGE_BYTES = 256 * 1024
PREMIUM_MESSAGE_BYTES = 100 * MIB
PREMIUM_BATCH_BYTES = MIB
PROPERTY_BYTES = 32 * 1024
ALL_PROPERTIES_BYTES = 64 * 1024
SHORTEST_LOCK_SECONDS = 1
LONGEST_LOCK_SECONDS = 300
SHORTEST_DUPLICATE_WINDOW_SECONDS = 20
LONGEST_DUPLICATE_WINDOW_SECONDS = 7 * 86400
BASIC_TTL_SECONDS = 14 * 86400
THROTTLE_SECONDS = 2
"""How long a throttled namespace tells its clients to wait."""
PARTITIONS = 16
PARTITION_SHIFT = 48
"""The bits of a sequence number above these are the partition's number."""
PEEK_MESSAGES = 250
STANDARD_QUEUE_GIGABYTES = (1, 2, 3, 4, 5)
PREMIUM_QUEUE_GIGABYTES = (*STANDARD_QUEUE_GIGABYTES, 10, 20, 40, 80)

ENVELOPE_BYTES = 512
"""Kept free in each message, so that a later copy of it still fits."""

FORGET_SECONDS = LONGEST_LOCK_SECONDS + 60
"""A lock unused for this long has expired. A receiver unused for this long is closed."""

IDLE_SECONDS = 100
"""Other connections send no heartbeats, so they are closed before the service would end them."""

POOLED_LINKS = 32
"""The most senders that a client has for one entity, and the most receivers of each kind."""

CACHED_LINKS = 200
MAX_DELAY_LOCKS = 1_000
"""The most sessions, and the most messages, that one client keeps locked for a delay."""

MAX_SKIPPED_MESSAGES = 5_000
"""The most messages that are kept locked in order to reach those behind them."""
