"""What the contract suite runs against. To add a provider, add one function with `@target`.

CONTRACT_URL=…          run against that URL alone, in real time, such as a real cloud account
CONTRACT_STATE_URL=…    with it, the `state=` broker for SQS
CONTRACT_REAL_TIME=1    run the built-in targets on the system's clock too
"""

import os
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

from queue_runtime._model.clock import ManualClock


@dataclass
class Target:
    url: str
    clock: ManualClock | None = None
    """The clock that the provider goes by. None runs the suite in real time."""
    options: dict = field(default_factory=dict)
    """Keyword arguments for `connect`."""
    shared: bool = True
    """Whether a second client of `url` reaches the same queues."""
    lag: float = 0
    """How many seconds the provider may take to show a message, and its clock be off by."""
    faults: dict = field(default_factory=dict)
    """Test name → where a stand-in departs from the real service. Such a test must fail."""


TARGETS = {}


def target(function):
    """Register a generator that gets pytest's `request`, yields a `Target`, and cleans up."""
    TARGETS[function.__name__] = contextmanager(function)
    return function


def selected():
    return {"account": account} if os.environ.get("CONTRACT_URL") else TARGETS


def brokers():
    """The selected targets that reach this project's broker by its own protocol."""
    return [name for name in selected() if name in ("memory", "sqlite", "postgresql", "http")]


def injected_clock():
    return None if os.environ.get("CONTRACT_REAL_TIME") else ManualClock()


def scratch_folder(request):
    return request.getfixturevalue("tmp_path_factory").mktemp("contract")


@contextmanager
def account(request):
    state = os.environ.get("CONTRACT_STATE_URL")
    options = {"state": state} if state else {}
    with patch.dict(os.environ, request.getfixturevalue("outside_environment"), clear=True):
        yield Target(os.environ["CONTRACT_URL"], options=options, lag=2)


@target
def memory(request):
    yield Target("memory://", injected_clock(), shared=False)


@target
def sqlite(request):
    yield Target(f"sqlite:///{scratch_folder(request)}/queues.db", injected_clock())


@target
def postgresql(request):
    yield Target(request.getfixturevalue("postgres_server").create_database(), injected_clock())


@target
def http(request):
    from tests.support.server import ServerThread

    clock = injected_clock()
    database = f"sqlite:///{scratch_folder(request)}/queues.db"
    with ServerThread(clock=clock, database=database) as server:
        yield Target(server.url, clock)


def state_option(request):
    return {"state": f"sqlite:///{scratch_folder(request)}/state.db"}


@target
def sqs_moto(request):
    from tests.support.moto import shared_moto, sqs_url

    test = "test_an_id_is_remembered_after_completion_and_across_sessions_and_clients"
    fault = "moto forgets a deduplication id when its message is deleted, and SQS does not"
    yield Target(sqs_url(shared_moto()), faults={test: fault})


@target
def sqs_moto_state(request):
    from tests.support.moto import shared_moto, sqs_url
    from tests.support.server import ServerThread

    # A served broker remembers each request's outcome; the other target's embedded one does not.
    with ServerThread() as state:
        yield Target(sqs_url(shared_moto()), options={"state": state.url})


def on_sqs_front_end(**options):
    from tests.support.moto import sqs_url
    from tests.support.server import ServerThread

    clock = injected_clock()
    with ServerThread(clock=clock) as server:
        yield Target(sqs_url(server.url), clock, options)


@target
def sqs_front_end(request):
    yield from on_sqs_front_end()


@target
def sqs_front_end_state(request):
    yield from on_sqs_front_end(**state_option(request))


@target
def servicebus_front_end(request):
    from tests.support.server import ServerThread
    from tests.support.servicebus_frontend import connection_string

    clock = injected_clock()
    with ServerThread(clock=clock) as server:
        yield Target(connection_string(server), clock, {"tls": server.ca_file})
