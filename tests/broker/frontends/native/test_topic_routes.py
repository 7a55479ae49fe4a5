"""Topics over HTTP. Every successful reply is also checked against the OpenAPI document."""

import jsonschema
import pytest

from queue_runtime_broker.frontends.native import openapi
from queue_runtime_broker.frontends.native.routing import ROUTES, split_path
from tests.support.native import ADMIN, LISTENER, SENDER, TEAM, call, unique

PAID = "properties=%7B%22kind%22:%22paid%22%7D"


class Topic:
    def __init__(self, server, name=None, key=None):
        self.server, self.key, self.used = server, key, set()
        self.name = name or unique("t")
        self.path = f"/v1/topics/{self.name.replace('/', '%2F')}"
        self.ok("PUT", "", {"ttl": "1h"})

    def raw(self, method, action, body=None, key=None):
        return call(self.server, method, f"{self.path}/{action}", body, key=key or self.key)

    def ok(self, method, action, body=None):
        reply = self.raw(method, action, body)
        assert reply.status in (200, 204), reply.json
        path, _ = split_path(f"{self.path}/{action}".partition("?")[0])
        self.used.add((method, path))
        document = openapi.document()
        described = document["paths"][path][method.lower()]["responses"][str(reply.status)]
        if reply.status == 200:
            schema = described["content"]["application/json"]["schema"]
            jsonschema.validate(reply.json, schema | {"components": document["components"]})
        return reply.json


def test_every_route_of_a_topic_works(server):
    topic, billing = Topic(server, "team/" + unique()), "subscriptions/billing"
    assert topic.ok("PATCH", "", {"duplicate_window": "1m"})["ttl"] == 3600
    assert topic.ok("GET", "") in call(server, "GET", "/v1/topics").json["topics"]
    made = topic.ok("PUT", billing, {"lock_duration": "2m", "filter": "kind = 'paid'"})
    assert made["rules"] == [{"name": "$Default", "filter": "kind = 'paid'"}]
    changed = topic.ok("PATCH", billing, {"max_delivery_count": 2})
    assert changed["definition"] == made["definition"] | {"max_delivery_count": 2}
    assert topic.ok("GET", "subscriptions")["subscriptions"] == [topic.ok("GET", billing)]

    assert topic.ok("POST", "test", b"")["routes"][0]["outcome"] == "no_match"
    assert topic.ok("POST", f"test?{PAID}", b"")["routes"][0]["outcome"] == "matched"
    topic.ok("POST", f"send?message_id=m&{PAID}", b"one")
    (later,) = topic.ok("POST", "send-batch", {"messages": [{"body": "", "delay": 60}]})["results"]
    assert len(topic.ok("GET", "peek")["messages"]) == topic.ok("GET", "stats")["scheduled"] == 1
    topic.ok("POST", "cancel-scheduled", {"sequence_numbers": [later["sequence_number"]]})
    assert "published" in [e["type"] for e in topic.ok("GET", "history?message_id=m")["events"]]
    (copy,) = topic.ok("POST", f"{billing}/receive?max_messages=9")["messages"]
    assert copy["body"] == "one"
    topic.ok("POST", f"{billing}/complete", {"receipt": copy["receipt"]})
    assert topic.raw("POST", f"{billing}/send", b"direct").status == 400

    rule = topic.ok("PUT", f"{billing}/rules/now", {"correlation": {"subject": "now"}})
    assert topic.raw("PUT", f"{billing}/rules/now", {"filter": True}).status == 409
    assert topic.ok("PUT", f"{billing}/rules/now", rule) == topic.ok("GET", f"{billing}/rules/NOW")
    rule = topic.ok("PATCH", f"{billing}/rules/now", {"filter": True, "action": "SET a = 1"})
    topic.ok("DELETE", f"{billing}/rules/%24Default")
    assert topic.ok("GET", f"{billing}/rules") == {"rules": [rule]}
    topic.ok("PUT", f"{billing}/rules", {"rules": []})
    assert topic.ok("GET", billing)["rules"] == []
    topic.ok("DELETE", billing)
    topic.ok("DELETE", "")
    assert topic.raw("GET", "").status == 404

    served = {(method, path) for path in ROUTES if "{topic}" in path for method in ROUTES[path]}
    assert served <= topic.used


@pytest.mark.parametrize(
    ("method", "action", "body", "status", "problem"),
    [
        ("PUT", "subscriptions/b", {"filter": "kind = "}, 400, "column=7"),
        ("PUT", "subscriptions/b", {"filter": "a = 1", "rules": []}, 400, "not both"),
        ("PUT", "subscriptions/a%2Fb", None, 400, "'/'"),
        ("PUT", "subscriptions/a/rules/r", {}, 400, "exactly one of filter"),
        ("PUT", "subscriptions/a/rules/%ff", {"filter": True}, 400, "not UTF-8"),
        ("PATCH", "", {"sessions": True}, 400, "unknown argument 'sessions'"),
        ("GET", "subscriptions/a/rules/r", None, 404, "no rule named 'r'"),
        ("GET", "subscriptions/b", None, 404, "no subscription named 'b'"),
        ("POST", "receive", None, 404, "a topic has no 'receive'"),
    ],
)
def test_a_bad_request_names_its_cause(server, method, action, body, status, problem):
    topic = Topic(server)
    topic.ok("PUT", "subscriptions/a")
    reply = topic.raw(method, action, body)
    assert (reply.status, problem in reply.json["message"]) == (status, True), reply.json


def test_keys_apply_to_topics_and_to_their_subscriptions(keyed):
    mine, other = Topic(keyed, unique("team"), TEAM), Topic(keyed, key=ADMIN)
    for topic in (mine, other):
        topic.ok("PUT", "subscriptions/a")
    assert call(keyed, "GET", "/v1/topics", key=TEAM).json == {"topics": [mine.ok("GET", "")]}
    for key, status in [(TEAM, 403), (SENDER, 403), (LISTENER, 200)]:
        assert other.raw("POST", "subscriptions/a/receive", key=key).status == status
    mine.ok("POST", "subscriptions/a/receive")
