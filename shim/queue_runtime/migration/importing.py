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
from queue_runtime._model.validation import Duration
from queue_runtime.errors import QueueError, QueueNotFound
from queue_runtime.migration import compatibility, planning, tasks
from queue_runtime.migration.archive import Reader, SessionState
from queue_runtime.migration.endpoint import Side
from queue_runtime.migration.exporting import File
from queue_runtime.migration.items import Kind, Parcel
from queue_runtime.migration.migrating import DEFAULT_PARALLEL
from queue_runtime.migration.planning import DEFAULT_MAX_MESSAGE_AGE, Queues
from queue_runtime.migration.results import QueuePlan, QueueReport, total
from queue_runtime.migration.target_writer import BATCH_BYTES, Courier


async def plan_import(
    target: Client,
    file: File,
    queues: Queues = None,
    *,
    max_message_age: Duration | None = DEFAULT_MAX_MESSAGE_AGE,
    fresh: bool = False,
) -> list[QueuePlan]:
    """Check a file, and say what `import_queues` would do with it. This changes nothing."""
    side = await Side.of(target)
    with _reading(file, side, fresh) as reader:
        return await _plan(reader, side, queues, planning.checked_age(max_message_age))


async def import_queues(
    target: Client,
    file: File,
    queues: Queues = None,
    *,
    accept_losses: bool = False,
    max_message_age: Duration | None = DEFAULT_MAX_MESSAGE_AGE,
    fresh: bool = False,
    rate: float | None = None,
    on_progress: Callable[[QueueReport], None] | None = None,
) -> list[QueueReport]:
    """Create a file's queues and fill them. A bad line raises `InvalidArgument` before that.

    With `fresh` the messages count as newly sent: their time to live starts again, an earlier
    import does not make them repeats, and session state is overwritten.
    """
    side, pace = await Side.of(target), tasks.Pace(planning.checked_rate(rate))
    watch = on_progress or (lambda report: None)
    with _reading(file, side, fresh) as reader:
        plans = await _plan(reader, side, queues, planning.checked_age(max_message_age))
        if not accept_losses:
            planning.require_no_losses(plans)
        await planning.create_targets(plans, side)
        loads = {}
        for plan in plans:
            report = QueueReport(plan)
            courier = Courier(side, report, pace, watch, waits_for_room=False)
            loads[plan.source.name] = _Load(report, courier, fresh)
            watch(report)
        # In the order of a migration, and for its reasons.
        for kinds in ((None, Kind.DEAD_LETTER, Kind.DEFERRED), (Kind.WAITING, Kind.SCHEDULED)):
            await _send(reader, loads, kinds)
    for load in loads.values():
        await load.reconcile(target)
        watch(load.report)
    return [load.report for load in loads.values()]


@dataclass(slots=True)
class _Load:
    report: QueueReport
    courier: Courier
    replaces_state: bool

    async def send(self, batch: list[Parcel | SessionState]) -> None:
        if self.report.error is not None:
            return
        states = {each.session_id: each for each in batch if isinstance(each, SessionState)}
        try:
            if self.courier.carries_state:
                await tasks.for_each(states.values(), DEFAULT_PARALLEL, self._send_state)
            await self.courier.deliver([each for each in batch if isinstance(each, Parcel)], [])
        except QueueError as error:
            self.report.error = str(error)

    async def _send_state(self, each: SessionState) -> None:
        await self.courier.deliver_state(each.session_id, each.state, replace=self.replaces_state)

    async def reconcile(self, target: Client) -> None:
        report = self.report
        states = sum(refusal.message_id is None for refusal in report.refusals)
        report.left = total(report.plan.counts) - report.moved - report.repeats + states
        with contextlib.suppress(QueueError):
            report.at_target = total(await target.queue(report.plan.target.name).stats())


async def _send(reader: Reader, loads: dict[str, _Load], kinds: Collection[Kind | None]) -> None:
    """Send the records of these kinds, in the file's order. None stands for session state."""
    batch: list[Parcel | SessionState] = []
    current, size = None, 0
    for queue, item in reader.records():
        if isinstance(item, QueueDefinition) or (load := loads.get(queue)) is None:
            continue
        if (item.kind if isinstance(item, Parcel) else None) not in kinds:
            continue
        if current and (
            load is not current or len(batch) >= load.courier.batch or size > BATCH_BYTES
        ):
            await current.send(batch)
            batch, size = [], 0
        current = load
        batch.append(item)
        size += item.size if isinstance(item, Parcel) else len(item.state)
    if current:
        await current.send(batch)


async def _plan(
    reader: Reader, target: Side, queues: Queues, max_age: float | None
) -> list[QueuePlan]:
    names = planning.chosen_names(queues)
    drafts: dict[str, planning.Draft] = {}
    surveys: dict[str, compatibility.Survey] = {}
    states: Counter[str] = Counter()
    for queue, item in reader.records():
        if names is not None and queue not in names:
            continue
        if isinstance(item, QueueDefinition):
            drafts[queue] = await planning.draft(item, (names or {}).get(queue), target)
            surveys[queue] = compatibility.Survey(item, drafts[queue].chosen, target, max_age)
            if target.traits.accepts_any_limits and not drafts[queue].exists:
                surveys[queue].raise_size_limit(MAX_MESSAGE_BYTES)
        elif isinstance(item, Parcel):
            surveys[queue].add(item)
        else:
            states[queue] += 1
    if missing := [name for name in names or () if name not in drafts]:
        raise QueueNotFound(f"the file has no queue named {missing[0]!r}")
    planning.require_distinct_targets(drafts.values(), target)
    plans = []
    for queue, draft in drafts.items():
        if target.traits.accepts_any_limits and not draft.exists:
            draft.make_room(surveys[queue])
        waiting, scheduled, deferred, dead = (surveys[queue].kinds[kind] for kind in Kind)
        counts = QueueStats(waiting, 0, scheduled, deferred, dead, None)
        lacking = compatibility.missing_features(
            draft.source, counts, states[queue] > 0, True, target
        )
        plans.append(draft.plan(counts, [*surveys[queue].findings(), *lacking], target))
    return plans


@contextlib.contextmanager
def _reading(file: File, target: Side, fresh: bool) -> Iterator[Reader]:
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
