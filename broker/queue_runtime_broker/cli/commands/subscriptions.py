"""`qrt subscription`: making, inspecting and removing a topic's subscriptions."""

from dataclasses import asdict
from typing import Any

import typer

from queue_runtime import (
    Client,
    QueueDefinition,
    QueueStats,
    Rule,
    Subscription,
)
from queue_runtime._model.topics import DEFAULT_RULE_NAME
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.cli.commands import rules
from queue_runtime_broker.cli.support import output
from queue_runtime_broker.cli.support.connection import with_client
from queue_runtime_broker.cli.support.options import (
    Json,
    SubscriptionName,
    TopicName,
    Url,
    Yes,
)
from queue_runtime_broker.cli.support.settings import (
    COUNTS,
    DeadLetterOnExpiry,
    DuplicateWindow,
    HaltSessions,
    LockDuration,
    MaxBytes,
    MaxDeliveryCount,
    MaxMessageBytes,
    MaxMessages,
    Sessions,
    Ttl,
    given_settings,
    live_messages,
    read_each,
    shown_settings,
)

app = typer.Typer(no_args_is_help=True, help="Look after a topic's subscriptions and rules.")

Counted = tuple[Subscription, QueueStats | None]


@app.command()
def create(
    context: typer.Context,
    topic: TopicName,
    subscription: SubscriptionName,
    sql: rules.Sql = None,
    fields: rules.Fields = None,
    properties: rules.Properties = None,
    action: rules.Action = None,
    sessions: Sessions = False,
    halt_sessions: HaltSessions = None,
    lock_duration: LockDuration = None,
    max_delivery_count: MaxDeliveryCount = None,
    dead_letter_on_expiry: DeadLetterOnExpiry = None,
    ttl: Ttl = None,
    duplicate_window: DuplicateWindow = None,
    max_message_bytes: MaxMessageBytes = None,
    max_messages: MaxMessages = None,
    max_bytes: MaxBytes = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Create a subscription. Without a filter it gets every message sent from now on."""
    definition = QueueDefinition(subscription, **given_settings(context))
    given = rules.given_filter(sql, fields, properties)
    rule = Rule(DEFAULT_RULE_NAME, True if given is None else given, action=action)

    async def work(client: Client) -> Subscription:
        await client.create_subscription(topic, definition, rules=[rule])
        return await client.get_subscription(topic, subscription)

    made = with_client(url, work)
    sentence = f"Subscription {subscription} is ready. Receive from it as {made.queue}."
    output.outcome(as_json, _document(made), sentence)


@app.command()
def update(
    context: typer.Context,
    topic: TopicName,
    subscription: SubscriptionName,
    halt_sessions: HaltSessions = None,
    lock_duration: LockDuration = None,
    max_delivery_count: MaxDeliveryCount = None,
    dead_letter_on_expiry: DeadLetterOnExpiry = None,
    ttl: Ttl = None,
    duplicate_window: DuplicateWindow = None,
    max_message_bytes: MaxMessageBytes = None,
    max_messages: MaxMessages = None,
    max_bytes: MaxBytes = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Change the settings given, and keep the others. `rules` changes the filters."""
    if not (changes := given_settings(context)):
        raise InvalidArgument(
            "name a setting to change; `qrt subscription update --help` lists them"
        )
    definition = with_client(
        url, lambda client: client.change_subscription(topic, subscription, **changes)
    )
    output.outcome(as_json, asdict(definition), f"Updated {subscription}.")


@app.command("list")
def list_subscriptions(topic: TopicName, url: Url = None, as_json: Json = False) -> None:
    """List a topic's subscriptions, with how many messages each holds."""
    found = with_client(url, lambda client: with_stats(client, topic))
    if not as_json:
        return print_table(topic, found)
    for subscription, stats in found:
        output.json_line(_document(subscription) | {"stats": stats and asdict(stats)})


async def with_stats(client: Client, topic: str) -> list[Counted]:
    found = await client.list_subscriptions(topic)
    stats = await read_each((s.queue for s in found), lambda name: client.queue(name).stats())
    return list(zip(found, stats, strict=True))


def print_table(topic: str, found: list[Counted]) -> None:
    if not found:
        return output.note(
            f"{topic} has no subscriptions, so it drops what it is sent. "
            f"Make one with `qrt subscription create {topic} NAME`."
        )
    output.table(
        ["name", "queue", "rules", *COUNTS],
        (
            [each.name, each.queue, len(each.rules), *(getattr(stats, c, None) for c in COUNTS)]
            for each, stats in found
        ),
    )


@app.command()
def show(
    topic: TopicName, subscription: SubscriptionName, url: Url = None, as_json: Json = False
) -> None:
    """Show a subscription's settings, counts and rules."""
    found, stats = with_client(url, lambda client: _one_with_stats(client, topic, subscription))
    if as_json:
        return output.json_line(_document(found) | {"stats": stats and asdict(stats)})
    settings = shown_settings(found.definition) if found.definition else {}
    counts = {count: getattr(stats, count, None) for count in COUNTS}
    if stats and settings.get("halt_sessions"):
        counts["halted_sessions"] = stats.halted_sessions
    output.fields({"name": found.name, "queue": found.queue} | settings | counts)
    output.line()
    rules.print_table(found.name, found.rules)


async def _one_with_stats(client: Client, topic: str, name: str) -> Counted:
    found = await client.get_subscription(topic, name)
    (stats,) = await read_each([found.queue], lambda queue: client.queue(queue).stats())
    return found, stats


def _document(subscription: Subscription) -> dict[str, Any]:
    return {
        "name": subscription.name,
        "queue": subscription.queue,
        "definition": subscription.definition and asdict(subscription.definition),
        "rules": list(map(rules.document, subscription.rules)),
    }


@app.command()
def delete(
    topic: TopicName,
    subscription: SubscriptionName,
    yes: Yes = False,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Delete a subscription with its rules, messages and dead letters."""
    if not yes:
        found, stats = with_client(url, lambda client: _one_with_stats(client, topic, subscription))
        lost = f", with {held([stats])}," if stats and found.definition else ""
        output.confirm(f"Delete {subscription} of {topic}{lost} for good?", yes)
    with_client(url, lambda client: client.delete_subscription(topic, subscription))
    output.outcome(as_json, {"deleted": subscription}, f"Deleted {subscription} of {topic}.")


def held(queues: list[QueueStats]) -> str:
    live = output.counted(sum(map(live_messages, queues)), "message")
    dead = output.counted(sum(stats.dead_lettered for stats in queues), "dead letter")
    return f"{live} and {dead}"
