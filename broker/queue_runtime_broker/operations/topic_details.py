"""Converts between `QueueDetails` and what the SNS front end keeps on topics and subscriptions."""

import json
from collections.abc import Sequence

from msgspec.structs import replace

from queue_runtime._model.queue_details import OWN_TAG_PREFIX, QueueDetails, SnsTopic, Subscriber
from queue_runtime._protocols.sqs import queue_attributes
from queue_runtime._protocols.sqs.names import fifo_name
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.subscriptions import Subscription
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.aws import sns_data
from queue_runtime_broker.operations.queue_details import details_of, legal


def topic_details_of(
    name: str, settings: Settings, subscriptions: Sequence[Subscription]
) -> QueueDetails:
    data = sns_data.topic_data(settings)
    sns = SnsTopic(
        plain=sns_data.PROTOCOL in settings.protocol_data and OWN_TAG_PREFIX not in data.tags,
        fifo=names.has_suffix(name),
        attributes=queue_attributes.of_topic(data.attributes),
        subscribers=tuple(_subscriber(each) for each in subscriptions if not each.owns_queue),
    )
    return replace(details_of(settings), tags=data.tags, sns=sns)


def _subscriber(subscription: Subscription) -> Subscriber:
    plain = Subscriber(subscription.name, dead_letter_queue=subscription.fallback_queue)
    if not sns_data.is_from_sns(subscription):
        return plain
    data, wrapped = (
        sns_data.subscription_data(subscription),
        subscription.format == sns_data.WRAPPED,
    )
    return replace(plain, endpoint=data.endpoint, topic_arn=data.topic_arn, wrapped=wrapped)


def with_sns(settings: Settings, details: QueueDetails) -> Settings:
    attributes = queue_attributes.as_text(details.sns.portable().attributes.given())
    for name, value in (*attributes.items(), *details.tags.items()):
        legal(name, name + value)
    if not (details.sns.plain or attributes or details.tags):
        return settings
    return sns_data.with_topic_data(settings, attributes=attributes, tags=details.tags)


def subscription_for(
    given: Subscriber, queue: str, fallback: str | None, stream_id: int, base_url: str
) -> Subscription:
    """One from SNS gets the name that `Subscribe` would give, so that a repeat of that finds it."""
    subscription = Subscription(given.name, queue, fallback_queue=fallback)
    if not given.endpoint:
        return subscription
    prefix, _, sqs_name = legal("endpoint", given.endpoint).rpartition(":")
    attributes = {}
    if fallback is not None:
        target = fallback if not names.has_suffix(sqs_name) else fifo_name(fallback)
        attributes["RedrivePolicy"] = json.dumps({"deadLetterTargetArn": f"{prefix}:{target}"})
    data = sns_data.SubscriptionData(
        version=1,
        topic_arn=legal("topic_arn", given.topic_arn),
        endpoint=given.endpoint,
        base_url=legal("base_url", base_url),
        attributes=attributes,
    )
    name = sns_data.subscription_name(sqs_name, stream_id)
    form = sns_data.WRAPPED if given.wrapped else sns_data.RAW
    return sns_data.with_subscription_data(replace(subscription, name=name, format=form), data)
