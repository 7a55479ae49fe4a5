"""A client whose clock differs from the service's."""

import pytest

import queue_runtime as qr
from tests.support.clocks import HOUR, WrongClock

errors = pytest.mark.parametrize("error", [-60, HOUR])


async def seconds_until_due(bus, queue):
    (message,) = await queue.peek(9)
    assert message.state == "scheduled"
    return message.scheduled_for.timestamp() - bus.clock.now()


@errors
async def test_a_delay_lasts_its_length(bus, error):
    queue = await bus.seen_by(await bus.queue(), clock=WrongClock(error, bus.clock))
    await queue.send(qr.Message("a", delay=45))
    assert 45 <= await seconds_until_due(bus, queue) <= 46


@errors
async def test_a_delay_lasts_its_length_after_the_senders_clock_steps(bus, error):
    queue = await bus.seen_by(await bus.queue(), clock=(clock := WrongClock(0, bus.clock)))
    clock.error = error
    await queue.send(qr.Message("a", delay=45))
    assert 45 <= await seconds_until_due(bus, queue) <= 46


@errors
async def test_a_delayed_abandon_lasts_its_length(bus, error):
    queue = await bus.seen_by(await bus.queue("a"), clock=WrongClock(error, bus.clock))
    await queue.abandon(await bus.one(queue), delay=45)
    bus.clock.advance(44)
    assert (await queue.stats()).scheduled == 1
    bus.clock.advance(2)
    assert (await bus.one(queue)).text == "a"


@errors
async def test_a_lock_ends_by_the_receivers_own_clock(bus, error):
    clock = WrongClock(error, bus.clock)
    queue = await bus.seen_by(await bus.queue("a", lock_duration=30), clock=clock)
    message = await bus.one(queue)
    assert 29 <= message.locked_until.timestamp() - clock.now() <= 30
    assert 29 <= (await queue.renew(message)).timestamp() - clock.now() <= 30
