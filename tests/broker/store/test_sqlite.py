import asyncio
import os
import sqlite3
from contextlib import closing

import pytest

from queue_runtime.errors import DataDamaged, StorageError, Throttled
from queue_runtime_broker.store.opening import upgrade_database
from queue_runtime_broker.store.protocol import BodyRow
from queue_runtime_broker.store.sql import blobs, indexing, outbox, queries
from queue_runtime_broker.store.sqlite import statements
from queue_runtime_broker.store.urls import sqlite_path
from tests.support.stores import Stream, run_python, sql


async def on_writer(store, statement):
    return await store._writer.run(lambda: store._writer.handle.execute(statement))


def kibibytes(numbers):
    return [BodyRow(number, 0, f"m{number}", bytes(1024)) for number in numbers]


async def test_commits_are_synced(sqlite_url, opened):
    store = await opened(sqlite_url)
    settings = {"journal_mode": "wal", "synchronous": 2, "fullfsync": 1}
    assert {s: (await on_writer(store, f"PRAGMA {s}"))[0][0] for s in settings} == settings


@pytest.mark.parametrize("content", [b"\n", b"notes", b"name,price\n" * 1000])
async def test_another_kind_of_file_is_left_as_it_is(sqlite_url, opened, tmp_path, content):
    path = sqlite_path(sqlite_url)
    path.write_bytes(content)
    with pytest.raises(StorageError, match=r"queues\.db is not a SQLite database"):
        await opened(sqlite_url)
    assert path.read_bytes() == content
    assert os.listdir(tmp_path) == ["queues.db"]


async def test_a_truncated_file_is_damage(sqlite_url, opened):
    await upgrade_database(sqlite_url)
    os.truncate(sqlite_path(sqlite_url), 5000)
    with pytest.raises(DataDamaged, match="damaged"):
        await opened(sqlite_url)


async def test_a_path_that_cannot_be_a_database(tmp_path, opened):
    with pytest.raises(StorageError, match="there is no folder"):
        await opened(f"sqlite:///{tmp_path}/absent/queues.db")
    with pytest.raises(StorageError, match="is a folder"):
        await opened(f"sqlite:///{tmp_path}")


async def test_a_read_only_file(sqlite_url, tmp_path):
    await upgrade_database(sqlite_url)
    sqlite_path(sqlite_url).chmod(0o444)
    program = """
        import asyncio, os, sys
        import concurrent.futures.thread
        from pathlib import Path
        from queue_runtime.errors import StorageError
        from queue_runtime_broker.store.sqlite.store import SqliteStore

        os.chdir(sys.argv[1])
        if os.geteuid() == 0:  # Root may write to anything.
            os.chmod(".", 0o777)
            os.setuid(65534)
        try:
            asyncio.run(SqliteStore.open(Path("queues.db")))
        except StorageError as error:
            print(error)
    """
    assert "queues.db is read-only" in await run_python(program, str(tmp_path))


async def test_nothing_is_acknowledged_into_a_deleted_file(sqlite_url, opened):
    stream = Stream(await opened(sqlite_url))
    await stream.write()
    sqlite_path(sqlite_url).unlink()
    for attempt in (stream.write, stream.store.ping):
        with pytest.raises(StorageError, match="deleted or replaced"):
            await attempt()


async def test_a_full_disk_is_a_refusal_that_passes(sqlite_url, opened):
    stream = Stream(await opened(sqlite_url))
    await on_writer(stream.store, "PRAGMA max_page_count = 50")
    with pytest.raises(Throttled, match="full"):
        await stream.write(bodies=kibibytes(range(500)))
    assert await stream.stored() == []
    assert await stream.store.read_bodies(stream.id, range(500)) == []
    await on_writer(stream.store, "PRAGMA max_page_count = 5000")
    await stream.write(bodies=kibibytes(range(500)))


async def test_a_failure_part_way_through_an_append_writes_nothing(sqlite_url, opened):
    stream = Stream(await opened(sqlite_url))
    with pytest.raises(StorageError, match="UNIQUE"):
        await stream.write(bodies=kibibytes([1, 2, 2]))
    assert await stream.stored() == []
    assert await stream.store.read_bodies(stream.id, [1]) == []


async def test_pruned_space_is_used_again(sqlite_url, opened):
    stream = Stream(await opened(sqlite_url))
    pages = []
    for first in range(0, 6000, 1000):
        numbers = range(first, first + 1000)
        await stream.write(bytes(100_000), bodies=kibibytes(numbers), marks=numbers)
        base = await stream.snapshot(len(stream.rows))
        await stream.store.prune_log(stream.id, base)
        await stream.store.delete_bodies(stream.id, base, numbers)
        pages += (await sql(sqlite_url, "PRAGMA page_count"))[0]
    assert pages[-1] < pages[1] * 1.1


async def test_a_writer_that_never_rests_starves_nobody(sqlite_url, opened):
    greedy, modest = Stream(await opened(sqlite_url)), Stream(await opened(sqlite_url))

    async def hog():
        while True:
            async with greedy.store.locked([greedy.id]):
                await asyncio.sleep(0.02)
                turns.append("greedy")

    turns = []
    hogs = [asyncio.create_task(hog()) for _ in range(2)]
    for _ in range(10):
        await modest.write()
    for task in hogs:
        task.cancel()
    assert len(turns) <= 40


async def test_no_query_scans_a_table_that_grows(sqlite_url):
    await upgrade_database(sqlite_url)
    values = [value for module in (queries, blobs, indexing) for value in vars(module).values()]
    shared = [query() for query in values if isinstance(query, queries.Query)]
    shared.remove(blobs.lock_blobs())  # It sorts the few rows that it is given.
    calls = [(statements.HEADS, ["[1]"]), (statements.READ_LOG, [1, 1, 1])]
    shared += outbox.read_waiting(), outbox.delete_waiting(), outbox.list_refused()
    calls += (statements.WAITING_QUEUES, []), (statements.FIRST_WAITING, ['["q"]', 1])
    with closing(sqlite3.connect(sqlite_path(sqlite_url))) as connection:
        steps = [
            row[3]
            for text, values in calls + [statements.render(call) for call in shared]
            for row in connection.execute(f"EXPLAIN QUERY PLAN {text}", values)
        ]
    for index in ("qrt_messages_by_id", "qrt_ids_by_prefix"):
        assert any(index in step for step in steps)
    scanned = {step.split()[1] for step in steps if step.startswith("SCAN")}
    assert scanned <= {
        "qrt_queues",
        "qrt_deleted",
        "wanted",
        "taken",
        "json_each",
        "queues",
        "CONSTANT",
    }
    assert not any("TEMP B-TREE" in step for step in steps)
