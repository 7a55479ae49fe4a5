"""Database URLs as hosts and frameworks hand them out."""

import os
import shutil
from pathlib import Path

import pytest

import queue_runtime as qr
from tests.support.cli import qrt
from tests.support.postgres import PostgresServer, unprivileged_account
from tests.support.server import ServerThread


@pytest.fixture(scope="module")
def secure():
    """A server with TLS, and the file of the authority behind its certificate."""
    with PostgresServer() as server, ServerThread() as issuer:
        server.stop()
        shutil.copy(Path(issuer.ca_file).with_name("private.pem"), server.data / "server.pem")
        if account := unprivileged_account():
            os.chown(server.data / "server.pem", account["user"], account["group"])
        with (server.data / "postgresql.conf").open("a") as settings:
            settings.write("ssl = on\nssl_cert_file = 'server.pem'\nssl_key_file = 'server.pem'\n")
        server.start()
        yield server, str(issuer.ca_file)


async def queues_at(url, **options):
    async with qr.connect(url, retry=False, **options) as client:
        return await client.list_queues()


@pytest.mark.parametrize(
    ("scheme", "query"),
    [
        ("postgresql+psycopg", ""),
        ("postgresql+psycopg2", "?options=-c+search_path%3Dpublic"),
        ("postgresql+asyncpg", "?ssl=disable&prepared_statement_cache_size=0"),
        ("postgresql", "?schema=public&connection_limit=5&pool_timeout=2&pgbouncer=true"),
        ("postgres", "?pool=5&encoding=unicode&prepared_statements=false"),
        ("postgres", "?supa=base-pooler.x"),
        ("postgis", "?conn_max_age=600"),
        ("jdbc:postgresql", "?currentSchema=public"),
    ],
)
async def test_a_frameworks_url_serves_for_queues_and_nonces(shared_postgres_url, scheme, query):
    url = shared_postgres_url.replace("postgresql", scheme, 1) + query
    keys = qr.InMemoryKeyProvider({"k": qr.Key.generate("k")}, "k")
    async with qr.connect(url, crypto=qr.CryptoConfig(keys, track_nonces=url)) as client:
        await client.create_queue(qr.QueueDefinition("hosted"))
        queue = client.queue("hosted")
        await queue.send(scheme)
        (message,) = await queue.receive()
        await queue.complete(message)
        assert message.text == scheme
        await client.delete_queue("hosted")


@pytest.mark.parametrize(("kind", "driver"), [("sqlite", "pysqlite"), ("postgres", "psycopg")])
def test_the_server_and_the_commands_take_a_drivers_suffix(request, kind, driver):
    url = request.getfixturevalue(f"{kind}_url").replace("://", f"+{driver}://")
    with ServerThread(database=url) as server:
        qrt("queue", "create", "orders", "--url", server.url)
    assert "orders" in qrt("queue", "list", "--url", url).text
    assert "orders" in qrt("verify", "--url", url).text


@pytest.mark.parametrize("query", ["sslrootcert=system", "sslmode=require&channel_binding=require"])
async def test_the_certificate_is_verified_against_the_systems_authorities(
    secure, monkeypatch, query
):
    server, authority = secure
    url = f"{server.url()}?{query}"
    with pytest.raises(qr.ConnectionFailed, match="cannot verify the certificate"):
        await queues_at(url)
    monkeypatch.setenv("SSL_CERT_FILE", authority)
    assert await queues_at(url) == []


async def test_channel_binding_says_what_is_done_in_its_place(secure, caplog):
    server, authority = secure
    assert await queues_at(f"{server.url()}?channel_binding=require&sslrootcert={authority}") == []
    assert f"verified against {authority} instead" in caplog.text


async def test_channel_binding_refuses_a_certificate_for_another_name(secure):
    server, authority = secure
    # The resolver reads 127.1 as 127.0.0.1, but the certificate does not have that name.
    url = server.url().replace("127.0.0.1", "127.1")
    with pytest.raises(qr.ConnectionFailed, match="mismatch"):
        await queues_at(f"{url}?channel_binding=require&sslrootcert={authority}")


async def test_channel_binding_never_falls_back_to_plain_text(shared_postgres_url):
    with pytest.raises(qr.ConnectionFailed, match="SSL"):
        await queues_at(f"{shared_postgres_url}?channel_binding=require")
