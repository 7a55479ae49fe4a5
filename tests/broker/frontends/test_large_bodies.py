"""Large bodies do not swell on the way out, and are refused early on the way in."""

import base64
import gzip
import hashlib
import http.client
import json
import os
import socket
import threading
import tracemalloc
from contextlib import closing

import pytest

import queue_runtime as qr
from queue_runtime._model.limits import MIB
from queue_runtime._protocols.native.records import RecordReader
from tests.support.native import call, unique
from tests.support.server import ServerThread
from tests.support.sqs_frontend import json_request, perform, query_request, xml_of

SIZE = 3 * MIB
# Characters of two to four bytes fall across the boundaries of slices.
TEXT = ('é€😀 "quoted" <&]]> and some plain words\r\n' * 50_000).encode()


@pytest.fixture(scope="module")
def server():
    with ServerThread() as running:
        yield running


def new_queue(server, **settings):
    name = unique()
    assert call(server, "PUT", f"/v1/queues/{name}", settings).status == 200
    return name


def holding(server, body):
    name = new_queue(server, max_message_bytes=32 * MIB)
    assert call(server, "POST", f"/v1/queues/{name}/send", body).status == 200
    return name


def peak_memory(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [100_000, SIZE])
@pytest.mark.parametrize(("method", "action"), [("POST", "receive"), ("GET", "peek")])
def test_zero_bytes_come_back_in_base64(server, method, action, size):
    reply = call(server, method, f"/v1/queues/{holding(server, bytes(size))}/{action}")
    assert int(reply.headers["Content-Length"]) < 1.4 * size
    assert base64.b64decode(reply.json["messages"][0]["body_base64"]) == bytes(size)


@pytest.mark.parametrize("body", [bytes(64 * 1024), TEXT, TEXT + b"\0"], ids=len)
def test_small_bodies_and_large_texts_come_back_as_text(server, body):
    reply = call(server, "POST", f"/v1/queues/{holding(server, body)}/receive")
    assert reply.json["messages"][0]["body"].encode() == body


def test_a_large_text_that_ends_inside_a_character_comes_back_in_base64(server):
    reply = call(server, "POST", f"/v1/queues/{holding(server, TEXT + bytes([0xC3]))}/receive")
    assert base64.b64decode(reply.json["messages"][0]["body_base64"]) == TEXT + bytes([0xC3])


def test_a_session_state_of_zero_bytes_comes_back_in_base64(server):
    path = f"/v1/queues/{new_queue(server, sessions=True, max_message_bytes=SIZE)}/sessions"
    held = call(server, "POST", f"{path}/accept?session_id=s").json["session"]
    del held["locked_until"]
    assert call(server, "POST", f"{path}/set-state", held | {"state": "\0" * SIZE}).status == 204
    state = call(server, "POST", f"{path}/get-state", held).json
    assert list(state) == ["state_base64"]
    assert base64.b64decode(state["state_base64"]) == bytes(SIZE)


def receive_through_sqs(server, queue, protocol):
    """The reply's size, the body and its MD5."""
    fields = {"QueueUrl": f"{server.url}/000000000000/{queue}"}
    if protocol == "json":
        reply = perform(json_request(server.url, "ReceiveMessage", fields))
        (found,) = json.loads(reply.body)["Messages"]
    else:
        reply = perform(query_request(server.url, "ReceiveMessage", fields))
        found = {one.tag: one.text for one in xml_of(reply).find(".//Message")}
    return len(reply.body), found["Body"], found["MD5OfBody"]


@pytest.mark.parametrize("protocol", ["json", "query"])
@pytest.mark.parametrize(
    "body",
    [bytes(SIZE), b"&" * SIZE, b"<" * 100_000, b"&" * MIB + b"]]>\r" + b"<" * MIB, TEXT],
    ids=["zeros", "ampersands", "short", "section-end", "text"],
)
def test_sqs_returns_a_large_body_whole_and_not_much_larger(server, protocol, body):
    size, text, md5 = receive_through_sqs(server, holding(server, body), protocol)
    assert size < 1.8 * len(body)
    assert text.encode() == (base64.b64encode(body) if body[0] == 0 else body)
    assert md5 == hashlib.md5(text.encode()).hexdigest()


