"""Several hosts in one URL, and commits that the synchronous replica may lack."""

import asyncio
import math
import socket
from contextlib import contextmanager

import pytest

import queue_runtime as qr
from queue_runtime.errors import ConnectionFailed, OutcomeUnknown, StorageError
from queue_runtime_broker.store.postgres import failover, pool
from queue_runtime_broker.store.protocol import Append, Verdict
from tests.support.pgbouncer import pgbouncer
from tests.support.postgres import PostgresServer
from tests.support.stores import Stream, sql

WAITING = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
COMMIT_NOTHING = (
    "SELECT set_config('synchronous_commit', 'on', true), pg_logical_emit_message(true, '', '')"
)
INTERRUPTIONS = ["pg_cancel_backend", "pg_terminate_backend"]


@pytest.fixture(scope="module")
def first():
    """A server on timeline 1."""
    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="module")
def second():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def url(first):
    yield first.create_database()
    first.sql("ALTER SYSTEM RESET synchronous_standby_names")
    first.sql("SELECT pg_reload_conf()")


def demote(server):
    server.stop()
    (server.data / "standby.signal").touch()
    server.start()


def url_of(*ports, user="postgres"):
    return f"postgresql://{user}@{','.join(f'127.0.0.1:{port}' for port in ports)}/postgres"


@contextmanager
def silent_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


async def port_in_use(store):
    return (await store._pool.read("SELECT inet_server_port()"))[0][0]


async def test_a_silent_host_does_not_hide_the_primary(first, opened):
    with silent_port() as silent:
        await Stream(await opened(url_of(silent, first.port))).write()


async def test_the_hosts_may_come_from_the_environment(first, opened, monkeypatch):
    with silent_port() as silent:
        monkeypatch.setenv("PGHOST", "127.0.0.1,127.0.0.1")
        monkeypatch.setenv("PGPORT", f"{silent},{first.port}")
        assert await port_in_use(await opened("postgresql://postgres@/postgres")) == first.port


async def test_silent_hosts_are_given_up_on(opened):
    no_answer = pytest.raises(ConnectionFailed, match=r"cannot reach a primary.*no answer in time")
    with silent_port() as one, silent_port() as other, no_answer:
        await opened(url_of(one, other) + "?connect_timeout=1")


async def test_a_refused_login_is_reported_before_a_host_that_is_down(first, opened):
    with socket.socket() as down, pytest.raises(StorageError, match='"stranger" does not exist'):
        down.bind(("127.0.0.1", 0))
        await opened(url_of(down.getsockname()[1], first.port, user="stranger"))


@pytest.fixture
async def before_promotion(first, second, opened, monkeypatch):
    """A store that uses the first server, while the second is a standby."""
    monkeypatch.setattr(failover, "SLOW_SECONDS", 0.2)
    monkeypatch.setattr(failover, "SEARCH_EVERY_SECONDS", math.inf)
    await opened(second.url())
    demote(second)
    store = await opened(url_of(first.port, second.port))
    assert await port_in_use(store) == first.port
    return store


async def test_a_statement_that_hangs_on_a_former_primary_is_given_up(second, before_promotion):
    connection = await before_promotion._pool.connect()
    second.sql("SELECT pg_promote()")
    with pytest.raises(ConnectionFailed, match="closed"):
        await connection.fetch("SELECT pg_sleep(60)")
    assert await port_in_use(before_promotion) == second.port


async def test_a_reader_leaves_a_former_primary(second, before_promotion, monkeypatch):
    second.sql("SELECT pg_promote()")
    monkeypatch.setattr(failover, "SEARCH_EVERY_SECONDS", 0)
    while await port_in_use(before_promotion) != second.port:
        await asyncio.sleep(0.05)


async def test_a_connection_ends_when_its_host_stops_answering(postgres_url, opened):
    connection = await (await opened(postgres_url))._pool.connect()
    connected = pool._transports[connection.driver].get_extra_info("socket")
    assert connected.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert connected.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 10_000
    connection.drop()


async def require_replica(url, name):
    """No replica ever connects, so commits wait until the name is set to nothing again."""
    await sql(url, f"ALTER SYSTEM SET synchronous_standby_names = '{name}'")
    await sql(url, "SELECT pg_reload_conf()")
    # The setting holds for commits only once the checkpointer has read it.
    while name:
        probe = asyncio.create_task(sql(url, COMMIT_NOTHING))
        waited = await is_waiting(url, probe)
        await sql(url, f"SELECT pg_cancel_backend(pid) {WAITING}")
        await probe
        if waited:
            return


async def is_waiting(url, task):
    """Whether a commit starts to wait for the replica before the task ends."""
    while not task.done():
        if await sql(url, f"SELECT pid {WAITING}"):
            return True
    return False


async def interrupt(url, task, how):
    assert await is_waiting(url, task)
    await sql(url, f"SELECT {how}(pid) {WAITING}")


async def write_unreplicated(url, stream, how="pg_cancel_backend"):
    await require_replica(url, "absent")
    append = stream.next()
    writing = asyncio.create_task(stream.store.append([append]))
    await interrupt(url, writing, how)
    with pytest.raises(OutcomeUnknown):
        await writing
    while not await stream.stored():
        pass
    stream.rows.append(append.row)


@pytest.mark.parametrize("how", INTERRUPTIONS)
async def test_a_commit_that_stopped_waiting_is_in_doubt(url, opened, how):
    await sql(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET client_min_messages = error")
    stream = Stream(await opened(url))
    await write_unreplicated(url, stream, how)
    assert await stream.stored() == stream.rows


async def compare_head(store, stream):
    assert await store.append([Append(stream.id, stream.head)]) == [Verdict.ACCEPTED]


async def read_under_lock(store, stream):
    async with store.locked([stream.id]) as transaction:
        assert await transaction.read_log(stream.id, 1, 1) == stream.rows


@pytest.mark.parametrize("read", [compare_head, read_under_lock])
@pytest.mark.parametrize("pooled", [False, True])
async def test_a_read_waits_once_for_the_replica(first, url, opened, read, pooled):
    await sql(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET synchronous_commit = off")
    stream = Stream(await opened(url))
    with pgbouncer(first) as route:
        other = await opened(route(url) if pooled else url)
        await write_unreplicated(url, stream)

        reading = asyncio.create_task(read(other, stream))
        assert await is_waiting(url, reading)
        await require_replica(url, "")
        await reading

        await require_replica(url, "absent")
        reading = asyncio.create_task(read(other, stream))
        assert not await is_waiting(url, reading)
        await reading
        await other.close()


async def test_a_writer_does_not_wait_to_read_its_own_head(url, opened):
    stream = Stream(await opened(url))
    await stream.write()
    await require_replica(url, "absent")
    assert not await is_waiting(url, asyncio.create_task(compare_head(stream.store, stream)))


@pytest.mark.parametrize("how", INTERRUPTIONS)
async def test_a_send_is_not_acknowledged_until_the_replica_has_it(url, how):
    async with qr.connect(url, retry=False) as client:
        await client.create_queue(qr.QueueDefinition("jobs"))
        await require_replica(url, "absent")
        sending = asyncio.create_task(client.queue("jobs").send("once"))
        # The first wait is the commit's, and the later ones are those of its recovery.
        for _ in range(3):
            await interrupt(url, sending, how)
            await asyncio.wait([sending], timeout=0.2)
        assert await is_waiting(url, sending)
        await require_replica(url, "")
        await sending
        assert [message.text for message in await client.queue("jobs").peek()] == ["once"]
