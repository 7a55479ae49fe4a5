"""What the benchmarks share: a result, a way to drive loops, and a way to print."""

import argparse
import asyncio
import itertools
import multiprocessing
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import queue_runtime as qr

T = TypeVar("T")

BODIES = [os.urandom(512).hex() for _ in range(1024)]
"""Each is 1 KiB that compression does not make trivial."""
BODY = BODIES[0]
next_body = itertools.cycle(BODIES).__next__
"""PostgreSQL compresses the bodies of a commit together, so equal ones would flatter us there."""

Step = Callable[[], Awaitable[int]]
"""One turn of a task's loop. Returns how many messages it finished."""

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@dataclass(frozen=True)
class Result:
    """`ours / peer` is to be at least `at_least` or at most `at_most`; with neither it is only
    reported. With no peer, the bound is on `ours` itself."""

    case: str
    ours: float
    peer: float | None = None
    peer_name: str = ""
    unit: str = "msg/s"
    at_least: float | None = None
    at_most: float | None = None

    @property
    def figure(self) -> float:
        if self.peer is None:
            return self.ours
        return self.ours / self.peer if self.peer else float("inf")

    @property
    def met(self) -> bool:
        return (self.at_least is None or self.figure >= self.at_least) and (
            self.at_most is None or self.figure <= self.at_most
        )

    def __str__(self) -> str:
        text = f"{self.case:<52} {_number(self.ours):>8} {self.unit}"
        if self.peer is not None:
            text += f"  vs {_number(self.peer)} {self.peer_name}  = {self.figure:.2f}x"
        for sign, bound in ((">=", self.at_least), ("<=", self.at_most)):
            if bound is not None:
                text += f"  (target {sign} {bound:g}: {'met' if self.met else 'MISSED'})"
        return text


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def run_async(main: Coroutine[Any, Any, T]) -> T:
    """On uvloop where it exists, for us and the peer alike."""
    try:
        import uvloop
    except ImportError:
        return asyncio.run(main)
    return uvloop.run(main)


async def rate(step: Step, tasks: int, seconds: float) -> float:
    """Messages a second, with `tasks` tasks each repeating `step`."""
    start = time.perf_counter()

    async def loop() -> int:
        done = 0
        while time.perf_counter() - start < seconds:
            done += await step()
        return done

    finished = sum(await asyncio.gather(*(loop() for _ in range(tasks))))
    return finished / (time.perf_counter() - start)


async def rates(steps: Sequence[Step], tasks: int, seconds: float, turns: int = 3) -> list[float]:
    """The median rate of each step. They take turns, so that a noisy moment hits all alike."""
    for step in steps:
        await rate(step, tasks, seconds / 10)
    samples = [[await rate(step, tasks, seconds / turns) for step in steps] for _ in range(turns)]
    return [sorted(column)[turns // 2] for column in zip(*samples, strict=True)]


def round_trip(queue: qr.Queue, batch: int) -> Step:
    """Send, receive and complete `batch` messages through the public API."""

    async def single() -> int:
        await queue.send(qr.Message(next_body()))
        received = await queue.receive(1)
        for message in received:
            await queue.complete(message)
        return len(received)

    async def batched() -> int:
        await queue.send_batch([qr.Message(next_body()) for _ in range(batch)])
        if received := await queue.receive(batch):
            await queue.complete_batch(received)
        return len(received)

    return single if batch == 1 else batched


def report(results: Iterable[Result]) -> bool:
    """Print each result; say whether all met their targets."""
    met = True
    for result in results:
        print(result, flush=True)
        met = met and result.met
    return met


def main(run: Callable[[float], Iterable[Result]]) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--seconds", type=float, default=6, help="how long each case runs")
    raise SystemExit(0 if report(run(parser.parse_args().seconds)) else 1)


def in_own_process(function: Callable[..., T], *arguments: object) -> Future[T]:
    """For measuring memory from a clean start, and for being a second node."""
    pool = ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))
    result = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return result


def resident_megabytes() -> float:
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
