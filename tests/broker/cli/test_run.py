import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.cli import QRT, start_qrt

PROGRAM = """
import json, os, signal, sys
import queue_runtime as qr

signal.signal(signal.SIGTERM, lambda *_: sys.exit(len(client.queue("jobs").peek()) + 40))
client = qr.sync.connect()
print(json.dumps([dict(os.environ), sys.argv[1:]]), flush=True)
sys.stdin.read()
"""
CONFIG = """
host = "0.0.0.0"
database = "sqlite:///production.db"
seeds = [{ queue = "jobs", body = "seed" }]
[queues.jobs]
[keys.reader]
secret = "only-reads"
rights = ["listen"]
"""


def run(*arguments, **options):
    return subprocess.run([*QRT, "run", *arguments], capture_output=True, text=True, **options)


def test_the_command_gets_a_broker_and_signals_and_nothing_is_left(tmp_path):
    (tmp_path / "qrt.toml").write_text(CONFIG)
    command = [sys.executable, "-c", PROGRAM, "--config", "its own"]
    with start_qrt("run", "--config", "qrt.toml", "--", *command, cwd=tmp_path) as process:
        environment, arguments = json.loads(process.stdout.readline())
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 41
    assert arguments == ["--config", "its own"]
    assert environment["SERVICEBUS_CONNECTION_STRING"].startswith("Endpoint=sb://127.0.0.1:")
    assert not Path(environment["NODE_EXTRA_CA_CERTS"]).parents[1].exists()
    assert os.listdir(tmp_path) == ["qrt.toml"]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(environment["AWS_ENDPOINT_URL"]).port))


def test_a_missing_command_has_the_status_that_a_shell_gives():
    done = run("--", "./no-such-program")
    assert (done.returncode, done.stdout) == (127, "")
    assert "cannot run ./no-such-program" in done.stderr


def test_the_command_does_not_run_if_the_broker_cannot_start(tmp_path):
    (tmp_path / "qrt.toml").write_text('seeds = [{ queue = "typo", body = "x" }]')
    done = run("--config", "qrt.toml", "--", "echo", "ran", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert "no queue or topic named 'typo'" in done.stderr
