"""Each control, as boto3, the Python Azure SDK and both Node SDKs see it."""

import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.documents import ROOT
from tests.support.sdk_drivers import Azure, Boto3, Node
from tests.support.services import missing

NODE_TESTS = ROOT / "tests/node"

THROTTLED = {"sqs": "RequestThrottled", "servicebus": "ServerBusy|ServiceBusy"}
FAILED = {"sqs": "ServiceUnavailable", "servicebus": "internal-error|InternalServerError"}
CUT = {
    "sqs": "ConnectionClosedError|ECONNRESET",
    "servicebus": "ServiceBusConnectionError|ServiceBusCommunicationError|AbortError",
}


@pytest.fixture(scope="module")
def node(testing_server):
    if not (shutil.which("node") and (NODE_TESTS / "node_modules/@azure/service-bus").is_dir()):
        missing("Node.js, and `npm install` in tests/node")
    direct = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    with subprocess.Popen(
        ["node", "remote_control.mjs"],
        cwd=NODE_TESTS,
        env=direct | testing_server.environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield process
        process.kill()


@pytest.fixture(params=["boto3", "azure", "node sqs", "node servicebus"])
def sdk(request, server):
    if request.param.startswith("node"):
        driver = Node(request.getfixturevalue("node"), request.param.split()[1])
    else:
        driver = {"boto3": Boto3, "azure": Azure}[request.param](server)
    with closing(driver):
        yield driver


def failure(call, *arguments):
    with pytest.raises(Exception) as caught:
        call(*arguments)
    return f"{caught.typename} {caught.value}"


def shows(patterns, sdk, text):
    return any(word in text for word in patterns[sdk.protocol].split("|"))


def bodies(messages):
    return [message.text for message in messages]


def test_open_links_and_a_waiting_receive_outlast_a_reset(sdk, server, client):
    sdk.send("before")
    sdk.receive()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(sdk.receive)
        for _ in range(5):
            server.reset()
        assert client.queue("jobs").peek() == []
        client.queue("jobs").send("after")
        assert waiting.result()[0] == "after"
    sdk.complete()
    sdk.send("again")
    assert bodies(server.sent("jobs")) == ["after", "again"]


def test_advancing_ends_a_delay_and_then_a_lock_and_the_sdk_can_still_settle(sdk, server, client):
    server.advance(86400 * 365)
    sdk.send("later", 900)
    server.advance(800)
    assert client.queue("jobs").stats().scheduled == 1
    server.advance(100)
    first = sdk.receive()
    server.advance(300)
    assert sdk.receive() == first
    sdk.complete()
    assert client.queue("jobs").peek() == []


@pytest.mark.parametrize(("kind", "shown"), [("throttle", THROTTLED), ("error", FAILED)])
def test_a_refused_send_stores_nothing_and_the_next_one_works(sdk, server, kind, shown):
    server.inject(kind, "jobs", 1)
    assert shows(shown, sdk, text := failure(sdk.send, "refused")), text
    sdk.send("accepted")
    assert bodies(server.sent("jobs")) == ["accepted"]


def test_a_throttled_receive_is_reported(sdk, server):
    server.inject("throttle", "jobs", operation="receive")
    sdk.send("unaffected")
    assert shows(THROTTLED, sdk, text := failure(sdk.receive)), text


@pytest.mark.parametrize(("kind", "stored"), [("disconnect", []), ("lose_reply", ["unsure"])])
def test_a_cut_connection_hides_whether_the_send_happened(sdk, server, kind, stored):
    server.inject(kind, "jobs", 1)
    assert shows(CUT, sdk, text := failure(sdk.send, "unsure")), text
    assert bodies(server.sent("jobs")) == stored


def test_a_duplicate_comes_again_with_its_id_after_it_was_completed(sdk, server, client):
    server.inject("duplicate", "jobs")
    sdk.send("twice", 60)
    server.advance(60)
    first = sdk.receive()
    sdk.complete()
    assert sdk.receive() == first
    sdk.complete()
    assert client.queue("jobs").peek() == []
    assert bodies(server.sent("jobs")) == ["twice"]


def test_reorder_lets_a_later_message_overtake(sdk, server):
    for body in "abc":
        sdk.send(body)
    server.inject("reorder", "jobs", 1)
    assert [sdk.receive()[0] for _ in range(3)] == ["b", "a", "c"]


def test_an_expired_lock_lets_the_message_be_delivered_again(sdk, server):
    sdk.send("slow")
    first = sdk.receive()
    server.inject("expire_locks", "jobs")
    if sdk.protocol == "servicebus" and isinstance(sdk, Node):
        assert "MessageLockLost" in failure(sdk.complete)
    assert sdk.receive() == first


def test_latency_holds_a_reply_back_until_a_reset(sdk, server):
    server.inject("latency", "jobs", seconds=3600)
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(sdk.send, "slow")
        while not (server.sent("jobs") or sending.done()):
            time.sleep(0.005)
        with pytest.raises(TimeoutError):
            sending.result(0.1)
        server.reset()
        sending.result()
