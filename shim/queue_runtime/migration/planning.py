"""Choosing each queue's target, for a migration and for an import alike."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from queue_runtime._model import validation
from queue_runtime._model.definitions import (
    TOPIC_PREFIX,
    QueueDefinition,
    QueueStats,
    checked_queue_name,
    unlifted,
)
from queue_runtime._model.limits import MAX_MESSAGE_BYTES
from queue_runtime._model.queue_details import NO_DETAILS, QueueDetails
from queue_runtime._model.topics import Rule, Subscription
from queue_runtime._providers.migration import MigrationTraits
from queue_runtime.errors import InvalidArgument, QueueExists
from queue_runtime.migration import adapt_definition
from queue_runtime.migration.adapt_details import same_queue
from queue_runtime.migration.compatibility import Survey
from queue_runtime.migration.endpoint import MigrationEndpoint
from queue_runtime.migration.placement import Placement
from queue_runtime.migration.results import EntityKind, Finding, QueuePlan, SubscribedQueue

Queues = Iterable[str] | Mapping[str, str | None] | None
"""Names, or names with what each is to be called at the target. None is every queue."""

DEFAULT_MAX_MESSAGE_AGE = 300


def chosen_names(queues: Queues) -> dict[str, str | None] | None:
    if queues is None:
        return None
    if isinstance(queues, str):
        raise InvalidArgument("queues must be a list of names, not one string")
    names = dict(queues) if isinstance(queues, Mapping) else dict.fromkeys(queues)
    for name in (*names, *(name for name in names.values() if name is not None)):
        checked_queue_name(name)
    return names


def checked_age(max_message_age: validation.Duration | None) -> float | None:
    return (
        None if max_message_age is None else validation.seconds("max_message_age", max_message_age)
    )


def checked_rate(rate: float | None) -> float | None:
    if rate is not None and not (isinstance(rate, int | float) and 0.001 <= rate <= 1e9):
        raise InvalidArgument(f"rate must be from 0.001 to 10^9 messages a second, not {rate!r}")
    return rate


@dataclass(slots=True)
class PlanDraft:
    source: QueueDefinition
    chosen: QueueDefinition
    exists: bool
    findings: list[Finding]
    kind: EntityKind = "queue"
    rules: Sequence[Rule] = ()
    stays_behind: bool = False
    source_details: QueueDetails = NO_DETAILS
    details: QueueDetails = NO_DETAILS
    dead_letters_go_to: str | None = None
    deferred_go_to: str | None = None
    backlog_goes_to: str | None = None
    source_subscribers: Sequence[Subscription] = ()
    """A topic's subscriptions that deliver to other queues."""
    subscribers: list[SubscribedQueue] = field(default_factory=list)

    def make_room(self, survey: Survey) -> None:
        """Raise a new queue's limits to what the source holds. A queue can be over its own, since
        protocols count sizes differently, settling adds properties, and limits can be lowered."""
        needs = {
            "max_message_bytes": min(survey.largest, MAX_MESSAGE_BYTES),
            "max_messages": survey.kinds.total(),
            "max_bytes": survey.size,
        }
        for setting, need in needs.items():
            if (limit := getattr(self.chosen, setting)) is not None and need > limit:
                raised: dict[str, Any] = {setting: need}
                self.chosen = replace(self.chosen, **raised)
                text = f"{setting} is raised from {limit:,} to {need:,}, so that every message fits"
                way_out = f"lower it afterwards with `qrt {self.kind} update`"
                self.findings.append(Finding("note", "settings", text, way_out))

    def survey(
        self, target: MigrationEndpoint, origin: MigrationTraits | None, max_age: float | None
    ) -> Survey:
        unknown_counts = QueueStats(0, None, 0, None, 0, None)
        return Survey(Placement(self.plan(unknown_counts, (), target), target, origin), max_age)

    def plan(
        self, counts: QueueStats, more: Iterable[Finding], target: MigrationEndpoint
    ) -> QueuePlan:
        notes = (Finding("note", *caveat) for caveat in target.traits.caveats(self.chosen))
        found = [*self.findings]
        if not self.stays_behind:
            takes_messages = self.kind != "topic" or target.traits.schedules_publishes
            found += self._out_of_place(counts, target)
            found += [*more, *notes] if takes_messages else ()
        found.sort(key=lambda finding: ("loss", "unknown", "note").index(finding.level))
        return QueuePlan(
            self.source,
            self.chosen,
            self.exists,
            counts,
            found,
            self.kind,
            self.rules,
            self.stays_behind,
            self.dead_letters_go_to,
            self.deferred_go_to,
            self.source_details,
            self.details,
            self.subscribers,
            self.backlog_goes_to,
        )

    def _out_of_place(self, counts: QueueStats, target: MigrationEndpoint) -> Iterator[Finding]:
        if self.kind == "topic" and counts.scheduled and not target.traits.schedules_publishes:
            text = f"{target.name} cannot schedule a publish, so its scheduled messages stay behind"
            yield Finding("loss", "long schedules", text, "run again once they have been delivered")
        if self.backlog_goes_to is not None:
            yield Finding(
                "loss" if counts.active or counts.locked or counts.scheduled else "note",
                "subscriptions",
                f"{target.name} cannot send to one subscription, so any backlog goes to the queue "
                f"{self.backlog_goes_to!r}",
                "let consumers empty the subscription first, or that queue afterwards",
            )


