"""Nodes join, leave, freeze and lose their connections, and no call is lost, doubled or moved."""

import asyncio
import os
from itertools import count

import pytest
from msgspec.structs import replace

from queue_runtime._model.arguments import Action, Request
from queue_runtime.errors import ConnectionFailed, OutcomeUnknown
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.decisions import administration
from queue_runtime_broker.engine.cluster.ownership import owner_of
from queue_runtime_broker.engine.cluster.roster import Roster, read_nodes
from tests.broker.engine.cluster.rig import now, on_cluster, started
from tests.broker.engine.helpers import bodies, faults, held, make, sending, settling
from tests.broker.engine.hooks import HookedStore, raising


async def slowly():
    await asyncio.sleep(0.05)


async def pipeline(queue, total=100):
    """Starts a send every 10 ms, without waiting for the one before."""
    sends = []
    for number in range(total):
        sends.append(asyncio.ensure_future(queue.run(sending(str(number)))))
        await asyncio.sleep(0.01)
    await asyncio.gather(*sends)
    return [str(number) for number in range(total)]


@pytest.mark.parametrize("before", ["a", "b"])
@on_cluster
async def test_pipelined_sends_keep_their_order_when_a_new_node_takes_the_queue(cluster, before):
    await cluster.nodes("ab")
    prefixes = (f"q{number}-" for number in range(100))
    names = (cluster.name_owned_by("c", "abc", prefix) for prefix in prefixes)
    name = next(name for name in names if cluster.engines["a"].owner(name) == before)
    queue = await make(cluster.engines["a"], name)
    cluster.engines[before].store.before["append"] = slowly
    sends = await started(pipeline(queue))
    await asyncio.sleep(0.3)
    await cluster.node("c")
    assert await sends == await held(queue)
    await asyncio.sleep(7)
    assert cluster.holders(name) == ["c"]


@pytest.mark.parametrize("event", ["leaves", "is cut off", "freezes"])
@on_cluster
async def test_pipelined_sends_keep_their_order_when_the_owner(cluster, event):
    a, b, _ = await cluster.nodes("abc")
    queue = await cluster.queue("b", through="a")
    b.store.before["append"] = slowly
    sends = await started(pipeline(queue))
    await asyncio.sleep(0.3)
    if event == "leaves":
        await b.close()
    elif event == "is cut off":
        cluster.calls("a", "b").abort()
    else:
        cluster.processes["b"].freeze()
    sent = await sends
    cluster.processes["b"].thaw()
    await asyncio.sleep(2)
    assert await held(queue) == sent
    assert await faults(a) == []


@on_cluster
async def test_a_node_that_leaves_hands_its_queues_over_at_once(cluster):
    a, b = await cluster.nodes("ab")
    queue = await cluster.queue("b", through="a")
    receiving, began = await started(queue.receive(cmd.Receive(), wait=60)), now()
    await b.leave()
    await b.queue(queue.name).run(sending("one"))
    assert bodies(await receiving) == ["one"]
    await b.close()
    assert now() - began < 0.1
    assert [node.name for node in await read_nodes(a.store)] == ["a"]


@pytest.mark.parametrize("through", ["a", "b"])
@on_cluster
async def test_a_parked_long_poll_moves_to_the_new_owner(cluster, through):
    await cluster.nodes("ab")
    queue = await cluster.queue("c", through, among="abc")
    receiving = await started(queue.receive(cmd.Receive(), wait=50))
    c = await cluster.node("c")
    await asyncio.sleep(7)
    assert cluster.holders(queue.name) == ["c"]
    await c.queue(queue.name).run(sending("one"))
    assert bodies(await receiving) == ["one"]


async def with_reply_lost(cluster, work):
    cluster.replies("a", "b").hold()
    task = await started(work)
    assert not task.done()
    return await asyncio.wait_for(task, 4)


@on_cluster
async def test_a_send_whose_reply_is_lost_is_not_doubled(cluster):
    await cluster.nodes("ab")
    queue = await cluster.queue("b", through="a")
    assert await with_reply_lost(cluster, queue.run(sending("one"))) == [cmd.SendReply(1)]
    assert await held(queue) == ["one"]


@on_cluster
async def test_a_send_that_failed_is_not_repeated_behind_a_later_one(cluster):
    _, b = await cluster.nodes("ab")
    queue = await cluster.queue("b", through="a")
    await held(queue)
    cluster.replies("a", "b").hold()
    b.store.before["append"] = raising(ConnectionFailed("the database is away"))
    failed = await started(queue.run(sending("one")))
    b.store.before.clear()
    await asyncio.sleep(1.5)
    committed = await started(queue.run(sending("two")))
    cluster.calls("a", "b").hold()
    unseen = await started(queue.run(sending("three")))
    with pytest.raises(ConnectionFailed) as caught:
        await failed
    assert not isinstance(caught.value, OutcomeUnknown)
    await asyncio.gather(committed, unseen)
    assert await held(queue) == ["two", "three"]


