"""The HTTP API's routes for topics, subscriptions and rules.

A subscription's messages need no routes here, because `split_path` leads to its queue's.
"""

from dataclasses import replace
from typing import Self

import msgspec
from msgspec import Struct

from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.messages import Message
from queue_runtime._model.routes import Route
from queue_runtime._model.rule_changes import no_such_rule
from queue_runtime._model.rule_documents import RuleDocument, RuleFields, chosen_rules
from queue_runtime._model.topics import RuleChange, Subscription, TopicDefinition
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.frontends.common.documents import QueueSettings
from queue_runtime_broker.frontends.common.topic_documents import (
    SubscriptionSettings,
    TopicSettings,
)
from queue_runtime_broker.frontends.native import history_routes, routes, shapes  # noqa: F401 (they add the queue's routes)
from queue_runtime_broker.frontends.native.routing import (
    QUEUE_PATH,
    ROUTES,
    RULE_PATH,
    SUBSCRIPTION_PATH,
    TOPIC_PATH,
    HttpCall,
    route,
)


class Topics(Struct):
    topics: list[TopicDefinition]


class NewSubscription(SubscriptionSettings, frozen=True):
    """A queue's settings, and `filter` or `rules`. With neither it gets every message."""

    rules: list[RuleDocument] | None = None


class SubscriptionDocument(Struct):
    """`definition` is null if it delivers to a queue that is not its own."""

    name: str
    queue: str
    definition: QueueDefinition | None
    rules: list[RuleDocument]

    @classmethod
    def of(cls, found: Subscription) -> Self:
        rules = list(map(RuleDocument.of, found.rules))
        return cls(found.name, found.queue, found.definition, rules)


class Subscriptions(Struct):
    subscriptions: list[SubscriptionDocument]


class Rules(shapes.Arguments):
    rules: list[RuleDocument]


class NamedRule(RuleFields, frozen=True, kw_only=True):
    """Give one of `filter`, which is SQL, true or false, `correlation` and `policy`."""

    name: str | None = None


class Routes(Struct):
    routes: list[Route]


@route("GET", "/v1/topics")
async def list_topics(call: HttpCall, _: shapes.Nothing) -> Topics:
    """List the topics that the key has rights on."""
    return Topics(await call.broker.list_topics())


@route("PUT", TOPIC_PATH)
async def create_topic(call: HttpCall, settings: TopicSettings) -> TopicDefinition:
    """Create a topic. It is no error if an equal one exists."""
    definition = settings.definition(call.topic)
    await call.broker.create_topic(definition)
    return definition


@route("GET", TOPIC_PATH)
async def get_topic(call: HttpCall, _: shapes.Nothing) -> TopicDefinition:
    """Show a topic's settings."""
    return await call.broker.get_topic(call.topic)


@route("PATCH", TOPIC_PATH, "change_topic")
async def update_topic(call: HttpCall, settings: TopicSettings) -> TopicDefinition:
    """Change the given settings and keep the others."""
    return await call.broker.change_topic(call.topic, settings.given(call.topic))


@route("DELETE", TOPIC_PATH, "delete_queue")
async def delete_topic(call: HttpCall, _: shapes.Nothing) -> None:
    """Delete a topic with its subscriptions, and all their messages."""
    await call.broker.delete_queue(call.queue)


@route("POST", f"{TOPIC_PATH}/test", "try_routes", raw_body=True)
async def test_topic(call: HttpCall, fields: shapes.MessageFields) -> Routes:
    """Say where the message would go, and why. Nothing is sent."""
    return Routes(await call.broker.try_routes(call.topic, _sample(call, fields)))


@route("GET", f"{TOPIC_PATH}/subscriptions")
async def list_subscriptions(call: HttpCall, _: shapes.Nothing) -> Subscriptions:
    """List a topic's subscriptions, with their rules."""
    found = await call.broker.list_subscriptions(call.topic, None)
    return Subscriptions(list(map(SubscriptionDocument.of, found)))


@route("PUT", SUBSCRIPTION_PATH)
async def create_subscription(call: HttpCall, wanted: NewSubscription) -> SubscriptionDocument:
    """Create a subscription with its rules. It is no error if an equal one exists."""
    definition = wanted.queue_settings().applied_to(QueueDefinition(call.subscription))
    rules = None if wanted.rules is None else [each.rule() for each in wanted.rules]
    await call.broker.create_subscription(
        call.topic, definition, chosen_rules(wanted.filter, rules)
    )
    return SubscriptionDocument.of(await _subscription(call))


