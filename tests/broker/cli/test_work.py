import json
import signal
import sys
from urllib.request import urlopen

import pytest

import queue_runtime as qr
from tests.support.cli import qrt, refusal, start_qrt
from tests.support.postgres import free_port

HANDLERS = """
import asyncio, os, time

def plain(message):
    time.sleep(0.01)
    os.write(1, f"{message.text} {message.delivery_count}\\n".encode())

async def quick(message):
    os.write(1, f"{message.text} {message.delivery_count}\\n".encode())

async def stuck(message):
    print("started", flush=True)
    await asyncio.Future()

def hung(message):
    print("started", flush=True)
    time.sleep(600)

async def opened():
    print("opened", flush=True)

def closed():
    print("closed", flush=True)

def exiting(message):
    print("exiting", flush=True)
    raise SystemExit(0)

def failing(message):
    raise ValueError(message.text)
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "handlers.py").write_text(HANDLERS)
    started = []

    def start(handler, queue, *more):
        arguments = ("work", f"handlers:{handler}", "--queue", queue, *more)
        started.append(start_qrt(*arguments, cwd=tmp_path, bufsize=0))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.parametrize(
    ("handler", "sessions", "count"),
    [("plain", False, 300), ("plain", True, 300), ("quick", False, 5000)],
)
def test_sigterm_loses_and_repeats_nothing(broker, start, handler, sessions, count):
    messages = [qr.Message(str(n), session_id=str(n % 7)) for n in range(count)]
    queue = broker.queue(*messages, sessions=sessions)
    process = start(handler, queue, "--concurrency", 4)
    lines = [process.stdout.readline() for _ in range(20)]
    process.send_signal(signal.SIGTERM)
    output, errors = process.communicate(timeout=60)
    assert process.returncode == 0, errors
    handled = [line.decode().strip() for line in lines + output.splitlines()]

    stats = broker.stats(queue)
    assert (stats.locked, stats.active) == (0, count - len(handled))
    assert stats.active > 0

    async def finish(client):
        async def handle(message):
            handled.append(f"{message.text} {message.delivery_count}")
            if len(handled) == count:
                worker.stop()

        worker = qr.Worker(client.queue(queue), handle)
        await worker.run()

    broker.run(finish)
    assert sorted(handled) == sorted(f"{n} 1" for n in range(count))


def test_a_second_interrupt_cancels_a_handler_that_will_not_end(broker, start):
    queue = broker.queue("a")
    process = start("stuck", queue)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert any(b"Ctrl-C again" in line for line in process.stderr)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert broker.stats(queue).active == 1


def test_a_second_sigterm_ends_a_process_whose_thread_hangs(broker, start):
    queue = broker.queue("a")
    process = start("hung", queue)
    process.stdout.readline()
    process.send_signal(signal.SIGTERM)
    assert any(b"second SIGTERM" in line for line in process.stderr)
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 0
    assert broker.stats(queue).active == 1


def test_several_queues_run_between_the_hooks_and_stop_together(broker, start):
    first, second = broker.queue("a"), broker.queue()
    hooks = ("--on-start", "handlers:opened", "--on-stop", "handlers:closed")
    process = start("quick", first, "--queue", f"{second}=handlers:exiting", *hooks)
    assert [process.stdout.readline() for _ in range(2)] == [b"opened\n", b"a 1\n"]
    broker.run(lambda client: client.queue(second).send("b"))
    assert process.communicate(timeout=60)[0] == b"exiting\nclosed\n"
    assert process.returncode == 1


def test_a_subscription_is_worked_on_like_a_queue(broker, start):
    async def publish(client):
        await client.create_topic(qr.TopicDefinition("worked"))
        await client.create_subscription("worked", qr.QueueDefinition("billing"))
        await client.topic("worked").send("a")

    broker.run(publish)
    process = start("quick", "worked/subscriptions/billing")
    assert process.stdout.readline() == b"a 1\n"
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 0
    stats = broker.stats("worked/subscriptions/billing")
    assert (stats.active, stats.locked) == (0, 0)


def test_json_logs_and_metrics(broker, start):
    queue, port = broker.queue("\x1b[2J", max_delivery_count=1), free_port()
    process = start("failing", queue, "--log-format", "json", "--metrics-port", port)
    events = (json.loads(line) for line in process.stderr)
    failure = next(event for event in events if event.get("event") == "handler_failed")
    assert (failure["queue"], failure["delivery_count"]) == (queue, 1)
    with urlopen(f"http://127.0.0.1:{port}/metrics", timeout=60) as reply:
        lines = reply.read().decode().splitlines()
    [failed] = [line for line in lines if line.startswith("queue_runtime_messages_failed_total")]
    assert failed.endswith(f'queue="{queue}"}} 1.0')


def test_text_logs_cannot_steer_a_terminal(broker, start):
    process = start("failing", broker.queue("\x1b[2J", max_delivery_count=1))
    line = next(line for line in process.stderr if b"ValueError: " in line)
    assert line == b"  ValueError: \\x1b[2J\n"


@pytest.mark.parametrize(
    ("handler", "cause"),
    [
        ("json", "module:handler"),
        ("absent_module:handle", "no module 'absent_module'"),
        ("absent_module.py:handle", "leave out the .py"),
        ("json:absent", "has no 'absent'"),
    ],
)
def test_a_handler_that_cannot_be_found(handler, cause, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert cause in refusal("work", handler, "--queue", "jobs")


def test_health(broker):
    queue = broker.queue("a")
    assert qrt("health", queue).text.splitlines()[-1].split() == [queue, "1", "0", "0", "ok"]
    [report] = qrt("health", queue, "absent", "--json", status=1).json
    assert (report["healthy"], report["circuit"]) == (False, "closed")
    assert report["queues"][1]["error"].startswith("QueueNotFound")


def test_health_of_a_server_that_is_not_there():
    url = f"http://127.0.0.1:{free_port()}?retry_max_attempts=1"
    [report] = qrt("health", "--url", url, "--json", status=1).json
    assert report["healthy"] is False
