"""Moving topics. A topic's scheduled messages, and each subscription's backlog, move as a queue's.

A backlog goes straight into its subscription at the target, so no rule sees a message twice.
"""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from msgspec import structs

from queue_runtime._model.definitions import TOPIC_PREFIX, QueueDefinition
from queue_runtime._model.queue_details import NO_DETAILS, QueueDetails
from queue_runtime._model.topics import (
    Subscription,
    TopicDefinition,
    split_subscription_path,
    subscription_path,
    topic_settings,
)
from queue_runtime._providers.migration import UNFINISHED_RULE_NAME
from queue_runtime.errors import (
    ConnectionFailed,
    InvalidArgument,
    QueueExists,
    QueueNotFound,
    Unauthorized,
    Unsupported,
)
from queue_runtime.migration import adapt_definition, adapt_rules, placement, subscribers
from queue_runtime.migration.adapt_details import same_queue
from queue_runtime.migration.endpoint import MigrationEndpoint, log
from queue_runtime.migration.items import Kind
from queue_runtime.migration.planning import PlanDraft
from queue_runtime.migration.results import Finding, QueuePlan, QueueReport, total
from queue_runtime.migration.source_queue import HeldLocks, ProviderQueue, SourceQueue
from queue_runtime.migration.sources import open_source_queue

Names = dict[str, str | None]

_ROUTING_WAIT_SECONDS = 10


@dataclass(frozen=True, slots=True)
class TopicLayout:
    """A topic with its subscriptions and their rules."""

    definition: TopicDefinition
    subscriptions: Sequence[Subscription]
    details: Mapping[str, QueueDetails]
    """By the names that `queues` gives."""

    @property
    def own_details(self) -> QueueDetails:
        return self.details.get(TOPIC_PREFIX + self.name, NO_DETAILS)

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
    queues = {name: new for name, new in names.items() if name not in only_topics}
    # A subscribed queue holds its subscription's backlog, so it goes with the topic.
    for topic in topics:
        linked = [each.queue for each in topic.layout.subscriptions if each.definition is None]
        linked += filter(
            None, (s.dead_letter_queue for s in topic.layout.own_details.sns.subscribers)
        )
        for name in linked:
            with suppress(InvalidArgument):
                if not any(same_queue(name, each) for each in queues) and await source.find(name):
                    queues[name] = None
    return topics, queues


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
    except (Unauthorized, Unsupported, InvalidArgument) as error:
        if names is None:
            log.warning("any topics stay behind, since they cannot be listed: %s", error)
        return []
    except ConnectionFailed:
        # A network may reach SQS and not SNS, which a move of queues alone does not need.
        if names is None or not all([await source.find(name) for name in names]):
            raise
        return []


async def _open_topic(source: MigrationEndpoint, definition: TopicDefinition) -> SourceTopic:
    subscriptions, backlogs = [], []
    for each in await source.client.list_subscriptions(definition.name):
        if each.definition is not None:
            backlog = await open_source_queue(source, each.queue)
            backlogs.append(backlog)
            # An interrupted move may have left the delivery limit lifted.
            each = replace(each, definition=replace(backlog.definition, name=each.name))
        subscriptions.append(each)
    schedule = TopicSchedule(source, _as_queue(definition))
    await schedule.load_details()
    details = {each.name: each.details for each in (schedule, *backlogs)}
    return SourceTopic(TopicLayout(definition, subscriptions, details), schedule, backlogs)


async def drafts_for(
    layout: TopicLayout, wanted_name: str | None, target: MigrationEndpoint
) -> dict[str, PlanDraft]:
    """A draft for each of `layout.queues()`."""
    name = wanted_name or target.traits.allowed_topic_name(layout.name, target.connection.prefix)
    sources = layout.queues()
    obstacle = None
    try:
        existing = _as_queue(await target.client.get_topic(name))
    except QueueNotFound:
        existing = None
        if not _may_share_name(layout.own_details, target) and await target.find(name):
            obstacle = f"the target has a queue {name!r}", f"rename it, as {layout.name}=NAME"
    except Unsupported as error:
        existing = None
        obstacle = str(error), f"move each backlog, as {layout.name}/subscriptions/NAME=QUEUE"

    topic = _draft(sources[TOPIC_PREFIX + layout.name], name, existing, "topic", target)
    if wanted_name is None:
        topic.findings += _changed_name(layout.name, name, target)
    topic.source_subscribers = [each for each in layout.subscriptions if each.definition is None]
    drafts = {TOPIC_PREFIX + layout.name: topic}
    listed = await target.client.list_subscriptions(name) if existing else []
    present = {
        each.name.lower(): each
        for each in listed
        if all(rule.name != UNFINISHED_RULE_NAME for rule in each.rules)
    }
    for each in layout.subscriptions:
        if each.definition is not None:
            there = present.get(target.traits.allowed_subscription_name(each.name).lower())
            path = subscription_path(layout.name, each.name)
            drafts[path] = _subscription_draft(sources[path], each, name, there, target)
    if obstacle is not None:
        _leave(topic, drafts.values(), *obstacle)
    return drafts


def _changed_name(name: str, allowed: str, target: MigrationEndpoint) -> list[Finding]:
    text = f"{target.name} does not allow the name {name!r}, so it becomes {allowed!r}"
    return [] if allowed == name else [Finding("loss", "name", text, "give programs the new name")]


def _may_share_name(details: QueueDetails, target: MigrationEndpoint) -> bool:
    """On the broker, only a topic of SNS programs can have a queue's name."""
    return target.traits.has_sns and (details.sns.plain or target.traits.sdk is not None)


