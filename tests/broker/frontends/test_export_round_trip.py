"""Whatever a protocol accepts, the shim can peek, receive, redrive, replay, export and import."""

import asyncio
import io
import json
from datetime import UTC, datetime, timedelta

import pytest
from azure.servicebus import ServiceBusClient, ServiceBusMessage
from azure.servicebus.management import ServiceBusAdministrationClient
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import queue_runtime as qr
from queue_runtime._model import properties as typed
from queue_runtime.migration import export_queues, import_queues
from tests.support.moto import sqs_url
from tests.support.server import ServerThread
from tests.support.servicebus_frontend import connection_string, new_queue, unique
from tests.support.sqs_frontend import SqsQueue, json_request, perform, sqs_client, string

FIELDS = (
    "body",
    "message_id",
    "session_id",
    "correlation_id",
    "content_type",
    "subject",
    "reply_to",
    "dead_letter_reason",
    "dead_letter_description",
)
LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)
few = settings(
    max_examples=10,
    phases=[Phase.explicit, Phase.generate],
    deadline=None,
    derandomize=True,
    database=None,
)


def texts(*lengths, characters=None):
    """Any short text, or one character repeated to a length at the edge of a limit."""
    characters = st.characters(codec="utf-8") if characters is None else characters
    repeated = st.builds(lambda c, n: c * n, characters, st.sampled_from(lengths))
    return st.text(characters, min_size=1, max_size=8) | repeated


NO_NUL = st.characters(codec="utf-8", exclude_characters="\0")
IDS = texts(128, characters=NO_NUL)
REASONS = texts(4_096, characters=NO_NUL)
LABELS = st.none() | texts(129, 1_025, 5_000)
VALUES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**31), 2**31 - 1),  # The Azure SDK sends no larger one.
    st.floats(),
    st.text(),
    st.uuids(),
    st.integers(0, 2_000_000).map(lambda days: LONG_AGO + timedelta(days, milliseconds=1)),
)


@pytest.fixture(scope="module")
def server():
    with ServerThread() as server:
        yield server


@pytest.fixture(scope="module")
def azure(server):
    with ServiceBusClient.from_connection_string(connection_string(server), retry_total=0) as sdk:
        yield sdk


@pytest.fixture(scope="module")
def sqs(server):
    return sqs_client(server.url)


def seen(messages):
    # By `repr`, so that a NaN equals itself and 1 differs from True.
    return [
        (*(getattr(m, field) for field in FIELDS), repr(sorted(m.properties.items())))
        for m in messages
    ]


async def contents(client, name):
    queue = client.queue(name)
    return seen(await queue.peek(10)), seen(await queue.dead_letters.peek(10))


async def check_export(server, client, name):
    file = io.BytesIO()
    await export_queues(client, file, [name])
    expected = await contents(client, name)
    assert any(expected)
    for url in ("memory://", server.url):
        async with qr.connect(url) as target:
            file.seek(0)
            [report] = await import_queues(target, file, {name: (copy := unique())})
            assert (report.error, report.refusals) == (None, [])
            assert await contents(target, copy) == expected


async def settle_one(client, name, how, **options):
    queue = client.queue(name)
    if (await client.get_queue(name)).sessions:
        async with await queue.accept_session() as session:
            [message] = await session.receive()
            await getattr(session, how)(message, **options)
    else:
        [message] = await queue.receive()
        await getattr(queue, how)(message, **options)
    return message


def check_whole_life(server, name):
    async def check():
        async with qr.connect(server.url) as client:
            queue = client.queue(name)
            await check_export(server, client, name)
            sent, _ = await contents(client, name)
            assert seen([await settle_one(client, name, "dead_letter", reason="r")]) == sent
            await check_export(server, client, name)
            assert await queue.dead_letters.redrive() == 1
            assert seen([await settle_one(client, name, "complete")]) == sent
            await queue.replay(LONG_AGO)
            assert await contents(client, name) == (sent, [])

    asyncio.run(check())


def check_export_of(server, name):
    async def check():
        async with qr.connect(server.url) as client:
            await check_export(server, client, name)

    asyncio.run(check())


def send(azure, name, message):
    with azure.get_queue_sender(name) as sender:
        sender.send_messages(message)


@few
@example(b"", {"correlation_id": "c" * 129})
@example(b"x", {"subject": "\0", "application_properties": {"a\0": 1, "": None}})
@given(
    st.binary(),
    st.fixed_dictionaries(
        {
            "message_id": IDS,
            "session_id": st.none() | IDS,
            "correlation_id": LABELS,
            "subject": LABELS,
            "reply_to": LABELS,
            "content_type": st.none() | texts(1_025, characters=st.characters(codec="ascii")),
            "time_to_live": st.sampled_from([None, timedelta(hours=1), timedelta(days=49)]),
            "application_properties": st.dictionaries(texts(1_024), VALUES, max_size=4),
        }
    ),
)
def test_what_the_service_bus_sdk_sends(server, azure, body, fields):
    name = new_queue(server, sessions=fields.get("session_id") is not None)
    send(azure, name, ServiceBusMessage(body, **fields))
    check_whole_life(server, name)


@settings(few, max_examples=3)
@example("r" * 4_097, "d" * 4_097)
@given(texts(4_097, characters=NO_NUL), st.none() | REASONS)
def test_what_the_service_bus_sdk_dead_letters(server, azure, reason, description):
    name = new_queue(server)
    send(azure, name, ServiceBusMessage("x"))
    with azure.get_queue_receiver(name) as receiver:
        [message] = receiver.receive_messages(max_wait_time=60)
        receiver.dead_letter_message(message, reason, description)
    check_export_of(server, name)


