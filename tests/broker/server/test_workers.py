"""`qrt serve --workers N`, as real processes."""

import json
import os
import re
import signal
import socket
import sys
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
from azure.servicebus import ServiceBusClient, ServiceBusMessage

import queue_runtime as qr
from queue_runtime_broker.cli.main import main
from queue_runtime_broker.frontends.common.access import Key
from queue_runtime_broker.server.config import load_config
from queue_runtime_broker.server.workers.plan import roles_for
from tests.broker.server.test_metrics import scrape
from tests.support.cli import qrt
from tests.support.server import ServerProcess, ServerThread
from tests.support.servicebus_frontend import connection_string, receive
from tests.support.sqs_frontend import SqsQueue, eventually, sqs_client

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes in /proc")

WORKERS = 2
ADMIN, OLD, NEW = Key("admin", "admin-secret"), Key("old", "old-secret"), Key("new", "new-secret")
DECLARED = "[queues.declared]\n[sqs.queues.declared-on-sqs]\n"


def config_with(*keys):
    tables = [f'[keys.{key.name}]\nsecret = "{key.secret}"\nrights = ["manage"]\n' for key in keys]
    return f"workers = {WORKERS}\n{DECLARED}{''.join(tables)}"


def children(server):
    pid = server.process.pid
    return set(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def is_running(pid):
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        # Its sockets stay open until the last of its threads has ended.
        return state != "Z" or len(os.listdir(f"/proc/{pid}/task")) > 1
    except OSError:
        return False


def readiness(server):
    with urlopen(f"{server.url}/readyz", timeout=60) as reply:
        return json.load(reply)


def all_are_up(server):
    return all(v for k, v in scrape(server, ADMIN).items() if k[0] == "server_worker_up")


def kill_all_workers(server):
    killed = children(server)
    for pid in killed:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not any(map(is_running, killed)))


def accepts(server, key):
    try:
        return bool(scrape(server, key))
    except HTTPError as error:
        error.close()
        return False


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    database = f"sqlite:///{folder}/queues.db"
    if request.param == "postgresql":
        database = request.getfixturevalue("postgres_server").create_database()
    with ServerProcess(folder, database=database, config=config_with(ADMIN, OLD)) as started:
        started.database = database
        yield started
    assert "Traceback" not in started.output


def test_the_server_announces_itself_once(server):
    assert server.output.count("is listening on") == 1
    assert json.loads((server.data_dir / "server.json").read_text())["port"] == server.port
    workers = {"serving": WORKERS, "configured": WORKERS}
    assert readiness(server) == {"status": "ok", "workers": workers}


def test_what_one_connection_locks_another_settles_in_any_protocol(server):
    with qr.sync.connect(server.url_for(ADMIN)) as client:
        client.create_queue(qr.QueueDefinition("mixed"))
        client.queue("mixed").send("native")
        with ServiceBusClient.from_connection_string(connection_string(server, ADMIN)) as azure:
            azure.get_queue_sender("mixed").send_messages(ServiceBusMessage("azure"))
            with azure.get_queue_receiver("mixed") as receiver:
                (first,) = receive(receiver, 1)
                receiver.complete_message(first)
        (second,) = SqsQueue(sqs_client(server.url, ADMIN), "mixed").receive()
        SqsQueue(sqs_client(server.url, ADMIN), "mixed").delete(second)
        stats = client.queue("mixed").stats()
    assert (str(first), second["Body"], stats.active, stats.locked) == ("native", "azure", 0, 0)


def test_each_queue_has_one_owner_whoever_is_asked(server):
    names = {f"owned-{number}" for number in range(24)}
    with qr.sync.connect(server.url_for(ADMIN)) as client:
        for name in names:
            client.create_queue(qr.QueueDefinition(name))
    listings = [
        qrt("nodes", "--json", "--url", url).json
        for url in (server.url_for(ADMIN), server.database)
    ]
    from_server, from_database = (
        {node["name"].rpartition("/")[2]: names & set(node["queues"]) for node in listing}
        for listing in listings
    )
    assert from_server == from_database
    assert {node["state"] for listing in listings for node in listing} == {"up"}
    if server.database.startswith("sqlite"):
        assert from_server == {"1": set(), "2": set(), "engine": names}
    else:
        assert from_server["1"] and from_server["2"] == names - from_server["1"] != set()
    table = qrt("nodes", "--queues", "--url", server.url_for(ADMIN)).text
    assert re.search(r"(?m)^owned-0 +queue +\S+/\w+$", table)


def test_every_worker_takes_connections(server):
    with ExitStack() as stack:
        for _ in range(20):
            connection = stack.enter_context(closing(HTTPConnection(server.host, server.port)))
            connection.request("GET", "/healthz")
            connection.getresponse().read()
        seen = scrape(server, ADMIN)
    assert all(seen["server_worker_connections", str(n + 1)] for n in range(WORKERS))
    assert seen["server_connections",] > 20


def test_a_counter_covers_all_workers_and_outlives_them(server):
    queue = SqsQueue.create(sqs_client(server.url, ADMIN))
    senders = [SqsQueue(sqs_client(server.url, ADMIN), queue.url) for _ in range(4)]
    for sender in senders:
        sender.send()
    sent, cpu = ("server_messages_sent_total", queue.name, "sqs"), ("process_cpu_seconds_total",)
    before = scrape(server, ADMIN)
    kill_all_workers(server)
    after = scrape(server, ADMIN)
    assert before[sent] == after[sent] == 4
    assert after[cpu] >= before[cpu]
    assert after["server_worker_restarts_total", "1"] >= before["server_worker_restarts_total", "1"]
    queue.client = sqs_client(server.url, ADMIN)
    queue.delete_queue()
    assert sent not in scrape(server, ADMIN)


