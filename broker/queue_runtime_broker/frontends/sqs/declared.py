"""Creates the queues that `[sqs.queues]` declares, or updates them to match it."""

import json

import msgspec

from queue_runtime_broker.engine.names import has_suffix
from queue_runtime_broker.frontends.aws.declarations import (
    CONFIG_KEY,
    attribute_name,
    errors_naming,
)
from queue_runtime_broker.frontends.sqs import queue_attributes as attributes
from queue_runtime_broker.frontends.sqs import queues, shapes, tags
from queue_runtime_broker.frontends.sqs.config import DeclaredQueue
from queue_runtime_broker.frontends.sqs.service import Service, SqsRequest


async def declare_queues(service: Service) -> None:
    request = SqsRequest(service, CONFIG_KEY, None)
    declared = service.section.queues
    # All exist before any is configured, so a dead-letter queue may come later in the file.
    # In name order, since `orders` can be created before `orders.fifo` but not after it.
    for name, queue in sorted(declared.items()):
        with errors_naming(f"queue {name!r} in [sqs.queues]"):
            fifo = has_suffix(name)
            attributes.checked(_attributes(request, queue), fifo)
            kind = {"FifoQueue": "true"} if fifo else None
            await queues.create_queue(request, shapes.CreateQueue(queue_name=name, attributes=kind))
    for name, queue in declared.items():
        with errors_naming(f"queue {name!r} in [sqs.queues]"):
            if given := _attributes(request, queue):
                change = shapes.SetQueueAttributes(queue_url=name, attributes=given)
                await queues.set_queue_attributes(request, change)
            if queue.tags:
                await tags.tag_queue(request, shapes.TagQueue(queue_url=name, tags=queue.tags))


def _attributes(request: SqsRequest, queue: DeclaredQueue) -> dict[str, str]:
    given = {}
    for field, value in msgspec.structs.asdict(queue).items():
        name = attribute_name(field)
        if value is not None and name in attributes.NAMES:
            given[name] = str(value)
    if queue.dead_letter_queue is not None:
        arn = request.arn_prefix + queue.dead_letter_queue
        policy = {"deadLetterTargetArn": arn, "maxReceiveCount": queue.max_receive_count}
        given["RedrivePolicy"] = json.dumps(policy)
    return given
