import pytest

from queue_runtime._client.connect import open_client
from queue_runtime._model.clock import ManualClock
from tests.support.crypto import Rig


@pytest.fixture
async def rig(monkeypatch):
    clock = ManualClock()
    rig = Rig(clock, await open_client("memory://", clock=clock, crypto=False), monkeypatch)
    yield rig
    for client in [*rig.clients, rig.plain_client]:
        await client.close()
