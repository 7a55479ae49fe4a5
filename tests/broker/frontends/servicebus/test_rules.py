"""Every rule in `rule_cases`, through the Python SDK and the JavaScript one.

Each SDK makes all the subscriptions on a topic of its own, sends one message and reports what it
finds, once. The tests then read that report.
"""

import asyncio
import json
import re
from datetime import datetime, timedelta

import pytest
from azure.core.exceptions import HttpResponseError
from azure.servicebus import ServiceBusMessage, aio
from azure.servicebus.management import CorrelationRuleFilter, SqlRuleAction, SqlRuleFilter

from tests.broker.frontends.servicebus import rule_cases as cases
from tests.support.servicebus_frontend import admin_of, connection_string, run_node, unique

TTL_MS = 3_600_000
SENT = cases.MESSAGE | {"timeToLive": TTL_MS}
FILTERS = [
    *((given, [1, 0]) for given in cases.MATCHING),
    *((given, [0, 0]) for given in cases.NOT_MATCHING),
    *((given, [0, 1]) for given in cases.FAILING),
]


def spelled(given):
    return cases.sql(given) if isinstance(given, str) else given


def rule(name, given="1=1", action=None):
    return {"name": name, "filter": spelled(given)} | (
        {"action": spelled(action)} if action else {}
    )


SUBSCRIPTIONS = {f"filter{n}": [rule("r", given)] for n, (given, _) in enumerate(FILTERS)} | {
    "actions": [rule(f"r{n}", action=case[0]) for n, case in enumerate(cases.ACTIONS)],
    "failures": [rule(f"r{n}", action=case[0]) for n, case in enumerate(cases.FAILING_ACTIONS)],
    "copies": [
        rule("plain"),
        rule("also-plain", {"subject": "paid"}),
        rule("correlated", {"subject": "paid"}, "SET a = 1"),
        rule("renamed", action="SET RuleName = RuleName + ' twice'"),
        rule("unmatched", "1=0", "SET a = 2"),
        rule("broken", "text = 27"),
    ],
    "dropping": [rule("broken", "text = 27"), rule("fails", action="SET a = 1/0"), rule("plain")],
    "ruleless": [],
}
PLAN = {
    "subscriptions": SUBSCRIPTIONS,
    "refused": [rule("bad", given, action) for given, action, _ in cases.REFUSED],
    "message": SENT,
    "read": ["actions", "copies"],
    "readDead": ["failures", "copies"],
}


def to_json(value):
    return json.dumps(value, default=lambda at: {"date": int(at.timestamp() * 1000)})


def snake_case(name):
    return re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name)


def create_rule(admin, topic, subscription, given):
    def sql(kind, fields):
        return fields and kind(fields["sqlExpression"], fields.get("sqlParameters"))

    if "sqlExpression" in given["filter"]:
        chosen = sql(SqlRuleFilter, given["filter"])
    else:
        names = {"subject": "label", "applicationProperties": "properties"}
        fields = {names.get(k) or snake_case(k): v for k, v in given["filter"].items()}
        chosen = CorrelationRuleFilter(**fields)
    action = sql(SqlRuleAction, given.get("action"))
    admin.create_rule(topic, subscription, given["name"], filter=chosen, action=action)


def reported(message):
    fields = {name: getattr(message, snake_case(name)) for name in SENT}
    return fields | {
        "timeToLive": message.time_to_live // timedelta(milliseconds=1),
        "applicationProperties": {
            name.decode(): value.decode() if isinstance(value, bytes) else value
            for name, value in message.application_properties.items()
        },
    }


async def send_and_read(server, topic):
    async def read(name, **options):
        async with client.get_subscription_receiver(topic, name, **options) as receiver:
            return list(map(reported, await receiver.peek_messages(100)))

    fields = {snake_case(name): value for name, value in SENT.items()}
    fields["time_to_live"] = timedelta(milliseconds=TTL_MS)
    address = connection_string(server)
    async with aio.ServiceBusClient.from_connection_string(address, retry_total=0) as client:
        async with client.get_topic_sender(topic) as sender:
            await sender.send_messages(ServiceBusMessage("body", **fields))
        active = asyncio.gather(*map(read, PLAN["read"]))
        dead = asyncio.gather(*(read(name, sub_queue="deadletter") for name in PLAN["readDead"]))
        return {
            "active": dict(zip(PLAN["read"], await active, strict=True)),
            "dead": dict(zip(PLAN["readDead"], await dead, strict=True)),
        }


