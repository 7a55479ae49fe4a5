"""Time travel: a queue's state at a past time, rebuilt from a snapshot and the log after it."""

import asyncio
from datetime import datetime

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.commands import Summary
from queue_runtime_broker.core.decisions.administration import summarize
from queue_runtime_broker.core.decisions.expiry import expire
from queue_runtime_broker.core.evolve import evolve
from queue_runtime_broker.engine.commit.wall_time import summary_in_wall_time
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.history.log_reader import QueueLog
from queue_runtime_broker.history.long_reads import long_reads_of
from queue_runtime_broker.times import precise

_CLOCK_SLACK_MS = 5_000
"""A caller's "now" may be a little ahead of the broker's."""


async def summary_at(engine: Engine, queue: str, time: datetime) -> Summary:
    async with long_reads_of(engine).slot():
        log = await QueueLog.of(engine, queue)
        now, asked = log.now, log.ms_of(time)
        if asked < log.earliest:
            raise log.too_early()
        if asked > now + _CLOCK_SLACK_MS:
            shown = precise(log.time_of(now))
            raise InvalidArgument(f"that time is yet to come; it is now {shown}")
        moment = min(asked, max(now, log.earliest))
        position = await log.position_at(moment)
        replica = await log.replica_before(position)
        async for row in log.rows(replica.head.position, position):
            replica.apply(row)
        # If no broker was running then, expiries that were already due are later in the log.
        state = replica.state
        while events := expire(state, moment):
            for event in events:
                evolve(state, event, moment)
            state.commit()
            await asyncio.sleep(0)
        return summary_in_wall_time(summarize(state, moment), log.skew)
