"""What `qr.outbox.send` does, whichever library the connection is of."""

import os
import secrets
import sqlite3
import time
import traceback
from contextlib import closing

import psycopg
import pytest
import sqlalchemy
from alembic.autogenerate import produce_migrations
from alembic.migration import MigrationContext
from opentelemetry.sdk.trace import TracerProvider

import queue_runtime as qr
from queue_runtime._client.connect import open_client
from queue_runtime._model.clock import ManualClock
from queue_runtime_broker.store.urls import sqlite_path

on_postgres = pytest.mark.parametrize("kind", ["postgresql"])
on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


def engine_for(url):
    url = url.replace("postgresql:", "postgresql+psycopg:")
    return sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)


@pytest.fixture
def connection(url, kind, queue):
    opened = sqlite3.connect(sqlite_path(url)) if kind == "sqlite" else psycopg.connect(url)
    with closing(opened):
        yield opened


async def texts(queue):
    return [message.text for message in await queue.receive(9, wait=60)]


async def test_a_rolled_back_savepoint_never_arrives(connection, queue):
    qr.outbox.send(connection, queue.name, "before")
    connection.execute("SAVEPOINT part")
    qr.outbox.send(connection, queue.name, "undone")
    connection.execute("ROLLBACK TO part")
    qr.outbox.send(connection, queue.name, "after")
    connection.commit()
    assert await texts(queue) == ["before", "after"]


@on_postgres
async def test_an_open_transaction_delays_no_other_send(url, connection, queue):
    qr.outbox.send(connection, queue.name, "slow")
    with psycopg.connect(url) as other:
        qr.outbox.send(other, queue.name, "quick")
    assert await texts(queue) == ["quick"]
    await queue.send("direct")
    assert await texts(queue) == ["direct"]
    connection.commit()
    assert await texts(queue) == ["slow"]


async def test_a_delay_holds_the_message_back(connection, queue):
    qr.outbox.send(connection, queue.name, qr.Message("later", delay=600))
    qr.outbox.send(connection, queue.name, "now")
    connection.commit()
    assert await texts(queue) == ["now"]
    assert (await queue.stats()).scheduled == 1


async def test_a_refusal_is_our_error_and_does_not_quote_the_body(url, client, queue):
    sessions = f"{queue.name}-sessions"
    await client.create_queue(qr.QueueDefinition(sessions, sessions=True))
    secret = secrets.token_hex(8)
    for name, message, error, text in [
        ("nowhere", secret, qr.QueueNotFound, "no queue"),
        ("no where", secret, qr.InvalidArgument, "not a queue name"),
        (queue.name, secret * 999, qr.MessageTooLarge, "max_message_bytes"),
        (sessions, secret, qr.InvalidArgument, "needs a session_id"),
        (queue.name, qr.Message("", properties={"a": "\0"}), qr.InvalidArgument, "as bytes"),
    ]:
        with engine_for(url).connect() as connection, pytest.raises(error, match=text) as raised:
            qr.outbox.send(connection, name, message)
        assert secret not in "".join(traceback.format_exception(raised.value))


@on_postgres
async def test_another_error_stays_the_drivers(connection, queue):
    connection.execute("SET TRANSACTION READ ONLY")
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        qr.outbox.send(connection, queue.name, "x")


@on_postgres
async def test_a_missing_grant_says_what_to_run(connection, queue):
    connection.execute(f"CREATE ROLE {queue.name}; SET ROLE {queue.name}")
    with pytest.raises(qr.Unauthorized, match="GRANT EXECUTE ON FUNCTION qrt_send"):
        qr.outbox.send(connection, queue.name, "x")


@on_sqlite
async def test_the_prefix_comes_from_the_environment_unless_given(connection, queue, monkeypatch):
    monkeypatch.setenv("QUEUE_RUNTIME_PREFIX", queue.name[:4])
    qr.outbox.send(connection, queue.name[4:], "environment")
    qr.outbox.send(connection, queue.name[2:], "given", prefix=queue.name[:2])
    connection.commit()
    assert await texts(queue) == ["environment", "given"]


