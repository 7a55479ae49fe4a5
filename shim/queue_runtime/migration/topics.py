"""Moving topics. A topic's scheduled messages, and each subscription's backlog, move as a queue's.

A backlog goes straight into its subscription at the target, so no rule sees a message twice.
"""

import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from queue_runtime._model.definitions import TOPIC_PREFIX, QueueDefinition
from queue_runtime._model.topics import (
    Subscription,
    TopicDefinition,
    split_subscription_path,
    subscription_path,
    topic_settings,
)
from queue_runtime.errors import (
    InvalidArgument,
    QueueExists,
    QueueNotFound,
    Unauthorized,
    Unsupported,
)
from queue_runtime.migration import adapt_definition
from queue_runtime.migration.endpoint import MigrationEndpoint, log
from queue_runtime.migration.planning import PlanDraft
from queue_runtime.migration.results import EntityKind, Finding, QueuePlan, QueueReport, total
from queue_runtime.migration.source_queue import HeldLocks, ProviderQueue, SourceQueue

Names = dict[str, str | None]

_ROUTING_WAIT_SECONDS = 10


@dataclass(frozen=True, slots=True)
class TopicLayout:
    """A topic with its subscriptions and their rules."""

    definition: TopicDefinition
    subscriptions: Sequence[Subscription]

    @property
    def name(self) -> str:
        return self.definition.name

    def queues(self) -> dict[str, QueueDefinition]:
        """What holds its messages: the topic, as `topic:NAME`, and the subscriptions' queues."""
        found = {TOPIC_PREFIX + self.name: _as_queue(self.definition)}
        for each in self.subscriptions:
            if each.definition is not None:
                path = subscription_path(self.name, each.name)
                found[path] = replace(each.definition, name=path)
        return found


class TopicSchedule(ProviderQueue):
    """A topic as a source. It holds only scheduled messages, which are peeked and cancelled."""

    def __init__(self, endpoint: MigrationEndpoint, definition: QueueDefinition) -> None:
        super().__init__(endpoint, definition)
        self.name = TOPIC_PREFIX + definition.name
        self.queue = endpoint.full_name(self.name)

    async def take(self, most: int, *, dead: bool) -> HeldLocks | None:
        return None

    async def lift_limit(self) -> None:
        pass

    async def restore_limit(self) -> None:
        pass

    async def wait_for_routing(self) -> None:
        """A message that is routed while it is being read would also be among the copies."""
        deadline = time.monotonic() + _ROUTING_WAIT_SECONDS
        while (await self.endpoint.stats(self.name)).active and time.monotonic() < deadline:
            await self.endpoint.pause(0.05)


@dataclass(frozen=True, slots=True)
class SourceTopic:
    layout: TopicLayout
    schedule: TopicSchedule
    backlogs: Sequence[SourceQueue]


async def open_topics(
    source: MigrationEndpoint, names: Names | None
) -> tuple[list[SourceTopic], Names | None]:
    """The topics that `names` chooses, and those of the names that are queues'."""
    chosen = [each for each in await _list_topics(source, names) if is_chosen(each.name, names)]
    topics = [await _open_topic(source, definition) for definition in chosen]
    if names is None:
        return topics, None
    # On AWS a queue and a topic can have one name, which then stands for both.
    only_topics = {each.name for each in chosen if await source.find(each.name) is None}
    return topics, {name: new for name, new in names.items() if name not in only_topics}


def is_chosen(topic: str, names: Names | None) -> bool:
    if names is None:
        return True
    for name, new_name in names.items():
        if (parts := split_subscription_path(name)) and parts[0] == topic:
            if topic in names:
                raise InvalidArgument(f"{name!r} goes with its topic: name one or the other")
            # A plain queue of this name would keep the subscription from being created later.
            if new_name is None:
                raise InvalidArgument(
                    f"{name!r} is a subscription: name its topic, or in a migration or an import "
                    f"give its messages a queue, as {name}=QUEUE"
                )
    return topic in names


async def _list_topics(source: MigrationEndpoint, names: Names | None) -> list[TopicDefinition]:
    try:
        return await source.client.list_topics()
    except (Unauthorized, Unsupported) as error:
        if names is None:
            log.warning("any topics stay behind, since they cannot be listed: %s", error)
        return []


async def _open_topic(source: MigrationEndpoint, definition: TopicDefinition) -> SourceTopic:
    subscriptions, backlogs = [], []
    for each in await source.client.list_subscriptions(definition.name):
        if each.definition is not None:
            backlog = ProviderQueue(source, replace(each.definition, name=each.queue))
            backlogs.append(backlog)
            # An interrupted move may have left the delivery limit lifted.
            each = replace(each, definition=replace(backlog.definition, name=each.name))
        subscriptions.append(each)
    schedule = TopicSchedule(source, _as_queue(definition))
    return SourceTopic(TopicLayout(definition, subscriptions), schedule, backlogs)


