"""Creating, changing and deleting queues, each in one commit over the log and the catalog."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec
from msgspec import Struct

from queue_runtime._model.arguments import Request
from queue_runtime._model.definitions import checked_destination
from queue_runtime.errors import DataDamaged, InvalidArgument, StorageError, Throttled
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.commands import Actor
from queue_runtime_broker.core.decisions import idempotency
from queue_runtime_broker.core.events import Configured
from queue_runtime_broker.core.evolve import evolve
from queue_runtime_broker.core.settings import MAX_PROTOCOL_DATA_BYTES, Settings
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.commit.admission import closed
from queue_runtime_broker.engine.commit.linked import LinkedRounds
from queue_runtime_broker.engine.commit.loading import load, no_such_queue
from queue_runtime_broker.engine.commit.locked import commit_locked
from queue_runtime_broker.engine.commit.round import Round
from queue_runtime_broker.engine.commit.scheduler import Scheduler
from queue_runtime_broker.engine.commit.stream import Stream
from queue_runtime_broker.engine.persistence.replica import Diverged, OnEvent, Replica
from queue_runtime_broker.engine.runtime import Runtime
from queue_runtime_broker.store.protocol import (
    EMPTY_HEAD,
    CatalogChange,
    CatalogRow,
    LogRow,
    NameGuard,
)

R = TypeVar("R")

Change = Callable[[Settings], Settings]
"""Runs under the queue's lock, perhaps more than once, so it must be pure. It may raise."""

_Work = Callable[[list[Round]], tuple[R, list[CatalogChange]]]

_ATTEMPTS = 10


class QueueInfo(Struct, frozen=True):
    name: str
    stream: int
    settings: Settings
    created_at: int
    updated_at: int


def info_of(row: CatalogRow) -> QueueInfo:
    try:
        settings = msgspec.json.decode(row.settings, type=Settings)
    except msgspec.DecodeError as error:
        raise StorageError(f"the settings of queue {row.name!r} cannot be read: {error}") from None
    return QueueInfo(row.name, row.stream, settings, row.created_at, row.updated_at)


def checked_settings(name: str, settings: Settings) -> Settings:
    settings.definition(names.without_topic_prefix(name))
    if names.is_topic(name) and not settings.is_topic:
        raise InvalidArgument(f"{name!r} is not a queue name: a colon cannot be in one")
    for target in (settings.forward_to, settings.forward_dead_letters_to):
        if target is not None and checked_destination(target) == name:
            raise InvalidArgument(f"queue {name!r} cannot forward to itself")
    if sum(map(len, settings.protocol_data.values())) > MAX_PROTOCOL_DATA_BYTES:
        raise InvalidArgument(
            f"a queue's attributes are limited to {MAX_PROTOCOL_DATA_BYTES:,} bytes"
        )
    return settings


def creation_of(round: Round, settings: Settings, actor: str, *, share_name: bool) -> CatalogChange:
    """Give a new stream its settings. With `share_name`, a queue may be named like a topic."""
    name = round.stream.name
    taken: tuple[str, ...] = names.namesakes_of(name)
    if not share_name:
        taken += names.namesakes_of(names.of_other_kind(name))

    def check(rows: Sequence[CatalogRow]) -> None:
        names.check_free(name, map(info_of, rows))
        names.check_not_shared(name, map(info_of, rows))

    round.execute(cmd.Configure(settings), Actor(actor))
    guard = NameGuard(names.creation_lock(name), taken, check)
    return CatalogChange("create", round.catalog_row(), guard)


def deletion_of(round: Round, actor: str) -> CatalogChange:
    round.execute(cmd.Delete(), Actor(actor))
    return CatalogChange("delete", round.catalog_row())


class _Unreadable(Replica):
    """Stands in for a queue whose log is damaged, so that its deletion can be appended."""

    def apply(self, row: LogRow, on_event: OnEvent | None = None) -> int:
        raise Diverged


