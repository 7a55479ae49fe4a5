"""A run about owners alone: one queue, few clients and a short storm, so that many can be made."""

import asyncio
from contextlib import suppress
from functools import partial

from queue_runtime.errors import TransientError
from tests.faults.simulated.applications import Application
from tests.faults.simulated.cluster import Unanswered
from tests.faults.simulated.owners import RoutingCluster
from tests.faults.simulated.run import LAYOUTS, Run

_LONGEST_DRAIN_SECONDS = 60
_ORDERED = [layout for layout in LAYOUTS if "ordered" in layout]
"""Order is what a change of owner most easily breaks."""


class ShortRun(Run):
    storm_seconds = 1.2

    def _draw(self, seed):
        self._queues = dict(self._weather.choice(LAYOUTS + 2 * _ORDERED))
        self._like_sqs = self._weather.random() < 0.5

    def _make_cluster(self, lowest_level):
        return RoutingCluster(
            self._weather, lowest_level, heartbeats=(0.5, 5, 5), silences=(0.6, 3)
        )

    async def _work(self):
        end = self._history.now() + self.storm_seconds
        start = partial(self._start, going=lambda: self._history.now() < end)
        for name, traits in self._targets.items():
            if name == "ordered":
                start(partial(Application.send_pipelined, queue=name), pause=0.1)
            else:
                start(partial(Application.send, queue=name, **traits | {"timed": False}), pause=1)
        for name in self._queues:
            if live := self._consumers(name, wait=0.5)[0]:
                steps = [live, *self._front_end_consumers(name, wait=0.5)]
                start(self._weather.choice(steps), pause=0.6)
        await asyncio.gather(*self._clients)

    async def _wait_until_drained(self):
        self._left = {"the cluster": "no answer"}
        for _ in range(_LONGEST_DRAIN_SECONDS):
            with suppress(TransientError, Unanswered):
                self._left = await super()._leftovers()
            if not self._left:
                return
            await asyncio.sleep(1)

    async def _leftovers(self):
        """Those of the drain. It ends early, so an unanswered send may still arrive after it."""
        return self._left
