"""Misbehaving peers, many peers, several servers, and shutdown."""

import asyncio
import contextlib
import dataclasses
import resource
import socket
import ssl
import threading

import pytest

from queue_runtime._model.limits import MIB
from queue_runtime._protocols.amqp import errors
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.frontends.amqp import frames
from queue_runtime_broker.frontends.amqp import performatives as p
from tests.support.amqp import RawClient, Refused, message, sas
from tests.support.server import ServerThread
from tests.support.servicebus_frontend import ADMIN, eventually, new_queue, summary


def frontend_of(server):
    return server.server.frontends["servicebus"]


def shorten_timeouts(server, monkeypatch):
    frontend = frontend_of(server)
    monkeypatch.setattr(frontend, "limits", dataclasses.replace(frontend.limits, stall_seconds=0.5))


@pytest.mark.parametrize(
    ("data", "condition"),
    [
        (bytes.fromhex("7fffffff 02000000"), errors.FRAMING_ERROR),
        (bytes.fromhex("00001000 02000000") + bytes(4088), errors.DECODE_ERROR),
        (bytes.fromhex("00001000 02000000 005314"), errors.FRAMING_ERROR),
    ],
    ids=["oversized", "nested", "stalled"],
)
def test_a_bad_frame_closes_its_connection_and_no_other(server, raw, monkeypatch, data, condition):
    sender = raw.sender(new_queue(server))
    shorten_timeouts(server, monkeypatch)
    with RawClient(server.port, greet=False) as bad:
        bad.socket.sendall(frames.AMQP_HEADER + frames.encode_frame(0, p.Open()) + data)
        bad.read_header()
        assert bad.closing_error().condition == condition
    raw.send(sender, message())


def test_a_connection_that_never_proves_a_key_is_closed(keyed, monkeypatch):
    shorten_timeouts(keyed, monkeypatch)
    with RawClient(keyed.port, greet=False) as idle:
        idle.socket.sendall(frames.AMQP_HEADER + frames.encode_frame(0, p.Open()))
        idle.read_header()
        assert idle.closing_error().condition == errors.UNAUTHORIZED_ACCESS


def test_heartbeats_reach_a_peer_that_asks_for_them(server):
    with RawClient(server.port, greet=False) as raw:
        raw.socket.sendall(frames.AMQP_HEADER)
        raw.write(p.Open(idle_time_out=300))
        raw.read_header()
        assert [raw.frame(type(None)).payload for _ in range(2)] == [b"", b""]


def test_amqp_also_runs_over_tls(server):
    with RawClient(server.port, tls=ssl.create_default_context(cafile=server.ca_file)) as raw:
        raw.send(raw.sender(new_queue(server)), message())


def test_replies_outlast_credit_that_is_never_renewed_and_leave_frames_to_spare(
    server, raw, monkeypatch
):
    monkeypatch.setattr(raw, "grant", lambda handle, credit: None)
    assert [raw.put_token("any") for _ in range(3)] == [202] * 3
    assert raw.frame(type(None)).payload == b""


