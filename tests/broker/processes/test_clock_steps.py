"""Locks, delays, TTLs and windows last their lengths whatever the wall clock does."""

import asyncio
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest

import queue_runtime as qr
from queue_runtime._model.clock import ManualClock
from tests.support.clocks import HOUR, SteppingClock, WrongClock

steps = pytest.mark.parametrize("step", [-3 * HOUR, 3 * HOUR])


@pytest.fixture
def clock():
    return SteppingClock()


@pytest.fixture(params=["running", "short-lived"])
async def orders(request, node, sqlite_url, clock):
    """Gives the queue, through one process or through a new one each time."""
    nodes = []

    async def orders(**settings):
        if not nodes:
            nodes.append(await node(sqlite_url, clock=clock))
            await nodes[0].client.create_queue(qr.QueueDefinition("orders", **settings))
        elif request.param == "short-lived":
            await nodes[-1].client.close()
            nodes.append(await node(sqlite_url, clock=clock))
        return nodes[-1].orders

    async def step(seconds):
        if request.param == "short-lived":
            await nodes[-1].client.close()
        clock.step(seconds)

    orders.step = step
    return orders


def wall(clock, later=0):
    return datetime.fromtimestamp(clock.now() + later, UTC)


async def created(node, url, *names, clock=None, **options):
    started = await node(url, clock=clock, **options)
    for name in names or ["orders"]:
        await started.client.create_queue(qr.QueueDefinition(name, lock_duration=30))
    return started


async def ends_after(seconds, clock, orders, count):
    """`count` names a figure of the queue's stats, which must fall from 1 to 0 just then."""
    clock.advance(seconds - 1)
    assert getattr(await (await orders()).stats(), count) == 1
    clock.advance(1)
    assert getattr(await (await orders()).stats(), count) == 0


@steps
class TestAcrossAStep:
    async def test_a_lock(self, orders, clock, step):
        queue = await orders(lock_duration=30)
        await queue.send("a")
        await queue.receive()
        await orders.step(step)
        await ends_after(30, clock, orders, "locked")

    async def test_a_delay(self, orders, clock, step):
        await (await orders()).send(qr.Message("a", delay=600))
        await orders.step(step)
        await ends_after(600, clock, orders, "scheduled")

    async def test_a_ttl(self, orders, clock, step):
        await (await orders()).send(qr.Message("a", ttl=600))
        await orders.step(step)
        await ends_after(600, clock, orders, "active")

    async def test_a_duplicate_window(self, orders, clock, step):
        message = qr.Message("a", message_id="same")
        await (await orders(duplicate_window=60)).send(message)
        await orders.step(step)
        clock.advance(59)
        assert (await (await orders()).send(message)).duplicate
        clock.advance(1)
        assert not (await (await orders()).send(message)).duplicate

    async def test_a_session_lock(self, node, sqlite_url, clock, step):
        one = await node(sqlite_url, clock=clock)
        await one.client.create_queue(qr.QueueDefinition("orders", sessions=True, lock_duration=30))
        await one.orders.send(qr.Message("a", session_id="s"))
        await one.orders.accept_session()
        clock.step(step)
        clock.advance(29)
        assert await one.orders.accept_session() is None
        clock.advance(1)
        assert (await one.orders.accept_session()).locked_until == wall(clock, 30)


@steps
class TestAfterAStep:
    @pytest.fixture(autouse=True)
    async def stepped(self, orders, step):
        await orders(lock_duration=30)
        await orders.step(step)

    async def test_a_delay_lasts_its_length(self, orders, clock):
        await (await orders()).send(qr.Message("a", delay=600))
        await ends_after(600, clock, orders, "scheduled")

    async def test_a_schedule_goes_by_the_wall_clock(self, orders, clock):
        queue = await orders()
        await queue.send(qr.Message("a", scheduled_for=wall(clock, 600)))
        assert (await queue.peek())[0].scheduled_for == wall(clock, 600)
        await ends_after(600, clock, orders, "scheduled")

    async def test_schedules_that_share_a_commit_go_by_the_wall_clock(self, orders, clock):
        queue, due = await orders(), wall(clock, 600)
        await asyncio.gather(*(queue.send(qr.Message(n, scheduled_for=due)) for n in "abc"))
        assert [message.scheduled_for for message in await queue.peek(9)] == [due] * 3

    async def test_a_message_shows_the_wall_clocks_times(self, orders, clock):
        queue = await orders()
        await queue.send("a")
        (message,) = await queue.receive()
        assert (message.enqueued_at, message.locked_until) == (wall(clock), wall(clock, 30))
        clock.advance(10)
        assert await queue.renew(message) == wall(clock, 30)

    async def test_history_is_asked_and_told_in_the_wall_clocks_time(self, orders, clock):
        queue = await orders()
        await queue.send("early")
        clock.advance(100)
        await queue.send("late")
        page = await queue.log(since=wall(clock, -50))
        assert [(event.type, event.time) for event in page.events] == [("sent", wall(clock))]
        past = await queue.at(wall(clock, -50))
        assert (past.time, past.stats.active) == (wall(clock, -50), 1)


