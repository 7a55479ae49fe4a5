"""What only SNS knows about a topic, a subscription and a message, kept in their protocol data."""

import functools
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from queue_runtime.errors import StorageError
from queue_runtime_broker.core.message_uuids import uuid_for
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.subscriptions import Subscription
from queue_runtime_broker.engine.aws import sqs_messages
from queue_runtime_broker.engine.aws.sqs_messages import MessageAttributes
from queue_runtime_broker.engine.content import Content

PROTOCOL = "sns"
WRAPPED, RAW = "sns", "sns-raw"
"""The values of `Subscription.format`."""

T = TypeVar("T")


class TopicData(Struct, frozen=True, kw_only=True, omit_defaults=True):
    version: Literal[1]
    attributes: dict[str, str] = {}
    """Those that were set."""
    tags: dict[str, str] = {}


class SubscriptionData(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The ARNs and the URL are as the subscriber knew them. A publisher may know of neither."""

    version: Literal[1]
    topic_arn: str
    endpoint: str
    base_url: str
    attributes: dict[str, str] = {}
    """Those that were set, except for `FilterPolicy` and `RawMessageDelivery`."""


class PublishData(Struct, array_like=True, omit_defaults=True, gc=False):
    """Stored by position: add fields at the end."""

    version: Literal[1]
    attributes: MessageAttributes = {}
    """As receivers get them, because properties keep no type labels and no number's spelling."""
    deduplication_id: str | None = None
    sqs_message: str | None = None
    """What `MessageStructure` gives SQS queues in place of the body."""
    trace_header: str | None = None
    spellings: dict[str, str] | None = None
    """As in `MessageData`."""

    def body_for_sqs(self, content: Content) -> bytes:
        return content.body if self.sqs_message is None else self.sqs_message.encode()


_NOTHING = TopicData(version=1)
_decode_publish = msgspec.msgpack.Decoder(PublishData).decode


def topic_data(settings: Settings) -> TopicData:
    stored = settings.protocol_data.get(PROTOCOL)
    return _NOTHING if stored is None else _topic_data(stored)


def with_topic_data(settings: Settings, **changes: object) -> Settings:
    stored = msgspec.json.encode(replace(topic_data(settings), **changes))
    return replace(settings, protocol_data=settings.protocol_data | {PROTOCOL: stored})


@functools.lru_cache(maxsize=256)
def _topic_data(stored: bytes) -> TopicData:
    return _decoded(stored, TopicData)


def subscription_name(sqs_name: str, topic_stream_id: int) -> str:
    """It follows from the endpoint, so that requests that race make one subscription."""
    return uuid_for(sqs_name, str(topic_stream_id))


def is_from_sns(subscription: Subscription) -> bool:
    return PROTOCOL in subscription.protocol_data


def subscription_data(subscription: Subscription) -> SubscriptionData:
    return _decoded(subscription.protocol_data.get(PROTOCOL, b""), SubscriptionData)


def name_in_arn(subscription: Subscription, queue: str) -> str:
    """What the subscriber called its queue or its fallback queue. Empty if it is not from SNS."""
    if not is_from_sns(subscription):
        return ""
    data = subscription_data(subscription)
    arn: str = data.endpoint
    if queue != subscription.queue:
        arn = msgspec.json.decode(data.attributes["RedrivePolicy"])["deadLetterTargetArn"]
    return arn.rpartition(":")[2]


def with_subscription_data(subscription: Subscription, data: SubscriptionData) -> Subscription:
    stored = msgspec.json.encode(data, order="deterministic")
    return replace(subscription, protocol_data=subscription.protocol_data | {PROTOCOL: stored})


def _decoded(stored: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(stored, type=kind)
    except msgspec.DecodeError as error:
        raise StorageError(f"this release cannot read stored SNS settings: {error}") from None


def publish_data(content: Content) -> PublishData | None:
    """None for a message that was not published through SNS."""
    stored = content.protocol_data.get(PROTOCOL)
    try:
        return None if stored is None else _decode_publish(stored)
    except msgspec.DecodeError as error:
        raise StorageError(f"this release cannot read a message's SNS fields: {error}") from None


def with_publish_data(content: Content, data: PublishData) -> Content:
    return replace(
        content,
        properties=sqs_messages.properties_from(data.attributes),
        protocol_data={PROTOCOL: msgspec.msgpack.encode(data)},
    )


def as_filtered(content: Content) -> tuple[bytes, dict[str, str]]:
    """The body that a filter policy reads, which is the one for SQS queues, and each attribute's
    `DataType` if the message came through SNS or SQS."""
    published = publish_data(content)
    data = published or sqs_messages.data_of(content)
    attributes = (data and data.attributes) or {}
    body = content.body if published is None else published.body_for_sqs(content)
    return body, {name: attribute.data_type for name, attribute in attributes.items()}
