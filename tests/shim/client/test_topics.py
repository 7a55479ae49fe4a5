"""What the contract suite leaves out about topics: prefixes, workers, keys and older brokers."""

import gzip

import pytest

import queue_runtime as qr
from queue_runtime._client.connect import open_client
from queue_runtime._protocols.native.values import Greeting
from queue_runtime_broker.frontends.common.access import Key
from tests.support.documents import ROOT
from tests.support.native import ADMIN
from tests.support.server import ServerThread
from tests.support.workers import drained, working

PUBLISHER = Key("publisher", "secret", ["send"], ["events"])
BILLING = Key("billing", "secret", ["listen"], ["events/subscriptions/billing"])
OWNER = Key("owner", "secret", ["manage"], ["events"])


async def new_topic(client, name, *subscriptions, **settings):
    await client.create_topic(qr.TopicDefinition(name))
    for each in subscriptions:
        await client.create_subscription(name, qr.QueueDefinition(each, **settings))
    return client.topic(name)


@pytest.fixture(scope="module")
def keyed():
    with ServerThread(keys=[ADMIN, PUBLISHER, BILLING, OWNER]) as server:
        with qr.sync.connect(server.url_for(ADMIN)) as admin:
            for topic in ("events", "secrets"):
                admin.create_topic(qr.TopicDefinition(topic))
                for name in ("audit", "billing"):
                    admin.create_subscription(topic, qr.QueueDefinition(name))
        yield server


async def test_a_prefix_applies_to_topics_and_hides_the_others(tmp_path):
    url = f"sqlite:///{tmp_path}/queues.db"
    async with qr.connect(url, prefix="app-") as app, qr.connect(url) as everything:
        await new_topic(everything, "other")
        topic = await new_topic(app, "events", "audit")
        await topic.send("a")
        assert [each.name for each in await app.list_topics()] == ["events"]
        found = await app.get_subscription("events", "audit")
        assert (await app.queue(found.queue).stats()).active == 1
        assert (await everything.topic("app-events").subscription("audit").stats()).active == 1


@pytest.mark.parametrize("sessions", [False, True])
async def test_a_worker_on_a_subscription_publishes_with_its_completion(queue_client, sessions):
    source = await new_topic(queue_client, "in", "worker", sessions=sessions)
    target = await new_topic(queue_client, "out", "audit")

    async def handle(message, context):
        context.send("out", "by name")
        context.send(context.client.topic("out"), "by handle")

    await source.send(qr.Message("a", session_id="s"))
    async with working(source.subscription("worker"), handle):
        await drained(source.subscription("worker"))
    assert [m.text for m in await target.subscription("audit").peek(9)] == ["by name", "by handle"]


def test_the_sync_client_publishes_with_a_session_strategy(sync_queue_client):
    client = sync_queue_client
    client.create_topic(qr.TopicDefinition("events"))
    client.create_subscription("events", qr.QueueDefinition("ordered", sessions=True))
    topic = client.topic("events", session_strategy=lambda message: "s")
    topic.send("a")
    with client.transaction() as tx:
        tx.send(topic, "b")
    with topic.subscription("ordered").accept_session("s") as session:
        assert [message.text for message in session.receive(9)] == ["a", "b"]


async def test_a_scheduled_publish_that_fell_due_with_no_process_running_arrives(
    tmp_path, queue_clock
):
    url = f"sqlite:///{tmp_path}/queues.db"
    async with await open_client(url, clock=queue_clock) as client:
        await (await new_topic(client, "events", "audit")).send(qr.Message("a", delay=60))
    due = queue_clock.now() + 60
    queue_clock.advance(3600)
    async with await open_client(url, clock=queue_clock) as client:
        (message,) = await client.topic("events").subscription("audit").receive(wait=5)
    assert message.enqueued_at.timestamp() == pytest.approx(due, abs=0.01)


