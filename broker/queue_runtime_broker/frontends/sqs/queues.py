"""Actions that create, describe, change, list, purge and delete queues."""

import base64
from collections.abc import Iterable, Mapping

from queue_runtime.errors import QueueExists, QueueNotFound
from queue_runtime_broker.core.commands import Describe
from queue_runtime_broker.core.decisions.administration import ResetDuplicates
from queue_runtime_broker.core.settings import Settings, milliseconds
from queue_runtime_broker.engine.aws.queue_data import data_of, delay, with_data
from queue_runtime_broker.engine.engine import QueueInfo
from queue_runtime_broker.engine.expiring_names import DELETED_SQS_QUEUES
from queue_runtime_broker.engine.names import Dialect, sqs_name
from queue_runtime_broker.frontends.aws.errors import AwsError, invalid_parameter, missing_parameter
from queue_runtime_broker.frontends.aws.shapes import Reply
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.sqs import errors, names, shapes, tags
from queue_runtime_broker.frontends.sqs import queue_attributes as attributes
from queue_runtime_broker.frontends.sqs.service import Queue, SqsRequest

_PAGE = 1_000


async def create_queue(request: SqsRequest, params: shapes.CreateQueue) -> Reply:
    name, given = params.queue_name, params.attributes or {}
    fifo = given.get("FifoQueue", "").lower() == "true"
    names.check_new(name, fifo)
    request.key.require(Right.MANAGE, name)
    given = attributes.checked(given, fifo)
    target = await _dead_letter_target(request, name, fifo, given)
    settings = attributes.applied(attributes.new_settings(fifo), given, target)
    settings = tags.added(settings, name, params.tags or {})
    directory = request.engine.directory
    if (existing := await directory.find(name, Dialect.SQS)) is None:
        await _check_not_deleted_recently(request, name)
        try:
            await request.engine.create_queue(name, settings, request.actor, share_name=True)
            return {"QueueUrl": request.url_of(name)}
        except QueueExists:
            # Another request was first, or the name reaches a queue through another protocol.
            if (existing := await directory.find(name, Dialect.SQS)) is None:
                raise
    request.key.require(Right.MANAGE, existing.name, name)
    _check_same(existing.settings, settings, given)
    await directory.adopt(name, existing, request.actor)
    return {"QueueUrl": request.url_of(name)}


def _check_same(existing: Settings, wanted: Settings, given: Iterable[str]) -> None:
    current, proposed = attributes.configured(existing, ""), attributes.configured(wanted, "")
    for name in ("FifoQueue", *given):
        if current.get(name) != proposed.get(name):
            raise errors.queue_exists(
                "A queue already exists with the same name "
                f"and a different value for attribute {name}"
            )


async def _dead_letter_target(
    request: SqsRequest, source: str, fifo: bool, given: Mapping[str, str]
) -> str | None:
    """The broker's name for the queue that a new `RedrivePolicy` names, unless it is the source."""
    policy = given.get("RedrivePolicy")
    if not policy:
        return None

    def refusal(reason: str) -> AwsError:
        return errors.invalid_value("RedrivePolicy", policy, reason)

    name = names.in_arn(attributes.redrive_policy(policy).dead_letter_target_arn)
    if name is None:
        raise refusal("Invalid value for deadLetterTargetArn.")
    try:
        target = await request.queue_named(name, Right.SEND)
    except QueueNotFound:
        raise refusal("Dead letter target does not exist.") from None
    if target.settings.sessions != fifo:
        raise refusal("Dead-letter queue must be same type of queue as the source.")
    if not attributes.accepts_dead_letters(target.settings, source):
        raise refusal("The dead-letter queue's RedriveAllowPolicy does not allow this source.")
    return None if target.sqs_name == source else target.name


async def get_queue_url(request: SqsRequest, params: shapes.GetQueueUrl) -> Reply:
    if not params.queue_name:
        raise missing_parameter("QueueName")
    queue = await request.queue_named(params.queue_name, None)
    await queue.handle.run(Describe())  # Another server may have just deleted it.
    return {"QueueUrl": request.url_of(queue.sqs_name)}


async def get_queue_attributes(request: SqsRequest, params: shapes.GetQueueAttributes) -> Reply:
    queue = await request.queue_at(params.queue_url, None)
    wanted = params.attribute_names or []
    for name in wanted:
        if name != "All":
            attributes.check_name(name, queue.settings.sessions)
    summary, prefix = await queue.handle.run(Describe()), request.arn_prefix
    known = {
        "QueueArn": prefix + queue.sqs_name,
        **attributes.statistics(summary),
        **attributes.configured(summary.settings, prefix),
    }
    chosen = {name: value for name, value in known.items() if name in wanted or "All" in wanted}
    return {"Attributes": chosen} if chosen else {}


