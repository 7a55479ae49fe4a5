import secrets

import pytest

import queue_runtime as qr


@pytest.fixture(scope="package")
def databases(postgres_server, tmp_path_factory):
    """The tests share these, and each has a queue of its own."""
    file = tmp_path_factory.mktemp("outbox") / "app.db"
    return {"sqlite": f"sqlite:///{file}", "postgresql": postgres_server.create_database()}


@pytest.fixture(params=["sqlite", "postgresql"])
def kind(request):
    return request.param


@pytest.fixture
def url(databases, kind):
    return databases[kind]


@pytest.fixture
async def client(url):
    async with qr.connect(url) as client:
        yield client


@pytest.fixture
async def queue(client):
    name = f"q{secrets.token_hex(6)}"
    await client.create_queue(qr.QueueDefinition(name, max_message_bytes=2048))
    return client.queue(name)
