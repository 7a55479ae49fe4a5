"""`qrt work` and `qrt serve` while PostgreSQL is a standby that is promoted later."""

import re
import signal
from contextlib import ExitStack

import pytest

from tests.support.cli import qrt, start_qrt
from tests.support.postgres import PostgresServer
from tests.support.server import ServerThread

QUICK = "?retry_max_attempts=1&circuit_breaker=false"


@pytest.fixture(scope="module")
def cluster():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def database(cluster):
    url = cluster.create_database()
    qrt("queue", "create", "jobs", "--url", url)
    yield url
    promote(cluster)


@pytest.fixture
def start(tmp_path):
    (tmp_path / "handlers.py").write_text("def show(message): print(message.text, flush=True)")
    with ExitStack() as stack:

        def start(*arguments):
            process = stack.enter_context(start_qrt(*arguments, cwd=tmp_path, text=True))
            stack.callback(process.kill)
            return process

        yield start


def demote(cluster):
    cluster.stop()
    (cluster.data / "standby.signal").touch()
    cluster.start()


def promote(cluster):
    cluster.sql("SELECT pg_promote() WHERE pg_is_in_recovery()")


def read_until(stream, pattern):
    lines = []
    for line in stream:
        if found := re.search(pattern, line):
            return found
        lines.append(line)
    pytest.fail(f"the process ended after {lines}")


def work(url):
    return "work", "handlers:show", "--queue", "jobs", "--url", url + QUICK


@pytest.mark.parametrize("served", [False, True])
def test_a_running_worker_goes_on_after_the_promotion(cluster, database, start, served):
    with ExitStack() as stack:
        url = stack.enter_context(ServerThread(database=database)).url if served else database
        worker = start(*work(url), "--log-level", "debug")
        read_until(worker.stderr, "working on")
        demote(cluster)
        read_until(worker.stderr, "keeps trying.*is a standby")
        promote(cluster)
        qrt("send", "jobs", "after", "--url", database)
        assert worker.stdout.readline() == "after\n"


def test_a_worker_and_a_server_that_start_on_a_standby_wait_for_it(cluster, database, start):
    qrt("send", "jobs", "before", "--url", database)
    demote(cluster)
    worker, server = start(*work(database)), start("serve", "--port", 0, "--database", database)
    read_until(worker.stderr, "keeps trying.*is a standby")
    read_until(server.stderr, "Waiting for the database.*is a standby")
    promote(cluster)
    assert worker.stdout.readline() == "before\n"
    url = read_until(server.stdout, r"listening on (\S+)")[1]
    assert "jobs" in qrt("queue", "list", "--url", url).text


def test_sigterm_ends_the_wait_for_a_read_only_database_cleanly(cluster, database, start):
    name = database.rpartition("/")[2]
    cluster.sql(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    for process in (start(*work(database)), start("serve", "--port", 0, "--database", database)):
        read_until(process.stderr, "is read-only")
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0


def test_a_server_waits_for_a_database_that_is_still_starting(start):
    # Without hot_standby, a standby turns clients away as a server in crash recovery does.
    with PostgresServer(settings={"hot_standby": "off"}) as cluster:
        demote(cluster)
        server = start("serve", "--port", 0, "--database", cluster.url())
        read_until(server.stderr, "Waiting for the database.*accepts no connection yet")
        cluster.stop()
        (cluster.data / "standby.signal").unlink()
        cluster.start()
        read_until(server.stdout, "listening on")
