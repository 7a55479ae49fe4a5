"""`qrt topic`: making, inspecting and removing topics."""

from dataclasses import asdict
from typing import Any

import typer

from queue_runtime import (
    Client,
    TopicDefinition,
)
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.cli.commands import subscriptions
from queue_runtime_broker.cli.support import output
from queue_runtime_broker.cli.support.connection import with_client
from queue_runtime_broker.cli.support.options import (
    Json,
    TopicName,
    Url,
    Yes,
)
from queue_runtime_broker.cli.support.settings import (
    DuplicateWindow,
    MaxBytes,
    MaxMessageBytes,
    MaxMessages,
    Ttl,
    given_settings,
    read_each,
    shown_settings,
)

app = typer.Typer(no_args_is_help=True, help="Create, change, inspect and delete topics.")


@app.command()
def create(
    context: typer.Context,
    topic: TopicName,
    ttl: Ttl = None,
    duplicate_window: DuplicateWindow = None,
    max_message_bytes: MaxMessageBytes = None,
    max_messages: MaxMessages = None,
    max_bytes: MaxBytes = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Create a topic. It is no error if an equal one exists."""
    definition = TopicDefinition(topic, **given_settings(context))
    with_client(url, lambda client: client.create_topic(definition))
    output.outcome(as_json, asdict(definition), f"Topic {topic} is ready.")


@app.command()
def update(
    context: typer.Context,
    topic: TopicName,
    ttl: Ttl = None,
    duplicate_window: DuplicateWindow = None,
    max_message_bytes: MaxMessageBytes = None,
    max_messages: MaxMessages = None,
    max_bytes: MaxBytes = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Change the settings given, and keep the others."""
    if not (changes := given_settings(context)):
        raise InvalidArgument("name a setting to change; `qrt topic update --help` lists them")
    definition = with_client(url, lambda client: client.change_topic(topic, **changes))
    output.outcome(as_json, asdict(definition), f"Updated {topic}.")


@app.command("list")
def list_topics(url: Url = None, as_json: Json = False) -> None:
    """List topics, with how many subscriptions and scheduled messages each has."""

    async def look(client: Client) -> list[dict[str, Any]]:
        topics = {topic.name: topic for topic in await client.list_topics()}
        found = await read_each(topics, lambda name: _document(client, topics[name]))
        return [document for document in found if document]

    documents = with_client(url, look)
    if as_json:
        for document in documents:
            output.json_line(document)
    elif documents:
        output.table(
            ["name", "subscriptions", "scheduled"],
            ([d["name"], len(d["subscriptions"]), d["stats"]["scheduled"]] for d in documents),
        )
    else:
        output.note("There are no topics. Make one with `qrt topic create TOPIC`.")


async def _document(client: Client, topic: TopicDefinition) -> dict[str, Any]:
    return {
        **asdict(topic),
        "stats": asdict(await client.topic(topic.name).stats()),
        "subscriptions": [each.name for each in await client.list_subscriptions(topic.name)],
    }


@app.command()
def show(topic: TopicName, url: Url = None, as_json: Json = False) -> None:
    """Show a topic's settings and its subscriptions."""

    async def look(client: Client) -> None:
        definition = await client.get_topic(topic)
        if as_json:
            return output.json_line(await _document(client, definition))
        stats = await client.topic(topic).stats()
        counts = {"scheduled": stats.scheduled, "overdue": stats.active}
        output.fields(shown_settings(definition) | counts)
        output.line()
        subscriptions.print_table(topic, await subscriptions.with_stats(client, topic))

    with_client(url, look)


@app.command()
def delete(topic: TopicName, yes: Yes = False, url: Url = None, as_json: Json = False) -> None:
    """Delete a topic with its subscriptions, and all their messages."""

    async def question(client: Client) -> str:
        found = await subscriptions.with_stats(client, topic)
        owned = [stats for each, stats in found if stats and each.definition]
        owned.append(await client.topic(topic).stats())
        return (
            f"Delete {topic}, with {output.counted(len(found), 'subscription')}, "
            f"{subscriptions.held(owned)}, for good?"
        )

    if not yes:
        output.confirm(with_client(url, question), yes)
    with_client(url, lambda client: client.delete_topic(topic))
    output.outcome(as_json, {"deleted": topic}, f"Deleted {topic}.")
