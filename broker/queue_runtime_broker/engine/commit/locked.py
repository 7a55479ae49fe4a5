"""Committing under the database's locks on the streams, so that no other process gets between."""

from collections.abc import Callable, Sequence

from queue_runtime.errors import OutcomeUnknown
from queue_runtime_broker.engine.commit.linked import LinkedRounds
from queue_runtime_broker.engine.commit.loading import catch_up, load
from queue_runtime_broker.engine.commit.recovery import (
    conclude,
    interrupted,
    resolve_unknown_outcome,
    roll_back,
)
from queue_runtime_broker.engine.commit.round import Round
from queue_runtime_broker.engine.commit.stream import Stream
from queue_runtime_broker.engine.runtime import Runtime
from queue_runtime_broker.store.protocol import CatalogChange, Verdict

Decide = Callable[[LinkedRounds], Sequence[CatalogChange]]
"""Runs commands in one round per stream, and says how the catalog changes with them."""


async def commit_locked(runtime: Runtime, streams: Sequence[Stream], decide: Decide) -> bool:
    """Lock, catch up, decide, and commit all or nothing. False means try again.

    The caller owns the streams.
    """
    replicas = [stream.replica or await load(runtime, stream) for stream in streams]
    linked = LinkedRounds([])
    catalog: Sequence[CatalogChange] = ()
    try:
        async with runtime.store.locked([replica.stream_id for replica in replicas]) as transaction:
            for stream, replica in zip(streams, replicas, strict=True):
                if replica.head.position and not await catch_up(runtime, stream, transaction):
                    return False
                stream.was_refused = False
            clock, budget = runtime.log_clock, runtime.budget()
            now = clock.wall_time()
            linked.rounds = [
                Round(*pair, clock, now, budget) for pair in zip(streams, replicas, strict=True)
            ]
            catalog = decide(linked)
            appends = linked.seal(runtime.random(16), runtime.store.format_level)
            verdict = Verdict.ACCEPTED
            if linked.has_rows():
                verdict = await transaction.commit(appends, catalog)
    except OutcomeUnknown:
        if not linked.rounds:
            raise
        return await resolve_unknown_outcome(runtime, linked, catalog)
    except Exception as error:
        linked.rollback(error)
        raise
    except BaseException:
        # The commit may land although this task was cancelled.
        roll_back(linked, interrupted())
        raise
    return conclude(runtime, linked, verdict)
