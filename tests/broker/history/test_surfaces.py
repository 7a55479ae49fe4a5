"""History through the socket, HTTP, the command line and other providers."""

import json
import re
import signal
from datetime import UTC, datetime

import pytest

import queue_runtime as qr
from queue_runtime_broker.history import replay
from tests.support.cli import qrt, refusal, start_qrt
from tests.support.moto import shared_moto, sqs_url
from tests.support.native import ADMIN, KEYS, LISTENER, TEAM, call, unique
from tests.support.server import ServerThread
from tests.support.sqs_frontend import sqs_client

HOSTILE = "m\x1b[2J"


@pytest.fixture(scope="module")
def server():
    with ServerThread(keys=KEYS) as running:
        yield running


@pytest.fixture
def queue(server, monkeypatch):
    """One message, sent by one key and completed by another."""
    monkeypatch.setenv("QUEUE_RUNTIME_URL", server.url_for(ADMIN))
    with qr.sync.connect() as admin, qr.sync.connect(server.url_for(LISTENER)) as listener:
        admin.create_queue(qr.QueueDefinition(name := unique("team"), sessions=True))
        admin.queue(name).send(qr.Message("body", message_id=HOSTILE, session_id="s"))
        with listener.queue(name).accept_session() as session:
            session.complete(session.receive()[0])
        yield admin.queue(name)


def test_a_replay_over_http_warns_that_it_cannot_encrypt_again(server):
    crypto = qr.CryptoConfig(qr.InMemoryKeyProvider({"k": bytes(32)}, "k"))
    with qr.sync.connect(server.url_for(ADMIN), crypto=crypto) as client:
        client.create_queue(qr.QueueDefinition(name := unique()))
        queue = client.queue(name)
        queue.send("secret")
        queue.complete(queue.receive()[0])
        wanted = {"since": queue.log().events[0].time.isoformat(), "dry_run": True}
    reply = call(server, "POST", f"/v1/queues/{name}/replay", wanted, key=ADMIN).json
    assert reply["count"] == 1
    assert reply["warning"].startswith("1 of these cannot be encrypted again")


def test_the_client_and_http_agree_and_say_who_did_it(server, queue):
    events = queue.history(HOSTILE)
    assert [(e.type, e.protocol, e.key) for e in events] == [
        ("sent", "native", "admin"),
        ("delivered", "native", "listener"),
        ("completed", "native", "listener"),
    ]
    path = f"/v1/queues/{queue.name}"
    page = call(server, "GET", f"{path}/history?message_id=m%1B[2J", key=LISTENER).json
    assert [event["type"] for event in page["events"]] == [event.type for event in events]
    now = datetime.now(UTC)
    past = call(server, "GET", f"{path}/at", {"time": now.isoformat()}, key=LISTENER).json
    assert (past["definition"]["sessions"], past["stats"]["active"]) == (True, 0)
    assert queue.at(now).definition.sessions
    since = {"since": events[0].time.isoformat()}
    assert call(server, "POST", f"{path}/replay", since, key=TEAM).json == {"count": 1}
    assert call(server, "POST", f"{path}/replay", since | {"to": "x"}, key=TEAM).status == 403
    assert queue.stats().active == 1


def test_nothing_that_stands_for_a_lock_or_a_request_is_shown(server, queue):
    engine = server.context.engine
    stream = server.run(engine.find_queue(queue.name)).stream
    stored = "".join(r.events.decode() for r in server.run(engine.store.read_log(stream, 0, 10**6)))
    secrets = re.findall(r'"(?:locks?|slot|salt)":[\["]*([^",\]}]+)', stored)
    assert len(secrets) > 5
    shown = qrt("log", queue.name, "--json").text + qrt("log", queue.name).text
    assert "session_accepted" in shown
    assert [secret for secret in secrets if secret in shown] == []


