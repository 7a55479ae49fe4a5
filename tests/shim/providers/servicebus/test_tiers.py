"""The Basic tier, partitioned queues and throttling, as Azure's documentation describes them."""

import asyncio
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import pytest
from azure.servicebus.aio.management import ServiceBusAdministrationClient

import queue_runtime as qr
from queue_runtime._middleware import retry
from queue_runtime._model.arguments import Relay
from queue_runtime._providers.servicebus.envelope import StoredMessage
from queue_runtime._providers.servicebus.receiver_link import RequestLink
from queue_runtime._providers.servicebus.sender_link import SenderLink
from queue_runtime_broker.core import commands
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.frontends.servicebus import atom
from tests.contract.rig import in_session, texts
from tests.support.servicebus_frontend import unique

FORTNIGHT = 14 * 86400
FIRST_PARTITION, LOW_BITS = 51, 2**48 - 1


def refuse(monkeypatch, refusal):
    """The server raises what `refusal` returns for a command."""
    run = QueueHandle.run

    async def refuse_or_run(self, command, *arguments, **options):
        if error := refusal(command):
            raise error
        return await run(self, command, *arguments, **options)

    monkeypatch.setattr(QueueHandle, "run", refuse_or_run)


@pytest.fixture
async def basic(bus, monkeypatch):
    """A client of a namespace that says it is Basic, and cuts a queue's TTL to 14 days."""
    namespace_entry, create = atom.namespace_entry, ServiceBusAdministrationClient.create_queue

    def as_basic(*arguments):
        entry = namespace_entry(*arguments)
        next(entry.iter("MessagingSKU")).text = "Basic"
        return entry

    def capped(self, name, *, default_message_time_to_live=timedelta.max, **settings):
        ttl = min(default_message_time_to_live, timedelta(seconds=FORTNIGHT))
        return create(self, name, default_message_time_to_live=ttl, **settings)

    monkeypatch.setattr(atom, "namespace_entry", as_basic)
    monkeypatch.setattr(ServiceBusAdministrationClient, "create_queue", capped)
    return await bus.connect()


async def test_on_basic_a_queue_is_created_twice_and_updated_under_the_imposed_ttl(basic):
    definition = qr.QueueDefinition(unique())
    for call in (basic.create_queue, basic.create_queue, basic.update_queue):
        await call(definition)
        assert (await basic.get_queue(definition.name)).ttl == FORTNIGHT
    with pytest.raises(qr.QueueExists, match="ttl"):
        await basic.create_queue(replace(definition, ttl=60))


async def test_basic_claims_and_accepts_only_what_it_has(basic):
    assert not any(map(basic.capabilities.supports, ["sessions", "duplicate_window", "topics"]))
    for settings in ({"sessions": True}, {"duplicate_window": 60}, {"ttl": FORTNIGHT + 1}):
        with pytest.raises(qr.Unsupported, match="Standard"):
            await basic.create_queue(qr.QueueDefinition(unique(), **settings))
    with pytest.raises(qr.Unsupported, match="Standard"):
        await basic.create_topic(qr.TopicDefinition(unique()))


@pytest.fixture
def partitioned(monkeypatch):
    """A batch must have one key. Numbers lead with a partition, and a peek reads only one."""

    def mixed_keys(command):
        sent = command.new_messages if isinstance(command, commands.Send) else ()
        if len({m.session_id or m.message_id for m in sent}) > 1:
            return qr.InvalidArgument(
                "Batching brokered messages with distinct SessionId, PartitionKey, or MessageId "
                "is not supported for an entity with partition and duplicate detection enabled."
            )

    own_number = StoredMessage.sequence_number.fget
    peek, take, cancel = RequestLink.peek, RequestLink.take_deferred, SenderLink.cancel

    def number_of(stored):
        number = own_number(stored)
        key = number if stored.session_id is None else sum(stored.session_id.encode())
        return (FIRST_PARTITION + key * 7 % 16) << 48 | number

    async def peek_one_partition(link, start, count):
        numbered = [(number_of(StoredMessage(r.payload)), r) for r in await peek(link, 0, 250)]
        partitions = {number >> 48 for number, _ in numbered if number >= start}
        chosen = start >> 48 if start >> 48 in partitions else max(partitions, default=None)
        return [r for number, r in numbered if number >= start and number >> 48 == chosen][:count]

    def by_own_numbers(call):
        return lambda link, numbers: call(link, [number & LOW_BITS for number in numbers])

    refuse(monkeypatch, mixed_keys)
    monkeypatch.setattr(StoredMessage, "sequence_number", property(number_of))
    monkeypatch.setattr(RequestLink, "peek", peek_one_partition)
    monkeypatch.setattr(RequestLink, "take_deferred", by_own_numbers(take))
    monkeypatch.setattr(SenderLink, "cancel", by_own_numbers(cancel))


