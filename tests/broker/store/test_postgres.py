import asyncio
import json
import socket
import time
import traceback

import asyncpg
import pytest

from queue_runtime.errors import (
    ConnectionFailed,
    InvalidArgument,
    OutcomeUnknown,
    StorageError,
    Throttled,
)
from queue_runtime_broker.store.postgres import appends, pool, wakeups
from queue_runtime_broker.store.postgres import store as postgres_store
from queue_runtime_broker.store.protocol import Append, BodyRow, Head, LogRow, Verdict
from queue_runtime_broker.store.sql import blobs, indexing, queries
from tests.support.pgbouncer import pgbouncer
from tests.support.postgres import PostgresServer
from tests.support.proxy import Proxy
from tests.support.stores import Stream, eventually, sql


@pytest.fixture
async def proxy(postgres_server):
    async with Proxy(postgres_server.port) as proxy:
        yield proxy


@pytest.fixture
async def proxied(proxy, shared_postgres_url, opened):
    """A stream with one row, written through the proxy."""
    stream = Stream(await opened(proxy.route(shared_postgres_url)))
    await stream.write()
    return stream


@pytest.fixture(scope="module")
def through_pooler(postgres_server):
    with pgbouncer(postgres_server) as route:
        yield route


async def set_default(url, setting):
    await sql(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET {setting}")


async def on_insert(url, body):
    """Run some PL/pgSQL as each transaction that wrote to the log commits."""
    await sql(url, f"CREATE FUNCTION spy() RETURNS trigger LANGUAGE plpgsql AS $${body}$$")
    await sql(
        url,
        "CREATE CONSTRAINT TRIGGER spy AFTER INSERT ON qrt_log INITIALLY DEFERRED "
        "FOR EACH ROW EXECUTE FUNCTION spy()",
    )


async def test_connecting_by_socket_into_another_schema(postgres_server, postgres_url, opened):
    await sql(postgres_url, "CREATE SCHEMA queues")
    name = postgres_url.rpartition("/")[2]
    place = f"host={postgres_server.folder}&port={postgres_server.port}"
    url = f"postgres:///{name}?{place}&user=postgres&options=-c%20search_path%3Dqueues"
    await Stream(await opened(url)).write()
    assert await sql(postgres_url, "SELECT count(*) FROM queues.qrt_log") == [(1,)]


async def test_failures_to_connect_name_the_cause_and_no_password(postgres_server, opened):
    await sql(postgres_server.url(), "CREATE DATABASE latin TEMPLATE template0 ENCODING LATIN1")
    server = f"hunter2@127.0.0.1:{postgres_server.port}"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for url, kind, cause in [
            (f"me:hunter2@127.0.0.1:{deaf.getsockname()[1]}/x", ConnectionFailed, "cannot reach"),
            (f"postgres:{server}/absent", StorageError, '"absent" does not exist'),
            (f"stranger:{server}/postgres", StorageError, '"stranger" does not exist'),
            (f"postgres:{server}/latin", StorageError, "must be in UTF8"),
            (f"postgres:{server}/postgres?sslmode=require", ConnectionFailed, "SSL"),
            (f"postgres:{server}/postgres?sslmode=always", InvalidArgument, "sslmode"),
        ]:
            with pytest.raises(kind, match=cause) as caught:
                await opened(f"postgresql://{url}")
            assert "hunter2" not in "".join(traceback.format_exception(caught.value))


async def test_a_role_that_may_not_create_tables(postgres_url, opened):
    await sql(postgres_url, "CREATE ROLE visitor LOGIN")
    await sql(postgres_url, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    with pytest.raises(StorageError, match="permission denied"):
        await opened(postgres_url.replace("postgres@", "visitor@"))


async def test_a_read_only_database(postgres_url, opened):
    await set_default(postgres_url, "default_transaction_read_only = on")
    with pytest.raises(ConnectionFailed, match="read-only"):
        await opened(postgres_url)


async def test_a_crash_loses_no_commit_and_a_standby_is_refused(postgres_server, opened):
    # With these settings, a commit that did not insist would wait ten seconds to be written.
    lazy = {"synchronous_commit": "off", "wal_writer_delay": "10s", "wal_writer_flush_after": "1GB"}
    with PostgresServer(settings=lazy) as server:
        stream = Stream(await opened(server.url()))
        for _ in range(5):
            await stream.write()
        server.crash()
        with pytest.raises(ConnectionFailed):
            await stream.store.ping()
        server.start()
        assert await stream.stored() == stream.rows

        server.stop()
        (server.data / "standby.signal").touch()
        server.start()
        for attempt in (stream.store.ping, stream.write, lambda: opened(server.url())):
            with pytest.raises(ConnectionFailed, match="standby"):
                await attempt()


@pytest.mark.parametrize("pooled", [False, True])
async def test_unsafe_defaults_are_overridden(postgres_url, opened, request, pooled):
    await set_default(postgres_url, "synchronous_commit = off")
    await set_default(postgres_url, "default_transaction_isolation = serializable")
    url = request.getfixturevalue("through_pooler")(postgres_url) if pooled else postgres_url
    stream = Stream(await opened(url))
    await sql(postgres_url, "CREATE TABLE seen (sync text, isolation text)")
    await on_insert(
        postgres_url,
        """BEGIN INSERT INTO seen
        VALUES (current_setting('synchronous_commit'), current_setting('transaction_isolation'));
        RETURN NULL; END""",
    )
    await stream.write()
    await stream.change_catalog("create", "orders")
    assert await sql(postgres_url, "SELECT * FROM seen") == [("on", "read committed")] * 2


@pytest.mark.parametrize("option", ["", "?pgbouncer=true"])
async def test_through_pgbouncer(postgres_url, through_pooler, opened, option):
    url = through_pooler(postgres_url)
    stores = await asyncio.gather(*(opened(url + option) for _ in range(4)))
    heard = []
    stores[0].watch(heard.append)

    async def use(stream):
        await stream.change_catalog("create", f"q{stream.id}")
        for number in range(20):
            bodies = [BodyRow(number, 0, "id", b"body")]
            await stream.write(bodies=bodies, marks=[1])
            assert await stream.store.read_bodies(stream.id, [number]) == bodies
        assert await stream.store.prune_log(stream.id, await stream.snapshot(10))
        assert await stream.stored() == stream.rows[9:]

    await asyncio.gather(*(use(Stream(store)) for store in stores * 2))
    await eventually(lambda: heard)
    leftovers = (
        "SELECT name FROM pg_prepared_statements UNION SELECT pg_listening_channels() "
        "UNION SELECT name FROM pg_settings WHERE name = 'jit' AND source = 'session'"
    )
    connection = await asyncpg.connect(url, statement_cache_size=0)
    assert [await connection.fetch(leftovers) for _ in range(6)] == [[]] * 6
    await connection.close()


async def test_a_full_disk_is_a_refusal_that_passes(postgres_url, opened):
    stream = Stream(await opened(postgres_url))
    await on_insert(postgres_url, "BEGIN RAISE disk_full; END")
    with pytest.raises(Throttled, match="full"):
        await stream.write()
    await sql(postgres_url, "DROP FUNCTION spy CASCADE")
    await stream.write()


async def test_an_append_is_one_round_trip(proxy, proxied):
    await eventually(lambda: not proxied.store._wakeups._unannounced)
    await proxied.store._wakeups.close()
    await proxied.write()
    proxy.requests.clear()
    await proxied.write(bodies=[BodyRow(1, 0, "id", b"body")], marks=[1])
    assert len(proxy.requests) == 1


async def test_comparing_a_head_starts_no_transaction(postgres_url, opened):
    stream = Stream(await opened(postgres_url))
    connection = await stream.store._pool.connect()
    await connection.execute("BEGIN")
    await stream.store._call_append(connection, [Append(stream.id, stream.head)], 2, commits=False)
    locks = "SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'advisory'"
    assert tuple(*await connection.fetch(f"SELECT txid_current_if_assigned(), ({locks})")) == (
        None,
        0,
    )
    connection.drop()


async def test_a_lost_reply_is_an_unknown_outcome(proxy, proxied):
    append = proxied.next()
    proxy.drop_reply(append.row.commit_id)
    with pytest.raises(OutcomeUnknown):
        await proxied.store.append([append])
    assert (await proxied.stored())[-1] == append.row


async def test_a_transaction_is_in_doubt_only_once_it_commits(proxy, proxied):
    append = proxied.next()
    for marker, kind in [(append.row.commit_id, ConnectionFailed), (b"COMMIT\0", OutcomeUnknown)]:
        assert await proxied.stored() == proxied.rows
        proxy.drop_reply(marker)
        with pytest.raises(ConnectionFailed) as caught:
            async with proxied.store.locked([proxied.id]) as transaction:
                await transaction.commit([append])
        assert caught.type is kind
    assert (await proxied.stored())[-1] == append.row


async def test_a_dead_idle_connection_fails_no_read_and_no_lock(proxy, proxied):
    store, stream = proxied.store, proxied.id
    faults = [proxy.drop_reply(b"qrt_heads")]
    assert await store.heads([stream]) == {stream: proxied.head}
    faults.append(proxy.drop_reply(proxied.head.checksum.hex().encode()))
    assert await store.append([Append(stream, proxied.head)]) == [Verdict.ACCEPTED]
    faults.append(proxy.drop_reply(b"qrt_lock"))
    async with store.locked([stream]):
        assert all(fault.struck.is_set() for fault in faults)


async def test_a_silent_server_is_given_up_on(proxy, proxied, monkeypatch):
    await proxied.store._wakeups.close()
    await proxied.store.ping()
    proxy.silent = True
    with monkeypatch.context() as patch, pytest.raises(OutcomeUnknown, match="no answer in time"):
        patch.setattr(pool, "ANSWER_SECONDS", 0.05)
        await proxied.write()
    proxy.silent = False
    await proxied.write()


async def test_listening_resumes_after_a_failure(proxy, proxied, shared_postgres_url, opened):
    heard = []
    proxied.store.watch(heard.append)
    await eventually(lambda: heard == [None])
    await proxy.cut()
    await eventually(lambda: heard == [None, None])
    other = Stream(await opened(shared_postgres_url))
    await other.write()
    await other.store.close()
    await eventually(lambda: other.id in heard)


async def test_a_lone_writer_seldom_notifies(proxy, postgres_url, opened):
    stream, heard = Stream(await opened(proxy.route(postgres_url))), []
    stream.store.watch(heard.append)
    await eventually(lambda: heard)
    started = time.monotonic()
    for _ in range(200):
        await stream.write()
    notices = sum(b" %d" % stream.id in request for request in proxy.requests)
    assert 1 <= notices <= 2 + (time.monotonic() - started) * 4


async def test_a_node_is_quick_to_notify_other_nodes_only_of_their_streams(
    postgres_url, opened, monkeypatch
):
    monkeypatch.setattr(wakeups, "_PAUSE_SECONDS_ALONE", 3600)
    writer, listener, heard = await opened(postgres_url), await opened(postgres_url), []
    own, foreign = Stream(writer), Stream(writer)
    for store in (writer, listener):
        store.join_nodes(lambda stream: stream == own.id)
        store.watch(heard.append)
    await eventually(lambda: heard == [None, None])
    await own.write()
    await eventually(lambda: own.id in heard)
    for _ in range(20):
        await own.write()
    assert heard.count(own.id) <= 2
    await foreign.write()
    await eventually(lambda: foreign.id in heard)


async def test_a_frozen_holder_loses_its_lock(shared_postgres_url, opened, monkeypatch):
    frozen, other = await opened(shared_postgres_url), await opened(shared_postgres_url)
    stream = Stream(other)
    monkeypatch.setattr(postgres_store, "IDLE_HOLDER_SECONDS", 0.1)
    async with frozen.locked([stream.id]) as transaction:
        monkeypatch.undo()
        late = stream.next()
        await stream.change_catalog("create", f"q{stream.id}")
        with pytest.raises(ConnectionFailed):
            await transaction.commit([late])
    assert await stream.stored() == stream.rows


@pytest.mark.parametrize("jump", [3_600_000, -3_600_000])
async def test_a_wrong_clock_is_refused_and_set_right(shared_postgres_url, opened, jump):
    stream = Stream(await opened(shared_postgres_url))
    stream.store._database_clock._offset += jump
    assert await stream.store.append([stream.next()]) == [Verdict.CLOCK]
    assert abs(stream.store.now() - time.time() * 1000) < 60_000
    await stream.write()


async def test_reads_stay_cheap_with_stale_statistics_and_an_old_snapshot(postgres_url, opened):
    store = await opened(postgres_url)
    stream = Stream(store)
    await stream.write(bodies=[BodyRow(0, 0, "id", b"")], marks=[1])
    await sql(postgres_url, "ANALYZE")
    connection = await store._pool.connect()
    refused = Append(stream.id, Head(1, b"another"), LogRow(2, 0, b"", b"", b""))
    calls = [
        ("SELECT qrt_heads_v1($1)", [[stream.id]]),
        ("SELECT qrt_read_log_v1($1, 15000, 0, 2, 1000)", [stream.id]),
        *(
            (statement.sql, [2, None, None, *statement.values])
            for level in (1, 2)
            for some in ([refused], [refused] * 2)
            for statement in [appends.statement_for(some, level, store._pool)]
        ),
        *(
            call.render(postgres_store._DIALECT)
            for call in (
                queries.read_bodies(stream=stream.id, numbers=[19_999]),
                blobs.read_blobs(stream=stream.id, spans="[[9000, 9001], [19999, 19999]]"),
                blobs.find_ids(stream=stream.id, spans="[[9000, 9009]]", wanted=b"id"),
                blobs.list_ranges(stream=stream.id, first=9000, limit=9),
                blobs.last_number(stream=stream.id),
                blobs.lock_blobs(stream=stream.id, lasts=[19_999]),
                blobs.delete_blobs(stream=stream.id, lasts=[19_000]),
                blobs.set_copies(ids=[19_999], remaining=1),
                indexing.list_marks(stream=stream.id, first=15_000, limit=9),
                indexing.find_mark(stream=stream.id, first=15_000, last=15_063, wanted=b"mark"),
                indexing.find_entries(stream=stream.id, prefix=5, tail=0, last=20_000, limit=9),
                indexing.read_entries(stream=stream.id, spans="[[9000, 9001]]"),
                indexing.delete_entries(stream=stream.id, lasts=[19_000]),
                queries.find_messages(stream=stream.id, id_hash=5, message_id="id", limit=9),
                queries.list_body_numbers(stream=stream.id, first=9000, last=2**62, limit=9),
                queries.first_row_from(stream=stream.id, start=15_000),
                queries.read_rows(stream=stream.id, positions=[10_000, 19_000]),
                queries.list_marked(stream=stream.id, mark=500, start=1, limit=9),
                queries.list_row_marks(stream=stream.id, first=10_000, last=20_000, limit=9),
                queries.delete_bodies(stream=stream.id, numbers=[5, 19_000]),
                queries.delete_marks(stream=stream.id, marks=[5, 19_000], first=2, last=9),
            )
        ),
    ]

    async def pages_read():
        explain = "EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON)"
        answers = [await connection.fetch(f"{explain} {text}", *values) for text, values in calls]
        plans = [json.loads(answer[0][0])[0]["Plan"] for answer in answers]
        return [plan["Shared Hit Blocks"] + plan["Shared Read Blocks"] for plan in plans]

    for _ in range(7):  # Enough for the server to settle on its plans.
        await pages_read()
    observer = await asyncpg.connect(postgres_url)
    await observer.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM qrt_log")
    many = "FROM generate_series(2, 20000) AS n"
    await connection.execute(
        f"""INSERT INTO qrt_log SELECT {stream.id}, n, n, '', '', '', 'events' {many};
        INSERT INTO qrt_messages SELECT {stream.id}, n, 0, n, 'id', '' {many};
        INSERT INTO qrt_blobs SELECT {stream.id}, n, n, '', '', NULL, '' {many};
        INSERT INTO qrt_shared SELECT n, 2 {many};
        INSERT INTO qrt_ids SELECT {stream.id}, n, n, n, 0, 0 {many};
        INSERT INTO qrt_marks SELECT {stream.id}, n, n {many};
        DELETE FROM qrt_log WHERE position < 10000"""
    )
    await pages_read()  # Refills the caches of the catalog, which growth has invalidated.
    pages = await pages_read()
    assert max(pages) < 25, pages
    await observer.close()
    connection.drop()
