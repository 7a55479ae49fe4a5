"""One authenticated request, and how it finds the topic that an ARN names."""

from dataclasses import dataclass

from aiohttp import web

from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.catalog import Change
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.frontends.common.access import Key, Right
from queue_runtime_broker.frontends.sns import errors
from queue_runtime_broker.frontends.sqs.service import Service

_ARN_ELEMENTS = 6


@dataclass(slots=True)
class Topic:
    name: str
    """Without the prefix that the handle's name has."""
    arn: str
    handle: QueueHandle
    settings: Settings

    @property
    def fifo(self) -> bool:
        return names.has_suffix(self.name)


def arn_elements(arn: str, parameter: str) -> list[str]:
    elements = arn.split(":", _ARN_ELEMENTS - 1)
    if len(elements) < _ARN_ELEMENTS:
        reason = f"An ARN must have at least {_ARN_ELEMENTS} elements, not {len(elements)}"
        raise errors.invalid(f"{parameter} Reason: {reason}")
    return elements


class SnsRequest:
    """Topics declared in the configuration have no `http_request`."""

    def __init__(self, service: Service, key: Key, http_request: web.BaseRequest | None) -> None:
        self.service = service
        self.engine = service.context.engine
        self.key = key
        self.http_request = http_request
        self.actor = f"sns:{key.name}"

    def arn_of(self, name: str) -> str:
        return self.service.account.arn_prefix("sns", self.http_request) + name

    async def topic_at(self, arn: str, right: Right | None, parameter: str = "TopicArn") -> Topic:
        _, _, service, region, _, name = arn_elements(arn, parameter)
        if service != "sns" or region != self.service.account.region_of(self.http_request):
            raise errors.invalid(parameter)
        return await self.topic_named(name, right)

    async def topic_named(self, name: str, right: Right | None) -> Topic:
        # Rights come first, so that a key learns nothing of topics that it does not cover.
        stream = names.with_topic_prefix(name)
        self.key.require(right, stream)
        handle = self.engine.queue(stream, self.actor)
        return Topic(name, self.arn_of(name), handle, await handle.settings())

    async def topic_names(self) -> list[str]:
        """Those that the key covers, sorted."""
        streams = filter(names.is_topic, await self.engine.stream_ids())
        return sorted(map(names.without_topic_prefix, filter(self.key.covers, streams)))

    async def update(self, topic: Topic, change: Change) -> None:
        await self.engine.update_queue(topic.handle.name, change, self.actor)
