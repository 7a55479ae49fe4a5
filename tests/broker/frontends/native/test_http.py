"""The HTTP API. Every successful reply is also checked against the OpenAPI document."""

import asyncio
import contextlib
import dataclasses
import http.client
import json
import random
import socket
from urllib.parse import quote

import jsonschema
import pytest
from openapi_spec_validator import validate

from queue_runtime._model.definitions import QueueDefinition
from queue_runtime.errors import Throttled
from queue_runtime_broker.core.commands import Peek
from queue_runtime_broker.frontends.common.access import ANYONE
from queue_runtime_broker.frontends.common.documents import QueueSettings
from queue_runtime_broker.frontends.native import openapi
from queue_runtime_broker.frontends.native.routing import ROUTES, split_path
from tests.support.native import ADMIN, LISTENER, SENDER, TEAM, call, load_of, unique, until
from tests.support.proxy import Proxy
from tests.support.server import ServerThread

OPERATIONS = [
    (method.upper(), path)
    for path, methods in openapi.document()["paths"].items()
    for method in methods
]


class Queue:
    def __init__(self, server, name=None, **settings):
        self.server = server
        self.path = f"/v1/queues/{quote(name or unique(), safe='')}"
        self.used = set()
        self.ok("PUT", "", settings)

    def raw(self, method, action, body=None, **options):
        return call(self.server, method, f"{self.path}/{action}", body, **options)

    def ok(self, method, action, body=None, **options):
        reply = self.raw(method, action, body, **options)
        assert reply.status in (200, 204), reply.json
        path, _ = split_path(f"{self.path}/{action}".partition("?")[0])
        self.used.add((method, path))
        document = openapi.document()
        described = document["paths"][path][method.lower()]["responses"][str(reply.status)]
        if reply.status == 200:
            schema = described["content"]["application/json"]["schema"]
            jsonschema.Draft202012Validator(
                schema | {"components": document["components"]}
            ).validate(reply.json)
        return reply.json

    def post(self, action, body=None, **options):
        return self.ok("POST", action, body, **options)

    def receive(self, **arguments):
        (message,) = self.post("receive", arguments)["messages"]
        return message


def test_the_openapi_document_is_valid_and_lists_exactly_the_routes(keyed):
    document = call(keyed, "GET", "/v1/openapi.json").json
    validate(document)
    served = {(method.upper(), p) for p, methods in document["paths"].items() for method in methods}
    assert served == {(method, path) for path, methods in ROUTES.items() for method in methods}


def test_queue_settings_are_those_of_a_definition():
    names = {field.name for field in dataclasses.fields(QueueDefinition)}
    assert set(QueueSettings.__struct_fields__) == names