def test_the_commands(queue):
    table = qrt("history", queue.name, HOSTILE).text
    assert "\x1b" not in table
    assert re.search(r"delivered +1 +m\\x1b\[2J +s +native:listener +delivery 1", table)
    assert len(qrt("history", queue.name, "--session", "s", "--json").json) == 5
    assert "has nothing on message 'x'" in refusal("history", queue.name, "x")
    assert "MESSAGE_ID" in refusal("history", queue.name)
    assert "earliest time available" in refusal("queue", "show", queue.name, "--at", "1d")
    assert "time zone" in qrt("log", queue.name, "--since", "2030-01-01T00:00", status=2).errors

    before = datetime.now(UTC).isoformat()
    planned = qrt("replay", queue.name, "--since", "1h", "--dry-run", "--json").json
    assert planned == [{"sequence_number": 1, "message_id": HOSTILE, "session_id": "s"}]
    assert qrt("replay", queue.name, "--since", "1h").text == f"Sent 1 message to {queue.name}.\n"
    for time, active in [(before, 0), ("now", 1)]:
        (shown,) = qrt("queue", "show", queue.name, "--at", time, "--json").json
        assert shown["stats"]["active"] == active


def test_a_replay_that_stops_goes_on_with_the_same_stretch_of_time(queue, monkeypatch):
    monkeypatch.setattr(replay, "STEP_MESSAGES", 1)
    queue.send(qr.Message("", message_id="second", session_id="s"))
    with queue.accept_session() as session:
        session.complete(session.receive()[0])
    qrt("queue", "update", queue.name, "--max-messages", "1")
    stopped = refusal("replay", queue.name, "--since", "1h")
    # A duration would mean a later time by now, and leave out what was completed in between.
    found = re.search(
        r"Sent 1 message\. Go on with (--since \S+Z --until \S+Z --from 2)\.$", stopped
    )
    assert found, stopped
    qrt("queue", "update", queue.name, "--max-messages", "9")
    qrt("replay", queue.name, *found[1].split())
    assert [message.message_id for message in queue.peek(9)] == [HOSTILE, "second"]


def test_following_prints_events_as_they_happen_and_outlasts_a_restart(tmp_path):
    database = f"sqlite:///{tmp_path}/q.db"
    first = ServerThread(database=database).start()
    qrt("queue", "create", "q", "--url", first.url)
    with start_qrt("log", "q", "--follow", "--json", "--url", first.url) as child:
        try:
            assert json.loads(child.stdout.readline())["type"] == "configured"
            first.stop()
            assert b"Trying again" in child.stderr.readline()
            qrt("send", "q", "body", "--id", "meanwhile", "--url", database)
            with ServerThread(database=database, port=first.port):
                assert json.loads(child.stdout.readline())["message_id"] == "meanwhile"
                child.send_signal(signal.SIGINT)
                assert child.wait(60) == 130
        finally:
            child.kill()
            first.stop()


def test_a_message_is_found_by_the_id_that_sqs_gave_it():
    with ServerThread() as server, qr.sync.connect(server.url) as client:
        sqs = sqs_client(server.url)
        url = sqs.create_queue(QueueName="q.fifo", Attributes={"FifoQueue": "true"})["QueueUrl"]
        fields = {"MessageBody": "x", "MessageGroupId": "g", "MessageDeduplicationId": "d"}
        sent = sqs.send_message(QueueUrl=url, **fields)
        sqs.send_message(QueueUrl=url, **fields)
        (message,) = sqs.receive_message(QueueUrl=url)["Messages"]
        sqs.delete_message(QueueUrl=url, ReceiptHandle=message["ReceiptHandle"])
        events = client.queue("q").history(sent["MessageId"])
        assert [(event.type, event.protocol) for event in events] == [
            (kind, "sqs") for kind in ("sent", "duplicate", "delivered", "completed")
        ]
        assert client.queue("q").replay(events[0].time) == 1
        assert sqs.receive_message(QueueUrl=url)["Messages"][0]["Body"] == "x"


async def test_a_provider_without_history_names_the_way_out():
    async with qr.connect(sqs_url(shared_moto())) as client:
        queue, now = client.queue("any"), datetime.now(UTC)
        for asked in (queue.history("m"), queue.log(), queue.at(now), queue.replay(now)):
            with pytest.raises(qr.Unsupported, match="use the broker"):
                await asked
