"""A call has the same effect through any node, and only the queue's owner loads the queue."""

import asyncio
from collections import Counter
from contextlib import nullcontext
from datetime import UTC, datetime
from uuid import uuid4

import pytest
from msgspec.structs import replace

from queue_runtime._model.arguments import Action, Request
from queue_runtime._protocols.amqp.types import Symbol, ULong
from queue_runtime.errors import (
    InvalidArgument,
    LockLost,
    MessageNotFound,
    QueueFull,
    QueueNotFound,
    SessionLocked,
    Throttled,
)
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.decisions.registry import DECISIONS
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.cluster import operations
from queue_runtime_broker.engine.cluster.handle import ClusterHandle
from queue_runtime_broker.engine.cluster.ownership import owner_of
from queue_runtime_broker.engine.content import Content, encode_amendment, encode_content
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.engine.observer import Observer
from queue_runtime_broker.engine.quota import Quota
from queue_runtime_broker.history.dry_run import try_routes
from tests.broker.engine.cluster.rig import now, on_cluster, started
from tests.broker.engine.helpers import bodies, held, make, sending, settling


def test_a_new_node_takes_an_even_share_and_moves_no_other_queue():
    queues = [f"q{number}" for number in range(4000)]
    before = {queue: owner_of(queue, "abc") for queue in queues}
    after = {queue: owner_of(queue, "dcba") for queue in queues}
    assert all(after[queue] in (before[queue], "d") for queue in queues)
    assert all(900 < share < 1100 for share in Counter(after.values()).values())


def test_a_subscription_has_its_topics_owner():
    for number in range(50):
        topic = owner_of(f"topic:t{number}", "abcd")
        assert owner_of(f"t{number}/subscriptions/billing", "abcd") == topic


def test_every_method_of_a_handle_is_passed_or_is_built_on_those_that_are():
    public = {name for name, value in vars(QueueHandle).items() if callable(value)}
    inherited = {name for name in public - vars(ClusterHandle).keys() if name[0] != "_"}
    assert inherited == {"find_messages", "purge", "purge_by_status", "redrive"}


def test_every_command_is_passed_unless_it_is_known_to_stay():
    passed = {operation.command for operation in operations.OPERATIONS}
    staying = {kind.__name__ for kind in DECISIONS.keys() - passed if ".core." in kind.__module__}
    assert staying == {
        *("Configure", "Reconfigure", "Delete", "Subscribe", "ChangeSubscription", "Unsubscribe"),
        *("SendFromOutbox", "Deliver", "PublishDue", "ReleaseUndelivered"),
    }


@on_cluster
async def test_only_the_owner_loads_a_queue(cluster):
    await cluster.nodes("abc")
    queue = await cluster.queue("b", through="a", max_delivery_count=1)
    await queue.run(sending("one", "two", "three"))
    one, two = await queue.receive(cmd.Receive(2))
    await queue.run(cmd.Renew([one.token]))
    await queue.run(settling([one]))
    await queue.run(settling([two], Action.ABANDON))
    assert await held(queue, dead=True) == ["two"]
    assert await queue.redrive(["two"]) == 1
    assert await queue.find_messages("three") == [3]
    assert (await queue.settings()).max_delivery_count == 1
    assert await queue.purge() == 2
    assert cluster.holders(queue.name) == ["b"]


@on_cluster
async def test_a_delivery_is_the_same_through_any_node(cluster):
    _, b = await cluster.nodes("ab")
    queue = await cluster.queue("b", through="a")
    typed = {"id": uuid4(), "at": datetime(2030, 1, 1, tzinfo=UTC), "raw": b"\0", "no": None}
    await queue.run(cmd.Send([encode_content(Content(b"x", "m", properties=typed))]))
    note = encode_amendment("Why", "Because", {"more": uuid4()})
    await queue.run(settling(await queue.receive(cmd.Receive()), Action.DEAD_LETTER, note=note))
    (passed,) = await queue.peek(cmd.Peek(dead=True))
    assert [passed] == await b.queue(queue.name).peek(cmd.Peek(dead=True))
    assert typed.items() < passed.content.properties.items()


