import pytest

import queue_runtime as qr
from queue_runtime._testing.scratch_server import scratch_server

CONFIG = """
[keys.admin]
secret = "admin-secret"
rights = ["manage"]

[keys.app]
secret = "app-secret"
rights = ["send", "listen"]

[keys.tenant]
secret = "tenant-secret"
rights = ["manage"]
queues = ["jobs"]

[queues.jobs]
lock_duration = "5m"

[queues.orders]
sessions = true
duplicate_window = "10m"

[queues.seeded]

[[seeds]]
queue = "seeded"
body = "welcome"
properties = { plan = "free" }
"""


@pytest.fixture(scope="session")
def testing_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("testing-server")
    (folder / "qrt.toml").write_text(CONFIG)
    with scratch_server(folder, folder / "qrt.toml") as server:
        yield server


@pytest.fixture
def server(testing_server):
    testing_server.reset()
    return testing_server


@pytest.fixture
def client(server):
    with qr.sync.connect(server.url) as client:
        yield client
