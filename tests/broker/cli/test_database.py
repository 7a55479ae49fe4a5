import asyncio
import sqlite3
from contextlib import closing

import pytest

from queue_runtime import Message
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.operations.decoding import send_command
from queue_runtime_broker.store.opening import open_store
from tests.support.cli import qrt, refusal
from tests.support.postgres import free_port


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fill(url, *names):
    for name in names:
        qrt("queue", "create", name, "--url", url)
        qrt("send", name, "hello", "--url", url)


def execute(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(statement)


def test_a_sound_database_passes(postgres_url):
    for url in ("sqlite:///queues.db", postgres_url):
        fill(url, "orders")
        (report,) = qrt("verify", "--url", url, "--json").json
        assert (report["queue"], report["bodies"], report["faults"]) == ("orders", 1, [])


def test_an_empty_database_fails_and_stays_empty(postgres_url, tmp_path):
    (tmp_path / "backup.db").touch()
    for url in ("sqlite:///backup.db", postgres_url):
        assert "no queue-runtime tables" in qrt("verify", "--url", url, status=1).errors
        assert "Set up the schema" in qrt("db", "upgrade", "--url", url).text
        assert "no faults" in qrt("verify", "--url", url).text


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE qrt_log SET checksum = zeroblob(16) WHERE position = 2 AND stream = {}",
        "DELETE FROM qrt_blobs WHERE stream = {}",
    ],
    ids=["log", "body"],
)
def test_a_fault_is_named_with_its_queue_and_exits_with_1(damage):
    fill("sqlite:///queues.db", "damaged", "sound")
    execute("queues.db", damage.format("(SELECT stream FROM qrt_queues WHERE name = 'damaged')"))
    outcome = qrt("verify", "--url", "sqlite:///queues.db", status=1)
    damaged, sound = outcome.text.splitlines()
    assert damaged.startswith("damaged: ")
    assert not damaged.startswith("damaged: ok")
    assert sound.startswith("sound: ok")
    assert "faults in 1 of 2 queues" in outcome.errors


@pytest.fixture
def with_topic():
    """A database whose topic holds a scheduled message, and whose subscription holds another."""

    async def publish():
        engine = Engine(await open_store("sqlite:///queues.db"))
        await engine.topics.create("topic:events", Settings())
        await engine.topics.subscribe("topic:events", "billing", Settings())
        messages = [Message("now"), Message("later", delay=600)]
        await engine.queue("topic:events").run(send_command(messages, None, engine.now()))
        await engine.close()

    asyncio.run(publish())
    return "sqlite:///queues.db"


def test_a_backup_holds_topics_and_subscriptions_and_they_are_verified(with_topic):
    qrt("db", "backup", "copy.db", "--url", with_topic)
    reports = qrt("verify", "--url", "sqlite:///copy.db", "--json").json
    assert [(each["kind"], each["queue"], each["bodies"]) for each in reports] == [
        ("subscription", "events/subscriptions/billing", 1),
        ("topic", "events", 1),
    ]
    assert "1 topic and 1 subscription: no faults" in qrt("verify", "--url", with_topic).text


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (
            "DELETE FROM qrt_queues WHERE name LIKE '%billing'",
            "topic events: the queue of subscription 'billing' is missing",
        ),
        (
            "DELETE FROM qrt_queues WHERE name = 'topic:events'",
            "events/subscriptions/billing: its topic 'events' is missing",
        ),
        ("DELETE FROM qrt_blobs", "topic events: the body of message 2 is damaged or missing"),
        (
            "DELETE FROM qrt_log WHERE position > 1 AND stream = "
            "(SELECT stream FROM qrt_queues WHERE name = 'topic:events')",
            "topic events: no subscription delivers to its queue 'events/subscriptions/billing'",
        ),
    ],
    ids=["queue", "topic", "scheduled", "subscription"],
)
def test_a_fault_of_a_topic_is_found(with_topic, damage, fault):
    execute("queues.db", damage)
    assert fault in qrt("verify", "--url", with_topic, status=1).text.splitlines()


def test_a_mistyped_path_neither_passes_nor_is_created(tmp_path):
    assert "does not exist" in qrt("verify", "--url", "sqlite:///typo.db", status=1).errors
    assert list(tmp_path.iterdir()) == []


def test_a_role_that_may_only_read_can_verify_but_not_serve(postgres_server, postgres_url):
    fill(postgres_url, "orders")
    grant = "CREATE ROLE auditor LOGIN; GRANT SELECT ON ALL TABLES IN SCHEMA public TO auditor"
    postgres_server.sql(grant, postgres_url)
    url = postgres_url.replace("postgres@", "auditor@")
    assert "no faults" in qrt("verify", "--url", url).text
    assert "read-only for this role" in refusal("serve", "--port", 0, "--database", url)


def test_a_servers_url_is_no_database(broker):
    assert "opens the database itself" in refusal("verify", "--url", broker.url)


def test_with_no_url_the_database_is_the_one_that_serve_would_use(broker, tmp_path, monkeypatch):
    def opened(*options):
        return qrt("db", "upgrade", *options).errors.removeprefix("Database: ").strip()

    assert opened() == str(tmp_path / "qrt-data/queues.db")
    (tmp_path / "qrt.toml").write_text('database = "sqlite:///configured.db"')
    assert opened("--config", "qrt.toml") == str(tmp_path / "configured.db")
    monkeypatch.setenv("QUEUE_RUNTIME_URL", "sqlite:///embedded.db?prefix=test-")
    assert opened() == str(tmp_path / "embedded.db")
    assert opened("--data-dir", "other") == str(tmp_path / "other/queues.db")


def test_upgrade_sets_up_then_leaves_alone_and_refuses_a_newer_schema():
    command = ("db", "upgrade", "--url", "sqlite:///queues.db", "--json")
    (first,) = qrt(*command).json
    assert first["before"] is None
    assert qrt(*command).json == [{"before": first["after"], "after": first["after"]}]
    execute("queues.db", "UPDATE qrt_version SET version_num = 'future'")
    assert "newer" in qrt(*command, status=1).errors


@pytest.mark.parametrize("command", ["verify", "db upgrade", "queue list"])
def test_a_file_that_is_not_ours_is_left_alone(tmp_path, command):
    notes = tmp_path / "notes.txt"
    notes.write_text("not a database\n" * 100)
    errors = qrt(*command.split(), "--url", "sqlite:///notes.txt", status=1).errors
    assert "notes.txt" in errors.splitlines()[-1]
    assert "unexpected" not in errors
    assert notes.read_text() == "not a database\n" * 100


@pytest.mark.parametrize("command", ["verify", "db upgrade", "queue list"])
def test_an_unreachable_database_is_named_without_its_password(command, monkeypatch):
    monkeypatch.setenv("QUEUE_RUNTIME_RETRY_MAX_ATTEMPTS", "1")
    address = f"127.0.0.1:{free_port()}"
    errors = qrt(
        *command.split(), "--url", f"postgresql://app:hunter2@{address}/q", status=1
    ).errors
    assert address in errors.splitlines()[-1]
    assert "hunter2" not in errors
    assert "unexpected" not in errors