def test_a_consumer_that_stops_reading_is_given_no_more_until_it_reads(server, raw):
    queue, count = new_queue(server), 80
    with RawClient(server.port) as stalled:
        stalled.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 256 * 1024)
        receiver = stalled.receiver(queue, delete=True)
        stalled.grant(receiver, 2**32 - 1)
        sender = raw.sender(queue)
        for _ in range(count):
            raw.send(sender, message(bytes(MIB // 2)))
        eventually(lambda: any(not peer.writable for peer in list(frontend_of(server).connections)))
        assert summary(server, queue).active > count // 2
        assert {len(stalled.take(receiver)[1].body[0]) for _ in range(count)} == {MIB // 2}


def test_a_sender_is_not_read_while_its_commits_wait(server, raw, monkeypatch):
    queue, store, gate = new_queue(server), server.context.engine.store, asyncio.Event()
    sender, append = raw.sender(queue), store.append

    async def slow_append(appends):
        await gate.wait()
        return await append(appends)

    monkeypatch.setattr(store, "append", slow_append)
    connections = list(frontend_of(server).connections)
    for connection in connections:
        monkeypatch.setattr(connection.pending_calls, "limit", 5)
    with raw.at_once():
        deliveries = [raw.transfer(sender, message()) for _ in range(50)]
    assert eventually(lambda: sum(one.pending_calls.used for one in connections) == 5)
    raw.socket.settimeout(0.2)
    with pytest.raises(TimeoutError):
        raw.outcome(deliveries[0])  # nothing is confirmed before it is durable
    assert sum(one.pending_calls.used for one in connections) == 5
    raw.socket.settimeout(60)
    server.loop.call_soon_threadsafe(gate.set)
    assert [raw.outcome(delivery) for delivery in deliveries] == [p.Accepted()] * 50


def test_a_thousand_queues_on_five_hundred_connections():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    names = [f"q{n}" for n in range(1_000)]
    with ServerThread() as server, contextlib.ExitStack() as stack:

        async def create():
            engine = server.context.engine
            await asyncio.gather(*(engine.create_queue(name, Settings()) for name in names))

        server.run(create())
        clients = [stack.enter_context(RawClient(server.port)) for _ in range(500)]
        receivers = []
        for name, client in zip(names, clients * 2, strict=True):
            receivers.append(client.receiver(name, delete=True, wait=False))
            client.grant(receivers[-1], 1)
        for name, client in zip(names, reversed(clients * 2), strict=True):
            client.transfer(client.sender(name), message(name.encode()))
        for name, client, receiver in zip(names, clients * 2, receivers, strict=True):
            assert client.take(receiver)[1].body == [name.encode()]
        stack.close()
        eventually(lambda: not frontend_of(server).connections)


def test_a_session_is_exclusive_across_servers_on_one_postgresql(postgres_url):
    with (
        ServerThread(database=postgres_url) as one,
        ServerThread(database=postgres_url) as two,
        RawClient(one.port) as first,
        RawClient(two.port) as second,
    ):
        queue = new_queue(one, sessions=True, lock_ms=300_000)
        held = first.receiver(queue, session="s")
        with pytest.raises(Refused, match="session-cannot-be-locked"):
            second.receiver(queue, session="s")
        waiting = second.receiver(queue, session=None, wait=False)
        first.grant(held, 1)
        second.send(second.sender(queue), message(b"m", group_id="s"))
        assert first.take(held)[1].body == [b"m"]
        first.detach(held)
        second.attached(waiting)
        assert [received.body for _, received in second.drain(waiting)] == [[b"m"]]


def test_a_shutdown_says_so_and_frees_sessions_without_using_up_a_delivery(tmp_path):
    database = f"sqlite:///{tmp_path / 'queues.db'}"
    with ServerThread(database=database, keys=[ADMIN]) as server, RawClient(server.port) as raw:
        queue = new_queue(server, sessions=True, lock_ms=300_000)
        raw.put_token(sas(ADMIN))
        raw.send(raw.sender(queue), message(group_id="s"))
        receiver = raw.receiver(queue, session="s")
        raw.grant(receiver, 5)
        raw.take(receiver)
        server.stop()
        assert raw.closing_error().condition == errors.CONNECTION_FORCED
    with ServerThread(database=database) as server, RawClient(server.port) as raw:
        [(_, received)] = raw.drain(raw.receiver(queue, session="s"))
        assert received.header.delivery_count == 0


def test_a_shutdown_delivers_what_receive_and_delete_has_already_taken(monkeypatch):
    with ServerThread() as server, RawClient(server.port) as raw:
        queue, store = new_queue(server), server.context.engine.store
        raw.send(raw.sender(queue), message(b"taken"))
        receiver = raw.receiver(queue, delete=True)
        append, committing = store.append, threading.Event()

        async def append_during_shutdown(appends):
            committing.set()
            await server.context.stopping.wait()
            await asyncio.sleep(0.1)
            return await append(appends)

        monkeypatch.setattr(store, "append", append_during_shutdown)
        raw.grant(receiver, 1)
        assert committing.wait(60)
        server.stop()
        assert raw.take(receiver)[1].body == [b"taken"]


def test_a_shutdown_does_not_pass_for_a_lack_of_sessions():
    with ServerThread() as server, RawClient(server.port) as raw:
        queue = new_queue(server, sessions=True)
        waiting = raw.receiver(queue, session=None, wait=False)
        raw.sender(queue)
        server.stop()
        with pytest.raises(Refused, match=r"server-busy.*shutting down"):
            raw.attached(waiting)
