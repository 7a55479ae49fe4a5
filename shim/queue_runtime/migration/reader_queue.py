"""A source queue that is read through its provider's `QueueReader`."""

from dataclasses import replace

from queue_runtime._model.definitions import QueueStats
from queue_runtime._providers.migration import LockedMessage, QueueReader
from queue_runtime.migration.endpoint import MigrationEndpoint
from queue_runtime.migration.items import Item, Kind, key_of
from queue_runtime.migration.source_queue import HeldLocks, SourceQueue


class _ReaderLocks(HeldLocks):
    def __init__(
        self, endpoint: MigrationEndpoint, reader: QueueReader, locked: dict[Item, LockedMessage]
    ) -> None:
        super().__init__(reader.lock_seconds)
        self.items = list(locked)
        self._endpoint = endpoint
        self._reader = reader
        self._locked = locked

    def _batch(self, items: list[Item]) -> list[LockedMessage]:
        return [self._locked[item] for item in items]

    async def _complete(self, arrived: list[Item]) -> None:
        await self._endpoint.call_with_retries(
            lambda _: self._reader.complete(self._batch(arrived))
        )

    async def _renew(self, held: list[Item]) -> None:
        if held:
            await self._reader.renew(self._batch(held))

    async def _release(self) -> None:
        if self.items:
            await self._reader.release(self._batch(self.items))


class ReaderQueue(SourceQueue):
    def __init__(self, endpoint: MigrationEndpoint, name: str, reader: QueueReader) -> None:
        super().__init__(endpoint, replace(reader.definition, name=name), reader.limit_was_lifted)
        self.lock_seconds = reader.lock_seconds
        self.shares_dead_letters_with = reader.shares_dead_letters_with
        self.sdk_dead_letter_queue = reader.dead_letter_queue
        self.lacks_its_state = reader.lacks_its_state
        self._reader = reader

    async def stats(self) -> QueueStats:
        counts = await super().stats()
        return replace(counts, dead_lettered=0) if self.moves_dead_letter_queue else counts

    async def take(self, most: int, *, dead: bool) -> HeldLocks | None:
        if dead and (self.shares_dead_letters_with or self.moves_dead_letter_queue):
            return None
        wait = self.endpoint.traits.receive_wait_seconds
        batch = await self.endpoint.call_with_retries(
            lambda _: self._reader.receive(most, wait, dead)
        )
        if not batch:
            return None
        return _ReaderLocks(self.endpoint, self._reader, {self._item(each): each for each in batch})

    async def mark(self) -> bool:
        await self._reader.mark()
        return True

    async def lift_limit(self) -> None:
        await self._reader.lift_limit()

    async def restore_limit(self) -> None:
        await self._reader.restore_limit()

    def _item(self, locked: LockedMessage) -> Item:
        message = locked.message
        key = key_of(message, self.queue, locked.stored_id)
        if locked.dead_letter:
            return Item(message, Kind.DEAD_LETTER, message.delivery_count, key)
        kind = Kind.WAITING if locked.due <= self.endpoint.now() else Kind.SCHEDULED
        return Item(message, kind, message.delivery_count - 1, key)
