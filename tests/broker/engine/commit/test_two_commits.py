"""Two group commits in flight, on a store that holds back the appends to chosen queues."""

import asyncio

import pytest

from queue_runtime.errors import ConnectionFailed, OutcomeUnknown
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.engine import engine as engine_module
from queue_runtime_broker.engine.commit.committer import CALL_SECONDS, ROUND_SECONDS
from queue_runtime_broker.engine.commit.round import Round
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.store.memory import MemoryStore
from queue_runtime_broker.store.opening import open_store
from tests.broker.engine.helpers import faults, held, make, sending, settle_down


class Hold:
    """Stops the next append to one stream until `end` says what becomes of it."""

    def __init__(self):
        self.outcome = asyncio.get_running_loop().create_future()

    def end(self, error=None, *, lands=True):
        self.outcome.set_result((error, lands))


class HoldingStore(MemoryStore):
    concurrent_appends = 2

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.holds, self.sizes, self.in_flight, self.overlapped = {}, [], set(), False

    async def append(self, appends):
        streams = {append.stream for append in appends}
        self.overlapped |= bool(streams & self.in_flight)
        self.sizes.append(len(appends))
        self.in_flight |= streams
        try:
            error, lands = None, True
            for stream in streams & self.holds.keys():
                error, lands = await self.holds.pop(stream).outcome
            await asyncio.sleep(0)
            verdicts = await super().append(appends) if lands else None
            if error:
                raise error
            return verdicts
        finally:
            self.in_flight -= streams


@pytest.fixture
def store(clock, database):
    store = HoldingStore(clock, database)
    yield store
    assert not store.overlapped, "two appends in flight shared a stream"


@pytest.fixture
async def engine(start, store):
    return await start(store)


@pytest.fixture
async def queues(engine):
    return [await make(engine, name) for name in "abc"]


async def begin(call):
    task = asyncio.ensure_future(call)
    await settle_down()
    return task


async def held_send(store, queue, body="held"):
    stream = await queue.stream_id()
    store.holds[stream] = hold = Hold()
    return hold, await begin(queue.run(sending(body)))


def send_to_both(engine, body):
    steps = [cmd.Step(name, sending(body)) for name in "ab"]
    return engine.transact(cmd.Transaction(steps), "test")


async def test_one_queue_commits_while_the_commit_of_another_is_held(store, queues):
    a, b, _ = queues
    hold, first = await held_send(store, a)
    behind = await begin(a.run(sending("behind")))
    for body in "123":
        await b.run(sending(body))
    assert not first.done() and not behind.done()
    hold.end()
    await asyncio.gather(first, behind)
    assert (await held(a), await held(b)) == (["held", "behind"], ["1", "2", "3"])


async def test_a_third_commit_waits_for_either_of_the_two(store, queues):
    a, b, c = queues
    (hold_a, first), (hold_b, second) = await held_send(store, a), await held_send(store, b)
    third = await begin(c.run(sending("third")))
    assert not third.done()
    hold_b.end()
    await asyncio.gather(second, third)
    assert not first.done()
    hold_a.end()
    await first


async def test_a_failed_commit_leaves_the_other_alone(store, queues):
    a, b, _ = queues
    (hold_a, first), (hold_b, second) = await held_send(store, a), await held_send(store, b)
    hold_b.end(ConnectionFailed("down"), lands=False)
    with pytest.raises(ConnectionFailed):
        await second
    hold_a.end()
    await first
    assert (await held(a), await held(b)) == (["held"], [])


@pytest.mark.parametrize("lands", [True, False])
async def test_a_doubtful_commit_is_resolved_while_the_other_is_held(engine, store, queues, lands):
    a, b, _ = queues
    (hold_a, first), (hold_b, second) = await held_send(store, a), await held_send(store, b)
    hold_b.end(OutcomeUnknown("cut off"), lands=lands)
    await second
    assert await held(b) == ["held"]
    hold_a.end()
    await first
    assert await faults(engine) == []


async def test_a_conflict_is_retried_while_the_other_is_held(start, store, queues):
    a, b, _ = queues
    (hold_a, first), (hold_b, second) = await held_send(store, a), await held_send(store, b)
    await (await start()).queue("b").run(sending("from another node"))
    hold_b.end()
    await second
    assert await held(b) == ["from another node", "held"]
    hold_a.end()
    await first


async def test_a_fault_in_one_committer_leaves_the_other_commit_alone(store, queues, monkeypatch):
    a, b, _ = queues
    hold, first = await held_send(store, a)
    with monkeypatch.context() as patch:
        patch.setattr(Round, "commit", None)
        with pytest.raises(OutcomeUnknown):
            await b.run(sending("faulty"))
    hold.end()
    await first
    assert (await held(a), await held(b)) == (["held"], ["faulty"])


