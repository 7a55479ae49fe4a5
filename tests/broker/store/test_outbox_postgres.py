"""The outbox among PostgreSQL's concurrent transactions, roles and schemas."""

import json

import asyncpg
import pytest
from msgspec.structs import replace

from queue_runtime_broker.store.postgres import outbox
from queue_runtime_broker.store.protocol import Verdict
from tests.support.outbox import new_queue, qrt_send
from tests.support.pgbouncer import pgbouncer
from tests.support.stores import sql


@pytest.fixture
async def queue(postgres_url, opened):
    return await new_queue(await opened(postgres_url))


@pytest.fixture
async def application(postgres_url):
    connection = await asyncpg.connect(postgres_url)
    yield connection
    await connection.close()


async def drain(queue):
    rows = await queue.store.read_outbox(99, 9999)
    append = replace(queue.next(), outbox_ids=[row.id for row in rows])
    assert await queue.store.append([append]) == [Verdict.ACCEPTED]
    queue.rows.append(append.row)
    return [row.body.decode() for row in rows]


async def test_json_bodies_are_sent_as_their_text(queue, application):
    for body in ("'[1,2]'", "'[1,2]'::varchar", "'[1,2]'::json", "'[1,2]'::jsonb"):
        await application.execute(f"SELECT qrt_send('{queue.name}', {body})")
    assert await drain(queue) == ["[1,2]"] * 3 + ["[1, 2]"]


async def test_the_message_id_is_returned(queue, postgres_url):
    returned = [await qrt_send(postgres_url, queue.name, message_id=id) for id in ("mine", None)]
    assert [row.message_id for row in await queue.store.read_outbox(9, 99)] == returned
    assert returned[0] == "mine"


@pytest.mark.parametrize("isolation", ["read_committed", "repeatable_read", "serializable"])
async def test_a_long_transaction_delays_nobody(queue, application, postgres_url, isolation):
    async with application.transaction(isolation=isolation):
        await application.execute(f"SAVEPOINT s; SELECT qrt_send('{queue.name}', 'long')")
        for _ in range(2):
            await qrt_send(postgres_url, queue.name, "short")
            assert await drain(queue) == ["short"]
        assert await drain(queue) == []
    await qrt_send(postgres_url, queue.name, "after")
    assert await drain(queue) == ["long", "after"]


async def test_order_follows_the_sends_and_not_the_transaction_ids(
    queue, application, postgres_url
):
    assert await drain(queue) == []
    async with application.transaction():
        await application.execute("SELECT txid_current()")
        await qrt_send(postgres_url, queue.name, "first")
        await application.execute(f"SELECT qrt_send('{queue.name}', 'second')")
    assert await drain(queue) == ["first", "second"]


async def test_what_was_rolled_back_never_arrives(queue, application):
    send = f"SELECT qrt_send('{queue.name}', '%s')"
    await application.execute(f"BEGIN; {send % 'undone'}; ROLLBACK")
    await application.execute(
        f"BEGIN; {send % 'kept'}; SAVEPOINT s; {send % 'undone'}; ROLLBACK TO s; COMMIT"
    )
    assert await drain(queue) == ["kept"]


async def test_a_row_that_another_transaction_is_taking_is_a_conflict(queue, application):
    await application.execute(f"SELECT qrt_send('{queue.name}', 'x')")
    async with application.transaction():
        taken = await application.fetchval("DELETE FROM qrt_outbox RETURNING id")
        append = replace(queue.next(), outbox_ids=[taken])
        assert await queue.store.append([append]) == [Verdict.CONFLICT]


async def test_a_sender_needs_only_a_grant_on_the_function(queue, application, postgres_url):
    await sql(postgres_url, "CREATE ROLE shop")
    await application.execute("SET ROLE shop; SET search_path = ''")
    await application.execute(
        "CREATE TEMPORARY TABLE qrt_queues (); CREATE TEMP TABLE qrt_outbox ()"
    )
    send = f"SELECT public.qrt_send('{queue.name}', 'x', properties => '{{}}')"
    with pytest.raises(asyncpg.InsufficientPrivilegeError):
        await application.execute(send)
    await sql(postgres_url, "GRANT EXECUTE ON FUNCTION qrt_send TO shop")
    await application.execute(send)
    assert await drain(queue) == ["x"]


async def test_in_its_own_schema_through_a_pooler(postgres_server, postgres_url, opened):
    with pgbouncer(postgres_server) as route:
        queue = await new_queue(await opened(route(postgres_url) + "?schema=My%20%24%24%25"))
        await sql(postgres_url, f"""SELECT "My $$%".qrt_send('{queue.name}', 'x')""")
        assert await drain(queue) == ["x"]
        await queue.store.close()


async def test_a_dump_keeps_its_waiting_rows_in_order(queue, postgres_server, postgres_url, opened):
    await qrt_send(postgres_url, queue.name, "dumped")
    copy, dump = postgres_server.create_database(), postgres_server.run("pg_dump", postgres_url)
    postgres_server.run("psql", "-Xq", "-v", "ON_ERROR_STOP=1", copy, input=dump)
    await qrt_send(copy, queue.name, "later")
    queue.store = await opened(copy)
    assert await drain(queue) == ["dumped", "later"]


@pytest.mark.parametrize("noticed", ["by the new index", "by the next full search"])
async def test_rows_restored_from_another_server_are_found(
    queue, application, monkeypatch, noticed
):
    assert await drain(queue) == []
    await application.execute(
        f"""INSERT INTO qrt_outbox (transaction_id, queue, created_at, size, message_id, body)
        SELECT id, '{queue.name}', 0, 1, 'id', 'x' FROM unnest('{{3,99999999999}}'::int8[]) AS id"""
    )
    if noticed == "by the new index":
        await application.execute("REINDEX INDEX qrt_outbox_by_transaction")
    else:
        later = outbox.uptime() + outbox.FULL_SEARCH_SECONDS
        monkeypatch.setattr(outbox, "uptime", lambda: later)
    assert await drain(queue) == ["x", "x"]


async def test_polling_stays_cheap_while_a_snapshot_keeps_dead_rows(
    queue, application, postgres_url
):
    held = await new_queue(queue.store)
    await qrt_send(postgres_url, held.name)
    await sql(postgres_url, "ANALYZE")
    connection = await queue.store._pool.connect()
    known = [None] * 4

    async def poll():
        explain = f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {outbox.POLL}"
        ((answer,),) = await connection.fetch(explain, *known, [], 10)
        ((*known[:], ids, _),) = await connection.fetch(outbox.POLL, *known, [], 10)
        plan = json.loads(answer)[0]["Plan"]
        return len(ids), plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]

    async with application.transaction(isolation="repeatable_read"):
        await application.execute("SELECT txid_current()")
        await poll()
        await sql(
            postgres_url,
            f"""INSERT INTO qrt_outbox (queue, created_at, size, message_id, body)
            SELECT '{queue.name}', 0, 1, 'id', 'x' FROM generate_series(1, 20000)""",
        )
        await poll()
        await sql(postgres_url, f"DELETE FROM qrt_outbox WHERE queue = '{queue.name}'")
        await poll()
        await qrt_send(postgres_url, queue.name)
        found, pages = await poll()
    connection.drop()
    assert found == 2
    assert pages < 40
