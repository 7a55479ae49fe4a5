"""Changes that reach beyond one stream: a queue's name and settings, and moves between queues."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec
from msgspec import Struct

from queue_runtime._model.definitions import checked_queue_name
from queue_runtime.errors import InvalidArgument, StorageError, Throttled
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.commands import Actor, NewMessage
from queue_runtime_broker.core.settings import MAX_PROTOCOL_DATA_BYTES, Settings
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.records import Entry
from queue_runtime_broker.engine.commit.admission import closed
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


def _checked(name: str, settings: Settings) -> Settings:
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


def _row(round: Round) -> CatalogRow:
    settings, totals = msgspec.json.encode(round.state.settings), round.state.totals
    name, stream = round.stream.name, round.replica.stream_id
    return CatalogRow(name, stream, settings, totals.created_at, totals.updated_at)


def _reconfigure(round: Round, change: Change, actor: str) -> list[CatalogChange]:
    settings = _checked(round.stream.name, change(round.state.settings))
    if settings == round.state.settings:
        return []
    round.execute(cmd.Configure(settings), Actor(actor))
    round.stream.waiters.wake_all()
    return [CatalogChange("update", _row(round))]


class Catalog:
    def __init__(self, runtime: Runtime, scheduler: Scheduler) -> None:
        self._runtime = runtime
        self._disk = runtime.disk
        self._scheduler = scheduler

    async def create(self, name: str, settings: Settings, actor: str) -> QueueInfo:
        def configure(rounds: list[Round]) -> tuple[CatalogRow, list[CatalogChange]]:
            rounds[0].execute(cmd.Configure(settings), Actor(actor))
            return _row(rounds[0]), [CatalogChange("create", _row(rounds[0]), _name_guard(name))]

        _checked(name, settings)
        if self._runtime.closing:
            raise closed()
        await self._runtime.log_clock.refresh()
        stream = Stream(name)
        stream.attach(Replica(self._runtime.random_id()))
        return info_of(await self._commit([stream], configure))

    async def update(self, name: str, change: Change, actor: str) -> QueueInfo:
        def configure(rounds: list[Round]) -> tuple[CatalogRow, list[CatalogChange]]:
            changes = _reconfigure(rounds[0], change, actor)
            return _row(rounds[0]), changes

        return info_of(await self._exclusively([name], configure))

    async def delete(
        self, name: str, actor: str, only_if: Callable[[QueueState], bool] = lambda state: True
    ) -> int | None:
        """Return the id of the deleted stream, whose rows are still to be erased."""

        def tombstone(rounds: list[Round]) -> tuple[int | None, list[CatalogChange]]:
            if not only_if(rounds[0].state):
                return None, []
            rounds[0].execute(cmd.Delete(), Actor(actor))
            return rounds[0].replica.stream_id, [CatalogChange("delete", _row(rounds[0]))]

        return await self._exclusively([name], tombstone)

    async def transfer(
        self,
        source: str,
        target: str,
        moves: Sequence[tuple[Entry, NewMessage]],
        actor: str,
        change: Change | None,
    ) -> bool:
        def move(rounds: list[Round]) -> tuple[bool, list[CatalogChange]]:
            taken = cmd.MoveOut([entry for entry, _ in moves], to=target)
            if not rounds[0].execute(taken, Actor(actor)):
                return False, []
            rounds[1].execute(cmd.Send([new_message for _, new_message in moves]), Actor(actor))
            return True, _reconfigure(rounds[0], change, actor) if change else []

        if source == target:
            raise InvalidArgument(f"queue {source!r} cannot move messages to itself")
        size = sum(len(new_message.payload) for _, new_message in moves)
        self._disk.admit(size)
        moved = await self._exclusively([source, target], move)
        self._disk.wrote(size)
        return moved

    async def _exclusively(
        self, names: list[str], work: Callable[[list[Round]], tuple[R, list[CatalogChange]]]
    ) -> R:
        if self._runtime.closing:
            raise closed()
        async with self._scheduler.owning(names) as streams:
            try:
                return await self._commit(streams, work)
            finally:
                for stream in streams:
                    stream.mark_used(self._runtime.loop.time())
                    if stream.replica is not None and stream.replica.state.totals.deleted:
                        stream.drop_replica()
                        stream.timer.cancel()

    async def _commit(
        self, streams: list[Stream], work: Callable[[list[Round]], tuple[R, list[CatalogChange]]]
    ) -> R:
        results: list[R] = []

        def decide(rounds: list[Round]) -> list[CatalogChange]:
            # Many lapsed deadlines take commits of their own first.
            if not all(round.expire() for round in rounds):
                return []
            result, changes = work(rounds)
            results.append(result)
            return changes

        refusals = 0
        while refusals < _ATTEMPTS:
            results.clear()
            if not await commit_locked(self._runtime, streams, decide):
                refusals += 1
            elif results:
                return results[0]
        raise Throttled(f"queue {streams[0].name!r} kept changing under the call; try again")