async def set_queue_attributes(request: SqsRequest, params: shapes.SetQueueAttributes) -> None:
    queue = await request.queue_at(params.queue_url, Right.MANAGE)
    if not params.attributes:
        raise missing_parameter("Attribute.Name")
    fifo = queue.settings.sessions
    given = attributes.checked(params.attributes, fifo)
    target = await _dead_letter_target(request, queue.sqs_name, fifo, given)
    some_delayed = fifo and (await queue.handle.run(Describe())).scheduled
    now = request.engine.log_clock.now()

    def change(before: Settings) -> Settings:
        after = attributes.applied(before, given, target)
        if some_delayed and delay(after) < delay(before):
            last_due = max(data_of(before).held_until, now + delay(before) * 1000)
            return with_data(after, held_until=last_due)
        return after

    await request.update(queue, change)


async def list_queues(request: SqsRequest, params: shapes.ListQueues) -> Reply:
    prefix = params.queue_name_prefix or ""
    visible = _visible(request, await request.engine.list_queues())
    found = [name for name in visible if name.startswith(prefix)]
    reply = _page(request, "QueueUrls", found, params.max_results, params.next_token)
    return reply if reply["QueueUrls"] else {}


async def list_dead_letter_source_queues(
    request: SqsRequest, params: shapes.ListDeadLetterSourceQueues
) -> Reply:
    queue = await request.queue_at(params.queue_url, None)
    found = _visible(request, await dead_letter_sources(request, queue))
    return _page(request, "queueUrls", found, params.max_results, params.next_token)


async def dead_letter_sources(request: SqsRequest, queue: Queue) -> list[QueueInfo]:
    everything = await request.engine.list_queues()
    return [info for info in everything if _dead_letter_queue(info) == queue.name]


def _dead_letter_queue(info: QueueInfo) -> str | None:
    if attributes.is_own_dead_letter_queue(info.settings):
        return info.name
    return info.settings.forward_dead_letters_to


def _visible(request: SqsRequest, queues: Iterable[QueueInfo]) -> set[str]:
    covered = (info for info in queues if request.key.covers(info.name))
    return {sqs_name(info.name, info.settings.sessions) for info in covered}


def _page(
    request: SqsRequest, field: str, found: Iterable[str], size: int | None, token: str | None
) -> Reply:
    """A token holds the last name given, so changes between pages neither skip nor repeat."""
    limit = _PAGE if size is None else errors.in_range("MaxResults", size, 1, _PAGE)
    try:
        after = base64.b64decode(token or "", validate=True).decode()
    except ValueError:
        raise invalid_parameter("Invalid NextToken value.") from None
    rest = sorted(name for name in found if name > after)
    reply: Reply = {field: [request.url_of(name) for name in rest[:limit]]}
    if size is not None and len(rest) > limit:
        reply["NextToken"] = base64.b64encode(rest[limit - 1].encode()).decode()
    return reply


async def purge_queue(request: SqsRequest, params: shapes.OnQueue) -> None:
    queue = await request.queue_at(params.queue_url, Right.MANAGE)
    cooldown, now = request.service.section.purge_cooldown, request.engine.log_clock.now()

    def record_purge(settings: Settings) -> Settings:
        if now < data_of(settings).purged_at + milliseconds(cooldown):
            rule = f"Only one PurgeQueue operation on {queue.sqs_name} is allowed"
            raise errors.legacy("PurgeQueueInProgress", f"{rule} every {cooldown:g} seconds.", 403)
        return with_data(settings, purged_at=now)

    if cooldown:
        await request.update(queue, record_purge)
    await queue.handle.purge()
    if queue.settings.sessions:
        await queue.handle.run(ResetDuplicates())
    if data_of(queue.settings).held_until > now:
        await request.update(queue, lambda settings: with_data(settings, held_until=0))


async def delete_queue(request: SqsRequest, params: shapes.OnQueue) -> None:
    queue = await request.queue_at(params.queue_url, Right.MANAGE)
    await request.engine.delete_queue(queue.name, request.actor)
    if cooldown := request.service.section.delete_cooldown:
        now = request.engine.log_clock.now()
        until = now + milliseconds(cooldown)
        await DELETED_SQS_QUEUES.add(request.engine.store, "", queue.sqs_name, now, until)


async def _check_not_deleted_recently(request: SqsRequest, name: str) -> None:
    engine, cooldown = request.engine, request.service.section.delete_cooldown
    if cooldown and await DELETED_SQS_QUEUES.has(engine.store, "", name, engine.log_clock.now()):
        raise errors.legacy(
            "QueueDeletedRecently",
            f"You must wait {cooldown:g} seconds after deleting "
            "a queue before you can create another with the same name.",
        )
