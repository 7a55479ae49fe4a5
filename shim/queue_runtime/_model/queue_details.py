"""A queue's or topic's settings beyond its definition, which a migration carries for cloud SDKs.

A setting that has its cloud's default is left out. The names of the fields are on the wire and in
export files.
"""

from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

OWN_TAG_PREFIX = "queue-runtime"
"""The tags that this library keeps on an SQS queue start with this."""
OWN_METADATA_PREFIX = '{"queue-runtime":'
"""So does the `UserMetadata` that it keeps on a Service Bus queue."""

_Text = Annotated[str, Meta(max_length=20_480)]
_Name = Annotated[str, Meta(min_length=1, max_length=512)]


class _Settings(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    def given(self) -> dict[str, Any]:
        """The settings that differ from their defaults, as a JSON document."""
        defaults = type(self)()
        return {
            name: value.given() if isinstance(value, _Settings) else value
            for field, name in zip(
                self.__struct_fields__, self.__struct_encode_fields__, strict=True
            )
            if (value := getattr(self, field)) != getattr(defaults, field)
        }


class SqsAttributes(_Settings, frozen=True, rename="pascal"):
    content_based_deduplication: bool = False
    deduplication_scope: Literal["queue", "messageGroup"] = "queue"
    fifo_throughput_limit: Literal["perQueue", "perMessageGroupId"] = "perQueue"
    delay_seconds: Annotated[int, Meta(ge=0, le=900)] = 0
    receive_message_wait_time_seconds: Annotated[int, Meta(ge=0, le=20)] = 0
    message_retention_period: Annotated[int, Meta(ge=60, le=1_209_600)] | None = None
    """Set if an SQS program made the queue, and not this library."""
    visibility_timeout: Literal[0] | None = None
    """A definition holds any other value."""
    sqs_managed_sse_enabled: bool = True
    kms_master_key_id: _Text = ""
    kms_data_key_reuse_period_seconds: Annotated[int, Meta(ge=60, le=86_400)] = 300
    policy: _Text = ""
    redrive_allow_policy: _Text = ""


class ServiceBusSettings(_Settings, frozen=True):
    """Named as in Azure's SDK."""

    user_metadata: Annotated[str, Meta(max_length=1_024)] = ""
    enable_batched_operations: bool = True
    enable_partitioning: bool = False
    enable_express: bool = False
    max_size_in_megabytes: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    status: _Name = "Active"
    authorization_rules: tuple[_Name, ...] = ()
    """Only their names. The keys are secrets, and never move."""


class SnsAttributes(_Settings, frozen=True, rename="pascal"):
    display_name: _Text = ""
    content_based_deduplication: bool = False
    fifo_throughput_scope: Literal["Topic", "MessageGroup"] = "Topic"
    signature_version: Literal["1", "2"] = "1"
    tracing_config: Literal["PassThrough", "Active"] = "PassThrough"
    kms_master_key_id: _Text = ""
    policy: bool = False
    """For this and the rest, only whether the topic has one of its own. They never move."""
    delivery_policy: bool = False
    archive_policy: bool = False


class Subscriber(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A subscription without a queue of its own. The ARNs are empty unless SNS made it."""

    name: _Name
    protocol: _Name = "sqs"
    endpoint: _Text = ""
    topic_arn: _Text = ""
    wrapped: bool = False
    """Whether each copy comes inside SNS's notification."""
    dead_letter_queue: _Name | None = None


class SnsTopic(_Settings, frozen=True):
    plain: bool = False
    """Whether an SNS program made the topic, and not this library."""
    fifo: bool = False
    attributes: SnsAttributes = SnsAttributes()
    subscribers: tuple[Subscriber, ...] = ()

    def portable(self) -> Self:
        """What a new topic can be given. Its subscribers follow one by one."""
        kept = replace(self.attributes, policy=False, delivery_policy=False, archive_policy=False)
        return replace(self, attributes=kept, subscribers=())


class QueueDetails(_Settings, frozen=True):
    dead_letter_queue: _Name | None = None
    """The queue that gets this one's dead letters, by a redrive policy or by forwarding."""
    forward_to: _Name | None = None
    auto_delete_on_idle: Annotated[float, Meta(ge=1, le=1e12)] | None = None
    tags: Annotated[dict[_Name, _Text], Meta(max_length=100)] = {}
    sqs: SqsAttributes = SqsAttributes()
    servicebus: ServiceBusSettings = ServiceBusSettings()
    sns: SnsTopic = SnsTopic()
    dead_letter_on_rule_error: bool = True
    """A subscription's. Otherwise a copy whose filter or action failed is dropped."""


NO_DETAILS = QueueDetails()
