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
from queue_runtime.migration import compatibility, identity, planning, tasks, topics
from queue_runtime.migration.endpoint import MigrationEndpoint
from queue_runtime.migration.items import Kind
from queue_runtime.migration.moving import MoveOptions, QueueMove
from queue_runtime.migration.planning import DEFAULT_MAX_MESSAGE_AGE, PlanDraft, Queues
from queue_runtime.migration.reader_queue import ReaderQueue
from queue_runtime.migration.results import Finding, QueuePlan, QueueReport
from queue_runtime.migration.source_queue import ProviderQueue, SourceQueue

QUEUES_AT_ONCE = 4
DEFAULT_PARALLEL = 16
MAX_PARALLEL = 256


async def plan(
    source: Client,
    target: Client,
    queues: Queues = None,
    *,
    max_message_age: Duration | None = DEFAULT_MAX_MESSAGE_AGE,
) -> list[QueuePlan]:
    """What `migrate` would do with each queue. This changes nothing and receives nothing."""
    endpoints = await MigrationEndpoint.of(source), await MigrationEndpoint.of(target)
    planned = await _plan(*endpoints, queues, planning.checked_age(max_message_age), survey=True)
    return [queue_plan for _, queue_plan in planned]


async def migrate(
    source: Client,
    target: Client,
    queues: Queues = None,
    *,
    accept_losses: bool = False,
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
    object each time, whenever that changes.
    """
    options = MoveOptions(
        parallel=validation.whole_number("parallel", parallel, 1, MAX_PARALLEL),
        follow=follow,
        wait=None if wait is None else validation.seconds("wait", wait),
        accept_losses=accept_losses,
        limiter=tasks.RateLimiter(planning.checked_rate(rate)),
        on_progress=on_progress or (lambda report: None),
    )
    stop = stop or asyncio.Event()
    old, new = await MigrationEndpoint.of(source, stop), await MigrationEndpoint.of(target, stop)
    max_age = planning.checked_age(max_message_age)
    planned = await _plan(old, new, queues, max_age, survey=not accept_losses)
    plans = [queue_plan for _, queue_plan in planned]
    if not accept_losses:
        planning.require_no_losses(plans)
    await identity.require_other_services(plans, old, new)
    await planning.create_targets(plans, new)
    await topics.create_topics(plans, new)
    if follow:
        old.outage_seconds = new.outage_seconds = inf
    reports: list[QueueReport] = []
    first: list[QueueMove] = []
    rest: list[QueueMove] = []
    for source_queue, queue_plan in planned:
        if not queue_plan.stays_behind:
            reports.append(report := QueueReport(queue_plan))
            # Until a topic is empty, its messages can fall due and add to the subscriptions.
            moves = first if queue_plan.kind == "topic" and not follow else rest
            moves.append(QueueMove(source_queue, new, report, options))
            options.on_progress(report)
    for moves in filter(None, (first, rest)):
        await tasks.for_each(moves, len(moves) if follow else QUEUES_AT_ONCE, QueueMove.run)
    return reports + topics.left_behind(plans)


async def open_source_queues(
    source: MigrationEndpoint, queues: Queues
) -> list[tuple[SourceQueue, str | None]]:
    """Each source queue, and the name that it was given for the target."""
    names = planning.chosen_names(queues)
    if names is None:
        listed = await source.client.list_queues()
        names = {each.name: None for each in listed if identity.PROBE not in each.name}
    return [(await _open_source_queue(source, name), wanted) for name, wanted in names.items()]


async def _open_source_queue(source: MigrationEndpoint, name: str) -> SourceQueue:
    queue = source.connection.full_name(name)
    if reader := await source.call_with_retries(lambda _: source.traits.open_reader(queue)):
        return ReaderQueue(source, name, reader)
    return ProviderQueue(source, replace(await source.client.get_queue(name), name=name))


async def _plan(
    source: MigrationEndpoint,
    target: MigrationEndpoint,
    queues: Queues,
    max_age: float | None,
    *,
    survey: bool,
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
    topics.leave_clashing_topics(drafts.values())
    planning.require_distinct_targets(drafts.values(), target)
    identity.require_other_addresses(list(drafts.values()), source, target)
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
    counts = await source.provider.stats(source_queue.queue)
    found: list[Finding] = []
    if no_survey := source.traits.no_survey:
        found += compatibility.unknowns(no_survey, max_age)
    elif survey and not draft.stays_behind:
        seen = compatibility.Survey(draft.source, draft.chosen, target, max_age)
        for dead in (False, True):
            async for page in source.pages(Source(source_queue.queue, dead)):
                for item in page:
                    seen.add(item)
        found += seen.findings()
        if counts.deferred is None:
            deferred = seen.kinds[Kind.DEFERRED]
            counts = replace(counts, active=max(0, counts.active - deferred), deferred=deferred)
    found += _out_of_reach(source_queue, counts)
    has_state = source.capabilities.supports("session_state")
    keeps_long = "retention_seconds" not in source.capabilities.limits
    found += compatibility.missing_features(draft.source, counts, has_state, keeps_long, target)
    return draft.plan(counts, found, target)


def _out_of_reach(source_queue: SourceQueue, counts: QueueStats) -> Iterator[Finding]:
    if others := source_queue.shares_dead_letters_with:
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
