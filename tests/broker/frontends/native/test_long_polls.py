"""Ending long polls early, beside the other reasons to cancel their tasks."""

import asyncio

import pytest

from queue_runtime_broker.frontends.native.load import Load, NativeSection
from queue_runtime_broker.frontends.native.long_polls import Interrupted, LongPolls


async def test_an_interrupted_task_can_go_on():
    polls = LongPolls(load := Load(NativeSection()))
    asyncio.get_running_loop().call_soon(polls.interrupt, "stopping")
    with pytest.raises(Interrupted, match="stopping"):
        await polls.run(asyncio.Event().wait())
    assert (asyncio.current_task().cancelling(), load.long_polls.used) == (0, 0)


@pytest.mark.parametrize("interrupted", [False, True])
async def test_a_cancellation_is_not_taken_for_an_interruption(interrupted):
    polls = LongPolls(load := Load(NativeSection()))
    waiting = asyncio.create_task(polls.run(asyncio.Event().wait()))
    await asyncio.sleep(0)
    if interrupted:
        polls.interrupt("stopping")
    waiting.cancel()
    await asyncio.wait([waiting])
    assert (waiting.cancelled(), load.long_polls.used) == (True, 0)


async def test_polls_are_refused_until_they_are_resumed():
    polls = LongPolls(Load(NativeSection()))
    polls.interrupt("backed up")
    with pytest.raises(Interrupted, match="backed up"):
        await polls.run(asyncio.sleep(0))
    polls.resume()
    assert await polls.run(asyncio.sleep(0, "answered")) == "answered"
