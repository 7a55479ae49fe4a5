"""Topics, subscriptions and rules: whole on the broker; a cloud refuses the parts that it lacks."""

from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from uuid import UUID

import pytest

import queue_runtime as qr
from tests.contract.rig import in_session, needs, on_shared_loop, texts, timed

pytestmark = on_shared_loop

SNS = "SQS", "SQS with state"


def refused_on(rig, *providers):
    """On these providers the block must end in `Unsupported`; elsewhere it must pass."""
    is_refused = rig.client.capabilities.provider in providers
    return pytest.raises(qr.Unsupported, match=r"\w") if is_refused else nullcontext()


def of_kind(kind):
    return qr.Message(kind, properties={"kind": kind})


@needs("topics")
async def test_each_matching_subscription_gets_a_copy_of_its_own(rig):
    topic = await rig.topic("audit")
    audit = topic.subscription("audit")
    billing = await rig.subscribe(topic, "billing", filter="kind = 'paid'")
    sent = await topic.send_batch([of_kind("placed"), of_kind("paid")])
    paid = await rig.one(billing)
    assert (paid.message_id, paid.properties) == (sent[1].message_id, {"kind": "paid"})
    await billing.dead_letter(paid, "Unpayable")
    assert texts(await rig.take(audit, 2)) == ["placed", "paid"]
    await rig.assert_counts(audit, dead_lettered=0)
    with refused_on(rig, "Service Bus"):
        assert await billing.dead_letters.redrive() == 1
        await rig.assert_counts(audit, active=0)
        await rig.assert_counts(billing, active=1)
    await rig.assert_nothing(audit)


@timed
@needs("topics")
async def test_a_delayed_message_returns_to_its_own_subscription_alone(rig):
    topic = await rig.topic("a", "b")
    a, b = topic.subscription("a"), topic.subscription("b")
    await topic.send("x")
    await b.complete(await rig.one(b))
    await a.abandon(await rig.one(a), delay=5)
    await rig.assert_nothing(a)
    await rig.outlast(5)
    assert [message.delivery_count for message in await a.receive(wait=30)] == [2]
    await rig.assert_nothing(b)


@needs("topics")
async def test_a_subscription_cannot_be_sent_to(rig):
    topic = await rig.topic("audit")
    with pytest.raises(qr.InvalidArgument, match="topic"):
        await topic.subscription("audit").send("direct")


@needs("topics", "queue_limits")
async def test_a_full_subscription_refuses_the_whole_publish(rig):
    topic = await rig.topic("roomy")
    await rig.subscribe(topic, "small", max_messages=1)
    with pytest.raises(qr.QueueFull, match="small"):
        await topic.send_batch(["a", "b"])
    await rig.assert_nothing(topic.subscription("roomy"))


@needs("topics")
async def test_a_topic_drops_duplicates_for_every_subscription(rig):
    with refused_on(rig, *SNS):
        await rig.topic(duplicate_window=60)
    topic = await rig.topic(duplicate_window=300)
    ordered = await rig.subscribe(topic, "ordered", sessions=True)
    await rig.subscribe(topic, "audit")
    results = [await topic.send(qr.Message("a", message_id="a", session_id=s)) for s in "xy"]
    expected = [False, True] if rig.has("history") else [None, None]  # Only the broker says.
    assert [result.duplicate for result in results] == expected
    await rig.assert_counts(topic.subscription("audit"), active=1)
    await rig.assert_counts(ordered, active=1)


@needs("topics")
async def test_a_scheduled_publish_is_matched_when_due_unless_it_is_cancelled(rig):
    topic = await rig.topic()
    with refused_on(rig, *SNS):
        cancelled = await topic.send(qr.Message("cancelled", delay=600))
        await topic.cancel_scheduled(cancelled)
        await rig.assert_counts(topic, scheduled=0)
        await topic.send(qr.Message("kept", delay=1))
        late = await rig.subscribe(topic, "late")
        await rig.outlast(1)
        assert (await rig.one(late)).text == "kept"


