"""The source's delivery limit is lifted only when it must be, and never left so in silence."""

import asyncio
import json
from unittest.mock import patch

import pytest

import queue_runtime as qr
from queue_runtime import migration
from queue_runtime._client.client import connection_of
from queue_runtime._providers.sqs.queue_reader import SqsQueueReader
from queue_runtime.migration.delivery_limit import DeliveryLimit
from queue_runtime.migration.endpoint import MigrationEndpoint
from queue_runtime.migration.sources import open_source_queues
from tests.support import migration as m
from tests.support.moto import bare_client
from tests.support.native import until


async def lift_as_a_killed_run_did(source):
    ((source_queue, _),) = await open_source_queues(await MigrationEndpoint.of(source), ["q"])
    await source_queue.lift_limit()


async def provider_of(client):
    return (await connection_of(client).unencrypted()).inner


@pytest.mark.parametrize("kind", ["broker", "azure", "sqs"])
async def test_following_lifts_the_limit_only_for_a_message_on_its_last_delivery(connect, kind):
    source, target = await connect(kind), await connect("memory")
    await m.fill(source, "q", [qr.Message("tried")], max_delivery_count=2)
    await source.queue("q").abandon((await source.queue("q").receive(wait=10))[0])
    provider, limits, stop, reports = await provider_of(target), {}, asyncio.Event(), []
    send = provider.send

    async def watched(queue, messages, *rest):
        limits[messages[0].body] = (await source.get_queue("q")).max_delivery_count
        await source.create_queue(qr.QueueDefinition("q", max_delivery_count=2))
        return await send(queue, messages, *rest)

    with patch.object(provider, "send", watched):
        following = asyncio.create_task(
            migration.migrate(source, target, follow=True, stop=stop, on_progress=reports.append)
        )
        await until(lambda: reports and (reports[0].drained_at or reports[0].error))
        await source.queue("q").send(qr.Message("new"))
        await until(lambda: b"new" in limits or following.done())
        stop.set()
        (report,) = await following

    assert (report.error, report.notes, report.waiting) == (None, [], 2)
    assert (limits[b"tried"] >= 1000, limits[b"new"]) == (True, 2)
    await lift_as_a_killed_run_did(source)
    with pytest.raises(qr.QueueExists, match="is 2, not 3"):
        await source.create_queue(qr.QueueDefinition("q", max_delivery_count=3))


async def test_a_stale_read_of_the_attributes_does_not_leave_sqs_lifted(places, connect):
    source, target = await connect("sqs"), await connect("memory")
    await m.fill(source, "q", [qr.Message("x")], max_delivery_count=1)
    sqs = bare_client(places.endpoint("sqs"))
    url = sqs.get_queue_url(QueueName=connect.prefix + "q")["QueueUrl"]

    def policy():
        reply = sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["RedrivePolicy"])
        return json.loads(reply["Attributes"]["RedrivePolicy"])

    before = policy()
    with patch.object(SqsQueueReader, "_policy", return_value=before):
        (report,) = await migration.migrate(source, target)

    assert (report.complete, policy()) == (True, before)
    assert not [key for key in sqs.list_queue_tags(QueueUrl=url)["Tags"] if "count" in key]


@pytest.mark.parametrize("kind", ["memory", "azure"])
async def test_a_scheduled_message_that_stays_does_not_keep_the_limit_lifted(connect, kind):
    source, target = await connect(kind), await connect("sqs")
    later = qr.Message("1", session_id="s", delay=600)
    await m.fill(source, "q", [later], sessions=True, max_delivery_count=5)
    await lift_as_a_killed_run_did(source)

    (report,) = await migration.migrate(source, target, accept_losses=True)

    assert "delivery limit" in m.topics(report.plan, "note")
    assert (report.left, (await source.get_queue("q")).max_delivery_count) == (1, 5)


async def test_a_limit_that_cannot_be_put_back_fails_the_run(connect):
    source, target = await connect("memory"), await connect("memory")
    await m.fill(source, "q", [qr.Message("x")])
    await lift_as_a_killed_run_did(source)

    with patch.object(await provider_of(source), "update_queue", side_effect=qr.Unauthorized("no")):
        (report,) = await migration.migrate(source, target)

    assert (report.left, report.complete, "stays lifted" in report.error) == (0, False, True)


@pytest.mark.parametrize("kind", ["memory", "azure", "moto"])
async def test_a_kill_right_after_a_last_delivery_makes_no_dead_letter(connect, kind):
    source, target = await connect(kind), await connect("memory")
    await m.fill(source, "q", [qr.Message("tried")], max_delivery_count=2)
    await source.queue("q").abandon((await source.queue("q").receive(wait=10))[0])
    (plan,) = await migration.plan(source, target)
    ((source_queue, _),) = await open_source_queues(await MigrationEndpoint.of(source), ["q"])

    # A run gets this far, and its lock runs out.
    await DeliveryLimit(source_queue, migration.QueueReport(plan)).start(())
    locks = await source_queue.take(1, dead=False)
    if kind != "moto":
        await source.queue("q").abandon(locks.items.pop().message)
    await locks.end()
    (report,) = await migration.migrate(source, target)

    assert (report.waiting, report.dead_letters, report.complete) == (1, 0, True)
    assert "delivery limit" in m.topics(report.plan, "note")
    (after,) = await migration.plan(source, target)
    assert "delivery limit" not in m.topics(after, "note")
    assert (await source.get_queue("q")).max_delivery_count == 2


async def test_a_run_that_ends_leaves_no_mark_on_sqs(connect):
    source, target = await connect("sqs"), await connect("memory")
    await m.fill(source, "q", [qr.Message("x")])
    await migration.migrate(source, target)
    (plan,) = await migration.plan(source, target)
    assert "delivery limit" not in m.topics(plan, "note")
