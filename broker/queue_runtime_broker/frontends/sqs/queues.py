"""Actions that create, describe, change, list, purge and delete queues."""

import base64
from collections.abc import Iterable, Mapping
from itertools import takewhile

from queue_runtime.errors import QueueExists, QueueNotFound
from queue_runtime_broker.core.commands import Describe, ResetDuplicates
from queue_runtime_broker.core.settings import Settings, milliseconds
from queue_runtime_broker.engine.engine import QueueInfo
from queue_runtime_broker.engine.names import Dialect, sqs_name
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.sqs import errors, names, shapes, tags
from queue_runtime_broker.frontends.sqs import queue_attributes as attributes
from queue_runtime_broker.frontends.sqs.queue_data import data_of, with_data
from queue_runtime_broker.frontends.sqs.service import Caller, Queue
from queue_runtime_broker.frontends.sqs.shapes import Reply

_PAGE = 1_000


async def create_queue(caller: Caller, asked: shapes.CreateQueue) -> Reply:
    name, given = asked.queue_name, asked.attributes or {}
    fifo = given.get("FifoQueue", "").lower() == "true"
    names.check_new(name, fifo)
    caller.key.require(Right.MANAGE, name)
    given = attributes.checked(given, fifo)
    target = await _dead_letter_target(caller, name, fifo, given)
    settings = attributes.applied(attributes.new_settings(fifo), given, target)
    settings = tags.added(settings, name, asked.tags or {})
    directory = caller.engine.directory
    if (existing := await directory.find(name, Dialect.SQS)) is None:
        _check_not_deleted_recently(caller, name)
        try:
            await caller.engine.create_queue(name, settings, caller.actor)
            return {"QueueUrl": caller.url_of(name)}
        except QueueExists as error:
            # Somebody else was first, or the name reaches a queue through another protocol.
            if (existing := await directory.find(name, Dialect.SQS)) is None:
                raise errors.queue_exists(str(error)) from None
    caller.key.require(Right.MANAGE, existing.name)
    _check_same(existing.settings, settings, given)
    await directory.adopt(name, existing, caller.actor)
    return {"QueueUrl": caller.url_of(name)}


def _check_same(existing: Settings, wanted: Settings, given: Iterable[str]) -> None:
    current, proposed = attributes.configured(existing, ""), attributes.configured(wanted, "")
    for name in ("FifoQueue", *given):
        if current.get(name) != proposed.get(name):
            raise errors.queue_exists(
                "A queue already exists with the same name "
                f"and a different value for attribute {name}"
            )


async def _dead_letter_target(
    caller: Caller, source: str, fifo: bool, given: Mapping[str, str]
) -> str | None:
    """The broker's name for the queue that a new `RedrivePolicy` names, if that may serve."""
    policy = given.get("RedrivePolicy")
    if not policy:
        return None

    def refusal(reason: str) -> errors.SqsError:
        return errors.invalid_value("RedrivePolicy", policy, reason)

    name = names.in_arn(attributes.redrive_policy(policy).dead_letter_target_arn)
    if name is None:
        raise refusal("Invalid value for deadLetterTargetArn.")
    try:
        target = await caller.queue_named(name, Right.SEND)
    except QueueNotFound:
        raise refusal("Dead letter target does not exist.") from None
    if target.settings.sessions != fifo:
        raise refusal("Dead-letter queue must be same type of queue as the source.")
    if target.shown == source:
        raise refusal("A queue cannot be its own dead-letter queue.")
    if not attributes.accepts_dead_letters(target.settings, source):
        raise refusal("The dead-letter queue's RedriveAllowPolicy does not allow this source.")
    return target.name


async def get_queue_url(caller: Caller, asked: shapes.GetQueueUrl) -> Reply:
    if not asked.queue_name:
        raise errors.missing("QueueName")
    queue = await caller.queue_named(asked.queue_name, None)
    await queue.handle.run(Describe())  # Another server may have just deleted it.
    return {"QueueUrl": caller.url_of(queue.shown)}


async def get_queue_attributes(caller: Caller, asked: shapes.GetQueueAttributes) -> Reply:
    queue = await caller.queue_at(asked.queue_url, None)
    wanted = asked.attribute_names or []
    for name in wanted:
        if name != "All" and name not in attributes.NAMES:
            raise errors.unknown_attribute(name)
    summary, prefix = await queue.handle.run(Describe()), caller.arn_prefix
    known = {
        "QueueArn": prefix + queue.shown,
        **attributes.measured(summary),
        **attributes.configured(summary.settings, prefix),
    }
    chosen = {name: value for name, value in known.items() if name in wanted or "All" in wanted}
    return {"Attributes": chosen} if chosen else {}


