"""Transactions at the server: rights, HTTP, size limits, and what history shows of them."""

from urllib.parse import quote

import pytest
from msgspec import msgpack

import queue_runtime as qr
from queue_runtime._protocols.native.operation import OPERATIONS
from queue_runtime_broker.frontends.native.size_check import check_size
from queue_runtime_broker.history import wording
from tests.support.native import ADMIN, LISTENER, SENDER, TEAM, call, unique
from tests.support.workers import new_queue

PATH = "/v1/transactions"


def connect(server, key):
    return qr.connect(f"http://{key.name}:{quote(key.secret, safe='')}@127.0.0.1:{server.port}")


def sending(queue, *bodies):
    return {"send": {"queue": queue.name, "messages": [{"body": body} for body in bodies]}}


@pytest.fixture
async def admin(keyed):
    async with connect(keyed, ADMIN) as client:
        yield client


async def received(client, prefix="q", **settings):
    queue = await new_queue(client, unique(prefix), **settings)
    await queue.send(qr.Message("in", message_id="in"))
    return queue, (await queue.receive())[0]


@pytest.mark.parametrize("key", [SENDER, LISTENER, TEAM], ids=repr)
async def test_every_step_needs_its_own_right(keyed, admin, key):
    source, message = await received(admin, "team")
    target = await new_queue(admin, unique())
    async with connect(keyed, key) as client:
        with pytest.raises(qr.Unauthorized):
            async with client.transaction() as tx:
                tx.complete(client.queue(source.name), message)
                tx.send(target.name, "out")
    steps = [{"complete": {"queue": source.name, "receipt": message.receipt}}, sending(target, "a")]
    assert call(keyed, "POST", PATH, {"steps": steps}, key=key).status == 403
    assert ((await source.stats()).locked, await target.peek()) == (1, [])


async def test_a_repeat_over_http_has_one_effect_and_the_same_results(keyed, admin):
    source, message = await received(admin)
    target = await new_queue(admin, unique())
    bad = {"queue": source.name, "receipt": message.receipt, "reason": "Bad"}
    body = {"steps": [sending(target, "a"), {"dead_letter": bad}, sending(target, "b")]}
    first, again = (
        call(keyed, "POST", PATH, body, key=ADMIN, headers={"Idempotency-Key": "k"}) for _ in "12"
    )
    assert (first.status, first.json) == (200, again.json)
    stored = [m.message_id for m in await target.peek(9)]
    assert stored == [result["message_id"] for result in first.json["results"]]
    assert len(set(stored)) == 2
    assert (await source.dead_letters.peek())[0].dead_letter_reason == "Bad"


async def test_session_state_over_http_shows_in_the_session_history(keyed, admin):
    queue = await new_queue(admin, unique(), sessions=True)
    accepted = call(
        keyed, "POST", f"/v1/queues/{queue.name}/sessions/accept?session_id=s", key=ADMIN
    )
    token = accepted.json["session"]["session_token"]
    state = {"queue": queue.name, "session_id": "s", "session_token": token, "state": "x"}
    assert call(keyed, "POST", PATH, {"steps": [{"set_state": state}]}, key=ADMIN).status == 200
    events = await queue.history(session_id="s")
    assert [event.type for event in events[-2:]] == ["session_state_set", "transaction"]
    assert await queue.history(session_id="other") == []


@pytest.mark.parametrize(
    ("step", "text"),
    [
        ({}, "steps[0]: give exactly one of"),
        ({"complete": {"queue": "q"}}, "steps[0]: give either receipt or receipts"),
        ({"send": {"queue": "q", "messages": [{}]}}, "steps[0]: messages[0]: give body"),
        ({"send": {"queue": "no good", "messages": [{"body": ""}]}}, "no good"),
        ({"sned": {}}, "sned"),
    ],
)
def test_a_malformed_step_is_named(server, step, text):
    reply = call(server, "POST", PATH, {"steps": [step]})
    assert reply.status == 400
    assert text in reply.json["message"]


def test_an_empty_transaction_over_http_does_nothing(server):
    assert call(server, "POST", PATH, {"steps": []}).json == {"results": []}


async def test_a_large_message_fits_only_its_own_queue(admin):
    large = await new_queue(admin, unique())
    small = await new_queue(admin, unique(), max_message_bytes=1024)
    async with admin.transaction() as tx:
        tx.send(large, bytes(900_000))
    with pytest.raises(qr.MessageTooLarge, match=small.name):
        async with admin.transaction() as tx:
            tx.send(large, bytes(900_000))
            tx.send(small, bytes(2000))
    assert (await large.stats()).active == 1


@pytest.mark.parametrize(
    ("steps", "text"),
    [
        ([["cancel_scheduled", "q", [1] * 1000]] * 300, "at most 1,000"),
        ([["send", "q", [[b"", *[None] * 6, {"p": [{}] * 300_000}]]]], "a list or a map"),
    ],
)
def test_a_call_that_would_swell_is_refused_before_decoding(steps, text):
    with pytest.raises(qr.InvalidArgument, match=text):
        check_size(OPERATIONS["transact"], msgpack.encode([steps, ["slot", 1]]))


async def test_history_shows_the_other_queues_only_to_a_key_that_covers_them(keyed, admin):
    source, message = await received(admin, "team")
    secret = await new_queue(admin, unique("secret"))
    async with admin.transaction() as tx:
        tx.complete(source, message)
        tx.send(secret, qr.Message("out", message_id="secret-id"))
    here, there = (await source.history("in"))[-1], (await secret.history("secret-id"))[-1]
    assert here.details == there.details
    assert wording.particulars(here).endswith(
        f": complete in in {source.name}; send secret-id to {secret.name}"
    )
    async with connect(keyed, TEAM) as team:
        queue = team.queue(source.name)
        for events in (await queue.history("in"), (await queue.log()).events):
            assert events[-1].details["parts_not_shown"] == 1
            assert "secret" not in repr(events)


async def test_history_of_a_large_transaction_is_one_bounded_event(admin):
    queue = await new_queue(admin, unique())
    async with admin.transaction() as tx:
        tx.send_batch(queue, ["m"] * 50)
    (event,) = [event for event in (await queue.log()).events if event.type == "transaction"]
    (part,) = event.details["parts"]
    assert (part["count"], len(part["messages"])) == (50, 20)
