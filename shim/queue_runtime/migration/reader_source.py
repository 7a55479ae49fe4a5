"""A source queue that is read through its provider's `QueueReader`."""

from dataclasses import replace

from queue_runtime._providers.migration import LockedMessage, QueueReader
from queue_runtime.migration.endpoint import Side
from queue_runtime.migration.items import Kind, Parcel, key_of
from queue_runtime.migration.origins import Hold, Origin


class _ReaderLocks(Hold):
    def __init__(
        self, side: Side, reader: QueueReader, locked: dict[Parcel, LockedMessage]
    ) -> None:
        super().__init__(reader.lock_seconds)
        self.parcels = list(locked)
        self._side = side
        self._reader = reader
        self._locked = locked

    def _batch(self, parcels: list[Parcel]) -> list[LockedMessage]:
        return [self._locked[parcel] for parcel in parcels]

    async def _complete(self, arrived: list[Parcel]) -> None:
        await self._side.ask(lambda _: self._reader.complete(self._batch(arrived)))

    async def _renew(self, held: list[Parcel]) -> None:
        if held:
            await self._reader.renew(self._batch(held))

    async def _give_back(self) -> None:
        if self.parcels:
            await self._reader.release(self._batch(self.parcels))


class ReaderSource(Origin):
    def __init__(self, side: Side, name: str, reader: QueueReader) -> None:
        super().__init__(side, replace(reader.definition, name=name), reader.limit_was_lifted)
        self.lock_seconds = reader.lock_seconds
        self.shares_dead_letters_with = reader.shares_dead_letters_with
        self.lacks_its_state = reader.lacks_its_state
        self._reader = reader

    async def take(self, most: int, *, dead: bool) -> Hold | None:
        if dead and self.shares_dead_letters_with:
            return None
        wait = self.side.traits.receive_wait_seconds
        batch = await self.side.ask(lambda _: self._reader.receive(most, wait, dead))
        if not batch:
            return None
        return _ReaderLocks(self.side, self._reader, {self._parcel(each): each for each in batch})

    async def lift_limit(self) -> None:
        await self._reader.lift_limit()

    async def restore_limit(self) -> None:
        await self._reader.restore_limit()

    def _parcel(self, locked: LockedMessage) -> Parcel:
        message = locked.message
        key = key_of(message, self.queue, locked.stored_id)
        if locked.dead_letter:
            return Parcel(message, Kind.DEAD_LETTER, message.delivery_count, key)
        kind = Kind.WAITING if locked.due <= self.side.now() else Kind.SCHEDULED
        return Parcel(message, kind, message.delivery_count - 1, key)
