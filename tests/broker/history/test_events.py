import asyncio
import re
from datetime import datetime, timedelta
from typing import get_args

import pytest

import queue_runtime as qr
from queue_runtime._model.arguments import Relay
from queue_runtime_broker.core import events as ev
from queue_runtime_broker.history import long_reads, messages, sessions
from queue_runtime_broker.history.events import _TYPES
from tests.support.documents import ROOT


def types(events):
    return [event.type for event in events]


async def whole_log(queue, **start):
    page = await queue.log(**start)
    events = page.events
    while page.more:
        page = await queue.log(cursor=page.cursor)
        events += page.events
    return events


def test_every_stored_event_is_told_or_left_out_on_purpose():
    untold = set(get_args(ev.AnyEvent)) - _TYPES.keys() - {ev.Removed}
    assert untold == {ev.OutcomeRecorded, ev.Touched, ev.Deleted, ev.RunsEnabled}
    manual = (ROOT / "docs/history.md").read_text()
    assert [name for name in _TYPES.values() if f"`{name}`" not in manual] == []


async def test_a_message_that_arrived_deferred_keeps_the_deliveries_it_had_used(broker):
    queue = await broker.queue()
    relay = Relay("key", 60, deliveries_used=2, deferred=True)
    sent = await broker.provider.send(queue.name, [qr.Message("x", message_id="m")], None, [relay])
    (message,) = await queue.receive_deferred(sent)
    assert (await queue.history("m"))[-1].details["delivery_count"] == message.delivery_count == 3


async def test_a_message_tells_its_whole_life_and_no_neighbours(broker_on_each_store):
    broker = broker_on_each_store
    queue = await broker.queue(duplicate_window=600, lock_duration=10, max_delivery_count=3)
    start = broker.advance()
    await queue.send_batch([qr.Message(name, message_id=name) for name in ("before", "m")])
    await queue.send(qr.Message("again", message_id="m"))
    before, message = await queue.receive(2)
    await queue.complete(before)
    broker.advance()
    await queue.renew(message)
    broker.advance(11)
    await queue.abandon((await queue.receive())[0], delay=5)
    broker.advance(5)
    await queue.dead_letter((await queue.receive())[0], "R" * 200, "no such customer")
    await queue.dead_letters.abandon((await queue.dead_letters.receive())[0])
    await queue.dead_letters.redrive()
    await queue.complete((await queue.receive())[0])
    await queue.send(qr.Message("late", message_id="m"))

    events = await queue.history("m")
    assert " ".join(types(events)) == (
        "sent duplicate delivered renewed lock_expired delivered abandoned activated delivered "
        "dead_lettered delivered abandoned redriven delivered completed duplicate"
    )
    assert {(event.message_id, event.sequence_number) for event in events} == {("m", 2)}
    assert (events[0].time, events[0].protocol, events[4].protocol) == (start, "embedded", None)
    assert events[3].until == start + timedelta(seconds=11)
    counts = [e.details.get("delivery_count") for e in events if e.type == "delivered"]
    assert counts == [1, 2, 3, None, 1]
    assert events[9].details == {"reason": "R" * 200, "description": "no such customer"}
    assert events[10].details == {"dead_letter": True}
    assert await queue.history("unknown") == []


async def test_each_way_of_leaving_has_its_own_type(broker):
    queue = await broker.queue(dead_letter_on_expiry=False)
    await queue.send(qr.Message("", message_id="expired", ttl=1))
    await queue.cancel_scheduled(
        [await queue.send(qr.Message("", message_id="cancelled", delay=9))]
    )
    await queue.send(qr.Message("", message_id="purged"))
    broker.advance(2)
    await queue.purge()
    for name in ("expired", "cancelled", "purged"):
        assert types(await queue.history(name)) == ["sent", name]


async def test_a_long_history_of_a_reused_id_comes_in_pages_in_order(broker, monkeypatch):
    queue = await broker.queue()
    for _ in range(3):
        await queue.send_batch([qr.Message("", message_id="m"), *[""] * 300])
    for _ in range(3):
        broker.advance()
        for message in await queue.receive(1000):
            if message.message_id == "m":
                await queue.abandon(message)
    whole = [(e.time, e.type, e.sequence_number) for e in await queue.history("m")]
    monkeypatch.setattr(messages, "PAGE_EVENTS", 4)
    assert [(e.time, e.type, e.sequence_number) for e in await queue.history("m")] == whole
    assert len(whole) == 21


async def busy_sessions(broker):
    queue = await broker.queue(sessions=True, duplicate_window=60)
    ids = ["a1", "b1", "a2"]
    await queue.send_batch([qr.Message("", message_id=i, session_id=f'é"{i[0]}') for i in ids])
    async with await queue.accept_session('é"a') as a, await queue.accept_session() as b:
        first, second = await a.receive(2)
        await b.complete((await b.receive())[0])
        await b.renew_lock()
        await a.renew(first)
        await a.complete(first)
        await a.set_state(b"123")
        await a.dead_letter(second, "Bad")
    await queue.send(qr.Message("", message_id="a1", session_id='é"a'))
    return queue


@pytest.mark.parametrize("remembered", [True, False])
async def test_a_session_tells_its_own_events_whatever_the_pages(broker, monkeypatch, remembered):
    queue = await busy_sessions(broker)
    monkeypatch.setattr(sessions, "PAGE_EVENTS", 1)
    if not remembered:
        monkeypatch.setattr(long_reads.LongReads, "put", lambda *_: None)
    events = await queue.history(session_id='é"a')
    assert [f"{event.type} {event.message_id or ''}".strip() for event in events] == [
        *("sent a1", "sent a2", "session_accepted", "delivered a1", "delivered a2"),
        *("session_renewed", "completed a1", "session_state_set", "dead_lettered a2"),
        *("session_closed", "duplicate a1"),
    ]


