"""Loading an export file, after all of it has been checked."""

import contextlib
import os
import secrets
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from queue_runtime._client.client import Client
from queue_runtime._model.definitions import QueueDefinition, QueueStats
from queue_runtime._model.limits import MAX_MESSAGE_BYTES
from queue_runtime._model.queue_details import NO_DETAILS
from queue_runtime._model.validation import Duration
from queue_runtime.errors import QueueError, QueueNotFound
from queue_runtime.migration import compatibility, linking, planning, tasks, topics
from queue_runtime.migration.archive import Reader, SessionState
from queue_runtime.migration.endpoint import MigrationEndpoint
from queue_runtime.migration.exporting import File
from queue_runtime.migration.items import Item, Kind
from queue_runtime.migration.losses import Accepted, AcceptLosses
from queue_runtime.migration.migrating import DEFAULT_PARALLEL
from queue_runtime.migration.placement import Placement
from queue_runtime.migration.planning import DEFAULT_MAX_MESSAGE_AGE, Queues
from queue_runtime.migration.results import QueuePlan, QueueReport, handle_name, total
from queue_runtime.migration.target_writer import BATCH_BYTES, TargetWriter


async def plan_import(
    target: Client,
    file: File,
    queues: Queues = None,
    *,
    max_message_age: Duration | None = DEFAULT_MAX_MESSAGE_AGE,
    fresh: bool = False,
    in_place: bool = False,
) -> list[QueuePlan]:
    """Check a file, and say what `import_queues` would do with it. This changes nothing."""
    endpoint = await MigrationEndpoint.of(target)
    with _reading(file, endpoint, fresh) as reader:
        return await _plan(
            reader, endpoint, queues, planning.checked_age(max_message_age), in_place
        )


async def import_queues(
    target: Client,
    file: File,
    queues: Queues = None,
    *,
    accept_losses: AcceptLosses = False,
    in_place: bool = False,
    max_message_age: Duration | None = DEFAULT_MAX_MESSAGE_AGE,
    fresh: bool = False,
    rate: float | None = None,
    on_progress: Callable[[QueueReport], None] | None = None,
) -> list[QueueReport]:
    """Create a file's queues and fill them. A bad line raises `InvalidArgument` before that.

    With `fresh` the messages count as newly sent: their time to live starts again, an earlier
    import does not make them repeats, and session state is overwritten.
    """
    endpoint = await MigrationEndpoint.of(target)
    accepted = Accepted(accept_losses)
    limiter = tasks.RateLimiter(planning.checked_rate(rate))
    on_progress = on_progress or (lambda report: None)
    with _reading(file, endpoint, fresh) as reader:
        max_age = planning.checked_age(max_message_age)
        plans = await _plan(reader, endpoint, queues, max_age, in_place)
        accepted.require(plans)
        await planning.create_targets(plans, endpoint)
        await topics.create_topics(plans, endpoint)
        imports = {}
        for plan in (plan for plan in plans if not plan.stays_behind):
            report = QueueReport(plan)
            writer = TargetWriter(
                Placement(plan, endpoint),
                report,
                limiter,
                on_progress,
                accepted=accepted,
                waits_for_room=False,
            )
            imports[handle_name(plan, plan.source)] = _QueueImport(report, writer, fresh)
            on_progress(report)
        # In place, Service Bus needs to receive dead letters and deferred messages, so they go
        # first, while there is no backlog.
        for kinds in ((None, Kind.DEAD_LETTER, Kind.DEFERRED), (Kind.WAITING, Kind.SCHEDULED)):
            await _send(reader, imports, kinds)
    for queue_import in imports.values():
        await queue_import.reconcile()
        on_progress(queue_import.report)
    return [queue_import.report for queue_import in imports.values()] + topics.left_behind(plans)


@dataclass(slots=True)
class _QueueImport:
    report: QueueReport
    writer: TargetWriter
    replaces_state: bool

    async def send(self, batch: list[Item | SessionState]) -> None:
        if self.report.error is not None:
            return
        states = {each.session_id: each for each in batch if isinstance(each, SessionState)}
        try:
            if self.writer.moves_state:
                await tasks.for_each(states.values(), DEFAULT_PARALLEL, self._send_state)
            await self.writer.deliver([each for each in batch if isinstance(each, Item)], [])
        except QueueError as error:
            self.report.error = str(error)

    async def _send_state(self, each: SessionState) -> None:
        await self.writer.deliver_state(each.session_id, each.state, replace=self.replaces_state)

    async def reconcile(self) -> None:
        report = self.report
        states = sum(refusal.message_id is None for refusal in report.refusals)
        report.left = total(report.plan.counts) - report.moved - report.repeats + states
        await self.writer.finish()


