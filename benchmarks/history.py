"""History and console pages with 1,000,000 messages in the log, against 10,000.

Each log belongs to a real server on SQLite. A tenth of its messages are still waiting, and one in
fifty is a dead letter, so the queue's state grows with the log.
"""

import asyncio
import random
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from pathlib import Path

import aiohttp

import queue_runtime as qr
from benchmarks.harness import Result, main, round_trip, run_async
from queue_runtime._client.client import connection_of
from queue_runtime._model.arguments import Action, Settlement, Source
from tests.support.server import ServerProcess

SMALL, LARGE = 10_000, 1_000_000

_A_SESSION, _COMPLETED, _DEAD = 200, 176, 4
_FILLERS = 8
_QUEUE = "/console/queues/orders"
_PAGES = {
    "message history (HTTP API)": "/v1/queues/orders/history?message_id=m{number}",
    "console: overview": "/",
    "console: queue": _QUEUE,
    "console: messages": _QUEUE + "/messages",
    "console: a message's timeline": _QUEUE + "/find?id=m{number}",
    "console: sessions": _QUEUE + "/sessions",
    "console: dead letters": _QUEUE + "/dead-letters",
    "console: dead letters of one reason": _QUEUE + "/dead-letters?reason=Reason1",
    "console: send": _QUEUE + "/send",
    "console: settings": _QUEUE + "/settings",
    "console: new queue": "/console/new",
    "console: connect": "/console/connect",
}
_PAGES_A_SECOND = 10
_LONGEST_PAUSE_MS = 250
_TURNS = 5

Read = Callable[[], Awaitable[object]]


async def _fill(url: str, messages: int) -> None:
    async with qr.connect(url) as client:
        await client.create_queue(qr.QueueDefinition("orders", sessions=True, lock_duration=300))
        await client.create_queue(qr.QueueDefinition("traffic"))
        provider = (await connection_of(client).unencrypted()).inner
        starts = iter(range(0, messages, _A_SESSION))

        async def fill() -> None:
            for start in starts:
                name, numbers = f"s{start}", range(start, start + _A_SESSION)
                batch = [
                    qr.Message("x" * 100, message_id=f"m{n}", session_id=name) for n in numbers
                ]
                await provider.send("orders", batch, None)
                lock = await provider.accept_session("orders", name, 0, None)
                source = Source("orders", session=lock)
                held = await provider.receive(source, _COMPLETED + _DEAD, 0, None)
                refusal = Settlement(Action.DEAD_LETTER, 0, f"Reason{start // _A_SESSION % 3}")
                await asyncio.gather(
                    provider.settle(source, held[:_DEAD], refusal, None),
                    provider.settle(source, held[_DEAD:], Settlement(Action.COMPLETE), None),
                    provider.set_session_state(source, b'{"step": 3}', None),
                    provider.close_session(source, False, None),
                )

        await asyncio.gather(*(fill() for _ in range(_FILLERS)))


async def _fetch(http: aiohttp.ClientSession, url: str, path: str, messages: int) -> float:
    """Milliseconds, for a message chosen at random."""
    start = time.perf_counter()
    async with http.get(url + path.format(number=random.randrange(messages))) as response:
        response.raise_for_status()
        await response.read()
    return (time.perf_counter() - start) * 1000


async def _traffic(queue: qr.Queue, seconds: float, read: Read | None) -> tuple[float, float]:
    """Round trips a second and the longest in ms, while `read` is repeated."""

    async def keep_reading() -> None:
        while read is not None:
            await read()

    step, times = round_trip(queue, 1), []
    async with asyncio.TaskGroup() as group:
        reading = group.create_task(keep_reading())
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end:
            await step()
            times.append(time.perf_counter() - start)
        reading.cancel()
    return len(times) / sum(times), max(times) * 1000


async def _beside_traffic(http: aiohttp.ClientSession, url: str, seconds: float) -> list[Result]:
    async def browse() -> None:
        for path in _PAGES.values():
            await asyncio.gather(_fetch(http, url, path, LARGE), asyncio.sleep(1 / _PAGES_A_SECOND))

    async with qr.connect(url) as client:
        traffic, orders = client.queue("traffic"), client.queue("orders")

        async def scan() -> None:
            await orders.at(datetime.now(UTC))
            await orders.history(session_id="s0")

        await _traffic(traffic, seconds / 10, None)
        # They take turns, so that a noisy moment hits all alike.
        turns = [
            [await _traffic(traffic, seconds / 2, read) for read in (None, browse, scan)]
            for _ in range(_TURNS)
        ]
    (alone, _), (browsed, pause), (scanned, scan_pause) = (
        (statistics.median(rate for rate, _ in runs), max(longest for _, longest in runs))
        for runs in zip(*turns, strict=True)
    )
    pages, scans = f"{_PAGES_A_SECOND} pages a second", "non-stop log scans"
    return [
        Result(f"traffic beside {pages}", browsed, alone, "alone", at_least=0.7),
        Result(f"longest round trip beside {pages}", pause, unit="ms", at_most=_LONGEST_PAUSE_MS),
        Result(f"traffic beside {scans}", scanned, alone, "alone"),
        Result(
            f"longest round trip beside {scans}", scan_pause, unit="ms", at_most=_LONGEST_PAUSE_MS
        ),
    ]


async def _measure(folder: Path, seconds: float) -> list[Result]:
    async with AsyncExitStack() as stack:
        urls = {}
        for messages in (SMALL, LARGE):
            database = f"sqlite:///{folder}/{messages}.db"
            await _fill(database, messages)
            server = ServerProcess(folder / str(messages), database=database)
            urls[messages] = stack.enter_context(server).url
        http = await stack.enter_async_context(aiohttp.ClientSession())
        for messages, url in urls.items():
            await _fetch(http, url, _PAGES["console: messages"], messages)

        results = []
        for case, path in _PAGES.items():
            times: dict[int, list[float]] = {SMALL: [], LARGE: []}
            end = time.perf_counter() + seconds / 6
            while time.perf_counter() < end:
                for messages, url in urls.items():
                    times[messages].append(await _fetch(http, url, path, messages))
            large, small = statistics.median(times[LARGE]), statistics.median(times[SMALL])
            results.append(Result(case, large, small, f"at {SMALL:,}", "ms", at_most=3))
        return results + await _beside_traffic(http, urls[LARGE], seconds)


def run(seconds: float) -> list[Result]:
    with tempfile.TemporaryDirectory(prefix="qrt-bench-") as folder:
        return run_async(_measure(Path(folder), seconds))


if __name__ == "__main__":
    main(run)