async def test_a_message_in_a_session_shows_the_renewals_that_kept_it_locked(broker):
    events = await (await busy_sessions(broker)).history("a1")
    assert types(events) == ["sent", "delivered", "session_renewed", "completed", "duplicate"]


async def test_the_log_pages_and_its_cursor_waits_for_what_comes_next(broker):
    queue = await broker.queue()
    for _ in range(3):
        await queue.send_batch([""] * 700)
    events = await whole_log(queue)
    assert [event.sequence_number for event in events] == [None, *range(1, 2101)]
    assert events[0].details["lock_duration"] == 30
    page = await queue.log(since=broker.advance())
    assert (page.events, page.more) == ([], False)
    await queue.send(qr.Message("", message_id="new"))
    assert [event.message_id for event in (await queue.log(cursor=page.cursor)).events] == ["new"]

    await broker.client.delete_queue(queue.name)
    await broker.client.create_queue(qr.QueueDefinition(queue.name))
    with pytest.raises(qr.InvalidArgument, match="deleted or restored"):
        await queue.log(cursor=page.cursor)


async def test_a_queue_at_a_time_equals_what_was_seen_then(broker_on_each_store):
    broker, seen = broker_on_each_store, []
    queue = await broker.queue(lock_duration=10)

    async def note():
        seen.append(
            (broker.advance(0), await broker.client.get_queue(queue.name), await queue.stats())
        )
        broker.advance()

    await note()
    await queue.send_batch(["a", "b", "c", qr.Message("d", delay=5)])
    await note()
    a, b, _ = await queue.receive(3)
    await note()
    await queue.dead_letter(a, "Bad")
    await broker.engine._retention.snapshot(broker.engine._runtime.streams[queue.name].replica)
    await queue.defer(b)
    await broker.client.update_queue(qr.QueueDefinition(queue.name, ttl=500))
    await note()
    lapsed = broker.advance(0) + timedelta(seconds=30)
    broker.advance(60)
    await note()
    for time, definition, stats in seen:
        assert await queue.at(time) == qr.PastQueue(time, definition, stats)
    # The lock and the schedule had run out, though that was written down only later.
    assert (await queue.at(lapsed)).stats == qr.QueueStats(2, 0, 0, 1, 1, 0)
    with pytest.raises(qr.InvalidArgument, match="earliest time available"):
        await queue.at(seen[0][0] - timedelta(milliseconds=1))
    with pytest.raises(qr.InvalidArgument, match="yet to come"):
        await queue.at(broker.advance(0) + timedelta(minutes=1))


async def test_pruned_history_is_marked_and_refused_with_a_time_that_works(broker_on_each_store):
    broker = broker_on_each_store
    queue = await broker.queue(sessions=True)
    long_ago = broker.advance()
    await queue.send(qr.Message("old", message_id="old", session_id="s"))
    stale = (await queue.log()).cursor
    await broker.prune(queue)
    async with await queue.accept_session("s") as session:
        await session.complete((await session.receive())[0])

    assert types(await queue.history("old")) == ["pruned", "delivered", "completed"]
    assert types(await queue.history(session_id="s")) == types(await whole_log(queue))
    for refused in (
        lambda: queue.at(long_ago),
        lambda: queue.replay(long_ago),
        lambda: queue.log(since=long_ago),
        lambda: queue.log(cursor=stale),
    ):
        with pytest.raises(qr.InvalidArgument, match="earliest time available") as error:
            await refused()
    earliest = datetime.fromisoformat(re.search(r"is (\S+)$", str(error.value))[1])
    assert (await queue.at(earliest)).stats.active == 2
    assert await queue.replay(earliest) == 1


async def test_a_queue_that_is_deleted_during_a_read_is_not_found(broker, monkeypatch):
    queue, store = await broker.queue(), broker.engine.store

    async def overtaken(stream, *arguments):
        monkeypatch.undo()
        await broker.client.delete_queue(queue.name)
        await store.erase(stream)
        return await store.read_log(stream, *arguments)

    monkeypatch.setattr(store, "read_log", overtaken)
    with pytest.raises(qr.QueueNotFound):
        await queue.log()


async def test_long_reads_beyond_the_bound_are_throttled(broker):
    queue = await broker.queue()
    room = long_reads.AT_ONCE + long_reads.MAX_WAITING
    shared, done = long_reads.long_reads_of(broker.engine), asyncio.Event()

    async def occupy():
        async with shared.slot():
            await done.wait()

    tasks = [asyncio.create_task(occupy()) for _ in range(room)]
    await asyncio.sleep(0)
    with pytest.raises(qr.Throttled):
        await queue.at(broker.advance())
    done.set()
    await asyncio.gather(*tasks)
    await queue.at(broker.advance())


async def test_bad_arguments_are_named(broker):
    queue = await broker.queue()
    for call, words in [
        (lambda: queue.history(), "give message_id or session_id"),
        (lambda: queue.history("m", session_id="s"), "not both"),
        (lambda: queue.history(session_id="s"), "has no sessions"),
        (lambda: queue.log(cursor="nonsense"), "cursor"),
        (lambda: queue.at(datetime.fromisoformat("2030-01-01")), "time"),
        (
            lambda: queue.replay(broker.advance(), broker.advance(0) - timedelta(1)),
            "earlier than since",
        ),
    ]:
        with pytest.raises(qr.InvalidArgument, match=words):
            await call()
    with pytest.raises(qr.QueueNotFound):
        await broker.client.queue("absent").history("m")
