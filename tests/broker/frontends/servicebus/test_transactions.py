"""AMQP transactions, frame by frame. The Java SDK's cases are in tests/sdks."""

import gzip
from dataclasses import replace
from uuid import UUID

import pytest

from queue_runtime._protocols.amqp import annotations as keys
from queue_runtime._protocols.amqp.composite import typed
from queue_runtime._protocols.amqp.message import AmqpMessage, Properties, encode_message
from queue_runtime._protocols.amqp.types import Symbol, Timestamp
from queue_runtime_broker.frontends.amqp import performatives as p
from queue_runtime_broker.frontends.amqp.link import OutgoingLink
from queue_runtime_broker.frontends.servicebus import transport
from tests.support.amqp import RawClient, Refused, command, message, sas
from tests.support.documents import ROOT
from tests.support.server import ServerThread
from tests.support.servicebus_frontend import (
    TEAM,
    admin_of,
    eventually,
    new_queue,
    summary,
    unique,
)

VIA = Symbol("com.microsoft:transfer-destination-address")


@pytest.fixture
def control(raw):
    return raw.sender(p.Coordinator())


def send_in(raw, state, sender, payload):
    answer = raw.outcome(raw.transfer(sender, payload, state=state))
    assert (answer.txn_id, typed(answer.outcome)) == (state.txn_id, p.Accepted())


def bodies(raw, address):
    return [received.body[0] for _, received in raw.drain(raw.receiver(address))]


def buffered(server):
    return server.context.engine.buffered_bytes.used


def scheduled(server, body):
    due = {keys.SCHEDULED_FOR: Timestamp(server.context.engine.now() + 3_600_000)}
    return {"message": encode_message(AmqpMessage(annotations=due, body=[body]))}


def test_settlements_sends_and_publishes_take_effect_together(server, raw, control):
    source, target, topic = new_queue(server), new_queue(server), unique()
    with admin_of(server) as admin:
        admin.create_topic(topic)
        admin.create_subscription(topic, "all")
    outcomes = [p.Accepted(), p.Modified(), p.Modified(None, True), p.Rejected(), p.Released()]
    for _ in outcomes:
        raw.send(raw.sender(source), message())
    taken = raw.drain(raw.receiver(source))
    state = raw.declare(control)
    for (transfer, _), outcome in zip(taken, outcomes, strict=True):
        assert typed(raw.settle(transfer, replace(state, outcome=outcome)).outcome) == outcome
    send_in(raw, state, raw.sender(target), message(b"sent"))
    send_in(raw, state, raw.sender(topic), message(b"published"))
    assert summary(server, source).locked == 5
    assert bodies(raw, target) == bodies(raw, f"{topic}/subscriptions/all") == []

    raw.discharge(control, state)
    after = summary(server, source)
    assert (after.total_completed, after.active, after.deferred, after.dead_lettered) == (
        1,
        2,
        1,
        1,
    )
    assert bodies(raw, target) == [b"sent"]
    assert bodies(raw, f"{topic}/subscriptions/all") == [b"published"]
    for transfer, _ in taken:
        raw.expect(p.Disposition, role=p.SENDER, first=transfer.delivery_id, settled=True)
    assert buffered(server) == 0


def test_after_a_rollback_the_delivery_can_be_settled_again(server, raw, control):
    queue = new_queue(server)
    sender = raw.sender(queue)
    raw.send(sender, message())
    [(transfer, _)] = raw.drain(raw.receiver(queue))
    state = raw.declare(control)
    raw.settle(transfer, replace(state, outcome=p.Rejected()))
    send_in(raw, state, sender, message())
    raw.discharge(control, state, fail=True)
    assert (summary(server, queue).locked, summary(server, queue).total_sent) == (1, 1)
    assert raw.settle(transfer, p.Accepted()) == p.Accepted()
    assert (summary(server, queue).total_completed, buffered(server)) == (1, 0)


