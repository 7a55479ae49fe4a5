"""Topics move with their subscriptions, rules, backlogs and scheduled messages, or say why not."""

import asyncio
import contextlib
import io
import json
from datetime import timedelta
from unittest.mock import patch

import pytest

import queue_runtime as qr
from queue_runtime import migration
from queue_runtime._client.client import connection_of
from queue_runtime._client.connect import open_client
from queue_runtime_broker.core.subscriptions import Subscription
from queue_runtime_broker.engine.topics.administration import DEFAULT_RULE
from tests.support.cli import qrt
from tests.support.crypto import one_key

RULES = [
    qr.Rule("paid", "kind = @k", action="SET seen = seen + 1", parameters={"@k": "paid"}),
    qr.Rule("brief", "sys.TimeToLive < @t", parameters={"@t": timedelta(seconds=5)}),
    qr.Rule("urgent", qr.CorrelationFilter(subject="now", properties={"key": b"\xff"})),
]
PAID = {"kind": "paid", "seen": 0}


@pytest.fixture
async def source(connect):
    client = await connect("memory")
    await client.create_queue(qr.QueueDefinition("plain"))
    await client.create_topic(qr.TopicDefinition("events", ttl=7200, duplicate_window=60))
    billing = qr.QueueDefinition("billing", max_delivery_count=3)
    await client.create_subscription("events", billing, rules=RULES)
    await client.create_subscription("events", qr.QueueDefinition("ordered", sessions=True))
    await client.create_subscription("events", qr.QueueDefinition("idle"), rules=[])
    topic = client.topic("events")
    await topic.send(qr.Message("paid", session_id="s", properties=PAID))
    await topic.send("no session")
    await topic.send(qr.Message("later", session_id="s", properties=PAID, delay=3600))
    async with await topic.subscription("ordered").accept_session("s") as session:
        await session.set_state(b"half")
    return client


async def by_migration(source, target, queues=None, **options):
    return await migration.migrate(source, target, queues, **options)


async def by_file(source, target, queues=None, **options):
    await migration.export_queues(source, file := io.BytesIO())
    return await migration.import_queues(target, io.BytesIO(file.getvalue()), queues, **options)


both_ways = pytest.mark.parametrize("carry", [by_migration, by_file])


async def texts(queue):
    return [message.text for message in await queue.peek(9)]


@both_ways
async def test_a_topic_arrives_whole_and_a_second_run_adds_nothing(connect, source, carry):
    target, before = await connect("broker"), await source.list_subscriptions("events")
    for _ in range(2):
        assert all(report.complete for report in await carry(source, target))
    assert await target.get_topic("events") == await source.get_topic("events")
    assert await target.list_subscriptions("events") == before
    assert await source.list_subscriptions("events") == before
    topic = target.topic("events")
    assert (await topic.stats()).scheduled == 1
    (copy,) = await topic.subscription("billing").peek(9)
    assert (copy.text, copy.properties["seen"]) == ("paid", 1)
    assert await texts(topic.subscription("idle")) == []
    assert await texts(topic.subscription("ordered").dead_letters) == ["no session"]
    async with await topic.subscription("ordered").accept_session("s") as session:
        assert (await session.get_state(), await texts(session)) == (b"half", ["paid"])
    left = (await source.topic("events").stats()).scheduled
    assert left == (carry is by_file)


@pytest.mark.parametrize("step", ["create_subscription", "cancel_scheduled", "settle"])
async def test_a_run_that_is_cut_off_half_way_loses_and_repeats_nothing(connect, source, step):
    target = await connect("memory")
    side = target if step == "create_subscription" else source
    provider = (await connection_of(side).unencrypted()).inner
    calls = [getattr(provider, step)] if side is target else []

    async def cut_off(*arguments):
        if not calls:
            raise asyncio.CancelledError
        await calls.pop()(*arguments)

    with patch.object(provider, step, cut_off), contextlib.suppress(asyncio.CancelledError):
        await migration.migrate(source, target, wait=0)
    reports = await migration.migrate(source, target)

    assert sum(report.moved + report.repeats for report in reports) > 0
    assert [(r.complete, r.at_target) for r in reports] == [(True, n) for n in (0, 1, 1, 0, 2)]
    assert await target.list_subscriptions("events") == await source.list_subscriptions("events")


@both_ways
async def test_encrypted_copies_that_would_count_as_replays_are_a_loss(connect, carry):
    source = await connect("memory", crypto=qr.CryptoConfig(one_key()))
    await source.create_topic(qr.TopicDefinition("events"))
    twice = [qr.Rule("plain"), qr.Rule("marked", action="SET seen = 1")]
    await source.create_subscription("events", qr.QueueDefinition("once"))
    await source.create_subscription("events", qr.QueueDefinition("twice"), rules=twice)
    await source.topic("events").send("pay")

    for names, name in [(None, "twice"), ({"events/subscriptions/once": "queue"}, "once")]:
        with pytest.raises(migration.LossesNotAccepted) as refused:
            await carry(source, await connect("memory"), names)
        losses = [(p.source.name, loss.topic) for p in refused.value.plans for loss in p.losses]
        assert losses == [(f"events/subscriptions/{name}", "replays")]


