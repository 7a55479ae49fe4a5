"""Taking messages from a source queue, and holding them until the target has them."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence

from queue_runtime._model.arguments import Action, Settlement, Source
from queue_runtime._model.definitions import QueueDefinition, QueueStats, lifted, unlifted
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._model.queue_details import NO_DETAILS
from queue_runtime.errors import (
    BatchFailed,
    LockLost,
    MessageNotFound,
    QueueError,
    Unsupported,
)
from queue_runtime.migration import adapt_definition
from queue_runtime.migration.endpoint import MigrationEndpoint
from queue_runtime.migration.items import Item, Kind, received_item


class HeldLocks(ABC):
    """Locks at the source, renewed until they are given back."""

    def __init__(self, lock_seconds: float) -> None:
        self.items: list[Item] = []
        self._renewing = asyncio.create_task(self._keep_renewing(max(0.05, lock_seconds / 3)))

    @property
    def lost(self) -> bool:
        return self._renewing.done()

    async def complete(self, arrived: Sequence[Item]) -> None:
        held, done = self.items, set(arrived)
        self.items = [item for item in held if item not in done]
        try:
            await self._complete([item for item in held if item in done])
        except BaseException as error:
            self.items = held
            if isinstance(error, BatchFailed) and any(
                isinstance(outcome, LockLost) for outcome in error.outcomes
            ):
                raise LockLost(str(error)) from error
            raise

    async def end(self) -> None:
        """Release the locks. If that fails, the messages come back when the locks expire."""
        self._renewing.cancel()
        with contextlib.suppress(QueueError):
            await self._release()

    async def _keep_renewing(self, interval: float) -> None:
        while True:
            await asyncio.sleep(interval)
            held = self.items
            try:
                await self._renew(held)
            except LockLost:
                # A renewal may race with the completion of some of its messages.
                if held is self.items:
                    return
            except QueueError:
                continue

    @abstractmethod
    async def _complete(self, arrived: list[Item]) -> None: ...

    @abstractmethod
    async def _renew(self, held: list[Item]) -> None: ...

    @abstractmethod
    async def _release(self) -> None: ...


class ProviderLocks(HeldLocks):
    """Some of a queue's messages or dead letters, or a whole session."""

    def __init__(self, endpoint: MigrationEndpoint, source: Source, lock_seconds: float) -> None:
        super().__init__(lock_seconds)
        self.source = source
        self._endpoint = endpoint

    def add(self, messages: Sequence[ReceivedMessage], kind: Kind) -> list[Item]:
        taken = [received_item(self.source.queue, message, kind) for message in messages]
        self.items = self.items + taken
        return taken

    async def receive(self, most: int) -> list[Item]:
        """Receive more of the session's messages."""
        wait = self._endpoint.traits.session_wait_seconds
        receive = self._endpoint.provider.receive
        messages = await self._endpoint.call_with_retries(
            lambda request: receive(self.source, most, wait, request)
        )
        return self.add(messages, Kind.WAITING)

    async def receive_deferred(self, numbers: Sequence[int]) -> list[Item]:
        """Receive these deferred messages, skipping any that are gone."""
        receive = self._endpoint.provider.receive_deferred
        try:
            messages = await self._endpoint.call_with_retries(
                lambda request: receive(self.source, numbers, request)
            )
        except MessageNotFound:
            if len(numbers) == 1:
                return []
            return [item for n in numbers for item in await self.receive_deferred([n])]
        return self.add(messages, Kind.DEFERRED)

    async def _complete(self, arrived: list[Item]) -> None:
        messages, settle = [item.message for item in arrived], self._endpoint.provider.settle
        await self._endpoint.call_with_retries(
            lambda r: settle(self.source, messages, Settlement(Action.COMPLETE), r)
        )

    async def _renew(self, held: list[Item]) -> None:
        provider = self._endpoint.provider
        if self.source.session is not None:
            await provider.renew_session(self.source)
            return
        renewals = (provider.renew(self.source, item.message) for item in held)
        for outcome in await asyncio.gather(*renewals, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    async def _release(self) -> None:
        provider = self._endpoint.provider
        with self._endpoint.connection.requests.borrow() as request:
            if self.source.session is not None:
                await provider.close_session(self.source, False, request)
            elif self.items:
                action = Action.DEFER if self.items[0].kind is Kind.DEFERRED else Action.RELEASE
                messages = [item.message for item in self.items]
                await provider.settle(self.source, messages, Settlement(action), request)


class SourceQueue(ABC):
    """A source queue. `definition` has the delivery limit as its owner set it."""

    def __init__(
        self, endpoint: MigrationEndpoint, definition: QueueDefinition, was_left_lifted: bool
    ) -> None:
        self.endpoint = endpoint
        self.definition = definition
        self.was_left_lifted = was_left_lifted
        self.name = definition.name
        self.queue = endpoint.full_name(self.name)
        self.lock_seconds = definition.lock_duration
        self.shares_dead_letters_with: Sequence[str] = ()
        self.sdk_dead_letter_queue: str | None = None
        """The queue from which the source's own SDK reads the dead letters, if it needs one."""
        self.lacks_its_state = False
        self.details = NO_DETAILS
        self.knows_details = True
        self.moves_dead_letter_queue = False
        """Whether `details` name a dead-letter queue that moves as a queue of its own."""

    async def load_details(self) -> None:
        found = await self.endpoint.details(self.name)
        self.details, self.knows_details = found or NO_DETAILS, found is not None
        self.definition = adapt_definition.with_retention(self.definition, self.details)

    async def stats(self) -> QueueStats:
        return await self.endpoint.provider.stats(self.queue)

    @abstractmethod
    async def take(self, most: int, *, dead: bool) -> HeldLocks | None: ...

    async def mark(self) -> bool:
        """Where messages cannot be peeked, leave a mark that outlasts a kill. True if it did."""
        return False

    @abstractmethod
    async def lift_limit(self) -> None: ...

    @abstractmethod
    async def restore_limit(self) -> None: ...


class ProviderQueue(SourceQueue):
    def __init__(self, endpoint: MigrationEndpoint, definition: QueueDefinition) -> None:
        original = unlifted(definition)
        super().__init__(endpoint, original, was_left_lifted=original != definition)
        self._wait = endpoint.traits.receive_wait_seconds

    def locks(self, source: Source | None = None) -> ProviderLocks:
        return ProviderLocks(
            self.endpoint, source or Source(self.queue, whole=True), self.lock_seconds
        )

    async def take(self, most: int, *, dead: bool) -> HeldLocks | None:
        source, receive = Source(self.queue, dead, whole=True), self.endpoint.provider.receive
        if self.endpoint.hides(source):
            return None
        messages = await self.endpoint.call_with_retries(
            lambda request: receive(source, most, self._wait, request)
        )
        if not messages:
            return None
        locks = self.locks(source)
        locks.add(messages, Kind.DEAD_LETTER if dead else Kind.WAITING)
        return locks

    async def accept(self, session_id: str | None) -> ProviderLocks | None:
        wait = self._wait if session_id is None else 0
        session = await self.endpoint.accept(self.queue, session_id, wait)
        return None if session is None else self.locks(session)

    async def cancel_scheduled(self, numbers: Sequence[int]) -> None:
        """Skip a message that has come due. A later pass receives it and sends it again."""
        cancel = self.endpoint.provider.cancel_scheduled
        try:
            await self.endpoint.call_with_retries(
                lambda request: cancel(self.queue, numbers, request)
            )
        except MessageNotFound:
            for number in numbers if len(numbers) > 1 else ():
                await self.cancel_scheduled([number])

    async def lift_limit(self) -> None:
        current = await self.endpoint.provider.get_queue(self.queue)
        if lifted(current) == current:
            return
        if reason := self.endpoint.traits.why_limit_is_fixed:
            raise Unsupported(reason)
        await self.endpoint.provider.update_queue(lifted(current))

    async def restore_limit(self) -> None:
        current = await self.endpoint.provider.get_queue(self.queue)
        if unlifted(current) != current:
            await self.endpoint.provider.update_queue(unlifted(current))
