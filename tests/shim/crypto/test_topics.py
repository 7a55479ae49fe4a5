"""One ciphertext becomes several copies, and each of them must open exactly once."""

import pytest
from msgspec.structs import replace

import queue_runtime as qr
from queue_runtime._client.client import connection_of
from tests.support.crypto import copy_of, one_key
from tests.support.server import ServerThread

TWO_COPIES = [qr.Rule("plain"), qr.Rule("marked", action="REMOVE RuleName")]


async def topic_with(rig, settings, **subscriptions):
    """The topic as a client with keys sees it, with these rules for each subscription."""
    await rig.encrypted(**settings)
    return await create(rig.clients[-1], **subscriptions)


async def create(client, **subscriptions):
    await client.create_topic(qr.TopicDefinition("t"))
    for name, rules in subscriptions.items():
        await client.create_subscription("t", qr.QueueDefinition(name), rules=rules)
    return client.topic("t")


async def texts(queue, wait=0):
    return [message.text for message in await queue.receive(9, wait)]


@pytest.mark.parametrize("store", ["memory", "sqlite"])
async def test_no_copy_is_a_replay_of_another(rig, store, tmp_path):
    tracking = store == "memory" or f"sqlite:///{tmp_path}/nonces.db"
    topic = await topic_with(rig, {"track_nonces": tracking}, a=None, b=TWO_COPIES)
    await topic.send("pay")
    assert await texts(topic.subscription("a")) == ["pay"]
    assert await texts(topic.subscription("b")) == ["pay", "pay"]
    rig.clock.advance(31)
    assert await texts(topic.subscription("b")) == ["pay", "pay"]


async def test_a_server_tells_the_copies_of_two_rules_apart():
    crypto = qr.CryptoConfig(one_key(), track_nonces=True)
    with ServerThread() as server:
        async with qr.connect(server.url, crypto=crypto) as client:
            topic = await create(client, a=TWO_COPIES)
            await topic.send("pay")
            assert await texts(topic.subscription("a")) == ["pay", "pay"]


async def test_publishing_a_ciphertext_again_is_a_replay_whatever_rule_it_names(rig):
    topic = await topic_with(rig, {"track_nonces": True}, a=TWO_COPIES)
    plain = rig.plain_client.topic("t")
    await topic.send("pay")
    (stored,) = await plain.subscription("a").peek(1)
    assert b"pay" not in stored.body
    await plain.send(copy_of(stored, properties={"RuleName": "forged"}))
    assert await texts(topic.subscription("a")) == ["pay", "pay"]
    refused = await plain.subscription("a").dead_letters.peek(9)
    assert [message.dead_letter_reason for message in refused] == ["ReplayedMessage"] * 2


async def test_copies_that_subscriptions_forward_to_queues_all_open(rig):
    topic = await topic_with(rig, {"track_nonces": True}, a=None, b=None)
    engine = (await connection_of(rig.plain_client).unencrypted()).inner.engine
    for name in "ab":
        await rig.create(name)
        await engine.update_queue(
            topic.subscription(name).name, lambda old, name=name: replace(old, forward_to=name)
        )
    await topic.send("pay")
    for name in "ab":
        assert await texts(rig.clients[-1].queue(name), wait=30) == ["pay"]


async def test_rules_read_properties_and_cannot_change_the_bound_ids(rig):
    action = "SET sys.CorrelationId = 'c'; SET sys.SessionId = 's'; SET sys.Label = 'seen'"
    topic = await topic_with(rig, {}, a=[qr.Rule("paid", "kind = 'paid'", action=action)])
    await topic.send_batch([qr.Message("pay", properties={"kind": "paid"}), "other"])
    (copy,) = await topic.subscription("a").receive(9)
    assert (copy.text, copy.subject) == ("pay", "seen")
    assert (copy.correlation_id, copy.session_id) == (None, None)


async def test_a_redrive_reaches_only_its_own_subscription(rig):
    topic = await topic_with(rig, {"track_nonces": True}, a=None, b=None)
    await topic.send("pay")
    a = topic.subscription("a")
    await a.dead_letter(*await a.receive(), "Failed")
    assert await a.dead_letters.redrive() == 1
    assert (await texts(a), await texts(topic.subscription("b"))) == (["pay"], ["pay"])


@pytest.mark.parametrize("action", [None, "SET seen = true"])
async def test_a_scheduled_publish_that_is_routed_late_is_not_stale(rig, action):
    topic = await topic_with(rig, {"freshness": "enqueue"}, a=[qr.Rule("all", action=action)])
    await topic.send(qr.Message("pay", delay=60))
    rig.clock.advance(3600)
    assert await texts(topic.subscription("a"), wait=5) == ["pay"]


async def test_the_broker_does_not_see_the_body_of_a_sample(rig):
    by_body = qr.PolicyFilter('{"kind": ["paid"]}', "MessageBody")
    topic = await topic_with(rig, {}, a=[qr.Rule("paid", by_body)])
    (plain,) = await rig.plain_client.topic("t").test('{"kind": "paid"}')
    (encrypted,) = await topic.test('{"kind": "paid"}')
    assert (plain.outcome, encrypted.outcome) == ("matched", "no_match")
