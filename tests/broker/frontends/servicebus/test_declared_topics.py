"""Topics, subscriptions and rules from the emulator's Config.json and from TOML."""

import json

import msgspec
import pytest
from azure.servicebus.management import SqlRuleFilter

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.server.config import load_config
from tests.support.amqp import RawClient, message
from tests.support.server import ServerThread
from tests.support.servicebus_frontend import admin_of, eventually, summary


def sql_rule(name, expression, action=None):
    properties = {"FilterType": "Sql", "SqlFilter": {"SqlExpression": expression}}
    return {"Name": name, "Properties": properties | {"Action": {"SqlExpression": action}}}


def serving(tmp_path, *subscriptions):
    topic = {"Name": "topic.1", "Properties": {"EnablePartitioning": True}}
    queue = {"Name": "queue.1", "Properties": {"EnablePartitioning": True}}
    namespace = {"Queues": [queue], "Topics": [topic | {"Subscriptions": subscriptions}]}
    (tmp_path / "Config.json").write_text(json.dumps({"UserConfig": {"Namespaces": [namespace]}}))
    section = msgspec.to_builtins(load_config(tmp_path / "Config.json", {}).servicebus)
    return ServerThread(database=f"sqlite:///{tmp_path / 'q.db'}", config={"servicebus": section})


def test_the_emulators_config_routes_messages(tmp_path):
    fields = {"To": "billing", "Label": "paid", "ReplyTo": "", "Properties": {}}
    correlated = {
        "Name": "r",
        "Properties": {"FilterType": "Correlation", "CorrelationFilter": fields},
    }
    subscriptions = [
        {"Name": "all", "Properties": {"ForwardTo": "queue.1"}, "Rules": []},
        {"Name": "correlated", "Properties": {"ForwardTo": ""}, "Rules": [correlated]},
        {"Name": "sql", "Rules": [sql_rule("r", "sys.To = 'shipping'", "SET sys.Label = 'new'")]},
    ]
    with serving(tmp_path, *subscriptions) as server, RawClient(server.port) as raw:
        sender = raw.sender("topic.1")
        for to in ("billing", "shipping"):
            raw.send(sender, message(to=to, subject="paid"))
        for name, wanted in [("correlated", ("billing", "paid")), ("sql", ("shipping", "new"))]:
            [(_, copy)] = raw.drain(raw.receiver(f"topic.1/Subscriptions/{name}"))
            assert (copy.properties.to, copy.properties.subject) == wanted
        eventually(lambda: summary(server, "queue.1").active == 2)
        with admin_of(server) as admin:
            assert admin.get_topic("topic.1").enable_partitioning
            assert admin.get_queue("queue.1").enable_partitioning
            assert admin.get_subscription("topic.1", "sql").max_delivery_count == 3


def test_a_restart_replaces_declared_rules_and_keeps_those_of_applications(tmp_path):
    for declared, wanted in [
        ([], {"$Default": "1=1"}),
        (
            [sql_rule("a", "n = 1"), sql_rule("b", "n = 2")],
            {"a": "n = 1", "b": "n = 2", "own": "n = 0"},
        ),
        ([sql_rule("a", "n = 3")], {"a": "n = 3", "own": "n = 0"}),
        ([], {"own": "n = 0"}),
    ]:
        with (
            serving(tmp_path, {"Name": "s", "Rules": declared}) as server,
            admin_of(server) as admin,
        ):
            found = {r.name: r.filter.sql_expression for r in admin.list_rules("topic.1", "s")}
            assert found == wanted
            if "own" not in found:
                admin.create_rule("topic.1", "s", "own", filter=SqlRuleFilter("n = 0"))


@pytest.mark.parametrize(
    ("subscription", "complaint"),
    [
        (
            {"Rules": [sql_rule("r", "n =")]},
            "topic 'topic.1': subscription 's': rule 'r': There was",
        ),
        ({"Rules": [{"Name": "r", "Properties": {"FilterType": "Sql"}}]}, "rule 'r': a rule needs"),
        ({"Properties": {"ForwardTo": "nowhere"}}, "subscription 's': ForwardTo names 'nowhere'"),
        ({"Properties": {"RequiresDuplicateDetection": True}}, "belongs in a queue's Properties"),
    ],
)
def test_a_mistake_stops_the_server_and_says_where_it_is(tmp_path, subscription, complaint):
    with (
        pytest.raises(InvalidArgument, match=complaint),
        serving(tmp_path, {"Name": "s"} | subscription),
    ):
        pass
