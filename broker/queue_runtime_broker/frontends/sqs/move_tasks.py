"""StartMessageMoveTask, CancelMessageMoveTask and ListMessageMoveTasks."""

import base64

import msgspec

from queue_runtime.errors import QueueNotFound
from queue_runtime_broker.core.commands import Describe
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.aws.queue_data import MoveTask, data_of, with_data
from queue_runtime_broker.engine.names import sqs_name
from queue_runtime_broker.frontends.aws.errors import invalid_parameter, missing_parameter
from queue_runtime_broker.frontends.aws.shapes import Reply
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.sqs import errors, names, shapes
from queue_runtime_broker.frontends.sqs.move_route import running_task, with_task
from queue_runtime_broker.frontends.sqs.queues import dead_letter_sources
from queue_runtime_broker.frontends.sqs.service import Queue, SqsRequest

_MAX_RATE = 500
_REMEMBERED = 10


class _Handle(msgspec.Struct, rename="camel"):
    task_id: str
    source_arn: str


async def start(request: SqsRequest, params: shapes.StartMessageMoveTask) -> Reply:
    source = await _queue(request, "SourceArn", params.source_arn, Right.MANAGE)
    if (rate := params.max_number_of_messages_per_second) is not None:
        errors.in_range("MaxNumberOfMessagesPerSecond", rate, 1, _MAX_RATE)
    destination = await _destination(request, source, params.destination_arn)
    summary = await source.handle.run(Describe())
    task = MoveTask(
        id=request.service.ids.next(),
        key=request.key.name,
        status="RUNNING",
        started_at=request.engine.log_clock.now(),
        to_move=summary.active,
        destination=destination,
        rate=rate,
    )

    def begin(settings: Settings) -> Settings:
        if running_task(settings):
            raise invalid_parameter(
                "There is already a task running. "
                "Only one active task is allowed for a source queue arn at a given time."
            )
        return with_data(settings, tasks=(task, *data_of(settings).tasks)[:_REMEMBERED])

    await request.update(source, begin)
    return {"TaskHandle": _handle_of(task, request.arn_prefix + source.sqs_name)}


async def _destination(request: SqsRequest, source: Queue, arn: str | None) -> str | None:
    feeders = await dead_letter_sources(request, source)
    if not feeders:
        raise invalid_parameter("Source queue must be configured as a Dead Letter Queue.")
    if not arn:
        for feeder in feeders:
            request.key.require(Right.SEND, feeder.name, source.sqs_name)
        return None
    destination = await _queue(request, "DestinationArn", arn, Right.SEND)
    if destination.name == source.name:
        raise invalid_parameter("The source queue and the destination queue must differ.")
    if destination.settings.sessions != source.settings.sessions:
        raise invalid_parameter(
            "The source queue and the destination queue must be of the same type."
        )
    return destination.name


async def cancel(request: SqsRequest, params: shapes.CancelMessageMoveTask) -> Reply:
    try:
        handle = msgspec.json.decode(base64.b64decode(params.task_handle), type=_Handle)
    except (ValueError, RecursionError):
        raise invalid_parameter("Value for parameter TaskHandle is invalid.") from None
    source = await _queue(request, "SourceArn", handle.source_arn, Right.MANAGE)

    def stop(settings: Settings) -> Settings:
        task = running_task(settings)
        if task is None or task.id != handle.task_id:
            raise errors.no_such_resource("Task does not exist, or is no longer running.")
        return with_task(settings, task, status="CANCELLED")

    settings = await request.update(source, stop)
    return {"ApproximateNumberOfMessagesMoved": data_of(settings).tasks[0].moved}


async def list_tasks(request: SqsRequest, params: shapes.ListMessageMoveTasks) -> Reply:
    source = await _queue(request, "SourceArn", params.source_arn, None)
    count = 1 if params.max_results is None else params.max_results
    errors.in_range("MaxResults", count, 1, _REMEMBERED)
    tasks = data_of((await source.handle.run(Describe())).settings).tasks
    return {"Results": [_described(request, source, task) for task in tasks[:count]]}


def _described(request: SqsRequest, source: Queue, task: MoveTask) -> Reply:
    prefix, fifo = request.arn_prefix, source.settings.sessions
    fields = {
        "TaskHandle": _handle_of(task, prefix + source.sqs_name)
        if task.status == "RUNNING"
        else None,
        "Status": task.status,
        "SourceArn": prefix + source.sqs_name,
        "DestinationArn": task.destination and prefix + sqs_name(task.destination, fifo),
        "MaxNumberOfMessagesPerSecond": task.rate,
        "ApproximateNumberOfMessagesMoved": task.moved,
        "ApproximateNumberOfMessagesToMove": task.to_move,
        "FailureReason": task.failure,
        "StartedTimestamp": task.started_at - request.engine.log_clock.skew(),
    }
    return {name: value for name, value in fields.items() if value is not None}


def _handle_of(task: MoveTask, source_arn: str) -> str:
    return base64.b64encode(msgspec.json.encode(_Handle(task.id, source_arn))).decode()


async def _queue(request: SqsRequest, parameter: str, arn: str, right: Right | None) -> Queue:
    if not arn:
        raise missing_parameter(parameter)
    name = names.in_arn(arn)
    if name is None:
        raise errors.invalid_value(parameter, arn, "Must be the ARN of an SQS queue.")
    try:
        return await request.queue_named(name, right)
    except QueueNotFound:
        message = f"The resource that you specified for the {parameter} parameter doesn't exist."
        raise errors.no_such_resource(message) from None
