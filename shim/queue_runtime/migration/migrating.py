"""Planning and running a migration between two providers."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import replace
from math import inf

from queue_runtime._client.client import Client
from queue_runtime._model import validation
from queue_runtime._model.arguments import Source
from queue_runtime._model.definitions import QueueStats
from queue_runtime._model.validation import Duration
from queue_runtime.migration import compatibility, identity, linking, planning, tasks, topics
from queue_runtime.migration.adapt_details import same_queue
from queue_runtime.migration.endpoint import MigrationEndpoint
from queue_runtime.migration.items import Kind
from queue_runtime.migration.losses import Accepted, AcceptLosses
from queue_runtime.migration.moving import MoveOptions, QueueMove
from queue_runtime.migration.planning import DEFAULT_MAX_MESSAGE_AGE, PlanDraft, Queues
from queue_runtime.migration.results import Finding, QueuePlan, QueueReport
from queue_runtime.migration.source_queue import SourceQueue
from queue_runtime.migration.sources import open_source_queues

QUEUES_AT_ONCE = 4
DEFAULT_PARALLEL = 16
MAX_PARALLEL = 256


async def plan(
    source: Client,
    target: Client,
    queues: Queues = None,
    *,
    max_message_age: Duration | None = DEFAULT_MAX_MESSAGE_AGE,
    in_place: bool = False,
) -> list[QueuePlan]:
    """What `migrate` would do with each queue. This changes nothing and receives nothing."""
    endpoints = await MigrationEndpoint.of(source), await MigrationEndpoint.of(target)
    planned = await _plan(
        *endpoints, queues, planning.checked_age(max_message_age), survey=True, in_place=in_place
    )
    return [queue_plan for _, queue_plan in planned]


async def migrate(
    source: Client,
    target: Client,
    queues: Queues = None,
    *,
    accept_losses: AcceptLosses = False,
    in_place: bool = False,
    max_message_age: Duration | None = DEFAULT_MAX_MESSAGE_AGE,
    rate: float | None = None,
    parallel: int = DEFAULT_PARALLEL,
    wait: Duration | None = None,
    follow: bool = False,
    stop: asyncio.Event | None = None,
    on_progress: Callable[[QueueReport], None] | None = None,
) -> list[QueueReport]:
    """Move queues and topics, and return a report on each. Running it again moves whatever is left.

    With `follow` it goes on until `stop` is set. `on_progress` gets a queue's report, the same
    object each time, whenever that changes. `in_place` promises that no consumer runs at the
    target, so that Service Bus can be given dead letters and deferred messages as such.
    """
    options = MoveOptions(
        parallel=validation.whole_number("parallel", parallel, 1, MAX_PARALLEL),
        follow=follow,
        wait=None if wait is None else validation.seconds("wait", wait),
        accepted=Accepted(accept_losses),
        limiter=tasks.RateLimiter(planning.checked_rate(rate)),
        on_progress=on_progress or (lambda report: None),
    )
    stop = stop or asyncio.Event()
    old, new = await MigrationEndpoint.of(source, stop), await MigrationEndpoint.of(target, stop)
    max_age = planning.checked_age(max_message_age)
    planned = await _plan(
        old, new, queues, max_age, survey=not options.accepted.everything, in_place=in_place
    )
    plans = [queue_plan for _, queue_plan in planned]
    options.accepted.require(plans)
    await identity.require_other_services(plans, old, new)
    await planning.create_targets(plans, new)
    await topics.create_topics(plans, new)
    if follow:
        old.outage_seconds = new.outage_seconds = inf
    reports: list[QueueReport] = []
    stages: list[list[QueueMove]] = [[], [], []]
    fed = [name for each, _ in planned if (name := each.details.dead_letter_queue)]
    for source_queue, queue_plan in planned:
        if not queue_plan.stays_behind:
            reports.append(report := QueueReport(queue_plan))
            # Until it is empty, a topic adds to its subscriptions, and a queue to its dead letters.
            is_fed = any(same_queue(source_queue.name, name) for name in fed)
            stage = 0 if follow or queue_plan.kind == "topic" else 1 + is_fed
            stages[stage].append(QueueMove(source_queue, new, report, options))
            options.on_progress(report)
    for moves in filter(None, stages):
        await tasks.for_each(moves, len(moves) if follow else QUEUES_AT_ONCE, QueueMove.run)
    return reports + topics.left_behind(plans)


async def _plan(
    source: MigrationEndpoint,
    target: MigrationEndpoint,
    queues: Queues,
    max_age: float | None,
    *,
    survey: bool,
    in_place: bool,
) -> list[tuple[SourceQueue, QueuePlan]]:
    names = planning.chosen_names(queues)
    source_topics, queue_names = await topics.open_topics(source, names)
    drafts = {
        source_queue: await planning.draft(source_queue.definition, wanted, target)
        for source_queue, wanted in await open_source_queues(source, queue_names)
    }
    for topic in source_topics:
        wanted = (names or {}).get(topic.layout.name)
        found = await topics.drafts_for(topic.layout, wanted, target)
        drafts |= {each: found[each.name] for each in (topic.schedule, *topic.backlogs)}
    for source_queue, draft in drafts.items():
        draft.source_details = source_queue.details
    topics.leave_clashing_topics(drafts.values(), target)
    planning.require_distinct_targets(drafts.values(), target)
    identity.require_other_addresses(list(drafts.values()), source, target)
    await linking.finish(drafts.values(), target, source.traits, in_place=in_place)
    await topics.finish(drafts.values(), target)
    return [
        (source_queue, await _plan_queue(source_queue, draft, target, max_age, survey))
        for source_queue, draft in drafts.items()
    ]


async def _plan_queue(
    source_queue: SourceQueue,
    draft: PlanDraft,
    target: MigrationEndpoint,
    max_age: float | None,
    survey: bool,
) -> QueuePlan:
    source = source_queue.endpoint
    counts = await source_queue.stats()
    seen = draft.survey(target, source.traits, max_age)
    found: list[Finding] = []
    if no_survey := source.traits.no_survey:
        if draft.kind != "topic":
            found += compatibility.unknowns(no_survey, seen.placement, max_age)
    elif survey and not draft.stays_behind:
        for dead in (False, True):
            async for page in source.pages(Source(source_queue.queue, dead)):
                for item in page:
                    seen.add(item)
        found += seen.findings()
        if counts.deferred is None:
            deferred = seen.kinds[Kind.DEFERRED]
            counts = replace(counts, active=max(0, counts.active - deferred), deferred=deferred)
    found += _out_of_reach(source_queue, counts)
    found += _about_the_source(source_queue)
    found += _lost_dead_letter_queue(source_queue, seen.placement.plan, target)
    has_state = source.capabilities.supports("session_state")
    keeps_long = "retention_seconds" not in source.capabilities.limits
    found += compatibility.missing_features(seen.placement, counts, has_state, keeps_long)
    return draft.plan(counts, found, target)


def _out_of_reach(source_queue: SourceQueue, counts: QueueStats) -> Iterator[Finding]:
    others = source_queue.shares_dead_letters_with
    if others and not source_queue.moves_dead_letter_queue:
        yield Finding(
            "loss" if counts.dead_lettered else "note",
            "dead letters",
            f"its dead-letter queue also serves {others[0]!r}, so the dead letters stay",
            "migrate that queue by its own name",
        )
    if source_queue.lacks_its_state:
        yield Finding(
            "loss",
            "session state",
            "it was made with a state broker, and the messages and state held there stay behind",
            "give the source that broker (--from-state)",
        )


def _lost_dead_letter_queue(
    source_queue: SourceQueue, plan: QueuePlan, target: MigrationEndpoint
) -> Iterator[Finding]:
    """The one that this library made on SQS is part of its queue, and does not move by its name."""
    name, sdk = source_queue.sdk_dead_letter_queue, source_queue.endpoint.traits.sdk
    if name and not source_queue.details.dead_letter_queue and target.traits.sdk != sdk:
        text = f"the target gets no queue {name!r}, so {sdk} programs that read it by name fail"
        way_out = f"let them read the dead letters of {plan.target.name!r}"
        if plan.dead_letters_go_to:
            way_out += f", and the moved ones from {plan.dead_letters_go_to!r}"
        yield Finding("note", "dead-letter queue", text, way_out)


def _about_the_source(source_queue: SourceQueue) -> Iterator[Finding]:
    limit = source_queue.definition.max_delivery_count
    if source_queue.was_left_lifted:
        text = (
            f"an earlier run did not finish, so the source's max_delivery_count of {limit} is "
            "lifted while what it left moves"
        )
        yield Finding("note", "delivery limit", text, "the run that empties the queue puts it back")
    elif limit == 1:
        text = (
            "the source's max_delivery_count of 1 is lifted for the whole run, so a cloud's SDK "
            "that creates the queue meanwhile can find it changed"
        )
        yield Finding("note", "delivery limit", text, "raise it to 2 first")
    if not source_queue.knows_details:
        text = "the source's server is too old to give what only SQS or Service Bus programs set"
        yield Finding("unknown", "settings", text, "upgrade that server first")
    if source_queue.moves_dead_letter_queue:
        text = (
            f"its dead letters are in {source_queue.details.dead_letter_queue!r}, which moves too"
        )
        yield Finding("note", "dead letters", text, "read them from that queue at the target")
