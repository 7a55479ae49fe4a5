import os
import pickle

import pytest

import queue_runtime as qr
from queue_runtime import migration
from queue_runtime._client.connect import open_client
from queue_runtime._model.clock import ManualClock
from tests.support import migration as m
from tests.support.moto import bare_client, sqs_url
from tests.support.servicebus_frontend import connection_string


async def test_a_plan_names_each_loss_and_changes_nothing(connect):
    source, target = await connect("broker"), await connect("sqs")
    binary = qr.Message(os.urandom(900_000), message_id="grows")
    late = qr.Message("x", message_id="late", delay=3600)
    settings = {"duplicate_window": 600, "max_message_bytes": 2**21}
    await m.fill(source, "eu/mail.out", [binary, late], **settings)
    held = [qr.Message("1", session_id="s"), qr.Message("2", session_id="s", delay=60)]
    await m.fill(source, "orders", held, sessions=True, ttl=3600)
    async with await source.queue("orders").accept_session() as session:
        await session.defer((await session.receive())[0])
    before = [await source.queue(name).peek(9) for name in ("eu/mail.out", "orders")]

    mail, orders = await migration.plan(source, target)

    assert (mail.target.name, mail.target.duplicate_window) == ("eu-mail-out", None)
    assert (mail.counts.active, mail.counts.scheduled) == (1, 1)
    assert m.topics(mail, "loss") == {
        "name",
        "size limit",
        "duplicate window",
        "retention",
        "long schedules",
    }
    assert any("'grows'" in loss.text for loss in mail.losses)
    assert m.topics(orders, "loss") == {
        "session state",
        "long schedules",
        "deferred messages",
        "time to live",
    }
    assert "repeats" in m.topics(mail, "note")
    with pytest.raises(migration.LossesNotAccepted, match="accept_losses") as stopped:
        await migration.migrate(source, target)
    assert pickle.loads(pickle.dumps(stopped.value)).plans == [mail, orders]
    assert await target.list_queues() == []
    assert [await source.queue(name).peek(9) for name in ("eu/mail.out", "orders")] == before


async def test_a_plan_fits_the_definition_to_service_bus(connect):
    source, target = await connect("memory"), await connect("azure")
    wide = qr.Message("x", message_id="wide", properties={"p": "x" * 40_000})
    await m.fill(source, "q_", [wide], lock_duration=600, duplicate_window=5, max_messages=9)

    (plan,) = await migration.plan(source, target)

    fitted = plan.target
    assert (fitted.name, fitted.lock_duration, fitted.duplicate_window) == ("q", 300, 20)
    assert m.topics(plan, "loss") == {"name", "size limit", "settings"}
    assert any("'wide'" in loss.text for loss in plan.losses)
    await migration.migrate(source, target, accept_losses=True)
    assert await target.get_queue("q") == fitted


@pytest.mark.parametrize("state", [None, "memory://"])
async def test_a_plan_on_sqs_receives_nothing_and_says_what_it_cannot_know(places, connect, state):
    source = await connect("sqs", state=state)
    await m.fill(source, "q", [qr.Message("x")])

    (plan,) = await migration.plan(source, await connect("memory"))

    assert m.topics(plan, "unknown") == {"size limit", "long schedules", "stale messages"}
    assert (plan.counts.active, plan.losses) == (1, [])
    sqs = bare_client(places.endpoint("sqs"))
    url = sqs.get_queue_url(QueueName=connect.prefix + "q")["QueueUrl"]
    (message,) = sqs.receive_message(QueueUrl=url, AttributeNames=["All"])["Messages"]
    assert message["Attributes"]["ApproximateReceiveCount"] == "1"


async def test_encrypted_messages_that_would_arrive_stale_are_a_loss():
    clock = ManualClock()
    crypto = qr.CryptoConfig(qr.InMemoryKeyProvider({"k": os.urandom(32)}, current="k"))
    async with (
        await open_client("memory://", clock=clock, crypto=crypto) as source,
        await open_client("memory://", clock=clock) as target,
    ):
        await m.fill(source, "q", [qr.Message("x"), qr.Message("y", delay=3600)])
        assert (await migration.plan(source, target))[0].losses == []
        clock.advance(301)
        ((loss,),) = [plan.losses for plan in await migration.plan(source, target)]
        assert (loss.topic, "messages" in loss.text) == ("stale messages", False)
        assert (await migration.plan(source, target, max_message_age=None))[0].losses == []


