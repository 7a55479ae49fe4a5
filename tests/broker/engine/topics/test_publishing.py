"""A publish reaches every subscription whose rules select it, once, or none of them."""

import asyncio

import pytest
from msgspec.structs import replace

from queue_runtime._model.arguments import Request
from queue_runtime.errors import InvalidArgument, QueueExists, QueueFull, QueueNotFound
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.decisions.topics import ChangeSubscription, ListSubscriptions
from queue_runtime_broker.core.filters.rules import Rule, SqlAction, SqlFilter
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.subscriptions import Subscription
from queue_runtime_broker.engine.content import Content, encode_content
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.engine.topics import planning
from queue_runtime_broker.engine.topics.administration import DEFAULT_RULE
from queue_runtime_broker.engine.topics.planning import Planner
from queue_runtime_broker.engine.topics.publisher import Publisher
from queue_runtime_broker.store.protocol import Verdict
from tests.broker.engine.helpers import bodies, faults, held, make, sending, settle_down, settling
from tests.support.clocks import SteppingClock

TOPIC = "topic:orders"


async def make_topic(engine, **settings):
    await engine.topics.create(TOPIC, Settings(**settings))
    return engine.queue(TOPIC, "test")


async def subscribe(engine, name, *rules, **settings):
    made = await engine.topics.subscribe(TOPIC, name, Settings(**settings), rules or [DEFAULT_RULE])
    return engine.queue(made.queue, "test")


def where(expression, action=None, name="rule"):
    return Rule(name, filter=SqlFilter(expression), action=action and SqlAction(action))


def with_properties(body, **properties):
    return cmd.Send([encode_content(Content(body.encode(), body, properties=properties))])


@pytest.fixture
async def topic(engine):
    return await make_topic(engine)


async def test_every_subscription_gets_a_copy(engine, topic):
    billing, shipping = await subscribe(engine, "billing"), await subscribe(engine, "shipping")
    await asyncio.gather(topic.run(sending("a", "b")), topic.run(sending("c")))
    assert await held(billing) == await held(shipping) == ["a", "b", "c"]
    assert await held(topic) == []
    assert await faults(engine) == []


async def test_a_topic_without_subscriptions_keeps_nothing(engine, topic):
    await topic.run(sending("a"))
    assert await held(await subscribe(engine, "late")) == []


async def test_rules_select_the_subscriptions(engine, topic):
    large, small = [
        await subscribe(engine, name, where(test))
        for name, test in (("large", "total > 9"), ("small", "total <= 9"))
    ]
    await topic.run(with_properties("a", total=10))
    await topic.run(with_properties("b", total=1))
    assert (await held(large), await held(small)) == (["a"], ["b"])


async def test_an_action_changes_only_its_own_copy(engine, topic):
    marked = await subscribe(engine, "marked", where("1=1", "SET total = total * 2"))
    plain = await subscribe(engine, "plain")
    await topic.run(with_properties("a", total=2))
    totals = [(await q.peek(cmd.Peek()))[0].content.properties["total"] for q in (marked, plain)]
    assert totals == [4, 2]


async def test_a_full_subscription_refuses_the_publish_for_all(engine, topic):
    roomy, full = await subscribe(engine, "a"), await subscribe(engine, "b", max_messages=1)
    await topic.run(sending("first"))
    with pytest.raises(QueueFull, match="subscription 'b'"):
        await topic.run(sending("second"))
    assert await held(roomy) == await held(full) == ["first"]


async def test_a_copy_without_a_session_is_dead_lettered_only_where_one_is_needed(engine, topic):
    ordered, plain = await subscribe(engine, "a", sessions=True), await subscribe(engine, "b")
    await topic.run(sending("a"))
    assert await held(ordered, dead=True) == await held(plain) == ["a"]


