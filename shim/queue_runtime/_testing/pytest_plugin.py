"""Fixtures for testing programs that use queues.

pytest loads this module in every run, so each fixture imports what it needs only when it is used.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

import queue_runtime as qr

if TYPE_CHECKING:
    from queue_runtime._model.clock import ManualClock
    from queue_runtime._testing.scratch_server import ScratchServer

try:
    from pytest_asyncio import fixture as async_fixture
except ImportError:  # AnyIO's plugin runs ordinary async fixtures.
    async_fixture = pytest.fixture  # type: ignore[assignment]

# Settings that a developer's shell holds for a real broker must not apply in a test.
_ISOLATED: dict[str, Any] = {"prefix": "", "crypto": False}


@pytest.fixture
def queue_clock() -> ManualClock:
    """The clock of `queue_client` and `sync_queue_client`. It moves only by `advance(seconds)`."""
    from queue_runtime._model.clock import ManualClock

    return ManualClock()


@pytest.fixture
def queue_options() -> dict[str, Any]:
    """Override this to give the clients arguments of `connect`, such as `crypto`."""
    return {}


@async_fixture
async def queue_client(
    queue_clock: ManualClock, queue_options: dict[str, Any]
) -> AsyncIterator[qr.Client]:
    """An async client of an empty broker in memory."""
    from queue_runtime._client.connect import open_client

    options = _ISOLATED | queue_options
    async with await open_client("memory://", clock=queue_clock, **options) as client:
        yield client


@pytest.fixture
def sync_queue_client(
    queue_clock: ManualClock, queue_options: dict[str, Any]
) -> Iterator[qr.sync.Client]:
    """A sync client of an empty broker in memory."""
    from queue_runtime._client.connect import open_client
    from queue_runtime._client.loop_thread import wait_for

    opening = open_client("memory://", clock=queue_clock, **_ISOLATED | queue_options)
    with qr.sync.Client(wait_for(opening)) as client:
        yield client


@pytest.fixture(scope="session")
def _queue_server_process(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ScratchServer]:
    from queue_runtime._testing.scratch_server import scratch_server

    with scratch_server(tmp_path_factory.mktemp("queue-server")) as server:
        yield server


@pytest.fixture
def queue_server(_queue_server_process: ScratchServer) -> Iterator[ScratchServer]:
    """A running broker with no queues: `.url`, `.boto3_options` and `.connection_string`."""
    yield _queue_server_process
    with qr.sync.connect(_queue_server_process.url, **_ISOLATED) as client:
        for definition in client.list_queues():
            client.delete_queue(definition.name)
