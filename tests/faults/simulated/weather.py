"""The one source of chance in a run, and a tally of what it did."""

import asyncio
import random
from collections import Counter

_FAULTS = {
    "store call fails": 0.03,
    "store call is slow": 0.02,
    "reading bodies fails": 0.15,
    "commit is refused": 0.03,
    "commit is lost unreported": 0.04,
    "commit lands unreported": 0.04,
    "commit lands late": 0.04,
    "notification is lost": 0.5,
    "reply is lost": 0.05,
    "request arrives late": 0.03,
    "call is cancelled": 0.06,
    "node crashes": 0.15,
    "node restarts": 0.1,
    "node freezes": 0.15,
    "process is killed while closing": 0.15,
    "clock jumps": 0.15,
    "clock steps back by hours": 0.2,
    "clock steps forward by hours": 0.2,
    "database is unreachable": 0.1,
    "node joins": 0.15,
    "node leaves": 0.15,
    "owner freezes": 0.2,
    "nodes are partitioned": 0.2,
    "machine vanishes": 0.33,
    "connection between nodes is cut": 0.03,
    "node's frames are delayed": 0.02,
}
FAULTS = tuple(_FAULTS)


class Weather(random.Random):
    """Each seed turns some faults off and others up: a mix of all would hide the rarer paths."""

    def __init__(self, seed):
        super().__init__(seed)
        self.rates = {name: rate * self.choice((0, 0, 1, 1, 3)) for name, rate in _FAULTS.items()}
        self.latency = self.choice((0.001, 0.005, 0.03))
        self.struck = Counter()
        self.calm = True

    def strikes(self, fault):
        if self.calm or self.random() >= self.rates[fault]:
            return False
        self.struck[fault] += 1
        return True

    def moment(self):
        return self.expovariate(1 / self.latency)

    def delay(self):
        """From milliseconds to longer than the engine's patience."""
        return self.choice((0.01, 0.1, 0.5, 3)) * self.uniform(0.2, 2)

    async def travel(self):
        if not self.calm:
            await asyncio.sleep(self.moment())