@on_cluster
async def test_a_receive_that_failed_takes_nothing_from_behind_a_later_one(cluster):
    _, b = await cluster.nodes("ab")
    queue = await cluster.queue("b", through="a")
    await queue.run(sending("one", "two"))
    cluster.replies("a", "b").hold()
    b.store.before["append"] = raising(ConnectionFailed("the database is away"))
    failed = await started(queue.receive(cmd.Receive()))
    b.store.before.clear()
    await asyncio.sleep(1.5)
    assert bodies(await queue.receive(cmd.Receive())) == ["one"]
    assert await failed == []


@on_cluster
async def test_a_transaction_whose_reply_is_lost_is_not_doubled(cluster):
    a, _ = await cluster.nodes("ab")
    queue = await cluster.queue("b", through="a")
    await with_reply_lost(
        cluster, a.transact(cmd.Transaction([cmd.Step(queue.name, sending("1"))]))
    )
    assert await held(queue) == ["1"]


@pytest.mark.parametrize("consume", [False, True])
@on_cluster
async def test_a_receive_whose_reply_is_lost_gets_the_same_messages(cluster, consume):
    await cluster.nodes("ab")
    queue = await cluster.queue("b", through="a")
    await queue.run(sending("one", "two"))
    got = await with_reply_lost(cluster, queue.receive(cmd.Receive(consume=consume)))
    assert bodies(got) == ["one"]
    if not consume:
        await queue.run(settling(got))
    assert await held(queue) == ["two"]


@on_cluster
async def test_a_chained_redelivery_whose_reply_is_lost_gets_the_same_messages(cluster):
    await cluster.nodes("ab")
    queue = await cluster.queue("b", through="a")
    await queue.run(sending("one", "two"))
    await queue.run(settling(await queue.receive(cmd.Receive(chained=True)), Action.ABANDON))
    got = await with_reply_lost(cluster, queue.receive(cmd.Receive(2, chained=True)))
    assert [delivery.entry.deliveries for delivery in got] == [2, 1]
    await queue.run(settling(got))
    assert await held(queue) == []


@on_cluster
async def test_a_completion_whose_reply_is_lost_succeeds(cluster):
    await cluster.nodes("ab")
    queue = await cluster.queue("b", through="a")
    await queue.run(sending("one"))
    await with_reply_lost(cluster, queue.run(settling(await queue.receive(cmd.Receive()))))
    assert await held(queue) == []


@on_cluster
async def test_a_cancelled_receive_whose_reply_is_lost_strands_no_lock(cluster):
    await cluster.nodes("ab")
    queue = await cluster.queue("b", through="a")
    await queue.run(sending("one"))
    cluster.replies("a", "b").hold()
    (await started(queue.receive(cmd.Receive()))).cancel()
    await asyncio.sleep(5)
    assert bodies(await queue.receive(cmd.Receive())) == ["one"]


@pytest.mark.parametrize("frozen_seconds", [0, 200, 700])
@on_cluster
async def test_a_frozen_owner_never_runs_a_call_that_was_run_elsewhere(cluster, frozen_seconds):
    await cluster.nodes("ab")
    queue = await cluster.queue("b", through="a", lock_ms=1000)
    await queue.run(sending("first"))
    cluster.processes["b"].freeze()
    calls = cluster.calls("a", "b")
    # The owner must not learn that the connection has ended before it has run the calls.
    calls.other.abort = list

    async def change():
        await queue.run(administration.Purge(False))
        await queue.run(sending("second"))

    await asyncio.gather(queue.run(sending("one")), change(), queue.receive(cmd.Receive(), 1))
    await asyncio.sleep(frozen_seconds)
    # Other clients' requests sweep out the outcomes and the fence, once those have lapsed.
    for slot in "vwxyz":
        await queue.run(administration.ResetDuplicates(request=Request(slot, 1)))
    cluster.processes["b"].thaw()
    await asyncio.sleep(0.1)
    assert bodies(await queue.receive(cmd.Receive(10))) == ["second"]


@on_cluster
async def test_a_frozen_owner_never_undoes_a_later_change_of_settings(cluster):
    a, _ = await cluster.nodes("ab")
    queue = await cluster.queue("b", through="a", lock_ms=1000)
    calls = cluster.calls("a", "b")

    def shorten(old):
        calls.hold()
        calls.other.abort = list
        cluster.processes["b"].freeze()
        return replace(old, lock_ms=5)

    await a.update_queue(queue.name, shorten)
    await a.update_queue(queue.name, lambda old: replace(old, lock_ms=1000))
    calls.deliver()
    cluster.processes["b"].thaw()
    await asyncio.sleep(2)
    assert (await queue.run(cmd.Describe())).settings.lock_ms == 1000


