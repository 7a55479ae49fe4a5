"""Erasing and selecting, as an operator and the AWS SDK meet them."""

import json
from base64 import b64encode
from urllib.request import Request, urlopen

import pytest

import queue_runtime as qr
from queue_runtime_broker.frontends.common.access import Key
from tests.support.cli import qrt, refusal
from tests.support.server import ServerThread
from tests.support.sns_frontend import SnsTopic, sns_client
from tests.support.sqs_frontend import KEYS, SqsQueue, sqs_client, unique

ADMIN = KEYS["admin"]
READER = Key("reader", "reader-secret", ["send", "listen"])
TEAM = Key("team", "team-secret", ["manage"], ["team-*"])


@pytest.fixture(scope="module")
def server():
    with ServerThread(keys=[ADMIN, READER, TEAM]) as server:
        yield server


@pytest.fixture
def client(server, monkeypatch):
    monkeypatch.setenv("QUEUE_RUNTIME_URL", server.url_for(ADMIN))
    with qr.sync.connect() as client:
        yield client


def post(server, path, **arguments):
    login = b64encode(f"{ADMIN.name}:{ADMIN.secret}".encode()).decode()
    headers = {"Authorization": f"Basic {login}", "Content-Type": "application/json"}
    with urlopen(Request(server.url + path, json.dumps(arguments).encode(), headers)) as response:
        return json.load(response)


@pytest.mark.parametrize("by", ["group", "the id that SQS shows"])
def test_a_publish_to_sns_is_erased_from_the_topic_and_every_queue(server, client, by):
    topic = SnsTopic.create(
        sns_client(server.url), sqs_client(server.url), fifo=True, ContentBasedDeduplication="true"
    )
    ordered, standard = topic.queue(fifo=True, raw=True), topic.queue(raw=True)
    for customer in ("ann", "bob"):
        topic.send(customer, customer)
    choice = "--session", "ann"
    if by != "group":
        choice = "--id", ordered.receive(1)[0]["MessageId"]
    assert qrt("erase", ordered.name, *choice, "--yes", "--json").json == [{"erased": 3}]
    assert (ordered.bodies(), standard.bodies()) == (["bob"], ["bob"])
    last = client.queue(standard.name).log().events
    assert [(e.protocol, e.key) for e in last if e.type == "erased"] == [("native", ADMIN.name)]


def test_it_needs_the_manage_right_on_every_queue_that_it_reaches(server, client):
    sqs = sqs_client(server.url)
    queue, hidden = SqsQueue.create(sqs, prefix="team-"), SqsQueue.create(sqs)
    queue.redrive_to(hidden)
    message_id = queue.send("kept")["MessageId"]
    for key in (READER, TEAM):
        said = refusal("erase", queue.name, "--id", message_id, "-y", "--url", server.url_for(key))
        assert "lacks the manage right" in said
        assert hidden.name not in said
    assert "nothing was changed" in qrt("erase", queue.name, "--id", "x", status=1).errors
    assert post(server, f"/v1/queues/{queue.name}/purge", state="scheduled") == {"count": 0}
    assert post(server, f"/v1/queues/{queue.name}/erase", message_id=message_id) == {"count": 1}


def test_dead_letters_are_selected_by_reason_session_and_id(client):
    name, long = unique("q"), "x" * 200
    client.create_queue(qr.QueueDefinition(name))
    queue = client.queue(name)
    letters = [("1", "ann", long + "a"), ("1", "ann", long + "b"), ("2", "bob", long + "a")]
    for body, (id, session, reason) in enumerate([*letters, ("3", "bob", "Other")]):
        queue.send(qr.Message(str(body), message_id=id, session_id=session))
        queue.dead_letter(queue.receive()[0], reason)

    def listed(*options):
        return "".join(each["body"] for each in qrt("dlq", "list", name, "--json", *options).json)

    assert listed("--reason", long + "a") == "02"
    assert listed("--session", "bob", "--id", "3", "--id", "1") == "3"
    qrt("dlq", "redrive", name, "--reason", long + "a", "--session", "ann")
    assert listed() == "123"
    assert "Remove 1 dead letter" in qrt("dlq", "purge", name, "--id", "2", stdin=b"y\n").errors
    assert qrt("dlq", "purge", name, "--session", "", "--json").json == [{"purged": 0}]
    assert listed() == "13"
    assert qrt("queue", "purge", name, "--state", "active", "-y", "--json").json == [{"purged": 1}]
