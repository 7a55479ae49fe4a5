"""The line of an export file that defines a topic with its subscriptions and rules."""

from typing import Any

import msgspec
from msgspec import Struct

from queue_runtime._model.definitions import (
    TOPIC_PREFIX,
    QueueDefinition,
    checked_queue_name,
    settings_of,
)
from queue_runtime._model.queue_details import NO_DETAILS, QueueDetails
from queue_runtime._model.rule_documents import RuleDocument, chosen_rules
from queue_runtime._model.topics import (
    TOPIC_SETTINGS,
    Subscription,
    TopicDefinition,
    checked_subscription_name,
    subscription_path,
    topic_settings,
)
from queue_runtime.errors import InvalidArgument
from queue_runtime.migration.topics import TopicLayout


class _Subscription(Struct, forbid_unknown_fields=True, omit_defaults=True):
    name: str
    settings: dict[str, Any] = {}
    queue: str | None = None
    """Given only if it delivers to a queue that is not its own."""
    rules: list[RuleDocument] | None = None
    details: QueueDetails = NO_DETAILS


class _Topic(Struct, tag_field="type", tag="topic", forbid_unknown_fields=True, omit_defaults=True):
    name: str
    settings: dict[str, Any] = {}
    subscriptions: list[_Subscription] = []
    details: QueueDetails = NO_DETAILS


def encoded(layout: TopicLayout) -> bytes:
    subscriptions = []
    for each in layout.subscriptions:
        given = _Subscription(each.name, rules=list(map(RuleDocument.of, each.rules)))
        if each.definition is None:
            given.queue = each.queue
        else:
            given.settings = settings_of(each.definition)
            del given.settings["name"]
            given.details = layout.details.get(
                subscription_path(layout.name, each.name), NO_DETAILS
            )
        subscriptions.append(given)
    line = _Topic(layout.name, topic_settings(layout.definition), subscriptions, layout.own_details)
    return msgspec.json.encode(line) + b"\n"


def layout_from(line: dict[str, Any]) -> TopicLayout:
    topic = msgspec.convert(line, _Topic)
    _refuse_unknown("a topic", topic.settings.keys() - TOPIC_SETTINGS)
    definition = TopicDefinition(topic.name, **topic.settings)
    found: dict[str, Subscription] = {}
    for given in topic.subscriptions:
        try:
            if given.name.lower() in found:
                raise InvalidArgument("it is defined twice")
            found[given.name.lower()] = _subscription_from(topic.name, given)
        except InvalidArgument as error:
            raise InvalidArgument(f"subscription {given.name[:100]!r}: {error}") from None
    details = {TOPIC_PREFIX + topic.name: topic.details}
    for given in topic.subscriptions:
        if given.queue is None:
            details[subscription_path(topic.name, given.name)] = given.details
    return TopicLayout(definition, list(found.values()), details)


def _subscription_from(topic: str, given: _Subscription) -> Subscription:
    listed = None if given.rules is None else [each.rule() for each in given.rules]
    rules = tuple(chosen_rules(msgspec.UNSET, listed))
    if given.queue is not None:
        name, queue = checked_subscription_name(given.name), checked_queue_name(given.queue)
        return Subscription(name, queue, None, rules)
    known = set(QueueDefinition.__slots__) - {"name"}
    _refuse_unknown("a subscription", given.settings.keys() - known)
    definition = QueueDefinition(given.name, **given.settings)
    return Subscription(given.name, subscription_path(topic, given.name), definition, rules)


def _refuse_unknown(what: str, unknown: set[str]) -> None:
    if unknown:
        raise InvalidArgument(f"{what} has no setting {min(unknown)[:100]!r}")
