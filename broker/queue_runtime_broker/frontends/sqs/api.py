"""SQS as one of the AWS front end's services: its actions, and its names on the wire."""

from aiohttp import web

from queue_runtime._protocols.sqs.limits import MESSAGE_BYTES
from queue_runtime.errors import QueueError
from queue_runtime_broker.frontends.aws.api import Action, Api, JsonNames
from queue_runtime_broker.frontends.aws.errors import AwsError
from queue_runtime_broker.frontends.common.access import Key
from queue_runtime_broker.frontends.sqs import (
    errors,
    move_tasks,
    names,
    permissions,
    queues,
    receiving,
    sending,
    settling,
    shapes,
    tags,
)
from queue_runtime_broker.frontends.sqs.declared import declare_queues
from queue_runtime_broker.frontends.sqs.move_route import MoveTaskRoute
from queue_runtime_broker.frontends.sqs.query_names import NAMES
from queue_runtime_broker.frontends.sqs.service import Service, SqsRequest


def _actions() -> dict[str, Action]:
    return {
        "AddPermission": (shapes.AddPermission, permissions.add_permission),
        "CancelMessageMoveTask": (shapes.CancelMessageMoveTask, move_tasks.cancel),
        "ChangeMessageVisibility": (
            shapes.ChangeMessageVisibility,
            settling.change_message_visibility,
        ),
        "ChangeMessageVisibilityBatch": (
            shapes.ChangeMessageVisibilityBatch,
            settling.change_message_visibility_batch,
        ),
        "CreateQueue": (shapes.CreateQueue, queues.create_queue),
        "DeleteMessage": (shapes.DeleteMessage, settling.delete_message),
        "DeleteMessageBatch": (shapes.DeleteMessageBatch, settling.delete_message_batch),
        "DeleteQueue": (shapes.OnQueue, queues.delete_queue),
        "GetQueueAttributes": (shapes.GetQueueAttributes, queues.get_queue_attributes),
        "GetQueueUrl": (shapes.GetQueueUrl, queues.get_queue_url),
        "ListDeadLetterSourceQueues": (
            shapes.ListDeadLetterSourceQueues,
            queues.list_dead_letter_source_queues,
        ),
        "ListMessageMoveTasks": (shapes.ListMessageMoveTasks, move_tasks.list_tasks),
        "ListQueueTags": (shapes.OnQueue, tags.list_queue_tags),
        "ListQueues": (shapes.ListQueues, queues.list_queues),
        "PurgeQueue": (shapes.OnQueue, queues.purge_queue),
        "ReceiveMessage": (shapes.ReceiveMessage, receiving.receive_message),
        "RemovePermission": (shapes.RemovePermission, permissions.remove_permission),
        "SendMessage": (shapes.SendMessage, sending.send_message),
        "SendMessageBatch": (shapes.SendMessageBatch, sending.send_message_batch),
        "SetQueueAttributes": (shapes.SetQueueAttributes, queues.set_queue_attributes),
        "StartMessageMoveTask": (
            shapes.StartMessageMoveTask,
            move_tasks.start,
        ),
        "TagQueue": (shapes.TagQueue, tags.tag_queue),
        "UntagQueue": (shapes.UntagQueue, tags.untag_queue),
    }


class SqsApi(Api):
    name = "sqs"
    version = "2012-11-05"
    query_names = NAMES
    json_names = JsonNames("AmazonSQS.", "com.amazonaws.sqs")
    actions = _actions()

    def __init__(self, service: Service) -> None:
        self._service = service

    async def start(self) -> None:
        await declare_queues(self._service)
        self._service.context.engine.forwarder.add_route(MoveTaskRoute(self._service))

    def request(self, key: Key, http_request: web.BaseRequest, action: str) -> SqsRequest:
        if action in ("CreateQueue", "ListQueues") and names.is_queue_path(
            http_request.rel_url.raw_path
        ):
            raise AwsError("InvalidAction", f"The action {action} is not valid for this endpoint.")
        return SqsRequest(self._service, key, http_request)

    def translated(self, error: QueueError) -> AwsError:
        return errors.translated(error)

    def too_large(self, action: str, limit: int) -> AwsError:
        if action == "SendMessageBatch":
            return sending.batch_too_long(f"over {limit}", 413)
        return errors.message_too_long(MESSAGE_BYTES, 413)
