from dataclasses import asdict, replace

import msgspec
import pytest

import queue_runtime as qr
from queue_runtime_broker.engine.engine import Engine
from tests.support.cli import qrt, refusal
from tests.support.native import ADMIN, KEYS, SENDER
from tests.support.server import ServerThread


def test_create_takes_every_setting(broker):
    name = broker.name()
    options = (
        "--sessions --lock-duration 1m30s --max-delivery-count none --ttl 7d "
        "--no-dead-letter-on-expiry --duplicate-window 600 --max-message-bytes 256KiB "
        "--max-messages 50 --max-bytes 1GB"
    )
    printed = qrt("queue", "create", name, *options.split(), "--json").json
    expected = qr.QueueDefinition(
        name,
        sessions=True,
        lock_duration=90,
        max_delivery_count=None,
        ttl=7 * 86400,
        dead_letter_on_expiry=False,
        duplicate_window=600,
        max_message_bytes=256 * 1024,
        max_messages=50,
        max_bytes=10**9,
    )
    assert broker.definition(name) == expected
    assert printed == [asdict(expected)]


def test_create_can_be_repeated_but_not_changed(broker):
    name = broker.name()
    qrt("queue", "create", name)
    qrt("queue", "create", name)
    assert name in refusal("queue", "create", name, "--ttl", "1h")
    assert broker.definition(name) == qr.QueueDefinition(name)


def test_bad_settings_are_named(broker):
    assert "not a queue name" in refusal("queue", "create", "two words")
    assert "lock_duration" in refusal("queue", "create", "q", "--lock-duration", "0")
    assert "setting to change" in refusal("queue", "update", broker.queue())


@pytest.mark.parametrize("command", ["queue create", "queue show", "queue delete --yes", "peek"])
@pytest.mark.parametrize("url", ["http://a:hush@localhost", "Endpoint=sb://x;SharedAccessKey=hush"])
def test_a_url_in_place_of_a_name_keeps_its_secret(broker, command, url):
    complaint = refusal(*command.split(), url)
    assert "in place of a queue's name" in complaint and "hush" not in complaint


def test_update_changes_only_what_is_given(broker):
    name = broker.queue(sessions=True, ttl=60, lock_duration=5, dead_letter_on_expiry=False)
    before = broker.definition(name)
    qrt("queue", "update", name, "--ttl", "none", "--max-delivery-count", "3")
    assert broker.definition(name) == replace(before, ttl=None, max_delivery_count=3)


@pytest.mark.parametrize("through", ["server", "database"])
def test_update_keeps_a_change_made_meanwhile(broker, monkeypatch, tmp_path, through):
    url = broker.url if through == "server" else f"sqlite:///{tmp_path}/q.db"
    name, update_queue = f"{broker.name()}/part", Engine.update_queue
    qrt("queue", "create", name, "--url", url)

    async def overtaken(engine, queue, *arguments):
        await update_queue(engine, queue, lambda old: msgspec.structs.replace(old, max_messages=7))
        return await update_queue(engine, queue, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "update_queue", overtaken)
        qrt("queue", "update", name, "--ttl", "1h", "--url", url)
    (shown,) = qrt("queue", "show", name, "--json", "--url", url).json
    assert (shown["ttl"], shown["max_messages"]) == (3600, 7)


def test_update_takes_the_manage_right():
    with ServerThread(keys=KEYS) as server:
        admin, sender = (("--url", server.url_for(key)) for key in (ADMIN, SENDER))
        qrt("queue", "create", "q", *admin)
        qrt("queue", "update", "q", "--ttl", "1h", *admin)
        assert "lacks the manage right" in refusal("queue", "update", "q", "--ttl", "2h", *sender)
        assert qrt("queue", "show", "q", "--json", *admin).json[0]["ttl"] == 3600