@on_cluster
async def test_sessions_are_passed(cluster):
    await cluster.nodes("ab")
    queue = await cluster.queue("b", through="a", sessions=True)
    await queue.run(sending("one", "two", session="s"))
    key = (await queue.accept_session(cmd.AcceptSession())).key
    with pytest.raises(SessionLocked):
        await queue.accept_session(cmd.AcceptSession("s"), wait=1)
    await queue.run(cmd.SetSessionState(key, b"state"))
    assert await queue.session_state("s") == b"state"
    assert bodies(await queue.receive(cmd.Receive(session=key, consume=True))) == ["one"]
    assert await held(queue) == ["two"]
    assert cluster.holders(queue.name) == ["b"]


@on_cluster
async def test_publishes_and_transactions_are_passed(cluster):
    a, _ = await cluster.nodes("ab")
    topic = cluster.name_owned_by("b", prefix="topic:t")
    await a.topics.create(topic, Settings())
    subscription = a.queue((await a.topics.subscribe(topic, "s", Settings())).queue)
    await asyncio.sleep(7)
    await a.queue(topic).run(sending("one"))
    steps = [
        cmd.Step(subscription.name, settling(await subscription.receive(cmd.Receive()))),
        cmd.Step(topic, sending("two")),
    ]
    assert await a.transact(cmd.Transaction(steps)) == [None, [cmd.SendReply(2)]]
    assert await held(subscription) == ["two"]
    assert cluster.holders(topic) == cluster.holders(subscription.name) == ["b"]


@on_cluster
async def test_a_dry_run_sees_the_subscriptions_that_the_owner_has_added(cluster):
    a, b = await cluster.nodes("ab")
    topic, message = cluster.name_owned_by("b", prefix="topic:t"), sending("one").new_messages[0]
    await a.topics.create(topic, Settings())
    assert await try_routes(a, topic, message, lambda name: True) == []
    cluster.database.watchers.clear()
    subscription = await b.topics.subscribe(topic, "s", Settings())
    (route,) = await try_routes(a, topic, message, lambda name: True)
    assert route.queue == subscription.queue and route.outcome == "matched"


@on_cluster
async def test_an_error_keeps_its_class_and_text(cluster):
    _, b = await cluster.nodes("ab")
    queue = await cluster.queue("b", through="a", max_messages=1)
    for command, kind in [
        (sending("one", "two"), QueueFull),
        (cmd.Settle([bytes(16)], Action.COMPLETE), LockLost),
        (cmd.CancelScheduled([2**70]), MessageNotFound),
        (cmd.Peek(1.5), InvalidArgument),
    ]:
        with pytest.raises(kind) as passed:
            await queue.run(command)
        with pytest.raises(kind) as direct:
            await b.queue(queue.name).run(command)
        assert str(passed.value) == str(direct.value)


@on_cluster
async def test_values_of_amqp_types_are_passed(cluster):
    await cluster.nodes("ab")
    queue = await cluster.queue("b", through="a", sessions=True)
    await queue.run(sending("one", session="s"))
    assert bodies(await queue.peek(cmd.Peek(start=ULong(1), session_id=Symbol("s")))) == ["one"]
    assert cluster.holders(queue.name) == ["b"]


@on_cluster
async def test_a_clients_retry_through_another_node_gets_the_first_outcome(cluster):
    a, _, c = await cluster.nodes("abc")
    name = (await cluster.queue("b", through="a")).name
    for engine in (a, c):
        await engine.queue(name, "native:key").run(sending("one", request=Request("slot", 1)))
    assert await held(a.queue(name)) == ["one"]


@on_cluster
async def test_a_call_is_observed_once_under_its_callers_name(cluster):
    seen = []

    class Recorder(Observer):
        def call(self, actor, queue, command):
            seen.append((actor, type(command)))
            return nullcontext()

    for engine in await cluster.nodes("ab"):
        engine.observe(Recorder())
    await (await cluster.queue("b", through="a")).run(sending("one"))
    assert seen == [("test", cmd.Send)]


@on_cluster
async def test_a_long_poll_is_served_by_a_send_through_another_node(cluster):
    _, _, c = await cluster.nodes("abc")
    queue = await cluster.queue("b", through="a")
    receiving = await started(queue.receive(cmd.Receive(), wait=600))
    await asyncio.sleep(200)
    await c.queue(queue.name).run(sending("one"))
    assert bodies(await asyncio.wait_for(receiving, 0.01)) == ["one"]


