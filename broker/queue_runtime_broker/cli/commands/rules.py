"""`qrt subscription rules`: which messages a subscription gets."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from queue_runtime import (
    Client,
    CorrelationFilter,
    Rule,
)
from queue_runtime._model.topics import CORRELATION_FIELDS
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.cli.support import output
from queue_runtime_broker.cli.support.connection import with_client
from queue_runtime_broker.cli.support.options import (
    Json,
    SubscriptionName,
    TopicName,
    Url,
    parsed_pairs,
    text,
)

app = typer.Typer(no_args_is_help=True, help="List, add, update and remove rules.")

RuleName = Annotated[str, typer.Argument(metavar="RULE", help="The rule's name.")]
Sql = Annotated[str | None, text("--filter", "SQL", "Such as \"kind = 'paid' AND total > 100\".")]
Fields = Annotated[
    list[str] | None,
    text("--match", "FIELD=TEXT", "A field to match, such as subject; may be repeated."),
]
Properties = Annotated[
    list[str] | None, text("--property", "NAME=TEXT", "A text property to match; may be repeated.")
]
Action = Annotated[str | None, text("--action", "SQL", "Such as \"SET priority = 'high'\".")]


def given_filter(
    sql: str | None, fields: list[str] | None, properties: list[str] | None
) -> str | CorrelationFilter | None:
    if not (fields or properties):
        return sql
    if sql is not None:
        raise InvalidArgument("give --filter, or --match and --property, but not both kinds")
    wanted = {name.replace("-", "_"): v for name, v in parsed_pairs("--match", fields).items()}
    if unknown := wanted.keys() - CORRELATION_FIELDS:
        raise InvalidArgument(
            f"--match takes {', '.join(CORRELATION_FIELDS)}; for {min(unknown)!r}, use --property"
        )
    return CorrelationFilter(**wanted, properties=parsed_pairs("--property", properties))


def document(rule: Rule) -> Any:
    import msgspec

    from queue_runtime._model.rule_documents import RuleDocument

    return msgspec.to_builtins(RuleDocument.of(rule))


def print_table(subscription: str, rules: Sequence[Rule]) -> None:
    from queue_runtime_broker.history.rule_text import action_text, filter_text
    from queue_runtime_broker.operations.rules import stored_rule

    if not rules:
        return output.note(f"{subscription} has no rules, so it gets no messages.")
    rows = ([r.name, filter_text(r), action_text(r)] for r in map(stored_rule, rules))
    output.table(["rule", "filter", "action"], rows)


@app.command("list")
def list_rules(
    topic: TopicName, subscription: SubscriptionName, url: Url = None, as_json: Json = False
) -> None:
    """List a subscription's rules. It gets the messages that any of them matches."""
    rules = with_client(url, lambda client: client.list_rules(topic, subscription))
    if not as_json:
        return print_table(subscription, rules)
    for rule in rules:
        output.json_line(document(rule))


@app.command()
def add(
    topic: TopicName,
    subscription: SubscriptionName,
    name: RuleName,
    sql: Sql = None,
    fields: Fields = None,
    properties: Properties = None,
    action: Action = None,
    url: Url = None,
    as_json: Json = False,
    replace_all: Annotated[
        bool, typer.Option("--replace-all", help="Remove the other rules in the same step.")
    ] = False,
) -> None:
    """Add a rule. It is no error if an equal one exists."""
    rule = _given_rule(name, given_filter(sql, fields, properties), action)

    async def work(client: Client) -> list[Rule]:
        if replace_all:
            await client.set_rules(topic, subscription, [rule])
        else:
            await client.create_rule(topic, subscription, rule)
        return await client.list_rules(topic, subscription)

    rules = with_client(url, work)
    output.outcome(as_json, document(rule), f"Rule {name} is ready.")
    if catch_all := next((each for each in rules if each.filter is True), None):
        output.note(
            f"{subscription} still gets every message, by its rule {catch_all.name}. "
            "Remove that rule, or repeat this with --replace-all."
        )


@app.command()
def update(
    topic: TopicName,
    subscription: SubscriptionName,
    name: RuleName,
    sql: Sql = None,
    fields: Fields = None,
    properties: Properties = None,
    action: Action = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Replace a rule's filter and action."""
    rule = _given_rule(name, given_filter(sql, fields, properties), action)
    with_client(url, lambda client: client.update_rule(topic, subscription, rule))
    output.outcome(as_json, document(rule), f"Updated {name}.")


def _given_rule(name: str, given: str | CorrelationFilter | None, action: str | None) -> Rule:
    if given is None:
        raise InvalidArgument("give --filter, --match or --property; --filter 1=1 matches all")
    return Rule(name, given, action=action)


@app.command()
def remove(
    topic: TopicName,
    subscription: SubscriptionName,
    name: RuleName,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Remove a rule. Messages that it has matched stay."""

    async def work(client: Client) -> list[Rule]:
        await client.delete_rule(topic, subscription, name)
        return await client.list_rules(topic, subscription)

    left = with_client(url, work)
    output.outcome(as_json, {"removed": name}, f"Removed {name}.")
    if not left:
        print_table(subscription, left)
