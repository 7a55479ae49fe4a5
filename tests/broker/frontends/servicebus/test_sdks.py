"""The real SDKs. Each link costs the Python one about a second, so these tests are few and long."""

import asyncio
import subprocess
import sys
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from azure.servicebus import (
    NEXT_AVAILABLE_SESSION,
    ServiceBusClient,
    ServiceBusMessage,
    ServiceBusMessageState,
    aio,
    exceptions,
)
from azure.servicebus.aio.management import ServiceBusAdministrationClient as AsyncAdministration
from azure.servicebus.management import ServiceBusAdministrationClient

import queue_runtime as qr
from queue_runtime_broker.frontends.common.access import Key
from tests.support.servicebus_frontend import (
    ADMIN,
    HOST_NAME,
    SENDER,
    connection_string,
    new_queue,
    printed_environment,
    receive,
    run_node,
    unique,
)
from tests.support.sqs_frontend import sqs_client


@pytest.mark.parametrize("which", ["keyed", "keyless"])
def test_the_sync_sdk_sends_and_settles_in_every_way(request, which, host_name):
    server, name = request.getfixturevalue(which), unique()
    address = connection_string(server, host=host_name if which == "keyed" else "localhost")
    admin = ServiceBusAdministrationClient.from_connection_string(
        address, connection_verify=server.ca_file
    )
    admin.create_queue(name, lock_duration=timedelta(minutes=5))
    client = ServiceBusClient.from_connection_string(address, retry_total=0)
    with (
        admin,
        client.get_queue_sender(name) as sender,
        client.get_queue_receiver(name) as receiver,
    ):
        sender.send_messages(ServiceBusMessage("0", subject="s", application_properties={"n": 1}))
        sender.send_messages([ServiceBusMessage(body) for body in ("1", "2", b"\xff" * 200_000)])
        with pytest.raises(exceptions.MessageSizeExceededError):
            sender.send_messages(ServiceBusMessage(bytes(300_000)))
        done, again, deferred, dead = receive(receiver, 4)
        assert (str(done), done.subject, done.application_properties) == ("0", "s", {b"n": 1})
        assert (done.sequence_number, done.delivery_count) == (1, 0)
        assert receiver.renew_message_lock(done) > datetime.now(UTC)
        receiver.complete_message(done)
        receiver.abandon_message(again)
        receiver.defer_message(deferred)
        receiver.dead_letter_message(dead, "why", "how")

        [later] = sender.schedule_messages(ServiceBusMessage("4"), datetime.now(UTC) + timedelta(1))
        peeked = receiver.peek_messages(10, sequence_number=1)
        assert [message.state for message in peeked] == list(ServiceBusMessageState)
        counts = admin.get_queue_runtime_properties(name)
        assert (counts.active_message_count, counts.total_message_count) == (2, 4)
        sender.cancel_scheduled_messages(later)
        receiver.complete_message(receiver.receive_deferred_messages(deferred.sequence_number)[0])
        [again] = receive(receiver, 1)
        assert (str(again), again.delivery_count) == ("1", 1)

        options = {"sub_queue": "deadletter", "receive_mode": "receiveanddelete"}
        with client.get_queue_receiver(name, **options) as dead_letters:
            [dead] = receive(dead_letters, 1)
        assert (dead.dead_letter_reason, dead.dead_letter_error_description) == ("why", "how")
        assert b"".join(dead.body) == b"\xff" * 200_000
        assert admin.get_queue_runtime_properties(name).total_message_count == 1


@pytest.mark.parametrize("which", ["keyed", "keyless"])
async def test_the_async_sdk_works_a_session(request, which):
    server, name = request.getfixturevalue(which), unique()
    address = connection_string(server)
    admin = AsyncAdministration.from_connection_string(address, connection_verify=server.ca_file)
    async with admin, aio.ServiceBusClient.from_connection_string(address, retry_total=0) as client:
        await admin.create_queue(name, requires_session=True, lock_duration="PT5M")
        assert name in [queue.name async for queue in admin.list_queues()]
        async with client.get_queue_sender(name) as sender:
            await sender.send_messages([ServiceBusMessage(body, session_id="s") for body in "ab"])
        async with client.get_queue_receiver(name, session_id=NEXT_AVAILABLE_SESSION) as receiver:
            assert receiver.session.session_id == "s"
            with pytest.raises(exceptions.SessionCannotBeLockedError):
                async with client.get_queue_receiver(name, session_id="s"):
                    pass
            await receiver.session.set_state("step 1")
            assert await receiver.session.get_state() == b"step 1"
            assert await receiver.session.renew_lock() > datetime.now(UTC)
            for body in "ab":
                [message] = await receiver.receive_messages(max_wait_time=60)
                assert str(message) == body
                await receiver.complete_message(message)
        assert [session async for session in client.list_queue_sessions(name)] == ["s"]
        await admin.delete_queue(name)


