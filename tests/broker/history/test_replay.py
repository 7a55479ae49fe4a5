import re
from dataclasses import replace
from datetime import UTC, datetime

import pytest

import queue_runtime as qr
from queue_runtime._client.client import connection_of
from queue_runtime._client.connect import open_client
from queue_runtime._model.clock import ManualClock
from queue_runtime._model.history import ReplayQuery, replay_steps
from queue_runtime_broker.history import long_reads, replay


async def ids(queue):
    return [message.message_id for message in await queue.peek(1000)]


async def completed(broker, count, **settings):
    queue, since = await broker.queue(**settings), broker.advance()
    await queue.send_batch([qr.Message(f"{n}", message_id=f"m{n}") for n in range(count)])
    await queue.complete_batch(await queue.receive(count))
    return queue, since


async def test_on_progress_gets_each_batch(broker, monkeypatch):
    monkeypatch.setattr(replay, "STEP_MESSAGES", 2)
    queue, since = await completed(broker, 3)
    steps = []
    await queue.replay(since, on_progress=steps.append)
    assert [[m.message_id for m in step.messages] for step in steps] == [["m0", "m1"], ["m2"]]


async def test_what_was_completed_in_the_window_is_sent_again_in_send_order(broker_on_each_store):
    broker = broker_on_each_store
    queue = await broker.queue(duplicate_window=600)
    names = ["early", "first", "dead", "second", "redriven", "late"]
    fields = {"properties": {"n": 1}, "subject": "s", "ttl": 900}
    await queue.send_batch([qr.Message(n, message_id=n, **fields) for n in names])
    held = dict(zip(names, await queue.receive(6), strict=True))
    await queue.complete(held["early"])
    await queue.dead_letter(held["dead"], "Bad")
    await queue.dead_letter(held["redriven"], "Bad")
    await broker.engine._retention.snapshot(broker.engine._runtime.streams[queue.name].replica)
    since = broker.advance()
    await queue.dead_letters.redrive(["redriven"])
    await queue.complete((await queue.receive())[0])
    await queue.dead_letters.complete((await queue.dead_letters.receive())[0])
    await queue.complete(held["second"])
    until = broker.advance()
    await queue.complete(held["first"])
    broker.advance()
    await queue.complete(held["late"])

    assert await queue.replay(since, until, dry_run=True) == 3
    assert await ids(queue) == []
    assert await queue.replay(since, until) == 3
    again = await queue.receive(10)
    assert [message.text for message in again] == ["first", "second", "redriven"]
    assert {name: getattr(again[0], name) for name in fields} == fields
    assert (again[0].message_id, again[0].delivery_count) == ("first", 1)


async def test_one_session_goes_to_another_queue(broker):
    queue, target, since = await broker.queue(sessions=True), await broker.queue(), broker.advance()
    await queue.send_batch(
        [qr.Message("", message_id=i, session_id=i[0]) for i in ("a1", "b1", "a2")]
    )
    while session := await queue.accept_session():
        async with session:
            await session.complete_batch(await session.receive(10))
    assert await queue.replay(since, session_id="a", to=target.name) == 2
    assert (await ids(queue), await ids(target)) == ([], ["a1", "a2"])


async def test_a_repeated_step_sends_nothing_twice_and_copies_are_not_replayed(broker, monkeypatch):
    monkeypatch.setattr(replay, "STEP_BYTES", 100)
    monkeypatch.setattr(long_reads.LongReads, "put", lambda *_: None)
    queue, since = await completed(broker, 7)
    query, seen, steps = ReplayQuery(since), [], 0
    step = await broker.provider.replay(queue.name, query)
    while step.cursor:
        for _ in range(2):
            following = await broker.provider.replay(queue.name, replace(query, cursor=step.cursor))
        step, steps = following, steps + 1
        await queue.complete_batch(copies := await queue.receive(100))
        seen += [message.text for message in copies]
    assert seen == list("0123456")
    assert steps > 1


async def test_a_replay_that_stops_says_where_to_go_on(broker, monkeypatch):
    monkeypatch.setattr(replay, "STEP_MESSAGES", 2)
    queue, since = await completed(broker, 5)
    target = await broker.queue(max_messages=3)
    with pytest.raises(qr.QueueFull, match="had sent 2") as error:
        await queue.replay(since, to=target.name)
    start, until = re.search(r"number (\d+), until (\S+)", str(error.value)).groups()
    await broker.client.update_queue(qr.QueueDefinition(target.name))
    until = datetime.fromisoformat(until)
    await queue.replay(since, until, to=target.name, from_sequence_number=int(start))
    assert await ids(target) == [f"m{n}" for n in range(5)]


async def test_a_dry_run_finds_what_the_target_would_refuse(broker):
    queue, since = await completed(broker, 11)
    for settings, error in [
        ({"sessions": True}, qr.InvalidArgument),
        ({"max_message_bytes": 1}, qr.MessageTooLarge),
    ]:
        with pytest.raises(error, match="message 'm"):
            await queue.replay(since, to=(await broker.queue(**settings)).name, dry_run=True)
    with pytest.raises(qr.QueueNotFound):
        await queue.replay(since, to="absent", dry_run=True)


async def test_a_copy_made_without_the_keys_is_stale_and_gets_through_by_a_redrive():
    clock, keys = ManualClock(), qr.InMemoryKeyProvider({"k": bytes(range(32))}, current="k")
    client = await open_client("memory://", clock=clock, crypto=qr.CryptoConfig(key_provider=keys))
    try:
        await client.create_queue(qr.QueueDefinition("q"))
        queue, since = client.queue("q"), datetime.fromtimestamp(clock.now(), UTC)
        await queue.send(qr.Message("secret", message_id="m"))
        await queue.complete((await queue.receive())[0])
        clock.advance(3 * 3600)
        keyless = await connection_of(client).unencrypted()
        [step] = [step async for step in replay_steps(keyless, "q", ReplayQuery(since))]
        assert (len(step.messages), step.still_encrypted) == (1, 1)
        assert await queue.receive() == []
        assert await queue.dead_letters.redrive(["m"]) == 1
        assert (await queue.receive())[0].text == "secret"
    finally:
        await client.close()
