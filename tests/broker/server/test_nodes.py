"""Real servers that share a PostgreSQL database's queues, reached through every protocol."""

import socket
from contextlib import ExitStack, contextmanager
from itertools import count
from unittest import mock

import pytest
from azure.servicebus import ServiceBusClient, ServiceBusMessage, ServiceBusReceiveMode

import queue_runtime as qr
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.engine.cluster.options import MAGIC
from queue_runtime_broker.engine.observer import Observer
from queue_runtime_broker.server.config import load_config
from tests.support.server import ServerProcess, ServerThread
from tests.support.servicebus_frontend import ADMIN, KEYS, SENDER, connection_string, receive
from tests.support.sns_frontend import sns_client
from tests.support.sqs_frontend import SqsQueue, eventually, refused, sqs_client

_NUMBERS = count()


@contextmanager
def two_nodes(url, **config):
    with ExitStack() as stack:
        config["advertise"] = "127.0.0.1"
        nodes = [
            stack.enter_context(ServerThread(database=url, keys=KEYS, config=config)) for _ in "ab"
        ]
        first, second = (node.context.engine for node in nodes)
        eventually(lambda: first.reaches(second.node.name) and second.reaches(first.node.name))
        yield nodes


@pytest.fixture(scope="module")
def nodes(postgres_server):
    with two_nodes(postgres_server.create_database()) as nodes:
        yield nodes


def foreign_name(server, prefix="", suffix=""):
    """An unused name whose owner is not this server."""
    engine = server.context.engine
    names = (f"n{number}{suffix}" for number in _NUMBERS)
    return next(name for name in names if engine.owner(prefix + name) != engine.node.name)


def holders(nodes, name):
    return [name in list(node.context.engine.loaded_names()) for node in nodes]


def test_native_calls_are_passed_under_the_callers_name(nodes):
    name = foreign_name(nodes[0])
    with qr.sync.connect(nodes[0].url_for(ADMIN)) as client:
        client.create_queue(qr.QueueDefinition(name))
        with qr.sync.connect(nodes[0].url_for(SENDER)) as sender:
            sender.queue(name).send(qr.Message("one", message_id="m"))
            with pytest.raises(qr.Unauthorized):
                sender.queue(name).receive()
        (message,) = (queue := client.queue(name)).receive()
        with client.transaction() as transaction:
            transaction.complete(queue, message)
            transaction.send(queue, qr.Message("two"))
        assert [each.text for each in queue.peek()] == ["two"]
        assert [event.key for event in queue.history("m")][:2] == ["sender", "admin"]
        client.update_queue(qr.QueueDefinition(name, lock_duration=5))
        assert holders(nodes, name) == [False, True]
        client.delete_queue(name)
        with pytest.raises(qr.QueueNotFound):
            queue.send("late")


@pytest.mark.parametrize("suffix", ["", ".fifo"])
def test_sqs_calls_are_passed(nodes, suffix):
    client, name = sqs_client(nodes[0].url, ADMIN), foreign_name(nodes[0], suffix=suffix)
    fifo = {"FifoQueue": "true", "ContentBasedDeduplication": "true"} if suffix else {}
    queue = SqsQueue(client, client.create_queue(QueueName=name, Attributes=fifo)["QueueUrl"])
    queue.send("one", group="g" if suffix else None)
    queue.hide(queue.receive()[0], 0)
    (message,) = queue.receive(WaitTimeSeconds=20)
    assert message["Attributes"]["ApproximateReceiveCount"] == "2"
    queue.delete(message)
    assert queue.counts() == (0, 0, 0)
    queue.set_queue_attributes(Attributes={"MaximumMessageSize": "1024"})
    with refused("InvalidParameterValue"):
        queue.send("x" * 2000, group="g" if suffix else None)
    assert holders(nodes, name) == [False, True]


def test_an_sns_publish_reaches_a_queue_of_another_node(nodes):
    sns, sqs = sns_client(nodes[0].url, ADMIN), sqs_client(nodes[0].url, ADMIN)
    topic = sns.create_topic(Name=foreign_name(nodes[0], "topic:"))["TopicArn"]
    queue = SqsQueue(sqs, sqs.create_queue(QueueName=foreign_name(nodes[1]))["QueueUrl"])
    raw = {"RawMessageDelivery": "true"}
    sns.subscribe(TopicArn=topic, Protocol="sqs", Endpoint=queue.arn, Attributes=raw)
    sns.publish(TopicArn=topic, Message="news")
    assert queue.bodies(WaitTimeSeconds=20) == ["news"]


