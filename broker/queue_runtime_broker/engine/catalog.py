"""Creating, changing and deleting queues, each in one commit over the log and the catalog."""

from collections.abc import Callable
from typing import TypeVar

import msgspec
from msgspec import Struct

from queue_runtime._model.definitions import checked_queue_name
from queue_runtime.errors import InvalidArgument, StorageError, Throttled
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.commands import Actor
from queue_runtime_broker.core.settings import MAX_PROTOCOL_DATA_BYTES, Settings
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.engine.commit.admission import closed
from queue_runtime_broker.engine.commit.linked import LinkedRounds
from queue_runtime_broker.engine.commit.locked import commit_locked
from queue_runtime_broker.engine.commit.round import Round
from queue_runtime_broker.engine.commit.scheduler import Scheduler
from queue_runtime_broker.engine.commit.stream import Stream
from queue_runtime_broker.engine.names import check_free, creation_lock, namesakes_of
from queue_runtime_broker.engine.persistence.replica import Replica
from queue_runtime_broker.engine.runtime import Runtime
from queue_runtime_broker.store.protocol import CatalogChange, CatalogRow, NameGuard

R = TypeVar("R")

Change = Callable[[Settings], Settings]
"""Runs under the queue's lock, perhaps more than once, so it must be pure. It may raise."""

_Work = Callable[[Round], tuple[R, CatalogChange | None]]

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
    settings.definition(name)
    for target in (settings.forward_to, settings.forward_dead_letters_to):
        if target is not None and checked_queue_name(target) == name:
            raise InvalidArgument(f"queue {name!r} cannot forward to itself")
    if sum(map(len, settings.protocol_data.values())) > MAX_PROTOCOL_DATA_BYTES:
        raise InvalidArgument(
            f"a queue's attributes are limited to {MAX_PROTOCOL_DATA_BYTES:,} bytes"
        )
    return settings


def _name_guard(name: str) -> NameGuard:
    return NameGuard(
        creation_lock(name), namesakes_of(name), lambda rows: check_free(name, map(info_of, rows))
    )


class Catalog:
    def __init__(self, runtime: Runtime, scheduler: Scheduler) -> None:
        self._runtime = runtime
        self._scheduler = scheduler

    async def create(self, name: str, settings: Settings, actor: str) -> QueueInfo:
        def configure(round: Round) -> tuple[CatalogRow, CatalogChange | None]:
            round.execute(cmd.Configure(settings), Actor(actor))
            row = round.catalog_row()
            return row, CatalogChange("create", row, _name_guard(name))

        checked_settings(name, settings)
        if self._runtime.closing:
            raise closed()
        await self._runtime.log_clock.refresh()
        stream = Stream(name)
        stream.attach(Replica(self._runtime.random_id()))
        return info_of(await self._commit(stream, configure))

    async def update(self, name: str, change: Change, actor: str) -> QueueInfo:
        def configure(round: Round) -> tuple[CatalogRow, CatalogChange | None]:
            settings = checked_settings(name, change(round.state.settings))
            if settings == round.state.settings:
                return round.catalog_row(), None
            round.execute(cmd.Configure(settings), Actor(actor))
            round.stream.waiters.wake_all()
            return round.catalog_row(), CatalogChange("update", round.catalog_row())

        return info_of(await self._exclusively(name, configure))

    async def delete(
        self, name: str, actor: str, only_if: Callable[[QueueState], bool] = lambda state: True
    ) -> int | None:
        """Return the id of the deleted stream, whose rows are still to be erased."""

        def tombstone(round: Round) -> tuple[int | None, CatalogChange | None]:
            if not only_if(round.state):
                return None, None
            round.execute(cmd.Delete(), Actor(actor))
            return round.replica.stream_id, CatalogChange("delete", round.catalog_row())

        return await self._exclusively(name, tombstone)

    async def _exclusively(self, name: str, work: _Work[R]) -> R:
        if self._runtime.closing:
            raise closed()
        async with self._scheduler.owning([name]) as (stream,):
            try:
                return await self._commit(stream, work)
            finally:
                stream.mark_used(self._runtime.loop.time())
                if stream.replica is not None and stream.replica.state.totals.deleted:
                    stream.drop_replica()
                    stream.timer.cancel()

    async def _commit(self, stream: Stream, work: _Work[R]) -> R:
        results: list[R] = []

        def decide(linked: LinkedRounds) -> list[CatalogChange]:
            # Many lapsed deadlines take commits of their own first.
            if not linked.rounds[0].expire():
                return []
            result, change = work(linked.rounds[0])
            results.append(result)
            return [change] if change else []

        refusals = 0
        while refusals < _ATTEMPTS:
            results.clear()
            if not await commit_locked(self._runtime, [stream], decide):
                refusals += 1
            elif results:
                return results[0]
        raise Throttled(f"queue {stream.name!r} kept changing under the call; try again")
