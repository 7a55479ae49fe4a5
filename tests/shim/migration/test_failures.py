"""Refusals, outages and locks left behind."""

import asyncio
import time
from unittest.mock import patch

import pytest

import queue_runtime as qr
from queue_runtime import migration
from queue_runtime._client.client import connection_of
from queue_runtime._providers.sqs.queue_reader import SqsQueueReader
from queue_runtime.migration.endpoint import MigrationEndpoint
from queue_runtime.migration.sources import open_source_queues
from tests.support import migration as m

LARGE = "0" * 2000


async def inner(client):
    return (await connection_of(client).unencrypted()).inner


@pytest.mark.parametrize("kind", ["broker", "azure", "sqs"])
async def test_a_refused_message_stays_with_its_session_however_often_it_is_tried(connect, kind):
    source, target = await connect(kind), await connect("memory")
    messages = m.numbered(2, 4)
    messages[2].body = LARGE.encode() + b"1"
    await m.fill(source, "ordered", messages, sessions=True, max_delivery_count=1)
    plain = [qr.Message(LARGE, message_id="large"), qr.Message("fits")]
    await m.fill(source, "plain", plain, max_delivery_count=1)
    for name in ("ordered", "plain"):
        await m.fill(target, name, [], sessions=name == "ordered", max_message_bytes=1000)

    for _ in range(2):
        reports = await migration.migrate(source, target, accept_losses=True)
        assert [[x.message_id for x in r.refusals] for r in reports] == [["s0-1"], ["large"]]
        assert [(r.left, r.complete, r.error) for r in reports] == [
            (3, False, None),
            (1, False, None),
        ]

    assert "max_message_bytes" in reports[0].refusals[0].reason
    assert m.by_session(await target.queue("ordered").peek(9)) == {"s0": [0], "s1": [0, 1, 2, 3]}
    for name in ("ordered", "plain"):
        assert (await source.queue(name).stats()).dead_lettered == 0
        await target.update_queue(qr.QueueDefinition(name, sessions=name == "ordered"))
    assert all(r.complete for r in await migration.migrate(source, target, accept_losses=True))
    assert m.by_session(await target.queue("ordered").peek(9)) == m.in_order(2, 4)
    assert [queue.max_delivery_count for queue in await source.list_queues()] == [1, 1]


async def test_a_full_target_stops_the_queue_and_gives_back_the_rest(connect):
    source, target = await connect("memory"), await connect("memory")
    await m.fill(source, "q", m.numbered(1, 20), max_delivery_count=1)
    await m.fill(target, "q", [], max_messages=5)

    (report,) = await migration.migrate(source, target)

    assert (report.moved, report.left, "max_messages" in report.error) == (5, 15, True)
    rest = await m.take(source.queue("q"), 15)
    assert [(int(x.body), x.delivery_count) for x in rest] == [(n, 1) for n in range(5, 20)]


async def test_an_outage_longer_than_a_lock_costs_nothing(connect):
    source, target = await connect("memory"), await connect("memory", retry=False)
    await m.fill(source, "q", m.numbered(1, 5), lock_duration=1.5, max_delivery_count=1)
    provider, ends = await inner(target), time.monotonic() + 2
    send = provider.send

    async def unreliable(*arguments):
        if time.monotonic() < ends:
            raise qr.ConnectionFailed("down")
        return await send(*arguments)

    with patch.object(provider, "send", unreliable):
        (report,) = await migration.migrate(source, target)

    assert (report.waiting, report.repeats, report.complete) == (5, 0, True)
    assert [x.delivery_count for x in await target.queue("q").peek(9)] == [0] * 5


@pytest.mark.parametrize("kind", ["memory", "sqs", "azure"])
async def test_what_reached_the_target_before_a_crash_is_not_repeated(connect, kind):
    source, target = await connect("memory"), await connect(kind)
    twins = [qr.Message(str(n), message_id="same", session_id="s") for n in (0, 0, 1)]
    await m.fill(source, "q", twins, sessions=True)
    await m.fill(target, "q", [], sessions=True, duplicate_window=300)

    with patch.object(await inner(source), "settle", side_effect=qr.Unauthorized("cut off")):
        (report,) = await migration.migrate(source, target, accept_losses=True)
    assert (report.error, report.left) == ("cut off", 3)
    (report,) = await migration.migrate(source, target, accept_losses=True)

    assert (report.complete, report.at_target) == (True, 3)
    assert m.by_session(await m.take_sessions(target.queue("q"), 3)) == {"s": [0, 0, 1]}