def test_a_lost_lock_fails_the_whole_commit(server, raw, control):
    queue = new_queue(server, lock_ms=5_000)
    sender = raw.sender(queue)
    raw.send(sender, message(b"input"))
    [(transfer, _)] = raw.drain(raw.receiver(queue))
    state = raw.declare(control)
    send_in(raw, state, sender, message(b"output"))
    raw.settle(transfer, replace(state, outcome=p.Accepted()))
    server.clock.advance(6)
    with pytest.raises(Refused, match="message-lock-lost: the transaction was rolled back"):
        raw.discharge(control, state)
    assert bodies(raw, queue) == [b"input"]


def test_a_discharge_does_not_overtake_what_was_written_before_it(server, raw, control):
    queue = new_queue(server)
    sender, requests = raw.sender(queue), raw.sender(f"{queue}/$management")
    raw.grant(raw.receiver(f"{queue}/$management"), 1)
    request = command(
        {"messages": [scheduled(server, b"later")]},
        properties=Properties(1),
        application_properties={"operation": "com.microsoft:schedule-message"},
    )
    state = raw.declare(control)
    with raw.at_once():
        raw.transfer(sender, message(), state=state)
        raw.transfer(requests, request, state=state)
        discharge = raw.transfer(control, command(p.Discharge(state.txn_id)))
    assert raw.outcome(discharge) == p.Accepted()
    assert (summary(server, queue).active, summary(server, queue).scheduled) == (1, 1)


@pytest.mark.parametrize("refused", ["send", "request", "purge", "count"])
def test_nothing_commits_once_a_part_was_refused(server, raw, control, refused):
    queue = new_queue(server, max_message_bytes=100_000)
    sender, state = raw.sender(queue), raw.declare(control)
    send_in(raw, state, sender, message())
    thousand = encode_message(AmqpMessage(body=[message()] * 1_000))
    attempt, complaint = {
        "send": (lambda: send_in(raw, state, sender, message(bytes(100_000))), "size-exceeded"),
        "request": (lambda: raw.manage(queue, "schedule-message", state), "'messages' is missing"),
        "purge": (lambda: raw.manage(queue, "batch-delete-messages", state), "cannot be part"),
        "count": (lambda: raw.outcome(raw.transfer(sender, thousand, 0x80013700, state)), "1,001"),
    }[refused]
    for step in (attempt, lambda: raw.discharge(control, state)):
        with pytest.raises(Refused, match=complaint):
            step()
    assert (summary(server, queue).total_sent, buffered(server)) == (0, 0)


@pytest.mark.parametrize("kind", ["queue", "topic"])
def test_the_number_of_a_scheduled_message_cancels_it(server, raw, control, kind):
    entity = source = unique()
    with admin_of(server) as admin:
        getattr(admin, f"create_{kind}")(entity)
        if kind == "topic":
            admin.create_subscription(entity, "all")
            source += "/subscriptions/all"
    state = raw.declare(control)
    given = [scheduled(server, body) for body in (b"a", b"b", b"c", b"kept")]
    a, b, c, _ = raw.manage(entity, "schedule-message", state, messages=given)[
        "sequence-numbers"
    ].items
    raw.manage(entity, "cancel-scheduled-message", state, sequence_numbers=[a])
    raw.discharge(control, state)
    server.clock.advance(3_000)
    with RawClient(server.port) as other:
        other.manage(entity, "cancel-scheduled-message", sequence_numbers=[b])
        with pytest.raises(Refused, match="message-not-found"):
            other.manage(entity, "cancel-scheduled-message", sequence_numbers=[a])
    state = raw.declare(control)
    raw.manage(entity, "cancel-scheduled-message", state, sequence_numbers=[c])
    raw.discharge(control, state)
    server.clock.advance(601)
    assert bodies(raw, source) == [b"kept"]


