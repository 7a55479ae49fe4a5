"""The controls on a topic and its subscriptions, by their names."""

import asyncio

import pytest

import queue_runtime as qr
from queue_runtime._testing.controls import ToolControls
from queue_runtime_broker.core.commands import Describe
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.operations.decoding import send_command
from queue_runtime_broker.server.config import load_config
from queue_runtime_broker.server.server import serving
from queue_runtime_broker.testing.extension import ControlsExtension
from tests.support.outbox import qrt_send

TOPIC, BILLING = "topic:events", "events/subscriptions/billing"


class Rig:
    def __init__(self, server, client):
        self.engine = server.context.engine
        self.client = client
        self.billing = client.queue(BILLING)
        self._controls = ToolControls(server.context.endpoint.url)

    async def control(self, name, *arguments):
        return await asyncio.to_thread(getattr(self._controls, name), *arguments)

    async def publish(self, body, **fields):
        command = send_command([qr.Message(body, **fields)], None, self.engine.now())
        await self.engine.queue(TOPIC).run(command)

    async def received(self):
        return [message.text for message in await self.billing.receive(10)]

    async def sent(self, name):
        return [message.text for message in await self.control("sent", name)]


@pytest.fixture
async def rig(tmp_path):
    settings = load_config(
        None, {}, database=f"sqlite:///{tmp_path}/q.db", port=0, data_dir=str(tmp_path)
    )
    once = qr.RetryPolicy(max_attempts=1)
    async with (
        serving(settings, extension=ControlsExtension()) as server,
        qr.connect(server.context.endpoint.url, retry=once) as client,
    ):
        topics = server.context.engine.topics
        await topics.create(TOPIC, Settings(duplicate_window_ms=600_000))
        await topics.subscribe(TOPIC, "billing", Settings())
        yield Rig(server, client)


async def test_reset_keeps_the_subscription_and_clears_the_rest(rig):
    await rig.publish("old", message_id="same")
    await rig.publish("scheduled", delay=60)
    await rig.control("reset")
    await rig.control("advance", 60)
    await rig.publish("new", message_id="same")
    assert await rig.received() == await rig.sent("events") == await rig.sent(BILLING) == ["new"]


async def test_reset_removes_outbox_rows_that_a_full_subscription_held_back(rig, tmp_path):
    await rig.engine.topics.subscribe(TOPIC, "small", Settings(max_messages=1))
    await rig.publish("fills it")
    for body in ("refused", "waiting"):
        await qrt_send(f"sqlite:///{tmp_path}/q.db", "events", body)
    assert await rig.engine.store.refuse_outbox([1], "for the test") == 1
    await rig.control("reset")
    assert await rig.engine.store.count_outbox() == {}
    assert await rig.received() == []


async def test_reset_lets_a_halted_session_go_on(rig):
    halting = Settings(sessions=True, halt_sessions=True)
    name = (await rig.engine.topics.subscribe(TOPIC, "ordered", halting)).queue
    ordered = rig.client.queue(name)
    await rig.publish("poison", session_id="s")
    async with await ordered.accept_session("s") as session:
        await session.dead_letter((await session.receive())[0], "Bad")
    assert (await ordered.stats()).halted_sessions == 1
    await rig.control("reset")
    await rig.publish("next", session_id="s")
    async with await ordered.accept_session("s") as session:
        assert [message.text for message in await session.receive()] == ["next"]


async def test_a_scheduled_publish_has_arrived_when_advance_returns(rig):
    await rig.publish("later", delay=900)
    await rig.control("advance", 900)
    assert (await rig.engine.queue(BILLING).run(Describe())).active == 1


async def test_a_topics_faults_hit_its_subscriptions(rig):
    await rig.publish("twice")
    await rig.control("inject", "throttle", "events", 1)
    await rig.control("inject", "duplicate", "events")
    with pytest.raises(qr.Throttled):
        await rig.received()
    assert await rig.received() + await rig.received() == ["twice", "twice"]


async def test_the_fixture_can_delete_a_topic_with_its_subscriptions(rig):
    names = await rig.control("names")
    assert names == {TOPIC, BILLING}
    await rig.control("delete", names)
    assert await rig.control("names") == set()