async def set_queue_attributes(caller: Caller, asked: shapes.SetQueueAttributes) -> None:
    queue = await caller.queue_at(asked.queue_url, Right.MANAGE)
    if not asked.attributes:
        raise errors.missing("Attribute.Name")
    fifo = queue.settings.sessions
    given = attributes.checked(asked.attributes, fifo)
    target = await _dead_letter_target(caller, queue.shown, fifo, given)
    some_delayed = fifo and (await queue.handle.run(Describe())).scheduled
    now = caller.engine.log_clock.now()

    def change(before: Settings) -> Settings:
        after = attributes.applied(before, given, target)
        if some_delayed and attributes.delay(after) < attributes.delay(before):
            last_due = max(data_of(before).held_until, now + attributes.delay(before) * 1000)
            return with_data(after, held_until=last_due)
        return after

    await caller.update(queue, change)


async def list_queues(caller: Caller, asked: shapes.ListQueues) -> Reply:
    prefix = asked.queue_name_prefix or ""
    visible = _visible(caller, await caller.engine.list_queues())
    found = [name for name in visible if name.startswith(prefix)]
    reply = _page(caller, "QueueUrls", found, asked.max_results, asked.next_token)
    return reply if reply["QueueUrls"] else {}


async def list_dead_letter_source_queues(
    caller: Caller, asked: shapes.ListDeadLetterSourceQueues
) -> Reply:
    queue = await caller.queue_at(asked.queue_url, None)
    found = _visible(caller, await dead_letter_sources(caller, queue))
    return _page(caller, "queueUrls", found, asked.max_results, asked.next_token)


async def dead_letter_sources(caller: Caller, queue: Queue) -> list[QueueInfo]:
    everything = await caller.engine.list_queues()
    return [info for info in everything if info.settings.forward_dead_letters_to == queue.name]


def _visible(caller: Caller, queues: Iterable[QueueInfo]) -> set[str]:
    covered = (info for info in queues if caller.key.covers(info.name))
    return {sqs_name(info.name, info.settings.sessions) for info in covered}


def _page(
    caller: Caller, field: str, found: Iterable[str], size: int | None, token: str | None
) -> Reply:
    """A token holds the last name given, so changes between pages neither skip nor repeat."""
    limit = _PAGE if size is None else errors.in_range("MaxResults", size, 1, _PAGE)
    try:
        after = base64.b64decode(token or "", validate=True).decode()
    except ValueError:
        raise errors.invalid("Invalid NextToken value.") from None
    rest = sorted(name for name in found if name > after)
    reply: Reply = {field: [caller.url_of(name) for name in rest[:limit]]}
    if size is not None and len(rest) > limit:
        reply["NextToken"] = base64.b64encode(rest[limit - 1].encode()).decode()
    return reply


async def purge_queue(caller: Caller, asked: shapes.OnQueue) -> None:
    queue = await caller.queue_at(asked.queue_url, Right.MANAGE)
    cooldown, now = caller.service.section.purge_cooldown, caller.engine.log_clock.now()

    def claim_turn(settings: Settings) -> Settings:
        if now < data_of(settings).purged_at + milliseconds(cooldown):
            rule = f"Only one PurgeQueue operation on {queue.shown} is allowed"
            raise errors.legacy("PurgeQueueInProgress", f"{rule} every {cooldown:g} seconds.", 403)
        return with_data(settings, purged_at=now)

    if cooldown:
        await caller.update(queue, claim_turn)
    await queue.handle.purge()
    if queue.settings.sessions:
        await queue.handle.run(ResetDuplicates())
    if data_of(queue.settings).held_until > now:
        await caller.update(queue, lambda settings: with_data(settings, held_until=0))


async def delete_queue(caller: Caller, asked: shapes.OnQueue) -> None:
    queue = await caller.queue_at(asked.queue_url, Right.MANAGE)
    await caller.engine.delete_queue(queue.name, caller.actor)
    if cooldown := caller.service.section.delete_cooldown:
        waiting, now = caller.service.deleted_until, caller.engine.log_clock.now()
        for name in list(takewhile(lambda name: waiting[name] <= now, waiting)):
            del waiting[name]
        waiting.pop(queue.shown, None)
        waiting[queue.shown] = now + milliseconds(cooldown)


def _check_not_deleted_recently(caller: Caller, name: str) -> None:
    if caller.engine.log_clock.now() < caller.service.deleted_until.get(name, 0):
        raise errors.legacy(
            "QueueDeletedRecently",
            f"You must wait {caller.service.section.delete_cooldown:g} seconds after deleting "
            "a queue before you can create another with the same name.",
        )