def test_every_route_of_a_queue_works(server):
    queue = Queue(server, lock_duration="2m", ttl=3600)
    assert queue.ok("PATCH", "", {"ttl": None})["lock_duration"] == 120
    assert queue.ok("GET", "")["ttl"] is None
    later = queue.post("send?delay=1h", b"later")
    queue.post("cancel-scheduled", {"sequence_numbers": [later["sequence_number"]]})
    queue.post("send-batch", {"messages": [{"body": "one"}]})
    assert [m["body"] for m in queue.ok("GET", "peek?max_messages=5")["messages"]] == ["one"]

    queue.post("release", {"receipt": queue.receive()["receipt"]})
    queue.post("abandon", {"receipts": [queue.receive()["receipt"]]})
    message = queue.receive()
    assert message["delivery_count"] == 2
    assert queue.post("renew", {"receipt": message["receipt"]})["locked_until"]
    queue.post("defer", {"receipt": message["receipt"]})
    (message,) = queue.post(f"receive-deferred?sequence_numbers={message['sequence_number']}")[
        "messages"
    ]
    queue.post("dead-letter", {"receipt": message["receipt"], "reason": "Bad"})
    (dead,) = queue.ok("GET", "peek?dead_letters=true")["messages"]
    assert dead["dead_letter_reason"] == "Bad"
    assert queue.post("redrive") == {"count": 1}
    receipt = queue.receive()["receipt"]
    queue.post(f"complete?receipt={receipt}")
    assert queue.raw("POST", "complete", {"receipt": receipt}).status == 410
    queue.post("send", b"")
    assert queue.post("purge") == {"count": 1}
    assert queue.post("erase", {"message_id": "unknown"}) == {"count": 0}
    assert queue.ok("GET", "stats")["active"] == 0
    queue.ok("DELETE", "")
    assert queue.raw("GET", "").json["error"] == "QueueNotFound"

    ordered = Queue(server, sessions=True)
    assert ordered.post("sessions/accept") == {"session": None}
    ordered.post("send?session_id=s", b"first")
    assert ordered.ok("GET", "sessions") == {"session_ids": ["s"]}
    session = ordered.post("sessions/accept")["session"]
    del session["locked_until"]
    assert ordered.raw("POST", "sessions/accept?session_id=s").status == 409
    assert ordered.post("sessions/get-state", session) == {"state": None}
    ordered.post("sessions/set-state", session | {"state_base64": "/w=="})
    assert ordered.post("sessions/get-state", session) == {"state_base64": "/w=="}
    ordered.post("sessions/renew", session)
    assert ordered.receive(**session)["body"] == "first"
    ordered.post("sessions/close", session)
    assert ordered.raw("POST", "receive", session).json["error"] == "SessionLockLost"

    ours = "queue_runtime_broker.frontends.native.routes"
    routes = [route for methods in ROUTES.values() for route in methods.values()]
    expected = {
        (r.method, r.path) for r in routes if r.run.__module__ == ours and "{queue}" in r.path
    }
    assert queue.used | ordered.used == expected


def test_a_message_keeps_its_bytes_and_fields(server):
    queue = Queue(server, "team/" + unique())
    typed = {"n": 1, "id": {"type": "uuid", "value": "00000000-0000-0000-0000-000000000007"}}
    query = f"message_id=m%C3%A9&subject=none&properties={quote(json.dumps(typed))}"
    queue.post(f"send?{query}", b"\xff\x00", headers={"Content-Type": "image/png"})
    message = queue.receive()
    assert "body" not in message
    wanted = {"body_base64": "/wA=", "message_id": "mé", "subject": "none", "properties": typed}
    assert message | wanted | {"content_type": "image/png"} == message


def test_the_type_that_curl_assumes_is_not_stored(server):
    queue = Queue(server)
    queue.post("send", b"a=b", headers={"Content-Type": "application/x-www-form-urlencoded"})
    assert queue.receive()["content_type"] is None


