"""Finding, making and removing SNS topics. A topic's settings live in one tag, as a queue's do."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from queue_runtime._model.definitions import differences_from
from queue_runtime._model.limits import DEFAULT_QUEUE_MESSAGES
from queue_runtime._model.topics import TopicDefinition
from queue_runtime._protocols.sqs import limits
from queue_runtime._protocols.sqs.names import FIFO_SUFFIX, QUEUE_NAME, fifo_name
from queue_runtime._providers.sqs import capabilities, layout
from queue_runtime._providers.sqs.api import Api
from queue_runtime._providers.sqs.caching import Cache, TagCalls, describe_all
from queue_runtime._providers.sqs.failures import AccessDenied
from queue_runtime.errors import (
    InvalidArgument,
    QueueExists,
    QueueNotFound,
    Throttled,
    Unauthorized,
    Unsupported,
)

MAX_NAME_LENGTH = 256
DEFAULT_WIRE_BYTES = 256 * 1024
_TAG_CALLS_A_SECOND = 10
_TAGGED = ("ttl", "duplicate_window", "max_message_bytes")

log = logging.getLogger("queue_runtime.sqs")


@dataclass(frozen=True, slots=True)
class Topic:
    """A topic as found on SNS."""

    definition: TopicDefinition
    arn: str
    attributes: Mapping[str, str]
    """Empty if the credentials may not read them, so that `definition` is a guess."""
    tags: Mapping[str, str]

    @property
    def sns_name(self) -> str:
        return name_in(self.arn)

    @property
    def fifo(self) -> bool:
        return self.arn.endswith(FIFO_SUFFIX)

    @property
    def own_name(self) -> str:
        """Without `.fifo`, if this library added that."""
        added = layout.TAG in self.tags and layout.WHOLE_NAME_TAG.keys().isdisjoint(self.tags)
        return self.sns_name.removesuffix(FIFO_SUFFIX) if added else self.sns_name

    @property
    def wire_bytes(self) -> int:
        return _wire_bytes(self.attributes)


def name_in(arn: str) -> str:
    return arn.rpartition(":")[2]


class TopicCatalog:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._tag_calls = TagCalls(api, _TAG_CALLS_A_SECOND)
        self._cache = Cache(self._look_up)
        api.on_missing.append(self._forget)

    async def find(self, name: str) -> Topic:
        """The topic as it was about a minute ago at most."""
        return await self._cache.find(name)

    async def get(self, name: str) -> Topic:
        """The topic as it is now."""
        topic = await self._cache.load(name)
        if not topic.attributes:
            raise Unauthorized(f"reading the definition of {name!r} needs sns:GetTopicAttributes")
        return topic

    async def get_to_change(self, name: str) -> Topic:
        """Reach `events.fifo` as `events` only if it was created as that."""
        topic = await self.get(name)
        if name not in (topic.sns_name, topic.own_name):
            raise QueueNotFound(
                f"there is no topic {name!r}; if you mean {topic.sns_name!r}, give its whole name"
            )
        return topic

    async def definitions(self) -> list[TopicDefinition]:
        await self._api.require_own_account("list the topics")
        arns = [each["TopicArn"] for each in await self._api.pages("sns:list_topics", "Topics")]
        names = set(map(name_in, arns))

        async def describe(arn: str) -> TopicDefinition | None:
            try:
                topic = await self._describe(name_in(arn), arn, patient=True)
            except (QueueNotFound, Unsupported) as error:
                log.warning("left %s out of the list: %s", name_in(arn), error)
                return None
            if not topic.attributes:
                return None
            name = topic.sns_name if topic.own_name in names else topic.own_name
            return replace(topic.definition, name=name)

        return [each for each in await describe_all(describe, arns) if each]

    async def create(
        self,
        definition: TopicDefinition,
        attributes: Mapping[str, str] = {},
        tags: Mapping[str, str] = {},
        *,
        plain: bool = False,
    ) -> None:
        """A migration gives the rest. A `plain` topic is made as boto3 would, without our tag."""
        name = definition.name
        _require_possible(definition)
        try:
            existing = await self.get(name)
        except QueueNotFound:
            await self._api.require_own_account("create the topics")
            await self._make(definition, dict(attributes), dict(tags), plain)
            try:
                existing = await self.get(name)
            except QueueNotFound as error:
                raise Throttled(f"SNS does not show the new topic yet: {error}") from error
        differences = differences_from(definition, existing.definition)
        lacks_detection = definition.duplicate_window != existing.definition.duplicate_window
        if differences and (layout.TAG in existing.tags or lacks_detection):
            raise QueueExists(f"topic {name!r} exists with other settings: {differences}")
        if differences and not plain:
            log.warning("adopted %s as it is (%s); update_topic changes it", name, differences)

    async def update(self, topic: Topic, definition: TopicDefinition) -> None:
        _require_possible(definition)
        by_group = topic.attributes.get("FifoThroughputScope") == "MessageGroup"
        if definition.duplicate_window is not None and (by_group or not topic.fifo):
            raise Unsupported(
                f"SNS cannot add duplicate detection to topic {definition.name!r}: "
                "create another topic with duplicate_window=300"
            )
        tags = _tags_for(definition, topic.own_name)
        try:
            if definition.max_message_bytes > topic.wire_bytes:
                await self._api.call(
                    "sns:set_topic_attributes",
                    TopicArn=topic.arn,
                    AttributeName="MaximumMessageSize",
                    AttributeValue=str(limits.MESSAGE_BYTES),
                )
            await self._tag_calls.call("sns:tag_resource", ResourceArn=topic.arn, Tags=_list(tags))
        finally:
            self._forget(topic.arn)

    async def delete(self, topic: Topic) -> None:
        await self._api.call("sns:delete_topic", TopicArn=topic.arn)
        self._forget(topic.arn)

    async def _make(
        self,
        definition: TopicDefinition,
        attributes: dict[str, str],
        tags: dict[str, str],
        plain: bool,
    ) -> None:
        name = definition.name
        if definition.duplicate_window or name.endswith(FIFO_SUFFIX) or "FifoTopic" in attributes:
            name, attributes["FifoTopic"] = fifo_name(name), "true"
        if plain and definition.max_message_bytes != DEFAULT_WIRE_BYTES:
            attributes["MaximumMessageSize"] = str(definition.max_message_bytes)
        elif definition.max_message_bytes > DEFAULT_WIRE_BYTES:
            attributes["MaximumMessageSize"] = str(limits.MESSAGE_BYTES)
        if not plain:
            tags |= _tags_for(definition, definition.name)
        try:
            await self._api.call(
                "sns:create_topic", Name=name, Attributes=attributes, Tags=_list(tags)
            )
        except InvalidArgument as error:
            # If another client got there first, the caller compares the two definitions.
            if "already exists" not in str(error):
                raise

    def _forget(self, arn: str) -> None:
        self._cache.forget(lambda _, topic: topic.arn == arn)

    async def _look_up(self, name: str, patient: bool) -> Topic:
        stem = name.removesuffix(FIFO_SUFFIX)
        if not QUEUE_NAME.fullmatch(stem) or len(name) > MAX_NAME_LENGTH:
            raise InvalidArgument(
                f"{name!r} is not an SNS topic name: "
                f"use up to {MAX_NAME_LENGTH} letters, digits, '_' and '-'"
            )
        partition, account = await self._api.identity()
        prefix = f"arn:{partition}:sns:{self._api.region}:{self._api.owner or account}:"
        # Credentials that are limited to `events.fifo` are refused when they ask for `events`.
        guess = None
        for sns_name in dict.fromkeys([name, fifo_name(name)]):
            try:
                topic = await self._describe(name, prefix + sns_name, patient)
            except QueueNotFound:
                continue
            if topic.attributes:
                return topic
            guess = guess or topic
        if guess is not None and guess.sns_name == name:
            return guess
        self._cache.forget(lambda cached, _: cached == name)
        raise QueueNotFound(f"SNS has no topic named {name!r} that these credentials can see")

    async def _describe(self, name: str, arn: str, patient: bool) -> Topic:
        attributes: dict[str, str] = {}
        tags: dict[str, str] = {}
        try:
            reply = await self._api.call("sns:get_topic_attributes", TopicArn=arn)
            attributes = reply["Attributes"]
            reply = await self._tag_calls.call(
                "sns:list_tags_for_resource", patient=patient, ResourceArn=arn
            )
            tags = {each["Key"]: each["Value"] for each in reply.get("Tags", ())}
        except AccessDenied:
            log.warning(
                "without sns:GetTopicAttributes and sns:ListTagsForResource, "
                "any ttl or duplicate_window of %s is not applied",
                name_in(arn),
            )
        try:
            settings = layout.read_tag(tags[layout.TAG], _TAGGED) if layout.TAG in tags else {}
            settings.setdefault("max_message_bytes", _wire_bytes(attributes))
            return Topic(TopicDefinition(name, **settings), arn, attributes, tags)
        except (ValueError, TypeError, OverflowError, InvalidArgument) as error:
            raise layout.unreadable_tag(f"topic {name!r}", error) from error


def _wire_bytes(attributes: Mapping[str, str]) -> int:
    """If the attributes cannot be read, SNS itself refuses what is too large."""
    default = DEFAULT_WIRE_BYTES if attributes else limits.MESSAGE_BYTES
    return int(attributes.get("MaximumMessageSize", default))


def _tags_for(definition: TopicDefinition, own_name: str) -> dict[str, str]:
    tags = {layout.TAG: layout.settings_tag(definition, _TAGGED)}
    return tags | (layout.WHOLE_NAME_TAG if own_name.endswith(FIFO_SUFFIX) else {})


def _list(tags: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def _require_possible(definition: TopicDefinition) -> None:
    if definition.max_bytes is not None or definition.max_messages != DEFAULT_QUEUE_MESSAGES:
        capabilities.DIRECT.require("queue_limits")
    if definition.duplicate_window not in (None, limits.DUPLICATE_WINDOW_SECONDS):
        raise Unsupported(
            "a topic's duplicate_window can only be 300 on SNS: use that, or the broker"
        )
    if definition.max_message_bytes > limits.MESSAGE_BYTES:
        raise Unsupported(
            f"max_message_bytes is at most {limits.MESSAGE_BYTES:,} on SNS: "
            "keep larger bodies elsewhere and send a reference, or use the broker"
        )
