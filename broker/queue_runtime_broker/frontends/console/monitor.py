"""Counts for the pages, and ten minutes of samples for their charts.

Sampling looks only at queues that are in memory anyway. A page asks a queue for its counts only
when its log has grown, so an idle queue leaves memory even while it is being watched. Among
several nodes, a page gets each queue's counts and samples from its owner.
"""

import asyncio
import logging
from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from msgspec import msgpack

from queue_runtime.errors import QueueError
from queue_runtime_broker.core.commands import Describe, Summary
from queue_runtime_broker.engine.engine import Engine, Head
from queue_runtime_broker.frontends.common.owners import AtOwners

SAMPLE_SECONDS = 2
SAMPLES = 305
MAX_TRACKS = 200

_RATE_SAMPLES = 4
_SAMPLED_AT_ONCE = 10
_LOADED_AT_ONCE = 2
_WATCHED_SECONDS = 10

_log = logging.getLogger("queue_runtime.server")


class Sample(NamedTuple):
    """Rates are per second, and `age` is the oldest message's, in seconds."""

    time: int
    depth: float
    sent: float
    completed: float
    dead_lettered: float
    age: float


def depth_of(summary: Summary) -> int:
    return summary.active + summary.locked + summary.scheduled + summary.deferred


def age_of(summary: Summary, now: int) -> float:
    oldest = summary.oldest_enqueued_at
    return 0 if oldest is None else max(0, now - oldest) / 1000


@dataclass(slots=True)
class TrackedQueue:
    summary: Summary | None = None
    """None until the queue has been read."""
    failure: str | None = None
    samples: deque[Sample] = field(default_factory=lambda: deque(maxlen=SAMPLES))
    totals: deque[tuple[int, ...]] = field(default_factory=lambda: deque(maxlen=_RATE_SAMPLES))
    head: Head | None = None
    reading: asyncio.Task[None] | None = None
    watched_at: float = float("-inf")
    wanted_at: float = 0
    """When it was last watched, or in memory."""

    def note(self, summary: Summary) -> None:
        if self.summary is not None and self.summary.created_at != summary.created_at:
            self.samples.clear()
            self.totals.clear()
        self.summary = summary

    def sample(self, now: int) -> None:
        summary = self.summary
        if summary is None or (self.samples and self.samples[-1].time >= now):
            return
        totals = now, summary.total_sent, summary.total_completed, summary.total_dead_lettered
        self.totals.append(totals)
        ms, *grown = (new - old for new, old in zip(totals, self.totals[0], strict=True))
        if ms:
            sent, completed, dead = (max(0, count) * 1000 / ms for count in grown)
        else:
            sent, completed, dead = self.samples[-1][2:5] if self.samples else (0, 0, 0)
        self.samples.append(
            Sample(now, depth_of(summary), sent, completed, dead, age_of(summary, summary.time))
        )


def _encoded(tracks: dict[str, TrackedQueue]) -> bytes:
    return msgpack.encode({n: (t.summary, t.failure, list(t.samples)) for n, t in tracks.items()})


def _decoded(data: bytes) -> dict[str, TrackedQueue]:
    found = msgpack.decode(data, type=dict[str, tuple[Summary | None, str | None, list[Sample]]])
    return {
        name: TrackedQueue(summary, failure, deque(samples))
        for name, (summary, failure, samples) in found.items()
    }


def aligned(tracks: Collection[TrackedQueue]) -> list[list[Sample]]:
    """Samples that are all at the same times, so that they can be added up.

    Each node samples at times of its own, so the longest track gives the times.

    A queue is sampled only once it is in memory. Until then it was idle, and held what its first
    sample shows. Leaving that out would draw a surge whenever a queue is loaded.
    """
    longest = max((track.samples for track in tracks), key=len, default=deque())
    times = [sample.time for sample in longest]
    found = []
    for track in tracks:
        if (summary := track.summary) is None:
            continue
        unsampled = Sample(summary.time, depth_of(summary), 0, 0, 0, age_of(summary, summary.time))
        first = track.samples[0] if track.samples else unsampled
        earlier = [
            Sample(time, first.depth, 0, 0, 0, max(0, first.age - (first.time - time) / 1000))
            for time in times
            if time >= summary.created_at and (time < first.time or not track.samples)
        ]
        samples = list(track.samples)
        own_times = [sample.time for sample in samples]
        sampled = [
            Sample(time, *samples[count - 1][1:])
            for time in times
            if (count := bisect_right(own_times, time))
        ]
        found.append([*earlier, *sampled])
    return found