def python_report(server):
    topic, refusals = unique("t"), []
    with admin_of(server) as admin:
        admin.create_topic(topic)
        for name, rules in SUBSCRIPTIONS.items():
            keeps = name != "dropping"
            admin.create_subscription(
                topic, name, dead_lettering_on_filter_evaluation_exceptions=keeps
            )
            admin.delete_rule(topic, name, "$Default")
            for given in rules:
                create_rule(admin, topic, name, given)
        for given in PLAN["refused"]:
            try:
                create_rule(admin, topic, "ruleless", given)
                refusals.append([201, ""])
            except HttpResponseError as error:
                refusals.append([error.status_code, error.message])
        found = asyncio.run(send_and_read(server, topic))
        counts = {
            each.name: [each.active_message_count, each.dead_letter_message_count]
            for each in admin.list_subscriptions_runtime_properties(topic)
        }
    return found | {"counts": counts, "refusals": refusals}


@pytest.fixture(scope="module", params=["python", "javascript"])
def report(request, keyless):
    if request.param == "python":
        return python_report(keyless)
    return json.loads(run_node("servicebus_rules.mjs", keyless, input=to_json(PLAN)))


def message_with(properties, fields=None):
    """Both SDKs give a time among the properties as milliseconds."""
    expected = {
        name: value.timestamp() * 1000 if isinstance(value, datetime) else value
        for name, value in (cases.PROPERTIES | properties).items()
        if value != cases.ABSENT
    }
    return SENT | (fields or {}) | {"applicationProperties": expected}


def by_rule(messages):
    found = {each["applicationProperties"].get("RuleName"): each for each in messages}
    assert len(found) == len(messages)
    return found


def test_each_filter_delivers_or_passes_over_or_dead_letters(report):
    found = [(given, report["counts"][f"filter{n}"]) for n, (given, _) in enumerate(FILTERS)]
    assert [each for each, wanted in zip(found, FILTERS, strict=True) if each != wanted] == []


def test_a_bad_rule_is_refused_with_its_cause(report):
    wrong = [
        (case, status, text)
        for case, (status, text) in zip(cases.REFUSED, report["refusals"], strict=True)
        if status != 400 or case[2] not in text
    ]
    assert wrong == []


def test_each_action_changes_its_own_copy(report):
    copies = by_rule(report["active"]["actions"])
    for n, (action, properties, fields) in enumerate(cases.ACTIONS):
        assert copies[f"r{n}"] == message_with(properties | {"RuleName": f"r{n}"}, fields), action


def test_a_failed_action_dead_letters_what_it_had_done(report):
    copies = by_rule(report["dead"]["failures"])
    for n, (action, properties) in enumerate(cases.FAILING_ACTIONS):
        found = copies[f"r{n}"]["applicationProperties"]
        assert found.pop("DeadLetterErrorDescription"), action
        marks = {"DeadLetterReason": "RuleActionException", "DeadLetterSource": "FilteringEngine"}
        wanted = message_with(properties | marks | {"RuleName": f"r{n}"})
        assert found == wanted["applicationProperties"], action
    assert report["counts"]["failures"] == [0, len(cases.FAILING_ACTIONS)]


def test_rules_without_actions_share_a_copy_and_a_failure_spares_the_others(report):
    assert by_rule(report["active"]["copies"]) == {
        None: message_with({}),
        "correlated": message_with({"a": 1, "RuleName": "correlated"}),
        "renamed twice": message_with({"RuleName": "renamed twice"}),
    }
    [dead] = (each["applicationProperties"] for each in report["dead"]["copies"])
    assert (dead["DeadLetterReason"], dead["DeadLetterSource"]) == (
        "FilterException",
        "FilteringEngine",
    )
    assert dead["DeadLetterErrorDescription"].startswith(
        "Operator '==' cannot be applied to operands of type 'string' and 'long'"
    )


def test_failed_copies_can_be_dropped_and_no_rules_mean_no_messages(report):
    assert (report["counts"]["dropping"], report["counts"]["ruleless"]) == ([1, 0], [0, 0])