class Catalog:
    def __init__(self, runtime: Runtime, scheduler: Scheduler) -> None:
        self._runtime = runtime
        self._scheduler = scheduler

    async def create(
        self, name: str, settings: Settings, actor: str, *, share_name: bool = False
    ) -> QueueInfo:
        def configure(rounds: list[Round]) -> tuple[CatalogRow, list[CatalogChange]]:
            change = creation_of(rounds[0], settings, actor, share_name=share_name)
            return change.row, [change]

        checked_settings(name, settings)
        return info_of(await self.commit([], configure, new=name))

    async def update(
        self, name: str, change: Change, actor: str, request: Request | None = None
    ) -> QueueInfo:
        def configure(rounds: list[Round]) -> tuple[CatalogRow, list[CatalogChange]]:
            (round,) = rounds
            if request is not None:
                slot = idempotency.slot_of(cmd.Configure, actor, request.slot)
                if idempotency.earlier_outcome(round.state, slot, request, round.now):
                    return round.catalog_row(), []
            settings = checked_settings(name, change(round.state.settings))
            if settings == round.state.settings:
                return round.catalog_row(), []
            round.execute(cmd.Configure(settings, request=request), Actor(actor))
            round.stream.waiters.wake_all()
            return round.catalog_row(), [CatalogChange("update", round.catalog_row())]

        return info_of(await self.commit([name], configure))

    async def delete(
        self, name: str, actor: str, only_if: Callable[[QueueState], bool] | None = None
    ) -> int | None:
        """Return the id of the deleted stream, whose rows are still to be erased.

        Without `only_if`, nothing depends on the queue's state, so its log may be damaged.
        """

        def tombstone(rounds: list[Round]) -> tuple[int | None, list[CatalogChange]]:
            (round,) = rounds
            if only_if and not only_if(round.state):
                return None, []
            return round.replica.stream_id, [deletion_of(round, actor)]

        return await self.commit([name], tombstone, deleting=None if only_if else name)

    async def commit(
        self,
        existing: Sequence[str],
        work: _Work[R],
        new: str | None = None,
        deleting: str | None = None,
    ) -> R:
        """Run `work` under the locks, on a round for each existing stream and then the new one.

        `deleting` names a stream that `work` deletes whatever its state.
        """
        runtime = self._runtime
        if runtime.closing:
            raise closed()
        created = []
        if new is not None:
            await runtime.log_clock.refresh()
            created.append(Stream(new))
            created[0].attach(Replica(runtime.random_id()))
        async with self._scheduler.owning(existing) as owned:
            try:
                for stream in owned:
                    if stream.name == deleting and stream.replica is None:
                        await self._load_to_delete(stream)
                return await self._commit(owned + created, work)
            finally:
                for stream in owned:
                    stream.mark_used(runtime.loop.time())
                    replica = stream.replica
                    if replica and (replica.state.totals.deleted or type(replica) is _Unreadable):
                        stream.drop_replica()
                        stream.timer.cancel()

    async def _load_to_delete(self, stream: Stream) -> None:
        store = self._runtime.store
        try:
            await load(self._runtime, stream)
        except DataDamaged:
            if (row := await store.find_queue(stream.name)) is None:
                raise no_such_queue(stream.name) from None
            replica = _Unreadable(row.stream)
            evolve(replica.state, Configured(info_of(row).settings), row.created_at)
            replica.state.commit()
            replica.head = (await store.heads([row.stream])).get(row.stream, EMPTY_HEAD)
            stream.attach(replica)

    async def _commit(self, streams: list[Stream], work: _Work[R]) -> R:
        results: list[R] = []

        def decide(linked: LinkedRounds) -> list[CatalogChange]:
            # Many lapsed deadlines take commits of their own first.
            if not all(round.expire() for round in linked.rounds):
                return []
            result, changes = work(linked.rounds)
            results.append(result)
            return changes

        refusals = 0
        while refusals < _ATTEMPTS:
            results.clear()
            if not await commit_locked(self._runtime, streams, decide):
                refusals += 1
            elif results:
                return results[0]
        what = names.described(streams[0].name)
        raise Throttled(f"{what} kept changing under the call; try again")
