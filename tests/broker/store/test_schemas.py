"""The broker and the nonce store keep to the schema that their URL asks for."""

from urllib.parse import quote

import pytest

import queue_runtime as qr
from queue_runtime._crypto.nonces.sql import SqlNonceStore
from queue_runtime._crypto.nonces.store import NonceClaim
from tests.support.pgbouncer import pgbouncer
from tests.support.stores import sql

EVERY_SETTING = [
    *("options", "search_path", "default_transaction_isolation", "jit"),
    *("enable_seqscan", "enable_bitmapscan", "enable_sort"),
]


@pytest.fixture(scope="module", params=[None, ["options"], EVERY_SETTING], ids=str)
def route(request, postgres_server):
    """Straight to the server, or through a PgBouncer that ignores those settings."""
    if request.param is None:
        yield str
    else:
        with pgbouncer(postgres_server, request.param) as through:
            yield through


async def schemas_with(url, table="qrt_log"):
    rows = await sql(url, f"SELECT schemaname FROM pg_tables WHERE tablename = '{table}'")
    return {name for (name,) in rows}


async def send(url, text):
    async with qr.connect(url) as client:
        await client.create_queue(qr.QueueDefinition("jobs"))
        await client.queue("jobs").send(text)


async def texts(url):
    async with qr.connect(url) as client:
        return [message.text for message in await client.queue("jobs").receive(10)]


async def test_brokers_in_three_schemas_each_keep_their_own_messages(postgres_url, route):
    await sql(postgres_url, "CREATE SCHEMA queues")
    odd = "My \"odd\" 'one', 100%"
    queries = ["", "?options=-c%20search_path%3Dqueues", f"?schema={quote(odd)}"]
    urls = [route(postgres_url) + query for query in queries]
    for url in urls:
        await send(url, url)
    assert [await texts(url) for url in urls] == [[url] for url in urls]
    assert await schemas_with(postgres_url) == {"public", "queues", odd}


@pytest.mark.parametrize("query", ["schema=queues", "options=-csearch_path%3Dqueues"])
async def test_nonces_go_to_the_schema_asked_for(postgres_url, route, query):
    if "options" in query:
        await sql(postgres_url, "CREATE SCHEMA queues")
    claim = NonceClaim(nonce=b"n", holder=b"h", turn=1, next_turn=2, expires_at=100)
    for url in (route(postgres_url), f"{route(postgres_url)}?{query}"):
        store = SqlNonceStore(url)
        try:
            await store.check(0)
            assert [await store.claim([claim], 0) for _ in range(3)] == [{b"n"}, set(), set()]
        finally:
            await store.close()
    assert await schemas_with(postgres_url, "qrt_nonces_v1") == {"public", "queues"}


async def test_a_missing_schema_in_the_search_path_does_not_lead_to_the_next(postgres_url):
    with pytest.raises(qr.StorageError, match="schema 'queues'"):
        await qr.connect(f"{postgres_url}?options=-csearch_path%3Dqueues,public")
    assert await schemas_with(postgres_url) == set()


async def test_schema_wins_over_a_search_path_that_shows_other_tables(postgres_url, caplog):
    await send(postgres_url, "public")
    url = f"{postgres_url}?schema=queues&options=-csearch_path%3Dqueues,public"
    await send(url, "queues")
    assert await texts(url) == ["queues"]
    assert "those in 'public' are not used" in caplog.text


async def test_queues_in_a_later_schema_of_the_search_path_stay_in_use(postgres_url, caplog):
    await send(postgres_url, "kept")
    await sql(postgres_url, "CREATE SCHEMA app")
    assert await texts(f"{postgres_url}?options=-csearch_path%3Dapp,public") == ["kept"]
    assert "using the queues in the schema 'public'" in caplog.text


async def test_pgoptions_chooses_the_schema_of_a_new_database(postgres_url, monkeypatch):
    await sql(postgres_url, "CREATE SCHEMA app")
    monkeypatch.setenv("PGOPTIONS", "-c search_path=app")
    await send(postgres_url, "x")
    assert await schemas_with(postgres_url) == {"app"}


async def test_pgoptions_does_not_hide_existing_queues(postgres_url, monkeypatch):
    await send(postgres_url, "kept")
    await sql(postgres_url, "CREATE SCHEMA app")
    monkeypatch.setenv("PGOPTIONS", "-c search_path=app")
    with pytest.raises(qr.StorageError, match="the queues are in 'public'"):
        await qr.connect(postgres_url)


async def test_a_role_needs_no_right_beyond_its_schema(postgres_url):
    await sql(postgres_url, "CREATE ROLE tenant LOGIN")
    await sql(postgres_url, "CREATE SCHEMA queues AUTHORIZATION tenant")
    url = postgres_url.replace("postgres@", "tenant@")
    await send(f"{url}?schema=queues", "x")
    with pytest.raises(qr.StorageError, match="permission denied"):
        await qr.connect(f"{url}?schema=other")
    assert await schemas_with(postgres_url) == {"queues"}
