"""Topics, subscriptions and rules in the console."""

import pytest

from queue_runtime_broker.core.filters.rules import Rule
from queue_runtime_broker.core.subscriptions import Subscription
from tests.broker.frontends.console.test_pages import EVERY_PAGE, Visitor
from tests.support.native import ADMIN, SENDER, TEAM, unique


@pytest.fixture(scope="module")
def admin(server):
    return Visitor(server, ADMIN)


@pytest.fixture
def name(server, admin):
    """A topic with one subscription, `all`."""
    name = unique("team")
    assert admin.post("/console/topics", {"name": name}).status == 303
    assert admin.post(f"/console/topics/{name}/subscribe", {"name": "all"}).status == 303
    yield name
    server.run(server.context.engine.delete_queue(f"topic:{name}"))


def test_a_topic_is_never_shown_as_a_queue(admin, name):
    admin.post(f"/console/topics/{name}/send", {"body": "x"})
    admin.post(f"/console/topics/{name}/send", {"body": "x", "delay": "1h"})
    assert admin.get(f"/console/queues/topic:{name}").status == 404
    assert f'/{name}"' not in admin.get("/").text
    for method, path in EVERY_PAGE:
        own = f"{name}%2Fsubscriptions%2Fall" if "/queues/" in path else name
        address = path.replace("{queue}", own) + "?sequence=1&subscription=all"
        reply = admin.request(method, address)
        assert reply.status < 500 and "topic:" not in reply.text, address


def test_a_bad_rule_is_refused_and_a_good_one_takes_effect(admin, client, name):
    rules = f"/console/topics/{name}/rules/%s?subscription=all"
    bad = admin.post(rules % "add", {"name": "big", "filter": "n >"})
    assert (bad.status, bad.fields()["filter"]) == (400, "n >")
    admin.post(rules % "add", {"name": "big", "filter": "n > 1"})
    question = admin.post(rules % "remove", {"rule": "$Default"})
    admin.post(rules % "remove", question.fields() | {"confirmed": "yes"})
    for n in (1, 2):
        admin.post(f"/console/topics/{name}/send", {"properties": f'{{"n": {n}}}'})
    copies = client.queue(f"{name}/subscriptions/all").peek(9)
    assert [copy.properties for copy in copies] == [{"n": 2}]


def test_a_topics_settings_are_saved(server, admin, name):
    page = f"/console/topics/{name}/settings"
    assert admin.post(page, admin.get(page).fields() | {"ttl": "1h"}).status == 303
    assert server.run(server.context.engine.find_queue(f"topic:{name}")).settings.ttl_ms == 3600_000


def test_a_key_learns_nothing_of_a_subscribed_queue_that_it_does_not_cover(
    server, admin, name, make_queue
):
    other = make_queue()
    subscription = Subscription("elsewhere", other.name)
    topics = server.context.engine.topics
    server.run(topics.subscribe_queue(f"topic:{name}", subscription, [Rule("r")]))
    admin.post(f"/console/topics/{name}/send", {"body": "x"})
    for page in ("", "/message?sequence=1", "/rules?subscription=elsewhere"):
        assert other.name in admin.get(f"/console/topics/{name}{page}").text
        assert other.name not in Visitor(server, TEAM).get(f"/console/topics/{name}{page}").text


def test_trying_the_rules_takes_the_listen_right(server, name):
    reply = Visitor(server, SENDER).post(f"/console/topics/{name}/send", {"dry_run": "yes"})
    assert reply.status == 403
