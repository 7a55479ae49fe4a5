"""What the engine may rely on, whichever store it is given."""

import asyncio
import secrets

import pytest
from msgspec.structs import replace

from queue_runtime.errors import ConnectionFailed, QueueExists, Throttled
from queue_runtime_broker.store import common
from queue_runtime_broker.store.protocol import EMPTY_HEAD, Append, BodyRow, Head, Verdict
from queue_runtime_broker.store.sql import procedures
from tests.support.stores import Stream, eventually

ACCEPTED, CONFLICT = Verdict.ACCEPTED, Verdict.CONFLICT


@pytest.fixture
async def store(connect):
    return await connect()


@pytest.fixture
def stream(store):
    return Stream(store)


@pytest.fixture
def name():
    return f"q{secrets.token_hex(6)}"


@pytest.fixture
def short_steps(monkeypatch):
    monkeypatch.setattr(procedures, "ROWS_PER_STEP", 2)


def body(number, revision=0, message_id=None):
    return BodyRow(number, revision, message_id, b"\0\xff%d.%d" % (number, revision))


async def test_rows_come_back_byte_for_byte(store, stream):
    await stream.write('{"v": 1,  "events": [{"type": "é\\u0000"}]}'.encode())
    await stream.write()
    assert await stream.stored() == stream.rows
    assert await store.read_log(stream.id, 2, 1000) == stream.rows[1:]
    assert await store.read_log(stream.id, 3, 1000) == []
    assert await store.heads([stream.id, Stream(store).id]) == {stream.id: stream.head}


async def test_nothing_to_do_is_no_error(store, stream):
    assert await store.append([]) == []
    assert await store.heads([]) == {}
    assert await store.read_bodies(stream.id, []) == []


async def test_each_stream_of_an_append_has_its_own_verdict(store):
    good, stale, forked, compared = (Stream(store) for _ in range(4))
    late = stale.next(bodies=[body(1)], marks=[7])
    await stale.write()
    await forked.write()
    wrong_checksum = replace(forked.next(), expected=Head(1, b"other"))
    fresh = good.next(bodies=[body(1)], marks=[7])

    verdicts = await store.append([late, fresh, wrong_checksum, Append(compared.id, EMPTY_HEAD)])

    assert verdicts == [CONFLICT, ACCEPTED, CONFLICT, ACCEPTED]
    assert await store.read_marked(good.id, 7, 1, 9) == [fresh.row]
    assert await store.read_bodies(good.id, [1]) == [body(1)]
    assert await stale.stored() == stale.rows
    assert await store.read_bodies(stale.id, [1]) == []
    assert await store.read_marked(stale.id, 7, 1, 9) == []
    assert await compared.stored() == []


async def test_one_of_many_racing_appends_wins(connect, stream):
    stores = [await connect() for _ in range(3)]
    verdicts = await asyncio.gather(*(store.append([stream.next()]) for store in stores))
    assert verdicts.count([ACCEPTED]) == 1
    assert len(await stream.stored()) == 1


async def test_comparing_a_head_needs_no_lock(connect, store, stream):
    await stream.write()
    async with (await connect()).locked([stream.id]):
        assert await store.append([Append(stream.id, stream.head)]) == [ACCEPTED]
        assert await store.append([Append(stream.id, EMPTY_HEAD)]) == [CONFLICT]


async def test_no_append_gets_past_a_held_lock(kind, connect, store, stream):
    held, intruding = stream.next(), stream.next()
    async with (await connect()).locked([stream.id]) as transaction:
        intruder = asyncio.create_task(store.append([intruding]))
        await asyncio.wait([intruder], timeout=0.1 if kind == "sqlite" else None)
        assert await transaction.commit([held]) is ACCEPTED
    assert await intruder == [CONFLICT if kind == "sqlite" else Verdict.BUSY]
    assert await stream.stored() == [held.row]


async def test_locks_make_contending_writers_take_turns(connect, stream):
    other = Stream(stream.store)

    async def write_five(store, streams):
        mine = Stream(store)
        mine.id = stream.id
        for _ in range(5):
            async with store.locked(streams) as transaction:
                mine.rows = await transaction.read_log(stream.id, 1, 2**20)
                assert await transaction.commit([mine.next()]) is ACCEPTED

    first, second = await connect(), await connect()
    await asyncio.gather(
        write_five(first, [stream.id, other.id]),
        write_five(first, [stream.id]),
        write_five(second, [other.id, stream.id]),
    )
    assert len(await stream.stored()) == 15


async def test_the_wait_for_a_lock_is_bounded(connect, store, stream, monkeypatch):
    async with (await connect()).locked([stream.id]):
        with monkeypatch.context() as patch, pytest.raises(Throttled, match="lock"):
            patch.setattr(common, "LOCK_WAIT_SECONDS", 0.05)
            await store.write_slice(stream.id, 1, 0, b"")
    await store.write_slice(stream.id, 1, 0, b"")


async def test_a_cancelled_waiter_leaves_no_lock_behind(connect, store, stream):
    other = await connect()
    async with other.locked([stream.id]):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.05), store.locked([stream.id]):
                pytest.fail("the lock was granted twice")
    for each in (other, store):
        async with each.locked([stream.id]) as transaction:
            assert await transaction.read_log(stream.id, 1, 1) == []