@both_ways
async def test_a_scheduled_message_is_routed_at_the_target(source, carry, queue_clock):
    async with await open_client("memory://", clock=queue_clock) as target:
        await carry(source, target)
        billing = target.topic("events").subscription("billing")
        await billing.complete(*await billing.receive(9))
        queue_clock.advance(3700)
        assert [message.text for message in await billing.receive(9, wait=30)] == ["later"]


async def test_a_source_whose_topics_cannot_be_listed_gets_a_warning(
    connect, source, monkeypatch, caplog
):
    async def refuse(client):
        raise qr.Unsupported("no topics here")

    monkeypatch.setattr(qr.Client, "list_topics", refuse)
    (plan,) = await migration.plan(source, await connect("memory"))
    assert (plan.source.name, "any topics stay behind" in caplog.text) == ("plain", True)


@both_ways
async def test_a_topic_is_chosen_and_renamed_as_a_queue_is(connect, source, carry):
    target = await connect("memory")
    await carry(source, target, {"events": "news"})
    assert await target.list_queues() == []
    assert await texts(target.topic("news").subscription("billing")) == ["paid"]
    with pytest.raises(qr.InvalidArgument, match="goes with its topic"):
        await carry(source, target, ["events", "events/subscriptions/billing"])


@both_ways
async def test_a_backlog_can_become_a_queue(connect, source, carry):
    target = await connect("memory")
    with pytest.raises(qr.InvalidArgument, match="is a subscription"):
        await carry(source, target, ["events/subscriptions/billing"])
    await carry(source, target, {"events/subscriptions/billing": "billing"})
    assert (await texts(target.queue("billing")), await target.list_topics()) == (["paid"], [])


@both_ways
async def test_a_topic_that_the_target_cannot_take_is_a_loss(connect, source, carry):
    target = await connect("memory")
    await target.create_queue(qr.QueueDefinition("events"))
    with pytest.raises(migration.LossesNotAccepted, match="the topic stays behind"):
        await carry(source, target)
    reports = await carry(source, target, accept_losses=True)
    left = {report.plan.source.name.rpartition("/")[2]: report.left for report in reports}
    assert left == {"plain": 0, "events": 1, "billing": 1, "idle": 0, "ordered": 2}
    assert await texts(target.queue("events")) == []


@both_ways
async def test_other_rules_and_missing_subscribed_queues_are_losses(connect, source, carry):
    engine = (await connection_of(source).unencrypted()).inner.engine
    for queue in ("plain", "missing"):
        pointer = Subscription(queue, connect.prefix + queue)
        await engine.topics.subscribe_queue(
            f"topic:{connect.prefix}events", pointer, [DEFAULT_RULE]
        )
    target = await connect("memory")
    await target.create_topic(await source.get_topic("events"))
    await target.create_subscription("events", qr.QueueDefinition("idle"))
    with pytest.raises(migration.LossesNotAccepted) as refused:
        await carry(source, target)
    losses = [(p.source.name, loss.topic) for p in refused.value.plans for loss in p.losses]
    assert losses == [("events", "subscriptions"), ("events/subscriptions/idle", "rules")]
    await carry(source, target, accept_losses=True)
    await target.topic("events").send("new")
    assert await texts(target.queue("plain")) == ["new"]


@pytest.mark.parametrize(
    ("subscriptions", "problem"),
    [
        ([{"name": "a"}, {"name": "A"}], "line 2: subscription 'A': it is defined twice"),
        ([{"name": "a", "settings": {"tll": 1}}], "has no setting 'tll'"),
        ([{"name": "a", "rules": [{"name": "r"}]}], "exactly one of filter"),
        ([{"name": "a", "rules": [{"name": "r", "filter": "a ="}]}], "'t/subscriptions/a'"),
    ],
)
async def test_a_bad_topic_line_is_refused(connect, subscriptions, problem):
    lines = [
        {"type": "header", "format": "queue-runtime-export", "version": 1},
        {"type": "topic", "name": "t", "subscriptions": subscriptions},
        {"type": "end"},
    ]
    file = io.BytesIO("\n".join(map(json.dumps, lines)).encode())
    with pytest.raises(qr.InvalidArgument, match=problem):
        await migration.import_queues(await connect("memory"), file)


def test_the_commands_show_topics(tmp_path):
    old, new = (f"sqlite:///{tmp_path}/{name}.db" for name in ("old", "new"))
    with qr.sync.connect(old) as client:
        client.create_topic(qr.TopicDefinition("events"))
        client.create_subscription("events", qr.QueueDefinition("billing"), rules=RULES)
    said = qrt("export", "-o", tmp_path / "all.jsonl", "--url", old).errors
    assert "1 topic with 1 subscription" in said
    dry_run = "migrate", "--from", old, "--to", new, "--dry-run"
    assert "rules: paid, brief, urgent" in qrt(*dry_run).text
    assert [plan["kind"] for plan in qrt(*dry_run, "--json").json] == ["topic", "subscription"]
