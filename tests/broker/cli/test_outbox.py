import sqlite3
from contextlib import closing

import pytest

import queue_runtime as qr
from queue_runtime_broker.frontends.common.access import Key, Right
from tests.broker.server.test_metrics import scrape
from tests.support.cli import qrt
from tests.support.server import ServerThread


@pytest.fixture
def url(tmp_path):
    """Its outbox has two refused messages for a deleted queue, and one that waits for room."""
    url = f"sqlite:///{tmp_path}/app.db"
    with qr.sync.connect(url) as client:
        client.create_queue(qr.QueueDefinition("gone"))
        client.create_queue(qr.QueueDefinition("full", max_messages=1))
        client.queue("full").send("fills it")
    with closing(sqlite3.connect(tmp_path / "app.db")) as connection, connection:
        qr.outbox.send(connection, "gone", qr.Message("first", message_id="a\x1b[2J"))
        qr.outbox.send(connection, "gone", "second")
        connection.execute("UPDATE qrt_outbox SET queue = 'deleted'")
        qr.outbox.send(connection, "full", "waits")
    with qr.sync.connect(url) as client:
        while not qrt("outbox", "refused", "--json", "--url", url).json:
            client.list_queues()
    return url


def counts(entries):
    return [(each["queue"], each["waiting"], each["refused"]) for each in entries]


def test_waiting_and_refused_messages_are_shown(url):
    shown = qrt("outbox", "show", "--json", "--url", url).json
    assert counts(shown) == [("deleted", 0, 2), ("full", 1, 0)]
    assert shown[1]["oldest_waiting_age"] > 0
    listed = qrt("outbox", "refused", "--url", url).text
    assert "a\\x1b[2J" in listed
    assert "queue" in listed.splitlines()[1]


def test_one_refused_message_is_deleted_and_the_other_retried(url):
    first, _ = qrt("outbox", "refused", "--json", "--url", url).json
    assert "no refused message" in qrt("outbox", "retry", 999, "--url", url, status=1).errors
    assert "--all" in qrt("outbox", "delete", "--yes", "--url", url, status=1).errors
    qrt("outbox", "delete", first["id"], "--url", url, status=1)
    qrt("outbox", "delete", first["id"], "--yes", "--url", url)
    with qr.sync.connect(url) as client:
        client.create_queue(qr.QueueDefinition("deleted"))
        assert qrt("outbox", "retry", "--all", "--json", "--url", url).json == [{"retried": 1}]
        assert [m.text for m in client.queue("deleted").receive(9, wait=60)] == ["second"]


def test_health_and_metrics_count_the_queues_that_a_key_covers(url):
    wide = Key("wide", "w" * 32, frozenset(Right))
    narrow = Key("narrow", "n" * 32, frozenset(Right), ("full",))
    with ServerThread(database=url, keys=[wide, narrow]) as server:
        (all_of_it,) = qrt("health", "--json", "--url", server.url_for(wide)).json
        printed = qrt("health", "--url", server.url_for(narrow)).text
        seen, narrowly = scrape(server, wide), scrape(server, narrow)
    assert counts(all_of_it["outbox"]) == [("deleted", 0, 2), ("full", 1, 0)]
    assert "OLDEST WAITING" in printed
    assert "deleted" not in printed
    assert seen["queue_outbox_messages", "deleted", "refused"] == 2
    assert seen["queue_outbox_messages", "gone", "waiting"] == 0
    assert narrowly["queue_outbox_oldest_age_seconds", "full", "waiting"] > 0
    assert not [labels for labels in narrowly if "deleted" in labels]
