"""Reading the settings that an SQS queue has beyond its definition, and creating one with them."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.queue_details import OWN_TAG_PREFIX, QueueDetails
from queue_runtime._protocols.sqs import limits, queue_attributes
from queue_runtime._providers.sqs import layout
from queue_runtime._providers.sqs.catalog import Catalog, Extras

_MANAGED_KEY = "alias/aws/sqs"
LEAST_MESSAGE_BYTES = 1024


async def read(catalog: Catalog, name: str) -> QueueDetails:
    queue = await catalog.get(name)
    attributes = dict(queue.attributes)
    if (
        queue.tag is not None
        and queue.fifo
        and attributes.get("ContentBasedDeduplication") != "true"
    ):
        # This library chooses the mode of its own queues from their definitions.
        attributes = {k: v for k, v in attributes.items() if k not in layout.HIGH_THROUGHPUT}
    if layout.SUBSCRIPTION_TAG in queue.tags:
        attributes.pop("Policy", None)
    sqs = queue_attributes.from_text(attributes)
    if queue.tag is not None:
        sqs = replace(sqs, message_retention_period=None)
    dead_letter_queue = None
    if layout.redrive_policy(attributes) and queue.dead_letter_url not in (None, queue.url):
        # One that this library made is a part of its queue.
        other = await catalog.get(layout.name_in(queue.require_dead_letters()))
        dead_letter_queue = None if other.tag == layout.DEAD_LETTERS_TAG else other.definition.name
    return QueueDetails(dead_letter_queue, tags=without_own(queue.tags), sqs=sqs)


def without_own(tags: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in tags.items() if not key.startswith(OWN_TAG_PREFIX)}


def is_plain(definition: QueueDefinition, details: QueueDetails) -> bool:
    """Whether an SQS program made the queue, and SQS's own attributes can still hold it all."""
    count = definition.max_delivery_count
    return (
        details.sqs.message_retention_period is not None
        and definition.ttl == details.sqs.message_retention_period
        and definition.duplicate_window is None
        and definition.max_message_bytes >= LEAST_MESSAGE_BYTES
        and (count is None) == (details.dead_letter_queue is None)
        and (count or 0) <= limits.MAX_RECEIVE_COUNT
    )


def held(definition: QueueDefinition, details: QueueDetails) -> QueueDetails:
    """Policies and keys name resources of the source's account, so they are not copied."""
    sqs = replace(details.sqs, policy="", redrive_allow_policy="")
    if sqs.kms_master_key_id not in ("", _MANAGED_KEY):
        sqs = replace(sqs, kms_master_key_id="", kms_data_key_reuse_period_seconds=300)
        sqs = replace(sqs, sqs_managed_sse_enabled=True)
    redrives = (definition.max_delivery_count or math.inf) <= limits.MAX_RECEIVE_COUNT
    kept = QueueDetails(
        details.dead_letter_queue if redrives else None,
        tags=without_own(details.tags),
        sqs=queue_attributes.from_text(queue_attributes.to_text(sqs, definition.sessions)),
    )
    if is_plain(definition, kept):
        return kept
    return replace(
        kept, sqs=replace(kept.sqs, message_retention_period=None, visibility_timeout=None)
    )


def attributes_for(definition: QueueDefinition, details: QueueDetails) -> dict[str, str]:
    """The attributes that `details` add to those of the definition, or replace."""
    attributes = queue_attributes.to_text(details.sqs, definition.sessions)
    if is_plain(definition, details):
        attributes["MaximumMessageSize"] = str(definition.max_message_bytes)
    return attributes


async def create(catalog: Catalog, definition: QueueDefinition, details: QueueDetails) -> None:
    details = held(definition, details)
    name = details.dead_letter_queue
    dead_letter_url = None if name is None else (await catalog.get(name)).url
    attributes, plain = attributes_for(definition, details), is_plain(definition, details)
    await catalog.create(definition, Extras(attributes, details.tags, dead_letter_url, plain))
