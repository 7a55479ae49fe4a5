import pytest

from queue_runtime.errors import Throttled
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.engine.quota import SMALL_REPLY_BYTES, Quota
from tests.broker.engine.helpers import bodies, make, sending

LARGE = "x" * (SMALL_REPLY_BYTES + 1)


def exceeded():
    quota = Quota.for_setting("test.max_bytes", 1_000)
    quota.add(1_001)
    return quota


def test_a_request_over_the_limit_is_admitted_only_when_alone():
    quota = Quota(10, "{used} are in use")
    quota.take(11)
    with pytest.raises(Throttled, match="11 are in use"):
        quota.take(1)


async def test_a_large_reply_that_is_over_quota_releases_its_messages(start):
    engine = await start()
    queue = await make(engine)
    await queue.run(sending(LARGE))
    with pytest.raises(Throttled, match=r"1,000 \(test.max_bytes\)"):
        await engine.queue("q", "test", exceeded()).receive(cmd.Receive())
    assert bodies(await queue.receive(cmd.Receive())) == [LARGE]


async def test_a_small_reply_passes_an_exceeded_quota(start):
    engine = await start()
    await (await make(engine)).run(sending("small"))
    assert bodies(await engine.queue("q", "test", exceeded()).receive(cmd.Receive())) == ["small"]