def test_list_and_show(broker):
    name = broker.queue("a", "b", "c", ttl=5400)
    broker.dead_letter(name, 1)
    (shown,) = qrt("queue", "show", name, "--json").json
    assert shown == {**asdict(broker.definition(name)), "stats": asdict(broker.stats(name))}
    assert shown in qrt("queue", "list", "--json").json
    rows = [line.split() for line in qrt("queue", "list").text.splitlines()]
    assert [name, "no", "2", "0", "0", "0", "1"] in rows
    fields = dict(line.split() for line in qrt("queue", "show", name).text.splitlines())
    assert fields.items() >= {"ttl": "1h30m", "max_message_bytes": "1MiB", "active": "2"}.items()


@pytest.mark.parametrize("command", ["queue purge", "queue delete", "dlq purge"])
@pytest.mark.parametrize("answer", [b"", b"\n", b"no\n", b"yellow\n"])
def test_nothing_is_destroyed_without_a_yes(broker, command, answer):
    name = broker.queue("dead", "alive")
    broker.dead_letter(name, 1)
    assert "nothing was changed" in qrt(*command.split(), name, stdin=answer, status=1).errors
    stats = broker.stats(name)
    assert (stats.active, stats.dead_lettered) == (1, 1)


@pytest.mark.parametrize("command", ["queue purge", "queue delete", "dlq purge"])
def test_a_fifo_queue_is_destroyed_only_by_its_whole_name(broker, command):
    name = broker.name()
    qrt("queue", "create", f"{name}.fifo")
    for agreement in ([], ["--yes"]):
        assert f"'{name}.fifo'" in refusal(*command.split(), name, *agreement, stdin=b"y\n")
    qrt(*command.split(), f"{name}.fifo", "--yes")


def test_purge_and_delete(broker):
    name = broker.queue("dead", "a", "b")
    broker.dead_letter(name, 1)
    purged = qrt("queue", "purge", name, "--json", stdin=b"y\n")
    assert f"Remove 2 messages from {name}" in purged.errors
    assert purged.json == [{"purged": 2}]
    assert broker.stats(name).dead_lettered == 1
    qrt("queue", "delete", name, "--yes")
    assert name in refusal("queue", "show", name)


def test_peek_pages_through_and_takes_nothing(broker):
    messages = [qr.Message(str(n), session_id=f"s{n % 2}") for n in range(600)]
    name = broker.queue(*messages, sessions=True)

    def bodies(*options):
        return [int(found["body"]) for found in qrt("peek", name, "--json", *options).json]

    assert bodies() == list(range(10))
    assert bodies("--all") == list(range(600))
    assert bodies("--session", "s1", "--count", "200") == list(range(1, 400, 2))
    assert bodies("--from", broker.peek(name)[598].sequence_number) == [598, 599]
    assert len(qrt("peek", name, "--all").text.splitlines()) == 601
    assert broker.stats(name).active == 600


def test_tables_show_other_peoples_text_harmlessly(broker):
    name = broker.queue(qr.Message(b"\x1b[2J[red]a\nb\xff", message_id="\x1b]0;title\x07"))
    _, row = qrt("peek", name).text.splitlines()
    assert r"\x1b]0;title\x07" in row
    assert row.endswith(r"\x1b[2J[red]a\nb\xff")


def test_dead_letters_are_listed_redriven_and_purged(broker):
    name = broker.queue(*(qr.Message(body, message_id=body) for body in "abcd"))
    broker.dead_letter(name, 4, "Unparsable", "no total")
    listed = qrt("dlq", "list", name, "--json").json
    assert [(m["body"], m["dead_letter_reason"]) for m in listed] == [
        (body, "Unparsable") for body in "abcd"
    ]
    assert "Unparsable  no total" in qrt("dlq", "list", name).text
    assert qrt("dlq", "redrive", name, "b", "--json").json == [{"redriven": 1}]
    assert "not every id" in refusal("dlq", "redrive", name, "c", "unknown")
    assert qrt("dlq", "purge", name, "--yes", "--json").json == [{"purged": 2}]
    assert broker.bodies(name) == [b"b", b"c"]
    broker.dead_letter(name, 2)
    assert "Moved 2 dead letters" in qrt("dlq", "redrive", name).text