def test_a_replacement_has_the_last_good_keys_and_declares_nothing(server):
    eventually(lambda: all_are_up(server))
    with qr.sync.connect(server.url_for(ADMIN)) as client:
        client.delete_queue("declared")
    for text, failed in ((config_with(ADMIN, NEW), 0), ("not TOML", 1)):
        (server.folder / "qrt.toml").write_text(text)
        server.process.send_signal(signal.SIGHUP)
        logged = "Keeping the old keys" if failed else "Reloaded the keys: added new; removed old"
        eventually(lambda logged=logged: logged in server.output)
    kill_all_workers(server)
    assert (accepts(server, NEW), accepts(server, OLD)) == (True, False)
    assert server.output.count("added new") == 1
    assert "was ended by signal 9" in server.output
    eventually(lambda: all_are_up(server))
    with qr.sync.connect(server.url_for(NEW)) as client:
        names = {queue.name for queue in client.list_queues()}
    assert ("declared" in names, "declared-on-sqs" in names) == (False, True)


def test_stopping_answers_a_long_poll_and_leaves_no_process(tmp_path):
    with ServerProcess(tmp_path, config=config_with()) as server:
        pids, poll = children(server), HTTPConnection(server.host, server.port, timeout=60)
        with closing(poll):
            body = json.dumps({"QueueUrl": "declared", "WaitTimeSeconds": 20})
            poll.request("POST", "/", body, {"X-Amz-Target": "AmazonSQS.ReceiveMessage"})
            eventually(lambda: scrape(server)["server_connections",] > 1)
            assert server.stop() == 0
            assert poll.getresponse().status == 200
    assert not any(map(is_running, pids))
    assert not (server.data_dir / "server.json").exists()
    assert "ERROR" not in server.output


def test_even_a_frozen_worker_ends_with_a_killed_supervisor(tmp_path):
    with ServerProcess(tmp_path, config=config_with()) as server:
        pids = children(server)
        os.kill(max(pids), signal.SIGSTOP)
        assert eventually(lambda: readiness(server)["workers"]["serving"] == WORKERS - 1)
        server.kill()
        eventually(lambda: not any(map(is_running, pids)))
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((server.host, server.port))


def test_the_workers_of_an_advertised_server_share_queues_with_other_nodes(tmp_path, postgres_url):
    node = {"advertise": "127.0.0.1", "tls": {"require": True}}
    config = f'advertise = "127.0.0.1"\ntls.require = true\n{config_with()}'
    with (
        ServerProcess(tmp_path, database=postgres_url, config=config),
        ServerThread(database=postgres_url, config=node) as other,
    ):
        engine = other.context.engine
        eventually(lambda: sum(engine.reaches(each.name) for each in engine.nodes()) == WORKERS + 1)


def test_a_worker_that_stays_silent_is_replaced(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from queue_runtime_broker.server.workers import supervisor\n"
        "supervisor._PING_SECONDS = 0.1\n"
    )
    with ServerProcess(tmp_path, config=config_with(), env={"PYTHONPATH": str(tmp_path)}) as server:
        os.kill(frozen := max(children(server)), signal.SIGSTOP)
        eventually(lambda: not is_running(frozen))
        eventually(lambda: readiness(server)["workers"]["serving"] == WORKERS)
    assert "which has not answered" in server.output


def test_an_error_at_start_is_reported_once(tmp_path):
    (tmp_path / "junk.db").write_text("not a database" * 100)
    server = ServerProcess(tmp_path, database="sqlite:///junk.db", arguments=["--workers", "3"])
    with pytest.raises(RuntimeError):
        server.start()
    (line,) = server.output.splitlines()
    assert (server.process.returncode, line.startswith("error: "), "junk.db" in line) == (1, 1, 1)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--workers", "2", "--testing"], "test controls"),
        (["--workers", "2", "--database", "memory://"], "cannot share memory://"),
        (["--workers", "2", "--advertise", "host"], "remove advertise"),
        (["--workers", "2", "--advertise", "host:65534", "--database", "postgresql://"], "65535"),
        (["--workers", "0"], "workers"),
        (["--workers", "65"], "workers"),
    ],
)
def test_what_cannot_work_is_refused(arguments, reason, capsys):
    assert main(["serve", "--port", "0", *arguments]) == 1
    assert reason in capsys.readouterr().err


def test_limits_are_divided_and_the_cache_goes_where_the_queues_are():
    given = {"workers": 4, "connections": {"max_open": 10}, "cache": {"max_bytes": 400}}
    shares = {
        database: [
            (role.owns_queues, role.settings.connections.max_open, role.settings.cache.max_bytes)
            for role in roles_for(load_config(None, {}, database=database, **given))
        ]
        for database in ("postgresql://db", "sqlite:///q.db")
    }
    assert shares["postgresql://db"] == [(True, 3, 100)] * 4
    assert shares["sqlite:///q.db"] == [(True, 10, 400)] + [(False, 3, 0)] * 4
