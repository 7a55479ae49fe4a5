"""The input of each action, shared by both protocols. Replies are plain dictionaries.

A required field defaults to empty, so that the action can refuse it in AWS's words.
"""

from msgspec import field

from queue_runtime_broker.engine.aws.sqs_messages import MessageAttributes
from queue_runtime_broker.frontends.aws.shapes import Shape


class OnQueue(Shape):
    """The input of an action that names its queue by URL."""

    queue_url: str = ""


class CreateQueue(Shape):
    queue_name: str = ""
    attributes: dict[str, str] | None = None
    tags: dict[str, str] | None = field(default=None, name="tags")


class GetQueueUrl(Shape):
    queue_name: str = ""
    owner: str | None = field(default=None, name="QueueOwnerAWSAccountId")


class ListQueues(Shape):
    queue_name_prefix: str | None = None
    max_results: int | None = None
    next_token: str | None = None


class ListDeadLetterSourceQueues(OnQueue):
    max_results: int | None = None
    next_token: str | None = None


class GetQueueAttributes(OnQueue):
    attribute_names: list[str] | None = None


class SetQueueAttributes(OnQueue):
    attributes: dict[str, str] | None = None


class TagQueue(OnQueue):
    tags: dict[str, str] | None = None


class UntagQueue(OnQueue):
    tag_keys: list[str] | None = None


class AddPermission(OnQueue):
    label: str = ""
    account_ids: list[str] | None = field(default=None, name="AWSAccountIds")
    actions: list[str] | None = None


class RemovePermission(OnQueue):
    label: str = ""


class Entry(OnQueue):
    """The input of a single action, or with an `id` one entry of its batch form."""

    id: str = ""


class SendMessage(Entry):
    message_body: str = ""
    delay_seconds: int | None = None
    message_attributes: MessageAttributes | None = None
    message_system_attributes: MessageAttributes | None = None
    message_group_id: str | None = None
    message_deduplication_id: str | None = None


class DeleteMessage(Entry):
    receipt_handle: str = ""


class ChangeMessageVisibility(Entry):
    receipt_handle: str = ""
    visibility_timeout: int | None = None


class SendMessageBatch(OnQueue):
    entries: list[SendMessage] | None = None


class DeleteMessageBatch(OnQueue):
    entries: list[DeleteMessage] | None = None


class ChangeMessageVisibilityBatch(OnQueue):
    entries: list[ChangeMessageVisibility] | None = None


class ReceiveMessage(OnQueue):
    max_number_of_messages: int | None = None
    visibility_timeout: int | None = None
    wait_time_seconds: int | None = None
    attribute_names: list[str] | None = None
    message_system_attribute_names: list[str] | None = None
    message_attribute_names: list[str] | None = None
    receive_request_attempt_id: str | None = None


class StartMessageMoveTask(Shape):
    source_arn: str = ""
    destination_arn: str | None = None
    max_number_of_messages_per_second: int | None = None


class CancelMessageMoveTask(Shape):
    task_handle: str = ""


class ListMessageMoveTasks(Shape):
    source_arn: str = ""
    max_results: int | None = None