async def drafts_for(
    layout: TopicLayout, wanted_name: str | None, target: MigrationEndpoint
) -> dict[str, PlanDraft]:
    """A draft for each of `layout.queues()`."""
    name, sources = wanted_name or layout.name, layout.queues()
    obstacle = None
    try:
        existing = _as_queue(await target.client.get_topic(name))
    except QueueNotFound:
        existing = None
        if await target.find(name) is not None:
            obstacle = f"the target has a queue {name!r}", f"rename it, as {layout.name}=NAME"
    except Unsupported as error:
        existing = None
        obstacle = str(error), f"move each backlog, as {layout.name}/subscriptions/NAME=QUEUE"

    topic = _draft(sources[TOPIC_PREFIX + layout.name], name, existing, "topic", target)
    drafts = {TOPIC_PREFIX + layout.name: topic}
    listed = await target.client.list_subscriptions(name) if existing else []
    present = {each.name.lower(): each for each in listed}
    for each in layout.subscriptions:
        there = present.get(each.name.lower())
        if each.definition is not None:
            path = subscription_path(layout.name, each.name)
            drafts[path] = _subscription_draft(sources[path], each, name, there, target)
        elif not any(other.queue == each.queue for other in listed):
            text = f"its subscription that delivers to queue {each.queue!r} is not carried over"
            way_out = "subscribe that queue at the target, through SNS or its configuration"
            topic.findings.append(Finding("loss", "subscriptions", text, way_out))
    if obstacle is not None:
        _leave(topic, drafts.values(), *obstacle)
    return drafts


def leave_clashing_topics(drafts: Collection[PlanDraft]) -> None:
    """Only AWS lets a new topic have a queue's name."""
    queues = {each.chosen.name.lower() for each in drafts if each.kind == "queue"}
    for topic in drafts:
        is_new = topic.kind == "topic" and not (topic.exists or topic.stays_behind)
        if is_new and topic.chosen.name.lower() in queues:
            way_out = "create the topic at the target through SNS first"
            _leave(topic, drafts, "a queue is to have its name", way_out)


def _leave(topic: PlanDraft, drafts: Iterable[PlanDraft], reason: str, way_out: str) -> None:
    below = f"{topic.source.name}/subscriptions/"
    for each in drafts:
        if each is topic or (each.kind == "subscription" and each.source.name.startswith(below)):
            each.stays_behind, each.findings = True, []
    text = f"the topic stays behind with its subscriptions and their messages: {reason}"
    topic.findings.append(Finding("loss", "topics", text, way_out))


def _subscription_draft(
    source: QueueDefinition,
    subscription: Subscription,
    topic: str,
    there: Subscription | None,
    target: MigrationEndpoint,
) -> PlanDraft:
    path = subscription_path(topic, (there or subscription).name)
    existing = None
    if there is not None:
        if there.definition is None or there.definition.sessions != source.sessions:
            raise QueueExists(
                f"the target's subscription {there.name!r} of {topic!r} differs from the source's "
                "in its sessions or its queue: delete it, or give the topic another name"
            )
        existing = replace(there.definition, name=path)
    draft = _draft(source, path, existing, "subscription", target)
    draft.rules = (there or subscription).rules
    if {r.name: r for r in draft.rules} != {r.name: r for r in subscription.rules}:
        text = "the subscription has other rules at the target, and keeps those"
        way_out = "change them with `qrt subscription rules`"
        draft.findings.append(Finding("loss", "rules", text, way_out))
    return draft


def _draft(
    source: QueueDefinition,
    name: str,
    existing: QueueDefinition | None,
    kind: EntityKind,
    target: MigrationEndpoint,
) -> PlanDraft:
    chosen = existing or adapt_definition.nearest_definition(source, name, target)
    found = list(adapt_definition.changed_settings(source, chosen, target))
    if existing is not None:
        way_out = f"the target {kind} is used as it is: change it with `qrt {kind} update`"
        found = [replace(finding, way_out=way_out) for finding in found]
    return PlanDraft(source, chosen, existing is not None, found, kind)


def _as_queue(topic: TopicDefinition) -> QueueDefinition:
    return QueueDefinition(topic.name, max_delivery_count=None, **topic_settings(topic))


async def create_topics(plans: Iterable[QueuePlan], target: MigrationEndpoint) -> None:
    """A topic's plan comes before those of its subscriptions."""
    for plan in plans:
        if plan.kind == "queue" or plan.target_exists or plan.stays_behind:
            continue
        name = plan.target.name
        try:
            if plan.kind == "topic":
                definition = TopicDefinition(name, **topic_settings(plan.target))
                await target.client.create_topic(definition)
            else:
                topic, _, own_name = name.rpartition("/subscriptions/")
                await target.client.create_subscription(
                    topic, replace(plan.target, name=own_name), rules=plan.rules
                )
        except (InvalidArgument, Unsupported) as error:
            raise type(error)(f"{plan.kind} {name!r}: {error}") from None


def left_behind(plans: Iterable[QueuePlan]) -> list[QueueReport]:
    return [
        QueueReport(plan, left=total(plan.counts), notes=[loss.text for loss in plan.losses])
        for plan in plans
        if plan.stays_behind
    ]