@needs("topics")
@pytest.mark.parametrize("window", [None, 300])
async def test_a_subscription_can_have_sessions(rig, window):
    topic = await rig.topic(duplicate_window=window)
    with refused_on(rig, *(() if window else SNS)):
        ordered = await rig.subscribe(topic, "ordered", sessions=True)
        await topic.send_batch(in_session("s", "first", "second"))
        assert texts(await rig.work_through(ordered, 2)) == ["first", "second"]


@needs("topics")
async def test_a_topic_is_read_changed_and_listed_apart_from_queues(rig):
    client, topic = rig.client, await rig.topic("audit", ttl=60)
    name = topic.name
    await client.create_topic(qr.TopicDefinition(name, ttl=60))
    with pytest.raises(qr.QueueExists, match="ttl is 60"):
        await client.create_topic(qr.TopicDefinition(name))
    changed = await client.change_topic(name, max_message_bytes=10)
    assert changed == qr.TopicDefinition(name, ttl=60, max_message_bytes=10)
    await client.update_topic(qr.TopicDefinition(name, ttl=5))
    size = min(
        qr.TopicDefinition(name).max_message_bytes, client.capabilities.limits["max_message_bytes"]
    )
    expected = qr.TopicDefinition(name, ttl=5, max_message_bytes=size)
    assert await client.get_topic(name) == expected
    assert expected in await client.list_topics()
    assert not [queue for queue in await client.list_queues() if name in queue.name]


@needs("topics")
async def test_a_queue_and_a_topic_can_share_a_name_only_on_aws(rig):
    topic, queue = await rig.topic(), await rig.queue()
    if rig.client.capabilities.provider in SNS:
        await rig.client.create_topic(qr.TopicDefinition(queue.name))
        await rig.client.topic(queue.name).send("published")
        await rig.client.delete_topic(queue.name)
        await rig.assert_nothing(queue)
        return
    with pytest.raises(qr.QueueExists, match="topic"):
        await rig.client.create_queue(qr.QueueDefinition(topic.name))
    with pytest.raises(qr.QueueExists, match="queue"):
        await rig.client.create_topic(qr.TopicDefinition(queue.name))


@needs("topics")
async def test_deleting_a_topic_deletes_its_subscriptions(rig):
    topic = await rig.topic("audit")
    await rig.client.delete_topic(topic.name)
    with pytest.raises(qr.QueueNotFound, match="no topic"):
        await topic.send("late")
    with pytest.raises(qr.QueueNotFound):
        await topic.subscription("audit").receive()


@needs("topics")
async def test_a_subscription_is_read_changed_and_deleted(rig):
    client, topic = rig.client, await rig.topic("b", "a")
    name = topic.name
    await client.update_subscription(name, qr.QueueDefinition("a", ttl=5))
    changed = await client.change_subscription(name, "a", max_delivery_count=2)
    assert changed == qr.QueueDefinition("a", ttl=5, max_delivery_count=2)
    found = await client.get_subscription(name, "a")
    assert (found.definition, found.rules) == (changed, (qr.Rule("$Default"),))
    assert found.queue == topic.subscription("a").name
    assert [each.name for each in await client.list_subscriptions(name)] == ["a", "b"]
    await client.delete_subscription(name, "b")
    assert await client.list_subscriptions(name) == [found]
    with pytest.raises(qr.QueueNotFound, match="no subscription"):
        await client.get_subscription(name, "b")


@needs("topics")
async def test_creating_a_subscription_again_succeeds_only_if_it_is_equal(rig):
    topic = await rig.topic()
    for _ in range(2):
        await rig.subscribe(topic, "billing", filter="a = 1")
    with pytest.raises(qr.QueueExists, match="other rules"):
        await rig.subscribe(topic, "billing", filter="a = 2")
    with pytest.raises(qr.QueueExists, match="ttl"):
        await rig.subscribe(topic, "billing", filter="a = 1", ttl=5)


@needs("topics")
async def test_a_bad_rule_is_refused_with_its_position_and_nothing_is_made(rig):
    topic = await rig.topic()
    with pytest.raises(qr.InvalidArgument, match="column"):
        await rig.subscribe(topic, "billing", filter="kind = = 1")
    assert await rig.client.list_subscriptions(topic.name) == []


