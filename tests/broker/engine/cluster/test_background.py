"""Each queue's background work is done by its owner, and by no other node."""

import asyncio

import pytest

from queue_runtime.errors import QueueNotFound
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.engine.cluster.roster import read_nodes
from tests.broker.engine.cluster.rig import on_cluster
from tests.broker.engine.helpers import bodies, held, make, sending, settling


@on_cluster
async def test_only_the_owner_watches_a_forwarding_queue(cluster):
    await cluster.nodes("ab")
    target = await make(cluster.engines["a"], "target")
    source = await cluster.queue("c", through="a", among="abc", forward_to="target")
    await source.run(sending("one"))
    await cluster.node("c")
    await asyncio.sleep(70)
    assert cluster.holders(source.name) == ["c"]
    assert await held(target) == ["one"]


@on_cluster
async def test_forwarding_goes_on_through_the_queues_of_other_nodes(cluster):
    await cluster.nodes("abc")
    await asyncio.sleep(2)
    last = await cluster.queue("a", through="a")
    middle = await cluster.queue("c", through="a", forward_to=last.name)
    first = await cluster.queue("b", through="a", forward_to=middle.name)
    await first.run(sending("one"))
    assert bodies(await last.receive(cmd.Receive(), wait=0.5)) == ["one"]


@on_cluster
async def test_the_owner_forwards_from_a_queue_that_was_missing_a_moment_ago(cluster):
    a, _ = await cluster.nodes("ab")
    last = await cluster.queue("a", through="a")
    await asyncio.sleep(2)
    name = cluster.name_owned_by("b")
    with pytest.raises(QueueNotFound):
        await a.queue(name).settings()
    await make(a, name, forward_to=last.name)
    steps = [cmd.Step(last.name, sending("one")), cmd.Step(name, sending("two"))]
    await a.transact(cmd.Transaction(steps))
    await asyncio.sleep(0.5)
    assert await held(last) == ["one", "two"]


@on_cluster
async def test_every_node_prunes_its_own_queues(cluster):
    for name in "abc":
        a = await cluster.node(name, options={"history_seconds": 8})
    queues = [await cluster.queue(owner, through="a") for owner in "abc"]
    for queue in queues:
        await queue.run(sending("one"))
        await queue.run(settling(await queue.receive(cmd.Receive())))
    await asyncio.sleep(60)
    for owner, queue in zip("abc", queues, strict=True):
        assert await a.store.read_bodies(await queue.stream_id(), [1]) == []
        assert cluster.holders(queue.name) == [owner]


@on_cluster
async def test_the_owner_drains_a_queues_outbox(cluster):
    await cluster.nodes("abc")
    queues = [await cluster.queue(owner, through="a") for owner in "abc"]
    for queue in queues * 2:
        cluster.database.commit_outbox([cluster.database.outbox.new_row(queue.name, b"", "id", 1)])
        await asyncio.sleep(1.5)
    for owner, queue in zip("abc", queues, strict=True):
        assert len(await held(queue)) == 2
        assert cluster.holders(queue.name) == [owner]


@on_cluster
async def test_a_node_that_owns_nothing_passes_every_call(cluster):
    await cluster.node("engine")
    front = await cluster.node("front", owns=False)
    for number in range(8):
        queue = await make(front, f"q{number}", forward_dead_letters_to="other")
        await queue.run(sending("one"))
    await asyncio.sleep(70)
    assert list(front.loaded_names()) == []
    assert [node.owns for node in await read_nodes(front.store)] == [True, False]


@on_cluster
async def test_an_embedded_client_works_beside_the_nodes(cluster):
    await cluster.nodes("ab")
    queue = await cluster.queue("b", through="a")
    receiving = asyncio.ensure_future(queue.receive(cmd.Receive(), wait=5))
    await (await cluster.embedded()).queue(queue.name).run(sending("one"))
    assert bodies(await receiving) == ["one"]
