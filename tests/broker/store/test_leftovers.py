"""Databases as test harnesses and other tools leave them."""

import pytest

import queue_runtime as qr
from queue_runtime.errors import QueueNotFound, StorageError
from queue_runtime_broker.store.opening import upgrade_database
from queue_runtime_broker.store.sql.schema import metadata
from queue_runtime_migrations import VERSION_TABLE
from tests.support.stores import sql

EVERY_TABLE = [VERSION_TABLE, *metadata.tables]


async def use(url):
    async with qr.connect(url) as client:
        await create_and_use(client)


async def create_and_use(client):
    await client.create_queue(qr.QueueDefinition("q"))
    await client.queue("q").send(qr.Message("hello"))
    assert [message.text for message in await client.queue("q").receive(10)] == ["hello"]


async def empty(url, tables):
    for table in tables:
        await sql(url, f"DELETE FROM {table}")


@pytest.mark.parametrize("spared", [None, VERSION_TABLE, "qrt_format"])
async def test_emptied_tables_are_named_as_the_cause_and_an_upgrade_mends_them(empty_url, spared):
    await use(empty_url)
    await empty(empty_url, set(EVERY_TABLE) - {spared})
    with pytest.raises(StorageError, match=r"is empty.*test harness.*qrt db upgrade"):
        await use(empty_url)
    await upgrade_database(empty_url)
    await use(empty_url)


@pytest.mark.parametrize("table", [VERSION_TABLE, "qrt_format"])
async def test_an_upgrade_drops_nothing_that_holds_a_row(empty_url, table):
    await use(empty_url)
    await empty(empty_url, [table])
    with pytest.raises(StorageError, match=f"{table} is empty"):
        await upgrade_database(empty_url)
    assert await sql(empty_url, "SELECT count(*) FROM qrt_blobs") == [(1,)]


async def test_a_running_client_is_told_that_every_table_was_emptied(empty_url):
    async with qr.connect(empty_url) as client:
        await create_and_use(client)
        await empty(empty_url, EVERY_TABLE)
        with pytest.raises(StorageError, match="test harness"):
            await create_and_use(client)


async def test_a_running_client_starts_afresh_if_the_version_tables_are_spared(empty_url):
    async with qr.connect(empty_url) as client:
        await create_and_use(client)
        await empty(empty_url, set(metadata.tables) - {"qrt_format"})
        with pytest.raises(QueueNotFound):
            await client.queue("q").send(qr.Message("lost"))
        await create_and_use(client)


async def test_a_database_whose_tables_were_all_dropped_is_set_up_again(empty_url):
    await use(empty_url)
    for table in EVERY_TABLE:
        await sql(empty_url, f"DROP TABLE {table}" + " CASCADE" * empty_url.startswith("postgres"))
    await use(empty_url)


async def test_a_file_of_no_bytes_is_an_empty_database(tmp_path):
    (tmp_path / "queues.db").touch()
    await use(f"sqlite:///{tmp_path}/queues.db")
