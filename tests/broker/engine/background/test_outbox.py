"""The drainer, on virtual time. The outbox's tables are tested with the stores."""

import asyncio

from queue_runtime.errors import OutcomeUnknown
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.store.memory import MemoryStore
from tests.broker.engine.helpers import bodies, held, make, sending, settling
from tests.broker.engine.hooks import in_virtual_time
from tests.faults.simulated.cluster import SkewedClock


def commit(store, queue, *texts, **fields):
    outbox = store.database.outbox
    rows = [outbox.new_row(queue, t.encode(), t[:20], store.now(), **fields) for t in texts]
    store.database.commit_outbox(rows)


async def refusals(store):
    return [(row.message_id, row.reason) for row in await store.list_refused()]


@in_virtual_time
async def test_a_committed_row_reaches_a_waiting_receiver_with_its_fields(engine, store):
    await engine.start()
    queue = await make(engine)
    commit(store, "q", "a", subject="paid", properties='{"n": 1}', ttl_ms=60_000)
    (got,) = await queue.receive(cmd.Receive(), wait=0.1)
    assert (got.content.subject, got.content.properties) == ("paid", {"n": 1})
    assert got.entry.ttl == 60_000
    assert await store.count_outbox() == {}


@in_virtual_time
async def test_two_drainers_send_each_row_once_in_order(engine, store):
    other = Engine(MemoryStore(clock := SkewedClock(), store.database), clock=clock)
    await asyncio.gather(engine.start(), other.start())
    queue = await make(engine)
    sent = [f"m{number}" for number in range(100)]
    for text in sent:
        commit(store, "q", text)
        await asyncio.sleep(0.007)
    await asyncio.sleep(5)
    assert await held(queue) == sent
    await other.close()


@in_virtual_time
async def test_a_full_queue_holds_back_only_its_own_rows(engine, store):
    await engine.start()
    full, other = await make(engine, "full", max_messages=2), await make(engine, "other")
    commit(store, "full", "a", "b", "c")
    commit(store, "other", "x")
    await asyncio.sleep(5)
    assert (await held(full), await held(other)) == (["a", "b"], ["x"])
    await full.run(settling(await full.receive(cmd.Receive())))
    await asyncio.sleep(5)
    assert await held(full) == ["b", "c"]


@in_virtual_time
async def test_a_row_that_can_never_be_sent_is_kept_and_the_others_go_on(engine, store):
    await engine.start()
    queue = await make(engine, max_message_bytes=30, max_bytes=25)
    commit(store, "q", "a", "L" * 31, "b", "M" * 26)
    commit(store, "q", "broken", properties="{")
    commit(store, "q", "c")
    commit(store, "gone", "orphan")
    await asyncio.sleep(5)
    assert await held(queue) == ["a", "b", "c"]
    reasons = dict(await refusals(store))
    assert list(reasons) == ["L" * 20, "M" * 20, "broken", "orphan"]
    assert "max_message_bytes" in reasons["L" * 20] and "no queue" in reasons["orphan"]


@in_virtual_time
async def test_rows_wait_while_sending_is_turned_off(engine, store):
    await engine.start()
    queue = await make(engine, send_enabled=False)
    commit(store, "q", "a")
    await asyncio.sleep(5)
    assert (await held(queue), await refusals(store)) == ([], [])
    await engine.update_queue("q", lambda settings: type(settings)())
    assert bodies(await queue.receive(cmd.Receive(), wait=5)) == ["a"]


@in_virtual_time
async def test_a_commit_whose_reply_was_lost_sends_its_rows_once(engine, store):
    await engine.start()
    queue = await make(engine)
    await held(queue)
    append = store.append

    async def lose_the_reply(appends):
        store.append = append
        await append(appends)
        raise OutcomeUnknown

    store.append = lose_the_reply
    commit(store, "q", "a")
    await asyncio.sleep(5)
    assert await held(queue) == ["a"]


@in_virtual_time
async def test_a_short_lived_client_finds_what_was_committed_while_no_broker_ran(engine, store):
    await make(engine)
    commit(store, "q", "a")
    client = Engine(MemoryStore(clock := SkewedClock(), store.database), clock=clock)
    await client.start()
    assert bodies(await client.queue("q").receive(cmd.Receive())) == ["a"]
    await client.close()


@in_virtual_time
async def test_a_delay_lasts_its_length(engine, store):
    await engine.start()
    queue = await make(engine)
    commit(store, "q", "a", delay_ms=30_000)
    assert await queue.receive(cmd.Receive(), wait=29) == []
    assert bodies(await queue.receive(cmd.Receive(), wait=2)) == ["a"]


@in_virtual_time
async def test_full_queues_whose_rows_fill_every_read_hold_back_no_other(engine, store):
    for name in ("full1", "full2", "full3"):
        await (await make(engine, name, max_messages=1)).run(sending("first"))
        commit(store, name, *["x" * 200_000] * 25)
    other = await make(engine, "other")
    commit(store, "other", "y" * 200_000)
    await engine.start()
    await asyncio.sleep(0.5)
    assert len(await held(other)) == 1
