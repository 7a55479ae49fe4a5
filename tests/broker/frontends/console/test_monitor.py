import re
import signal
import urllib.request

import pytest

import queue_runtime as qr
from queue_runtime._model.clock import ManualClock
from queue_runtime_broker.embedded import EmbeddedProvider
from queue_runtime_broker.engine.engine import Engine, EngineOptions
from queue_runtime_broker.frontends.console import charts, monitor
from queue_runtime_broker.frontends.console.monitor import Monitor, Sample
from queue_runtime_broker.store.opening import open_store
from tests.support.cli import qrt, start_qrt
from tests.support.native import until


@pytest.fixture
async def engine():
    clock = ManualClock()
    options = EngineOptions(idle_seconds=0, poll_seconds=0.01)
    started = Engine(await open_store("memory://", clock), options, clock)
    started.clock = clock
    await started.start()
    await EmbeddedProvider(started).create_queue(qr.QueueDefinition("q"))
    yield started
    await started.close()


async def send(engine, count):
    await EmbeddedProvider(engine).send("q", [qr.Message("", message_id="m")] * count, None)


async def look(watcher, engine):
    return (await watcher.look({"q": (await engine.find_queue("q")).stream}, 60))["q"]


async def test_samples_give_depth_rate_and_age_and_opening_a_page_causes_no_dip(engine):
    watcher = Monitor(engine)
    for turn in range(4):
        await send(engine, 10)
        if turn == 3:
            track = await look(watcher, engine)
        await watcher.sample()
        engine.clock.advance(2)
    seen = [(sample.depth, sample.sent, sample.age) for sample in track.samples]
    assert seen == [(10, 0, 0), (20, 5, 2), (30, 5, 4), (40, 5, 6)]


async def test_watching_an_idle_queue_does_not_bring_it_back_into_memory(engine, monkeypatch):
    monkeypatch.setattr("queue_runtime_broker.engine.background.eviction._QUIET_SECONDS", 0)
    watcher = Monitor(engine)
    await send(engine, 3)
    await look(watcher, engine)
    await until(lambda: not engine.is_loaded("q"))
    await watcher.sample()
    assert (await look(watcher, engine)).summary.active == 3
    assert not engine.is_loaded("q")
    await send(engine, 1)
    assert (await look(watcher, engine)).summary.active == 4


async def test_a_watched_queue_displaces_one_that_nobody_looks_at(engine, monkeypatch):
    monkeypatch.setattr(monitor, "MAX_TRACKS", 2)
    watcher = Monitor(engine)
    await engine.delete_queue("q")
    for name in "abcq":
        await EmbeddedProvider(engine).create_queue(qr.QueueDefinition(name))
        await EmbeddedProvider(engine).stats(name)
    await watcher.sample()
    await look(watcher, engine)
    await watcher.sample()
    assert (len(watcher._tracks), "q" in watcher._tracks) == (2, True)


def test_charts_add_queues_up_and_scale_to_a_round_number():
    one = [Sample(0, 10, 1, 0, 0, 5), Sample(30_000, 20, 1, 0, 0, 35)]
    depth, _, age = charts.charts_of(charts.combined([one, [Sample(30_000, 10, 1, 0, 0, 2)]]))
    assert (depth.ticks, depth.lines[0].points) == (["40", "20", "0"], "500,75.0 1000,25.0")
    assert age.lines[0].latest == "35 s"


def test_the_demo_serves_traffic_and_leaves_a_configured_database_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("QUEUE_RUNTIME_DATABASE", f"sqlite:///{tmp_path}/real.db")
    with start_qrt("demo", "--port", "0", cwd=tmp_path) as demo:
        try:
            url = re.search(r"http://\S+", demo.stdout.readline().decode())[0]
            events = qrt("history", "payments", "pay-poison", "--url", url, "--json").json
            assert events[-1]["type"] == "dead_lettered"
            assert qrt("receive", "emails", "-n", "1", "--wait", "60", "--url", url).output
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
                assert b"thumbnails" in page.read()
            demo.send_signal(signal.SIGINT)
            assert demo.wait(60) == 0
        finally:
            demo.kill()
    assert list(tmp_path.iterdir()) == []
