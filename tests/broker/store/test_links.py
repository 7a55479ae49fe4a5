"""Linked appends, in every store and at both format levels."""

import asyncpg
import pytest
from msgspec.structs import replace

from queue_runtime_broker.store.memory import MemoryDatabase, MemoryStore
from queue_runtime_broker.store.protocol import Append, BodyRow, Head, Verdict
from tests.support.stores import Stream

ACCEPTED, CONFLICT, BUSY = Verdict.ACCEPTED, Verdict.CONFLICT, Verdict.BUSY
STALE = Head(9, b"stale")


@pytest.fixture(params=[1, 2])
async def store(request, kind, opened, load_level_1):
    if kind == "memory":
        database = MemoryDatabase()
        database.format_level = request.param
        return MemoryStore(None, database)
    if request.param == 1:
        return await opened(load_level_1(kind))
    url = request.getfixturevalue("sqlite_url" if kind == "sqlite" else "shared_postgres_url")
    return await opened(url)


def linked(stream, link, **changes):
    return replace(stream.next(bodies=[BodyRow(1, 0, "id", b"x")], marks=[1]), link=link, **changes)


async def written(streams):
    """For each stream, how many log rows, bodies and marks it has."""
    return [
        len(await each.stored())
        + len(await each.store.read_bodies(each.id, [1]))
        + len(await each.store.read_marked(each.id, 1, 1, 9))
        for each in streams
    ]


async def test_a_conflict_stops_its_own_link_only(store):
    a, b, c, d, e, f = streams = [Stream(store) for _ in range(6)]
    appends = [linked(a, 1), linked(b, 2**62), linked(c, 0), linked(d, 1, expected=STALE)]
    appends += linked(e, 2**62), linked(f, 0, expected=STALE)
    verdicts = await store.append(appends)
    assert verdicts == [CONFLICT, ACCEPTED, ACCEPTED, CONFLICT, ACCEPTED, CONFLICT]
    assert await written(streams) == [0, 3, 3, 0, 3, 0]


async def test_a_member_without_a_row_guards_its_link(store):
    target, compared = Stream(store), Stream(store)
    appends = [linked(target, 1), Append(compared.id, STALE, link=1)]
    assert await store.append(appends) == [CONFLICT] * 2
    appends[1] = Append(compared.id, compared.head, link=1)
    assert await store.append(appends) == [ACCEPTED] * 2
    assert await written([target, compared]) == [3, 0]


# SQLite has one lock for all streams, so an append waits for it and is never BUSY.
@pytest.mark.parametrize("kind", ["memory", "postgres"])
@pytest.mark.parametrize("has_row", [True, False])
async def test_a_busy_member_is_worse_than_a_conflict(store, has_row):
    free, stale, held = streams = [Stream(store) for _ in range(3)]
    last = linked(held, 1) if has_row else Append(held.id, held.head, link=1)
    async with store.locked([held.id]):
        verdicts = await store.append([linked(free, 1), linked(stale, 1, expected=STALE), last])
    assert verdicts == [BUSY] * 3
    assert await written(streams) == [0, 0, 0]


@pytest.mark.parametrize("kind", ["postgres"])
async def test_a_wrong_time_stops_the_whole_link(store):
    timely, late = streams = [Stream(store), Stream(store)]
    appends = [linked(timely, 1), replace(late.next(time=1), link=1)]
    assert await store.append(appends) == [Verdict.CLOCK] * 2
    assert await written(streams) == [0, 0]


async def test_a_link_is_one_statement_on_postgresql(shared_postgres_url, opened, monkeypatch):
    store = await opened(shared_postgres_url)
    monkeypatch.delattr(asyncpg.Connection, "execute")  # BEGIN and COMMIT would need it.
    appends = [linked(Stream(store), 1), linked(Stream(store), 1)]
    assert await store.append(appends) == [ACCEPTED] * 2