@pytest.mark.parametrize(
    ("method", "action", "body", "status", "saying"),
    [
        ("POST", "receive?wiat=1", None, 400, "did you mean 'wait'?"),
        ("POST", "receive?wait=soon", None, 400, "wait: 'soon' is not a duration"),
        ("POST", "receive?wait=1", {"wait": 2}, 400, "given twice"),
        ("POST", "receive", {"max_messages": 0}, 400, "max_messages must be from 1 to 1,000"),
        ("POST", "receive", b"{", 400, "not valid JSON"),
        ("POST", "receive", b"[" * 100_000, 400, "not valid JSON"),
        ("POST", "receive", [], 400, "must be a JSON object"),
        ("POST", "receive", {"session_id": "s"}, 400, "session_token"),
        ("POST", "complete", None, 400, "receipt"),
        ("POST", "complete", {"receipt": "made-up"}, 410, "receipt"),
        ("POST", "dead-letter", {"receipt": "00"}, 400, "reason"),
        ("POST", "send?message_id=%ff", b"", 400, "not UTF-8"),
        ("POST", "send", b"x" * 2_000, 413, "1,000"),
        ("POST", "send?scheduled_for=2030-01-01T00:00:00", b"", 400, "time zone"),
        ("POST", "send-batch", {"messages": [{"body": "a"}, {}]}, 400, "messages[1]: give body"),
        ("POST", "send-batch", {"messages": [{"body_base64": "!"}]}, 400, "base64"),
        ("POST", "send-batch", {"messages": [{"body": "a"}, {"body": "b" * 2_000}]}, 413, "1,000"),
        ("POST", "send-batch", {"messages": [{"body": "a"}] * 1_001}, 400, "1,000"),
        ("PUT", "", {"lock_duration": 1}, 409, "lock_duration"),
        ("PATCH", "", {"name": "other"}, 400, "name"),
        ("POST", "recieve", None, 404, "did you mean 'receive'?"),
        ("GET", "send", None, 405, "takes POST"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_names_its_cause_and_writes_nothing(server, method, action, body, status, saying):
    queue = Queue(server, max_message_bytes=1_000)
    reply = queue.raw(method, action, body)
    assert (reply.status, reply.json["retryable"]) == (status, False), reply.json
    assert saying in reply.json["message"]
    assert queue.raw("GET", "stats").json["active"] == 0


ODD_VALUES = [
    *(None, True, -1, 0, 1, 2**31, 2**63, 10**400, 0.5, 1e308, float("nan"), float("inf")),
    *("", "x", "\0", "\ud800", "é" * 5_000, "00" * 24, "9999-12-31T23:59:59-23:59"),
    *("0001-01-01T00:00:00+23:59", [], [None], [-1], [2**63 - 1], [""], ["\ud800"], [[]], [{}]),
    *({}, {"\ud800": 1}, {"a": {"type": 1}}, {"a": []}, {"a": 10**30}),
]


@pytest.mark.parametrize("sessions", [False, True])
def test_no_odd_argument_gives_a_server_error(server, sessions):
    queue, chance, topic = Queue(server, sessions=sessions), random.Random(7), unique()
    for path in (topic, f"{topic}/subscriptions/s"):
        assert call(server, "PUT", f"/v1/topics/{path}").status == 200
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    needed = {"receipt": "00" * 24, "reason": "r", "sequence_numbers": [1]}
    needed |= {"session_id": "s", "session_token": "00" * 16} if sessions else {}
    for method, path in OPERATIONS:
        route = ROUTES[path][method]
        fields = route.arguments.__struct_fields__
        usual = {name: value for name, value in needed.items() if name in fields}
        if "{topic}" in path and (sessions or route.name.startswith("topic_")):
            continue  # The queue's routes, or the other run, cover these.
        url = path.replace("/v1/queues/{queue}", queue.path)
        url = url.format(topic=topic, subscription="s", rule="r")
        for name in fields if method != "DELETE" else ():
            # Fields that many routes share are sampled; a message's own get every value.
            for value in ODD_VALUES if route.name == "send" else chance.sample(ODD_VALUES, 10):
                if name == "wait" and value in (1, 0.5):
                    continue
                target, body = url, usual | {name: value}
                if route.name == "send":
                    target, body = f"{url}-batch", {"messages": [{"body": ""} | body]}
                connection.request(method, target, json.dumps(body))
                response = connection.getresponse()
                text = response.read()
                assert response.status < 500, f"{target} {name}={value!r:.40}: {text}"
    connection.close()


@pytest.mark.parametrize("name", ["%00", "%ff", "..", "a%2F%2Fb", "a" * 300, "%0d%0aX:%20y", "%"])
def test_an_impossible_queue_name_is_refused(server, name):
    reply = call(server, "PUT", f"/v1/queues/{name}")
    assert reply.status in (400, 404)
    assert "X" not in reply.headers


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    headers = {"Content-Length": str(2**40), "Expect": "100-continue"}
    assert Queue(server).raw("POST", "send", headers=headers).status == 413


def test_a_client_that_expects_100_continue_is_told_to(server):
    queue = Queue(server)
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as raw:
        head = f"POST {queue.path}/send HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\n"
        raw.sendall(f"{head}Content-Length: 2\r\n\r\n".encode())
        assert raw.recv(1_000).startswith(b"HTTP/1.1 100 ")
        raw.sendall(b"hi")
        assert raw.recv(1_000).startswith(b"HTTP/1.1 200 ")
    assert queue.receive()["body"] == "hi"


async def test_a_request_repeated_after_its_reply_was_lost_acts_once(server):
    queue = Queue(server)
    once = {"Idempotency-Key": "k"}
    async with Proxy(server.port) as proxy:

        async def twice(action, body):
            proxy.drop_reply(body if isinstance(body, bytes) else json.dumps(body).encode())
            path = f"{queue.path}/{action}"
            with pytest.raises(ConnectionError):
                await asyncio.to_thread(call, proxy, "POST", path, body, headers=once)
            return queue.post(action, body, headers=once)

        sent = await twice("send", b"once")
        (message,) = (await twice("receive", {"max_messages": 5}))["messages"]
        assert (message["message_id"], message["delivery_count"]) == (sent["message_id"], 1)
        await twice("complete", {"receipt": message["receipt"]})
    assert queue.ok("GET", "peek")["messages"] == []
    queue.post("send", b"another body under the same key", headers=once)
    assert queue.ok("GET", "stats")["active"] == 1


async def test_a_long_poll_whose_client_hung_up_uses_no_delivery(server):
    queue = Queue(server)
    with socket.create_connection(("127.0.0.1", server.port)) as raw:
        raw.sendall(f"POST {queue.path}/receive?wait=600 HTTP/1.1\r\nHost: x\r\n\r\n".encode())
        await until(lambda: load_of(server).long_polls.used == 1)
    await until(lambda: load_of(server).long_polls.used == 0)
    queue.post("send", b"x")
    assert queue.receive()["delivery_count"] == 1


async def test_concurrent_changes_to_a_queue_all_take_effect(server):
    queue = Queue(server)
    changes = {"ttl": 7, "lock_duration": 8, "max_messages": 9, "duplicate_window": 10}
    await asyncio.gather(
        *(asyncio.to_thread(queue.ok, "PATCH", "", dict([change])) for change in changes.items())
    )
    assert changes.items() <= queue.ok("GET", "").items()


@contextlib.contextmanager
def unread_reply(config):
    with ServerThread(config=config) as server, socket.socket() as raw:
        queue = Queue(server, max_message_bytes="20MB")
        queue.post("send", b"x" * 16_000_000)
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        raw.connect(("127.0.0.1", server.port))
        raw.sendall(f"GET {queue.path}/peek HTTP/1.1\r\nHost: x\r\n\r\n".encode())
        assert raw.recv(12) == b"HTTP/1.1 200"
        yield queue, raw


async def test_an_unread_reply_counts_against_the_servers_memory():
    with unread_reply({"native": {"max_pending_bytes": "1MiB"}}) as (queue, raw):
        assert queue.raw("GET", "peek").status == 429
        raw.close()
        await until(lambda: load_of(queue.server).bytes.used == 0)
        assert queue.ok("GET", "stats")["active"] == 1


async def test_large_replies_to_calls_already_let_in_are_refused_past_the_limit():
    with unread_reply({"native": {"max_pending_bytes": "1MiB"}}) as (queue, _):
        name = queue.path.rpartition("/")[2]
        broker = queue.server.server.frontends["native"]._broker(ANYONE)
        handle = queue.server.run(broker.queue(name))
        with pytest.raises(Throttled, match=r"native\.max_pending_bytes"):
            queue.server.run(handle.peek(Peek()))


async def test_a_client_that_never_reads_its_reply_is_dropped():
    with unread_reply({"connections": {"idle_timeout": 1}}) as (queue, _):
        await until(lambda: not queue.server.server.listener.connections)


@pytest.mark.parametrize(("method", "path"), OPERATIONS)
def test_every_route_checks_the_key_and_its_rights(keyed, method, path):
    url = path.format(queue=unique(), topic=unique(), subscription="s", rule="r")
    refused = call(keyed, method, url)
    assert (refused.status, refused.json["error"]) == (401, "Unauthorized")
    assert refused.headers["WWW-Authenticate"].startswith("Basic ")
    right = ROUTES[path][method].right
    for key in (ADMIN, SENDER, LISTENER, TEAM):
        allowed = (right is None or right in key.rights) and (key is not TEAM or "{" not in path)
        assert (call(keyed, method, url, key=key).status != 403) == allowed, key


def test_a_key_lists_only_its_own_queues(keyed):
    mine, other = unique("team"), unique()
    for name in (mine, other):
        call(keyed, "PUT", f"/v1/queues/{name}", key=ADMIN)
    assert [q["name"] for q in call(keyed, "GET", "/v1/queues", key=TEAM).json["queues"]] == [mine]
