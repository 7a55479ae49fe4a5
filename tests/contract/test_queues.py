"""Making, changing, listing and deleting queues."""

from dataclasses import asdict, replace
from datetime import timedelta

import pytest

import queue_runtime as qr
from tests.contract.rig import in_session, needs, on_shared_loop

pytestmark = on_shared_loop


SETTINGS = {"lock_duration": 45, "max_delivery_count": 4, "ttl": 3600}


@pytest.mark.parametrize("sessions", [False, True])
async def test_a_queue_reads_back_as_defined(rig, sessions):
    definition = qr.QueueDefinition(rig.name(), sessions=sessions, **SETTINGS)
    await rig.client.create_queue(definition)
    found = asdict(await rig.client.get_queue(definition.name))
    # A provider may lower the size limit to its own.
    assert found.pop("max_message_bytes") <= definition.max_message_bytes
    assert found.items() <= asdict(definition).items()


async def test_creating_an_equal_queue_again_changes_nothing(rig):
    definition = qr.QueueDefinition(rig.name(), **SETTINGS)
    await rig.client.create_queue(definition)
    queue = rig.client.queue(definition.name)
    await queue.send(qr.Message("kept"))
    await rig.client.create_queue(definition)
    assert (await rig.one(queue)).text == "kept"


@pytest.mark.parametrize("change", [{"lock_duration": 60}, {"sessions": True}], ids=str)
async def test_creating_a_different_queue_of_the_same_name_is_refused(rig, change):
    definition = qr.QueueDefinition(rig.name(), **SETTINGS)
    await rig.client.create_queue(definition)
    with pytest.raises(qr.QueueExists):
        await rig.client.create_queue(replace(definition, **change))
    found = await rig.client.get_queue(definition.name)
    assert (found.lock_duration, found.sessions) == (45, False)


async def test_a_change_keeps_the_settings_that_it_does_not_name(rig):
    queue = await rig.queue(max_delivery_count=3)
    expected = replace(await rig.client.get_queue(queue.name), lock_duration=90)
    changed = await rig.client.change_queue(queue.name, lock_duration=timedelta(seconds=90))
    assert changed == expected

    async def stored():
        assert await rig.client.get_queue(queue.name) == expected

    await rig.eventually(stored)


@pytest.mark.parametrize("settings", [{"lock": 5}, {"name": "other"}, {"lock_duration": -1}])
async def test_a_change_names_the_setting_that_it_refuses(rig, settings):
    with pytest.raises(qr.errors.InvalidArgument, match=next(iter(settings))):
        await rig.client.change_queue("orders", **settings)


async def test_an_update_keeps_the_messages(rig):
    queue = await rig.queue("kept")
    before = await rig.client.get_queue(queue.name)
    after = replace(before, lock_duration=90, max_delivery_count=3)
    await rig.client.update_queue(after)

    async def updated():
        assert await rig.client.get_queue(queue.name) == after

    await rig.eventually(updated)
    assert (await rig.one(queue)).text == "kept"


async def test_sessions_cannot_be_turned_on_later(rig):
    queue = await rig.queue()
    before = await rig.client.get_queue(queue.name)
    with pytest.raises(qr.InvalidArgument, match="session"):
        await rig.client.update_queue(replace(before, sessions=True))
    assert await rig.client.get_queue(queue.name) == before


async def test_the_list_has_each_queue_once_under_its_own_name(rig):
    plain, ordered = await rig.queue(), await rig.queue(sessions=True)

    async def listed():
        ours = [
            (found.name, found.sessions)
            for found in await rig.client.list_queues()
            if found.name.startswith((plain.name, ordered.name))
        ]
        assert sorted(ours) == sorted([(plain.name, False), (ordered.name, True)])

    await rig.eventually(listed)


async def test_a_deleted_queue_is_gone(rig):
    queue = await rig.queue("lost")
    await rig.client.delete_queue(queue.name)

    async def gone():
        assert not [q for q in await rig.client.list_queues() if q.name.startswith(queue.name)]

    await rig.eventually(gone)
    with pytest.raises(qr.QueueNotFound):
        await rig.client.get_queue(queue.name)
    with pytest.raises(qr.QueueNotFound):
        await queue.send(qr.Message("too late"))


CALLS = {
    "get": lambda client, name: client.get_queue(name),
    "update": lambda client, name: client.update_queue(qr.QueueDefinition(name)),
    "delete": lambda client, name: client.delete_queue(name),
    "send": lambda client, name: client.queue(name).send(qr.Message("x")),
    "receive": lambda client, name: client.queue(name).receive(),
    "accept_session": lambda client, name: client.queue(name).accept_session(),
    "dead_letters": lambda client, name: client.queue(name).dead_letters.receive(),
    "stats": lambda client, name: client.queue(name).stats(),
}


@pytest.mark.parametrize("call", CALLS)
async def test_a_missing_queue_is_named(rig, call):
    name = rig.name()
    with pytest.raises(qr.QueueNotFound, match=name):
        await CALLS[call](rig.client, name)


async def test_queues_do_not_share_messages(rig):
    first, second = await rig.queue("first"), await rig.queue()
    await rig.assert_nothing(second)
    assert (await rig.one(first)).text == "first"


async def test_counts_follow_messages_through_their_states(rig):
    queue = await rig.queue("a", "b", "c")
    await rig.assert_counts(queue, active=3, locked=0, scheduled=0, deferred=0, dead_lettered=0)
    first, second, third = await rig.take(queue, 3)
    await rig.assert_counts(queue, locked=3, dead_lettered=0)
    await queue.complete(first)
    await queue.dead_letter(second, "Bad")
    await queue.abandon(third)
    await rig.assert_counts(queue, active=1, locked=0, dead_lettered=1)


@needs("purge")
async def test_purge_empties_the_queue_and_leaves_its_dead_letters(rig):
    queue = await rig.queue("dead")
    await queue.dead_letter(await rig.one(queue), "Bad")
    await queue.send_batch([qr.Message("a"), qr.Message("b")])
    assert await queue.purge() in ({2} if rig.has("exact_stats") else {2, None})
    await rig.assert_counts(queue, active=0, dead_lettered=1)
    await rig.assert_nothing(queue)
    assert (await rig.one(queue.dead_letters)).text == "dead"


@needs("purge")
async def test_purge_empties_every_session(rig):
    queue = await rig.queue(*in_session("a", "1", "2"), *in_session("b", "3"), sessions=True)
    await queue.purge()
    await rig.assert_counts(queue, active=0)
    await rig.assert_no_session(queue)


async def test_capabilities_explain_whatever_is_not_native(rig):
    capabilities = rig.client.capabilities
    assert set(capabilities.values()) <= {"native", "emulated", "unsupported"}
    explained = {feature for feature, note in capabilities.notes.items() if note}
    assert explained == {f for f, support in capabilities.items() if support != "native"}
    assert capabilities.limits["max_message_bytes"] >= 64 * 1024
