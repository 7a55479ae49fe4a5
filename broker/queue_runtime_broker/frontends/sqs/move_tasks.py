"""StartMessageMoveTask, CancelMessageMoveTask and ListMessageMoveTasks."""

import base64

import msgspec

from queue_runtime.errors import QueueNotFound
from queue_runtime_broker.core.commands import Describe
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.names import sqs_name
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.sqs import errors, names, shapes
from queue_runtime_broker.frontends.sqs.mover import Mover, running_task, with_task
from queue_runtime_broker.frontends.sqs.queue_data import MoveTask, data_of, with_data
from queue_runtime_broker.frontends.sqs.queues import dead_letter_sources
from queue_runtime_broker.frontends.sqs.service import Caller, Queue
from queue_runtime_broker.frontends.sqs.shapes import Reply

_MAX_RATE = 500
_REMEMBERED = 10


class _Handle(msgspec.Struct, rename="camel"):
    task_id: str
    source_arn: str


async def start(mover: Mover, caller: Caller, asked: shapes.StartMessageMoveTask) -> Reply:
    source = await _queue(caller, "SourceArn", asked.source_arn, Right.MANAGE)
    if (rate := asked.max_number_of_messages_per_second) is not None:
        errors.in_range("MaxNumberOfMessagesPerSecond", rate, 1, _MAX_RATE)
    destination = await _destination(caller, source, asked.destination_arn)
    summary = await source.handle.run(Describe())
    task = MoveTask(
        id=caller.service.ids.next(),
        key=caller.key.name,
        status="RUNNING",
        started_at=caller.engine.log_clock.now(),
        to_move=summary.active,
        destination=destination,
        rate=rate,
    )

    def begin(settings: Settings) -> Settings:
        if running_task(settings):
            raise errors.invalid(
                "There is already a task running. "
                "Only one active task is allowed for a source queue arn at a given time."
            )
        return with_data(settings, tasks=(task, *data_of(settings).tasks)[:_REMEMBERED])

    mover.ensure_running(source.name, await caller.update(source, begin))
    return {"TaskHandle": _handle_of(task, caller.arn_prefix + source.shown)}


async def _destination(caller: Caller, source: Queue, arn: str | None) -> str | None:
    feeders = await dead_letter_sources(caller, source)
    if not feeders:
        raise errors.invalid("Source queue must be configured as a Dead Letter Queue.")
    if not arn:
        for feeder in feeders:
            caller.key.require(Right.SEND, feeder.name)
        return None
    destination = await _queue(caller, "DestinationArn", arn, Right.SEND)
    if destination.name == source.name:
        raise errors.invalid("The source queue and the destination queue must differ.")
    if destination.settings.sessions != source.settings.sessions:
        raise errors.invalid("The source queue and the destination queue must be of the same type.")
    return destination.name


async def cancel(caller: Caller, asked: shapes.CancelMessageMoveTask) -> Reply:
    try:
        handle = msgspec.json.decode(base64.b64decode(asked.task_handle), type=_Handle)
    except (ValueError, RecursionError):
        raise errors.invalid("Value for parameter TaskHandle is invalid.") from None
    source = await _queue(caller, "SourceArn", handle.source_arn, Right.MANAGE)

    def stop(settings: Settings) -> Settings:
        task = running_task(settings)
        if task is None or task.id != handle.task_id:
            raise errors.no_such_resource("Task does not exist, or is no longer running.")
        return with_task(settings, task, status="CANCELLED")

    settings = await caller.update(source, stop)
    return {"ApproximateNumberOfMessagesMoved": data_of(settings).tasks[0].moved}


async def list_tasks(caller: Caller, asked: shapes.ListMessageMoveTasks) -> Reply:
    source = await _queue(caller, "SourceArn", asked.source_arn, None)
    count = 1 if asked.max_results is None else asked.max_results
    errors.in_range("MaxResults", count, 1, _REMEMBERED)
    tasks = data_of((await source.handle.run(Describe())).settings).tasks
    return {"Results": [_described(caller, source, task) for task in tasks[:count]]}


def _described(caller: Caller, source: Queue, task: MoveTask) -> Reply:
    prefix, fifo = caller.arn_prefix, source.settings.sessions
    fields = {
        "TaskHandle": _handle_of(task, prefix + source.shown) if task.status == "RUNNING" else None,
        "Status": task.status,
        "SourceArn": prefix + source.shown,
        "DestinationArn": task.destination and prefix + sqs_name(task.destination, fifo),
        "MaxNumberOfMessagesPerSecond": task.rate,
        "ApproximateNumberOfMessagesMoved": task.moved,
        "ApproximateNumberOfMessagesToMove": task.to_move,
        "FailureReason": task.failure,
        "StartedTimestamp": task.started_at - caller.engine.log_clock.skew(),
    }
    return {name: value for name, value in fields.items() if value is not None}


def _handle_of(task: MoveTask, source_arn: str) -> str:
    return base64.b64encode(msgspec.json.encode(_Handle(task.id, source_arn))).decode()


async def _queue(caller: Caller, parameter: str, arn: str, right: Right | None) -> Queue:
    if not arn:
        raise errors.missing(parameter)
    name = names.in_arn(arn)
    if name is None:
        raise errors.invalid_value(parameter, arn, "Must be the ARN of an SQS queue.")
    try:
        return await caller.queue_named(name, right)
    except QueueNotFound:
        message = f"The resource that you specified for the {parameter} parameter doesn't exist."
        raise errors.no_such_resource(message) from None
