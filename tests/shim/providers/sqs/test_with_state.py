"""`state=`: what the contract suite cannot see of how messages reach the broker."""

import asyncio
import json

import pytest

import queue_runtime as qr
from queue_runtime._client.client import connection_of
from queue_runtime._client.connect import open_client
from queue_runtime_broker.embedded import EmbeddedProvider
from queue_runtime_broker.frontends.common.access import Key
from tests.contract.rig import in_session, texts
from tests.support import sqs_proxy as faults
from tests.support.proxy import Proxy
from tests.support.server import ServerThread
from tests.support.sqs_frontend import string


@pytest.fixture
async def client(strict, state_url):
    return await strict.connect(state=state_url)


async def test_sends_go_to_sqs_and_move_only_on_demand(strict, client, state_url):
    queue = await strict.queue(*map(str, range(35)), client=client)
    assert strict.bare(queue).counts() == (35, 0, 0)
    for _ in range(10):
        await queue.complete((await queue.receive())[0])
    assert strict.bare(queue).counts() == (25, 0, 0)
    await queue.receive()
    assert (await queue.stats()).active == 24
    async with await open_client(state_url, clock=strict.clock) as broker:
        assert (await broker.queue(f"sqs/{queue.name}").stats()).active == 9


async def test_a_named_session_is_found_deep_in_an_adopted_queue(strict, client):
    theirs = strict.foreign(fifo=True, ContentBasedDeduplication="true")
    for n in range(25):
        theirs.send(str(n), group="crowd")
    theirs.send("needle", group="mine")
    queue = client.queue(theirs.name)
    async with await queue.accept_session("mine") as session:
        await session.complete_batch(found := await session.receive())
    assert texts(found) == ["needle"]
    rest = await strict.drain_sessions(queue)
    assert [(m.text, m.delivery_count) for m in rest] == [(str(n), 1) for n in range(25)]


async def test_a_cancelled_receive_is_not_overtaken_in_its_session(strict):
    with ServerThread() as server:
        async with Proxy(server.port) as proxy, await strict.connect(state=proxy.url) as client:
            queue = await strict.queue(*in_session("s", *"abc"), sessions=True, client=client)
            session = await queue.accept_session()
            proxy.hold_replies()
            receive = asyncio.create_task(session.receive())
            await proxy.reply_held.wait()
            receive.cancel()
            await asyncio.wait([receive])
            proxy.pass_replies()
            seen = [(m.text, m.delivery_count) for m in await session.receive(10)]
            assert seen == [("a", 1), ("b", 1), ("c", 1)]


async def test_a_session_that_runs_dry_does_not_move_the_whole_backlog(strict, client):
    messages = [qr.Message("x", session_id=str(n)) for n in range(40)]
    queue = await strict.queue(*messages, sessions=True, client=client)
    async with await queue.accept_session() as session:
        await session.complete_batch(await session.receive())
        assert await session.receive() == []
    assert strict.bare(queue, ".fifo").counts() == (20, 0, 0)


async def test_a_mover_that_dies_before_its_delete_causes_no_repeat(strict, client, state_url):
    queue = await strict.queue(*in_session("s", "a", "b"), sessions=True, client=client)
    strict.proxy.spoil("DeleteMessageBatch", faults.denied)
    with pytest.raises(qr.Unauthorized):
        await queue.accept_session()
    survivor = (await strict.connect(state=state_url)).queue(queue.name)
    await survivor.send(qr.Message("c", session_id="s"))
    strict.clock.advance(31)
    assert texts(await strict.drain_sessions(survivor)) == ["a", "b", "c"]
    assert strict.bare(queue, ".fifo").counts() == (0, 0, 0)


async def test_a_broker_that_refuses_costs_sqs_one_receive_and_no_message(
    strict, client, monkeypatch
):
    theirs = strict.foreign()
    theirs.redrive_to(strict.foreign(), 1)
    theirs.send("x")
    queue = client.queue(theirs.name)

    async def full(*arguments):
        raise qr.QueueFull("no room")

    with monkeypatch.context() as patch:
        patch.setattr(EmbeddedProvider, "send", full)
        for _ in range(3):
            with pytest.raises(qr.QueueFull):
                await queue.receive()
            strict.clock.advance(31)
    assert [(m.text, m.delivery_count) for m in await queue.receive()] == [("x", 1)]


async def test_the_duplicate_window_goes_by_when_sqs_took_each_message(strict, client):
    queue = await strict.queue(client=client, duplicate_window=60)
    for body in ("first", "inside", "outside"):
        await queue.send(qr.Message(body, message_id="m"))
        strict.clock.advance(40)
    assert texts(await queue.receive(10)) == ["first", "outside"]