async def test_a_schema_is_named_or_comes_from_the_url(postgres_url, monkeypatch):
    url = f"{postgres_url}?schema=My%20:q%25s"
    async with qr.connect(url) as client:
        await client.create_queue(qr.QueueDefinition("jobs"))
        with psycopg.connect(postgres_url) as connection:
            for schema in (None, "absent"):
                with pytest.raises(qr.Unsupported, match="schema="), connection.transaction():
                    qr.outbox.send(connection, "jobs", "x", schema=schema)
            qr.outbox.send(connection, "jobs", "named", schema="My :q%s")
        assert await texts(client.queue("jobs")) == ["named"]
        monkeypatch.setenv("QUEUE_RUNTIME_URL", url)
        with engine_for(postgres_url).begin() as connection:
            qr.outbox.send(connection, "jobs", "from the URL")
        assert await texts(client.queue("jobs")) == ["from the URL"]


class CountedKeys:
    def __init__(self):
        self.inner = qr.InMemoryKeyProvider({"k": os.urandom(32)}, current="k")
        self.loads = 0

    async def load(self):
        self.loads += 1
        return await self.inner.load()


async def test_messages_are_encrypted_with_one_read_of_the_keys(url, connection, queue):
    keys = CountedKeys()
    crypto = qr.CryptoConfig(keys, plaintext_policy="reject")
    for text in ("one secret", "two secrets"):
        qr.outbox.send(connection, queue.name, text, crypto=crypto)
    connection.commit()
    assert keys.loads == 1
    async with qr.connect(url, crypto=crypto) as client:
        assert await texts(client.queue(queue.name)) == ["one secret", "two secrets"]
    assert [b"secret" in message.body for message in await queue.peek(9)] == [False, False]


async def test_a_message_that_went_stale_in_the_outbox_can_be_redriven(tmp_path):
    url = f"sqlite:///{tmp_path}/app.db"
    crypto = qr.CryptoConfig(CountedKeys(), freshness="enqueue")
    async with qr.connect(url) as client:
        await client.create_queue(qr.QueueDefinition("jobs"))
    with engine_for(url).begin() as connection:
        qr.outbox.send(connection, "jobs", "late", crypto=crypto)
    client = await open_client(url, clock=ManualClock(time.time() + 600), crypto=crypto)
    try:
        jobs = client.queue("jobs")
        while not (await jobs.stats()).dead_lettered:
            assert await jobs.receive() == []
        await jobs.dead_letters.redrive()
        assert await texts(jobs) == ["late"]
    finally:
        await client.close()


async def test_alembic_leaves_the_brokers_tables_alone(url, queue):
    with engine_for(url).connect() as connection:
        connection.exec_driver_sql("CREATE TABLE IF NOT EXISTS obsolete (id integer)")

        def changed(**options):
            context = MigrationContext.configure(connection, opts=options)
            script = produce_migrations(context, sqlalchemy.MetaData())
            return {operation.table_name for operation in script.upgrade_ops.ops}

        assert {"qrt_log", "qrt_outbox"} < changed()
        assert changed(include_name=qr.outbox.include_name) == {"obsolete"}


@on_sqlite
async def test_a_message_carries_the_trace_context(connection, queue, monkeypatch):
    # A tracer provider cannot be unset, so the process's own is left alone.
    monkeypatch.setattr("queue_runtime._outbox.outgoing.tracing_is_on", lambda: True)
    with TracerProvider().get_tracer("shop").start_as_current_span("request") as span:
        qr.outbox.send(connection, queue.name, "traced")
    connection.commit()
    (message,) = await queue.receive(wait=60)
    assert f"{span.get_span_context().trace_id:032x}" in message.properties["traceparent"]


async def test_a_topics_name_publishes_to_its_subscriptions(client, connection):
    name = f"t{secrets.token_hex(6)}"
    await client.create_topic(qr.TopicDefinition(name))
    await client.create_subscription(name, qr.QueueDefinition("paid"), filter="paid = true")
    for paid in (False, True):
        qr.outbox.send(connection, name, qr.Message(str(paid), properties={"paid": paid}))
    connection.commit()
    assert await texts(client.topic(name).subscription("paid")) == ["True"]