async def test_repeats_that_standard_sqs_let_in_are_dropped_by_the_next_move(connect):
    source, sqs, target = await connect("memory"), await connect("sqs"), await connect("memory")
    await m.fill(source, "q", m.numbered(1, 3), lock_duration=2)
    with patch.object(await inner(source), "settle", side_effect=qr.Unauthorized("cut off")):
        await migration.migrate(source, sqs, accept_losses=True)
    await migration.migrate(source, sqs, accept_losses=True)

    (report,) = await migration.migrate(sqs, target)

    assert (report.waiting, report.repeats, report.at_target) == (3, 3, 3)


async def test_a_run_waits_for_a_lock_that_someone_left(connect):
    source, target = await connect("memory"), await connect("memory")
    await m.fill(
        source, "q", m.numbered(2, 2), sessions=True, lock_duration=2, max_delivery_count=1
    )
    await m.set_state(source.queue("q"), "idle", b"state")
    await (await source.queue("q").accept_session("s0")).receive()
    await source.queue("q").accept_session("idle")

    (report,) = await migration.migrate(source, target)

    assert (report.waiting, report.dead_letters, report.session_states) == (4, 0, 1)
    assert m.by_session(await target.queue("q").peek(9)) == m.in_order(2, 2)


async def test_a_state_that_a_consumer_still_holds_counts_as_left(connect):
    source, target = await connect("memory"), await connect("memory")
    await m.fill(source, "q", [], sessions=True)
    async with await source.queue("q").accept_session("s") as session:
        await session.set_state(b"x")
        (report,) = await migration.migrate(source, target, wait=0)
    assert (report.left, report.complete) == (1, False)


async def test_another_state_at_the_target_is_not_overwritten(connect):
    source, target = await connect("memory"), await connect("memory")
    for client, state in ((source, b"old"), (target, b"new")):
        await m.fill(client, "q", m.numbered(2, 1) if client is source else [], sessions=True)
        await m.set_state(client.queue("q"), "s0", state)

    (report,) = await migration.migrate(source, target)

    assert [(x.message_id, x.session_id) for x in report.refusals] == [(None, "s0")]
    assert (report.waiting, report.left) == (1, 2)
    assert [await m.state_of(c.queue("q"), "s0") for c in (source, target)] == [b"old", b"new"]


async def test_a_message_abandoned_with_a_delay_keeps_its_session_behind_it(connect):
    source, target = await connect("memory"), await connect("memory")
    await m.fill(source, "q", m.numbered(1, 3), sessions=True)
    async with await source.queue("q").accept_session() as session:
        await session.abandon((await session.receive())[0], delay=600)

    (report,) = await migration.migrate(source, target, wait=0)

    assert (report.moved, report.left) == (0, 3)


async def test_plain_sqs_gets_no_scheduled_message_of_a_session_early(connect):
    source, target = await connect("memory"), await connect("sqs")
    messages = [qr.Message("1", session_id="s", delay=600), qr.Message("0", session_id="s")]
    await m.fill(source, "q", messages, sessions=True)

    (report,) = await migration.migrate(source, target, accept_losses=True)

    assert (report.waiting, report.scheduled, report.left) == (1, 0, 1)


async def test_a_long_schedule_leaves_sqs_still_scheduled(connect):
    source, target = await connect("sqs"), await connect("memory")
    await m.fill(source, "q", [])
    with patch("queue_runtime._protocols.sqs.limits.LONGEST_DELAY_SECONDS", 0):
        await source.queue("q").send(qr.Message("x", delay=3600))

    (report,) = await migration.migrate(source, target)

    (moved,) = await target.queue("q").peek()
    assert (report.scheduled, moved.state) == (1, "scheduled")
    assert moved.scheduled_for.timestamp() == pytest.approx(time.time() + 3600, abs=120)


