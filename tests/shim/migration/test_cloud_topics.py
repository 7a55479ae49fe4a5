"""Topics move between the broker, Azure and SNS, and the clouds' own SDKs go on using them."""

import pytest

import queue_runtime as qr
from queue_runtime import migration

SQS_LACKS = ["retention", "session state"]
PAID = '{"kind": ["paid"]}'


def losses(plans, kind):
    return [loss.text for plan in plans for loss in plan.losses if loss.topic == kind]


async def publish(client, *kinds):
    messages = [qr.Message(kind, session_id="s", properties={"kind": kind}) for kind in kinds]
    await client.topic("events").send_batch(messages)


async def drained(queue, count):
    found = []
    while len(found) < count and (batch := await queue.receive(10, wait=5)):
        await queue.complete_batch(batch)
        found += [message.text for message in batch]
    return sorted(found)


@pytest.mark.parametrize(
    ("old", "new"),
    [("memory", "sqs"), ("sqs", "memory"), ("azure", "sqs"), ("azure", "memory"), ("sqs", "azure")],
)
async def test_a_topic_moves_with_its_rules_and_backlog(connect, old, new):
    source, target = await connect(old), await connect(new)
    rules = [qr.Rule("paid", "kind = 'paid'")]
    await source.create_topic(qr.TopicDefinition("events"))
    await source.create_subscription("events", qr.QueueDefinition("billing"), rules=rules)
    await publish(source, "placed", "paid")
    plans = await migration.plan(source, target, ["events"])
    assert losses(plans, "rules") == []
    reports = await migration.migrate(source, target, ["events"], accept_losses=True)
    assert [(report.complete, report.moved) for report in reports] == [(True, 0), (True, 1)]
    assert await target.list_rules("events", "billing") == rules
    backlog = billing = target.topic("events").subscription("billing")
    if new == "azure":
        assert "events-billing-moved-backlog" in losses(plans, "subscriptions")[0]
        backlog = target.queue("events-billing-moved-backlog")
    assert await drained(backlog, 1) == ["paid"]
    await publish(target, "placed", "paid")
    assert await drained(billing, 1) == ["paid"]


async def test_what_sns_cannot_do_is_a_loss_that_quotes_the_rule(connect):
    source, target = await connect("memory"), await connect("sqs")
    await source.create_topic(qr.TopicDefinition("events"))
    rules = {
        "sums": qr.Rule("big", "net + tax > 100"),
        "marked": qr.Rule("mark", "kind = 'paid'", action="SET seen = 1"),
    }
    for name, rule in rules.items():
        await source.create_subscription("events", qr.QueueDefinition(name), rules=[rule])
    await source.topic("events").send(qr.Message("later", delay=3600))
    with pytest.raises(migration.LossesNotAccepted) as refused:
        await migration.migrate(source, target, ["events"])
    assert sorted(refused.value.kinds) == ["long schedules", "retention", "rules"]
    action, filter = losses(refused.value.plans, "rules")
    assert "SET seen = 1" in action
    assert "net + tax > 100" in filter
    reports = await migration.migrate(source, target, ["events"], accept_losses=True)
    assert [report.left for report in reports] == [1, 0, 0]
    await publish(target, "placed", "paid")
    assert await drained(target.topic("events").subscription("sums"), 2) == ["paid", "placed"]
    assert await drained(target.topic("events").subscription("marked"), 1) == ["paid"]


async def test_sessions_get_a_fifo_topic_under_the_same_name(connect):
    source, target = await connect("memory"), await connect("sqs")
    await source.create_topic(qr.TopicDefinition("events"))
    await source.create_subscription("events", qr.QueueDefinition("ordered", sessions=True))
    await publish(source, "old")
    for _ in range(2):
        await migration.migrate(source, target, ["events"], accept_losses=SQS_LACKS)
    await publish(target, "new")
    for text in ("old", "new"):
        async with await target.topic("events").subscription("ordered").accept_session() as session:
            (message,) = await session.receive()
            await session.complete(message)
            assert (message.text, message.session_id) == (text, "s")
    assert [topic.name for topic in await target.list_topics()] == ["events"]
