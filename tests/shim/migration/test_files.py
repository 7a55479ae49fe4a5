import io
import json
import uuid
from datetime import UTC, datetime

import pytest

import queue_runtime as qr
from queue_runtime import migration
from queue_runtime._client.connect import open_client
from queue_runtime._model.clock import ManualClock
from tests.support import migration as m
from tests.support.documents import ROOT

FIXTURE = ROOT / "tests/fixtures/v1/export.jsonl"
EXPORTED_AT = datetime(2026, 1, 1, 0, 1, tzinfo=UTC).timestamp()
HEADER = '{"type":"header","format":"queue-runtime-export","version":1}'
QUEUE = '{"type":"queue","name":"q"}'
END = '{"type":"end"}'


@pytest.fixture
def clock():
    return ManualClock(EXPORTED_AT)


@pytest.fixture
async def then(clock):
    """An empty broker at the time of the fixture's export."""
    async with await open_client("memory://", clock=clock) as client:
        yield client


def file_of(*lines):
    return io.BytesIO("\n".join(lines).encode(errors="surrogateescape"))


def message(**fields):
    return json.dumps({"type": "message", "queue": "q", "body": "x"} | fields)


async def exported(client):
    file = io.BytesIO()
    await migration.export_queues(client, file)
    return [json.loads(line) for line in file.getvalue().splitlines()]


def without(lines, *fields):
    return [{k: v for k, v in line.items() if k not in fields} for line in lines]


async def test_a_version_1_file_imports(then):
    reports = await migration.import_queues(then, FIXTURE)

    assert [(r.plan.target.name, r.moved, r.complete) for r in reports] == [
        ("mail", 4, True),
        ("orders", 2, True),
    ]
    assert await then.get_queue("orders") == qr.QueueDefinition(
        "orders", sessions=True, duplicate_window=600, max_delivery_count=3
    )
    assert await m.state_of(then.queue("orders"), "o1") == b"\xffpaid"
    assert [x.text for x in await m.take_sessions(then.queue("orders"), 2)] == ["placed", "payé"]
    mail = {x.message_id: x for x in await then.queue("mail").peek(9)}
    assert {id_: x.state for id_, x in mail.items()} == {
        "deferred": "deferred",
        "typed": "active",
        "later": "scheduled",
    }
    typed = mail["typed"]
    assert (typed.body, typed.ttl, typed.delivery_count) == (b"\xff\0", 3600, 1)
    assert typed.enqueued_at == datetime(2026, 1, 1, tzinfo=UTC)
    assert typed.properties == {"n": 1, "f": 1.0, "id": uuid.UUID(int=7), "raw": b"\1", "no": None}
    (dead,) = await then.queue("mail").dead_letters.peek(9)
    assert (dead.dead_letter_reason, dead.dead_letter_description) == ("Bounced", "no such user")


async def test_an_export_of_an_import_is_the_same_file_and_consumes_nothing(then):
    await migration.import_queues(then, FIXTURE)
    lines = await exported(then)
    original = [json.loads(line) for line in FIXTURE.read_bytes().splitlines()]
    original[0]["version"] = 2
    assert without(lines, "sequence_number") == without(original, "sequence_number")
    assert await exported(then) == lines


async def test_service_bus_can_be_filled_from_a_file_and_exported(connect):
    azure = await connect("azure")
    lines = FIXTURE.read_text().replace("2026-01-02", "2099-01-02").splitlines()
    await migration.import_queues(
        azure, file_of(*lines), accept_losses=True, in_place=True, fresh=True
    )
    varying = "sequence_number", "enqueued_at", "exported_at", "max_message_bytes"
    varying += "version", "protocol_data"
    assert without(await exported(azure), *varying) == without(map(json.loads, lines), *varying)


async def test_importing_again_repeats_nothing_unless_fresh(then):
    await migration.import_queues(then, FIXTURE)
    (again,) = await migration.import_queues(then, FIXTURE, ["mail"])
    assert (again.moved, again.repeats, again.at_target, again.complete) == (0, 4, 4, True)
    (fresh,) = await migration.import_queues(then, FIXTURE, ["mail"], fresh=True)
    assert (fresh.moved, fresh.at_target) == (4, 8)


async def test_equal_lines_in_a_written_file_are_separate_messages(then):
    await migration.import_queues(then, file_of(HEADER, QUEUE, message(), message(), END))
    assert len({x.message_id for x in await then.queue("q").peek(9)}) == 2


def timed(body, seconds=None, session_id="s"):
    due = seconds and datetime.fromtimestamp(EXPORTED_AT + seconds, UTC)
    return qr.Message(body, session_id=session_id, scheduled_for=due)


async def bodies(client):
    return "".join(line.get("body", "") for line in await exported(client))


@pytest.mark.parametrize("sessions", [True, False])
async def test_an_export_is_in_the_order_of_delivery(then, clock, sessions):
    first = [timed("5", 90), timed("4", 60), timed("2", 10), timed("0"), timed("1", -10)]
    await m.fill(then, "q", first, sessions=sessions)
    clock.advance(20)
    await then.queue("q").send(timed("3"))
    assert await bodies(then) == "012345"


async def test_an_export_keeps_the_place_of_a_delayed_message_that_came_due(then, clock):
    await m.fill(then, "q", [qr.Message("1", session_id="s", delay=10), timed("0")], sessions=True)
    clock.advance(20)
    await then.queue("q").send(timed("2"))
    assert await bodies(then) == "012"


