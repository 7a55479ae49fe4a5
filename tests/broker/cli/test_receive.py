import base64
import os
import pty
import signal
import time
from uuid import UUID

import pytest

import queue_runtime as qr
from queue_runtime_broker.frontends.common.access import Key
from tests.support.cli import qrt, refusal, start_qrt
from tests.support.moto import sqs_url
from tests.support.server import ServerThread


def test_bodies_come_out_exactly_and_the_queue_is_emptied(broker):
    bodies = [b"\x1b[1m\xff", b"", *(b"%d" % n for n in range(1500))]
    name = broker.queue(*bodies)
    assert qrt("receive", name).output == b"".join(body + b"\n" for body in bodies)
    assert broker.bodies(name) == []
    assert qrt("receive", name).output == b""


def test_count_touches_no_message_beyond_it(broker):
    name = broker.queue(*map(str, range(200)))
    assert qrt("receive", name, "--count", "150").text.split() == list(map(str, range(150)))
    assert {(m.state, m.delivery_count) for m in broker.peek(name)} == {("active", 0)}
    assert len(broker.peek(name)) == 50


def test_json_has_the_apis_fields_and_no_receipt(broker):
    name = broker.queue(
        qr.Message("two\nlines", message_id="m", properties={"n": 1, "u": UUID(int=1)}), b"\xff"
    )
    text, binary = qrt("receive", name, "--json").json
    assert (text["body"], text["message_id"], text["delivery_count"]) == ("two\nlines", "m", 1)
    assert text["properties"] == {"n": 1, "u": {"type": "uuid", "value": str(UUID(int=1))}}
    assert base64.b64decode(binary["body_base64"]) == b"\xff"
    assert "body" not in binary
    assert "receipt" not in text
    assert [name for name in text if name.startswith("_")] == []


@pytest.mark.parametrize(("sessions", "each"), [(3, 400), (300, 1), (40, 7)])
def test_sessions_come_out_whole_and_in_order_across_runs(broker, sessions, each):
    messages = [
        qr.Message(f"{s} {n}", session_id=str(s)) for n in range(each) for s in range(sessions)
    ]
    name = broker.queue(*messages, sessions=True)
    lines = qrt("receive", name, "--count", "133").text.splitlines()
    assert len(lines) == 133
    lines += qrt("receive", name).text.splitlines()
    by_session = sorted(lines, key=lambda line: int(line.split()[0]))
    assert by_session == [f"{s} {n}" for s in range(sessions) for n in range(each)]
    assert broker.stats(name).sessions == 0


def test_one_session_or_the_dead_letters_can_be_taken(broker):
    ordered = broker.queue(*(qr.Message(s, session_id=s) for s in "aba"), sessions=True)
    assert qrt("receive", ordered, "--session", "b").text == "b\n"
    assert broker.bodies(ordered) == [b"a", b"a"]
    plain = broker.queue("dead", "alive")
    broker.dead_letter(plain, 1)
    assert qrt("receive", plain, "--dead-letters").text == "dead\n"
    assert broker.bodies(plain) == [b"alive"]


@pytest.mark.parametrize("sessions", [False, True])
def test_a_closed_pipe_costs_no_message_and_no_delivery(broker, sessions):
    name = broker.queue(qr.Message("kept", session_id="s"), sessions=sessions, max_delivery_count=1)
    reader, writer = os.pipe()
    os.close(reader)
    process = start_qrt("receive", name, stdout=writer)
    os.close(writer)
    assert process.communicate()[1] == b""
    assert process.returncode == 1
    assert [(m.text, m.state) for m in broker.peek(name)] == [("kept", "active")]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's /dev/full")
def test_a_full_disk_is_named_and_costs_no_message(broker):
    name = broker.queue("kept")
    with open("/dev/full", "wb") as full:
        process = start_qrt("receive", name, stdout=full)
    assert process.communicate()[1] == b"error: No space left on device\n"
    assert broker.stats(name).active == 1


def test_locks_are_kept_while_a_slow_reader_holds_things_up(broker):
    body = b"x" * 500_000
    name = broker.queue(body, lock_duration=3)
    with start_qrt("receive", name) as process:
        first = process.stdout.read(1)
        time.sleep(3.5)
        assert first + process.stdout.read() == body + b"\n"
        assert process.wait() == 0
    assert broker.bodies(name) == []


def test_follow_on_a_terminal_escapes_bodies_and_ends_on_ctrl_c(broker):
    name = broker.queue()
    screen, terminal = pty.openpty()
    with start_qrt("receive", name, "--follow", stdout=terminal) as process, open(screen) as shown:
        os.close(terminal)
        for body, expected in [("one", "one\n"), ("\x1b[2J", "\\x1b[2J\n")]:
            qrt("send", name, body)
            assert shown.readline() == expected
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert process.stderr.read() == b""
    assert broker.bodies(name) == []


def test_a_person_is_asked_before_a_long_queue_scrolls_away(broker):
    name = broker.queue(*["x"] * 101)
    screen, terminal = pty.openpty()
    os.write(screen, b"n\n")
    process = start_qrt("receive", name, stdin=terminal, stdout=terminal)
    assert b"Print 101 messages" in process.communicate()[1]
    os.close(screen)
    os.close(terminal)
    assert broker.stats(name).active == 101


def test_keys_with_one_right_each_can_load_and_drain_a_session_queue():
    sender, listener = Key("sender", "s", ["send"]), Key("listener", "l", ["listen"])
    config = {"queues": {"orders": {"sessions": True}}}
    with ServerThread(keys=[sender, listener], config=config) as server:
        options = ["--lines", "-", "--session", "s", "--url", server.url_for(sender)]
        qrt("send", "orders", *options, stdin=b"a\nb\n")
        assert "listen" in refusal("receive", "orders", "--url", server.url_for(sender))
        assert qrt("receive", "orders", "--url", server.url_for(listener)).text == "a\nb\n"


def test_sessions_that_give_one_message_at_a_time_come_out_whole(broker, monkeypatch):
    monkeypatch.setenv("QUEUE_RUNTIME_URL", sqs_url(broker.url))
    name, lines = broker.name(), [f'{{"s": {s}, "n": {n}}}' for s in range(3) for n in range(4)]
    qrt("queue", "create", name, "--sessions")
    qrt("send", name, "--lines", "-", "--session-field", "s", stdin="\n".join(lines).encode())
    received = qrt("receive", name, "--count", "12").text.splitlines()
    assert sorted(received, key=lambda line: line.partition(",")[0]) == lines
    assert "state=" in refusal("peek", name)


@pytest.mark.parametrize("byte", [b"\0", b"\x7f"])
def test_json_gives_a_large_body_of_control_characters_in_base64(broker, byte):
    (found,) = qrt("receive", broker.queue(byte * 100_000), "--json").json
    assert base64.b64decode(found["body_base64"]) == byte * 100_000
