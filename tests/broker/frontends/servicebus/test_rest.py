"""The REST API for messages."""

import json
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from queue_runtime._protocols.amqp.message import AmqpMessage, Properties, encode_message
from queue_runtime._protocols.amqp.types import Timestamp
from queue_runtime_broker.core.settings import Settings
from tests.support.amqp import sas
from tests.support.servicebus_frontend import (
    ADMIN,
    LISTENER,
    SENDER,
    TEAM,
    admin_of,
    new_queue,
    summary,
    unique,
)

BATCH = {"Content-Type": "application/vnd.microsoft.servicebus.json"}


def rest(server, method, path, body=None, headers=(), token=None):
    connection = HTTPConnection(server.host, server.port, timeout=60)
    given = {"Authorization": token or sas(ADMIN), **dict(headers)}
    connection.request(method, "/" + path.lstrip("/"), body, given)
    reply = connection.getresponse()
    reply.body = reply.read()
    reply.properties = json.loads(reply.headers.get("BrokerProperties", "{}"))
    reply.lock = urlsplit(reply.headers.get("Location", "")).path
    connection.close()
    return reply


def head(server, entity, method="POST"):
    return rest(server, method, f"{entity}/messages/head?timeout=0")


def described(**properties):
    return {"BrokerProperties": json.dumps(properties)}


def test_a_lock_is_renewed_given_up_and_completed(server):
    queue = new_queue(server, lock_ms=30_000)
    assert rest(server, "POST", f"{queue}/messages", b"\xffone").status == 201
    first = head(server, queue)
    assert (first.status, first.body, first.properties["DeliveryCount"]) == (201, b"\xffone", 1)
    server.clock.advance(20)
    assert rest(server, "POST", first.lock).status == 200
    server.clock.advance(20)
    assert head(server, queue).status == 204
    assert rest(server, "PUT", first.lock).status == 200
    second = head(server, queue).properties
    assert second["DeliveryCount"] == 2
    assert rest(server, "DELETE", first.lock).status == 404
    by_id = f"{queue}/messages/{second['MessageId']}/{second['LockToken']}"
    assert rest(server, "DELETE", by_id).status == 200
    assert summary(server, queue).total_completed == 1


def test_receive_and_delete_waits_for_a_message(server):
    queue = new_queue(server)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(rest, server, "DELETE", f"{queue}/messages/head")
        rest(server, "POST", f"{queue}/messages", b"x")
        reply = waiting.result()
    assert (reply.status, reply.body, reply.lock) == (200, b"x", "")
    assert (summary(server, queue).active, summary(server, queue).locked) == (0, 0)


def test_headers_reach_an_sdk_as_typed_properties_and_come_back(server, raw):
    queue = new_queue(server)
    given = {"MessageId": "m", "Label": "é", "CorrelationId": "c", "To": "t", "PartitionKey": "k"}
    given["TimeToLive"] = 5_000_000
    custom = {"Text": '"high"', "Count": "3", "Share": "1.5", "Rush": "true"}
    custom["At"] = '"Thu, 01 Jan 1970 00:00:02 GMT"'
    headers = {**custom, "Bare": "a b", "Cookie": "secret", "Content-Type": "text/plain"}
    for _ in range(2):
        rest(server, "POST", f"{queue}/messages", b"x", headers | described(**given))
    reply = head(server, queue)
    assert given.items() <= reply.properties.items()
    assert {name: reply.headers[name] for name in custom} == custom
    [(_, received)] = raw.drain(raw.receiver(queue))
    assert (received.properties.subject, received.properties.content_type) == ("é", "text/plain")
    assert received.application_properties == {
        "Text": "high",
        "Count": 3,
        "Share": 1.5,
        "Rush": True,
        "At": Timestamp(2000),
        "Bare": "a b",
    }


def test_a_message_cannot_set_the_replys_own_headers(server, raw):
    queue = new_queue(server)
    properties = {"Set-Cookie": "a", "content-length": 0, "a\r\nb": 1, "Lines": "a\r\nb: é"}
    fields = Properties(content_type="text/html\r\nX: y")
    sent = AmqpMessage(properties=fields, application_properties=properties, body=[b"whole"])
    raw.send(raw.sender(queue), encode_message(sent))
    reply = head(server, queue)
    assert (reply.body, json.loads(reply.headers["Lines"])) == (b"whole", "a\r\nb: é")
    assert not {"Set-Cookie", "X", "b"} & set(reply.headers)