async def test_a_key_for_a_topic_covers_its_subscriptions_and_no_other_topic(keyed):
    async with qr.connect(keyed.url_for(OWNER)) as owner:
        assert [topic.name for topic in await owner.list_topics()] == ["events"]
        await owner.change_subscription("events", "audit", max_delivery_count=3)
        await owner.topic("events").subscription("audit").peek()
        for refused in [
            lambda: owner.create_topic(qr.TopicDefinition("new")),
            lambda: owner.delete_topic("secrets"),
            lambda: owner.list_subscriptions("secrets"),
            lambda: owner.create_subscription("secrets", qr.QueueDefinition("mine")),
            lambda: owner.set_rules("secrets", "audit", []),
            lambda: owner.topic("secrets").send("a"),
            owner.topic("secrets").subscription("audit").peek,
        ]:
            with pytest.raises(qr.Unauthorized):
                await refused()


async def test_narrow_keys_publish_and_receive_and_no_more(keyed):
    async with (
        qr.connect(keyed.url_for(PUBLISHER)) as publisher,
        qr.connect(keyed.url_for(BILLING)) as billing,
    ):
        await publisher.topic("events").send("a")
        assert await billing.topic("events").subscription("billing").receive()
        assert await billing.list_topics() == []
        for refused in [
            publisher.topic("events").subscription("billing").receive,
            lambda: publisher.delete_rule("events", "billing", "$Default"),
            billing.topic("events").subscription("audit").receive,
        ]:
            with pytest.raises(qr.Unauthorized):
                await refused()


async def assert_topics_are_refused(client, advice):
    for call in [
        lambda: client.create_topic(qr.TopicDefinition("events")),
        lambda: client.get_topic("events"),
        lambda: client.delete_topic("events"),
        lambda: client.create_subscription("events", qr.QueueDefinition("audit")),
        lambda: client.topic("events").send("a"),
    ]:
        with pytest.raises(qr.Unsupported, match=advice):
            await call()


async def test_a_level_1_database_asks_for_the_upgrade(tmp_path):
    released = ROOT / "tests/fixtures/v1/broker.sqlite.gz"
    (tmp_path / "old.db").write_bytes(gzip.decompress(released.read_bytes()))
    async with qr.connect(f"sqlite:///{tmp_path}/old.db") as client:
        await assert_topics_are_refused(client, "qrt db upgrade")


async def test_a_server_that_does_not_list_topics_is_not_asked(keyed, monkeypatch):
    capabilities = Greeting.capabilities

    def as_released(greeting):
        del greeting.support["topics"]
        return capabilities(greeting)

    monkeypatch.setattr(Greeting, "capabilities", as_released)
    async with qr.connect(keyed.url_for(ADMIN)) as client:
        await assert_topics_are_refused(client, "upgrade the server")


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: qr.TopicDefinition("topic:events"), "is not a"),
        (lambda: qr.Rule("kind = 'paid'" * 20), "a rule's name"),
        (lambda: qr.Rule("r", {"kind": "paid"}), "filter must be"),
        (lambda: qr.Rule("r", parameters={"@n": 1}), "only a SQL filter"),
        (lambda: qr.CorrelationFilter(properties={"kind": ["a"]}), "is a list"),
        (lambda: qr.PolicyFilter({"kind": ["a"]}), "must be a string"),
    ],
)
def test_a_malformed_value_is_refused_when_it_is_made(make, problem):
    with pytest.raises(qr.InvalidArgument, match=problem):
        make()


def test_a_large_sample_is_tested_over_the_socket_by_a_key_that_may_listen(keyed):
    with qr.sync.connect(keyed.url_for(OWNER)) as owner:
        routes = owner.topic("events").test(bytes(500_000))
    assert [(route.subscription, route.outcome) for route in routes] == [
        ("audit", "matched"),
        ("billing", "matched"),
    ]
    with qr.sync.connect(keyed.url_for(PUBLISHER)) as publisher, pytest.raises(qr.Unauthorized):
        publisher.topic("events").test("a")