def test_a_message_whose_properties_are_smaller_in_amqp(server, azure):
    name = new_queue(server, max_message_bytes=1_024)
    flags = {str(n): True for n in range(120)}
    send(azure, name, ServiceBusMessage("x", application_properties=flags))
    check_whole_life(server, name)


@pytest.mark.parametrize(
    "options",
    [
        {"default_message_time_to_live": timedelta.max, "max_delivery_count": 2**31 - 1},
        {"requires_duplicate_detection": True, "lock_duration": timedelta(seconds=5)},
    ],
)
def test_the_settings_that_the_service_bus_sdk_gives(server, azure, options):
    with ServiceBusAdministrationClient.from_connection_string(
        connection_string(server), connection_verify=server.ca_file, retry_total=0
    ) as admin:
        admin.create_queue(name := unique("a/.b"), **options)
    send(azure, name, ServiceBusMessage("x"))
    check_whole_life(server, name)


SQS_TEXT = texts(2_000, characters=st.characters(min_codepoint=32, max_codepoint=0xD7FF))
SQS_ATTRIBUTES = st.dictionaries(
    st.from_regex(r"[b-z_-]{1,256}", fullmatch=True) | st.just("qr"),
    st.one_of(
        st.builds(string, SQS_TEXT, st.sampled_from(["String", "String.é"])),
        st.builds(lambda n: string(str(n), "Number"), st.integers(-(10**37), 10**37)),
        st.sampled_from([string("1e100", "Number"), string("0.1000000000000000000001", "Number")]),
        st.binary(min_size=1).map(lambda data: {"DataType": "Binary", "BinaryValue": data}),
    ),
    max_size=10,
)


@few
@given(SQS_TEXT, SQS_ATTRIBUTES, st.none() | st.from_regex(r"[!-~]{1,128}", fullmatch=True))
def test_what_the_sqs_sdk_sends(server, sqs, body, attributes, group):
    queue = SqsQueue.create(sqs, fifo=group is not None, MessageRetentionPeriod="1209600")
    fields = {} if group is None else {"MessageDeduplicationId": group}
    queue.send(body, group, MessageAttributes=attributes, **fields)
    check_whole_life(server, queue.name)


def test_a_message_that_just_fits_as_sqs_counts(server, sqs):
    queue = SqsQueue.create(sqs, MaximumMessageSize="1024")
    queue.send("x" * 1_016, MessageAttributes={"n": string("1", "Number")})
    check_whole_life(server, queue.name)


@few
@given(
    st.fixed_dictionaries(
        {
            "body": st.text(),
            "message_id": IDS,
            "session_id": st.none() | st.just("") | IDS,
            "correlation_id": st.just("") | IDS,
            "subject": texts(1_024, characters=NO_NUL),
            "properties": st.dictionaries(
                texts(1_024, characters=NO_NUL),
                VALUES | st.binary() | st.just(-(2**63)),
                max_size=4,
            ).map(typed.to_json),
        }
    )
)
def test_what_the_http_api_takes(server, message):
    name = new_queue(server, sessions=message["session_id"] is not None)
    request = json_request(f"{server.url}/v1/queues/{name}/send-batch", "", {"messages": [message]})
    request.headers = {"Content-Type": "application/json"}
    response = perform(request)
    assert response.status < 300, json.loads(response.body)
    check_whole_life(server, name)


async def test_a_queue_that_holds_more_than_its_lowered_limits(server):
    async with qr.connect(server.url) as client:
        await client.create_queue(qr.QueueDefinition(name := unique()))
        await client.queue(name).send_batch(["x" * 100] * 3)
        lowered = qr.QueueDefinition(name, max_message_bytes=10, max_messages=1, max_bytes=10)
        await client.update_queue(lowered)
        await check_export(server, client, name)


async def test_a_pair_of_sqs_namesakes_is_imported_as_two_queues():
    file = io.BytesIO()
    async with qr.connect("memory://") as source, qr.connect("memory://") as target:
        await source.create_queue(qr.QueueDefinition("orders"))
        await source.create_queue(qr.QueueDefinition("orders.fifo", sessions=True))
        await export_queues(source, file)
        file.seek(0)
        await import_queues(target, file)
        assert await target.list_queues() == await source.list_queues()


@pytest.mark.parametrize("provider", ["sqs", "servicebus"])
async def test_the_cloud_providers_receive_and_redrive_long_labels(server, azure, provider):
    url = sqs_url(server.url) if provider == "sqs" else connection_string(server)
    options = {} if provider == "sqs" else {"tls": False}
    async with qr.connect(url, **options) as client:
        await client.create_queue(qr.QueueDefinition(name := unique()))
        send(azure, name, ServiceBusMessage("x", correlation_id="c" * 129, subject="s" * 2_000))
        queue = client.queue(name)
        [message] = await queue.receive(wait=20)
        await queue.dead_letter(message, reason="r")
        assert await queue.dead_letters.redrive() == 1
        [message] = await queue.receive(wait=20)
        assert (message.correlation_id, message.subject) == ("c" * 129, "s" * 2_000)


async def test_a_long_label_counts_towards_the_size_limit_of_an_import(server, azure):
    name, file = new_queue(server), io.BytesIO()
    send(azure, name, ServiceBusMessage("x", subject="s" * 5_000))
    async with qr.connect(server.url) as client:
        await export_queues(client, file, [name])
        await client.create_queue(qr.QueueDefinition(small := unique(), max_message_bytes=1_000))
        file.seek(0)
        [report] = await import_queues(client, file, {name: small}, accept_losses=True)
    assert "max_message_bytes" in report.refusals[0].reason
