"""Messages that are never settled keep no other message's bytes in the database."""

import pytest

from queue_runtime._model.arguments import Action
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.store.opening import open_store
from tests.broker.engine.helpers import faults, held, make, sending, settling
from tests.support.stores import sql


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/queues.db"
    return request.getfixturevalue("postgres_url")


async def test_what_is_stored_follows_what_is_live(url, start, clock):
    engine = await start(await open_store(url, clock))
    queue, live = await make(engine), []
    for batch in range(5):
        texts = [f"{batch}-{n}".ljust(1000, ".") for n in range(1000)]
        await queue.run(sending(*texts))
        deliveries = await queue.receive(cmd.Receive(1000))
        action = Action.DEFER if batch % 2 else Action.DEAD_LETTER
        await queue.run(settling([deliveries.pop(500)], action))
        await queue.run(settling(deliveries))
        live.append(texts[500])
    clock.advance(25 * 3600)
    assert await engine.maintain() == {}

    ((blobs, size),) = await sql(url, "SELECT count(*), sum(length(data)) FROM qrt_blobs")
    assert blobs == 5 and size < 5 * 1100
    assert (await sql(url, "SELECT count(*) FROM qrt_ids"))[0][0] <= 5 * 10
    other = (await start(await open_store(url, clock))).queue("q")
    assert (await held(other, dead=True), await held(other)) == (live[::2], live[1::2])
    assert await other.find_messages(live[1][:20]) == [1501]
    assert await faults(engine) == []
