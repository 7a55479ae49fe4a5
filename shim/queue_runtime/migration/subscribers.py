"""Moving the subscriptions that deliver to a queue which is not their own, as those of SNS do."""

import contextlib
from collections.abc import Collection
from urllib.parse import urlsplit

from msgspec.structs import replace

from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.queue_details import Subscriber
from queue_runtime._model.topics import Subscription
from queue_runtime._protocols.sqs.names import fifo_name
from queue_runtime.errors import InvalidArgument
from queue_runtime.migration import adapt_rules
from queue_runtime.migration.adapt_details import same_queue
from queue_runtime.migration.endpoint import MigrationEndpoint
from queue_runtime.migration.planning import PlanDraft, draft_named
from queue_runtime.migration.results import Finding, QueuePlan, SubscribedQueue

_DEFAULT_SERVER = "http://localhost:9672"


async def plan(topic: PlanDraft, queues: list[PlanDraft], target: MigrationEndpoint) -> bool:
    """Add the topic's subscribers to its draft. Return whether one of their queues has sessions."""
    details = {each.name: each for each in topic.source_details.sns.subscribers}
    listed = await target.client.list_subscriptions(topic.chosen.name) if topic.exists else []
    has_sessions = False
    for each in topic.source_subscribers:
        given = details.pop(each.name, Subscriber(each.name))
        about = f"its subscription that delivers to queue {each.queue!r}"
        if (queue := await _at_target(each.queue, queues, target)) is None:
            _lose(topic, f"{about} is not carried over", "move that queue too, or create it first")
            continue
        rules, found = adapt_rules.nearest_rules(each.rules, target)
        if there := _delivering_to(queue.name, listed):
            if [r.filter for r in there.rules] != [
                r.filter for r in target.traits.rules_shown(rules)
            ]:
                text = f"{about} has other rules at the target, and keeps those"
                topic.findings.append(Finding("loss", "rules", text, "change them there"))
            continue
        topic.findings += [
            Finding(f.level, f.topic, f"{about}: {f.text}", f.way_out) for f in found
        ]
        fallback = None
        if name := given.dead_letter_queue:
            fallback = await _at_target(name, queues, target) if target.traits.has_sns else None
            if fallback is None:
                _lose(topic, f"{about} loses its redrive policy to {name!r}", "set one there")
        if given.wrapped and not target.traits.has_sns:
            text = f"{about} gets new messages as they were sent, without SNS's notification"
            topic.findings.append(Finding("loss", "body", text, "let its consumers read both"))
        sqs_name = target.full_name(fifo_name(queue.name) if queue.sessions else queue.name)
        given = replace(
            given,
            endpoint=_renamed(given.endpoint, sqs_name),
            topic_arn=_renamed(given.topic_arn, target.full_name(topic.chosen.name)),
            dead_letter_queue=fallback and target.full_name(fallback.name),
        )
        topic.subscribers.append(SubscribedQueue(target.full_name(queue.name), rules, given))
        text = f"queue {queue.name!r} is subscribed to it"
        topic.findings.append(Finding("note", "subscriptions", text, "nothing is needed"))
        has_sessions |= queue.sessions
    for other in details.values():
        text = (
            f"its {other.protocol} subscription {other.endpoint or other.name} is not carried over"
        )
        _lose(topic, text, "only queues of the topic's own account and region move")
    return has_sessions


def _lose(topic: PlanDraft, text: str, way_out: str) -> None:
    topic.findings.append(Finding("loss", "subscriptions", text, way_out))


def _renamed(arn: str, name: str) -> str:
    return arn and f"{arn.rpartition(':')[0]}:{name}"


def _delivering_to(queue: str, listed: Collection[Subscription]) -> Subscription | None:
    return next((s for s in listed if s.definition is None and same_queue(s.queue, queue)), None)


async def _at_target(
    name: str, queues: list[PlanDraft], target: MigrationEndpoint
) -> QueueDefinition | None:
    if draft := draft_named(name, queues):
        return draft.chosen
    with contextlib.suppress(InvalidArgument):
        return await target.find(name)
    return None


async def create(plan: QueuePlan, target: MigrationEndpoint) -> None:
    server = _DEFAULT_SERVER
    if (url := target.connection.options.url).startswith(("http://", "https://")):
        parts = urlsplit(url)
        server = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    for each in plan._subscribers:
        await target.provider.subscribe_queue(
            target.full_name(plan.target.name), each.queue, each.rules, each.details, server
        )
