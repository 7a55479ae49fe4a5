"""Reading a queue's counts from its log, without keeping the queue in memory."""

from typing import NamedTuple

from queue_runtime.errors import DataDamaged
from queue_runtime_broker.core.commands import Summary
from queue_runtime_broker.core.decisions.administration import summarize
from queue_runtime_broker.engine.commit.wall_time import summary_in_wall_time
from queue_runtime_broker.engine.log_clock import LogClock
from queue_runtime_broker.engine.persistence.snapshots import open_replica
from queue_runtime_broker.store.protocol import Store


class StoredSummary(NamedTuple):
    summary: Summary
    subscriptions: int
    deadline: int | None
    """The log time at which the summary goes out of date, even if nobody calls the queue."""


async def stored_summary(store: Store, clock: LogClock, stream: int) -> StoredSummary | None:
    """None if only loading the queue can tell, as when it has a deadline to apply first."""
    try:
        replica = await open_replica(store, stream)
    except DataDamaged:
        # The queue may have been pruned or deleted meanwhile, which a load tells from damage.
        return None
    state, now = replica.state, clock.now(stream)
    deadline = state.next_deadline()
    if state.totals.deleted or clock.is_ahead(stream, replica.time) or (deadline or now + 1) <= now:
        return None
    summary = summary_in_wall_time(summarize(state, now), clock.skew(stream))
    return StoredSummary(summary, len(state.subscriptions.values), deadline)
