"""This release beside a running server of the first one, and then the upgrade to level 2."""

import gzip
import os
import subprocess
import sys

import pytest
import sqlalchemy

import queue_runtime as qr
from queue_runtime_broker.core.decisions.idempotency import Fence
from tests.support.cli import qrt
from tests.support.commits import RELEASE, NoSuchCommit, extract
from tests.support.documents import ROOT
from tests.support.server import ServerProcess, ServerThread
from tests.support.services import missing


@pytest.fixture(scope="module")
def released_environment(tmp_path_factory):
    try:
        return extract(RELEASE, tmp_path_factory.mktemp("released"))
    except NoSuchCommit as error:
        missing(str(error))


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/queues.db"
    return request.getfixturevalue("postgres_url")


def take(queue):
    messages = queue.receive(9, wait=60)
    queue.complete_batch(messages)
    return [message.text for message in messages]


def fill(client):
    client.create_queue(qr.QueueDefinition("jobs", duplicate_window=600))
    client.create_queue(qr.QueueDefinition("orders", sessions=True))
    jobs = client.queue("jobs")
    jobs.send_batch(["dead", qr.Message("old", message_id="once")])
    jobs.dead_letter(jobs.receive()[0], "Bad")
    client.queue("orders").send(qr.Message("kept", session_id="s"))
    with client.queue("orders").accept_session("s") as session:
        session.set_state(b"old state")


def test_a_released_database_is_shared_and_then_upgraded(
    url, released_environment, tmp_path, caplog
):
    application = sqlalchemy.create_engine(
        url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sqlalchemy.NullPool
    )
    with (
        ServerProcess(tmp_path, database=url, env=released_environment) as server,
        qr.sync.connect(server.url, retry=False) as old,
        qr.sync.connect(url) as new,
    ):
        fill(old)
        assert old.health().healthy

        # Each release reads what the other writes.
        assert new.queue("jobs").send(qr.Message("again", message_id="once")).duplicate
        assert take(new.queue("jobs")) == ["old"]
        assert new.queue("jobs").dead_letters.redrive() == 1
        assert take(old.queue("jobs")) == ["dead"]
        new.create_queue(qr.QueueDefinition("mail", ttl=3600))
        new.queue("mail").send("new")
        assert old.list_queues() == new.list_queues()
        assert take(old.queue("mail")) == ["new"]
        # The calls that save round trips need nothing new of a server.
        new.create_queue(qr.QueueDefinition("quick"))
        with qr.sync.connect(server.url) as client:
            (quick := client.queue("quick")).send_batch(["a", "b", "c", "d"])
            quick.complete(quick.receive(complete=quick.receive())[0], wait=False)
            for message in quick.stream(prefetch=5, wait=0):
                quick.complete(message, wait=False)
        assert new.queue("quick").peek() == []
        new.delete_queue("quick")
        # The old server drops an abandon's reason, and reads a message that has one.
        new.create_queue(qr.QueueDefinition("failing", max_delivery_count=2))
        new.queue("failing").send(qr.Message("poison", message_id="p"))
        for failing, why in ((new.queue("failing"), "kept"), (old.queue("failing"), "dropped")):
            failing.abandon(failing.receive()[0], reason=why)
        assert old.queue("failing").history("p")[-1].type == "dead_lettered"
        assert old.queue("failing").dead_letters.peek()[0].text == "poison"
        assert new.queue("failing").dead_letters.peek()[0].dead_letter_description.endswith("kept")
        new.delete_queue("failing")

        # The old server cannot hand a replay's messages to the client, so it sends them itself.
        crypto = qr.CryptoConfig(qr.InMemoryKeyProvider({"k": bytes(32)}, "k"))
        with qr.sync.connect(server.url, crypto=crypto) as encrypting:
            (mail := encrypting.queue("mail")).send("secret")
            assert take(mail) == ["secret"]
            assert mail.replay(mail.log().events[0].time) == 2
            assert take(mail) == ["new", "secret"]
        assert "too old to let a replay" in caplog.text
        with application.connect() as connection:
            versions = connection.exec_driver_sql("SELECT * FROM qrt_version, qrt_format").all()
            assert versions == [("0001", 1)]
            with pytest.raises(qr.Unsupported, match="qrt db upgrade"):
                qr.outbox.send(connection, "jobs", "too early")

        assert not new.capabilities.supports("topics")

        upgraded = qrt("db", "upgrade", "--json", "--url", url).json
        assert upgraded == [{"before": "0001", "after": "0002"}]
        with pytest.raises(qr.StorageError, match="upgrade queue-runtime"):
            old.queue("jobs").send("from a node that was left behind")
        with application.begin() as connection:
            qr.outbox.send(connection, "jobs", "through the outbox")
        assert take(new.queue("jobs")) == ["through the outbox"]
        new.create_topic(qr.TopicDefinition("events"))
        new.delete_topic("events")
        with new.queue("orders").accept_session("s") as session:
            assert session.get_state() == b"old state"
            assert [message.text for message in session.receive()] == ["kept"]
    assert "Checked 3 queues: no faults" in qrt("verify", "--url", url).text