class Monitor:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._tracks: dict[str, TrackedQueue] = {}
        self._loading = asyncio.Semaphore(_LOADED_AT_ONCE)
        self._tasks: set[asyncio.Task[None]] = set()
        self._now = asyncio.get_running_loop().time
        self._owners = AtOwners(engine, "console tracks", self._look_here, _encoded, _decoded)

    def start(self) -> None:
        self._tasks.add(asyncio.create_task(self._sample_forever()))

    async def close(self) -> None:
        for task in list(self._tasks):
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    async def look(
        self, streams: Mapping[str, int], wait_seconds: float
    ) -> dict[str, TrackedQueue]:
        """Current counts by name. A queue that is not read in time loads in the background."""
        return await self._owners.ask(streams, wait_seconds)

    async def _look_here(
        self, streams: Mapping[str, int], wait_seconds: float
    ) -> dict[str, TrackedQueue]:
        heads = await self._engine.heads(list(streams.values()))
        tracks = {name: self._watch(name) for name in streams}
        for name, track in tracks.items():
            head = heads.get(streams[name])
            if track.reading is None and (track.head != head or track.summary is None):
                track.reading = task = asyncio.create_task(self._read(name, track, head))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
        if readings := [track.reading for track in tracks.values() if track.reading]:
            await asyncio.wait(readings, timeout=wait_seconds)
        return tracks

    def _watch(self, name: str) -> TrackedQueue:
        if name not in self._tracks and len(self._tracks) >= MAX_TRACKS:
            del self._tracks[min(self._tracks, key=lambda other: self._tracks[other].watched_at)]
        track, now = self._tracks.setdefault(name, TrackedQueue()), self._now()
        if now - track.watched_at > _WATCHED_SECONDS:
            # Catching up on what other servers did must not show as a burst of traffic.
            track.totals.clear()
        track.watched_at = track.wanted_at = now
        return track

    async def _read(self, name: str, track: TrackedQueue, head: Head | None) -> None:
        queue = self._engine.queue(name)
        try:
            if self._engine.is_loaded(name):
                track.note(await queue.run(Describe()))
            else:
                async with self._loading:
                    track.note(await queue.run(Describe()))
            track.head, track.failure = head, None
        except QueueError as error:
            track.failure = str(error)
        finally:
            track.reading = None

    async def _sample_forever(self) -> None:
        while True:
            await asyncio.sleep(SAMPLE_SECONDS)
            try:
                await self.sample()
            except Exception:
                _log.exception("The console could not sample the queues")

    async def sample(self) -> None:
        tracks, now = self._tracks, self._engine.log_clock.now()
        untracked = (name for name in self._engine.loaded_names() if name not in tracks)
        tracks.update(
            {name: TrackedQueue() for name in islice(untracked, MAX_TRACKS - len(tracks))}
        )
        names = list(tracks)
        for start in range(0, len(names), _SAMPLED_AT_ONCE):
            some = [name for name in names[start : start + _SAMPLED_AT_ONCE] if name in tracks]
            loaded = self._engine.loaded_summaries(some)
            for name in some:
                track = tracks[name]
                if name in loaded:
                    track.note(loaded[name])
                    track.wanted_at = self._now()
                if self._now() - track.wanted_at > SAMPLES * SAMPLE_SECONDS:
                    del tracks[name]
                else:
                    track.sample(now)
            await asyncio.sleep(0)
