"""A scrape is written a few queues at a time. `benchmarks/breadth.py` measures the stalls."""

import gzip
from urllib.request import Request, urlopen

import pytest

import queue_runtime as qr
from queue_runtime._model.clock import ManualClock
from queue_runtime_broker.core.settings import Settings
from tests.broker.server.test_metrics import scrape
from tests.support.server import ServerThread
from tests.support.sqs_frontend import eventually

NAMES = [f"q{number:03}" for number in range(230)]


async def create_all(engine):
    for name in NAMES:
        await engine.create_queue(name, Settings())


def test_a_scrape_of_many_queues_has_each_once_and_keeps_each_metric_together():
    with ServerThread() as server:
        server.run(create_all(server.context.engine))
        eventually(lambda: scrape(server)["queue_up", NAMES[-1]])
        with urlopen(f"{server.url}/metrics", timeout=60) as reply:
            lines = reply.read().decode().splitlines()
    assert len(set(lines)) == len(lines)
    start = lines.index("# TYPE queue_runtime_queue_up gauge") + 1
    expected = [f'queue_runtime_queue_up{{queue="{name}"}} 1.0' for name in NAMES]
    assert lines[start : start + len(NAMES)] == expected


@pytest.mark.parametrize(
    ("accepted", "compressed"),
    [("gzip", True), ("br, GZIP;q=0.5", True), ("gzip;q=0, br", False), ("identity", False)],
)
def test_a_scrape_is_compressed_for_a_client_that_accepts_it(accepted, compressed):
    with ServerThread() as server:
        server.run(server.context.engine.create_queue("jobs", Settings()))
        request = Request(f"{server.url}/metrics", headers={"Accept-Encoding": accepted})
        with urlopen(request, timeout=60) as reply:
            assert (reply.headers["Content-Encoding"] == "gzip") is compressed
            body = gzip.decompress(reply.read()) if compressed else reply.read()
    assert b'\nqueue_runtime_queue_up{queue="jobs"} 1.0\n' in body


def test_a_scrape_leaves_idle_queues_out_of_memory_until_a_deadline_passes(tmp_path):
    clock, database = ManualClock(), f"sqlite:///{tmp_path}/q.db"
    with (
        ServerThread(clock=clock, database=database) as first,
        qr.sync.connect(first.url) as client,
    ):
        for name, delay in (("idle", None), ("timed", 60)):
            client.create_queue(qr.QueueDefinition(name))
            client.queue(name).send(qr.Message("a", delay=delay))
    with ServerThread(clock=clock, database=database) as server:
        seen = scrape(server)
        assert seen["queue_messages", "active", "idle"] == 1
        assert seen["queue_messages", "scheduled", "timed"] == 1
        assert not list(server.context.engine.loaded_names())
        server.loop.call_soon_threadsafe(clock.advance, 60)
        assert scrape(server)["queue_messages", "active", "timed"] == 1
        assert not server.context.engine.is_loaded("idle")