async def test_a_redrive_does_not_change_the_order_of_an_export(then, clock):
    first = [timed("0", 5), timed("2", 20), timed("x", session_id="other")]
    await m.fill(then, "q", first, sessions=True)
    queue = then.queue("q")
    clock.advance(10)
    await queue.send(timed("1"))
    for session_id in ("s", "other"):
        async with await queue.accept_session(session_id) as session:
            await session.dead_letter((await session.receive())[0], "Why")
    clock.advance(20)
    await queue.dead_letters.redrive()
    assert (await bodies(then)).replace("x", "") == "012"


async def test_a_refused_message_holds_back_its_session_only(then):
    await m.fill(then, "q", [], sessions=True, max_message_bytes=5)
    lines = [message(session_id=s, body=b) for s, b in (("a", "too long"), ("a", "1"), ("b", "0"))]
    file = file_of(HEADER, '{"type":"queue","name":"q","sessions":true}', *lines, END)
    (report,) = await migration.import_queues(then, file, accept_losses=True)
    assert (report.moved, report.left, len(report.refusals)) == (1, 2, 1)


async def test_plain_sqs_is_not_exported_and_an_old_file_is_kept(connect, tmp_path):
    (path := tmp_path / "queues.jsonl").write_text("earlier")
    with pytest.raises(qr.Unsupported, match="must not consume"):
        await migration.export_queues(await connect("sqs"), path)
    broker = await connect("memory")
    await m.fill(broker, "q", [qr.Message("x")])
    with pytest.raises(ZeroDivisionError):
        await migration.export_queues(broker, path, on_progress=lambda count: 1 / 0)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
async def test_a_file_saved_on_windows_reads_the_same(then, encoding):
    text = FIXTURE.read_text().replace("\n", "\r\n\r\n")
    await migration.import_queues(then, io.BytesIO(text.encode(encoding)))
    assert [x.text for x in await then.queue("orders").peek(9)] == ["placed", "payé"]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("{", "not one whole JSON object"),
        ("[]", "not a JSON object"),
        ("[" * 100_000, "nested too deeply"),
        ('{"type":"exchange"}', '"type" must be'),
        (QUEUE, "defined twice"),
        ('{"type":"queue","name":"r","session":true}', "no setting 'session'"),
        ('{"type":"queue","name":"r","ttl":-1}', "ttl must be"),
        ('{"type":"queue"}', "queue name"),
        ('{"type":"queue","name":"r","details":{"sqs":{"DelaySeconds":901}}}', "in details"),
        (message(protocol_data={"sqs": "AA=="}), "sqs data is not valid"),
        (message(protocol_data={"servicebus": "AUE="}), "servicebus data is not valid"),
        (message(protocol_data={"mqtt": ""}), "no protocol 'mqtt'"),
        ('{"type":"session","queue":"q","session_id":"s","state":""}', "has no sessions"),
        ('{"type":"message","queue":"q","body":"a","body":"b"}', "given twice"),
        ('{"type":"message","queue":"q","body":"caf\udce9"}', "save the file as UTF-8"),
        (message(body="\ud800"), "lone surrogate"),
        (message(queue="other"), "no earlier line defines"),
        (message(bdy="x"), "unknown field `bdy`"),
        (message(body=1), "Expected `str | null`, got `int` - at `body`"),
        (message(body_base64="eA=="), "one of body and body_base64"),
        (message(body=None, body_base64="!"), "not valid base64"),
        (message(message_id="x" * 129), "limit is 128"),
        (message(status="scheduled"), "needs scheduled_for"),
        (message(scheduled_for="9000-01-01T00:00:00Z"), "100 years"),
        (message(enqueued_at="2026-01-01T00:00:00"), "timezone"),
        (message(dead_letter_reason="x"), "dead_letter"),
        (message(properties={"p": [1]}), "property 'p'"),
        ('{"type":"end","records":9}', "should hold 9 records but has 2"),
    ],
    ids=lambda value: ascii(value[:30]),
)
async def test_a_bad_line_is_named_before_anything_is_written(then, line, complaint):
    with pytest.raises(qr.InvalidArgument, match=r"^line 5: ") as refused:
        await migration.import_queues(then, file_of(HEADER, QUEUE, "", message(), line, END))
    assert complaint in str(refused.value)
    assert await then.list_queues() == []


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        ([], "line 1: this is not an export file"),
        ([message()], "line 1: this is not an export file"),
        ([HEADER.replace("1", "3"), END], "line 1: the file has version 3"),
        ([HEADER, QUEUE, message()], "line 3: .* cut short"),
        ([HEADER, QUEUE, END, HEADER], "line 4: the file goes on"),
    ],
)
async def test_a_file_that_is_not_one_whole_export_is_refused(then, lines, complaint):
    with pytest.raises(qr.InvalidArgument, match=complaint):
        await migration.import_queues(then, file_of(*lines))
    assert await then.list_queues() == []


async def test_a_large_body_of_zero_bytes_is_exported_in_base64(then):
    await then.create_queue(qr.QueueDefinition("q"))
    await then.queue("q").send(bytes(90_000))
    (line,) = [line for line in await exported(then) if line["type"] == "message"]
    assert line["body_base64"] == "A" * 120_000
