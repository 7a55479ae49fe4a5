"""One name reaches one queue, through every protocol."""

import asyncio

import pytest
from azure.core.exceptions import ResourceExistsError, ResourceNotFoundError
from azure.servicebus.management import ServiceBusAdministrationClient

import queue_runtime as qr
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.frontends.common.access import Key
from queue_runtime_broker.store.opening import open_store
from tests.support.moto import sqs_url
from tests.support.server import ServerThread
from tests.support.servicebus_frontend import ADMIN, connection_string, unique
from tests.support.sqs_frontend import refused, sqs_client

PAY = Key("pay", "pay-secret", ["manage"], ["Pay*"])
FIFO_ONLY = Key("fifo", "fifo-secret", ["manage"], ["*.fifo"])
FIFO = {"FifoQueue": "true"}

DESTRUCTIVE = {
    "delete": lambda client, name: client.delete_queue(name),
    "update": lambda client, name: client.update_queue(
        qr.QueueDefinition(name, sessions=True, ttl=600)
    ),
    "purge": lambda client, name: client.queue(name).purge(),
    "purge_dead_letters": lambda client, name: client.queue(name).dead_letters.purge(),
    "redrive": lambda client, name: client.queue(name).dead_letters.redrive(),
}


@pytest.fixture(scope="module")
def server():
    with ServerThread(keys=[ADMIN, PAY, FIFO_ONLY]) as server:
        yield server


@pytest.fixture(scope="module")
def keyless():
    with ServerThread() as server:
        yield server


@pytest.fixture(scope="module")
def sqs(server):
    return sqs_client(server.url, ADMIN)


@pytest.fixture(scope="module")
def admin(server):
    with ServiceBusAdministrationClient.from_connection_string(
        connection_string(server), connection_verify=server.ca_file, retry_total=0
    ) as client:
        yield client


@pytest.fixture(params=["embedded", "remote", "sqs", "sqs_with_state"])
def connect(request, keyless, tmp_path):
    """Each call is another program's client."""
    database = f"sqlite:///{tmp_path}/queues.db"
    url = {"embedded": database, "remote": keyless.url}.get(request.param, sqs_url(keyless.url))
    options = {"state": database} if request.param == "sqs_with_state" else {}
    return lambda: qr.connect(url, **options)


def create(server, name, **settings):
    server.run(server.context.engine.create_queue(name, Settings(**settings)))


def create_unchecked(server, monkeypatch, name, **settings):
    """As an earlier release did, whatever the name already reached."""
    with monkeypatch.context() as patch:
        patch.setattr("queue_runtime_broker.engine.names.check_free", lambda *_: None)
        create(server, name, **settings)


def exists(server, name):
    return server.run(server.context.engine.find_queue(name)) is not None


@pytest.mark.parametrize("call", DESTRUCTIVE)
async def test_nothing_destructive_follows_a_name_to_its_fifo_namesake(connect, call):
    name = unique()
    async with connect() as client:
        await client.create_queue(qr.QueueDefinition(f"{name}.fifo", sessions=True))
        await client.queue(name).send(qr.Message("kept", session_id="s"))
        with pytest.raises(qr.QueueNotFound, match="whole name"):
            await DESTRUCTIVE[call](client, name)
        assert (await client.queue(name).stats()).active == 1


@pytest.mark.parametrize("connect", ["embedded", "remote", "sqs"], indirect=True)
async def test_deleting_twice_deletes_one_queue(connect):
    name = unique()
    async with connect() as client:
        await client.create_queue(qr.QueueDefinition(name))
        await client.create_queue(qr.QueueDefinition(f"{name}.fifo", sessions=True))
        await client.delete_queue(name)
        assert f"{name}.fifo" in [queue.name for queue in await client.list_queues()]
        with pytest.raises(qr.QueueNotFound):
            await client.delete_queue(name)
        await client.delete_queue(f"{name}.fifo")


async def test_on_sqs_deleting_twice_spares_a_fifo_queue_made_by_its_short_name(keyless):
    name, boto = unique(), sqs_client(keyless.url)
    async with qr.connect(sqs_url(keyless.url)) as client:
        await client.create_queue(qr.QueueDefinition(name, sessions=True))
        with pytest.MonkeyPatch.context() as patch:  # AWS itself allows this pair.
            create_unchecked(keyless, patch, name)
        await client.delete_queue(name)
    async with qr.connect(sqs_url(keyless.url)) as client:
        with pytest.raises(qr.QueueNotFound):
            await client.delete_queue(name)
    assert boto.get_queue_url(QueueName=f"{name}.fifo")


async def test_a_session_queue_is_managed_by_the_name_that_created_it(connect):
    name = unique()
    async with connect() as client:
        await client.create_queue(qr.QueueDefinition(name, sessions=True))
    async with connect() as client:
        for call in ("update", "purge", "delete"):
            await DESTRUCTIVE[call](client, name)
        with pytest.raises(qr.QueueNotFound):
            await client.get_queue(name)


async def test_a_program_that_was_given_the_fifo_namesake_can_delete_it(connect):
    name = unique()
    async with connect() as client:
        await client.create_queue(qr.QueueDefinition(f"{name}.fifo", sessions=True))
        await client.create_queue(qr.QueueDefinition(name, sessions=True))
        await client.delete_queue(name)
        with pytest.raises(qr.QueueNotFound):
            await client.get_queue(f"{name}.fifo")


