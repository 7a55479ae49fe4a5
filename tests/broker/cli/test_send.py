import json
import os
import pty
import signal
import time

import pytest

from queue_runtime_broker.cli.support import progress
from tests.support.cli import qrt, refusal, start_qrt


@pytest.fixture
def saved(tmp_path):
    def save(*lines):
        path = tmp_path / "lines.jsonl"
        path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return path

    return save


def test_one_message_with_its_labels(broker):
    name = broker.queue()
    options = (
        "--id m --session s --correlation-id c --content-type text/plain --subject paid "
        "--reply-to r --ttl 1h --property a=1=2 --property b= --json"
    )
    (result,) = qrt("send", name, "naïve", *options.split()).json
    (message,) = broker.peek(name)
    assert result == {
        "message_id": "m",
        "sequence_number": message.sequence_number,
        "duplicate": False,
    }
    labels = ("text", "session_id", "correlation_id", "content_type", "subject", "reply_to", "ttl")
    expected = ["naïve", "s", "c", "text/plain", "paid", "r", 3600]
    assert [getattr(message, label) for label in labels] == expected
    assert message.properties == {"a": "1=2", "b": ""}


def test_a_body_from_a_file_or_standard_input_goes_as_it_is(broker, tmp_path):
    name, data = broker.queue(), b"\xef\xbb\xbf\xff\r\n\0\n"
    (tmp_path / "body").write_bytes(data)
    qrt("send", name, "--file", tmp_path / "body")
    qrt("send", name, stdin=data)
    qrt("send", name, "")
    assert broker.bodies(name) == [data, data, b""]


def test_scheduling_and_duplicates(broker):
    name = broker.queue(duplicate_window=600)
    qrt("send", name, "x", "--delay", "1h", "--id", "m")
    qrt("send", name, "x", "--at", "2099-01-01T00:00:00Z")
    assert "duplicate" in qrt("send", name, "x", "--id", "m").text
    assert [message.state for message in broker.peek(name)] == ["scheduled"] * 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "nothing to send"),
        ("x --lines -", "not both"),
        ("--lines - --id m", "not both"),
        ("x --id-field id", "goes with --lines"),
        ("x --property a", "NAME=VALUE"),
        ("--lines missing.jsonl", "missing.jsonl: No such file"),
        ("--lines .", "Is a directory"),
    ],
)
def test_a_muddled_command_sends_nothing(broker, arguments, cause):
    name = broker.queue()
    assert cause in refusal("send", name, *arguments.split())
    assert broker.bodies(name) == []


def test_fields_give_ids_and_sessions_and_lines_stay_as_written(broker, saved):
    name = broker.queue(sessions=True, duplicate_window=600)
    lines = [
        '{"id": 12345678901234567890, "order": {"customer": "é"}}',
        '{ "id":"b",  "order.customer": 1.50 }',
        '{"id": "b", "order": {"customer": "repeat"}}',
    ]
    options = ["--id-field", "id", "--session-field", "order.customer", "--json"]
    sent = qrt("send", name, "--lines", saved(*lines), *options)
    assert sent.json == [{"sent": 3, "duplicates": 1}]
    assert [(m.message_id, m.session_id, m.text) for m in broker.peek(name)] == [
        ("12345678901234567890", "é", lines[0]),
        ("b", "1.50", lines[1]),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"customer": "a"', "not JSON"),
        ('["a"]', "not a JSON object"),
        ('{"Customer": "a"}', "did you mean 'Customer'?"),
        ('{"customer": null}', "is null"),
        ('{"customer": ""}', 'is ""'),
        ('{"customer": {}}', "is an object"),
        (json.dumps({"customer": "x" * 129}), "limit is 128"),
        (json.dumps({"customer": "a", "padding": "x" * 5000}), "max_message_bytes"),
    ],
    ids=range(8),
)
def test_a_bad_line_stops_a_file_before_anything_is_sent(broker, saved, line, cause):
    name = broker.queue(sessions=True, max_message_bytes=4096)
    path = saved(*['{"customer": "a"}'] * 1100, "", line)
    error = refusal("send", name, "--lines", path, "--session-field", "customer")
    assert "line 1102" in error
    assert cause in error
    assert "Nothing was sent" in error
    assert broker.bodies(name) == []


def test_a_session_queue_asks_for_a_session(broker, saved):
    assert "--session-field" in refusal("send", broker.queue(sessions=True), "--lines", saved("x"))


def test_a_load_that_stops_says_where_to_go_on(broker, saved):
    name, path = broker.queue(max_messages=1200), saved("", *range(1500))
    error = refusal("send", name, "--lines", path)
    assert "Sent 1,000 messages, up to line 1001. Go on with --from-line 1002." in error
    first = qrt("receive", name).text
    qrt("send", name, "--lines", path, "--from-line", "1002")
    assert first + qrt("receive", name).text == path.read_text().lstrip()


def test_a_pipe_is_sent_up_to_its_bad_line(broker):
    name = broker.queue()
    process = start_qrt("send", name, "--lines", "-", "--id-field", "id")
    _, errors = process.communicate(b'{"id": 1}\n{"id": 2}\noops\n{"id": 4}\n')
    assert process.returncode == 1
    assert b"line 3: it is not JSON" in errors
    assert b"Sent 2 messages, up to line 2" in errors
    assert [message.message_id for message in broker.peek(name)] == ["1", "2"]


def test_a_slow_pipe_is_sent_as_it_comes_and_ctrl_c_says_how_far(broker):
    name = broker.queue()
    with start_qrt("send", name, "--lines", "-") as process:
        process.stdin.write(b"a\n")
        process.stdin.flush()
        while not broker.bodies(name):
            assert process.poll() is None
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert process.stderr.read().splitlines()[-1] == (
            b"Interrupted. Sent 1 message, up to line 1. Go on with --from-line 2."
        )


def test_progress_is_a_bar_on_a_terminal_and_lines_in_a_log(broker, saved, monkeypatch):
    command = ("send", broker.queue(), "--lines", saved("a", "b"))
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    assert qrt(*command).errors == "Sending: 2 of 2\n"
    screen, terminal = pty.openpty()
    process = start_qrt(*command, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    shown = b""
    while b"2/2" not in shown:
        shown += os.read(screen, 4096)
    assert process.communicate()[0].startswith(b"Sent 2 messages")
    os.close(screen)
    os.close(terminal)
