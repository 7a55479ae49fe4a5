"""What a node shows of queues that another owns: in /metrics, the console and `qrt nodes`."""

import re

import pytest

import queue_runtime as qr
from queue_runtime_broker.frontends.common.access import Key
from tests.broker.frontends.console.test_pages import Visitor
from tests.broker.server.test_metrics import scrape
from tests.support.cli import qrt
from tests.support.server import ServerThread
from tests.support.sqs_frontend import eventually

ADMIN, TEAM = Key("admin", "a"), Key("team", "b", ["listen"], ["team-*"])
NAMES = [f"q{number}" for number in range(30)]


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    database = f"sqlite:///{tmp_path_factory.mktemp('nodes')}/q.db"
    shared = {"database": database, "keys": [ADMIN, TEAM], "config": {"advertise": "127.0.0.1"}}
    with qr.sync.connect(database) as client:
        client.create_topic(qr.TopicDefinition("team-events"))
        client.create_subscription("team-events", qr.QueueDefinition("audit"))
        for name in NAMES:
            client.create_queue(qr.QueueDefinition(name))
    with ServerThread(**shared) as first, ServerThread(**shared) as second:
        eventually(lambda: first.context.engine.reaches(second.context.engine.node.name))
        yield first, second


def owned_by(server):
    engine = server.context.engine
    return [name for name in NAMES if engine.owner(name) == engine.node.name]


def test_scrapes_and_pages_load_no_queue_of_another_node(nodes):
    first, second = nodes
    with qr.sync.connect(second.url_for(ADMIN)) as client:
        for count in (1, 2):
            for name in NAMES:
                client.queue(name).send("a")
            seen = scrape(first, ADMIN)
            assert {seen["queue_messages", "active", name] for name in NAMES} == {count}
    assert "Loading" not in Visitor(first, ADMIN).get("/").text
    assert set(first.context.engine.loaded_names()) & set(NAMES) == set(owned_by(first))


def test_a_chart_has_the_samples_of_the_queues_owner(nodes):
    first, second = nodes
    name = owned_by(second)[0]
    streams = {name: first.run(first.context.engine.find_queue(name)).stream}
    asker, owner = (node.server.frontends["console"].monitor for node in nodes)
    second.run(owner.look(streams, 60))
    second.run(owner.sample())
    sample = second.run(owner.look(streams, 60))[name].samples[-1]
    assert sample in first.run(asker.look(streams, 60))[name].samples


def test_the_page_lists_what_one_node_owns(nodes):
    first, second = nodes
    page = Visitor(first, ADMIN).get(f"/console/nodes?node={second.context.engine.node.name}").text
    assert set(re.findall(r">(q\d+)</a>", page)) == set(owned_by(second))
    assert (page.count(">Up<"), page.count(">This node<")) == (2, 1)


def test_a_key_sees_the_owners_of_its_own_queues_only(nodes):
    listed = qrt("nodes", "--json", "--url", nodes[0].url_for(TEAM)).json
    assert [name for node in listed for name in node["queues"] + node["topics"]] == ["team-events"]
    assert not re.search(r">q\d+<", Visitor(nodes[0], TEAM).get("/console/nodes").text)


def test_a_server_that_is_no_node_says_so():
    with ServerThread() as server:
        assert "runs alone" in qrt("nodes", "--url", server.url).text
        assert "runs every queue itself" in Visitor(server).get("/console/nodes").text
