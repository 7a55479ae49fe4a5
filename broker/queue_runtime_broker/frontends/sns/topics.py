"""Actions that create, describe, change, list and delete topics."""

from contextlib import suppress

from queue_runtime._protocols.sqs.names import QUEUE_NAME
from queue_runtime.errors import QueueExists, QueueNotFound
from queue_runtime_broker.core.commands import Describe
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.aws.sns_data import topic_data
from queue_runtime_broker.frontends.aws.errors import AwsError
from queue_runtime_broker.frontends.aws.shapes import Reply
from queue_runtime_broker.frontends.common.access import Right, redacted
from queue_runtime_broker.frontends.sns import errors, pages, shapes, tags
from queue_runtime_broker.frontends.sns import topic_attributes as attributes
from queue_runtime_broker.frontends.sns.request import SnsRequest
from queue_runtime_broker.frontends.sns.subscriptions import subscriptions_of

_MAX_NAME_LENGTH = 256


async def create_topic(request: SnsRequest, params: shapes.CreateTopic) -> Reply:
    name, fifo = params.name, names.has_suffix(params.name)
    given = _checked(params)
    stream, arn = names.with_topic_prefix(name), request.arn_of(name)
    request.key.require(Right.MANAGE, stream)
    settings = tags.added(attributes.applied(attributes.new_settings(), given), params.tags)
    if (existing := await request.engine.find_queue(stream)) is None:
        try:
            await request.engine.topics.create(stream, settings, request.actor, share_name=True)
            return {"TopicArn": arn}
        except QueueExists as error:
            # Another request was first, or the name reaches a topic through another protocol.
            if (existing := await request.engine.find_queue(stream)) is None:
                reason = redacted(error, request.key.covers)
                raise errors.invalid(f"Topic Name Reason: {reason}") from None
    current = attributes.configured(existing.settings, arn, fifo)
    wanted = attributes.configured(settings, arn, fifo)
    if any(current.get(each) != wanted.get(each) for each in given):
        raise errors.invalid("Attributes Reason: Topic already exists with different attributes")
    if not topic_data(settings).tags.items() <= topic_data(existing.settings).tags.items():
        raise errors.invalid("Tags Reason: Topic already exists with different tags")
    return {"TopicArn": arn}


def _checked(params: shapes.CreateTopic) -> dict[str, str]:
    """Check the request, and return the attributes to store."""
    name, given = params.name, dict(params.attributes)
    if len(name) > _MAX_NAME_LENGTH or not QUEUE_NAME.fullmatch(names.without_suffix(name)):
        raise errors.invalid("Topic Name")
    try:
        fifo = attributes.boolean("FifoTopic", given.pop("FifoTopic", "false")) == "true"
        given = {each: attributes.checked(each, value, fifo) for each, value in given.items()}
    except AwsError as error:
        raise errors.among_attributes(error) from None
    if fifo != names.has_suffix(name):
        raise errors.invalid("Topic Name")
    if params.data_protection_policy:
        raise errors.invalid("DataProtectionPolicy Reason: This broker does not mask or audit data")
    return given


async def delete_topic(request: SnsRequest, params: shapes.OnTopic) -> None:
    with suppress(QueueNotFound):
        topic = await request.topic_at(params.topic_arn, Right.MANAGE)
        await request.engine.delete_queue(topic.handle.name, request.actor)


async def list_topics(request: SnsRequest, params: shapes.Page) -> Reply:
    after = pages.last_given(params.next_token)
    rest = [name for name in await request.topic_names() if name > after][: pages.SIZE + 1]
    return pages.page("Topics", {name: {"TopicArn": request.arn_of(name)} for name in rest})


async def get_topic_attributes(request: SnsRequest, params: shapes.OnTopic) -> Reply:
    topic = await request.topic_at(params.topic_arn, None)
    settings = (await topic.handle.run(Describe())).settings
    counts = {
        "SubscriptionsConfirmed": str(len(await subscriptions_of(topic))),
        "SubscriptionsPending": "0",
        "SubscriptionsDeleted": "0",
    }
    return {"Attributes": attributes.configured(settings, topic.arn, topic.fifo) | counts}


async def set_topic_attributes(request: SnsRequest, params: shapes.SetTopicAttributes) -> None:
    topic, name = await request.topic_at(params.topic_arn, Right.MANAGE), params.attribute_name
    given = {name: attributes.checked(name, params.attribute_value, topic.fifo)}

    def change(settings: Settings) -> Settings:
        return attributes.applied(settings, given)

    await request.update(topic, change)
