"""What the outbox holds for a queue."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class OutboxHealth:
    """Committed messages that are not in their queue yet. Ages are seconds since they were sent.

    A broker will send the `waiting` ones. The `refused` ones stay until `qrt outbox` retries or
    deletes them.
    """

    queue: str
    waiting: int
    oldest_waiting_age: float | None
    refused: int
    oldest_refused_age: float | None
