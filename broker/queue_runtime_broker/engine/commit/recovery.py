"""Finding out whether a commit landed, after the connection to the database broke during it."""

import asyncio
from collections.abc import Sequence

from queue_runtime.errors import ConnectionFailed, OutcomeUnknown, QueueError, Throttled
from queue_runtime_broker.engine.commit.linked import LinkedRounds
from queue_runtime_broker.engine.runtime import Runtime
from queue_runtime_broker.store.protocol import CatalogChange, Transaction, Verdict


def interrupted() -> OutcomeUnknown:
    return OutcomeUnknown("the broker stopped during the commit")


def not_attempted(error: Exception) -> Exception:
    """The error for calls that were still pending behind a commit that failed with `error`."""
    if isinstance(error, OutcomeUnknown):
        return ConnectionFailed("the database failed before this call's turn came")
    return error


def roll_back(linked: LinkedRounds, error: Exception | None = None) -> None:
    """Undo the rounds, and have their streams read the log before they decide anything more."""
    linked.rollback(error)
    for round in linked.rounds:
        round.stream.mark_stale()


def conclude(runtime: Runtime, linked: LinkedRounds, verdict: Verdict) -> bool:
    """Commit the rounds, or roll them back to be decided again. True if they were committed."""
    if verdict is Verdict.ACCEPTED:
        linked.commit(runtime.bodies)
    else:
        roll_back(linked)
    return verdict is Verdict.ACCEPTED


async def resolve_unknown_outcome(
    runtime: Runtime, linked: LinkedRounds, catalog: Sequence[CatalogChange] = ()
) -> bool:
    """Learn whether the rounds' commit landed, and repeat it if it still can. False if it never
    will. The caller owns the streams."""
    deadline, pause = runtime.loop.time() + runtime.options.doubt_seconds, 0.05
    verdict: Verdict | None = None
    cause = "its place in the log has been pruned"
    try:
        while True:
            try:
                async with runtime.store.locked(
                    [r.replica.stream_id for r in linked.rounds]
                ) as transaction:
                    found = await commit_outcome(transaction, linked, catalog)
                # What was read is known to be durable only once the block has been left.
                verdict = found
                break
            except (ConnectionFailed, Throttled) as error:
                if runtime.loop.time() + pause > deadline:
                    cause = str(error)
                    break
                await asyncio.sleep(pause)
                pause = min(2 * pause, 1)
            except QueueError as error:
                cause = str(error)
                break
    finally:
        unknown = OutcomeUnknown(f"the change may or may not have been committed: {cause}")
        if verdict is None:
            roll_back(linked, unknown)
    if verdict is None:
        raise unknown
    return conclude(runtime, linked, verdict)


async def commit_outcome(
    transaction: Transaction, linked: LinkedRounds, catalog: Sequence[CatalogChange]
) -> Verdict | None:
    """None if pruning has removed the evidence. Any one row tells the outcome of them all."""
    appends = [round.append for round in linked.rounds]
    pruned = False
    for append in appends:
        if append.row is None:
            continue
        rows = await transaction.read_log(append.stream, append.row.position, 1)
        if rows and rows[0].position == append.row.position:
            ours = rows[0].commit_id == append.row.commit_id
            return Verdict.ACCEPTED if ours else Verdict.CONFLICT
        pruned = pruned or bool(rows)
    if pruned:
        return None
    # The first attempt may still commit. Only ACCEPTED or CONFLICT proves that it no longer can.
    verdict = await transaction.commit(appends, catalog)
    if verdict is Verdict.ACCEPTED or verdict is Verdict.CONFLICT:
        return verdict
    raise OutcomeUnknown("the database refused to repeat it")
