import asyncio

from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.events import format_level_of
from queue_runtime_broker.engine.persistence.log import events_of
from queue_runtime_broker.store.memory import MemoryStore
from tests.broker.engine.helpers import bodies, faults, make, sending, settling
from tests.broker.engine.hooks import HookedStore, raising


async def test_a_backlog_leaves_another_queues_bodies_in_the_cache(start, clock, database):
    store = HookedStore(clock, database)
    engine = await start(store, body_cache_bytes=400_000)
    backlog, other = await make(engine, "backlog"), await make(engine, "other")
    batch = [f"{n:0100}" for n in range(700)]
    await backlog.run(sending(*batch))
    await other.run(sending("cached"))
    for _ in range(3):
        await backlog.run(sending(*batch))
    store.before["read_bodies"] = raising(AssertionError("the body was read from the store"))
    assert bodies(await other.receive(cmd.Receive())) == ["cached"]
    store.before.clear()
    batches = await asyncio.gather(*(backlog.receive(cmd.Receive(700)) for _ in range(4)))
    assert list(map(bodies, batches)) == [batch] * 4


async def test_a_queue_shares_locks_only_once_the_format_level_is_raised(start, clock, database):
    database.format_level = 1
    engine = await start(MemoryStore(clock, database))
    queue = await make(engine)
    await queue.run(sending(*"abcdef"))
    before = await queue.receive(cmd.Receive(3))
    rows = await engine.store.read_log(await queue.stream_id(), 0, 1_000_000)
    assert {format_level_of(event) for row in rows for event in events_of(row)} == {1}

    database.format_level = 2
    for body in "gh":
        await queue.run(sending(body))
    after = await queue.receive(cmd.Receive(5))
    assert bodies(before + after) == list("abcdefgh")
    assert len({delivery.entry.lock for delivery in after}) == 1
    await queue.run(settling(before + after))
    assert await faults(engine) == []
