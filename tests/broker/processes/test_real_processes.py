"""Separate operating system processes on one database."""

import asyncio
import json
import signal
from collections import Counter, defaultdict
from contextlib import AsyncExitStack

import queue_runtime as qr
from tests.broker.processes.programs import BATCH, PER_SESSION, PROCESSES, SESSIONS, child
from tests.support.cli import qrt
from tests.support.stores import sql


async def acknowledged(process, count):
    lines = [(await process.stdout.readline()).decode().strip() for _ in range(count)]
    assert all(lines), "the sender died"
    return lines


async def check_batches(url, expected):
    """Every expected batch is there, and none is there in part or twice."""
    await asyncio.to_thread(qrt, "verify", "--url", url)
    found = Counter()
    async with qr.connect(url) as client:
        while messages := await client.queue("orders").receive(max_messages=1000):
            found.update(message.text for message in messages)
            await client.queue("orders").complete_batch(messages)
    assert found.keys() >= set(expected)
    assert set(found.values()) == {BATCH}


async def test_four_processes_move_20_000_messages_in_200_sessions(url, tmp_path, node):
    async def run(index):
        async with child("move", url, index, tmp_path) as process:
            output, _ = await process.communicate()
        assert process.returncode == 0
        return json.loads(output)

    async with asyncio.TaskGroup() as group:
        runs = [group.create_task(run(index)) for index in range(PROCESSES)]

    completed, consumers = defaultdict(list), defaultdict(set)
    records = [(*record, index) for index, run in enumerate(runs) for record in run.result()]
    for _, session, number, process in sorted(records, key=lambda record: record[0]):
        completed[session].append(number)
        consumers[session].add(process)
    assert len(records) == 20_000
    assert completed == {session: list(range(PER_SESSION)) for session in range(SESSIONS)}
    assert all(run.result() for run in runs), "a process was starved"
    assert any(len(processes) > 1 for processes in consumers.values())
    first_rows = "SELECT 1 FROM qrt_log JOIN qrt_queues USING (stream) WHERE position = 1"
    assert await sql(url, first_rows) == [], "nothing was pruned"
    observer = await node(url)
    stats = await observer.orders.stats()
    assert (stats.active, stats.locked, stats.dead_lettered) == (0, 0, 0)
    assert await observer.faults() == []


async def test_every_acknowledged_send_survives_kill_9(url):
    sent = []
    async with AsyncExitStack() as stack:
        senders = [await stack.enter_async_context(child("send_forever", url, n)) for n in "ab"]
        for sender in senders:
            sent += await acknowledged(sender, 1)
        for sender in senders:
            sent += await acknowledged(sender, 100)
            sender.kill()
            sent += (await sender.communicate())[0].decode().split()
            assert sender.returncode == -signal.SIGKILL
    await check_batches(url, sent)


async def test_a_killed_holder_frees_its_lock(url, node):
    survivor = await node(url)
    await survivor.client.create_queue(qr.QueueDefinition("orders"))
    async with child("hold_lock", url) as holder:
        await acknowledged(holder, 1)
        sending = asyncio.create_task(survivor.orders.send(qr.Message("after")))
        assert not (await asyncio.wait([sending], timeout=0.1))[0]
    await sending
    assert await survivor.bodies() == ["after"]


async def test_a_sqlite_backup_taken_under_load_restores(sqlite_url, tmp_path):
    copy = tmp_path / "backups" / "copy.db"
    copy.parent.mkdir()
    async with child("send_forever", sqlite_url, "a") as sender:
        before = await acknowledged(sender, 200)
        done = await asyncio.to_thread(qrt, "db", "backup", copy, "--url", sqlite_url, "--json")
        assert sender.returncode is None
    assert done.json == [{"file": str(copy), "bytes": copy.stat().st_size}]
    assert list(copy.parent.iterdir()) == [copy]
    await check_batches(f"sqlite:///{copy}", before)


async def test_a_pg_dump_taken_under_load_restores(postgres_server, postgres_url, tmp_path):
    dump, restored = str(tmp_path / "queues.dump"), postgres_server.create_database()
    run = postgres_server.run
    async with child("send_forever", postgres_url, "a") as sender:
        before = await acknowledged(sender, 200)
        await asyncio.to_thread(run, "pg_dump", "--format=custom", f"--file={dump}", postgres_url)
        assert sender.returncode is None
    run("pg_restore", "--single-transaction", "--no-owner", f"--dbname={restored}", dump)
    await check_batches(restored, before)


def test_a_backup_overwrites_nothing_and_needs_our_database(sqlite_url, tmp_path):
    def failure(file, url=sqlite_url):
        return qrt("db", "backup", tmp_path / file, "--url", url, status=1).errors

    assert "there is no database" in failure("copy.db")
    (tmp_path / "empty.db").touch()
    assert "not a queue-runtime database" in failure("copy.db", f"sqlite:///{tmp_path}/empty.db")
    assert [path.name for path in tmp_path.iterdir()] == ["empty.db"]
    qrt("db", "upgrade", "--url", sqlite_url)
    assert "exists already" in failure("queues.db")
    assert "there is no folder" in failure("absent/copy.db")
    assert "pg_dump" in failure("copy.db", "postgresql:///queues")
