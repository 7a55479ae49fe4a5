"""Fixtures for testing programs that use queues.

pytest loads this module in every run, so each fixture imports what it needs only when it is used.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Generator, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

import queue_runtime as qr

if TYPE_CHECKING:
    from queue_runtime._model.clock import ManualClock
    from queue_runtime._testing.scratch_server import ScratchServer
    from queue_runtime._testing.shared_server import SharedServer

try:
    from pytest_asyncio import fixture as async_fixture
except ImportError:  # AnyIO's plugin runs ordinary async fixtures.
    async_fixture = pytest.fixture  # type: ignore[assignment]

# Settings that a developer's shell holds for a real broker must not apply in a test.
_ISOLATED: dict[str, Any] = {"prefix": "", "crypto": False}
_SERVER: pytest.StashKey[SharedServer] = pytest.StashKey()


@pytest.fixture
def queue_clock() -> ManualClock:
    """The clock of `queue_client` and `sync_queue_client`. It moves only by `advance(seconds)`."""
    from queue_runtime._model.clock import ManualClock

    return ManualClock()


@pytest.fixture
def queue_options() -> dict[str, Any]:
    """Override this to give the clients arguments of `connect`, such as `crypto`."""
    return {}


@pytest.fixture
def queue_url() -> str:
    """Override this to give both clients one broker, such as `queue_server.url`."""
    return "memory://"


def _clock_for(url: str, clock: ManualClock) -> ManualClock | None:
    """A server has a clock of its own, which `queue_server.advance` moves."""
    return None if url.startswith(("http://", "https://")) else clock


@async_fixture
async def queue_client(
    queue_url: str, queue_clock: ManualClock, queue_options: dict[str, Any]
) -> AsyncIterator[qr.Client]:
    """An async client of an empty broker in memory."""
    from queue_runtime._client.connect import open_client

    clock, options = _clock_for(queue_url, queue_clock), _ISOLATED | queue_options
    async with await open_client(queue_url, clock=clock, **options) as client:
        yield client


@pytest.fixture
def sync_queue_client(
    queue_url: str, queue_clock: ManualClock, queue_options: dict[str, Any]
) -> Iterator[qr.sync.Client]:
    """A sync client of an empty broker in memory."""
    from queue_runtime._client.connect import open_client
    from queue_runtime._client.loop_thread import wait_for

    clock = _clock_for(queue_url, queue_clock)
    opening = open_client(queue_url, clock=clock, **_ISOLATED | queue_options)
    with qr.sync.Client(wait_for(opening)) as client:
        yield client


@pytest.fixture(scope="session")
def queue_server(pytestconfig: pytest.Config) -> ScratchServer:
    """A running broker for any SDK, with test controls. It is cleaned up after each test."""
    return _shared_server(pytestconfig).server


@pytest.fixture
def queue_environment(queue_server: ScratchServer, monkeypatch: pytest.MonkeyPatch) -> None:
    """Sets the variables that point this client and the AWS and Azure SDKs at `queue_server`."""
    for name, value in queue_server.environment.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(autouse=True)
def _queue_server_clean_up(request: pytest.FixtureRequest) -> Iterator[None]:
    yield
    if server := _server_in_use(request):
        server.clean_up()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("queue_server_config", "A settings file for the queue_server fixture.", "paths")
    parser.addini(
        "queue_server_environment",
        "Start queue_server first, and set the SDKs' variables for the whole run.",
        "bool",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """An application may make its clients as it is imported, which a conftest.py may do."""
    if early_config.getini("queue_server_environment"):
        patch = pytest.MonkeyPatch()
        early_config.add_cleanup(patch.undo)
        for name, value in _shared_server(early_config).server.environment.items():
            patch.setenv(name, value)


@pytest.hookimpl(hookwrapper=True)
def pytest_fixture_setup(request: pytest.FixtureRequest) -> Generator[None, object, None]:
    """The queues that a fixture of a wider scope creates last as long as that fixture."""
    server = None if request.scope == "function" else _server_in_use(request)
    if server is None:
        yield
        return
    before, made = server.names(), set[str]()
    # Finalizers run last to first, so the fixture's own teardown still finds its queues.
    request.addfinalizer(lambda: server.discard(made))
    yield
    made |= server.names() - before
    server.keep(made)


def _server_in_use(request: pytest.FixtureRequest) -> SharedServer | None:
    config = request.config
    used = "queue_server" in request.fixturenames or config.getini("queue_server_environment")
    return config.stash.get(_SERVER, None) if used else None


def _shared_server(config: pytest.Config) -> SharedServer:
    from queue_runtime._testing.shared_server import SharedServer

    if _SERVER not in config.stash:
        files = config.getini("queue_server_config")
        if len(files) > 1:
            raise pytest.UsageError("queue_server_config names one file; quote a path with spaces")
        stack = ExitStack()
        config.add_cleanup(stack.close)
        try:
            config.stash[_SERVER] = SharedServer(stack, files[0] if files else None)
        except qr.InvalidArgument as error:
            raise pytest.UsageError(str(error)) from None
    return config.stash[_SERVER]