@steps
async def test_running_and_new_processes_agree(node, url, clock, step):
    holder, rival = await created(node, url, clock=clock), await node(url, clock=clock)
    await holder.orders.send("a")
    await holder.orders.receive()
    await (await node(url, clock=clock)).client.close()  # By now the boot's uptime is stored.
    clock.step(step)
    clock.advance(29)
    for other in (rival, await node(url, clock=clock)):
        assert await other.orders.receive() == []
    clock.advance(1)
    assert len(await rival.orders.receive()) == 1


@steps
async def test_a_step_is_logged_and_is_no_fault(node, sqlite_url, clock, step, caplog):
    one = await created(node, sqlite_url, clock=clock)
    clock.step(step)
    await one.orders.send("a")
    assert f"the clock stepped {'forward' if step > 0 else 'back'} by 10,800 s" in caplog.text
    assert await one.faults() == []


async def test_a_small_correction_is_followed(node, sqlite_url, clock, caplog):
    one = await created(node, sqlite_url, clock=clock)
    for _ in range(5):
        clock.step(1)
        await one.orders.stats()
    assert (one.engine.log_clock.skew(), caplog.text) == (0, "")


async def test_the_skew_outlasts_a_reboot(node, sqlite_url, clock):
    before = await created(node, sqlite_url, clock=clock)
    clock.step(-HOUR)
    await before.orders.send(qr.Message("a", delay=600))
    await before.client.close()
    clock.advance(599)
    clock.reboot()
    after = await node(sqlite_url, clock=clock)
    assert await after.orders.receive() == []
    clock.advance(1)
    assert len(await after.orders.receive()) == 1


class TestAQueueThatIsAhead:
    """It was written with a wrong clock, by a process that left no way to see the step."""

    @pytest.fixture
    async def one(self, node, url):
        self.clock = ManualClock()
        one = await created(node, url, "orders", "other", clock=self.clock)
        await one.client.queue("other").send(qr.Message("kept", ttl=600))
        ahead = await node(url, clock=WrongClock(HOUR, self.clock))
        await ahead.orders.send("a")
        await ahead.client.close()
        return one

    async def test_runs_on_from_its_last_row_in_every_process(self, one, node, url):
        (message,) = await one.orders.receive()
        assert message.locked_until == wall(self.clock, 30)
        await one.client.close()

        async def orders():
            return (await node(url, clock=self.clock)).orders

        await ends_after(30, self.clock, orders, "locked")

    async def test_wakes_a_waiting_receive_when_a_delay_ends(self, one):
        await one.orders.receive()
        await one.orders.purge()
        await one.orders.send(qr.Message("b", delay=600))
        waiting = asyncio.create_task(one.orders.receive(wait=60))
        assert (await one.orders.stats()).scheduled == 1
        self.clock.advance(600)
        assert [message.text for message in await asyncio.wait_for(waiting, 30)] == ["b"]

    async def test_expires_nothing_in_other_queues(self, one):
        await one.orders.stats()
        assert (await one.client.queue("other").stats()).active == 1


@contextmanager
def system_clock_ahead(seconds):
    real = time.time_ns
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: real() + seconds * 10**9)
        yield


async def test_one_write_with_the_system_clock_an_hour_ahead_does_no_harm(node, sqlite_url):
    with system_clock_ahead(HOUR):
        wrong = await created(node, sqlite_url)
        await wrong.orders.send(qr.Message("brief", ttl=0.05))
        await wrong.client.close()
    right = await node(sqlite_url)
    await right.orders.send(qr.Message("later", delay=600))
    await asyncio.sleep(0.1)
    assert await right.orders.receive() == []
    (later,) = await right.orders.peek(9)
    assert timedelta(seconds=540) < later.scheduled_for - datetime.now(UTC) < timedelta(seconds=601)
    assert await right.faults() == []


async def test_a_process_with_a_false_uptime_expires_nothing(node, sqlite_url, monkeypatch):
    first = await created(node, sqlite_url)
    await first.orders.send(qr.Message("kept", ttl=600))
    await first.client.close()
    real = time.clock_gettime
    monkeypatch.setattr(time, "clock_gettime", lambda which: real(which) + HOUR)
    assert await (await node(sqlite_url)).bodies() == ["kept"]


class TestPostgres:
    """The database's clock cannot be set here, so the processes' uptime jumps the other way."""

    def step(self, node, seconds):
        clock = node.engine.log_clock
        uptime = clock._uptime
        clock._uptime = lambda: uptime() - seconds

    @steps
    async def test_rows_are_accepted_at_the_skew_and_a_new_process_takes_it_up(
        self, node, postgres_url, step
    ):
        one = await node(postgres_url)
        self.step(one, step)
        await one.client.create_queue(qr.QueueDefinition("orders"))
        await one.orders.send(qr.Message("a", delay=600))
        await one.client.close()
        other = await node(postgres_url)
        await other.orders.send("b")
        assert [message.text for message in await other.orders.receive(9)] == ["b"]
        assert other.engine.log_clock.skew() == pytest.approx(-step * 1000, abs=2000)

    async def test_a_process_whose_machine_was_paused_yields_to_one_that_kept_time(
        self, node, postgres_url
    ):
        paused = await created(node, postgres_url, notified=True)
        awake = await node(postgres_url, notified=True)
        await awake.orders.stats()
        self.step(paused, HOUR)
        paused.engine.log_clock.now()
        assert paused.engine.log_clock.skew() < 0
        async with asyncio.timeout(60):
            while paused.engine.log_clock.skew():
                await asyncio.sleep(0.01)
        assert awake.engine.log_clock.skew() == 0