async def test_the_time_to_live_that_remains_is_kept():
    clock = ManualClock()
    async with (
        await open_client("memory://", clock=clock) as source,
        await open_client("memory://", clock=clock) as target,
    ):
        await m.fill(
            source, "q", [qr.Message("now", ttl=100), qr.Message("due", ttl=100, delay=50)]
        )
        clock.advance(60)
        await migration.migrate(source, target)
        for seconds, alive in ((39, 2), (2, 1), (48, 1), (2, 0)):
            clock.advance(seconds)
            assert (await target.queue("q").stats()).active == alive


async def test_a_target_that_exists_is_used_as_it_is(connect):
    source, target = await connect("memory"), await connect("memory")
    await m.fill(source, "q", [qr.Message("x")])
    await m.fill(target, "q", [], ttl=60, lock_duration=90)
    await m.fill(target, "ordered", [], sessions=True)

    (plan,) = await migration.plan(source, target)

    assert plan.target_exists
    assert (m.topics(plan, "loss"), m.topics(plan, "note")) == ({"retention"}, {"settings"})
    with pytest.raises(qr.QueueExists, match="with sessions"):
        await migration.migrate(source, target, {"q": "ordered"}, accept_losses=True)


async def test_two_queues_cannot_share_a_target(connect):
    source = await connect("memory")
    for name in ("a.b", "a-b"):
        await m.fill(source, name, [])
    with pytest.raises(qr.InvalidArgument, match="would both become"):
        await migration.migrate(source, await connect("sqs"), accept_losses=True)


SPELLINGS = {
    "localhost": lambda server: server.url.replace("127.0.0.1", "localhost"),
    "sqs": lambda server: sqs_url(server.url),
    "azure": connection_string,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
async def test_a_queue_is_not_moved_into_itself_by_another_address(places, connect, spelling):
    source = await connect("broker")
    await m.fill(source, "q", [qr.Message("x")])
    before = await source.queue("q").peek()
    url = SPELLINGS[spelling](places.server("broker"))
    async with qr.connect(url, prefix=connect.prefix) as target:
        for old, new in ((source, target), (target, source)):
            with pytest.raises(qr.InvalidArgument, match="same queue"):
                await migration.migrate(old, new, accept_losses=True)
    assert await source.queue("q").peek() == before
    assert [queue.name for queue in await source.list_queues()] == ["q"]


async def test_two_accounts_with_one_state_broker_are_the_same_queue(places, connect):
    state = places.url("broker")
    source, target = await connect("sqs", state=state), await connect("moto", state=state)
    await m.fill(source, "q", [])
    with pytest.raises(qr.InvalidArgument, match="same queue"):
        await migration.plan(source, target)


async def test_a_queue_can_be_renamed_within_one_provider(connect):
    client = await connect("memory")
    await m.fill(client, "old", [qr.Message("x")])
    with pytest.raises(qr.InvalidArgument, match="same queue"):
        await migration.plan(client, client)
    await migration.migrate(client, client, {"old": "new"})
    assert [message.text for message in await client.queue("new").peek(9)] == ["x"]


async def test_leaving_out_the_state_broker_of_a_source_is_a_loss(connect):
    await m.fill(await connect("sqs", state="memory://"), "q", [])
    (plan,) = await migration.plan(await connect("sqs"), await connect("memory"))
    assert ["--from-state" in loss.way_out for loss in plan.losses] == [True]


async def test_dead_letters_in_a_shared_sqs_queue_stay_there(places, connect):
    source, sqs = await connect("sqs"), bare_client(places.endpoint("sqs"))
    await m.fill(source, "q", [qr.Message("x")])
    await source.queue("q").dead_letter((await source.queue("q").receive(wait=10))[0], "Why")
    url = sqs.get_queue_url(QueueName=connect.prefix + "q")["QueueUrl"]
    policy = sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["RedrivePolicy"])["Attributes"]
    sqs.create_queue(QueueName=connect.prefix + "other", Attributes=policy)

    (report,) = await migration.migrate(source, await connect("memory"), ["q"], accept_losses=True)

    assert (m.topics(report.plan, "loss"), report.moved, report.left) == ({"dead letters"}, 0, 1)
