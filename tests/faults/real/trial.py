"""One run over real processes: traffic, a series of faults, a drain, and the verdict."""

import asyncio
import random
import time
from collections import Counter

from tests.faults.checker import check
from tests.faults.history import History
from tests.faults.real.clients import Azure, Boto3, Native, Transacting
from tests.faults.real.publishers import Sns, create_topic
from tests.faults.real.rig import Rig
from tests.faults.real.traffic import (
    QUEUES,
    Traffic,
    create_queues,
    drain,
    inspect,
    progress,
    series,
)

_PROTOCOLS = Native, Transacting, Boto3, Azure, Sns


async def trial(database, faults=None, seed=0, *, mount=True):
    """The violations, and a tally. With `faults` None, each kind of fault is done once."""
    history, chance, tally = History(time.time), random.Random(seed), Counter()
    async with Rig(database, history, chance, mount=mount) as rig:
        await create_queues(rig.nodes[0], history, QUEUES)
        await asyncio.to_thread(create_topic, rig.nodes[0].url, history)
        traffic = Traffic(history, chance)
        try:
            await asyncio.to_thread(traffic.add_protocols, _PROTOCOLS, rig.doors)
            traffic.add_applications(rig.url)
            await progress(traffic.clients, history, "the start")
            for fault in series(rig.faults, faults or len(rig.faults), chance):
                await fault()
                tally[fault.__name__] += 1
                natives = [client for client in traffic.clients if isinstance(client, Native)]
                if not await progress(natives, history, fault.__name__):
                    break
            await progress(traffic.clients, history, "the last fault")
            await asyncio.to_thread(traffic.stop_sending)
            waiting = await drain(rig.nodes[0], rig.url, history, QUEUES)
            tally["waiting after the last fault"] = waiting
        finally:
            await asyncio.to_thread(traffic.stop)
        await inspect(rig.nodes, rig.url, history)
    traffic.tally(tally)
    return check(history), tally