async def test_the_rate_is_kept_and_a_stop_leaves_nothing_locked(connect):
    source, target = await connect("memory"), await connect("memory")
    await m.fill(source, "q", m.numbered(4, 500), sessions=True)
    stop, started = asyncio.Event(), time.monotonic()

    def on_progress(report):
        if report.moved >= 50 and not stop.is_set():
            on_progress.took = time.monotonic() - started
            stop.set()

    (report,) = await migration.migrate(
        source, target, rate=100, stop=stop, on_progress=on_progress
    )

    assert on_progress.took >= 0.4
    stats = await source.queue("q").stats()
    assert (stats.locked, stats.active, report.left) == (0, 2000 - report.moved, stats.active)
    assert (await source.get_queue("q")).max_delivery_count == 10


@pytest.mark.parametrize("kind", ["memory", "sqs"])
async def test_a_run_that_stops_early_leaves_the_limit_as_a_crash_left_it(connect, kind):
    source, target = await connect(kind), await connect("memory")
    await m.fill(source, "q", [qr.Message("x")], max_delivery_count=1)
    # What a crash leaves, once its lock has run out.
    ((source_queue, _),) = await open_source_queues(await MigrationEndpoint.of(source), ["q"])
    await source_queue.lift_limit()
    await source.queue("q").abandon((await source.queue("q").receive(wait=10))[0])
    (stop := asyncio.Event()).set()

    (report,) = await migration.migrate(source, target, stop=stop)

    assert ["stays lifted" in note for note in report.notes] == [True]
    (report,) = await migration.migrate(source, target)
    assert (report.waiting, report.dead_letters, report.notes) == (1, 0, [])
    assert (await source.get_queue("q")).max_delivery_count == 1


@pytest.mark.parametrize("kind", ["azure", "sqs"])
@pytest.mark.parametrize("partly", [False, True])
async def test_lost_locks_neither_end_a_run_nor_leave_the_limit_lifted(connect, kind, partly):
    source, target = await connect(kind), await connect("memory")
    await m.fill(source, "q", m.numbered(1, 2), sessions=True, max_delivery_count=1)
    owner, name = (SqsQueueReader, "complete") if kind == "sqs" else (await inner(source), "settle")
    lost = qr.LockLost("too slow")
    errors, complete = [qr.BatchFailed("", [None, lost]) if partly else lost], getattr(owner, name)

    async def late(*arguments):
        if errors:
            raise errors.pop()
        await complete(*arguments)

    with patch.object(owner, name, late):
        (report,) = await migration.migrate(source, target)

    assert (report.error, report.left, report.at_target, report.notes) == (None, 0, 2, [])
    assert (await source.get_queue("q")).max_delivery_count == 1


async def test_a_scheduled_message_does_not_overtake_a_session_that_cannot_move_yet(connect):
    source, target = await connect("memory"), await connect("memory")
    later = [qr.Message("1", session_id=name, delay=20) for name in ("s0", "free")]
    await m.fill(source, "q", later + m.numbered(1, 1), sessions=True)

    async with await source.queue("q").accept_session("s0"):
        await migration.migrate(source, target, wait=0)
    assert m.by_session(await target.queue("q").peek(9)) == {"free": [1]}

    (report,) = await migration.migrate(source, target)
    assert (report.waiting, report.scheduled, report.complete) == (1, 1, True)


@pytest.mark.parametrize("kind", ["memory", "azure"])
async def test_a_run_waits_for_a_deferred_message_that_a_crash_left_locked(connect, kind):
    source, target = await connect(kind), await connect("memory")
    await m.fill(source, "q", [qr.Message("x")], lock_duration=2)
    queue = source.queue("q")
    (message,) = await queue.receive(wait=10)
    await queue.defer(message)
    await queue.receive_deferred([message.sequence_number])

    (report,) = await migration.migrate(source, target)

    assert (report.deferred, report.complete) == (1, True)