def test_sqs_deletes_a_session_queue_by_the_name_that_it_shows(server, sqs):
    create(server, name := unique(), sessions=True)
    sqs.delete_queue(QueueUrl=f"{name}.fifo")
    assert not exists(server, name)


def test_an_old_pair_works_through_sqs_and_is_deleted_one_at_a_time(server, sqs, monkeypatch):
    create(server, name := unique(), sessions=True)
    create_unchecked(server, monkeypatch, url := f"{name}.fifo", sessions=True)
    sqs.send_message(QueueUrl=url, MessageBody="x", MessageGroupId="g", MessageDeduplicationId="d")
    assert "Messages" not in sqs.receive_message(QueueUrl=name)
    assert sqs.receive_message(QueueUrl=url)["Messages"]
    sqs.delete_queue(QueueUrl=url)
    for call in (sqs.delete_queue, sqs.purge_queue):
        with refused("NonExistentQueue"):
            call(QueueUrl=url)
    assert exists(server, name)


def test_service_bus_deletes_a_queue_in_any_case(server, admin):
    create(server, name := unique())
    admin.delete_queue(name.upper())
    assert not exists(server, name)


def test_an_old_pair_in_two_cases_is_deleted_one_at_a_time(server, admin, monkeypatch):
    create(server, name := unique("pay"))
    create_unchecked(server, monkeypatch, other := name.capitalize())
    with pytest.raises(ResourceNotFoundError):
        admin.delete_queue(name.upper())
    admin.delete_queue(other)
    with pytest.raises(ResourceNotFoundError):
        admin.delete_queue(other)
    assert exists(server, name)


def test_service_bus_does_not_update_a_fifo_namesake(server, admin):
    create(server, f"{(name := unique())}.fifo", sessions=True)
    properties = admin.get_queue(name)
    properties.name = name
    with pytest.raises(ResourceNotFoundError):
        admin.update_queue(properties, max_delivery_count=1)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("{}", "{}.fifo"),
        ("{}.fifo", "{}"),
        ("a{}", "A{}"),
        ("a{}.fifo", "A{}"),
        ("a{}.fifo", "A{}.fifo"),
    ],
)
async def test_a_new_queue_captures_no_name(server, sqs, admin, first, second):
    first, second = first.format(stem := unique()), second.format(stem)
    create(server, first, sessions=True)
    async with qr.connect(server.url_for(ADMIN)) as client:
        with pytest.raises(qr.QueueExists, match=first):
            await client.create_queue(qr.QueueDefinition(second))
    with pytest.raises(ResourceExistsError):
        admin.create_queue(second)
    attributes = {"DelaySeconds": "1"} | (FIFO if second.endswith(".fifo") else {})
    with refused("QueueAlreadyExists"):
        sqs.create_queue(QueueName=second, Attributes=attributes)
    assert not exists(server, second)


async def test_a_limited_key_cannot_take_over_a_name_in_another_case(server):
    create(server, name := unique("payroll"))
    async with qr.connect(server.url_for(PAY)) as client:
        with pytest.raises(qr.QueueExists):
            await client.create_queue(qr.QueueDefinition(name.capitalize()))
    assert not exists(server, name.capitalize())


def test_a_key_is_judged_against_the_queue_that_an_sqs_name_reaches(server):
    create(server, name := unique(), sessions=True)
    limited = sqs_client(server.url, FIFO_ONLY)
    with refused("AccessDenied"):
        limited.create_queue(QueueName=f"{name}.fifo", Attributes=FIFO)
    with refused("AccessDenied"):
        limited.receive_message(QueueUrl=f"{name}.fifo")


async def test_a_key_does_not_reach_a_queue_with_a_second_suffix():
    key = Key("one", "one-secret", ["manage"], ["a"])
    with ServerThread(keys=[key]) as server:
        create(server, "a.fifo.fifo")
        async with qr.connect(server.url_for(key)) as client:
            with pytest.raises(qr.QueueNotFound):
                await client.queue("a.fifo").peek()


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
async def test_of_two_nodes_that_race_for_namesakes_one_wins(request, tmp_path, database):
    url = f"sqlite:///{tmp_path}/queues.db"
    if database == "postgres":
        url = request.getfixturevalue("postgres_url")
    nodes = [Engine(await open_store(url, None)) for _ in range(2)]
    try:
        for n in range(10):
            pair = (f"q{n}", f"Q{n}" if n % 2 else f"q{n}.fifo")
            outcomes = await asyncio.gather(
                *(
                    node.create_queue(name, Settings(sessions=True))
                    for node, name in zip(nodes, pair, strict=True)
                ),
                return_exceptions=True,
            )
            assert sum(isinstance(each, qr.QueueExists) for each in outcomes) == 1
        assert len(await nodes[0].list_queues()) == 10
    finally:
        for node in nodes:
            await node.close()


def test_a_configuration_declares_a_pair_in_either_order():
    with ServerThread(config={"queues": {"a.fifo": {"sessions": True}, "a": {}}}) as server:
        assert exists(server, "a")
        assert exists(server, "a.fifo")


def test_a_declared_session_queue_updates_the_fifo_queue_that_it_is(tmp_path):
    database = f"sqlite:///{tmp_path}/queues.db"
    with ServerThread(database=database) as server:
        create(server, "a.fifo", sessions=True)
    config = {"queues": {"a": {"sessions": True, "max_delivery_count": 2}}}
    with ServerThread(database=database, config=config) as server:
        [queue] = server.run(server.context.engine.list_queues())
    assert (queue.name, queue.settings.max_delivery_count) == ("a.fifo", 2)