async def test_refusals_become_the_exceptions_that_azure_gives(keyed):
    name = new_queue(keyed)

    async def refused(error, key, link):
        address = connection_string(keyed, key)
        async with aio.ServiceBusClient.from_connection_string(address, retry_total=0) as client:
            with pytest.raises(error) as caught:
                async with link(client):
                    pass
        return str(caught.value)

    wrong = Key("admin", "wrong")
    *_, subscription = await asyncio.gather(
        refused(
            exceptions.ServiceBusAuthenticationError, wrong, lambda c: c.get_queue_sender(name)
        ),
        refused(
            exceptions.ServiceBusAuthorizationError, SENDER, lambda c: c.get_queue_receiver(name)
        ),
        refused(exceptions.MessagingEntityNotFoundError, ADMIN, lambda c: c.get_queue_sender("no")),
        refused(exceptions.ServiceBusError, ADMIN, lambda c: c.get_subscription_receiver("t", "s")),
    )
    assert "'t/Subscriptions/s' could not be found" in subscription


async def test_messages_cross_between_protocols_with_their_sessions(keyless):
    name = unique() + ".fifo"
    sqs = sqs_client(keyless.url)
    url = sqs.create_queue(QueueName=name, Attributes={"FifoQueue": "true"})["QueueUrl"]
    colour = {"colour": {"DataType": "String", "StringValue": "red"}}
    group = {"MessageGroupId": "s", "MessageDeduplicationId": "1"}
    sqs.send_message(QueueUrl=url, MessageBody="from sqs", MessageAttributes=colour, **group)
    identity, moment = uuid.uuid4(), datetime(2020, 1, 2, tzinfo=UTC)
    typed = {"n": 5, "id": identity, "at": moment}
    azure = ServiceBusClient.from_connection_string(connection_string(keyless), retry_total=0)
    async with qr.connect(keyless.url) as client:
        queue = client.queue(name)
        await queue.send(qr.Message("from qr", session_id="s", subject="x", properties=typed))
        with azure.get_queue_receiver(
            name, session_id="s", receive_mode="receiveanddelete"
        ) as held:
            first, second = receive(held, 2)
        assert (str(first), first.session_id) == ("from sqs", "s")
        assert first.application_properties[b"colour"] == b"red"
        assert (str(second), second.subject) == ("from qr", "x")
        milliseconds = moment.timestamp() * 1000
        assert second.application_properties == {b"n": 5, b"id": identity, b"at": milliseconds}

        with azure.get_queue_sender(name) as sender:
            for session, properties in (("to-qr", typed), ("to-sqs", {"colour": "blue"})):
                sender.send_messages(
                    ServiceBusMessage(
                        session, session_id=session, application_properties=properties
                    )
                )
        async with await queue.accept_session("to-qr") as session:
            [message] = await session.receive()
            assert (message.text, message.properties) == ("to-qr", typed)
            await session.complete(message)
    [message] = sqs.receive_message(
        QueueUrl=url, AttributeNames=["All"], MessageAttributeNames=["All"]
    )["Messages"]
    assert (message["Body"], message["Attributes"]["MessageGroupId"]) == ("to-sqs", "to-sqs")
    assert message["MessageAttributes"]["colour"]["StringValue"] == "blue"


def test_the_printed_variables_are_all_that_the_administration_clients_need(keyless):
    program = """
import asyncio, os
from azure.servicebus import management
from azure.servicebus.aio import management as aio
address = os.environ["SERVICEBUS_CONNECTION_STRING"]
management.ServiceBusAdministrationClient.from_connection_string(address).create_queue("by-env")
async def main():
    async with aio.ServiceBusAdministrationClient.from_connection_string(address) as admin:
        print((await admin.get_queue("by-env")).name)
asyncio.run(main())
"""
    environment = printed_environment(keyless, "localhost", None)
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert done.stdout == "by-env\n", done.stderr
    assert Path(environment["REQUESTS_CA_BUNDLE"]).read_text().count("BEGIN CERTIFICATE") > 50


@pytest.mark.parametrize(
    ("which", "host", "key"), [("keyed", HOST_NAME, ADMIN), ("keyless", "localhost", None)]
)
def test_the_javascript_sdk(request, which, host, key):
    assert run_node("servicebus.mjs", request.getfixturevalue(which), host, key) == "ok\n"


def test_outcomes_that_the_javascript_sdk_gives_together_stay_apart(keyless):
    assert run_node("servicebus_outcomes.mjs", keyless, "localhost", None) == "ok\n"
