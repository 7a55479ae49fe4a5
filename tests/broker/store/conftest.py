import gzip
from pathlib import Path

import pytest

from queue_runtime._model.clock import ManualClock
from queue_runtime_broker.store.memory import MemoryDatabase, MemoryStore
from queue_runtime_broker.store.opening import open_store

RELEASED = Path(__file__).parents[2] / "fixtures" / "v1"


@pytest.fixture
async def opened():
    """Opens stores, and closes them after the test."""
    stores = []

    async def open_one(url, clock=None):
        stores.append(await open_store(url, clock))
        return stores[-1]

    yield open_one
    for store in stores:
        await store.close()


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/queues.db"


@pytest.fixture(scope="session")
def shared_postgres_url(postgres_server):
    """For tests that keep to their own streams and names."""
    return postgres_server.create_database()


@pytest.fixture(params=["sqlite", "postgres"])
def empty_url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def kind(request):
    return request.param


@pytest.fixture
def clock():
    return ManualClock(1_000_000)


@pytest.fixture
def connect(kind, request, opened, clock):
    """Each call gives what another process would have."""
    database = MemoryDatabase()

    async def in_memory():
        return MemoryStore(clock, database)

    if kind == "memory":
        return in_memory
    url = request.getfixturevalue("sqlite_url" if kind == "sqlite" else "shared_postgres_url")
    return lambda: opened(url, clock)


@pytest.fixture
def load_level_1(request, tmp_path):
    """Gives the URL of a new copy of the database that the first release filled."""

    def load(kind):
        if kind == "sqlite":
            file = tmp_path / "released.db"
            file.write_bytes(gzip.decompress((RELEASED / "broker.sqlite.gz").read_bytes()))
            return f"sqlite:///{file}"
        server = request.getfixturevalue("postgres_server")
        url = server.create_database()
        dump = gzip.decompress((RELEASED / "broker.postgresql.sql.gz").read_bytes()).decode()
        server.run("psql", "-Xq", "-v", "ON_ERROR_STOP=1", url, input=dump)
        return url

    return load


@pytest.fixture(params=["sqlite", "postgres"])
def level_1_url(request, load_level_1):
    return load_level_1(request.param)
