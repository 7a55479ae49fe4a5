"""What the client adds to a provider. The contract suite covers what providers do."""

import asyncio

import pytest

import queue_runtime as qr
from queue_runtime._client import queue as queues
from queue_runtime._client.client import connection_of
from tests.support.client_faults import Faults, eventually
from tests.support.workers import new_queue


async def test_the_callers_message_is_left_alone(queue_client):
    queue = await new_queue(queue_client)
    message = qr.Message("a", properties={"n": 1})
    first, second = await queue.send_batch([message, message])
    assert message.message_id is None
    assert first.message_id != second.message_id
    message.properties["n"] = object()
    with pytest.raises(qr.InvalidArgument, match="property 'n'"):
        await queue.send(message)
    assert [m.properties for m in await queue.peek(9)] == [{"n": 1}] * 2


async def test_a_prefix_keeps_clients_apart(tmp_path):
    url = f"sqlite:///{tmp_path}/q.db"
    async with qr.connect(url, prefix="dev-") as dev, qr.connect(url) as everything:
        await new_queue(everything, "dev-.hidden")
        await (await new_queue(dev)).send("x")
        assert [d.name for d in await dev.list_queues()] == ["jobs"]
        assert await dev.get_queue("jobs") == qr.QueueDefinition("jobs")
        assert (await everything.queue("dev-jobs").stats()).active == 1


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda q: q.send({"a": 1}), "bytes or str, not dict"),
        (lambda q: q.send_batch("abc"), "must be a list"),
        (lambda q: q.send_batch(qr.Message("a")), "must be a list"),
        (lambda q: q.send_batch(["a", 1]), r"messages\[1\]"),
        (lambda q: q.send_batch(["a"] * 1001), "limit of 1,000"),
        (lambda q: q.receive(0), "max_messages"),
        (lambda q: q.receive(wait=-1), "wait"),
        (lambda q: q.complete("receipt"), "ReceivedMessage"),
        (lambda q: q.cancel_scheduled("1"), "must be a list"),
        (lambda q: q.cancel_scheduled(qr.SendResult("id")), "no sequence number"),
        (lambda q: q.dead_letters.redrive("one-id"), "must be a list"),
    ],
)
async def test_a_bad_argument_never_reaches_the_provider(queue_client, call, cause):
    faults = Faults(queue_client)
    with pytest.raises(qr.InvalidArgument, match=cause):
        await call(queue_client.queue("jobs"))
    assert not faults.calls


async def test_a_batch_is_bounded_in_bytes(queue_client, monkeypatch):
    monkeypatch.setattr(queues, "MAX_BATCH_BYTES", 10)
    with pytest.raises(qr.MessageTooLarge, match="12 bytes"):
        await queue_client.queue("jobs").send_batch(["123456"] * 2)


async def test_an_atomic_batch_needs_the_capability(queue_client):
    unsupported = {"atomic_batch": "send them one by one"}
    connection_of(queue_client).capabilities = qr.Capabilities(
        "x", limits={}, unsupported=unsupported
    )
    with pytest.raises(qr.Unsupported, match="one by one"):
        await queue_client.queue("jobs").send_batch(["a"], atomic=True)


async def test_an_empty_list_of_ids_redrives_nothing(queue_client):
    queue = await new_queue(queue_client)
    await queue.send("a")
    await queue.dead_letter((await queue.receive())[0], "Bad")
    assert await queue.dead_letters.redrive([]) == 0
    assert await queue.dead_letters.redrive() == 1


async def test_a_slot_is_reused_but_not_after_a_cancelled_call(queue_client):
    queue = await new_queue(queue_client)
    faults = Faults(queue_client)
    await queue.receive()
    waiting = asyncio.create_task(queue.receive(wait=60))
    await eventually(lambda: len(faults.calls["receive"]) == 2)
    waiting.cancel()
    await asyncio.wait([waiting])
    await queue.receive()
    first, second, third = (arguments[-1] for arguments in faults.calls["receive"])
    assert (second.slot, second.number) == (first.slot, first.number + 1)
    assert third.slot != first.slot


async def test_a_failure_to_close_a_session_does_not_hide_the_callers_exception(queue_client):
    queue = await new_queue(queue_client, sessions=True)
    Faults(queue_client).fail("close_session", qr.Unauthorized("no"))
    with pytest.raises(ZeroDivisionError):
        async with await queue.accept_session("a"):
            raise ZeroDivisionError


async def test_health_covers_the_provider_and_the_queues(queue_client):
    await (await new_queue(queue_client)).send("a")
    health = await queue_client.health()
    assert (health.healthy, health.error, health.circuit) == (True, None, "closed")
    assert [(q.name, q.stats.active) for q in health.queues] == [("jobs", 1)]
    assert health.resources.cpu_seconds > 0

    health = await queue_client.health(["jobs", "absent"])
    assert not health.healthy
    assert [q.error and q.error.split(":")[0] for q in health.queues] == [None, "QueueNotFound"]


async def test_health_reports_an_outage_without_retrying(queue_client):
    Faults(queue_client).fail("ping", qr.ConnectionFailed("refused"))
    health = await queue_client.health()
    assert (health.healthy, health.error) == (False, "ConnectionFailed: refused")
