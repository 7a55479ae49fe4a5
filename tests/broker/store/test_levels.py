"""Running on a database of the first release, and raising its format level."""

import asyncio

import asyncpg
import pytest
from msgspec.structs import replace

from queue_runtime.errors import Unsupported
from queue_runtime_broker.store.opening import upgrade_database
from queue_runtime_broker.store.protocol import Verdict
from tests.support.outbox import new_queue, qrt_send
from tests.support.stores import Stream, sql

VERSIONS = "SELECT * FROM qrt_version, qrt_format"
SQLITE_OBJECTS = "SELECT name, sql FROM sqlite_master ORDER BY name"


async def test_a_new_database_is_at_level_2(empty_url, opened):
    assert (await opened(empty_url)).format_level == 2
    assert await sql(empty_url, VERSIONS) == [("0002", 2)]


async def test_a_level_1_database_is_used_as_it_is(level_1_url, opened):
    store = await opened(level_1_url)
    await (await new_queue(store)).write()
    assert store.format_level == 1
    assert await sql(level_1_url, VERSIONS) == [("0001", 1)]


async def test_the_outbox_is_empty_at_level_1(level_1_url, opened):
    store = await opened(level_1_url)
    assert await store.read_outbox(9, 9) == await store.list_refused() == []
    assert await store.count_outbox() == {}
    assert await store.retry_refused([1]) == 0


async def test_a_feature_of_level_2_needs_the_upgrade(level_1_url, opened):
    store = await opened(level_1_url)
    with pytest.raises(Unsupported, match=r"transactions.*qrt db upgrade"):
        await store.require_level(2, "transactions")
    assert await upgrade_database(level_1_url) == ("0001", "0002")
    await store.require_level(2, "transactions")
    assert store.format_level == 2


async def test_an_idle_store_finds_the_outbox_after_an_upgrade(level_1_url, opened):
    store = await opened(level_1_url)
    await upgrade_database(level_1_url)
    await qrt_send(level_1_url, "jobs")
    assert [row.queue for row in await store.read_outbox(9, 99)] == ["jobs"]


async def test_an_upgraded_schema_equals_a_new_one(level_1_url, request):
    async def schema(url):
        await upgrade_database(url)
        if url.startswith("sqlite"):
            return await sql(url, SQLITE_OBJECTS)
        dump = request.getfixturevalue("postgres_server").run("pg_dump", "--schema-only", url)
        return [line for line in dump.splitlines() if not line.startswith("\\")]

    new = request.getfixturevalue("sqlite_url" if "sqlite:" in level_1_url else "postgres_url")
    assert await schema(level_1_url) == await schema(new)


@pytest.mark.parametrize("has_view", [False, True])
async def test_an_upgrade_drops_sampled_bodies_or_leaves_them_to_analyze(load_level_1, has_view):
    url = load_level_1("postgres")
    sampled = "SELECT 1 FROM pg_stats WHERE tablename = 'qrt_messages' AND attname = 'data'"
    column = """
        SELECT pg_relation_filenode(attrelid), attstorage::text FROM pg_attribute
        WHERE attrelid = 'qrt_messages'::regclass AND attname = 'data'
    """
    await sql(url, "ANALYZE")
    if has_view:
        await sql(url, "CREATE VIEW own AS SELECT data FROM qrt_messages")
    before = await sql(url, column)
    assert await sql(url, sampled)
    assert await upgrade_database(url) == ("0001", "0002")
    assert await sql(url, column) == before
    await sql(url, "UPDATE qrt_messages SET data = ''")
    await sql(url, "ANALYZE")
    assert await sql(url, sampled) == [(1,)] * has_view
    assert not await sql(url, f"{sampled} AND n_distinct <> 1")


async def test_no_call_fails_during_an_upgrade(level_1_url, opened):
    async def append(store):
        await Stream(store).write()

    async def append_linked(store):
        appends = [replace(Stream(store).next(), link=1) for _ in range(2)]
        assert await store.append(appends) == [Verdict.ACCEPTED] * 2

    async def write_slice(store):
        await store.write_slice(Stream(store).id, 1, 0, b"")

    async def repeat(store, call):
        while store.format_level == 1:
            await call(store)

    async with asyncio.timeout(100), asyncio.TaskGroup() as tasks:
        calls = append, append_linked, write_slice, new_queue
        for store, call in [(await opened(level_1_url), call) for call in calls]:
            tasks.create_task(repeat(store, call))
        await upgrade_database(level_1_url)


