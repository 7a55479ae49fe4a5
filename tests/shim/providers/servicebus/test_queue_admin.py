"""Definitions, names and tiers."""

from dataclasses import replace
from datetime import timedelta

import pytest

import queue_runtime as qr
from queue_runtime_broker.frontends.servicebus import atom
from tests.support.servicebus_frontend import unique

MIB = 2**20


@pytest.fixture
def premium(monkeypatch):
    namespace_entry = atom.namespace_entry

    def as_premium(*arguments):
        entry = namespace_entry(*arguments)
        next(entry.iter("MessagingSKU")).text = "Premium"
        return entry

    monkeypatch.setattr(atom, "namespace_entry", as_premium)


@pytest.mark.parametrize(
    ("settings", "way_out"),
    [
        ({"lock_duration": 301}, "renew"),
        ({"lock_duration": 0.5}, "at least 1"),
        ({"duplicate_window": 19}, "at least 20"),
        ({"max_message_bytes": 300_000}, "Premium"),
        ({"max_bytes": 10 * 2**30}, "GiB"),
        ({"max_messages": 10}, "use the broker"),
    ],
)
async def test_what_service_bus_cannot_keep_is_refused_at_creation(bus, settings, way_out):
    name = unique()
    with pytest.raises(qr.Unsupported, match=way_out):
        await bus.client.create_queue(qr.QueueDefinition(name, **settings))
    with pytest.raises(qr.QueueNotFound):
        await bus.client.get_queue(name)


async def test_every_setting_can_be_changed_and_changed_back(bus):
    first = qr.QueueDefinition(unique(), duplicate_window=60, max_message_bytes=256 * 1024)
    second = replace(
        first,
        lock_duration=1.5,
        max_delivery_count=None,
        ttl=90 * 86400,
        dead_letter_on_expiry=False,
        duplicate_window=7 * 86400,
        max_message_bytes=1000,
        max_bytes=2 * 2**30,
    )
    await bus.client.create_queue(first)
    for definition in (second, first):
        await bus.client.update_queue(definition)
        assert await bus.client.get_queue(first.name) == definition
        await bus.client.create_queue(definition)
    with pytest.raises(qr.Unsupported, match="duplicate detection"):
        await bus.client.update_queue(replace(first, duplicate_window=None))


async def test_size_limits_follow_the_tier(bus, premium):
    assert bus.client.capabilities.limits["max_message_bytes"] == 256 * 1024
    client = await bus.connect()
    assert client.capabilities.limits["max_message_bytes"] == 100 * MIB
    definition = qr.QueueDefinition(unique())
    await client.create_queue(definition)
    assert await client.get_queue(definition.name) == definition
    queue = client.queue(definition.name)
    with pytest.raises(qr.MessageTooLarge):
        await queue.send(b"x" * 2 * MIB)
    await client.update_queue(replace(definition, max_message_bytes=3 * MIB))
    await queue.send(b"x" * 2 * MIB)
    with pytest.raises(qr.MessageTooLarge, match="1,048,576"):
        await queue.send_batch([b"x" * 600_000] * 2)
    assert (await bus.one(queue)).body == b"x" * 2 * MIB


async def test_someone_elses_queue_keeps_what_we_do_not_manage(bus):
    admin, name = (await bus.provider())._admin.sdk, unique()
    idle = timedelta(days=400)
    await admin.create_queue(name, user_metadata="team: billing", auto_delete_on_idle=idle)
    found = await bus.client.get_queue(name)
    assert (found.lock_duration, found.ttl, found.dead_letter_on_expiry) == (60, None, False)
    await bus.client.update_queue(replace(found, lock_duration=10))
    after = await admin.get_queue(name)
    assert (after.user_metadata, after.auto_delete_on_idle) == ("team: billing", idle)
    assert after.max_size_in_megabytes == 1024
    with pytest.raises(qr.Unsupported, match="UserMetadata"):
        await bus.client.update_queue(replace(found, max_message_bytes=1000))


async def test_raising_the_delivery_limit_changes_nothing_else(bus):
    admin, name = (await bus.provider())._admin.sdk, unique()
    before = await admin.create_queue(name, max_message_size_in_kilobytes=2048)
    await bus.client.update_queue(replace(await bus.client.get_queue(name), max_delivery_count=99))
    assert dict((await admin.get_queue(name)).items()) == dict(before.items()) | {
        "max_delivery_count": 99
    }


@pytest.mark.parametrize("name", ["_first", "last-", "last."])
async def test_a_name_that_service_bus_would_refuse_is_refused(bus, name):
    for call in (
        bus.client.create_queue(qr.QueueDefinition(name)),
        bus.client.queue(name).send(""),
    ):
        with pytest.raises(qr.InvalidArgument, match="letter or digit"):
            await call


async def test_a_prefix_finds_its_queues_though_service_bus_lowers_their_case(bus):
    prefix = f"{unique('Staging')}/"
    admin = (await bus.provider())._admin.sdk
    note = f'{{"queue-runtime":1,"name":"{prefix}Orders.v2"}}'
    await admin.create_queue(f"{prefix}Orders.v2".lower(), user_metadata=note)
    client = await bus.connect(prefix=prefix)
    assert [found.name for found in await client.list_queues()] == ["Orders.v2"]
    await client.queue("Orders.v2").send("x")
    assert (await bus.one(client.queue("ORDERS.V2"))).text == "x"