def leave_clashing_topics(drafts: Collection[PlanDraft], target: MigrationEndpoint) -> None:
    queues = {each.chosen.name.lower() for each in drafts if each.kind == "queue"}
    for topic in drafts:
        is_new = topic.kind == "topic" and not (topic.exists or topic.stays_behind)
        clashes = is_new and topic.chosen.name.lower() in queues
        if clashes and not _may_share_name(topic.source_details, target):
            way_out = "create one of them at the target first, or move them one at a time, renamed"
            _leave(topic, drafts, "a queue is to have its name", way_out)


async def finish(drafts: Collection[PlanDraft], target: MigrationEndpoint) -> None:
    """Plan what depends on the target's names for the queues, and on the topics' details."""
    queues = [each for each in drafts if each.kind == "queue"]
    for topic in drafts:
        if topic.kind != "topic" or topic.stays_behind:
            continue
        has_sessions = await subscribers.plan(topic, queues, target)
        for each in _subscriptions_of(topic, drafts):
            has_sessions |= each.chosen.sessions
            if not target.traits.sends_to_subscriptions:
                each.backlog_goes_to, each.dead_letters_go_to, each.deferred_go_to = (
                    placement.side_queue_name(each.chosen.name, kind, each.chosen.sessions, target)
                    for kind in (Kind.WAITING, Kind.DEAD_LETTER, Kind.DEFERRED)
                )
        if has_sessions and target.traits.sessions_need_fifo_topic and not topic.details.sns.fifo:
            _make_fifo(topic, drafts)


def _make_fifo(topic: PlanDraft, drafts: Collection[PlanDraft]) -> None:
    if topic.exists:
        reason = "sessions need a FIFO topic, and the target's is a standard one"
        return _leave(topic, drafts, reason, f"rename it, as {topic.source.name}=NAME")
    topic.details = structs.replace(
        topic.details, sns=structs.replace(topic.details.sns, fifo=True)
    )
    text = "its sessions need a FIFO topic, whose name on SNS ends in `.fifo`"
    way_out = "let boto3 publishers give a MessageGroupId and a MessageDeduplicationId"
    topic.findings.append(Finding("note", "topics", text, way_out))


def _subscriptions_of(topic: PlanDraft, drafts: Iterable[PlanDraft]) -> list[PlanDraft]:
    below = f"{topic.source.name}/subscriptions/"
    return [d for d in drafts if d.kind == "subscription" and d.source.name.startswith(below)]


def _leave(topic: PlanDraft, drafts: Iterable[PlanDraft], reason: str, way_out: str) -> None:
    for each in (topic, *_subscriptions_of(topic, drafts)):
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
    name = target.traits.allowed_subscription_name(subscription.name)
    path = subscription_path(topic, there.name if there else name)
    existing = None
    if there is not None:
        if there.definition is None or there.definition.sessions != source.sessions:
            raise QueueExists(
                f"the target's subscription {there.name!r} of {topic!r} differs from the source's "
                "in its sessions or its queue: delete it, or give the topic another name"
            )
        existing = replace(there.definition, name=path)
    draft = _draft(source, path, existing, "subscription", target)
    draft.findings += _changed_name(subscription.name, name, target)
    draft.rules, found = adapt_rules.nearest_rules(subscription.rules, target)
    if there is None or {r.name: r for r in there.rules} == {r.name: r for r in draft.rules}:
        draft.findings += found
    else:
        draft.rules = there.rules
        text = "the subscription has other rules at the target, and keeps those"
        way_out = "change them with `qrt subscription rules`"
        draft.findings.append(Finding("loss", "rules", text, way_out))
    return draft


def _draft(
    source: QueueDefinition,
    name: str,
    existing: QueueDefinition | None,
    kind: Literal["topic", "subscription"],
    target: MigrationEndpoint,
) -> PlanDraft:
    nearest = adapt_definition.nearest_definition(source, name, target)
    chosen = existing or target.traits.nearest_of_kind(kind, source, nearest)
    found = list(adapt_definition.changed_settings(source, chosen, target))
    if existing is None:
        way_out = f"a {kind} on {target.name} allows nothing nearer; the broker takes any setting"
    else:
        way_out = f"the target {kind} is used as it is: change it with `qrt {kind} update`"
    found = [replace(finding, way_out=way_out) for finding in found]
    return PlanDraft(source, chosen, existing is not None, found, kind)


def _as_queue(topic: TopicDefinition) -> QueueDefinition:
    return QueueDefinition(topic.name, max_delivery_count=None, **topic_settings(topic))


async def create_topics(plans: Iterable[QueuePlan], target: MigrationEndpoint) -> None:
    """A topic's plan comes before those of its subscriptions."""
    for plan in plans:
        if plan.kind == "queue" or plan.stays_behind:
            continue
        name = plan.target.name
        try:
            if plan.kind == "topic":
                if not plan.target_exists:
                    definition = TopicDefinition(name, **topic_settings(plan.target))
                    await target.create_topic(definition, plan._details)
                await subscribers.create(plan, target)
            elif not plan.target_exists:
                topic, _, own_name = name.rpartition("/subscriptions/")
                own = replace(plan.target, name=own_name)
                await target.create_subscription(topic, own, plan.rules, plan._details)
        except (InvalidArgument, Unsupported) as error:
            raise type(error)(f"{plan.kind} {name!r}: {error}") from None


def left_behind(plans: Iterable[QueuePlan]) -> list[QueueReport]:
    return [
        QueueReport(plan, left=total(plan.counts), notes=[loss.text for loss in plan.losses])
        for plan in plans
        if plan.stays_behind
    ]
