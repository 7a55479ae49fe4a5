"""Bringing a stream's replica up to date with the log. The caller owns the stream."""

from queue_runtime.errors import ConnectionFailed, DataDamaged, QueueNotFound, Throttled
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.commit.stream import Stream
from queue_runtime_broker.engine.persistence.replica import Diverged, Replica
from queue_runtime_broker.engine.persistence.snapshots import open_replica
from queue_runtime_broker.engine.runtime import Runtime
from queue_runtime_broker.store.protocol import LogReader

_LOAD_ATTEMPTS = 3


def no_such_queue(name: str) -> QueueNotFound:
    kind = "topic" if names.is_topic(name) else "queue"
    return QueueNotFound(f"there is no {kind} named {names.without_topic_prefix(name)!r}")


async def load(runtime: Runtime, stream: Stream) -> Replica:
    store = runtime.store
    faults: list[str] = []
    stream.begin_reading_log()
    while row := await store.find_queue(stream.name):
        try:
            replica = await open_replica(store, row.stream)
            if replica.state.totals.deleted:
                raise DataDamaged(f"stream {row.stream} is deleted but still in the catalog")
        except DataDamaged as error:
            # Pruning under a load looks like damage, but never twice in the same place.
            if str(error) in faults:
                raise DataDamaged(f"queue {stream.name!r} is stopped: {error}") from None
            faults.append(str(error))
            if len(faults) == _LOAD_ATTEMPTS:
                raise Throttled(f"queue {stream.name!r} was pruned as it loaded") from None
            continue
        await runtime.log_clock.admit(stream.name, replica.stream_id, replica.time)
        stream.attach(replica)
        runtime.by_id[replica.stream_id] = stream
        return replica
    raise no_such_queue(stream.name)


async def catch_up(runtime: Runtime, stream: Stream, reader: LogReader) -> bool:
    """Apply what other processes have committed. False if the replica had to be dropped."""
    assert stream.replica is not None
    stream.begin_reading_log()
    try:
        rows = await stream.replica.catch_up(reader, on_event=stream.waiters.wake)
    except (ConnectionFailed, Throttled):
        raise
    except Diverged:
        stream.drop_replica()
        return False
    except BaseException:
        stream.drop_replica()
        raise
    if stream.replica.state.totals.deleted:
        stream.drop_replica()
        return False
    if runtime.log_clock.is_ahead(stream.replica.stream_id, stream.replica.time):
        try:
            await runtime.log_clock.admit(
                stream.name, stream.replica.stream_id, stream.replica.time
            )
        except BaseException:
            stream.drop_replica()
            raise
    # While another process keeps writing, calls here get a turn only by taking the lock.
    if rows and (stream.pending or stream.is_contended(runtime.loop.time())):
        mark_contended(runtime, stream)
    return True


def mark_contended(runtime: Runtime, stream: Stream) -> None:
    stream.mark_contended(runtime.loop.time() + runtime.options.contention_seconds)
