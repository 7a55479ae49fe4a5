"""Why a delivery failed, in history and on the dead letter."""

import pytest
from azure.servicebus import ServiceBusClient, ServiceBusSubQueue

import queue_runtime as qr
from queue_runtime_broker.core.decisions import settling
from tests.support.cli import qrt
from tests.support.native import ADMIN, KEYS, call
from tests.support.server import ServerThread
from tests.support.servicebus_frontend import connection_string
from tests.support.workers import drained, working


async def holding_one(broker, **settings):
    queue = await broker.queue(**settings)
    await queue.send(qr.Message("body", message_id="m"))
    return queue


async def fail(queue, *reasons):
    for reason in reasons:
        await queue.abandon((await queue.receive())[0], reason=reason)


async def reasons(queue):
    return [e.details.get("reason") for e in await queue.history("m") if e.type == "abandoned"]


async def description(queue):
    return (await queue.dead_letters.peek())[0].dead_letter_description


async def test_each_failure_is_in_history_and_the_last_on_the_dead_letter(broker_on_each_store):
    queue = await holding_one(broker_on_each_store, max_delivery_count=3)
    await fail(queue, KeyError("sku"), None)
    async with broker_on_each_store.client.transaction() as tx:
        tx.abandon(queue, (await queue.receive())[0], reason="no stock")
    assert await reasons(queue) == ["KeyError: 'sku'", None, "no stock"]
    assert await description(queue) == "Not completed in 3 deliveries. Last failure: no stock"
    events = (await queue.log()).events
    assert "amended" not in [event.type for event in events]
    assert [event.details for event in events if event.type == "abandoned"] == [{}] * 3


async def test_a_receivers_own_reason_and_a_redrive_replace_the_failures(broker):
    queue = await holding_one(broker, max_delivery_count=2)
    await fail(queue, "first")
    await queue.dead_letter((await queue.receive())[0], "Bad", "my own words")
    await fail(queue.dead_letters, "while it was a dead letter")
    assert await description(queue) == "my own words"
    broker.advance(60)
    await queue.dead_letters.redrive()
    await fail(queue, None, None)
    assert await description(queue) == "Not completed in 2 deliveries."
    details = [event.details for event in await queue.history("m")]
    assert {"reason": "first"} in details
    assert {"reason": "Bad", "description": "my own words"} in details


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("reason", "recorded"),
    [
        ("x" * 100_000, "x" * 1024),
        (ValueError("a\0\ud800"), "ValueError: a\\x00\\ud800"),
        (Unprintable(), "Unprintable"),
        (ExceptionGroup("tasks", [OSError("disk")]), "OSError: disk"),
    ],
    ids=["long", "not text", "unprintable", "group"],
)
async def test_no_reason_stops_an_abandon(broker, reason, recorded):
    queue = await holding_one(broker)
    await fail(queue, reason)
    assert await reasons(queue) == [recorded]


async def test_past_the_bound_only_the_last_failure_is_recorded(broker, monkeypatch):
    monkeypatch.setattr(settling, "MAX_RECORDED_FAILURES", 2)
    queue = await holding_one(broker, max_delivery_count=4)
    await fail(queue, *"abcd")
    assert await reasons(queue) == ["a", "b", None, "d"]


async def test_a_worker_records_what_its_handler_raised(broker):
    async def handle(message):
        raise qr.Retry(0, "busy") if message.delivery_count == 1 else ValueError(message.text)

    queue = await holding_one(broker, max_delivery_count=2)
    async with working(queue, handle, backoff=0):
        await drained(queue)
    assert await reasons(queue) == ["Retry: busy", "ValueError: body"]


async def test_with_encryption_only_the_type_is_recorded():
    keys = qr.InMemoryKeyProvider({"k": bytes(32)}, "k")
    async with qr.connect("memory://", crypto=qr.CryptoConfig(keys)) as client:
        await client.create_queue(qr.QueueDefinition("secrets"))
        queue = client.queue("secrets")
        await queue.send(qr.Message("secret", message_id="m"))
        await fail(queue, ValueError("secret"), "secret")
        async with client.transaction() as tx:
            tx.abandon(queue, (await queue.receive())[0], reason=KeyError("secret"))
        assert await reasons(queue) == ["ValueError", None, "KeyError"]


def test_http_gives_reasons_and_the_command_line_and_an_sdk_show_them():
    with ServerThread(keys=KEYS) as server, qr.sync.connect(url := server.url_for(ADMIN)) as client:
        client.create_queue(qr.QueueDefinition("jobs", max_delivery_count=2))
        (queue := client.queue("jobs")).send(qr.Message("body", message_id="m"))
        step = {"queue": "jobs", "receipt": queue.receive()[0].receipt, "reason": "one\x1b[2J"}
        call(server, "POST", "/v1/transactions", {"steps": [{"abandon": step}]}, key=ADMIN)
        held = {"receipt": queue.receive()[0].receipt, "reason": "TimeoutError: the bank is down"}
        call(server, "POST", "/v1/queues/jobs/abandon", held, key=ADMIN)

        history = qrt("history", "jobs", "m", "--url", url).text
        assert "one" in history
        assert "\x1b" not in history
        assert held["reason"] in qrt("dlq", "list", "jobs", "--url", url).text
        with (
            ServiceBusClient.from_connection_string(connection_string(server, ADMIN)) as sdk,
            sdk.get_queue_receiver("jobs", sub_queue=ServiceBusSubQueue.DEAD_LETTER) as receiver,
        ):
            assert held["reason"] in receiver.peek_messages()[0].dead_letter_error_description
