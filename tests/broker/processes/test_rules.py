"""The nine rules by which processes share a database (docs/storage.md), each provoked."""

import asyncio
import fcntl
import sqlite3
import time
from contextlib import closing, suppress

import pytest
from msgspec.structs import replace

import queue_runtime as qr
from queue_runtime._model.clock import ManualClock
from queue_runtime.errors import DataDamaged, OutcomeUnknown, StorageError
from queue_runtime_broker.core.state import snapshot
from queue_runtime_broker.engine.persistence import log
from queue_runtime_broker.engine.persistence.snapshots import write_snapshot
from queue_runtime_broker.store import common
from queue_runtime_broker.store.protocol import Append, Verdict
from queue_runtime_broker.store.urls import sqlite_path
from tests.support.pgbouncer import pgbouncer
from tests.support.stores import eventually, sql

NO_HISTORY = {"history_seconds": 0}


async def send(node, *bodies):
    for body in bodies:
        await node.orders.send(qr.Message(body))


async def join(*nodes, **settings):
    """Create `orders`, and have every node load it."""
    await nodes[0].client.create_queue(qr.QueueDefinition("orders", **settings))
    for node in nodes:
        await node.orders.stats()
    return nodes


async def is_stuck(task):
    done, _ = await asyncio.wait([task], timeout=0.1)
    return not done


def empty_append(node, time=None):
    """A sound row with no events, to follow the node's head."""
    replica = node.stream.replica
    row = log.row_after(replica.stream_id, replica.head, time or node.store.now(), b"id", [])
    return Append(replica.stream_id, replica.head, row)


class TestRule1Append:
    async def test_a_send_aimed_at_a_pruned_position_is_not_lost(self, url, node):
        late, other = await join(await node(url), await node(url, **NO_HISTORY))
        await send(other, "one", "two", "three")
        await other.prune()
        await send(late, "late")
        assert await (await node(url)).bodies() == ["one", "two", "three", "late"]
        assert await late.faults() == []

    async def test_the_head_is_checked_after_the_lock_is_won(self, url, node):
        waiter, holder = await join(await node(url), await node(url))
        append = empty_append(holder)
        async with holder.store.locked([append.stream]) as transaction:
            sending = asyncio.create_task(send(waiter, "second"))
            assert await is_stuck(sending)
            assert await transaction.commit([append]) is Verdict.ACCEPTED
        await sending
        assert waiter.stream.replica.head.position == append.row.position + 1
        assert await holder.bodies() == ["second"]

    async def test_pruning_snapshots_and_deletion_take_the_lock(self, url, node, monkeypatch):
        waiter, holder = await join(await node(url), await node(url))
        await send(waiter, "kept")
        store, stream = waiter.store, waiter.stream.replica.stream_id
        base = await write_snapshot(store, waiter.stream.replica, 1)
        async with holder.store.locked([stream]):
            monkeypatch.setattr(common, "LOCK_WAIT_SECONDS", 0.02)
            for blocked in (
                lambda: store.write_slice(stream, 2, 0, b""),
                lambda: store.publish_snapshot(stream, replace(base, id=2)),
                lambda: store.delete_snapshot(stream, base.id),
                lambda: store.prune_log(stream, base),
                lambda: store.delete_bodies(stream, base, [1]),
                lambda: waiter.client.delete_queue("orders"),
            ):
                with pytest.raises(qr.Throttled):
                    await blocked()
            monkeypatch.undo()
        assert await holder.bodies() == ["kept"]

    async def test_a_frozen_holder_delays_only_its_queue_and_not_for_ever(
        self, postgres_url, node, monkeypatch
    ):
        waiter, frozen = await join(await node(postgres_url), await node(postgres_url))
        await waiter.client.create_queue(qr.QueueDefinition("other"))
        stream = waiter.stream.replica.stream_id
        async with frozen.store.locked([stream]):
            sending = asyncio.create_task(send(waiter, "first"))
            assert await is_stuck(sending)
            await waiter.client.queue("other").send(qr.Message("unhindered"))
            assert not sending.done()
        await sending
        monkeypatch.setattr("queue_runtime_broker.store.postgres.store.IDLE_HOLDER_SECONDS", 0.1)
        async with frozen.store.locked([stream]):
            monkeypatch.undo()
            await send(waiter, "second")
        assert await frozen.bodies() == ["first", "second"]


