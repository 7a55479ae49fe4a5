"""A session stays in order for a client that releases what arrives between its receive calls."""

import dataclasses

import pytest
from azure.servicebus import ServiceBusClient

from queue_runtime_broker.frontends.amqp import performatives as p
from tests.support.amqp import RawClient, message
from tests.support.servicebus_frontend import connection_string, eventually, new_queue, summary


def set_pause(server, monkeypatch, seconds):
    frontend = server.server.frontends["servicebus"]
    limits = dataclasses.replace(frontend.limits, pause_seconds=seconds)
    monkeypatch.setattr(frontend, "limits", limits)


class Session:
    """A receiver with credit to spare, and a sender on a connection of its own."""

    def __init__(self, server, producer, consumer):
        self.queue = new_queue(server, sessions=True)
        self.producer, self.consumer = producer, consumer
        self.sender = producer.sender(self.queue)
        self.receiver = consumer.receiver(self.queue, session="s")
        self.call()

    def send(self, *numbers):
        for number in numbers:
            self.producer.send(self.sender, message(b"%d" % number, group_id="s"))

    def call(self):
        self.consumer.grant(self.receiver, 100)

    def take(self, number):
        transfer, received = self.consumer.take(self.receiver)
        assert received.body == [b"%d" % number]
        return transfer

    def release(self, transfer):
        state = p.Released()
        self.consumer.write(p.Disposition(p.RECEIVER, transfer.delivery_id, None, True, state))


@pytest.fixture
def pause():
    return 3600


@pytest.fixture
def session(server, raw, monkeypatch, pause):
    set_pause(server, monkeypatch, pause)
    with RawClient(server.port) as consumer:
        yield Session(server, raw, consumer)


@pytest.mark.parametrize("awaited", ["settlement", "request"])
def test_a_message_released_on_the_way_to_a_reply_is_not_overtaken(session, awaited):
    session.send(1, 2)
    first, second = session.take(1), session.take(2)
    if awaited == "settlement":
        session.consumer.settle(first, p.Accepted())
    else:
        session.consumer.manage(session.queue, "renew-session-lock", session_id="s")
    session.send(3, 4)
    session.release(second)
    session.call()
    for number in (2, 3, 4):
        session.take(number)


def test_released_messages_return_together_when_the_next_call_starts(server, session):
    session.send(1, 2, 3)
    for transfer in [session.take(number) for number in (1, 2, 3)]:
        session.consumer.settle(transfer, p.Released())
    session.send(4)
    assert summary(server, session.queue).locked == 0
    session.call()
    for number in (1, 2, 3, 4):
        session.take(number)


def test_a_client_that_settles_everything_is_sent_more_without_new_credit(session):
    for number in (1, 2, 3):
        session.send(number)
        session.consumer.settle(session.take(number), p.Accepted())


@pytest.mark.parametrize("pause", [0.05])
def test_a_client_that_keeps_a_message_unsettled_is_sent_more_after_a_pause(session):
    session.send(1, 2)
    first, _ = session.take(1), session.take(2)
    session.consumer.settle(first, p.Accepted())
    session.send(3)
    session.take(3)


@pytest.mark.parametrize("pause", [0.05])
def test_a_released_message_returns_after_a_pause_without_new_credit(session):
    session.send(1)
    session.release(session.take(1))
    session.take(1)


def test_the_python_sdk_gets_a_session_in_order(keyless, monkeypatch):
    set_pause(keyless, monkeypatch, 3600)
    queue = new_queue(keyless, sessions=True)
    with (
        RawClient(keyless.port) as producer,
        ServiceBusClient.from_connection_string(connection_string(keyless)) as client,
        client.get_queue_receiver(queue, session_id="s") as receiver,
    ):
        sender = producer.sender(queue)

        def send(number):
            producer.send(sender, message(b"%d" % number, group_id="s"))

        send(1)
        (first,) = receiver.receive_messages(100, 60)
        send(2)
        eventually(lambda: summary(keyless, queue).locked == 2)
        settle = receiver._handler.settle_messages

        def release_late(delivery_id, tag, outcome, **options):
            """Message 3 is sent after the completion's reply, and before 2 is released."""
            if outcome == "released":
                monkeypatch.setattr(receiver._handler, "settle_messages", settle)
                eventually(lambda: summary(keyless, queue).total_completed == 1)
                send(3)
            settle(delivery_id, tag, outcome, **options)

        monkeypatch.setattr(receiver._handler, "settle_messages", release_late)
        receiver.complete_message(first)
        got = []
        while len(got) < 2 and (batch := receiver.receive_messages(100, 30)):
            got += [int(str(one)) for one in batch]
    assert got == [2, 3]