async def test_the_topic_detects_duplicates(engine):
    topic = await make_topic(engine, duplicate_window_ms=60_000)
    billing = await subscribe(engine, "billing")
    await topic.run(sending("a"))
    (reply,) = await topic.run(sending("a"))
    assert reply.duplicate
    assert await held(billing) == ["a"]


async def test_a_repeated_request_publishes_once(engine, topic):
    billing, send = await subscribe(engine, "billing"), sending("a", request=Request("slot", 1))
    first, second = await asyncio.gather(topic.run(send), topic.run(send))
    assert first == second == await topic.run(send)
    assert await held(billing) == ["a"]


async def test_the_shorter_ttl_of_topic_and_subscription_applies(engine, clock):
    topic = await make_topic(engine, ttl_ms=1000)
    billing = await subscribe(engine, "billing", ttl_ms=60_000)
    await topic.run(sending("a"))
    clock.advance(2)
    assert await held(billing, dead=True) == ["a"]


async def test_a_scheduled_message_goes_by_the_subscriptions_of_its_due_time(engine, topic, clock):
    await topic.run(sending("a", delay_ms=5000))
    late = await subscribe(engine, "late")
    assert await held(late) == []
    clock.advance(6)
    await topic.run(sending("b"))
    assert await held(late) == ["a", "b"]


async def test_a_scheduled_message_arrives_though_no_process_ran_when_it_fell_due(start, clock):
    first = await start(server=False)
    topic = await make_topic(first)
    billing = await subscribe(first, "billing")
    await topic.run(sending("a", delay_ms=5000))
    await first.close()
    clock.advance(6)
    second = await start(server=False)
    assert bodies(await second.queue(billing.name).receive(cmd.Receive())) == ["a"]


async def test_a_scheduled_message_that_expired_unnoticed_becomes_a_dead_letter(start, clock):
    first = await start(server=False)
    topic = await make_topic(first, ttl_ms=1000)
    billing = await subscribe(first, "billing")
    await topic.run(sending("a", delay_ms=5000))
    await first.close()
    clock.advance(60)
    billing = (await start(server=False)).queue(billing.name)
    assert (await held(billing), await held(billing, dead=True)) == ([], ["a"])


@pytest.mark.parametrize("clock", [SteppingClock()])
async def test_a_step_of_the_clock_does_not_age_a_scheduled_message(engine, clock):
    topic = await make_topic(engine, ttl_ms=60_000)
    billing = await subscribe(engine, "billing")
    await topic.run(sending("a", delay_ms=5000))
    clock.step(5 * 3600)
    clock.advance(6)
    assert await held(billing) == ["a"]


async def test_a_due_message_of_a_deleted_topic_does_not_replace_one_of_its_successor(
    engine, start, topic, clock, monkeypatch
):
    peek, replaced = QueueHandle.peek, asyncio.Event()

    async def peek_then_replace_the_topic(handle, command):
        monkeypatch.undo()
        due = await peek(handle, command)
        other = await start()
        await other.delete_queue(TOPIC)
        successor = await make_topic(other)
        await subscribe(other, "billing")
        await successor.run(sending("new", delay_ms=1000))
        await other.close()
        clock.advance(2)
        await topic.run(cmd.Describe())
        replaced.set()
        return due

    await topic.run(sending("old", delay_ms=1000))
    monkeypatch.setattr(QueueHandle, "peek", peek_then_replace_the_topic)
    clock.advance(2)
    await replaced.wait()
    assert await held(engine.queue("orders/subscriptions/billing")) == ["new"]


async def test_a_subscription_that_is_loading_holds_up_no_publish_to_another(
    engine, topic, monkeypatch
):
    slow = await subscribe(engine, "slow", where("kind = 1"))
    quick = await subscribe(engine, "quick", where("kind = 2"))
    find_queue, go_on = engine.store.find_queue, asyncio.Event()

    async def slowly(name):
        if name == slow.name:
            await go_on.wait()
        return await find_queue(name)

    monkeypatch.setattr(engine.store, "find_queue", slowly)
    publishes = [asyncio.create_task(topic.run(with_properties("a", kind=n))) for n in (1, 2)]
    await settle_down()
    done = [publish.done() for publish in publishes]
    go_on.set()
    await asyncio.gather(*publishes)
    assert done == [False, True]
    assert await held(slow) == await held(quick) == ["a"]