async def test_an_upgrade_waits_for_a_locked_write(load_level_1, opened):
    url = load_level_1("postgres")
    stream = Stream(await opened(url))
    waiting = "SELECT 1 FROM pg_locks WHERE relation = 'qrt_format'::regclass AND NOT granted"
    async with stream.store.locked([stream.id]) as transaction:
        upgrade = asyncio.create_task(upgrade_database(url))
        while not upgrade.done() and not await sql(url, waiting):
            pass
        assert await transaction.commit([stream.next()]) is Verdict.ACCEPTED
    assert await upgrade == ("0001", "0002")


@pytest.fixture(params=["memory", "sqlite", "postgres"])
async def restored(request, opened):
    """A store that last saw level 2, on a database that is back at level 1."""
    if request.param == "memory":
        store = await opened("memory://")
        store.database.format_level = 1
        return store
    url = request.getfixturevalue(f"{request.param}_url")
    store = await opened(url)
    await sql(url, "UPDATE qrt_format SET level = 1")
    await sql(url, "DROP TABLE qrt_outbox")
    if request.param == "postgres":
        await sql(url, "DROP FUNCTION qrt_append_v2, qrt_poll_outbox_v2")
    return store


async def test_a_row_of_level_2_is_not_appended_after_a_restore(restored):
    new, partner, plain = streams = [Stream(restored) for _ in range(3)]
    appends = [replace(new.next(), level=2, link=1), replace(partner.next(), link=1), plain.next()]
    assert await restored.append(appends) == [Verdict.CONFLICT] * 2 + [Verdict.ACCEPTED]
    assert [len(await stream.stored()) for stream in streams] == [0, 0, 1]
    assert restored.format_level == 1


async def test_a_row_of_level_2_is_refused_under_the_lock_after_a_restore(restored):
    stream = Stream(restored)
    with pytest.raises(Unsupported, match="qrt db upgrade"):
        async with restored.locked([stream.id]) as transaction:
            await transaction.commit([replace(stream.next(), level=2)])
    assert await stream.stored() == []


async def test_the_outbox_is_empty_after_a_restore(restored):
    assert await restored.read_outbox(9, 9) == []


async def test_roles_keep_their_rights_through_an_upgrade(load_level_1, opened):
    url = load_level_1("postgres")
    for statement in (
        'CREATE ROLE "the broker" LOGIN',
        "CREATE ROLE inspector LOGIN",
        'GRANT SELECT, INSERT, DELETE ON ALL TABLES IN SCHEMA public TO "the broker"',
        "GRANT SELECT ON ALL TABLES IN SCHEMA public TO inspector",
    ):
        await sql(url, statement)
    broker, reader = (url.replace("postgres@", f"{r}@") for r in ("the%20broker", "inspector"))
    stream = Stream(await opened(broker))
    await upgrade_database(url)

    await qrt_send(broker, "jobs")
    (row,) = await stream.store.read_outbox(9, 99)
    assert await stream.store.refuse_outbox([row.id], "no") == 1
    assert await stream.store.retry_refused([row.id]) == 1
    append = replace(stream.next(), outbox_ids=[row.id])
    assert await stream.store.append([append]) == [Verdict.ACCEPTED]
    assert await sql(reader, "SELECT * FROM qrt_outbox, qrt_outbox_id_seq") == []
    with pytest.raises(asyncpg.InsufficientPrivilegeError):
        await qrt_send(reader, "jobs")


async def test_an_administrators_upgrade_leaves_everything_with_its_owner(load_level_1):
    url = load_level_1("postgres")
    await sql(url, "CREATE ROLE proprietor")
    await sql(url, "ALTER TABLE qrt_log OWNER TO proprietor")
    await sql(url, "CREATE SCHEMA postgres")  # It comes first on the administrator's path.
    await upgrade_database(url)
    owners = """
        SELECT relowner::regrole::text, proowner::regrole::text FROM pg_class, pg_proc
        WHERE pg_class.oid = 'public.qrt_outbox'::regclass
            AND pg_proc.oid = 'public.qrt_send'::regproc
    """
    assert await sql(url, owners) == [("proprietor", "proprietor")]