async def test_a_ttl_runs_while_the_message_waits_in_sqs(strict, client):
    queue = await strict.queue(qr.Message("x", ttl=100), client=client)
    strict.clock.advance(60)
    assert texts(await queue.peek()) == ["x"]
    strict.clock.advance(40)
    assert await queue.receive() == []
    assert (await queue.dead_letters.receive())[0].dead_letter_reason == "TTLExpiredException"


async def test_dead_letters_from_before_state_are_served_too(strict, client):
    before = await strict.queue("bad")
    await before.dead_letter((await before.receive())[0], "Bad", "very")
    strict.bare(before).send("odd", MessageAttributes={"queue-runtime": string("{")})
    queue = client.queue(before.name)
    assert await queue.receive() == []
    found = {m.text: m.dead_letter_reason for m in await queue.dead_letters.peek(2)}
    assert found == {"bad": "Bad", "odd": "UnreadableEnvelope"}


async def test_a_producer_needs_no_state_but_a_consumer_does(strict, client):
    queue = await strict.queue(client=client, duplicate_window=3600)
    alone = strict.client.queue(queue.name)
    for _ in range(2):
        await alone.send(qr.Message("x", message_id="m"))
    with pytest.raises(qr.Unsupported, match="state="):
        await alone.receive()
    assert texts(await queue.receive(10)) == ["x"]


async def test_a_scheduled_message_does_not_overtake_its_sessions_backlog(strict, client):
    queue = await strict.queue(*in_session("s", *"abcdefghijkl"), sessions=True, client=client)
    strict.proxy.choose = lambda call: (
        faults.missing_everything if call.body.get("WaitTimeSeconds") == 0 else faults.passing
    )
    await queue.send(qr.Message("z", session_id="s", delay=1))
    strict.proxy.choose = lambda call: faults.passing
    strict.clock.advance(1)
    assert "".join(texts(await strict.drain_sessions(queue))) == "abcdefghijklz"


async def test_sessions_still_in_sqs_are_listed(strict, client):
    queue = await strict.queue(*in_session("a", "1"), *in_session("b", "2"), sessions=True)
    provider = await connection_of(client).provider()
    assert sorted(await provider.list_sessions(queue.name, None, 10)) == ["a", "b"]


async def test_state_can_be_a_server_whose_key_may_only_send_and_listen(strict):
    keys = [Key("admin", "secret"), Key("app", "secret", ["send", "listen"])]
    with ServerThread(clock=strict.clock, keys=keys) as server:
        admin, app = [
            await strict.connect(state=server.url.replace("://", f"://{key.name}:secret@"))
            for key in keys
        ]
        name = (await strict.queue(*in_session("s", "a", "b"), sessions=True, client=admin)).name
        assert texts(await strict.drain_sessions(app.queue(name))) == ["a", "b"]
        await asyncio.gather(admin.close(), app.close())


async def test_a_waiting_receive_hears_that_sqs_is_failing(strict, client):
    queue = await strict.queue(client=client)
    strict.proxy.spoil("ReceiveMessage", faults.passing, *[faults.denied] * 100)
    with pytest.raises(qr.Unauthorized):
        await asyncio.wait_for(queue.receive(wait=3000), 60)


async def test_sqs_does_not_stretch_a_longer_duplicate_window(strict, client):
    queue = await strict.queue(client=client, sessions=True, duplicate_window=400)
    for body, pause in (("first", 350), ("inside", 100), ("outside", 0)):
        await queue.send(qr.Message(body, message_id="m", session_id="s"))
        strict.clock.advance(pause)
    assert texts(await strict.drain_sessions(queue)) == ["first", "outside"]


@pytest.mark.parametrize(
    ("suffix", "fields"),
    [("", {"due": 2.5e11}), ("-dlq", {"reason": "a\0b"}), ("-dlq", {"deliveries": 2**31 - 1})],
)
async def test_a_message_that_the_broker_refuses_blocks_no_other(strict, client, suffix, fields):
    queue = await strict.queue(client=client)
    bare = strict.bare(queue, suffix)
    bare.send("odd", MessageAttributes={"queue-runtime": string(json.dumps({"v": 1} | fields))})
    bare.send("good")
    found = await queue.receive(10) + await queue.dead_letters.receive(10)
    reasons = {message.text: message.dead_letter_reason for message in found}
    assert reasons.keys() == {"odd", "good"}
    assert reasons["odd"] == "UnreadableEnvelope" != reasons["good"]
    assert bare.counts() == (0, 0, 0)


async def test_a_fifo_namesake_cannot_touch_a_queues_moved_messages(strict, client):
    queue = await strict.queue("x", client=client)
    assert texts(await queue.peek()) == ["x"]
    namesake = f"{queue.name}.fifo"
    strict.boto.create_queue(QueueName=namesake, Attributes={"FifoQueue": "true"})
    with pytest.raises(qr.QueueExists, match="cannot share"):
        await client.queue(namesake).accept_session()
    await client.delete_queue(namesake)
    assert texts(await queue.receive()) == ["x"]
