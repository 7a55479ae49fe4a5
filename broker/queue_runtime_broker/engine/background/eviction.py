"""Takes snapshots of quiet queues, and drops from memory those that are idle or another node's."""

from collections.abc import Container

from queue_runtime_broker.engine.background.attempts import every
from queue_runtime_broker.engine.background.retention import Retention
from queue_runtime_broker.engine.commit.stream import Stream
from queue_runtime_broker.engine.runtime import Runtime

_QUIET_SECONDS = 5


class Eviction:
    def __init__(self, runtime: Runtime, retention: Retention, watched: Container[str]) -> None:
        """`watched` queues stay in memory."""
        self._runtime = runtime
        self._retention = retention
        self._watched = watched

    def start(self) -> None:
        self._runtime.spawn(every(self._runtime.options.poll_seconds, self._evict_idle))

    async def _evict_idle(self) -> None:
        runtime, now = self._runtime, self._runtime.loop.time()
        for stream in list(runtime.streams.values()):
            in_use = stream.owned or stream.waiters or stream.name in self._watched
            if in_use or now - stream.used_at <= _QUIET_SECONDS:
                continue
            replica, is_own = stream.replica, runtime.owns(stream.name)
            if replica is not None and is_own and not self._is_idle(stream, now):
                self._retention.consider(replica, quiet=True)
            elif replica is None or not self._retention.under_way(replica.stream_id):
                if not is_own:
                    stream.timer.cancel()
                stream.evict()
                runtime.forget_if_unused(stream)

    def _is_idle(self, stream: Stream, now: float) -> bool:
        """A queue with a deadline coming up is not idle, since it would only be loaded again."""
        idle_seconds = self._runtime.options.idle_seconds
        if now - stream.used_at <= idle_seconds:
            return False
        deadline = stream.replica and self._runtime.next_deadline(stream.replica)
        return not deadline or deadline > self._runtime.now() + idle_seconds * 1000
