import asyncio

import pytest

from tests.support.client_faults import Faults, eventually
from tests.support.clocks import HOUR, SteppingClock
from tests.support.workers import drained, new_queue, working


@pytest.fixture
def queue_clock():
    return SteppingClock()


@pytest.mark.parametrize("step", [-HOUR, HOUR])
async def test_a_worker_renews_on_time_across_a_step(queue_client, queue_clock, step):
    queue = await new_queue(queue_client, lock_duration=30)
    renewals, runs, finish = Faults(queue_client).calls["renew"], [], asyncio.Event()

    async def handle(message, context):
        runs.append(context)
        await finish.wait()

    await queue.send("a")
    async with working(queue, handle, concurrency=2):
        try:
            await eventually(lambda: runs)
            queue_clock.step(step)
            for count in range(1, 5):
                queue_clock.advance(10)
                await eventually(lambda n=count: len(renewals) == n)
                await queue.stats()
        finally:
            finish.set()
        await drained(queue)
    [context] = runs
    assert not context.lock_lost