class TestRule2LostRace:
    async def test_the_loser_decides_again_without_reloading(self, url, node):
        winner, loser = await join(await node(url), await node(url))
        await send(loser, "one", "two")
        replica = loser.stream.replica
        assert [m.text for m in await winner.orders.receive()] == ["one"]
        assert [(m.text, m.delivery_count) for m in await loser.orders.receive()] == [("two", 1)]
        assert loser.stream.replica is replica
        assert await loser.faults() == []

    async def test_reads_empty_receives_and_refusals_catch_up_first(self, url, node):
        options = {"contention_seconds": 0}
        busy, behind = await join(await node(url), await node(url, **options), max_messages=1)
        await send(busy, "one")
        assert (await behind.orders.stats()).active == 1
        await busy.orders.complete(*await busy.orders.receive())
        await send(behind, "two")  # By its own copy, the queue is full.
        await behind.orders.complete(*await busy.orders.receive())  # And that lock is unknown.
        await send(busy, "three")
        assert [message.text for message in await behind.orders.receive()] == ["three"]

    async def test_a_writer_that_always_loses_takes_the_lock_for_a_while(self, url, node):
        fast, slow = await join(await node(url), await node(url, contention_seconds=3600))
        append, tries = slow.store.append, []

        async def append_too_late(appends):
            tries.append(appends)
            await send(fast, "fast")
            return await append(appends)

        slow.store.append = append_too_late
        await send(slow, "one", "two")
        assert await fast.bodies() == ["fast", "one", "two"]
        assert len(tries) == 1
        slow.stream.mark_contended(until=0)
        await send(slow, "three")
        assert len(tries) == 2

    async def test_a_lock_held_by_no_writer_costs_one_commit_under_it(self, url, node):
        (only,) = await join(await node(url, contention_seconds=3600))
        append, tries = only.store.append, []

        async def busy_once(appends):
            tries.append(appends)
            return await append(appends) if tries[1:] else [Verdict.BUSY]

        only.store.append = busy_once
        await send(only, "one")
        assert len(tries) == 1
        await send(only, "two")
        assert len(tries) == 2
        assert await only.bodies() == ["one", "two"]


class TestRule3DoubtfulCommit:
    @pytest.fixture
    async def cut_off(self, proxy, postgres_url, node):
        (cut_off,) = await join(await node(proxy.route(postgres_url)))
        return cut_off

    async def test_a_commit_whose_reply_was_lost_counts_once(self, proxy, cut_off):
        fault = proxy.drop_reply(b"the body")
        await send(cut_off, "the body")
        assert fault.answered.is_set()
        fault = proxy.drop_reply(b'"type":"locked"')
        (message,) = await cut_off.orders.receive(max_messages=5)
        assert fault.answered.is_set()
        assert message.delivery_count == 1
        await cut_off.orders.complete(message)
        assert await cut_off.bodies() == []

    async def test_a_commit_that_arrives_after_its_retry_counts_once(self, proxy, cut_off):
        fault = proxy.delay_request(b"the body")
        await send(cut_off, "the body")
        fault.deliver.set()
        await fault.answered.wait()
        assert await cut_off.bodies() == ["the body"]

    async def test_a_commit_whose_place_was_taken_is_made_again(
        self, proxy, cut_off, postgres_url, node
    ):
        other = await node(postgres_url)
        fault = proxy.delay_request(b"the body")
        await other.orders.stats()
        async with other.store.locked([other.stream.replica.stream_id]) as transaction:
            sending = asyncio.create_task(send(cut_off, "the body"))
            await fault.struck.wait()
            await transaction.commit([empty_append(other)])
        await sending
        fault.deliver.set()
        await fault.answered.wait()
        assert await other.bodies() == ["the body"]

    async def test_the_caller_is_told_when_pruning_hides_the_outcome(
        self, proxy, cut_off, postgres_url, node
    ):
        other = await node(postgres_url, **NO_HISTORY)
        locked, pruned = cut_off.store.locked, asyncio.Event()

        async def prune_first():
            await fault.answered.wait()
            await send(other, "later")
            await other.prune()
            pruned.set()

        def unreachable_until_pruned(streams):
            if not pruned.is_set():
                raise qr.ConnectionFailed("not yet")
            return locked(streams)

        cut_off.store.locked = unreachable_until_pruned
        fault = proxy.drop_reply(b"the body")
        pruning = asyncio.create_task(prune_first())
        with pytest.raises(OutcomeUnknown, match="pruned"):
            await send(cut_off, "the body")
        await pruning
        assert await cut_off.bodies() == ["the body", "later"]

    async def test_the_caller_is_told_when_the_database_stays_away(self, proxy, postgres_url, node):
        (cut_off,) = await join(await node(proxy.route(postgres_url), doubt_seconds=0.2))
        proxy.drop_reply(b"the body").starts_outage = True
        with pytest.raises(OutcomeUnknown, match="may or may not"):
            await send(cut_off, "the body")
        proxy.refusing = False
        assert await cut_off.bodies() == ["the body"]


