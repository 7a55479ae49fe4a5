"""TagQueue, UntagQueue and ListQueueTags."""

from collections.abc import Iterable, Mapping

from queue_runtime._protocols.sqs import text
from queue_runtime_broker.core.commands import Describe
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.aws.queue_data import data_of, with_data
from queue_runtime_broker.frontends.aws.errors import invalid_parameter, missing_parameter
from queue_runtime_broker.frontends.aws.shapes import Reply
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.sqs import shapes
from queue_runtime_broker.frontends.sqs.service import SqsRequest

_MAX_TAGS = 50
_MAX_KEY_LENGTH = 128
_MAX_VALUE_LENGTH = 256


async def tag_queue(request: SqsRequest, params: shapes.TagQueue) -> None:
    queue = await request.queue_at(params.queue_url, Right.MANAGE)
    if not (tags := params.tags):
        raise missing_parameter("Tags")
    await request.update(queue, lambda settings: added(settings, queue.sqs_name, tags))


async def untag_queue(request: SqsRequest, params: shapes.UntagQueue) -> None:
    queue = await request.queue_at(params.queue_url, Right.MANAGE)
    keys = set(params.tag_keys or [""])
    _check_keys(keys)

    def remove(settings: Settings) -> Settings:
        kept = {key: value for key, value in data_of(settings).tags.items() if key not in keys}
        return with_data(settings, tags=kept)

    await request.update(queue, remove)


async def list_queue_tags(request: SqsRequest, params: shapes.OnQueue) -> Reply:
    queue = await request.queue_at(params.queue_url, None)
    tags = data_of((await queue.handle.run(Describe())).settings).tags
    return {"Tags": tags} if tags else {}


def added(settings: Settings, queue: str, tags: Mapping[str, str]) -> Settings:
    merged = {**data_of(settings).tags, **tags}
    if len(merged) > _MAX_TAGS:
        raise invalid_parameter(f"Too many tags added for queue {queue}.")
    _check_keys(tags)
    if any(len(value) > _MAX_VALUE_LENGTH for value in tags.values()):
        raise invalid_parameter(
            f"Tag values must be at most {_MAX_VALUE_LENGTH} characters in length."
        )
    if not all(text.is_legal(key + value) for key, value in tags.items()):
        raise invalid_parameter(f"Tags may only contain these characters: {text.ALLOWED}")
    return with_data(settings, tags=merged)


def _check_keys(keys: Iterable[str]) -> None:
    if not all(1 <= len(key) <= _MAX_KEY_LENGTH for key in keys):
        raise invalid_parameter(
            f"Tag keys must be between 1 and {_MAX_KEY_LENGTH} characters in length."
        )
