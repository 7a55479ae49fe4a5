"""Only the nodes in the roster can call a node, and nobody else can read or repeat their calls."""

import asyncio
import os

import pytest

from queue_runtime.errors import ConnectionFailed, QueueFull, Unsupported
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.cluster import overview, peers
from queue_runtime_broker.engine.cluster.options import MAGIC
from tests.broker.engine.cluster.rig import on_cluster, started
from tests.broker.engine.helpers import held, sending


async def is_refused(cluster, *chunks):
    pipe = cluster.connect(asyncio.Protocol(), "b")
    for chunk in chunks:
        pipe.write(chunk)
        await asyncio.sleep(0.01)
    await asyncio.sleep(4)
    return pipe.closed


@on_cluster
async def test_a_stranger_is_told_nothing(cluster):
    await cluster.nodes("ab")
    pipe = cluster.connect(asyncio.Protocol(), "b")
    pipe.write(MAGIC + os.urandom(48))
    await asyncio.sleep(4)
    assert pipe.closed and pipe.other.written == []


@pytest.mark.parametrize("record", [b"", b"\0\0\0\x11" + bytes(17), b"\x7f\0\0\0"])
@on_cluster
async def test_a_nodes_public_key_alone_admits_nobody(cluster, record):
    a, _ = await cluster.nodes("ab")
    assert await is_refused(cluster, MAGIC + a.node.key + bytes(16), record)


@on_cluster
async def test_a_recorded_connection_cannot_be_replayed(cluster):
    await cluster.nodes("ab")
    queue = await cluster.queue("b", through="a")
    await queue.run(sending("one"))
    await queue.purge()
    assert await is_refused(cluster, *cluster.calls("a", "b").written)


@on_cluster
async def test_a_repeated_record_ends_the_connection(cluster):
    await cluster.nodes("ab")
    queue, calls = await cluster.queue("b", through="a"), cluster.calls("a", "b")
    await queue.run(sending("one"))
    calls.write(calls.written[-1])
    await asyncio.sleep(0.01)
    assert calls.closed
    assert await held(queue) == ["one"]


@on_cluster
async def test_a_body_does_not_travel_in_the_clear(cluster):
    await cluster.nodes("ab")
    queue = await cluster.queue("b", through="a")
    await queue.run(sending("a private body"))
    await held(queue)
    written = cluster.calls("a", "b").written + cluster.replies("a", "b").written
    assert b"private" not in b"".join(written)


@on_cluster
async def test_concurrent_calls_share_a_record(cluster):
    await cluster.nodes("ab")
    queue, calls = await cluster.queue("b", through="a"), cluster.calls("a", "b")
    before = len(calls.written)
    await asyncio.gather(*(queue.run(sending("one")) for _ in range(50)))
    assert len(calls.written) == before + 1


@on_cluster
async def test_nodes_of_another_version_work_apart(cluster, monkeypatch, caplog):
    a = await cluster.node("a")
    monkeypatch.setattr(peers, "VERSION", "2-other")
    b = await cluster.node("b")
    queue = await cluster.queue("b", through="a")
    await queue.run(sending("one"))
    await b.queue(queue.name).run(sending("two"))
    await asyncio.sleep(3)
    assert await held(queue) == ["one", "two"]
    assert (a.owner(queue.name), b.owner(queue.name)) == ("a", "b")
    assert caplog.text.count("is of another release") == 2


@on_cluster
async def test_two_nodes_of_one_name_are_reported(cluster, caplog):
    a = await cluster.node("a")
    await cluster.node("b", name="a")
    await asyncio.sleep(10)
    assert len(a.nodes()) == 2
    assert caplog.text.count("has this node's name") == 2


@on_cluster
async def test_of_two_nodes_of_one_name_only_the_one_that_is_reached_is_shown_as_up(cluster):
    a = await cluster.node("a")
    await cluster.node("b", name="a")
    await a.create_queue("q", Settings())
    await asyncio.sleep(3)
    shown = await overview.seen_by(a, lambda queue: True)
    assert {node.address: (node.state, node.queues) for node in shown} == {
        "a": ("up", ["q"]),
        "b": ("unreachable", []),
    }


@on_cluster
async def test_a_node_answers_questions(cluster):
    a, b = await cluster.nodes("ab")

    async def echo(payload):
        if not payload:
            raise QueueFull("no room")
        return payload

    b.answer("echo", echo)
    assert await a.ask("b", "echo", b"x") == await b.ask("b", "echo", b"x") == b"x"
    with pytest.raises(QueueFull, match="no room"):
        await a.ask("b", "echo")
    with pytest.raises(Unsupported):
        await a.ask("b", "other")
    cluster.processes["b"].freeze()
    with pytest.raises(ConnectionFailed):
        await (await started(a.ask("b", "echo", b"x")))