async def test_a_partitioned_queue_gets_a_batch_one_key_at_a_time(bus, partitioned):
    queue = await bus.queue(duplicate_window=600)
    batch = [qr.Message(text, message_id=text) for text in "abc"]
    with pytest.raises(qr.Unsupported, match="partitioned"):
        await queue.send_batch(batch, atomic=True)
    assert bus.counts(queue).active == 0
    for sender in (queue, await bus.seen_by(queue)):
        assert [result.message_id for result in await sender.send_batch(batch)] == list("abc")
    await queue.send_batch(in_session("s", "d", "e"), atomic=True)
    await bus.relay(await bus.seen_by(queue), *((qr.Message(t), Relay(t, 60)) for t in "fg"))
    assert texts(await bus.take(queue, 7)) == list("abcdefg")
    assert await queue.receive() == []


async def test_a_split_batch_says_which_messages_went(bus, partitioned, monkeypatch):
    queue = await bus.queue(duplicate_window=600)

    def full_at_b(command):
        if [m.message_id for m in getattr(command, "new_messages", ())] == ["b"]:
            return qr.QueueFull("full")

    refuse(monkeypatch, full_at_b)
    with pytest.raises(qr.BatchFailed) as caught:
        await queue.send_batch([qr.Message(text, message_id=text) for text in "abc"])
    assert list(map(type, caught.value.outcomes)) == [qr.SendResult, qr.QueueFull, qr.QueueFull]


async def test_peek_redrive_and_purge_reach_every_partition(bus, partitioned):
    queue = await bus.queue(*"abcde", duplicate_window=600)
    peeked = await queue.peek(9)
    assert sorted(texts(peeked)) == list("abcde")
    assert peeked == sorted(peeked, key=lambda message: message.sequence_number)
    for message in await bus.take(queue, 5):
        await queue.dead_letter(message, "Bad")
    assert await queue.dead_letters.redrive([peeked[0].message_id]) == 1
    assert await queue.dead_letters.redrive() == 4
    for message in await bus.take(queue, 3):
        await queue.defer(message)
    await queue.send_batch([qr.Message("later", delay=60) for _ in range(3)])
    assert await queue.purge() == 8
    assert await queue.peek() == await queue.dead_letters.peek() == []


async def test_the_default_retries_outlast_a_throttle_and_the_breaker_stays_closed(
    bus, monkeypatch
):
    client = await bus.connect(retry=qr.RetryPolicy(), circuit_breaker=qr.CircuitBreaker())
    queue = client.queue((await bus.queue("a", "b")).name)
    messages, time = await bus.take(queue, 2), SimpleNamespace(now=0, busy_until=0)

    async def sleep(seconds):
        time.now += seconds

    def busy(command):
        if isinstance(command, commands.Send | commands.Settle) and time.now < time.busy_until:
            return qr.Throttled("Please wait 2 seconds and try again.")

    monkeypatch.setattr(retry, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    refuse(monkeypatch, busy)
    for call in (lambda: queue.send("c"), lambda: queue.complete_batch(messages)):
        time.busy_until = time.now + 2
        await call()
    time.busy_until = float("inf")
    for _ in range(6):
        with pytest.raises(qr.Throttled):
            await queue.send("d")
    time.busy_until = 0
    await queue.send("e")
    assert texts(await queue.peek(9)) == ["c", "e"]