class TestRule4Divergence:
    @pytest.mark.parametrize("since", [[], ["new"], ["new", "newer"]])
    async def test_after_a_restore_no_cached_state_or_body_is_used(self, url, node, since):
        (witness,) = await join(await node(url))
        await send(witness, "kept", "lost")
        # As after a failover to a replica that lacked the last commit.
        await sql(url, "DELETE FROM qrt_log WHERE position = 3")
        await sql(url, "DELETE FROM qrt_blobs WHERE last = 2")
        await send(await node(url), *since)
        received = await witness.orders.receive(max_messages=9)
        assert [message.text for message in received] == ["kept", *since]

    async def test_a_missing_body_is_damage_only_if_its_message_lives(self, url, node):
        reader, other = await join(await node(url), await node(url, **NO_HISTORY))
        await send(other, "settled")
        read_bodies = reader.store.read_bodies

        async def read_too_late(*arguments):
            reader.store.read_bodies = read_bodies
            await other.orders.complete(*await other.orders.receive())
            await other.prune()
            assert await read_bodies(*arguments) == []
            return []

        reader.store.read_bodies = read_too_late
        with pytest.raises(qr.TransientError, match="try again"):
            await reader.bodies()
        assert await reader.bodies() == []

        await send(other, "alive")
        await sql(url, "DELETE FROM qrt_blobs")
        with pytest.raises(DataDamaged, match="damaged or missing"):
            await reader.bodies()


class TestRule5StreamIds:
    async def test_nothing_of_a_deleted_queue_reaches_its_namesake(self, url, node):
        behind, other = await join(await node(url), await node(url))
        await send(behind, "old", "old and cached")
        (old,) = await behind.orders.receive()
        old_stream = behind.stream.replica.stream_id
        await other.client.delete_queue("orders")
        await join(other)
        await send(other, "new", "newer")
        (new,) = await other.orders.receive()
        assert new.sequence_number == old.sequence_number

        with pytest.raises(qr.LockLost):
            await behind.orders.complete(old)
        assert [message.text for message in await behind.orders.receive()] == ["newer"]
        assert behind.stream.replica.stream_id != old_stream
        await other.engine.maintain()
        left = await sql(url, f"SELECT type FROM qrt_events WHERE stream = {old_stream}")
        assert left == [("deleted",)]

    async def test_the_tombstone_and_the_name_go_together(self, proxy, postgres_url, node):
        (cut_off,) = await join(await node(proxy.route(postgres_url)))
        await send(cut_off, "kept")
        proxy.drop_reply(b"INSERT INTO qrt_deleted")
        with pytest.raises(qr.ConnectionFailed):
            await cut_off.client.delete_queue("orders")
        assert await (await node(postgres_url)).bodies() == ["kept"]
        proxy.drop_reply(b"COMMIT\0")
        await cut_off.client.delete_queue("orders")
        assert await cut_off.client.list_queues() == []


class TestRule6Versions:
    @pytest.mark.parametrize(
        "document", [b'{"v":2,"events":[]}', b'{"v":1,"events":[{"type":"invented_later"}]}']
    )
    async def test_unknown_events_stop_that_queue_only(self, url, node, monkeypatch, document):
        old, newer = await join(await node(url), await node(url))
        await old.client.create_queue(qr.QueueDefinition("other"))
        with monkeypatch.context() as patch:
            patch.setattr(log, "_encode", lambda _: document)
            append = empty_append(newer)
        await newer.store.append([append])
        for stopped in (old, await node(url)):
            with pytest.raises(StorageError, match="upgrade"):
                await send(stopped, "refused")
        await old.client.queue("other").send(qr.Message("unhindered"))
        assert await old.store.heads([append.stream]) == {append.stream: append.row.head}

    async def test_an_unknown_snapshot_is_not_skipped(self, url, node, monkeypatch):
        (newer,) = await join(await node(url))
        with monkeypatch.context() as patch:
            patch.setattr(snapshot, "SNAPSHOT_VERSION", 2)
            await write_snapshot(newer.store, newer.stream.replica, 1)
        with pytest.raises(StorageError, match="snapshot has version 2"):
            await send(await node(url), "refused")

    async def test_an_upgrade_stops_a_running_node_from_writing(self, url, node):
        (old,) = await join(await node(url))
        await sql(url, "UPDATE qrt_format SET level = 3")
        with pytest.raises(StorageError, match="format level 3"):
            await send(old, "refused")
        assert await sql(url, "SELECT count(*) FROM qrt_blobs") == [(0,)]