async def test_a_publish_that_is_cancelled_in_a_refused_commit_disturbs_no_other(
    engine, topic, monkeypatch
):
    billing = await subscribe(engine, "billing")
    await topic.run(sending("a"))

    async def cancel_and_refuse(appends):
        monkeypatch.undo()
        cancelled.cancel()
        await settle_down()
        return [Verdict.BUSY] * len(appends)

    monkeypatch.setattr(engine.store, "append", cancel_and_refuse)
    kept, cancelled = [asyncio.create_task(topic.run(sending(body))) for body in "bc"]
    await kept
    assert await held(billing) == ["a", "b"]


async def test_a_node_follows_another_nodes_changes_at_once(engine, start, topic):
    gone, changed = await subscribe(engine, "gone"), await subscribe(engine, "changed")
    await topic.run(sending("a"))
    other = await start()
    await other.delete_queue(gone.name)
    change = ChangeSubscription("changed", lambda view: replace(view, rules=()))
    await other.queue(TOPIC).run(change)
    new = await subscribe(other, "new")
    await topic.run(sending("b"))
    assert (await held(changed), await held(new)) == (["a"], ["b"])


async def test_a_queue_forwards_to_a_topic_and_a_subscription_onward(engine, topic):
    end, source = await make(engine, "end"), await make(engine, "source", forward_to=TOPIC)
    await subscribe(engine, "onward", forward_to="end")
    await source.run(sending("a"))
    assert bodies(await end.receive(cmd.Receive(), wait=30)) == ["a"]


async def test_a_transaction_completes_and_publishes_or_does_neither(engine, topic):
    source, billing = await make(engine, "in"), await subscribe(engine, "billing", max_messages=1)
    await source.run(sending("a", "b"))

    async def pass_on(delivery):
        steps = [cmd.Step("in", settling([delivery])), cmd.Step(TOPIC, sending("out"))]
        await engine.transact(cmd.Transaction(steps))

    first, second = await source.receive(cmd.Receive(2))
    await pass_on(first)
    with pytest.raises(QueueFull):
        await pass_on(second)
    assert (await held(source), await held(billing)) == (["b"], ["out"])


async def test_a_subscribed_queue_that_is_gone_gives_way_to_the_fallback(engine, topic):
    fallback, _ = await make(engine, "fallback"), await make(engine, "target")
    subscription = Subscription("s", "target", fallback_queue="fallback")
    await engine.topics.subscribe_queue(TOPIC, subscription, [DEFAULT_RULE])
    await topic.run(sending("a"))
    await engine.delete_queue("target")
    await topic.run(sending("b"))
    assert await held(fallback) == ["b"]


async def test_a_publish_outlasts_a_subscription_that_comes_and_goes(
    engine, start, topic, monkeypatch
):
    kept, other, plan = await subscribe(engine, "kept"), await start(), Planner.plan
    await subscribe(engine, "brief")
    disturbances = [1, 2]
    state_of = Publisher.state_of

    async def plan_then_unsubscribe(planner, *arguments):
        planned = await plan(planner, *arguments)
        if disturbances:
            disturbances.pop()
            await other.topics.unsubscribe(TOPIC, "brief")
        return planned

    async def subscribe_again(publisher, name):
        if len(disturbances) == 1:
            await subscribe(engine, "brief")
        return await state_of(publisher, name)

    monkeypatch.setattr(Planner, "plan", plan_then_unsubscribe)
    monkeypatch.setattr(Publisher, "state_of", subscribe_again)
    await topic.run(sending("a"))
    assert (await held(kept), disturbances) == (["a"], [])