async def test_a_transaction_is_all_or_nothing(store, stream):
    other = Stream(store)
    stale = other.next()
    await other.write()
    async with store.locked([stream.id, other.id]) as transaction:
        assert await transaction.commit([stream.next(bodies=[body(1)]), stale]) is CONFLICT
    assert await stream.stored() == []
    assert await store.read_bodies(stream.id, [1]) == []


async def test_reading_the_log_is_bounded_by_bytes_but_gives_two_rows(store, stream):
    for _ in range(6):
        await stream.write(b'{"v":1,"events":[]}'.ljust(100))
    assert await store.read_log(stream.id, 1, 0) == stream.rows[:2]
    assert await store.read_log(stream.id, 2, 300) == stream.rows[1:4]
    assert await store.read_log(stream.id, 2, 301) == stream.rows[1:5]


async def test_reading_the_log_is_bounded_by_rows(store, stream):
    for _ in range(1001):
        await stream.write()
    assert await stream.stored() == stream.rows[:1000]


async def test_marked_rows(store, stream):
    low, high = -(2**63), 2**63 - 1
    for marks in ([low], {low, high}, [], [low]):
        await stream.write(marks=marks)
    first, second, _, fourth = stream.rows
    assert await store.read_marked(stream.id, low, 1, 9) == [first, second, fourth]
    assert await store.read_marked(stream.id, low, 2, 1) == [second]
    assert await store.read_marked(stream.id, high, 3, 9) == []


async def test_position_at_a_time(store, stream):
    assert await store.position_at(stream.id, 10) is None
    for time in (10, 20, 20, 20, 30, 40, 40):
        await stream.write(time=time)
    times = (9, 10, 19, 20, 39, 40, 10**15)
    assert [await store.position_at(stream.id, t) for t in times] == [None, 1, 1, 4, 5, 7, 7]
    await store.prune_log(stream.id, await stream.snapshot(5))
    assert [await store.position_at(stream.id, t) for t in times] == [*[None] * 4, 5, 7, 7]


async def test_bodies_and_their_revisions(store, stream):
    await stream.write(bodies=[body(1, 0, "a"), body(2, 0, "'é"), body(-1), body(3, 0, "a")])
    await stream.write(bodies=[body(1, 1), body(4, 0, "a")])
    await Stream(store).write(bodies=[body(5, 0, "a")])
    found = await store.read_bodies(stream.id, [1, -1, 1, 99])
    assert sorted(found, key=lambda row: row.data) == [body(-1), body(1, 0, "a"), body(1, 1)]
    assert await store.find_messages(stream.id, "a", 2) == [3, 4]
    assert await store.find_messages(stream.id, "'é", 9) == [2]
    assert await store.find_messages(stream.id, "\0\ud800", 9) == []
    assert await store.body_numbers(stream.id, -(2**63), 2**63, 3) == [-1, 1, 2]
    assert await store.body_numbers(stream.id, 1, 4, 9) == [2, 3]


async def test_a_full_batch_and_a_large_body(store, stream):
    bodies = [BodyRow(n, 0, f"m{n}", bytes([n % 256]) * 1024) for n in range(1, 1001)]
    bodies.append(BodyRow(1001, 0, "large", secrets.token_bytes(3_000_000)))
    await stream.write(bodies=bodies, marks=range(1000))
    found = await store.read_bodies(stream.id, range(1, 1002))
    assert sorted(found, key=lambda row: row.number) == bodies


async def test_the_catalog(store, name):
    upper, lower = Stream(store), Stream(store)
    upper_row = await upper.change_catalog("create", f"{name}-B")
    assert await store.find_queue(f"{name}-b") is None
    assert await store.find_queues_in_any_case([f"{name}-b"]) == [upper_row]
    await lower.change_catalog("create", f"{name}-b")
    lower_row = await lower.change_catalog("update", f"{name}-b", b'{"ttl":1}')
    assert set(await store.find_queues_in_any_case([f"{name}-b"])) == {upper_row, lower_row}
    last_row = await Stream(store).change_catalog("create", f"{name}-a")
    listed = [row for row in await store.list_queues() if row.name.startswith(name)]
    assert listed == [upper_row, last_row, lower_row]
    assert await store.find_queue("\0\ud800") is None


async def test_a_name_goes_to_one_of_its_racing_creators(connect, name):
    streams = [Stream(await connect()) for _ in range(3)]
    creations = (stream.change_catalog("create", name) for stream in streams)
    outcomes = await asyncio.gather(*creations, return_exceptions=True)
    assert sum(isinstance(outcome, QueueExists) for outcome in outcomes) == 2
    assert sorted([len(await stream.stored()) for stream in streams]) == [0, 0, 1]


