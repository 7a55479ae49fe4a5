"""Many sessions and many queues, on PostgreSQL."""

import asyncio
import gc
import gzip
import itertools
import time
from urllib.request import Request, urlopen

import asyncpg

import queue_runtime as qr
from benchmarks.backlog import fill
from benchmarks.harness import Result, in_own_process, main, rates, round_trip, run_async
from benchmarks.workloads import SESSION_LENGTH, session_round_trip
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.engine import Engine
from tests.support.postgres import PostgresServer
from tests.support.server import ServerThread
from tests.support.sqs_frontend import sqs_client

_QUEUES = 10_000
_TOPICS = 200
_LONGEST_STALL_MS = 50

_LATEST_QUERIES = """
    select pid, query_start from pg_stat_activity
    where datname = current_database() and pid <> pg_backend_pid()
    and backend_type = 'client backend'
"""


async def _sessions(url: str, seconds: float) -> list[Result]:
    async with qr.connect(url) as client:
        steps = []
        for name, count in (("many", 100_000), ("few", 100)):
            await client.create_queue(qr.QueueDefinition(name, sessions=True, lock_duration=3600))
            queue = client.queue(name)
            if name == "many":
                await fill(queue, itertools.repeat("huge"), 200_000)
                await queue.accept_session("huge")
            ids = [f"s{n}" for n in range(count)]
            await fill(queue, itertools.cycle(ids), count * SESSION_LENGTH)
            steps.append(session_round_trip(queue, itertools.cycle(ids)))
        many, few = await rates(steps, 8, seconds)
    return [Result("100,000 sessions, one huge and blocked", many, few, "with 100", at_least=0.7)]


async def _queries_seen(url: str, seconds: float) -> int:
    connection = await asyncpg.connect(url)
    try:
        before = set(map(tuple, await connection.fetch(_LATEST_QUERIES)))
        seen, end = set(), time.monotonic() + seconds
        while time.monotonic() < end:
            seen.update(map(tuple, await connection.fetch(_LATEST_QUERIES)))
            await asyncio.sleep(0.005)
        return len(seen - before)
    finally:
        await connection.close()


async def _queues(url: str, seconds: float) -> list[Result]:
    async with qr.connect(url) as client:
        steps, queries = [], []
        for number in range(1000):
            await client.create_queue(qr.QueueDefinition(f"q{number}"))
            steps.append(round_trip(client.queue(f"q{number}"), 1))
            await steps[-1]()
            if number in (0, 999):
                await asyncio.sleep(1)
                queries.append(await _queries_seen(url, 10))
        in_turn = itertools.cycle(steps[:100])
        spread, single = await rates([lambda: next(in_turn)(), steps[-1]], 32, seconds)
    extra = queries[1] - queries[0]
    return [
        Result("1,000 idle queues: more than with one", extra, unit="queries in 10 s", at_most=0),
        Result("32x1 spread over 100 queues", spread, single, "on one", at_least=0.5),
    ]


async def _create_all(engine: Engine) -> None:
    for number in range(_QUEUES):
        await engine.create_queue(f"queue-{number:05}", Settings())
    for number in range(_TOPICS):
        await engine.topics.create(f"topic:events-{number:03}", Settings())


async def _use_some(url: str) -> None:
    """The server keeps traffic figures for this many queues."""
    async with qr.connect(url) as client:
        for number in range(1000):
            await round_trip(client.queue(f"queue-{number:05}"), 1)()


def _get(url: str, **headers: str) -> bytes:
    with urlopen(Request(url, headers=headers), timeout=600) as reply:
        return bytes(reply.read())


def _compressed_scrape(url: str) -> bytes:
    return _get(f"{url}/metrics", **{"Accept-Encoding": "gzip"})


def _scrape(url: str) -> None:
    """A scrape does not wait for every queue to be read, so this repeats it until they are."""
    while gzip.decompress(_compressed_scrape(url)).count(b"\nqueue_runtime_queue_bytes{") < _QUEUES:
        time.sleep(1)


def _browse(url: str) -> None:
    for page in ("", "?q=queue-099", "console/topics", "console/queues/queue-00001/"):
        assert b"<main" in _get(f"{url}/{page}")


def _list_natively(url: str) -> None:
    with qr.sync.connect(url) as client:
        assert len(client.list_queues()) == _QUEUES
        assert len(client.list_topics()) == _TOPICS


def _list_over_http(url: str) -> None:
    assert _get(f"{url}/v1/queues").count(b'"queue-') == _QUEUES


def _list_on_sqs(url: str) -> None:
    assert len(sqs_client(url).list_queues()["QueueUrls"]) == 1000


def _list_on_sns(url: str) -> None:
    sns = sqs_client(url, service="sns")
    assert len(sns.list_topics()["Topics"]) == 100
    sns.list_subscriptions()


def _list_on_service_bus(url: str) -> None:
    feed = _get(f"{url}/$Resources/queues?api-version=2021-05&$top=1000")
    assert feed.count(b"<entry") == 1000


async def _longest_turn(work: "asyncio.Future[None]") -> float:
    """The most CPU time that the event loop spent between two chances to serve a request.

    Unlike the time on the clock, it does not grow when other programs keep the machine busy.
    """
    longest, before = 0.0, time.thread_time()
    while not work.done():
        await asyncio.sleep(0.001)
        now = time.thread_time()
        longest, before = max(longest, now - before), now
    work.result()
    return longest


def _stalls(url: str) -> list[Result]:
    with ServerThread(database=url) as server:
        asyncio.run_coroutine_threadsafe(_create_all(server.context.engine), server.loop).result()
    results = []
    with ServerThread(database=url) as server:
        # `qrt serve` sets the collector up in the same way.
        gc.collect()
        gc.freeze()
        gc.set_threshold(10_000)
        run_async(_use_some(server.url))
        for case, call in {
            "the first scrape": _scrape,
            "a scrape": _scrape,
            "native lists": _list_natively,
            "HTTP list": _list_over_http,
            "SQS list": _list_on_sqs,
            "SNS lists": _list_on_sns,
            "Service Bus list": _list_on_service_bus,
            "four console pages": _browse,
        }.items():
            started = time.process_time()
            work = asyncio.wrap_future(in_own_process(call, server.url), loop=server.loop)
            stall = asyncio.run_coroutine_threadsafe(_longest_turn(work), server.loop).result()
            used, case = time.process_time() - started, f"{_QUEUES:,} queues, {case}"
            results += [
                Result(
                    f"{case}: longest stall",
                    stall * 1000,
                    unit="ms of CPU",
                    at_most=_LONGEST_STALL_MS,
                ),
                Result(f"{case}: in all", used * 1000, unit="ms of CPU"),
            ]
        size, plain = len(_compressed_scrape(server.url)), len(_get(f"{server.url}/metrics"))
        case = f"{_QUEUES:,} queues, a scrape's size"
        results.append(Result(case, size / 1e6, plain / 1e6, "without gzip", "MB"))
    return results


def run(seconds: float) -> list[Result]:
    with PostgresServer(fsync=True) as server:
        return [
            *run_async(_sessions(server.create_database(), seconds)),
            *run_async(_queues(server.create_database(), seconds)),
            *_stalls(server.create_database()),
        ]


if __name__ == "__main__":
    main(run)
