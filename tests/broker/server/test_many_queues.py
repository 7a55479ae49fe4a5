"""A scrape is written a few queues at a time. `benchmarks/breadth.py` measures the stalls."""

from urllib.request import urlopen

from queue_runtime_broker.core.settings import Settings
from tests.broker.server.test_metrics import scrape
from tests.support.server import ServerThread
from tests.support.sqs_frontend import eventually

NAMES = [f"q{number:03}" for number in range(130)]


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
