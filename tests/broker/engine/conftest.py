import pytest

from queue_runtime._model.clock import ManualClock
from queue_runtime_broker.engine.engine import Engine, EngineOptions
from queue_runtime_broker.store.memory import MemoryDatabase, MemoryStore


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def database():
    return MemoryDatabase()


@pytest.fixture
async def start(clock, database):
    """Starts another node on the test's database."""
    engines = []

    async def start(store=None, **options):
        engines.append(
            Engine(store or MemoryStore(clock, database), EngineOptions(**options), clock)
        )
        await engines[-1].start()
        return engines[-1]

    yield start
    for engine in engines:
        await engine.close()


@pytest.fixture
async def engine(start):
    return await start()
