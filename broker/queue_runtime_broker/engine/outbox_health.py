"""The outbox's counts, as health checks, metrics and the command line report them."""

from queue_runtime._model.outbox_health import OutboxHealth
from queue_runtime_broker.store.protocol import Store


async def outbox_health(store: Store) -> list[OutboxHealth]:
    """One entry for each queue that has rows, by name."""
    counts = await store.count_outbox()
    now = store.now()

    def age(created_at: int | None) -> float | None:
        return None if created_at is None else max(0, now - created_at) / 1000

    return [
        OutboxHealth(
            queue, c.waiting, age(c.oldest_waiting_at), c.refused, age(c.oldest_refused_at)
        )
        for queue, c in sorted(counts.items())
    ]