class TestRule7Time:
    async def test_disagreeing_clocks_neither_turn_time_back_nor_share_a_lock(
        self, url, node, caplog
    ):
        slow, fast = await join(
            await node(url, clock=ManualClock(1_000_000)),
            await node(url, clock=ManualClock(1_003_600)),
        )
        await send(slow, "one")
        (first,) = await slow.orders.receive()
        (second,) = await fast.orders.receive()
        with pytest.raises(qr.LockLost):
            await slow.orders.complete(first)
        await slow.orders.complete(second)

        times = [time for (time,) in await sql(url, "SELECT time FROM qrt_log ORDER BY position")]
        assert times == sorted(times)
        assert times[-1] == 1_003_600_000
        latecomer = await node(url, clock=ManualClock(1_000_000))
        await latecomer.orders.stats()
        assert "3600 s ahead of the clock" in caplog.text
        assert await latecomer.faults() == []

    @pytest.mark.parametrize("jump", [86_400_000, -86_400_000])
    async def test_a_jump_of_a_nodes_clock_never_reaches_the_log(self, postgres_url, node, jump):
        (jumpy,) = await join(await node(postgres_url))
        await send(jumpy, "one")
        (held,) = await jumpy.orders.receive()
        jumpy.store._database_clock._offset += jump
        await send(jumpy, "two")
        await jumpy.orders.complete(held)
        ((latest,),) = await sql(postgres_url, "SELECT max(time) FROM qrt_log")
        assert abs(latest - time.time() * 1000) < 120_000


class TestRule8Waking:
    async def wakes(self, waiter, sender):
        await join(waiter, sender)
        for body in ("one", "two"):
            waiting = asyncio.create_task(waiter.orders.receive(wait=3000))
            await eventually(lambda: waiter.stream.waiters and not waiter.stream.owned)
            await send(sender, body)
            assert [message.text for message in await asyncio.wait_for(waiting, 60)] == [body]

    async def test_by_notification_alone(self, url, node):
        await self.wakes(await node(url, notified=True), await node(url, notified=True))

    async def test_by_polling_when_notifications_are_lost(self, url, node):
        await self.wakes(await node(url, poll_seconds=0.05), await node(url))

    async def test_through_pgbouncer(self, postgres_server, postgres_url, node):
        with pgbouncer(postgres_server) as route:
            nodes = [await node(route(postgres_url), notified=True) for _ in range(2)]
            await self.wakes(*nodes)
            for each in nodes:
                await each.client.close()


class TestRule9Sqlite:
    async def test_the_lock_file_is_held_through_a_commit(self, sqlite_url, node):
        (writer,) = await join(await node(sqlite_url))
        held_during = []

        def note(statement):
            with open(f"{sqlite_path(sqlite_url)}-lock") as file, suppress(BlockingIOError):
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held_during.append(statement)

        with writer.store._writer.handle.connected() as connection:
            connection.set_trace_callback(note)
        await send(writer, "one")
        assert (held_during[0], held_during[-1]) == ("BEGIN IMMEDIATE", "COMMIT")

    async def test_an_applications_transaction_delays_writes_but_not_reads(self, sqlite_url, node):
        writer, reader = await join(await node(sqlite_url), await node(sqlite_url))
        await send(writer, "one")
        await reader.bodies()
        await eventually(lambda: not reader.stream.is_contended(time.monotonic()))
        with closing(sqlite3.connect(sqlite_path(sqlite_url), isolation_level=None)) as theirs:
            theirs.execute("BEGIN IMMEDIATE")
            sending = asyncio.create_task(send(writer, "two"))
            assert await is_stuck(sending)
            assert await reader.bodies() == ["one"]
        await sending
        assert await reader.bodies() == ["one", "two"]
