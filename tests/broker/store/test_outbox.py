"""What a drainer may rely on, whichever store it is given."""

import asyncio

import pytest
from msgspec.structs import replace

from queue_runtime_broker.store.memory import MemoryStore
from queue_runtime_broker.store.outbox import OutboxCounts
from queue_runtime_broker.store.protocol import Append, Head, Verdict
from tests.support.outbox import new_queue, qrt_send
from tests.support.stores import Stream, eventually

ACCEPTED, CONFLICT = Verdict.ACCEPTED, Verdict.CONFLICT


@pytest.fixture
def url(kind, request):
    return "memory://" if kind == "memory" else request.getfixturevalue(f"{kind}_url")


@pytest.fixture
async def store(url, opened):
    return await opened(url)


@pytest.fixture
async def queue(store):
    return await new_queue(store)


@pytest.fixture
def send(url, store):
    async def send_each(queue, *bodies):
        for body in bodies:
            if url == "memory://":
                row = store.database.outbox.new_row(queue.name, body, "id", store.now())
                store.database.commit_outbox([row])
            else:
                await qrt_send(url, queue.name, body)

    return send_each


async def bodies(store, max_rows=99, max_bytes=999, held_back=()):
    return [row.body for row in await store.read_outbox(max_rows, max_bytes, held_back)]


async def ids(store):
    return [row.id for row in await store.read_outbox(99, 999)]


async def unlocked(store, appends):
    return (await store.append(appends))[-1]


async def locked(store, appends):
    async with store.locked([append.stream for append in appends]) as transaction:
        return await transaction.commit(appends)


async def test_a_batch_is_the_first_rows_that_fit(store, queue, send):
    await send(queue, b"aaa", b"bbb", b"c")
    assert await bodies(store) == [b"aaa", b"bbb", b"c"]
    assert await bodies(store, max_rows=2) == await bodies(store, max_bytes=6) == [b"aaa", b"bbb"]
    assert await bodies(store, max_bytes=5) == await bodies(store, max_bytes=1) == [b"aaa"]


async def test_a_backlog_does_not_starve_another_queue(store, queue, send):
    await send(queue, b"1", b"2", b"3")
    await send(await new_queue(store), b"other")
    assert await bodies(store, max_rows=2) == [b"1", b"other"]


async def test_a_held_back_queue_is_passed_over_until_it_is_not(store, queue, send):
    await send(queue, b"held")
    assert await bodies(store, held_back={queue.name}) == []
    await send(await new_queue(store), b"other")
    assert await bodies(store, held_back={queue.name}) == [b"other"]
    assert await bodies(store) == [b"held", b"other"]


@pytest.mark.parametrize("commit", [unlocked, locked])
async def test_an_append_takes_its_rows_only_if_all_are_there(store, queue, send, commit):
    await send(queue, b"1", b"2", b"3")
    first, second, _ = await ids(store)
    assert await commit(store, [replace(queue.next(), outbox_ids=[first])]) is ACCEPTED
    late = Stream(store)
    assert await commit(store, [replace(late.next(), outbox_ids=[second, first])]) is CONFLICT
    assert await bodies(store) == [b"2", b"3"]
    assert await late.stored() == []


@pytest.mark.parametrize("commit", [unlocked, locked])
async def test_a_conflict_in_its_link_leaves_an_appends_rows(store, queue, send, commit):
    await send(queue, b"1")
    stale = Append(Stream(store).id, Head(9, b""), link=1)
    taking = replace(queue.next(), outbox_ids=await ids(store), link=1)
    assert await commit(store, [stale, taking]) is CONFLICT
    assert await bodies(store) == [b"1"]


async def test_one_call_cannot_take_a_row_twice(store, queue, send):
    await send(queue, b"1")
    appends = [replace(Stream(store).next(), outbox_ids=await ids(store)) for _ in range(2)]
    assert await store.append(appends) == [ACCEPTED, CONFLICT]


async def test_an_id_is_not_used_again(store, queue, send):
    await send(queue, b"1")
    taken = await ids(store)
    assert await store.append([Append(queue.id, queue.head, outbox_ids=taken)]) == [ACCEPTED]
    await send(queue, b"2")
    (later,) = await ids(store)
    assert later > taken[0]


async def test_two_drainers_send_each_row_once(store, queue, send, url, opened):
    other = MemoryStore(None, store.database) if url == "memory://" else await opened(url)
    await send(queue, *(b"%d" % n for n in range(12)))
    sent = []

    async def drain(drainer):
        while rows := await drainer.read_outbox(2, 999):
            await asyncio.sleep(0)
            append = replace(Stream(drainer).next(), outbox_ids=[row.id for row in rows])
            if await drainer.append([append]) == [ACCEPTED]:
                sent.extend(int(row.body) for row in rows)

    await asyncio.gather(drain(store), drain(other))
    assert sorted(sent) == list(range(12))


async def test_a_refused_row_is_listed_and_no_longer_waits(store, queue, send):
    await send(queue, b"bad", b"good")
    bad, good = await store.read_outbox(9, 99)
    assert await store.refuse_outbox([bad.id, 999], "why\0\ud800") == 1
    assert await store.read_outbox(9, 99) == [good]
    assert await store.append([replace(queue.next(), outbox_ids=[bad.id])]) == [CONFLICT]
    (listed,) = await store.list_refused()
    assert listed[:6] == (bad.id, queue.name, bad.message_id, None, 3, bad.created_at)
    assert listed.reason == "why??"
    counts = OutboxCounts(1, good.created_at, 1, bad.created_at)
    assert await store.count_outbox() == {queue.name: counts}


async def test_refused_rows_are_listed_by_page_and_by_queue(store, queue, send):
    await send(queue, b"1", b"2")
    await send(await new_queue(store), b"3")
    await store.refuse_outbox(refused := await ids(store), "why")
    assert [row.id for row in await store.list_refused(queue.name)] == refused[:2]
    assert [row.id for row in await store.list_refused(after=refused[0], limit=1)] == [refused[1]]


async def test_a_retried_row_waits_again_in_its_old_place(store, queue, send):
    await send(queue, b"1", b"2")
    rows = await store.read_outbox(9, 99)
    await store.refuse_outbox([rows[0].id], "why")
    assert await bodies(store) == [b"2"]
    assert await store.retry_refused([row.id for row in rows]) == 1
    assert await store.read_outbox(9, 99) == rows
    assert await store.list_refused() == []


async def test_only_refused_rows_can_be_deleted(store, queue, send):
    await send(queue, b"1", b"2")
    both = await ids(store)
    await store.refuse_outbox(both[:1], "why")
    assert await store.delete_refused(both) == 1
    assert (await bodies(store), await store.list_refused()) == ([b"2"], [])


@pytest.mark.parametrize("kind", ["memory", "sqlite"])
async def test_an_applications_commit_calls_the_watchers(store, queue, send):
    heard = []
    store.watch(heard.append)
    await send(queue, b"1")
    await eventually(lambda: None in heard)
