"""The server's side of the socket, under overload and with clients that misbehave."""

import asyncio
import contextlib
import math
import struct
from uuid import uuid4

import aiohttp
import pytest
from msgspec import msgpack

import queue_runtime as qr
from queue_runtime._model.arguments import Request, Source
from queue_runtime._model.limits import MIB
from queue_runtime._protocols.native import records
from queue_runtime._protocols.native.operation import OPERATIONS
from queue_runtime_broker.frontends.native.authorized_broker import AuthorizedBroker
from queue_runtime_broker.frontends.native.socket import (
    ENTRIES_BY_CODE,
    MAX_LARGE_REPLIES,
    MAX_UNREAD_BYTES,
)
from tests.support.native import call, load_of, unique, until
from tests.support.proxy import Proxy
from tests.support.server import ServerThread


@contextlib.asynccontextmanager
async def raw_socket(server):
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(server.url + records.PATH, protocols=[records.SUBPROTOCOL]) as socket,
    ):
        await socket.receive_bytes()
        yield socket


async def next_reply(socket):
    ((number, kind, payload),) = records.RecordReader().feed(await socket.receive_bytes())
    return number, kind, msgpack.decode(payload)


async def new_queue(client):
    await client.create_queue(qr.QueueDefinition(name := unique()))
    return client.queue(name)


def idle(server):
    load = load_of(server)
    return load.calls.used == load.long_polls.used == load.bytes.used == 0


def test_every_operation_has_its_own_code_and_a_handler():
    operations = OPERATIONS.values()
    assert sorted(operation.code for operation in operations) == sorted(ENTRIES_BY_CODE)


def test_plain_http_to_the_socket_is_told_what_it_needs(server):
    reply = call(server, "GET", records.PATH)
    assert (reply.status, records.SUBPROTOCOL in reply.json["message"]) == (400, True)


@pytest.mark.parametrize(
    ("kind", "arguments", "error"),
    [
        (60_000, None, "Unsupported"),
        (OPERATIONS["send"].code, "nonsense", "InvalidArgument"),
        (OPERATIONS["send"].code, ["q", [], ["slot", 0]], "InvalidArgument"),
        (OPERATIONS["receive"].code, [["q"], 1, float("nan"), ["slot", 0]], "InvalidArgument"),
        (OPERATIONS["receive"].code, [["q"], 2**63, 0, ["slot", 0]], "InvalidArgument"),
        (OPERATIONS["renew_session"].code, ["q"], "InvalidArgument"),
        (OPERATIONS["create_queue"].code, {"name": "q", "from_the_future": 1}, "Unsupported"),
        (OPERATIONS["create_queue"].code, {}, "InvalidArgument"),
    ],
)
async def test_a_bad_call_fails_alone(server, kind, arguments, error):
    async with raw_socket(server) as socket:
        await socket.send_bytes(records.encode(1, kind, arguments))
        number, kind, (name, _) = await next_reply(socket)
        assert (number, kind, name) == (1, records.ERROR, error)
        await socket.send_bytes(records.encode(2, OPERATIONS["ping"].code))
        assert await next_reply(socket) == (2, records.RESULT, None)


@pytest.mark.parametrize(
    "frame",
    [b"\0", "text", records.encode(1, OPERATIONS["ping"].code) * 2, bytes(MIB)],
    ids=range(4),
)
async def test_a_malformed_frame_closes_the_socket(server, frame):
    async with raw_socket(server) as socket:
        with contextlib.suppress(ConnectionError):
            await (socket.send_str if isinstance(frame, str) else socket.send_bytes)(frame)
        while (await socket.receive()).type is aiohttp.WSMsgType.BINARY:
            pass
    await until(lambda: idle(server))


@pytest.mark.parametrize(
    ("count", "wait", "named"),
    [(0, 0, "max_messages"), (1_001, 1, "max_messages"), (1, -1, "wait"), (1, math.nan, "wait")],
)
async def test_a_receive_is_checked_whatever_its_client_did(server, count, wait, named):
    arguments = (Source("any"), count, wait, Request("slot", 0))
    async with raw_socket(server) as socket:
        await socket.send_bytes(records.encode(1, OPERATIONS["receive"].code, arguments))
        _, kind, (error, text) = await next_reply(socket)
    assert (kind, error, text.split()[0]) == (records.ERROR, "InvalidArgument", named)
    await until(lambda: idle(server))


async def test_a_receive_cancelled_in_its_own_frame_locks_nothing(server):
    async with qr.connect(server.url) as client, raw_socket(server) as socket:
        queue = await new_queue(client)
        await queue.send("a")
        poll = (Source(queue.name), 1, 600, Request("slot", 0))
        receive = records.encode(1, OPERATIONS["receive"].code, poll)
        await socket.send_bytes(receive + records.encode(1, records.CANCEL))
        assert (await next_reply(socket))[2] == ["ConnectionFailed", "the call was cancelled"]
        await socket.send_bytes(receive)
        assert (await next_reply(socket))[1] == records.RESULT
        assert [message.delivery_count for message in await queue.peek()] == [1]
    await until(lambda: idle(server))