@pytest.mark.parametrize("protocol", ["native", "json", "query"])
def test_a_large_body_is_encoded_in_slices_off_the_event_loop(server, monkeypatch, protocol):
    async def current_thread():
        return threading.current_thread()

    queue, loop_thread = holding(server, b"\xff" * SIZE), server.run(current_thread())
    encode, encoded = base64.b64encode, []

    def recording(data):
        if len(data) > 1024:
            encoded.append((threading.current_thread(), len(data)))
        return encode(data)

    monkeypatch.setattr(base64, "b64encode", recording)
    if protocol == "native":
        call(server, "POST", f"/v1/queues/{queue}/receive")
    else:
        receive_through_sqs(server, queue, protocol)
    assert max(size for _, size in encoded) < MIB
    assert loop_thread not in {thread for thread, _ in encoded}


def answer_to_unfinished(server, path, headers, start):
    """The reply to a request of which only the start is ever sent."""
    with socket.create_connection(("127.0.0.1", server.port), 20) as connection:
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{head}\r\n".encode())
        connection.sendall(start)
        with closing(http.client.HTTPResponse(connection)) as response:
            response.begin()
            return response.status, json.loads(response.read())


DECLARED = {"Content-Length": 140 * MIB}
CHUNKED = {"Transfer-Encoding": "chunked"}


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


UNFINISHED = {
    "declared": ("send", DECLARED, lambda: b""),
    "expecting": ("send", DECLARED | {"Expect": "100-continue"}, lambda: b""),
    "chunked": ("send", CHUNKED, lambda: chunk(bytes(MIB + 1))),
    "compressed": (
        "send",
        CHUNKED | {"Content-Encoding": "gzip"},
        lambda: chunk(gzip.compress(bytes(4 * MIB))[:-20]),
    ),
    "batch": ("send-batch", DECLARED, lambda: b'{"messages": [{"body": "' + b"x" * SIZE),
    "state": ("sessions/set-state", CHUNKED, lambda: chunk(b'{"state": "' + b"\\u0000" * SIZE)),
}


@pytest.mark.parametrize("case", UNFINISHED)
def test_an_oversized_upload_is_refused_before_its_end(server, case):
    action, headers, start = UNFINISHED[case]
    path = f"/v1/queues/{new_queue(server)}/{action}"
    status, problem = answer_to_unfinished(server, path, headers, start())
    assert (status, problem["error"]) == (413, "MessageTooLarge")
    assert "max_message_bytes of 1,048,576" in problem["message"]


def test_a_client_that_writes_all_before_it_reads_gets_the_refusal(server):
    path, body, replies = f"/v1/queues/{new_queue(server)}/send", bytes(40 * MIB), []
    assert peak_memory(lambda: replies.append(call(server, "POST", path, body))) < 10 * MIB
    assert replies[0].status == 413


def test_a_body_that_fits_is_accepted_though_compression_enlarged_it(server):
    path, body = f"/v1/queues/{new_queue(server)}/send", gzip.compress(os.urandom(MIB))
    assert len(body) > MIB
    assert call(server, "POST", path, body, headers={"Content-Encoding": "gzip"}).status == 200


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_a_batch_of_full_messages_is_accepted_however_they_are_escaped(server, encoding):
    bodies = ["\0" * MIB, "\\" * MIB, '"' * MIB, "x" * MIB]
    batch = json.dumps({"messages": [{"body": body} for body in bodies]}).encode(encoding)
    assert call(server, "POST", f"/v1/queues/{new_queue(server)}/send-batch", batch).status == 200


async def test_the_socket_keeps_nothing_of_an_oversized_send(server, monkeypatch):
    queue, collected = new_queue(server), []
    feed = RecordReader.feed

    def recording(reader, frame):
        for record in feed(reader, frame):
            collected.append(len(record[2] or b""))
            yield record

    monkeypatch.setattr(RecordReader, "feed", recording)
    async with qr.connect(server.url) as client:
        with pytest.raises(qr.MessageTooLarge, match="max_message_bytes"):
            await client.queue(queue).send(bytes(8 * MIB))
        assert max(collected) < MIB
        await client.queue(queue).send(bytes(MIB))
