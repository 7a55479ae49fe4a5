"""Housekeeping, through the whole lives of clients, commands and servers on one database."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

import queue_runtime as qr
from queue_runtime._client.connect import open_client
from queue_runtime._model.clock import ManualClock
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.background import housekeeping
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.engine.persistence import shared_records
from queue_runtime_broker.store.opening import open_store
from queue_runtime_broker.store.sql.base import SqlStore
from tests.support.cli import qrt, refusal, start_qrt
from tests.support.server import ServerThread

HOUR, DAY = 3600, 86_400


class Database:
    def __init__(self, path):
        self.path, self.url, self.clock = path, f"sqlite:///{path}", ManualClock()

    def client(self):
        return qr.sync._connecting(open_client)(self.url, clock=self.clock)

    def server(self, **history):
        return ServerThread(database=self.url, clock=self.clock, config={"history": history})

    def sql(self, statement):
        with closing(sqlite3.connect(self.path)) as connection, connection:
            return connection.execute(statement).fetchall()

    def bodies(self):
        return self.sql("SELECT total(last - first + 1) FROM qrt_blobs")[0][0]

    def settle_one_in(self, *names):
        with self.client() as client:
            for name in names:
                client.create_queue(qr.QueueDefinition(name))
                queue = client.queue(name)
                queue.send("settled")
                queue.complete(*queue.receive())

    def visit(self, after=0):
        """A short-lived process that uses no queue."""
        self.clock.advance(after)
        with self.client() as client:
            client.list_queues()

    def create(self, name, **settings):
        """With settings that only a front end can give."""

        async def create():
            engine = Engine(await open_store(self.url, self.clock), clock=self.clock)
            await engine.create_queue(name, Settings(**settings))
            await engine.close()

        asyncio.run(create())

    def limits(self):
        (report,) = qrt("db", "prune", "--show", "--json", "--url", self.url).json
        return report["max_age"], report["max_bytes"]


@pytest.fixture
def database(tmp_path, monkeypatch):
    # On a loaded machine, a second may pass before a closing client has done anything.
    monkeypatch.setattr(housekeeping, "_CLOSING_SECONDS", 10)
    return Database(tmp_path / "queues.db")


def test_a_client_prunes_to_the_servers_limit_and_not_its_own(database):
    with database.server(max_age="7d"):
        database.settle_one_in("q")
    for days, bodies in ((2, 2), (2, 3), (6, 3)):
        database.clock.advance(days * DAY)
        with database.client() as client:
            client.queue("q").send("waits")
        assert database.bodies() == bodies


def test_a_client_follows_limits_stored_while_it_is_open(database):
    database.settle_one_in("q")
    with database.client() as client:
        client.list_queues()
        with database.server(max_age="7d"):
            pass
        database.clock.advance(2 * DAY)
    assert database.bodies() == 1


def test_a_server_stores_only_the_limits_that_it_was_given(database):
    for history in ({"max_age": "7d"}, {"max_bytes": "5MB"}, {}):
        with database.server(**history):
            pass
    assert database.limits() == (7 * DAY, 5_000_000)


def test_a_database_of_an_earlier_release_is_pruned_with_caution(database):
    database.settle_one_in("q")
    database.sql("DELETE FROM qrt_log WHERE stream < 100")
    database.visit(after=8 * DAY)
    assert database.bodies() == 1
    assert "stored no limits" in qrt("db", "prune", "--show", "--url", database.url).errors
    database.visit(after=24 * DAY)
    assert database.bodies() == 0


def test_short_lived_clients_prune_queues_that_they_do_not_use(database):
    database.settle_one_in("a", "b")
    database.visit(after=23 * HOUR)
    assert database.bodies() == 2
    database.visit(after=2 * HOUR)
    assert database.bodies() == 0
    qrt("verify", "--url", database.url)


def test_a_client_writes_nothing_when_no_housekeeping_is_due(database):
    database.settle_one_in("q")
    rows = database.sql("SELECT * FROM qrt_log")
    database.visit(after=60)
    assert database.sql("SELECT * FROM qrt_log") == rows


def test_a_client_out_of_time_leaves_the_other_queues_to_the_next(database, monkeypatch):
    database.settle_one_in("a", "b", "c")
    monkeypatch.setattr(housekeeping.Housekeeping, "_out_of_time", lambda self: True)
    database.clock.advance(2 * DAY)
    for left in (2, 1, 0):
        database.visit()
        assert database.bodies() == left


def test_the_record_of_housekeeping_does_not_grow_for_ever(database, monkeypatch):
    monkeypatch.setattr(shared_records, "_ROWS_KEPT", 2)
    database.settle_one_in("q")
    for _ in range(7):
        database.visit(after=HOUR)
    assert database.sql("SELECT count(*) FROM qrt_log WHERE stream = 11")[0][0] <= 4


def test_the_command_that_deletes_a_queue_erases_it_before_it_exits(database):
    with qr.sync.connect(database.url) as client:
        client.create_queue(qr.QueueDefinition("q"))
        for _ in range(3):
            client.queue("q").send_batch(["body"] * 1000)
    with start_qrt("queue", "delete", "q", "--yes", "--url", database.url) as command:
        assert command.communicate()[1] == b""
    assert (database.bodies(), database.sql("SELECT * FROM qrt_deleted")) == (0, [])


def test_the_next_client_finishes_an_interrupted_erasing(database, monkeypatch):
    async def never_begun(store, stream):
        pass

    database.settle_one_in("q")
    with monkeypatch.context() as patched, database.client() as client:
        patched.setattr(SqlStore, "erase", never_begun)
        client.delete_queue("q")
        client.close()
    assert database.bodies() == 1
    database.visit()
    assert database.bodies() == 0


def test_a_short_lived_client_deletes_an_idle_queue(database):
    database.create("q", auto_delete_ms=300_000)
    database.visit(after=200)
    assert database.sql("SELECT name FROM qrt_queues") == [("q",)]
    database.visit(after=200)
    assert database.sql("SELECT name FROM qrt_queues") == []


def test_a_client_forwards_what_it_sent_before_it_exits(database):
    database.create("next")
    database.create("q", forward_to="next")
    with database.client() as client:
        client.queue("q").send_batch(["body"] * 500)
    with database.client() as client:
        assert client.queue("next").stats().active == 500


def test_a_short_lived_client_resumes_forwarding(database):
    database.create("q", forward_to="next")
    with database.client() as client:
        client.queue("q").send("waits for its target")
    database.create("next")
    database.visit(after=60)
    with database.client() as client:
        assert client.queue("next").stats().active == 1


def test_db_prune_stores_limits(database):
    database.settle_one_in("q")
    assert database.limits() == (DAY, 2**30)
    qrt("db", "prune", "--max-age", "7d", "--max-bytes", "2GB", "--url", database.url)
    assert database.limits() == (7 * DAY, 2 * 10**9)


def test_db_prune_all_keeps_unsettled_messages_and_the_limits(tmp_path, postgres_url):
    for url in (f"sqlite:///{tmp_path}/q.db", postgres_url):
        qrt("queue", "create", "q", "--url", url)
        for body in ("settled", "waits"):
            qrt("send", "q", body, "--url", url)
        with qr.sync.connect(url) as client:
            client.queue("q").complete(*client.queue("q").receive())
        qrt("db", "prune", "--max-age", "2d", "--url", url)
        assert qrt("verify", "--json", "--url", url).json[0]["rows"] > 1
        (report,) = qrt("db", "prune", "--all", "--json", "--url", url).json
        assert report["max_age"] == 2 * DAY
        (checked,) = qrt("verify", "--json", "--url", url).json
        assert (checked["rows"], checked["bodies"]) == (0, 1)


@pytest.mark.parametrize(
    "arguments", [("--max-age", "0s"), ("--max-bytes", "0"), ("--show", "--all")]
)
def test_db_prune_refuses_bad_options(database, arguments):
    assert arguments[0] in refusal("db", "prune", *arguments, "--url", database.url)


def test_db_prune_does_not_create_a_database(database):
    assert "does not exist" in qrt("db", "prune", "--url", database.url, status=1).errors
    assert not database.path.exists()