async def test_calls_in_turn_share_one_task(server, monkeypatch):
    tasks, call_operation = set(), AuthorizedBroker.call

    def noting_the_task(*arguments):
        tasks.add(asyncio.current_task())
        return call_operation(*arguments)

    monkeypatch.setattr(AuthorizedBroker, "call", noting_the_task)
    async with qr.connect(server.url) as client:
        queue = await new_queue(client)
        await queue.send("a")
        await queue.complete((await queue.receive(wait=5))[0])
    [task] = tasks
    await until(task.done)


async def test_a_call_that_never_ends_gives_its_room_back(server):
    async with raw_socket(server) as socket:
        await socket.send_bytes(struct.pack("!IIH", 5 * MIB, 1, OPERATIONS["send"].code) + b"part")
        await until(lambda: load_of(server).bytes.used == 5 * MIB)
    await until(lambda: idle(server))


async def test_past_its_limits_the_server_says_throttled_and_recovers():
    limits = {"max_long_polls": 50, "max_pending_bytes": "1MiB"}
    with ServerThread(config={"native": limits}) as server:
        async with qr.connect(server.url, retry=False, circuit_breaker=False) as client:
            queue = await new_queue(client)
            polls = [asyncio.create_task(queue.receive(wait=600)) for _ in range(50)]
            await until(lambda: load_of(server).long_polls.used == 50)
            with pytest.raises(qr.Throttled, match=r"native\.max_long_polls"):
                await queue.receive(wait=600)
            refused = call(server, "POST", f"/v1/queues/{queue.name}/receive?wait=600")
            assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
            await queue.send_batch([qr.Message("x") for _ in polls])
            assert all(await asyncio.gather(*polls))

            large = qr.Message(bytes(600_000))
            async with raw_socket(server) as hog:
                await hog.send_bytes(
                    struct.pack("!IIH", 900_000, 1, OPERATIONS["send"].code) + b"part"
                )
                await until(lambda: load_of(server).bytes.used >= 900_000)
                with pytest.raises(qr.Throttled, match=r"native\.max_pending_bytes"):
                    await queue.send(large)
            await until(lambda: idle(server))
            await queue.send_batch([large, large])
            assert (await queue.stats()).active == 2


async def test_a_flood_waits_its_turn_behind_thousands_of_long_polls(server):
    async with qr.connect(server.url, retry=False, timeout=150) as client:
        queue = await new_queue(client)
        polls = [asyncio.create_task(queue.receive(wait=600)) for _ in range(2_000)]
        await until(lambda: load_of(server).long_polls.used == len(polls))
        await asyncio.gather(*(queue.send(qr.Message(str(n))) for n in range(len(polls))))
        bodies = [int(message.text) for (message,) in await asyncio.gather(*polls)]
    assert sorted(bodies) == list(range(len(polls)))
    await until(lambda: idle(server))


async def test_a_client_that_stops_reading_cannot_make_replies_pile_up(server):
    async with qr.connect(server.url) as client, Proxy(server.port) as proxy:
        queue, quiet = await new_queue(client), await new_queue(client)
        await queue.send(qr.Message(bytes(1_000_000)))
        async with raw_socket(proxy) as socket:
            proxy.hold_replies()
            poll = (Source(quiet.name), 1, 600, Request("slot", 0))
            await socket.send_bytes(records.encode(1, OPERATIONS["receive"].code, poll))
            await until(lambda: load_of(server).long_polls.used == 1)
            peek = (Source(queue.name), 1, 0)
            peeks = [
                records.encode(number, OPERATIONS["peek"].code, peek) for number in range(2, 500)
            ]
            await socket.send_bytes(b"".join(peeks))

            await until(lambda: load_of(server).long_polls.used == 0)
            assert load_of(server).bytes.used < MAX_UNREAD_BYTES + (MAX_LARGE_REPLIES + 2) * MIB
            assert (await queue.stats()).active == 1
            await proxy.cut()
    await until(lambda: idle(server))


def sending(properties):
    return ["q", [[b"", *[None] * 6, properties, None, None, None]], ["slot", 0]]


@pytest.mark.parametrize(
    ("operation", "arguments", "complaint"),
    [
        (OPERATIONS["send"], sending({"p": [{}] * 300_000}), "'p' is a list or a map"),
        (OPERATIONS["send"], sending(dict.fromkeys(map(str, range(60_000)))), "length <= 1000"),
        (OPERATIONS["create_queue"], {"name": [{}] * 300_000}, "the limit is 262,144"),
    ],
    ids=["nested property", "many properties", "settings"],
)
async def test_a_call_that_would_swell_is_refused_undecoded(
    server, operation, arguments, complaint
):
    record = records.encode(1, operation.code, arguments)
    async with raw_socket(server) as socket:
        for start in range(0, len(record), records.FRAME_BYTES):
            await socket.send_bytes(record[start : start + records.FRAME_BYTES])
        _, kind, (_, text) = await next_reply(socket)
    assert kind == records.ERROR
    assert complaint in text


async def test_a_large_send_keeps_every_kind_of_property(server):
    properties = {"a": "x" * 70_000, "b": b"", "c": -1, "d": 0.5, "e": None, "f": uuid4()}
    async with qr.connect(server.url) as client:
        queue = await new_queue(client)
        await queue.send(qr.Message(bytes(records.FRAME_BYTES), properties=properties))
        assert (await queue.receive())[0].properties == properties