@pytest.mark.parametrize("fail", [False, True])
def test_session_state_and_a_settlement_by_request(server, raw, control, fail):
    queue = new_queue(server, sessions=True)
    raw.send(raw.sender(queue), message(group_id="s"))
    [(transfer, _)] = raw.drain(raw.receiver(queue, session="s"))
    state, tokens = raw.declare(control), [UUID(bytes_le=transfer.delivery_tag)]
    raw.manage(queue, "set-session-state", state, session_id="s", session_state=b"new")
    raw.manage(
        queue, "update-disposition", state, lock_tokens=tokens, disposition_status="completed"
    )
    assert raw.manage(queue, "get-session-state", state, session_id="s")["session-state"] is None
    with pytest.raises(Refused):  # A failed read is no part of the transaction.
        raw.manage(queue, "get-session-state", state, session_id="other")
    raw.discharge(control, state, fail)
    stored = raw.manage(queue, "get-session-state", session_id="s")["session-state"]
    assert (stored, summary(server, queue).locked) == ((None, 1) if fail else (b"new", 0))


@pytest.mark.parametrize("lost", ["link", "connection"])
def test_losing_the_control_link_rolls_back(server, raw, control, lost):
    queue, state = new_queue(server), raw.declare(control)
    send_in(raw, state, raw.sender(queue), message())
    assert buffered(server) > 0
    raw.detach(control) if lost == "link" else raw.socket.close()
    eventually(lambda: buffered(server) == 0)
    with RawClient(server.port) as fresh:
        client = raw if lost == "link" else fresh
        with pytest.raises(Refused, match="transaction:unknown-id"):
            client.discharge(client.sender(p.Coordinator()), state)
    assert summary(server, queue).total_sent == 0


def test_an_id_is_no_good_on_another_connection(server, raw, control):
    queue, state = new_queue(server), raw.declare(control)
    with RawClient(server.port) as other, pytest.raises(Refused, match="unknown-id"):
        send_in(other, state, other.sender(queue), message())


def test_open_transactions_are_bounded_in_number_and_in_time(server, monkeypatch):
    frontend = server.server.frontends["servicebus"]
    limits = replace(frontend.limits, transactions=2, transaction_seconds=0.3)
    monkeypatch.setattr(frontend, "limits", limits)
    with RawClient(server.port) as raw:
        control = raw.sender(p.Coordinator())
        with raw.at_once():
            declares = [raw.transfer(control, command(p.Declare())) for _ in range(3)]
        first, second = map(raw.outcome, declares[:2])
        with pytest.raises(Refused, match="2 open transactions"):
            raw.outcome(declares[2])
        [connection] = [each for each in list(frontend.connections) if each.amqp.limits is limits]
        eventually(
            lambda: (
                connection.peer.transactions.named_by(p.TransactionalState(second.txn_id)).failure
            )
        )
        with pytest.raises(Refused, match="transaction:timeout"):
            raw.discharge(control, first)
        raw.discharge(control, second, fail=True)
        raw.declare(control)


def test_buffers_share_one_quota_and_leave_room_for_plain_sends(server, raw, control, monkeypatch):
    monkeypatch.setattr(server.context.engine.buffered_bytes, "limit", 10_000)
    queue, state = new_queue(server), raw.declare(control)
    send_in(raw, state, raw.sender(queue), message(bytes(6_000)))
    with RawClient(server.port) as other:
        sender = other.sender(queue)
        with pytest.raises(Refused, match=r"server-busy.*open transactions"):
            send_in(
                other, other.declare(other.sender(p.Coordinator())), sender, message(bytes(6_000))
            )
        other.send(sender, message(bytes(6_000)))
    raw.discharge(control, state)
    assert (summary(server, queue).active, buffered(server)) == (2, 0)


def test_repeating_a_range_of_deliveries_is_held_to_the_connections_quota(server, monkeypatch):
    monkeypatch.setattr(transport, "MAX_PENDING_CALLS", 10)
    queue, pending = new_queue(server), []
    confirm = OutgoingLink.confirm
    with RawClient(server.port) as raw:
        raw.send(raw.sender(queue), encode_message(AmqpMessage(body=[message()] * 20)), 0x80013700)
        taken = raw.drain(raw.receiver(queue))
        connections = list(server.server.frontends["servicebus"].connections)
        [quota] = [each.pending_calls for each in connections if each.pending_calls.limit == 10]

        def watched(*arguments, **options):
            pending.append(quota.used)
            confirm(*arguments, **options)

        monkeypatch.setattr(OutgoingLink, "confirm", watched)
        with raw.at_once():
            for _ in range(10):
                state = p.TransactionalState(b"unknown", p.Accepted())
                raw.write(p.Disposition(p.RECEIVER, 0, 19, state=state))
        for _ in range(200):
            raw.expect(p.Disposition, role=p.SENDER, settled=False)
        assert set(pending) <= set(range(1, 11))
        assert raw.settle(taken[0][0], p.Accepted()) == p.Accepted()


