"""Checks a database without changing it. Brokers may be running meanwhile."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

from queue_runtime.errors import DataDamaged, InvalidArgument, StorageError
from queue_runtime_broker.core.filters.rules import check_rule
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.snapshot import differences
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.catalog import info_of
from queue_runtime_broker.engine.persistence.bodies import read_payloads
from queue_runtime_broker.engine.persistence.replica import Diverged, Replica
from queue_runtime_broker.engine.persistence.snapshots import read_snapshot
from queue_runtime_broker.store.protocol import CatalogRow, SnapshotInfo, Store

_ATTEMPTS = 3
_BODIES_PER_READ = 500
_BYTES_PER_READ = 8 * 1024 * 1024
_MAX_FAULTS = 100


@dataclass(slots=True)
class QueueReport:
    queue: str
    rows: int = 0
    snapshots: int = 0
    bodies: int = 0
    faults: list[str] = field(default_factory=list)
    kind: Literal["queue", "topic", "subscription"] = "queue"


async def verify_store(store: Store) -> AsyncIterator[QueueReport]:
    """For each queue and topic: every checksum, that each snapshot equals a replay up to it, that
    every unsettled message has its body, and that subscriptions and their queues belong together.
    """
    catalog = await store.list_queues()
    for listed in catalog:
        report: QueueReport | None = None
        row = await store.find_queue(listed.name)
        # Pruning or an update under a check looks like damage; real damage is found twice.
        for _ in range(_ATTEMPTS):
            if row is None:
                report = None
                break
            before, report = report, await _verify_queue(store, row, catalog)
            if not report.faults or (before and before.faults == report.faults):
                break
            row = await store.find_queue(listed.name)
        if report is not None:
            yield report


async def _verify_queue(
    store: Store, row: CatalogRow, catalog: Sequence[CatalogRow]
) -> QueueReport:
    report = QueueReport(names.without_topic_prefix(row.name))
    if names.is_topic(row.name):
        report.kind = "topic"
    try:
        replica = await _replay(store, row.stream, report)
        if info_of(row).settings != replica.state.settings:
            report.faults.append("the catalog's settings differ from the log's")
        if topic := replica.state.settings.topic:
            report.kind = "subscription"
            if await store.find_queue(topic) is None:
                report.faults.append(f"its {names.described(topic)} is missing")
        if report.kind == "topic":
            await _check_subscriptions(store, row.name, replica.state, catalog, report)
        await _check_bodies(store, replica, report)
    except StorageError as error:
        report.faults.append(str(error))
    except Diverged:
        report.faults.append("the log has no sound starting point: a row or snapshot is missing")
    return report


async def _check_subscriptions(
    store: Store, topic: str, state: QueueState, catalog: Sequence[CatalogRow], report: QueueReport
) -> None:
    """`catalog` was read before `state`, so a queue that is in it and still exists is no newer."""
    owned = set()
    for key, subscription in state.subscriptions.values.items():
        name = f"subscription {subscription.name!r}"
        if subscription.owns_queue:
            owned.add(subscription.queue)
            row = await store.find_queue(subscription.queue)
            if row is None or info_of(row).settings.topic != topic:
                report.faults.append(f"the queue of {name} is missing")
        for rule in state.rules.get(key, ()):
            try:
                check_rule(rule)
            except InvalidArgument as error:
                report.faults.append(f"rule {rule.name!r} of {name} cannot be used: {error}")
    below = f"{names.without_topic_prefix(topic)}/subscriptions/"
    for listed in catalog:
        if listed.name.startswith(below) and listed.name not in owned:
            row = await store.find_queue(listed.name)
            if row and row.stream == listed.stream and info_of(row).settings.topic == topic:
                report.faults.append(f"no subscription delivers to its queue {row.name!r}")


async def _replay(store: Store, stream: int, report: QueueReport) -> Replica:
    snapshots = await store.list_snapshots(stream)
    first = await store.read_log(stream, 0, 1)
    replica = Replica(stream) if first and first[0].position == 1 else None
    for info in snapshots:
        stored = await _read(store, stream, info, report)
        if replica is None:
            replica = stored
            continue
        report.rows += await replica.catch_up(store, until=info.head.position)
        name = f"the snapshot at log row {info.head.position}"
        if replica.head != info.head:
            report.faults.append(f"{name} does not fit the log")
        elif stored and (parts := differences(stored.state, replica.state)):
            report.faults.append(f"{name} differs from a replay in: {', '.join(parts)}")
    if replica is None:
        raise Diverged
    report.rows += await replica.catch_up(store)
    return replica


async def _read(
    store: Store, stream: int, info: SnapshotInfo, report: QueueReport
) -> Replica | None:
    try:
        replica = await read_snapshot(store, stream, info)
    except DataDamaged as error:
        if info in await store.list_snapshots(stream):
            report.faults.append(str(error))
        return None
    report.snapshots += 1
    return replica


async def _check_bodies(store: Store, replica: Replica, report: QueueReport) -> None:
    state = replica.state
    entries = chain(state.scan(), state.scan(dead=True))
    wanted = chain(
        ((e.sequence, e.revisions, e.size, f"the body of message {e.sequence}") for e in entries),
        (
            (session.state_number, 0, session.state_size, f"the state of session {session.id!r}")
            for session in state.sessions.values.values()
            if session.state_number
        ),
    )
    while len(report.faults) < _MAX_FAULTS:
        batch, total = [], 0
        for number, revisions, size, name in wanted:
            batch.append((number, revisions, name))
            total += size
            if len(batch) == _BODIES_PER_READ or total > _BYTES_PER_READ:
                break
        if not batch:
            return
        found = await read_payloads(store, replica.stream_id, [number for number, _, _ in batch])
        report.bodies += len(batch)
        report.faults += [
            f"{name} is damaged or missing"
            for number, revisions, name in batch
            if any((number, revision) not in found for revision in range(revisions + 1))
        ]
