"""URLs, credentials, errors and threads."""

import asyncio
import ssl
import subprocess
import sys

import boto3
import pytest
from botocore.exceptions import BotoCoreError, ClientError

import queue_runtime as qr
from tests.support import sqs_proxy as faults
from tests.support.moto import sqs_url

ENDPOINT = "endpoint=http://127.0.0.1:1"
LOCAL = f"{ENDPOINT}&profile=testing"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (f"sqs://key:hunter2@us-east-1?{LOCAL}", "only a region"),
        (f"sqs://localhost:9324?{LOCAL}", "only a region"),
        (f"sqs://us-east-1/orders?{LOCAL}", "only a region"),
        (f"sqs://us-east-1?endpiont=x&{LOCAL}", "endpiont"),
        (f"sqs://us-east-1?profile=nobody&{ENDPOINT}", "nobody"),
        (f"sqs://not_a_region?{LOCAL}", "region"),
        ("sqs://us-east-1?profile=testing&endpoint=127.0.0.1:1", "endpoint must be"),
        (
            "sqs://us-east-1?profile=testing&endpoint=http://me:hunter2@127.0.0.1:1",
            "endpoint must be",
        ),
        ("sqs://us-east-1?profile=testing&endpoint=http://127.0.0.1:port", "SQS URL"),
    ],
)
async def test_a_bad_url_is_explained(url, cause):
    with pytest.raises(qr.InvalidArgument, match=cause) as caught:
        await qr.connect(url)
    assert "hunter2" not in str(caught.value)


async def test_options_that_boto3_cannot_take_are_refused():
    with pytest.raises(qr.InvalidArgument, match=r"boto3\.Session"):
        await qr.connect(f"sqs://us-east-1?{ENDPOINT}", credential="secret")
    with pytest.raises(qr.Unsupported, match="CA file"):
        await qr.connect(f"sqs://us-east-1?{LOCAL}", tls=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))


def test_a_missing_extra_names_the_install_command():
    code = (
        "import asyncio, sys; sys.modules['boto3'] = None; import queue_runtime as qr; "
        f"asyncio.run(qr.connect('sqs://us-east-1?{LOCAL}'))"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install "boto3' in run.stderr.splitlines()[-1]


async def test_the_callers_session_signs_and_gives_the_region(sqs):
    session = boto3.Session("mine", "secret", region_name="eu-west-1")
    async with qr.connect(f"sqs://?endpoint={sqs.proxy.endpoint}", credential=session) as client:
        await client.list_queues()
    signature = sqs.proxy.calls[0].request.headers["Authorization"]
    assert "Credential=mine/" in signature
    assert "/eu-west-1/sqs/" in signature


async def test_a_prefix_becomes_part_of_the_name(sqs):
    prefix = f"{sqs.name()}-"
    async with qr.connect(sqs_url(sqs.proxy.endpoint), prefix=prefix) as client:
        await client.create_queue(qr.QueueDefinition("orders", sessions=True))
        assert [definition.name for definition in await client.list_queues()] == ["orders"]
    urls = sqs.boto.list_queues(QueueNamePrefix=prefix)["QueueUrls"]
    assert sorted(url.partition(prefix)[2] for url in urls) == ["orders-dlq.fifo", "orders.fifo"]


async def test_each_sdk_error_becomes_ours_with_its_cause_and_is_tried_once(sqs):
    queue = await sqs.queue(client=await sqs.connect(retry=False))
    cases = [
        (faults.refusal("AWS.SimpleQueueService.NonExistentQueue"), qr.QueueNotFound),
        (faults.throttled, qr.Throttled),
        (faults.refusal("ThrottlingException"), qr.Throttled),
        (faults.refusal("OverLimit", 403), qr.Throttled),
        (faults.refusal("KmsThrottled"), qr.Throttled),
        (faults.refusal("KmsDisabled"), qr.Unauthorized),
        (faults.denied, qr.Unauthorized),
        (faults.refusal("ExpiredToken"), qr.Unauthorized),
        (
            faults.refusal("InvalidParameterValue", text="must be shorter than 9"),
            qr.MessageTooLarge,
        ),
        (faults.refusal("InvalidMessageContents"), qr.InvalidArgument),
        (faults.refusal("SomethingNew"), qr.InvalidArgument),
        (faults.refusal("SomethingNew", 503), qr.ConnectionFailed),
        (faults.reset, qr.ConnectionFailed),
    ]
    for fault, kind in cases:
        sqs.proxy.spoil("SendMessage", fault)
        with pytest.raises(kind) as caught:
            await queue.send("x")
        assert isinstance(caught.value.__cause__, ClientError | BotoCoreError)
    assert len(sqs.proxy.bodies("SendMessage")) == len(cases)


async def test_a_call_that_hangs_ends_at_the_timeout(sqs):
    sqs.proxy.spoil("ListQueues", lambda call: asyncio.sleep(100))
    client = await sqs.connect(retry=False, timeout=0.1)
    with pytest.raises(qr.ConnectionFailed, match=r"0\.1 seconds"):
        await client.list_queues()


async def test_long_polls_hold_up_no_settlement(sqs):
    queue = await sqs.queue("x")
    (message,) = await queue.receive()
    answer = asyncio.Event()

    async def held(call):
        await answer.wait()
        return await faults.denied(call)

    sqs.proxy.spoil("ReceiveMessage", *[held] * 150)
    polls = asyncio.gather(*(queue.receive(wait=20) for _ in range(150)), return_exceptions=True)
    async with asyncio.timeout(60):
        while len(sqs.proxy.bodies("ReceiveMessage")) < 100:
            await asyncio.sleep(0.02)
        await queue.complete(message)
    assert not polls.done()
    answer.set()
    await polls