def test_service_bus_calls_are_passed(nodes):
    name = foreign_name(nodes[0])
    with qr.sync.connect(nodes[0].url_for(ADMIN)) as client:
        client.create_queue(qr.QueueDefinition(name, sessions=True))
        with ServiceBusClient.from_connection_string(connection_string(nodes[0])) as bus:
            with bus.get_queue_sender(name) as sender:
                sender.send_messages([ServiceBusMessage(text, session_id="s") for text in "ab"])
            mode = ServiceBusReceiveMode.RECEIVE_AND_DELETE
            with bus.get_queue_receiver(name, session_id="s", receive_mode=mode) as receiver:
                receiver.session.set_state(b"state")
                assert list(map(str, receive(receiver, 2))) == ["a", "b"]
                assert receiver.session.get_state() == b"state"
        assert client.queue(name).peek() == []
    assert holders(nodes, name) == [False, True]


def test_a_large_message_is_passed_whole(nodes):
    name, body = foreign_name(nodes[0]), bytes(range(256)) * 20_000
    with qr.sync.connect(nodes[0].url_for(ADMIN)) as client:
        client.create_queue(qr.QueueDefinition(name, max_message_bytes=len(body)))
        client.queue(name).send(body)
        assert client.queue(name).receive()[0].body == body


def test_nodes_that_require_tls_use_it_with_their_own_certificates(postgres_url):
    with two_nodes(postgres_url, tls={"require": True}) as nodes:
        name, url = foreign_name(nodes[0]), nodes[0].url_for(ADMIN).replace("http", "https", 1)
        with qr.sync.connect(f"{url}?ca_file={nodes[0].ca_file}") as client:
            client.create_queue(qr.QueueDefinition(name))
            client.queue(name).send("one")
        assert holders(nodes, name) == [False, True]
        with socket.create_connection(("127.0.0.1", nodes[1].port)) as plain:
            plain.sendall(MAGIC + nodes[0].context.engine.node.key + bytes(16))
            assert plain.recv(1) == b""


def test_the_queues_of_a_killed_node_are_served_by_another(postgres_url, tmp_path):
    with (
        ServerThread(database=postgres_url, config={"advertise": "127.0.0.1"}) as node,
        ServerProcess(
            tmp_path, database=postgres_url, arguments=["--advertise=127.0.0.1"]
        ) as other,
        qr.sync.connect(node.url, retry=False) as client,
    ):
        eventually(lambda: node.context.engine.reaches(f"127.0.0.1:{other.port}"))
        client.create_queue(qr.QueueDefinition(name := foreign_name(node)))
        (queue := client.queue(name)).send_batch(["one", "two"])
        (first,) = queue.receive()
        other.kill()
        queue.complete(first)
        assert [message.text for message in queue.receive()] == ["two"]


def test_a_testing_server_shares_no_queues(tmp_path):
    arguments = ["--testing", "--advertise", "127.0.0.1"]
    with ServerProcess(tmp_path, arguments=arguments) as server:
        assert "Ignoring advertise" in server.output


@pytest.mark.parametrize(
    ("given", "address"),
    [
        ("node-1.internal", ("node-1.internal", 9672)),
        ("10.0.0.1:80", ("10.0.0.1", 80)),
        ("fd00::1", ("[fd00::1]", 9672)),
        ("[fd00::1]:80", ("[fd00::1]", 80)),
    ],
)
def test_an_advertised_address_has_the_servers_port_unless_it_gives_one(given, address):
    assert load_config(None, {}, advertise=given).advertised(9672) == address


@pytest.mark.parametrize("given", ["", "0.0.0.0", "[::]:80", "http://a", "a:0", "a:b", "a b", "a/"])
def test_an_address_that_no_node_could_dial_is_refused(given):
    with pytest.raises(InvalidArgument, match="advertise must be"):
        load_config(None, {}, advertise=given)


class _Commands(Observer):
    def __init__(self):
        self.seen = set()

    def call(self, actor, queue, command):
        if actor:
            self.seen.add(type(command).__name__)
        return super().call(actor, queue, command)


def test_a_passed_message_costs_no_look_up_of_its_queue(postgres_server):
    with two_nodes(postgres_server.create_database()) as (door, owner):
        sqs, sns = sqs_client(door.url, ADMIN), sns_client(door.url, ADMIN)
        plain = SqsQueue(sqs, sqs.create_queue(QueueName=foreign_name(door))["QueueUrl"])
        attributes = {"FifoQueue": "true", "ContentBasedDeduplication": "true"}
        name = foreign_name(door, suffix=".fifo")
        fifo = SqsQueue(sqs, sqs.create_queue(QueueName=name, Attributes=attributes)["QueueUrl"])
        topic = sns.create_topic(Name=foreign_name(door, prefix="topic:"))["TopicArn"]

        def exchange(body):
            sns.publish(TopicArn=topic, Message=body)
            for queue in (plain, fifo):
                queue.send_message(MessageBody=body, MessageGroupId="g")
                queue.delete(*queue.receive())

        exchange("first")
        commands, store = _Commands(), door.context.engine.store
        for node in (door, owner):
            node.context.engine.observe(commands)
        with mock.patch.object(store, "find_queue", wraps=store.find_queue) as find_queue:
            exchange("second")
        assert (commands.seen, find_queue.call_count) == ({"Send", "Receive", "Settle"}, 0)
