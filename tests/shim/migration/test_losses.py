"""What a plan says that the clouds' own SDKs would miss, and how losses are accepted."""

import asyncio
import re

import pytest

import queue_runtime as qr
from queue_runtime import migration
from queue_runtime.migration.losses import KINDS, spelled
from tests.support import migration as m
from tests.support.cli import qrt, refusal
from tests.support.documents import ROOT
from tests.support.moto import bare_client


async def test_the_plan_names_what_boto3_will_not_see_and_kinds_are_accepted_one_by_one(connect):
    source, target = await connect("memory"), await connect("sqs")
    messages = [
        qr.Message("x", message_id="short-lived", ttl=60),
        qr.Message("x", message_id="titled", subject="s"),
        qr.Message("x", message_id="wide", properties={f"p{n}": n for n in range(1, 9)}),
        qr.Message(b"\xff", message_id="binary"),
        qr.Message("x", message_id="plain", properties={"a": "b", "n": 1.5}),
    ]
    await m.fill(source, "q", messages)

    (plan,) = await migration.plan(source, target)

    assert {x.topic: x.text for x in plan.losses if x.topic != "retention"} == {
        "time to live": "boto3 will not see the time to live as before: message 'short-lived'",
        "labels": "boto3 will not see subject as before: message 'titled'",
        "properties": "boto3 will not see property 'p8' as before: message 'wide'",
        "body": "boto3 will not see the body as before: message 'binary'",
    }
    some = ["retention", "time-to-live", "labels", "properties"]
    with pytest.raises(migration.LossesNotAccepted, match="'binary'") as stopped:
        await migration.migrate(source, target, accept_losses=some)
    assert (stopped.value.kinds, await target.list_queues()) == (["body"], [])
    (report,) = await migration.migrate(source, target, accept_losses=[*some, "body"])
    assert (report.moved, len([note for note in report.notes if note.startswith("lost")])) == (5, 4)


async def test_a_state_broker_hides_every_message_from_boto3(connect):
    source = await connect("memory")
    await m.fill(source, "q", [], ttl=60)
    (plan,) = await migration.plan(source, await connect("sqs", state="memory://"))
    assert m.topics(plan, "loss") == {"state broker"}


async def test_a_loss_that_the_plan_could_not_see_leaves_its_message_behind(places, connect):
    sqs = bare_client(places.endpoint("sqs"))
    small = {"MaximumMessageSize": "1024"}
    url = sqs.create_queue(QueueName=connect.prefix + "q", Attributes=small)["QueueUrl"]
    for kind in ("String", "String.label"):
        attributes = {"p": {"DataType": kind, "StringValue": "x"}}
        sqs.send_message(QueueUrl=url, MessageBody=kind, MessageAttributes=attributes)
    source, target = await connect("sqs"), await connect("azure")

    (report,) = await migration.migrate(source, target)

    assert m.topics(report.plan, "unknown") > {"properties", "property types", "labels"}
    assert (report.moved, report.left) == (1, 1)
    assert "accept the loss property-types" in report.refusals[0].reason
    (report,) = await migration.migrate(source, target, accept_losses=["property types"])
    assert (report.moved, report.complete) == (1, True)


@pytest.mark.parametrize("sessions", [False, True])
async def test_service_bus_gets_dead_letters_and_deferred_messages_beside_the_queue(
    connect, sessions
):
    source, target = await connect("memory"), await connect("azure")
    await m.fill(source, "q", m.numbered(1, 3), sessions=sessions, ttl=3600, max_message_bytes=999)
    receiver = await source.queue("q").accept_session() if sessions else source.queue("q")
    dead, deferred = await receiver.receive(2)
    await receiver.dead_letter(dead, "Broken", "no such customer")
    await receiver.defer(deferred)
    if sessions:
        await receiver.close()

    (report,) = await migration.migrate(
        source, target, accept_losses=["dead letters", "deferred messages"]
    )

    assert m.topics(report.plan, "loss") == {"dead letters", "deferred messages"}
    assert (report.dead_letters, report.deferred, report.at_target) == (1, 1, 3)
    (dead,) = await target.queue(report.plan.dead_letters_go_to).peek(9)
    why = {"DeadLetterReason": "Broken", "DeadLetterErrorDescription": "no such customer"}
    assert (dead.message_id, dead.session_id, dead.ttl, dead.properties) == (
        "s0-0",
        "s0",
        None,
        why,
    )
    assert [x.text for x in await target.queue(report.plan.deferred_go_to).peek(9)] == ["1"]
    assert (await target.queue("q").stats()).active == 1


async def test_side_queues_of_long_names_stay_apart(connect):
    source = await connect("memory")
    for last in "ab":
        await m.fill(source, "q" * 55 + last, [])
    plans = await migration.plan(source, await connect("sqs"))
    names = {plan.deferred_go_to for plan in plans}
    assert [len(f"{connect.prefix}{name}-dlq") for name in names] == [80, 80]


async def test_a_script_can_tell_from_a_dry_run_whether_there_are_losses(places, tmp_path):
    url, name = f"sqlite:///{tmp_path}/old.db", m.unique()
    async with qr.connect(url) as source:
        await m.fill(source, name, [qr.Message("x", subject="s")])

    def commands():
        route = "migrate", "--from", url, "--to", places.url("sqs")
        (plan,) = qrt(*route, "--dry-run", "--json").json
        assert plan["losses"] == ["labels", "retention"]
        outcome = qrt(*route, "--check", "--accept-loss", "labels", status=3)
        assert "--accept-loss retention" in outcome.errors
        qrt(*route, "--check", "--accept-loss", "labels,retention")
        assert "not a kind of loss" in refusal(*route, "--check", "--accept-loss", "label")
        qrt("export", "--url", url, "-o", file := tmp_path / "q.jsonl")
        qrt("import", file, "--url", places.url("sqs"), "--check", status=3)
        assert name not in qrt("queue", "list", "--url", places.url("sqs")).text

    await asyncio.to_thread(commands)


def test_the_manual_lists_every_kind_of_loss():
    table = (
        (ROOT / "docs/migration.md")
        .read_text()
        .partition("| Kind of loss |")[2]
        .partition("\n\n")[0]
    )
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    assert sorted(re.findall(r"`(.*?)`", " ".join(cells))) == sorted(map(spelled, KINDS))


@pytest.mark.parametrize(("kind", "warns"), [("memory", True), ("azure", True), ("moto", False)])
async def test_the_plan_warns_programs_that_read_our_dead_letter_queue(connect, kind, warns):
    source = await connect("sqs")
    await m.fill(source, "q", [])
    (plan,) = await migration.plan(source, await connect(kind))
    assert any(f"no queue '{connect.prefix}q-dlq'" in x.text for x in plan.findings) == warns