def draft_named(name: str, queues: list[PlanDraft]) -> PlanDraft | None:
    found = [each for each in queues if same_queue(each.source.name, name)]
    return min(found, key=lambda each: each.source.name != name, default=None)


async def draft(
    source: QueueDefinition, wanted_name: str | None, target: MigrationEndpoint
) -> PlanDraft:
    name = wanted_name or target.traits.allowed_name(
        source.name, source.sessions, target.connection.prefix
    )
    found = []
    if name != (wanted_name or source.name):
        text = f"{target.name} does not allow the name {source.name!r}, so it becomes {name!r}"
        found.append(Finding("loss", "name", text, f"choose the name, as {source.name}={name}"))
    existing = await target.find(name)
    if existing is not None and existing.sessions != source.sessions:
        raise QueueExists(
            f"the target has a queue {name!r} {'with' if existing.sessions else 'without'} "
            f"sessions, unlike the source: choose another name, as {source.name}=NAME"
        )
    if existing is not None:
        details = await target.details(name) or NO_DETAILS
        existing = adapt_definition.with_retention(unlifted(existing), details)
    chosen = existing or adapt_definition.nearest_definition(source, name, target)
    found += adapt_definition.changed_settings(source, chosen, target)
    return PlanDraft(source, chosen, existing is not None, found)


def require_distinct_targets(drafts: Iterable[PlanDraft], target: MigrationEndpoint) -> None:
    taken: dict[str, str] = {}
    for each in drafts:
        if each.stays_behind:
            continue
        name = target.traits.canonical_name(each.chosen.name, each.chosen.sessions, each.exists)
        name = TOPIC_PREFIX + name if each.kind == "topic" else name
        if (other := taken.setdefault(name, each.source.name)) != each.source.name:
            raise InvalidArgument(
                f"{other!r} and {each.source.name!r} would both become {each.chosen.name!r}: "
                f"choose another name, as {each.source.name}=NAME"
            )


async def create_targets(plans: Iterable[QueuePlan], target: MigrationEndpoint) -> None:
    # In name order, since `orders` can be created before `orders.fifo` but not after it.
    ordered = sorted(plans, key=lambda plan: plan.target.name.lower())
    new = {p.target.name: p for p in ordered if p.kind == "queue" and not p.target_exists}

    async def create(name: str | None) -> None:
        if name is not None and (plan := new.pop(name, None)):
            await create(plan._details.dead_letter_queue)
            await create(plan._details.forward_to)
            await target.create(plan.target, plan._details)

    for name in list(new):
        await create(name)