@route("GET", SUBSCRIPTION_PATH, "list_subscriptions")
async def get_subscription(call: HttpCall, _: shapes.Nothing) -> SubscriptionDocument:
    """Show a subscription's settings and rules."""
    return SubscriptionDocument.of(await _subscription(call))


@route("PATCH", SUBSCRIPTION_PATH, "change_queue")
async def update_subscription(call: HttpCall, settings: QueueSettings) -> SubscriptionDocument:
    """Change the given settings, and keep the others and the rules."""
    found, changes = await _subscription(call), msgspec.to_builtins(settings)
    if changes.pop("name", found.name) != found.name:
        raise InvalidArgument(f"name must be {found.name!r} or left out")
    if found.definition is None:
        raise InvalidArgument(f"it has no settings: it delivers to queue {found.queue!r}")
    changed = await call.broker.change_queue(found.queue, changes)
    return SubscriptionDocument.of(replace(found, definition=replace(changed, name=found.name)))


@route("DELETE", SUBSCRIPTION_PATH)
async def delete_subscription(call: HttpCall, _: shapes.Nothing) -> None:
    """Delete a subscription with its rules and messages."""
    await call.broker.delete_subscription(call.topic, call.subscription)


@route("GET", f"{SUBSCRIPTION_PATH}/rules", "list_subscriptions")
async def list_rules(call: HttpCall, _: shapes.Nothing) -> Rules:
    """List a subscription's rules."""
    return Rules(list(map(RuleDocument.of, (await _subscription(call)).rules)))


@route("PUT", f"{SUBSCRIPTION_PATH}/rules", "change_rules")
async def set_rules(call: HttpCall, wanted: Rules) -> Rules:
    """Replace all of a subscription's rules at once. With none, it gets no messages."""
    rules = [each.rule() for each in wanted.rules]
    await call.broker.change_rules(call.topic, call.subscription, rules, "replace")
    return Rules(list(map(RuleDocument.of, rules)))


@route("PUT", RULE_PATH, "change_rules")
async def create_rule(call: HttpCall, wanted: NamedRule) -> RuleDocument:
    """Add a rule. It is no error if an equal one exists."""
    return await _change_rule(call, wanted, "create")


@route("PATCH", RULE_PATH, "change_rules")
async def update_rule(call: HttpCall, wanted: NamedRule) -> RuleDocument:
    """Replace a rule's filter and action."""
    return await _change_rule(call, wanted, "update")


@route("GET", RULE_PATH, "list_subscriptions")
async def get_rule(call: HttpCall, _: shapes.Nothing) -> RuleDocument:
    """Show a rule."""
    for rule in (await _subscription(call)).rules:
        if rule.name.lower() == call.rule.lower():
            return RuleDocument.of(rule)
    raise no_such_rule(call.rule)


@route("DELETE", RULE_PATH)
async def delete_rule(call: HttpCall, _: shapes.Nothing) -> None:
    """Delete a rule. A subscription with no rules gets no messages."""
    await call.broker.delete_rule(call.topic, call.subscription, call.rule)


def _sample(call: HttpCall, fields: shapes.MessageFields) -> Message:
    fields.content_type = fields.content_type or call.content_type
    return fields.with_body(call.body)


async def _subscription(call: HttpCall) -> Subscription:
    return (await call.broker.list_subscriptions(call.topic, call.subscription))[0]


async def _change_rule(call: HttpCall, wanted: NamedRule, change: RuleChange) -> RuleDocument:
    if wanted.name not in (None, call.rule):
        raise InvalidArgument(f"name must be {call.rule!r} or left out")
    rule = wanted.named(call.rule)
    await call.broker.change_rules(call.topic, call.subscription, [rule], change)
    return RuleDocument.of(rule)


# These are the queue's routes, called with `topic:NAME`.
for _action, _summary in {
    "send": "Publish the request's body as one message.",
    "send-batch": "Publish all of the messages, or none.",
    "cancel-scheduled": "Remove scheduled messages before they are due.",
    "peek": "Return the scheduled messages, which wait in the topic.",
    "stats": "Count the scheduled messages. Each subscription counts its own copies.",
    "history": "Tell when a message was published, where it went, and why.",
}.items():
    _path = f"{TOPIC_PATH}/{_action}"
    ROUTES[_path] = {
        method: replace(each, path=_path, name=f"topic_{each.name}", summary=_summary)
        for method, each in ROUTES[f"{QUEUE_PATH}/{_action}"].items()
    }
