"""Creates the topics and subscriptions in `[sns.topics]`, or updates them to match it."""

from collections.abc import Mapping

import msgspec

from queue_runtime.errors import InvalidArgument, QueueNotFound
from queue_runtime_broker.engine.names import has_suffix
from queue_runtime_broker.frontends.aws.declarations import (
    CONFIG_KEY,
    attribute_name,
    errors_naming,
)
from queue_runtime_broker.frontends.sns import shapes, subscriptions, tags, topic_attributes, topics
from queue_runtime_broker.frontends.sns.config import DeclaredSubscription, DeclaredTopic
from queue_runtime_broker.frontends.sns.request import SnsRequest
from queue_runtime_broker.frontends.sqs.service import Service, SqsRequest


async def declare_topics(service: Service, declared: Mapping[str, DeclaredTopic]) -> None:
    request = SnsRequest(service, CONFIG_KEY, None)
    # In name order, since `orders` can be created before `orders.fifo` but not after it.
    for name, topic in sorted(declared.items()):
        with errors_naming(f"topic {name!r} in [sns.topics]"):
            await _declare_topic(request, name, topic)
        for queue, subscription in topic.subscriptions.items():
            with errors_naming(f"subscription {queue!r} of topic {name!r} in [sns.topics]"):
                await _subscribe(request, name, queue, subscription)


async def _declare_topic(request: SnsRequest, name: str, topic: DeclaredTopic) -> None:
    arn, fifo = request.arn_of(name), has_suffix(name)
    given = _attributes(topic, "tags", "subscriptions")
    for attribute, value in given.items():
        if not fifo and attribute in topic_attributes.FIFO_ONLY:
            raise InvalidArgument(f"{attribute} needs a FIFO topic, whose name ends in .fifo")
        topic_attributes.checked(attribute, value, fifo)
    kind = {"FifoTopic": "true"} if fifo else {}
    await topics.create_topic(request, shapes.CreateTopic(name=name, attributes=kind))
    for attribute, value in given.items():
        change = shapes.SetTopicAttributes(
            topic_arn=arn, attribute_name=attribute, attribute_value=value
        )
        await topics.set_topic_attributes(request, change)
    if pairs := [shapes.Tag(key=key, value=value) for key, value in topic.tags.items()]:
        await tags.tag_resource(request, shapes.TagResource(resource_arn=arn, tags=pairs))


async def _subscribe(
    request: SnsRequest, topic: str, queue: str, subscription: DeclaredSubscription
) -> None:
    given = _attributes(subscription, "dead_letter_queue")
    if subscription.dead_letter_queue is not None:
        arn = await _queue_arn(request.service, subscription.dead_letter_queue)
        given["RedrivePolicy"] = _text({"deadLetterTargetArn": arn})
    wanted = shapes.Subscribe(
        topic_arn=request.arn_of(topic),
        protocol="sqs",
        endpoint=await _queue_arn(request.service, queue),
        attributes=given,
    )
    await subscriptions.subscribe(request, wanted, overwrite=True)


async def _queue_arn(service: Service, name: str) -> str:
    """SNS would accept a mistyped name, and then drop every message for it."""
    request = SqsRequest(service, CONFIG_KEY, None)
    try:
        return request.arn_prefix + (await request.queue_named(name, None)).sqs_name
    except QueueNotFound:
        raise QueueNotFound(f"there is no queue named {name!r}; declare it too") from None


def _attributes(table: msgspec.Struct, *other_fields: str) -> dict[str, str]:
    return {
        attribute_name(field): _text(value)
        for field, value in msgspec.structs.asdict(table).items()
        if value is not None and field not in other_fields
    }


def _text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