@needs("topics")
async def test_every_kind_of_rule_reads_back_as_it_was_given(rig):
    now = datetime(2030, 1, 1, tzinfo=UTC)
    values = {"t": now, "s": "<&>", "n": 2**40, "yes": True}
    rules = [
        qr.Rule("none", False),
        qr.Rule("sql", "sys.TimeToLive > @ttl", parameters={"@ttl": timedelta(hours=1)}),
        qr.Rule("action", action="SET n = @n", action_parameters={"@n": 1.5}),
        qr.Rule("correlation", qr.CorrelationFilter(subject="paid", properties=values)),
    ]
    topic = await rig.topic()
    with refused_on(rig, *SNS):
        await rig.subscribe(topic, "all", rules=rules)
        assert await rig.client.list_rules(topic.name, "all") == rules
    rare = {"u": UUID(int=1), "b": b"\0", "n": None}
    for rule, refusers in [
        (qr.Rule("plain", "kind = @k AND total > 5", parameters={"@k": "<&>"}), []),
        (qr.Rule("rare", qr.CorrelationFilter(properties=rare)), ["Service Bus", *SNS]),
        (qr.Rule("policy", qr.PolicyFilter('{"kind": ["paid"]}', "MessageBody")), ["Service Bus"]),
    ]:
        with refused_on(rig, *refusers):
            await rig.subscribe(topic, rule.name, rules=[rule])
            assert await rig.client.list_rules(topic.name, rule.name) == [rule]


@needs("topics")
async def test_changes_to_rules_apply_to_the_next_publish(rig):
    client, topic = rig.client, await rig.topic("s")
    where, subscription = (topic.name, "s"), topic.subscription("s")

    async def selected():
        await topic.send_batch([of_kind("a"), of_kind("b")])
        return texts(await subscription.receive(10))

    await client.set_rules(*where, [qr.Rule("first", "kind = 'a'")])
    assert await selected() == ["a"]
    await client.create_rule(*where, qr.Rule("second", "kind = 'b'"))
    assert await selected() == ["a", "b"]
    await client.update_rule(*where, qr.Rule("first", False))
    assert await client.get_rule(*where, "FIRST") == qr.Rule("first", False)
    assert await selected() == ["b"]
    await client.delete_rule(*where, "second")
    assert await selected() == []


@needs("topics")
async def test_a_rule_is_not_overwritten_or_invented_by_mistake(rig):
    client, where = rig.client, ((await rig.topic("s")).name, "s")
    await client.create_rule(*where, qr.Rule("$Default"))
    with pytest.raises(qr.QueueExists):
        await client.create_rule(*where, qr.Rule("$Default", False))
    with pytest.raises(qr.QueueNotFound, match="no rule"):
        await client.update_rule(*where, qr.Rule("other"))
    with pytest.raises(qr.QueueNotFound, match="no rule"):
        await client.delete_rule(*where, "other")


@needs("topics", "transactions")
async def test_a_transaction_publishes_by_handle_or_by_name(rig):
    topic = await rig.topic("audit")
    audit = topic.subscription("audit")
    await topic.send("first")
    first = await rig.one(audit)
    later = await topic.send(qr.Message("later", delay=600))
    async with rig.client.transaction() as tx:
        tx.complete(audit, first)
        tx.send(topic, "by handle")
        tx.send(topic.name, "by name")
        tx.cancel_scheduled(topic.name, later)
    assert texts(await rig.take(audit, 2)) == ["by handle", "by name"]
    await rig.assert_counts(topic, scheduled=0)


@needs("topics", "transactions")
async def test_a_transaction_that_fails_publishes_nothing(rig):
    topic = await rig.topic("audit")
    with pytest.raises(qr.QueueNotFound):
        async with rig.client.transaction() as tx:
            tx.send(topic, "lost")
            tx.send(rig.name(), "nowhere")
    await rig.assert_nothing(topic.subscription("audit"))
