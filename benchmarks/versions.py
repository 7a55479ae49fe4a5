"""Runs one workload on this checkout and on an earlier commit, in turns.

Each version has a process of its own, and sets up a database of its own, at its own format level.
For a server, pass the environment from `environment_of` to `ServerProcess`, and compare the two
with `harness.rates`. For an embedded broker, use `Runner` and `compare`.
"""

import asyncio
import json
import os
import pkgutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from benchmarks.harness import Step, rate, run_async
from tests.support.commits import NoSuchCommit, extract
from tests.support.documents import ROOT


@contextmanager
def environment_of(commit: str) -> Iterator[dict[str, str]]:
    """The environment variables with which a Python process runs that commit."""
    with tempfile.TemporaryDirectory(prefix="qrt-commit-") as folder:
        try:
            environment = extract(commit, Path(folder))
        except NoSuchCommit as error:
            raise SystemExit(f"this benchmark needs {error}") from None
        yield environment


class Sample(NamedTuple):
    rate: float
    cpu_microseconds: float
    """Of the runner's process, for each message."""


class Runner:
    """A process that holds a workload open, and runs it when asked.

    `workload` names an async context manager as "module:function". It is called with `arguments`
    and yields a `Step`. Its module must import nothing that the version lacks. An empty
    `environment` means this checkout.
    """

    def __init__(self, environment: dict[str, str], workload: str, *arguments: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, workload, *arguments],
            cwd=ROOT,
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def sample(self, tasks: int, seconds: float) -> Sample:
        assert self._process.stdin and self._process.stdout
        print(json.dumps([tasks, seconds]), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise RuntimeError("the workload failed; its error is above")
        return Sample(*json.loads(line))


def compare(runners: Sequence[Runner], tasks: int, seconds: float, turns: int = 5) -> list[Sample]:
    """The median figures of each runner. They take turns, so that a noisy moment hits all alike."""
    for runner in runners:
        runner.sample(tasks, seconds / turns)
    samples = [[runner.sample(tasks, seconds / turns) for runner in runners] for _ in range(turns)]
    return [
        Sample(*map(statistics.median, zip(*of_one_runner, strict=True)))
        for of_one_runner in zip(*samples, strict=True)
    ]


async def _serve(
    workload: Callable[..., AbstractAsyncContextManager[Step]], arguments: Sequence[str]
) -> None:
    async with workload(*arguments) as step:
        while line := await asyncio.to_thread(sys.stdin.readline):
            tasks, seconds = json.loads(line)
            started, cpu_before = time.perf_counter(), time.process_time()
            per_second = await rate(step, tasks, seconds)
            busy = (time.process_time() - cpu_before) / (time.perf_counter() - started)
            print(json.dumps([per_second, 1e6 * busy / per_second]), flush=True)


if __name__ == "__main__":
    run_async(_serve(pkgutil.resolve_name(sys.argv[1]), sys.argv[2:]))
