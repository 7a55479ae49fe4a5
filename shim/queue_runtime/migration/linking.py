"""Finishing the drafts of a plan, once it is known what every queue is called at the target."""

import contextlib
from collections.abc import Collection

from msgspec.structs import replace

from queue_runtime._model.queue_details import NO_DETAILS
from queue_runtime._providers.migration import MigrationTraits
from queue_runtime.errors import InvalidArgument
from queue_runtime.migration import adapt_details, placement
from queue_runtime.migration.adapt_details import LINKS
from queue_runtime.migration.endpoint import MigrationEndpoint
from queue_runtime.migration.items import Kind
from queue_runtime.migration.planning import PlanDraft, draft_named
from queue_runtime.migration.results import Finding, handle_name


async def finish(
    drafts: Collection[PlanDraft],
    target: MigrationEndpoint,
    origin: MigrationTraits | None,
    *,
    in_place: bool,
) -> None:
    """Choose each queue's details, and the queues beside it. `origin` is None for a file."""
    await target.learn_release()
    queues = [draft for draft in drafts if draft.kind == "queue"]
    for draft in drafts:
        if draft.stays_behind:
            continue
        await _choose_details(draft, queues, target)
        at_source = (origin or MigrationTraits()).read_back_definition(
            draft.source, draft.source_details
        )
        draft.findings += adapt_details.unseen_settings(
            draft.chosen, draft.details, at_source, target.traits
        )
        if hidden := target.traits.hides_messages:
            draft.findings.append(Finding("loss", *hidden))
        if draft.kind != "topic":
            await _choose_side_queues(draft, target, in_place)


async def _choose_details(
    draft: PlanDraft, queues: list[PlanDraft], target: MigrationEndpoint
) -> None:
    if draft.kind == "queue":
        # Its source may be a subscription, but a queue has no rules that could fail.
        draft.source_details = replace(draft.source_details, dead_letter_on_rule_error=True)
    renamed = {
        link: name
        for link in LINKS
        if getattr(draft.source_details, link)
        and (name := await _linked_name(draft, link, queues, target))
    }
    way_out = f"set up its equivalent on {target.name} afterwards, if there is one"
    if draft.exists:
        draft.details = await target.details(handle_name(draft, draft.chosen)) or NO_DETAILS
        way_out = f"the target {draft.kind} exists, and is used as it is: change it there"
    elif not target.keeps_details:
        way_out = "upgrade the target's server"
    else:
        held = {
            "queue": target.traits.held_details,
            "topic": target.traits.held_topic_details,
            "subscription": target.traits.held_subscription_details,
        }[draft.kind]
        wanted = replace(draft.source_details, **dict.fromkeys(LINKS) | renamed)
        draft.details = held(draft.chosen, wanted)
    draft.findings += adapt_details.changed_details(
        draft.source_details, draft.details, renamed, way_out
    )


async def _linked_name(
    draft: PlanDraft, link: str, queues: list[PlanDraft], target: MigrationEndpoint
) -> str | None:
    """The target's name for the queue that a link leads to. None if it cannot lead there."""
    name, definition = getattr(draft.source_details, link), None
    if (other := draft_named(name, queues)) is None:
        with contextlib.suppress(InvalidArgument):
            definition = await target.find(name)
    elif other.exists or not _leads_to(other, draft, queues):
        definition = other.chosen
    if definition is None:
        return None
    must_match = target.traits.has_sessions_only_on_session_queues
    return None if must_match and definition.sessions != draft.chosen.sessions else definition.name


def _leads_to(start: PlanDraft, end: PlanDraft, queues: list[PlanDraft]) -> bool:
    """A queue is created after those that it leads to, so links that form a ring are left out."""
    reached = [start]
    for draft in reached:
        for name in filter(None, (getattr(draft.source_details, link) for link in LINKS)):
            if (other := draft_named(name, queues)) and all(other is not r for r in reached):
                reached.append(other)
    return any(draft is end for draft in reached)


async def _choose_side_queues(draft: PlanDraft, target: MigrationEndpoint, in_place: bool) -> None:
    chosen, traits = draft.chosen, target.traits
    existing = target.full_name(chosen.name) if draft.exists else None
    may_be_seen = traits.receives_to_place and not in_place
    if may_be_seen or not await traits.has_dead_letters(chosen, draft.details, existing):
        draft.dead_letters_go_to = placement.side_queue_name(
            chosen.name, Kind.DEAD_LETTER, chosen.sessions, target
        )
    if may_be_seen or not target.capabilities.supports("defer"):
        draft.deferred_go_to = placement.side_queue_name(
            chosen.name, Kind.DEFERRED, chosen.sessions, target
        )
