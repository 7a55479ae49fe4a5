"""Setting up, versions and the view, on both databases."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy.ext.asyncio import create_async_engine

import queue_runtime_migrations
from queue_runtime.errors import StorageError
from queue_runtime_broker.store.opening import upgrade_database
from queue_runtime_broker.store.protocol import Append
from queue_runtime_broker.store.sql import versions
from queue_runtime_broker.store.sql.schema import metadata
from queue_runtime_migrations import REVISIONS, VERSION_TABLE
from tests.support.stores import Stream, run_python, sql

MIGRATIONS = Path(queue_runtime_migrations.__file__).parent


def test_the_listed_revisions_are_alembics():
    found = [script.revision for script in ScriptDirectory(str(MIGRATIONS)).walk_revisions()]
    assert tuple(reversed(found)) == REVISIONS


async def test_the_revisions_build_the_declared_tables(empty_url):
    def differences(connection):
        options = {"version_table": VERSION_TABLE, "compare_type": True}
        return compare_metadata(MigrationContext.configure(connection, opts=options), metadata)

    assert await upgrade_database(empty_url) == (None, REVISIONS[-1])
    assert await upgrade_database(empty_url) == (REVISIONS[-1], REVISIONS[-1])
    driver = "+aiosqlite:" if empty_url.startswith("sqlite") else "+asyncpg:"
    engine = create_async_engine(empty_url.replace(":", driver, 1))
    async with engine.connect() as connection:
        assert await connection.run_sync(differences) == []
    await engine.dispose()


async def test_two_processes_set_up_one_database_at_once(empty_url, tmp_path):
    program = """
        import asyncio, os, sys, time
        from queue_runtime_broker.store.sql import versions
        from queue_runtime_broker.store.opening import open_store
        from tests.support.stores import Stream

        url, meeting = sys.argv[1:]
        check = versions.check_revision

        def check_once_both_have_looked(*arguments, **options):
            open(f"{meeting}/{os.getpid()}.here", "w").close()
            while sum(name.endswith(".here") for name in os.listdir(meeting)) < 2:
                time.sleep(0.001)
            check(*arguments, **options)

        async def main():
            await Stream(await open_store(url)).write()

        versions.check_revision = check_once_both_have_looked
        asyncio.run(main())
    """
    # Neither closes its store, and both must still exit.
    await asyncio.gather(*(run_python(program, empty_url, str(tmp_path)) for _ in range(2)))
    assert await sql(empty_url, "SELECT count(*) FROM qrt_log") == [(2,)]


async def test_many_stores_in_one_process_set_up_at_once(empty_url, opened):
    for store in await asyncio.gather(*(opened(empty_url) for _ in range(6))):
        await Stream(store).write()
    assert await sql(empty_url, "SELECT * FROM qrt_version") == [(REVISIONS[-1],)]


async def test_an_applications_tables_are_left_alone(empty_url, opened):
    await sql(empty_url, "CREATE TABLE alembic_version AS SELECT 'theirs' AS version_num")
    await Stream(await opened(empty_url)).write()
    assert await sql(empty_url, "SELECT * FROM alembic_version") == [("theirs",)]


async def test_a_strangers_table_with_our_name_is_refused(empty_url, opened):
    await sql(empty_url, "CREATE TABLE qrt_log (line text)")
    with pytest.raises(StorageError, match=r"qrt_log.*not ours"):
        await opened(empty_url)


async def test_a_lost_table_is_named(empty_url, opened):
    await upgrade_database(empty_url)
    await sql(empty_url, "DROP TABLE qrt_marks")
    with pytest.raises(StorageError, match="lost its table qrt_marks"):
        await opened(empty_url)


async def test_a_newer_schema_is_refused(empty_url, opened):
    await upgrade_database(empty_url)
    await sql(empty_url, "UPDATE qrt_version SET version_num = '9999'")
    for attempt in (opened, upgrade_database):
        with pytest.raises(StorageError, match=r"'9999'.*newer"):
            await attempt(empty_url)


@pytest.fixture
def next_release(tmp_path, monkeypatch):
    """Makes this release one that has another revision, with the given body."""

    def become(body):
        folder = shutil.copytree(MIGRATIONS, tmp_path / "100% new")
        (folder / "versions" / "next.py").write_text(
            f"from alembic import op\nrevision, down_revision = 'next', {REVISIONS[-1]!r}\n"
            f"def upgrade():\n    {body}\n"
        )
        monkeypatch.setattr(queue_runtime_migrations, "__file__", str(folder / "__init__.py"))
        monkeypatch.setattr(versions, "REVISIONS", (*REVISIONS, "next"))

    return become


async def test_an_older_schema_is_upgraded_only_on_request(empty_url, opened, next_release):
    stream = Stream(await opened(empty_url))
    await stream.write()
    next_release("op.execute('CREATE TABLE qrt_more (n integer)')")
    await opened(empty_url)
    assert await upgrade_database(empty_url) == (REVISIONS[-1], "next")
    assert await (await opened(empty_url)).read_log(stream.id, 1, 1) == stream.rows
    assert await sql(empty_url, "SELECT * FROM qrt_more") == []


async def test_a_failed_setup_leaves_nothing(empty_url, opened, next_release, monkeypatch):
    next_release("op.execute('SELECT * FROM nowhere')")
    with pytest.raises(StorageError, match="nowhere"):
        await opened(empty_url)
    monkeypatch.undo()
    assert await upgrade_database(empty_url) == (None, REVISIONS[-1])


async def test_a_raised_format_level_stops_every_write(empty_url, opened):
    stream = Stream(await opened(empty_url))
    await sql(empty_url, "UPDATE qrt_format SET level = 3")
    for attempt in (
        stream.write,
        lambda: stream.store.append([Append(stream.id, stream.head)]),
        lambda: stream.change_catalog("create", "orders"),
        lambda: stream.store.write_slice(stream.id, 1, 0, b""),
        lambda: opened(empty_url),
    ):
        with pytest.raises(StorageError, match=r"format level 3.*upgrade queue-runtime"):
            await attempt()
    assert await stream.stored() == []


async def test_the_view_shows_one_event_a_row(empty_url, opened):
    stream = Stream(await opened(empty_url))
    await stream.change_catalog("create", "orders")
    events = [{"type": "first", "text": "é\\u0000"}, {"type": "second", "text": "\0\0"}]
    await stream.write(json.dumps({"v": 1, "events": events}).encode())
    columns = "queue, position, ordinal, type, event, time"
    rows = await sql(empty_url, f"SELECT {columns} FROM qrt_events ORDER BY position, ordinal")
    assert [row[:4] for row in rows] == [
        ("orders", 1, 1, "tested"),
        ("orders", 2, 1, "first"),
        ("orders", 2, 2, "second"),
    ]
    assert json.loads(rows[1][4]) == events[0]
    assert str(rows[0][5]).startswith("20")
