"""What takes Service Bus several requests: making a subscription, and replacing its rules."""

import pytest

import queue_runtime as qr
from queue_runtime._providers.servicebus.topic_admin import TopicAdmin
from tests.contract.rig import texts
from tests.support.servicebus_frontend import unique


@pytest.fixture
async def topic(bus):
    await bus.client.create_topic(qr.TopicDefinition(name := unique()))
    return bus.client.topic(name)


async def test_an_unfinished_subscription_gets_nothing_and_is_finished_by_a_repeat(
    bus, topic, monkeypatch
):
    def create():
        return bus.client.create_subscription(topic.name, qr.QueueDefinition("s"), filter="n = 1")

    async def cut_off(*_):
        raise KeyError

    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.setattr(TopicAdmin, "_put", cut_off)
        await create()
    await topic.send(qr.Message("unwanted", properties={"n": 2}))
    await create()
    await topic.send(qr.Message("wanted", properties={"n": 1}))
    assert texts(await topic.subscription("s").peek(9)) == ["wanted"]
    assert [rule.filter for rule in await bus.client.list_rules(topic.name, "s")] == ["n = 1"]


async def test_a_refused_set_of_rules_leaves_the_old_ones(bus, topic):
    old = [qr.Rule("a", "n = 1", action="SET m = 1")]
    await bus.client.create_subscription(topic.name, qr.QueueDefinition("s"), rules=old)
    with pytest.raises(qr.InvalidArgument):
        bad = [qr.Rule("a", "n = 2"), qr.Rule("b"), qr.Rule("c", "n = = 1")]
        await bus.client.set_rules(topic.name, "s", bad)
    assert await bus.client.list_rules(topic.name, "s") == old


@pytest.mark.parametrize("settings", [{"duplicate_window": 60}, {"max_message_bytes": 10}])
async def test_a_setting_that_belongs_to_the_topic_is_refused(bus, topic, settings):
    with pytest.raises(qr.Unsupported, match="on its topic"):
        await bus.client.create_subscription(topic.name, qr.QueueDefinition("s", **settings))


async def test_a_refused_redrive_says_what_to_do_instead(bus, topic):
    await bus.client.create_subscription(topic.name, qr.QueueDefinition("s"))
    with pytest.raises(qr.Unsupported, match="Receive from its dead_letters instead"):
        await topic.subscription("s").dead_letters.redrive()