@pytest.mark.parametrize("error", [None, ConnectionFailed("down"), OutcomeUnknown("cut off")])
async def test_a_link_over_both_commits_waits_for_both(engine, store, queues, error):
    a, b, _ = queues
    (hold_a, first), (hold_b, second) = await held_send(store, a), await held_send(store, b)
    link = await begin(send_to_both(engine, "linked"))
    hold_a.end()
    await first
    await settle_down()
    assert not link.done()
    hold_b.end(error, lands=error is None)
    await asyncio.gather(second, return_exceptions=True)
    await link
    kept = [] if type(error) is ConnectionFailed else ["held"]
    assert (await held(a), await held(b)) == (["held", "linked"], [*kept, "linked"])


async def test_a_link_commits_beside_a_commit_of_other_queues(engine, store, queues):
    hold, first = await held_send(store, queues[2])
    await send_to_both(engine, "linked")
    hold.end()
    await first


async def test_queues_that_take_turns_in_the_two_commits_do_not_starve_a_link(
    engine, store, queues, monkeypatch
):
    async def keep_busy(queue):
        while True:
            await queue.run(sending("busy"))

    busy = [await begin(keep_busy(queue)) for queue in queues[:2] for _ in range(2)]
    monkeypatch.setattr(store, "locked", None)
    for _ in range(20):
        before = len(store.sizes)
        await send_to_both(engine, "linked")
        assert len(store.sizes) - before <= 4
    for task in busy:
        task.cancel()
    monkeypatch.undo()


@pytest.mark.parametrize(("count", "sizes"), [(7, [7]), (21, [11, 10])])
async def test_ready_queues_are_split_if_they_outlast_an_append(engine, store, count, sizes):
    store.append_seconds = 8 * (ROUND_SECONDS + CALL_SECONDS)
    queues = [await make(engine, f"q{number}") for number in range(count)]
    await settle_down()
    store.sizes.clear()
    await asyncio.gather(*(queue.run(sending("a")) for queue in queues))
    assert store.sizes == sizes


async def test_on_a_slow_disk_a_second_commit_waits_for_enough_work(store, queues):
    a, b, c = queues
    store.append_seconds = 2 * (2 * ROUND_SECONDS + 10 * CALL_SECONDS)
    hold, first = await held_send(store, a)
    lone = await begin(b.run(sending("lone")))
    assert not lone.done()
    await asyncio.gather(lone, *(c.run(sending(str(number))) for number in range(10)))
    lone = await begin(b.run(sending("lone")))
    hold.end()
    await asyncio.gather(first, lone)


async def test_closing_waits_for_both_commits(engine, store, queues):
    sends = [await held_send(store, queue) for queue in queues[:2]]
    closing = await begin(engine.close())
    for hold, send in sends:
        assert not closing.done()
        hold.end()
        await send
    await closing


async def test_commits_that_outlast_the_close_are_both_in_doubt(engine, store, queues, monkeypatch):
    monkeypatch.setattr(engine_module, "_CLOSE_SECONDS", 0)
    monkeypatch.setattr(engine._housekeeping, "before_closing", settle_down)
    sends = [await held_send(store, queue) for queue in queues[:2]]
    await engine.close()
    for _, send in sends:
        with pytest.raises(OutcomeUnknown):
            await send


async def test_postgresql_takes_two_commits_at_a_time(postgres_url, monkeypatch):
    store = await open_store(postgres_url)
    engine, append, in_flight = Engine(store), store.append, [0]

    async def counted(appends):
        in_flight.append(in_flight[-1] + 1)
        try:
            return await append(appends)
        finally:
            in_flight.append(in_flight[-1] - 1)

    async def fill(queue):
        for number in range(10):
            await queue.run(sending(str(number)))
            if queue.name == "c":
                await send_to_both(engine, "linked")

    monkeypatch.setattr(store, "append", counted)
    try:
        queues = [await make(engine, name) for name in "abcdefghijkl"]
        await queues[0].run(sending("timed"))
        assert 0 < store.append_seconds < 60
        await queues[0].purge()
        store.append_seconds = 0
        await asyncio.gather(*map(fill, queues))
        assert max(in_flight) == 2
        for queue in queues:
            found = await held(queue)
            assert [body for body in found if body != "linked"] == list("0123456789")
            assert found.count("linked") == (10 if queue.name in "ab" else 0)
        assert await faults(engine) == []
    finally:
        await engine.close()
