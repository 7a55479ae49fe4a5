"""Why a subscription did or did not get a message, in history and in a dry run."""

import pytest

import queue_runtime as qr
from queue_runtime._model.history import HistoryQuery
from queue_runtime_broker.core.decisions.topics import ChangeSubscription, SubscriptionView
from queue_runtime_broker.core.filters.rules import Rule, SqlFilter
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.subscriptions import Subscription
from queue_runtime_broker.history import wording
from queue_runtime_broker.history.dry_run import try_routes
from queue_runtime_broker.history.reading import read_history
from queue_runtime_broker.operations.decoding import send_command

TOPIC = "topic:events"


def everything(queue):
    return True


def paid(message_id="m"):
    return qr.Message("x", message_id=message_id, properties={"kind": "paid", "n": 0})


async def subscribe(broker, name, expression, **settings):
    rules = [Rule("r", filter=SqlFilter(expression))]
    await broker.engine.topics.subscribe(TOPIC, name, Settings(**settings), rules)


async def make_topic(broker):
    await broker.engine.topics.create(TOPIC, Settings())
    await subscribe(broker, "audit", "kind = 'paid'")
    await subscribe(broker, "billing", "kind = 'placed'")


async def publish(broker, *messages):
    await broker.engine.queue(TOPIC).run(send_command(messages, None, broker.engine.now()))


async def history(broker, message_id="m", queue=TOPIC, covers=everything):
    return (await read_history(broker.engine, queue, HistoryQuery(message_id), covers)).events


async def lines(broker, message_id="m", **options):
    return wording.route_lines((await history(broker, message_id, **options))[-1])


async def dry_run(broker, message, covers=everything):
    (new,) = send_command([message], None, broker.engine.now()).new_messages
    return await try_routes(broker.engine, TOPIC, new, covers)


AUDIT = "audit: matched r (kind = 'paid'), copy in events/subscriptions/audit "
BILLING = "billing: no rule matched; tried r (kind = 'placed')"


async def test_a_publish_shows_the_subscriptions_and_rules_of_its_own_time(broker_on_each_store):
    broker = broker_on_each_store
    await make_topic(broker)
    await subscribe(broker, "gone", "1=1")
    await broker.engine.topics.unsubscribe(TOPIC, "gone")
    await publish(broker, paid("before"), paid())
    await subscribe(broker, "late", "1=1")
    change = ChangeSubscription("billing", lambda v: SubscriptionView(v.subscription, ()))
    await broker.engine.queue(TOPIC).run(change)
    await publish(broker, paid("after"))

    assert await lines(broker) == [AUDIT + "#2", BILLING]
    assert (await lines(broker, "after"))[1] == "billing: it has no rules"


async def test_subscriptions_made_before_the_kept_history_are_shown(broker):
    await make_topic(broker)

    class Topic:
        name = TOPIC

        async def send(self, message):
            await publish(broker, message)

    await broker.prune(Topic())
    await publish(broker, paid())
    assert await lines(broker) == [AUDIT + "#1", BILLING]


async def test_a_rule_that_fails_shows_its_error_and_the_dead_letter(broker):
    await make_topic(broker)
    await subscribe(broker, "broken", "1 / n = 1")
    await publish(broker, paid())
    route = (await history(broker))[-1].details["routes"][-1]
    assert (route["outcome"], route["rules"], "zero" in route["error"]) == ("failed", ["r"], True)
    (dead,) = await broker.client.queue(route["queue"]).dead_letters.peek()
    assert dead.sequence_number == route["sequence_number"]


async def test_a_copy_leads_back_to_its_own_publish(broker):
    await make_topic(broker)
    await publish(broker, qr.Message("matches nothing"), paid(), paid())
    sends = await history(broker, queue="events/subscriptions/audit")
    assert [send.details["source"] for send in sends] == [
        {"topic": "events", "sequence_number": number, "rules": ["r"]} for number in (2, 3)
    ]


async def test_a_copy_is_not_confused_with_one_in_a_later_subscription_of_that_name(broker):
    await make_topic(broker)
    await publish(broker, paid())
    broker.advance()
    await broker.engine.topics.unsubscribe(TOPIC, "audit")
    await subscribe(broker, "audit", "1=1")
    assert (await lines(broker))[0] == AUDIT + "(since deleted)"
    await publish(broker, paid())
    (send,) = await history(broker, queue="events/subscriptions/audit")
    assert send.details["source"]["sequence_number"] == 2


@pytest.mark.parametrize("message_id", ["m", None])
async def test_queues_that_the_reader_may_not_know_of_are_only_counted(broker, message_id):
    await make_topic(broker)
    await broker.client.create_queue(qr.QueueDefinition("secret"))
    for name, queue in [("a", "secret"), ("b", "secret-and-missing")]:
        await broker.engine.topics.subscribe_queue(TOPIC, Subscription(name, queue), [Rule("r")])
    await publish(broker, paid())
    assert "secret" in repr(await history(broker, message_id))
    events = await history(broker, message_id, covers=lambda name: name.endswith("/audit"))
    assert "secret" not in repr(events)
    assert [route["subscription"] for route in events[-1].details["routes"]] == ["audit"]
    assert events[-1].details["routes_not_shown"] == (3 if message_id else 2)


async def test_a_topics_log_tells_of_subscriptions_and_rules(broker):
    await make_topic(broker)
    await broker.engine.topics.unsubscribe(TOPIC, "billing")
    told = [(e.type, wording.particulars(e)) for e in await history(broker, None)]
    assert told[-3:] == [
        ("subscription_set", "subscription billing, queue events/subscriptions/billing"),
        ("rule_set", "subscription billing, rule r, filter kind = 'placed'"),
        ("subscription_removed", "subscription billing"),
    ]


async def test_a_dry_run_says_where_a_message_would_go_and_writes_nothing(broker):
    await make_topic(broker)
    await subscribe(broker, "ordered", "1=1", sessions=True)
    streams = list((await broker.engine.stream_ids()).values())
    heads = await broker.engine.heads(streams)
    later = qr.Message("x", properties={"kind": "paid"}, delay=60)
    routes = await dry_run(broker, later)
    assert [route.outcome for route in routes] == ["matched", "no_match", "failed"]
    assert "no session" in routes[-1].error
    assert await broker.engine.heads(streams) == heads
    assert len(await dry_run(broker, later, lambda name: "audit" in name)) == 1