def test_a_send_via_one_queue_reaches_the_other_and_needs_rights_on_both(keyed):
    via, target, foreign = new_queue(keyed, "team"), new_queue(keyed, "team"), new_queue(keyed)
    with RawClient(keyed.port) as raw:
        control = raw.sender(p.Coordinator())
        raw.put_token(sas(TEAM))
        for address, destination in ((via, foreign), (foreign, via)):
            with pytest.raises(Refused, match="unauthorized"):
                raw.sender(address, properties={VIA: destination})
        sender = raw.request_link(p.SENDER, target=p.Target(via), properties={VIA: target})
        assert raw.attached(sender).properties[VIA] == target
        state = raw.declare(control)
        send_in(raw, state, sender, message(b"inside"))
        raw.discharge(control, state)
        raw.send(sender, message(b"outside"))
        assert (bodies(raw, via), bodies(raw, target)) == ([], [b"inside", b"outside"])


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return f"sqlite:///{tmp_path}/broker.db"


def test_a_commit_on_several_queues_is_stored_whole_or_not_at_all(database):
    with ServerThread(database=database) as server, RawClient(server.port) as raw:
        source, target, full = (new_queue(server, max_messages=1) for _ in range(3))
        control = raw.sender(p.Coordinator())
        for queue in (source, full):
            raw.send(raw.sender(queue), message(b"before"))
        [(transfer, _)] = raw.drain(raw.receiver(source))

        def forward(*queues):
            state = raw.declare(control)
            raw.settle(transfer, replace(state, outcome=p.Accepted()))
            for queue in queues:
                send_in(raw, state, raw.sender(queue), message(b"forwarded"))
            raw.discharge(control, state)

        with pytest.raises(Refused, match="rolled back"):
            forward(target, full)
        forward(target)
    with ServerThread(database=database) as server, RawClient(server.port) as raw:
        assert summary(server, source).total_completed == 1
        assert (bodies(raw, target), bodies(raw, full)) == ([b"forwarded"], [b"before"])


def test_a_level_1_database_refuses_to_declare_and_still_delivers(tmp_path):
    released = ROOT / "tests/fixtures/v1/broker.sqlite.gz"
    (tmp_path / "old.db").write_bytes(gzip.decompress(released.read_bytes()))
    database = f"sqlite:///{tmp_path}/old.db"
    with ServerThread(database=database) as server, RawClient(server.port) as raw:
        queue, control = new_queue(server), raw.sender(p.Coordinator())
        with pytest.raises(Refused, match="qrt db upgrade"):
            raw.declare(control)
        raw.send(raw.sender(queue), message())
        [(transfer, _)] = raw.drain(raw.receiver(queue))
        assert raw.settle(transfer, p.Accepted()) == p.Accepted()


def test_a_commit_and_its_scheduled_number_outlive_the_server(database):
    with ServerThread(database=database) as server, RawClient(server.port) as raw:
        queue, control = new_queue(server), raw.sender(p.Coordinator())
        committed, left_open = raw.declare(control), raw.declare(control)
        reply = raw.manage(queue, "schedule-message", committed, messages=[scheduled(server, b"")])
        send_in(raw, left_open, raw.sender(queue), message())
        raw.discharge(control, committed)
    with ServerThread(database=database) as server, RawClient(server.port) as raw:
        assert (summary(server, queue).active, summary(server, queue).scheduled) == (0, 1)
        raw.manage(queue, "cancel-scheduled-message", sequence_numbers=reply["sequence-numbers"])
        assert summary(server, queue).scheduled == 0
