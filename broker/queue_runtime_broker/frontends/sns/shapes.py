"""The input of each action. A required field defaults to empty, to be refused in AWS's words."""

from msgspec import field

from queue_runtime_broker.engine.aws.sqs_messages import MessageAttributes
from queue_runtime_broker.frontends.aws.shapes import Shape


class Tag(Shape):
    key: str = ""
    value: str = ""


class CreateTopic(Shape):
    name: str = ""
    attributes: dict[str, str] = field(default_factory=dict)
    tags: list[Tag] = field(default_factory=list)
    data_protection_policy: str = ""


class Page(Shape):
    next_token: str = ""


class OnTopic(Shape):
    topic_arn: str = ""


class ListSubscriptionsByTopic(OnTopic):
    next_token: str = ""


class SetTopicAttributes(OnTopic):
    attribute_name: str = ""
    attribute_value: str = ""


class RemovePermission(OnTopic):
    label: str = ""


class AddPermission(RemovePermission):
    account_ids: list[str] = field(default_factory=list, name="AWSAccountId")
    action_name: list[str] = field(default_factory=list)


class OnResource(Shape):
    resource_arn: str = ""


class TagResource(OnResource):
    tags: list[Tag] = field(default_factory=list)


class UntagResource(OnResource):
    tag_keys: list[str] = field(default_factory=list)


class Subscribe(OnTopic):
    protocol: str = ""
    endpoint: str = ""
    attributes: dict[str, str] = field(default_factory=dict)


class OnSubscription(Shape):
    subscription_arn: str = ""


class SetSubscriptionAttributes(OnSubscription):
    attribute_name: str = ""
    attribute_value: str = ""


class Entry(Shape):
    id: str = ""
    message: str = ""
    subject: str | None = None
    message_structure: str | None = None
    message_attributes: MessageAttributes = field(default_factory=dict)
    message_group_id: str | None = None
    message_deduplication_id: str | None = None


class Publish(Entry):
    topic_arn: str = ""
    target_arn: str = ""
    phone_number: str = ""


class PublishBatch(OnTopic):
    entries: list[Entry] = field(default_factory=list)