def test_a_batch_is_sent_whole_or_not_at_all(server):
    queue = new_queue(server, max_message_bytes=1024)
    later = formatdate(server.context.engine.now() / 1000 + 60, usegmt=True)
    entries = [
        {"Body": "later", "BrokerProperties": {"ScheduledEnqueueTimeUtc": later}},
        {"Body": "now", "UserProperties": {"Count": 2}},
    ]
    too_large = json.dumps([*entries, {"Body": "x" * 2000}])
    assert rest(server, "POST", f"{queue}/messages", too_large, BATCH).status == 413
    assert rest(server, "POST", f"{queue}/messages", json.dumps(entries), BATCH).status == 201
    assert head(server, queue, "DELETE").headers["Count"] == "2"
    assert head(server, queue).status == 204
    server.clock.advance(61)
    assert head(server, queue).body == b"later"


def test_a_subscription_and_its_dead_letters(server):
    topic = unique("shop/events")
    with admin_of(server) as admin:
        admin.create_topic(topic)
        admin.create_subscription(topic, "all", max_delivery_count=1)
    assert rest(server, "POST", f"{topic}/messages", b"news").status == 201
    assert rest(server, "PUT", head(server, f"{topic}/subscriptions/all").lock).status == 200
    dead = head(server, f"{topic}/Subscriptions/all/$DeadLetterQueue")
    assert (dead.body, dead.headers["DeadLetterReason"]) == (b"news", '"MaxDeliveryCountExceeded"')
    assert rest(server, "DELETE", dead.lock).status == 200


def test_a_queue_with_the_name_of_a_route_can_still_be_deleted(server):
    queue = new_queue(server)
    rest(server, "POST", f"{queue}/messages", b"kept")
    server.run(server.context.engine.create_queue(f"{queue}/messages/head", Settings()))
    with admin_of(server) as admin:
        admin.delete_queue(f"{queue}/messages/head")
    assert head(server, queue, "DELETE").body == b"kept"


@pytest.mark.parametrize(
    ("settings", "path", "body", "headers", "status", "complaint"),
    [
        ({}, "-missing/messages", b"", {}, 410, "no queue"),
        ({}, "/$DeadLetterQueue/messages", b"", {}, 400, "dead-letter"),
        ({}, "/messages", b"", {"BrokerProperties": "{"}, 400, "BrokerProperties"),
        ({}, "/messages", b"", described(TimeToLive=-1), 400, "TimeToLive"),
        ({}, "/messages", b"", described(ScheduledEnqueueTimeUtc="soon"), 400, "not a time"),
        ({}, "/messages", b"", {"Name": b"\xff"}, 400, "UTF-8"),
        ({}, "/messages", b'[{"Body": 1}]', BATCH, 400, "Body"),
        ({}, "/messages", b"[]", BATCH, 400, "batch"),
        ({}, "/messages/head?timeout=-1", b"", {}, 400, "timeout"),
        ({"sessions": True}, "/messages/head", b"", {}, 400, "sessions"),
        ({"max_message_bytes": 1024}, "/messages", b"x" * 1025, {}, 413, "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(server, settings, path, body, headers, status, complaint):
    queue = new_queue(server, **settings)
    reply = rest(server, "POST", queue + path, body, headers)
    assert (reply.status, summary(server, queue).active) == (status, 0)
    assert complaint in reply.body.decode()


def test_each_call_needs_its_right(keyed):
    queue = new_queue(keyed)

    def status(path, token, method="POST"):
        return rest(keyed, method, path, token=token).status

    for token in (sas(LISTENER), sas(TEAM), sas(ADMIN, "sb://host/other"), "Bearer x"):
        assert status(f"{queue}/messages", token) == 401
    assert status("missing/messages", sas(TEAM)) == 401
    assert status(f"{queue}/messages", sas(SENDER, f"https://host/{queue}/messages")) == 201
    assert status(f"{queue}/messages/head", sas(SENDER), "DELETE") == 401
    lock = head(keyed, queue).lock
    assert [status(lock, sas(key), "DELETE") for key in (SENDER, LISTENER)] == [401, 200]