@pytest.mark.parametrize("how", ["time", "stop", "end_waits"])
@on_cluster
async def test_a_passed_wait_ends_as_a_direct_one_does(cluster, how):
    a, _ = await cluster.nodes("ab")
    queue, stop = await cluster.queue("b", through="a"), asyncio.Future()
    began, receiving = now(), await started(queue.receive(cmd.Receive(), 10, stop))
    {"time": list, "stop": stop.cancel, "end_waits": a.end_waits}[how]()
    assert await receiving == []
    assert now() - began == pytest.approx(10 if how == "time" else 0, abs=0.01)


@pytest.mark.parametrize("consume", [False, True])
@on_cluster
async def test_a_receive_cancelled_before_its_reply_releases_its_locks(cluster, consume):
    await cluster.nodes("ab")
    queue = await cluster.queue("b", through="a")
    await queue.run(sending("one"))
    cluster.replies("a", "b").hold()
    (await started(queue.receive(cmd.Receive(consume=consume)))).cancel()
    cluster.replies("a", "b").deliver()
    await asyncio.sleep(0.01)
    (again,) = await queue.receive(cmd.Receive())
    assert again.entry.deliveries == 1


@on_cluster
async def test_a_reply_over_the_callers_quota_is_refused_and_released(cluster):
    a, _ = await cluster.nodes("ab")
    queue, quota = await cluster.queue("b", through="a"), Quota(1)
    await queue.run(sending("x" * 20_000))
    with quota.overdraft(2), pytest.raises(Throttled):
        await a.queue(queue.name, "test", quota).receive(cmd.Receive())
    assert len(await queue.receive(cmd.Receive())) == 1


@on_cluster
async def test_the_calls_that_await_another_node_are_bounded(cluster):
    await cluster.node("a", options={"max_pending_calls": 2})
    await cluster.node("b")
    queue = await cluster.queue("b", through="a")
    sends = [queue.run(sending(body)) for body in ("one", "two", "three")]
    *_, refused = await asyncio.gather(*sends, return_exceptions=True)
    assert isinstance(refused, Throttled)
    await queue.run(sending("four"))
    assert await held(queue) == ["one", "two", "four"]


@on_cluster
async def test_known_settings_cost_no_hop(cluster):
    a, _ = await cluster.nodes("ab")
    queue = await cluster.queue("b", through="a", lock_ms=1234)
    await queue.run(sending("one"))
    cluster.calls("a", "b").hold()
    assert a.is_loaded(queue.name)
    assert (await asyncio.wait_for(queue.settings(), 0.01)).lock_ms == 1234


@pytest.mark.parametrize("changer", ["a", "b", "c", "embedded"])
@on_cluster
async def test_a_change_of_settings_reaches_every_node(cluster, changer):
    await cluster.nodes("abc")
    queue = await cluster.queue("b", through="a")
    await queue.run(sending("one"))
    engine = cluster.engines.get(changer) or await cluster.embedded()
    await engine.update_queue(queue.name, lambda old: replace(old, lock_ms=5))
    await asyncio.sleep(0.001)
    assert (await queue.settings()).lock_ms == 5
    assert cluster.holders(queue.name) == ["b"]


@on_cluster
async def test_racing_changes_of_settings_all_count(cluster):
    a, _, c = await cluster.nodes("abc")
    queue = await cluster.queue("b", through="a", lock_ms=1000)

    def longer(old):
        return replace(old, lock_ms=old.lock_ms + 1)

    await asyncio.gather(*(engine.update_queue(queue.name, longer) for engine in [a, c] * 10))
    assert (await queue.run(cmd.Describe())).settings.lock_ms == 1020


@pytest.mark.parametrize("deleter", ["a", "b", "c", "embedded"])
@on_cluster
async def test_a_deleted_queue_is_forgotten_by_every_node(cluster, deleter):
    a, *_ = await cluster.nodes("abc")
    queue = await cluster.queue("b", through="a")
    await queue.run(sending("one"))
    await (cluster.engines.get(deleter) or await cluster.embedded()).delete_queue(queue.name)
    await asyncio.sleep(0.001)
    with pytest.raises(QueueNotFound):
        await queue.settings()
    assert (await (await make(a, queue.name, sessions=True)).settings()).sessions
