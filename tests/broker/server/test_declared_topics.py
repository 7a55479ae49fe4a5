"""The `[topics]` table of the configuration file."""

from contextlib import asynccontextmanager

import pytest

import queue_runtime as qr
from queue_runtime_broker.server.config import load_config
from queue_runtime_broker.server.server import serving

EVENTS = """
[sqs.queues.mail]

[topics.events]
ttl = "1h"

[topics.events.subscriptions.audit]

[topics.events.subscriptions.billing]
lock_duration = "2m"
filter = "kind = 'paid'"

[topics.events.subscriptions.mail]
queue = "mail"

[topics.events.subscriptions.mail.rules.imported]
correlation = { properties = { source_file = "a.csv" } }
action = "SET seen = 1"
"""


def settings_from(folder, text):
    (folder / "qrt.toml").write_text(text)
    return load_config(folder / "qrt.toml", {}, port=0, database=f"sqlite:///{folder}/queues.db")


@asynccontextmanager
async def client_of(folder, text):
    async with (
        serving(settings_from(folder, text)) as server,
        qr.connect(server.context.endpoint.url) as client,
    ):
        yield client


async def test_declared_topics_route_and_follow_the_file(tmp_path):
    async with client_of(tmp_path, EVENTS) as client:
        topic = client.topic("events")
        await topic.send(qr.Message("a", properties={"source_file": "a.csv"}))
        routes = await topic.test(qr.Message("b", properties={"kind": "paid"}))
        assert [route.outcome for route in routes] == ["matched", "matched", "no_match"]
        assert [m.properties["seen"] for m in await client.queue("mail").peek(9)] == [1]
        await client.create_rule("events", "mail", qr.Rule("added", False))
    edited = EVENTS.replace("1h", "2h").replace("2m", "3m").replace("imported", "renamed")
    async with client_of(tmp_path, edited.replace("'paid'", "'due'")) as client:
        assert (await client.get_topic("events")).ttl == 7200
        _, billing, mail = await client.list_subscriptions("events")
        assert billing.definition.lock_duration == 180
        assert billing.rules == (qr.Rule("$Default", "kind = 'due'"),)
        assert [rule.name for rule in mail.rules] == ["added", "renamed"]
        assert (await client.topic("events").subscription("audit").stats()).active == 1
    with pytest.raises(qr.QueueExists, match="mail: it exists and delivers to"):
        async with client_of(tmp_path, EVENTS.replace('queue = "mail"', "")):
            pass


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("[queues.t]\n[topics.t]", "topics.t: "),
        ("[topics.t.subscriptions.s]\nqueue = 'gone'", "no queue named 'gone'"),
    ],
)
async def test_a_declaration_that_cannot_be_met_stops_the_start(tmp_path, text, problem):
    with pytest.raises(qr.QueueError, match=problem):
        async with client_of(tmp_path, text):
            pass


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        ("filter = 'kind ='", "topics.t.subscriptions.s: "),
        ("rules.r.filter = 'kind ='", "topics.t.subscriptions.s: rule 'r'"),
        ("filter = true\nrules.r.filter = true", "not both"),
        ("rules = []", "rules is empty"),
        ("fitler = 'a = 1'", "did you mean 'filter'"),
        ("queue = 'q'\nsessions = true", "belong on that queue"),
        ("[topics.t.subscriptions.S]", "ignore case"),
    ],
)
def test_a_bad_subscription_is_refused_when_the_file_is_read(tmp_path, lines, problem):
    with pytest.raises(qr.InvalidArgument, match=problem):
        settings_from(tmp_path, f"[topics.t.subscriptions.s]\n{lines}")
