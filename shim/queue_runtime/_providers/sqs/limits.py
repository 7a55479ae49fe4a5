"""SQS's own bounds."""

MESSAGE_BYTES = 1024 * 1024
BATCH_ENTRIES = 10
LONGEST_POLL_SECONDS = 20
LONGEST_DELAY_SECONDS = 900
LONGEST_LOCK_SECONDS = 12 * 3600
RETENTION_SECONDS = 14 * 86400
DUPLICATE_WINDOW_SECONDS = 300
MAX_RECEIVE_COUNT = 1_000

REASON_BYTES = 1024
"""What a send leaves free, so that the message still fits once it has a dead-letter reason."""


def transfer_lock_seconds(lock_duration: float) -> float:
    """How long to hide a message while copying it elsewhere. A crash delays it by this much."""
    return min(max(lock_duration, 2), 30)
