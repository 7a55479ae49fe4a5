"""TagResource, UntagResource and ListTagsForResource."""

from collections.abc import Sequence
from contextlib import suppress

from queue_runtime._protocols.sqs import text
from queue_runtime.errors import QueueNotFound
from queue_runtime_broker.core.commands import Describe
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.aws.sns_data import topic_data, with_topic_data
from queue_runtime_broker.frontends.aws.errors import AwsError
from queue_runtime_broker.frontends.aws.shapes import Reply
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.sns import errors, shapes
from queue_runtime_broker.frontends.sns.request import SnsRequest, Topic

_MAX_TAGS = 50
_MAX_KEY_LENGTH = 128
_MAX_VALUE_LENGTH = 256


async def tag_resource(request: SnsRequest, params: shapes.TagResource) -> Reply:
    topic = await _resource(request, params, Right.MANAGE)
    await request.update(topic, lambda settings: added(settings, params.tags))
    return {}


async def untag_resource(request: SnsRequest, params: shapes.UntagResource) -> Reply:
    def remove(settings: Settings) -> Settings:
        tags = topic_data(settings).tags
        return with_topic_data(
            settings, tags={k: tags[k] for k in tags if k not in params.tag_keys}
        )

    await request.update(await _resource(request, params, Right.MANAGE), remove)
    return {}


async def list_tags_for_resource(request: SnsRequest, params: shapes.OnResource) -> Reply:
    topic = await _resource(request, params, None)
    tags = topic_data((await topic.handle.run(Describe())).settings).tags
    return {"Tags": [{"Key": key, "Value": value} for key, value in tags.items()]}


async def _resource(request: SnsRequest, params: shapes.OnResource, right: Right | None) -> Topic:
    # Text that is no ARN names no resource either.
    if params.resource_arn.startswith("arn:"):
        with suppress(QueueNotFound):
            return await request.topic_at(params.resource_arn, right, "ResourceArn")
    raise AwsError("ResourceNotFound", "Resource does not exist", status=404)


def added(settings: Settings, tags: Sequence[shapes.Tag]) -> Settings:
    given = {tag.key: tag.value for tag in tags}
    if len(given) < len(tags):
        raise errors.invalid("Duplicated keys are not allowed.")
    for key, value in given.items():
        fits = 1 <= len(key) <= _MAX_KEY_LENGTH and len(value) <= _MAX_VALUE_LENGTH
        if not (fits and text.is_legal(key + value)):
            raise errors.invalid(
                f"Tags Reason: A key has 1 to {_MAX_KEY_LENGTH} valid characters, "
                f"and a value at most {_MAX_VALUE_LENGTH}"
            )
    if len(merged := topic_data(settings).tags | given) > _MAX_TAGS:
        message = "Could not complete request: tag quota of per resource exceeded"
        raise AwsError("TagLimitExceeded", message)
    return with_topic_data(settings, tags=merged)