@on_cluster
async def test_a_call_in_doubt_is_not_reported_as_undone(cluster):
    a, _ = await cluster.nodes("ab")
    queue = await cluster.queue("b", through="a")
    a.store.before["append"] = raising(ConnectionFailed("the database is away"))
    with pytest.raises(OutcomeUnknown):
        await with_reply_lost(cluster, queue.run(sending("one")))
    a.store.before.clear()
    await queue.run(sending("two"))
    assert await held(queue) == ["one", "two"]


@on_cluster
async def test_a_node_that_cannot_be_reached_is_passed_over(cluster, caplog):
    cluster.unreachable.add("b")
    a, _ = await cluster.nodes("ab")
    queue, began = await cluster.queue("b", through="a"), now()
    await queue.run(sending("one"))
    assert now() - began < 0.01
    await asyncio.sleep(10)
    assert caplog.text.count("node 'b' cannot be reached") == 1
    cluster.unreachable.clear()
    await asyncio.sleep(1)
    assert a.owner(queue.name) == "b"


@on_cluster
async def test_an_owner_that_has_lost_its_database_is_passed_over(cluster):
    _, b = await cluster.nodes("ab")
    queue, back = await cluster.queue("b", through="a"), asyncio.Event()
    await queue.run(sending("one"))
    b.store.before.update(append=back.wait, read_log=back.wait)
    await asyncio.wait_for(queue.run(sending("two")), 6.5)
    back.set()
    await asyncio.sleep(3)
    assert await held(queue) == ["one", "two"]
    assert cluster.engines["a"].owner(queue.name) == "b"


@on_cluster
async def test_an_outage_of_the_database_drops_no_node(cluster):
    a, b = await cluster.nodes("ab")
    for engine in (a, b):
        engine.store.before["read_log"] = raising(ConnectionFailed("the database is away"))
    await asyncio.sleep(60)
    a.store.before.clear()
    await asyncio.sleep(2.5)
    assert [node.name for node in a.nodes()] == ["a", "b"]
    b.store.before.clear()


@on_cluster
async def test_a_node_paused_within_a_heartbeat_comes_back(cluster):
    a, b = await cluster.nodes("ab")
    back = asyncio.Event()
    b.store.before["read_log"] = back.wait
    await asyncio.sleep(150)
    assert not a.reaches("b")
    back.set()
    await asyncio.sleep(2)
    assert a.reaches("b")


@on_cluster
async def test_nodes_that_leave_together_all_finish(cluster):
    engines, began = await cluster.nodes("abc"), now()
    await asyncio.gather(*(engine.leave() for engine in engines))
    await asyncio.sleep(2)
    await asyncio.gather(*(engine.close() for engine in engines))
    assert now() - began < 2.1


@on_cluster
async def test_a_restarted_node_replaces_its_entry(cluster):
    a, _ = await cluster.nodes("ab")
    cluster.processes.pop("b").freeze()
    cluster.calls("a", "b").abort()
    cluster._started.pop()
    b = await cluster.node("b")
    assert [node.key for node in a.nodes()] == [a.node.key, b.node.key]
    assert a.reaches("b")


@on_cluster
async def test_a_lock_outlasts_its_owner(cluster):
    _, b = await cluster.nodes("ab")
    queue = await cluster.queue("b", through="a")
    await queue.run(sending("one"))
    got = await queue.receive(cmd.Receive())
    await b.close()
    await queue.run(settling(got, Action.DEAD_LETTER))
    assert await held(queue, dead=True) == ["one"]


@on_cluster
async def test_settings_are_still_known_when_a_queue_returns_to_its_owner(cluster):
    a, _ = await cluster.nodes("ab")
    names = (f"q{number}" for number in count())
    name = next(n for n in names if (owner_of(n, "ab"), owner_of(n, "abc")) == ("b", "c"))
    queue = await make(a, name)
    await queue.run(sending("one"))
    c = await cluster.node("c")
    await asyncio.sleep(2)
    await c.close()
    await queue.run(sending("two"))
    assert a.is_loaded(name)


@on_cluster
async def test_many_nodes_that_start_together_all_write_their_heartbeats(cluster):
    a = await cluster.node("a")
    await a.close()
    store = HookedStore(cluster.clock, cluster.database)
    store.before["read_log"] = slowly
    nodes = [replace(a.node, name=str(number), key=os.urandom(32)) for number in range(64)]
    await asyncio.gather(*(Roster(store, os.urandom, node, list).beat() for node in nodes))
    assert len(await read_nodes(store)) == 64
