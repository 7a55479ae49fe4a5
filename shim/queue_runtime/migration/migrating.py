"""`plan` and `migrate`."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import replace
from math import inf

from queue_runtime._client.client import Client
from queue_runtime._model import validation
from queue_runtime._model.definitions import QueueStats
from queue_runtime._model.validation import Duration
from queue_runtime._providers.protocol import Source
from queue_runtime.migration import compatibility, identity, planning, tasks
from queue_runtime.migration.endpoint import Side
from queue_runtime.migration.items import Kind
from queue_runtime.migration.moving import QueueMove, Settings
from queue_runtime.migration.origins import Origin, ProviderOrigin
from queue_runtime.migration.planning import DEFAULT_MAX_MESSAGE_AGE, Draft, Queues
from queue_runtime.migration.reader_source import ReaderSource
from queue_runtime.migration.results import Finding, QueuePlan, QueueReport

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
    sides = await Side.of(source), await Side.of(target)
    planned = await _plan(*sides, queues, planning.checked_age(max_message_age), survey=True)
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
    """Move queues, and return a report on each. Running it again moves whatever is left.

    With `follow` it goes on until `stop` is set. `on_progress` gets a queue's report, the same
    object each time, whenever that changes.
    """
    settings = Settings(
        parallel=validation.whole_number("parallel", parallel, 1, MAX_PARALLEL),
        follow=follow,
        wait=None if wait is None else validation.seconds("wait", wait),
        accept_losses=accept_losses,
        pace=tasks.Pace(planning.checked_rate(rate)),
        watch=on_progress or (lambda report: None),
    )
    stop = stop or asyncio.Event()
    old, new = await Side.of(source, stop), await Side.of(target, stop)
    max_age = planning.checked_age(max_message_age)
    planned = await _plan(old, new, queues, max_age, survey=not accept_losses)
    plans = [queue_plan for _, queue_plan in planned]
    if not accept_losses:
        planning.require_no_losses(plans)
    await identity.require_other_services(plans, old, new)
    await planning.create_targets(plans, new)
    if follow:
        old.outage_seconds = new.outage_seconds = inf
    reports = [QueueReport(queue_plan) for queue_plan in plans]
    moves = []
    for (origin, _), report in zip(planned, reports, strict=True):
        moves.append(QueueMove(origin, new, report, settings))
        settings.watch(report)
    await tasks.for_each(moves, len(moves) if follow else QUEUES_AT_ONCE, QueueMove.run)
    return reports


async def open_origins(source: Side, queues: Queues) -> list[tuple[Origin, str | None]]:
    """Each source queue, and the name that it was given for the target."""
    names = planning.chosen_names(queues)
    if names is None:
        listed = await source.client.list_queues()
        names = {each.name: None for each in listed if identity.PROBE not in each.name}
    return [(await _open_origin(source, name), wanted) for name, wanted in names.items()]


async def _open_origin(source: Side, name: str) -> Origin:
    queue = source.connection.full_name(name)
    if reader := await source.ask(lambda _: source.traits.open_reader(queue)):
        return ReaderSource(source, name, reader)
    return ProviderOrigin(source, replace(await source.client.get_queue(name), name=name))


async def _plan(
    source: Side, target: Side, queues: Queues, max_age: float | None, *, survey: bool
) -> list[tuple[Origin, QueuePlan]]:
    drafts = {
        origin: await planning.draft(origin.definition, wanted, target)
        for origin, wanted in await open_origins(source, queues)
    }
    planning.require_distinct_targets(drafts.values(), target)
    identity.require_other_addresses(list(drafts.values()), source, target)
    return [
        (origin, await _plan_queue(origin, draft, target, max_age, survey))
        for origin, draft in drafts.items()
    ]


async def _plan_queue(
    origin: Origin, draft: Draft, target: Side, max_age: float | None, survey: bool
) -> QueuePlan:
    source = origin.side
    counts = await source.provider.stats(origin.queue)
    found: list[Finding] = []
    if no_survey := source.traits.no_survey:
        found += compatibility.unknowns(no_survey, max_age)
    elif survey:
        seen = compatibility.Survey(draft.source, draft.chosen, target, max_age)
        for dead in (False, True):
            async for page in source.pages(Source(origin.queue, dead)):
                for parcel in page:
                    seen.add(parcel)
        found += seen.findings()
        if counts.deferred is None:
            deferred = seen.kinds[Kind.DEFERRED]
            counts = replace(counts, active=max(0, counts.active - deferred), deferred=deferred)
    found += _out_of_reach(origin, counts)
    has_state = source.capabilities.supports("session_state")
    keeps_long = "retention_seconds" not in source.capabilities.limits
    found += compatibility.missing_features(draft.source, counts, has_state, keeps_long, target)
    return draft.plan(counts, found, target)


def _out_of_reach(origin: Origin, counts: QueueStats) -> Iterator[Finding]:
    if others := origin.shares_dead_letters_with:
        yield Finding(
            "loss" if counts.dead_lettered else "note",
            "dead letters",
            f"its dead-letter queue also serves {others[0]!r}, so the dead letters stay",
            "migrate that queue by its own name",
        )
    if origin.lacks_its_state:
        yield Finding(
            "loss",
            "session state",
            "it was made with a state broker, and the messages and state held there stay behind",
            "give the source that broker (--from-state)",
        )