def test_a_server_says_what_needs_the_upgrade_and_its_clients_need_no_restart(tmp_path):
    released = ROOT / "tests/fixtures/v1/broker.sqlite.gz"
    (tmp_path / "old.db").write_bytes(gzip.decompress(released.read_bytes()))
    url = f"sqlite:///{tmp_path}/old.db"
    with ServerThread(database=url) as server, qr.sync.connect(server.url) as client:
        notes = client.capabilities.notes
        assert set(notes) == {"erase", "halt_sessions", "topics", "transactions", "worker_send"}
        assert "qrt db upgrade" in notes["topics"]
        qrt("db", "upgrade", "--url", url)
        client.create_topic(qr.TopicDefinition("fresh"))
        with client.transaction() as transaction:
            transaction.send(client.topic("fresh"), qr.Message("a"))
        with qr.sync.connect(server.url) as later:
            assert later.capabilities.notes == {}


def test_a_released_client_leaves_halt_sessions_as_it_is(released_environment):
    program = """if True:
        import sys, queue_runtime as qr
        with qr.sync.connect(sys.argv[1]) as client:
            client.update_queue(qr.QueueDefinition("orders", sessions=True, ttl=60))
    """
    with ServerThread() as server, qr.sync.connect(server.url) as client:
        client.create_queue(qr.QueueDefinition("orders", sessions=True, halt_sessions=True))
        environment = os.environ | released_environment
        subprocess.run([sys.executable, "-c", program, server.url], env=environment, check=True)
        wanted = qr.QueueDefinition("orders", sessions=True, ttl=60, halt_sessions=True)
        assert client.get_queue("orders") == wanted
        client.update_queue(plain := qr.QueueDefinition("orders", sessions=True))
        assert client.get_queue("orders") == plain


def test_a_released_server_works_beside_nodes_that_share_the_queues(
    postgres_url, released_environment, tmp_path
):
    config = {"advertise": "127.0.0.1"}
    with (
        ServerProcess(tmp_path, database=postgres_url, env=released_environment) as server,
        ServerThread(database=postgres_url, config=config) as owner,
        ServerThread(database=postgres_url, config=config) as other,
        qr.sync.connect(server.url, retry=False) as old,
        qr.sync.connect(other.url, retry=False) as new,
    ):
        engine, owner_name = other.context.engine, owner.context.engine.node.name
        name = next(f"q{n}" for n in range(100) if engine.owner(f"q{n}") == owner_name)
        old.create_queue(qr.QueueDefinition(name))
        old.queue(name).send("from the old server")
        assert take(new.queue(name)) == ["from the old server"]
        new.queue(name).send("through two nodes")
        # These leave a fence in the log, and an outcome of a kind that the release never wrote.
        other.run(engine.queue(name).run(Fence([bytes(16)])))
        new.update_queue(qr.QueueDefinition(name, lock_duration=7))
        assert take(old.queue(name)) == ["through two nodes"]
        assert old.get_queue(name).lock_duration == 7
        assert engine.store.format_level == 1
        assert name not in list(engine.loaded_names())