async def test_erasing_leaves_the_last_row_only(store, stream, name, short_steps):
    await stream.change_catalog("create", name)
    for number in range(1, 6):
        await stream.write(bodies=[body(number, 0, "a"), body(-number)], marks=[1])
    info = await stream.snapshot(3)
    await store.erase(stream.id)
    assert await stream.stored() == stream.rows, "a live queue is not erased"

    await stream.change_catalog("delete", name)
    successor = await Stream(store).change_catalog("create", name)
    assert stream.id in await store.unerased_streams()
    await store.erase(stream.id)

    assert stream.id not in await store.unerased_streams()
    assert await stream.stored() == stream.rows[-1:]
    assert await store.body_numbers(stream.id, -99, 99, 99) == []
    assert await store.read_marked(stream.id, 1, 1, 9) == []
    assert await store.list_snapshots(stream.id) == []
    assert await store.read_slice(stream.id, info.id, 0) is None
    assert await store.find_queue(name) == successor


async def test_snapshots_are_listed_by_position_once_published(store, stream):
    await stream.write()
    await stream.write()
    later, earlier = await stream.snapshot(2), await stream.snapshot(1)
    await store.write_slice(stream.id, 9, 0, b"unpublished")
    assert await store.publish_snapshot(stream.id, later), "a retry is harmless"
    assert await store.list_snapshots(stream.id) == [earlier, later]
    assert await store.read_slice(stream.id, later.id, 0) == b"state"
    assert await store.read_slice(stream.id, later.id, 1) is None


@pytest.mark.parametrize("flaw", [{"slices": 2}, {"head": Head(1, b"x")}, {"head": Head(2, b"")}])
async def test_a_flawed_snapshot_is_dropped(store, stream, flaw):
    await stream.write()
    info = replace(stream.describe_snapshot(1), **flaw)
    await store.write_slice(stream.id, info.id, 0, b"state")
    assert not await store.publish_snapshot(stream.id, info)
    assert await store.list_snapshots(stream.id) == []
    assert await store.read_slice(stream.id, info.id, 0) is None


async def test_slices_abandoned_for_an_hour_are_dropped(store, stream, clock):
    await stream.write()
    published = await stream.snapshot(1)
    await store.write_slice(stream.id, 1, 0, b"abandoned")
    clock.advance(3601)
    await store.write_slice(stream.id, 2, 0, b"under way")
    await stream.snapshot(1)
    found = [await store.read_slice(stream.id, id, 0) for id in (published.id, 1, 2)]
    assert found == [b"state", None, b"under way"]


async def test_pruning_keeps_its_base(store, stream, short_steps):
    for number in range(1, 9):
        await stream.write(bodies=[body(number, 0, "a"), body(number, 1)], marks=[1, 10 + number])
    old, base, new = [await stream.snapshot(position) for position in (2, 6, 7)]

    assert await store.prune_log(stream.id, base)
    assert await store.delete_bodies(stream.id, base, [1, 2, 4])

    assert await stream.stored() == stream.rows[5:]
    assert await store.read_marked(stream.id, 1, 1, 2) == stream.rows[5:7]
    assert await store.list_snapshots(stream.id) == [base, new]
    assert await store.read_slice(stream.id, old.id, 0) is None
    assert await store.body_numbers(stream.id, 0, 99, 99) == [3, 5, 6, 7, 8]
    assert await store.find_messages(stream.id, "a", 99) == [3, 5, 6, 7, 8]
    assert not await store.delete_snapshot(stream.id, base.id)
    await stream.snapshot(6)
    assert await store.delete_snapshot(stream.id, base.id)
    assert await store.delete_snapshot(stream.id, new.id)


async def test_nothing_is_pruned_without_a_published_base(store, stream):
    await stream.write(bodies=[body(1)])
    await stream.write()
    base = await stream.snapshot(2)
    assert await store.delete_snapshot(stream.id, base.id)
    assert not await store.prune_log(stream.id, base)
    assert not await store.delete_bodies(stream.id, base, [1])
    assert await stream.stored() == stream.rows
    assert await store.read_bodies(stream.id, [1]) == [body(1)]


async def test_a_writer_that_fell_behind_pruning_conflicts(store, stream):
    await stream.write()
    late = stream.next()
    await stream.write()
    await stream.write()
    await store.prune_log(stream.id, await stream.snapshot(3))
    assert await store.append([late]) == [CONFLICT]


async def test_watchers_hear_of_other_processes_commits(kind, connect, stream, name):
    heard = []
    (await connect()).watch(heard.append)
    if kind == "postgres":
        await eventually(lambda: None in heard)
    for commit in (stream.write, lambda: stream.change_catalog("create", name)):
        heard.clear()
        await commit()
        await eventually(lambda: (None if kind == "sqlite" else stream.id) in heard)


async def test_watchers_do_not_hear_of_their_own_commits(kind, store, stream):
    heard = []
    store.watch(heard.append)
    if kind == "postgres":
        await eventually(lambda: heard)
    heard.clear()
    await stream.write()
    await asyncio.sleep(0.15)
    assert heard == []


async def test_time_is_the_injected_clocks(store, clock):
    clock.advance(1.5)
    assert store.now() == 1_000_001_500


async def test_a_closed_store_refuses(store, stream):
    await store.ping()
    await store.close()
    for call in (store.ping, stream.write, store.list_queues):
        with pytest.raises(ConnectionFailed, match="closed"):
            await call()
