"""Which calls share a commit, when callers need a few turns of the loop to call again."""

import asyncio

import pytest

from queue_runtime_broker.core.commands import Send
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.content import Content, encode_content
from queue_runtime_broker.engine.engine import Engine, EngineOptions
from queue_runtime_broker.store.memory import MemoryStore


@pytest.mark.parametrize(("server", "commits"), [(True, 2), (False, 3)])
async def test_only_a_busy_server_waits_for_the_callers_it_has_answered(server, commits):
    store, appended = MemoryStore(), []
    entered, gate = asyncio.Event(), asyncio.Event()
    engine = Engine(store, EngineOptions(server=server))
    await engine.create_queue("q", Settings())
    queue, append = engine.queue("q"), store.append
    await queue.settings()

    async def held_append(appends):
        appended.append(appends)
        entered.set()
        await gate.wait()
        return await append(appends)

    async def send():
        await queue.run(Send([encode_content(Content(b"x", "id"))]))

    async def remote_client():
        await send()
        for _ in range(3):
            await asyncio.sleep(0)
        await send()

    store.append = held_append
    first = asyncio.create_task(remote_client())
    await entered.wait()
    second = asyncio.create_task(send())
    await asyncio.sleep(0)
    gate.set()
    await asyncio.gather(first, second)
    assert len(appended) == commits
    await engine.close()
