import base64
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

import queue_runtime as qr
from queue_runtime._model.clock import ManualClock
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.frontends.common.access import Key
from queue_runtime_broker.operations.decoding import send_command
from tests.support.server import ServerThread
from tests.support.sqs_frontend import sqs_client


def scrape(server, key=None):
    request = Request(f"{server.url}/metrics")
    if key is not None:
        credentials = base64.b64encode(f"{key.name}:{key.secret}".encode()).decode()
        request.add_header("Authorization", f"Basic {credentials}")
    with urlopen(request, timeout=60) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {
        (sample.name.removeprefix("queue_runtime_"), *sorted(sample.labels.values())): sample.value
        for family in families
        for sample in family.samples
    }


def test_queues_and_traffic_are_counted_for_every_protocol(tmp_path):
    clock = ManualClock()
    with (
        ServerThread(clock=clock, database=f"sqlite:///{tmp_path}/q.db") as server,
        qr.sync.connect(server.url) as client,
    ):
        client.create_queue(qr.QueueDefinition("jobs", max_messages=50, max_bytes=9999))
        jobs = client.queue("jobs")
        jobs.send_batch(["done", "dead", "waits"])
        sqs = sqs_client(server.url)
        sqs.send_message(QueueUrl=sqs.get_queue_url(QueueName="jobs")["QueueUrl"], MessageBody="x")
        done, dead = jobs.receive(2)
        jobs.complete(done)
        jobs.dead_letter(dead, "Bad")
        with pytest.raises(qr.LockLost):
            jobs.complete(done)
        scrape(server)
        clock.advance(90)
        seen = scrape(server)
        client.delete_queue("jobs")
        assert not [labels for labels in scrape(server) if "jobs" in labels]

    expected = {
        ("queue_up", "jobs"): 1,
        ("queue_messages", "active", "jobs"): 2,
        ("queue_messages", "dead_lettered", "jobs"): 1,
        ("queue_oldest_message_age_seconds", "jobs"): 90,
        ("queue_max_messages", "jobs"): 50,
        ("queue_sent_total", "jobs"): 4,
        ("queue_completed_total", "jobs"): 1,
        ("queue_dead_lettered_total", "jobs"): 1,
        ("server_messages_sent_total", "jobs", "native"): 3,
        ("server_messages_sent_total", "jobs", "sqs"): 1,
        ("server_messages_received_total", "jobs", "native"): 2,
        ("server_messages_settled_total", "complete", "jobs", "native"): 1,
        ("server_errors_total", "LockLost", "complete", "jobs", "native"): 1,
        ("server_operation_duration_seconds_count", "jobs", "native", "send"): 1,
        ("server_message_size_bytes_count", "jobs", "native"): 3,
        ("server_database_up",): 1,
    }
    assert {name: seen.get(name) for name in expected} == expected
    assert seen["server_connections",] >= 2


async def publish_to_events(engine):
    await engine.topics.create("topic:events", Settings())
    await engine.topics.subscribe("topic:events", "billing", Settings())
    messages = [qr.Message("now"), qr.Message("later", delay=60)]
    await engine.queue("topic:events", "native:k").run(send_command(messages, None, engine.now()))


def test_scheduled_messages_that_a_full_subscription_holds_up_are_overdue():
    clock = ManualClock()
    with ServerThread(clock=clock) as server, qr.sync.connect(server.url) as client:
        client.create_topic(qr.TopicDefinition("events"))
        client.create_subscription("events", qr.QueueDefinition("small", max_messages=1))
        events = client.topic("events")
        events.send_batch(["fills it", qr.Message("a", delay=60), qr.Message("b", delay=60)])
        server.loop.call_soon_threadsafe(clock.advance, 60)
        assert events.stats().scheduled == 0
        assert scrape(server)["topic_overdue_messages", "events"] == 2


def test_a_topic_is_counted_by_its_plain_name_and_a_subscription_as_a_queue():
    with ServerThread() as server:
        server.run(publish_to_events(server.context.engine))
        seen = scrape(server)
        with urlopen(f"{server.url}/metrics", timeout=60) as reply:
            text = reply.read().decode()
    expected = {
        ("topic_up", "events"): 1,
        ("topic_subscriptions", "events"): 1,
        ("topic_scheduled_messages", "events"): 1,
        ("topic_overdue_messages", "events"): 0,
        ("topic_sent_total", "events"): 2,
        ("queue_messages", "active", "events/subscriptions/billing"): 1,
        ("queue_up", "events"): None,
    }
    assert {name: seen.get(name) for name in expected} == expected
    assert 'server_messages_sent_total{protocol="native",topic="events"} 2' in text
    assert "topic:" not in text


def test_a_queue_that_only_another_process_uses_is_counted(tmp_path):
    database = f"sqlite:///{tmp_path}/q.db"
    with ServerThread(database=database) as server, qr.sync.connect(database) as embedded:
        embedded.create_queue(qr.QueueDefinition("jobs"))
        for count in (1, 2):
            embedded.queue("jobs").send("a")
            assert scrape(server)["queue_messages", "active", "jobs"] == count


def test_a_scrape_needs_a_key_and_sees_only_its_queues():
    admin, narrow = Key("admin", "a"), Key("narrow", "b", ["listen"], ["public"])
    with ServerThread(keys=[admin, narrow]) as server:
        with qr.sync.connect(server.url_for(admin)) as client:
            for name in ("public", "private"):
                client.create_queue(qr.QueueDefinition(name))
                client.queue(name).send("a")
        for key in (None, Key("admin", "wrong")):
            with pytest.raises(HTTPError, match="401"):
                scrape(server, key)
        labels = {label for sample in scrape(server, narrow) for label in sample}
    assert "public" in labels
    assert "private" not in labels
