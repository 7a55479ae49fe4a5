"""Reading what an SNS topic has beyond its definition, and creating one with it."""

import json

from msgspec.structs import replace

from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.queue_details import QueueDetails, SnsTopic, Subscriber
from queue_runtime._model.topics import TopicDefinition
from queue_runtime._protocols.sqs import queue_attributes
from queue_runtime._providers.sqs import layout
from queue_runtime._providers.sqs.queue_details import LEAST_MESSAGE_BYTES, without_own
from queue_runtime._providers.sqs.subscriptions import Found, Subscriptions, is_local_queue
from queue_runtime._providers.sqs.topic_catalog import Topic, TopicCatalog, name_in

_MANAGED_KEY = "alias/aws/sns"


async def read(topic: Topic, subscriptions: Subscriptions) -> QueueDetails:
    subscribers = [_subscriber(each) for each in await subscriptions.all(topic) if not each.queue]
    subscribers += [
        Subscriber(name_in(each["SubscriptionArn"]), each["Protocol"], _shown(each))
        for each in await subscriptions.listed(topic)
        if not is_local_queue(topic, each)
    ]
    sns = SnsTopic(
        plain=layout.TAG not in topic.tags,
        fifo=topic.fifo,
        attributes=queue_attributes.of_topic(topic.attributes),
        subscribers=tuple(subscribers),
    )
    return QueueDetails(tags=without_own(topic.tags), sns=sns)


def _shown(listed: dict[str, str]) -> str:
    """A URL may hold a secret, and an address or a phone number is personal."""
    return listed["Endpoint"] if listed["Endpoint"].startswith("arn:") else ""


def _subscriber(found: Found) -> Subscriber:
    target = json.loads(found.attributes.get("RedrivePolicy") or "{}").get("deadLetterTargetArn")
    return Subscriber(
        found.name,
        endpoint=found.attributes["Endpoint"],
        topic_arn=found.attributes["TopicArn"],
        wrapped=found.attributes.get("RawMessageDelivery", "").lower() != "true",
        dead_letter_queue=target and name_in(target),
    )


def held(definition: QueueDefinition, details: QueueDetails) -> QueueDetails:
    """A key names a resource of the source's account, so it is not copied."""
    sns = details.sns.portable()
    attributes = sns.attributes
    if attributes.kms_master_key_id != _MANAGED_KEY:
        attributes = replace(attributes, kms_master_key_id="")
    if definition.duplicate_window:
        attributes = replace(attributes, fifo_throughput_scope="Topic")
    needs_tag = definition.ttl or definition.duplicate_window
    plain = sns.plain and not needs_tag and definition.max_message_bytes >= LEAST_MESSAGE_BYTES
    sns = replace(sns, plain=plain, attributes=attributes)
    return QueueDetails(tags=without_own(details.tags), sns=sns)


async def create(catalog: TopicCatalog, definition: TopicDefinition, details: QueueDetails) -> None:
    sns = details.sns
    attributes = queue_attributes.as_text(sns.attributes.given())
    attributes |= {"FifoTopic": "true"} if sns.fifo else {}
    await catalog.create(definition, attributes, details.tags, plain=sns.plain)
