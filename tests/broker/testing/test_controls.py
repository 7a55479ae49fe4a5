"""The controls through the client, HTTP and `qrt`, and who may use them."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from azure.servicebus import ServiceBusClient, ServiceBusMessage, ServiceBusReceiveMode

import queue_runtime as qr
from queue_runtime._testing.controls import Controls
from tests.support.cli import qrt, refusal
from tests.support.sdk_drivers import Boto3
from tests.support.server import ServerProcess, ServerThread

ROUTES = [
    ("POST", "reset"),
    ("POST", "advance?seconds=1"),
    ("POST", "inject?kind=error"),
    ("GET", "sent?queue=jobs"),
    ("GET", "names"),
    ("POST", "delete?name=jobs"),
]


def statuses(url):
    return {requests.request(verb, f"{url}/v1/testing/{path}").status_code for verb, path in ROUTES}


def bodies(messages):
    return [message.text for message in messages]


def test_a_normal_server_has_no_controls_and_sends_no_seeds():
    config = {"queues": {"jobs": {}}, "seeds": [{"queue": "jobs", "body": "seed"}]}
    with ServerThread(config=config) as normal, qr.sync.connect(normal.url) as client:
        client.queue("jobs").send("kept")
        assert statuses(normal.url) == {404}
        for command in (["reset"], ["log", "jobs", "--bodies"]):
            assert "qrt serve --testing" in refusal(*command, "--url", normal.url)
        assert bodies(client.queue("jobs").peek(10)) == ["kept"]


def test_a_normal_server_does_not_load_the_controls():
    code = (
        "import sys, queue_runtime_broker.cli.main, queue_runtime_broker.server.process;"
        "sys.exit('queue_runtime_broker.testing' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_serve_testing_has_the_controls_and_leaves_the_usual_database_alone(tmp_path):
    with ServerProcess(tmp_path, arguments=["--testing"]) as served:
        Controls(served.url).reset()
    assert "Testing" in served.output
    assert not (served.data_dir / "queues.db").exists()


@pytest.mark.parametrize(
    ("credentials", "status"), [("", 401), ("app:app-secret@", 403), ("tenant:tenant-secret@", 403)]
)
def test_the_controls_need_the_manage_right_on_the_whole_broker(server, credentials, status):
    assert statuses(f"http://{credentials}127.0.0.1:{server.port}") == {status}


def test_reset_clears_dead_letters_session_state_locks_and_duplicate_ids(server, client):
    orders = client.queue("orders")
    paid = qr.Message("paid", message_id="o1-paid", session_id="o1")
    orders.send_batch([paid, qr.Message("later", session_id="o2", delay=60)])
    session = orders.accept_session("o1")
    session.set_state("half done")
    session.dead_letter(session.receive()[0], "bad")

    server.reset()

    assert (orders.peek(), orders.dead_letters.peek(), server.sent("orders")) == ([], [], [])
    assert not orders.send(paid).duplicate
    assert orders.accept_session("o1").get_state() is None


def test_reset_forgets_idempotency_keys(server):
    for _ in range(2):
        server.reset()
        url = f"{server.url}/v1/queues/jobs/send"
        requests.post(url, "once", headers={"Idempotency-Key": "k" * 32}).raise_for_status()
        assert bodies(server.sent("jobs")) == ["once"]


def test_reset_leaves_an_open_service_bus_receiver_its_session(server):
    azure = ServiceBusClient.from_connection_string(server.connection_string, retry_total=0)
    with azure, azure.get_queue_receiver("orders", session_id="o1") as receiver:
        server.reset()
        azure.get_queue_sender("orders").send_messages(ServiceBusMessage("next", session_id="o1"))
        assert [str(m) for m in receiver.receive_messages(1, max_wait_time=20)] == ["next"]


def test_seeds_return_after_a_reset_and_do_not_count_as_sent(server, client):
    seeded = client.queue("seeded")
    seeded.complete(seeded.receive()[0])
    server.reset()
    assert [(m.text, m.properties) for m in seeded.peek(10)] == [("welcome", {"plan": "free"})]
    assert server.sent("seeded") == []


def test_advancing_ends_ttls_and_duplicate_windows(server, client):
    orders = client.queue("orders")
    message = qr.Message("x", message_id="same", session_id="s", ttl=60)
    orders.send(message)
    server.advance(60)
    assert orders.stats().dead_lettered == 1
    assert orders.send(message).duplicate
    server.advance(540)
    assert not orders.send(message).duplicate


def test_a_waiting_receive_gets_what_falls_due_shortly_after_an_advance(server, client):
    jobs = client.queue("jobs")
    jobs.send(qr.Message("soon", delay=900))
    server.advance(899.7)
    assert bodies(jobs.receive(wait=20)) == ["soon"]
    assert client.health().clock_warning is None


def test_sent_has_every_field_and_goes_past_one_page(server, client):
    jobs = client.queue("jobs")
    jobs.send(qr.Message(b"\xff", message_id="m", subject="s", properties={"n": b"\0"}, delay=60))
    jobs.send_batch([qr.Message(str(number)) for number in range(1000)])
    first, *rest = server.sent("jobs")
    assert (first.body, first.message_id, first.subject) == (b"\xff", "m", "s")
    assert first.properties == {"n": b"\0"}
    assert (first.scheduled_for - first.enqueued_at).total_seconds() == 60
    assert [message.json() for message in rest] == list(range(1000))


def test_a_fault_hits_only_its_queue_and_only_that_many_times(server):
    server.inject("throttle", "jobs", 2)
    queues = ["seeded", "jobs", "jobs", "jobs"]
    replies = [requests.post(f"{server.url}/v1/queues/{name}/send", "x") for name in queues]
    assert [reply.status_code == 429 for reply in replies] == [False, True, True, False]


def test_the_client_retries_a_lost_reply_without_sending_twice(server, client):
    server.inject("lose_reply", "jobs", 1)
    client.queue("jobs").send("once")
    assert bodies(server.sent("jobs")) == ["once"]


def test_a_fault_hits_a_transaction(server):
    server.inject("throttle", "jobs")
    once = qr.sync.connect(server.url, retry=qr.RetryPolicy(max_attempts=1))
    with once, pytest.raises(qr.Throttled), once.transaction() as tx:
        tx.send(once.queue("jobs"), qr.Message("x"))


def test_expire_locks_waits_for_a_delivery_if_no_lock_is_held(server, client):
    jobs = client.queue("jobs")
    server.inject("expire_locks", "jobs")
    jobs.send("x")
    with pytest.raises(qr.LockLost):
        jobs.complete(jobs.receive()[0])
    jobs.complete(jobs.receive()[0])


def test_disconnect_cuts_a_receiver_that_is_waiting(server):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(Boto3(server).receive)
        with pytest.raises(TimeoutError):
            waiting.result(0.1)
        server.inject("disconnect", "jobs")
        assert "closed" in str(waiting.exception())


def test_reorder_loses_nothing_for_a_receive_and_delete(server, client):
    client.queue("jobs").send_batch(["a", "b"])
    server.inject("reorder", "jobs")
    azure = ServiceBusClient.from_connection_string(server.connection_string)
    mode = ServiceBusReceiveMode.RECEIVE_AND_DELETE
    with azure, azure.get_queue_receiver("jobs", receive_mode=mode) as receiver:
        got = [str(receiver.receive_messages(1, max_wait_time=20)[0]) for _ in range(2)]
    assert got == ["b", "a"]
    assert client.queue("jobs").peek() == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["inject", "throtle"], "did you mean 'throttle'"),
        (["inject", "error", "--queue", "job"], "no queue or topic named 'job'"),
        (["inject", "reorder", "--queue", "orders"], "keeps its order"),
        (["inject", "error", "--seconds", "1"], "seconds is for latency"),
        (["advance", "soon"], "soon"),
    ],
)
def test_a_mistake_is_named(server, arguments, cause):
    assert cause in refusal(*arguments, "--url", server.url)


def test_the_commands_drive_each_control(server, monkeypatch):
    monkeypatch.setenv("QUEUE_RUNTIME_URL", server.url)
    qrt("send", "jobs", "hello", "--delay", "15m")
    qrt("advance", "15m")
    qrt("inject", "duplicate", "--queue", "jobs", "--times", "1")
    assert qrt("receive", "jobs").text + qrt("receive", "jobs").text == "hello\nhello\n"
    assert [message["body"] for message in qrt("sent", "jobs", "--json").json] == ["hello"]
    assert "body hello" in qrt("log", "jobs", "--bodies", "--since", "1h").text
    qrt("reset")
    assert qrt("sent", "jobs", "--json").json == []
