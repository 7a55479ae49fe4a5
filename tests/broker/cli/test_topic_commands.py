"""`qrt topic`, `qrt subscription`, and the commands for messages when they are given either."""

import pytest

import queue_runtime as qr
from tests.support.cli import qrt, refusal


@pytest.fixture
def topic(broker):
    name = broker.name()
    qrt("topic", "create", name, "--ttl", "1h")
    return name


def subscribe(topic, name, *options):
    return qrt("subscription", "create", topic, name, *options, "--json").json[0]["queue"]


def rules_of(topic, name):
    return qrt("subscription", "rules", "list", topic, name, "--json").json


def test_a_topic_is_listed_shown_and_updated_by_its_plain_name(topic):
    subscribe(topic, "billing")
    qrt("topic", "update", topic, "--duplicate-window", "5m")
    (shown,) = qrt("topic", "show", topic, "--json").json
    assert (shown["ttl"], shown["duplicate_window"]) == (3600, 300)
    assert shown["subscriptions"] == ["billing"]
    assert shown in qrt("topic", "list", "--json").json
    text = qrt("topic", "list").text + qrt("topic", "show", topic).text
    assert f"{topic}/subscriptions/billing" in text
    assert "topic:" not in text
    assert topic not in qrt("queue", "list").text


def test_filters_choose_the_subscriptions_and_an_action_changes_the_copy(broker, topic):
    everything = subscribe(topic, "all")
    paid = subscribe(topic, "paid", "--filter", "kind = 'paid'", "--action", "SET seen = 1")
    urgent = subscribe(topic, "urgent", "--match", "subject=now", "--property", "kind=new")
    qrt("send", topic, "a", "--property", "kind=paid")
    qrt("topic", "send", topic, "b", "--property", "kind=new", "--subject", "now")
    qrt("send", topic, "--lines", "-", stdin=b"c\n")
    assert broker.peek(paid)[0].properties["seen"] == 1
    received = [qrt("receive", queue).text for queue in (everything, paid, urgent)]
    assert received == ["a\nb\nc\n", "a\n", "b\n"]


def test_a_subscription_is_listed_shown_and_updated(topic):
    subscribe(topic, "billing", "--sessions", "--filter", "total > 5")
    qrt("subscription", "update", topic, "billing", "--lock-duration", "2m")
    (shown,) = qrt("subscription", "show", topic, "billing", "--json").json
    assert (shown["definition"]["sessions"], shown["definition"]["lock_duration"]) == (True, 120)
    assert qrt("subscription", "list", topic, "--json").json == [shown]
    assert "total > 5" in qrt("subscription", "show", topic, "billing").text


def test_rules_are_added_updated_and_removed(topic):
    subscribe(topic, "billing")
    rules = "subscription", "rules"
    added = qrt(*rules, "add", topic, "billing", "large", "--filter", "total > 5")
    assert "still gets every message, by its rule $Default" in added.errors
    qrt(*rules, "update", topic, "billing", "large", "--match", "subject=x")
    assert rules_of(topic, "billing") == [
        {"name": "$Default", "filter": True},
        {"name": "large", "correlation": {"subject": "x"}},
    ]
    qrt(*rules, "add", topic, "billing", "only", "--filter", "a = 1", "--replace-all")
    assert "gets no messages" in qrt(*rules, "remove", topic, "billing", "only").errors


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        (["--filter", "kind = = 1"], "column=7"),
        (["--filter", ""], "expected a value"),
        (["--match", "kind=paid"], "for 'kind', use --property"),
        (["--filter", "a = 1", "--match", "subject=x"], "not both"),
    ],
)
def test_a_bad_filter_makes_no_subscription(topic, options, saying):
    assert saying in refusal("subscription", "create", topic, "billing", *options)
    assert "has no subscriptions" in qrt("subscription", "list", topic).errors


def test_peeking_at_a_topic_shows_its_scheduled_messages(topic):
    qrt("send", topic, "later", "--delay", "1h")
    assert [message["body"] for message in qrt("peek", topic, "--json").json] == ["later"]


def test_a_subscriptions_dead_letters_are_listed_and_redriven(broker, topic):
    queue = subscribe(topic, "billing")
    qrt("send", topic, "a")
    broker.dead_letter(queue, 1)
    assert "Bad" in qrt("dlq", "list", queue).text
    qrt("dlq", "redrive", queue)
    assert broker.bodies(queue) == [b"a"]


@pytest.mark.parametrize("command", ["receive", "dlq list", "queue show", "queue delete --yes"])
def test_a_command_for_queues_says_that_the_name_is_a_topics(topic, command):
    assert f"{topic}/subscriptions/NAME" in refusal(*command.split(), topic)


def test_topic_send_never_reaches_a_queue(broker):
    queue = broker.queue()
    assert "no topic" in refusal("topic", "send", queue, "a")
    assert broker.bodies(queue) == []


def test_deleting_asks_first_and_says_what_would_be_lost(broker, topic):
    subscribe(topic, "audit")
    subscribe(topic, "billing")
    qrt("send", topic, "a")
    asked = qrt("topic", "delete", topic, stdin=b"n\n", status=1).errors
    assert "2 subscriptions, 2 messages and 0 dead letters" in asked
    assert "with 1 message" in qrt("subscription", "delete", topic, "audit", stdin=b"y\n").errors
    assert qrt("topic", "show", topic, "--json").json[0]["subscriptions"] == ["billing"]
    qrt("topic", "delete", topic, "--yes")
    with pytest.raises(qr.QueueNotFound):
        broker.definition(f"{topic}/subscriptions/billing")


def test_a_sample_is_tested_against_the_rules_and_not_sent(broker, topic):
    large = subscribe(topic, "large", "--filter", "total > 5")
    subscribe(topic, "ordered", "--sessions")
    subscribe(topic, "paid", "--filter", "kind = 'paid'")
    sample = "topic", "test", topic, "--properties", '{"total": 9}', "--property", "kind=new"
    outcomes = [route["outcome"] for route in qrt(*sample, "--json").json]
    assert outcomes == ["matched", "failed", "no_match"]
    assert "no rule matched; tried $Default (kind = 'paid')" in qrt(*sample).text
    assert broker.peek(large) == []
    assert "JSON object" in refusal("topic", "test", topic, "--properties", "total=9")
    assert "twice" in refusal(*sample, "--property", "total=1")


def test_the_history_of_a_publish_leads_on_to_each_copy(topic):
    audit = subscribe(topic, "audit", "--filter", "total > 5")
    subscribe(topic, "billing", "--filter", "kind = 'paid'")
    qrt("send", topic, "a", "--id", "m", "--properties", '{"total": 9}')
    qrt("receive", audit)
    events = qrt("history", topic, "m", "--json").json
    in_copy = [event["type"] for event in events if event.get("queue") == audit]
    assert (in_copy[0], in_copy[-1]) == ("sent", "completed")
    text = qrt("topic", "history", topic, "m").text
    assert "billing: no rule matched; tried $Default (kind = 'paid')\n" in text
    assert f"The copy in {audit}:" in text
    assert "published" in qrt("log", topic).text