async def test_a_publish_outlasts_a_subscription_that_is_missing_twice_under_one_plan(
    engine, start, topic, monkeypatch
):
    """It is not committed yet at the first attempt, and is deleted before the second."""
    kept, _ = await subscribe(engine, "kept"), await subscribe(engine, "brief")
    find_queue, attempts = engine.store.find_queue, []

    async def never_finds_it(name):
        if name != "orders/subscriptions/brief" or len(attempts) == 2:
            return await find_queue(name)
        attempts.append(name)
        if len(attempts) == 2:
            await (await start()).topics.unsubscribe(TOPIC, "brief")
        return None

    monkeypatch.setattr(engine.store, "find_queue", never_finds_it)
    await topic.run(sending("a"))
    assert (await held(kept), len(attempts)) == (["a"], 2)


async def test_a_transaction_that_publishes_still_reports_a_missing_queue(engine, topic):
    billing = await subscribe(engine, "billing")
    steps = [cmd.Step(TOPIC, sending("a")), cmd.Step("missing", sending("b"))]
    with pytest.raises(QueueNotFound, match="missing"):
        await engine.transact(cmd.Transaction(steps))
    assert await held(billing) == []


async def test_a_refused_batch_of_publishes_that_fills_the_commit_is_tried_singly(start):
    engine = await start(commit_steps=4)
    topic = await make_topic(engine)
    roomy, _ = await subscribe(engine, "a"), await subscribe(engine, "b", max_messages=1)
    both = asyncio.gather(*[topic.run(sending(body)) for body in "xy"], return_exceptions=True)
    await settle_down()
    stuck = both.cancel()
    assert not stuck
    assert isinstance(both.result()[1], QueueFull)
    assert await held(roomy) == ["x"]


@pytest.mark.parametrize("way", ["forwarded", "scheduled"])
async def test_a_backlog_with_too_many_copies_for_one_call_moves_in_parts(
    engine, topic, clock, monkeypatch, way
):
    monkeypatch.setattr(planning, "MAX_COPIES", 3)
    queues = [await subscribe(engine, name) for name in "ab"]
    if way == "forwarded":
        await (await make(engine, "source", forward_to=TOPIC)).run(sending(*"wxyz"))
    else:
        await topic.run(sending(*"wxyz", delay_ms=1000))
        clock.advance(2)
    await settle_down()
    assert [await held(queue) for queue in queues] == [list("wxyz")] * 2


async def test_a_subscription_takes_no_direct_send_and_a_topic_no_receive(engine, topic):
    billing = await subscribe(engine, "billing")
    with pytest.raises(InvalidArgument, match="from its topic"):
        await billing.run(sending("a"))
    with pytest.raises(InvalidArgument, match="one of its subscriptions"):
        await topic.receive(cmd.Receive())


async def test_a_queue_and_a_topic_share_a_name_only_on_request(engine, topic):
    with pytest.raises(QueueExists, match="topic 'orders'"):
        await make(engine, "Orders")
    await engine.create_queue("orders", Settings(), share_name=True)
    assert [info.name for info in await engine.list_queues()] == ["orders"]


async def test_deleting_a_topic_deletes_its_subscriptions(engine, topic):
    await subscribe(engine, "billing")
    await topic.run(sending("a"))
    await engine.delete_queue(TOPIC)
    await settle_down()
    assert await engine.list_entities() == []
    with pytest.raises(QueueNotFound, match="no topic named 'orders'"):
        await topic.run(sending("b"))


async def test_subscriptions_and_rules_come_back_from_a_snapshot(start):
    first = await start(snapshot_steps=1)
    topic = await make_topic(first)
    await subscribe(first, "large", where("total > 9"))
    before = await topic.run(ListSubscriptions())
    stream = await topic.stream_id()
    await first.close()
    second = await start()
    assert await second.store.list_snapshots(stream)
    assert await second.queue(TOPIC).run(ListSubscriptions()) == before
