import asyncio
import os
import signal
from pathlib import Path

import pytest

from tests.support.postgres import PostgresServer, find_binaries
from tests.support.services import missing

_OUTSIDE_ENVIRONMENT = dict(os.environ)

# No test may find real credentials, a metadata service, or the developer's own broker.
for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_"))]:
    del os.environ[name]
for name in [name for name in os.environ if name.startswith("QUEUE_RUNTIME_")]:
    if not name.startswith("QUEUE_RUNTIME_TEST_"):
        del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=str(Path(__file__).parent / "support" / "aws_credentials"),
)

# A shell's background job ignores Ctrl-C, and processes that tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def postgres_server():
    if find_binaries() is None:
        missing("the PostgreSQL server binaries")
    with PostgresServer() as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    return postgres_server.create_database()


@pytest.fixture(scope="session")
def outside_environment():
    """The variables as they were before the above, for a suite aimed at a real account."""
    return _OUTSIDE_ENVIRONMENT


@pytest.fixture(scope="session", autouse=True)
def quick_service_bus_handshakes():
    """Azure's SDK sleeps after each frame of a handshake, which would add minutes to the suite.

    The provider's connections skip those sleeps here. In a child process they do not.
    """
    from queue_runtime._providers.servicebus.sdk_internals import _Transport

    adopt = _Transport._adopt.__func__

    def adopt_without_sleeps(cls, client):
        open_client = adopt(cls, client).open_async

        async def open_until_ready(*arguments, **options):
            await open_client(*arguments, **options)
            while not await client.client_ready_async():
                await asyncio.sleep(0)

        client.open_async = open_until_ready
        return client

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_Transport, "_adopt", classmethod(adopt_without_sleeps))
        yield
