"""`prometheus_client` chooses its multiprocess mode on import, so these run in other processes."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.sqs_frontend import eventually

APPLICATION = """
import os, pathlib, time
from prometheus_client import CollectorRegistry, generate_latest, multiprocess
import queue_runtime as qr

client = qr.sync.connect()
client.create_queue(qr.QueueDefinition("hits"))
hits = client.queue("hits")

def app(environ, start_response):
    start_response("200 OK", [])
    if environ["PATH_INFO"] == "/metrics":
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)
        # A program that was written before the files held our numbers may still do this.
        qr.telemetry.register_metrics(registry)
        return [generate_latest(registry)]
    # No worker goes on until all three have a request.
    pathlib.Path(f"{os.getpid()}.busy").touch()
    while len(list(pathlib.Path().glob("*.busy"))) < 3:
        time.sleep(0.02)
    hits.send("hit")
    return [str(os.getpid()).encode()]
"""

HOOKS = """
from prometheus_client import multiprocess

def child_exit(server, worker):
    multiprocess.mark_process_dead(worker.pid)
"""

EVERY_KIND_OF_CALL = """
import contextlib
from prometheus_client import CollectorRegistry, generate_latest, multiprocess
import queue_runtime as qr

qr.sync.connect("memory://").close()
with qr.sync.connect("memory://") as client:
    client.create_queue(qr.QueueDefinition("jobs"))
    jobs = client.queue("jobs")
    jobs.send_batch(["a", "b", "c"])
    done, dead = jobs.receive(2)
    jobs.complete(done)
    jobs.dead_letter(dead, "Bad")
    with contextlib.suppress(qr.LockLost):
        jobs.complete(done)
    jobs.stats()
    client.create_queue(qr.QueueDefinition("orders", sessions=True))
    client.queue("orders").send(qr.Message("x", session_id="s"))
    client.queue("orders").accept_session("s").close()
    held = client.queue("orders").accept_session("s")
    print(generate_latest().decode(), "=====")
    with contextlib.suppress(ValueError):
        print(generate_latest(multiprocess.MultiProcessCollector(None)).decode())
"""


def samples(text):
    found = [
        (
            (sample.name.removeprefix("queue_runtime_"), *sorted(sample.labels.values())),
            sample.value,
        )
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name.startswith("queue_runtime_")
    ]
    assert len(dict(found)) == len(found), "Prometheus refuses a series that is given twice"
    return dict(found)


def run_with(folder):
    environment = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(folder)}
    command = [sys.executable, "-c", EVERY_KIND_OF_CALL]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return *map(samples, done.stdout.split(" =====")), done.stderr


def test_the_files_hold_what_the_process_itself_reports(tmp_path):
    own, from_files, _ = run_with(tmp_path)
    assert own["messages_sent_total", "broker", "jobs"] == 3
    assert own["active_sessions", "broker", "orders"] == own["connections", "broker"] == 1
    assert from_files == pytest.approx(own)


def test_a_folder_that_cannot_be_written_fails_no_call(tmp_path):
    own, _, errors = run_with(tmp_path / "missing")
    assert own["messages_sent_total", "broker", "jobs"] == 3
    assert errors.count("cannot write metrics to PROMETHEUS_MULTIPROC_DIR") == 1


def test_the_workers_of_gunicorn_add_up_and_outlive_one_that_is_killed(queue_server, tmp_path):
    (tmp_path / "shop.py").write_text(APPLICATION)
    (tmp_path / "gunicorn.conf.py").write_text(HOOKS)
    (tmp_path / "metrics").mkdir()
    environment = {
        "QUEUE_RUNTIME_URL": queue_server.url,
        "PROMETHEUS_MULTIPROC_DIR": str(tmp_path / "metrics"),
        "HOME": str(tmp_path),
    }
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [sys.executable, "-m", "gunicorn", "--preload", "-w", "3", "-t", "120"]
        gunicorn = subprocess.Popen(
            [*command, "-b", f"fd://{listener.fileno()}", "shop:app"],
            cwd=tmp_path,
            env=os.environ | environment,
            pass_fds=[listener.fileno()],
        )

    def get(path):
        with urlopen(address + path, timeout=120) as reply:
            return reply.read().decode()

    try:
        with ThreadPoolExecutor(3) as threads:
            workers = set(threads.map(get, ["/"] * 30))
        assert len(workers) == 3
        before = samples(get("/metrics"))
        os.kill(int(workers.pop()), signal.SIGKILL)
        eventually(lambda: len(list(tmp_path.glob("metrics/gauge_livesum_*"))) == 3)
        after = samples(get("/metrics"))
    finally:
        gunicorn.terminate()
        gunicorn.wait(60)
    for seen in (before, after):
        assert seen["messages_sent_total", "broker", "hits"] == 30
        assert seen["operation_duration_seconds_count", "broker", "hits", "send"] == 30
        assert seen["message_size_bytes_sum", "broker", "hits"] == 90
    # The process that preloaded the application has a client too.
    assert (before["connections", "broker"], after["connections", "broker"]) == (4, 3)
