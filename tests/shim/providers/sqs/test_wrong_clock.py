"""A client whose clock differs from the service's."""

import pytest

import queue_runtime as qr
from tests.support.clocks import HOUR, WrongClock


async def test_a_receiver_whose_clock_is_ahead_does_not_expire_a_fresh_message(sqs):
    queue = await sqs.queue(qr.Message("a", ttl=600))
    ahead = await sqs.connect(clock=WrongClock(HOUR))
    assert [m.text for m in await ahead.queue(queue.name).receive(wait=1)] == ["a"]


async def test_a_receiver_whose_clock_is_behind_takes_a_message_that_is_due(sqs):
    queue = await sqs.queue(qr.Message("a", delay=0.01))
    behind = await sqs.connect(clock=WrongClock(-HOUR))
    assert [m.text for m in await behind.queue(queue.name).receive(wait=10)] == ["a"]


@pytest.mark.parametrize("error", [-HOUR, HOUR])
async def test_a_delayed_message_is_due_by_the_services_clock(sqs, error):
    sender = await sqs.connect(clock=WrongClock(error))
    queue = await sqs.queue(qr.Message("a", delay=0.01, ttl=600), client=sender)
    assert [m.text for m in await sqs.client.queue(queue.name).receive(wait=10)] == ["a"]
