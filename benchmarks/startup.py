"""From starting a process to its first answered SDK call, beside moto's server and MiniStack.

MiniStack pins another botocore, so it is installed in a temporary environment. The servers run in a
network namespace, because the peers can open more ports than the one that they are given.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from botocore.exceptions import ConnectionError as Unreachable

from benchmarks.harness import BODY, Result, main
from tests.support.moto import bare_client
from tests.support.offline import offline
from tests.support.postgres import free_port

MINISTACK = "ministack==1.5.33"
STARTS = 7

_PEER_VARIABLE = "MINISTACK_PROGRAM"
_PROGRAMS = Path(sys.executable).parent

Command = Callable[[int], list[str]]


def _ours(*options: str) -> Command:
    return lambda port: [str(_PROGRAMS / "qrt"), "serve", "--port", str(port), *options]


def _moto(port: int) -> list[str]:
    return [str(_PROGRAMS / "moto_server"), "--host", "127.0.0.1", "--port", str(port)]


def _ministack(port: int) -> list[str]:
    return ["env", "BIND_HOST=127.0.0.1", f"GATEWAY_PORT={port}", os.environ[_PEER_VARIABLE]]


@contextmanager
def _started(command: Command) -> Iterator[tuple[Any, float, float]]:
    """Yields a client, the milliseconds until it had created a queue, and resident megabytes."""
    port = free_port()
    sqs = bare_client(f"http://127.0.0.1:{port}")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        with subprocess.Popen(command(port), cwd=folder, **quiet) as server:
            try:
                while not _creates_queue(sqs):
                    assert server.poll() is None, f"{command(port)} ended"
                    time.sleep(0.01)
                elapsed = time.perf_counter() - start
                time.sleep(0.5)
                yield sqs, elapsed * 1000, _resident_megabytes(server.pid)
            finally:
                server.kill()


def _creates_queue(sqs: Any) -> bool:
    try:
        sqs.create_queue(QueueName="first")
    except Unreachable:
        return False
    return True


def _resident_megabytes(pid: int) -> float:
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def _reset_milliseconds() -> float:
    """With ten queues of ten messages each."""
    times = []
    with _started(_ours("--testing")) as (sqs, _, _):
        urls = [sqs.create_queue(QueueName=f"q{n}")["QueueUrl"] for n in range(10)]
        entries = [{"Id": str(n), "MessageBody": BODY} for n in range(10)]
        for _ in range(21):
            for url in urls:
                sqs.send_message_batch(QueueUrl=url, Entries=entries)
            start = time.perf_counter()
            urlopen(f"{sqs.meta.endpoint_url}/v1/testing/reset", b"").close()
            times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def run(seconds: float) -> Iterator[Result]:
    commands = {
        "--testing": _ours("--testing"),
        "on a new SQLite file": _ours(),
        "moto": _moto,
        "MiniStack": _ministack,
    }
    samples: dict[str, list[list[float]]] = {name: [] for name in commands}
    for _ in range(STARTS + 1):
        for name, command in commands.items():
            with _started(command) as (_, *figures):
                samples[name].append(figures)
    # The first start of each compiles its modules.
    medians = {
        name: [statistics.median(column) for column in zip(*rows[1:], strict=True)]
        for name, rows in samples.items()
    }
    for ours in ("--testing", "on a new SQLite file"):
        for peer in ("moto", "MiniStack"):
            (our_time, our_memory), (their_time, their_memory) = medians[ours], medians[peer]
            target = 1 if ours == "--testing" else None
            yield Result(f"first call, {ours}", our_time, their_time, peer, "ms", at_most=target)
            yield Result(f"idle memory, {ours}", our_memory, their_memory, peer, "MB")
    yield Result(
        "reset of 10 queues with 100 messages", _reset_milliseconds(), unit="ms", at_most=20
    )


def _install_peer_and_run_offline() -> int:
    run_checked = partial(subprocess.run, check=True)
    with tempfile.TemporaryDirectory() as folder:
        run_checked([sys.executable, "-m", "venv", folder])
        run_checked(
            [f"{folder}/bin/pip", "--disable-pip-version-check", "install", "-q", MINISTACK]
        )
        command = offline(sys.executable, "-m", __spec__.name, *sys.argv[1:])
        environment = os.environ | {_PEER_VARIABLE: f"{folder}/bin/ministack"}
        return subprocess.run(command, env=environment, check=False).returncode


if __name__ == "__main__":
    if _PEER_VARIABLE not in os.environ:
        sys.exit(_install_peer_and_run_offline())
    main(run)