async def _send(
    reader: Reader, imports: dict[str, _QueueImport], kinds: Collection[Kind | None]
) -> None:
    """Send the records of these kinds, in the file's order. None stands for session state."""
    batch: list[Item | SessionState] = []
    current, size = None, 0
    for queue, record in reader.records():
        if not isinstance(record, Item | SessionState) or not (queue_import := imports.get(queue)):
            continue
        if (record.kind if isinstance(record, Item) else None) not in kinds:
            continue
        if current and (
            queue_import is not current
            or len(batch) >= queue_import.writer.batch
            or size > BATCH_BYTES
        ):
            await current.send(batch)
            batch, size = [], 0
        current = queue_import
        batch.append(record)
        size += record.size if isinstance(record, Item) else len(record.state)
    if current:
        await current.send(batch)


async def _plan(
    reader: Reader, target: MigrationEndpoint, queues: Queues, max_age: float | None, in_place: bool
) -> list[QueuePlan]:
    names = planning.chosen_names(queues)
    drafts: dict[str, planning.PlanDraft] = {}
    states: Counter[str] = Counter()
    for queue, record in reader.records():
        if isinstance(record, QueueDefinition | topics.TopicLayout):
            for name, draft in (await _drafts(record, names, target)).items():
                drafts[name] = draft
                draft.source_details = reader.details.get(name, NO_DETAILS)
        elif isinstance(record, SessionState):
            states[queue] += 1
    found = {draft.source.name for draft in drafts.values()}
    if missing := [name for name in names or () if name not in found]:
        raise QueueNotFound(f"the file has no queue named {missing[0]!r}")
    topics.leave_clashing_topics(drafts.values(), target)
    planning.require_distinct_targets(drafts.values(), target)
    await linking.finish(drafts.values(), target, None, in_place=in_place)
    await topics.finish(drafts.values(), target)
    surveys = {name: draft.survey(target, None, max_age) for name, draft in drafts.items()}
    for name, draft in drafts.items():
        if target.traits.accepts_any_limits and not draft.exists:
            surveys[name].size_limit = MAX_MESSAGE_BYTES
    for queue, record in reader.records():
        if isinstance(record, Item) and queue in surveys:
            surveys[queue].add(record)
    plans = []
    for queue, draft in drafts.items():
        if target.traits.accepts_any_limits and not draft.exists:
            draft.make_room(surveys[queue])
        waiting, scheduled, deferred, dead = (surveys[queue].kinds[kind] for kind in Kind)
        counts = QueueStats(waiting, 0, scheduled, deferred, dead, None)
        lacking = compatibility.missing_features(
            surveys[queue].placement, counts, states[queue] > 0, True
        )
        plans.append(draft.plan(counts, [*surveys[queue].findings(), *lacking], target))
    return plans


async def _drafts(
    record: QueueDefinition | topics.TopicLayout,
    names: topics.Names | None,
    target: MigrationEndpoint,
) -> dict[str, planning.PlanDraft]:
    """The drafts for those of a line's definitions that were chosen."""
    wanted = names or {}
    if isinstance(record, QueueDefinition):
        queues = {record.name: record}
    elif topics.is_chosen(record.name, names):
        return await topics.drafts_for(record, wanted.get(record.name), target)
    else:
        queues = record.queues()
    return {
        name: await planning.draft(definition, wanted.get(name), target)
        for name, definition in queues.items()
        if names is None or name in names
    }


@contextlib.contextmanager
def _reading(file: File, target: MigrationEndpoint, fresh: bool) -> Iterator[Reader]:
    """The file is read more than once, so a stream is copied to disk first."""
    with contextlib.ExitStack() as stack:
        is_path = isinstance(file, str | os.PathLike)
        stream = (
            stack.enter_context(open(file, "rb")) if isinstance(file, str | os.PathLike) else file
        )
        if not (is_path and stream.seekable()):
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, copy)
            stream = copy
        yield Reader(stream, target.now(), secrets.token_hex(16) if fresh else None)
