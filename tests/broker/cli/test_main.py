import subprocess
import sys
from importlib.metadata import version

import pytest

from queue_runtime import InvalidArgument
from queue_runtime_broker import quantities
from queue_runtime_broker.cli.support import connection, output, times
from queue_runtime_broker.frontends.common.access import Key
from tests.support.cli import qrt, refusal
from tests.support.postgres import free_port
from tests.support.server import ServerThread


def test_version():
    assert qrt("--version").text == f"qrt {version('queue-runtime')}\n"


def test_start_up_loads_no_heavy_library():
    code = "import sys, queue_runtime_broker.cli.main; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    heavy = {"sqlalchemy", "alembic", "asyncpg", "aiohttp", "boto3", "azure", "cryptography"}
    assert loaded & heavy == set()


def test_the_url_comes_from_the_option_then_the_environment_then_the_default(monkeypatch):
    assert connection.resolve_url(None) == "http://127.0.0.1:9672"
    monkeypatch.setenv("QUEUE_RUNTIME_URL", "sqlite:///from-environment.db")
    assert connection.resolve_url(None) == "sqlite:///from-environment.db"
    assert connection.resolve_url("memory://") == "memory://"


def test_an_empty_url_does_not_fall_back_to_another_broker(broker):
    name = broker.queue("kept")
    assert "--url is empty" in refusal("queue", "delete", name, "--yes", "--url", "")
    assert broker.bodies(name) == [b"kept"]


def test_the_local_server_is_reached_with_the_key_in_the_environment(monkeypatch):
    with ServerThread(keys=[Key("admin", "p@ss:w/rd#")]) as server:
        monkeypatch.setattr(connection, "LOCAL_SERVER", f"127.0.0.1:{server.port}")
        monkeypatch.setenv("QUEUE_RUNTIME_KEY", "admin:p@ss:w/rd#")
        qrt("queue", "create", "orders")
        monkeypatch.setenv("QUEUE_RUNTIME_KEY", "admin:wrong-secret")
        assert "wrong-secret" not in refusal("queue", "list")


def test_with_no_local_server_the_error_says_how_to_start_one(monkeypatch):
    monkeypatch.setattr(connection, "LOCAL_SERVER", f"127.0.0.1:{free_port()}")
    monkeypatch.setenv("QUEUE_RUNTIME_RETRY_MAX_ATTEMPTS", "1")
    assert "qrt serve" in refusal("queue", "list")


@pytest.mark.parametrize(("url", "cause"), [("orders.db", "scheme"), ("kafka://x", "kafka")])
def test_a_bad_url_is_one_line(url, cause):
    assert cause in refusal("queue", "list", "--url", url)


def test_a_usage_error_exits_with_2():
    assert "'soon' is not a duration" in qrt("send", "q", "x", "--ttl", "soon", status=2).errors


def test_a_defect_is_one_line_unless_a_traceback_is_asked_for(monkeypatch):
    monkeypatch.setattr(connection, "resolve_url", lambda url: 1 / 0)
    (line,) = qrt("queue", "list", status=1).errors.splitlines()
    assert "ZeroDivisionError" in line
    monkeypatch.setenv("QRT_TRACEBACK", "1")
    with pytest.raises(ZeroDivisionError):
        qrt("queue", "list")


def test_capabilities(broker):
    (found,) = qrt("capabilities", "--json").json
    assert found["features"]["session_state"] == "native"
    assert found["limits"]["max_message_bytes"] == 100 * 2**20
    rows = [line.split()[:2] for line in qrt("capabilities").text.splitlines()]
    assert ["session_state", "native"] in rows


def test_what_a_terminal_would_act_on_is_escaped():
    assert output.printable("é\x1b[2J\n\x9b\u202e[b]") == r"é\x1b[2J\n\x9b\u202e[b]"
    assert output.encoded_json("é\x1b\x9b\u2028") == '"é\\u001b\\u009b\\u2028"\n'.encode()


@pytest.mark.parametrize("text", ["250ms", "45s", "1h30m", "7d", "1m1s1ms"])
def test_durations_print_as_they_are_typed(text):
    assert quantities.format_duration(quantities.parse_duration(text)) == text


@pytest.mark.parametrize("text", ["", "-1", "nan", "1e9", "5 minutes", "1,5s", "m"])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(InvalidArgument, match="not a duration"):
        quantities.parse_duration(text)


def test_a_time_needs_its_zone():
    assert times.format_time(times.parse_time("2030-01-31T09:00+01:00")) == "2030-01-31T08:00:00Z"
    with pytest.raises(InvalidArgument, match="time zone"):
        times.parse_time("2030-01-31T09:00")
