"""Decides when to take snapshots and which to keep, and prunes the history before them."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

from queue_runtime.errors import DataDamaged, QueueError
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.engine.background.history_limits import HistoryLimits, Limits
from queue_runtime_broker.engine.persistence.replica import Replica
from queue_runtime_broker.engine.persistence.snapshots import read_snapshot, write_snapshot
from queue_runtime_broker.engine.runtime import Runtime
from queue_runtime_broker.store.protocol import SnapshotInfo

logger = logging.getLogger("queue_runtime.broker")

BASES_PER_HISTORY = 8
"""History is pruned only up to a snapshot, so it passes its limit by about an eighth."""

_ITEM_BYTES = 120
_BODIES_PER_STEP = 2_000
_RETRY_SECONDS = 5
_LIVENESS_PARTS = ("messages", "dead", "sessions")


class Retention:
    def __init__(self, runtime: Runtime, limits: HistoryLimits) -> None:
        self._runtime = runtime
        self._store = runtime.store
        self._limits = limits
        self._running: dict[int, asyncio.Task[None]] = {}
        self._pause_until = 0.0

    def wants_snapshot(self, replica: Replica, *, quiet: bool = False) -> bool:
        """Whether replaying the log costs more than a snapshot would, or pruning needs one.

        A queue that is `quiet` has time to spare, so less of a saving is enough.
        """
        if replica.damaged_snapshots:
            return True
        if not (steps := replica.steps_since_snapshot):
            return False
        # This runs after every round, so the items are counted only if they can matter.
        state, last, share = replica.state, replica.snapshot, 10 if quiet else 1
        least = self._runtime.options.snapshot_steps
        if steps > least // share and steps > state.item_count() // 2 // share:
            return True
        elapsed = replica.time - (last.time if last else state.totals.created_at)
        grown = replica.log_bytes - (last.log_bytes if last else 0)
        return self._far_apart(elapsed, grown) and (
            self._far_apart(elapsed, 0) or grown > state.item_count() * _ITEM_BYTES * 4
        )

    def _far_apart(self, elapsed: int, grown: int) -> bool:
        max_age, max_bytes = self._limits.latest
        return elapsed * BASES_PER_HISTORY > max_age or grown * BASES_PER_HISTORY > max_bytes

    def consider(self, replica: Replica, *, quiet: bool = False) -> None:
        if replica.stream_id in self._running or not self.wants_snapshot(replica, quiet=quiet):
            return
        if self._runtime.loop.time() >= self._pause_until:
            self.snapshot(replica)

    def snapshot(self, replica: Replica) -> asyncio.Task[None]:
        """Start one, unless one is under way. The replica must have nothing uncommitted."""
        if (task := self._running.get(replica.stream_id)) is None:
            writing = write_snapshot(self._store, replica, self._runtime.random_id())
            task = self._runtime.spawn(self._finish(replica, writing, replica.steps_since_snapshot))
            task.add_done_callback(lambda _: writing.close())
            self._running[replica.stream_id] = task
        return task

    def under_way(self, stream: int) -> asyncio.Task[None] | None:
        return self._running.get(stream)

    async def _finish(
        self, replica: Replica, writing: Coroutine[Any, Any, SnapshotInfo | None], steps: int
    ) -> None:
        try:
            info = await writing
            if info is None:
                self._pause_until = self._runtime.loop.time() + _RETRY_SECONDS
                return
            replica.snapshot = info
            replica.steps_since_snapshot -= steps
            damaged, replica.damaged_snapshots = replica.damaged_snapshots, []
            await self._drop_damaged(replica.stream_id, damaged)
            limits = await self._limits.read()
            await self._drop_redundant(replica.stream_id)
            if not (self._runtime.closing and self._runtime.options.server):
                await self.prune(replica.stream_id, limits)
        except QueueError as error:
            logger.warning("stream %d was not snapshotted and pruned: %s", replica.stream_id, error)
            self._pause_until = self._runtime.loop.time() + _RETRY_SECONDS
        finally:
            del self._running[replica.stream_id]

    async def _drop_damaged(self, stream: int, damaged: list[int]) -> None:
        for snapshot in damaged:
            if not await self._store.delete_snapshot(stream, snapshot):
                logger.warning("stream %d keeps a damaged snapshot until it is pruned", stream)

    async def _drop_redundant(self, stream: int) -> None:
        """Between the oldest and the newest, keep only enough snapshots to prune by."""
        snapshots = await self._store.list_snapshots(stream)
        for info in snapshots[1:-1]:
            kept = snapshots[0]
            if self._far_apart(info.time - kept.time, info.log_bytes - kept.log_bytes):
                snapshots[0] = info
            else:
                await self._store.delete_snapshot(stream, info.id)

    async def prune(self, stream: int, limits: Limits) -> None:
        """Remove what lies before the newest intact snapshot that is past the history limit."""
        store = self._store
        snapshots = await store.list_snapshots(stream)
        log_bytes = max((info.log_bytes for info in snapshots), default=0)
        for info in reversed(snapshots):
            old = self._runtime.now(stream) - info.time >= limits.max_age_ms
            if not old and log_bytes - info.log_bytes < limits.max_bytes:
                continue
            first = await store.read_log(stream, 0, 1)
            if not first or first[0].position >= info.head.position:
                return
            if state := await self._verified(stream, info):
                # Bodies go first, so that the log's first row tells whether all of it is done.
                if await self._drop_settled_bodies(stream, info, state):
                    await store.prune_log(stream, info)
                return

    async def _verified(self, stream: int, info: SnapshotInfo) -> QueueState | None:
        rows = await self._store.read_log(stream, info.head.position, 1)
        if not rows or rows[0].head != info.head:
            return None
        try:
            return (await read_snapshot(self._store, stream, info, _LIVENESS_PARTS)).state
        except DataDamaged as error:
            if info in await self._store.list_snapshots(stream):
                logger.error("%s; history is not pruned up to it", error)
            return None

    async def _drop_settled_bodies(
        self, stream: int, base: SnapshotInfo, state: QueueState
    ) -> bool:
        states = {session.state_number for session in state.sessions.values.values()}
        above, below = state.totals.next_state_number, state.totals.next_sequence
        while numbers := await self._store.body_numbers(stream, above, below, _BODIES_PER_STEP):
            settled = [n for n in _not_held(state, numbers) if n not in states]
            if settled and not await self._store.delete_bodies(stream, base, settled):
                return False
            above = numbers[-1]
            await asyncio.sleep(0)
        return True


def _not_held(state: QueueState, numbers: list[int]) -> list[int]:
    """Those of the ascending `numbers` that are neither messages nor dead letters in `state`."""
    left = set(numbers)
    for first, stop in state.messages.ranges(max(1, numbers[0]), numbers[-1] + 1):
        left.difference_update(range(first, stop))
    dead = state.entries(sorted([number for number in left if number > 0]))
    return sorted(left.difference([entry.sequence for entry in dead]))
